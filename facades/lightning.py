"""The facades for `lightning.pytorch`."""

from typing import Any

import lightning.pytorch as pl

from facades.callbacks.auto_resume import AutoResumeBase
from facades.callbacks.divergence import DivergenceRecoveryBase
from facades.callbacks.finders import BatchSizeFinderBase, LearningRateFinderBase
from facades.callbacks.finetuning import FinetuningBase, wrapping
from facades.callbacks.recovery import OutOfMemoryRecoveryBase
from facades.trainer import TrainerBase, complete
from facades.tuner import Tuner, tune

__all__ = [
    "AutoResume",
    "BatchSizeFinder",
    "DivergenceRecovery",
    "Finetuning",
    "LearningRateFinder",
    "OutOfMemoryRecovery",
    "Trainer",
    "Tuner",
    "TunerCLI",  # noqa: F822
    "tune",
]


@complete
class Trainer(TrainerBase, pl.Trainer):
    """Lightning's Trainer with `tune()`, and with settings that can be assigned."""


class LearningRateFinder(LearningRateFinderBase, pl.callbacks.LearningRateFinder):  # type: ignore[misc]
    """Find the learning rate inside `fit`, and apply it."""


class BatchSizeFinder(BatchSizeFinderBase, pl.callbacks.BatchSizeFinder):
    """Find the batch size inside a run, and apply it."""


@wrapping(pl.callbacks.BaseFinetuning)
class Finetuning(FinetuningBase, pl.Callback):
    """Freeze and unfreeze, and tune again each time."""


class AutoResume(AutoResumeBase, pl.Callback):
    """Store the run as it goes, and continue from there when the same script starts again."""


class DivergenceRecovery(DivergenceRecoveryBase, pl.Callback):
    """Go back to a recent state of the model when the loss is not finite or spikes."""


class OutOfMemoryRecovery(OutOfMemoryRecoveryBase, pl.Callback):
    """Run a batch that does not fit again, in pieces."""


def __getattr__(name: str) -> Any:
    if name != "TunerCLI":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from facades.cli import cli_for

    return cli_for(Trainer, __name__)
