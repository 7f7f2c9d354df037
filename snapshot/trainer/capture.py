"""Take a snapshot: read each kind of state, walk what it holds, and store the bytes."""

import collections
import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs

from snapshot.adapter.distributed import Ranks, is_connected
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.job import Job, rng_kept
from snapshot.adapter.loops import fetcher_of, live_iterators, logged_results, on_host, weakly
from snapshot.adapter.patches import patched
from snapshot.blobs import Source, copy_to_memory
from snapshot.objects.nodes import Numbering
from snapshot.objects.shapes import Unwalked
from snapshot.objects.undo import hold_weakly, plain_torch
from snapshot.storage import Folder, fresh_id
from snapshot.trainer.archive import write_archive
from snapshot.trainer.record import Contents, Live, Snapshot, contents_of
from snapshot.trainer.savepoint import walk_job, warn_of_one_shots
from snapshot.trainer.secrets import without_secrets
from snapshot.trainer.state import KINDS

KEPT_BY_TRAINER = 4  # stored snapshots whose live half outlasts their record, for `restore(url, ...)`

in_process: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()


def take(job: Job, position: HookPosition, folder: Folder | None) -> Snapshot:
    """Take a snapshot and store it: in the stored format if a folder is given, and otherwise in memory."""
    trainer = job.trainer
    # The list is there before the walk, or a restore would take it off the Trainer again.
    recent = vars(trainer).setdefault("_snapshots", _Recent()) if folder else None
    with taking(job, position, folder) as (snapshot, sources):
        if recent is None:  # the stored format is of use only to another process, and costs more than the copy
            copy_to_memory(sources)
        else:
            write_archive(snapshot, without_secrets, sources, Ranks(trainer), trainer)
            recent.add(snapshot)
    in_process[contents_of(snapshot).id] = snapshot
    return snapshot


@contextmanager
def taking(
    job: Job, position: HookPosition, folder: Folder | None, *, checks: bool = True
) -> Iterator[tuple[Snapshot, list[Source]]]:
    """Capture the job, and yield the snapshot and the sources of its bytes, which the block must store."""
    trainer = job.trainer
    numbering = Numbering()
    snapshot_id = fresh_id()
    device = trainer.strategy.root_device
    arguments = tuple(on_host(position.arguments, device)) if "_batch_" in position.hook else ()
    position = attrs.evolve(position, arguments=arguments)
    with ExitStack() as stack:
        holders = logged_results(trainer) if device.type != "cpu" else []
        for holder in holders:
            stack.enter_context(patched(holder, "batch", None))
        values, walk = walk_job(job, position, for_readers=True, checks=checks)
    for holder in holders:
        walk.log.let_go(holder, "batch", functools.partial(getattr, holder, "batch"))
    records: dict[str, Any] = {
        kind.name: kind(**{name: numbering.value(each) for name, each in values[kind.name].items()}) for kind in KINDS
    }
    iterators = list(map(weakly, live_iterators(trainer)))
    contents = Contents(
        snapshot_id,
        folder or Folder.at(f"memory://snaptune/{snapshot_id}"),
        [blob for blob, _ in walk.sources],
        trainer.world_size,
        trainer.global_rank if is_connected(trainer) else 0,
        live=Live(job, position, walk.log, numbering, iterators, fetcher_of(trainer)),
    )
    snapshot = Snapshot(**records, contents=contents)
    with rng_kept(), plain_torch():
        yield snapshot, walk.sources
    if device.type != "cpu":
        numbering.replace(hold_weakly(walk.log))
    warn_of_one_shots(walk.log)


class _Recent(Unwalked):
    """A Trainer's last few stored snapshots. It is kept on the Trainer, as a global would keep the Trainer alive."""

    def __init__(self) -> None:
        self._snapshots: collections.deque[Snapshot] = collections.deque(maxlen=KEPT_BY_TRAINER)

    def add(self, snapshot: Snapshot) -> None:
        others = [old for old in self._snapshots if old.url != snapshot.url and not contents_of(old).discarded]
        self._snapshots = collections.deque([*others, snapshot], maxlen=KEPT_BY_TRAINER)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recent, ()
