"""The range test (Smith, 2015): one run at a rising rate, and the classic rules that read a rate off its curve.

The ideas are Lightning's (steepest) and fastai's (valley, slide, minimum). Each rule here looks only at differences
between losses, skips points that are not finite, and returns None when the curve is too short or never falls.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, median

import attrs

from finders.learning_rate.trials import PATIENCE, ROUNDING, Plan, Train, broke_down
from finders.learning_rate.verdict import Verdict
from finders.results import SearchError, finite
from snapshot.interface import whole

Rule = Callable[[Sequence[float], Sequence[float]], float | None]  # from the rates and the smoothed losses
_RANGE = (1e-7, 10.0)  # fastai's. It holds the useful rates of the common optimizers on a loss that is a mean
# Beside a verdict, the plot needs the flat start, the fall and the rise: two decades either side of the usable range.
_AROUND = 100.0
# Beside a verdict the sweep decides nothing. It gets a fifth of `num_training`, and fewer steps in a short run.
_BRIEF_SHARE, _RUN_SHARE = 0.2, 1 / 16
_BRIEF_FEWEST = 6
# The smoothing spans a tenth of the sweep, under a decade of rates, so that the curve lags by little at any length.
_SMOOTHING_SHARE = 0.1
_CALM_STEPS = 8  # fewer losses say too little about the noise between batches to tell a rise from it
_FEWEST_POINTS = 3  # a slope needs a neighbour on each side


@attrs.frozen
class Sweep:
    """One run at a rising rate. `losses` is `raw` smoothed, for the plot and the classic rules."""

    rates: tuple[float, ...]
    losses: tuple[float, ...]
    raw: tuple[float, ...]


class Sweeper:
    """Raises the rate at every step, until the range ends or the loss diverges."""

    def __init__(self, train: Train, plan: Plan) -> None:
        self._train, self._plan = train, plan
        self._rates: Sequence[float] = ()
        self._losses: Sequence[float] = ()

    @property
    def curve(self) -> Sweep:
        """What it has seen so far. Steps with no loss are left out."""
        points = [(rate, loss) for rate, loss in zip(self._rates, self._losses, strict=False) if not math.isnan(loss)]
        raw = tuple(loss for _, loss in points)
        return Sweep(tuple(rate for rate, _ in points), _smoothed(raw, len(self._rates)), raw)

    def run(self, *, brief: bool, around: Verdict | None = None) -> Sweep:
        plan, threshold = self._plan, self._plan.early_stop_threshold
        self._rates = _spaced(*_range(plan, around), sweep_length(plan, brief), plan.mode)
        # Up to the verdict's rate the trials have shown that training is stable, so a rise there is noise.
        safe = sum(rate <= around.rate for rate in self._rates) if around else 0

        def stop(losses: Sequence[float]) -> bool:
            self._losses = losses
            return threshold is not None and len(losses) > safe and _has_diverged(losses, threshold)

        self._losses = self._train(self._rates, stop).losses
        return self.curve


def sweep_length(plan: Plan, brief: bool) -> int:
    if not brief:
        return plan.num_training
    steps = min(_BRIEF_SHARE * plan.num_training, _RUN_SHARE * plan.planned_steps)
    return min(plan.num_training, max(_BRIEF_FEWEST, round(steps)))


def _range(plan: Plan, around: Verdict | None) -> tuple[float, float]:
    low, high = (around.usable[0] / _AROUND, around.usable[1] * _AROUND) if around else _RANGE
    if plan.mode == "linear":
        high /= 10  # even spacing spends nine steps in ten on the top decade, where the loss has long diverged
    # A single given bound may lie beyond the other's default.
    if plan.min_lr is not None:
        low, high = plan.min_lr, max(high, plan.min_lr * _AROUND)
    if plan.max_lr is not None:
        high = plan.max_lr
        if plan.min_lr is None:
            low = min(low, high / _AROUND)
    return low, high


def _spaced(low: float, high: float, count: int, mode: str) -> list[float]:
    if count == 1:
        return [low]
    shares = (i / (count - 1) for i in range(1, count - 1))
    inner = (low + (high - low) * s if mode == "linear" else low * (high / low) ** s for s in shares)
    # The ends are the bounds themselves, since rounding could take a computed end past one.
    return [low, *(min(rate, high) for rate in inner), high]


def _has_diverged(losses: Sequence[float], threshold: float) -> bool:
    """A test by differences. Lightning's multiple of the best loss fails at or below zero."""
    if broke_down(losses):
        return True
    before, recent = finite(losses)[:-PATIENCE], finite(losses)[-PATIENCE:]
    if len(before) < _CALM_STEPS:
        return False
    start = median(before[:_CALM_STEPS])
    noise = fmean(abs(second - first) for first, second in pairwise(before))
    unit = max(start - min(before), noise, ROUNDING * abs(start))
    return min(recent) > min(before) + threshold * unit and min(recent) > max(before[:_CALM_STEPS])


def _smoothed(raw: Sequence[float], steps: int) -> tuple[float, ...]:
    """A moving average that starts as a plain mean, so it has no pull towards zero and moves with a shifted loss."""
    keep = 1 - 1 / max(1.0, _SMOOTHING_SHARE * steps)
    mean, weight, smoothed = 0.0, 0.0, []
    for loss in raw:
        if math.isfinite(loss):
            weight = keep * weight + 1
            mean += (loss - mean) / weight
        smoothed.append(mean if math.isfinite(loss) else math.inf)
    return tuple(smoothed)


def rate_by_rule(rule: Rule, name: str, sweep: Sweep, skip_begin: int | None, skip_end: int | None) -> float:
    count = len(sweep.rates)
    begin = count // 10 if skip_begin is None else whole("skip_begin", skip_begin, 0)
    end = max(0, count - (1 if skip_end is None else whole("skip_end", skip_end, 0)))
    rate = rule(list(sweep.rates[begin:end]), list(sweep.losses[begin:end]))
    if rate is None or not 0 < float(rate) < math.inf:
        raise SearchError(
            f"The rule {name!r} found no rate (it gave {rate!r}) in points {begin} to {end} of a sweep of {count}. "
            "Skip fewer points, raise `num_training`, or use rule='trials'."
        )
    return float(rate)


def steepest(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """The rate at which the loss falls fastest from step to step."""
    rates, losses = _descent(rates, losses)
    return rates[min(range(len(rates)), key=_slopes(losses).__getitem__)] if rates else None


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


RULES: dict[str, Rule] = {"steepest": steepest, "valley": valley, "slide": slide, "minimum": minimum}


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
