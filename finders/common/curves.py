"""The curves of trials, as data and in a plot."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from finders.common.records import Stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = tuple[tuple[int, float], ...]  # steps taken, and the value there
_BLOWN_UP = 20  # times the best curve's values
_COLOURS = {"yours": "black", "best": "tab:red", "bound": "tab:orange", "next": "tab:orange"}


@attrs.frozen
class QualityTrial(Stored):
    """A share of the run, at one batch size and rate.

    Attributes:
        loss: Its score: the monitored value that the run would keep, or the training loss of its last quarter.
        shortfall: The part of the best trial's progress that it gives up, among trials of its `share`.
        stands_for: The same as `size`.
        role: "yours", "best", "bound" for the worse trial next to the best, or "".
    """

    size: int
    rate: float
    steps: int
    loss: float
    shortfall: float = 0.0
    stands_for: float = 0.0
    share: float = 0.0
    curve: Curve = ()
    role: str = ""


@attrs.frozen
class Line:
    label: str
    curve: Curve
    share_a_step: float  # of the run
    role: str


def quality_trials_from(trials: Sequence[dict[str, Any]]) -> tuple[QualityTrial, ...]:
    """The trials of a result, from what `to_dict` made of them."""
    records = (QualityTrial(**fields) for fields in trials)
    return tuple(attrs.evolve(each, loss=number_from(each.loss), curve=curve_from(each.curve)) for each in records)


def number_from(value: float | None) -> float:
    """A stored number. None stands for infinity, which JSON lacks."""
    return math.inf if value is None else value


def curve_from(points: Sequence[Sequence[Any]]) -> Curve:
    return tuple((step, number_from(value)) for step, value in points)


def label_of(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {shown(value)}" for name, value in settings.items())


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else "100%"


def in_trials_of(share: float) -> str:
    return "in whole runs" if share == 1 else f"in trials of {percent(share)} of the run"


def shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else getattr(value, "__name__", str(value))


def quality_table(trials: Sequence[QualityTrial], monitor: str | None) -> list[tuple[str, ...]]:
    rows = []
    for each in sorted(trials, key=lambda trial: (trial.share, trial.size, trial.rate)):
        share = percent(each.share) if each.share else "-"
        loss = f"{each.loss:.5g}" if math.isfinite(each.loss) else "diverged"
        rows.append((str(each.size), f"{each.rate:.3g}", share, str(each.steps), loss, each.role))
    return [("size", "rate", "share", "steps", monitor or "training loss", ""), *rows]


def draw_quality(ax: "Axes", trials: Sequence[QualityTrial], monitor: str | None, title: str) -> None:
    lines = [
        Line(
            f"size {each.size}, rate {each.rate:.2g}, {percent(each.share)}",
            each.curve,
            each.share / max(1, each.steps),
            each.role,
        )
        for each in trials
    ]
    draw_curves(ax, lines, monitor, title)


def draw_curves(ax: "Axes", lines: Sequence[Line], monitor: str | None, title: str) -> None:
    """Draw the trials. Those with a role are in colour and set the scale, so that a blow-up does not flatten them."""
    lost = sum(not _finite_values(line) for line in lines)
    others = iter([f"other trials ({lost} diverged at once)" if lost else "other trials"])
    styles = {role: itertools.cycle([".-", "s--", "^:"]) for role in _COLOURS}
    for line in sorted(lines, key=lambda each: not each.role):
        points = [(100 * step * line.share_a_step, value) for step, value in line.curve if math.isfinite(value)]
        shares, values = [share for share, _ in points], [value for _, value in points]
        if line.role:
            label, style = _as_text(f"{line.role}: {line.label}"), next(styles[line.role])
            ax.plot(shares, values, style, color=_COLOURS[line.role], markersize=4, label=label, zorder=3)
        else:
            ax.plot(shares, values, ".-", color="silver", linewidth=0.8, label=next(others, None))
    in_view = _in_view(lines)
    span = max(in_view, default=0) - min(in_view, default=0)
    if span > 0:
        ax.set_ylim(min(in_view) - 0.15 * span, max(in_view) + 0.15 * span)
    ax.set(xlabel="Share of the run (%)", ylabel=_as_text(monitor or "training loss"))
    ax.set_title(_as_text(title), fontsize="medium")
    ax.set_xlim(left=0)
    if lines:
        ax.legend(fontsize="small")


def _in_view(lines: Sequence[Line]) -> list[float]:
    best = [value for line in lines if line.role == "best" for value in _finite_values(line)]
    most = _BLOWN_UP * (max(map(abs, best), default=0) or math.inf)
    values = [value for line in lines if line.role for value in _finite_values(line)]
    return [value for value in values if abs(value) <= most]


def _finite_values(line: Line) -> list[float]:
    return [value for _, value in line.curve if math.isfinite(value)]


def _as_text(label: str) -> str:
    """Escape a label: matplotlib would take what stands between two dollar signs for a formula."""
    return label.replace("$", r"\$")
