"""The efficient size: the largest that trains about as well as the user's, in shortened runs (Merrill et al., 2025).

A size changes only if the whole run follows it. Otherwise it stays, and the result says why.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.result import BatchSizeResult
from finders.batch_size.search import Answer
from finders.batch_size.sizing import FEW_STEPS, Sizing
from finders.decide import Budget, Choice, OverBudget
from finders.results import RunTrial, details_of, early_and_late, finite, quality_trial
from finders.trial.ranks import OutOfTime
from finders.trial.run import loss_curve
from finders.trial.session import Session
from snapshot.interface import batch_size_of, is_a
from snapshot.live.apply import Size, Values, size_in_use
from snapshot.live.run_state import saves_by_step
from snapshot.recovery.out_of_memory import first_line_of, let_go_of

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions

_USUAL_SIZE = 32  # to start from, where the attribute holds no size
_SHARE, _USUAL_TRIALS = 1 / 8, 3  # of the run, for each trial
_FEWEST_STEPS = 6  # of a trial at a larger size
_TOLERANCE = 0.04  # of the drop in the training loss, which a larger size may give up. A whole run gives up less
_LEAST_DROP = 0.1  # of the first loss. On a plateau all sizes do alike, and the run needs its steps to leave it
_SAME_SCHEDULE = 0.1  # of the peak rate: the mean gap between the schedules of two sizes, over the run


class EfficientSize:
    """Chooses the size that `tune` proposes. All ranks must make each call.

    Attributes:
        own: The size that the run has, if it can be told.
        first: That size, or the next below it that fits and is allowed.
        why_it_stays: What rules out any other size, to follow "as".
        error: What the user's code has raised at another size.
    """

    def __init__(self, session: Session, options: "SizeOptions", name: str | None, why_it_stays: str) -> None:
        """`name` is that of the attribute, or None if the loaders cannot be resized."""
        self._session, self._options, self._key = session, options, Size(name or options.batch_arg_name)
        self.why_it_stays, self.error = why_it_stays, ""
        self._sizing: Sizing | None = None
        self._trials: dict[Choice, RunTrial] = {}
        self._reason, self._limit = "", ""
        self._steps: dict[int | None, int] = {}  # of the run, by size
        session.rewind()
        self.own = self.first = size_in_use(session.request, self._key) if name else self._size_of_the_loader()
        self._can_resize = name is not None

    def find_one_that_fits(self) -> None:
        """Look at about as much of the data as the run takes, and lower `first` until it fits."""
        if not self._can_resize:
            return
        session, sizing = self._session, None
        options = attrs.evolve(self._options, batch_arg_name=str(self._key.name))
        with session.beyond_the_deadline():
            most_samples = math.inf
            if self.own and session.lengths.seconds_left == math.inf:
                with session.prepared({}) as trial:
                    trial.start_fit()
                    samples_a_step = self.own * session.trainer.accumulate_grad_batches
                    most_samples = session.lengths.of_trial(trial).cap * samples_a_step
            with self.at_another_size():
                sizing = Sizing(session, options, most_samples)
                size = sizing.prober.largest(sizing.goal.up_to(self.own or _USUAL_SIZE), sizing.goal.start).fits
        if sizing is None or self.error:
            return
        if not size:
            raise sizing.nothing_fits(sizing.prober)
        self._sizing = sizing
        is_all_the_data = size >= sizing.data.samples and (self.own or math.inf) <= options.max_val
        if size != self.own and not is_all_the_data:
            self.first = sizing.without_a_last_batch_of_one(Answer(size, "")).size

    def settings(self, size: int | None) -> Values:
        return {} if size == self.own else {self._key: size}

    def propose(
        self,
        budget: Budget,
        spare: float,
        start: Choice,
        settings_of: Callable[[Choice], Values],
        within: Callable[[float], float],
    ) -> Choice:
        """Try other sizes from `start`, with the rate scaled by the root of the change. `spare` runs are left over."""
        self._budget, self._spare, self._settings_of, self._within = budget, spare, settings_of, within
        self._share = min(_SHARE, max(0.0, budget.left() - spare) / _USUAL_TRIALS)
        self.chosen, self._start = start, start
        self._steps[start.size] = budget.steps
        self.why_it_stays = self.why_it_stays or _cannot_follow(self._session)
        if self._sizing is None or self.why_it_stays:
            return start
        prober, goal = self._sizing.prober, self._sizing.goal
        factors = [1 / 4] if budget.steps < FEW_STEPS else [4, 2]
        with suppress(OverBudget), self.at_another_size():
            while factors:
                choice = self._next(factors[0])
                if choice is not None and choice.size and choice.size > (self.chosen.size or 0):
                    fits = prober.largest(goal.up_to(choice.size), goal.start).fits == choice.size
                    choice, self._limit = (choice, self._limit) if fits else (None, "memory")
                if choice is None:
                    factors.pop(0)
                    continue
                gap = self._shortfall(self._run(self.chosen), self._run(choice), choice)
                if gap <= (_TOLERANCE if factors[0] > 1 else -2 * _TOLERANCE):
                    self.chosen = choice
                else:
                    self._limit = "quality"
                if self.chosen != choice or factors[0] == 2:
                    factors = factors[1:] if self.chosen != choice and gap < 2.5 * _TOLERANCE else []
        return self.chosen

    @property
    def times_fewer_steps(self) -> float:
        """How many times fewer steps the run takes at the proposed size than at the first."""
        return self._steps[self.first] / self._steps[self.chosen.size]

    @contextmanager
    def at_another_size(self) -> Iterator[None]:
        """End a block, and keep the error, if the user's code fails in it. At their own size, it raises."""
        try:
            yield
        except (OutOfTime, OverBudget):
            raise
        except Exception as error:
            if not self.own:
                raise
            let_go_of(error)
            self.error = min(self._session.ranks.gather(first_line_of(error)))

    def result(self, size: int | None, rate: float, verdict: str = "") -> BatchSizeResult:
        """The result for the size that has won. `verdict` is what whole runs have to say of it."""
        sizing, answer = self._sizing, Answer(size or 0, self._reason_for(size, verdict), self._limited_by(size))
        if sizing is None:
            result = BatchSizeResult(
                answer.size, answer.reason, self._options.mode, tried=bool(self.error), previous=self.own
            )
        else:
            result = sizing.result(answer)
        has_an_end = bool(self._steps) and self._budget.has_an_end
        if self._steps and not has_an_end:
            note = f"The run has no set end, and was taken to be {self._budget.steps:,} steps long."
            result = attrs.evolve(result, notes=(*result.notes, note))
        roles = {size: "best", self.own: "yours"}
        scored = (
            (choice, attrs.evolve(trial, score=_late(trial), curve=loss_curve(details_of(trial).losses)))
            for choice, trial in self._trials.items()
        )
        return attrs.evolve(
            result,
            quality_trials=tuple(quality_trial(*choice, trial, roles.get(choice.size, "")) for choice, trial in scored),
            learning_rate=rate,
            planned_steps=self._steps.get(size) if has_an_end else None,
            attr_name=self._key.name if sizing else None,
            error=self.error or None,
        )

    def _size_of_the_loader(self) -> int | None:
        with self._session.prepared({}, needs_weights=False) as trial:
            return batch_size_of(trial.new_loaders("train"))

    def _next(self, factor: float) -> Choice | None:
        """The size by this factor from the chosen one, unless it changes no steps, or cannot be judged."""
        sizing, lengths, (size, rate) = self._sizing, self._session.lengths, self.chosen
        assert sizing is not None and size is not None
        sizes = [each for each in sizing.goal.sizes() if 1 < each <= max(2, size * factor)]
        other = sizing.without_a_last_batch_of_one(Answer(sizes[-1], "")).size if sizes else size
        is_tried = any(each.size == other for each in self._trials)
        if other == size or (other > size) != (factor > 1) or is_tried:
            return None
        before, after = self._steps[size], lengths.steps(lengths.of(self.settings(other)))
        self._steps[other] = after
        if after == before or (factor < 1 and before >= FEW_STEPS):
            self._reason = self._reason or "Another size would not change the number of steps." * (after == before)
            return None
        if factor > 1 and after * self._share < _FEWEST_STEPS:
            self._reason = self._reason or "A larger one leaves too few steps to judge it by."
            return None
        return Choice(other, self._within(rate * math.sqrt(other / size)))

    def _run(self, choice: Choice) -> RunTrial:
        if choice not in self._trials:
            self._trials[choice] = self._budget.shortened(self._settings_of(choice), self._share, spare=self._spare)
        return self._trials[choice]

    def _shortfall(self, before: RunTrial, trial: RunTrial, choice: Choice) -> float:
        """The share of the best trial's drop in the training loss that this one gives up. Infinite if unknown."""
        base = self._trials[self._start]
        first = max(finite([*details_of(base).losses[:1], early_and_late(details_of(base).losses)[0]]), default=0.0)
        best = min(self._per_sample(each) for each in self._trials if each != choice)
        if not first - best > _LEAST_DROP * abs(first):
            self._reason = "The training loss moved too little in short trials to compare sizes by."
            return math.inf
        if not _have_one_schedule(before, trial):
            self._reason = "The schedule has a length in steps, which would not follow another size."
            return math.inf
        return (self._per_sample(choice) - best) / (first - best)

    def _per_sample(self, choice: Choice) -> float:
        """A trial's late training loss. One that is a sum over the batch is brought to the first size."""
        ratio = (choice.size or 1) / (self._start.size or 1)
        own, base = (early_and_late(details_of(self._trials[each]).losses[:1])[0] for each in (choice, self._start))
        is_a_sum = ratio != 1 and 0 < own * base < math.inf and math.log(own / base) / math.log(ratio) > 0.75
        return _late(self._trials[choice]) / (ratio if is_a_sum else 1.0)

    def _limited_by(self, size: int | None) -> str | None:
        if self._sizing is not None and (size or 0) >= self._sizing.goal.cap.size:
            return self._sizing.goal.cap.limit
        return "memory" if self.first != self.own and self.own else self._limit or None

    def _reason_for(self, size: int | None, verdict: str) -> str:
        if self.error:
            failure = f"your code fails at another size ({self.error})"
            return f"It stays, as {failure}." if size == self.own else f"No more was tried, as {failure}."
        if size == self.own and self.why_it_stays:
            return f"It stays, as {self.why_it_stays}."
        sentences = ["It stays." if size == self.own else f"Yours, {self.own}, cannot be used." * bool(self.own)]
        if size != self.first:
            how = "about as well as" if (size or 0) > (self.first or 0) else "better than"
            steps = self._steps[size], self._steps[self.first]
            sentences = [
                f"It trains {how} {self.first} in short trials, in {steps[0]:,} steps instead of {steps[1]:,}."
            ]
        limit = self._limited_by(size)
        if limit == "memory":
            sentences.append("A larger one does not fit in memory.")
        elif self._sizing is not None and limit not in (None, "quality"):
            sentences.append(f"No more was tried: {self._sizing.goal.cap.reason}.")
        else:
            sentences.append(verdict or self._reason or "The next that was tried trains worse." * bool(limit))
        return " ".join(filter(None, sentences))


def _late(trial: RunTrial) -> float:
    return math.inf if trial.diverged else early_and_late(details_of(trial).losses)[1]


def _have_one_schedule(first: RunTrial, second: RunTrial) -> bool:
    """Whether the rate takes the same course through the run in both trials, as a share of its peak."""
    short, long = sorted((details_of(each).rates for each in (first, second)), key=len)
    if not short or not max(short) or first.diverged or second.diverged:
        return True
    peak = max(matching := [long[number * len(long) // len(short)] for number in range(len(short))]) or 1.0
    return (
        fmean(abs(one / max(short) - other / peak) for one, other in zip(short, matching, strict=True)) < _SAME_SCHEDULE
    )


def _cannot_follow(session: Session) -> str:
    """What would be left behind by another size, as far as that shows without a trial."""
    session.rewind()
    trainer = session.trainer
    if session.has_one_shots:
        return "the data can be read only once, and so cannot be batched anew"
    if any(is_a(each, "ModelCheckpoint") and saves_by_step(each) for each in trainer.callbacks):
        return "checkpoints are written every so many steps"
    if trainer.enable_validation and isinstance(trainer.val_check_interval, int):
        return "validation runs every so many batches"
    return ""
