"""What the user's own `configure_optimizers` gives for a value of the attribute. Two values show what follows it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import attrs

from snapshot.interface import Trainer, undone
from snapshot.live import aside
from snapshot.live.attribute import Attribute
from snapshot.live.length import RunLength, length_of_run
from snapshot.live.rates import GROUP_RATES, SCHEDULER_RATES, HasOptimizers, moved, nominal_rates, schedulers_of
from snapshot.live.request import Request

ByGroup = list[list[float]]  # by optimizer and group
LOOK_AHEAD = 20_000  # steps of a schedule that are searched for its peak


@attrs.frozen
class Built:
    value: float
    nominal: ByGroup
    tops: ByGroup  # the nominal rates, unless the schedule is what supplies the rate
    settings: dict[str, float]  # the other numbers of the groups and the schedulers

    @property
    def is_by_schedule(self) -> bool:
        return self.tops is not self.nominal

    def drift(self, number: int, group: int, live: float) -> float:
        """How far the run has moved a group from what it was built with, as ReduceLROnPlateau does."""
        built = self.nominal[number][group]
        return live / built if built > 0 and live > 0 else 1.0


@contextmanager
def optimizers_for_a_look(request: Request, attribute: Attribute | None = None, value: object = None) -> Iterator[None]:
    """Give the Trainer new optimizers for a block, built with the attribute at this value. It is all taken back."""
    trainer, model = request.trainer, request.model
    with undone(trainer, model, request.datamodule, trainer):
        if attribute is not None:
            attribute.write(value, in_trial=True)
        aside.set_aside(trainer, model, "fit")
        aside.attach(trainer, model, request.datamodule, request.sources)
        try:
            trainer.strategy.setup_optimizers(trainer)
            yield
        finally:
            aside.let_go(trainer)


def built_at(request: Request, attribute: Attribute, first: float, second: float) -> tuple[Built, Built]:
    """What is built at two values of the attribute. If no group's rate differs, the schedules are run to see."""

    def read(value: float, by_schedule: bool) -> Built:
        with optimizers_for_a_look(request, attribute, value):
            return read_built(request.trainer, value, by_schedule=by_schedule)

    old, new = read(first, False), read(second, False)
    return (read(first, True), read(second, True)) if repr(old.tops) == repr(new.tops) else (old, new)  # may hold NaN


def moves_between(old: Built, new: Built, number: int, live: list[float]) -> list[tuple[float, float]]:
    """Return an old and a new rate for each live group. Groups added later go with the first whose rate changes."""
    pairs = list(zip(old.tops[number], new.tops[number], strict=True))
    first = next((index for index, (before, after) in enumerate(pairs) if before != after), None)
    drift = old.drift(number, first or 0, live[first or 0])
    moves = [(before * (drift if first is None or before != after else 1.0), after) for before, after in pairs]
    return (moves + [moves[first or 0]] * len(live))[: len(live)]


def move_settings(owner: HasOptimizers, old: Built, new: Built) -> None:
    """Update the other settings that the user's code derives from the rate, such as the floor of a cosine."""
    for path, holder, name in settings_of(owner):
        if path in old.settings and old.settings[path] != new.settings.get(path, old.settings[path]):
            value, move = holder[name], (old.settings[path], new.settings[path])
            holder[name] = [moved(each, *move) for each in value] if isinstance(value, list) else moved(value, *move)


def settings_of(owner: HasOptimizers) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The path, the dict and the key of each number, or list of numbers, that is not one of the rates."""
    for number, optimizer in enumerate(owner.optimizers):
        holders = [(f"group {index}", group) for index, group in enumerate(optimizer.param_groups)]
        holders += [
            (f"{type(each).__name__} {index}", vars(each)) for index, each in enumerate(schedulers_of(owner, optimizer))
        ]
        for label, holder in holders:
            for name, value in holder.items():
                if name not in (*GROUP_RATES, *SCHEDULER_RATES) and isinstance(_first(value), float):
                    yield f"{name} of optimizer {number}, {label}", holder, name


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def run_schedules(trainer: Trainer) -> list[list[list[float]]]:
    """Step the schedulers through the run, and return the rate at each step, by optimizer and group."""
    configs = [each for each in trainer.lr_scheduler_configs if not each.reduce_on_plateau]
    by_step = any(each.interval == "step" for each in configs)
    length = end_of_run(trainer, "step" if by_step else "epoch", length_of_run(trainer))
    epoch = -(-trainer.num_training_batches // trainer.accumulate_grad_batches) if by_step else 1
    courses = [[list[float]() for _ in optimizer.param_groups] for optimizer in trainer.optimizers]
    with suppress(Exception), warnings.catch_warnings():  # one may need a metric, or end before the run does
        warnings.simplefilter("ignore")
        for step in range(1, min(length, LOOK_AHEAD) + 1):
            for optimizer, groups in zip(trainer.optimizers, courses, strict=True):
                for group, course in zip(optimizer.param_groups, groups, strict=True):
                    course.append(float(group.get("lr") or 0.0))
            for config in (each for each in configs if each.interval == "step" or step % epoch == 0):
                cast(Any, type(config.scheduler)).step(config.scheduler)  # a trial mutes the instance's own
    return courses


def end_of_run(trainer: Trainer, interval: str, length: RunLength) -> int:
    """The step or the epoch at which the run ends."""
    if interval == "step":
        return trainer.global_step + length.steps
    return trainer.current_epoch + max(1, round(min(length.steps / length.epoch or length.epochs, length.steps)))


def read_built(trainer: Trainer, value: float, *, by_schedule: bool) -> Built:
    """Record the rates and settings of a trial's new optimizers. `by_schedule` runs their schedules to the end."""
    nominal = [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]
    settings = {path: _first(holder[name]) for path, holder, name in settings_of(trainer)}
    tops = nominal
    if by_schedule and trainer.lr_scheduler_configs:
        tops = [[max(course, default=0.0) for course in groups] for groups in run_schedules(trainer)]
    return Built(value, nominal, tops, settings)
