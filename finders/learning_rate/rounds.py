"""Trials of one length, each set against the untrained loss on the same batches."""

import math
from collections.abc import Sequence
from statistics import fmean

from attrs import Factory, define, frozen

from finders.learning_rate.evidence import Plan, RateTrial, Run
from finders.records import finite, spread

ROUNDING = 4 * 2.0**-23  # losses are float32, so a few units in the last place are not evidence
PATIENCE = 3  # one or two bad losses in a row may be bad batches, or a spike that heals
PER_DECADE = 3  # the rates that train well span a factor of three or more, so one trial lands among them
SIGMAS = 3.0  # more than the usual two, as the best of several trials is tested and their steps are correlated

_LIMITS = (1e-15, 1e9)  # twelve decades each way, only so that the search ends on a loss that never responds
_RISE, _DECAY = 0.15, 0.4  # shares of a trial


@frozen
class Outcome:
    """How one trial did, compared with the untrained loss on the same batches."""

    trial: RateTrial
    gain: float = -math.inf  # how much lower the loss is
    error: float = 0.0  # the standard error of `gain`
    effect: float = math.inf  # how far the loss moved either way; zero when only by rounding
    finite: bool = True

    @property
    def is_clear(self) -> bool:
        return self.gain > SIGMAS * self.error


@define
class Round:
    """Trials of one length. A rate is named by its index in a grid, whose ends are the bounds themselves."""

    plan: Plan
    untrained: Run  # beyond its end, its mean stands in
    steps: int
    by_monitor: bool = False
    cools_down: bool = False  # trials have a warm-up and a decay, and only their last quarter is scored
    runs: dict[int, Run] = Factory(dict)

    def __getitem__(self, index: int) -> Outcome:
        return self.judge(index, self.by_monitor)

    @property
    def outcomes(self) -> dict[int, Outcome]:
        return {index: self[index] for index in sorted(self.runs)}

    @property
    def best(self) -> int:
        return max(sorted(self.runs), key=lambda index: self[index].gain)

    @property
    def learned(self) -> bool:
        return any(outcome.is_clear for outcome in self.outcomes.values())

    def harmless(self, slack: float = 0.0) -> int:
        """Return the index of the highest rate that left the loss no worse, or else of the lowest that was tried."""
        indices = [index for index, outcome in self.outcomes.items() if outcome.gain >= -max(slack, outcome.error)]
        return max(indices, default=min(self.runs))

    @property
    def noise(self) -> float:
        return spread(finite(self.untrained.losses))

    @property
    def has_monitor(self) -> bool:
        return self.untrained.validation is not None

    @property
    def start(self) -> float | None:
        """The score of the untrained model."""
        validation = self.untrained.validation
        known = finite(self.untrained.losses if validation is None else [validation])
        if not known:
            return None
        return -fmean(known) if self.plan.maximize else fmean(known)

    @property
    def unit(self) -> float:
        """What counts as a large change of this loss. The loss's own size cannot say, as its zero is arbitrary."""
        return max([self.noise, *(self.fall(run.losses) for run in self.runs.values())])

    def clip(self, index: int) -> int:
        bottom, top = self._ends()
        return min(max(index, bottom), top)

    def rate(self, index: int) -> float:
        low, high = bounds(self.plan)
        bottom, top = self._ends()
        if index <= bottom:
            return low
        return high if index >= top else 10 ** (index / PER_DECADE)

    def rates(self, index: int) -> list[float]:
        shape = rise_and_fall(self.steps) if self.cools_down else [1.0] * self.steps
        return [self.rate(index) * factor for factor in shape]

    def fall(self, losses: Sequence[float]) -> float:
        """Return how far these losses lie below the untrained ones, on average over the scored part of a trial."""
        pairs = self._scored(losses)
        return fmean(before - after for before, after in pairs) if pairs else -math.inf

    def is_lost(self, losses: Sequence[float]) -> bool:
        return broke_down(losses) or self._soared(losses)

    def judge(self, index: int, by_monitor: bool) -> Outcome:
        run, rate = self.runs[index], self.rate(index)
        diverged = RateTrial(rate, self.steps, math.inf, True)
        pairs = self._pairs(run.losses)
        if self._soared(run.losses) and math.isfinite(pairs[-1][1]):
            return Outcome(diverged)
        if run.validation == math.inf or (pairs and math.isinf(pairs[-1][1])):
            return Outcome(diverged, finite=False)
        pairs = self._scored(run.losses)
        reference = self.untrained.validation
        if by_monitor and run.validation is not None and reference is not None and math.isfinite(reference):
            pairs = [(reference, run.validation)]
        if not pairs:
            return Outcome(diverged, finite=False)
        gains = [before - after for before, after in pairs]
        rounding = ROUNDING * max(abs(before) for before, _ in pairs)
        error = spread(gains) / math.sqrt(len(gains))
        effect = fmean(map(abs, gains))
        score = fmean(after for _, after in pairs)
        if by_monitor and self.plan.maximize:
            score = -score
        trial = RateTrial(rate, len(run.losses), score, False)
        return Outcome(trial, fmean(gains), max(error, rounding), effect if effect > rounding else 0.0)

    def _pairs(self, losses: Sequence[float]) -> list[tuple[float, float]]:
        """Pair each untrained loss with the trial's. A batch that is bad at rate zero too is left out."""
        known = self.untrained.losses
        usual = fmean(finite(known)) if finite(known) and not broke_down(known) else math.nan
        pairs = zip((*known, *[usual] * (len(losses) - len(known))), losses, strict=False)
        return [(before, after) for before, after in pairs if math.isfinite(before) and not math.isnan(after)]

    def _scored(self, losses: Sequence[float]) -> list[tuple[float, float]]:
        pairs = [pair for pair in self._pairs(losses) if math.isfinite(pair[1])]
        return pairs[len(pairs) * 3 // 4 if self.cools_down else len(pairs) // 2 :]

    def _soared(self, losses: Sequence[float]) -> bool:
        # Good rates often spike in their first steps, so only the scored half can convict one.
        threshold = self.plan.early_stop_threshold
        if threshold is None or len(losses) < self.steps // 2 + PATIENCE:
            return False
        recent = self._pairs(losses)[-PATIENCE:]
        if len(recent) < PATIENCE or any(after <= before for before, after in recent):
            return False
        unit = self.unit
        return all(after - before > threshold * max(unit, ROUNDING * abs(before)) for before, after in recent)

    def _ends(self) -> tuple[int, int]:
        low, high = bounds(self.plan)
        return index_of(low), max(index_of(high), index_of(low) + (high > low))


def rise_and_fall(steps: int) -> list[float]:
    """The factors of a short warm-up, a level stretch and a linear decay."""
    return [min(1.0, (step + 1) / (_RISE * steps), (steps - step) / (_DECAY * steps)) for step in range(steps)]


def broke_down(losses: Sequence[float]) -> bool:
    """Whether the loss has stopped being finite, as opposed to meeting a bad batch."""
    recent = [loss for loss in losses if not math.isnan(loss)][-PATIENCE:]
    return len(recent) == PATIENCE and all(map(math.isinf, recent))


def bounds(plan: Plan) -> tuple[float, float]:
    low = plan.min_lr or min(_LIMITS[0], plan.max_lr or math.inf)
    return low, plan.max_lr or max(_LIMITS[1], low)


def within(plan: Plan, rate: float) -> float:
    low, high = bounds(plan)
    return min(max(rate, low), high)


def index_of(rate: float) -> int:
    return round(PER_DECADE * math.log10(rate))
