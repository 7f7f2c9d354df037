"""Miniatures of the planned run: the same small share of it at every size, with a warm-up and a decay.

All start from one state and see the same samples, as the branches of Merrill et al. (2025) do.
"""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import fmean

import attrs

from finders.lr.evidence import NoAnswer, Plan, Run, Stop
from finders.lr.rounds import SIGMAS, bounds, broke_down, finite, rise_and_fall, spread, within
from finders.lr.search import settle

_SCORED = 0.25  # of a miniature: its end, where the rate has nearly decayed
# The critical size grows about as the root of a run's samples (Zhang et al., 2024). A little less is the safe side.
_GROWTH = 0.4
_MOST_RATES = 4  # at one size
_GLANCE = 8  # steps at rate zero, which place the untrained loss well enough where the fall is plain
_FIRST_SEARCH = 32  # `num_training` for the first rate, which the miniatures then correct


@attrs.frozen
class QualityTrial:
    """One miniature of the run. `loss` is that of its last quarter, on the scale of the smallest size."""

    size: int
    rate: float
    steps: int
    loss: float
    shortfall: float = 0.0  # the share of the best miniature's fall in loss that this one gives up
    stands_for: float = 0.0  # the size that should do about the same in the whole run


@attrs.frozen
class PlannedRun:
    """The planned run, and the way to train a part of it."""

    # Rewinds to the same state and order of samples, then takes one optimizer step per rate at a batch size.
    train: Callable[[int, Sequence[float], Stop], Run]
    steps: Callable[[int], float]  # that the run would take at a size
    plan: Callable[[int], Plan]  # for a search for the rate at a size
    is_fixed: Callable[[int], bool] = lambda size: False  # up to this size, the number of steps does not change
    batches_a_step: int = 1  # over all ranks


class Miniatures:
    """`begin` runs the first ones, at the smallest size."""

    def __init__(self, planned: PlannedRun, first: int, share: float) -> None:
        self._planned, self.first, self.share = planned, first, share
        self._plan, self._is_fixed = planned.plan(first), planned.is_fixed(2 * first)
        self._runs: dict[QualityTrial, Sequence[float]] = {}
        self._untrained: Sequence[float] = ()
        self._start = math.nan  # the untrained loss
        self._depends: str | None = None  # how the loss depends on the size, whatever is learnt

    @property
    def trials(self) -> tuple[QualityTrial, ...]:
        return tuple(
            attrs.evolve(each, shortfall=self._shortfall(each), stands_for=self.stands_for(each.size))
            for each in self._runs
        )

    @property
    def sizes(self) -> list[int]:
        return sorted({trial.size for trial in self._runs})

    @property
    def best(self) -> QualityTrial:
        return min(self._runs, key=lambda trial: trial.loss)

    @property
    def fall(self) -> float:
        return self._start - self.best.loss

    def steps(self, size: int) -> int:
        return round(self._planned.steps(size) * self.share)

    def stands_for(self, size: float) -> float:
        return size if self._is_fixed else size * self.share**-_GROWTH

    def best_at(self, size: int) -> QualityTrial:
        return min((trial for trial in self._runs if trial.size == size), key=lambda trial: trial.loss)

    def shortfall(self, size: int) -> float:
        return self._shortfall(self.best_at(size))

    def rate_for(self, size: int, like: int) -> float:
        """The best rate grows about as the root of the size."""
        return self.best_at(like).rate * math.sqrt(size / like)

    def begin(self) -> None:
        """Raises `NoAnswer` if the loss does not clearly fall, since nothing can then be compared."""
        train, steps = functools.partial(self._planned.train, self.first), self.steps(self.first)
        plan = attrs.evolve(self._plan, planned_steps=steps, decays=False, num_training=_FIRST_SEARCH, is_brief=True)
        rate = settle(train, plan).rate
        self._untrained = finite(train([0.0] * _GLANCE, broke_down).losses) or [math.nan]
        self._start, noise = fmean(self._untrained), spread(self._untrained)
        self.run(self.first, rate)
        self.tune(self.first, -math.inf)
        if self.fall > SIGMAS * noise:
            return
        untrained = _scored(train([0.0] * steps, broke_down).losses)
        pairs = zip(untrained, _scored(self._runs[self.best]), strict=False)
        gains = finite([before - after for before, after in pairs]) or [0.0]
        error = spread(gains) / math.sqrt(len(gains))
        if not fmean(gains) > SIGMAS * error:
            raise NoAnswer(f"The loss did not clearly fall in {steps} steps.")
        self._start = self.best.loss + fmean(gains)

    def tune(self, size: int, target: float) -> bool:
        """Try rates a factor of two apart, until one reaches the target or both neighbours of the best are worse."""
        low, high = bounds(self._plan)
        while (best := self.best_at(size)).loss > target:
            rates = [trial.rate for trial in self._runs if trial.size == size]
            wanted = [best.rate / 2, best.rate * 2] if math.isfinite(best.loss) else [min(rates) / 2]
            untried = [rate for rate in wanted if rate not in rates and low <= rate <= high]
            if not untried or len(rates) >= _MOST_RATES:
                return False
            self.run(size, untried[0])
        return True

    def run(self, size: int, rate: float) -> None:
        steps, rate = self.steps(size), within(self._plan, rate)
        losses = self._planned.train(size, [rate * factor for factor in rise_and_fall(steps)], broke_down).losses
        tail = finite(_scored(losses)) if len(losses) == steps else []
        loss = self._as_at_first(fmean(tail), size, losses[0]) if tail else math.inf
        self._runs[QualityTrial(size, rate, steps, loss)] = losses

    def _as_at_first(self, loss: float, size: int, untrained: float) -> float:
        """A loss that is a sum grows with the size, and a contrastive one with its logarithm.

        The first batch at a larger size tells, since its samples were also the first at the smallest.
        """
        ratio = size / self.first
        if self._depends is None and ratio > 1 and math.isfinite(untrained):
            before = fmean(self._untrained[: round(ratio)])
            is_sum = abs(untrained - ratio * before) < 0.2 * ratio * abs(before)
            is_shifted = abs(untrained - before) > max(SIGMAS * spread(self._untrained), 0.1 * self.fall)
            self._depends = "sum" if is_sum else "shift" if is_shifted else "mean"
        if ratio > 1 and self._depends == "shift":
            return loss - untrained + fmean(self._untrained)
        return loss / ratio if self._depends == "sum" else loss

    def _shortfall(self, trial: QualityTrial) -> float:
        return min(1.0, (trial.loss - self.best.loss) / self.fall) if self.fall > 0 else 0.0


def _scored(losses: Sequence[float]) -> Sequence[float]:
    return losses[-max(1, round(_SCORED * len(losses))) :]
