"""`Tuner`, as in Lightning 2.x, and `tune`, as in 1.x."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from facades.apply import ready_made_optimizers
from facades.doors import Announce, Options, is_skipped, options_from, settle_rate, settle_size
from finders import BatchSizeResult, LearningRateResult
from finders.batch.loaders import resized_sources
from finders.batch.modes import MODES
from finders.batch.options import SizeOptions
from finders.deadline import Deadline, TimeLimit, in_seconds
from finders.lr.options import RateOptions, rate_attribute
from finders.lr.search import nowhere_to_go
from finders.progress import telling_if_interrupted
from finders.report import summary_of
from finders.request import Request, request_for
from finders.trial.marker import is_echo
from finders.trial.session import logger_for
from snapshot import UsageError
from snapshot.job import check_trainer
from snapshot.taking import Stash

SIZE_SHARE = 0.6  # of a time limit for both searches

# By Trainer. On the Trainer itself, results would travel with it to spawned ranks, which a user's own rule may not.
_found = weakref.WeakKeyDictionary[object, dict[str, Any]]()


class Tuner:
    """Lightning's Tuner, with the same arguments and return types.

    >>> import pytorch_lightning as pl, torch
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> class Model(BoringModel):
    ...     lr = 1e-3
    ...     def configure_optimizers(self):
    ...         return torch.optim.SGD(self.parameters(), lr=self.lr)
    >>> model, trainer = Model(), pl.Trainer(max_steps=100, logger=False, enable_progress_bar=False)
    >>> Tuner(trainer).lr_find(model, num_training=20).suggestion() == model.lr
    True

    Attributes:
        results: The latest result of each finder, under "lr_find" and "scale_batch_size".
    """

    _updates_by_default = True

    def __init__(self, trainer: Any) -> None:
        check_trainer(trainer)
        self._trainer = trainer
        self.results: dict[str, Any] = {}

    def scale_batch_size(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        method: str | None = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
        **more: Any,
    ) -> int | None:
        """Find a batch size, apply it and return it. It takes all the arguments of `finders.scale_batch_size`."""
        arguments = {"mode": mode, "steps_per_trial": steps_per_trial, "init_val": init_val, "max_trials": max_trials}
        arguments |= {"batch_arg_name": batch_arg_name, "margin": margin, "max_val": max_val}
        options = options_from(SizeOptions, arguments | more, "scale_batch_size")
        if is_skipped(self._trainer, "batch size scaler"):
            return None
        data = train_dataloaders, val_dataloaders, dataloaders, datamodule
        result, announce = settle_size(request_for(self._trainer, model, *data, method), options)
        announce()
        self.results["scale_batch_size"] = result
        return result.suggestion()

    def lr_find(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        method: str = "fit",
        min_lr: float | None = None,
        max_lr: float | None = None,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool | None = None,
        attr_name: str = "",
        **more: Any,
    ) -> LearningRateResult | None:
        """Find a learning rate and, unless `update_attr` is False, apply it. See `finders.lr_find` for the rest."""
        _check_is_fit(method)
        arguments = {"min_lr": min_lr, "max_lr": max_lr, "num_training": num_training, "mode": mode}
        arguments |= {"early_stop_threshold": early_stop_threshold, "attr_name": attr_name}
        options = options_from(RateOptions, arguments | more, "lr_find")
        if is_skipped(self._trainer, "learning rate finder"):
            return None
        request = request_for(self._trainer, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        result, announce = settle_rate(
            request, options, update=self._updates_by_default if update_attr is None else update_attr
        )
        announce()
        self.results["lr_find"] = result
        return result


class TrainersOwnTuner(Tuner):
    """`trainer.tuner`, whose `lr_find` applies nothing unless asked, as in Lightning 1.x."""

    _updates_by_default = False

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.results = _found.setdefault(trainer, {})


def tune(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    dataloaders: Any = None,
    scale_batch_size_kwargs: dict[str, Any] | None = None,
    lr_find_kwargs: dict[str, Any] | None = None,
    method: str = "fit",
    time_limit: TimeLimit = None,
) -> dict[str, Any] | None:
    """Find the batch size and then the learning rate, and apply both. If either search fails, nothing is applied.

    A finder runs if its flag on the Trainer is set or its kwargs are given. With none of the four, both run, and
    the size is the "efficient" one: the largest that fits and trains as well as smaller ones. `time_limit` is for the
    whole call: seconds, or a time as `max_time` takes it.

    >>> import pytorch_lightning as pl, torch
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> loader = torch.utils.data.DataLoader(torch.zeros(100, 32))
    >>> trainer = pl.Trainer(logger=False, enable_progress_bar=False)
    >>> tune(trainer, BoringModel(), loader, scale_batch_size_kwargs={"max_val": 16})
    {'scale_batch_size': 16}

    Returns:
        The size under "scale_batch_size" and the LearningRateResult under "lr_find", for the finders that ran.
    """
    check_trainer(trainer)
    plan = plan_tuning(trainer, scale_batch_size_kwargs, lr_find_kwargs, method, time_limit)
    if is_skipped(trainer, "tuning"):
        return None
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, dataloaders, datamodule, method)
    results = run_tuning(request, plan)
    return {name: each.suggestion() if isinstance(each, BatchSizeResult) else each for name, each in results.items()}


@attrs.frozen
class TuningPlan:
    size: SizeOptions | None
    rate: RateOptions | None
    updates_rate: bool
    time_limit: float | None
    advice: str  # if only one finder runs where both could


def plan_tuning(
    trainer: Any, size_arguments: Any, rate_arguments: Any, method: str, time_limit: TimeLimit
) -> TuningPlan:
    size_flag, rate_flag = getattr(trainer, "auto_scale_batch_size", False), getattr(trainer, "auto_lr_find", False)
    wants_size, wants_rate = (
        bool(size_flag) or size_arguments is not None,
        bool(rate_flag) or rate_arguments is not None,
    )
    if not wants_size and not wants_rate:
        wants_size, wants_rate, size_arguments = True, method == "fit", {"mode": "efficient"}
    size = rate = None
    if wants_size:
        named = {"mode" if size_flag in MODES else "batch_arg_name": size_flag} if isinstance(size_flag, str) else {}
        size = options_from(SizeOptions, _merged(named, size_arguments), "scale_batch_size_kwargs")
    arguments = _merged({"attr_name": rate_flag} if isinstance(rate_flag, str) else {}, rate_arguments)
    update = arguments.pop("update_attr", True) if isinstance(arguments, dict) else True
    if wants_rate:
        _check_is_fit(method)
        rate = options_from(RateOptions, arguments, "lr_find_kwargs")
    found, other = (
        ("batch size", "lr_find_kwargs={}")
        if wants_size
        else ("learning rate", 'scale_batch_size_kwargs={"mode": "efficient"}')
    )
    advice = f"Only the {found} was tuned. For both, leave out the flags and the kwargs, or add `{other}`."
    is_half = method == "fit" and wants_size != wants_rate
    return TuningPlan(size, rate, bool(update), in_seconds(time_limit), advice if is_half else "")


def run_tuning(request: Request, plan: TuningPlan) -> dict[str, Any]:
    job, results, announcements = request.job, dict[str, Any](), list[Announce]()
    deadline, expected = Deadline.after(plan.time_limit), None
    if plan.rate is not None and not is_echo(job.trainer):
        _check_rate_has_a_place(request, plan)
    roots = {"objects": [job.model, request.datamodule], "trainer": job.trainer}
    undo: Callable[[], None] | None = None
    try:
        if plan.size is not None:
            undo = Stash(roots, stop_at=(job.trainer_class,), weights=False).put_back
            _stand_in_for_a_missing_rate(request, plan)
            options = _until(plan.size, deadline if plan.rate is None else deadline.share(SIZE_SHARE))
            results["scale_batch_size"], announce = settle_size(request, options, plan.rate)
            expected = results["scale_batch_size"].learning_rate
            announcements.append(announce)
            resized = resized_sources(request.sources, results["scale_batch_size"].suggestion())
            job = attrs.evolve(job, loaders=job.loaders | resized)
            request = attrs.evolve(request, job=job, sources=request.sources | resized)
        if plan.rate is not None:
            with telling_if_interrupted(job.trainer, lambda: " ".join(map(summary_of, results.values()))):
                results["lr_find"], announce = settle_rate(
                    request, _until(plan.rate, deadline), update=plan.updates_rate, expected=expected
                )
            announcements.append(announce)
    except BaseException:
        if undo is not None:
            undo()
        raise
    for announce in announcements:
        announce()
    if not is_echo(job.trainer):
        _found.setdefault(job.trainer, {}).update(results)
        if plan.advice and job.trainer.is_global_zero:
            logger_for(job.trainer).info("%s", plan.advice)
    return results


def _until(options: Options, deadline: Deadline) -> Options:
    left = min(max(deadline.seconds_left, 1e-9), options.time_limit or math.inf)
    return attrs.evolve(options, time_limit=None if left == math.inf else left)


def _check_rate_has_a_place(request: Request, plan: TuningPlan) -> None:
    """Before the search for the size takes its steps."""
    assert plan.rate is not None
    if rate_attribute(request, plan.rate.attr_name) is not None or not plan.updates_rate:
        return
    if request.moment.is_ahead("configure_optimizers") and not ready_made_optimizers(request).optimizers:
        raise nowhere_to_go(request, None)


def _stand_in_for_a_missing_rate(request: Request, plan: TuningPlan) -> None:
    """The search for the size builds optimizers, which a rate of None would break. The next search replaces it."""
    if plan.rate is not None and plan.updates_rate and not is_echo(request.job.trainer):
        attribute = rate_attribute(request, plan.rate.attr_name)
        if attribute is not None and attribute.read() is None:
            attribute.write(plan.rate.min_lr or 1e-3)


def _merged(defaults: dict[str, Any], given: Any) -> Any:
    return defaults | dict(given or {}) if given is None or hasattr(given, "keys") else given


def _check_is_fit(method: str) -> None:
    if method != "fit":
        raise UsageError(f"method={method!r} trains nothing. method='fit' is the only valid one for a learning rate.")
