"""What `scale_batch_size` returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.search import SizeTrial
from finders.results import QualityTrial, Report, Table, aligned, cut_short, draw_quality, mark_for, quality_table
from finders.trial.memory import in_units

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GAP = 0.06  # between the panels of a plot, as a share of one's height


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
        total = "an unknown number of" if self.samples_total is None else f"{self.samples_total:,}"
        seen = f"\nLooked at {self.samples_seen:,} of {total} samples for the largest." if self.tried else ""
        table = aligned(quality_table(self.quality_trials, None))
        return Report.__str__(self) + seen + (f"\nShortened runs:\n{table}" if self.quality_trials else "")

    def _found_too(self) -> dict[str, Report]:
        return {} if self._rate_result is None else {"lr_find": self._rate_result}

    def _before(self) -> dict[str, int | None]:
        return {"batch_size": self.previous}

    def _cut_short(self) -> "BatchSizeResult":
        rate_result = self._rate_result and cut_short(self._rate_result)
        return attrs.evolve(self, cut_short=True, limited_by="time", rate_result=rate_result)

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
            draw_quality(ax, self.quality_trials, None)
            return
        _draw_sizes(ax, [trial for trial in self.trials if trial.stage == self.method], self._size if suggest else None)


def _row_of(trial: SizeTrial) -> tuple[str, ...]:
    failure = "over budget" if trial.peak else "out of memory"
    peak = "-" if trial.peak is None else in_units(trial.peak)
    speed = "-" if trial.samples_per_second is None else f"{trial.samples_per_second:,.0f}"
    return trial.stage, str(trial.size), "fits" if trial.fits else failure, peak, speed


def _draw_sizes(ax: "Axes", trials: Sequence[SizeTrial], answer: int | None) -> None:
    """Draw speed and memory against the size. The caller gives one Axes, so the two panels are set into it."""
    trials = sorted(trials, key=lambda trial: trial.size)
    panels = [ax.inset_axes((0, bottom, 1, (1 - _GAP) / 2), sharex=ax) for bottom in (0.5, 0)]
    _draw_speed(panels[0], trials)
    _draw_memory(panels[1], trials)
    sizes = [trial.size for trial in trials] or [answer or 1]
    ax.set_xscale("log", base=2)
    ax.set(xlim=(min(sizes) / 1.4, max(sizes) * 1.4), xlabel="Batch size", yticks=[], frame_on=False)
    ax.xaxis.set_major_formatter("{x:g}")
    if answer is not None:
        ax.axvline(answer, color="tab:red", linestyle="--", zorder=10)
        ax.set_title(f"Suggestion for the run: {answer}", color="tab:red", fontsize="medium")
    for panel in panels:
        panel.tick_params(labelbottom=False)
        panel.set_ylim(0, 1.15 * panel.get_ylim()[1])  # from zero, or noise would look like a trend
        if panel.get_legend_handles_labels()[0]:
            panel.legend(fontsize="small", loc="best")


def _draw_speed(ax: "Axes", trials: Sequence[SizeTrial]) -> None:
    timed = [trial for trial in trials if trial.samples_per_second]
    ax.plot(
        [trial.size for trial in timed], [trial.samples_per_second or 0 for trial in timed], "s-", color="tab:orange"
    )
    ax.set(ylabel="Samples a second")


def _draw_memory(ax: "Axes", trials: Sequence[SizeTrial]) -> None:
    measured = [trial for trial in trials if trial.peak and trial.budget]
    if measured:
        peaks = [(trial.peak or 0) / 1e6 for trial in measured]
        ax.plot([trial.size for trial in measured], peaks, "o-", color="tab:blue")
        budget = (measured[-1].budget or 0) / 1e6
        if budget < 3 * max(peaks):  # further off, it would flatten the rest
            ax.axhline(budget, color="tab:blue", linestyle=":", label="budget")
    failed = [trial.size for trial in trials if not trial.fits]
    if failed:
        top = ax.get_xaxis_transform()
        ax.plot(failed, [0.93] * len(failed), "x", color="tab:red", transform=top, label="does not fit")
    ax.set(ylabel="Memory (MB)")
