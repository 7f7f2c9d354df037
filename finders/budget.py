"""What a search may spend, and whether that buys whole runs which score as the fit will."""

import math

import attrs

from finders.results import Curve, Details, RunTrial, details_of
from finders.trial.loops import steps_of_share, validations_of_share
from finders.trial.output import finders_of_callbacks
from finders.trial.ranks import Deadline
from finders.trial.run import Until
from finders.trial.session import Session
from snapshot.live.apply import Values
from snapshot.live.run_state import epochs_may_differ, is_inside_epoch, tell, validates_by_the_clock
from snapshot.recovery.divergence import RewindingCallback
from snapshot.recovery.health import History

LEEWAY = 0.05  # of a run, by which a whole one may pass the budget
_MOST_STEPS = 10_000  # that a search may spend, unless it is given a budget
_MOST_RUNS, _RUNS_UNSCORED = 4.0, 1.0  # likewise: where a monitor can judge whole runs, and where none can
_FEWEST_STEPS = 100  # for short trials, however short the run
_FEWEST_TO_COMPARE = 16  # steps of a shortened run that is judged by a monitor
_VALIDATED = 1 / 3  # what a validated sample costs beside one that is trained on, unless it is timed to cost far more
_SLOW_VALIDATION = 0.5  # seconds: a quicker one cannot be timed well
_FOLLOWED = 1 / 3  # of the budget or the time, for following the user's run until it stops early
_FEWEST_BESIDE = 24  # steps that whole runs leave to the short trials


class OverBudget(Exception):
    """The next trial would cost more than is left."""


class Budget:
    """Measures the user's run, and runs trials while they can be paid for. All ranks must make each call.

    Attributes:
        runs: The budget.
        steps: Those of the user's run, as its first epoch foretells them.
        stretch: Its real steps for each of those.
        own_run: That run, once it has been run whole.
    """

    def __init__(
        self, session: Session, own: Values, runs: float | None = None, *, steps: int = 0, is_racing: bool = False
    ) -> None:
        """The budget is in `runs` or in `steps`. With neither, one that `is_racing` needs no monitor to get four."""
        self.session, self._own = session, own
        self.length = session.lengths.measure(own)
        first = session.first_look(own)
        session.lengths.count_accumulation(own)
        self._details = details = details_of(first)
        self.own_run: RunTrial | None = None
        costs = details.samples_a_step, _cost_of_validating(details), details.validated
        self._samples_a_step, self._weight, self._validated = max(session.ranks.gather(costs))
        self._most_steps = math.inf if runs else steps or _MOST_STEPS
        self.stretch = 1.0
        self._run_samples: float | None = None  # those that the user's run has taken, where it has such a stretch
        is_unforeseen = self.length.patience is not None or epochs_may_differ(session.trainer)
        if is_unforeseen and self.can_score_whole_runs and (runs or math.inf) >= 2:
            self._follow(_FOLLOWED * self._most_steps)
        self.steps = session.lengths.steps(self.length)
        if self.can_score_whole_runs or is_racing:
            usual = max(_MOST_RUNS, 2 + _FEWEST_STEPS / self.real_steps)
        else:
            usual = max(_RUNS_UNSCORED, _FEWEST_STEPS / self.steps)
        self.runs = runs or steps / self.real_steps or min(usual, _MOST_STEPS / self.real_steps)

    @property
    def real_steps(self) -> float:
        return self.steps * self.stretch

    @property
    def has_an_end(self) -> bool:
        return self.length.cap < math.inf or self.length.patience is not None

    @property
    def _knows_the_end(self) -> bool:
        """Whether the run's length is sure. Under EarlyStopping, only the run itself shows it."""
        return self.has_an_end and (self.length.patience is None or self.own_run is not None)

    @property
    def can_score_whole_runs(self) -> bool:
        session = self.session
        is_known = self.has_an_end and session.lengths.is_counted and not session.lengths.is_over
        return is_known and session.monitor.metric is not None and not session.has_one_shots

    def whole_runs(self, spare: float = 0.0) -> int:
        """How many whole runs the budget and the time buy beside `spare` runs. The user's counts, once it has run."""
        if not (self.can_score_whole_runs and self._knows_the_end):
            return 0
        room = max(0.0, min(self.left(), self._runs_in_time()) - spare + 1e-9)
        return int(room / self.cost(1.0)) + (self.own_run is not None)

    @property
    def why_unverified(self) -> str:
        """Why no whole runs decide, to follow "as"."""
        if not self.session.monitor.is_settled:
            return "no trial of the run has come to its end"
        if self.session.monitor.metric is None:
            return self.session.monitor.why_there_is_none
        if self.session.lengths.is_over:
            return "this Trainer has reached its limit, and trains no more until you raise that"
        if not self.has_an_end:
            return "the run has no end ahead of it to compare scores at"
        if self.session.has_one_shots:
            return "the data can be read only once"
        if self._runs_in_time() < 2:
            return "whole runs do not fit in the time limit"
        return f"whole runs do not fit in a budget of {self.runs:.2g} runs"

    @property
    def why_the_fit_may_differ(self) -> str:
        """Why a whole trial's score is not that of the fit that follows, to follow "as". Empty if it is."""
        session, position = self.session, self.session.request.position
        if session.is_resumed:
            return "a fit from a checkpoint starts otherwise than a trial"
        if session.follows_a_fit:
            return "a second fit of this Trainer starts otherwise than a trial"
        if session.request.live.method is None and finders_of_callbacks(session.trainer):
            return "a callback searches again in the fit, and does not in trials"
        if self.own_run is not None and self._may_be_rewound(self.own_run):
            return "DivergenceRecovery may save your own run, and is off in trials"
        if self.own_run is not None and details_of(self.own_run).has_unknown_end:
            return "the model changes after the last validation, and your hooks fail in another one"
        if is_inside_epoch(position):
            return "a trial that starts inside an epoch does not end that epoch as the fit does"
        if session.is_told_to_stop:
            return "the run has been told to stop, and a trial has not"
        if not session.live_loaders.are_matched:
            return "a trial in mid-run starts workers or builds loaders of its own, and these draw other batches"
        if session.monitor.stands_in_for:
            return "the run keeps its model by another score"
        if session.lengths.is_ended_by_the_clock:
            return "the clock decides where the run ends"
        if validates_by_the_clock(session.trainer):
            return "the clock decides where the run validates"
        return ""

    def spent(self) -> float:
        return self._samples_spent() / self._samples_of_a_run

    def left(self) -> float:
        return self.runs - self.spent()

    def cost(self, share: float) -> float:
        """What a trial of this share costs."""
        at_own_size = bool(self.session.shared_size) * self._cost_of_a_validation
        if share < 1:
            return self._samples_of(share) / self._samples_of_a_run + at_own_size
        return 1.0 + self._validates_its_end * self._cost_of_a_validation + at_own_size

    @property
    def _validates_its_end(self) -> bool:
        """Whether a whole trial validates once more than the run does."""
        if self.own_run is not None:
            return details_of(self.own_run).finished is not None
        between = self.length.between_validations
        return not self.session.monitor.keeps_best and self.steps > between and self.steps % between > 0

    @property
    def _cost_of_a_validation(self) -> float:
        return self._weight * self._validated / self._samples_of_a_run

    @property
    def steps_for_a_run(self) -> float:
        """How many updates of short trials cost as much as one run."""
        steps = self.steps / self.session.lengths.steps_an_update
        return steps * (self._samples_of_a_run / self._samples_of(1.0))

    def require(self, cost: float, spare: float = 0.0) -> None:
        if cost > self.left() - spare + 1e-9:
            raise OverBudget

    def to_spare_for(self, most_runs: int, beside: float | None = None) -> float:
        """The cost of up to so many whole runs that fit `beside` the short trials. Short of two, half is for parts."""
        count = min(most_runs, self.whole_runs(_FEWEST_BESIDE / self.steps if beside is None else beside))
        if count > 1:
            return (count - (self.own_run is not None)) * self.cost(1.0)
        return 0.0 if self.session.monitor.metric is None else self.left() / 2

    def share_for_each(self, count: int) -> float:
        """The share of the run that is left for each of so many trials. 0 if a monitor could tell nothing from it."""
        left = self.left()
        share = 0.9 * min(left, self._runs_in_time(), count) / count
        while share * self.steps >= _FEWEST_TO_COMPARE and count * self.cost(share) > left:
            share *= 0.9  # a trial has a whole validation, however short it is
        return share if self.session.monitor.metric is not None and share * self.steps >= _FEWEST_TO_COMPARE else 0.0

    def shortened(self, settings: Values, share: float, seed: int | None = None, spare: float = 0.0) -> RunTrial:
        """Run a share of the run, if that leaves `spare` runs."""
        self.require(self.cost(share), spare)
        return self.session.run(settings, share, seed=seed)

    def whole(self, settings: Values, until: Until | None = None) -> RunTrial:
        """Run the whole run, as far as the budget goes. A part of one tells something only if its best is kept."""
        is_own = settings == self._own
        if is_own and self.own_run is not None:
            return self.own_run
        left, before = self.left() - (self.cost(1.0) - 1), self._samples_spent()
        if left < (0.5 if self.session.monitor.keeps_best else 1 - LEEWAY):
            raise OverBudget
        most = (max(left, 1.0) if left >= 1 - LEEWAY else left) * self.stretch
        allowed = self._most_steps - self.session.steps if is_own else 0  # it costs one run, however long it is

        def is_over(steps: int, planned: int, curve: Curve) -> bool:
            return steps > max(most * planned, allowed) or (until is not None and until(steps, planned, curve))

        trial = self.session.run(settings, until=is_over)
        if is_own and not trial.stopped:
            self._learn_from_own(trial, self._samples_spent() - before)
            if self.stretch > 1:
                self.runs = min(self.runs, self._most_steps / trial.steps)
        if not is_own and self._may_be_rewound(trial):  # its score says nothing of the fit's
            return attrs.evolve(trial, score=self.session.monitor.worst, diverged=True)
        return trial

    def _may_be_rewound(self, trial: RunTrial) -> bool:
        """Whether DivergenceRecovery could step in on the fit that this trial stands for."""
        courses = [each._course for each in self.session.trainer.callbacks if isinstance(each, RewindingCallback)]
        if not courses:
            return False
        history = courses[0].history if self.session.request.live.method == "fit" else History()
        for loss in (each for each in details_of(trial).losses if not math.isnan(each)):
            if loss == math.inf or history.fault(loss, is_wary=True):
                return True
            history = history.after(loss)
        return trial.diverged

    def _learn_from_own(self, trial: RunTrial, samples: float) -> None:
        """Count in the user's real run from now on. Its epochs may differ, as the accumulation or the data changes."""
        self.own_run, lengths = trial, self.session.lengths
        if trial.diverged:
            return
        self.session.monitor.check_direction([value for _, value in trial.curve])
        if trial.steps != lengths.steps(self.length) and lengths.seconds_left == math.inf:
            self.stretch, self._run_samples = trial.steps / lengths.steps(self.length), samples

    @property
    def _samples_of_a_run(self) -> float:
        return self._run_samples or self._samples_of(1.0)

    def _samples_spent(self) -> float:
        session = self.session
        return max(session.ranks.gather(session.trained + self._weight * session.validated))

    def announce(self, plan: str) -> None:
        """Say what is about to be done, and what it may cost."""
        session, monitor = self.session, self.session.monitor
        session.progress.begin("trials", max(0.0, self.left()) * self.steps)
        better, unit = "higher" if monitor.maximize else "lower", "run" if self.runs == 1 else "runs"
        length = f"{self.real_steps:,.0f}" if self._knows_the_end else f"taken to be {self.steps:,}"
        cost = f"A run is {length} steps, and this costs at most {self.runs:.3g} {unit}."
        tell(session.trainer, f"{plan} by {monitor.name}, where {better} is better. {cost}")

    def _runs_in_time(self) -> float:
        """How many runs there is time left for. The quickest step has been timed, and others take longer."""
        validations = validations_of_share(self.length, self.steps, 1.0)
        seconds = self.steps * self._details.step_seconds + validations * self._details.validation_seconds
        return min(self.session.ranks.gather(self.session.deadline.seconds_left / max(1.25 * seconds, 1e-9)))

    def _samples_of(self, share: float) -> float:
        validations = validations_of_share(self.length, self.steps, share)
        return steps_of_share(self.steps, share) * self._samples_a_step + validations * self._weight * self._validated

    def _follow(self, most_steps: float) -> None:
        """Run the user's run first, as only that shows where EarlyStopping ends it, or how its epochs differ."""
        session = self.session
        if self.length.fewest_steps > most_steps:
            return
        end = Deadline.after(_FOLLOWED * session.deadline.seconds_left)
        session.progress.begin("your run", 4 * self.length.steps)
        before = self._samples_spent()
        trial = session.run(self._own, until=lambda steps, *_: steps > most_steps or end.has_passed(session.ranks))
        if self.length.patience is not None and trial.stopped:
            session.lengths.stops_after = max(self.length.steps, 2 * trial.steps)
        elif self.length.patience is not None:
            session.lengths.stops_after = self.length.steps if trial.diverged else trial.steps
        if not trial.stopped:
            self._learn_from_own(trial, self._samples_spent() - before)


def _cost_of_validating(details: Details) -> float:
    """What a validated sample costs, beside one that is trained on."""
    if details.validation_seconds <= _SLOW_VALIDATION or not details.validated:
        return _VALIDATED
    timed = details.validation_seconds / details.validated * details.samples_a_step / max(details.step_seconds, 1e-9)
    return 2.0 ** round(math.log2(timed)) if timed > 1 else _VALIDATED  # rounded, so that answers seldom vary
