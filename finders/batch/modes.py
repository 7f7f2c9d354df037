"""Which answer is wanted. A mode is a function of a prober and a goal, and a row in `MODES`."""

import math
from collections.abc import Callable

import attrs

from finders.batch.search import FIRST_SIZE, Bracket, Prober

NEAR_BEST = 0.95  # of the best samples a second; closer than this, timings differ by noise
PATIENCE = 2  # doublings without a gain, after which throughput is taken to have levelled off


@attrs.frozen
class Goal:
    init_val: int
    cap: int  # no answer is above this
    cap_reason: str
    margin: float = 0.0
    divides: int | None = None  # the answer must divide this

    @property
    def start(self) -> int:
        """Not 1 if that can be helped: BatchNorm cannot train on one sample."""
        size = max(self.init_val, 2)
        while size > FIRST_SIZE:
            size //= 2
        return size

    def sizes(self) -> list[int]:
        """The divisors; or `init_val` halved and doubled, and the cap."""
        if self.divides is not None:
            small = [size for size in range(1, math.isqrt(self.divides) + 1) if self.divides % size == 0]
            return sorted(size for size in {*small, *(self.divides // size for size in small)} if size <= self.cap)
        halved = (self.init_val >> shift for shift in range(self.init_val.bit_length()))
        doubled = (self.init_val << shift for shift in range(self.cap.bit_length()))
        return sorted({size for size in (*halved, *doubled) if size < self.cap} | {self.cap})


@attrs.frozen
class Answer:
    size: int  # 0 if nothing fits
    reason: str
    is_limited_by_memory: bool = False


def power(prober: Prober, goal: Goal) -> Answer:
    sizes = goal.sizes()
    found = prober.largest(sizes, goal.start)
    if found.limit == math.inf:
        return _capped(found, goal)
    larger = next(size for size in sizes if size > found.fits)
    verdict = "would exceed the memory budget" if found.is_predicted else "does not"
    return Answer(found.fits, f"It fits, and {larger} {verdict}.", True)


def binsearch(prober: Prober, goal: Goal) -> Answer:
    found = prober.largest(range(1, goal.cap + 1), goal.start, goal.margin)
    if found.limit == math.inf:
        answer = _capped(found, goal)
    else:
        limit = int(found.limit)
        size = min(found.fits, max(1, int(limit * (1 - goal.margin))))
        seen = (
            f"{found.fits} ran, and the memory budget ends at about {limit}" if found.is_predicted else f"{limit} fits"
        )
        answer = Answer(size, f"{seen}; the margin is {goal.margin:.0%}.", True)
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
            return Answer(0, "", True)
        speeds[size] = prober.run(size).samples_per_second or 0.0
        earlier = list(speeds.values())[:-PATIENCE]
        if size < sizes[end] or (earlier and max(earlier) >= NEAR_BEST * max(speeds.values())):
            break
    best = max(speeds.values())
    size = min(size for size, speed in speeds.items() if speed >= NEAR_BEST * best)
    return Answer(
        size, f"It is the smallest within {1 - NEAR_BEST:.0%} of the best speed, {best:,.0f} samples a second."
    )


def _capped(found: Bracket, goal: Goal) -> Answer:
    return Answer(found.fits, f"It fits, and no more was tried: {goal.cap_reason}.")


MODES: dict[str, Callable[[Prober, Goal], Answer]] = {"power": power, "binsearch": binsearch, "throughput": throughput}
