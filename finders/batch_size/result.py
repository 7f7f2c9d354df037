"""What `scale_batch_size` returns."""

from typing import TYPE_CHECKING, Any

import attrs

from finders.batch_size.plot import draw_sizes
from finders.batch_size.search import SizeTrial
from finders.common.curves import QualityTrial, draw_quality, quality_table, quality_trials_from
from finders.common.report import Report, Table, aligned, mark_for
from finders.trial.memory import in_units

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@attrs.frozen(repr=False)
class BatchSizeResult(Report):
    """A batch size for one device, and the evidence for it.

    Attributes:
        reason: Why this size, in a sentence.
        tried: False if no size was run.
        trials: The sizes that were run, in the order in which they were.
        val_batch_size: The size for validation, if `val_batch_arg_name` was given.
        accumulate_grad_batches: What reaches `effective_batch_size`, if that was given.
        samples_seen: How many samples were looked at in the search for the largest, of `samples_total`.
        limiting_rank: With several ranks, the one whose memory set the limit.
        notes: What else to know, such as that BatchNorm will see other batches.
        limited_by: What decided: "memory", "quality", "data", "max_val", "max_trials", "effective_batch_size",
            "throughput" or "time". None if sizes could not be compared.
        cut_short: Whether `time_limit` ended the search.
        planned_steps: About how many optimizer steps the run has left at this size, where that is known.
        starves_the_run: Whether this size leaves only a few of them, where a smaller one would leave more.
        quality_trials: The shortened runs that the efficient mode trained.
        learning_rate: The rate that they point to, at this size.
        monitor: What they were judged by, if not the training loss.
    """

    _size: int
    reason: str
    mode: str = "power"
    method: str = "fit"
    tried: bool = True
    trials: tuple[SizeTrial, ...] = ()
    val_batch_size: int | None = None
    accumulate_grad_batches: int | None = None
    samples_seen: int = 0
    samples_total: int | None = None
    limiting_rank: int | None = None
    notes: tuple[str, ...] = ()
    limited_by: str | None = None
    cut_short: bool = False
    planned_steps: int | None = None
    starves_the_run: bool = False
    quality_trials: tuple[QualityTrial, ...] = ()
    learning_rate: float | None = None
    monitor: str | None = None
    _rate_result: Report | None = attrs.field(default=None, eq=False)  # for a call that asks for the rate too

    def suggestion(self) -> int:
        """The batch size."""
        return self._size

    def __str__(self) -> str:
        total = "an unknown number of" if self.samples_total is None else f"{self.samples_total:,}"
        seen = f"\nLooked at {self.samples_seen:,} of {total} samples for the largest." if self.tried else ""
        table = aligned(quality_table(self.quality_trials, self.monitor))
        return Report.__str__(self) + seen + (f"\nShortened runs:\n{table}" if self.quality_trials else "")

    def _found_too(self) -> dict[str, Report]:
        return {} if self._rate_result is None else {"lr_find": self._rate_result}

    def _answer(self) -> dict[str, float | None]:
        return {
            "batch_size": self._size,
            "val_batch_size": self.val_batch_size,
            "accumulate_grad_batches": self.accumulate_grad_batches,
        }

    def _summary(self) -> str:
        mark = mark_for(cut_short=self.cut_short, tried=self.tried)
        head = f"Batch size {self._size}{mark}"
        if self.accumulate_grad_batches is not None:
            head += f", accumulated over {self.accumulate_grad_batches}"
        rank = [] if self.limiting_rank is None else [f"The limit is that of rank {self.limiting_rank}."]
        return " ".join([f"{head}.", self.reason, *rank, *self.notes])

    def _table(self) -> Table:
        rows = map(_row_of, sorted(self.trials, key=lambda trial: (trial.stage, trial.size)))
        return [("stage", "size", "result", "peak memory", "samples/s"), *rows]

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        if any(trial.curve for trial in self.quality_trials):
            draw_quality(ax, self.quality_trials, self.monitor, f"Suggested size: {self._size}" if suggest else "")
            return
        draw_sizes(ax, [trial for trial in self.trials if trial.stage == self.method], self._size if suggest else None)


def _row_of(trial: SizeTrial) -> tuple[str, ...]:
    failure = "over budget" if trial.peak else "out of memory"
    peak = "-" if trial.peak is None else in_units(trial.peak)
    speed = "-" if trial.samples_per_second is None else f"{trial.samples_per_second:,.0f}"
    return trial.stage, str(trial.size), "fits" if trial.fits else failure, peak, speed


def size_result_from(fields: dict[str, Any]) -> BatchSizeResult:
    """The inverse of `to_dict`."""
    rest = dict(fields)
    rest["size"], rest["notes"] = rest.pop("suggestion"), tuple(rest["notes"])
    rest["trials"] = tuple(SizeTrial(**trial) for trial in rest["trials"])
    rest["quality_trials"] = quality_trials_from(rest.get("quality_trials", ()))
    return BatchSizeResult(**rest)
