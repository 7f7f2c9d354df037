"""`apply`: give a run another rate, size or setting, before it starts or while it goes on."""

import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from snapshot.interface import (
    LightningDataModule,
    LightningModule,
    NextFitsOptimizers,
    Savepoint,
    Trainer,
    Url,
    batch_size_of,
    before_next,
    between_hooks,
    do_nothing,
    hook_position,
    listing,
    module_for,
    undone,
    warn,
)
from snapshot.live import loaders, run_state
from snapshot.live.attribute import Attribute
from snapshot.live.constructor import saved_as
from snapshot.live.loaders import resized_sources, use_resized
from snapshot.live.optimizers import Rate, RateChange, drift_of, rebuild_optimizers
from snapshot.live.rates import follow_new_end, heed_loaded_paces, left_of_run
from snapshot.live.run_state import Request, is_inside_epoch, loaders_of, make_optimizers
from snapshot.live.side_effects import in_trial, searching, silence_loggers


@attrs.frozen
class Size:
    """A batch size, as a key for `apply`. Loaders that were passed in need no attribute of this name."""

    name: str | None  # None: the script has the new size already, and the running loaders do not
    is_for_validation: bool = False  # where that has a size of its own


@attrs.frozen
class Accumulation:
    """The Trainer's `accumulate_grad_batches`, as a key for `apply`."""

    name: None = None


@attrs.frozen
class WorkerCount:
    """The number of the loaders' workers, as a key for `apply`."""

    name: str


Key = str | Rate | Size | Accumulation | WorkerCount  # text is the path of any attribute
Values = Mapping[Any, Any]  # by `Key`


@attrs.frozen
class Applied:
    request: Request  # with loaders that were passed in at their new size
    places: list[str]  # that now have the values
    advice: str = ""
    warning: str = ""


def name_of(key: Key) -> str | None:
    return key if isinstance(key, str) else key.name


def names_of(values: Values) -> list[str]:
    return [name for key in values if (name := name_of(key))]


def write(values: Values, model: LightningModule, datamodule: LightningDataModule | None) -> list[str]:
    """Set the attributes, and nothing else. Return the places."""
    places = []
    for key, value in values.items():
        if name := name_of(key):
            for each in (name, *saved_as(Attribute(name, model, datamodule))):
                places += Attribute(each, model, datamodule).write(value, force=in_trial())
    return places


def size_in_use(request: Request, size: Size) -> Any:
    if size.name is None:
        return batch_size_of(loaders_of(request.trainer, "val" if size.is_for_validation else request.stage))
    if request.has_ready_made_loaders and not size.is_for_validation:
        return batch_size_of(request.sources[request.stage])
    return Attribute(size.name, request.model, request.datamodule).read()


def apply(request: Request, values: Values, *, moves_optimizers: bool = True) -> Applied:
    """Set the values, and have the run follow: before its first step it is built again, and after that it is scaled.

    Without `moves_optimizers`, the optimizers and their schedules are left alone, as when a checkpoint has set them.
    """
    trainer, position = request.trainer, request.position
    new = {key: value for key, value in values.items() if _is_new(request, key, value)}
    has_optimizers = request.method == "fit" and not position.is_ahead("configure_optimizers")
    has_trained = request.method == "fit" and not position.is_ahead("on_fit_start")
    left, drift, rate_changes = left_of_run(trainer, position), None, []
    if moves_optimizers and has_trained and _has(new, str):
        with undone(trainer, request.model, trainer):
            drift = drift_of(trainer)
    for key, value in new.items():
        is_built_again = isinstance(key, Rate) and key.follows and not has_trained
        # Those of a finished fit are moved too, for `keep_optimizers`.
        is_kept = bool(trainer.optimizers) and not has_optimizers
        if moves_optimizers and isinstance(key, Rate) and (is_kept or not is_built_again):
            rate_changes.append(RateChange(request, key, value))

    names = names_of(new)
    write_all = functools.partial(write, values, request.model, request.datamodule)
    derived = follow_setup(request, names, write_all) if names else []
    applied = _follow_in_loaders(request, new, write_all() + derived)
    if not moves_optimizers:
        heed_loaded_paces(trainer)
        return applied

    places, warning = list(applied.places), applied.warning
    changes_steps = _has(new, Size | Accumulation)
    is_configured = _has(new, str) or any(isinstance(key, Rate) and key.follows for key in new)
    with loaders.drawing_nothing(trainer):
        if drift is not None:
            rebuild_optimizers(trainer, drift)
        elif has_optimizers and not has_trained and (is_configured or changes_steps):
            make_optimizers(trainer)
        elif has_trained and changes_steps:
            follow_new_end(trainer, left, left_of_run(trainer, position))
    moved = [change.make(request) for change in rate_changes]
    if moved or (has_optimizers and is_configured):
        places += moved or ["the optimizer"]
    advice = " ".join(filter(None, (applied.advice, *(change.advice for change in rate_changes))))
    if moved and derived:
        warning = (
            f"`setup` works out {listing(derived)} from `{listing(names)}`, but the optimizer has been given the "
            "answer itself. To have it follow your own code, do that arithmetic in `configure_optimizers`."
        )
    return attrs.evolve(applied, places=places, advice=advice, warning=warning)


def apply_after_resume(request: Request, values: Values, ckpt_path: Url) -> None:
    """Apply values again if the next fit resumes from this checkpoint, which puts its own into the optimizers."""
    action = functools.partial(_await_checkpoint, values, ckpt_path)
    NextFitsOptimizers(request.trainer, request.model, action).put_in_place()


def _await_checkpoint(values: Values, ckpt_path: Url, trainer: Trainer) -> None:
    def apply_again() -> None:
        apply(run_state.request_for(trainer, trainer.lightning_module), values)

    given = (each for each in (trainer.ckpt_path, hook_position(trainer).ckpt_path) if each)
    if os.path.abspath(ckpt_path) in map(os.path.abspath, given):
        before_next(trainer, trainer.fit_loop, "run", lambda: between_hooks(trainer, "on_train_start", apply_again))


def _has(values: Values, kind: Any) -> bool:
    return any(isinstance(key, kind) for key in values)


def _is_new(request: Request, key: Key, value: object) -> bool:
    if isinstance(key, Size):
        return bool(size_in_use(request, key) != value)
    return not isinstance(key, Accumulation) or request.trainer.accumulate_grad_batches != value


def _follow_in_loaders(request: Request, new: Values, places: list[str]) -> Applied:
    trainer, position = request.trainer, request.position
    if Accumulation() in new:
        trainer.accumulate_grad_batches = new[Accumulation()]
        places.append("trainer.accumulate_grad_batches")
    size = next((value for key, value in new.items() if isinstance(key, Size) and not key.is_for_validation), None)
    count = next((value for key, value in new.items() if isinstance(key, WorkerCount)), None)
    resized = {} if size is None else resized_sources(request.sources, size)
    job = attrs.evolve(request.job, loaders=request.job.loaders | resized)
    following = attrs.evolve(request, job=job, sources=request.sources | resized)
    advice = warning = ""
    if count is not None and request.has_ready_made_loaders:
        advice = f"The loaders that were passed are unchanged: build them with num_workers={count}."
        return Applied(following, places, advice)
    if size is not None and (position.method is not None or in_trial()):
        use_resized(trainer, request.sources, size)
    elif resized:
        advice = (
            "The loaders that were passed are unchanged, and a rate from the same call assumes the new size: train on "
            f"finders.with_batch_size(loader, {size}), which keeps their other settings."
        )
        warning = f"The accumulation is set for batches of {size}. {advice}" if Accumulation() in new else ""
    if position.method is None or not _has(new, Size | WorkerCount | str):
        return Applied(following, places, advice, warning)

    if count is not None and is_inside_epoch(position):
        advice = "It holds from the next epoch."
    if count is not None and loaders.uses_its_first_iterator(trainer, position):
        warning = (
            "The train loader had drawn its seeds already, so this run shuffles differently from one that is given "
            f"num_workers={count} by hand. For that very run, tune before `fit`."
        )
    if size is not None:
        loaders.renew_loaders(trainer, position, request.stage)
    elif _has(new, WorkerCount | str):
        loaders.renew_between_epochs(trainer, position)
    if position.method == "fit":
        with loaders.drawing_nothing(trainer):
            loaders.renew_validation_loaders(trainer)
    if not in_trial():
        loaders.update_progress_bar(trainer)
    is_too_late = position.method != "fit" and position.has_started
    return Applied(following, places if is_too_late else [*places, "the loaders"], advice, warning)


Numbers = dict[tuple[int, str], float]  # by the number of the owner and the name of the attribute


def follow_setup(request: Request, names: list[str], write: Callable[[], object]) -> list[str]:
    """As a fit starts, renew the numbers that `setup` has worked out from what `write` sets. Return their paths."""
    position = request.position
    if position.method != "fit" or position.is_ahead("setup") or not position.is_ahead("on_fit_start"):
        return []
    is_overridden = module_for(request.trainer, "utilities.model_helpers").is_overridden
    owners = [each for each in (request.datamodule, request.model) if is_overridden("setup", each)]
    if not owners:
        return []
    try:
        with searching("setup"):
            changed = _changed_by(request, owners, write, [name.rpartition(".")[2] for name in names])
    except Exception as error:
        warn(
            f"`setup` failed when it was run again with the tuned `{listing(names)}` ({type(error).__name__}: "
            f"{error}). If it works out anything from that, the run keeps the old result. Tune before the fit, with "
            "`tune()`."
        )
        return []
    for (number, attribute), value in changed.items():
        setattr(owners[number], attribute, value)
    return [f"{type(owners[number]).__name__}.{attribute}" for number, attribute in changed]


def _changed_by(request: Request, owners: list[Any], write: Callable[[], object], settings: list[str]) -> Numbers:
    live = _numbers(owners)
    with Savepoint(request.job, lambda size: None) as before:
        new = _after_setup(request, owners, before, write)
        others = {key: value for key, value in new.items() if key[1] not in settings}
        changed = {key: value for key, value in others.items() if live.get(key, value) != value}
        # A count of calls or a random number differs without the setting too.
        old = _after_setup(request, owners, before, do_nothing) if changed else {}
    return {key: value for key, value in changed.items() if old.get(key) == live[key]}


def _after_setup(request: Request, owners: list[Any], before: Savepoint, write: Callable[[], object]) -> Numbers:
    trainer = request.trainer
    try:
        with tempfile.TemporaryDirectory(prefix="snaptune-") as folder:
            write()
            run_state.set_aside(trainer, request.model, "fit")
            run_state.attach(trainer, request.model, request.datamodule, request.sources)
            silence_loggers(request.job, folder)
            for owner in owners:
                owner.setup(stage=trainer.state.fn)
            run_state.let_go(trainer)
        return _numbers(owners)
    finally:
        before.rewind()


def _numbers(owners: list[Any]) -> Numbers:
    return {
        (number, name): value
        for number, owner in enumerate(owners)
        for name, value in vars(owner).items()
        if isinstance(value, int | float)
    }
