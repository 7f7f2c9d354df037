"""Which answer is wanted. A mode is a function of a prober and a goal, and a row in `MODES`."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from finders.batch_size.search import Bracket, Prober, first_size
from finders.batch_size.speed import NEAR_BEST, race

PATIENCE = 2  # doublings without a gain, after which throughput is taken to have levelled off
CONTENDERS = 5  # the largest sizes so far: the speed levelled off among them


class Cap(NamedTuple):
    """An upper limit on the answer, and the reason for it."""

    size: int
    limit: str  # for `limited_by`
    reason: str


@attrs.frozen
class Goal:
    init_val: int
    cap: Cap
    margin: float = 0.0
    divides: int | None = None  # the answer must divide this
    start: int = attrs.Factory(lambda self: first_size(self.init_val), takes_self=True)

    def sizes(self) -> list[int]:
        """Return the sizes to choose from: the divisors of `divides`, or `init_val` halved and doubled and the cap."""
        if self.divides is not None:
            small = [size for size in range(1, math.isqrt(self.divides) + 1) if self.divides % size == 0]
            return sorted(size for size in {*small, *(self.divides // size for size in small)} if size <= self.cap.size)
        halved = (self.init_val >> shift for shift in range(self.init_val.bit_length()))
        doubled = (self.init_val << shift for shift in range(self.cap.size.bit_length()))
        return sorted({size for size in (*halved, *doubled) if size < self.cap.size} | {self.cap.size})

    def up_to(self, most: float) -> list[int]:
        """Return the sizes up to `most`, with `most` itself if that is allowed. If there are none, the smallest."""
        sizes = self.sizes()
        own = [int(most)] if most <= self.cap.size and self.divides is None else []
        return sorted({*(size for size in sizes if size <= most), *own}) or sizes[:1]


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
        is_last = size < sizes[end] or size == sizes[-1]
        if is_last or (earlier and max(earlier) >= NEAR_BEST * max(speeds.values())):
            # Single timings only suggest that it has levelled off.
            found = race(list(speeds)[-CONTENDERS:], lambda size: prober.run_again(size).samples_per_second or 0.0)
            speeds |= found.speeds
            if is_last or found.size in list(speeds)[:-PATIENCE]:
                break
    doubt = f": {found.share:.0%} of its speed in paired timings, give or take {2 * found.error:.0%}"
    reason = f"It is the smallest that is not clearly slower than the best{doubt if found.share < 1 else ''}."
    return Answer(found.size, reason, "throughput", speeds)


def so_far(prober: Prober, goal: Goal) -> Answer:
    """The answer of a search that was stopped. It runs nothing."""
    failed = min((trial.size for trial in prober.trials if not trial.fits), default=math.inf)
    fitted = [trial.size for trial in prober.trials if trial.fits and trial.size < failed]
    most = max(fitted, default=0)
    size = goal.up_to(most)[-1] if most else 0
    return Answer(size, "It is the largest that had been seen to fit.", "time")


def _capped(found: Bracket, goal: Goal) -> Answer:
    reason = f"It fits, and no more was tried: {goal.cap.reason}."
    if goal.divides is not None and goal.divides % goal.cap.size:
        reason = f"It is the largest that divides {goal.divides}, up to {goal.cap.size}: {goal.cap.reason}."
    return Answer(found.fits, reason, goal.cap.limit)


MODES: dict[str, Callable[[Prober, Goal], Answer]] = {
    "power": power,
    "binsearch": binsearch,
    "throughput": throughput,
    "efficient": power,  # where nothing is trained. For a fit, it is the search of `tune.py`
}
