"""The one way to try settings: from the captured state, run a share of the real run, and get its curve and score.

This file works out how long such a trial is, and what it costs. `player.py` plays it.
"""

import itertools
import math
import time

import attrs

from finders.trial import loops
from finders.trial.judge import Judge
from finders.trial.player import Player, RunTrial, Settings, Shortening, Started, as_it_is, losses_of
from finders.trial.progress import as_a_clock
from finders.trial.session import Session
from finders.trial.steps import Trial
from snapshot import UsageError
from snapshot.live.length import RunLength
from snapshot.live.run_state import logger_for

FEWEST_STEPS = 4  # of a shortened run
_MOST_RUNS, _MOST_STEPS = 2.0, 10_000  # that a search may spend, unless it is given a budget
_VALIDATED = 1 / 3  # what a validated sample costs, beside one that is trained on
_VALIDATING = 0.15  # what a shortened run's validations may cost, beside its training
_FEWEST_VALIDATED = 512  # samples. All trials have the same ones, which cancels most of their noise
_MOST_CHECKS = 8  # validations in a shortened run
_LEVEL = 0.1  # of a curve's whole fall: with less in its second half, it has levelled off
_MOST_COUNTED = 4096  # batches of a loader that has no length


class OverBudget(Exception):
    """The next trial would cost more than is left."""


class Runs:
    """Tries settings within a budget, counted in runs with the user's settings, `own`.

    All ranks must make each call, and `measure_run` comes first.
    """

    def __init__(self, session: Session, started: Started, judge: Judge, own: Settings) -> None:
        self._session, self._started, self._own = session, started, own
        self.player = Player(session, started, judge)
        self.steps = 0  # of the run with the user's settings
        self.followed: RunTrial | None = None  # the start of that run, where its length has been measured
        self.budget = math.inf
        self.start = self.first_loss = math.nan  # the score and the training loss before any update

    @property
    def judge(self) -> Judge:
        return self.player.judge

    @property
    def samples(self) -> float:
        """The samples that the whole run trains on."""
        return self.steps * self._samples_a_step

    @property
    def has_an_end(self) -> bool:
        return self.own_length.cap < math.inf or self.own_length.patience is not None

    def measure_run(self, budget: float | None) -> None:
        """Find the run's length, what a step and a validation cost, and whether the monitor is logged."""
        self.own_length = self.length(self._own)
        self.steps = self.own_length.steps
        one_step = Shortening(share=0, steps=1, stride=1, epoch=math.inf, checks=[0], most_validated=_FEWEST_VALIDATED)
        first = self.player.shortened(self._own, one_step)
        if not first.steps:
            raise UsageError("The training loader gives no batches, so there is nothing to search on.")
        self.first_loss = losses_of(first)[0]
        self.start = first.curve[0][1] if first.curve else self.first_loss
        sizes = self.player.samples_a_step, self.player.samples_a_validation if self._validates else 0.0
        self._samples_a_step, self._samples_a_validation = max(self._session.ranks.gather(sizes))
        if self.own_length.patience is not None and self.judge.monitor is not None and self.steps < self.own_length.cap:
            self.steps = self._steps_until_stopped(budget)
        self.budget = budget or _usual_budget(self.steps)

    def length(self, settings: Settings) -> RunLength:
        with self._started(settings, as_it_is, None) as trial:
            length = self._session.run_length(trial)
            if length.epoch == math.inf and (length.most_steps == math.inf or length.epochs < math.inf):
                length = attrs.evolve(length, epoch=self._counted_epoch(trial))
        return length

    def steps_of(self, length: RunLength) -> int:
        """The steps of a run of this length. With no limit, it is taken to need as many epochs as the user's."""
        if self.steps >= self.own_length.cap and length.cap < math.inf:
            return int(length.cap)
        ratio = length.epoch / self.own_length.epoch if max(length.epoch, self.own_length.epoch) < math.inf else 1.0
        return round(min(length.cap, max(1, self.steps * ratio)))

    def shortened(self, settings: Settings, share: float, length: RunLength, seed: int | None = None) -> RunTrial:
        """Try the settings on a share of the run. `length` is that of the whole run with these settings."""
        total, count = self.steps_of(length), self._checks(share)
        steps = min(total, max(FEWEST_STEPS, round(share * total)))
        checks = {math.ceil(steps * number / count) for number in range(1, count + 1)}
        plan = Shortening(share, steps, total / steps, length.epoch, checks, self._most_validated(share))
        return self.player.shortened(settings, plan, seed)

    def announce(self, plan: str, cost: float, samples_a_second: float = math.inf) -> float:
        """Say what a search is about to cost, and return the seconds."""
        session, spent = self._session, self.spent()
        cost = max(0.0, min(cost, self.budget - spent))
        seconds = cost * self.samples / samples_a_second
        session.progress.begin("trials", cost * self.samples)
        if session.trainer.is_global_zero and cost:
            time_left = f" ({as_a_clock(seconds)})" if seconds else ""
            logger_for(session.trainer).info(
                "%s",
                f"{plan}. {'More' if self.judge.maximize else 'Less'} is better. A run is {self.steps:,} steps. "
                f"Expect this to cost about {spent + cost:.2g} runs{time_left}, "
                f"and at most {self.budget:.3g}.",
            )
        return seconds

    def can_afford(self, cost: float) -> bool:
        return self.spent() + cost <= self.budget * (1 + 1e-9)

    def spent(self) -> float:
        """What all trials of the session have cost so far, in runs."""
        session = self._session
        return max(session.ranks.gather(session.trained + _VALIDATED * session.validated)) / self._cost_of_the_run()

    def cost(self, share: float, samples_ratio: float = 1.0) -> float:
        """What one trial costs, in runs. `samples_ratio` is for settings with which the run trains on more."""
        trained = min(self.steps, max(FEWEST_STEPS, share * self.steps)) * self._samples_a_step * samples_ratio
        validated = self._checks(share) * min(self._samples_a_validation, self._most_validated(share))
        return (trained + _VALIDATED * validated) / self._cost_of_the_run()

    @property
    def _validates(self) -> bool:
        return self.judge.monitor is not None or self._session.like_a_fit

    def _cost_of_the_run(self) -> float:
        validations = max(1.0, self.steps / self.own_length.between_validations)
        return self.samples + _VALIDATED * validations * self._samples_a_validation

    def _affordable_validation(self, share: float) -> float:
        """The samples that all validations of one trial may take together."""
        return _VALIDATING / _VALIDATED * share * self.samples

    def _most_validated(self, share: float) -> float:
        return max(_FEWEST_VALIDATED, self._affordable_validation(share) / 2)

    def _checks(self, share: float) -> int:
        """How often a trial validates: as often as is cheap, or twice if the run itself does so in that time."""
        samples = min(self._samples_a_validation, self._most_validated(share))
        cheap = self._affordable_validation(share) / max(1.0, samples)
        usual = min(2.0, share * self.steps / self.own_length.between_validations)
        return max(1, round(min(_MOST_CHECKS, max(cheap, usual))))

    def _steps_until_stopped(self, budget: float | None) -> int:
        """Follow the real run until its curve has turned or levelled off, or has cost a third of the budget."""
        length, every = self.own_length, self.own_length.between_validations

        def is_affordable(validations: int) -> bool:
            steps = length.if_best_after(2 * validations)
            runs = _usual_budget(steps) if budget is None else min(budget, max(1.0, _usual_budget(steps)))
            return validations * every <= min(length.cap, steps * runs / 3)

        if every == math.inf or not is_affordable(2):
            return self.steps
        checks = [int(every) * count for count in itertools.takewhile(is_affordable, itertools.count(1))]
        plan = Shortening(0, checks[-1], 1, length.epoch, checks, self._most_validated(every / self.steps))
        trial = self.player.shortened(self._own, plan, is_enough=self._has_levelled_off)
        if trial.diverged:
            return self.steps
        self.followed = trial
        losses = [self.judge.as_loss(value) for _, value in trial.curve]
        best = losses.index(min(losses)) + 1
        return round(length.if_best_after(best if _has_turned(losses) else 2 * len(losses)))

    def _has_levelled_off(self, values: list[float]) -> bool:
        if len(values) < 2:
            return False
        start, *losses = map(self.judge.as_loss, (self.start, *values))
        late_fall = min(losses[: len(losses) // 2]) - min(losses)
        return _has_turned(losses) or late_fall < _LEVEL * (start - min(losses))

    def _counted_epoch(self, trial: Trial) -> float:
        """The steps of an epoch, by going through a loader that has no length. Counting stops at a limit."""
        session = self._session
        if any(map(session.is_one_shot, trial.loaders("train"))):
            return math.inf
        batches, began = 0, time.monotonic()
        for batches, _ in enumerate(loops.training_data(session.trainer), 1):
            if batches >= _MOST_COUNTED or time.monotonic() - began > min(30, session.deadline.seconds_left / 4):
                break
        return max(1, math.ceil(min(session.ranks.gather(batches)) / session.trainer.accumulate_grad_batches))


def _usual_budget(steps: float) -> float:
    return min(_MOST_RUNS, _MOST_STEPS / steps)


def _has_turned(losses: list[float]) -> bool:
    return losses.index(min(losses)) < len(losses) - 2
