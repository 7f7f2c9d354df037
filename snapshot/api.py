"""Capture, load, restore, and the block that does all three."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from snapshot.adapter import strategies
from snapshot.adapter.annotations import AnyDataModule, AnyModule, AnyTrainer
from snapshot.adapter.generators import generators_kept
from snapshot.adapter.job import Job, job_of
from snapshot.adapter.moments import moment_of
from snapshot.adapter.ranks import Ranks, connect, is_connected, spawns
from snapshot.adapter.usage import UsageError
from snapshot.objects.undo import uninterrupted
from snapshot.resume import replay
from snapshot.resume.restore import put_back
from snapshot.storage.folder import Folder, Url
from snapshot.trainer.archive import folder_at, read_archive
from snapshot.trainer.capture import in_process, take
from snapshot.trainer.record import Snapshot, contents_of, live_of


def capture(
    trainer: AnyTrainer,
    model: AnyModule | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    url: Url | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Snapshot:
    """Copy the state of a Trainer, its model and its data. Capturing changes none of it.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> capture(pl.Trainer(logger=False), BoringModel())  # doctest: +ELLIPSIS
    Snapshot(epoch 0, step 0, 0.0 MB, url='memory://snaptune/...')

    Args:
        trainer: A Trainer of either of Lightning's namespaces.
        model: By default, the Trainer's.
        datamodule: By default, the Trainer's.
        url: A path or an fsspec URL, where a snapshot that is there is replaced in one step. With several ranks,
            all must call this. None is a fresh place under `memory://`, freed with the record.
        storage_options: For the fsspec store.

    Raises:
        StorageError: If it cannot be written. An earlier snapshot at the URL is whole.
    """
    job = job_of(trainer, model, datamodule)
    folder = None if url is None else folder_at(url, storage_options)
    if replay.is_replaying(trainer):
        folder = None  # the run that is being continued has been through this hook, and has stored the real thing
    if folder is not None and replay.pending_resume(trainer) is not None:
        raise UsageError(
            f"This Trainer is waiting to continue a run, and that cannot be stored at {folder.url}. Keep the snapshot "
            "that it was restored from, or capture inside the next fit."
        )
    if folder is not None and trainer.world_size > 1 and not is_connected(trainer):
        _connect(job)
    if folder is not None and not moment_of(trainer).in_training_step:
        strategies.settle_buckets(trainer)
    return take(job, folder)


def _connect(job: Job) -> None:
    """Start the ranks as `fit` would, unless they are to be spawned: then this process has the only state there is."""
    if not spawns(job.trainer):
        with generators_kept(job.trainer):
            connect(job.trainer, job.model)


def load(url: Url, *, storage_options: dict[str, Any] | None = None) -> Snapshot:
    """Open a stored snapshot. This never unpickles, imports or runs anything.

    >>> import tempfile, pytorch_lightning as pl
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = capture(pl.Trainer(logger=False), url=folder)
    ...     load(folder).loops.global_step
    0

    Raises:
        StorageError: If it is missing, damaged or of a newer format.
    """
    return _open(folder_at(url, storage_options))


def _open(folder: Folder, rank: int | None = None, world_size: int | None = None) -> Snapshot:
    """The captured record stands in for the stored one where it still exists, as it also has the live half."""
    if folder.is_memory and (found := in_process.get(folder.path.rpartition("/")[2])) is not None:
        contents_of(found).check_present()
        return found
    stored = read_archive(folder, rank, world_size)
    found = in_process.get(contents_of(stored).id)
    if found is None or contents_of(found).discarded or contents_of(found).folder.path != folder.path:
        return stored
    return found


def restore(
    source: Snapshot | Url,
    trainer: AnyTrainer,
    model: AnyModule | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Put a snapshot back, in place. If it was taken inside a fit, the next `fit` continues from it.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer, model = pl.Trainer(logger=False), BoringModel()
    >>> before = capture(trainer, model)
    >>> model.note = "changed"
    >>> restore(before, trainer, model)
    >>> hasattr(model, "note")
    False

    Raises:
        StorageError: If the snapshot is missing or damaged. Nothing has changed.
        UsageError: If the model has another shape, or the run cannot be taken to that moment. Nothing has changed.
    """
    job = job_of(trainer, model, datamodule)
    if not isinstance(source, Snapshot):
        with generators_kept(trainer):
            source = _open(folder_at(source, storage_options), trainer.global_rank, trainer.world_size)
    contents = contents_of(source)
    if contents.live is None and not contents.discarded and contents.rank != trainer.global_rank:
        with generators_kept(trainer):
            source = read_archive(contents.folder, trainer.global_rank, trainer.world_size)
    put_back(source, job, together=not contents.folder.is_memory)


@contextmanager
def preserved(
    trainer: AnyTrainer,
    model: AnyModule | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    url: Url | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Iterator[Snapshot]:
    """Capture; restore on every exit, exceptions and Ctrl-C included; and discard what was stored.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    >>> trainer, model = pl.Trainer(max_steps=3, **quiet), BoringModel()
    >>> with preserved(trainer, model):
    ...     trainer.fit(model)
    >>> trainer.global_step
    0
    """
    snapshot = capture(trainer, model, datamodule=datamodule, url=url, storage_options=storage_options)
    job, handler = live_of(snapshot).job, signal.getsignal(signal.SIGINT)
    try:
        yield snapshot
    finally:
        _reinstate(handler)
        with uninterrupted():
            put_back(snapshot, job)
            with generators_kept(trainer):
                if url is not None and sys.exc_info()[0] is None:
                    Ranks(trainer).gather(None)  # the other ranks may still be reading rank 0's payload
                snapshot.discard()


def _reinstate(handler: Any) -> None:
    """A fit that is ended by Ctrl-C leaves the signal ignored."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN and callable(handler):
        signal.signal(signal.SIGINT, handler)
