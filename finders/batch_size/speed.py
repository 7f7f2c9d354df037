"""Which sizes are as fast as the best, on a machine whose own speed wanders."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import attrs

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
