"""Both finders, the facades and snapshots under DDP."""

import ctypes
import datetime
import json
import logging
import os
import pathlib
import time
import warnings
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import facades
import finders
import snapshot
from snapshot.storage import Folder
from tests.distributed.ranks import ddp_trainer, on_ranks, rank
from tests.finders.num_workers.jobs import SLOW, Job
from tests.kit import JOURNAL, Classifier, make_trainer, outcome, seeded, sizes
from tests.limited import M_MMAP_THRESHOLD, limit_memory, needs_rlimit

pytestmark = [pytest.mark.integration, pytest.mark.timeout(400)]


class Synchronised(Classifier):
    """Uses collectives of its own in the step, and has buffers for DDP to broadcast."""

    def __init__(self, **kwargs):
        super().__init__(**{"rows": 96, "noise": 0.1, "batch_size": 4} | kwargs)
        self.backbone.append(nn.BatchNorm1d(8))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("shared", loss, sync_dist=True)
        return loss + 0 * self.all_gather(loss.detach()).sum()


def model_of_this_rank(cls=Synchronised, **kwargs):
    """Each rank has its own random state and first weights."""
    return seeded(cls, seed=rank(), **kwargs)


class Search(pl.Callback):
    def __init__(self, moments):
        self.moments = moments

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) in self.moments and not finders.in_trial():
            JOURNAL.append(("answers", True, *both_answers(trainer, module)))


def both_answers(trainer, model):
    size = finders.scale_batch_size(trainer, model, mode="binsearch", margin=0)
    return size.suggestion(), size.limiting_rank, finders.lr_find(trainer, model, num_training=6).suggestion()


@pytest.mark.parametrize(("count", "moments"), [(2, ["before", (0, 0), (1, 2)]), (3, [(0, 0)])])
def test_searches_before_and_inside_a_run_agree_and_leave_no_trace(count, moments):
    """With three ranks, the order of DDP's sums counts, and it is settled after the first batch."""

    def run(searches):
        model = model_of_this_rank(limit=9 if rank() == 1 else 14)
        trainer = ddp_trainer(Search(searches), accumulate_grad_batches=2)
        answers = [both_answers(trainer, model)] if "before" in searches else []
        trainer.fit(model)
        return answers + [entry[2:] for entry in JOURNAL if entry[0] == "answers"], outcome(trainer, model)

    searched, plain = on_ranks(count, run, moments), on_ranks(count, run, [])
    assert [each[1] for each in searched] == [each[1] for each in plain]
    assert all(each[0] == searched[0][0] for each in searched)
    assert [answer[:2] for answer in searched[0][0]] == [(9, 1)] * len(moments)


def test_every_door_equals_the_run_by_hand_and_only_rank_0_speaks():
    def run(door, **values):
        said = []
        handler = logging.Handler()
        handler.emit = said.append
        logging.getLogger("pytorch_lightning.snaptune").addHandler(handler)
        model, size, rate = model_of_this_rank(limit=10, **values), {"effective_batch_size": 32}, {"num_training": 8}
        if door == "tune":
            trainer = ddp_trainer(cls=facades.Trainer)
            trainer.tune(model, scale_batch_size_kwargs=size, lr_find_kwargs=rate)
        elif door == "callbacks":
            trainer = ddp_trainer(facades.LearningRateFinder(num_training_steps=8), facades.BatchSizeFinder(**size))
        else:
            trainer = ddp_trainer(accumulate_grad_batches=2)
        trainer.fit(model)
        return dict(model.hparams), outcome(trainer, model), len(said)

    tuned, by_callbacks = on_ranks(2, run, "tune"), on_ranks(2, run, "callbacks")
    assert (tuned[0][0]["batch_size"], tuned[0][2], tuned[1][2]) == (8, 1, 0)
    assert [each[:2] for each in tuned] == [each[:2] for each in by_callbacks]
    assert [each[2] for each in by_callbacks] == [2, 0]
    assert [each[:2] for each in tuned] == [each[:2] for each in on_ranks(2, lambda: run(None, **tuned[0][0]))]


def test_one_rank_running_out_in_backward_fails_the_trial_for_all():
    class InBackward(Synchronised):
        def forward(self, x):
            hidden = self.backbone(x)
            if rank() == 0 and len(x) > 5 and hidden.requires_grad:
                hidden.register_hook(self.fail)
            return self.head(hidden)

        def fail(self, grad):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def run():
        result = finders.scale_batch_size(ddp_trainer(), model_of_this_rank(InBackward))
        return result.suggestion(), result.limiting_rank, "rank 0" in str(result)

    assert on_ranks(2, run) == [(4, 0, True)] * 2


@needs_rlimit
def test_the_size_fits_the_rank_with_the_least_real_memory():
    def run():
        torch.backends.mkldnn.enabled = False
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
        ddp_trainer(max_steps=1).fit(Classifier())  # so that gloo's threads are not counted
        model, trainer = Classifier(rows=8192), ddp_trainer(max_steps=3)
        model.backbone = nn.Sequential(nn.Linear(5, 8192), *(nn.GELU() for _ in range(4)), nn.Linear(8192, 8))
        limit_memory((900, 200)[rank()] << 20)
        tuner = facades.Tuner(trainer)
        size = tuner.scale_batch_size(model, mode="binsearch")
        trainer.fit(model)
        return size, tuner.results["scale_batch_size"].limiting_rank, sizes()[-1]

    first, second = on_ranks(2, run)
    assert first == second == (first[0], 1, first[0])
    assert 400 < first[0] < 1300  # a sample takes about 0.2 MB


@pytest.mark.parametrize("hook", ["setup", "train_dataloader", "training_step", "on_after_backward"])
def test_an_error_on_one_rank_ends_all_and_is_shown(hook):
    def broken(self, *args, **kwargs):
        if rank() == 1 and finders.in_trial():
            raise KeyError("a typo")
        return getattr(Synchronised, hook)(self, *args, **kwargs)

    def run():
        model, trainer, errors = model_of_this_rank(type("Broken", (Synchronised,), {hook: broken})), ddp_trainer(), []
        before = snapshot.capture(trainer, model)
        for finder in (finders.lr_find, finders.scale_batch_size):
            with pytest.raises(Exception, match="a typo") as caught:
                finder(trainer, model)
            errors.append((caught.type is KeyError, isinstance(caught.value, finders.SearchError)))
            assert rank() or "rank 1" in str(caught.value)
        return errors, snapshot.diff(before, snapshot.capture(trainer, model))

    assert on_ranks(2, run) == [([(False, True)] * 2, []), ([(True, False)] * 2, [])]


def test_an_error_on_one_rank_in_a_search_in_mid_run_ends_the_run_on_all():
    class Broken(Classifier):
        def on_after_backward(self):
            if rank() == 1 and finders.in_trial():
                raise KeyError("a typo")

    def run():
        trainer = ddp_trainer(facades.LearningRateFinder(epochs=[1]))
        with pytest.raises(Exception, match="a typo"):
            trainer.fit(seeded(Broken, rows=64))
        return trainer.current_epoch

    assert on_ranks(2, run) == [1, 1]


def test_finetuning_keeps_unfrozen_parameters_in_step():
    def run():
        model, callback = model_of_this_rank(), facades.Finetuning(("freeze_unfreeze", 1), lr_find={"num_training": 6})
        ddp_trainer(callback).fit(model)
        return [parameter.tolist() for parameter in model.parameters()], list(callback.results)

    first, second = on_ranks(2, run)
    assert first == second
    assert first[0][0] != seeded(Synchronised).backbone[0].weight.tolist()


class Saver(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) in ((0, 1), (1, 2)):  # after the first step, and in mid-accumulation
            snapshot.capture(trainer, url=f"epoch-{trainer.current_epoch}")


@pytest.mark.parametrize("count", [2, 3])
def test_exact_resume(count):
    def run(url, *callbacks):
        model = seeded(Synchronised, seed=rank() + 10 * bool(url))
        trainer = ddp_trainer(*callbacks, accumulate_grad_batches=2)
        if url:
            snapshot.restore(url, trainer, model)
        trainer.fit(model)
        return outcome(trainer, model)

    def runs():
        warnings.filterwarnings("error", "The snapshot")
        return run(None), run(None, Saver()), run("epoch-0"), run("epoch-1")

    for unbroken, *others in on_ranks(count, runs):
        for other in others:
            assert other == unbroken | {"steps": unbroken["steps"][-len(other["steps"]) :]}
    with pytest.raises(snapshot.UsageError, match=f"world size {count}, and this Trainer has 1"):
        snapshot.restore("epoch-1", make_trainer(), Synchronised())


def test_replicated_tensors_are_stored_once_and_only_a_whole_snapshot_counts():
    def run():
        model, trainer = Classifier(), ddp_trainer(max_steps=2)
        model.backbone = nn.Sequential(nn.Linear(5, 600), nn.Linear(600, 600), nn.Linear(600, 8))
        trainer.fit(model)
        whole = snapshot.capture(trainer, url="saved")
        if rank() == 1:
            import resource
            import signal

            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        with pytest.raises(snapshot.StorageError, match="Could not write"):
            snapshot.capture(trainer, url="saved")
        torch.distributed.barrier()
        return whole.nbytes, snapshot.diff(whole, snapshot.load("saved"))

    (size, differences), _ = on_ranks(2, run)
    files = sorted(pathlib.Path("saved").iterdir())
    assert differences == []
    assert [file.name.split("-")[0] for file in files] == ["manifest.json", "payload", "payload", "rank"]
    assert sum(file.stat().st_size for file in files) < 1.1 * size
    assert json.loads(files[0].read_text())["world_size"] == 2


def test_recovery_is_refused_by_name():
    def run():
        with pytest.raises(snapshot.UsageError, match=r"OutOfMemoryRecovery does not work with DDPStrategy.*BatchSize"):
            ddp_trainer(facades.OutOfMemoryRecovery()).fit(Classifier())
        return len(JOURNAL)

    assert on_ranks(2, run) == [0, 0]


@pytest.mark.parametrize("name", ["DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy"])
def test_other_strategies_are_refused_by_name(name):
    trainer = make_trainer()
    # None of them can be built on this machine.
    trainer.strategy.__class__ = getattr(pl.strategies, name)
    for call in (finders.lr_find, finders.scale_batch_size, snapshot.capture, facades.tune):
        with pytest.raises(snapshot.UsageError, match=f"does not work with {name}.*by hand"):
            call(trainer, Classifier())
    assert os.listdir() == JOURNAL == []


@pytest.mark.parametrize("time_limit", [None, 0.5])
def test_a_bare_tune_agrees_on_all_ranks_and_counts_them(time_limit):
    def run():
        trainer, model = ddp_trainer(cls=facades.Trainer), model_of_this_rank(rows=512, limit=(40, 20)[rank()])
        limit = time_limit and time_limit * (1, 100)[rank()]
        found = trainer.tune(model, time_limit=limit)
        size = trainer.tuner.results["scale_batch_size"]
        return size.suggestion() * (size.planned_steps or 0), found["scale_batch_size"], found["lr_find"].suggestion()

    first, second = on_ranks(2, run)
    assert first == second
    assert first[0] == 2 * 512 / 2 or time_limit  # which may end the search before the run is measured


def test_the_slowest_ranks_loader_sets_the_workers_and_the_ranks_share_the_cpus(brief_timings):
    def run():
        model, trainer = seeded(Job, 3 * SLOW * rank() + 1e-6), ddp_trainer()
        tuner = facades.Tuner(trainer)
        found = tuner.find_num_workers(model, max_workers=2)
        with mock.patch("os.sched_getaffinity", lambda _: {0, 1}):
            limited = finders.find_num_workers(trainer, seeded(Job, SLOW))
        late = finders.find_num_workers(trainer, seeded(Job, SLOW), time_limit=0.1)
        return found, tuner.results["num_workers"].to_dict(), limited.limited_by, len(limited.trials), late.cut_short

    first, second = on_ranks(2, run)
    assert first == second and (first[0], *first[2:]) == (2, "cpus", 2, True)


def test_a_loader_that_fails_in_one_ranks_workers_gets_none_on_all(brief_timings):
    def fail(worker):
        assert not rank(), "not here"

    def run():
        return finders.find_num_workers(ddp_trainer(), seeded(Job, SLOW, loader={"worker_init_fn": fail}))

    assert [(each.suggestion(), each.limited_by) for each in on_ranks(2, run)] == [(0, "failure")] * 2


def test_a_comparison_agrees_on_all_ranks_and_the_run_is_the_run_by_hand():
    def run(by_hand):
        trainer = ddp_trainer(pl.callbacks.EarlyStopping("val_loss", patience=2), max_epochs=3)
        model, said = model_of_this_rank(Classifier, rows=128, lr=1e-5), None
        if by_hand:
            model.hparams.lr = 0.03
        else:
            with finders.trial_runs(trainer, model) as try_out:
                score = try_out({"lr": 0.03}).score
            said = facades.Tuner(trainer).compare(model, {"lr": [1e-4, 0.03, 1e30]}).to_dict(), score
        trainer.fit(model)
        return said, [each.tolist() for each in model.parameters()], trainer.callback_metrics["val_loss"].item()

    compared, by_hand = on_ranks(2, run, False), on_ranks(2, run, True)
    assert compared[0][0] == compared[1][0]
    result, score = compared[0][0]
    assert result["suggestion"] == {"lr": 0.03}
    assert [each[1:] for each in compared] == [each[1:] for each in by_hand]
    assert score == pytest.approx((by_hand[0][2] + by_hand[1][2]) / 2, rel=1e-5)


class Centred(Synchronised):
    """Its steps also read a buffer that each rank updates by its own batches."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.centre)


@pytest.mark.parametrize(("accumulation", "broadcasts"), [(1, True), (2, True), (1, False)])
def test_a_whole_trial_of_a_model_with_buffers_scores_what_the_fit_scores(accumulation, broadcasts):
    def run():
        strategy = pl.strategies.DDPStrategy(broadcast_buffers=broadcasts)
        trainer = ddp_trainer(strategy=strategy, max_epochs=2, accumulate_grad_batches=accumulation)
        model = model_of_this_rank(Centred)
        with finders.trial_runs(trainer, model, monitor="val_loss") as try_out:
            score = try_out({}).score
        trainer.fit(model)
        return score, trainer.callback_metrics["val_loss"].item()

    (score, first), (_, second) = on_ranks(2, run)
    assert score == pytest.approx((first + second) / 2, rel=1e-5)


def test_a_trial_that_diverges_on_one_rank_does_so_on_all():
    class Checks(Classifier):
        def training_step(self, batch, batch_idx):
            if rank() and self.hparams.lr == 1 and batch_idx == 2:
                loss = float("nan")
                raise ValueError(f"The loss is {loss}.")
            return super().training_step(batch, batch_idx)

    def run():
        with finders.trial_runs(ddp_trainer(), seeded(Checks, rows=64), monitor="val_loss") as try_out:
            return [try_out({"lr": rate}).diverged for rate in (1, 0.01)]

    assert on_ranks(2, run) == [[True, False]] * 2


def test_the_groups_beside_the_backend_have_the_strategys_timeout():
    def run():
        strategy = pl.strategies.DDPStrategy(timeout=datetime.timedelta(seconds=4321))
        with mock.patch("torch.distributed.new_group", wraps=torch.distributed.new_group) as new_group:
            finders.scale_batch_size(ddp_trainer(strategy=strategy), model_of_this_rank(), max_val=2)
        return {call.kwargs["timeout"].seconds for call in new_group.call_args_list}

    assert on_ranks(2, run) == [{4321}] * 2


def test_a_search_may_start_while_a_snapshot_is_being_written(monkeypatch):
    commit = Folder.commit

    def commit_in_the_search(folder, content):
        deadline = time.monotonic() + 5
        while not any(step[1] for step in JOURNAL) and time.monotonic() < deadline:
            time.sleep(0.001)
        commit(folder, content)

    def run(*callbacks):
        model, trainer = model_of_this_rank(), ddp_trainer(*callbacks)
        trainer.fit(model)
        return outcome(trainer, model)

    monkeypatch.setattr(Folder, "commit", commit_in_the_search)
    finder = facades.LearningRateFinder(num_training_steps=8, update_attr=False, epochs=[1])
    assert on_ranks(2, run, facades.AutoResume("runs", every_n_steps=11), finder) == on_ranks(2, run)
