"""The largest size that trains as well as smaller ones, from where a miniature of the run starts to lose."""

import math
from collections.abc import Callable, Sequence

from finders.batch.miniatures import Miniatures, PlannedRun, QualityTrial
from finders.lr.evidence import NoAnswer
from finders.lr.verdict import for_the_run

TOLERANCE = 0.06  # of the fall in loss: twice what the luck of its batches and its rate moves a miniature by
_SHARE = 1 / 16  # of the run: the seven or so miniatures of a search then cost less than half of it
_STEPS = 128  # of the first miniature, so that one at 16 times its size still has enough
_FEWEST_STEPS, _MOST_STEPS = 48, 512  # of the first miniature, in a very short run and in a very long one
_TOO_FEW_STEPS = 8  # a warm-up, a decay and a score do not fit in fewer
_FIRST_SIZES = (4, 64)  # samples a step: fewer are slow and upset BatchNorm, and some jobs already lose with more
_STRIDE = 4  # between sizes: a doubling often loses too little to see
_USUAL_MINIATURES = 8  # for the estimate of the time left, the first search for a rate included

Largest = Callable[[float], int]  # the largest allowed size up to this one that fits, which is run if it has not been


class QualitySearch:
    """`run` raises `critical` as sizes prove themselves, so it also serves a search that was stopped."""

    def __init__(self, planned: PlannedRun, on_begin: Callable[[float], None] = lambda samples: None) -> None:
        """`on_begin` is told about how many samples the search will train on."""
        self._planned, self._on_begin = planned, on_begin
        self._miniatures: Miniatures | None = None
        self.critical = 0.0  # sizes up to this train as well as smaller ones in the real run
        self.reason = ""  # why a larger one would not, if that is known

    @property
    def trials(self) -> tuple[QualityTrial, ...]:
        return self._miniatures.trials if self._miniatures else ()

    def rate_at(self, size: int) -> float | None:
        """What the miniatures say of the best rate for the real run."""
        if not self.critical or (miniatures := self._miniatures) is None:
            return None
        good = [each for each in miniatures.sizes if miniatures.shortfall(each) <= TOLERANCE]
        plan = self._planned.plan(size)
        # A miniature decays, so its rate is a peak, and too high for a run that holds its rate.
        factor = for_the_run(plan, max(1, miniatures.steps(size))) * (1.0 if plan.decays else math.sqrt(0.5))
        return miniatures.rate_for(size, min(good, key=lambda each: abs(math.log(each / size)))) * factor

    def run(self, sizes: Sequence[int], largest: Largest) -> None:
        """It ends early where memory or a bound is the tighter limit. Raises `NoAnswer` if sizes cannot be compared."""
        low = self._first_size(sizes, largest)
        if largest(_STRIDE * low) <= low:
            self.critical = math.inf
            return
        miniatures = self._begin(low)
        self.critical = low
        while (high := largest(_STRIDE * low)) > low:
            climb = self._helps if self._planned.is_fixed(high) else self._keeps_up
            if not climb(miniatures, low, max([low, *(size for size in sizes if size <= high / 2)]), high):
                return
            low = high
            if (
                largest(self.critical) < max(size for size in sizes if size <= self.critical)
                or sizes[-1] <= self.critical
            ):
                break
        self.critical = math.inf

    def _first_size(self, sizes: Sequence[int], largest: Largest) -> int:
        planned = self._planned
        fewest, most = (max(2, size // planned.batches_a_step) for size in _FIRST_SIZES)
        first = max([sizes[0], *(size for size in sizes if size <= fewest)])
        for size in (size for size in sizes if first < size <= most):
            if planned.steps(size) * _SHARE < _STEPS or largest(_STRIDE * size) < _STRIDE * size:
                break
            first = size
        return first

    def _begin(self, size: int) -> Miniatures:
        whole = self._planned.steps(size)
        steps = min(max(whole * _SHARE, _FEWEST_STEPS), _MOST_STEPS, whole)
        if steps < _TOO_FEW_STEPS:
            raise NoAnswer(f"The run has only {whole:.0f} steps.")
        if steps >= 64:  # so that the scored quarter holds the same samples at the next sizes
            steps = min(round(steps / 32) * 32, whole)
        self._on_begin(_USUAL_MINIATURES * steps * size)
        self._miniatures = Miniatures(self._planned, size, steps / whole)
        self._miniatures.begin()
        return self._miniatures

    def _keeps_up(self, miniatures: Miniatures, low: int, middle: int, high: int) -> bool:
        """Where a larger batch means fewer steps. Rates are tuned only at a size that seems to lose."""
        if miniatures.steps(high) >= _TOO_FEW_STEPS:
            miniatures.run(high, miniatures.rate_for(high, low))
        is_in_doubt = high not in miniatures.sizes or miniatures.shortfall(high) > TOLERANCE
        for size in sorted({middle, high} - {low}) if is_in_doubt else ():
            if miniatures.steps(size) < _TOO_FEW_STEPS:
                self.reason = (
                    f"miniatures of {miniatures.share:.1%} of the run keep up for as long as they have steps to judge "
                    f"by, so the whole run bears sizes up to about {self.critical:.0f}"
                )
                return False
            if size not in miniatures.sizes:
                miniatures.run(size, miniatures.rate_for(size, low))
            if not miniatures.tune(size, miniatures.best.loss + TOLERANCE * miniatures.fall):
                crossing = _crossing(miniatures, size)
                self.critical = max(miniatures.first, miniatures.stands_for(crossing))
                self.reason = (
                    f"in miniatures of {miniatures.share:.1%} of the run, sizes above about {crossing:.0f} learn less, "
                    f"so the whole run bears up to about {self.critical:.0f}"
                )
                return False
            self.critical = miniatures.stands_for(size)
        self.critical = miniatures.stands_for(high)
        return True

    def _helps(self, miniatures: Miniatures, low: int, middle: int, high: int) -> bool:
        """Where the steps are fixed, a larger batch costs time, and has to earn it."""
        miniatures.run(high, miniatures.rate_for(high, low))
        least = TOLERANCE / 2 * miniatures.fall
        if miniatures.tune(high, miniatures.best_at(low).loss - least):
            self.critical = high
            return True
        self.critical = middle  # a longer run gains more from a larger batch than a miniature does
        self.reason = f"the run's steps are fixed, so a larger size only takes longer: {high} learnt no more than {low}"
        return False


def _crossing(miniatures: Miniatures, failed: int) -> float:
    """The size that loses just the tolerance. The loss grows in proportion at first, so the smallest has some too."""
    first, second, *_ = sizes = [size for size in miniatures.sizes if size <= failed]
    own = max(0.0, miniatures.shortfall(second) - miniatures.shortfall(first)) * first / (second - first)
    points = [(0, 0.0), *((size, miniatures.shortfall(size) + own) for size in sizes)]
    index = max(index for index, (_, lost) in enumerate(points[:-1]) if lost <= TOLERANCE)
    (below, kept), (above, lost) = points[index : index + 2]
    return below + (above - below) * (TOLERANCE - kept) / max(lost - kept, TOLERANCE - kept, 1e-9)
