"""What a search returns or raises: the records of its trials, and its result as text, JSON and a plot."""

import base64
import html
import importlib.util
import io
import json
import math
import types
import typing
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from snapshot import Error, UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class SearchError(Error, RuntimeError):
    """The trials ran, and show that there is no answer. All state is back."""


class UnknownArgument(UsageError, TypeError):
    """A callback was given an argument that it lacks. It is also the TypeError that Python would raise."""


Curve = tuple[tuple[int, float], ...]  # steps taken, and the value there


class Stored:
    """The base of what snapshots and pickles hold. One that was stored before a field existed has its default."""

    __slots__ = ()

    if not TYPE_CHECKING:  # or any misspelt attribute would pass

        def __getattr__(self, name: str) -> object:
            field = attrs.fields_dict(type(self)).get(name)
            if field is None or field.default is attrs.NOTHING:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return field.default


@attrs.frozen
class Details:
    """What the finders read of a trial beside its score. Results do not keep it."""

    losses: tuple[float, ...] = ()  # of each step: inf if it was not finite, and nan if the step returned none
    rates: tuple[float, ...] = ()  # of the first parameter group at each step. Empty if a plateau moves them
    options: str = ""  # the numbers that the optimizers and the schedulers began with
    planned: int = 0  # the steps of the whole run with these settings
    trained: int = 0  # samples
    validated: float = 0.0  # samples in one validation
    step_seconds: float = math.inf  # of the quickest step
    validation_seconds: float = 0.0  # of the quickest validation


@attrs.frozen
class RunTrial(Stored):
    """The run, or a share of it, with some settings.

    Attributes:
        score: The monitored value that the run would keep, or the worst possible one if it diverged.
        curve: Pairs of the steps taken and the monitored value.
        steps: The optimizer steps taken.
        stopped: Whether a finder ended it early, as it was losing or the budget was spent.
    """

    settings: dict[Any, Any]
    score: float
    curve: Curve
    steps: int
    share: float = 1.0
    diverged: bool = False
    stopped: bool = False
    _details: Details = attrs.field(default=Details(), repr=False, eq=False)


def details_of(trial: RunTrial) -> Details:
    return trial._details


@attrs.frozen
class QualityTrial(Stored):
    """A share of the run, at one batch size and rate.

    Attributes:
        loss: Its score: the monitored value that the run would keep, or the training loss of its last quarter.
        shortfall: The part of the best trial's progress that it gives up, among trials of its `share`.
        stands_for: The same as `size`.
        role: "yours", "best" for the answer, or "".
        stopped: Whether it was ended early, as it was losing or the budget was spent.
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
    stopped: bool = False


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


def label_of(settings: Mapping[str, Any], between: str = " ") -> str:
    return ", ".join(f"{name}{between}{shown(value)}" for name, value in settings.items())


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else "100%"


def in_trials_of(share: float) -> str:
    return "in whole runs" if share == 1 else f"in trials of {percent(share)} of the run"


def shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else getattr(value, "__name__", str(value))


Table = Sequence[Sequence[str]]  # the first row is the heading
_FIGURE_SIZE = (9, 4.5)


class MatplotlibMissing(UsageError, ImportError):
    """Plots are an extra."""


class Report(Stored):
    """A result gives `_answer`, `_summary`, `_table` and `_draw`. It gets the rest."""

    __slots__ = ()

    def suggestion(self) -> Any:
        return next(iter(self._answer().values()))

    def _answer(self) -> dict[str, Any]:
        """Each value that is applied, by the name under which it is logged. The suggestion comes first."""
        raise NotImplementedError

    def _before(self) -> dict[str, Any]:
        """The user's own values by the same names, as far as they are known."""
        return {}

    def _deciding_runs(self) -> Table:
        """The scores of the runs that chose between those and the answer."""
        return []

    def _found_too(self) -> dict[str, "Report"]:
        """The results of other finders, by name, that the same search has given."""
        return {}

    def _cut_short(self) -> Any:
        """This answer so far, as the answer of a search that ends here."""
        record: Any = self
        return attrs.evolve(record, cut_short=True)

    def _summary(self) -> str:
        raise NotImplementedError

    def _table(self) -> Table:
        raise NotImplementedError

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """All of it as plain data."""
        record: Any = self
        fields = attrs.asdict(record, filter=lambda field, _: not field.name.startswith("_"))
        return dict(portable({"suggestion": self.suggestion(), **fields}))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Any:
        """The inverse of `to_dict`. A result's first field is its suggestion."""
        record: Any = cls
        return _from_plain(cls, {attrs.fields(record)[0].name: fields["suggestion"], **fields})

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._summary()}>"

    def to_json(self) -> str:
        """Strict JSON: a number that is not finite is null."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def plot(self, suggest: bool = True, show: bool = False, ax: Any = None) -> Any:
        """Draw the evidence, on `ax` if given, and return the matplotlib figure."""
        if not has_matplotlib():
            raise MatplotlibMissing("`plot()` needs matplotlib, which is not installed. Run `pip install matplotlib`.")
        from matplotlib import pyplot

        if ax is None:
            ax = pyplot.figure(figsize=_FIGURE_SIZE, layout="constrained").subplots()
        self._draw(ax, suggest)
        if show:
            pyplot.show()
        return ax.figure

    def __str__(self) -> str:
        table = self._table()
        return self._summary() if len(table) < 2 else f"{self._summary()}\n{aligned(table)}"

    def _repr_html_(self) -> str:
        heading, *rows = self._table()
        lines = [_row("th", heading), *(_row("td", row) for row in rows)]
        text = f"<p>{html.escape(self._summary())}</p>"
        if not rows:
            return text + _image(self)
        return f"{text}<table>{''.join(lines)}</table>{_image(self)}"


def mark_for(*, cut_short: bool, tried: bool) -> str:
    """What follows the answer in a summary, if the search did not run to its end."""
    if cut_short:
        return " (cut short)"
    return "" if tried else " (untried)"


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table)
    return "\n".join(row.rstrip() for row in rows)


def has_matplotlib() -> bool:
    try:
        return importlib.util.find_spec("matplotlib") is not None
    except (ImportError, ValueError):
        return False


def summary_of(report: Report) -> str:
    return report._summary()


def answer_of(report: Report) -> dict[str, Any]:
    return report._answer()


def before_of(report: Report) -> dict[str, Any]:
    return report._before()


def deciding_runs_of(report: Report) -> Table:
    return report._deciding_runs()


def cut_short(report: Report) -> Any:
    return report._cut_short()


def found_with(report: Report) -> dict[str, Report]:
    return report._found_too()


def figure_of(report: Report) -> Any:
    """A figure that pyplot does not know of, so that no window or notebook shows it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=_FIGURE_SIZE, layout="constrained")
    report._draw(figure.subplots(), True)
    return figure


def portable(value: object) -> Any:
    """Lists, dicts, text and finite numbers only: what JSON and `weights_only` checkpoints take."""
    if isinstance(value, Mapping):
        return {key: portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return portable(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else repr(value)


def _from_plain(kind: Any, value: Any) -> Any:
    """Rebuild what `portable` has made plain, by its annotation. For a float, None stands for infinity."""
    parts = typing.get_args(kind)
    if value is None:
        return math.inf if kind is float else None
    if isinstance(kind, types.UnionType):
        return _from_plain(parts[0], value)
    if typing.get_origin(kind) is tuple:
        return tuple(map(_from_plain, [parts[0]] * len(value) if parts[-1] is ... else parts, value))
    if attrs.has(kind):
        stored = [field for field in attrs.fields(kind) if field.name in value]
        return kind(**{field.alias: _from_plain(field.type, value[field.name]) for field in stored})
    return value


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _image(report: Report) -> str:
    if not has_matplotlib():
        return ""
    buffer = io.BytesIO()
    figure_of(report).savefig(buffer, format="png", dpi=90)
    return f'<img alt="The trials" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'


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
