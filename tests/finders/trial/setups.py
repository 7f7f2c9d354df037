"""Features that a job may have, in any mix. Each changes a `Parts` before the job is built from it."""

import random

import attrs
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import callbacks
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from tests import kit

FEATURES = {}


@attrs.define
class Parts:
    methods: dict = attrs.Factory(dict)
    changes: list = attrs.Factory(list)  # functions of the model
    flags: dict = attrs.Factory(dict)
    callbacks: list = attrs.Factory(list)
    data: dict = attrs.Factory(dict)


def feature(function):
    FEATURES[function.__name__] = function
    return function


def build(names):
    parts = kit.seeded(Parts)
    for name in names:
        FEATURES[name](parts)
    model = type("Mixed", (kit.Classifier,), parts.methods)(rows=24, limit=12, noise=0.1)
    for change in parts.changes:
        change(model)
    return model, parts


class Lookahead(torch.optim.Optimizer):
    """As it is often written: it does not call the base class, and keeps its state in attributes of its own."""

    def __init__(self, inner):
        self.inner, self.slow, self.count = inner, {}, 0
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": list(self.slow.values()), "count": self.count}

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad()

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        for weight in self.param_groups[0]["params"] if self.count % 2 == 0 else ():
            weight.data.copy_(self.slow.setdefault(weight, weight.detach().clone()).lerp_(weight.data, 0.5))
        return loss


class Stream(IterableDataset):
    def __init__(self):
        self.rows, self.source = kit.Blobs(24), random.Random(0)

    def __iter__(self):
        return (self.rows[index] for index in self.source.sample(range(24), 24))


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.rows = kit.Blobs(24, seed=random.randrange(99))

    def train_dataloader(self):
        return DataLoader(self.rows, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows, self.hparams.batch_size)


def scheduled(parts, make, **config):
    def configure_optimizers(self):
        optimizer = kit.Classifier.configure_optimizers(self)
        return [optimizer], [{"scheduler": make(self, optimizer), **config}]

    parts.methods["configure_optimizers"] = configure_optimizers


@feature
def plateau(parts):
    scheduled(
        parts, lambda _, optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0), monitor="val_loss"
    )


@feature
def one_cycle(parts):
    def make(model, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, model.hparams.lr, model.trainer.estimated_stepping_batches + 1)

    scheduled(parts, make, interval="step")


@feature
def lookahead(parts):
    parts.methods["configure_optimizers"] = lambda self: Lookahead(kit.Classifier.configure_optimizers(self))


@feature
def scaler(parts):
    parts.flags["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))


@feature
def accumulation_and_clipping(parts):
    parts.flags |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}


@feature
def frequent_validation(parts):
    parts.flags |= {"val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1}


@feature
def lazy_and_batch_norm(parts):
    parts.changes.append(lambda model: model.backbone.extend([nn.LazyLinear(8), nn.BatchNorm1d(8)]))


@feature
def metric(parts):
    def on_train_batch_end(self, outputs, *_):
        self.mean(outputs["loss"])
        self.log("mean", self.mean, on_epoch=True, batch_size=1)

    parts.methods["on_train_batch_end"] = on_train_batch_end
    parts.changes.append(lambda model: setattr(model, "mean", torchmetrics.MeanMetric()))


@feature
def late_layer(parts):
    def configure_model(self):
        if len(self.head) == 2:
            self.head.append(nn.Linear(kit.CLASSES, kit.CLASSES))

    parts.methods["configure_model"] = configure_model


@feature
def own_callbacks(parts):
    parts.methods["configure_callbacks"] = lambda self: [
        callbacks.EarlyStopping("val_loss", patience=1, mode="max"),
        callbacks.ModelCheckpoint("saved", every_n_train_steps=2, save_top_k=-1),
    ]


@feature
def finetuning(parts):
    parts.callbacks.append(callbacks.BackboneFinetuning(1))


if hasattr(callbacks, "WeightAveraging"):

    @feature
    def averaging(parts):
        parts.callbacks.append(callbacks.WeightAveraging())


@feature
def noisy_callback(parts):
    class Noise(pl.Callback):
        source = None

        def on_fit_start(self, *_):
            self.source = torch.Generator().manual_seed(0)

        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            batch[0].add_(torch.rand(1, generator=self.source))

    parts.callbacks.append(Noise())


@feature
def datamodule(parts):
    parts.data = {"datamodule": Data()}


@feature
def passed_loaders(parts):
    train = DataLoader(kit.Blobs(24), 8, shuffle=True, generator=torch.Generator().manual_seed(0))
    parts.data = {"train_dataloaders": train, "val_dataloaders": DataLoader(kit.Blobs(8), 8)}


@feature
def passed_combined_loader(parts):
    loaders = [DataLoader(kit.Blobs(24), 8, shuffle=True), DataLoader(kit.Blobs(16), 8, shuffle=True)]
    parts.data = {"train_dataloaders": CombinedLoader(loaders, "max_size_cycle")}
    parts.methods["on_before_batch_transfer"] = lambda self, batch, _: batch[0] if isinstance(batch[0], list) else batch


@feature
def stream(parts):
    parts.changes.append(lambda model: setattr(model, "stream", Stream()))
    parts.methods["train_dataloader"] = lambda self: DataLoader(self.stream, self.hparams.batch_size)
