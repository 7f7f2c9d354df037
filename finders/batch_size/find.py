"""`scale_batch_size`, the entry point of the batch-size finder."""

import functools

import attrs

from finders.batch_size.apply import check_size_can_apply
from finders.batch_size.driver import SizeDriver
from finders.batch_size.options import SIZE_DEFAULTS, SizeOptions, check_size_request, current_size
from finders.batch_size.result import BatchSizeResult
from finders.common.finder import Call
from finders.common.options import TimeLimit
from finders.learning_rate.options import RateOptions
from finders.likely_settings import pointing_at_settings
from finders.trial.driver import drive
from snapshot import UsageError
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Url, data_ranks, warn
from snapshot.live.attribute import Attribute
from snapshot.live.in_trial import WHY_UNTRIED, is_trial_or_replay
from snapshot.live.request import Request, request_for


def scale_batch_size(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    *,
    dataloaders: Loaders | AnyDataModule | None = None,
    datamodule: AnyDataModule | None = None,
    method: str | None = None,
    mode: str = SIZE_DEFAULTS.mode,
    steps_per_trial: int = SIZE_DEFAULTS.steps_per_trial,
    init_val: int = SIZE_DEFAULTS.init_val,
    max_trials: int = SIZE_DEFAULTS.max_trials,
    batch_arg_name: str = SIZE_DEFAULTS.batch_arg_name,
    margin: float = SIZE_DEFAULTS.margin,
    max_val: int = SIZE_DEFAULTS.max_val,
    memory_limit: int | float | str | None = None,
    effective_batch_size: int | None = None,
    val_batch_arg_name: str | None = None,
    time_limit: TimeLimit = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> BatchSizeResult:
    """Find a batch size at which the whole job fits in memory. It applies nothing, and leaves no trace.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> import torch
    >>> loader = torch.utils.data.DataLoader(torch.zeros(100, 32), batch_size=2)
    >>> trainer = pl.Trainer(logger=False, enable_progress_bar=False)
    >>> scale_batch_size(trainer, BoringModel(), loader, max_val=64).suggestion()
    64

    Args:
        trainer: Before a run, between runs, or inside one, where the search uses that run's data.
        model: The LightningModule.
        train_dataloaders: As for `fit`. Loaders that are passed in are left as they are; see `with_batch_size`.
        val_dataloaders: As for `fit`.
        dataloaders: As for `validate`, `test` and `predict`.
        datamodule: As for any of those.
        method: "fit", "validate", "test" or "predict". None is the one that is running, or else "fit".
        mode: "power" is the largest `init_val * 2**k` that fits. "efficient" is the current size, or another that
            trains as well in fewer steps, at the result's `learning_rate`. "binsearch" is the largest size that fits,
            less `margin`, and "throughput" the smallest that is not clearly slower than the best.
        steps_per_trial: Optimizer steps, or evaluation batches, at each size. At least two are run.
        init_val: See `mode`.
        max_trials: No answer exceeds `init_val * 2**(max_trials - 1)`. With 0, the answer is `init_val`, untried.
        batch_arg_name: The attribute that the loaders are built from, perhaps a dotted path.
        margin: The share of the limit that "binsearch" leaves free.
        max_val: No answer exceeds this, nor the length of the data.
        memory_limit: The most that each process may use in all: bytes, "8GB", "8 GiB", or a share of the device
            such as 0.8. By default, what it uses now and what is free.
        effective_batch_size: Choose a size, and the accumulation, that make exactly this many samples in an
            optimizer step, over all ranks.
        val_batch_arg_name: The attribute for validation, where that has a size of its own. Both are found.
        time_limit: End with the best size so far after this many seconds, or a time as `max_time` takes it.
        ckpt_path: Search from this checkpoint.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if its size matters.

    Raises:
        UsageError: For a bad argument, or a moment that is not safe, before any step.
        SearchError: If not even one sample fits.
    """
    options = SizeOptions(**SizeOptions.among(locals()))
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, dataloaders, datamodule, method)
    with pointing_at_settings(request, {"scale_batch_size": {"batch_arg_name": batch_arg_name}}):
        return find_size(request, options, Call())


def find_size(request: Request, options: SizeOptions, call: Call) -> BatchSizeResult:
    untried = functools.partial(BatchSizeResult, mode=options.mode, method=request.method, tried=False)
    if is_trial_or_replay(request.trainer):
        size = current_size(request, Attribute(options.batch_arg_name, request.model, request.datamodule))
        reason = f"It is the current size: {WHY_UNTRIED}"
        return untried(size or options.init_val, reason)
    if call.applies:
        check_size_can_apply(request, options)
    check_size_request(request, options)
    if options.max_trials:
        result = drive(request, options, functools.partial(SizeDriver, request, options, _portable(call)))
        if result.starves_the_run and options.mode != "efficient" and request.trainer.is_global_zero:
            warn(
                f"A batch size of {result.suggestion()} leaves the run only {result.planned_steps} optimizer steps, "
                'which may be too few to train. mode="efficient" finds the largest size that still trains well.'
            )
        return result
    per_rank = (options.effective_batch_size or 0) // data_ranks(request.trainer)
    if per_rank % options.init_val:
        raise UsageError(f"init_val={options.init_val} does not divide effective_batch_size. Allow some `max_trials`.")
    accumulation = per_rank // options.init_val or None
    return untried(options.init_val, "It is `init_val`, as `max_trials` is 0.", accumulate_grad_batches=accumulation)


def _portable(call: Call) -> Call:
    """Return the call with only the efficient mode's options. A user's rule may not reach a spawned process."""
    rates = call.options_of(RateOptions)
    if rates is None:
        return attrs.evolve(call, asked=[], to_apply=[])
    if callable(rates.rule):
        rates = attrs.evolve(rates, rule="steepest")
    return attrs.evolve(call, asked=[rates], to_apply=[rates] if call.will_apply(RateOptions) else [])
