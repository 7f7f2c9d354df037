"""The picture of a batch-size search: training quality, speed and memory, over one axis of sizes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from finders.batch.miniatures import QualityTrial
from finders.batch.search import SizeTrial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GAP = 0.06  # between panels, as a share of one's height


def draw_sizes(ax: "Axes", trials: Sequence[SizeTrial], quality: Sequence[QualityTrial], answer: int | None) -> None:
    """The caller gives one Axes, so the panels are set into it."""
    trials = sorted(trials, key=lambda trial: trial.size)
    count = 3 if quality else 2
    panels = [ax.inset_axes((0, (count - 1 - row) / count, 1, (1 - _GAP) / count), sharex=ax) for row in range(count)]
    if quality:
        _draw_quality(panels[0], quality)
    _draw_speed(panels[-2], trials)
    _draw_memory(panels[-1], trials)
    sizes = [*(trial.size for trial in trials), *(trial.stands_for for trial in quality)] or [answer or 1]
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


def _draw_quality(ax: "Axes", trials: Sequence[QualityTrial]) -> None:
    sizes = sorted({(trial.size, trial.stands_for) for trial in trials})
    learnt = [100 * (1 - min(trial.shortfall for trial in trials if trial.size == size)) for size, _ in sizes]
    ax.plot([size for _, size in sizes], learnt, "o-", color="tab:green", label="expected of the whole run")
    ax.plot([size for size, _ in sizes], learnt, ".:", color="tab:gray", label="measured on miniatures", zorder=1)
    ax.set(ylabel="Learnt (%)")


def _draw_speed(ax: "Axes", trials: Sequence[SizeTrial]) -> None:
    timed = [trial for trial in trials if trial.samples_per_second]
    ax.plot(
        [trial.size for trial in timed], [trial.samples_per_second or 0 for trial in timed], "s-", color="tab:orange"
    )
    ax.set(ylabel="Samples a second")


def _draw_memory(ax: "Axes", trials: Sequence[SizeTrial]) -> None:
    if measured := [trial for trial in trials if trial.peak and trial.budget]:
        peaks = [(trial.peak or 0) / 1e6 for trial in measured]
        ax.plot([trial.size for trial in measured], peaks, "o-", color="tab:blue")
        if (budget := (measured[-1].budget or 0) / 1e6) < 3 * max(peaks):  # further off, it would flatten the rest
            ax.axhline(budget, color="tab:blue", linestyle=":", label="budget")
    if failed := [trial.size for trial in trials if not trial.fits]:
        ax.plot(
            failed, [0.93] * len(failed), "x", color="tab:red", transform=ax.get_xaxis_transform(), label="does not fit"
        )
    ax.set(ylabel="Memory (MB)")
