"""Capture, load, restore, and the block that does all three."""

import copy
import itertools
import signal
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from snapshot.adapter.classes import AnyDataModule, AnyModule, AnyTrainer
from snapshot.adapter.distributed import Ranks, settle_buckets
from snapshot.adapter.job import Job, job_of, rng_kept
from snapshot.adapter.settings import override as override
from snapshot.adapter.usage import UsageError
from snapshot.errors import StorageError
from snapshot.resume.next_fit import has_pending_resume
from snapshot.resume.replay import is_replaying, position_to_capture
from snapshot.resume.restore import prepare_restore
from snapshot.signals import uninterrupted
from snapshot.storage import Folder, Url
from snapshot.trainer.archive import folder_at, read_archive
from snapshot.trainer.capture import in_process, take
from snapshot.trainer.diff import Difference as Difference
from snapshot.trainer.diff import diff as diff
from snapshot.trainer.record import Snapshot, contents_of, live_of
from snapshot.trainer.series import Series

_MOST_LOOKED_AT = 8  # items of a container, to see whether it is for snapshots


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
            all must call this. None keeps it in host memory, which is freed with the record.
        storage_options: For the fsspec store.

    Raises:
        UsageError: With a `url`, in a signal handler or `on_exception`, where no fit could continue from it.
        StorageError: If it cannot be written. An earlier snapshot at the URL is whole.
    """
    return _capture(job_of(trainer, model, datamodule), url, storage_options, to_keep=True)


def _capture(job: Job, url: Url | None, storage_options: dict[str, Any] | None, *, to_keep: bool) -> Snapshot:
    trainer, folder = job.trainer, None if url is None else folder_at(url, storage_options)
    if is_replaying(trainer):
        folder = None  # the run that is being continued has been through this hook, and has stored the real thing
    position = position_to_capture(trainer, folder.url if folder and to_keep else None)
    if folder is not None and has_pending_resume(trainer):
        raise UsageError(
            f"This Trainer is waiting to continue a run, and that cannot be stored at {folder.url}. Keep the snapshot "
            "that it was restored from, or capture inside the next fit."
        )
    if folder is not None:
        job.connect()
    if folder is not None and not position.in_training_step:
        settle_buckets(trainer)
    with _snapshots_set_aside(job, copies=False):
        return take(job, position, folder)


@contextmanager
def _snapshots_set_aside(job: Job, *, copies: bool) -> Iterator[None]:
    """Keep the user's attributes that hold snapshots out of a capture or a restore.

    Each snapshot would otherwise keep the one before it alive, and a restore would take away the one that it is given.
    A restore needs `copies` of their containers, as it empties those that were empty.
    """
    with ExitStack() as stack:
        for owner in (each for each in (job.model, *job.trainer.callbacks) if each is not None):
            for name, value in vars(owner).items():
                is_container = isinstance(value, list | tuple | deque | dict)
                items = (value.values() if isinstance(value, dict) else value) if is_container else [value]
                if Snapshot in map(type, itertools.islice(items, _MOST_LOOKED_AT)):
                    stack.callback(vars(owner).update, {name: copy.copy(value) if copies and is_container else value})
                    vars(owner)[name] = None
        yield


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


def latest(url: Url, *, storage_options: dict[str, Any] | None = None) -> Snapshot | None:
    """The newest whole snapshot in a folder that `facades.AutoResume` writes to. A damaged one is named in a warning.

    >>> latest("memory://nothing-here") is None
    True
    """
    return Series.at_url(url, storage_options).newest(Ranks(None))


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
    folder = contents_of(source).folder if isinstance(source, Snapshot) else folder_at(source, storage_options)
    with _all_ranks_or_none(job) if not folder.is_memory else nullcontext(), rng_kept():
        snapshot = source if isinstance(source, Snapshot) else _open(folder, trainer.global_rank, trainer.world_size)
        contents = contents_of(snapshot)
        if contents.live is None and not contents.discarded and contents.rank != trainer.global_rank:
            snapshot = read_archive(folder, trainer.global_rank, trainer.world_size)
        carry_out = prepare_restore(snapshot, job)
    with _snapshots_set_aside(job, copies=True):
        carry_out()


@contextmanager
def _all_ranks_or_none(job: Job) -> Iterator[None]:
    """Each rank checks its own part. One that went on alone would wait for the others in `fit`."""
    trainer, failure = job.trainer, None
    try:
        yield
    except Exception as error:
        failure = error
    # Ranks that Lightning is yet to start need no telling.
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if failure is None or (
        isinstance(failure, StorageError) and environment and environment.creates_processes_externally
    ):
        job.connect()
    Ranks(trainer).raise_together(failure, StorageError)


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
    snapshot = _capture(job_of(trainer, model, datamodule), url, storage_options, to_keep=False)
    job, handler = live_of(snapshot).job, signal.getsignal(signal.SIGINT)
    try:
        yield snapshot
    finally:
        _reinstate(handler)
        with uninterrupted(), _snapshots_set_aside(job, copies=True):
            prepare_restore(snapshot, job)()
            with rng_kept():
                if url is not None and sys.exc_info()[0] is None:
                    Ranks(trainer).gather(None)  # the other ranks may still be reading rank 0's payload
                snapshot.discard()


def _reinstate(handler: Any) -> None:
    """A fit that is ended by Ctrl-C leaves the signal ignored."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN and callable(handler):
        signal.signal(signal.SIGINT, handler)
