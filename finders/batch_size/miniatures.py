"""Shortened runs at a size and a rate, which the efficient search is handed."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from finders.batch_size.efficient import Outcome
from finders.common.curves import QualityTrial  # older pickles and snapshots name it by this module
from finders.common.finder import Call
from finders.common.losses import early_and_late
from finders.learning_rate.apply import move_live_rate
from finders.learning_rate.options import RATE_DEFAULTS, RateOptions
from finders.learning_rate.runner import RateRunner
from finders.trial.judge import judge_of
from finders.trial.one_shots import Replays
from finders.trial.player import RunTrial, Settings, losses_of
from finders.trial.runs import OverBudget, Runs
from finders.trial.session import Adapt, Session
from finders.trial.steps import Trial
from snapshot.interface import Loader
from snapshot.live.attribute import Attribute
from snapshot.live.length import RunLength
from snapshot.live.resizing import use_resized
from snapshot.live.schedules import follow_new_end


class Miniatures:
    """Trains shortened runs of the user's job, each at a batch size and a learning rate.

    Attributes:
        size: The batch size to start from. Validation keeps it in every trial, so that its values compare.
        own_rate: The learning rate to start from: the one that the run would have without a search.
        rate_options: The call's arguments for `lr_find`, or their defaults.
        rate_runner: Knows how a rate reaches the optimizers, and makes the result for one. It trains nothing here.
        shortened_runs: Plans and trains the trials, and holds their judge and their budget.
        next_size: `next_size(size, factor)` is the allowed size that goes furthest towards `size * factor`, or None.
        fits: `fits(size)` is whether that size fits in memory.
    """

    def __init__(
        self,
        session: Session,
        attribute: Attribute,
        size: int,
        call: Call,
        next_size: Callable[[int, float], int | None],
        fits: Callable[[int], bool],
    ) -> None:
        self._session, self._attribute, self.size = session, attribute, size
        self._budget = call.aims.budget
        self.next_size, self.fits = next_size, fits
        self._replays: dict[int, Replays] = {}
        self._lengths: dict[int, RunLength] = {}
        self._trials: dict[Outcome, RunTrial] = {}
        self.rate_options = options = call.options_of(RateOptions) or RATE_DEFAULTS
        self.rate_runner = RateRunner(session, options, functools.partial(self._trial_at, size))
        self.own_rate = self.rate_runner.route.current
        aims = call.aims if call.aims.monitor or not options.monitor else options
        judge = judge_of(session.trainer, aims.monitor, aims.maximize)
        self.shortened_runs = Runs(session, self._started, judge, {"size": size, "rate": self.own_rate})

    def measure_run(self) -> None:
        runs = self.shortened_runs
        runs.measure_run(self._budget)
        self._lengths[self.size] = runs.own_length
        self.start = runs.judge.as_loss(runs.start)
        self.has_monitor = runs.judge.monitor is not None
        self.first_loss = runs.first_loss
        self.reached = math.inf if runs.followed is None else runs.judge.as_loss(runs.followed.score)

    def run(self, size: int, rate: float, share: float) -> Outcome:
        if not self.can_afford(size, share, 1):
            raise OverBudget
        self._session.rate_on_trial = rate
        trial = self.shortened_runs.shortened({"size": size, "rate": rate}, share, self._length(size))
        self._session.rate_on_trial = 0.0
        loss = self.shortened_runs.judge.as_loss(trial.score)
        if self._is_a_sum(trial, size / self.size):
            loss *= self.size / size
        outcome = Outcome(size, rate, share, loss, *early_and_late(() if trial.diverged else losses_of(trial)))
        self._trials[outcome] = trial
        return outcome

    def as_trial(self, outcome: Outcome, shortfall: float, role: str) -> QualityTrial:
        trial, score = self._trials[outcome], self.shortened_runs.judge.as_loss(outcome.loss)
        scale = score / trial.score if trial.score and not trial.diverged else 1.0  # of a loss that is a sum
        curve = tuple((step, value * scale) for step, value in trial.curve)
        size = outcome.size
        return QualityTrial(size, outcome.rate, trial.steps, score, shortfall, size, outcome.share, curve, role)

    def can_afford(self, size: int, share: float, trials: int) -> bool:
        samples_ratio = self.steps(size) * size / (self.shortened_runs.steps * self.size)
        return self.shortened_runs.can_afford(trials * self.shortened_runs.cost(share, samples_ratio))

    def steps(self, size: int) -> int:
        """Return the optimizer steps that the whole run has at this size."""
        return self.shortened_runs.steps_of(self._length(size))

    def _length(self, size: int) -> RunLength:
        if size not in self._lengths:
            self._lengths[size] = self.shortened_runs.length({"size": size, "rate": self.own_rate})
        return self._lengths[size]

    def _is_a_sum(self, trial: RunTrial, ratio: float) -> bool:
        """Whether trials are judged by a training loss that grows with the batch, as its first value shows."""
        if self.has_monitor or ratio == 1 or not trial.steps:
            return False
        return abs(losses_of(trial)[0] - ratio * self.start) < abs(losses_of(trial)[0] - self.start) / 2

    @contextmanager
    def _started(self, settings: Settings, adapt: Adapt, seed: int | None) -> Iterator[Trial]:
        size, rate, route = settings["size"], settings["rate"], self.rate_runner.route
        answer = None
        if not route.reconfigures and rate != self.own_rate:
            answer = self.rate_runner.answer(rate, "", to_apply=True)
        with self._trial_at(size, adapt, seed) as trial:
            trial.around_validation = functools.partial(self._at_own_size, size)
            with self._at_own_size(size):
                trial.loaders("val")
            if route.reconfigures and route.attribute is not None:
                route.attribute.write(rate, in_trial=True)
            trial.start_fit(new_optimizers=route.reconfigures, plays_schedules=True)
            if answer is not None:
                move_live_rate(self._session.request, answer)
            if size in self._lengths and not route.reconfigures:  # as applying the size would
                follow_new_end(trial.trainer, {"step": self.shortened_runs.steps}, {"step": self.steps(size)})
            yield trial

    @contextmanager
    def _trial_at(self, size: int, adapt: Adapt | None = None, seed: int | None = None) -> Iterator[Trial]:
        session = self._session
        replays = self._replays.setdefault(size, Replays(session.is_one_shot))

        def adapted(stage: str, number: int, loader: Loader) -> Loader:
            replayed = (replays if stage == "train" else self._replays[self.size])(stage, number, loader)
            return replayed if adapt is None else adapt(stage, number, replayed)

        session.on_trial = {self._attribute.name: size}
        with session.trial(adapted, functools.partial(self._attribute.write, size, in_trial=True), seed) as trial:
            use_resized(session.trainer, {"train": session.request.sources["train"]}, size)
            yield trial

    @contextmanager
    def _at_own_size(self, size: int) -> Iterator[None]:
        self._attribute.write(self.size, in_trial=True)
        yield
        self._attribute.write(size, in_trial=True)
