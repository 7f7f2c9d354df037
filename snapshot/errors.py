"""The errors and the warning that every layer may use."""

import re
import sys
import warnings

MOST_LISTED = 12  # names in one message
_PASSWORD = re.compile(r"(/[^/\s:@]*:)[^/\s]+(?=@)|([?&][\w-]*(?:sig|token|password|secret|key)\w*=)[^&\s]+", re.I)


def without_passwords(text: str) -> str:
    """A message with stars for the password in each URL, and for a signature or token in its query."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


class Error(Exception):
    """The base of every error that snaptune raises."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_passwords(each) if isinstance(each, str) else each for each in args))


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
    warnings.warn(without_passwords(message), UserWarning, stacklevel=level)


def add_note(error: BaseException, note: str) -> None:
    vars(error).setdefault("__notes__", []).append(note)  # the method of this name came with Python 3.11


def listing(names: list[str], most: int = MOST_LISTED) -> str:
    """Join names for a message, and count those that do not fit in one."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
