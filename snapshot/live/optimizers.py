"""Give a run's optimizers another rate, or build them again from changed attributes with the state that they had."""

import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from snapshot import UsageError
from snapshot.interface import NextFitsOptimizers, Trainer, is_a, look_at, undone
from snapshot.live import run_state
from snapshot.live.attribute import Attribute
from snapshot.live.rates import (
    GROUP_RATES,
    SCHEDULER_RATES,
    HasOptimizers,
    factors_of,
    move_backbone_rate,
    moved,
    nominal_rates,
    peaks_of,
    reference_rate,
    scale_rates,
    schedulers_of,
)
from snapshot.live.run_state import Request, RunLength, length_of_run, make_optimizers, schedulers_in, tell

ByGroup = list[list[float]]  # by optimizer and group
Members = list[list[set[int]]]  # the ids of the parameters, likewise
LOOK_AHEAD = 20_000  # steps of a schedule that are searched for its peak


@attrs.frozen
class Built:
    """What `configure_optimizers` gives for a value of the attribute. Two values show what follows it."""

    value: float
    nominal: ByGroup
    tops: ByGroup  # the nominal rates, unless the schedule is what supplies the rate
    settings: dict[str, float]  # the other numbers of the groups and the schedulers
    members: Members

    @property
    def is_by_schedule(self) -> bool:
        return self.tops is not self.nominal

    def drift(self, number: int, group: int, live: float) -> float:
        """How far the run has moved a group from what it was built with, as ReduceLROnPlateau does."""
        built = self.nominal[number][group]
        return live / built if built > 0 and live > 0 else 1.0

    def origins(self, number: int, live: list[set[int]], otherwise: int) -> list[int]:
        """The group here that each live one goes with. For one that was added, it is that of its parameters."""
        own = self.members[number]
        added = (next((index for index, each in enumerate(own) if each & ids), otherwise) for ids in live[len(own) :])
        return [*range(len(own)), *added][: len(live)]


def members_of(owner: HasOptimizers) -> Members:
    return [[set(map(id, group["params"])) for group in optimizer.param_groups] for optimizer in owner.optimizers]


@contextmanager
def optimizers_for_a_look(request: Request, attribute: Attribute | None = None, value: object = None) -> Iterator[None]:
    """Give the Trainer new optimizers for a block, built with the attribute at this value. It is all taken back."""
    trainer, model = request.trainer, request.model
    with undone(trainer, model, request.datamodule, trainer):
        if attribute is not None:
            attribute.write(value, force=True)
        run_state.set_aside(trainer, model, "fit")
        run_state.attach(trainer, model, request.datamodule, request.sources)
        try:
            trainer.strategy.setup_optimizers(trainer)
            yield
        finally:
            run_state.let_go(trainer)


def built_at(request: Request, attribute: Attribute, first: float, second: float) -> tuple[Built, Built]:
    """What is built at two values of the attribute. If no group's rate differs, the schedules are run to see."""

    def read(value: float, by_schedule: bool) -> Built:
        with optimizers_for_a_look(request, attribute, value):
            return read_built(request.trainer, value, by_schedule=by_schedule)

    old, new = read(first, False), read(second, False)
    return (read(first, True), read(second, True)) if repr(old.tops) == repr(new.tops) else (old, new)  # may hold NaN


def moves_between(old: Built, new: Built, owner: HasOptimizers, number: int) -> list[tuple[float, float]]:
    """Return an old and a new rate for each live group of an optimizer."""
    pairs = list(zip(old.tops[number], new.tops[number], strict=True))
    first = next((index for index, (before, after) in enumerate(pairs) if before != after), None)
    drift = old.drift(number, first or 0, nominal_rates(owner, owner.optimizers[number])[first or 0])
    moves = [(before * (drift if first is None or before != after else 1.0), after) for before, after in pairs]
    return [moves[index] for index in old.origins(number, members_of(owner)[number], first or 0)]


def move_settings(owner: HasOptimizers, old: Built, new: Built) -> None:
    """Update the other settings that the user's code derives from the rate, such as the floor of a cosine."""
    for path, holder, name in other_settings_of(owner):
        if path in old.settings and old.settings[path] != new.settings.get(path, old.settings[path]):
            value, move = holder[name], (old.settings[path], new.settings[path])
            holder[name] = [moved(each, *move) for each in value] if isinstance(value, list) else moved(value, *move)


def other_settings_of(owner: HasOptimizers) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The path, the dict and the key of each number, or list of numbers, that is not one of the rates."""
    for number, optimizer in enumerate(owner.optimizers):
        nominal = nominal_rates(owner, optimizer)
        holders: list[tuple[str, dict[str, Any], Sequence[str]]] = [
            (f"group {index}", group, GROUP_RATES) for index, group in enumerate(optimizer.param_groups)
        ]
        for index, each in enumerate([*schedulers_of(owner, optimizer), optimizer]):
            holders.append((f"{type(each).__name__} {index}", vars(each), [*SCHEDULER_RATES, *peaks_of(each, nominal)]))
        for label, holder, rates in holders:
            for name, value in holder.items():
                if name not in rates and isinstance(_first(value), float):
                    yield f"{name} of optimizer {number}, {label}", holder, name


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def run_schedules(trainer: Trainer, *, tells: bool = True) -> list[list[list[float]]]:
    """Step the schedulers through the run, and return the rate at each step, by optimizer and group."""
    configs = [each for each in trainer.lr_scheduler_configs if not each.reduce_on_plateau]
    by_step = any(each.interval == "step" for each in configs)
    length = end_of_run(trainer, "step" if by_step else "epoch", length_of_run(trainer))
    epoch = -(-trainer.num_training_batches // trainer.accumulate_grad_batches) if by_step else 1
    courses = [[list[float]() for _ in optimizer.param_groups] for optimizer in trainer.optimizers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(1, min(length, LOOK_AHEAD) + 1):
            for optimizer, groups in zip(trainer.optimizers, courses, strict=True):
                for group, course in zip(optimizer.param_groups, groups, strict=True):
                    course.append(float(group.get("lr") or 0.0))
            try:
                for config in (each for each in configs if each.interval == "step" or step % epoch == 0):
                    cast(Any, type(config.scheduler)).step(config.scheduler)  # a trial mutes the instance's own
            except Exception as error:  # one may need a metric, or end before the run does
                if tells and step < length:
                    failure = f"{type(config.scheduler).__name__} fails at step {step} when it is run on its own"
                    tell(trainer, f"{failure} ({error!r}), so its peak is sought before that.")
                break
    return courses


def end_of_run(trainer: Trainer, interval: str, length: RunLength) -> int:
    """The step or the epoch at which the run ends."""
    if interval == "step":
        return trainer.global_step + length.steps
    return trainer.current_epoch + max(1, round(min(length.steps / length.epoch or length.epochs, length.steps)))


def read_built(trainer: Trainer, value: float, *, by_schedule: bool) -> Built:
    """Record the rates and settings of a trial's new optimizers. `by_schedule` runs their schedules to the end."""
    nominal = [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]
    settings = {path: _first(holder[name]) for path, holder, name in other_settings_of(trainer)}
    tops = nominal
    if by_schedule and trainer.lr_scheduler_configs:
        tops = [[max(course, default=0.0) for course in groups] for groups in run_schedules(trainer)]
    return Built(value, nominal, tops, settings, members_of(trainer))


@attrs.frozen
class Rate:
    """The learning rate, as a key for `apply`.

    Attributes:
        name: The attribute that holds it, if any does.
        optimizers: The numbers of the optimizers that it is for.
        follows: Whether `configure_optimizers` takes their rates from the attribute. Groups then move as that code
            would move new ones. Otherwise they are all multiplied by one factor.
    """

    name: str | None
    optimizers: tuple[int, ...] = (0,)
    follows: bool = False


@attrs.frozen
class Optimizers:
    optimizers: list[Optimizer]
    lr_scheduler_configs: list[Any]


def ready_made_optimizers(request: Request) -> Optimizers:
    """Return the optimizers if `configure_optimizers` hands out existing ones, as with a CLI's `--optimizer`."""
    trainer = request.trainer
    held = look_at(trainer, request.model).objects(Optimizer)
    if not held:
        return Optimizers([], [])
    with optimizers_for_a_look(request):
        made = Optimizers(list(trainer.optimizers), list(trainer.lr_scheduler_configs))
    return made if all(any(each is other for other in held) for each in made.optimizers) else Optimizers([], [])


class RateChange:
    """A change of the rate. Create it before the attribute is written, and `make` it afterwards."""

    def __init__(self, request: Request, rate: Rate, new: float) -> None:
        attribute = Attribute(rate.name, request.model, request.datamodule) if rate.name else None
        self._rate, self._new, self._old = rate, new, attribute.read() if attribute else None
        self._built = built_at(request, attribute, self._old, new) if attribute and self._old and rate.follows else None
        self._factors, self.advice = _lambda_factors(request.trainer), ""

    def make(self, request: Request) -> str:
        """Move the optimizers that the run has or will have, and return the place for a message."""
        trainer = request.trainer
        if self._rate.follows or not request.position.is_ahead("configure_optimizers"):
            self._move(trainer)
            _log_rates_again(request)
        elif (ready_made := ready_made_optimizers(request)).optimizers:
            self._move(trainer, ready_made)
        else:
            self._factors = {}
            NextFitsOptimizers(trainer, request.model, self._move).put_in_place()
            self.advice = (
                f"No attribute leads to the rate, so to keep it, write lr={self._new!r} into `configure_optimizers`, "
                "as `max_lr` if your schedule takes that, and scale any other rates there alike."
            )
            return "the optimizer of this Trainer's next fit"
        return "the optimizer"

    def _move(self, trainer: Trainer, owner: HasOptimizers | None = None) -> None:
        owner = owner or trainer
        tuned = {number: each for number, each in enumerate(owner.optimizers) if number in self._rate.optimizers}
        old, new = reference_rate(owner, list(tuned.values()), self._old), self._new
        bases = {scheduler: list(scheduler.base_lrs) for scheduler in self._factors}
        if self._built is not None:
            move_settings(owner, *self._built)
        for number, optimizer in tuned.items():
            alike = [(old, new)] * len(optimizer.param_groups)
            moves = alike if self._built is None else moves_between(*self._built, owner, number)
            scale_rates(owner, optimizer, moves)
            old, new = moves[-1]
        for scheduler, factor in _lambda_factors(trainer).items():
            if self._factors.get(scheduler, factor) != factor:  # its function reads the attribute, and has moved too
                scheduler.base_lrs = bases[scheduler]
                for group, base in zip(scheduler.optimizer.param_groups, scheduler.base_lrs, strict=False):
                    group["initial_lr"] = base
        move_backbone_rate(trainer, old, new)


def _lambda_factors(trainer: Trainer) -> dict[Any, float]:
    schedulers = (each for optimizer in trainer.optimizers for each in schedulers_of(trainer, optimizer))
    lambdas = (each for each in schedulers if isinstance(each, LambdaLR))
    return {each: sum(factors_of(each, [each.last_epoch, each.last_epoch + 1])) for each in lambdas}


def _log_rates_again(request: Request) -> None:
    """Have a LearningRateMonitor log the new rate, if in this hook it has already logged the old one."""
    position = request.position
    if position.hook in ("on_train_epoch_start", "on_train_batch_start"):
        for monitor in (each for each in position.called if is_a(each, "LearningRateMonitor")):
            counts = {name: len(rates) for name, rates in monitor.lrs.items()}
            getattr(monitor, position.hook)(request.trainer, request.model, *position.arguments)
            for name, rates in monitor.lrs.items():
                if len(rates) > counts.get(name, 0) > 0:
                    del rates[-2]


_ON_A_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


@attrs.frozen
class Drift:
    """How the live groups differ from new ones at the same step: by a plateau, or an optimizer's own counters."""

    rates: list[list[float]]  # by optimizer and group, as a factor
    others: list[list[dict[str, Any]]]
    total_steps: float  # that the schedules were sized for


def drift_of(trainer: Trainer) -> Drift:
    """Measure the live groups against new ones. That replaces the optimizers, so call it only in a trial."""
    live = [[dict(group) for group in optimizer.param_groups] for optimizer in trainer.optimizers]
    total_steps = trainer.estimated_stepping_batches
    _rebuild(trainer, total_steps)
    pairs = [
        list(zip(groups, optimizer.param_groups, strict=True))
        for groups, optimizer in zip(live, trainer.optimizers, strict=True)
    ]
    rates = [[_ratio(old.get("lr"), new.get("lr")) for old, new in groups] for groups in pairs]
    return Drift(rates, [[_changed_numbers(old, new) for old, new in groups] for groups in pairs], total_steps)


def rebuild_optimizers(trainer: Trainer, drift: Drift) -> None:
    _rebuild(trainer, drift.total_steps)
    for optimizer, factors, others in zip(trainer.optimizers, drift.rates, drift.others, strict=True):
        scale_rates(trainer, optimizer, [(1.0, factor) for factor in factors])
        for group, numbers_of_its_own in zip(optimizer.param_groups, others, strict=True):
            group.update(numbers_of_its_own)


def _rebuild(trainer: Trainer, steps_before: float) -> None:
    optimizers, schedulers = list(trainer.optimizers), schedulers_in(trainer)
    make_optimizers(trainer)
    rebuilt = schedulers_in(trainer)
    can_replay = len(rebuilt) == len(schedulers) and all(hasattr(each, "last_epoch") for each in schedulers + rebuilt)
    if list(map(_layout, optimizers)) != list(map(_layout, trainer.optimizers)) or not can_replay:
        raise UsageError(
            "Settings cannot be tried in mid-run here: `configure_optimizers` now gives other parameter groups or "
            "schedulers than the run has, as after an unfreeze, or a scheduler is not torch's. Try them before the fit."
        )
    for old, new in zip(optimizers, trainer.optimizers, strict=True):
        if type(old) is type(new) and old is not new:
            new.state.update(old.state)
    by_step = [each.scheduler for each in trainer.lr_scheduler_configs if each.interval == "step"]
    stretch = trainer.estimated_stepping_batches / steps_before if 0 < steps_before < math.inf else 1.0
    for old, new in zip(schedulers, rebuilt, strict=True):
        _catch_up(new, old, stretch if new in by_step else 1.0)


def _catch_up(new: Any, old: Any, stretch: float) -> None:
    if isinstance(new, ReduceLROnPlateau):
        vars(new).update({name: vars(old)[name] for name in _ON_A_PLATEAU if name in vars(old)})
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
        for _ in range(round(old.last_epoch * stretch) - new.last_epoch):
            new.step()


def _layout(optimizer: Optimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _ratio(live: Any, built: Any) -> float:
    return float(live) / float(built) if live and built else 1.0


def _changed_numbers(live: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in live.items() if isinstance(value, numbers.Number) and key not in GROUP_RATES}
    return {key: value for key, value in own.items() if built.get(key) != value}
