"""The largest size that fits: predicted from measured memory and then run, or else found by bisection.

On a CPU the kernel kills a process that takes too much, so only sizes that are expected to fit are run. The first trial
is blind, and a jump in memory cannot be foreseen.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import attrs

FIRST_SIZE = 8  # the search starts no higher, since the first trial is made blind
MOST_GROWTH = 8  # from one trial to the next
NOISE = 1 << 20  # bytes by which two readings of the same work may differ
NOISE_SHARE = 0.015  # or this share of what a step takes
TRUSTED_SHARE = 0.25  # of the room: once a trial takes this much, the trend may be followed to the limit
AIM = 0.8  # of the margin below the predicted limit: one trial there both confirms the answer and corrects the limit
CLOSE = 0.2  # of the margin: so small a gain is not worth another large trial
BEND = 1.1  # a slope that has grown by this factor is a curve, not noise


@attrs.frozen
class SizeTrial:
    """One size that was run. Memory is in bytes, and None where it cannot be measured or the trial failed."""

    size: int
    fits: bool
    peak: int | None = None
    resident: int | None = None  # the part of the peak that stays between steps
    budget: int | None = None
    samples_per_second: float | None = None
    stage: str = "fit"
    rank: int = 0  # the one that failed, or else the one with the least memory to spare
    failure: str = ""


TrySize = Callable[[int], SizeTrial]


def first_size(init_val: int) -> int:
    """Return the small size to try first. It is never 1, as BatchNorm cannot train on one sample."""
    size = max(init_val, 2)
    while size > FIRST_SIZE:
        size //= 2
    return size


@attrs.frozen
class Bracket:
    fits: int  # the largest size that has run; 0 if none has
    limit: float  # the largest that is believed to fit; inf if every candidate does
    is_predicted: bool = False


class Prober:
    """Runs each size at most once, and remembers what it has seen."""

    def __init__(self, try_size: TrySize) -> None:
        self._try_size = try_size
        self.trials: list[SizeTrial] = []

    def run(self, size: int) -> SizeTrial:
        if not any(trial.size == size for trial in self.trials):
            self.trials.append(self._try_size(size))
        return next(trial for trial in self.trials if trial.size == size)

    def at_the_limit(self) -> SizeTrial:
        """Return the trial of the smallest size that has failed, or else that of the largest size."""
        failed = [trial for trial in self.trials if not trial.fits]
        return min(failed, key=_size) if failed else max(self.trials, key=_size)

    def run_again(self, size: int) -> SizeTrial:
        """Run a size for another timing, and do not record the trial."""
        return self._try_size(size)

    def largest(self, sizes: Sequence[int], start: int, margin: float = 0.0) -> Bracket:
        """Find the largest of the ascending `sizes` that fits. Costly ones within `margin` of the limit are spared."""
        while True:
            failed = min((trial.size for trial in self.trials if not trial.fits), default=math.inf)
            fitted = sorted((each for each in self.trials if each.fits and each.size < failed), key=_size)
            low = max((each.size for each in fitted if _index(sizes, each.size) is not None), default=0)
            first, end = bisect.bisect_right(sizes, low), bisect.bisect_left(sizes, failed)
            if first >= end:
                return Bracket(low, math.inf if low == sizes[-1] else low)
            if not fitted:
                self.run(sizes[max(first, bisect.bisect_right(sizes, min(start, failed / 2)) - 1)])
                continue
            outlook = _outlook(fitted)
            limit = min(outlook.limit, _crossing(fitted[-1], next((t for t in self.trials if t.size == failed), None)))
            reach = min(outlook.reach, limit)
            if limit < sizes[first] <= outlook.at_most and fitted[-1].size + 1 <= 0.9 * reach:
                self.run(int(reach))  # the bend that rules out the next size may be a mere kink
                continue
            has_margin = low >= limit * (1 - margin) * (1 - CLOSE * margin) and limit < sizes[-1]
            if limit < sizes[first] or (has_margin and limit < failed):
                return Bracket(low, max(low, limit), True)
            if limit < 2 * low and failed - 1 <= low * (1 + margin / 4):
                return Bracket(low, low)
            aim = min(reach, limit if limit >= sizes[-1] else limit * (1 - AIM * margin))
            if limit >= failed and aim >= failed * (1 - margin):
                aim = self._step_back(low, failed, limit, margin)
            self.run(sizes[min(end - 1, max(first, bisect.bisect_right(sizes, aim) - 1))])

    def _step_back(self, low: int, failed: float, limit: float, margin: float) -> float:
        """Return the size to try after an unexpected failure. If that was near the predicted limit, stay near it."""
        middle = math.sqrt(max(low, 1) * failed) if failed > 4 * low else (low + failed) / 2
        if failed < 0.8 * limit or not margin:
            return middle
        misses = sum(not trial.fits for trial in self.trials)
        return max(middle, failed * (1 - margin * 2 ** (misses - 3)))


@attrs.frozen
class _Outlook:
    limit: float  # as predicted
    reach: float  # the largest size that is safe to try next, where overshooting means being killed
    at_most: float  # the limit if memory bends no further


def _outlook(fitted: list[SizeTrial]) -> _Outlook:
    last = fitted[-1]
    if last.peak is None or last.budget is None or last.resident is None:
        return _Outlook(math.inf, last.size * MOST_GROWTH, math.inf)
    room, passing = last.budget - last.peak, max(last.peak - last.resident, NOISE)
    # These sizes fit even if all that a step takes grows in proportion to the size, and with its square.
    in_proportion = last.size * (1 + room / passing)
    careful = last.size * min(MOST_GROWTH, math.sqrt(1 + room / passing))
    points = _trend([(trial.size, trial.peak) for trial in fitted if trial.peak is not None], passing)
    if not points:
        # The size is not what takes the memory yet. If there is no room, that makes no difference.
        limit = math.inf if room > NOISE else last.size
        return _Outlook(limit, max(careful, min(in_proportion, 2 * last.size)), limit)
    further, is_straight = _further(points, room)
    limit, at_most = last.size + further, last.size + _further(points[:2], room)[0]
    if len(points) < 3 or passing < TRUSTED_SHARE * (passing + room):
        return _Outlook(limit, careful, at_most)
    # Noise, or a start under a peak of another kind such as the optimizer's, can make a slope too gentle to follow.
    return _Outlook(limit, limit if is_straight else in_proportion, at_most)


def _trend(readings: list[tuple[int, int]], passing: int) -> list[tuple[int, int]]:
    """Return sizes and peaks from the largest down, far enough apart for slopes. Empty if memory does not grow."""
    points = readings[-1:]
    for size, peak in reversed(readings):
        if size <= (0.9 if points[-1][1] - peak > 16 * NOISE else 0.7) * points[-1][0]:
            points.append((size, peak))
    falls = (before - after for (_, before), (_, after) in itertools.pairwise(readings))  # which only noise can cause
    noise = max([NOISE, NOISE_SHARE * passing, *falls])
    return points if len(points) > 1 and points[0][1] - points[1][1] >= 2 * noise else []


def _crossing(below: SizeTrial, above: SizeTrial | None) -> float:
    """Return the size at which the budget ends, between two trials. Infinite unless `above` was measured over it."""
    if above is None or above.peak is None or below.peak is None or below.budget is None or above.peak <= below.budget:
        return math.inf
    return below.size + (above.size - below.size) * (below.budget - below.peak) / (above.peak - below.peak)


def _further(points: list[tuple[int, int]], room: int) -> tuple[float, bool]:
    """By how much the size can grow until the room is used, and whether three points show a straight line.

    It follows the last slope, or a parabola if memory bends upwards.
    """
    (size, peak), (size_before, peak_before) = points[:2]
    slope = (peak - peak_before) / (size - size_before)
    if len(points) > 2:
        earlier = (peak_before - points[2][1] + NOISE) / (size_before - points[2][0])
        if slope > BEND * earlier:
            bend = (slope - earlier) / (size - points[2][0])
            tangent = slope + bend * (size - size_before)
            return (math.sqrt(tangent**2 + 4 * bend * room) - tangent) / (2 * bend), False
        return room / slope, slope * BEND**2 > earlier
    return room / slope, False


def _size(trial: SizeTrial) -> int:
    return trial.size


def _index(sizes: Sequence[int], size: int) -> int | None:
    index = bisect.bisect_left(sizes, size)
    return index if index < len(sizes) and sizes[index] == size else None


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


NEAR_BEST = 0.95  # of the best samples a second
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 20
_KNOWN = 0.015  # of the best speed: the rounds go on until the answer's standard error is this small
_ERROR_OF_A_MEDIAN = 1.86  # times the median deviation, over the root of the count, for normal noise


@attrs.frozen
class Race:
    size: int  # the smallest that is not clearly slower than the best
    share: float  # its speed over the best
    error: float
    speeds: Mapping[int, float]


def race(sizes: Sequence[int], speed: Callable[[int], float]) -> Race:
    """Find the smallest size that is about as fast as the best. Timing in rounds lets a slow spell hit all alike."""
    timings: dict[int, list[float]] = {size: [] for size in sizes}
    left = sorted(sizes)
    for turn in range(1, _MOST_ROUNDS + 1):
        for size in sorted(left, reverse=bool(turn % 2)):
            timings[size].append(speed(size))
        shares = _shares_of_the_best({size: timings[size] for size in left})
        if turn >= _FEWEST_ROUNDS:
            left = [size for size, (share, error) in shares.items() if share + 2 * error >= NEAR_BEST]
        if len(left) == 1 or (turn >= _FEWEST_ROUNDS and max(shares[size][1] for size in left[:2]) <= _KNOWN):
            break
    return Race(left[0], *shares[left[0]], {size: median(each) for size, each in timings.items()})


def _shares_of_the_best(timings: Mapping[int, Sequence[float]]) -> dict[int, tuple[float, float]]:
    """Each size's speed over that of the fastest in the same rounds, and the standard error of that."""
    tops = [max(each) or 1.0 for each in zip(*timings.values(), strict=True)]
    best = max(timings.values(), key=lambda each: median(speed / top for speed, top in zip(each, tops, strict=True)))
    shares = {}
    for size, each in timings.items():
        ratios = [speed / (top or 1.0) for speed, top in zip(each, best, strict=True)]
        deviation = median(abs(ratio - median(ratios)) for ratio in ratios)
        shares[size] = median(ratios), _ERROR_OF_A_MEDIAN * deviation / math.sqrt(len(ratios))
    return shares
