"""The search of a bare `tune()`: see what can be reached, propose a rate and a size, and let whole runs decide."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.efficient import EfficientSize
from finders.batch_size.result import BatchSizeResult
from finders.decide import Budget, Choice, Decision, best_of, decide
from finders.learning_rate.find import (
    ENDED_EARLY,
    ENOUGH,
    RATE_DEFAULTS,
    RateOptions,
    as_estimate,
    decided,
    propose,
    why_yours_stay,
)
from finders.learning_rate.probe import RateProbe
from finders.learning_rate.result import LearningRateResult
from finders.search import INTERRUPTIONS, Call, Policy
from finders.settings import Reach
from finders.trial.session import Session
from snapshot.live.apply import Values
from snapshot.live.run_state import Request

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions

_WHOLE_RUNS = 3  # the user's values, the proposal and one correction
_FEWEST_SHORT_STEPS = 24  # that whole runs leave to the short trials
_STEPS_A_SCALE = 5  # the most that `lr_find` usually takes, for each of `num_training`


def tuning_policy(request: Request, options: "SizeOptions", call: Call) -> Policy[BatchSizeResult]:
    rates = call.rate_options
    if rates is not None and (rates.rule != "trials" or not call.applies_rate):  # that is a search of its own
        call = attrs.evolve(call, rate_options=None)
    rates = attrs.evolve(rates or RATE_DEFAULTS, rule="trials")
    return functools.partial(_Tuning, options, rates, call, Reach.of(request, options, rates, call))


class _Tuning:
    """The policy. All three steps are in `__iter__`."""

    def __init__(self, options: "SizeOptions", rates: RateOptions, call: Call, reach: Reach, session: Session) -> None:
        self._options, self._rates, self._call, self._reach, self._session = options, rates, call, reach, session

    def __iter__(self) -> Iterator[BatchSizeResult]:
        session, rates, call = self._session, self._rates, self._call

        # 1. See what can be reached, and that the user's size fits.
        with session.beyond_the_deadline():
            rate_name, self._why_rate_stays = self._reach.rate(session)
            self._sizes = sizes = EfficientSize(session, self._options, *self._reach.size(session))
            sizes.find_one_that_fits()
            self._probe = probe = RateProbe(session, rates, rate_name, sizes.settings(sizes.first))
        if call.applies_rate and not call.is_bare:
            probe.check_can_apply()
        yield self._answer(sizes.first, rate := probe.untried())
        current = probe.route.current
        is_allowed = sizes.first == sizes.own and rate.previous is not None and self._within(current) == current
        own = Choice(sizes.own, current) if is_allowed else None

        # 2. Short trials propose a rate, and then a size for it. They leave room for the whole runs.
        budget = Budget(session, probe.own_settings, call.aims.budget)
        budget.announce("Tuning")
        whole_runs = min(_WHOLE_RUNS, budget.whole_runs(spare=_FEWEST_SHORT_STEPS / budget.steps))
        spare, least = budget.to_spare_for(whole_runs), budget.to_spare_for(min(2, whole_runs))
        probe.before_trial = lambda steps: budget.require(steps / budget.steps, least)
        scale = min(rates.num_training, max(8, round((budget.left() - spare) * budget.steps / _STEPS_A_SCALE)))
        for rate in () if self._why_rate_stays else propose(probe, rates, probe.plan(scale), sweeps=False):
            yield self._answer(sizes.first, as_estimate(rate, ENDED_EARLY))
        start = Choice(sizes.first, self._within(rate.suggestion()))
        verdict = probe.verdict if session.judge.monitor is None and own else None  # where no run can check it
        if own and verdict and (why := why_yours_stay(own, start, verdict)):
            start, rate = own, attrs.evolve(rate, reason=f"Yours stays, as {why}.")
            sizes.why_it_stays = sizes.why_it_stays or why * verdict.is_blind
        proposal = sizes.propose(budget, spare, start, self._settings, self._within)
        rate = attrs.evolve(rate, rate=proposal.rate)
        if verdict and (enough := max(current, verdict.enough * sizes.times_fewer_steps)) < proposal.rate:
            rate = attrs.evolve(rate, rate=self._within(enough), reason=ENOUGH)

        # 3. The user's own run decides. If it is too long, a part of it can still show that the proposal is worse.
        share = 1.0 if budget.whole_runs() >= 2 else budget.share_for_each(2)
        is_final = not share or (proposal == own and bool(self._why_rate_stays or share < 1))
        yield self._answer(proposal.size, as_estimate(rate, budget.why_unverified if is_final else ENDED_EARLY))
        if is_final:
            return
        decision = Decision(budget, session.judge, self._settings, own, share)
        try:
            if proposal.size != start.size:
                with sizes.at_another_size():
                    decide(decision, proposal, self._within)
            if proposal.size == start.size or not any(each.size == proposal.size for each in decision.trials):
                decide(decision, start, self._within)
        except INTERRUPTIONS:
            if decision.rival is not None:
                yield self._answer((best_of(decision) or start).size, decided(rate, decision))
            raise
        best = best_of(decision) or start
        rate = decided(attrs.evolve(rate, rate=best.rate), decision)
        lost = f"{proposal.size} did no better." if best.size != proposal.size else ""
        yield self._answer(best.size, rate if share == 1 else as_estimate(rate, budget.why_unverified), lost)

    def _within(self, rate: float) -> float:
        """The nearest rate that may be the answer."""
        current = self._probe.route.current
        if self._why_rate_stays:
            return current
        return self._rates.rounded(rate) if rate != current else self._rates.within(rate)

    def _settings(self, choice: Choice) -> Values:
        return {**self._probe.settings(choice.rate), **self._sizes.settings(choice.size)}

    def _answer(self, size: int | None, rate: LearningRateResult, verdict: str = "") -> BatchSizeResult:
        if self._why_rate_stays:
            rate = attrs.evolve(rate, rate=self._probe.route.current, reason=f"It stays, as {self._why_rate_stays}.")
        result = self._sizes.result(size, rate.suggestion(), verdict)
        return attrs.evolve(result, monitor=rate.monitor, rate_result=rate if self._call.rate_options else None)
