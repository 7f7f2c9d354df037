"""Keep a recent state of the model, and go back to it when the run diverges. The loops and the data go on."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import torch
from torch import nn
from torch.utils import data

from finders.live.spikes import SUSTAINED, History
from snapshot.adapter import Trainer, hook_name_kept, module_for
from snapshot.interface import Transient, UndoLog, remember

SHARE = 0.003  # of the run's time, for the copies
PROBATION = 10  # batches that a state must survive before it takes the place of the one before
CALM = 200  # batches after which a run counts as recovered, however it diverges next


@attrs.frozen
class Point:
    log: UndoLog
    step: int
    history: History


@attrs.define
class Course:
    """How the run has gone so far. Unlike the states to go back to, it is stored with the run."""

    history: History = History()
    healthy: int = 0  # batches since the last rewind
    retries: int = 0  # rewinds in a row
    last_fault: str | None = None
    eager: float = math.inf  # a shorter interval between states, while the run keeps diverging


class Fallback(Transient):
    """Every rank is fed the same losses, and so makes the same decisions."""

    def __init__(self, every_n_steps: int | None) -> None:
        self._every, self._course = every_n_steps or math.inf, Course()
        self._is_timed, self._next_time = every_n_steps is None, 0.0
        self._trusted: Point | None = None
        self._pending: Point | None = None
        self._layout: object = None
        self._is_due, self._on_probation = True, 0

    @property
    def is_time(self) -> bool:
        return self._is_timed and time.perf_counter() >= self._next_time

    @property
    def has_state(self) -> bool:
        return self._trusted is not None

    def keep_if_due(self, trainer: Trainer, course: Course, layout: object) -> None:
        """Before a step. A state from before the `layout` changed would undo an unfreeze or a tuned value."""
        self._course, newest = course, self._pending or self._trusted
        if layout != self._layout or (newest and newest.step > trainer.global_step):  # a restore has gone back
            self._layout, self._trusted, self._pending, self._is_due = layout, None, None, True
        if not self._is_due:
            return
        began = time.perf_counter()
        point = Point(_remember(trainer), trainer.global_step, self._course.history)
        self._next_time = (now := time.perf_counter()) + (now - began) / SHARE
        self._trusted, self._pending = (point, None) if self._trusted is None else (self._trusted, point)
        self._is_due, self._on_probation = False, 0

    def judge(self, loss: float) -> str | None:
        """What is wrong with this batch's loss, if anything."""
        course = self._course
        history = course.history
        if (fault := history.fault(loss, is_wary=course.retries > 1 and course.healthy < PROBATION)) is not None:
            # One bad batch in each epoch is not one divergence that keeps coming back.
            if course.healthy >= 3 and fault != SUSTAINED and history.is_steady:
                course.retries = 0
            course.last_fault = fault
            return fault
        if not course.healthy and course.last_fault == SUSTAINED and history.has_shifted_to(loss):
            history = History()
        course.history, course.healthy = history.after(loss), course.healthy + 1
        self._on_probation += 1
        if self._pending is not None and self._on_probation >= min(PROBATION, course.eager, self._every):
            assert self._trusted is not None
            # After a rewind, a state on the way to the next blow-up must not take the place of the good one.
            good = self._trusted.history.level if self._trusted.history.recent else course.history.first[0]
            is_worse = course.retries and max(course.history.recent[-self._on_probation :]) > good
            self._trusted, self._pending = self._trusted if is_worse else self._pending, None
        if course.healthy % CALM == 0:
            course.retries, course.eager = 0, course.eager * 2
        return None

    def plan(self, step: int, is_time: bool) -> None:
        """After a step that went well."""
        assert self._trusted is not None
        is_old = step - self._trusted.step >= min(self._every, self._course.eager)
        self._is_due = self._pending is None and (is_time or is_old)

    def rewind(self, trainer: Trainer) -> int:
        """Return the step that the state is from."""
        point, course = self._trusted, self._course
        assert point is not None
        with _schedule_kept(trainer):
            point.log.put_back()
        trainer.lightning_module.zero_grad()
        course.eager = max(1, course.healthy // 8)  # or a fault in every epoch could undo all that the epoch has learnt
        course.history, course.healthy = point.history, 0
        self._pending, self._is_due = None, False
        return point.step


def _remember(trainer: Trainer) -> UndoLog:
    model = trainer.lightning_module
    averages = [
        each for callback in trainer.callbacks for each in vars(callback).values() if isinstance(each, nn.Module)
    ]
    going_on = (torch.optim.lr_scheduler.LRScheduler, data.DataLoader, data.Dataset, data.Sampler)
    lightning = module_for(trainer)
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        for parameter, _ in gradients:  # a rewind drops them anyway
            parameter.grad = None
        return remember(
            trainer,
            model,
            list(trainer.optimizers),
            trainer.scaler,
            averages,
            weights=True,
            stop_at=(*going_on, lightning.LightningDataModule, lightning.Callback),
        )
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


@contextmanager
def _schedule_kept(trainer: Trainer) -> Iterator[None]:
    """The step count goes on, and so does all that follows it: the rates, and what is frozen."""
    model = trainer.lightning_module
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [copy.deepcopy({key: value for key, value in group.items() if key != "params"}) for group in groups]
    trainable = [(each, each.requires_grad) for each in model.parameters()]
    modes = [(each, each.training) for each in model.modules()]
    with hook_name_kept(model):
        yield
    for group, kept in zip(groups, settings, strict=True):
        group.update(kept)
    for parameter, requires_grad in trainable:
        parameter.requires_grad = requires_grad
    for module, training in modes:
        module.training = training
