"""The range test (Smith, 2015): one run at a rising rate, for the plot and the classic rules."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

from finders.lr.evidence import Plan, Stop, Sweep, Train, Verdict
from finders.lr.trials import PATIENCE, ROUNDING, broke_down, expected_trial_steps

# fastai's range. It holds the useful rates of the common optimizers on a loss that is a mean.
_RANGE = (1e-7, 10.0)
# Beside a verdict, the plot needs the flat start, the fall and the rise: two decades either side of the usable range.
_MARGIN = 100.0
# Beside a verdict the sweep decides nothing, and 25 points of the default 100 draw a readable curve.
_BRIEF_SHARE = 0.25
_BRIEF_FEWEST = 20
# The smoothing spans a tenth of the sweep, under a decade of rates, so that the curve lags by little at any length.
_SMOOTHING_SHARE = 0.1
# Fewer losses than this say too little about the noise between batches to tell a rise from it.
_CALM_STEPS = 8


def sweep(train: Train, plan: Plan, *, brief: bool, around: Verdict | None = None) -> Sweep:
    """Raise the rate at every step, until the range ends or the loss diverges. Steps with no loss are left out."""
    steps = _length(plan, brief)
    rates = _spaced(*_range(plan, around), steps, plan.mode)
    # Up to the verdict's rate the trials have shown that training is stable, so a rise there is noise.
    safe = sum(rate <= around.rate for rate in rates) if around else 0
    run = train(rates, _diverged(plan.early_stop_threshold, safe))
    points = [(rate, loss) for rate, loss in zip(rates, run.losses, strict=False) if not math.isnan(loss)]
    raw = tuple(loss for _, loss in points)
    return Sweep(tuple(rate for rate, _ in points), _smoothed(raw, steps), raw)


def expected_steps(plan: Plan, rule_is_trials: bool) -> int:
    """About how many optimizer steps a whole search takes. A search that has to widen its range takes more."""
    return _length(plan, rule_is_trials) + (expected_trial_steps(plan) if rule_is_trials else 0)


def _length(plan: Plan, brief: bool) -> int:
    if not brief:
        return plan.num_training
    return min(plan.num_training, max(_BRIEF_FEWEST, round(_BRIEF_SHARE * plan.num_training)))


def _range(plan: Plan, around: Verdict | None) -> tuple[float, float]:
    low, high = (around.usable[0] / _MARGIN, around.usable[1] * _MARGIN) if around else _RANGE
    if plan.mode == "linear":
        high /= 10  # even spacing spends nine steps in ten on the top decade, where the loss has long diverged
    # A single given bound may lie beyond the other's default.
    if plan.min_lr is not None:
        low, high = plan.min_lr, max(high, plan.min_lr * _MARGIN)
    if plan.max_lr is not None:
        high = plan.max_lr
        if plan.min_lr is None:
            low = min(low, high / _MARGIN)
    return low, high


def _spaced(low: float, high: float, count: int, mode: str) -> list[float]:
    if count == 1:
        return [low]
    shares = (i / (count - 1) for i in range(1, count - 1))
    inner = (low + (high - low) * s if mode == "linear" else low * (high / low) ** s for s in shares)
    # The ends are the bounds themselves, since rounding could take a computed end past one.
    return [low, *(min(rate, high) for rate in inner), high]


def _diverged(threshold: float | None, safe: int) -> Stop:
    """Lightning stops at `threshold` times the best loss, which fails at or below zero. This uses differences only."""

    def stop(losses: Sequence[float]) -> bool:
        if threshold is None or len(losses) <= safe:
            return False
        if broke_down(losses):
            return True
        finite = [loss for loss in losses if math.isfinite(loss)]
        before, recent = finite[:-PATIENCE], finite[-PATIENCE:]
        if len(before) < _CALM_STEPS:
            return False
        start = statistics.median(before[:_CALM_STEPS])
        noise = statistics.fmean(abs(b - a) for a, b in pairwise(before))
        unit = max(start - min(before), noise, ROUNDING * abs(start))
        return min(recent) > min(before) + threshold * unit and min(recent) > max(before[:_CALM_STEPS])

    return stop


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
