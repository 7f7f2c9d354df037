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


class Fallback(Transient):
    """Every rank is fed the same losses, and so makes the same decisions."""

    def __init__(self, every_n_steps: int | None) -> None:
        self._every = every_n_steps or math.inf
        self._is_timed, self._next_time = every_n_steps is None, 0.0
        self._eager = math.inf  # a shorter interval, while the run keeps diverging
        self._trusted: Point | None = None
        self._pending: Point | None = None
        self._history, self._healthy, self._on_probation = History(), 0, 0
        self._last_fault: str | None = None
        self._layout: object = None
        self.is_due, self.retries = True, 0

    @property
    def is_time(self) -> bool:
        return self._is_timed and time.perf_counter() >= self._next_time

    @property
    def has_state(self) -> bool:
        return self._trusted is not None

    def keep_if_due(self, trainer: Trainer, layout: object) -> None:
        """Before a step. A state from before the `layout` changed would undo an unfreeze or a tuned value."""
        if layout != self._layout:
            self._layout, self._trusted, self._pending, self.is_due = layout, None, None, True
        if not self.is_due:
            return
        began = time.perf_counter()
        point = Point(_remember(trainer), trainer.global_step, self._history)
        self._next_time = (now := time.perf_counter()) + (now - began) / SHARE
        self._trusted, self._pending = (point, None) if self._trusted is None else (self._trusted, point)
        self.is_due, self._on_probation = False, 0

    def judge(self, loss: float) -> str | None:
        """What is wrong with this batch's loss, if anything."""
        history = self._history
        if (fault := history.fault(loss, is_wary=self.retries > 1 and self._healthy < PROBATION)) is not None:
            # One bad batch in each epoch is not one divergence that keeps coming back.
            if self._healthy >= 3 and fault != SUSTAINED and history.is_steady:
                self.retries = 0
            self._last_fault = fault
            return fault
        if not self._healthy and self._last_fault == SUSTAINED and history.has_shifted_to(loss):
            history = History()
        self._history, self._healthy = history.after(loss), self._healthy + 1
        self._on_probation += 1
        if self._pending is not None and self._on_probation >= min(PROBATION, self._eager, self._every):
            assert self._trusted is not None
            # After a rewind, a state on the way to the next blow-up must not take the place of the good one.
            good = self._trusted.history.level if self._trusted.history.recent else self._history.first[0]
            is_worse = self.retries and max(self._history.recent[-self._on_probation :]) > good
            self._trusted, self._pending = self._trusted if is_worse else self._pending, None
        if self._healthy % CALM == 0:
            self.retries, self._eager = 0, self._eager * 2
        return None

    def plan(self, step: int, is_time: bool) -> None:
        """After a step that went well."""
        assert self._trusted is not None
        self.is_due = self._pending is None and (is_time or step - self._trusted.step >= min(self._every, self._eager))

    def rewind(self, trainer: Trainer) -> int:
        """Return the step that the state is from."""
        point = self._trusted
        assert point is not None
        with _schedule_kept(trainer):
            point.log.put_back()
        trainer.lightning_module.zero_grad()
        self._eager = max(1, self._healthy // 8)  # or a fault in every epoch could undo all that the epoch has learnt
        self._history, self._healthy = point.history, 0
        self._pending, self.is_due = None, False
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
