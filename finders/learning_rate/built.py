"""What the user's own `configure_optimizers` gives for a value of the attribute. Two values show what follows it."""

from collections.abc import Iterator
from typing import Any

import attrs

from finders.learning_rate.schedule import run_schedules
from snapshot.interface import Trainer
from snapshot.live.rates import GROUP_RATES, SCHEDULER_RATES, HasOptimizers, moved, nominal_rates, schedulers_of

ByGroup = list[list[float]]  # by optimizer and group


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


def read_built(trainer: Trainer, value: float, *, by_schedule: bool) -> Built:
    """Record the rates and settings of a trial's new optimizers. `by_schedule` runs their schedules to the end."""
    nominal = [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]
    settings = {path: _first(holder[name]) for path, holder, name in settings_of(trainer)}
    tops = nominal
    if by_schedule:
        tops = [[max(course, default=0.0) for course in groups] for groups in run_schedules(trainer)]
    return Built(value, nominal, tops, settings)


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
