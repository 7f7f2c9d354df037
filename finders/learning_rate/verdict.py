"""Turns the best rate of short trials into one for the run, and says how far it can be trusted."""

import math
from statistics import fmean

from attrs import frozen

from finders.learning_rate.trials import (
    PER_DECADE,
    RateTrial,
    Round,
    broke_down,
)
from finders.results import SearchError, early_and_late, finite

_USABLE = 0.1  # rates within this share of the best gain are too close for a short trial to rank
_CLEARANCE = math.sqrt(10)  # half a decade below a rate in doubt: harm too slow for a trial adds up over a run
_HALF_THE_SPACING = 10 ** (-0.5 / PER_DECADE)  # a trial also speaks for the rates a little below it
_TRAINED = 4.0  # a model counts as partly trained where its gain is this many times less than the batches differ
_RISEN = 1.5  # times the gain of the longer trials
_SOLVED, _STRETCH = 0.15, 4  # of the untrained loss, as the mean of so many steps
_FURTHER = 3.0  # the last of a loss takes longer to go than the first
_OWN_DATA = "Yours stays, as the model makes its own data. Its loss also falls when a policy collapses."


@frozen
class Verdict:
    """The rate that the trials point to, the range around it that also trained well, and one sentence on why."""

    rate: float
    trials: tuple[RateTrial, ...]
    usable: tuple[float, float]
    confident: bool
    reason: str
    untrained: float | None = None  # the score at rate zero
    is_blind: bool = False  # the training loss is no guide: no rate lowered it, or it rises again with more training
    enough: float = math.inf  # a rate with which the run would get as far as a trial that nearly solved the job


def verdict_from(coarse: Round, trials: Round) -> Verdict:
    """Choose the rate for the run. A search that was stopped before its longer trials goes by its coarse ones."""
    record = tuple(
        each.outcome(index, each.has_monitor).trial for each in (coarse, trials) for index in sorted(each.runs)
    )
    trials = trials if trials.runs else coarse
    if not any(outcome.finite for outcome in trials.outcomes.values()):
        remedy = "Lower `min_lr`, or check" if trials.plan.min_lr else "Check"
        raise SearchError(f"The loss is not finite at any rate {trials.span}. {remedy} the data and the loss function.")
    if trials.plan.makes_its_data and not trials.by_monitor and trials.plan.own_rate < math.inf:
        own = trials.plan.within(trials.plan.own_rate)
        return Verdict(own, record, (own, own), False, _OWN_DATA, trials.start, is_blind=True)
    rate, usable, reason = _from_the_best(coarse, trials) if trials.learned else _cautious(trials)
    doubt = _doubt(trials)
    rate, bottom, top = (trials.plan.within(value) for value in (rate, *usable))
    usable = min(bottom, rate), max(top, rate)
    is_confident, reason = trials.learned and not doubt, f"{reason} {doubt}".strip()
    return Verdict(rate, record, usable, is_confident, reason, trials.start, _is_blind(coarse, trials), _enough(trials))


def _from_the_best(coarse: Round, trials: Round) -> tuple[float, tuple[float, float], str]:
    plan, outcomes, best = trials.plan, trials.outcomes, trials.best
    # The centre of the near-best rates moves less with the batches than the winner does.
    floor = (1 - _USABLE) * outcomes[best].gain
    weights = {each.trial.rate: each.gain - floor for each in outcomes.values() if each.gain > floor}
    centre = math.exp(sum(math.log(rate) * weight for rate, weight in weights.items()) / sum(weights.values()))
    if list(weights) == [plan.max_lr]:  # the peak is beyond the user's ceiling, and going lower would starve the run
        return max(weights), (centre, centre), f"It did best in trials of {trials.steps} steps."
    losses = trials.runs[best].losses
    gain, trained, steepness = trials.fall(losses), 0.0, 0.0
    if gain > 0 and not trials.cools_down:
        steepness = min(1.0, max(0.0, 2 - 2 * trials.fall(losses[: len(losses) // 2]) / gain))
        trained = min(1.0, math.log(max(1.0, trials.noise / gain), _TRAINED))
    factor = plan.for_the_run(trials.steps, steepness) ** (1 - trained)
    if trained and not trials.by_monitor:
        factor *= _room_to_recover(coarse, trials, centre, gain) ** trained
        # Trials cannot tell a setback that heals from a slow collapse, so only the user's own rate vouches for one.
        factor = min(factor, max(plan.for_the_run(trials.steps), _CLEARANCE * plan.own_rate / centre))
    if len(weights) == 1 and trials.clip(best - 1) < best == min(outcomes) < max(outcomes):
        # The trials have ended on their way down. The answer goes on that way, as far as the user's own rate.
        factor = max(factor / _CLEARANCE, min(factor, plan.own_rate / centre))
    rate = centre * factor
    usable = min(rate, min(weights) * min(1.0, factor)) * _HALF_THE_SPACING, max(weights)
    if plan.min_lr is not None and rate <= plan.min_lr:
        why = "`min_lr` allows no less"
    elif plan.max_lr is not None and rate >= plan.max_lr:
        why = "`max_lr` allows no more"
    elif factor > 1:
        why = "the model is partly trained, so a good rate first sets it back, and the run has time to recover"
    elif plan.step_growth(trials.steps) < 1.5:
        why = "the run is longer"
    else:
        why = "the run is longer and the optimizer speeds up"
    share = plan.within(rate) / centre
    if abs(share - 1) < 0.05:
        reason = f"Rates near it did best in trials of {trials.steps} steps."
    else:
        reason = f"That is {share:.2g} times the {centre:.3g} that did best in trials of {trials.steps} steps: {why}."
    return rate, usable, reason


def _room_to_recover(coarse: Round, trials: Round, centre: float, gain: float) -> float:
    """Return the factor by which to raise the rate of a partly trained model.

    A rate costs such a model some loss at once, which grows as its square, and pays only over many steps. So a trial's
    best rate is too low. The rate whose cost is all that a trial gained is too high. Go half way.
    """
    harms = ((coarse.rate(index), -coarse.fall(coarse.runs[index].losses)) for index in sorted(coarse.runs))
    costly = next((rate * math.sqrt(gain / harm) for rate, harm in harms if rate >= centre and harm > 0), centre)
    longer = trials.plan.planned_steps / trials.steps
    return max(1.0, min(math.sqrt(min(costly / centre, longer)), _CLEARANCE))


def _is_blind(coarse: Round, trials: Round) -> bool:
    """Whether no rate lowers the loss, or a few steps lower it far more than many, as where the targets move."""
    return not trials.learned or (
        not trials.by_monitor and coarse[coarse.best].gain > _RISEN * trials[trials.best].gain
    )


def _enough(trials: Round) -> float:
    """The rate that moves the weights a few times as far over the run as it took a trial to nearly solve the job.

    A higher one has little left to gain, and adds noise that only a decay would take away.
    """
    solved, paths = _SOLVED * fmean(finite(trials.untrained.losses) or [0.0]), []
    for index, run in trials.runs.items():
        if not trials.plan.decays and 0 <= early_and_late(run.losses)[1] < solved:
            ends = range(_STRETCH, len(run.losses) + 1)
            steps = next((end for end in ends if fmean(run.losses[end - _STRETCH : end]) < solved), math.inf)
            paths.append(trials.rate(index) * steps)
    return _FURTHER * min(paths, default=math.inf) / trials.plan.planned_steps


def _cautious(trials: Round) -> tuple[float, tuple[float, float], str]:
    top = trials.rate(trials.harmless())
    rate = top * trials.plan.for_the_run(trials.steps) / _CLEARANCE
    reason = (
        f"No rate clearly lowered the loss in {trials.steps} steps, so this one is only cautious: the model may be "
        "trained already, or need a larger num_training or other bounds."
    )
    return rate, (rate, top), reason


def _doubt(trials: Round) -> str:
    (low, high), best = trials.plan.bounds, trials.rate(trials.best)
    if broke_down(trials.untrained.losses):
        return f"The loss stops being finite within {len(trials.untrained.losses)} steps even at rate zero."
    if not trials.learned:
        return ""
    if best == low < high or best == high > low:
        side, name = ("lowest", "min_lr") if best == low else ("highest", "max_lr")
        return f"No rate beat the {side} that is allowed, so a better one may lie past {name}."
    if any(trials.clip(trials.best + step) not in trials.runs for step in (-1, 1)):
        return "The trials ended before both sides of the best rate were seen."
    return ""
