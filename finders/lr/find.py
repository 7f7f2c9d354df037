"""`lr_find`."""

import math
from typing import Any

import attrs

from finders.attribute import Attribute
from finders.errors import SearchError, checked, one_of, positive, whole
from finders.lr.evidence import NoAnswer, Plan
from finders.lr.groups import reference_rate
from finders.lr.result import LearningRateResult, Rule, rate_by_rule
from finders.lr.rules import RULES
from finders.lr.runner import RateRunner
from finders.lr.sweep import expected_steps, sweep
from finders.lr.trials import settle
from finders.progress import progress_bar
from finders.request import Request, check_moment, request_for
from finders.trial.marker import is_echo
from finders.trial.session import Session, run_search
from snapshot import UsageError

USUAL_NAMES = ("lr", "learning_rate")
MODES = ("exponential", "linear")
_ALIASES = {"minimum/10": "minimum", "steep": "steepest"}


def _rule(rule: Any) -> Any:
    return rule if callable(rule) else one_of("rule", _ALIASES.get(str(rule), rule), ("trials", *RULES))


@attrs.frozen(kw_only=True)
class RateOptions:
    """The arguments of a search, checked."""

    min_lr: float | None = checked(positive, "min_lr", None)
    max_lr: float | None = checked(positive, "max_lr", None)
    num_training: int = checked(whole, "num_training", 100, 1)
    mode: str = checked(one_of, "mode", "exponential", MODES)
    early_stop_threshold: float | None = checked(positive, "early_stop_threshold", 4.0)
    attr_name: str = ""
    rule: str | Rule = attrs.field(default="trials", converter=_rule)
    optimizer: int | None = checked(whole, "optimizer", None, 0)
    monitor: str | None = None
    ckpt_path: Any = None
    snapshot_url: Any = None

    def __attrs_post_init__(self) -> None:
        if self.min_lr is not None and self.max_lr is not None and self.min_lr >= self.max_lr:
            raise UsageError(
                f"min_lr={self.min_lr!r} is not below max_lr={self.max_lr!r}. Swap them, or leave one out."
            )
        if self.monitor is not None and self.rule != "trials":
            raise UsageError(
                f"monitor={self.monitor!r} judges trials, and this rule reads the sweep. Use rule='trials'."
            )


def lr_find(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    datamodule: Any = None,
    min_lr: float | None = None,
    max_lr: float | None = None,
    num_training: int = 100,
    mode: str = "exponential",
    early_stop_threshold: float | None = 4.0,
    attr_name: str = "",
    rule: str | Rule = "trials",
    optimizer: int | None = None,
    monitor: str | None = None,
    ckpt_path: Any = None,
    snapshot_url: Any = None,
) -> LearningRateResult:
    """Find a learning rate by short training runs from one snapshot. It applies nothing, and leaves no trace.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = pl.Trainer(max_steps=500, logger=False, enable_progress_bar=False)
    >>> result = lr_find(trainer, BoringModel(), min_lr=1e-4, max_lr=1.0, num_training=20)
    >>> 1e-4 <= result.suggestion() <= 1.0
    True

    Args:
        trainer: Before a run, between runs, or inside one, where the search uses that run's data.
        model: The LightningModule.
        train_dataloaders: As for `fit`.
        val_dataloaders: As for `fit`. They are used only with `monitor`.
        datamodule: As for `fit`.
        min_lr: A bound that is never crossed. None leaves it to the search.
        max_lr: Likewise.
        num_training: The scale of the search. The sweep takes at most this many optimizer steps, and the trials
            about three times as many.
        mode: The spacing of the sweep, "exponential" or "linear".
        early_stop_threshold: Scales the test for divergence. None turns it off.
        attr_name: The attribute that `configure_optimizers` reads, perhaps a dotted path. By default `lr` or
            `learning_rate`. Without one, the optimizer's groups are scaled.
        rule: "trials", or a rule that reads the sweep: "steepest", "valley", "slide", "minimum" (a tenth of the
            rate with the least loss), or a function from the rates and the losses to a rate.
        optimizer: With several optimizers, the number of the one to tune. By default all move together.
        monitor: Judge trials by this value from `validation_step`, such as "val_loss". Lower is better.
        ckpt_path: Search from this checkpoint.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if it does not fit.

    Raises:
        UsageError: For a bad argument, or a moment that is not safe, before any step.
        SearchError: If the loss responds to no rate.
    """
    options = RateOptions(
        min_lr=min_lr,
        max_lr=max_lr,
        num_training=num_training,
        mode=mode,
        early_stop_threshold=early_stop_threshold,
        attr_name=attr_name,
        rule=rule,
        optimizer=optimizer,
        monitor=monitor,
        ckpt_path=ckpt_path,
        snapshot_url=snapshot_url,
    )
    return find_rate(request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule), options)


def rate_attribute(request: Request, name: str | None) -> Attribute | None:
    """A name that was given must exist. Otherwise, the first of the usual names that does."""
    candidates = [Attribute(each, request.job.model, request.datamodule) for each in ([name] if name else USUAL_NAMES)]
    found = next((attribute for attribute in candidates if attribute.exists), None)
    if name and found is None:
        raise candidates[0].missing("attr_name")
    return found


def find_rate(request: Request, options: RateOptions, *, to_apply: bool = False) -> LearningRateResult:
    """`to_apply`: refuse, before any step, a job in which the answer would have nowhere to go."""
    trainer, attribute = request.job.trainer, rate_attribute(request, options.attr_name)
    if is_echo(trainer):
        value = attribute.read() if attribute else None
        current = reference_rate(trainer, trainer.optimizers, value) if value is None else value
        reason = "It is the current rate: no search starts inside a trial, or in a hook that a resumed run repeats."
        return LearningRateResult(None if math.isnan(current) else current, reason, tried=False, confident=False)
    check_moment(request, "lr_find")
    rule = options.rule
    # A rule of the user's own is applied here, as it may not survive the way to a spawned process and back.
    result = run_search(
        request, _search, attrs.evolve(options, rule="steepest") if callable(rule) else options, to_apply
    )
    if rule == "trials":
        return result
    name, function = (getattr(rule, "__name__", "custom"), rule) if callable(rule) else (rule, RULES[rule])
    rate = rate_by_rule(function, name, result.sweep, None, None)
    rate = min(max(rate, options.min_lr or 0.0), options.max_lr or math.inf)
    reason = f"The rule {name!r} chose it from one sweep of {len(result.sweep.rates)} steps."
    return attrs.evolve(result, rate=rate, reason=reason, rule=name, own_rule=rule if callable(rule) else None)


def _search(request: Request, options: RateOptions, to_apply: bool) -> LearningRateResult:
    trainer, attribute = request.job.trainer, rate_attribute(request, options.attr_name)
    low = options.min_lr or min(1e-3, (options.max_lr or 1.0) / 10)
    high = min(low * 10, options.max_lr or math.inf)
    with Session(request, "lr_find", options.ckpt_path, options.snapshot_url) as session:
        runner = RateRunner(
            session,
            attribute,
            (low, high),
            optimizer=options.optimizer,
            is_named=bool(options.attr_name),
            monitor=options.monitor,
        )
        wiring = runner.wiring
        has_optimizers = wiring.is_ready_made or not request.moment.is_ahead("configure_optimizers")
        if to_apply and not (wiring.reconfigures or has_optimizers or (session.is_resumed and wiring.attribute)):
            raise nowhere_to_go(request, attribute)
        plan = Plan(
            options.min_lr,
            options.max_lr,
            options.num_training,
            options.mode,
            options.early_stop_threshold,
            None,
            wiring.planned_steps,
            wiring.decays,
        )
        by_trials = options.rule == "trials"
        with progress_bar(trainer, "Finding the learning rate", expected_steps(plan, by_trials), "steps") as advance:
            runner.advance = advance
            try:
                verdict = settle(runner.train, plan) if by_trials else None
                curve = sweep(runner.train, plan, brief=by_trials, around=verdict)
            except NoAnswer as error:
                raise SearchError(str(error)) from None
        if verdict is None:
            runner.check_sweep(curve)
    result = LearningRateResult(
        None,
        "",
        sweep=curve,
        mode=options.mode,
        steps=runner.steps,
        attr_name=wiring.attribute.name if wiring.attribute else None,
        optimizers=wiring.optimizers,
        reconfigures=wiring.reconfigures,
    )
    if verdict is None:
        return result
    answer = {name: getattr(verdict, name) for name in ("rate", "reason", "confident", "usable", "trials")}
    return attrs.evolve(result, **answer)


def nowhere_to_go(request: Request, attribute: Attribute | None) -> UsageError:
    if attribute is None:
        return Attribute("lr", request.job.model).missing("attr_name", "`lr` or `learning_rate`")
    return UsageError(
        f"`configure_optimizers` does not take the rate to tune from `{attribute.name}` alone, so setting that would "
        "not apply the answer. Pass it to the optimizer as `lr=`, name the attribute that is read with `attr_name=`, "
        "or use the LearningRateFinder callback, which changes the live optimizer."
    )
