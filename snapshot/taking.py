"""Take a snapshot: read each kind of state, walk what it holds, and store the bytes."""

import collections
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch

from snapshot._lightning import loaders, strategies
from snapshot._lightning.moments import Moment, moment_of
from snapshot.archive import write_archive, write_progress
from snapshot.errors import listing, warn
from snapshot.graph.nodes import Numbering
from snapshot.graph.shapes import Unwalked
from snapshot.graph.undo import UndoLog, plain_torch
from snapshot.graph.walk import Walk
from snapshot.job import Job
from snapshot.kinds import KINDS
from snapshot.kinds.generators import generators_kept
from snapshot.record import Contents, Live, Snapshot, contents_of, live_of
from snapshot.storage.folder import Folder, fresh_id
from snapshot.storage.payload import File, Source, reading, write_to_file, write_to_memory

KEPT_BY_TRAINER = 4  # stored snapshots whose live half outlasts their record, for `restore(url, ...)`
_WHOLE = {field.metadata["label"] for kind in KINDS for field in attrs.fields(kind) if field.metadata["whole"]}

in_process: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()


def take(job: Job, folder: Folder | None) -> Snapshot:
    """A complete snapshot: in the stored format if a folder is given, and otherwise in memory."""
    # The list is there before the walk, or a restore would take it off the Trainer again.
    recent = vars(job.trainer).setdefault("_snapshots", _Recent()) if folder else None
    snapshot, walk = _read(job, moment_of(job.trainer), folder)
    with generators_kept(job.trainer), plain_torch():
        if recent is None:
            _write_scratch(snapshot, walk.sources, job.trainer)
        else:
            write_archive(snapshot, walk.sources, job.trainer)
            recent.add(snapshot)
    in_process[contents_of(snapshot).id] = snapshot
    return snapshot


def take_scratch(job: Job, choose: Callable[[int], Folder | None], base: Snapshot | None = None) -> Snapshot:
    """A snapshot for this process and this moment alone, stored where `choose` says for its size.

    Values that are the same as in `base` are not stored again, so `base` must outlive it.
    """
    snapshot, walk = _read(job, Moment(), None)
    contents, sources = contents_of(snapshot), walk.sources
    with generators_kept(job.trainer), plain_torch():
        if base is not None:
            sources = _not_in(base, walk)
        contents.folder = choose(sum(blob.size for blob, _ in sources)) or contents.folder
        _write_scratch(snapshot, sources, job.trainer)
    return snapshot


def warn_of_one_shots(log: UndoLog) -> bool:
    """Return whether there were any."""
    # What only the Trainer holds is its live iterator, or a loader that a hook will make afresh.
    if paths := [path for path in log.out_of_reach() if not path.startswith(("trainer", "data.place", "loops"))]:
        warn(
            f"{listing(paths)} cannot be rewound: whatever is taken from it between capture and restore stays taken. "
            "Keep a list, a Dataset or a DataLoader there, and make the iterator when it is needed."
        )
    return bool(paths)


def _read(job: Job, moment: Moment, folder: Folder | None) -> tuple[Snapshot, Walk]:
    trainer, numbering = job.trainer, Numbering()
    strategies.reshard(job.model)
    roots: dict[str, Any] = {}
    records: dict[str, Any] = {}
    for kind in KINDS:
        if kind.name == "data":
            passed = loaders.passed_loaders(trainer) | job.loaders
            roots |= {f"{stage}_dataloaders": loader for stage, loader in passed.items()}
        values = kind.capture(job, moment)
        roots |= {field.metadata["label"]: values.get(field.name) for field in attrs.fields(kind)}
        records[kind.name] = kind(**{name: numbering.value(value) for name, value in values.items()})
    roots |= {"trainer itself": trainer, "global hooks": _global_hooks()}
    # Workers end when the loop drops their iterator, and a fit that continues makes new ones.
    holders = loaders.holders_of_workers(trainer) if moment.method == "fit" and moment.hook else []
    walk = Walk(roots, stop_at=(job.trainer_class,), whole=_WHOLE, skip=[holder._iterator for holder, _ in holders])
    for holder, recall in holders:
        walk.log.let_go(holder, "_iterator", recall)
    iterators = list(map(loaders.weakly, loaders.live_iterators(trainer)))
    live = Live(job, moment, walk.log, numbering, walk.owners, iterators, loaders.fetcher_of(trainer))
    snapshot_id = fresh_id()
    contents = Contents(
        snapshot_id,
        folder or Folder.at(f"memory://snaptune/{snapshot_id}"),
        [blob for blob, _ in walk.sources],
        trainer.world_size,
        trainer.global_rank if strategies.is_connected(trainer) else 0,
        live=live,
    )
    return Snapshot(**records, contents=contents), walk


def _global_hooks() -> list[Any]:
    return [
        table for name, table in vars(torch.nn.modules.module).items() if name.startswith("_global_") and "hook" in name
    ]


def _not_in(base: Snapshot, walk: Walk) -> list[Source]:
    stored = dict(zip(live_of(base).owners, contents_of(base).blobs, strict=False))
    with reading() as reader:
        for owner, (blob, lend) in zip(walk.owners, walk.sources, strict=True):
            old = stored.get(owner)
            view, _keep = lend()
            if old is not None and reader.equals(old, view):
                blob.share(old)
    return [source for source in walk.sources if source[0].file is None]


def _write_scratch(snapshot: Snapshot, sources: list[Source], trainer: Any) -> None:
    """Store the payload alone. The manifest is of use only to another process, and costs more than the copy."""
    contents = contents_of(snapshot)
    folder = contents.folder
    if folder.is_memory:
        _keep_in_memory(contents, folder, contents.id, sources)
        return
    file = folder.file(f"payload-{contents.id}-0.bin")
    try:
        with folder.errors("write"), write_progress(trainer, sum(blob.size for blob, _ in sources)) as advance:
            contents.own_folder = folder.prepare()
            write_to_file(file, sources, {}, advance, sync=False)
    except BaseException:
        with suppress(Exception):
            snapshot.discard()
        raise


def _keep_in_memory(owner: Any, folder: Folder, name: str, sources: list[Source]) -> None:
    """The files last as long as their owner."""
    files = write_to_memory(lambda number: folder.file(f"payload-{name}-{number}.bin"), sources)
    weakref.finalize(owner, _forget, files)


def _forget(files: list[File]) -> None:
    for file in files:
        with suppress(FileNotFoundError):
            file.fs.rm_file(file.path)


class Stash:
    """An undo log of some objects, with their values in memory."""

    def __init__(
        self, roots: Mapping[str, Any], *, stop_at: tuple[type, ...], weights: bool, whole: Collection[str] = ()
    ) -> None:
        walk = Walk(roots, stop_at=stop_at, weights=weights, whole=whole)
        self.log = walk.log
        with plain_torch():
            _keep_in_memory(self, Folder.at("memory://snaptune"), fresh_id(), walk.sources)

    def put_back(self) -> None:
        with reading() as reader:
            self.log.put_back(reader)


@contextmanager
def undone(roots: Mapping[str, Any], job: Job) -> Iterator[None]:
    """Take back what a block does to some objects, apart from their weights."""
    stash = Stash(roots, stop_at=(job.trainer_class,), weights=False)
    try:
        yield
    finally:
        stash.put_back()


class _Recent(Unwalked):
    """Hangs on the Trainer rather than in a global, so that it does not keep the Trainer alive."""

    def __init__(self) -> None:
        self._snapshots: collections.deque[Snapshot] = collections.deque(maxlen=KEPT_BY_TRAINER)

    def add(self, snapshot: Snapshot) -> None:
        others = [old for old in self._snapshots if old.url != snapshot.url and not contents_of(old).discarded]
        self._snapshots = collections.deque([*others, snapshot], maxlen=KEPT_BY_TRAINER)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recent, ()
