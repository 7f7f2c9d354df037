"""The one routine behind every door: search, apply, and say so."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

from facades.announce import record, say
from facades.apply import apply_rate, apply_size, check_size_can_apply
from finders import BatchSizeResult, LearningRateResult
from finders.batch.find import find_size
from finders.batch.options import SizeOptions
from finders.lr.find import find_rate
from finders.lr.options import RateOptions
from finders.request import Request
from finders.trial.marker import is_echo
from snapshot import UsageError
from snapshot._lightning.replay import pending_resume
from snapshot._lightning.trial_loops import has_checkpoint_pending
from snapshot.errors import warn

Options = TypeVar("Options", RateOptions, SizeOptions)
Announce = Callable[[], None]


def options_from(cls: type[Options], arguments: Any, where: str) -> Options:
    if not isinstance(arguments, Mapping):
        raise UsageError(f"{where}={arguments!r} cannot be used. Give a dict of the finder's arguments.")
    known = list(attrs.fields_dict(cls))
    for name in arguments:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"These are known: {', '.join(known)}."
            raise UsageError(f"{where} has the unknown argument `{name}`. {hint}")
    return cls(**arguments)


def is_skipped(trainer: Any, what: str) -> bool:
    if trainer.fast_dev_run:
        warn(f"Skipping {what} since `fast_dev_run` is enabled.")
    return bool(trainer.fast_dev_run)


def settle_rate(
    request: Request, options: RateOptions, *, update: bool, expected: float | None = None
) -> tuple[LearningRateResult, Announce]:
    if is_echo(request.job.trainer):
        return find_rate(request, options), lambda: None
    if update:
        _check_will_last(request, "learning rate", has_checkpoint_pending(request.job.trainer))
    result = find_rate(request, options, to_apply=update, expected=expected)
    places = apply_rate(request, result) if update else []

    def announce() -> None:
        say(request, result, places, "" if update else "It was not applied, as `update_attr` is False.")
        if update:
            record(request, "lr", result, {"lr": result.suggestion()})

    return result, announce


def settle_size(
    request: Request, options: SizeOptions, rates: RateOptions | None = None
) -> tuple[BatchSizeResult, Announce]:
    if is_echo(request.job.trainer):
        return find_size(request, options), lambda: None
    _check_will_last(request, "batch size", False)
    check_size_can_apply(request, options)
    result = find_size(request, options, rates)
    places = apply_size(request, options, result)

    def announce() -> None:
        is_left = request.has_ready_made_loaders and request.moment.method is None
        advice = (
            "The loaders that were passed are unchanged, and a rate from the same call assumes the new size: train on "
            f"finders.with_batch_size(loader, {result.suggestion()})."
        )
        say(request, result, places, advice if is_left else "")
        if is_left and result.accumulate_grad_batches is not None:
            warn(f"The accumulation is set for batches of {result.suggestion()}. {advice}")
        values = {name: getattr(result, name) for name in ("val_batch_size", "accumulate_grad_batches")}
        record(request, "batch_size", result, {"batch_size": result.suggestion(), **values})

    return result, announce


def _check_will_last(request: Request, what: str, from_checkpoint: bool) -> None:
    if from_checkpoint or pending_resume(request.job.trainer) is not None:
        raise UsageError(
            f"This Trainer is about to continue a run, whose state would overwrite a {what} that is applied now. "
            "Tune inside the fit, with LearningRateFinder or BatchSizeFinder and their `epochs=`."
        )
