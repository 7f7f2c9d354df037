"""The classic ways to read a rate off one sweep, as pure functions of (rates, smoothed losses).

The ideas are Lightning's (steepest) and fastai's (valley, slide, minimum). Each rule here looks only at differences
between losses, skips points that are not finite, and returns None when the curve is too short or never falls.
"""

import math
from collections.abc import Callable, Sequence

# A slope needs a neighbour on each side.
_FEWEST_POINTS = 3


def steepest(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """The rate at which the loss falls fastest from step to step."""
    rates, losses = _descent(rates, losses)
    if not rates:
        return None
    return rates[min(range(len(rates)), key=_slopes(losses).__getitem__)]


def valley(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """The rate two thirds of the way down the longest chain of falling losses."""
    rates, losses = _descent(rates, losses)
    if not rates:
        return None
    chains: list[list[int]] = []
    for end, loss in enumerate(losses):
        before = max((chain for chain in chains if losses[chain[-1]] > loss), key=len, default=[])
        chains.append([*before, end])
    longest = max(chains, key=len)
    return rates[longest[0] + 2 * (longest[-1] - longest[0]) // 3]


def slide(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """The rate at the left end of a window slid down from the minimum until the slopes at its two ends agree."""
    width = max(1, len(rates) * 15 // 100)  # fastai's window: 15 steps of 100
    rates, losses = _descent(rates, losses)
    if not rates:
        return None
    slopes = _slopes(losses)
    # fastai's tolerance is a fixed number; a share of the steepest slope means the same at any scale of loss.
    tolerance = abs(min(slopes)) / 4
    right = len(rates) - 1
    while right > width and abs(slopes[right] - slopes[right - width]) > tolerance:
        right -= 1
    return rates[max(0, right - width)]


def minimum(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """A tenth of the rate at the lowest loss, but no less than the first rate, which may be the user's bound."""
    rates, _ = _descent(rates, losses)
    return max(rates[0], rates[-1] / 10) if rates else None


RULES: dict[str, Callable[[Sequence[float], Sequence[float]], float | None]] = {
    "steepest": steepest,
    "valley": valley,
    "slide": slide,
    "minimum": minimum,
}


def _descent(rates: Sequence[float], losses: Sequence[float]) -> tuple[list[float], list[float]]:
    """The finite points up to the lowest loss. Past it, a fall is only the recovery from a spike."""
    points = [(rate, loss) for rate, loss in zip(rates, losses, strict=True) if math.isfinite(loss)]
    if len(points) < _FEWEST_POINTS:
        return [], []
    lowest = min(range(len(points)), key=lambda i: points[i][1])
    kept = points[: lowest + 1] if lowest else []
    return [rate for rate, _ in kept], [loss for _, loss in kept]


def _slopes(losses: Sequence[float]) -> list[float]:
    last = len(losses) - 1
    spans = ((max(0, i - 1), min(last, i + 1)) for i in range(len(losses)))
    return [(losses[right] - losses[left]) / (right - left) for left, right in spans]
