"""The errors and the warning that every layer may use."""

import sys
import warnings

MOST_LISTED = 12  # names in one message


class Error(Exception):
    """The base of every error that snaptune raises."""


class StorageError(Error, OSError):
    """A snapshot cannot be written or read. The live state and any earlier snapshot are whole."""


class Damaged(StorageError):
    """The files of a snapshot have been read, and are not what was written."""


def warn(message: str) -> None:
    """Warn from the nearest line of the user's code."""
    level, frame = 1, sys._getframe()
    ours = ("snapshot", "finders", "facades", "contextlib", "pytorch_lightning", "lightning")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


def listing(names: list[str], most: int = MOST_LISTED) -> str:
    """Join names for a message, and count those that do not fit in one."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
