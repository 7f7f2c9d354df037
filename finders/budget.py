"""What a search may spend, counted in runs with the user's own settings, and whether that buys whole runs."""

import math

from finders.records import RunTrial, details_of
from finders.trial.clock import steps_of_share, validations_of_share
from finders.trial.probes import Until
from finders.trial.session import Session
from finders.trial.stopping import Deadline
from snapshot.live.apply import Values
from snapshot.live.run_state import logger_for

MOST_STEPS = 10_000  # that a search may spend, unless it is given a budget
_MOST_RUNS, _RUNS_UNJUDGED = 4.0, 1.0  # likewise: where a monitor can judge whole runs, and where none can
_FEWEST_STEPS = 100  # for short trials, however short the run
_FEWEST_TO_COMPARE = 16  # steps of a shortened run that is judged by a monitor
_VALIDATED = 1 / 3  # what a validated sample costs beside one that is trained on, unless it is timed to cost far more
_SLOW_VALIDATION = 0.5  # seconds: a quicker one cannot be timed well
_FOLLOWED = 1 / 3  # of the budget or the time, for following the user's run until it stops early


class OverBudget(Exception):
    """The next trial would cost more than is left."""


class Budget:
    """Measures the user's run, and runs trials while they can be paid for. All ranks must make each call.

    Attributes:
        runs: The budget.
        steps: Those of the user's run.
        own_run: That run, once it has been run whole.
    """

    def __init__(
        self, session: Session, own: Values, runs: float | None, most_steps: int = MOST_STEPS, is_racing: bool = False
    ) -> None:
        """`runs` is the user's budget. With none, one that `is_racing` has as many runs with or without a monitor."""
        self._session, self._own, lengths = session, own, session.lengths
        self.length = lengths.measure(own)
        first = session.first_look(own)
        self._details = details = details_of(first)
        self.own_run: RunTrial | None = None
        samples_a_step = details.trained / first.steps
        weight = _VALIDATED
        if details.validation_seconds > _SLOW_VALIDATION and details.validated:
            timed = details.validation_seconds / details.validated * samples_a_step / max(details.step_seconds, 1e-9)
            weight = 2.0 ** round(math.log2(timed)) if timed > 1 else weight  # rounded, so that answers seldom vary
        costs = max(session.ranks.gather((samples_a_step, weight, details.validated)))
        self._samples_a_step, self._weight, self._validated = costs
        if self.length.patience is not None and self.can_judge_whole_runs and (runs or math.inf) >= 2:
            self._follow(math.inf if runs else _FOLLOWED * most_steps)
        self.steps = lengths.steps(self.length)
        is_judged = self.can_judge_whole_runs or is_racing
        usual = max(_MOST_RUNS if is_judged else _RUNS_UNJUDGED, 2 * is_judged + _FEWEST_STEPS / self.steps)
        self.runs = runs or min(usual if most_steps == MOST_STEPS else math.inf, most_steps / self.steps)

    @property
    def has_an_end(self) -> bool:
        return self.length.cap < math.inf or self.length.patience is not None

    @property
    def can_judge_whole_runs(self) -> bool:
        session = self._session
        is_known = self.has_an_end and session.lengths.is_counted and not session.lengths.is_over
        return is_known and session.judge.monitor is not None and not session.has_one_shots

    def whole_runs(self, spare: float = 0.0) -> int:
        """How many whole runs the budget and the time buy beside `spare` runs. The user's counts, once it has run."""
        is_measured = self.length.patience is None or self.own_run is not None
        if not (self.can_judge_whole_runs and is_measured):
            return 0
        return int(max(0.0, min(self.left(), self._runs_in_time()) - spare + 1e-9)) + (self.own_run is not None)

    @property
    def why_unverified(self) -> str:
        """Why no whole runs decide, to follow "as"."""
        if self._session.judge.monitor is None:
            return "the run logs no validation score to check it by"
        if self._session.lengths.is_over or not self.has_an_end:
            return "the run has no end ahead of it to compare scores at"
        if self._session.has_one_shots:
            return "the data can be read only once"
        if self._runs_in_time() < 2:
            return "whole runs do not fit in the time limit"
        return f"whole runs do not fit in a budget of {self.runs:.2g} runs"

    @property
    def steps_taken(self) -> int:
        return self._session.steps

    def spent(self) -> float:
        session = self._session
        return max(session.ranks.gather(session.trained + self._weight * session.validated)) / self._samples_of(1.0)

    def left(self) -> float:
        return self.runs - self.spent()

    def cost(self, share: float) -> float:
        """What a trial of this share costs."""
        return self._samples_of(share) / self._samples_of(1.0)

    def require(self, cost: float, spare: float = 0.0) -> None:
        if cost > self.left() - spare + 1e-9:
            raise OverBudget

    def to_spare_for(self, whole_runs: int) -> float:
        """What so many whole runs will cost, the user's own among them. Short of two, half is for parts."""
        if whole_runs > 1:
            return whole_runs - (self.own_run is not None)
        return 0.0 if self._session.judge.monitor is None else self.left() / 2

    def share_for_each(self, count: int) -> float:
        """The share of the run that is left for each of so many trials. 0 if a monitor could tell nothing from it."""
        left = self.left()
        share = 0.9 * min(left, self._runs_in_time(), count) / count
        while share * self.steps >= _FEWEST_TO_COMPARE and count * self.cost(share) > left:
            share *= 0.9  # a trial has a whole validation, however short it is
        return share if self._session.judge.monitor is not None and share * self.steps >= _FEWEST_TO_COMPARE else 0.0

    def shortened(self, settings: Values, share: float, seed: int | None = None, spare: float = 0.0) -> RunTrial:
        """Run a share of the run, if that leaves `spare` runs."""
        self.require(self.cost(share), spare)
        return self._session.run(settings, share, seed=seed)

    def whole(self, settings: Values, until: Until | None = None) -> RunTrial:
        """Run the whole run, as far as the budget goes. A part of one tells something only if its best is kept."""
        if settings == self._own and self.own_run is not None:
            return self.own_run
        session, left = self._session, self.left()
        if left < (0.5 if session.judge.keeps_best else 0.95):
            raise OverBudget
        length = session.lengths.of(settings)
        most = max(left, 1.0 if left >= 0.95 else 0.0) * session.lengths.steps(length)
        trial = session.run(settings, until=lambda steps, curve: steps > most or bool(until and until(steps, curve)))
        if settings == self._own and not trial.stopped:
            self.own_run = trial
        return trial

    def announce(self, plan: str) -> None:
        """Say what is about to be done, and what it may cost."""
        session, judge = self._session, self._session.judge
        session.progress.begin("trials", max(0.0, self.left()) * self.steps)
        if session.trainer.is_global_zero:
            better = "higher" if judge.maximize else "lower"
            cost = f"A run is {self.steps:,} steps, and this costs at most {self.runs:.3g} run{'s' * (self.runs != 1)}."
            logger_for(session.trainer).info("%s", f"{plan} by {judge.name}, where {better} is better. {cost}")

    def _runs_in_time(self) -> float:
        """How many runs there is time left for. The quickest step has been timed, and others take longer."""
        validations = validations_of_share(self.length, self.steps, 1.0)
        seconds = self.steps * self._details.step_seconds + validations * self._details.validation_seconds
        return min(self._session.ranks.gather(self._session.deadline.seconds_left / max(1.25 * seconds, 1e-9)))

    def _samples_of(self, share: float) -> float:
        validations = validations_of_share(self.length, self.steps, share)
        return steps_of_share(self.steps, share) * self._samples_a_step + validations * self._weight * self._validated

    def _follow(self, most_steps: float) -> None:
        """Run the user's run until EarlyStopping ends it, as only that shows its length."""
        session = self._session
        if self.length.fewest_steps > most_steps:
            return
        end = Deadline.after(_FOLLOWED * session.deadline.seconds_left)
        session.progress.begin("your run", 4 * self.length.steps)
        trial = session.run(self._own, until=lambda steps, _: steps > most_steps or end.has_passed(session.ranks))
        if trial.stopped:
            session.lengths.stops_after = max(self.length.steps, 2 * trial.steps)
        else:
            self.own_run, session.lengths.stops_after = trial, self.length.steps if trial.diverged else trial.steps
