"""What OutOfMemoryRecovery adds to a step that does not fail. Two Trainers take turns, an epoch each."""

import logging
import statistics
import time
import warnings

import pytorch_lightning as pl
import torch
from torch import nn

from facades import OutOfMemoryRecovery


def mlp():
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)), (128, 512)


def cnn():
    blocks = [layer for _ in range(8) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    return nn.Sequential(*blocks), (32, 16, 16, 16)


def transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True) for _ in range(2))), (16, 32, 128)


class Timed(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.seconds = net, []

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-6)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        now = time.perf_counter()
        if batch_idx > 1:
            self.seconds.append(now - self.last)
        self.last = now


def step_times(make, rounds=30):
    net, shape = make()
    batches, models = [torch.randn(shape)] * 20, (Timed(net), Timed(net))
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    for _ in range(rounds):
        for model, callbacks in zip(models, ([], [OutOfMemoryRecovery()]), strict=True):
            trainer = pl.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, **quiet)
            trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    return [statistics.median(model.seconds) for model in models]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for make in (mlp, cnn, transformer):
        plain, guarded = step_times(make)
        print(f"{make.__name__:12} {plain * 1e3:6.2f} ms, guarded {guarded * 1e3:6.2f} ms: {guarded / plain - 1:+.1%}")
