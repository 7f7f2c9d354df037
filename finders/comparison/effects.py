"""Refuse a setting that changes nothing, as two trials that differ only in it go alike."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from finders.records import RunTrial, details_of
from finders.trial.session import SHORTEST
from snapshot import UsageError
from snapshot.interface import listing

Run = Callable[[Mapping[str, Any], float], RunTrial]
_MOST_TRIED = 4  # of a setting's values
_ROUNDING = 1e-6  # of a loss
_CLEARLY = 10  # times the gap between two trials of the same settings, which a GPU's kernels make


def refuse_idle_settings(run: Run, candidates: Sequence[dict[str, Any]], longer: float) -> None:
    """Try each setting for a few steps. It may only matter late, so it gets a `longer` share before it is refused."""
    trials: dict[str, RunTrial] = {}

    def once(settings: Mapping[str, Any], share: float, number: int = 0) -> RunTrial:
        if (key := repr((settings, share, number))) not in trials:
            trials[key] = run(settings, share)
        return trials[key]

    def matters(name: str, candidate: dict[str, Any], share: float) -> bool:
        without = {other: value for other, value in candidate.items() if other != name}
        gap = distance(once(candidate, share), once(without, share))
        if gap == math.inf or gap <= _ROUNDING:
            return gap == math.inf
        return gap > _CLEARLY * distance(once(without, share), once(without, share, 1))

    for name in dict.fromkeys(name for each in candidates for name in each):
        setting_it = list({repr(each[name]): each for each in reversed(candidates) if name in each}.values())
        ends = setting_it[:1] + setting_it[1:][-1:]
        tries = [(each, SHORTEST) for each in [*ends, *setting_it[1:-1]][:_MOST_TRIED]] + [
            (each, longer) for each in ends
        ]
        if not any(matters(name, *each) for each in tries):
            raise no_effect([name])


def distance(first: RunTrial, second: RunTrial) -> float:
    """How far apart two trials went, as a share of their values. A value that reaches the optimizer is in use."""
    one, other = ([*details_of(each).losses, *(value for _, value in each.curve)] for each in (first, second))
    if details_of(first).options != details_of(second).options or len(one) != len(other) or first.diverged:
        return math.inf
    gaps = (abs(a - b) / max(abs(a), abs(b)) for a, b in zip(one, other, strict=True) if repr(a) != repr(b) and a != b)
    return max((math.inf if math.isnan(gap) else gap for gap in gaps), default=0.0)


def no_effect(names: Iterable[str]) -> UsageError:
    return UsageError(
        f"Setting {listing([f'`{name}`' for name in names])} changed nothing: the trials went alike. `__init__` may "
        "have used it up, or the loader or the optimizer may be ready-made. Read it where it is needed, or name the "
        'place that it was given to, such as "dropout.p".'
    )
