"""The value that trials are scored by, and whether less or more of it is better."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from snapshot import UsageError
from snapshot.interface import Trainer, did_you_mean, is_a, listing

_COUNTERS = ("step", "global_step", "epoch")  # a ModelCheckpoint monitors these to keep the latest few
_LIKE_A_LOSS = re.compile(
    "loss|err|nll|perplexity|ppl|cross_?entropy|huber"
    "|(?<![a-z])(r?mse|mae|s?mape|mase|wer|cer|fid|lpips|brier|crps|ece|b?ce|xent|bp[cd])(?![a-z])",
    re.IGNORECASE,
)
_LIKE_A_SCORE = re.compile(
    "acc|f1|auc|auroc|iou|dice|bleu|rouge|psnr|ssim|precision|recall|reward|jaccard|ndcg|spearman|pearson|matthews|kappa"
    "|sensitivity|specificity|exact_?match|(?<![a-z])(r2|mcc|m?ap|mrr|em|corr(elation|coef)?|top_?\\d+|snr|sdr)(?![a-z])",
    re.IGNORECASE,
)
_OF_A_SETTING = re.compile("(weight|scale|coef|lambda|factor)s?(?![a-z])", re.IGNORECASE)  # as in `kl_loss_weight`
_OF_A_PENALTY = re.compile("(?<![a-z])(kld?|aux|vq)(?![a-z])|penalty|regulari|commit", re.IGNORECASE)
_WHOLE_LOSS = re.compile(
    r"(val|valid|validation|eval|dev|total|mean|avg|epoch|loss|dataloader_idx|[\W\d_])+", re.IGNORECASE
)


@attrs.frozen
class Monitor:
    """The value that trials are scored by: one that the user names, a callback monitors, or validation logs."""

    metric: str | None = None  # its logged name. None for the training loss
    maximize: bool = False
    keeps_best: bool = False  # or else the last value counts
    is_named: bool = False  # by the user, so no other may stand in
    is_settled: bool = False  # by what the first trial has logged. All scores of a search are then by this one value
    is_direction_guessed: bool = False  # neither the user, a callback nor its name says whether less is better
    stands_in_for: str | None = None  # a monitor that trials do not log
    logged: tuple[str, ...] = ()  # by validation, once the monitor is settled

    @property
    def name(self) -> str:
        return self.metric or "training loss"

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
        if self.stands_in_for is None:
            return ""
        return f" `{self.stands_in_for}` could not judge, as neither the first nor the last epoch logs it."

    @property
    def why_there_is_none(self) -> str:
        """Why the training loss judges, to follow "as"."""
        if not self.logged:
            return "the run logs no validation score to check it by"
        return f"it is not known whether {listing(list(self.logged), 3)} is a score. Name one with `monitor=`"

    def score(self, values: Sequence[float]) -> float:
        counted = values if self.keeps_best else values[-1:]
        return min(filter(math.isfinite, counted), key=self.as_loss, default=self.worst)

    def choice_among(self, logged: Mapping[str, float]) -> str | None:
        """Its own name if that is logged. Unless the user has named it, else the whole loss, an error or a score."""
        if self.metric in logged or self.is_named or self.is_settled:
            return self.metric if self.metric in logged else None
        if losses := [name for name in logged if "loss" in name.lower() and not _OF_A_SETTING.search(name)]:
            whole = list(filter(_WHOLE_LOSS.fullmatch, losses))
            terms = [name for name in losses if not _OF_A_PENALTY.search(name)] or losses
            return min(whole, key=len) if whole else max(terms, key=logged.__getitem__)  # a sum exceeds its terms
        errors = [name for name in logged if _LIKE_A_LOSS.search(name) and not _OF_A_SETTING.search(name)]
        names = errors or list(filter(_LIKE_A_SCORE.search, logged))
        return min(names, key=len, default=None)

    def settled_by(self, logged: Mapping[str, float]) -> "Monitor":
        """The monitor of the search, from the last values of a trial that has run to its end."""
        name = self.choice_among(logged)
        if name == self.metric:
            return attrs.evolve(self, is_settled=True, logged=tuple(logged))
        if self.is_named:
            remedy = "Log it in `validation_step`, in the first or the last epoch at least."
            hint = did_you_mean(self.name, list(logged)) if logged else "Nothing is, as when limit_val_batches is 0."
            raise UsageError(f"monitor={self.name!r} is not logged in a trial. {hint} {remedy}")
        return Monitor(name, _is_a_score(name or ""), is_settled=True, stands_in_for=self.metric, logged=tuple(logged))

    def check_direction(self, values: Sequence[float]) -> None:
        """Refuse to minimise by a guess a value that the user's own run raises, as that would pick the worst run."""
        if self.is_direction_guessed and len(values) > 1 and values[0] < min(values[1:]):
            raise UsageError(
                f"monitor={self.name!r} rises from {values[0]:.4g} to {values[-1]:.4g} as the run trains, and its name "
                "does not tell whether that is good. Pass `maximize=True` if it is, or else `maximize=False`."
            )


def _is_a_score(name: str) -> bool:
    return bool(_LIKE_A_SCORE.search(name) and not _LIKE_A_LOSS.search(name))


def keeping_checkpoints(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint") and each.save_top_k != 0]


def monitor_of(trainer: Trainer, monitor: str | None, maximize: bool | None) -> Monitor:
    """The monitor of a run. The Trainer must have the callbacks of `configure_callbacks` already."""
    checkpoints = keeping_checkpoints(trainer)
    stoppers = [each for each in trainer.callbacks if is_a(each, "EarlyStopping")]
    watching = [each for each in (*checkpoints, *stoppers) if each.monitor not in (None, *_COUNTERS)]
    name = monitor or next((each.monitor for each in watching), None)
    if name is None:
        if maximize:
            raise UsageError("maximize=True needs a score, and no callback monitors one. Name it with `monitor=`.")
        return Monitor()
    # One that keeps every epoch works in either mode, so it may have been left at "min".
    telling = [each for each in watching if each.mode == "max" or getattr(each, "save_top_k", 1) != -1]
    modes = [each.mode for each in telling if each.monitor == name]
    is_guessed = maximize is None and not (modes or _LIKE_A_SCORE.search(name) or _LIKE_A_LOSS.search(name))
    if maximize is None:
        maximize = modes[0] == "max" if modes else _is_a_score(name)
    keeps_best = any(each.monitor == name for each in checkpoints)
    return Monitor(name, maximize, keeps_best, is_named=monitor is not None, is_direction_guessed=is_guessed)
