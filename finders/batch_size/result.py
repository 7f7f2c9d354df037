"""What `scale_batch_size` returns."""

import math
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.search import SizeTrial
from finders.results import (
    QualityTrial,
    Report,
    Table,
    aligned,
    beside,
    draw_choice,
    draw_points,
    draw_quality,
    quality_table,
)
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
        quality_trials: The shortened runs in which the efficient mode compared sizes, by their training loss.
        learning_rate: The rate that goes with the efficient size.
        monitor: What decided between those two and the current values, if not the training loss.
        previous: The size that the run had.
        attr_name: The attribute that the efficient mode's size is a value for, if any.
        error: What the user's code raised at another size, where the efficient mode has therefore not taken that.
    """

    _setting = "batch_size"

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
    previous: int | None = None
    attr_name: str | None = None
    error: str | None = None

    def suggestion(self) -> int:
        """The batch size."""
        return self._size

    def __str__(self) -> str:
        lines = [Report.__str__(self)]
        if self.tried:
            total = "an unknown number of" if self.samples_total is None else f"{self.samples_total:,}"
            lines.append(f"Looked at {self.samples_seen:,} of {total} samples for the largest.")
        if self.quality_trials:
            lines += ["Shortened runs:", aligned(quality_table(self.quality_trials, None))]
        return "\n".join(lines)

    def _found_too(self) -> dict[str, Report]:
        return {} if self._rate_result is None else {"lr_find": self._rate_result}

    def _cut_short(self) -> "BatchSizeResult":
        rate_result = self._rate_result and self._rate_result._cut_short()
        return attrs.evolve(self, cut_short=True, limited_by="time", rate_result=rate_result)

    def _answer(self) -> dict[str, float | None]:
        return {
            "batch_size": self._size,
            "val_batch_size": self.val_batch_size,
            "accumulate_grad_batches": self.accumulate_grad_batches,
        }

    def _summary(self) -> str:
        head = f"Batch size {self._size or 'unknown'}{self._mark}"
        if self.accumulate_grad_batches is not None:
            head += f", accumulated over {self.accumulate_grad_batches}"
        rank = [] if self.limiting_rank is None else [f"The limit is that of rank {self.limiting_rank}."]
        return " ".join([f"{head}.", self.reason, *rank, *self.notes])

    def _table(self) -> Table:
        rows = [("stage", "size", "result", "peak memory", "samples/s")]
        for trial in sorted(self.trials, key=lambda trial: (trial.stage, trial.size)):
            failure = "over budget" if trial.peak else "out of memory"
            peak = "-" if trial.peak is None else in_units(trial.peak)
            speed = "-" if trial.samples_per_second is None else f"{trial.samples_per_second:,.0f}"
            rows.append((trial.stage, str(trial.size), "fits" if trial.fits else failure, peak, speed))
        return rows

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        """Draw the curves of the shortened runs, or else the memory and the speed against the size."""
        if any(trial.curve for trial in self.quality_trials):
            return draw_quality(ax, self.quality_trials, None)
        trials = [each for each in self.trials if each.stage == self.method]
        failed = [each.size for each in trials if not each.fits]
        peaks = {each.size: each.peak / 1e6 for each in trials if each.peak}
        speeds = {each.size: each.samples_per_second for each in trials if each.samples_per_second}
        budget = min((each.budget / 1e6 for each in trials if each.budget), default=math.inf)
        if budget < 3 * max(peaks.values(), default=0):  # further off, it would flatten the rest
            ax.axhline(budget, color="tab:blue", linestyle=":", label="budget")
        for panel, points, unit in ((ax, peaks, "Memory (MB)"), (beside(ax), speeds, "Samples a second")):
            if panel is not None:
                draw_points(panel, points, "", failed, "does not fit")
                draw_choice(panel, None, self._size if suggest else None)
                panel.set_xscale("log", base=2)
                panel.xaxis.set_major_formatter("{x:g}")
                panel.set(xlabel="Batch size", ylabel=unit)
                panel.set_ylim(0, 1.15 * panel.get_ylim()[1])  # from zero, or noise would look like a trend
