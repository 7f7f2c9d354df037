"""A folder of numbered snapshots of one run, and a writer that fills it beside training."""

import re
import threading
from collections.abc import Collection

import attrs

from snapshot.adapter import strategies
from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.adapter.ranks import Ranks
from snapshot.blobs import Source, Staging, reading
from snapshot.errors import StorageError, warn
from snapshot.storage.folder import Folder
from snapshot.storage.payload import keep_nearby
from snapshot.trainer.archive import read_archive, write_archive
from snapshot.trainer.capture import taking
from snapshot.trainer.record import Snapshot, contents_of

_NAME = re.compile(r"autoresume-([0-9]{6,18})")


@attrs.define
class Series:
    folder: Folder
    damaged: list[int] = attrs.Factory(list)  # those that `newest` has passed over

    def numbers(self, *, committed: bool) -> list[int]:
        """From the newest down. A write that was killed has a number, and is not committed."""
        with self.folder.errors("list"):
            found = sorted((int(each[1]) for each in map(_NAME.fullmatch, self.folder.names()) if each), reverse=True)
            return [number for number in found if not committed or self.at(number).has_manifest()]

    def at(self, number: int) -> Folder:
        return self.folder.below(f"autoresume-{number:06d}")

    def newest(self, ranks: Ranks, rank: int | None = None, world_size: int | None = None) -> Snapshot | None:
        """The newest of which every rank finds its part whole, digests included."""
        with ranks.together(StorageError):
            numbers = self.numbers(committed=True)
        for number in ranks.gather(numbers)[0]:
            try:
                with ranks.together(StorageError), self.folder.errors("read"), reading() as reader:
                    snapshot = read_archive(self.at(number), rank, world_size)
                    keep_nearby(contents_of(snapshot).blobs)
                    reader.verify(contents_of(snapshot).blobs)
            except StorageError as error:
                self.damaged.append(number)
                warn(f"The snapshot at {self.at(number).url} is damaged, and is passed over. {error}")
            else:
                return snapshot
        return None

    def prune(self, keep: int) -> None:
        """Only while nothing is being written."""
        kept = [number for number in self.numbers(committed=True) if number not in self.damaged][:keep]
        self._clear(but=kept)

    def clear_leftovers(self) -> None:
        self._clear(but=self.numbers(committed=True))

    def _clear(self, but: Collection[int]) -> None:
        for number in set(self.numbers(committed=False)).difference(but):
            with self.at(number).errors("discard"):
                self.at(number).clear()


class Writer:
    """One snapshot is under way at a time. With several ranks, all must make each call."""

    def __init__(self, series: Series, keep: int, ranks: Ranks) -> None:
        """`ranks` must be a channel that nothing else uses."""
        self._series, self._keep, self._ranks, self._staging = series, keep, ranks, Staging()
        with ranks.together(StorageError):
            numbers = series.numbers(committed=False)
        self._number = max(ranks.gather(numbers)[0], default=0)
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def store(self, job: Job, moment: Moment) -> None:
        """Return once the state has been copied to host memory."""
        self.wait()
        strategies.settle_buckets(job.trainer)
        self._number += 1
        with self._ranks.together(StorageError), taking(job, moment, self._series.at(self._number)) as (taken, sources):
            sources = self._staging.copy(sources)
        self._thread = threading.Thread(target=self._write, args=(taken, sources), name="snaptune-writer")
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def wait(self) -> None:
        """Raise what the last write has failed with, once."""
        if self._thread is not None:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None:
            raise error

    def _write(self, snapshot: Snapshot, sources: list[Source]) -> None:
        try:
            write_archive(snapshot, sources, self._ranks)
            with self._ranks.together(StorageError):
                if contents_of(snapshot).rank == 0:
                    self._series.prune(self._keep)
        except BaseException as error:
            self._error = error
