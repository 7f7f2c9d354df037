"""What `compare` returns."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from finders.plots import ROLES, Line, draw_curves
from finders.records import RunTrial, label_of, percent, shown
from finders.results import Report, Table, mark_for, portable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@attrs.frozen(repr=False)
class Comparison(Report):
    """The best of some settings, and the evidence for it.

    Attributes:
        current: The values that the settings had.
        changes: Those that the answer gives another value. Empty if the current ones are as good as any.
        reason: Why this answer, in a sentence or two.
        tried: False if no other values were run.
        trials: In the order in which they were run. Scores compare only at an equal `share`.
        cut_short: Whether `time_limit` ended the search.
        monitor: What the trials were judged by, if not the training loss.
        noise: How far the gap between the current values and the best others shrank on other batches, and at least a
            tenth of how far the score itself did.
        within_noise: Whether that gap is no larger than this.
        verified: Whether whole runs decided. If not, a change is an estimate.
    """

    current: dict[str, Any]
    changes: dict[str, Any]
    reason: str
    tried: bool = True
    trials: tuple[RunTrial, ...] = ()
    cut_short: bool = False
    monitor: str | None = None
    maximize: bool = False
    noise: float | None = None
    within_noise: bool = False
    verified: bool = False

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Comparison":
        result: Comparison = super().from_dict(fields)
        worst = -math.inf if result.maximize else math.inf
        trials = (each if math.isfinite(each.score) else attrs.evolve(each, score=worst) for each in result.trials)
        return attrs.evolve(result, trials=tuple(trials))

    def suggestion(self) -> dict[str, Any]:
        """A value for each setting that was compared."""
        return self.current | self.changes

    def _answer(self) -> dict[str, Any]:
        return self.suggestion()

    def _before(self) -> dict[str, Any]:
        return self.current

    def _deciding_runs(self) -> Table:
        heading, *rows = self._table()
        return [heading, *(row for row in rows if row[len(self.current)] == rows[0][len(self.current)])] if rows else []

    def _summary(self) -> str:
        mark = mark_for(cut_short=self.cut_short, tried=self.tried)
        return f"Settings: {label_of(self.suggestion())}{mark}. {self.reason}"

    def _table(self) -> Table:
        sign = -1 if self.maximize else 1
        rows = []
        for each in sorted(self.trials, key=lambda trial: (-trial.share, trial.diverged, sign * trial.score)):
            values = [shown(each.settings[name]) for name in self.current]
            score = "diverged" if each.diverged else f"{each.score:.5g}"
            rows.append((*values, percent(each.share), str(each.steps), score, ROLES.get(self._role(each), "")))
        return [(*self.current, "share", "steps", self.monitor or "training loss", ""), *rows]

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        """Draw the curve of every trial, with the last round's leaders in colour."""
        share = max((each.share for each in self.trials), default=0)
        finalists = [each for each in self.trials if each.share == share and not self._role(each)]
        sign = -1 if self.maximize else 1
        runner_up = min(finalists, key=lambda each: sign * each.score, default=None)
        lines = []
        for each in self.trials:
            role = self._role(each) if each.share == share else ""
            if each is runner_up:
                role = "next"
            lines.append(Line(label_of(each.settings), each.curve, role))
        draw_curves(ax, lines, self.monitor, f"Suggestion: {label_of(self.suggestion())}" if suggest else "")

    def _role(self, trial: RunTrial) -> str:
        if portable(trial.settings) == portable(self.current):
            return "yours"
        return "best" if portable(trial.settings) == portable(self.suggestion()) else ""
