"""What the tests share: a small real model and its data, a quiet Trainer, and a record of all that a run shows."""

import contextlib
import random

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import finders

FEATURES, CLASSES = 5, 3

# Steps as (stage, in a trial, epoch, samples, inputs, loss). No model holds it, so no restore can rewind it.
JOURNAL = []


class Blobs(Dataset):
    """Three classes. With `noise`, each sample also draws from the generators of Python, NumPy and torch."""

    def __init__(self, count=40, seed=0, noise=0.0):
        self.x = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
        self.y = self.x[:, :CLASSES].argmax(1)
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (random.random() + np.random.rand() + torch.randn(FEATURES))
        return x, self.y[index]


class Classifier(pl.LightningModule):
    """Shuffles, drops out and logs. A step with more than `limit` samples fails as a GPU would."""

    def __init__(self, lr=0.01, batch_size=8, rows=40, limit=None, noise=0.0, workers=0):
        super().__init__()
        self.save_hyperparameters("lr", "batch_size")
        self.backbone = nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, CLASSES))
        self.train_set, self.val_set = Blobs(rows, noise=noise), Blobs(16, seed=1)
        self.limit, self.workers = limit, workers

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, stage, batch):
        x, y = batch
        if self.limit is not None and len(x) > self.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried {len(x)} samples.")
        loss = nn.functional.cross_entropy(self(x), y)
        JOURNAL.append((stage, finders.in_trial(), self.current_epoch, len(x), x.tolist(), loss.item()))
        return loss

    def training_step(self, batch, batch_idx):
        loss = self.loss("train", batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss("val", batch), batch_size=len(batch[0]))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss("test", batch), batch_size=len(batch[0]))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss("predict", batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=self.hparams.batch_size)

    def test_dataloader(self):
        return self.val_dataloader()

    def predict_dataloader(self):
        return self.val_dataloader()


QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": 3,
    "log_every_n_steps": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def make_trainer(*callbacks, cls=pl.Trainer, **flags):
    return cls(callbacks=list(callbacks), **(QUIET | flags))


def seeded(make=Classifier, *args, seed=0, **kwargs):
    """Seed every generator, empty the journal, and build something."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    JOURNAL.clear()
    return make(*args, **kwargs)


def steps(stage="train", trial=False):
    """The journal's steps of a stage, of the real run or of the trials."""
    return [step for step in JOURNAL if step[0] == stage and step[1] == trial]


def sizes(stage="train", trial=False, epoch=None):
    return [step[3] for step in steps(stage, trial) if epoch in (None, step[2])]


def as_lists(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def outcome(trainer, model):
    """What a finished run shows through Lightning's public API. Two runs are the same if these are equal."""
    return {
        "steps": [step for step in JOURNAL if not step[1]],
        "weights": as_lists(dict(model.state_dict())),
        "trainable": [p.requires_grad for p in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "optimizers": [as_lists(optimizer.state_dict()) for optimizer in trainer.optimizers],
        "progress": (trainer.current_epoch, trainer.global_step),
        "metrics": as_lists(dict(trainer.callback_metrics)),
        "next draws": (random.random(), np.random.rand(), torch.rand(1).item()),
    }


@contextlib.contextmanager
def no_steps():
    """Assert that a block runs no step, in a trial or otherwise."""
    before = len(JOURNAL)
    yield
    assert len(JOURNAL) == before
