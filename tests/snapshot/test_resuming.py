import collections
import gc
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import snapshot
from snapshot.objects.shapes import Policy
from snapshot.objects.walk import LARGE_BYTES
from tests import kit
from tests.snapshot.resuming_kit import MOMENTS, Run, rest_of
from tests.snapshot.setups import SETUPS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PLACES = ("first", "last", "module")
MID_EPOCH = ("on_train_batch_end", 6)
WARNS = {"growing": "as it lacks them", "moving_average": "avg_fn", "persistent_workers": "persistent workers"}
MANY_PROCESSES = pytest.mark.integration
CASES = [
    pytest.param(
        name,
        marks=[MANY_PROCESSES] * any(word in name for word in ("workers", "stateful_loader", "rich", "configured")),
    )
    for name in SETUPS
]


def check(got, whole, done, name, moment):
    got["warnings"] = [message for message in got["warnings"] if name not in WARNS or WARNS[name] not in message]
    assert got == rest_of(whole, done), (moment, *got["warnings"])


def moved(taken):
    """A copy in another folder has no live half, as in another process."""
    return shutil.copytree(taken.url, f"{taken.url}-copy")


def check_both_ways(name, place, moments, in_turn=False):
    """On the captured objects and on new ones; `in_turn`, each moment gets only one of the two."""
    run = Run(name, place)
    whole, taken = run.fit_and_capture(moments, "snapshots")
    assert taken
    for turn, (moment, (each, done)) in enumerate(taken.items()):
        if not in_turn or turn % 2:
            check(run.resume(each), whole, done, name, moment)
        if not in_turn or not turn % 2:
            check(Run(name, place, seed=9).resume(moved(each)), whole, done, name, moment)
    return whole


@pytest.mark.parametrize(("name", "place"), [("callbacks", "first"), ("accumulation", "module")])
def test_resumes_from_every_hook(name, place):
    assert check_both_ways(name, place, MOMENTS, in_turn=place == "module") == Run(name, place).fit()


@pytest.mark.parametrize("name", CASES)
def test_resumes_in_every_setup(name):
    """Mid-epoch on new objects, and on the same ones at a moment that differs from one set-up to the next."""
    if name == "moving_average" and not hasattr(pl.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    index = list(SETUPS).index(name)
    check_both_ways(name, PLACES[index % 3], [MID_EPOCH, MOMENTS[index * 7 % len(MOMENTS)]], in_turn=True)


@pytest.mark.parametrize(
    ("name", "moment"),
    [
        ("datamodule", ("on_validation_batch_end", 0)),
        ("datamodule", ("on_validation_batch_start", 2)),
        ("reporting", ("on_validation_end", -1)),
        ("averaging", ("on_train_end", 0)),
        ("averaging", ("on_train_batch_end", -2)),
        ("iterable", ("on_train_batch_end", 4)),
        ("own_fetching", ("on_train_batch_start", 7)),
        ("by_steps", ("on_train_batch_end", -1)),
    ],
)
def test_resumes_at_awkward_moments(name, moment):
    check_both_ways(name, "first", [moment])


@pytest.mark.integration
def test_resumes_in_a_new_process():
    cases, expected = [], []
    for name in ("plain", "schedulers", "callbacks", "averaging", "finetuning", "metrics", "datamodule", "late_layers"):
        whole, taken = Run(name).fit_and_capture([MID_EPOCH, ("on_train_epoch_end", 1)], name)
        cases += [(name, "first", each.url) for each, _ in taken.values()]
        expected += [rest_of(whole, done) for _, done in taken.values()]
    command = [sys.executable, "-m", "tests.snapshot.resuming_kit", json.dumps(cases), "outcomes"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert pickle.loads(Path("outcomes").read_bytes()) == expected


def test_one_snapshot_in_memory_resumes_again_and_again():
    run = Run("schedulers")
    whole, taken = run.fit_and_capture([MID_EPOCH])
    each, done = taken[MID_EPOCH]
    for target, source in ((run, each), (run, each.url), (Run("schedulers", seed=9), each)):
        assert target.resume(source) == rest_of(whole, done)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_resumes_after_a_crash(error):
    whole, run, taken = Run("accumulation").fit(), Run("accumulation"), []

    def crash(trainer, hook):
        if hook == "on_train_batch_end" and len(kit.steps()) == 6:
            taken.append((snapshot.capture(trainer, url="last"), len(kit.JOURNAL)))
        if len(kit.steps()) == 9:
            raise error

    with pytest.raises((RuntimeError, SystemExit)):
        run.fit(crash)
    assert run.resume("last") == rest_of(whole, taken[0][1])


def test_a_resumed_run_can_be_captured_and_resumed_at_the_same_url():
    whole = Run("plain").fit()
    for stop in (3, 5, 11, None):
        run = Run("plain", seed=0 if stop == 3 else stop or 1)
        if stop != 3:
            snapshot.restore("last", run.trainer, run.model)

        def save(trainer, hook, stop=stop):
            if hook == "on_train_batch_end" and trainer.global_step == stop:
                snapshot.capture(trainer, url="last")

        assert run.fit(save)["weights"] == whole["weights"]


@pytest.mark.parametrize("moment", [("on_train_epoch_end", -1), ("on_train_end", 0)])
def test_a_longer_trainer_goes_on_from_the_end(moment):
    _, taken = Run("plain").fit_and_capture([moment], "snapshots")
    long = Run("plain")
    with snapshot.override(long.trainer, max_epochs=5):
        whole = long.fit()
    resumed = Run("plain", seed=9)
    with snapshot.override(resumed.trainer, max_epochs=5):
        assert resumed.resume(moved(taken[moment][0])) == rest_of(whole, taken[moment][1])


def test_a_new_trainer_keeps_its_own_folder_for_checkpoints():
    _, taken = Run("callbacks").fit_and_capture([MID_EPOCH], "snapshots")
    before, run = sorted(Path("checkpoints").iterdir()), Run("callbacks")
    run.trainer.checkpoint_callback.dirpath = str(Path("elsewhere").absolute())
    run.resume(moved(taken[MID_EPOCH][0]))
    assert run.trainer.checkpoint_callback.dirpath.endswith("elsewhere")
    assert sorted(Path("checkpoints").iterdir()) == before


def test_validating_first_leaves_the_resume_waiting():
    whole, taken = Run("plain").fit_and_capture([MID_EPOCH], "snapshots")
    run = Run("plain", seed=9)
    snapshot.restore(moved(taken[MID_EPOCH][0]), run.trainer, run.model)
    assert (run.trainer.current_epoch, run.trainer.global_step) == (1, 7)
    run.trainer.validate(run.model, verbose=False)
    assert run.fit()["weights"] == whole["weights"]


def test_a_checkpoint_or_another_model_is_refused_for_the_resumed_fit():
    run = Run("plain")
    _, taken = run.fit_and_capture([MID_EPOCH])
    run.trainer.save_checkpoint("a.ckpt")
    snapshot.restore(taken[MID_EPOCH][0], run.trainer)
    with pytest.raises(snapshot.UsageError, match="ckpt_path"):
        run.trainer.fit(run.model, ckpt_path="a.ckpt")
    with pytest.raises(snapshot.UsageError, match="another model"):
        run.trainer.fit(kit.Classifier())


def test_no_fit_continues_from_inside_a_step():
    taken = []
    trainer = kit.make_trainer(
        pl.callbacks.LambdaCallback(on_after_backward=lambda trainer, _: taken.append(snapshot.capture(trainer))),
        max_steps=2,
    )
    trainer.fit(model := kit.Classifier())
    weight = model.head[1].weight.clone()
    with pytest.raises(snapshot.UsageError, match="on_train_batch_end"):
        snapshot.restore(taken[0], trainer)
    assert torch.equal(weight, model.head[1].weight)


@pytest.mark.parametrize("name", ["accumulation", "metrics", "iterable"])
@pytest.mark.parametrize(
    ("hook", "first", "later"),
    [
        ("on_train_batch_end", 1, 3),
        ("on_train_batch_end", 2, 7),
        ("on_train_batch_end", 2, 4),
        ("on_train_epoch_start", 0, 2),
        ("on_train_epoch_end", 0, 1),
        ("on_validation_end", 0, 1),
    ],
)
def test_restoring_inside_a_fit_goes_back(name, hook, first, later):
    whole, calls, taken = Run(name).fit(), [], []

    def go_back(trainer, now):
        if now == hook:
            calls.append(len(kit.JOURNAL))
            if len(calls) == first + 1:
                taken.append(snapshot.capture(trainer))
            elif len(calls) == later + 1:
                snapshot.restore(taken[0], trainer)
                del kit.JOURNAL[calls[first] :]

    assert Run(name).fit(go_back) == whole


@pytest.mark.parametrize("holder", [None, list, lambda: collections.deque(maxlen=1)])
def test_a_callback_keeps_its_snapshots_through_a_restore_and_no_longer(holder):
    class GoesBack(pl.Callback):
        def __init__(self):
            self.kept = holder and holder()

        def on_train_epoch_end(self, trainer, model):
            ends.append(trainer.current_epoch)
            if len(ends) in (3, 4):
                snapshot.restore(self.kept[-1] if holder else self.kept, trainer)
                return
            taken = snapshot.capture(trainer)
            alive.add(taken)
            self.kept.append(taken) if holder else setattr(self, "kept", taken)

    ends, alive, callback = [], weakref.WeakSet(), GoesBack()
    kit.make_trainer(callback, max_epochs=4).fit(kit.Classifier())
    gc.collect()
    assert ends == [0, 1, 2, 2, 2, 3]
    assert len(alive) == (4 if holder is list else 1)


def test_a_layer_that_the_run_has_put_in_the_place_of_none_comes_back():
    def build():
        model = kit.Classifier()
        model.teacher = None
        return model

    model, other = build(), build()
    model.teacher = torch.nn.Linear(2, 2)
    taken = snapshot.capture(kit.make_trainer(), model, url="taken")
    with pytest.warns(UserWarning, match="as it lacks them"):
        snapshot.restore(moved(taken), kit.make_trainer(), other)
    assert torch.equal(other.teacher.weight, model.teacher.weight)


def test_restoring_from_another_hook_is_refused():
    taken = []

    def go_back(trainer, hook):
        if hook == "on_train_start":
            taken.append(snapshot.capture(trainer))
        elif hook == "on_train_epoch_end":
            snapshot.restore(taken[0], trainer)

    with pytest.raises(snapshot.UsageError, match=r"on_train_start.*on_train_epoch_end"):
        Run("plain").fit(go_back)


@pytest.mark.integration
def test_snapshots_keep_no_workers_alive():
    before, run = set(multiprocessing.active_children()), Run("workers")
    _, taken = run.fit_and_capture([("on_train_batch_end", 1), MID_EPOCH])
    assert set(multiprocessing.active_children()) <= before
    run.resume(taken[MID_EPOCH][0])
    assert set(multiprocessing.active_children()) <= before


def test_a_large_batch_is_not_taken_for_data(monkeypatch):
    monkeypatch.setattr("snapshot.objects.walk.SMALL_BYTES", 0)
    monkeypatch.setitem(LARGE_BYTES, Policy.PLAIN, 100)
    check_both_ways("iterable", "first", [("on_train_batch_start", 7)])


def test_a_loader_that_only_hands_on_a_dataloaders_iterator_can_be_captured():
    class Wrapper:
        def __init__(self, loader):
            self._loader = loader

        def __iter__(self):
            return iter(self._loader)

    class Stores(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                snapshot.capture(trainer, url="wrapped")

    first = kit.seeded()
    kit.make_trainer(Stores()).fit(first, Wrapper(first.train_dataloader()))
    whole = kit.steps()
    trainer, second = kit.make_trainer(), kit.seeded()
    snapshot.restore("wrapped", trainer, second)
    trainer.fit(second, Wrapper(second.train_dataloader()))
    assert kit.steps() == whole[2:]
