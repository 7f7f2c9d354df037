"""The error for what cannot work, which is also Lightning's own, and helpers for checking arguments."""

import difflib
import functools
import numbers
import sys
from collections.abc import Collection
from typing import Any, TypeGuard

from pytorch_lightning.utilities.exceptions import MisconfigurationException

from snapshot.errors import Error


class UsageError(Error, ValueError, MisconfigurationException):
    """An argument, a set-up or a moment that cannot work. Nothing has changed."""

    def __new__(cls, *args: Any) -> "UsageError":
        # `lightning.pytorch` has a MisconfigurationException of its own, which its users catch.
        other = getattr(sys.modules.get("lightning.fabric.utilities.exceptions"), "MisconfigurationException", None)
        return super().__new__(cls if other is None or issubclass(cls, other) else _also(cls, other), *args)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr(type(self), "_plain", type(self)), self.args


@functools.cache
def _also(error: type, other: type) -> Any:
    return type(error.__name__, (error, other), {"__module__": error.__module__, "_plain": error})


def is_whole(value: object, least: int = 0) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def did_you_mean(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"These are known: {', '.join(known)}."


def whole(name: str, value: object, least: int) -> int:
    if not is_whole(value, least):
        raise UsageError(f"{name}={value!r} cannot be used. Give a whole number of {least} or more.")
    return int(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise UsageError(f"{name}={value!r} is unknown. `{name}` should be one of {', '.join(map(repr, choices))}.")
    return value.lower()
