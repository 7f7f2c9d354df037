"""Lightning's classes, for annotations. Those of `lightning.pytorch` are copies, so one set serves inside snaptune."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import pytorch_lightning as pl
from torch.utils.data import DataLoader

if TYPE_CHECKING:

    class Trainer(pl.Trainer):
        """With what its connectors set on it, which Lightning does not declare."""

        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        profiler: pl.profilers.Profiler
        fast_dev_run: int | bool
        overfit_batches: int | float
        check_val_every_n_epoch: int | None
        _last_val_time: float

else:
    Trainer = pl.Trainer

LightningModule: TypeAlias = pl.LightningModule
LightningDataModule: TypeAlias = pl.LightningDataModule

# For public signatures: a caller may pass the class of either namespace, and the body is checked against this one.
AnyTrainer: TypeAlias = Trainer | Any
AnyModule: TypeAlias = pl.LightningModule | Any
AnyDataModule: TypeAlias = pl.LightningDataModule | Any

# One loader: usually a DataLoader, but any iterable will do for Lightning.
Loader: TypeAlias = DataLoader | Any
# What `fit` takes for a stage: any iterable, or lists and dicts of them.
Loaders: TypeAlias = Iterable[Any]
