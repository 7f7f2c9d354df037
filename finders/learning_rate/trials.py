"""Trials from one state on the same batches, so that the batches' noise cancels, and how each of them is scored."""

import itertools
import math
from collections.abc import Callable, Sequence
from statistics import fmean

from attrs import Factory, define, frozen

from finders.results import finite

USUAL_RATE = 1e-3  # within a few decades of the best rate for the common optimizers
NEVER_FINITE = "The loss is not finite even before any update. Check the data and the loss function."
NO_LOSS = "None of {steps} training steps returned a loss. Return it from `training_step`, or use `manual_backward`."

# Short runs favour high rates (Wu et al., 2018): the best rate falls as a small power of the length. It falls faster if
# the trials were still dropping steeply, since a high rate then won only by getting further in the time.
_HORIZON_POWER = 0.2
_STEEP_POWER = 0.125  # more, where half or more of the gain came in the trial's second half
_DECAY_BONUS = 2.0  # a linear or cosine schedule averages half its peak

Stop = Callable[[Sequence[float]], bool]  # is shown the losses so far after each step. True ends the run


@frozen
class TrialLosses:
    """One stretch of training from the saved state.

    `losses` has one entry per optimizer step, measured before that step's update: `math.inf` where the loss was NaN or
    infinite, `math.nan` where the step returned none. `validation` is the loss on validation data after the run. It is
    set only when the user asked to judge on it, and then it is the score.
    """

    losses: tuple[float, ...]
    validation: float | None = None


Train = Callable[[Sequence[float], Stop], TrialLosses]
"""Rewinds to the same state, batches and dropout masks, then takes one optimizer step per rate. A rate may be 0."""


@frozen
class Plan:
    """The user's limits on a search, and what is known of the run that the rate is for."""

    min_lr: float | None
    max_lr: float | None
    num_training: int
    mode: str  # the sweep's spacing: "exponential" or "linear"
    early_stop_threshold: float | None
    planned_steps: int  # optimizer steps left in the real run
    decays: bool = False  # the real run has a scheduler, whose peak rate the trials hold constant
    # How much further the optimizer moves for each step of the real run than for each of a trial of so many steps.
    step_growth: Callable[[int], float] = lambda steps: 1.0
    maximize: bool = False  # the monitor is a score, which `TrialLosses.validation` holds negated
    first_rate: float = USUAL_RATE
    own_rate: float = math.inf  # the user's, if the run has one
    makes_its_data: bool = False  # the model does, as a policy does in a rollout

    @property
    def bounds(self) -> tuple[float, float]:
        low = self.min_lr or min(_LIMITS[0], self.max_lr or math.inf)
        return low, self.max_lr or max(_LIMITS[1], low)

    def within(self, rate: float) -> float:
        return min(max(rate, self.bounds[0]), self.bounds[1])

    def for_the_run(self, steps: int, steepness: float = 0.0) -> float:
        """The factor, at most 1, that turns the best rate for `steps` steps into the best for the planned run."""
        horizon = (steps / self.planned_steps) ** (_HORIZON_POWER + _STEEP_POWER * steepness)
        return min(1.0, horizon * (_DECAY_BONUS if self.decays else 1.0) / self.step_growth(steps))


@frozen
class RateTrial:
    """One run at one rate. Lower scores are better, and compare only between trials of equal `steps`."""

    rate: float
    steps: int
    score: float
    diverged: bool


ROUNDING = 4 * 2.0**-23  # losses are float32, so a few units in the last place are not evidence
PATIENCE = 3  # one or two bad losses in a row may be bad batches, or a spike that heals
PER_DECADE = 3  # the rates that train well span a factor of three or more, so one trial lands among them
SIGMAS = 3.0  # more than the usual two, as the best of several trials is tested and their steps are correlated
_WIDEST_ERROR = 10.0  # in units of the loss. A ruined model scores wildly, and that must not pass for noise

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
    untrained: TrialLosses  # beyond its end, its mean stands in
    steps: int
    by_monitor: bool = False
    cools_down: bool = False  # trials have a warm-up and a decay, and only their last quarter is scored
    runs: dict[int, TrialLosses] = Factory(dict)

    def __getitem__(self, index: int) -> Outcome:
        return self.outcome(index, self.by_monitor)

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
        """Return the index of the highest rate below the first that did harm, or else of the lowest that was tried.

        A network that a yet higher rate has wiped out guesses the targets' mean, and so may seem unharmed.
        """
        outcomes = self.outcomes
        rising = itertools.takewhile(lambda each: outcomes[each].gain >= -max(slack, outcomes[each].error), outcomes)
        return max(rising, default=min(self.runs))

    @property
    def noise(self) -> float:
        return _spread(finite(self.untrained.losses))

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

    @property
    def span(self) -> str:
        return f"from {self.rate(min(self.runs)):.3g} to {self.rate(max(self.runs)):.3g}"

    def clip(self, index: int) -> int:
        bottom, top = self._ends()
        return min(max(index, bottom), top)

    def rate(self, index: int) -> float:
        low, high = self.plan.bounds
        bottom, top = self._ends()
        if index <= bottom:
            return low
        return high if index >= top else 10 ** (index / PER_DECADE)

    def rates(self, index: int) -> list[float]:
        """The rate of each step. One that cools down has a short warm-up, a level stretch and a linear decay."""
        rate, steps = self.rate(index), self.steps
        if not self.cools_down:
            return [rate] * steps
        return [
            rate * min(1.0, (step + 1) / (_RISE * steps), (steps - step) / (_DECAY * steps)) for step in range(steps)
        ]

    def fall(self, losses: Sequence[float]) -> float:
        """Return how far these losses lie below the untrained ones, on average over the scored part of a trial."""
        pairs = self._scored(losses)
        return fmean(before - after for before, after in pairs) if pairs else -math.inf

    def is_lost(self, losses: Sequence[float]) -> bool:
        return broke_down(losses) or self._soared(losses)

    def outcome(self, index: int, by_monitor: bool) -> Outcome:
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
        error = min(_spread(gains) / math.sqrt(len(gains)), _WIDEST_ERROR * self.unit)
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
        low, high = self.plan.bounds
        return index_of(low), max(index_of(high), index_of(low) + (high > low))


def _spread(values: Sequence[float]) -> float:
    """The sample standard deviation, by `hypot`, which does not overflow on a loss that has blown up."""
    if len(values) < 2:
        return 0.0
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def broke_down(losses: Sequence[float]) -> bool:
    """Whether the loss has stopped being finite, as opposed to meeting a bad batch."""
    recent = [loss for loss in losses if not math.isnan(loss)][-PATIENCE:]
    return len(recent) == PATIENCE and all(map(math.isinf, recent))


def index_of(rate: float) -> int:
    return round(PER_DECADE * math.log10(rate))
