"""The default rule: constant-rate trials from one state on the same batches, so that the batches' noise cancels.

A run at rate zero gives the untrained loss on each batch. Short scouts, a decade apart, find where training starts to
work. Longer trials climb from there to the best rate, which is then lowered because the real run is longer still.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from attrs import Factory, define, frozen

from finders.lr.evidence import NEVER_FINITE, NO_LOSS, NoAnswer, Plan, RateTrial, Run, Train, Verdict

ROUNDING = 4 * 2.0**-23  # losses are float32, so a few units in the last place are not evidence
PATIENCE = 3  # one or two bad losses in a row may be bad batches, or a spike that heals

_RUNGS = 3  # trials a decade: the rates that train well span a factor of three or more, so one rung lands among them
_FIRST_RATE = 1e-3  # within a few decades of the best rate for the common optimizers
_LIMITS = (1e-15, 1e9)  # twelve decades each way, only so that the search ends on a loss that never responds
_SCOUT_SHARE = 0.1  # of num_training: a decade changes the loss so much that ten steps show it
_TRIAL_SHARE = 0.6  # of num_training: momentum needs some tens of steps to show that a rate is too high
_FEWEST_LOSSES = 4  # the first precedes any update, and an error estimate needs two in the scored half
_MOST_TRIALS = 8  # over two decades, which is further than a scout is ever wrong by
_SIGMAS = 3.0  # more than the usual two, as the best of several trials is tested and their steps are correlated
_NEGLIGIBLE = 0.02  # of the noise between batches: pairing can resolve less, but that is the luck of these batches
_USABLE = 0.1  # rates within this share of the best gain are too close for a short trial to rank
_TIED = 0.02  # a fall this small may be the flat of a dead network, with better rates below it
# Short runs favour high rates (Wu et al., 2018). Measured: a run 25 times as long as a trial wants 0.45 of its rate.
_HORIZON_POWER = 0.25
_USUAL_HORIZON = 2000  # steps assumed of a run whose length is unknown
_CLEARANCE = math.sqrt(10)  # half a decade below a rate in doubt: harm too slow for a trial adds up over a run
_DECAY_BONUS = 2.0  # a linear or cosine schedule averages half its peak


def settle(train: Train, plan: Plan) -> Verdict:
    """Measure rates against each other and choose one for the real run. Raises `NoAnswer` when none can be chosen."""
    short, long = _lengths(plan)
    untrained = train([0.0] * long, broke_down)
    seen = [step for step, loss in enumerate(untrained.losses, 1) if math.isfinite(loss)]
    if not seen and untrained.validation is None:
        if any(map(math.isinf, untrained.losses)):
            raise NoAnswer(NEVER_FINITE)
        raise NoAnswer(NO_LOSS.format(steps=long))
    short = max([short, *seen[:_FEWEST_LOSSES]])
    # Running statistics move even at rate zero, so a validation loss compares only after equally many steps.
    early = untrained if untrained.validation is None else train([0.0] * short, broke_down)
    scouts = _Round(train, plan, early, short)
    _scout(scouts)
    if not any(outcome.effect for outcome in scouts.outcomes.values()):
        raise NoAnswer(_unresponsive(scouts))
    trials = _Round(train, plan, untrained, long, scouts.unit)
    _climb(trials, scouts)
    return _verdict(scouts, trials)


def expected_trial_steps(plan: Plan) -> int:
    """The usual cost of `settle`: five scouts, the untrained run and about four trials."""
    short, long = _lengths(plan)
    return 5 * short + 5 * long


def broke_down(losses: Sequence[float]) -> bool:
    """Whether the loss has stopped being finite, as opposed to meeting a bad batch."""
    recent = [loss for loss in losses if not math.isnan(loss)][-PATIENCE:]
    return len(recent) == PATIENCE and all(map(math.isinf, recent))


@frozen
class _Outcome:
    """A trial set against the untrained loss on the same batches."""

    trial: RateTrial
    gain: float = -math.inf  # how much lower the loss is
    error: float = 0.0  # the standard error of `gain`
    effect: float = math.inf  # how far the loss moved either way; zero when only by rounding
    finite: bool = True


@define
class _Round:
    """Trials of one length. A rate is named by its rung, a whole number; the end rungs are the bounds themselves."""

    train: Train
    plan: Plan
    untrained: Run
    steps: int
    known_unit: float = 0.0
    outcomes: dict[int, _Outcome] = Factory(dict)

    @property
    def best(self) -> int:
        return max(sorted(self.outcomes), key=lambda rung: self.outcomes[rung].gain)

    @property
    def learned(self) -> bool:
        return any(outcome.gain > _SIGMAS * outcome.error for outcome in self.outcomes.values())

    def harmless(self, slack: float = 0.0) -> int:
        """The highest rung that left the loss no worse, or else the lowest tried."""
        rungs = [rung for rung, outcome in self.outcomes.items() if outcome.gain >= -max(slack, outcome.error)]
        return max(rungs, default=min(self.outcomes))

    @property
    def noise(self) -> float:
        return _spread([loss for loss in self.untrained.losses if math.isfinite(loss)])

    @property
    def unit(self) -> float:
        """What counts as a large change of this loss. The loss's own size cannot say, as its zero is arbitrary."""
        return max([self.known_unit, self.noise, *(outcome.gain for outcome in self.outcomes.values())])

    def clip(self, rung: int) -> int:
        bottom, top = _ends(self.plan)
        return min(max(rung, bottom), top)

    def rate(self, rung: int) -> float:
        (low, high), (bottom, top) = _bounds(self.plan), _ends(self.plan)
        return low if rung <= bottom else high if rung >= top else 10 ** (rung / _RUNGS)

    def at(self, rung: int) -> _Outcome:
        if rung not in self.outcomes:
            rate = self.rate(rung)
            self.outcomes[rung] = self._judge(rate, self.train([rate] * self.steps, self._stop))
        return self.outcomes[rung]

    def _pairs(self, losses: Sequence[float]) -> list[tuple[float, float]]:
        """A batch that is bad at rate zero too says nothing about the rate."""
        pairs = zip(self.untrained.losses, losses, strict=False)
        return [(before, after) for before, after in pairs if math.isfinite(before) and not math.isnan(after)]

    def _stop(self, losses: Sequence[float]) -> bool:
        return broke_down(losses) or self._soared(losses)

    def _soared(self, losses: Sequence[float]) -> bool:
        # Good rates often spike in their first steps, so only the scored half can convict one.
        threshold, recent = self.plan.early_stop_threshold, self._pairs(losses)[-PATIENCE:]
        if threshold is None or len(losses) < self.steps // 2 + PATIENCE or len(recent) < PATIENCE:
            return False
        return all(after - before > threshold * max(self.unit, ROUNDING * abs(before)) for before, after in recent)

    def _judge(self, rate: float, run: Run) -> _Outcome:
        pairs, diverged = self._pairs(run.losses), RateTrial(rate, self.steps, math.inf, True)
        if self._soared(run.losses) and math.isfinite(pairs[-1][1]):
            return _Outcome(diverged)
        if run.validation == math.inf or (pairs and math.isinf(pairs[-1][1])):
            return _Outcome(diverged, finite=False)
        pairs = [pair for pair in pairs if math.isfinite(pair[1])]
        pairs = pairs[len(pairs) // 2 :]
        noise, reference = self.noise, self.untrained.validation
        if run.validation is not None and reference is not None and math.isfinite(reference):
            pairs, noise = [(reference, run.validation)], 0.0
        if not pairs:
            return _Outcome(diverged, finite=False)
        gains = [before - after for before, after in pairs]
        rounding = ROUNDING * max(abs(before) for before, _ in pairs)
        # A loss that swings more than the batches explain is unstable, which must not pass for uncertain.
        error = min(_spread(gains), math.sqrt(2) * noise) / math.sqrt(len(gains))
        effect = fmean(map(abs, gains))
        trial = RateTrial(rate, self.steps, fmean(after for _, after in pairs), False)
        return _Outcome(
            trial, fmean(gains), max(error, rounding, _NEGLIGIBLE * noise), effect if effect > rounding else 0.0
        )


def _scout(scouts: _Round) -> None:
    """Walk up by decades until a rate is too high, then down until one is too low to matter."""
    first = rung = scouts.clip(_rung(_FIRST_RATE))
    below = 0.0
    while True:
        outcome, best = scouts.at(rung), scouts.at(scouts.best)
        worse = outcome.trial.diverged or outcome.gain < max(best.gain, 0.0) - _SIGMAS * outcome.error
        # A rate that is too low has an effect in proportion to it, so one that has stopped growing is not too low.
        saturated = outcome is not best and outcome.effect < 2 * below
        if worse or saturated or scouts.clip(rung + 1) == rung:
            break
        below, rung = outcome.effect, scouts.clip(rung + _RUNGS)
    # A poor score is no reason to stop here: a dead network scores alike over decades, with the good rates below.
    rung = first
    while scouts.at(rung).effect > scouts.unit / 2 and scouts.clip(rung - 1) != rung:
        rung = scouts.clip(rung - _RUNGS)


def _climb(trials: _Round, scouts: _Round) -> None:
    """Try neighbouring rungs until the best has a clearly worse one below it and a worse one above."""
    # Some models learn nothing in a scout's few steps. Their best rate is near the highest that they tolerate.
    start = scouts.best if scouts.learned else scouts.harmless(slack=scouts.noise / 2)
    side = -1 if scouts.learned else 1  # the likelier side goes first, as a success there spares the other
    while trials.at(start).trial.diverged and trials.clip(start - 1) != start:
        start = trials.clip(start - (_RUNGS if len(trials.outcomes) > 1 else 1))
    for _ in range(_MOST_TRIALS - 1):
        best, lowest, highest = trials.best, min(trials.outcomes), max(trials.outcomes)
        last = trials.at(lowest)
        if trials.learned:
            unsettled = last.trial.diverged or last.gain >= (1 - _TIED) * trials.at(best).gain
            wanted = [best + side, best - side, *([lowest - 1] if unsettled else [])]
        elif last.gain < -last.error:
            wanted = [lowest - 1]
        else:
            # With no slope to follow, look on both sides, and upwards until a rate does harm.
            wanted = [start + 1, start - 1, start - 2, *([highest + 1] if trials.harmless() == highest else [])]
        untried = [rung for rung in map(trials.clip, wanted) if rung not in trials.outcomes]
        if not untried:
            return
        trials.at(untried[0])


def _verdict(scouts: _Round, trials: _Round) -> Verdict:
    plan, best, (low, high) = trials.plan, trials.at(trials.best), _bounds(trials.plan)
    if not any(outcome.finite for outcome in trials.outcomes.values()):
        raise NoAnswer(_not_finite(trials))
    horizon = (trials.steps / max(1, plan.planned_steps or _USUAL_HORIZON)) ** _HORIZON_POWER
    factor = min(1.0, horizon * (_DECAY_BONUS if plan.decays else 1.0))
    doubt = None
    if trials.learned:
        # The centre of the near-best rates moves less with the batches than the winner does.
        floor = (1 - _USABLE) * best.gain
        weights = {o.trial.rate: o.gain - floor for o in trials.outcomes.values() if o.gain > floor}
        centre = math.exp(sum(math.log(rate) * weight for rate, weight in weights.items()) / sum(weights.values()))
        top = max(weights)
        # With only the user's ceiling usable, the peak is beyond it, and going lower would only starve the run.
        rate, bottom = (high, high) if list(weights) == [high] else (centre * factor, min(weights) * factor)
        harmful = [o.trial.rate for rung, o in trials.outcomes.items() if rung > trials.best and o.gain < 0]
        rate = min(rate, min(harmful, default=math.inf) / _CLEARANCE)
        if best.trial.rate == low < high or best.trial.rate == high > low:
            side, name = ("lowest", "min_lr") if best.trial.rate == low else ("highest", "max_lr")
            doubt = f"The {side} rate allowed, {best.trial.rate:.3g}, trained best; a better one may lie past {name}."
        elif any(trials.clip(trials.best + step) not in trials.outcomes for step in (-1, 1)):
            doubt = f"The trials ran out while still improving, at {best.trial.rate:.3g}."
    else:
        top = trials.rate(trials.harmless())
        rate = bottom = top * factor / _CLEARANCE
        doubt = (
            f"No rate clearly lowered the loss in {trials.steps} steps, so this one is only cautious: the model may be "
            "trained already, or need a larger num_training or other bounds."
        )
    if broke_down(trials.untrained.losses):
        doubt = f"The loss stops being finite within {len(trials.untrained.losses)} steps even at rate zero."
    rate, bottom = (min(max(value, low), high) for value in (rate, bottom))
    reason = doubt or f"Rates near {best.trial.rate:.3g} trained best over {trials.steps} steps" + (
        ", and a longer run does better with less." if factor < 1 else "."
    )
    record = tuple(outcome.trial for each in (scouts, trials) for outcome in each.outcomes.values())
    return Verdict(rate, record, (min(bottom, rate), max(top, rate)), doubt is None, reason)


def _unresponsive(scouts: _Round) -> str:
    if broke_down(scouts.untrained.losses):
        return "The loss is not finite after the first updates, even at rate zero. Check the data and the gradients."
    return (
        f"The loss responds to no rate {_span(scouts)}. Check that the optimizer's parameters are not frozen or "
        "detached from the loss" + (", or raise `max_lr`." if scouts.plan.max_lr else ".")
    )


def _not_finite(trials: _Round) -> str:
    remedy = "Lower `min_lr`, or check" if trials.plan.min_lr else "Check"
    return f"The loss is not finite at any rate {_span(trials)}. {remedy} the data and the loss function."


def _span(tried: _Round) -> str:
    return f"from {tried.rate(min(tried.outcomes)):.3g} to {tried.rate(max(tried.outcomes)):.3g}"


def _lengths(plan: Plan) -> tuple[int, int]:
    short = max(_FEWEST_LOSSES, round(_SCOUT_SHARE * plan.num_training))
    return short, max(2 * short, round(_TRIAL_SHARE * plan.num_training))


def _bounds(plan: Plan) -> tuple[float, float]:
    low = plan.min_lr or min(_LIMITS[0], plan.max_lr or math.inf)
    return low, plan.max_lr or max(_LIMITS[1], low)


def _ends(plan: Plan) -> tuple[int, int]:
    low, high = _bounds(plan)
    return _rung(low), max(_rung(high), _rung(low) + (high > low))


def _rung(rate: float) -> int:
    return round(_RUNGS * math.log10(rate))


def _spread(values: Sequence[float]) -> float:
    """The sample standard deviation, by `hypot`, which does not overflow on a loss that has blown up."""
    if len(values) < 2:
        return 0.0
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
