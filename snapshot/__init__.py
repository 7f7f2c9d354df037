"""Capture the state of a Lightning run, store it through fsspec, and restore it exactly."""

from snapshot.api import capture, load, preserved, restore
from snapshot.comparing import Difference, diff
from snapshot.errors import Error, StorageError, UsageError
from snapshot.record import Snapshot
from snapshot.rewinding import rewindable
from snapshot.settings import override

__all__ = [
    "Difference",
    "Error",
    "Snapshot",
    "StorageError",
    "UsageError",
    "capture",
    "diff",
    "load",
    "override",
    "preserved",
    "restore",
    "rewindable",
]
