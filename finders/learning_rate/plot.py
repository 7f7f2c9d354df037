"""The picture of a learning-rate search."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from finders.learning_rate.evidence import RateTrial, Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARGIN = 4.0  # times the rate, on each side of the trials


def draw_trials(ax: "Axes", trials: Sequence[RateTrial], monitor: str | None, untrained: float | None) -> None:
    """Plot the longest trials' scores by rate. Trials that diverged or were given up are marked along the top."""
    longest = max(trial.steps for trial in trials)
    deciding = sorted((each.rate, each.score) for each in trials if each.steps == longest and not each.diverged)
    rates = [rate for rate, _ in deciding] or [trial.rate for trial in trials]
    ax.plot(*zip(*deciding, strict=True), "o-", color="tab:blue", label=f"trials of {longest} steps")
    if untrained is not None:
        ax.axhline(untrained, color="tab:gray", linestyle=":", label="before training")
    shortest = min(trial.steps for trial in trials)
    lost = []
    for each in trials:
        was_given_up = shortest < each.steps < longest and each.rate > max(rates)
        if (each.diverged or was_given_up) and each.rate <= _MARGIN * max(rates):
            lost.append(each.rate)
    if lost:
        top = ax.get_xaxis_transform()
        ax.plot(lost, [0.97] * len(lost), "x", color="tab:red", transform=top, label="diverged or fell behind")
    ax.set(xscale="log", ylabel=monitor or "Training loss late in the trial")
    ax.margins(x=0.15, y=0.12)


def draw_sweep(ax: "Axes", sweep: Sweep, mode: str) -> None:
    ax.plot(sweep.rates, sweep.losses, color="tab:blue", label="sweep")
    losses = [loss for loss in sweep.losses if math.isfinite(loss)]
    first_quarter = losses[: max(1, len(losses) // 4)]
    span = max(first_quarter) - min(losses) if losses else 0.0
    if span > 0:
        # A diverging loss would flatten the part that matters.
        ax.set_ylim(min(losses) - 0.08 * span, min(losses) + 1.6 * span)
    ax.set(xscale="log" if mode == "exponential" else "linear", ylabel="Training loss")
