"""Statistics of a trial's losses, in which inf is a loss that is not finite, and nan a step without one."""

import math
from collections.abc import Sequence
from statistics import fmean


def finite(losses: Sequence[float]) -> list[float]:
    return [loss for loss in losses if math.isfinite(loss)]


def early_and_late(losses: Sequence[float]) -> tuple[float, float]:
    """The means of the first eighth and of the last quarter. Infinite where there is no finite loss."""
    early, late = losses[: max(1, len(losses) // 8)], losses[-max(1, len(losses) // 4) :]
    return fmean(finite(early) or [math.inf]), fmean(finite(late) or [math.inf])


def spread(values: Sequence[float]) -> float:
    """The sample standard deviation, by `hypot`, which does not overflow on a loss that has blown up."""
    if len(values) < 2:
        return 0.0
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
