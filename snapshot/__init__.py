"""Capture the state of a Lightning run, store it through fsspec, and restore it exactly."""

import importlib
from typing import TYPE_CHECKING, Any

from snapshot.errors import Error, StorageError
from snapshot.objects.walk import rewindable

if TYPE_CHECKING:
    from snapshot.api import Difference, Snapshot, UsageError, capture, diff, latest, load, override, preserved, restore

__all__ = [
    "Difference",
    "Error",
    "Snapshot",
    "StorageError",
    "UsageError",
    "capture",
    "diff",
    "latest",
    "load",
    "override",
    "preserved",
    "restore",
    "rewindable",
]


def __getattr__(name: str) -> Any:
    """The other names need Lightning, which takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("snapshot.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
