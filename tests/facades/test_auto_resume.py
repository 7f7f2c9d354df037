import contextlib
import functools
import os
import signal
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.utils import prune

import finders
import snapshot
from facades import AutoResume, BatchSizeFinder, Finetuning, LearningRateFinder, Tuner
from snapshot.objects.tensors import bytes_to_check
from snapshot.storage import Folder
from snapshot.trainer.series import DataChecks
from tests.kit import Classifier, make_trainer, outcome, seeded, steps


class Decays(Classifier):
    """Its schedule holds the length of the run where no restore can reach it."""

    def configure_optimizers(self):
        optimizer, total = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (total + 1))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Crash(Exception):
    pass


def crash():
    raise Crash


class At(pl.Callback):
    step, action = None, None  # on the class, so that no snapshot holds them

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == At.step and not finders.in_trial():
            At.step = None
            At.action()


def start(step=None, action=crash, *, more=list, url="runs", cls=Decays, flags=None, before=None, fit=None, **options):
    """One start of a script."""
    At.step, At.action = step, action
    model = seeded(cls, noise=0.1)
    trainer = make_trainer(At(), *more(), *[AutoResume(url, **options)] if url else [], **flags or {})
    if before:
        before(trainer, model)
    trainer.fit(model, **fit or {})
    return {name: value for name, value in outcome(trainer, model).items() if name != "steps"}


def crashed(*args, **kwargs):
    with pytest.raises(Crash):
        start(*args, **kwargs)


class Curriculum(Classifier):
    """Lightning counts the batches once, and so does not see the epochs grow."""

    def train_dataloader(self):
        sampler = torch.utils.data.RandomSampler(self.train_set, num_samples=24)
        return torch.utils.data.DataLoader(self.train_set, 8, sampler=sampler)

    def on_train_epoch_end(self):
        self.trainer.train_dataloader.sampler._num_samples += 8


@pytest.mark.parametrize("step", [3, 4, 6])
def test_a_loader_whose_length_varies_keeps_the_one_that_was_first_counted(step):
    options = {"cls": Curriculum, "flags": {"max_epochs": 4}, "every_n_steps": 1}
    crashed(step, **options)
    assert start(**options) == start(url=None, **options)


def names(folder="runs"):
    return sorted(each.name for each in Path(folder).iterdir())


@pytest.mark.parametrize("url", ["runs", "memory://auto-resume"])
@pytest.mark.parametrize("flags", [{}, {"accumulate_grad_batches": 2, "val_check_interval": 2}])
def test_the_same_script_goes_on_and_then_does_not_train_again(url, flags, tmp_path):
    run = {"url": f"{url}{len(flags)}", "every_n_steps": 2, "flags": flags}
    expected = start(url=None, flags=flags)
    crashed(3, **run)
    crashed(7, **run)
    assert snapshot.latest(run["url"]).loops.global_step == 6
    assert start(**run) == expected
    assert start(**run)["weights"] == expected["weights"] and not steps()


@pytest.mark.parametrize("how", ["callbacks", "tuner"])
def test_searches_are_not_repeated_and_their_answers_stay(how):
    def tune(trainer, model):
        Tuner(trainer).scale_batch_size(model, max_val=4)
        Tuner(trainer).lr_find(model, num_training=5)

    def callbacks():
        return [BatchSizeFinder(max_val=4), LearningRateFinder(num_training_steps=5, epochs=[0, 1])]

    run = {"more": callbacks} if how == "callbacks" else {"before": tune}
    expected = start(url=None, **run)
    crashed(14, every_n_steps=3, **run)
    assert start(every_n_steps=3, **run) == expected
    assert not steps(trial=True)


@pytest.mark.parametrize(
    "search", [lambda: LearningRateFinder(epochs=[0, 1]), lambda: Finetuning(("freeze_unfreeze", 1))]
)
def test_a_restart_keeps_the_answer_of_a_later_search(search):
    class Thaws(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.hparams.lr)

        def training_step(self, batch, batch_idx):  # so the second answer is far from the first
            return super().training_step(batch, batch_idx) * (30 if self.current_epoch else 1)

    run = {"more": lambda: [search()], "cls": Thaws, "flags": {"limit_val_batches": 0}}
    expected = start(url=None, **run)
    crashed(7, every_n_steps=3, **run)
    crashed(13, every_n_steps=3, **run)
    assert start(every_n_steps=3, **run) == expected


def test_sigterm_stores_the_run_and_then_ends_it():
    with pytest.raises(SystemExit) as ended:
        start(6, functools.partial(signal.raise_signal, signal.SIGTERM))
    assert ended.value.code == 143
    assert snapshot.latest("runs").loops.global_step == 7
    assert start() == start(url=None)


@pytest.fixture
def ctrl_c():
    """Lightning ignores Ctrl-C once it has had one."""
    yield functools.partial(signal.raise_signal, signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupted(trainer, model):
    with contextlib.suppress(SystemExit):  # which older Lightnings do not raise
        trainer.fit(model)
    assert trainer.interrupted


@pytest.mark.parametrize("is_restarted", [False, True])
def test_ctrl_c_stores_the_run_so_that_no_step_is_lost(is_restarted, ctrl_c):
    expected = start(url=None)["weights"]
    At.step, At.action = 6, ctrl_c
    model, trainer = seeded(Decays, noise=0.1), make_trainer(At(), AutoResume("runs", every_n_steps=4))
    interrupted(trainer, model)
    assert snapshot.latest("runs").loops.global_step == 7
    if is_restarted:
        assert start()["weights"] == expected and len(steps()) == 8
    else:
        trainer.fit(model)
        assert outcome(trainer, model)["weights"] == expected and len(steps()) == 15


def test_a_second_ctrl_c_does_not_wait(ctrl_c):
    At.step, At.action = 6, lambda: (ctrl_c(), ctrl_c())
    interrupted(make_trainer(At(), AutoResume("runs", every_n_steps=4)), seeded())
    assert len(steps()) == 6 and snapshot.latest("runs").loops.global_step == 4


def test_ctrl_c_does_not_wait_for_a_search(ctrl_c):
    class Interrupts(Classifier):
        def on_train_batch_start(self, *_):
            if finders.in_trial():
                ctrl_c()

    interrupted(make_trainer(LearningRateFinder(epochs=[1]), AutoResume("runs")), seeded(Interrupts))
    assert len(steps()) == 5 and not steps(trial=True)


def test_ctrl_c_after_the_last_batch_is_not_lost(ctrl_c):
    last = pl.callbacks.LambdaCallback(on_train_end=lambda *_: ctrl_c())
    interrupted(make_trainer(last, AutoResume("runs")), seeded())
    assert snapshot.latest("runs").loops.global_step == 15


def test_under_slurm_the_job_is_requeued_once_it_is_stored_and_its_checkpoint_is_passed_over(tmp_path):
    Path("scontrol").write_text("#!/bin/sh\nls runs/*/manifest.json > requeued\n")
    Path("scontrol").chmod(0o755)
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="1", SLURM_JOB_NAME="job", PATH=f"{tmp_path}:{os.environ['PATH']}")

    def signal_and_die_later():
        signal.raise_signal(signal.SIGUSR1)
        At.step, At.action = 9, crash

    expected = start(url=None)
    crashed(6, signal_and_die_later)
    assert Path("requeued").read_text() and list(Path().glob("hpc_ckpt*"))
    assert start() == expected


def test_only_the_last_few_are_kept_and_no_other_file_is_touched():
    Path("runs/autoresume-000050").mkdir(parents=True)
    Path(f"runs/autoresume-000050/payload-{'0' * 32}-0.bin").write_text("left by a kill")
    Path("runs/notes.txt").write_text("mine")
    start(every_n_steps=5, keep=2)
    assert names() == ["autoresume-000053", "autoresume-000054", "notes.txt"]


def test_a_damaged_snapshot_gives_way_to_the_one_before():
    crashed(7, every_n_steps=3)
    payload = next(Path("runs", names()[-1]).glob("payload*"))
    payload.write_bytes(bytes(payload.stat().st_size))
    with pytest.warns(UserWarning, match="autoresume-000002 is damaged"):
        resumed = start(every_n_steps=3)
    assert len(steps()) == 12 and resumed == start(url=None)


def test_with_none_whole_nothing_is_overwritten():
    crashed(4, every_n_steps=3)
    Path("runs", names()[0], "manifest.json").write_text("{")
    with pytest.raises(snapshot.StorageError, match="No snapshot in runs is whole"), pytest.warns(match="damaged"):
        start()
    assert names() == ["autoresume-000001"]


def test_another_model_is_refused_by_name():
    crashed(4, every_n_steps=3)
    with pytest.raises(snapshot.UsageError, match="is of a Decays, and this model is a Classifier"):
        start(cls=Classifier)


def test_only_the_checkpoint_that_the_run_began_from_may_be_given_again():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(seeded(Decays))
    trainer.save_checkpoint("first.ckpt")
    run = {"fit": {"ckpt_path": "first.ckpt"}, "every_n_steps": 2}
    expected = start(url=None, fit=run["fit"])
    crashed(9, **run)
    with pytest.raises(snapshot.UsageError, match=r"other\.ckpt.*did not begin from that"):
        start(fit={"ckpt_path": "other.ckpt"})
    assert start(**run) == expected and len(steps()) == 7


def test_the_checkpoint_that_lightning_takes_after_an_exception_is_no_other_beginning():
    def saver():
        return [pl.callbacks.OnExceptionCheckpoint("saved")]

    crashed(7, more=saver, every_n_steps=2, flags={"enable_checkpointing": True})
    assert start(more=saver, flags={"enable_checkpointing": True})["weights"] == start(url=None)["weights"]


def test_a_run_that_lightning_would_prune_is_refused_as_it_starts():
    with pytest.raises(snapshot.UsageError, match="ModelPruning"):
        start(more=lambda: [pl.callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"])])
    assert not steps()


def test_a_model_that_prunes_itself_in_setup_goes_on():
    class Pruned(Decays):
        def setup(self, stage):
            prune.identity(self.head[1], "weight")

        def on_train_epoch_end(self):
            self.head[1].weight_mask.view(-1)[self.current_epoch] = 0

    crashed(7, cls=Pruned, every_n_steps=2)
    assert start(cls=Pruned) == start(url=None, cls=Pruned)


def test_the_runs_own_last_checkpoint_stands_for_going_on():
    def more():
        return [pl.callbacks.ModelCheckpoint("saved", save_last=True)]

    run = {"more": more, "flags": {"enable_checkpointing": True}, "fit": {"ckpt_path": "last"}, "every_n_steps": 2}
    crashed(9, **run)
    assert start(**run) == start(url=None)


def test_a_second_job_on_a_folder_is_refused_and_the_first_goes_on():
    refusals = []

    def second_job():
        with pytest.raises(snapshot.StorageError, match="Another job is using runs") as refusal:
            make_trainer(AutoResume("runs")).fit(Decays())
        refusals.append(refusal)

    assert start(4, second_job, every_n_steps=3)["progress"] == (3, 15) and refusals


def test_two_jobs_on_a_store_without_locks_are_told(tmp_path):
    url = f"memory://{tmp_path.name}"

    def second_job():
        make_trainer(AutoResume(url), max_epochs=1).fit(Decays())

    with pytest.raises(snapshot.StorageError, match="Another job is using"):
        start(1, second_job, url=url, every_n_steps=3)
    assert snapshot.latest(url).loops.global_step == 5


def test_training_goes_on_during_a_write_and_a_failure_is_raised(monkeypatch):
    went_on = threading.Event()

    def commit(self, content):
        assert went_on.wait(20)
        raise OSError("No space left on device")

    monkeypatch.setattr(Folder, "commit", commit)
    with pytest.raises(snapshot.StorageError, match="No space left"):
        start(7, went_on.set, every_n_steps=6)
    assert 7 < len(steps()) <= 12 and snapshot.latest("runs") is None


def test_credentials_are_not_stored():
    start(url=f"file://{Path.cwd()}/runs", storage_options={"password": "hunter2"})
    assert not any(b"hunter2" in each.read_bytes() for each in Path("runs").glob("*/*"))


@pytest.mark.parametrize("options", [{"every": "soon"}, {"every_n_steps": 0}, {"keep": 0}, {"every_n_step": 1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(snapshot.UsageError, match=next(iter(options))):
        AutoResume("runs", **options)


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="new in Lightning 2.6")
def test_a_moving_average_resumes_in_silence(recwarn):
    def average():
        return [pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))]

    crashed(7, every_n_steps=3, more=average, cls=Classifier)
    assert start(more=average, cls=Classifier) == start(url=None, more=average, cls=Classifier)
    assert not [each for each in recwarn if "snapshot" in str(each.message)]


class Remembers(Classifier):
    """Its data set holds large data, and `edit` may change that after each step."""

    edit = staticmethod(lambda data, step: None)

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.train_set.table = torch.zeros(3000, 1000)

    def on_train_batch_start(self, *_):
        self.edit(self.train_set.table, self.global_step)


def test_large_data_holds_up_only_the_first_snapshot(monkeypatch, recwarn):
    readers = set()

    def note(array):
        readers.add((len(names()), threading.current_thread().name))
        return bytes_to_check(array)

    monkeypatch.setattr("snapshot.objects.large.bytes_to_check", note)
    crashed(7, cls=Remembers, every_n_steps=2, keep=5)
    assert readers == {(0, "MainThread"), (1, "snaptune-writer"), (2, "snaptune-writer")}
    assert start(cls=Remembers) == start(url=None, cls=Remembers)
    assert not [each for each in recwarn if "table" in str(each.message)]


@pytest.mark.parametrize("dirty", [range(5, 99), range(6)], ids=["changed later", "reset right after the snapshot"])
def test_large_data_that_had_changed_is_named(dirty, monkeypatch):
    was_reset, confirm = threading.Event(), DataChecks.confirm_rest

    def edit(table, step):
        table[1234, 567] = step in dirty
        was_reset.set() if step == 6 else None

    def late(self, log):
        assert not names() or was_reset.wait(20)
        confirm(self, log)

    monkeypatch.setattr(Remembers, "edit", staticmethod(edit))
    monkeypatch.setattr(DataChecks, "confirm_rest", late)
    crashed(7, cls=Remembers, every_n_steps=3)
    with pytest.warns(UserWarning, match="model.train_set.table"):
        start(cls=Remembers)
