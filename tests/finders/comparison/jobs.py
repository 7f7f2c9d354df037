"""A model with several settings, and a record of the rates that its steps have had."""

import pytorch_lightning as pl
from torch import optim
from torch.optim import lr_scheduler

from tests import kit

RATES = []  # (in a trial, epoch, global step, rate, weight decay)
SCHEDULES = {
    "cosine": lambda optimizer, steps: (lr_scheduler.CosineAnnealingLR(optimizer, steps), "step"),
    "one cycle": lambda optimizer, steps: (
        lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=steps),
        "step",
    ),
    "stairs": lambda optimizer, steps: (lr_scheduler.StepLR(optimizer, 2, 0.5), "epoch"),
    "plateau": lambda optimizer, steps: (lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0), "epoch"),
}


class Job(kit.Classifier):
    def __init__(self, lr=0.01, batch_size=8, rows=40, weight_decay=0.0, schedule=None, **more):
        super().__init__(lr, batch_size, rows, **more)
        self.weight_decay, self.schedule, self.unused = weight_decay, schedule, 1
        self.betas = 0.9, 0.99
        RATES.clear()

    def configure_optimizers(self):
        optimizer = optim.AdamW(self.parameters(), self.hparams.lr, self.betas, weight_decay=self.weight_decay)
        if self.schedule is None:
            return optimizer
        scheduler, interval = SCHEDULES[self.schedule](optimizer, self.trainer.estimated_stepping_batches)
        config = {"scheduler": scheduler, "interval": interval, "monitor": "val_loss", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_before_optimizer_step(self, optimizer):
        group = optimizer.param_groups[0]
        RATES.append((kit.finders.in_trial(), self.current_epoch, self.global_step, group["lr"], group["weight_decay"]))


class Validations(pl.Callback):
    def __init__(self):
        self.curve = []

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            self.curve.append((trainer.global_step, trainer.callback_metrics["val_loss"].item()))


def rates(trial):
    return [each[1:] for each in RATES if each[0] == trial]
