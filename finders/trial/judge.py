"""What a run is judged by: the value that the user names, that a callback monitors, or that validation logs."""

import math
import re
from collections.abc import Sequence
from typing import Any

import attrs

from snapshot import UsageError
from snapshot.interface import Trainer, did_you_mean, is_a

_COUNTERS = ("step", "global_step", "epoch")  # a ModelCheckpoint monitors these to keep the latest few
_LIKE_A_LOSS = re.compile(r"loss|err|nll|perplexity|ppl|(?<![a-z])(r?mse|mae|s?mape)(?![a-z])", re.IGNORECASE)
_LIKE_A_SCORE = re.compile("acc|f1|auc|auroc|iou|dice|bleu|rouge|psnr|ssim|precision|recall|reward", re.IGNORECASE)


@attrs.frozen
class Judge:
    """The value that trials are scored by, and how the run would use it."""

    monitor: str | None = None  # None for the training loss
    maximize: bool = False
    keeps_best: bool = False  # or else the last value counts
    is_named: bool = False  # by the user, so no other may stand in
    is_open: bool = False  # nothing names one, and no validation has shown yet what it logs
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

    def versus(self, loss: float, other: float) -> str:
        first, second = ("divergence" if each == math.inf else f"{self.as_loss(each):.4g}" for each in (loss, other))
        return f"{self.name} {first} against {second}"

    @property
    def excuse(self) -> str:
        """A sentence to end a reason with, if the run's own monitor could not be used."""
        return f" `{self.stands_in_for}` could not judge, as no trial logs it." if self.stands_in_for else ""

    def score(self, values: Sequence[float]) -> float:
        counted = values if self.keeps_best else values[-1:]
        return min(filter(math.isfinite, counted), key=self.as_loss, default=self.worst)

    def among(self, validated: Sequence[str]) -> "Judge":
        """The judge among the names that validation logs: a loss, or else a score."""
        for pattern in (re.compile("loss", re.IGNORECASE), _LIKE_A_LOSS, _LIKE_A_SCORE):
            if names := list(filter(pattern.search, validated)):
                return Judge(min(names, key=len), pattern is _LIKE_A_SCORE)
        return Judge()

    def without_its_monitor(self, logged: list[str]) -> "Judge":
        if self.is_named:
            hint = did_you_mean(self.name, logged) if logged else "Nothing is."
            raise UsageError(f"monitor={self.name!r} is not logged in a trial. {hint} Log it in `validation_step`.")
        return Judge(stands_in_for=self.monitor)


def keeping_checkpoints(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint") and each.save_top_k != 0]


def judge_of(trainer: Trainer, monitor: str | None, maximize: bool | None) -> Judge:
    """The judge of a run. The Trainer must have the callbacks of `configure_callbacks` already."""
    checkpoints = keeping_checkpoints(trainer)
    stoppers = [each for each in trainer.callbacks if is_a(each, "EarlyStopping")]
    modes: dict[str, str] = {}
    for callback in (*checkpoints, *stoppers):
        if callback.monitor is not None and callback.monitor not in _COUNTERS:
            modes.setdefault(callback.monitor, callback.mode)
    name = monitor or next(iter(modes), None)
    if name is None:
        if maximize:
            raise UsageError("maximize=True needs a score, and no callback monitors one. Name it with `monitor=`.")
        return Judge(is_open=True)
    if maximize is None:
        is_a_score = bool(_LIKE_A_SCORE.search(name) and not _LIKE_A_LOSS.search(name))
        maximize = modes[name] == "max" if name in modes else is_a_score
    return Judge(name, maximize, any(each.monitor == name for each in checkpoints), monitor is not None)
