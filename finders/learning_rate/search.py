"""The default rule: which rates to try, and for how long. It is pure: it is handed the function that trains.

Coarse trials, short and a decade apart, find where training starts to work. Longer trials climb from there to the best
rate. The first of them goes on until its loss has clearly fallen, and so sets the length of the others.
"""

import math
from collections.abc import Callable, Sequence

from finders.learning_rate.trials import (
    NEVER_FINITE,
    NO_LOSS,
    PER_DECADE,
    SIGMAS,
    Plan,
    Round,
    Train,
    TrialLosses,
    broke_down,
    index_of,
)
from finders.learning_rate.verdict import Verdict, verdict_from
from finders.results import SearchError, finite

_COARSE_SHARE = 0.1  # of num_training: a decade changes the loss so much that ten steps show it
_TRIAL_SHARE = 0.5  # of num_training: momentum needs some tens of steps to show that a rate is too high
_RUN_SHARE = 0.1  # of the run, for each of three or four trials, so that the search costs less than half of it
_SHORTEST_TRIAL = 8  # steps, however short the run
_EXTENSIONS = (1.0, 1.6, 2.4)  # the lengths at which the first trial may end, as multiples of the usual one
_FEWEST_LOSSES = 4  # the first precedes any update, and an error estimate needs two in the scored half
_LONGEST_WAIT = 6  # steps. RAdam has no estimate of the variance before its sixth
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
        if not any(each.effect for each in coarse.outcomes.values()) and self._responds_later():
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
        return verdict_from(self._coarse, self._trials) if self._coarse.runs or self._trials.runs else None

    def _meet_the_loss(self) -> None:
        coarse = self._coarse

        def has_enough(losses: Sequence[float]) -> bool:
            return broke_down(losses) or (len(losses) >= coarse.steps and len(finite(losses)) >= _FEWEST_LOSSES)

        untrained = self._train([0.0] * self._usual, has_enough)
        if not finite(untrained.losses) and untrained.validation is None:
            is_infinite = any(map(math.isinf, untrained.losses))
            raise SearchError(NEVER_FINITE if is_infinite else NO_LOSS.format(steps=self._usual))
        coarse.untrained, coarse.steps = untrained, max(coarse.steps, len(untrained.losses))

    def _responds_later(self) -> bool:
        """Lengthen the coarse trials if longer ones respond. Some optimizers only watch their first gradients."""
        coarse, index = self._coarse, self._coarse.clip(index_of(self._plan.first_rate))
        steps = _LONGEST_WAIT + coarse.steps
        longer = Round(self._plan, self._train([0.0] * steps, broke_down), steps)
        self._try(longer, index)
        if longer[index].effect:
            coarse.untrained, coarse.steps, coarse.runs = longer.untrained, steps, longer.runs
        return bool(longer[index].effect)

    def _walk_by_decades(self) -> None:
        """Try rates a decade apart: up until one is too high, then down until one is too low to matter."""
        coarse = self._coarse
        first = index = coarse.clip(index_of(self._plan.first_rate))
        while True:
            self._try(coarse, index)
            outcome, best = coarse[index], coarse[coarse.best]
            worse = outcome.trial.diverged or outcome.gain < max(best.gain, 0.0) - SIGMAS * outcome.error
            if worse or coarse.clip(index + 1) == index:
                break
            index = coarse.clip(index + PER_DECADE)
        # A poor score is no reason to stop here: a dead network scores alike over decades, with the good rates below.
        index = first
        while coarse[index].effect > coarse.unit / 2 and coarse.clip(index - 1) != index:
            index = coarse.clip(index - PER_DECADE)
            self._try(coarse, index)

    def _most_promising(self) -> int:
        """Return the index to climb from: a rate that has learned well or, if none has, the highest harmless one."""
        coarse = self._coarse
        gain = coarse[coarse.best].gain
        if not gain > coarse.noise:
            return coarse.harmless(slack=coarse.noise / 2)
        # Where any rate learns the targets' mean, the gains are alike over decades, and the good rates come first.
        good = [index for index, outcome in coarse.outcomes.items() if outcome.gain >= gain / 2]
        highest = max(index for index in good if index <= good[0] + PER_DECADE)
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
        f"The loss responds to no rate {tried.span}. Check that the optimizer's parameters are not frozen or "
        "detached from the loss" + (", or raise `max_lr`." if tried.plan.max_lr else ".")
    )
