"""The arguments of a comparison."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from finders.common.finder import Aims
from finders.common.options import Options
from snapshot import UsageError

Candidates = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
MOST_CANDIDATES = 1000
_FORMS = 'Give a grid, such as {"weight_decay": [0, 0.1]}, or a list of dicts of settings.'


def checked_settings(settings: object, called: str) -> dict[str, Any]:
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise UsageError(f'{called}={settings!r} cannot be used. Give a dict by attribute, such as {{"lr": 0.01}}.')
    return dict(settings)


def _candidates(given: Any) -> tuple[dict[str, Any], ...]:
    if isinstance(given, Mapping):
        grid = {name: _values(name, values) for name, values in checked_settings(given, "candidates").items()}
        _check_count(math.prod(map(len, grid.values())))
        candidates = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    elif isinstance(given, Iterable) and not isinstance(given, str):
        candidates = [checked_settings(each, f"candidates[{number}]") for number, each in enumerate(given)]
        _check_count(len(candidates))
    else:
        candidates = []
    if not any(candidates):
        raise UsageError(f"candidates={given!r} has nothing to try. {_FORMS}")
    return tuple(candidates)


def _values(name: str, given: Any) -> list[Any]:
    values = given.tolist() if hasattr(given, "tolist") else given
    is_a_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    values = list(values) if is_a_list else []
    if not values:
        raise UsageError(f"candidates[{name!r}]={given!r} is not a list of values to try. {_FORMS}")
    return values


def _check_count(count: int) -> None:
    if count > MOST_CANDIDATES:
        raise UsageError(
            f"There are {count:,} candidates, and `compare` takes up to {MOST_CANDIDATES:,}. For a space so large, let "
            "Optuna choose what `finders.trial_runs` tries."
        )


@attrs.frozen(kw_only=True)
class CompareOptions(Options):
    candidates: tuple[dict[str, Any], ...] = attrs.field(default=None, converter=_candidates)
    monitor: str | None = None
    maximize: bool | None = None
    budget: float | None = None

    def __attrs_post_init__(self) -> None:
        self.aims(Aims())

    @property
    def has_a_budget(self) -> bool:
        return True

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.candidates for name in each))

    def aims(self, of_the_call: Aims) -> Aims:
        """Return the budget and the monitor to use: those of these options, or else those of the `tune` call."""
        judge = of_the_call if self.monitor is None and self.maximize is None else self
        return Aims(of_the_call.budget if self.budget is None else self.budget, judge.monitor, judge.maximize)
