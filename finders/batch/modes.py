"""Which answer is wanted. A mode is a function of a prober and a goal, and a row in `MODES`."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs

from finders.batch.quality import QualitySearch
from finders.batch.search import FIRST_SIZE, Bracket, Prober, first_size
from finders.lr.evidence import NoAnswer

NEAR_BEST = 0.95  # of the best samples a second
PATIENCE = 2  # doublings without a gain, after which throughput is taken to have levelled off
CONTENDER = 0.6  # of the best speed: a size that is slower than this at its first timing is not timed again
ROUNDS = 5  # of timings, each through all the contenders, so that a slow spell of the machine hits them alike


class Cap(NamedTuple):
    """A size that no answer is above."""

    size: int
    limit: str  # for `limited_by`
    reason: str


@attrs.frozen
class Goal:
    init_val: int
    cap: Cap
    margin: float = 0.0
    divides: int | None = None  # the answer must divide this
    quality: QualitySearch | None = None  # where the size changes how the run trains
    current: int | None = None

    @property
    def start(self) -> int:
        return first_size(self.init_val)

    def sizes(self) -> list[int]:
        """The divisors; or `init_val` halved and doubled, and the cap."""
        if self.divides is not None:
            small = [size for size in range(1, math.isqrt(self.divides) + 1) if self.divides % size == 0]
            return sorted(size for size in {*small, *(self.divides // size for size in small)} if size <= self.cap.size)
        halved = (self.init_val >> shift for shift in range(self.init_val.bit_length()))
        doubled = (self.init_val << shift for shift in range(self.cap.size.bit_length()))
        return sorted({size for size in (*halved, *doubled) if size < self.cap.size} | {self.cap.size})


@attrs.frozen
class Answer:
    size: int  # 0 if nothing fits
    reason: str
    limited_by: str | None = None
    speeds: Mapping[int, float] = attrs.Factory(dict)  # where they were measured more than once


def power(prober: Prober, goal: Goal) -> Answer:
    sizes = goal.sizes()
    found = prober.largest(sizes, goal.start)
    if found.limit == math.inf:
        return _capped(found, goal)
    larger = next(size for size in sizes if size > found.fits)
    verdict = "would exceed the memory budget" if found.is_predicted else "does not"
    return Answer(found.fits, f"It fits, and {larger} {verdict}.", "memory")


def binsearch(prober: Prober, goal: Goal) -> Answer:
    found = prober.largest(range(1, goal.cap.size + 1), goal.start, goal.margin)
    if found.limit == math.inf:
        answer = _capped(found, goal)
    else:
        limit = int(found.limit)
        size = min(found.fits, max(1, int(limit * (1 - goal.margin))))
        seen = (
            f"{found.fits} ran, and the memory budget ends at about {limit}" if found.is_predicted else f"{limit} fits"
        )
        answer = Answer(size, f"{seen}; the margin is {goal.margin:.0%}.", "memory")
    if goal.divides is None or not answer.size:
        return answer
    return attrs.evolve(answer, size=max(size for size in goal.sizes() if size <= answer.size))


def throughput(prober: Prober, goal: Goal) -> Answer:
    sizes = goal.sizes()
    speeds: dict[int, float] = {}
    first = max([0, *(index for index, size in enumerate(sizes) if size <= max(goal.init_val, 2))])
    for end in range(first, len(sizes)):
        size = prober.largest(sizes[: end + 1], goal.start).fits
        if not size:
            return Answer(0, "", "memory")
        speeds[size] = prober.run(size).samples_per_second or 0.0
        earlier = list(speeds.values())[:-PATIENCE]
        if size < sizes[end] or (earlier and max(earlier) >= NEAR_BEST * max(speeds.values())):
            break
    timings = {size: list[float]() for size, speed in speeds.items() if speed >= CONTENDER * max(speeds.values())}
    for turn in range(ROUNDS if len(timings) > 1 else 0):
        for size in sorted(timings, reverse=bool(turn % 2)):
            timings[size].append(prober.run_again(size).samples_per_second or speeds[size])
    medians = {size: statistics.median(each or [speeds[size]]) for size, each in timings.items()}
    fastest = max(medians, key=medians.__getitem__)
    size = min(size for size in timings if size == fastest or not _is_clearly_slower(timings[size], timings[fastest]))
    reason = f"It is the smallest that is not clearly slower than the best, {medians[fastest]:,.0f} samples a second."
    return Answer(size, reason, "throughput", medians)


def efficient(prober: Prober, goal: Goal) -> Answer:
    sizes, search = goal.sizes(), goal.quality
    if search is None:
        return power(prober, goal)

    def largest(most: float) -> int:
        return prober.largest([size for size in sizes if size <= most] or sizes[:1], goal.start).fits

    try:
        if largest(goal.start):
            search.run(sizes, largest)
    except NoAnswer as doubt:
        most: float = goal.current or FIRST_SIZE
        limit, reason = None, f"Sizes could not be compared, so it stays near the current one. {doubt}"
    else:
        most, limit, reason = search.critical, "quality", f"The limit is training quality: {search.reason}."
    if most >= sizes[-1] or largest(most) < max([1, *(size for size in sizes if size <= most)]):
        answer = power(prober, goal)
        return (
            attrs.evolve(answer, reason=f"The limit is memory. {answer.reason}")
            if answer.limited_by == "memory"
            else answer
        )
    return Answer(largest(most), reason, limit)


def so_far(prober: Prober, goal: Goal) -> Answer:
    """The answer of a search that was stopped. It runs nothing."""
    failed = min((trial.size for trial in prober.trials if not trial.fits), default=math.inf)
    most = max((trial.size for trial in prober.trials if trial.fits and trial.size < failed), default=0)
    reason = "It is the largest that had been seen to fit."
    if goal.quality is not None:
        most = min(most, int(min(most, goal.quality.critical)) or goal.current or most)
        reason = (
            "It is the largest that had been seen to fit and to train well."
            if goal.quality.critical
            else "It fits, and no size had been seen to train better."
        )
    return Answer(max((size for size in goal.sizes() if size <= most), default=most), reason, "time")


def _is_clearly_slower(speeds: Sequence[float], best: Sequence[float]) -> bool:
    """By more than 5%, and by more than two standard errors on top of that."""
    ratios = [speed / fastest for speed, fastest in zip(speeds, best, strict=True)]
    return statistics.median(ratios) + 2 * statistics.stdev(ratios) / math.sqrt(len(ratios)) < NEAR_BEST


def _capped(found: Bracket, goal: Goal) -> Answer:
    return Answer(found.fits, f"It fits, and no more was tried: {goal.cap.reason}.", goal.cap.limit)


MODES: dict[str, Callable[[Prober, Goal], Answer]] = {
    "power": power,
    "binsearch": binsearch,
    "throughput": throughput,
    "efficient": efficient,
}
