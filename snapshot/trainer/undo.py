"""The undo log of a whole job, and of some of its objects."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from snapshot.adapter import position, sharding
from snapshot.adapter.annotations import Trainer
from snapshot.adapter.generators import generators_kept, global_generators
from snapshot.adapter.job import Job
from snapshot.adapter.loaders import passed_loaders
from snapshot.adapter.moments import Moment
from snapshot.adapter.names import module_for
from snapshot.adapter.rules import LIGHTNING_RULES
from snapshot.objects.undo import UndoLog
from snapshot.objects.walk import Walk
from snapshot.signals import uninterrupted
from snapshot.trainer.kinds import KINDS

_WHOLE = {field.metadata["label"] for kind in KINDS for field in attrs.fields(kind) if field.metadata["whole"]}

ByKind = dict[str, dict[str, Any]]  # by kind, then by field


def walk_job(job: Job, moment: Moment, *, for_readers: bool = False, checks: bool = True) -> tuple[ByKind, Walk]:
    """Read each kind of state, and walk what it holds. The caller stores the walk's sources."""
    trainer = job.trainer
    sharding.reshard(job.model)
    sharding.warn_of_whole_gradients(job.model)
    with generators_kept():
        values = {kind.name: kind.export(job) if for_readers else {} for kind in KINDS}
    roots: dict[str, object] = {}
    for kind in KINDS:
        if kind.name == "data":
            roots |= {f"{stage}_dataloaders": each for stage, each in (passed_loaders(trainer) | job.loaders).items()}
        values[kind.name] |= kind.capture(job, moment)
        roots |= {field.metadata["label"]: values[kind.name].get(field.name) for field in attrs.fields(kind)}
    roots |= {"trainer itself": trainer, "global hooks": _global_hooks()}
    # Workers end when the loop drops their iterator, and a fit that continues makes new ones.
    holders = position.holders_of_workers(trainer) if moment.method == "fit" and moment.hook else []
    iterators = [holder._iterator for holder, _ in holders]
    walk = Walk(roots, rules=LIGHTNING_RULES, stop_at=(job.trainer_class,), checks=checks, whole=_WHOLE, skip=iterators)
    for holder, recall in holders:
        walk.log.let_go(holder, "_iterator", recall)
    return values, walk


def undo(job: Job, log: UndoLog) -> None:
    """Put back what `walk_job` saw, with no checks."""
    with uninterrupted():
        sharded = sharding.sharded_modules(job.model)
        sharding.reshard(job.model)
        log.put_back()
        sharding.mend_sharding(sharded, job.model)


def warn_of_one_shots(log: UndoLog) -> bool:
    # What only the Trainer holds is its live iterator, or a loader that a hook will make afresh.
    return log.warn_of_one_shots(but=("trainer", "data.place", "loops"))


def look_at(trainer: Trainer, *objects: object) -> UndoLog:
    """A log of what the objects hold, to inspect. No array is copied, so only its random generators can be put back."""
    return _walk(trainer, objects, (), weights=False, checks=False).log


def remember(trainer: Trainer, *objects: object, weights: bool = False, stop_at: tuple[type, ...] = ()) -> UndoLog:
    """An undo log of the objects, without the insides of large data. It covers the Trainer only if it is among them."""
    return _walk(trainer, objects, stop_at, weights=weights, checks=False).in_memory()


@contextmanager
def undone(trainer: Trainer, *objects: object, checks: bool = False) -> Iterator[None]:
    """Take back what a block does to the objects, apart from their weights, and to the global generators."""
    log = _walk(trainer, (global_generators(trainer), *objects), (), weights=False, checks=checks).in_memory()
    try:
        yield
    finally:
        log.put_back()
    log.warn_of_changes()


def _walk(
    trainer: Trainer, objects: Sequence[object], stop_at: tuple[type, ...], *, weights: bool, checks: bool
) -> Walk:
    roots = {f"{type(each).__name__} {number}": each for number, each in enumerate(objects)}
    return Walk(
        roots, rules=LIGHTNING_RULES, stop_at=(module_for(trainer).Trainer, *stop_at), weights=weights, checks=checks
    )


def _global_hooks() -> list[object]:
    return [
        table for name, table in vars(torch.nn.modules.module).items() if name.startswith("_global_") and "hook" in name
    ]
