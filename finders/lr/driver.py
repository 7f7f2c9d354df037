"""One learning-rate search on one rank: the trials, the sweep, and the result that they make."""

import math
from contextlib import suppress

import attrs

from finders.common.errors import SearchError
from finders.common.report import summary_of
from finders.common.request import Request
from finders.lr.apply import check_schedule_can_follow, nowhere_to_go
from finders.lr.evidence import NoAnswer, Sweep, Verdict
from finders.lr.options import RateOptions, rate_attribute
from finders.lr.result import LearningRateResult, rate_by_rule
from finders.lr.rules import RULES
from finders.lr.runner import RateRunner
from finders.lr.search import RateSearch
from finders.lr.sweep import Sweeper, sweep_length
from finders.trial.deadline import Deadline, OutOfTime
from finders.trial.progress import Progress, progress_bar, rate_on_trial, telling_if_interrupted
from finders.trial.session import Session
from snapshot.interface import listing, warn

_STEPS_TO_TIME = 3  # the first pays for starting up


def with_rule_applied(result: LearningRateResult, options: RateOptions) -> LearningRateResult:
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


def search_rates(
    request: Request, options: RateOptions, to_apply: bool, expected: float | None, deadline: Deadline
) -> LearningRateResult:
    trainer, attribute = request.trainer, rate_attribute(request, options.attr_name)
    with Session(request, "lr_find", options) as session:
        runner = RateRunner(session, attribute, options, deadline)
        wiring = runner.wiring
        has_optimizers = wiring.is_ready_made or not request.moment.is_ahead("configure_optimizers")
        if to_apply and not (wiring.reconfigures or has_optimizers or (session.is_resumed and wiring.attribute)):
            raise nowhere_to_go(request, attribute)
        if to_apply and wiring.built is not None and wiring.built.is_by_schedule and not wiring.reconfigures:
            check_schedule_can_follow(request, wiring.optimizers)
        if to_apply and wiring.fixed and wiring.attribute and trainer.is_global_zero:
            name = wiring.attribute.name
            warn(
                f"`configure_optimizers` does not take the rate of {listing(list(wiring.fixed))} from `{name}`, but in "
                f"mid-run it is scaled with the others. To leave it as it is, pass attr_name={name!r}."
            )
        driver = _Driver(session, runner, options, expected)
        with (
            telling_if_interrupted(trainer, driver.best_so_far),
            progress_bar(trainer, "Finding the learning rate", deadline) as progress,
        ):
            try:
                result = driver.run(progress)
            except NoAnswer as error:
                raise SearchError(str(error)) from None
        result = result if options.rule == "trials" else with_rule_applied(result, options)
        if not to_apply or wiring.built is None:
            return result
        return attrs.evolve(
            result, change=(wiring.built, runner.built_at(result.suggestion(), by_schedule=wiring.built.is_by_schedule))
        )


class _Driver:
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
            if runner.most_steps is not None and not by_trials:  # it was cut off before its high rates
                self._sweeper = Sweeper(runner.train, attrs.evolve(plan, num_training=runner.most_steps))
                curve = self._sweeper.run(brief=False)
        except OutOfTime:
            return self._so_far()
        if self._trials is None:
            runner.check_sweep(curve)
        return self._result(self._verdict(), cut_short=False)

    def best_so_far(self) -> str | None:
        result = self._so_far()
        result = result if self._options.rule == "trials" else with_rule_applied(result, self._options)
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
