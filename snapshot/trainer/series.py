"""A folder of numbered snapshots of one run, written on a background thread while training goes on."""

import functools
import itertools
import json
import mmap
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from fsspec.implementations.local import LocalFileSystem

from snapshot.adapter.classes import Trainer
from snapshot.adapter.distributed import Ranks, settle_buckets
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.job import job_of
from snapshot.blobs import Source, copy_lent, prefer_huge_pages, reading
from snapshot.errors import Damaged, StorageError, warn
from snapshot.objects.large import LargeData
from snapshot.objects.nodes import Node
from snapshot.objects.shapes import shape_of
from snapshot.objects.undo import Entry, UndoLog
from snapshot.storage import Folder, Url, keep_nearby, scratch_file
from snapshot.trainer.archive import folder_at, read_archive, write_archive
from snapshot.trainer.capture import taking
from snapshot.trainer.record import Snapshot, contents_of, live_of
from snapshot.trainer.savepoint import walk_job

_FOLDER_NAME = re.compile(r"autoresume-([0-9]{6,18})")
_NOTES = "autoresume-checkpoints.json"
_PAUSES = (0.2, 2.0)  # seconds between attempts to read

_locks: set[int] = set()  # the descriptors that this process holds them by

NodesOf = Callable[[Snapshot, list[Source]], list[Node]]  # with marks in place of what is not to be stored

_SPARE_SHARE = 0.25  # for a run's small state to grow into. Pages that are never touched take no memory
_MADV_WIPEONFORK = 18


def _drop_locks() -> None:
    while _locks:
        os.close(_locks.pop())


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_drop_locks)  # or a killed job's workers would keep its next start out


@attrs.define
class Series:
    """The folder at the `url` of an `AutoResume`: its snapshots by number, its notes and its lock."""

    folder: Folder
    damaged: list[int] = attrs.Factory(list)  # those that `newest` has passed over

    @classmethod
    def at_url(cls, url: Url, storage_options: dict[str, Any] | None) -> "Series":
        return cls(folder_at(url, storage_options))

    def numbers(self, *, committed: bool) -> list[int]:
        """The snapshots' numbers, newest first. `committed=False` includes those of writes that never finished."""
        with self.folder.errors("list"):
            names = filter(None, map(_FOLDER_NAME.fullmatch, self.folder.names()))
            found = sorted((int(name[1]) for name in names), reverse=True)
            return [number for number in found if not committed or self.at(number).has_manifest()]

    def at(self, number: int) -> Folder:
        return self.folder.below(f"autoresume-{number:06d}")

    @staticmethod
    def number_of(snapshot: Snapshot) -> int:
        return int(snapshot.url.rpartition("-")[2])

    def newest(self, ranks: Ranks, rank: int | None = None, world_size: int | None = None) -> Snapshot | None:
        """The newest snapshot that is whole on every rank, digests included. It warns of damaged ones that it skips."""
        with ranks.together(StorageError):
            numbers = self.numbers(committed=True)
        for number in ranks.gather(numbers)[0]:
            snapshot, damage = None, ""
            with ranks.together(StorageError):
                try:
                    snapshot = self.read(number, rank, world_size)
                except Damaged as error:
                    damage = str(error)
            damage = next(filter(None, ranks.gather(damage)), "")
            if not damage:
                return snapshot
            self.damaged.append(number)
            warn(f"The snapshot at {self.at(number).url} is damaged, and is passed over. {damage}")
        return None

    def read(self, number: int, rank: int | None, world_size: int | None) -> Snapshot:
        """Read and verify a snapshot. It retries after an error of the store, which says nothing about the files."""
        for pause in _PAUSES:
            try:
                return self._verified(number, rank, world_size)
            except StorageError as error:
                if error.__cause__ is None:
                    raise
            time.sleep(pause)
        return self._verified(number, rank, world_size)

    def _verified(self, number: int, rank: int | None, world_size: int | None) -> Snapshot:
        with self.folder.errors("read"), reading() as reader:
            snapshot = read_archive(self.at(number), rank, world_size)
            keep_nearby(contents_of(snapshot).blobs)
            reader.verify(contents_of(snapshot).blobs)
        return snapshot

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out of a local folder. The system frees it however the process ends."""
        if sys.platform == "win32" or not isinstance(self.folder.fs, LocalFileSystem):
            yield
            return
        with self.folder.errors("write"):
            self.folder.make()
            descriptor = os.open(self.folder.path, os.O_RDONLY)
        _locks.add(descriptor)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self.in_use("it holds the lock on that folder") from None
            except OSError:  # this file system has no locks, so `check_is_next` must do
                pass
            yield
        finally:
            if descriptor in _locks:
                _locks.remove(descriptor)
                os.close(descriptor)

    def check_is_next(self, number: int) -> None:
        """Raise if another job has stored a snapshot since this one last did."""
        if max(self.numbers(committed=False), default=0) >= number:
            raise self.in_use("it has stored a snapshot there since this one began")

    def in_use(self, sign: str) -> StorageError:
        return StorageError(
            f"Another job is using {self.folder.url}: {sign}. A `url` is for one run at a time. Stop one of the two, "
            "or give each its own."
        )

    def check_writable(self) -> None:
        with scratch_file(self.folder, [], lambda count: None):
            pass

    def read_notes(self) -> dict[str, Any]:
        """What the run has noted since its last snapshot. Empty if the file is missing, or a kill cut it short."""
        with self.folder.errors("read"), suppress(FileNotFoundError, NotADirectoryError, ValueError):
            self.folder.fs.invalidate_cache(self.folder.path)
            return dict(json.loads(self.folder.fs.cat_file(self.folder.below(_NOTES).path)))
        return {}

    def write_notes(self, notes: dict[str, Any]) -> None:
        fs, path = self.folder.fs, self.folder.below(_NOTES).path
        with self.folder.errors("write"):
            if notes:
                self.folder.make()
                fs.pipe_file(path, json.dumps(notes).encode())
            elif fs.exists(path):
                fs.rm_file(path)

    def prune(self, keep: int, spared: Collection[int | None] = ()) -> None:
        """Remove all snapshots but those `spared` and the newest `keep` whole ones. Never call it during a write."""
        kept = [number for number in self.numbers(committed=True) if number not in self.damaged][:keep]
        self._clear(but=[*kept, *spared])

    def clear_leftovers(self) -> None:
        self._clear(but=self.numbers(committed=True))

    def _clear(self, but: Collection[int | None]) -> None:
        for number in self.numbers(committed=False):
            if number not in but:
                with self.at(number).errors("discard"):
                    self.at(number).remove(None, with_folder=True)


class Writer:
    """Writes snapshots in the background, one at a time. With several ranks, all must make each call."""

    def __init__(self, series: Series, keep: int, ranks: Ranks) -> None:
        """`ranks` must be a channel that nothing else uses."""
        self._series, self._keep, self._ranks = series, keep, ranks
        self._staging, self._checks = Staging(), DataChecks()
        with ranks.together(StorageError):
            numbers = series.numbers(committed=False)
        self._number = max(ranks.gather(numbers)[0], default=0)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def get_ready(self, trainer: Trainer) -> None:
        """Allocate the memory for the first snapshot in the background. A later call does nothing."""
        if self._thread is None:
            sources = walk_job(job_of(trainer), HookPosition(), checks=False)[1].sources
            self._start(self._warm, sum(blob.size for blob, _ in sources))

    def store(self, trainer: Trainer, position: HookPosition, nodes_of: NodesOf, spared: list[int | None]) -> int:
        """Copy the state to host memory, start writing it, and return its number. Pruning keeps those `spared`."""
        self.wait()
        job = job_of(trainer)
        settle_buckets(trainer)
        self._number += 1
        folder = self._series.at(self._number)
        with self._ranks.together(StorageError), taking(job, position, folder, checks=False) as (taken, sources):
            self._checks.read_new(live_of(taken).log)
            sources = self._staging.copy(sources)
        self._start(self._write, taken, sources, nodes_of, spared)
        return self._number

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def wait(self) -> None:
        """Wait for the write that is under way. If the last write failed, raise its error, once."""
        if self._thread is not None:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _start(self, work: Callable[..., None], *args: object) -> None:
        self._thread = threading.Thread(target=work, args=args, name="snaptune-writer")
        self._thread.start()

    def _warm(self, size: int) -> None:
        with suppress(OSError):  # the first snapshot asks again, on all ranks together
            self._staging.warm(size)

    def _write(self, snapshot: Snapshot, sources: list[Source], nodes_of: NodesOf, spared: list[int | None]) -> None:
        try:
            with self._ranks.together(StorageError):
                self._checks.confirm_rest(live_of(snapshot).log)
                if contents_of(snapshot).rank == 0:
                    self._series.check_is_next(self._number)
            write_archive(snapshot, lambda taken: nodes_of(taken, sources), sources, self._ranks)
            with self._ranks.together(StorageError):
                if contents_of(snapshot).rank == 0:
                    self._series.prune(self._keep, spared)
        except BaseException as error:
            is_vanished = isinstance(error.__cause__, FileNotFoundError)  # another writer clears what it does not know
            self._error = self._series.in_use("its files have been removed during a write") if is_vanished else error


class Staging:
    """A buffer for one copy at a time. It is reused, as page faults of fresh memory cost several times the copy."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())

    def warm(self, size: int) -> None:
        """Grow the buffer to `size` and touch its pages, so a copy has no page faults. Other threads run meanwhile."""
        if size > len(self._memory):
            torch.frombuffer(self._room_for(size), dtype=torch.uint8)[: size : mmap.PAGESIZE].zero_()

    def copy(self, sources: Sequence[Source]) -> list[Source]:
        """Copy the sources into the buffer, over the last copy. Return sources for the same blobs that lend from it."""
        bounds = list(itertools.accumulate((blob.size for blob, _ in sources), initial=0))
        memory = self._room_for(bounds[-1])
        staged: list[Source] = []
        for (blob, lend), (start, end) in zip(sources, itertools.pairwise(bounds), strict=True):
            copy_lent(memory[start:end], lend)
            staged.append((blob, functools.partial(_lent, memory[start:end])))
        return staged

    def _room_for(self, size: int) -> memoryview:
        if size > len(self._memory):
            pages = mmap.mmap(-1, int(size * (1 + _SPARE_SHARE)), access=mmap.ACCESS_COPY)
            self._memory = memoryview(pages)
            prefer_huge_pages(torch.frombuffer(pages, dtype=torch.uint8).data_ptr(), len(pages))
            if sys.platform == "linux":
                with suppress(OSError):  # or after each fork of a loader's workers, every page would fault again
                    pages.madvise(_MADV_WIPEONFORK)
        return self._memory


def _lent(view: memoryview) -> tuple[memoryview, object]:
    return view, None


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
        _take_checksums(log, [entry for entry in log.data if id(entry.obj) not in earlier])
        now = {id(entry.obj): entry.large.checksum if entry.large else earlier.get(id(entry.obj)) for entry in log.data}
        self._timely = {key: checksum for key, checksum in now.items() if checksum}

    def confirm_rest(self, log: UndoLog) -> None:
        """Take the other checksums, and keep those that equal the earlier ones. It may run later, on any thread."""
        rest = [entry for entry in log.data if entry.large is None]
        _take_checksums(log, rest)
        for entry in rest:
            if entry.large is None or entry.large.checksum != self._timely.get(id(entry.obj)):
                entry.large = None
                self._timely.pop(id(entry.obj), None)


def _take_checksums(log: UndoLog, entries: list[Entry]) -> None:
    shape = functools.cache(functools.partial(shape_of, rules=log.rules))
    for entry in entries:
        # The error is that of a container which changes size as it is read.
        with suppress(RuntimeError), torch._C.DisableTorchFunction():
            entry.large = LargeData(entry.obj, shape, keeps_copies=False)
