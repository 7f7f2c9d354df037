"""The pure search for a size, which is handed the function that runs one.

The largest size that fits is predicted from measured memory and then run, or else found by bisection. On a CPU the
kernel kills a process that takes too much, so only sizes that are expected to fit are run. The first trial is blind,
and a jump in memory cannot be foreseen.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import attrs

MODES = ("power", "binsearch", "throughput", "efficient")
FIRST_SIZE = 8  # the search starts no higher, since the first trial is made blind
MOST_GROWTH = 8  # from one trial to the next
NOISE = 1 << 20  # bytes by which two readings of the same work may differ
NOISE_SHARE = 0.015  # or this share of what a step takes
TRUSTED_SHARE = 0.25  # of the room: once a trial takes this much, the trend may be followed to the limit
AIM = 0.8  # of the margin below the predicted limit: one trial there both confirms the answer and corrects the limit
CLOSE = 0.2  # of the margin: so small a gain is not worth another large trial
BEND = 1.1  # a slope that has grown by this factor is a curve, not noise
PATIENCE = 2  # doublings without a gain, after which throughput is taken to have levelled off
CONTENDERS = 5  # the largest sizes so far: the speed levelled off among them
NEAR_BEST = 0.95  # of the best samples a second
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 20
_KNOWN = 0.015  # of the best speed: the rounds go on until the answer's standard error is this small
_ERROR_OF_A_MEDIAN = 1.86  # times the median deviation, over the root of the count, for normal noise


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


class Cap(NamedTuple):
    """An upper limit on the answer, and the reason for it."""

    size: int
    limit: str  # for `limited_by`
    reason: str


class Answer(NamedTuple):
    size: int  # 0 if nothing fits
    reason: str = ""
    limited_by: str | None = None


class Bracket(NamedTuple):
    fits: int  # the largest size that has run; 0 if none has
    limit: float  # the largest that is believed to fit; inf if every candidate does
    is_predicted: bool = False


def first_size(init_val: int) -> int:
    """Return the small size to try first. It is never 1, as BatchNorm cannot train on one sample."""
    size = max(init_val, 2)
    while size > FIRST_SIZE:
        size //= 2
    return size


@attrs.define
class SizeSearch:
    """Finds the size that a mode asks for. It keeps one trial for each size, in the order in which they ran."""

    _try_size: Callable[[int], SizeTrial]
    init_val: int
    cap: Cap
    start: int  # the size to try first
    margin: float = 0.0
    divides: int | None = None  # the answer must divide this
    is_steady: bool = True  # a size that fits vouches for smaller ones. Under a sampler that groups, it does not
    trials: dict[int, SizeTrial] = attrs.Factory(dict)

    def answer(self, mode: str) -> Answer:
        """Search by a mode. Where nothing is trained, "efficient" is "power". For a fit, `tune.py` has it."""
        if mode == "throughput":
            return self._fastest()
        return self._with_margin() if mode == "binsearch" else self._largest_power()

    def so_far(self) -> Answer:
        """The answer of a search that was stopped. It runs nothing."""
        fitted = self._fitted()
        size = self._up_to(fitted[-1].size)[-1] if fitted else 0
        return Answer(size, "It is the largest that had been seen to fit.", "time")

    def sizes(self) -> list[int]:
        """Return the sizes to choose from: the divisors of `divides`, or `init_val` halved and doubled and the cap."""
        if self.divides is not None:
            small = [size for size in range(1, math.isqrt(self.divides) + 1) if self.divides % size == 0]
            return sorted(size for size in {*small, *(self.divides // size for size in small)} if size <= self.cap.size)
        halved = (self.init_val >> shift for shift in range(self.init_val.bit_length()))
        doubled = (self.init_val << shift for shift in range(self.cap.size.bit_length()))
        return sorted({size for size in (*halved, *doubled) if size < self.cap.size} | {self.cap.size})

    def largest_up_to(self, most: int) -> int:
        """The largest size that fits among `most` and the sizes below it, or 0."""
        return self._largest(self._up_to(most)).fits

    def at_the_limit(self) -> SizeTrial:
        """The trial of the smallest size that has failed, or else that of the largest size."""
        return self.trials[int(min(self._smallest_failure(), max(self.trials)))]

    def _largest_power(self) -> Answer:
        found = self._largest(self.sizes())
        if found.limit == math.inf:
            return self._capped(found.fits)
        larger = next(size for size in self.sizes() if size > found.fits)
        verdict = "would exceed the memory budget" if found.is_predicted else "does not"
        return Answer(found.fits, f"It fits, and {larger} {verdict}.", "memory")

    def _with_margin(self) -> Answer:
        fits, limit, is_predicted = self._largest(range(1, self.cap.size + 1), self.margin)
        if limit == math.inf:
            answer = self._capped(fits)
        else:
            limit = int(limit)
            size = min(fits, max(1, int(limit * (1 - self.margin))))
            seen = f"{fits} ran, and the memory budget ends at about {limit}" if is_predicted else f"{limit} fits"
            answer = Answer(size, f"{seen}; the margin is {self.margin:.0%}.", "memory")
        size = answer.size and self._up_to(answer.size)[-1]
        if size and not self.is_steady and size not in self.trials:
            self.trials[size] = self._try_size(size)
            if not self.trials[size].fits:
                return self._with_margin()
        return answer._replace(size=size)

    def _fastest(self) -> Answer:
        sizes, speeds = self.sizes(), dict[int, float]()
        first = max(0, bisect.bisect_right(sizes, max(self.init_val, 2)) - 1)
        for end in range(first, len(sizes)):
            size = self._largest(sizes[: end + 1]).fits
            if not size:
                return Answer(0)
            speeds[size] = self.trials[size].samples_per_second or 0.0
            earlier = list(speeds.values())[:-PATIENCE]
            is_last = size < sizes[end] or size == sizes[-1]
            if is_last or (earlier and max(earlier) >= NEAR_BEST * max(speeds.values())):
                # Single timings only suggest that it has levelled off.
                best, share, error = self._race(list(speeds)[-CONTENDERS:])
                speeds = {size: self.trials[size].samples_per_second or 0.0 for size in speeds}
                if is_last or best in list(speeds)[:-PATIENCE]:
                    break
        doubt = f": {share:.0%} of its speed in paired timings, give or take {2 * error:.0%}" if share < 1 else ""
        return Answer(best, f"It is the smallest that is not clearly slower than the best{doubt}.", "throughput")

    def _race(self, sizes: Sequence[int]) -> tuple[int, float, float]:
        """Find the smallest size that is about as fast as the best, its speed over that one's, and the error of that.

        Timing in rounds lets a slow spell of the machine hit all sizes alike. Their trials get the median speeds.
        """
        timings: dict[int, list[float]] = {size: [] for size in sizes}
        left = sorted(sizes)
        for turn in range(1, _MOST_ROUNDS + 1):
            for size in sorted(left, reverse=bool(turn % 2)):
                timings[size].append(self._try_size(size).samples_per_second or 0.0)
            shares = _shares_of_the_best({size: timings[size] for size in left})
            if turn >= _FEWEST_ROUNDS:
                left = [size for size, (share, error) in shares.items() if share + 2 * error >= NEAR_BEST]
            if len(left) == 1 or (turn >= _FEWEST_ROUNDS and max(shares[size][1] for size in left[:2]) <= _KNOWN):
                break
        for size, speeds in timings.items():
            self.trials[size] = attrs.evolve(self.trials[size], samples_per_second=median(speeds))
        return left[0], *shares[left[0]]

    def _capped(self, size: int) -> Answer:
        cap = self.cap
        reason = f"It fits, and no more was tried: {cap.reason}."
        if self.divides is not None and self.divides % cap.size:
            reason = f"It is the largest that divides {self.divides}, up to {cap.size}: {cap.reason}."
        return Answer(size, reason, cap.limit)

    def _up_to(self, most: int) -> list[int]:
        """The sizes up to `most`, with `most` itself if that is allowed. If there are none, the smallest."""
        own = [most] if most <= self.cap.size and self.divides is None else []
        return sorted({*(size for size in self.sizes() if size <= most), *own}) or self.sizes()[:1]

    def _smallest_failure(self) -> float:
        return min((size for size, trial in self.trials.items() if not trial.fits), default=math.inf)

    def _fitted(self) -> list[SizeTrial]:
        """The trials below the smallest failure, from the smallest."""
        return [self.trials[size] for size in sorted(self.trials) if size < self._smallest_failure()]

    def _largest(self, sizes: Sequence[int], margin: float = 0.0) -> Bracket:
        """Find the largest of the ascending `sizes` that fits. Costly ones within `margin` of the limit are spared."""
        while True:
            failed, fitted = self._smallest_failure(), self._fitted()
            low = max((each.size for each in fitted if each.size in sizes), default=0)
            untried = sizes[bisect.bisect_right(sizes, low) : bisect.bisect_left(sizes, failed)]
            if not untried:
                return Bracket(low, math.inf if low == sizes[-1] else low)
            if not fitted:
                size = _at_most(min(self.start, failed / 2), untried)
                self.trials[size] = self._try_size(size)
                continue
            outlook = _outlook(fitted)
            limit = min(outlook.limit, _crossing(fitted[-1], self.trials.get(failed)))  # type: ignore[call-overload]
            reach = min(outlook.reach, limit)
            may_be_a_kink = limit < untried[0] <= outlook.at_most  # only a bend in the readings rules out the next size
            if may_be_a_kink and fitted[-1].size + 1 <= 0.9 * reach:
                self.trials[int(reach)] = self._try_size(int(reach))
                continue
            has_margin = low >= limit * (1 - margin) * (1 - CLOSE * margin) and limit < sizes[-1]
            if limit < untried[0] or (has_margin and limit < failed):
                return Bracket(low, max(low, limit), True)
            if limit < 2 * low and failed - 1 <= low * (1 + margin / 4):
                return Bracket(low, low)
            aim = min(reach, limit if limit >= sizes[-1] else limit * (1 - AIM * margin))
            if limit >= failed and aim >= failed * (1 - margin):
                aim = self._step_back(low, failed, limit, margin)
            size = _at_most(aim, untried)
            self.trials[size] = self._try_size(size)

    def _step_back(self, low: int, failed: float, limit: float, margin: float) -> float:
        """Return the size to try after an unexpected failure. If that was near the predicted limit, stay near it."""
        middle = math.sqrt(max(low, 1) * failed) if failed > 4 * low else (low + failed) / 2
        if failed < 0.8 * limit or not margin:
            return middle
        misses = sum(not trial.fits for trial in self.trials.values())
        return max(middle, failed * (1 - margin * 2 ** (misses - 3)))


def _at_most(aim: float, sizes: Sequence[int]) -> int:
    """The largest of the ascending sizes up to `aim`, or else the smallest."""
    return sizes[max(0, bisect.bisect_right(sizes, aim) - 1)]


class _Outlook(NamedTuple):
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
