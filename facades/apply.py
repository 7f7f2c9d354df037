"""Put an answer where the run will use it. Every door does so through these two functions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from facades.schedules import stretch
from finders import BatchSizeResult, LearningRateResult
from finders.attribute import Attribute
from finders.batch.loaders import batch_size_of, resized_sources
from finders.batch.options import SizeOptions, current_size, size_attributes
from finders.lr.groups import reference_rate, scale_rates
from finders.request import Request
from snapshot import UsageError
from snapshot._lightning import live, loaders, trial_loops
from snapshot._lightning.moments import START
from snapshot.graph.shapes import Unwalked
from snapshot.graph.undo import UndoLog
from snapshot.graph.walk import Walk
from snapshot.kinds.generators import global_generators
from snapshot.settings import SETTINGS
from snapshot.taking import undone


def apply_rate(request: Request, result: LearningRateResult) -> list[str]:
    """Return the places that now have the rate."""
    trainer, rate = request.job.trainer, result.suggestion()
    attribute = Attribute(result.attr_name, request.job.model, request.datamodule) if result.attr_name else None
    before = attribute.read() if attribute else None
    places = list(attribute.places) if attribute else []
    if attribute is not None:
        attribute.write(rate)
    has_optimizers = not request.moment.is_ahead("configure_optimizers")
    if result.reconfigures and has_optimizers:
        _make_optimizers_again(request)
    elif has_optimizers or (result.reconfigures and trainer.optimizers):  # the latter, for `keep_optimizers`
        _scale(trainer, trainer, result, before)
    elif not result.reconfigures and (ready_made := ready_made_optimizers(request)).optimizers:
        _scale(trainer, ready_made, result, before)
    else:
        return places
    return [*places, "the optimizer"]


def _scale(trainer: Any, owner: Any, result: LearningRateResult, before: float | None) -> None:
    optimizers = [optimizer for number, optimizer in enumerate(owner.optimizers) if number in result.optimizers]
    old, new = reference_rate(owner, optimizers, before), result.suggestion()
    scale_rates(owner, optimizers, old, new)
    # BackboneFinetuning sets the backbone's rate each epoch, from a copy of its own.
    for callback in (*trainer.callbacks, *(getattr(each, "strategy", None) for each in trainer.callbacks)):
        if getattr(callback, "previous_backbone_lr", None) is not None and old:
            callback.previous_backbone_lr = new * (callback.previous_backbone_lr / old)  # type: ignore[union-attr]


@attrs.frozen
class Optimizers:
    optimizers: list[Any]
    lr_scheduler_configs: list[Any]


def ready_made_optimizers(request: Request) -> Optimizers:
    """Those that `configure_optimizers` hands out rather than makes, as it does with a CLI's `--optimizer`."""
    trainer, model = request.job.trainer, request.job.model
    held = Walk({"model": model}, stop_at=(request.job.trainer_class,), weights=False).log.objects(
        torch.optim.Optimizer
    )
    if not held:
        return Optimizers([], [])
    with undone({"random": global_generators(trainer), "model": model, "trainer": trainer}, request.job):
        trial_loops.set_aside(trainer, model, "fit")
        trial_loops.attach(trainer, model, request.datamodule, request.sources)
        trainer.strategy.setup_optimizers(trainer)
        made = Optimizers(list(trainer.optimizers), list(trainer.lr_scheduler_configs))
    return made if all(any(each is other for other in held) for each in made.optimizers) else Optimizers([], [])


def check_size_can_apply(request: Request, options: SizeOptions) -> None:
    trainer, moment = request.job.trainer, request.moment
    if not (live.is_inside_epoch(moment) and live.has_batches_left(trainer)):
        return
    if options.effective_batch_size is not None or not live.can_rebatch(trainer):
        what = "the accumulation" if options.effective_batch_size else "the batch size of these loaders"
        raise UsageError(
            f"In {moment.hook} an epoch is half done, and {what} cannot change until it is over. Search at the start "
            "of an epoch, with `epochs=`."
        )


def apply_size(request: Request, options: SizeOptions, result: BatchSizeResult, *, recalled: bool = False) -> list[str]:
    """Return the places that now have the size. `recalled`: the optimizers are from a run that already had it."""
    trainer, moment, size = request.job.trainer, request.moment, result.suggestion()
    attribute, val_attribute = size_attributes(request, options)
    steps_before = live.steps_left(trainer, moment)
    is_new = current_size(request, attribute) != size
    is_new_for_validation = is_new if val_attribute is None else val_attribute.read() != result.val_batch_size
    accumulation = result.accumulate_grad_batches or trainer.accumulate_grad_batches
    is_new_accumulation = accumulation != trainer.accumulate_grad_batches
    places = list(attribute.places)
    attribute.write(size)
    if val_attribute is not None and result.val_batch_size is not None:
        val_attribute.write(result.val_batch_size)
        places += val_attribute.places
    if result.accumulate_grad_batches is not None:
        SETTINGS["accumulate_grad_batches"].write(trainer, accumulation)
        places.append("trainer.accumulate_grad_batches")
    if moment.method is None:
        return places
    with _generators_kept(request):
        if is_new:
            for stage, source in resized_sources(request.sources, size).items():
                loaders.set_data_source(trainer, stage, source)
            _renew_loaders(request)
        if is_new_for_validation and moment.method == "fit":
            live.renew_validation_loaders(trainer)
    live.update_progress_bar(trainer)
    if moment.method == "fit" and (is_new or is_new_accumulation) and not recalled:
        if not moment.is_ahead("on_fit_start"):
            stretch(trainer, steps_before, live.steps_left(trainer, moment))
        elif not moment.is_ahead("configure_optimizers"):
            _make_optimizers_again(request)
    is_too_late = moment.method != "fit" and not moment.is_ahead(START[moment.method][-1])
    return places if is_too_late else [*places, "the loaders"]


def _renew_loaders(request: Request) -> None:
    trainer, moment = request.job.trainer, request.moment
    if moment.method != "fit":
        if moment.is_ahead(START[request.method][-1]):
            live.restart_evaluation(trainer, request.stage)
    elif live.is_inside_epoch(moment):
        live.finish_epoch_with_new_loaders(trainer, batch_size_of)
    elif live.uses_its_first_iterator(trainer, moment):
        if (drawn := vars(trainer).get(_FIRST_DRAW)) is not None and drawn.log is not None:
            drawn.log.put_back_generators()  # so that it gets the seeds that the one it replaces got
        live.renew_loaders(trainer, "train")
        live.restart_iterator(trainer)
    else:
        live.renew_loaders(trainer, "train")


_FIRST_DRAW = "_generators_before_loaders"


@attrs.define
class _FirstDraw(Unwalked):
    log: UndoLog | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _FirstDraw, ()


def watch_first_loaders(trainer: Any, model: Any) -> None:
    """`estimated_stepping_batches` builds the loaders before a search can, and their workers are seeded then."""
    drawn = vars(trainer)[_FIRST_DRAW] = _FirstDraw()

    def note() -> None:
        drawn.log = _generators(trainer, model)

    live.before_first_loaders(trainer, note)


def _generators(trainer: Any, model: Any) -> UndoLog:
    roots = {"random": global_generators(trainer), "data": [model, trainer.datamodule, loaders.passed_loaders(trainer)]}
    return UndoLog(generators=Walk(roots, stop_at=(type(trainer),), weights=False).log.generators)


@contextlib.contextmanager
def _generators_kept(request: Request) -> Iterator[None]:
    """A run that was given the value by hand builds its loaders and optimizers once, and so draws once."""
    log = _generators(request.job.trainer, request.job.model)
    try:
        yield
    finally:
        log.put_back_generators()


def _make_optimizers_again(request: Request) -> None:
    with _generators_kept(request):
        trial_loops.make_optimizers(request.job.trainer)
