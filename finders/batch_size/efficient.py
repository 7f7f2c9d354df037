"""The efficient size: the largest that trains about as well as the user's, in shortened runs (Merrill et al., 2025).

A size changes only if the whole run follows it. Otherwise it stays, and the result says why.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.result import BatchSizeResult
from finders.batch_size.search import Answer
from finders.batch_size.sizing import FEW_STEPS, Sizing
from finders.budget import Budget, OverBudget
from finders.decide import Choice, quality_trials
from finders.learning_rate.find import RateFinder
from finders.results import RunTrial, details_of, early_and_late, finite
from finders.trial.ranks import OutOfTime
from finders.trial.run import loss_curve
from finders.trial.session import Session
from snapshot.interface import batch_size_of, is_a
from snapshot.live.apply import Values, size_in_use
from snapshot.live.run_state import saves_by_step, settings_of
from snapshot.recovery.out_of_memory import first_line_of, let_go_of
from snapshot.recovery.pieces import CuttingCallback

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
        start: That size again, with the rate that was proposed for it.
        why_it_stays: What rules out any other size, to follow "as".
    """

    def __init__(self, session: Session, options: "SizeOptions", name: str | None, why_it_stays: str) -> None:
        """`name` is that of the attribute, or None if the loaders cannot be resized."""
        self._session, self.why_it_stays = session, why_it_stays
        self._options = attrs.evolve(options, batch_arg_name=name or options.batch_arg_name)
        self._sizing: Sizing | None = None
        self._trials: dict[Choice, RunTrial] = {}
        self._error = ""  # what the user's code has raised at another size
        self._reason, self._limit, self._missed_by = "", "", 0.0  # of the size that was turned down
        self._steps: dict[int | None, int] = {}  # of the run, by size
        session.rewind()
        if name is None:
            with session.probe({}, needs_weights=False) as trial:
                self.own = self.first = batch_size_of(trial.new_loaders("train"))
        else:
            self.own = self.first = size_in_use(session.request, self._options.key)
            self._find_one_that_fits()

    def settings(self, size: int | None) -> Values:
        return {} if size == self.own else {self._options.key: size}

    def settings_of(self, choice: Choice) -> Values:
        return {**self._rates.route.settings(choice.rate), **self.settings(choice.size)}

    def propose(self, rates: RateFinder, budget: Budget, spare: float) -> Choice:
        """Try other sizes, with the proposed rate scaled by the root of the change. `spare` runs are left over."""
        self._rates, self._budget, self._spare = rates, budget, spare
        self._share = min(_SHARE, max(0.0, budget.left() - spare) / _USUAL_TRIALS)
        self._chosen = self.start = Choice(self.first, rates.allowed(rates.result.suggestion()))
        self._steps[self.first] = budget.steps
        self.why_it_stays = self.why_it_stays or _cannot_follow(self._session)
        if self._sizing is not None and not self.why_it_stays:
            if any(self._session.ranks.gather(self._sizing.data.is_shared)):
                self._session.shared_size = {self._options.key: self.first}
            with suppress(OverBudget), self.at_another_size():
                factor = 1 / 4 if budget.real_steps < FEW_STEPS else 4
                while self._move_by(self._sizing, factor):
                    continue
                if factor > 1 and self._missed_by < 2.5 * _TOLERANCE:
                    self._move_by(self._sizing, 2)
            self._session.shared_size = {}  # the score does not depend on the size that is chosen
        rates.update(rate=self._chosen.rate)
        return self._chosen

    @property
    def times_fewer_steps(self) -> float:
        """How many times fewer steps the run takes at the proposed size than at the first."""
        return self._steps[self.first] / self._steps[self._chosen.size]

    @contextmanager
    def at_another_size(self, *not_by_the_size: type[Exception]) -> Iterator[None]:
        """End a block if the user's code fails in it. The result tells of the error, unless no size is left to keep."""
        try:
            yield
        except Exception as error:
            if isinstance(error, (OutOfTime, OverBudget, *not_by_the_size)) or not self.own:
                raise
            let_go_of(error)
            self._error = min(self._session.ranks.gather(first_line_of(error)))

    def result(self, size: int | None, rate: float) -> BatchSizeResult:
        """The result for the size that has won."""
        reason = self._reason_for(size)
        if self._sizing is None:
            result = BatchSizeResult(size or 0, reason, self._options.mode, tried=bool(self._error), previous=self.own)
        else:
            result = self._sizing.result(Answer(size or 0, reason, self._limited_by(size)))
        notes, steps = result.notes, self._real_steps(size) if size in self._steps else None
        if self._steps and not self._budget.has_an_end:
            note = f"The run has no set end, and was taken to be {self._budget.steps:,} steps long."
            notes, steps = (*notes, note), None
        by_loss = {
            choice: attrs.evolve(trial, score=_late(trial), curve=loss_curve(details_of(trial).losses))
            for choice, trial in self._trials.items()
        }
        return attrs.evolve(
            result,
            notes=notes,
            quality_trials=quality_trials(by_loss, lambda choice: {size: "best", self.own: "yours"}.get(choice.size)),
            learning_rate=rate,
            planned_steps=steps,
            attr_name=self._options.batch_arg_name if self._sizing else None,
            error=self._error or None,
        )

    def _real_steps(self, size: int | None) -> int:
        return round(self._steps[size] * self._budget.stretch)

    def _find_one_that_fits(self) -> None:
        """Look at about as much of the data as the run takes, and lower `first` until it fits."""
        session, most_samples = self._session, math.inf
        if self.own and session.lengths.seconds_left == math.inf:
            most_samples = session.lengths.of({}).cap * self.own * session.trainer.accumulate_grad_batches
        with self.at_another_size(OSError):  # these sizes are small, so a file or a connection has failed by itself
            sizing = Sizing(session, self._options, most_samples)
            size = sizing.search.largest_up_to(self.own or _USUAL_SIZE)
        if self._error:
            return
        if not size:
            raise sizing.nothing_fits(sizing.search)
        self._sizing = sizing
        is_all_the_data = size >= sizing.data.samples and (self.own or math.inf) <= self._options.max_val
        if size != self.own and self._runs_in_pieces(sizing):
            self.why_it_stays = self.why_it_stays or "OutOfMemoryRecovery runs it in pieces"
        elif size != self.own and not is_all_the_data:
            self.first = sizing.without_a_last_batch_of_one(Answer(size)).size

    def _runs_in_pieces(self, sizing: Sizing) -> bool:
        """Whether the user's size is allowed and has run out of memory, and their run can recover from that."""
        has_failed = bool(self.own and self.own <= self._options.max_val and sizing.search.at_the_limit().failure)
        return has_failed and any(isinstance(each, CuttingCallback) for each in self._session.trainer.callbacks)

    def _move_by(self, sizing: Sizing, factor: float) -> bool:
        """Choose the size by this factor from the chosen one, if it fits and trains well enough. Return whether."""
        size = self._chosen.size or 0
        if not (other := self._next_size(sizing, size, factor)):
            return False
        if other > size and sizing.search.largest_up_to(other) != other:
            self._limit = "memory"
            return False
        choice = Choice(other, self._rates.allowed(self._chosen.rate * math.sqrt(other / size)))
        gap = self._shortfall(choice)
        if gap <= (_TOLERANCE if other > size else -2 * _TOLERANCE):  # a smaller size must train clearly better
            self._chosen = choice
            return True
        self._limit, self._missed_by = "quality", gap
        return False

    def _next_size(self, sizing: Sizing, size: int, factor: float) -> int | None:
        """The size by this factor from `size`, unless it changes no steps, or cannot be judged."""
        sizes = [each for each in sizing.search.sizes() if 1 < each <= max(2, size * factor)]
        other = sizing.without_a_last_batch_of_one(Answer(sizes[-1])).size if sizes else size
        is_tried = any(each.size == other for each in self._trials)
        if other == size or (other > size) != (factor > 1) or is_tried:
            return None
        lengths, before = self._session.lengths, self._steps[size]
        self._steps[other] = after = lengths.steps(lengths.of(self.settings(other)))
        if after == before:
            self._reason = self._reason or "Another size would not change the number of steps."
        elif factor > 1 and after * self._share < _FEWEST_STEPS:
            self._reason = self._reason or "Short trials would have too few steps to judge a larger one by."
        elif factor > 1 or before < FEW_STEPS:
            return other
        return None

    def _shortfall(self, choice: Choice) -> float:
        """Try a choice. Return the share of the best drop in the training loss that it gives up, or inf if unknown."""
        for each in (self._chosen, choice):
            if each not in self._trials:
                self._trials[each] = self._budget.shortened(self.settings_of(each), self._share, spare=self._spare)
        losses = details_of(self._trials[self.start]).losses
        first = max(finite([*losses[:1], early_and_late(losses)[0]]), default=0.0)
        best = min(self._per_sample(each) for each in self._trials if each != choice)
        if not first - best > _LEAST_DROP * abs(first):
            self._reason = "The training loss moved too little in short trials to compare sizes by."
            return math.inf
        if details_of(self._trials[choice]).size_bias:
            self._reason = (
                f"At {choice.size}, the same model has another {self._session.monitor.name}, so the runs could not be "
                "compared. Give validation a batch size of its own."
            )
            return math.inf
        if not _have_one_schedule(self._trials[self._chosen], self._trials[choice]):
            self._reason = "The schedule has a length in steps, which would not follow another size."
            return math.inf
        return (self._per_sample(choice) - best) / (first - best)

    def _per_sample(self, choice: Choice) -> float:
        """A trial's late training loss. One that is a sum over the batch is brought to the first size."""
        ratio = (choice.size or 1) / (self.first or 1)
        own, base = (early_and_late(details_of(self._trials[each]).losses[:1])[0] for each in (choice, self.start))
        is_a_sum = ratio != 1 and 0 < own * base < math.inf and math.log(own / base) / math.log(ratio) > 0.75
        return _late(self._trials[choice]) / (ratio if is_a_sum else 1.0)

    def _limited_by(self, size: int | None) -> str | None:
        if self._sizing is not None and (size or 0) >= self._sizing.search.cap.size:
            return self._sizing.search.cap.limit
        return "memory" if self.first != self.own and self.own else self._limit or None

    def _reason_for(self, size: int | None) -> str:
        if self._error:
            failure = f"your code fails at another size ({self._error})"
            return f"It stays, as {failure}." if size == self.own else f"No more was tried, as {failure}."
        if size == self.own and self.why_it_stays:
            return f"It stays, as {self.why_it_stays}."
        if size != self.first:
            how = "about as well as" if (size or 0) > (self.first or 0) else "better than"
            steps = f"{self._real_steps(size):,} steps instead of {self._real_steps(self.first):,}"
            why = f"It trains {how} {self.first} in short trials, in {steps}."
        elif size == self.own:
            why = "It stays."
        else:
            why = f"Yours, {self.own}, cannot be used." if self.own else ""
        limit = self._limited_by(size)
        if limit == "memory":
            why_no_more = "A larger one does not fit in memory."
        elif self._sizing is not None and limit not in (None, "quality"):
            why_no_more = f"No more was tried: {self._sizing.search.cap.reason}."
        elif self._steps and size != self._chosen.size:
            why_no_more = f"{self._chosen.size} was not shown to do better."
        elif limit and (self._missed_by < math.inf or not self._reason):
            why_no_more = "The next that was tried trains worse."
        else:
            why_no_more = self._reason
        return f"{why} {why_no_more}".strip()


def _late(trial: RunTrial) -> float:
    return math.inf if trial.diverged else early_and_late(details_of(trial).losses)[1]


def _have_one_schedule(first: RunTrial, second: RunTrial) -> bool:
    """Whether the rate takes the same course through the run in both trials, as a share of its peak."""
    short, long = sorted((details_of(each).rates for each in (first, second)), key=len)
    if not short or not max(short) or first.diverged or second.diverged:
        return True
    matching = [long[number * len(long) // len(short)] for number in range(len(short))]
    peaks = max(short), max(matching) or 1.0
    gaps = (abs(one / peaks[0] - other / peaks[1]) for one, other in zip(short, matching, strict=True))
    return fmean(gaps) < _SAME_SCHEDULE


def _cannot_follow(session: Session) -> str:
    """What would be left behind by another size, as far as that shows without a trial."""
    session.rewind()
    trainer = session.trainer
    if session.has_one_shots:
        return "the data can be read only once, and so cannot be batched anew"
    if any(is_a(each, "ModelCheckpoint") and saves_by_step(each) for each in trainer.callbacks):
        return "checkpoints are written every so many steps"
    if trainer.enable_validation and isinstance(settings_of(trainer)["val_check_interval"], int):
        return "validation runs every so many batches"
    return ""
