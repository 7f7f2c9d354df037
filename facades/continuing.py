"""`fit(keep_optimizers=True)`: go on as if the last fit had simply been longer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from finders.batch.loaders import batch_size_of
from snapshot._lightning import live, loaders, replay
from snapshot._lightning.moments import Moment
from snapshot._lightning.names import is_a
from snapshot.graph.shapes import Unwalked
from snapshot.job import Job
from snapshot.kinds import KINDS
from snapshot.kinds.generators import global_generators
from snapshot.resuming import InPlaceResume
from snapshot.taking import Stash, undone

_STOP = "_stop_in_mid_epoch"


@attrs.define
class _Stop(Unwalked):
    """Lightning closes the epoch in which `max_steps` is reached. A longer run would have gone on with it."""

    step: int = -1
    values: dict[str, dict[str, Any]] = attrs.Factory(dict)
    stash: Stash | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stop, ()


@contextmanager
def watching_for_stop(trainer: Any) -> Iterator[None]:
    live.before_every(trainer, "epoch end", _note_stop)
    try:
        yield
    finally:
        live.no_longer_before(trainer, "epoch end")


def _note_stop(trainer: Any) -> None:
    vars(trainer).pop(_STOP, None)
    if live.has_batches_left(trainer) and not replay.is_replaying(trainer):
        job = Job(trainer, trainer.lightning_module, trainer.datamodule)
        values = _capture(job, replay.BETWEEN_BATCHES, ("loops", "data"))
        kept = {name: values["loops"][name] for name in ("metrics", "running")}
        stash = Stash(kept, stop_at=(job.trainer_class, type(job.model)), weights=True)
        vars(trainer)[_STOP] = _Stop(trainer.global_step, values, stash)


def continue_last_fit(job: Job, source: Any) -> None:
    """`source` is where the new fit will get its training data from."""
    trainer = job.trainer
    stop = vars(trainer).get(_STOP, _Stop())
    values = _capture(job, "teardown", tuple(kind.name for kind in KINDS))
    values["data"]["place"], values["trainer"]["should_stop"] = None, False
    earlier = stop.values["data"] if stop.step == trainer.global_step else values["data"]
    if not _has_same_data(job, source, earlier["train_loaders"]):
        values["data"] |= {"train_loaders": None, "val_loaders": None}
    elif stop.step == trainer.global_step and stop.stash is not None:
        stop.stash.put_back()
        values |= stop.values
    replay.set_pending_resume(trainer, InPlaceResume(attrs.evolve(job, datamodule=trainer.datamodule), values))


def _capture(job: Job, hook: str, names: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    return {kind.name: kind.capture(job, Moment("fit", hook)) for kind in KINDS if kind.name in names}


def _has_same_data(job: Job, source: Any, built: list[Any] | None) -> bool:
    """The old loaders go on, with their generators, unless the new fit is meant to have others."""
    if built is None or source is not loaders.data_source(job.trainer, "train"):
        return False
    if loaders.is_ready_made(source):
        return True
    with undone({"source": source, "random": global_generators(job.trainer)}, job):
        fresh = source.train_dataloader()
        first = fresh.flattened[0] if is_a(fresh, "CombinedLoader") else fresh
        datasets = [loaders.length_of(getattr(each, "dataset", ())) for each in (first, built[0])]
        return batch_size_of(fresh) == batch_size_of(built) and (len(built) > 1 or datasets[0] == datasets[1])
