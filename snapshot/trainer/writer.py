"""Write a series of snapshots on a background thread, while training goes on."""

import threading
from collections.abc import Callable
from contextlib import suppress

from snapshot.adapter import strategies
from snapshot.adapter.annotations import Trainer
from snapshot.adapter.job import job_of
from snapshot.adapter.moments import Moment
from snapshot.adapter.ranks import Ranks
from snapshot.blobs import Source
from snapshot.errors import StorageError
from snapshot.objects.data_checks import DataChecks
from snapshot.objects.nodes import Node
from snapshot.trainer.archive import write_archive
from snapshot.trainer.capture import taking
from snapshot.trainer.record import Snapshot, contents_of, live_of
from snapshot.trainer.series import Series
from snapshot.trainer.staging import Staging
from snapshot.trainer.undo import walk_job

NodesOf = Callable[[Snapshot, list[Source]], list[Node]]  # with marks in place of what is not to be stored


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
            sources = walk_job(job_of(trainer), Moment(), checks=False)[1].sources
            self._start(self._warm, sum(blob.size for blob, _ in sources))

    def store(self, trainer: Trainer, moment: Moment, nodes_of: NodesOf, spared: int | None = None) -> int:
        """Copy the state to host memory, start writing it, and return its number. Pruning keeps snapshot `spared`."""
        self.wait()
        job = job_of(trainer)
        strategies.settle_buckets(trainer)
        self._number += 1
        folder = self._series.at(self._number)
        with self._ranks.together(StorageError), taking(job, moment, folder, checks=False) as (taken, sources):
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

    def _write(self, snapshot: Snapshot, sources: list[Source], nodes_of: NodesOf, spared: int | None) -> None:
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
