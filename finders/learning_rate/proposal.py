"""The rate that short trials or a sweep propose, and what becomes of it when whole runs decide."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import attrs

from finders.budget import OverBudget
from finders.decide import Choice, Decision, are_alike, best_of, runs_of
from finders.errors import SearchError
from finders.learning_rate.evidence import Plan, Sweep, Verdict
from finders.learning_rate.probe import RateProbe
from finders.learning_rate.result import LearningRateResult, rate_by_rule
from finders.learning_rate.rules import RULES
from finders.learning_rate.search import RateSearch
from finders.learning_rate.sweep import Sweeper, sweep_length
from finders.search import INTERRUPTIONS

if TYPE_CHECKING:
    from finders.learning_rate.find import RateOptions

ENDED_EARLY = "the search ended before whole runs could check it"
ENOUGH = "Short trials nearly solved the job, so this rate is enough for the run, and a higher one would add noise."
_FAR_OFF = 30  # times the proposal: such a rate is a placeholder, and a doubtful answer is still better


def propose(probe: RateProbe, options: "RateOptions", plan: Plan, *, sweeps: bool) -> Iterator[LearningRateResult]:
    """Yield the proposed rate, even if it is stopped. Beside trials, a sweep is only for `results` and the plot."""
    progress, by_trials = probe.progress, options.rule == "trials"
    sweep_steps = sweep_length(plan, by_trials) if sweeps else 0
    trials = RateSearch(probe.train, plan, lambda name, left: progress.begin(name, left + sweep_steps))
    sweeper = Sweeper(probe.train, plan)

    def result(read_verdict: Callable[[], Verdict | None], *, is_complete: bool) -> LearningRateResult:
        verdict = None
        with suppress(*(() if is_complete else (SearchError,))):  # a part of the trials may point to no rate
            verdict = read_verdict()
        untried = attrs.evolve(probe.untried(), sweep=sweeper.curve, mode=options.mode, monitor=options.monitor)
        if verdict is None:
            return untried if by_trials else with_rule_applied(untried, options, is_complete=is_complete)
        answer = {name: getattr(verdict, name) for name in ("rate", "reason", "usable", "trials", "untrained")}
        sweep = sweeper.curve if sweeps else _as_a_sweep(verdict)
        probe.verdict = verdict
        return attrs.evolve(untried, tried=True, confident=verdict.confident and is_complete, sweep=sweep, **answer)

    try:
        if by_trials:
            trials.run()
        if sweeps:
            progress.begin("sweep", sweep_steps)
            sweeper.run(brief=by_trials, around=trials.verdict())
        if probe.most_steps is not None and not by_trials:  # it was cut off before its high rates
            sweeper = Sweeper(probe.train, attrs.evolve(plan, num_training=probe.most_steps))
            sweeper.run(brief=False)
    except (OverBudget, *INTERRUPTIONS) as error:
        yield result(trials.verdict, is_complete=False)
        if isinstance(error, OverBudget):
            return
        raise
    if not by_trials:
        probe.check_sweep(sweeper.curve)
    yield result(trials.verdict, is_complete=True)


def with_rule_applied(
    result: LearningRateResult, options: "RateOptions", *, is_complete: bool = True
) -> LearningRateResult:
    if not result.sweep.rates:
        return result
    rule = options.rule
    name, function = (getattr(rule, "__name__", "custom"), rule) if callable(rule) else (rule, RULES[rule])
    try:
        rate = rate_by_rule(function, name, result.sweep, None, None)
    except SearchError:
        if result.cut_short or not is_complete:
            return result
        raise
    return attrs.evolve(
        result,
        rate=options.within(rate),
        reason=f"The rule {name!r} chose it from one sweep of {len(result.sweep.rates)} steps.",
        rule=name,
        tried=True,
        confident=is_complete and not result.cut_short,
        own_rule=rule if callable(rule) else None,
    )


def why_yours_stay(own: Choice, proposal: Choice, verdict: Verdict) -> str:
    """A reason to keep the user's rate where no run can check the proposal, to follow "as". It is "" for none."""
    if verdict.is_blind and proposal.rate / _FAR_OFF < own.rate < proposal.rate * _FAR_OFF:
        return "the training loss does not fall as the training goes on, and nothing else is logged to judge by"
    return "short trials point to about the same" if are_alike(own, proposal) else ""


def as_estimate(result: LearningRateResult, why: str) -> LearningRateResult:
    is_new = result.tried and result.suggestion() != result.previous
    return (
        attrs.evolve(result, reason=f"{result.reason} It is an estimate, and may do worse than yours, as {why}.")
        if is_new
        else result
    )


def decided(result: LearningRateResult, decision: Decision[Choice]) -> LearningRateResult:
    """The result with the rate that has won, and the runs that show it."""
    if (best := best_of(decision)) is None:
        return as_estimate(result, "no whole run came to its end")
    runs = runs_of(decision, best)
    low, high = result.usable or (best.rate, best.rate)
    is_verified = decision.share == 1 and decision.rival is not None
    return attrs.evolve(
        result,
        rate=best.rate,
        reason=decision.reason(best) + decision.judge.excuse,
        tried=result.tried or decision.rival is not None,
        verified=is_verified,
        confident=result.confident or is_verified,
        usable=(min(low, best.rate), max(high, best.rate)),
        steps=decision.steps_taken,
        monitor=decision.judge.monitor,
        trials_monitor=result.monitor or "",
        quality_trials=runs,
    )


def _as_a_sweep(verdict: Verdict) -> Sweep:
    longest = max(trial.steps for trial in verdict.trials)
    rates, scores = zip(*((each.rate, each.score) for each in verdict.trials if each.steps == longest), strict=True)
    return Sweep(rates, scores, scores)
