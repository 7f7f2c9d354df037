"""The default rule: constant-rate trials from one state on the same batches, so that the batches' noise cancels.

Short scouts, a decade apart, find where training works. Longer trials, three a decade, climb to the best rate. The
answer is that rate, lowered because the real run is longer than a trial.
"""

import math
import statistics
from collections.abc import Sequence

from attrs import Factory, define, frozen

from finders.lr.evidence import NoAnswer, Plan, RateTrial, Run, Train, Verdict

# Losses are float32, so differences below a few units in the last place are not evidence.
ROUNDING = 4 * 2.0**-23
# One or two bad losses in a row can be bad batches, or a spike that heals.
PATIENCE = 3

_RUNGS = 3
_FIRST_RATE = 1e-3
_LIMITS = (1e-15, 1e9)
_SCOUT_SHARE, _TRIAL_SHARE = 0.12, 0.6
_FEWEST_STEPS = 4
_HORIZON_POWER = 0.2
_USUAL_RUN = 2000
_SIGMAS = 2.0
_USABLE = 0.1


def settle(train: Train, plan: Plan) -> Verdict:
    """Measure rates against each other and choose one for the real run. Raises `NoAnswer` when none can be chosen."""
    short, long = _lengths(plan)
    ladder = _Ladder.within(plan)
    untrained = train([0.0] * long, broke_down)
    if untrained.validation is None and all(math.isnan(loss) for loss in untrained.losses):
        raise NoAnswer(
            f"None of {long} training steps returned a loss, so rates cannot be compared. "
            "Return the loss from `training_step`, also under manual optimization."
        )
    scouts = _Round(train, plan, ladder, untrained, short)
    _scout(scouts)
    trials = _Round(train, plan, ladder, untrained, long, unit=scouts.unit)
    _climb(trials, scouts.best)
    return _verdict(scouts, trials)


def expected_trial_steps(plan: Plan) -> int:
    short, long = _lengths(plan)
    return 5 * short + 5 * long


def broke_down(losses: Sequence[float]) -> bool:
    """Whether the loss has stopped being finite, as opposed to one bad batch."""
    recent = [loss for loss in losses if not math.isnan(loss)][-PATIENCE:]
    return len(recent) == PATIENCE and all(map(math.isinf, recent))


def _lengths(plan: Plan) -> tuple[int, int]:
    short = max(_FEWEST_STEPS, round(_SCOUT_SHARE * plan.num_training))
    return short, max(2 * short, round(_TRIAL_SHARE * plan.num_training))


@frozen
class _Ladder:
    """The rates that may be tried, by whole-numbered rung. The end rungs are the bounds themselves."""

    low: float
    high: float
    bottom: int
    top: int

    @classmethod
    def within(cls, plan: Plan) -> "_Ladder":
        low = plan.min_lr or min(_LIMITS[0], plan.max_lr or math.inf)
        high = plan.max_lr or max(_LIMITS[1], low)
        return cls(low, high, _rung(low), max(_rung(high), _rung(low) + (high > low)))

    def rate(self, rung: int) -> float:
        return self.low if rung <= self.bottom else self.high if rung >= self.top else 10 ** (rung / _RUNGS)

    def clip(self, rung: int) -> int:
        return min(max(rung, self.bottom), self.top)


def _rung(rate: float) -> int:
    return round(_RUNGS * math.log10(rate))


@frozen
class _Outcome:
    trial: RateTrial
    gain: float
    doubt: float
    responded: bool


@define
class _Round:
    """Trials of one length, each run once."""

    train: Train
    plan: Plan
    ladder: _Ladder
    untrained: Run
    steps: int
    unit: float = 0.0
    outcomes: dict[int, _Outcome] = Factory(dict)

    @property
    def best(self) -> int:
        return max(sorted(self.outcomes), key=lambda rung: self.outcomes[rung].gain)

    def at(self, rung: int) -> _Outcome:
        if rung not in self.outcomes:
            rate = self.ladder.rate(rung)
            self.outcomes[rung] = self._judge(rate, self.train([rate] * self.steps, broke_down))
        return self.outcomes[rung]

    def _judge(self, rate: float, run: Run) -> _Outcome:
        pairs = [(a, b) for a, b in zip(self.untrained.losses, run.losses) if math.isfinite(a) and not math.isnan(b)]
        if not pairs or math.isinf(pairs[-1][1]) or run.validation == math.inf:
            return _Outcome(RateTrial(rate, self.steps, math.inf, True), -math.inf, 0.0, True)
        pairs = [(a, b) for a, b in pairs if math.isfinite(b)]
        responded = any(abs(a - b) > ROUNDING * abs(a) for a, b in pairs)
        late = pairs[len(pairs) // 2 :]
        gains = [a - b for a, b in late]
        score, gain = statistics.fmean(b for _, b in late), statistics.fmean(gains)
        doubt = _SIGMAS * statistics.pstdev(gains) / math.sqrt(len(gains))
        if run.validation is not None and self.untrained.validation is not None:
            score, gain, doubt = run.validation, self.untrained.validation - run.validation, 0.0
        return _Outcome(RateTrial(rate, self.steps, score, False), gain, doubt, responded)


def _scout(scouts: _Round) -> None:
    ladder = scouts.ladder
    first = rung = ladder.clip(_rung(_FIRST_RATE))
    while scouts.at(rung).gain >= min(0, scouts.at(scouts.best).gain) - scouts.at(rung).doubt and rung < ladder.top:
        if rung >= scouts.best + 2 * _RUNGS and scouts.at(rung).responded:
            break
        rung = ladder.clip(rung + _RUNGS)
    rung = first
    while scouts.at(rung).responded and rung > ladder.bottom:
        if -scouts.at(rung).doubt <= scouts.at(rung).gain < scouts.at(scouts.best).gain / 2:
            break
        rung = ladder.clip(rung - _RUNGS)
    if not any(outcome.responded for outcome in scouts.outcomes.values()):
        raise NoAnswer("The loss responds to no rate. Check that the parameters are neither frozen nor detached.")


def _climb(trials: _Round, start: int) -> None:
    trials.at(start)
    for step in (-1, 1):
        while (rung := trials.ladder.clip(trials.best + step)) not in trials.outcomes:
            trials.at(rung)


def _verdict(scouts: _Round, trials: _Round) -> Verdict:
    ladder, best = trials.ladder, trials.at(trials.best)
    if best.trial.diverged:
        raise NoAnswer("The loss is not finite at any rate tried. Check the data and the loss, or lower `min_lr`.")
    rate = max(ladder.low, best.trial.rate / 2)
    record = tuple(outcome.trial for round_ in (scouts, trials) for outcome in round_.outcomes.values())
    reason = f"{best.trial.rate:.2g} trained best over {trials.steps} steps, and a longer run wants less."
    return Verdict(rate, record, (rate, best.trial.rate), best.gain > best.doubt, reason)
