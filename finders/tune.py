"""The search of a bare `tune()`: see what can be reached, propose a rate and a size, and let whole runs decide."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.efficient import EfficientSize
from finders.batch_size.result import BatchSizeResult
from finders.budget import Budget
from finders.decide import ENDED_EARLY, Choice, Decision, are_alike, decide
from finders.learning_rate.find import RATE_DEFAULTS, RateFinder, usable_with
from finders.learning_rate.result import LearningRateResult
from finders.search import INTERRUPTIONS, Call, Policy
from finders.settings import Reach
from finders.trial.session import Session
from snapshot.live.run_state import Request

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions

_STEPS_A_SCALE = 5  # the most that `lr_find` usually takes, for each of `num_training`
_FAR_OFF = 30  # times the proposal: such a rate is a placeholder, and a doubtful answer is still better
_BLIND = "the training loss shows no clear and lasting fall in short trials, and no score can check another value"
_ENOUGH = "Short trials nearly solved the job, so this rate is enough for the run, and a higher one would add noise."


def tuning_policy(request: Request, options: "SizeOptions", call: Call) -> Policy[BatchSizeResult]:
    reach = Reach(request, options.batch_arg_name, call.rate_options or RATE_DEFAULTS, call)
    if not (call.applies_rate and call.rate_options.rule == "trials"):  # any other rate has a search of its own
        call = attrs.evolve(call, rate_options=None)
    return functools.partial(tune, options, reach, call)


def tune(options: "SizeOptions", reach: Reach, call: Call, session: Session) -> Iterator[BatchSizeResult]:
    """The policy. Each result holds the rate that goes with its size."""
    # 1. See what can be reached, and that the user's size fits.
    with session.beyond_the_deadline():
        rate_name, why_rate_stays = reach.rate(session)
        sizes = EfficientSize(session, options, *reach.size(session))
        rates = RateFinder(session, reach.rate_options, rate_name, sizes.settings(sizes.first), why_rate_stays)
    if call.applies_rate and not call.is_bare:
        rates.route.check_can_apply()
        rates.route.check_has_effect()
    answer = functools.partial(_answer, sizes, rates, call)
    yield answer(sizes.first, rates.result)
    own = Choice(sizes.own, rates.own) if sizes.first == sizes.own and rates.own is not None else None

    # 2. Short trials propose a rate, and then a size for it. They leave room for three whole runs, or at least two.
    budget = Budget(session, rates.route.own_settings, call.aims.budget)
    budget.announce("Tuning")
    spare, least = budget.to_spare_for(3), budget.to_spare_for(2)
    if not rates.why_it_stays:
        rates.probe.before_trial = lambda steps: budget.require(steps / budget.steps_for_a_run, least)
        affordable = round((budget.left() - spare) * budget.steps_for_a_run / _STEPS_A_SCALE)
        for _ in rates.propose(min(rates.options.num_training, max(8, affordable)), sweeps=False):
            yield answer(*rates.unchecked(ENDED_EARLY, own, sizes.first))
    if own is not None and budget.whole_runs() < 2 and not budget.share_for_each(2):
        proposal = _propose_unchecked(sizes, rates, budget, spare, own)
    else:
        proposal = sizes.propose(rates, budget, spare)

    # 3. The user's own run decides. If it is too long, a part of it can still show that the proposal is worse.
    share = 1.0 if budget.whole_runs() >= 2 else budget.share_for_each(2)
    if not share or (proposal == own and (rates.why_it_stays or share < 1)):
        yield answer(*rates.unchecked(budget.why_unverified, own, proposal.size))
        return
    yield answer(*rates.unchecked(ENDED_EARLY, own, proposal.size))
    decision, start = Decision(budget, sizes.settings_of, own, share), sizes.start
    try:
        if proposal.size != start.size:
            with sizes.at_another_size():
                decide(decision, proposal, rates.allowed)
        if proposal.size == start.size or proposal not in decision.trials:  # the user's code may have failed at it
            decide(decision, start, rates.allowed)
    except INTERRUPTIONS:
        if decision.rival is not None:
            yield answer(*rates.adopt(decision, start))
        raise
    yield answer(*rates.adopt(decision, start))


def _propose_unchecked(sizes: EfficientSize, rates: RateFinder, budget: Budget, spare: float, own: Choice) -> Choice:
    """Propose with more care, for a run that has no score or no budget to check the proposal by."""
    verdict, rate = rates.verdict, rates.allowed(rates.result.suggestion())
    if verdict is not None and verdict.is_blind and rate / _FAR_OFF < own.rate < rate * _FAR_OFF:
        rates.update(rate=own.rate, reason=f"Yours stays, as {_BLIND}.")
        sizes.why_it_stays = sizes.why_it_stays or _BLIND
    elif verdict is not None and are_alike(own, Choice(own.size, rate)):
        rates.update(rate=own.rate, reason="Yours stays, as short trials point to about the same.")
    proposal = sizes.propose(rates, budget, spare)
    if verdict is not None and (enough := max(own.rate, verdict.enough * sizes.times_fewer_steps)) < proposal.rate:
        rates.update(rate=rates.allowed(enough), reason=_ENOUGH)
    return proposal


def _answer(
    sizes: EfficientSize, rates: RateFinder, call: Call, size: int | None, rate: LearningRateResult
) -> BatchSizeResult:
    if rates.why_it_stays:
        rate = attrs.evolve(rate, rate=rates.route.current, reason=f"It stays, as {rates.why_it_stays}.")
    if rate.usable is not None:
        rate = attrs.evolve(rate, usable=usable_with(rate, rate.suggestion()))
    result = sizes.result(size, rate.suggestion())
    return attrs.evolve(result, monitor=rate.monitor, rate_result=rate if call.rate_options else None)
