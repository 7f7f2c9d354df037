"""A whole job to come back to in this process, any number of times, and wherever the run is."""

from collections.abc import Callable
from contextlib import ExitStack

from snapshot.adapter.generators import generators_kept
from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.blobs import Source, copy_to_memory, reading
from snapshot.objects.rewindable import Rewindable
from snapshot.objects.undo import UndoLog, plain_torch
from snapshot.objects.walk import Walk
from snapshot.storage.folder import Url, scratch_file
from snapshot.trainer.archive import folder_at, write_progress
from snapshot.trainer.undo import undo, walk_job, warn_of_one_shots


class Savepoint(Rewindable):
    """A Rewindable of a whole job, whose bytes are in memory or in a scratch file. As a context, it frees them."""

    def __init__(self, job: Job, where: Callable[[int], Url | None], base: "Savepoint | None" = None) -> None:
        """Capture. `where` is given the size, and returns a folder to write below, or None for memory.

        Values that are the same as in `base` are not stored again, and large data is left to `base`, which must
        be rewound last.
        """
        _, walk = walk_job(job, Moment(), checks=base is None)
        super().__init__(walk.log)
        self._job = job
        self._blobs = {owner: blob for owner, (blob, _) in zip(walk.owners, walk.sources, strict=True)}
        with generators_kept(), plain_torch(), ExitStack() as files:
            sources = walk.sources if base is None else base._without_own(walk)
            size = sum(blob.size for blob, _ in sources)
            url = where(size)
            if url is None:
                copy_to_memory(sources)
            else:
                with write_progress(job.trainer, size) as advance:
                    files.enter_context(scratch_file(folder_at(url), sources, advance))
            self._files = files.pop_all()

    def rewind(self) -> None:
        undo(self._job, self._log)

    def rewind_but_device_values(self) -> None:
        """Rewind, but not the values of tensors on accelerators, which may hold anything until the next `rewind`."""
        with self._log.device_values_left():
            self.rewind()

    def holds(self, obj: object) -> bool:
        """Whether the object was part of the job at the capture."""
        return id(obj) in self._log.entries

    def warn_of_one_shots(self) -> bool:
        """Warn of the iterators and files that cannot be rewound. Return whether there are any."""
        return warn_of_one_shots(self._log)

    def warn_of_changes(self) -> None:
        """Warn of large data that has changed since the capture, and was not copied."""
        self._log.warn_of_changes()

    def has_data_changed(self) -> bool:
        """Whether large data differs from what it was at the capture. It is all read to tell."""
        with plain_torch():
            return any(entry.large and entry.large.has_changed(entry.obj) for entry in self._log.data)

    def __enter__(self) -> "Savepoint":
        return self

    def __exit__(self, *error: object) -> None:
        with generators_kept():
            self._files.close()
        self._log, self._blobs = UndoLog(), {}

    def _without_own(self, walk: Walk) -> list[Source]:
        with reading() as reader:
            for owner, (blob, lend) in zip(walk.owners, walk.sources, strict=True):
                view, _keep = lend()
                if owner in self._blobs and reader.equals(self._blobs[owner], view):
                    blob.share(self._blobs[owner])
        return [source for source in walk.sources if source[0].place is None]
