"""The runs that releases 0211ac3, cfcdf14 and 8227f10 stored. The fixtures name these classes: keep them."""

import pytorch_lightning as pl
import torch
from torch import nn

import facades
from tests import kit

ROWS = torch.arange(192.0).reshape(64, 3) % 7 / 8
SIZES, RATES = {"max_val": 8, "steps_per_trial": 2}, {"min_lr": 1e-3, "max_lr": 0.1}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Linear(3, 3), nn.Linear(3, 3)
        self.lr, self.batch_size = 1e-5, 2

    def training_step(self, batch):
        return (self.head(self.backbone(ROWS[batch])) - ROWS[batch]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.lr)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(64), self.batch_size, shuffle=True)


def make_trainer(*more):
    callbacks = (
        facades.BatchSizeFinder(**SIZES),
        facades.LearningRateFinder(num_training_steps=12, epochs=[0, 2], **RATES),
        facades.Finetuning(("freeze_unfreeze", 1), lr_find={"num_training": 12} | RATES, scale_batch_size=SIZES),
        facades.OutOfMemoryRecovery(),
    )
    return kit.make_trainer(*callbacks, *more, max_epochs=4)


def results(trainer):
    size, rate, finetuning = (
        next(each for each in trainer.callbacks if isinstance(each, cls))
        for cls in (facades.BatchSizeFinder, facades.LearningRateFinder, facades.Finetuning)
    )
    found = {f"size {epoch}": result for epoch, result in size.results.items()}
    found |= {f"rate {epoch}": result for epoch, result in rate.results.items()}
    for epoch, both in finetuning.results.items():
        found |= {f"finetuning {name} {epoch}": result for name, result in both.items()}
    return found


def make_tuned_trainer(url):
    """For a bare `tune()`, and a fit that searches in the efficient mode."""
    callbacks = facades.AutoResume(url, every_n_steps=20, keep=2), facades.BatchSizeFinder("efficient", epochs=[1])
    return kit.make_trainer(*callbacks, cls=facades.Trainer, max_epochs=12)


def tuned_results(trainer):
    finder = next(each for each in trainer.callbacks if isinstance(each, facades.BatchSizeFinder))
    return trainer.tuner.results | {"in the fit": finder.results[1]}


class Validated(Model):
    num_workers, weight_decay = 0, 0.0

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        trainable = [each for each in self.parameters() if each.requires_grad]
        return torch.optim.Adam(trainable, lr=self.lr, weight_decay=self.weight_decay)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(64), self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(range(64), 64)


EVERY_SEARCH = {
    "scale_batch_size_kwargs": {"mode": "efficient"},
    "lr_find_kwargs": {},
    "compare_kwargs": {"candidates": {"weight_decay": [0.1]}},
    "num_workers_kwargs": {"max_workers": 0},
    "monitor": "val_loss",
}


def make_long_trainer(url):
    """For a `tune()` with `EVERY_SEARCH`, and a fit with the callbacks for long runs."""
    callbacks = (
        facades.AutoResume(url, every_n_steps=8),
        facades.DivergenceRecovery(),
        facades.Finetuning(("freeze_unfreeze", 1), lr_find=False),
        facades.LearningRateFinder(num_training_steps=12, epochs=[2], **RATES),
    )
    return kit.make_trainer(*callbacks, cls=facades.Trainer, max_epochs=6)
