"""What a search returns or raises: the records of its trials, and its result as text, JSON, HTML and a plot."""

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
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs

from snapshot import Error, UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = tuple[tuple[int, float], ...]  # steps taken, and the value there
Table = Sequence[Sequence[str]]  # the first row is the heading
SHORTEST = 1e-9  # a share at which a trial has its fewest steps
_FIGURE_SIZE = (9, 4.5)
_BLOWN_UP = 20  # times the answer's values
COLOURS = {"yours": "black", "best": "tab:red", "next": "tab:orange", "bold": "tab:orange"}
ROLES = {"yours": "yours", "best": "answer", "next": "runner-up", "bold": "may overfit"}


class SearchError(Error, RuntimeError):
    """The trials ran, and show that there is no answer. All state is back."""


class FatalSearchError(SearchError):
    """The run cannot go on after this search: a trial has left the device unusable, or another rank has failed."""


class MatplotlibMissing(UsageError, ImportError):
    """Plots are an extra."""


def no_batches(stage: str = "train") -> UsageError:
    limit = f"limit_{stage.replace('validate', 'val')}_batches"
    return UsageError(
        f"The {stage} loader is empty, or {limit} is 0, so there is nothing to search on. Give it batches."
    )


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
    samples_a_step: float = 0.0
    validated: float = 0.0  # samples in one validation
    step_seconds: float = math.inf  # of the quickest step
    validation_seconds: float = 0.0  # of the quickest validation
    finished: float | None = None  # the score of the model that a whole run ends with, if it has not validated that
    has_unknown_end: bool = False  # as the user's hooks have failed in that validation
    size_bias: float = 0.0  # what its model's score gains if it is validated at the user's batch size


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
        shortfall, stands_for: Only results that an earlier release has stored tell anything by these.
        role: "yours", "best" for the answer, "bold" for a winner whose rate may overfit a long run, or "".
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


class Report(Stored):
    """The base of the results. A subclass gives `_setting`, `_summary`, `_table` and `_draw`, and gets the rest.

    The methods with an underscore are for this package and the facades, and no promise to users.
    """

    __slots__ = ()
    _setting: ClassVar[str]  # the name under which the suggestion is logged

    def suggestion(self) -> Any:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """All of it as plain data."""
        fields = attrs.asdict(self._record, filter=lambda field, _: not field.name.startswith("_"))
        return portable({"suggestion": self.suggestion(), **fields})

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Any:
        """The inverse of `to_dict`. A result's first field is its suggestion."""
        record: Any = cls
        return _from_plain(cls, {attrs.fields(record)[0].name: fields["suggestion"], **fields})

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

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._summary()}>"

    def __str__(self) -> str:
        table = self._table()
        return self._summary() if len(table) < 2 else f"{self._summary()}\n{aligned(table)}"

    def _repr_html_(self) -> str:
        heading, *rows = self._table()
        page = f"<p>{html.escape(self._summary())}</p>"
        if rows:
            page += f"<table>{_row('th', heading)}{''.join(_row('td', row) for row in rows)}</table>"
        if has_matplotlib():
            self._figure().savefig(image := io.BytesIO(), format="png", dpi=90)
            page += f'<img alt="The trials" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
        return page

    def _figure(self) -> Any:
        """A figure that pyplot does not know of, so that no window or notebook shows it."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=_FIGURE_SIZE, layout="constrained")
        self._draw(figure.subplots(), True)
        return figure

    @property
    def _record(self) -> Any:
        return self

    @property
    def _mark(self) -> str:
        """What follows the answer in a summary, if the search did not run to its end."""
        if self._record.cut_short:
            return " (cut short)"
        return "" if self._record.tried else " (untried)"

    def _answer(self) -> dict[str, Any]:
        """Each value that is applied, by the name under which it is logged. The suggestion comes first."""
        return {self._setting: self.suggestion()}

    def _before(self) -> dict[str, Any]:
        """The user's own values by the same names, as far as they are known."""
        return {self._setting: self._record.previous}

    def _deciding_runs(self) -> Table:
        """The scores of the runs that chose between those and the answer."""
        return []

    def _found_too(self) -> dict[str, "Report"]:
        """The results of other finders, by name, that the same search has given."""
        return {}

    def _cut_short(self) -> Any:
        """This answer so far, as the answer of a search that ends here."""
        return attrs.evolve(self._record, cut_short=True)

    def _summary(self) -> str:
        raise NotImplementedError

    def _table(self) -> Table:
        raise NotImplementedError

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        raise NotImplementedError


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


def finite(losses: Sequence[float]) -> list[float]:
    return [loss for loss in losses if math.isfinite(loss)]


def early_and_late(losses: Sequence[float]) -> tuple[float, float]:
    """The means of the first eighth and of the last quarter. Infinite where there is no finite loss."""
    early, late = losses[: max(1, len(losses) // 8)], losses[-max(1, len(losses) // 4) :]
    return fmean(finite(early) or [math.inf]), fmean(finite(late) or [math.inf])


def label_of(settings: Mapping[str, Any], between: str = " ") -> str:
    return ", ".join(f"{name}{between}{shown(value)}" for name, value in settings.items())


def shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else getattr(value, "__name__", str(value))


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else "100%"


def in_trials_of(share: float) -> str:
    return "in whole runs" if share == 1 else f"in trials of {percent(share)} of the run"


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table)
    return "\n".join(row.rstrip() for row in rows)


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def quality_table(trials: Sequence[QualityTrial], monitor: str | None) -> Sequence[Sequence[str]]:
    rows = []
    for each in trials:
        length = "stopped early" if each.stopped else "whole" if each.share == 1 else percent(each.share)
        score = f"{each.loss:.5g}" if math.isfinite(each.loss) else "diverged"
        rows.append((length, str(each.size or "-"), f"{each.rate:.3g}", score, ROLES.get(each.role, "")))
    table = [("run", "batch size", "rate", monitor or "training loss", ""), *rows]
    return table if any(each.size for each in trials) else [(row[0], *row[2:]) for row in table]


def has_matplotlib() -> bool:
    try:
        return importlib.util.find_spec("matplotlib") is not None
    except (ImportError, ValueError):
        return False


def draw_points(ax: "Axes", points: Mapping[Any, float], label: str, failed: Sequence[float], failure: str) -> None:
    """Draw a measurement against the value on trial. The values that have `failed` are marked along the top."""
    ax.plot(sorted(points), [points[each] for each in sorted(points)], "o-", color="tab:blue", label=label)
    if failed:
        ax.plot(failed, [0.97] * len(failed), "x", color="tab:red", transform=ax.get_xaxis_transform(), label=failure)
    ax.margins(x=0.15, y=0.12)


def draw_choice(ax: "Axes", yours: float | None, answer: float | None) -> None:
    """Mark the user's value and the answer, and add the legend."""
    spec = ".3g" if isinstance(answer or yours, float) else ""
    if yours is not None and yours != answer:
        ax.axvline(yours, color="black", linestyle="--", label=f"yours: {yours:{spec}}")
    if answer is not None:
        whose = "yours, and the answer" if yours == answer else "answer"
        ax.axvline(answer, color="tab:red", linestyle="--", label=f"{whose}: {answer:{spec}}")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")


class Line(NamedTuple):
    label: str
    curve: Curve
    role: str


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
            label = as_text(f"{ROLES[line.role]}: {line.label}")
            ax.plot(steps, values, ".-", color=COLOURS[line.role], label=label, zorder=3)
        elif len(others) < 3:
            style = ".--" if line is others[0] else ".:"
            ax.plot(steps, values, style, color="gray", linewidth=0.8, label=as_text(line.label))
        else:
            ax.plot(steps, values, ".:", color="gray", linewidth=0.8, label="others" if line is others[0] else "")
    best = finite([value for line in lines if line.role == "best" for _, value in line.curve])
    most = _BLOWN_UP * (max(map(abs, best), default=0) or math.inf)
    in_view = finite([value for line in lines if line.role for _, value in line.curve if abs(value) <= most])
    if (span := max(in_view, default=0) - min(in_view, default=0)) > 0:
        ax.set_ylim(min(in_view) - 0.15 * span, max(in_view) + 0.15 * span)
    ax.set(xlabel="Step", ylabel=as_text(monitor or "training loss"), xlim=(0, None))
    ax.set_title(as_text(title), fontsize="medium")
    if lines:
        ax.legend(fontsize="small")


def beside(ax: "Axes") -> "Axes | None":
    """Move the Axes to the left half of its place, and return a new one for the right. None if it is in no grid."""
    if (place := ax.get_subplotspec()) is None or ax.figure is None:
        return None
    halves = place.subgridspec(1, 2)
    ax.set_subplotspec(halves[0])
    return ax.figure.add_subplot(halves[1])


def as_text(label: str) -> str:
    """Escape a label: matplotlib would take what stands between two dollar signs for a formula."""
    return label.replace("$", r"\$")
