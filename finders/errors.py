"""The error of a search that ran, and the checks of arguments before one does."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import attrs

from snapshot import Error, UsageError
from snapshot.errors import is_whole


class SearchError(Error, RuntimeError):
    """The trials ran, and show that there is no answer. All state is back."""


def checked(check: Callable[..., Any], name: str, default: Any, *rules: Any) -> Any:
    """A field of a record of arguments, which goes through `check(name, value, *rules)`. It may stay at None."""

    def convert(value: Any) -> Any:
        return None if value is None and default is None else check(name, value, *rules)

    return attrs.field(default=default, converter=convert)


def whole(name: str, value: Any, least: int) -> int:
    if not is_whole(value, least):
        raise UsageError(f"{name}={value!r} cannot be used. Give a whole number of {least} or more.")
    return int(value)


def positive(name: str, value: Any) -> float | None:
    """A number above zero, or None."""
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name}={value!r} cannot be used. Give a number above 0, or None.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise UsageError(f"{name}={value!r} is unknown. `{name}` should be one of {', '.join(map(repr, choices))}.")
    return value.lower()
