"""Checksums of large data for a series of snapshots, mostly read while the run goes on."""

import functools
from contextlib import suppress

import torch

from snapshot.objects.large import LargeData
from snapshot.objects.shapes import shape_of
from snapshot.objects.undo import Entry, UndoLog


class DataChecks:
    """Adds checksums of large data to logs that were walked with `checks=False`. A resume names data that has none.

    A late reading could come just after the run has reset a buffer, so it counts only if it equals the checksum that
    was taken at a capture.
    """

    def __init__(self) -> None:
        self._timely: dict[int, str] = {}  # by the `id` of the data

    def read_new(self, log: UndoLog) -> None:
        """Take checksums of the large data that has none from an earlier capture. Call it at the capture."""
        earlier = self._timely
        _read(log, [entry for entry in log.data if id(entry.obj) not in earlier])
        now = {id(entry.obj): entry.large.checksum if entry.large else earlier.get(id(entry.obj)) for entry in log.data}
        self._timely = {key: checksum for key, checksum in now.items() if checksum}

    def confirm_rest(self, log: UndoLog) -> None:
        """Take the other checksums, and keep those that equal the earlier ones. It may run later, on any thread."""
        rest = [entry for entry in log.data if entry.large is None]
        _read(log, rest)
        for entry in rest:
            if entry.large is None or entry.large.checksum != self._timely.get(id(entry.obj)):
                entry.large = None
                self._timely.pop(id(entry.obj), None)


def _read(log: UndoLog, entries: list[Entry]) -> None:
    shape = functools.cache(functools.partial(shape_of, rules=log.rules))
    for entry in entries:
        # The error is that of a container which changes size as it is read.
        with suppress(RuntimeError), torch._C.DisableTorchFunction():
            entry.large = LargeData(entry.obj, shape, keeps_copies=False)
