"""The picture of a search for the number of workers: where an epoch's time goes, at each."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from finders.num_workers.search import WorkerTrial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PARTS = {"training": "tab:green", "waiting for data": "tab:orange", "starting the workers": "tab:gray"}


def draw_counts(ax: "Axes", trials: Sequence[WorkerTrial], answer: int | None) -> None:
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
