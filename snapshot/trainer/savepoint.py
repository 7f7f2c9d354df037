"""The undo log of a whole job or of some of its objects, to come back to in this process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import attrs
import torch

from snapshot.adapter.classes import LIGHTNING_RULES, Trainer, module_for
from snapshot.adapter.distributed import mend_sharding, reshard, sharded_modules, warn_of_whole_gradients
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.job import Job, global_rngs, rng_kept
from snapshot.adapter.loaders import passed_loaders
from snapshot.adapter.loops import holders_of_workers
from snapshot.blobs import Source, copy_to_memory, reading
from snapshot.objects.shapes import Unwalked
from snapshot.objects.undo import UndoLog, plain_torch
from snapshot.objects.walk import Walk
from snapshot.signals import uninterrupted
from snapshot.storage import Url, scratch_file
from snapshot.trainer.archive import folder_at, write_progress
from snapshot.trainer.state import KINDS

_WHOLE = {field.metadata["label"] for kind in KINDS for field in attrs.fields(kind) if field.metadata["whole"]}

ByKind = dict[str, dict[str, Any]]  # by kind, then by field


class Savepoint(Unwalked):
    """The undo log of a whole job, with its bytes in memory or in a scratch file. As a context, it frees them."""

    def __init__(
        self, job: Job, where: Callable[[int], Url | None], base: "Savepoint | None" = None, also: object = None
    ) -> None:
        """Capture the job, and `also` this. `where` is given the size, and returns a folder, or None for memory.

        Values that are the same as in `base` are not stored again, and large data is left to `base`, which must
        be rewound last.
        """
        _, walk = walk_job(job, HookPosition(), checks=base is None, also=also)
        self._job, self._log = job, walk.log
        self._blobs = {owner: blob for owner, (blob, _) in zip(walk.owners, walk.sources, strict=True)}
        with rng_kept(), plain_torch(), ExitStack() as files:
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
        undo(self._job, self._log, device_values=False)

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
        return bool(self._log.changed_data())

    def __enter__(self) -> "Savepoint":
        return self

    def __exit__(self, *error: object) -> None:
        with rng_kept():
            self._files.close()
        self._log, self._blobs = UndoLog(), {}

    def _without_own(self, walk: Walk) -> list[Source]:
        with reading() as reader:
            for owner, (blob, lend) in zip(walk.owners, walk.sources, strict=True):
                view, _keep = lend()
                if owner in self._blobs and reader.equals(self._blobs[owner], view):
                    blob.share(self._blobs[owner])
        return [source for source in walk.sources if source[0].place is None]


def walk_job(
    job: Job, position: HookPosition, *, for_readers: bool = False, checks: bool = True, also: object = None
) -> tuple[ByKind, Walk]:
    """Read each kind of state, and walk what it holds. The caller stores the walk's sources."""
    trainer = job.trainer
    reshard(job.model)
    warn_of_whole_gradients(job.model)
    with rng_kept():
        values = {kind.name: kind.export(job) if for_readers else {} for kind in KINDS}
    roots: dict[str, object] = {}
    for kind in KINDS:
        if kind.name == "data":
            roots |= {f"{stage}_dataloaders": each for stage, each in (passed_loaders(trainer) | job.loaders).items()}
        values[kind.name] |= kind.capture(job, position)
        roots |= {field.metadata["label"]: values[kind.name].get(field.name) for field in attrs.fields(kind)}
    roots |= {"trainer itself": trainer, "global hooks": _global_hooks(), "globals": also}
    # Workers end when the loop drops their iterator, and a fit that continues makes new ones.
    holders = holders_of_workers(trainer) if position.method == "fit" and position.hook else []
    iterators = [holder._iterator for holder, _ in holders]
    stop_at = (module_for(trainer).Trainer,)
    walk = Walk(roots, rules=LIGHTNING_RULES, stop_at=stop_at, checks=checks, whole=_WHOLE, skip=iterators)
    for holder, recall in holders:
        walk.log.let_go(holder, "_iterator", recall)
    return values, walk


def undo(job: Job, log: UndoLog, *, device_values: bool = True) -> None:
    """Put back what `walk_job` saw, with no checks."""
    with uninterrupted():
        sharded = sharded_modules(job.model)
        reshard(job.model)
        log.put_back(device_values=device_values)
        mend_sharding(sharded, job.model)


def warn_of_one_shots(log: UndoLog) -> bool:
    # What only the Trainer holds is its live iterator, or a loader that a hook will make afresh.
    return log.warn_of_one_shots(but=("trainer", "data.place", "loops"))


def look_at(trainer: Trainer, *objects: object) -> UndoLog:
    """A log of what the objects hold, to inspect. No array is copied, so only its random generators can be put back."""
    return _walk(trainer, objects, (), weights=False, checks=False).log


def remember(
    trainer: Trainer,
    *objects: object,
    weights: bool = False,
    stop_at: tuple[type, ...] = (),
    skip: Sequence[object] = (),
) -> UndoLog:
    """An undo log of the objects, without the insides of large data. It covers the Trainer only if it is among them."""
    return _walk(trainer, objects, stop_at, weights=weights, checks=False, skip=skip).in_memory()


def undone(trainer: Trainer, *objects: object, checks: bool = False) -> UndoLog:
    """A context that takes back what its block does to the global generators and the objects, but not to weights."""
    return _walk(trainer, (global_rngs(trainer), *objects), (), weights=False, checks=checks).in_memory()


def _walk(trainer: Trainer, objects: Sequence[object], stop_at: tuple[type, ...], **options: Any) -> Walk:
    roots = {f"{type(each).__name__} {number}": each for number, each in enumerate(objects)}
    return Walk(roots, rules=LIGHTNING_RULES, stop_at=(module_for(trainer).Trainer, *stop_at), **options)


def _global_hooks() -> list[object]:
    return [
        table for name, table in vars(torch.nn.modules.module).items() if name.startswith("_global_") and "hook" in name
    ]
