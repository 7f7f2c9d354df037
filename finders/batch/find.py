"""`scale_batch_size`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import attrs
import torch

from finders.attribute import Attribute
from finders.batch.loaders import batch_size_of, resized_sources
from finders.batch.modes import MODES, Answer, Goal
from finders.batch.result import BatchSizeResult
from finders.batch.runner import Load, SizeRunner
from finders.batch.search import Prober, SizeTrial
from finders.batch.survey import Survey, survey
from finders.errors import SearchError, one_of, whole
from finders.memory import in_units, meter_for, parse_limit
from finders.progress import Advance, progress_bar
from finders.request import STAGES_OF, Request, check_moment, request_for
from finders.trial.marker import in_trial
from finders.trial.session import Session, run_search
from snapshot import UsageError
from snapshot._lightning.replay import is_replaying
from snapshot._lightning.strategies import require_strategy
from snapshot.settings import SETTINGS

SNAPSHOT_SHARE = 0.005  # of the room: a larger snapshot would show in the answer, so it goes to disk
STEPS_TO_TIME = 6  # the quickest of fewer steps is too noisy to tell 5% apart


def _margin(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise UsageError(f"margin={value!r} cannot be used. `margin` should be between 0 and 1, such as 0.05.")
    return float(value)


def _whole(name: str, least: int, default: int | None) -> Any:
    def convert(value: Any) -> int | None:
        return None if value is None and default is None else whole(name, value, least)

    return attrs.field(default=default, converter=convert)


@attrs.frozen(kw_only=True)
class SizeOptions:
    """The arguments of a search, checked."""

    mode: str = attrs.field(default="power", converter=lambda value: one_of("mode", value, MODES))
    steps_per_trial: int = _whole("steps_per_trial", 1, 3)
    init_val: int = _whole("init_val", 1, 2)
    max_trials: int = _whole("max_trials", 0, 25)
    batch_arg_name: str = "batch_size"
    margin: float = attrs.field(default=0.05, converter=_margin)
    max_val: int = _whole("max_val", 1, 8192)
    memory_limit: int | float | None = attrs.field(default=None, converter=parse_limit)
    effective_batch_size: int | None = _whole("effective_batch_size", 1, None)
    val_batch_arg_name: str | None = None
    ckpt_path: Any = None
    snapshot_url: Any = None


def scale_batch_size(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    dataloaders: Any = None,
    datamodule: Any = None,
    method: str | None = None,
    mode: str = "power",
    steps_per_trial: int = 3,
    init_val: int = 2,
    max_trials: int = 25,
    batch_arg_name: str = "batch_size",
    margin: float = 0.05,
    max_val: int = 8192,
    memory_limit: int | float | str | None = None,
    effective_batch_size: int | None = None,
    val_batch_arg_name: str | None = None,
    ckpt_path: Any = None,
    snapshot_url: Any = None,
) -> BatchSizeResult:
    """Find a batch size at which the whole job fits in memory. It applies nothing, and leaves no trace.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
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
        mode: "power" is the largest `init_val * 2**k` that fits, "binsearch" the largest size less `margin`, and
            "throughput" the smallest size within 5% of the best samples a second.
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
        ckpt_path: Search from this checkpoint.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if its size matters.

    Raises:
        UsageError: For a bad argument, or a moment that is not safe, before any step.
        SearchError: If not even one sample fits.
    """
    options = SizeOptions(
        mode=mode,
        steps_per_trial=steps_per_trial,
        init_val=init_val,
        max_trials=max_trials,
        batch_arg_name=batch_arg_name,
        margin=margin,
        max_val=max_val,
        memory_limit=memory_limit,
        effective_batch_size=effective_batch_size,
        val_batch_arg_name=val_batch_arg_name,
        ckpt_path=ckpt_path,
        snapshot_url=snapshot_url,
    )
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, dataloaders, datamodule, method)
    return find_size(request, options)


def size_attributes(request: Request, options: SizeOptions) -> tuple[Attribute, Attribute | None]:
    owners = request.job.model, request.datamodule
    size = Attribute(options.batch_arg_name, *owners)
    if not size.exists and not request.has_ready_made_loaders:
        raise size.missing("batch_arg_name")
    if options.val_batch_arg_name is None:
        return size, None
    val_size = Attribute(options.val_batch_arg_name, *owners)
    if not val_size.exists:
        raise val_size.missing("val_batch_arg_name")
    return size, val_size


def current_size(request: Request, attribute: Attribute) -> Any:
    return batch_size_of(request.sources[request.stage]) if request.has_ready_made_loaders else attribute.read()


def check_size_request(request: Request, options: SizeOptions) -> None:
    trainer, target = request.job.trainer, options.effective_batch_size
    require_strategy(
        trainer, "scale_batch_size", ("single", "ddp"), "Set the batch size by hand; `lr_find` does work on shards."
    )
    check_moment(request, "scale_batch_size")
    size_attributes(request, options)
    resized_sources(request.sources, 1)
    for name in ("effective_batch_size", "val_batch_arg_name"):
        if getattr(options, name) is not None and request.method != "fit":
            raise UsageError(f"{name}={getattr(options, name)!r} is for method='fit', not {request.method!r}. Drop it.")
    if options.val_batch_arg_name == options.batch_arg_name:
        raise UsageError(f"val_batch_arg_name={options.batch_arg_name!r} is the size for training too. Drop it.")
    if target is not None and target % trainer.world_size:
        raise UsageError(
            f"effective_batch_size={target} cannot be split over {trainer.world_size} ranks. Use a multiple."
        )
    if target is not None and not request.job.model.automatic_optimization:
        raise UsageError(
            f"effective_batch_size={target} needs the Trainer to accumulate, which it does not under manual "
            "optimization. Leave it out, and accumulate in `training_step`."
        )


def find_size(request: Request, options: SizeOptions) -> BatchSizeResult:
    untried = functools.partial(BatchSizeResult, mode=options.mode, method=request.method, tried=False)
    if in_trial() or is_replaying(request.job.trainer):
        size = current_size(request, Attribute(options.batch_arg_name, request.job.model, request.datamodule))
        reason = "It is the current size: no search starts inside a trial, or in a hook that a resumed run repeats."
        return untried(size or options.init_val, reason)
    check_size_request(request, options)
    if options.max_trials:
        return run_search(request, _search, options)
    per_rank = (options.effective_batch_size or 0) // request.job.trainer.world_size
    if per_rank % options.init_val:
        raise UsageError(f"init_val={options.init_val} does not divide effective_batch_size. Allow some `max_trials`.")
    accumulation = per_rank // options.init_val or None
    return untried(options.init_val, "It is `init_val`, as `max_trials` is 0.", accumulate_grad_batches=accumulation)


def _search(request: Request, options: SizeOptions) -> BatchSizeResult:
    trainer, stages = request.job.trainer, STAGES_OF[request.method]
    size, val_size = size_attributes(request, options)
    size_before, per_rank = current_size(request, size), (options.effective_batch_size or 0) // trainer.world_size
    flags = {name: setting.read(trainer) for name, setting in SETTINGS.items()}
    meter = meter_for(trainer.strategy.root_device, options.memory_limit, trainer.num_devices)
    steps = max(options.steps_per_trial, STEPS_TO_TIME if options.mode == "throughput" else 0)
    most_in_memory = max(0.0, meter.room()) * SNAPSHOT_SHARE
    with (
        Session(request, "scale_batch_size", options.ckpt_path, options.snapshot_url, most_in_memory) as session,
        progress_bar(trainer, "Finding the batch size", None, "trials") as advance,
    ):
        runner = SizeRunner(session, meter, size, val_size, steps)
        found = _survey(session, runner, options, flags)
        shared = stages[:1] if val_size else stages
        goal = _goal(session, options, [cap for stage in shared for cap in found.caps[stage]], per_rank or None)

        def load(size: int) -> Load:
            return Load(size, shared, accumulation=-(-per_rank // size) or None)

        answer, trials = _answer(runner, options, goal, load, request.method, advance)
        val_answer, notes = None, []
        if val_size is not None and found.follows["val"]:
            # Validation runs beside the optimizer's state, but after the activations of training are gone.
            lengths = [(scan.total, "that is the length of the data") for scan in found.scans["val"] if scan.total]
            goal = _goal(session, options, found.caps["val"] + sorted(lengths)[-1:], None)
            small = min(answer.size, goal.start)
            val_answer, more = _answer(runner, options, goal, lambda size: Load(small, stages, size), "val", advance)
            trials += more
            notes.append(f"Validation batch size {val_answer.size}. {val_answer.reason}")
        elif val_size is not None:
            raise UsageError(f"No validation loader is built from `{val_size.name}`. Check `val_batch_arg_name`.")
        accumulation = per_rank // answer.size or None
        if request.method == "fit":
            notes += _batch_norm_notes(session.model, size_before, answer.size, accumulation)
    scans = [scan for stage in stages for scan in found.scans[stage]]
    limiting = min(trials, key=lambda trial: (trial.fits, trial.size if not trial.fits else -trial.size))
    return BatchSizeResult(
        answer.size,
        answer.reason,
        mode=options.mode,
        method=request.method,
        trials=tuple(trials),
        val_batch_size=val_answer.size if val_answer else None,
        accumulate_grad_batches=accumulation,
        samples_seen=sum(scan.seen for scan in scans),
        samples_total=None if any(scan.total is None for scan in scans) else sum(scan.total or 0 for scan in scans),
        limiting_rank=limiting.rank if trainer.world_size > 1 and answer.is_limited_by_memory else None,
        notes=tuple(notes),
    )


def _survey(session: Session, runner: SizeRunner, options: SizeOptions, flags: dict[str, Any]) -> Survey:
    request = session.request
    stages, start = STAGES_OF[request.method], Goal(options.init_val, 1, "").start
    # If the loaders do not follow the attribute, `setup` may be building them, and then it must run in each trial.
    for runner.sets_up_again in (False, True) if request.moment.is_ahead("prepare_data") else (False,):
        try:
            found = survey(lambda size: runner.trial_at(Load(size, stages)), stages, start, flags)
        except Exception as error:
            session.fail_together(error)
            raise
        if any(session.ranks.gather(found.follows[request.stage])):
            runner.scans = found.scans
            return found
    raise UsageError(
        f"The {request.stage} loader is the same whatever `{options.batch_arg_name}` is. Build it from that attribute "
        "in the `*_dataloader` hook, or name the attribute that it is built from with `batch_arg_name=`."
    )


def _goal(session: Session, options: SizeOptions, caps: list[tuple[int, str]], divides: int | None) -> Goal:
    doublings = min(options.max_trials - 1, options.max_val.bit_length())
    caps = [
        *caps,
        *([(divides, "that is the effective batch size")] if divides else []),
        (options.max_val, "that is `max_val`"),
        (options.init_val << doublings, f"max_trials={options.max_trials} allows no more"),
    ]
    cap, reason = min((cap for each in session.ranks.gather(caps) for cap in each), key=lambda cap: cap[0])
    return Goal(options.init_val, cap, reason, options.margin, divides)


def _answer(
    runner: SizeRunner, options: SizeOptions, goal: Goal, load: Callable[[int], Load], label: str, advance: Advance
) -> tuple[Answer, list[SizeTrial]]:
    def try_size(size: int) -> SizeTrial:
        trial = runner.run(load(size), label)
        advance(f"{size} {'fits' if trial.fits else 'does not fit'}")
        return trial

    prober = Prober(try_size)
    answer = MODES[options.mode](prober, goal)
    if answer.size:
        return answer, prober.trials
    if runner.doubtful_error is not None:
        raise runner.doubtful_error
    last = prober.trials[-1]
    cause = (
        last.failure or f"it takes {in_units(last.peak or 0)} in all, and the budget is {in_units(last.budget or 0)}"
    )
    raise SearchError(
        f"Not even a batch of {last.size} fits in memory for {label}, on rank {last.rank} ({cause}). Use a smaller "
        "model, shorter samples or a lower precision, or allow more memory."
    )


def _batch_norm_notes(model: Any, before: Any, size: int, accumulation: int | None) -> list[str]:
    norms = (module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm))
    if not any(module.training for module in norms):
        return []
    if accumulation is not None and accumulation > 1:
        return [f"BatchNorm will see {size} samples at a time, not the effective batch (ghost batch normalisation)."]
    return [f"BatchNorm will see {size} samples at a time instead of {before}."] if before not in (None, size) else []
