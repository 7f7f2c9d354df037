"""The search of a bare `tune()`: the size and the rate together, from shortened runs that start with the user's values.

1. Climb from the user's rate, by factors of 3, to the best one. The user's stays unless that is clearly better.
2. Make the batch four times as large, at twice the rate, while that trains about as well (Merrill et al., 2025).
3. Lower a new rate, as a whole run needs less than a short one (Wu et al., 2018).
4. Short trials hide overfitting. So where validation judges, lower it further while longer trials do as well.
5. Under EarlyStopping, a higher rate also has to beat what the user's own run was seen to reach.

It knows nothing of Lightning: all that it asks is answered by the `miniatures` that it is handed.
"""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

import attrs

from finders.trial.runs import OverBudget

if TYPE_CHECKING:
    from finders.batch_size.miniatures import Miniatures

LONGER = 2.5  # times the share, for the trials of step 4
_RATE_STEP, _SIZE_STEP = 3.0, 4
_CLEARLY = 0.01  # of the progress from the untrained score: a seed's luck is about this much
_MOST_TOLERANCE = 0.04  # of that progress, which a larger size may give up in the shortest trials
_LEAST_PROGRESS = 0.1  # of the untrained score
_LENGTH_POWER = 0.3  # the best rate falls as this power of the run's length
_FEWEST_STEPS = 8  # of a trial at a larger size
FEW_STEPS = 50  # of a whole run. The jobs that need the fewest, such as a linear model, lose a few percent below this


@attrs.frozen
class Outcome:
    size: int
    rate: float
    share: float
    loss: float  # the judge's score, turned so that less is better. Infinite if it diverged
    early: float  # the training loss of its first eighth
    late: float  # and of its last quarter


class EfficientSearch:
    """The steps above. `size` and `rate` are the answer so far, so a search that was stopped has one too."""

    def __init__(
        self, miniatures: "Miniatures", size: int, rate: float, share: float, bounds: tuple[float, float]
    ) -> None:
        self._miniatures, self.share, self._bounds = miniatures, share, bounds
        self._first_size, self._first_rate = size, self._within(rate, rounded=False)
        self.outcomes: list[Outcome] = []
        self.resized: Outcome | None = None  # the trial of another size that has been accepted
        self.size_bound: Outcome | None = None  # the trial of the next larger size, which has not
        self.longer: Outcome | None = None  # the trial of step 4 that decided
        self.limit: str | None = None  # on the size: "quality", "memory", "budget", or "cap" if none larger is allowed

    def run(self) -> None:
        with suppress(OverBudget):
            self._try(self._first_size, self._first_rate)
            self._leap(_RATE_STEP**2, most=6)
            self._leap(_RATE_STEP**-2, most=3)
            self._climb(_RATE_STEP)
        if not self.has_progress:
            return
        with suppress(OverBudget):
            self._shrink()
            if self.can_compare_sizes:
                self._grow()
        with suppress(OverBudget):
            self._lower_in_longer_trials()
            if self.share == 1 and self.resized is None:  # whole runs can tell closer rates apart
                self._climb(math.sqrt(_RATE_STEP))

    @property
    def own(self) -> Outcome:
        return self.outcomes[0]

    @property
    def by_rate(self) -> list[Outcome]:
        """The trials of step 1, which all have the first size, from the lowest rate to the highest."""
        own = (each for each in self.outcomes if each.size == self._first_size and each.share == self.share)
        return sorted(own, key=lambda each: each.rate)

    @property
    def start(self) -> float:
        """The loss before training. That of the first batch alone may be low by luck."""
        early = min((each.early for each in self.by_rate if not self._miniatures.has_monitor), default=math.inf)
        return max(self._miniatures.start, early) if early < math.inf else self._miniatures.start

    @property
    def progress(self) -> float:
        """How far the best trial lowered the loss. Margins are shares of this, as a loss's zero is arbitrary."""
        return self.start - min((each.loss for each in self.by_rate), default=math.inf)

    @property
    def has_progress(self) -> bool:
        return self.progress > 0

    @property
    def can_compare_sizes(self) -> bool:
        """Whether the loss fell enough. On a plateau all sizes do alike, and the run needs its steps to leave it."""
        return self.progress > _LEAST_PROGRESS * abs(self.start)

    @property
    def best_rate(self) -> Outcome:
        """The trial with the best rate: the user's own, unless another is clearly better."""
        best = min(self.by_rate, key=lambda each: each.loss)
        is_better = self.has_progress and self.own.loss - best.loss > _CLEARLY * self.progress
        return best if is_better or self.own.loss == math.inf else self.own

    @property
    def rate_bound(self) -> Outcome | None:
        """The trial of the next rate above the best that did worse, if there is one."""
        best = self.best_rate
        return next((each for each in self.by_rate if each.rate > best.rate and each.loss > best.loss), None)

    @property
    def chosen(self) -> Outcome:
        return self.resized or self.best_rate

    @property
    def is_outdone(self) -> bool:
        """Whether a higher rate only learns sooner, and the user's run, as far as it was followed, gets further."""
        return (
            self.best_rate.rate > self.own.rate and min(each.loss for each in self.outcomes) > self._miniatures.reached
        )

    @property
    def size(self) -> int:
        return self.own.size if self.is_outdone else self.chosen.size

    @property
    def rate(self) -> float:
        if self.is_outdone:
            return self.own.rate
        return self._lowered_rate if self.longer is None else self.longer.rate

    @property
    def _lowered_rate(self) -> float:
        if self.best_rate is self.own or self.share == 1:
            return self.chosen.rate
        lowered = self._within(self.chosen.rate * self.share**_LENGTH_POWER)
        return max(lowered, self._floor)

    @property
    def _floor(self) -> float:
        """The least that the rate is lowered to: the user's, scaled to the chosen size, unless a lower one won."""
        if self.best_rate.rate < self.own.rate:
            return self._bounds[0]
        return self._within(self.own.rate * (self.chosen.rate / self.best_rate.rate), rounded=self.resized is not None)

    def shortfall(self, outcome: Outcome) -> float:
        """Return the share of the progress that a trial gives up, beside the best trial of its length."""
        best = min(each.loss for each in self.outcomes if each.share == outcome.share)
        return min(1.0, (outcome.loss - best) / self.progress) if self.has_progress and best < math.inf else 0.0

    def _leap(self, factor: float, most: int) -> None:
        """Before step 1, move in long strides from a placeholder, or a rate far too high, to a rate that learns."""
        last, first = self.own, self._miniatures.first_loss
        for _ in range(most):
            learns = any(each.late < min(first, each.early) - _LEAST_PROGRESS * abs(first) for each in self.outcomes)
            if learns or (factor > 1 and last.late == math.inf) or self._has_tried(last.rate * factor):
                return
            before, last = last, self._try(last.size, self._within(last.rate * factor))
            if last.late > before.late + _CLEARLY * abs(first):
                return

    def _climb(self, factor: float) -> None:
        """Step 1: try rates until both neighbours of the best one are worse. Among equals it looks upwards."""
        while (best := min(reversed(self.by_rate), key=lambda each: each.loss)).loss < math.inf:
            lowest, wanted = self.by_rate[0], [best.rate * factor, best.rate / factor]
            if best.rate < self.own.rate and lowest.loss < best.loss + _LEAST_PROGRESS * self.progress:
                wanted.append(lowest.rate / factor)  # a dead network scores alike at many rates, with good ones below
            untried = [rate for rate in wanted if not self._has_tried(rate)]
            is_idle = -_CLEARLY * abs(self.start) < self.progress <= 0  # the best that can be done is nothing
            if not untried or (is_idle and len(self.by_rate) > 2):
                return
            self._try(best.size, self._within(untried[0]))

    def _shrink(self) -> None:
        """Step 2 in reverse: try smaller sizes, while the size leaves the run too few steps."""
        miniatures = self._miniatures
        while miniatures.steps(self.chosen.size) < FEW_STEPS:
            size = miniatures.next_size(self.chosen.size, 1 / _SIZE_STEP)
            if not size:
                return
            smaller = self._try_size(size)
            if smaller.loss > self.chosen.loss - 3 * self._tolerance:
                return
            self.size_bound, self.resized, self.limit = self.chosen, smaller, "quality"

    def _grow(self) -> None:
        """Step 2: try larger sizes. Where four times the size loses only a little too much, twice gets a trial."""
        factor, best = _SIZE_STEP, self.chosen.loss
        while self.chosen.size >= self._first_size and factor > 1:
            size = self._miniatures.next_size(self.chosen.size, factor)
            if size is None or (self.size_bound is not None and size >= self.size_bound.size):
                self.limit = "cap" if size is None else "quality"
                return
            if obstacle := self._obstacle_to(size):
                self.limit = obstacle if self.size_bound is None else "quality"
                factor //= 2
                continue
            larger = self._try_size(size)
            is_faster = self._miniatures.steps(size) < self._miniatures.steps(self.chosen.size)
            if larger.loss <= best + (self._tolerance if is_faster else -self._tolerance):
                self.resized, best = larger, min(best, larger.loss)
            else:
                self.size_bound, self.limit = larger, "quality"
                factor = factor // 2 if is_faster and larger.loss < best + 3 * self._tolerance else 1

    def _obstacle_to(self, size: int) -> str | None:
        has_steps = self._miniatures.steps(size) * self.share >= _FEWEST_STEPS
        if not has_steps or not self._miniatures.can_afford(size, self.share, trials=1):
            return "budget"
        return None if self._miniatures.fits(size) else "memory"

    def _lower_in_longer_trials(self) -> None:
        share, floor = min(1.0, LONGER * self.share), self._floor
        is_worth_it = self._miniatures.has_monitor and share > self.share and self._lowered_rate > floor
        if not is_worth_it or not self._miniatures.can_afford(self.chosen.size, share, trials=2):
            return
        self.longer = best = self._try(self.chosen.size, self._lowered_rate, share)
        while self.longer.rate > floor:
            lower = self._try(best.size, max(floor, self._within(self.longer.rate / _RATE_STEP)), share)
            if lower.loss > best.loss + 2 * _CLEARLY * self.progress:  # it gains more from the rest of the run
                return
            self.longer, best = lower, min(best, lower, key=lambda each: each.loss)

    @property
    def _tolerance(self) -> float:
        """How much worse a larger size may score. More by training loss, where a short trial misses the steps more."""
        if self._miniatures.has_monitor:
            return _CLEARLY * self.progress
        return min(_MOST_TOLERANCE, _CLEARLY / math.sqrt(self.share)) * self.progress

    def _try_size(self, size: int) -> Outcome:
        """Try a size, with the rate scaled by the root of the change. A rate that is near divergence is not raised."""
        is_at_a_cliff = self.rate_bound is not None and self.rate_bound.loss > self.start
        factor = min(math.sqrt(size / self.chosen.size), 1.0 if is_at_a_cliff else math.inf)
        return self._try(size, self._within(self.chosen.rate * factor))

    def _try(self, size: int, rate: float, share: float | None = None) -> Outcome:
        self.outcomes.append(self._miniatures.run(size, rate, share or self.share))
        return self.outcomes[-1]

    def _has_tried(self, rate: float) -> bool:
        return any(math.isclose(each.rate, self._within(rate), rel_tol=0.05) for each in self.by_rate)

    def _within(self, rate: float, *, rounded: bool = True) -> float:
        low, high = self._bounds
        return min(max(float(f"{rate:.3g}") if rounded else rate, low), high)
