"""A schedule keeps its course over the data when the batch size changes in mid-run."""

import contextlib
import functools
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

import finders
from facades import AutoResume, BatchSizeFinder
from tests.kit import Classifier, make_trainer, seeded

RATES = []  # the epoch and the rate of each real step


def linear(step, *, total):
    return max(0, 1 - step / total)


SCHEDULES = {
    "lambda": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: linear(step, total=total)),
    "partial": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, functools.partial(linear, total=total)),
    "milestones": lambda optimizer, total: lr_scheduler.MultiStepLR(optimizer, [total // 2, total * 3 // 4]),
    "exponential": lambda optimizer, total: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "restarts": lambda optimizer, total: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7),
    "sequence": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.1, 1, 8), SCHEDULES["lambda"](optimizer, total - 8)], [8]
    ),
}


class Scheduled(Classifier):
    crash_at = None

    def __init__(self, schedule):
        super().__init__(rows=32)
        self.schedule = schedule

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = SCHEDULES[self.schedule](optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        if not finders.in_trial():
            if self.global_step == Scheduled.crash_at:
                raise ConnectionError
            RATES.append((self.current_epoch, optimizer.param_groups[0]["lr"]))


def rates(schedule, *callbacks, **arguments):
    RATES.clear()
    trainer = make_trainer(*callbacks, max_epochs=4, limit_val_batches=0)
    trainer.fit(seeded(Scheduled, schedule), **arguments)
    return list(RATES)


def at_epoch_starts(course):
    return dict(reversed(course))


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_epoch_starts_at_the_rate_that_it_would_have_had(schedule, size):
    resized = rates(schedule, BatchSizeFinder(max_val=size, epochs=[1]))
    assert len(resized) == 4 + 3 * 32 // size and resized[-1][1] > 0
    assert at_epoch_starts(resized) == pytest.approx(at_epoch_starts(rates(schedule)))


@pytest.mark.parametrize("way", ["snapshot", "checkpoint"])
def test_the_pace_outlasts_a_restart(way, monkeypatch):
    class Saves(BatchSizeFinder):
        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 1 and not finders.in_trial():
                trainer.save_checkpoint("run.ckpt")
                pickle.dumps(trainer.lr_scheduler_configs[0].scheduler)

    def callbacks():
        return Saves(max_val=2, epochs=[1]), *[AutoResume("run", every_n_steps=11)] * (way == "snapshot")

    undisturbed = rates("partial", Saves(max_val=2, epochs=[1]))
    with monkeypatch.context() as patches, pytest.raises(ConnectionError):
        patches.setattr(Scheduled, "crash_at", 25)
        rates("partial", *callbacks())
    resumed = rates("partial", *callbacks(), ckpt_path="run.ckpt" if way == "checkpoint" else None)
    assert resumed == undisturbed[22 if way == "snapshot" else 20 :]


def test_a_warm_up_and_cosine_is_stretched_each_time_the_run_gets_longer(monkeypatch):
    def warm_cosine(optimizer, total):
        parts = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.CosineAnnealingLR(optimizer, total - 3)]
        return lr_scheduler.SequentialLR(optimizer, parts, [3])

    def run(epochs, crash_at=None):
        monkeypatch.setattr(Scheduled, "crash_at", crash_at)
        RATES.clear()
        with contextlib.suppress(ConnectionError):
            make_trainer(AutoResume("runs", every_n_steps=1), max_epochs=epochs).fit(seeded(Scheduled, "warm cosine"))
        return [rate for _, rate in RATES]

    monkeypatch.setitem(SCHEDULES, "warm cosine", warm_cosine)
    run(4, crash_at=9)
    for course in (run(6), run(8)):
        assert course == sorted(course, reverse=True) and course[-1] < course[0] / 10
