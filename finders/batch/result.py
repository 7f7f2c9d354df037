"""What `scale_batch_size` returns."""

from typing import Any

import attrs

from finders.batch.search import SizeTrial
from finders.memory import in_units
from finders.report import Report, Table, plain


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

    def suggestion(self) -> int:
        """The batch size."""
        return self._size

    def to_dict(self) -> dict[str, Any]:
        fields = attrs.asdict(self, filter=lambda field, _: not field.name.startswith("_"))
        return dict(plain({"suggestion": self._size, **fields}))

    def __repr__(self) -> str:
        return f"<BatchSizeResult: {self._summary()}>"

    def __str__(self) -> str:
        total = "an unknown number of" if self.samples_total is None else f"{self.samples_total:,}"
        seen = f"\nLooked at {self.samples_seen:,} of {total} samples for the largest." if self.tried else ""
        return Report.__str__(self) + seen

    def _summary(self) -> str:
        head = f"Batch size {self._size}" + ("" if self.tried else " (untried)")
        if self.accumulate_grad_batches is not None:
            head += f", accumulated over {self.accumulate_grad_batches}"
        rank = [] if self.limiting_rank is None else [f"The limit is that of rank {self.limiting_rank}."]
        return " ".join([f"{head}.", self.reason, *rank, *self.notes])

    def _table(self) -> Table:
        rows = [
            (
                trial.stage,
                str(trial.size),
                "fits" if trial.fits else "over budget" if trial.peak else "out of memory",
                "-" if trial.peak is None else in_units(trial.peak),
                "-" if trial.samples_per_second is None else f"{trial.samples_per_second:,.0f}",
            )
            for trial in sorted(self.trials, key=lambda trial: (trial.stage, trial.size))
        ]
        return [("stage", "size", "result", "peak memory", "samples/s"), *rows]

    def _draw(self, ax: Any, suggest: bool) -> None:
        trials = sorted((trial for trial in self.trials if trial.stage == self.method), key=lambda trial: trial.size)
        speeds = ax.twinx()
        if measured := [trial for trial in trials if trial.peak and trial.budget]:
            peaks = [(trial.peak or 0) / 1e6 for trial in measured]
            ax.plot([trial.size for trial in measured], peaks, "o-", color="tab:blue", label="peak memory")
            if (budget := (measured[-1].budget or 0) / 1e6) < 3 * max(peaks):  # further off, it would flatten the rest
                ax.axhline(budget, color="tab:blue", linestyle=":", label="memory budget")
        if timed := [trial for trial in trials if trial.samples_per_second]:
            rates = [trial.samples_per_second for trial in timed]
            speeds.plot([trial.size for trial in timed], rates, "s-", color="tab:orange", label="throughput")
        if failed := [trial.size for trial in trials if not trial.fits]:
            top = ax.get_xaxis_transform()
            ax.plot(failed, [0.97] * len(failed), "x", color="tab:red", transform=top, label="does not fit")
        if suggest:
            ax.axvline(self._size, color="tab:red", linestyle="--", label=f"suggestion: {self._size}")
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set(xlabel="Batch size", ylabel="Peak memory (MB)")
        speeds.set(ylabel="Samples a second")
        for axes in (ax, speeds):  # from zero, or noise would look like a trend; with room for the crosses on top
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        handles = ax.get_legend_handles_labels()[0] + speeds.get_legend_handles_labels()[0]
        speeds.legend(handles=handles, fontsize="small", loc="lower right")


def size_result_from(fields: dict[str, Any]) -> BatchSizeResult:
    """The inverse of `to_dict`."""
    rest = dict(fields)
    rest["size"], rest["notes"] = rest.pop("suggestion"), tuple(rest["notes"])
    rest["trials"] = tuple(SizeTrial(**trial) for trial in rest["trials"])
    return BatchSizeResult(**rest)
