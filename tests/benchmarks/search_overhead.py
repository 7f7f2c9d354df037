"""What a search costs beside its steps.

    python -m tests.benchmarks.search_overhead

It times `lr_find` on a model of 20M parameters, `tune()` beside a million records, and the same number of steps of
`tune()` for runs of very different lengths. A step is all from a batch's start hook to its end hook, in training or in
validation. Lightning's own `lr_find` is timed on the large model too.
"""

import time

import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import facades
import finders
from tests.benchmarks.run_quality import quietly

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
STEPS: list[float] = []  # the seconds of each. No model holds it, so no restore rewinds it


class Model(pl.LightningModule):
    def __init__(self, width=64, records=0):
        super().__init__()
        self.lr, self.batch_size = 1e-3, 32
        self.net = nn.Sequential(
            nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)
        )
        rows = torch.randn(4096, 32)
        self.rows = TensorDataset(rows, rows[:, :4].argmax(1))
        self.records = [{"id": number, "text": str(number)} for number in range(records)]

    def on_train_batch_start(self, *_):
        STEPS.append(-time.perf_counter())

    def on_train_batch_end(self, *_):
        STEPS[-1] += time.perf_counter()

    on_validation_batch_start, on_validation_batch_end = on_train_batch_start, on_train_batch_end

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*self.rows[:64]), 64)


def row(label, call, model, **flags):
    STEPS.clear()
    trainer, began = pl.Trainer(accelerator="cpu", **QUIET, **flags), time.perf_counter()
    call(trainer, model)
    seconds = time.perf_counter() - began
    print(f"| {label} | {len(STEPS)} | {seconds:.1f} s | {1 - sum(STEPS) / seconds:.0%} |", flush=True)


def main():
    torch.manual_seed(0)
    facades.tune(pl.Trainer(max_epochs=1, **QUIET), Model())  # the first call pays for imports
    print("| Search | Steps | Time | Outside the steps |")
    large = {"max_epochs": 100, "limit_val_batches": 0}
    row("`lr_find`, 20M parameters", lambda *job: finders.lr_find(*job, num_training=40), Model(4480), **large)
    row("Lightning's, likewise", lambda trainer, model: Tuner(trainer).lr_find(model), Model(4480), **large)
    row("A fit of a small model", pl.Trainer.fit, Model(), max_epochs=4)
    row("`tune()` of that", facades.tune, Model(), max_epochs=4)
    row("The same, beside a million records", facades.tune, Model(records=1_000_000), max_epochs=4)
    for steps in (10_000, 10_000_000):
        label, budget = f"`tune()` for a run of {steps:,} steps", 500 / steps
        row(label, lambda *job, budget=budget: facades.tune(*job, budget=budget), Model(), max_epochs=steps // 128)


if __name__ == "__main__":
    quietly(main)
