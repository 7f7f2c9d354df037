"""The picture of a batch-size search: speed and memory, over one axis of sizes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from finders.batch_size.search import SizeTrial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GAP = 0.06  # between panels, as a share of one's height


def draw_sizes(ax: "Axes", trials: Sequence[SizeTrial], answer: int | None) -> None:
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
