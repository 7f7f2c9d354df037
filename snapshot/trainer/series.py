"""A folder of numbered snapshots of one run."""

import json
import os
import re
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import attrs
from fsspec.implementations.local import LocalFileSystem

from snapshot.adapter.ranks import Ranks
from snapshot.blobs import reading
from snapshot.errors import Damaged, StorageError, warn
from snapshot.storage.folder import Folder, Url, scratch_file
from snapshot.storage.payload import keep_nearby
from snapshot.trainer.archive import folder_at, read_archive
from snapshot.trainer.record import Snapshot, contents_of

_NAME = re.compile(r"autoresume-([0-9]{6,18})")
_NOTES = "autoresume-checkpoints.json"
_PAUSES = (0.2, 2.0)  # seconds between attempts to read

_locks: set[int] = set()  # the descriptors that this process holds them by


def _drop_locks() -> None:
    while _locks:
        os.close(_locks.pop())


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_drop_locks)  # or a killed job's workers would keep its next start out


@attrs.define
class Series:
    folder: Folder
    damaged: list[int] = attrs.Factory(list)  # those that `newest` has passed over

    @classmethod
    def at_url(cls, url: Url, storage_options: dict[str, Any] | None) -> "Series":
        return cls(folder_at(url, storage_options))

    def numbers(self, *, committed: bool) -> list[int]:
        """The snapshots' numbers, newest first. `committed=False` includes those of writes that never finished."""
        with self.folder.errors("list"):
            found = sorted((int(each[1]) for each in map(_NAME.fullmatch, self.folder.names()) if each), reverse=True)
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

    def prune(self, keep: int, spared: int | None = None) -> None:
        """Remove all snapshots but `spared` and the newest `keep` whole ones. Never call it during a write."""
        kept = [number for number in self.numbers(committed=True) if number not in self.damaged][:keep]
        self._clear(but=[*kept, spared])

    def clear_leftovers(self) -> None:
        self._clear(but=self.numbers(committed=True))

    def _clear(self, but: Collection[int | None]) -> None:
        for number in self.numbers(committed=False):
            if number not in but:
                with self.at(number).errors("discard"):
                    self.at(number).clear()
