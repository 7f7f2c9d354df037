"""The classes for `pytorch_lightning`. `facades.lightning` has the same for `lightning.pytorch`."""

import pytorch_lightning as pl

from facades.callbacks.auto_resume import AutoResumeBase
from facades.callbacks.divergence import DivergenceRecoveryBase
from facades.callbacks.finders import BatchSizeFinderBase, LearningRateFinderBase
from facades.callbacks.finetuning import FinetuningBase, wrapping
from facades.callbacks.recovery import OutOfMemoryRecoveryBase
from facades.trainer import TrainerBase, complete


@complete
class Trainer(TrainerBase, pl.Trainer):
    """Lightning's Trainer with `tune()`, and with settings that can be assigned.

    >>> trainer = Trainer(max_epochs=5, auto_lr_find=True, logger=False)
    >>> trainer.max_epochs += 5
    >>> trainer.max_epochs
    10
    """


class LearningRateFinder(LearningRateFinderBase, pl.callbacks.LearningRateFinder):  # type: ignore[misc]
    """Find the learning rate inside `fit`, and apply it.

    >>> trainer = pl.Trainer(callbacks=[LearningRateFinder(epochs=[0, 10])], logger=False)
    """


class BatchSizeFinder(BatchSizeFinderBase, pl.callbacks.BatchSizeFinder):
    """Find the batch size inside a run, and apply it.

    >>> trainer = pl.Trainer(callbacks=[BatchSizeFinder(mode="binsearch", memory_limit="8GB")], logger=False)
    """


@wrapping(pl.callbacks.BaseFinetuning)
class Finetuning(FinetuningBase, pl.Callback):
    """Freeze and unfreeze, and tune again each time.

    >>> trainer = pl.Trainer(callbacks=[Finetuning(("freeze_unfreeze", 2), scale_batch_size=True)], logger=False)
    """


class AutoResume(AutoResumeBase, pl.Callback):
    """Store the run as it goes, and continue from there when the same script starts again.

    >>> trainer = pl.Trainer(callbacks=[AutoResume("runs/first", every="00:00:30:00")], logger=False)
    """


class DivergenceRecovery(DivergenceRecoveryBase, pl.Callback):
    """Go back to a recent state of the model when the loss is not finite or spikes.

    >>> trainer = pl.Trainer(callbacks=[DivergenceRecovery(max_retries=5)], logger=False)
    """


class OutOfMemoryRecovery(OutOfMemoryRecoveryBase, pl.Callback):
    """Run a batch that does not fit again, in pieces.

    >>> trainer = pl.Trainer(callbacks=[OutOfMemoryRecovery()], logger=False)
    """
