"""A restart gives the run another length. A schedule that the script makes for it goes on as if it had begun so."""

import contextlib
import itertools
import json
import math

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import BackboneFinetuning
from torch.optim import lr_scheduler as schedulers

import finders
from facades import AutoResume, BatchSizeFinder
from snapshot import UsageError
from snapshot.restart.script import Script
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import Classifier, make_trainer, seeded

pytestmark = pytest.mark.slow

RATES = []


class Table(schedulers.LRScheduler):
    def __init__(self, optimizer, steps):
        self.lr_schedule = np.linspace(1, 0, steps + 1)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * float(self.lr_schedule[self.last_epoch]) for rate in self.base_lrs]


class HandsOver(schedulers.LRScheduler):
    """A warm-up whose own count stands still once the scheduler that it holds has taken over."""

    def __init__(self, optimizer, steps):
        self.after, self.is_over = schedulers.CosineAnnealingLR(optimizer, steps - 2), False
        super().__init__(optimizer)

    def get_lr(self):
        self.is_over = self.last_epoch > 1
        return self.after.get_last_lr() if self.is_over else [rate / 2 for rate in self.base_lrs]

    def step(self):
        self.after.step() if self.is_over else super().step()


class KeepsItsPeak(schedulers.LRScheduler):
    def __init__(self, optimizer, steps):
        self.max_lr, self.steps = optimizer.param_groups[0]["lr"], steps
        super().__init__(optimizer)

    def get_lr(self):
        return [self.max_lr * (1 - self.last_epoch / self.steps)]


class CountsItself(schedulers.LRScheduler):
    def __init__(self, optimizer, steps):
        self.steps, self.done = steps, -1
        super().__init__(optimizer)

    def step(self):
        self.done += 1
        self._last_lr = self.optimizer.param_groups[0]["lr"] = self.base_lrs[0] * (1 - self.done / self.steps)


def warm_up(optimizer, steps):
    return schedulers.LinearLR(optimizer, 0.1, total_iters=steps)


def root(optimizer, steps):
    return schedulers.LambdaLR(optimizer, lambda step: math.sqrt(1 - step / steps))


def long_warm_up(optimizer, steps):
    return schedulers.LambdaLR(optimizer, lambda step: (step + 1) / 18 if step < 17 else (steps - step) / steps)


SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "one cycle": lambda optimizer, steps: schedulers.OneCycleLR(optimizer, 0.01, total_steps=steps),
    "table": Table,
    "wrapper": HandsOver,
    "own peak": KeepsItsPeak,
    "own count": CountsItself,
    "long warm-up": long_warm_up,
    "sequence": lambda optimizer, steps: schedulers.SequentialLR(
        optimizer, [warm_up(optimizer, steps // 4), root(optimizer, steps - steps // 4)], [steps // 4]
    ),
    "sequence of functions": lambda optimizer, steps: schedulers.SequentialLR(
        optimizer, [warm_up(optimizer, 2), root(optimizer, steps - 2)], [2]
    ),
    "chain": lambda optimizer, steps: schedulers.ChainedScheduler(
        [warm_up(optimizer, 3), schedulers.CosineAnnealingLR(optimizer, steps)]
    ),
}
EDITS = {
    "size": ({"batch_size": 4}, {}),
    "limit": ({}, {"max_epochs": 6}),
    "both": ({"batch_size": 20}, {"max_epochs": 12}),
    "as many steps": ({"batch_size": 20}, {"max_epochs": 10}),
    "accumulation": ({"batch_size": 2}, {"accumulate_grad_batches": 2}),
    "data": ({"rows": 80}, {}),
}


class Model(Classifier):
    def __init__(self, schedule, batch_size=8, rows=40, lr=0.01):
        super().__init__(lr, batch_size, rows)
        self.schedule = schedule

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], self.schedules(optimizer, self.trainer.estimated_stepping_batches)

    def schedules(self, optimizer, steps):
        return [{"scheduler": SCHEDULES[self.schedule](optimizer, steps), "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        if not finders.in_trial():
            RATES.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]))


def rates(model, *callbacks, crash_at=None, url="runs", max_epochs=4, **flags):
    At.step, At.action = crash_at, crash
    RATES.clear()
    with contextlib.suppress(Crash):
        make_trainer(At(), *callbacks, AutoResume(url, every_n_steps=1), max_epochs=max_epochs, **flags).fit(model)
    return list(RATES)


def assert_ends_like(course, fresh):
    assert course and np.allclose(course, fresh[-len(course) :], rtol=1e-9, atol=0)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("schedule", "crash_at"), [*zip(SCHEDULES, itertools.cycle([10, 8])), ("one cycle", 10)])
def test_the_rates_are_those_of_the_edited_script(schedule, crash_at, edit):
    settings, flags = EDITS[edit]
    rates(seeded(Model, schedule), crash_at=crash_at)
    course = rates(seeded(Model, schedule, **settings), **flags)
    course = course[-20:] if edit == "data" else course  # the epoch under way keeps its old samples
    assert_ends_like(course, rates(seeded(Model, schedule, **settings), url="fresh", **flags))


@pytest.mark.parametrize("schedule", ["cosine", "table", "sequence", "wrapper"])
def test_a_finished_run_goes_on_at_the_longer_runs_rate(schedule):
    class ByEpoch(Model):
        def schedules(self, optimizer, steps):
            return [SCHEDULES[schedule](optimizer, self.trainer.max_epochs)]

    rates(seeded(ByEpoch, schedule))
    course = rates(seeded(ByEpoch, schedule), max_epochs=8)
    assert_ends_like(course, rates(seeded(ByEpoch, schedule), url="fresh", max_epochs=8))


def test_two_schedules_of_one_optimizer_both_count():
    class Two(Model):
        def schedules(self, optimizer, steps):
            return [*super().schedules(optimizer, steps), schedulers.ExponentialLR(optimizer, 0.5)]

    rates(seeded(Two, "cosine"), crash_at=12)
    course = rates(seeded(Two, "cosine"), max_epochs=6)
    assert_ends_like(course, rates(seeded(Two, "cosine"), url="fresh", max_epochs=6))


def test_a_scheduler_that_keeps_its_own_peak_follows_an_edited_rate():
    rates(seeded(Model, "own peak"), crash_at=10)
    course = rates(seeded(Model, "own peak", lr=0.003))
    assert_ends_like(course, rates(seeded(Model, "own peak", lr=0.003), url="fresh"))


def test_a_group_that_the_schedule_does_not_know_is_passed_over():
    class Head(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.head.parameters(), 0.01)
            parts = [warm_up(optimizer, 2), schedulers.CosineAnnealingLR(optimizer, 5 * self.trainer.max_epochs - 2)]
            return [optimizer], [{"scheduler": schedulers.SequentialLR(optimizer, parts, [2]), "interval": "step"}]

    rates(seeded(Head, None), BackboneFinetuning(1), crash_at=8)
    course = rates(seeded(Head, None), BackboneFinetuning(1), max_epochs=6)
    assert_ends_like(course, rates(seeded(Head, None), BackboneFinetuning(1), url="fresh", max_epochs=6))


class Asks(Model):
    def schedules(self, optimizer, steps):
        scheduler = schedulers.LambdaLR(optimizer, lambda step: 1 - step / self.trainer.estimated_stepping_batches)
        return [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("crash_at", [10, 13])
def test_a_function_that_asks_the_trainer_gets_its_new_size_with_the_next_epoch(crash_at):
    rates(seeded(Asks, None), crash_at=crash_at)
    course = rates(seeded(Asks, None, 4))
    assert course == sorted(course, reverse=True)
    assert_ends_like(course[-10:], rates(seeded(Asks, None, 4), url="fresh"))


def test_such_a_function_follows_a_search_in_mid_run():
    course = rates(seeded(Asks, None), BatchSizeFinder(max_val=4, epochs=[1]))
    assert_ends_like(course[5:], rates(seeded(Asks, None, 4), url="fresh"))


@pytest.mark.parametrize("schedule", ["cosine", "table"])
@pytest.mark.parametrize("edit", ["size", "limit"])
def test_a_cut_on_a_plateau_stays_and_the_schedule_ends_with_the_run(schedule, edit):
    class Cut(Model):
        def schedules(self, optimizer, steps):
            plateau = schedulers.ReduceLROnPlateau(optimizer, "max", 0.5, 0, threshold=9)
            return [*super().schedules(optimizer, steps), {"scheduler": plateau, "monitor": "val_loss"}]

    settings, flags = EDITS[edit]
    course = rates(seeded(Cut, schedule), crash_at=12) + rates(seeded(Cut, schedule, **settings), **flags)
    assert 0 < course[-1][0] < 4e-4
    assert schedule == "table" or course == sorted(course, reverse=True)  # a table overwrites each cut


@pytest.mark.parametrize("schedule", ["one cycle", "sequence"])
@pytest.mark.parametrize("edit", ["size", "limit"])
def test_a_schedule_that_the_module_steps_itself_follows_too(schedule, edit):
    class Manual(Model):
        automatic_optimization = False

        def schedules(self, optimizer, steps):
            return [SCHEDULES[schedule](optimizer, steps)]

        def training_step(self, *arguments):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(*arguments))
            self.optimizers().step()
            self.lr_schedulers().step()

    settings, flags = EDITS[edit]
    rates(seeded(Manual, schedule), crash_at=10)
    course = rates(seeded(Manual, schedule, **settings), **flags)
    assert_ends_like(course, rates(seeded(Manual, schedule, **settings), url="fresh", **flags))


@pytest.mark.parametrize("schedule", ["one cycle", "sequence", "table"])
def test_a_higher_limit_holds_after_a_search_has_changed_the_size(schedule):
    def finder():
        return BatchSizeFinder(max_val=4, epochs=[1])

    rates(seeded(Model, schedule), finder(), crash_at=15)
    course = rates(seeded(Model, schedule), finder(), max_epochs=6)
    assert_ends_like(course[::2], rates(seeded(Model, schedule), url="fresh", max_epochs=6))


@pytest.mark.parametrize("edit", ["size", "limit"])
def test_the_schedule_of_a_second_fit_begins_with_that_fit(edit):
    def two_fits(url, crash_at=None, batch_size=8, max_epochs=4):
        At.step, At.action = crash_at, crash
        model, trainer = seeded(Model, "table"), make_trainer(At(), AutoResume(url, every_n_steps=1), max_epochs=1)
        trainer.fit(model)
        RATES.clear()
        model.batch_size, trainer.fit_loop.max_epochs = batch_size, max_epochs
        with contextlib.suppress(Crash):
            trainer.fit(model)
        return list(RATES)

    settings, flags = EDITS[edit]
    two_fits("runs", crash_at=10)
    assert_ends_like(two_fits("runs", **settings, **flags), two_fits("fresh", **settings, **flags))


def test_a_schedule_that_only_shows_the_optimizers_own_rate_is_left_alone():
    class Shows(schedulers.LambdaLR):  # as Hugging Face's does for Adafactor, whose groups have no rate
        def __init__(self, optimizer):
            super().__init__(optimizer, lambda step: 1)
            del optimizer.param_groups[0]["initial_lr"]

    class Own(Model):
        def schedules(self, optimizer, steps):
            return [Shows(optimizer)]

    rates(seeded(Own, None), crash_at=10)
    assert rates(seeded(Own, None), max_epochs=6) == [(0.01, 0.9)] * 20


class InATensor(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), torch.tensor(0.01, dtype=torch.float64))
        return [optimizer], self.schedules(optimizer, self.trainer.estimated_stepping_batches)

    def on_before_optimizer_step(self, optimizer):
        RATES.append(optimizer.param_groups[0]["lr"].item())


def test_a_schedule_that_overwrites_its_first_rate_is_refused_a_new_length():
    class AsInOldTorch(InATensor):
        def schedules(self, optimizer, steps):
            made = super().schedules(optimizer, steps)
            optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["initial_lr"]  # as 2.6's SequentialLR has it
            return made

    rates(seeded(AsInOldTorch, "sequence"), crash_at=10)
    with pytest.raises(UsageError, match="SequentialLR overwrites its own first rate"):
        rates(seeded(AsInOldTorch, "sequence"), max_epochs=6)
    assert len(rates(seeded(AsInOldTorch, "sequence"))) == 10


def test_a_rate_that_is_a_tensor_stays_one():
    rates(seeded(InATensor, "cosine"), crash_at=10)
    course = rates(seeded(InATensor, "cosine"), max_epochs=6)
    assert_ends_like(course, rates(seeded(InATensor, "cosine"), url="fresh", max_epochs=6))


def test_factors_that_were_stored_as_a_list_show_a_new_function(monkeypatch):
    def with_lists(script, notes=Script.notes):
        stored = json.loads(json.dumps(notes(script)))
        stored["declared"]["factors"] = {"0": [math.sqrt(1 - step / 20) for step in (1, 2, 4, 8, 16)]}
        return stored

    monkeypatch.setitem(SCHEDULES, "root", root)
    with monkeypatch.context() as patches:
        patches.setattr(Script, "notes", with_lists)
        rates(seeded(Model, "root"), crash_at=10)
    assert_ends_like(rates(seeded(Model, "root", 4)), rates(seeded(Model, "root", 4), url="fresh"))
