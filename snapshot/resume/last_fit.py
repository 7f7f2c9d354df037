"""`fit(keep_optimizers=True)`: go on as if the last fit had simply been longer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from snapshot.adapter.classes import Trainer
from snapshot.adapter.hooks import BETWEEN_BATCHES, HookPosition
from snapshot.adapter.job import Job
from snapshot.adapter.loaders import Stage, batch_size_of, has_batches_left, is_ready_made, length_of
from snapshot.adapter.patches import MethodPatch
from snapshot.objects.shapes import Unwalked
from snapshot.objects.undo import UndoLog
from snapshot.resume.next_fit import InPlaceResume
from snapshot.resume.replay import is_replaying
from snapshot.trainer.savepoint import ByKind, remember, undone
from snapshot.trainer.state import KINDS

_STOP = "_stop_in_mid_epoch"


@attrs.define
class _Stop(Unwalked):
    """The place in mid-epoch at which `max_steps` was reached.

    Lightning closes that epoch, and a longer run would not.
    """

    step: int = -1
    values: ByKind = attrs.Factory(dict)
    logged: UndoLog | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stop, ()


class _AtEpochEnd(MethodPatch):
    def __call__(self) -> None:
        _note_stop(self.trainer)
        self.original()


@contextmanager
def watching_for_stop(trainer: Trainer) -> Iterator[None]:
    """Around a fit: note its place if it stops in mid-epoch, for a later fit to go on from."""
    _AtEpochEnd(trainer, trainer.fit_loop, "on_advance_end").put_in_place()
    try:
        yield
    finally:
        _AtEpochEnd.lift_from(trainer.fit_loop, "on_advance_end")  # a restore may have brought back an earlier one


def _note_stop(trainer: Trainer) -> None:
    vars(trainer).pop(_STOP, None)
    if has_batches_left(trainer) and not is_replaying(trainer):
        job = Job(trainer, trainer.lightning_module, trainer.datamodule)
        values = _capture(job, BETWEEN_BATCHES, ("loops", "data"))
        sums = values["loops"]["metrics"], values["loops"]["running"]
        logged = remember(trainer, *sums, weights=True, stop_at=(type(job.model),))
        vars(trainer)[_STOP] = _Stop(trainer.global_step, values, logged)


def continue_last_fit(job: Job, source: Any) -> None:
    """Have the next fit go on from the last. `source` is where it will get its training data from."""
    trainer = job.trainer
    stop = vars(trainer).get(_STOP, _Stop())
    values = _capture(job, "teardown", tuple(kind.name for kind in KINDS))
    values["data"]["place"], values["trainer"]["should_stop"] = None, False
    earlier = stop.values["data"] if stop.step == trainer.global_step else values["data"]
    if not _has_same_data(job, source, earlier["train_loaders"]):
        values["data"] |= {"train_loaders": None, "val_loaders": None}
    elif stop.step == trainer.global_step and stop.logged is not None:
        stop.logged.put_back()
        values |= stop.values
    InPlaceResume(attrs.evolve(job, datamodule=trainer.datamodule), values).put_in_place()


def _capture(job: Job, hook: str, names: tuple[str, ...]) -> ByKind:
    return {kind.name: kind.capture(job, HookPosition("fit", hook)) for kind in KINDS if kind.name in names}


def _has_same_data(job: Job, source: Any, built: list[Any] | None) -> bool:
    """Whether the old loaders may go on, with their generators, as the new fit is not meant to have others."""
    if built is None or source is not Stage(job.trainer, "train").source:
        return False
    if is_ready_made(source):
        return True
    with undone(job.trainer, source):
        return list(map(_traits, Stage(job.trainer, "train").ask())) == list(map(_traits, built))


def _traits(loader: object) -> tuple[object, ...]:
    return batch_size_of(loader), length_of(getattr(loader, "dataset", ())), getattr(loader, "num_workers", 0)
