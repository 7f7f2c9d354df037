"""`fit(keep_optimizers=True)`: go on as if the last fit had simply been longer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from snapshot.adapter.classes import Trainer, module_for
from snapshot.adapter.hooks import BETWEEN_BATCHES, HookPosition
from snapshot.adapter.job import Job
from snapshot.adapter.loaders import Stage, batch_size_of, has_batches_left, is_ready_made, length_of
from snapshot.adapter.patches import MethodPatch
from snapshot.adapter.usage import UsageError
from snapshot.errors import add_note
from snapshot.objects.shapes import Transient, Unwalked
from snapshot.objects.undo import UndoLog
from snapshot.resume.next_fit import InPlaceResume
from snapshot.resume.replay import is_replaying
from snapshot.trainer.savepoint import ByKind, remember, undone
from snapshot.trainer.state import KINDS, stored_callbacks

_STOP, _LAST = "_stop_in_mid_epoch", "_last_fit"
_AS_LEFT = "With keep_optimizers=True, a fit goes on with the data as the last run has left it, whatever `setup` does."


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


@attrs.frozen
class _LastFit(Transient):
    callbacks: list[Any]
    samples: set[float]  # of each training loader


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
        vars(trainer)[_LAST] = _LastFit(
            list(trainer.callbacks), set(map(_samples, Stage(trainer, "train").loaders or ()))
        )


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
    stop, last = vars(trainer).get(_STOP, _Stop()), vars(trainer).get(_LAST)
    if last is not None:
        _check_not_evaluated(trainer, source, last)
    values = _capture(job, "teardown", tuple(kind.name for kind in KINDS))
    values["data"]["place"], values["trainer"]["should_stop"] = None, False
    earlier = stop.values["data"] if stop.step == trainer.global_step else values["data"]
    if not _has_same_data(job, source, earlier["train_loaders"]):
        values["data"] |= {"train_loaders": None, "val_loaders": None}
    elif stop.step == trainer.global_step and stop.logged is not None:
        stop.logged.put_back()
        values |= stop.values
    had = set(map(id, last.callbacks if last else trainer.callbacks))
    added = [each for each in stored_callbacks(trainer).values() if id(each) not in had]
    newcomers = [each for each in added if not type(each).__module__.startswith("facades.")]  # ours know a replay
    InPlaceResume(attrs.evolve(job, datamodule=trainer.datamodule), values, newcomers).put_in_place()


def _capture(job: Job, hook: str, names: tuple[str, ...]) -> ByKind:
    return {kind.name: kind.capture(job, HookPosition("fit", hook)) for kind in KINDS if kind.name in names}


def _has_same_data(job: Job, source: Any, built: list[Any] | None) -> bool:
    """Whether the old loaders may go on, with their generators, as the new fit is not meant to have others."""
    if built is None or source is not Stage(job.trainer, "train").source:
        return False
    if is_ready_made(source):
        return True
    asked = _ask(job.trainer, source)
    is_replaced = (set(map(_data_id, asked)) - set(map(_data_id, built))) & set(map(id, vars(source).values()))
    return not is_replaced and list(map(_traits, asked)) == list(map(_traits, built))


def _check_not_evaluated(trainer: Trainer, source: Any, last: _LastFit) -> None:
    """Refuse to train on what the `setup` of another stage has put in the place of the training data."""
    if trainer.state.fn == "fit" or is_ready_made(source) or source is not Stage(trainer, "train").source:
        return
    evaluated = (each for name in ("validate", "test", "predict") for each in Stage(trainer, name).loaders or ())
    suspect = set(map(_samples, evaluated)) - last.samples
    has_setup = module_for(trainer, "utilities.model_helpers").is_overridden("setup", source)
    if has_setup and suspect & set(map(_samples, _ask(trainer, source))):
        raise UsageError(
            f"{_AS_LEFT} `train_dataloader` now gives as many samples as were last evaluated, so the fit may train on "
            "those. Have `setup` keep each stage's data in an attribute of its own."
        )


def _ask(trainer: Trainer, source: Any) -> list[Any]:
    with undone(trainer, source):
        try:
            return Stage(trainer, "train").ask()
        except Exception as error:
            add_note(error, f"{_AS_LEFT} Have `teardown` keep the training data.")
            raise


def _data_id(loader: object) -> int:
    return id(getattr(loader, "dataset", loader))


def _samples(loader: object) -> float:
    return length_of(getattr(loader, "dataset", ()))


def _traits(loader: object) -> tuple[object, ...]:
    return batch_size_of(loader), _samples(loader), getattr(loader, "num_workers", 0)
