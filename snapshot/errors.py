"""The errors, the warning and the helpers for them that the three packages share."""

import functools
import numbers
import sys
import warnings
from typing import Any

from pytorch_lightning.utilities.exceptions import MisconfigurationException


class Error(Exception):
    """The base of every error that snaptune raises."""


class UsageError(Error, ValueError, MisconfigurationException):
    """An argument, a set-up or a moment that cannot work. Nothing has changed."""

    def __new__(cls, *args: Any) -> "UsageError":
        # `lightning.pytorch` has a MisconfigurationException of its own, which its users catch.
        other = getattr(sys.modules.get("lightning.fabric.utilities.exceptions"), "MisconfigurationException", None)
        return super().__new__(cls if other is None or issubclass(cls, other) else _also(cls, other), *args)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr(type(self), "_plain", type(self)), self.args


class MissingSetting(UsageError, AttributeError):
    """There is no attribute to put an answer in. Lightning raises AttributeError for this."""


class StorageError(Error, OSError):
    """A snapshot cannot be written or read. The live state and any earlier snapshot are whole."""


@functools.cache
def _also(error: type, other: type) -> Any:
    return type(error.__name__, (error, other), {"__module__": error.__module__, "_plain": error})


def warn(message: str) -> None:
    """Warn from the nearest line of the user's code."""
    level, frame = 1, sys._getframe()
    ours = ("snapshot", "finders", "facades", "contextlib", "pytorch_lightning", "lightning")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


def listing(names: list[str], most: int = 12) -> str:
    """Join names for a message, and count those that do not fit in one."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def is_whole(value: Any, least: int = 0) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
