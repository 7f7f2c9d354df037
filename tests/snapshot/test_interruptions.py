"""Snapshots from `on_exception` and from signal handlers: they resume exactly, or are refused as they are taken."""

import signal
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl

import facades
import finders
import snapshot
from tests import kit

PLAN = {}  # off the callback, so that no restore can rewind it


@pytest.fixture(autouse=True)
def harmless_signals():
    handlers = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGTERM, signal.SIGUSR1)}
    PLAN.clear()
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


class Preempted(pl.Callback):
    def at(self, *place):
        if PLAN.get("place") == (*place, finders.in_trial()):
            PLAN.pop("place")
            PLAN["action"]()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.at("train", trainer.current_epoch, batch_idx)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.at("val", trainer.current_epoch, batch_idx)

    def on_before_backward(self, trainer, module, loss):
        self.at("backward", trainer.global_step)

    def on_exception(self, trainer, module, exception):
        PLAN["taken"] = snapshot.capture(trainer, url=PLAN.get("url", "last"))


def job(searches=False, seed=0):
    more = [facades.Finetuning(("freeze_unfreeze", 1), lr_find={"num_training": 8})] if searches else []
    flags = {"limit_val_batches": 0} if searches else {}  # or the first search would go through all epochs
    return kit.make_trainer(Preempted(), *more, accumulate_grad_batches=2, **flags), kit.seeded(seed=seed)


def finished(trainer, model):
    trainer.fit(model)
    return kit.outcome(trainer, model) | {"steps": None}


@pytest.mark.filterwarnings("error:The snapshot")
@pytest.mark.parametrize(
    "place",
    [("train", 1, 2, False), ("train", 0, 4, False), ("val", 1, 0, False), ("val", 2, 1, False), ("train", 1, 1, True)],
    ids=str,
)
@pytest.mark.parametrize("is_new", [True, False])
def test_a_fit_that_sigterm_ended_goes_on_exactly(place, is_new):
    expected = finished(*job(place[-1]))
    PLAN.update(place=place, action=lambda: signal.raise_signal(signal.SIGTERM))
    trainer, model = job(place[-1])
    with pytest.raises(SystemExit):
        trainer.fit(model)
    if is_new:
        trainer, model = job(place[-1], seed=5)
    snapshot.restore("last", trainer, model)
    assert finished(trainer, model) == expected


def fail():
    raise ConnectionError


def test_after_another_exception_the_last_good_snapshot_is_not_overwritten():
    trainer, model = job()
    snapshot.capture(trainer, model, url="last")
    PLAN.update(place=("backward", 2, False), action=fail)
    with pytest.raises(snapshot.UsageError, match=r"on_exception.*ConnectionError.*on_train_batch_end"):
        trainer.fit(model)
    assert snapshot.load("last").loops.global_step == 0


def test_one_in_memory_gives_its_state_back_with_a_warning():
    PLAN.update(place=("backward", 2, False), action=fail, url=None)
    trainer, model = job()
    with pytest.raises(ConnectionError):
        trainer.fit(model)
    with pytest.warns(UserWarning, match="on_exception"):
        snapshot.restore(PLAN["taken"], *job())


@pytest.mark.parametrize("caller", ["signal handler", "another thread"])
def test_a_capture_that_cuts_into_the_run_is_refused_at_once(caller):
    (trainer, model), errors = job(), []

    def save(*_):
        try:
            snapshot.capture(trainer, url="last")
        except snapshot.UsageError as error:
            errors.append(str(error))

    def interrupt():
        if caller == "signal handler":
            return signal.raise_signal(signal.SIGUSR1)
        (thread := threading.Thread(target=save)).start()
        return thread.join()

    signal.signal(signal.SIGUSR1, save)
    PLAN.update(place=("train", 1, 2, False), action=interrupt)
    trainer.fit(model)
    assert caller in errors[0] and not Path("last").exists()


def test_a_stored_snapshot_from_inside_a_step_gets_a_warning_and_a_preserved_block_none(recwarn):
    trainer, model = job()

    def both():
        with snapshot.preserved(trainer, url="block"):
            assert not [each for each in recwarn if "No fit can continue" in str(each.message)]
        with pytest.warns(UserWarning, match="No fit can continue.*optimizer_step"):
            snapshot.capture(trainer, url="last")

    PLAN.update(place=("backward", 2, False), action=both)
    trainer.fit(model)
    assert Path("last").exists()
