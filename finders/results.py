"""What all results share: text, HTML, JSON and figures."""

import base64
import html
import importlib.util
import io
import json
import math
import types
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from finders.records import Stored
from snapshot import UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
