"""Put a batch size where the run will use it."""

import functools

import attrs

from finders.batch_size.options import SizeOptions, current_size, size_attributes
from finders.batch_size.result import BatchSizeResult
from finders.common.finder import Applied, Applier
from snapshot import UsageError
from snapshot.interface import LightningDataModule, LightningModule, Trainer, has_batches_left
from snapshot.live.aside import make_optimizers
from snapshot.live.attribute import Attribute
from snapshot.live.derived import follow_setup
from snapshot.live.loaders import (
    drawing_nothing,
    is_stuck_in_epoch,
    renew_loaders,
    renew_validation_loaders,
    update_progress_bar,
)
from snapshot.live.request import Request
from snapshot.live.resizing import resized_sources, use_resized
from snapshot.live.schedules import follow_new_end, heed_loaded_paces, left_of_run


def must_wait(trainer: Trainer, options: SizeOptions) -> bool:
    """Whether an epoch is under way, in which no answer could be applied."""
    return is_stuck_in_epoch(trainer, changes_accumulation=options.effective_batch_size is not None)


def check_size_can_apply(request: Request, options: SizeOptions) -> None:
    trainer, moment = request.trainer, request.moment
    for attribute in filter(None, size_attributes(request, options)):
        attribute.check_writable()
    if moment.method == "fit" and must_wait(trainer, options) and has_batches_left(trainer):
        what = "the accumulation" if options.effective_batch_size else "the batch size of these loaders"
        raise UsageError(
            f"In {moment.hook} an epoch is half done, and {what} cannot change until it is over. Search at the start "
            "of an epoch, with `epochs=`."
        )


class SizeApplier(Applier[SizeOptions, BatchSizeResult]):
    def targets(self, request: Request, options: SizeOptions) -> dict[str, str]:
        names = {"batch_size": options.batch_arg_name, "val_batch_size": options.val_batch_arg_name}
        names["accumulate_grad_batches"] = "accumulate_grad_batches" if options.effective_batch_size else None
        return {value: name for value, name in names.items() if name}

    def write(
        self,
        options: SizeOptions,
        result: BatchSizeResult,
        model: LightningModule,
        datamodule: LightningDataModule | None,
    ) -> list[str]:
        places = Attribute(options.batch_arg_name, model, datamodule).write(result.suggestion())
        if options.val_batch_arg_name and result.val_batch_size is not None:
            places += Attribute(options.val_batch_arg_name, model, datamodule).write(result.val_batch_size)
        return places

    def apply(self, request: Request, options: SizeOptions, result: BatchSizeResult) -> Applied:
        trainer, moment, size = request.trainer, request.moment, result.suggestion()
        before, batches_before = left_of_run(trainer, moment), _step_of(request, options)
        places = self.recall(request, options, result)
        if moment.method == "fit" and batches_before != (size, trainer.accumulate_grad_batches):
            if not moment.is_ahead("on_fit_start"):
                after = left_of_run(trainer, moment)
                follow_new_end(trainer, before, after)
            elif not moment.is_ahead("configure_optimizers"):
                with drawing_nothing(trainer):
                    make_optimizers(trainer)
        resized = resized_sources(request.sources, size)
        job = attrs.evolve(request.job, loaders=request.job.loaders | resized)
        following = attrs.evolve(request, job=job, sources=request.sources | resized)
        is_as_passed = batches_before[0] == size
        if not request.has_ready_made_loaders or moment.method is not None or is_as_passed:
            return Applied(following, places)
        advice = (
            "The loaders that were passed are unchanged, and a rate from the same call assumes the new size: train on "
            f"finders.with_batch_size(loader, {size}), which keeps their other settings."
        )
        warning = f"The accumulation is set for batches of {size}. {advice}" if result.accumulate_grad_batches else ""
        return Applied(following, places, advice, warning)

    def recall(self, request: Request, options: SizeOptions, result: BatchSizeResult) -> list[str]:
        """Apply a size to all but the schedules, as for a run that already had it. Return the places."""
        trainer, moment, size = request.trainer, request.moment, result.suggestion()
        attribute, val_attribute = size_attributes(request, options)
        is_new = current_size(request, attribute) != size
        is_new_for_validation = is_new if val_attribute is None else val_attribute.read() != result.val_batch_size
        write = functools.partial(self.write, options, result, request.model, request.datamodule)
        derived = follow_setup(request, [options.batch_arg_name], write) if is_new else []
        places = write() + derived
        if result.accumulate_grad_batches is not None:
            trainer.accumulate_grad_batches = result.accumulate_grad_batches
            places.append("trainer.accumulate_grad_batches")
        if moment.method is None:
            return places
        heed_loaded_paces(trainer)
        with drawing_nothing(trainer):
            if is_new:
                use_resized(trainer, request.sources, size)
                renew_loaders(trainer, moment, request.stage)
            if is_new_for_validation and moment.method == "fit":
                renew_validation_loaders(trainer)
        update_progress_bar(trainer)
        is_too_late = moment.method != "fit" and moment.has_started
        return places if is_too_late else [*places, "the loaders"]


def _step_of(request: Request, options: SizeOptions) -> tuple[object, int]:
    """Return the batch size and the accumulation, which together make one optimizer step."""
    return current_size(request, size_attributes(request, options)[0]), request.trainer.accumulate_grad_batches
