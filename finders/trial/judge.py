"""What a run is judged by: the value that its own callbacks monitor, unless the user names another."""

import math
import re
from collections.abc import Sequence

import attrs

from snapshot import UsageError
from snapshot.interface import Trainer, is_a, warn

_COUNTERS = ("step", "global_step", "epoch")  # a ModelCheckpoint monitors these to keep the latest few
_LIKE_A_SCORE = re.compile("acc|f1|auc|auroc|iou|dice|bleu|rouge|psnr|ssim|precision|recall|reward", re.IGNORECASE)


@attrs.frozen
class Judge:
    """The value that trials are scored by, and how the run would use it."""

    monitor: str | None = None  # None for the training loss
    maximize: bool = False
    keeps_best: bool = False  # or else the last value counts
    every_n_epochs: int = 1  # in which the checkpoint looks for a new best
    is_named: bool = False  # by the user, so no other may stand in
    stands_in_for: str | None = None  # a monitor that trials do not log

    @property
    def name(self) -> str:
        return self.monitor or "training loss"

    @property
    def worst(self) -> float:
        return -math.inf if self.maximize else math.inf

    def as_loss(self, score: float) -> float:
        """The score with its sign set so that less is better."""
        return -score if self.maximize else score

    def shown(self, loss: float) -> str:
        return "divergence" if loss == math.inf else f"{self.as_loss(loss):.4g}"

    def versus(self, loss: float, other: float) -> str:
        return f"{self.name} {self.shown(loss)} against {self.shown(other)}"

    @property
    def excuse(self) -> str:
        """A sentence to end a reason with, if the run's own monitor could not be used."""
        return f" `{self.stands_in_for}` could not judge, as no trial logs it." if self.stands_in_for else ""

    def score(self, values: Sequence[float]) -> float:
        counted = values if self.keeps_best else values[-1:]
        return min(filter(math.isfinite, counted), key=self.as_loss, default=self.worst)


def judge_of(trainer: Trainer, monitor: str | None, maximize: bool | None) -> Judge:
    """The judge of a run. The Trainer must have the callbacks of `configure_callbacks` already."""
    checkpoints = [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint") and each.save_top_k != 0]
    stoppers = [each for each in trainer.callbacks if is_a(each, "EarlyStopping")]
    modes: dict[str, str] = {}
    for callback in (*checkpoints, *stoppers):
        if callback.monitor is not None and callback.monitor not in _COUNTERS:
            modes.setdefault(callback.monitor, callback.mode)
    name = monitor or next(iter(modes), None)
    if name is None:
        if maximize:
            raise UsageError("maximize=True needs a score, and no callback monitors one. Name it with `monitor=`.")
        return Judge()
    if maximize is None and name not in modes and _LIKE_A_SCORE.search(name) and trainer.is_global_zero:
        warn(f"monitor={name!r} sounds like a score, but less of it counts as better. Say which with `maximize=`.")
    intervals = [each.every_n_epochs or 1 for each in checkpoints if each.monitor == name]
    maximize = modes.get(name) == "max" if maximize is None else maximize
    return Judge(name, maximize, bool(intervals), min(intervals, default=1), monitor is not None)
