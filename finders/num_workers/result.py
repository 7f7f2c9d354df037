"""What `find_num_workers` returns."""

from typing import TYPE_CHECKING, Any

import attrs

from finders.common.report import Report, Table, mark_for
from finders.num_workers.plot import draw_counts
from finders.num_workers.search import WorkerTrial
from finders.trial.memory import in_units

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@attrs.frozen(repr=False)
class NumWorkersResult(Report):
    """A number of workers for each rank's training loader, and the evidence for it.

    Attributes:
        reason: Why this number, in a few sentences.
        tried: False if this number was not run.
        trials: The numbers that were timed, from the lowest.
        waiting: The share of a step that is spent waiting for data, at this number.
        limited_by: What ruled out more, if the step still waits: "cpus", "max_workers", "memory", "shared_memory",
            "repeats", "may_repeat", "data", "failure" or "time".
        persistent_workers: Whether turning that argument of the DataLoader on would pay.
        cut_short: Whether `time_limit` ended the search.
    """

    _count: int
    reason: str
    tried: bool = True
    trials: tuple[WorkerTrial, ...] = ()
    waiting: float | None = None
    limited_by: str | None = None
    persistent_workers: bool = False
    cut_short: bool = False

    def suggestion(self) -> int:
        """The number of workers."""
        return self._count

    def _answer(self) -> dict[str, float | None]:
        return {"num_workers": self._count}

    def _summary(self) -> str:
        mark = mark_for(cut_short=self.cut_short, tried=self.tried)
        return f"num_workers={self._count}{mark}. {self.reason}"

    def _table(self) -> Table:
        rows = map(_row_of, self.trials)
        return [("workers", "an epoch", "a batch", "waiting", "starting", "memory"), *rows]

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        draw_counts(ax, self.trials, self._count if suggest else None)


def in_time(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:.0f} min"


def _row_of(trial: WorkerTrial) -> tuple[str, ...]:
    if trial.batch_seconds is None:
        return str(trial.workers), "failed", "-", "-", "-", "-"
    epoch, batch = in_time(trial.epoch_seconds or 0.0), in_time(trial.batch_seconds)
    starting = in_time(trial.start_seconds) if trial.start_seconds else "-"
    memory = in_units(trial.memory) if trial.memory else "-"
    return str(trial.workers), epoch, batch, f"{trial.waiting:.0%}", starting, memory


def workers_result_from(fields: dict[str, Any]) -> NumWorkersResult:
    """The inverse of `to_dict`."""
    rest = dict(fields)
    rest["count"], rest["trials"] = rest.pop("suggestion"), tuple(WorkerTrial(**each) for each in rest["trials"])
    return NumWorkersResult(**rest)
