"""`lr_find`."""

import math
from contextlib import suppress
from typing import Any

import attrs

from finders.attribute import Attribute
from finders.deadline import Deadline, OutOfTime, TimeLimit
from finders.errors import SearchError
from finders.lr.evidence import NoAnswer, Sweep, Verdict
from finders.lr.groups import reference_rate
from finders.lr.options import RateOptions, rate_attribute
from finders.lr.result import LearningRateResult, Rule, rate_by_rule
from finders.lr.rules import RULES
from finders.lr.runner import RateRunner
from finders.lr.sweep import Sweeper, sweep_length
from finders.lr.trials import RateSearch
from finders.progress import Progress, progress_bar, rate_on_trial, telling_if_interrupted
from finders.report import summary_of
from finders.request import Request, check_moment, request_for
from finders.trial.marker import is_echo
from finders.trial.session import Session, run_search
from snapshot import UsageError

_STEPS_TO_TIME = 3  # the first pays for starting up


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
    maximize: bool = False,
    time_limit: TimeLimit = None,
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
        num_training: The scale of the search. It takes about three times this many optimizer steps: more where the
            evidence is weak, and fewer for a short run. A rule that reads the sweep takes at most this many.
        mode: The spacing of the sweep, "exponential" or "linear".
        early_stop_threshold: Scales the test for divergence. None turns it off.
        attr_name: The attribute that `configure_optimizers` reads, perhaps a dotted path. By default `lr` or
            `learning_rate`. Without one, the optimizer's groups are scaled.
        rule: "trials", or a rule that reads the sweep: "steepest", "valley", "slide", "minimum" (a tenth of the
            rate with the least loss), or a function from the rates and the losses to a rate.
        optimizer: With several optimizers, the number of the one to tune. By default all move together.
        monitor: Judge trials by this value from `validation_step`, such as "val_loss".
        maximize: Whether the monitor is a score, such as "val_acc", of which more is better.
        time_limit: End with the best rate so far after this many seconds, or a time as `max_time` takes it.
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
        maximize=maximize,
        time_limit=time_limit,
        ckpt_path=ckpt_path,
        snapshot_url=snapshot_url,
    )
    return find_rate(request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule), options)


def find_rate(
    request: Request, options: RateOptions, *, to_apply: bool = False, expected: float | None = None
) -> LearningRateResult:
    """`to_apply`: refuse, before any step, a job in which the answer would have nowhere to go.

    `expected` is the rate that a search for the batch size has arrived at.
    """
    trainer, attribute = request.job.trainer, rate_attribute(request, options.attr_name)
    if is_echo(trainer):
        reason = "It is the current rate: no search starts inside a trial, or in a hook that a resumed run repeats."
        return LearningRateResult(_current_rate(trainer, attribute), reason, tried=False, confident=False)
    check_moment(request, "lr_find")
    rule, deadline = options.rule, Deadline.after(options.time_limit)
    if rule != "trials" or options.monitor is not None:  # the other search went by the training loss
        expected = None
    # A rule of the user's own is applied here, as it may not survive the way to a spawned process and back.
    portable = attrs.evolve(options, rule="steepest") if callable(rule) else options
    result = run_search(request, _search, portable, to_apply, expected, deadline)
    return result if rule == "trials" else _by_rule(result, options)


def _current_rate(trainer: Any, attribute: Attribute | None) -> float | None:
    value = attribute.read() if attribute else None
    current = reference_rate(trainer, trainer.optimizers, value) if value is None else value
    return None if math.isnan(current) else current


def _by_rule(result: LearningRateResult, options: RateOptions) -> LearningRateResult:
    rule = options.rule
    name, function = (getattr(rule, "__name__", "custom"), rule) if callable(rule) else (rule, RULES[rule])
    try:
        rate = rate_by_rule(function, name, result.sweep, None, None) if result.sweep.rates else None
    except SearchError:
        if not result.cut_short:
            raise
        rate = None
    if rate is None:
        return result
    return attrs.evolve(
        result,
        rate=_within(rate, options),
        reason=f"The rule {name!r} chose it from one sweep of {len(result.sweep.rates)} steps.",
        rule=name,
        tried=True,
        confident=not result.cut_short,
        own_rule=rule if callable(rule) else None,
    )


def _within(rate: float, options: RateOptions) -> float:
    return min(max(rate, options.min_lr or 0.0), options.max_lr or math.inf)


def _search(
    request: Request, options: RateOptions, to_apply: bool, expected: float | None, deadline: Deadline
) -> LearningRateResult:
    trainer, attribute = request.job.trainer, rate_attribute(request, options.attr_name)
    with Session(request, "lr_find", options.ckpt_path, options.snapshot_url) as session:
        runner = RateRunner(session, attribute, options, deadline)
        wiring = runner.wiring
        has_optimizers = wiring.is_ready_made or not request.moment.is_ahead("configure_optimizers")
        if to_apply and not (wiring.reconfigures or has_optimizers or (session.is_resumed and wiring.attribute)):
            raise nowhere_to_go(request, attribute)
        search = _Search(session, runner, options, expected)
        with (
            telling_if_interrupted(trainer, search.best_so_far),
            progress_bar(trainer, "Finding the learning rate", deadline) as progress,
        ):
            try:
                return search.run(progress)
            except NoAnswer as error:
                raise SearchError(str(error)) from None


class _Search:
    """The trials and then the sweep, on one rank."""

    def __init__(self, session: Session, runner: RateRunner, options: RateOptions, expected: float | None) -> None:
        self._session, self._runner, self._options, self._expected = session, runner, options, expected
        self._trials: RateSearch | None = None
        self._sweeper: Sweeper | None = None

    def run(self, progress: Progress) -> LearningRateResult:
        runner, by_trials = self._runner, self._options.rule == "trials"
        runner.on_step = lambda rate: progress.advance(rate_on_trial(rate))
        try:
            plan = runner.plan(self._planned_steps(), self._expected)
            sweep_steps = sweep_length(plan, by_trials)
            if by_trials:
                self._trials = RateSearch(
                    runner.train, plan, lambda name, left: progress.begin(name, left + sweep_steps)
                )
                self._trials.run()
            progress.begin("sweep", sweep_steps)
            self._sweeper = Sweeper(runner.train, plan)
            curve = self._sweeper.run(brief=by_trials, around=self._verdict())
        except OutOfTime:
            return self._so_far()
        if self._trials is None:
            runner.check_sweep(curve)
        return self._result(self._verdict(), cut_short=False)

    def best_so_far(self) -> str | None:
        result = self._so_far()
        result = result if self._options.rule == "trials" else _by_rule(result, self._options)
        return summary_of(result) if result.tried else None

    def _verdict(self) -> Verdict | None:
        return self._trials.verdict() if self._trials else None

    def _planned_steps(self) -> int | None:
        planned, seconds = self._runner.wiring.planned_steps, self._session.seconds_left
        if seconds == math.inf:
            return planned
        self._runner.train([0.0] * _STEPS_TO_TIME, lambda losses: False)
        steps = seconds / max(self._session.ranks.gather(self._runner.seconds_a_step))
        # A power of two, so that the answer seldom moves with the machine's mood.
        in_time = 1 << round(math.log2(max(1.0, min(self._session.ranks.gather(steps)))))
        return min(in_time, planned or in_time)

    def _so_far(self) -> LearningRateResult:
        verdict = None
        with suppress(NoAnswer):
            verdict = self._verdict()
        return self._result(verdict, cut_short=True)

    def _result(self, verdict: Verdict | None, *, cut_short: bool) -> LearningRateResult:
        wiring, options = self._runner.wiring, self._options
        if self._expected is None:
            rate, reason = wiring.current, "It is the current rate: the time ran out before any was tried."
        else:
            rate, reason = self._expected, "It is the one that the search for the batch size arrived at."
        result = LearningRateResult(
            _within(rate, options),
            reason,
            tried=self._expected is not None,
            confident=False,
            sweep=self._sweeper.curve if self._sweeper else Sweep((), (), ()),
            mode=options.mode,
            steps=self._runner.steps,
            attr_name=wiring.attribute.name if wiring.attribute else None,
            optimizers=wiring.optimizers,
            reconfigures=wiring.reconfigures,
            cut_short=cut_short,
            monitor=options.monitor,
        )
        if verdict is None:
            return result
        is_sure = verdict.confident and self._sweeper is not None
        answer = {name: getattr(verdict, name) for name in ("rate", "reason", "usable", "trials", "untrained")}
        return attrs.evolve(result, tried=True, confident=is_sure, **answer)


def nowhere_to_go(request: Request, attribute: Attribute | None) -> UsageError:
    if attribute is None:
        return Attribute("lr", request.job.model).missing("attr_name", "`lr` or `learning_rate`")
    return UsageError(
        f"`configure_optimizers` does not take the rate to tune from `{attribute.name}` alone, so setting that would "
        "not apply the answer. Pass it to the optimizer as `lr=`, name the attribute that is read with `attr_name=`, "
        "or use the LearningRateFinder callback, which changes the live optimizer."
    )
