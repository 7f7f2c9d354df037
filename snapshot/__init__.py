"""Capture the state of a Lightning run, store it through fsspec, and restore it exactly."""

from snapshot.adapter.settings import override
from snapshot.adapter.usage import UsageError
from snapshot.api import capture, latest, load, preserved, restore
from snapshot.errors import Error, StorageError
from snapshot.objects.rewindable import rewindable
from snapshot.trainer.diff import Difference, diff
from snapshot.trainer.record import Snapshot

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
