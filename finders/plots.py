"""The trials of a search as a table, and their curves in a plot."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from finders.records import Curve, QualityTrial, finite, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLOWN_UP = 20  # times the answer's values
COLOURS = {"yours": "black", "best": "tab:red", "next": "tab:orange"}
ROLES = {"yours": "yours", "best": "answer", "next": "runner-up"}


class Line(NamedTuple):
    label: str
    curve: Curve
    role: str


def quality_table(trials: Sequence[QualityTrial], monitor: str | None) -> Sequence[Sequence[str]]:
    rows = []
    for each in trials:
        length = "stopped early" if each.stopped else "whole" if each.share == 1 else percent(each.share)
        score = f"{each.loss:.5g}" if math.isfinite(each.loss) else "diverged"
        rows.append((length, str(each.size or "-"), f"{each.rate:.3g}", score, ROLES.get(each.role, "")))
    table = [("run", "batch size", "rate", monitor or "training loss", ""), *rows]
    return table if any(each.size for each in trials) else [(row[0], *row[2:]) for row in table]


def draw_scores(ax: "Axes", trials: Sequence[QualityTrial], monitor: str | None) -> None:
    """Draw each run's score against its rate."""
    for each in trials:
        if math.isfinite(each.loss):
            ax.plot(each.rate, each.loss, "o", color=COLOURS.get(each.role, "gray"))
            size = f"batch size {each.size}" * (len({trial.size for trial in trials}) > 1)
            text = "\n".join(filter(None, (f"{each.loss:.4g}", size, "stopped early" * each.stopped)))
            ax.annotate(text, (each.rate, each.loss), (5, 5), textcoords="offset points", fontsize="small")
        else:
            ax.plot(each.rate, 0.97, "x", color="gray", transform=ax.get_xaxis_transform(), label="diverged")
    ax.set(xscale="log", ylabel=_as_text(monitor or "training loss"))
    ax.set_xticks([each.rate for each in trials], [f"{each.rate:.3g}" for each in trials], rotation=30)
    ax.minorticks_off()
    ax.set_title("The score of each run", fontsize="medium")
    ax.margins(x=0.35, y=0.25)


def draw_quality(ax: "Axes", trials: Sequence[QualityTrial], monitor: str | None) -> None:
    lines = []
    for each in trials:
        label = f"rate {each.rate:.2g}" + (f", batch size {each.size}" if each.size else "")
        lines.append(Line(label, each.curve, each.role))
    draw_curves(ax, lines, monitor, "The whole runs" if trials[0].share == 1 else "The shortened runs")


def draw_curves(ax: "Axes", lines: Sequence[Line], monitor: str | None, title: str) -> None:
    """Draw the trials. Those with a role are in colour and set the scale, so that a blow-up does not flatten them."""
    others = [line for line in lines if line.role not in COLOURS]
    for line in sorted(lines, key=lambda each: each.role not in COLOURS):
        steps, values = [step for step, _ in line.curve], [value for _, value in line.curve]
        if line.role in COLOURS:
            label = _as_text(f"{ROLES[line.role]}: {line.label}")
            ax.plot(steps, values, ".-", color=COLOURS[line.role], label=label, zorder=3)
        else:
            label = _as_text(line.label) if len(others) < 3 else "others" * (line is others[0])
            ax.plot(steps, values, ".--" if line is others[0] else ".:", color="gray", linewidth=0.8, label=label)
    in_view = _in_view(lines)
    if (span := max(in_view, default=0) - min(in_view, default=0)) > 0:
        ax.set_ylim(min(in_view) - 0.15 * span, max(in_view) + 0.15 * span)
    ax.set(xlabel="Step", ylabel=_as_text(monitor or "training loss"))
    ax.set_title(_as_text(title), fontsize="medium")
    ax.set_xlim(left=0)
    if lines:
        ax.legend(fontsize="small")


def beside(ax: "Axes") -> "Axes | None":
    """Move the Axes to the left half of its place, and return a new one for the right. None if it is in no grid."""
    if (place := ax.get_subplotspec()) is None or ax.figure is None:
        return None
    halves = place.subgridspec(1, 2)
    ax.set_subplotspec(halves[0])
    return ax.figure.add_subplot(halves[1])


def _in_view(lines: Sequence[Line]) -> list[float]:
    best = finite([value for line in lines if line.role == "best" for _, value in line.curve])
    most = _BLOWN_UP * (max(map(abs, best), default=0) or math.inf)
    values = finite([value for line in lines if line.role for _, value in line.curve])
    return [value for value in values if abs(value) <= most]


def _as_text(label: str) -> str:
    """Escape a label: matplotlib would take what stands between two dollar signs for a formula."""
    return label.replace("$", r"\$")
