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
