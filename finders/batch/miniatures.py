"""Shortened runs at a size and a rate: the bench that the efficient search is handed."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from finders.batch.efficient import Outcome
from finders.common.attribute import Attribute
from finders.common.curves import QualityTrial  # older pickles and snapshots name it by this module
from finders.common.finder import Call
from finders.common.losses import early_and_late
from finders.live.resizing import use_resized
from finders.live.schedules import follow_new_end
from finders.lr.apply import move_live_rate
from finders.lr.options import RATE_DEFAULTS, RateOptions
from finders.lr.runner import RateRunner
from finders.trial.judge import judge_of
from finders.trial.length import RunLength
from finders.trial.one_shots import Replays
from finders.trial.player import RunTrial, Settings, losses_of
from finders.trial.runs import OverBudget, Runs
from finders.trial.session import Adapt, Session
from finders.trial.steps import Trial
from snapshot.interface import Loader


class Miniatures:
    """`size` is the one to start from. Validation keeps that size in every trial, so that its values compare.

    `next_size(size, factor)` is the allowed size that goes furthest towards `size * factor`, if there is another.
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
        self._session, self._attribute, self.size, self._budget = session, attribute, size, call.aims.budget
        self.next_size, self.fits = next_size, fits
        self._replays: dict[int, Replays] = {}
        self._lengths: dict[int, RunLength] = {}
        self._trials: dict[Outcome, RunTrial] = {}
        self.rate_options = rates = call.options_of(RateOptions) or RATE_DEFAULTS
        self.rates = RateRunner(session, rates, functools.partial(self._trial_at, size))
        self.rate = self.rates.route.current
        aims = call.aims if call.aims.monitor or not rates.monitor else rates
        judge = judge_of(session.trainer, aims.monitor, aims.maximize)
        self.runs = Runs(session, self._started, judge, {"size": size, "rate": self.rate})

    def size_up(self) -> None:
        runs = self.runs
        runs.size_up(self._budget)
        self._lengths[self.size] = runs.own_length
        self.start, self.has_monitor = runs.judge.as_loss(runs.start), runs.judge.monitor is not None
        self.first_loss = runs.first_loss
        self.reached = math.inf if runs.followed is None else runs.judge.as_loss(runs.followed.score)

    def run(self, size: int, rate: float, share: float) -> Outcome:
        if not self.can_afford(size, share, 1):
            raise OverBudget
        self._session.rate_on_trial = rate
        trial = self.runs.shortened({"size": size, "rate": rate}, share, self._length(size))
        self._session.rate_on_trial = 0.0
        loss = self.runs.judge.as_loss(trial.score)
        if self._is_a_sum(trial, size / self.size):
            loss *= self.size / size
        outcome = Outcome(size, rate, share, loss, *early_and_late(() if trial.diverged else losses_of(trial)))
        self._trials[outcome] = trial
        return outcome

    def as_trial(self, outcome: Outcome, shortfall: float, role: str) -> QualityTrial:
        trial, score = self._trials[outcome], self.runs.judge.as_loss(outcome.loss)
        scale = score / trial.score if trial.score and not trial.diverged else 1.0  # of a loss that is a sum
        curve = tuple((step, value * scale) for step, value in trial.curve)
        size = outcome.size
        return QualityTrial(size, outcome.rate, trial.steps, score, shortfall, size, outcome.share, curve, role)

    def can_afford(self, size: int, share: float, trials: int) -> bool:
        samples_ratio = self.steps(size) * size / (self.runs.steps * self.size)
        return self.runs.can_afford(trials * self.runs.cost(share, samples_ratio))

    def steps(self, size: int) -> int:
        """Of the whole run."""
        return self.runs.steps_of(self._length(size))

    def _length(self, size: int) -> RunLength:
        if size not in self._lengths:
            self._lengths[size] = self.runs.length({"size": size, "rate": self.rate})
        return self._lengths[size]

    def _is_a_sum(self, trial: RunTrial, ratio: float) -> bool:
        """Whether the training loss judges, and grows with the batch. The first one, before any update, tells."""
        if self.has_monitor or ratio == 1 or not trial.steps:
            return False
        return abs(losses_of(trial)[0] - ratio * self.start) < abs(losses_of(trial)[0] - self.start) / 2

    @contextmanager
    def _started(self, settings: Settings, adapt: Adapt, seed: int | None) -> Iterator[Trial]:
        size, rate, route = settings["size"], settings["rate"], self.rates.route
        answer = None if route.reconfigures or rate == self.rate else self.rates.answer(rate, "", to_apply=True)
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
                follow_new_end(trial.trainer, {"step": self.runs.steps}, {"step": self.steps(size)})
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
