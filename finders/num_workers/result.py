"""What `find_num_workers` returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from finders.num_workers.search import WorkerTrial
from finders.results import Report, Table, mark_for
from finders.trial.memory import in_units

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PARTS = {"training": "tab:green", "waiting for data": "tab:orange", "starting the workers": "tab:gray"}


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
        previous: The number that the run had.
    """

    _count: int
    reason: str
    tried: bool = True
    trials: tuple[WorkerTrial, ...] = ()
    waiting: float | None = None
    limited_by: str | None = None
    persistent_workers: bool = False
    cut_short: bool = False
    previous: int | None = None

    def suggestion(self) -> int:
        """The number of workers."""
        return self._count

    def _answer(self) -> dict[str, float | None]:
        return {"num_workers": self._count}

    def _before(self) -> dict[str, int | None]:
        return {"num_workers": self.previous}

    def _summary(self) -> str:
        mark = mark_for(cut_short=self.cut_short, tried=self.tried)
        return f"num_workers={self._count}{mark}. {self.reason}"

    def _table(self) -> Table:
        rows = map(_row_of, self.trials)
        return [("workers", "an epoch", "a batch", "waiting", "starting", "memory"), *rows]

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        _draw_counts(ax, self.trials, self._count if suggest else None)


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


def _draw_counts(ax: "Axes", trials: Sequence[WorkerTrial], answer: int | None) -> None:
    places, parts = range(len(trials)), [_parts_of(trial) for trial in trials]
    if trials:
        for row, (label, color) in enumerate(_PARTS.items()):
            bottoms = [sum(each[:row]) for each in parts]
            ax.bar(places, [each[row] for each in parts], 0.7, bottoms, label=label, color=color)
    ax.set_xticks(places, [f"{trial.workers}\nfailed" if trial.failure else str(trial.workers) for trial in trials])
    ax.set(xlabel="Workers", ylabel="Seconds an epoch", ylim=(0, 1.25 * max(map(sum, parts), default=0) or 1))
    if trials:
        ax.legend(fontsize="small")
    if answer is not None:
        ax.set_title(f"Suggestion: {answer}", color="tab:red", fontsize="medium")
        for place in (place for place in places if trials[place].workers == answer):
            ax.axvline(place, color="tab:red", linestyle="--")


def _parts_of(trial: WorkerTrial) -> tuple[float, float, float]:
    starting = trial.start_seconds or 0.0
    rest = (trial.epoch_seconds or 0.0) - starting
    training = min(rest, trial.batches * (trial.batch_seconds or 0.0) * (1 - (trial.waiting or 0.0)))
    return training, rest - training, starting
