"""The candidates of a comparison, and the checks that a setting goes through."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from finders.results import portable
from finders.trial.session import Session
from snapshot import UsageError

Candidates = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
MOST_CANDIDATES = 1000
_FORMS = 'Give a grid, such as {"weight_decay": [0, 0.1]}, or a list of dicts of settings.'


def checked_settings(settings: object, called: str) -> dict[str, Any]:
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise UsageError(f'{called}={settings!r} cannot be used. Give a dict by attribute, such as {{"lr": 0.01}}.')
    for name in (name for name in settings if name.startswith("trainer.")):
        raise UsageError(
            f"`{name}` is a setting of the Trainer, and only those of the model and the datamodule can be tried. Fit "
            "once with each value, inside `snapshot.override`."
        )
    return dict(settings)


def _check_value(name: str, value: object, current: object) -> None:
    if isinstance(value, str) and isinstance(current, numbers.Number):
        raise UsageError(f"`{name}` is a number, {current}, and {value!r} is text. Give a number.")
    if isinstance(value, numbers.Number) and isinstance(current, tuple | list):
        raise UsageError(f"`{name}` is {current!r}, and {value!r} is one number. Give whole values.")


def changes_in(settings: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in sorted(settings) if portable(settings[name]) != portable(current[name])}


def checked_candidates(given: Any) -> tuple[dict[str, Any], ...]:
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


def current_values(
    session: Session, candidates: Iterable[Mapping[str, Any]], known: Mapping[str, Any]
) -> dict[str, Any]:
    """Add the user's values of these settings to those that are `known`. Refuse what is not a setting."""
    current = dict(known)
    pairs = [pair for each in candidates for pair in each.items()]
    if missing := [session.attribute(name) for name in dict(pairs) if name not in current]:
        with session.prepared({}, needs_weights=False):
            for attribute in missing:
                if not attribute.exists:
                    raise attribute.unknown()
                current[attribute.name] = attribute.value()
    for name, value in pairs:
        _check_value(name, value, current[name])
    return current


def refuse_a_finished_run(session: Session) -> None:
    session.lengths.measure({}, counts=False)
    if session.lengths.is_over:
        raise UsageError("The run is over, so there is nothing to try. Raise `max_epochs` or `max_steps`.")
