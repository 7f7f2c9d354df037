"""`scale_batch_size`: its arguments, and the checks that come before any step."""

import functools
import numbers
from collections.abc import Iterator

import attrs

from finders.batch_size.result import BatchSizeResult
from finders.batch_size.search import MODES
from finders.batch_size.sizing import Sizing
from finders.search import Call, Options, TimeLimit, checked, search
from finders.settings import pointing_at_settings
from finders.trial.memory import meter_for, parse_limit
from finders.trial.session import Session
from finders.tune import tuning_policy
from snapshot import UsageError
from snapshot.interface import (
    AnyDataModule,
    AnyModule,
    AnyTrainer,
    Loaders,
    Trainer,
    Url,
    data_ranks,
    has_batches_left,
    is_a,
    one_of,
    warn,
    whole,
)
from snapshot.live.apply import Accumulation, Size, Values, size_in_use
from snapshot.live.attribute import Attribute
from snapshot.live.loaders import is_stuck_in_epoch, resized_sources
from snapshot.live.run_state import Request, check_hook, request_for
from snapshot.live.side_effects import WHY_UNTRIED, is_trial_or_replay
from snapshot.recovery.out_of_memory import check_can_run_out_of_memory

_SNAPSHOT_SHARE = 0.005  # of the room: a larger snapshot would show in the answer, so it goes to disk


def _margin(value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise UsageError(f"margin={value!r} cannot be used. `margin` should be between 0 and 1, such as 0.05.")
    return float(value)


@attrs.frozen(kw_only=True)
class SizeOptions(Options):
    """The arguments of a search, checked."""

    name, title, result_class = "scale_batch_size", "batch size", BatchSizeResult

    mode: str = checked(one_of, "mode", "power", MODES)
    steps_per_trial: int = checked(whole, "steps_per_trial", 3, 1)
    init_val: int = checked(whole, "init_val", 2, 1)
    max_trials: int = checked(whole, "max_trials", 25, 0)
    batch_arg_name: str = "batch_size"
    margin: float = attrs.field(default=0.05, converter=_margin)
    max_val: int = checked(whole, "max_val", 8192, 1)
    memory_limit: int | float | None = attrs.field(default=None, converter=parse_limit)
    effective_batch_size: int | None = checked(whole, "effective_batch_size", None, 1)
    val_batch_arg_name: str | None = None

    @property
    def has_a_budget(self) -> bool:
        """Whether shortened runs compare sizes. With an effective batch size, all sizes take the same steps."""
        return self.mode == "efficient" and self.effective_batch_size is None

    @property
    def key(self) -> Size:
        return Size(self.batch_arg_name)

    @property
    def val_key(self) -> Size | None:
        return Size(self.val_batch_arg_name, True) if self.val_batch_arg_name else None

    def must_wait(self, trainer: Trainer) -> bool:
        """Whether an epoch is under way, in which no answer could be applied."""
        return is_stuck_in_epoch(trainer, changes_accumulation=self.effective_batch_size is not None)

    def attributes(self, request: Request) -> dict[str, str]:
        names = {"batch_size": self.batch_arg_name, "val_batch_size": self.val_batch_arg_name}
        names["accumulate_grad_batches"] = "accumulate_grad_batches" if self.effective_batch_size else None
        return {value: name for value, name in names.items() if name}

    def values(self, result: BatchSizeResult) -> Values:
        if self.has_a_budget and result.suggestion() == (result.previous or 0):
            return {}
        values = {
            Size(result.attr_name or self.batch_arg_name): result.suggestion() or None,
            self.val_key: result.val_batch_size,
            Accumulation(): result.accumulate_grad_batches,
        }
        return {key: value for key, value in values.items() if key is not None and value is not None}

    def find(self, request: Request, call: Call) -> BatchSizeResult:
        trainer = request.trainer
        untried = functools.partial(BatchSizeResult, mode=self.mode, method=request.method, tried=False)
        if is_trial_or_replay(trainer):
            return untried(size_in_use(request, self.key) or self.init_val, f"It is the current size: {WHY_UNTRIED}")
        is_tune = self.has_a_budget and request.method == "fit"
        _check_request(request, self, needs_a_size=not (is_tune and call.is_bare))
        if call.applies:
            _check_not_in_mid_epoch(request, self)
        if not self.max_trials:
            size, per_rank = self.init_val, (self.effective_batch_size or 0) // data_ranks(trainer)
            if per_rank % size:
                raise UsageError(f"init_val={size} does not divide effective_batch_size. Allow some `max_trials`.")
            reason = "It is `init_val`, as `max_trials` is 0."
            return untried(size, reason, accumulate_grad_batches=per_rank // size or None)
        room = meter_for(trainer.strategy.root_device, self.memory_limit, trainer.num_devices).room()
        most_in_memory = max(0.0, room) * _SNAPSHOT_SHARE
        if is_tune:
            policy = tuning_policy(request, self, call)
            return search(request, policy, self, call.aims, most_in_memory, "batch size and the rate")
        result = search(request, self._by_mode, self, call.aims, most_in_memory)
        if result.starves_the_run and trainer.is_global_zero:
            warn(
                f"A batch size of {result.suggestion()} leaves the run only {result.planned_steps} optimizer steps, "
                'which may be too few to train. mode="efficient" finds the largest size that still trains well.'
            )
        return result

    def _by_mode(self, session: Session) -> Iterator[BatchSizeResult]:
        return Sizing(session, self).by_mode()


SIZE_DEFAULTS = SizeOptions()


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
    with pointing_at_settings(request):
        return options.find(request, Call())


def _check_request(request: Request, options: SizeOptions, *, needs_a_size: bool) -> None:
    trainer, name, target = request.trainer, options.batch_arg_name, options.effective_batch_size
    check_can_run_out_of_memory(trainer)
    check_hook(request, options.name)
    is_needed = not request.has_ready_made_loaders and (needs_a_size or name != SIZE_DEFAULTS.batch_arg_name)
    needed = {"batch_arg_name": name if is_needed else None, "val_batch_arg_name": options.val_batch_arg_name}
    for argument, path in needed.items():
        if path and not (attribute := Attribute(path, request.model, request.datamodule)).exists:
            raise attribute.missing(argument)
        if path and isinstance(size := attribute.read(), float) and not size.is_integer():
            raise UsageError(f"{argument}={path!r} holds {size}, which is no batch size. Name a whole number.")
    if needs_a_size:
        resized_sources(request.sources, 1)  # which refuses loaders that cannot be resized
    for argument in ("effective_batch_size", "val_batch_arg_name"):
        if (value := getattr(options, argument)) is not None and request.method != "fit":
            raise UsageError(f"{argument}={value!r} is for method='fit', not {request.method!r}. Drop it.")
    if options.val_batch_arg_name == name:
        raise UsageError(f"val_batch_arg_name={name!r} is the size for training too. Drop it.")
    if target is not None and target % (ranks := data_ranks(trainer)):
        raise UsageError(f"effective_batch_size={target} cannot be split over {ranks} ranks. Use a multiple.")
    if target is not None and any(is_a(each, "GradientAccumulationScheduler") for each in trainer.callbacks):
        raise UsageError(
            f"effective_batch_size={target} sets the accumulation, and so does GradientAccumulationScheduler. Leave "
            "out one of the two."
        )
    if target is not None and not request.model.automatic_optimization:
        raise UsageError(
            f"effective_batch_size={target} needs the Trainer to accumulate, which it does not under manual "
            "optimization. Leave it out, and accumulate in `training_step`."
        )


def _check_not_in_mid_epoch(request: Request, options: SizeOptions) -> None:
    trainer, position = request.trainer, request.position
    if position.method == "fit" and options.must_wait(trainer) and has_batches_left(trainer):
        what = "the accumulation" if options.effective_batch_size else "the batch size of these loaders"
        raise UsageError(
            f"In {position.hook} an epoch is half done, and {what} cannot change until it is over. Search at the start "
            "of an epoch, with `epochs=`."
        )
