"""Copies of the model to go back to after a divergence. The loops, the data and the schedules go on."""

import copy
import enum
import inspect
import math
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils import data
from torch.utils._pytree import tree_leaves

from snapshot import Snapshot
from snapshot.interface import Trainer, UndoLog, hook_name_kept, module_for, remember
from snapshot.live.rates import GROUP_RATES, is_torchs, move_backbone_rate, nominal_rates, peaks_of, scale_rates
from snapshot.recovery.health import History, Peaks
from snapshot.recovery.updates import PROBATION, Course

SHARE = 0.003  # of the run's time, for the copies
_LIGHTNING = ("pytorch_lightning.", "lightning.")
_GOING_ON = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler, data.DataLoader, data.Dataset, data.Sampler)
_SCHEDULED = (*GROUP_RATES, "step")  # a schedule inside an optimizer goes by the last
_WRITTEN_KEY = re.compile(r"""\[["'](\w+)["']\](?: *[-+*/]?=[^=]|\.\w+_\()""")


@attrs.frozen
class StateCopy:
    """A copy of the model and its optimizers, with what was usual for the run at that step."""

    log: UndoLog
    scale: dict[str, Any] | None  # of a gradient scaler. The rest of that belongs to the step that is under way
    step: int
    history: History
    peaks: tuple[Peaks, ...]  # of the gradients and of the updates

    @classmethod
    def now(cls, trainer: Trainer, step: int, history: History, *peaks: Peaks) -> "StateCopy":
        model, lightning = trainer.lightning_module, module_for(trainer)
        derived = [part for callback in trainer.callbacks for part in _derived_in(callback, model)]
        # The steps that are undone have seen private data all the same, so Opacus must go on counting them.
        accountants = [sys.modules["opacus.accountants"].IAccountant] if "opacus.accountants" in sys.modules else []
        going_on = (*_GOING_ON, *accountants, lightning.LightningDataModule, lightning.Callback)
        gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        try:
            for parameter, _ in gradients:  # a rewind drops them anyway
                parameter.grad = None
            log = remember(trainer, model, list(trainer.optimizers), derived, weights=True, stop_at=going_on)
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return cls(log, None if trainer.scaler is None else trainer.scaler.state_dict(), step, history, peaks)

    def put_back(self, trainer: Trainer, going_on: "SetBetweenEpochs") -> None:
        with _schedule_kept(trainer):
            self.log.put_back()
            going_on.set_again(self.step)
        if self.scale and trainer.scaler is not None:
            trainer.scaler.load_state_dict(self.scale)


class Standing(enum.Enum):
    """What is known of the trusted copy. The first of a fit has served no probation."""

    LEAPT = enum.auto()  # it was taken just after a leap, which no losses have cleared yet
    RESUMED = enum.auto()  # nothing speaks against it, but an earlier snapshot may be better
    GOOD = enum.auto()


class Copies:
    """The copy to go back to, and a newer one that takes its place once it has served its probation.

    Attributes:
        on_probation: The healthy updates since the newer one was made.
        has_new_level: Whether a high loss has been taken for usual since the trusted one was made.
    """

    def __init__(self, make: Callable[[], StateCopy], every: int, standing: Standing) -> None:
        self._make, self._every, self.standing = make, every, standing
        self.trusted = self._timed_copy()
        self.pending: StateCopy | None = None
        self.on_probation, self.is_due, self.has_new_level = 0, False, False

    @property
    def newest(self) -> StateCopy:
        return self.pending or self.trusted

    @property
    def is_time(self) -> bool:
        """Whether another copy would keep them within their share of the run's time."""
        return time.perf_counter() >= self._next_time

    def add(self, unread: int) -> None:
        """Make the copy that is due. The `unread` updates came before it, and will not count for its probation."""
        self.pending, self.is_due, self.on_probation = self._timed_copy(), False, -unread

    def updates_left(self, course: Course, step: int) -> float:
        """Until a copy falls due, or ends its probation."""
        interval = min(self._every, course.eager)
        if self.pending is None:
            return interval - (step - self.trusted.step)
        return min(PROBATION, interval) - self.on_probation

    def renew(self, course: Course, step: int, *, is_time: bool) -> None:
        """After a healthy update whose weights were read, end the newer copy's probation, and see if one is due."""
        if course.is_calm and self.standing is Standing.LEAPT:
            self.standing = Standing.RESUMED
        if self.pending is not None and self.updates_left(course, step) <= 0:
            # Since a rewind, a copy with a higher loss than the trusted one's must not replace that.
            good = max(self.trusted.history.recent[-PROBATION:] or course.history.first[:1])
            if course.is_calm and not (course.retries and max(course.history.recent[-self.on_probation :]) > good):
                self.trusted, self.standing, self.has_new_level = self.pending, Standing.GOOD, False
            self.pending = None
        self.is_due = self.pending is None and (is_time or self.updates_left(course, step) <= 0)

    def _timed_copy(self) -> StateCopy:
        began, state = time.perf_counter(), self._make()
        self._next_time = began + (time.perf_counter() - began) / SHARE
        return state


class SetBetweenEpochs:
    """The plain attributes that the hooks of validation and of epochs have set. Like schedules, they go on."""

    def __init__(self) -> None:
        self._before: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._latest: dict[tuple[int, str], tuple[int, dict[str, Any], object]] = {}  # with the step and the table

    @property
    def is_under_way(self) -> bool:
        return bool(self._before)

    def begin(self, model: Any) -> None:
        if not self.is_under_way:
            tables = [vars(each) for each in model.modules() if not hasattr(each, "add_state")] + [model.hparams]
            self._before = [(table, dict(table)) for table in tables if isinstance(table, dict)]

    def end(self, step: int) -> None:
        for table, before in self._before:
            for name, value in table.items():
                is_plain = type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
                if is_plain and value is not before.get(name):
                    self._latest[id(table), name] = step, table, value
        self._before = []

    def set_again(self, since: int) -> None:
        """After a rewind to a copy from this step."""
        for (_, name), (step, table, value) in self._latest.items():
            if step > since:
                table[name] = value


def layers_of(model: nn.Module) -> int:
    """A checksum of the names and classes of its layers, and of how many hooks they have."""
    layers = [
        (name, type(each).__name__, len(each._forward_hooks), len(each._forward_pre_hooks))
        for name, each in model.named_modules()
    ]
    return zlib.crc32(repr(layers).encode())


def cut_rates(trainer: Trainer, factor: float) -> None:
    with _rates_in_place(trainer):
        for optimizer in trainer.optimizers:
            scale_rates(trainer, optimizer, [(1.0, factor)] * len(optimizer.param_groups))
    move_backbone_rate(trainer, 1.0, factor)


def load_weights(trainer: Trainer, snapshot: Snapshot) -> bool:
    """Give the model and its optimizers the state of a stored snapshot, if they still have its layout."""
    model, weights, states = trainer.lightning_module, snapshot.model.state_dict(), snapshot.optimizers.state_dicts()
    stored = [[len(group["params"]) for group in each["param_groups"]] for each in states]
    live = [[len(group["params"]) for group in each.param_groups] for each in trainer.optimizers]
    if stored != live or weights.keys() != model.state_dict().keys():
        return False
    with _schedule_kept(trainer):
        model.load_state_dict(weights)
        for optimizer, state in zip(trainer.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
    return True


def _derived_in(callback: Any, model: nn.Module) -> list[Any]:
    """What a callback keeps of the weights, such as a moving average. The user's own goes back with its counters."""
    held = [each for value in vars(callback).values() for each in _parts(value) if each is not model]
    modules = [each for each in held if isinstance(each, nn.Module)]
    if type(callback).__module__.startswith(_LIGHTNING) or not (modules or any(map(_is_array, held))):
        return modules
    return [vars(callback)]


def _parts(value: Any) -> list[Any]:
    """The values inside an attribute, also inside a helper such as the EMA classes of timm and torch-ema."""
    is_helper = hasattr(value, "state_dict") and not isinstance(value, nn.Module | torch.optim.Optimizer)
    return tree_leaves(getattr(value, "__dict__", None) if is_helper else value)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 1


@contextmanager
def _schedule_kept(trainer: Trainer) -> Iterator[None]:
    """Around a rewind, keep what follows the step count, as that goes on: the rates, and what is frozen."""
    model = trainer.lightning_module
    settings = [each for optimizer in trainer.optimizers for each in _settings_of(optimizer)]
    peaks = [(each, peaks_of(each, nominal_rates(trainer, each))) for each in trainer.optimizers]
    trainable = [(each, each.requires_grad) for each in model.parameters()]
    modes = [(each, each.training) for each in model.modules()]
    with hook_name_kept(model), _rates_in_place(trainer):
        yield
        for group, kept in zip(_groups(trainer), settings, strict=True):
            group.update(kept)
    for optimizer, rates in peaks:
        vars(optimizer).update(rates)
    for parameter, requires_grad in trainable:
        parameter.requires_grad = requires_grad
    for module, training in modes:
        module.training = training
    model.zero_grad()


def _settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """All but the state that an optimizer's own code writes into its groups, as Prodigy does with its step size."""
    state = {"params"}
    for cls in (each for each in type(optimizer).__mro__ if not is_torchs(each)):
        for method in filter(inspect.isfunction, vars(cls).values()):
            with suppress(OSError):  # it has no source
                state.update(_WRITTEN_KEY.findall(inspect.getsource(method)))
    state.difference_update(_SCHEDULED)
    groups = optimizer.param_groups
    return [copy.deepcopy({key: value for key, value in each.items() if key not in state}) for each in groups]


@contextmanager
def _rates_in_place(trainer: Trainer) -> Iterator[None]:
    """Give a rate that is a tensor the block's new value in place, as a compiled or captured step reads that tensor."""
    rates = [group.get("lr") for group in _groups(trainer)]
    yield
    for group, rate in zip(_groups(trainer), rates, strict=True):
        if isinstance(rate, torch.Tensor):
            rate.data.copy_(group["lr"])
            group["lr"] = rate


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
