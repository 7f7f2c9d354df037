"""The default rule: trials from one state on the same batches, so that the batches' noise cancels.

Coarse trials, short and a decade apart, find where training starts to work. Longer trials climb from there to the best
rate. The first of them goes on until its loss has clearly fallen, and so sets the length of the others. The verdict
then turns their best rate into one for the run. All of it is pure: it is handed the function that trains.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from statistics import fmean

from attrs import Factory, define, frozen

from finders.results import SearchError, early_and_late, finite

USUAL_RATE = 1e-3  # within a few decades of the best rate for the common optimizers
NEVER_FINITE = "The loss is not finite even before any update. Check the data and the loss function."
NO_LOSS = "None of {steps} training steps returned a loss. Return it from `training_step`, or use `manual_backward`."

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


ROUNDING = 4 * 2.0**-23  # losses are float32, so a few units in the last place are not evidence
PATIENCE = 3  # one or two bad losses in a row may be bad batches, or a spike that heals
_PER_DECADE = 3  # the rates that train well span a factor of three or more, so one trial lands among them
_SIGMAS = 3.0  # more than the usual two, as the best of several trials is tested and their steps are correlated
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
        return self.gain > _SIGMAS * self.error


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

    def clip(self, index: int) -> int:
        bottom, top = self._ends()
        return min(max(index, bottom), top)

    def rate(self, index: int) -> float:
        low, high = self.plan.bounds
        bottom, top = self._ends()
        if index <= bottom:
            return low
        return high if index >= top else 10 ** (index / _PER_DECADE)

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
        return _index_of(low), max(_index_of(high), _index_of(low) + (high > low))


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


def _index_of(rate: float) -> int:
    return round(_PER_DECADE * math.log10(rate))


_COARSE_SHARE = 0.1  # of num_training: a decade changes the loss so much that ten steps show it
_TRIAL_SHARE = 0.5  # of num_training: momentum needs some tens of steps to show that a rate is too high
_RUN_SHARE = 0.1  # of the run, for each of three or four trials, so that the search costs less than half of it
_SHORTEST_TRIAL = 8  # steps, however short the run
_EXTENSIONS = (1.0, 1.6, 2.4)  # the lengths at which the first trial may end, as multiples of the usual one
_FEWEST_LOSSES = 4  # the first precedes any update, and an error estimate needs two in the scored half
_MOST_TRIALS = 8  # over two decades, which is further than the coarse trials are ever wrong by
_USUAL_COARSE, _USUAL_TRIALS = 5, 4  # for the estimate of the time left
_PLAIN = 3.0  # times the noise between batches: learning just the mean of the targets gains less than this


class RateSearch:
    """The search by trials. `run` gathers evidence, and `verdict` reads what there is, even if it was stopped."""

    def __init__(self, train: Train, plan: Plan, on_phase: Callable[[str, int], None] = lambda *_: None) -> None:
        """`on_phase` is told each phase's name, and about how many steps are left."""
        self._train, self._plan, self._on_phase = train, plan, on_phase
        short, self._usual = _lengths(plan)
        self._coarse = Round(plan, TrialLosses(()), short)
        self._trials = Round(plan, TrialLosses(()), self._usual)

    def run(self) -> None:
        """Run the coarse trials, and then the longer ones. Raise `SearchError` if no rate can be chosen."""
        coarse, trials = self._coarse, self._trials
        self._on_phase("coarse trials", _USUAL_COARSE * coarse.steps + _USUAL_TRIALS * trials.steps)
        self._meet_the_loss()
        self._walk_by_decades()
        # The training loss judges these trials if it responds, as a score hardly moves in a few steps.
        if coarse.has_monitor and not any(each.effect and each.finite for each in coarse.outcomes.values()):
            coarse.by_monitor = True
            self._walk_by_decades()
        _check_response(coarse)
        start = self._most_promising()
        trials.untrained, trials.by_monitor = coarse.untrained, coarse.has_monitor
        self._on_phase("trials", _USUAL_TRIALS * trials.steps)
        self._climb(start)
        _check_monitor(trials)

    def verdict(self) -> Verdict | None:
        """Return the rate that the trials so far point to, or None until a rate has been tried."""
        return _verdict_from(self._coarse, self._trials) if self._coarse.runs or self._trials.runs else None

    def _meet_the_loss(self) -> None:
        coarse = self._coarse

        def has_enough(losses: Sequence[float]) -> bool:
            return broke_down(losses) or (len(losses) >= coarse.steps and len(finite(losses)) >= _FEWEST_LOSSES)

        untrained = self._train([0.0] * self._usual, has_enough)
        if not finite(untrained.losses) and untrained.validation is None:
            is_infinite = any(map(math.isinf, untrained.losses))
            raise SearchError(NEVER_FINITE if is_infinite else NO_LOSS.format(steps=self._usual))
        coarse.untrained, coarse.steps = untrained, max(coarse.steps, len(untrained.losses))

    def _walk_by_decades(self) -> None:
        """Try rates a decade apart: up until one is too high, then down until one is too low to matter."""
        coarse = self._coarse
        first = index = coarse.clip(_index_of(self._plan.first_rate))
        while True:
            self._try(coarse, index)
            outcome, best = coarse[index], coarse[coarse.best]
            worse = outcome.trial.diverged or outcome.gain < max(best.gain, 0.0) - _SIGMAS * outcome.error
            if worse or coarse.clip(index + 1) == index:
                break
            index = coarse.clip(index + _PER_DECADE)
        # A poor score is no reason to stop here: a dead network scores alike over decades, with the good rates below.
        index = first
        while coarse[index].effect > coarse.unit / 2 and coarse.clip(index - 1) != index:
            index = coarse.clip(index - _PER_DECADE)
            self._try(coarse, index)

    def _most_promising(self) -> int:
        """Return the index to climb from: a rate that has learned well or, if none has, the highest harmless one."""
        coarse = self._coarse
        gain = coarse[coarse.best].gain
        if not gain > coarse.noise:
            return coarse.harmless(slack=coarse.noise / 2)
        # Where any rate learns the targets' mean, the gains are alike over decades, and the good rates come first.
        good = [index for index, outcome in coarse.outcomes.items() if outcome.gain >= gain / 2]
        highest = max(index for index in good if index <= good[0] + _PER_DECADE)
        return min(highest, coarse.best) if gain > _PLAIN * coarse.noise else highest

    def _climb(self, start: int) -> None:
        """Try neighbouring rates until the best has a worse one on each side."""
        trials = self._trials
        self._try_first(start)
        while self._is_too_high(trials.runs[start].losses) and trials.clip(start - 1) != start:
            start = trials.clip(start - 1)
            self._try_first(start)
            if len(trials.runs) > _MOST_TRIALS:
                break
        if self._plan.decays and trials.fall(trials.runs[start].losses) < trials.noise:
            # A small gain is hidden by the noise that the rate itself makes. The run's decay will take that away.
            trials.runs, trials.cools_down = {}, True
            self._try(trials, start)
        for _ in range(_MOST_TRIALS - 1):
            untried = [index for index in map(trials.clip, self._wanted()) if index not in trials.runs]
            if not untried:
                return
            self._try(trials, untried[0])

    def _wanted(self) -> list[int]:
        trials = self._trials
        best, lowest, highest = trials.best, min(trials.runs), max(trials.runs)
        gain, wanted = trials[best].gain, [best - 1, best + 1]
        # On a plateau every rate makes the same small gain, and only the high ones go on from there.
        if gain < _PLAIN * trials.noise and trials[highest].gain >= gain / 2 and not trials.by_monitor:
            wanted.append(highest + 1)
        if trials[lowest].trial.diverged:
            wanted.append(lowest - 1)
        return wanted

    def _try(self, among: Round, index: int) -> None:
        if index not in among.runs:
            among.runs[index] = self._train(among.rates(index), among.is_lost)

    def _try_first(self, index: int) -> None:
        """Run the trial that sets the others' length: short on plain evidence, longer on weak, every batch paired."""
        trials = self._trials
        ends = [round(self._usual * factor) for factor in _EXTENSIONS]

        def is_over(losses: Sequence[float]) -> bool:
            is_due = len(losses) in ends
            return trials.is_lost(losses) or (is_due and (self._is_too_high(losses) or self._has_fallen(losses)))

        run = self._train([trials.rate(index)] * ends[-1], is_over)
        steps = max(trials.steps, len(run.losses))
        is_plain = math.inf not in run.losses and (
            trials.is_lost(run.losses) or trials.fall(run.losses) > 2 * trials.noise
        )
        # Running statistics move even at rate zero, so a monitor compares only after equally many steps.
        if (trials.by_monitor or not is_plain) and len(trials.untrained.losses) < steps:
            trials.untrained = self._train([0.0] * steps, broke_down)
        trials.steps, trials.runs[index] = steps, run
        self._on_phase("trials", (_USUAL_TRIALS - 1) * steps)

    def _is_too_high(self, losses: Sequence[float]) -> bool:
        trials = self._trials
        if broke_down(trials.untrained.losses):
            return False
        is_worse = bool(finite(losses)) and trials.fall(losses) < -trials.noise
        return is_worse or trials.is_lost(losses) or losses[-1] == math.inf

    def _has_fallen(self, losses: Sequence[float]) -> bool:
        return not finite(losses) or self._trials.fall(losses) > _PLAIN * self._trials.noise


def _lengths(plan: Plan) -> tuple[int, int]:
    """The steps of a coarse trial, and of a trial whose evidence is plain."""
    affordable = _RUN_SHARE * plan.planned_steps
    trial = min(_TRIAL_SHARE * plan.num_training, max(_SHORTEST_TRIAL, affordable))
    coarse = max(_FEWEST_LOSSES, round(trial * _COARSE_SHARE / _TRIAL_SHARE))
    return coarse, max(2 * coarse, round(trial))


_USABLE = 0.1  # rates within this share of the best gain are too close for a short trial to rank
# Short runs favour high rates (Wu et al., 2018): the best rate falls as a small power of the length. It falls faster if
# the trials were still dropping steeply, since a high rate then won only by getting further in the time.
_HORIZON_POWER = 0.2
_STEEP_POWER = 0.125  # more, where half or more of the gain came in the trial's second half
_DECAY_BONUS = 2.0  # a linear or cosine schedule averages half its peak
_CLEARANCE = math.sqrt(10)  # half a decade below a rate in doubt: harm too slow for a trial adds up over a run
_HALF_THE_SPACING = 10 ** (-0.5 / _PER_DECADE)  # a trial also speaks for the rates a little below it
_TRAINED = 4.0  # a model counts as partly trained where its gain is this many times less than the batches differ
_RISEN = 1.5  # times the gain of the longer trials
_SOLVED, _STRETCH = 0.15, 4  # of the untrained loss, as the mean of so many steps
_FURTHER = 3.0  # the last of a loss takes longer to go than the first


def _verdict_from(coarse: Round, trials: Round) -> Verdict:
    """Choose the rate for the run. A search that was stopped before its longer trials goes by its coarse ones."""
    record = tuple(
        each.outcome(index, each.has_monitor).trial for each in (coarse, trials) for index in sorted(each.runs)
    )
    trials = trials if trials.runs else coarse
    if not any(outcome.finite for outcome in trials.outcomes.values()):
        remedy = "Lower `min_lr`, or check" if trials.plan.min_lr else "Check"
        raise SearchError(
            f"The loss is not finite at any rate {_span(trials)}. {remedy} the data and the loss function."
        )
    rate, usable, reason = _from_the_best(coarse, trials) if trials.learned else _cautious(trials)
    doubt = _doubt(trials)
    rate, bottom, top = (trials.plan.within(value) for value in (rate, *usable))
    usable = min(bottom, rate), max(top, rate)
    is_confident, reason = trials.learned and not doubt, f"{reason} {doubt}".strip()
    return Verdict(rate, record, usable, is_confident, reason, trials.start, _is_blind(coarse, trials), _enough(trials))


def _check_monitor(trials: Round) -> None:
    """Raise if the monitor gets worse wherever training works, as it would pick the rate that trains least."""
    if not trials.by_monitor:
        return
    gains = []
    for index in trials.runs:
        loss = trials.outcome(index, by_monitor=False)
        if loss.is_clear and loss.gain > trials.noise:
            gains.append(trials[index].gain)
    if gains and max(gains) < 0:
        is_score = trials.plan.maximize
        moved, better = ("fell", "lower") if is_score else ("rose", "higher")
        raise SearchError(
            f"The monitor {moved} in every trial in which the training loss clearly fell, so it would pick the rate "
            f"that trains least. If {better} is better, pass `maximize={not is_score}`. Otherwise the model is "
            "overfitting: leave `monitor` out."
        )


def _check_response(tried: Round) -> None:
    if any(outcome.effect for outcome in tried.outcomes.values()):
        return
    if broke_down(tried.untrained.losses):
        raise SearchError(
            "The loss is not finite after the first updates, even at rate zero. Check the data and the gradients."
        )
    raise SearchError(
        f"The loss responds to no rate {_span(tried)}. Check that the optimizer's parameters are not frozen or "
        "detached from the loss" + (", or raise `max_lr`." if tried.plan.max_lr else ".")
    )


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


def _span(tried: Round) -> str:
    return f"from {tried.rate(min(tried.runs)):.3g} to {tried.rate(max(tried.runs)):.3g}"
