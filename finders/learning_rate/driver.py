"""One learning-rate search on one rank: the trials, the sweep, and the result that they make."""

import math
from contextlib import suppress

import attrs

from finders.common.errors import SearchError
from finders.common.report import summary_of
from finders.learning_rate.evidence import Sweep, Verdict
from finders.learning_rate.options import RateOptions
from finders.learning_rate.result import LearningRateResult, change_of, rate_by_rule
from finders.learning_rate.rules import RULES
from finders.learning_rate.runner import RateRunner
from finders.learning_rate.search import RateSearch
from finders.learning_rate.sweep import Sweeper, sweep_length
from finders.trial.driver import Driven
from finders.trial.progress import Progress
from finders.trial.session import Session
from finders.trial.stopping import OutOfTime


def with_rule_applied(result: LearningRateResult, options: RateOptions) -> LearningRateResult:
    if not result.sweep.rates:
        return result
    rule = options.rule
    name, function = (getattr(rule, "__name__", "custom"), rule) if callable(rule) else (rule, RULES[rule])
    try:
        rate = rate_by_rule(function, name, result.sweep, None, None)
    except SearchError:
        if result.cut_short:
            return result
        raise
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


class RateDriver(Driven[LearningRateResult]):
    """Runs the trials and then the sweep, and makes the result from them."""

    finder, title = "lr_find", "Finding the learning rate"
    like_a_fit = False

    def __init__(self, options: RateOptions, to_apply: bool) -> None:
        self._options, self._to_apply = options, to_apply
        self._trials: RateSearch | None = None
        self._sweeper: Sweeper | None = None

    def run(self, session: Session) -> LearningRateResult:
        self._runner = runner = RateRunner(session, self._options)
        if self._to_apply:
            runner.check_can_apply()
        try:
            self._search(session.progress)
            result = self._result(self._verdict(), cut_short=False)
        except OutOfTime:
            result = self._so_far()
        return attrs.evolve(result, change=change_of(runner.answer(result.suggestion(), "", to_apply=self._to_apply)))

    def best_so_far(self) -> str | None:
        result = self._so_far() if self._trials or self._sweeper else None
        return summary_of(result) if result and result.tried else None

    def _search(self, progress: Progress) -> None:
        runner, by_trials = self._runner, self._options.rule == "trials"
        plan = runner.plan()
        sweep_steps = sweep_length(plan, by_trials)
        if by_trials:
            self._trials = RateSearch(runner.train, plan, lambda name, left: progress.begin(name, left + sweep_steps))
            self._trials.run()
        progress.begin("sweep", sweep_steps)
        self._sweeper = Sweeper(runner.train, plan)
        self._sweeper.run(brief=by_trials, around=self._verdict())
        if by_trials:
            return
        if runner.most_steps is not None:  # it was cut off before its high rates
            self._sweeper = Sweeper(runner.train, attrs.evolve(plan, num_training=runner.most_steps))
            self._sweeper.run(brief=False)
        runner.check_sweep(self._sweeper.curve)

    def _verdict(self) -> Verdict | None:
        return self._trials.verdict() if self._trials else None

    def _so_far(self) -> LearningRateResult:
        verdict = None
        with suppress(SearchError):
            verdict = self._verdict()
        return self._result(verdict, cut_short=True)

    def _result(self, verdict: Verdict | None, *, cut_short: bool) -> LearningRateResult:
        runner, options = self._runner, self._options
        untried = "It is the current rate: the time ran out before rates could be compared."
        result = attrs.evolve(
            runner.answer(_within(runner.route.current, options), untried, to_apply=False),
            tried=False,
            confident=False,
            sweep=self._sweeper.curve if self._sweeper else Sweep((), (), ()),
            mode=options.mode,
            steps=runner.steps,
            cut_short=cut_short,
            monitor=options.monitor,
        )
        if verdict is None:
            return result if options.rule == "trials" else with_rule_applied(result, options)
        is_sure = verdict.confident and self._sweeper is not None
        answer = {name: getattr(verdict, name) for name in ("rate", "reason", "usable", "trials", "untrained")}
        return attrs.evolve(result, tried=True, confident=is_sure, **answer)
