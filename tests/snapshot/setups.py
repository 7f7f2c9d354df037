"""Ordinary ways to set up a fit. Each function builds new objects, as the script of a new process would."""

import collections
import functools
import random

import attrs
import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import callbacks as lightning
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data

from tests import kit

SETUPS = {}


@attrs.define
class Setup:
    model: object = attrs.Factory(kit.Classifier)
    callbacks: list = attrs.Factory(list)
    flags: dict = attrs.Factory(dict)
    data: dict = attrs.Factory(dict)
    shows: object = lambda: None  # what else must come out the same


def setup(function):
    SETUPS[function.__name__] = function
    return function


def variant(**methods):
    return type("Variant", (kit.Classifier,), {"__module__": __name__, **methods})


def loading(make, **arguments):
    return Setup(variant(train_dataloader=lambda self: make(self.train_set))(**arguments))


@setup
def plain():
    return Setup(kit.Classifier(noise=0.1))


@setup
def accumulation():
    return Setup(flags={"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "val_check_interval": 3})


@setup
def by_steps():
    flags = {"max_epochs": -1, "max_steps": 13, "val_check_interval": 4, "check_val_every_n_epoch": None}
    return Setup(flags=flags)


@setup
def limited():
    return Setup(flags={"limit_train_batches": 3, "check_val_every_n_epoch": 2, "precision": "bf16-mixed"})


@setup
def double():
    return Setup(flags={"precision": "64-true"})


@setup
def schedulers():
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        warm = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 4)
        chain = lr_scheduler.SequentialLR(optimizer, [warm, lr_scheduler.CosineAnnealingLR(optimizer, 20)], [4])
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [
            {"scheduler": chain, "interval": "step"},
            {"scheduler": lr_scheduler.MultiStepLR(optimizer, [1, 2])},
            {"scheduler": plateau, "monitor": "val_loss"},
        ]

    return Setup(variant(configure_optimizers=configure_optimizers)())


@setup
def one_cycle():
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    return Setup(variant(configure_optimizers=configure_optimizers)())


class Tally(pl.Callback):
    """Has no `state_dict`, and notes every hook of the loop, so that one missed or repeated shows."""

    def __init__(self):
        self.seen, self.rng, self.recent = [], np.random.default_rng(3), collections.deque(maxlen=3)

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self.recent.append(outputs["loss"])
        self.seen.append((index, float(outputs["loss"]), batch[1].tolist(), self.rng.random()))

    def on_validation_batch_end(self, trainer, model, outputs, batch, index):
        self.seen.append((index, batch[0].sum().item()))


for _hook in (
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_epoch_end"),
    *("on_validation_start", "on_validation_batch_start", "on_validation_epoch_end", "on_validation_end"),
    "on_train_end",
):
    setattr(Tally, _hook, lambda self, trainer, *_, hook=_hook: self.seen.append((hook, trainer.global_step)))


@setup
def callbacks():
    tally, stop = Tally(), lightning.EarlyStopping("val_loss", mode="max", patience=2)
    best = lightning.ModelCheckpoint("checkpoints", monitor="val_loss", enable_version_counter=False)
    more = [lightning.GradientAccumulationScheduler({1: 2}), lightning.Timer("01:00:00:00")]
    return Setup(
        callbacks=[tally, stop, best, *more],
        flags={"max_epochs": 9, "enable_checkpointing": True},
        shows=lambda: (tally.seen, list(tally.recent), stop.state_dict(), best.best_model_score, best.best_model_path),
    )


@setup
def model_callbacks():
    stop = {"monitor": "val_loss", "mode": "max", "patience": 2}
    model = variant(configure_callbacks=lambda self: [lightning.EarlyStopping(**stop)])()
    return Setup(model, flags={"max_epochs": 9})


@setup
def averaging():
    model = kit.Classifier()
    model.backbone.append(nn.BatchNorm1d(8))
    return Setup(model, [lightning.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)])


@setup
def moving_average():
    return Setup(callbacks=[lightning.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))])


@setup
def finetuning():
    return Setup(callbacks=[lightning.BackboneFinetuning(1)])


class Measured(kit.Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=kit.CLASSES)
        self.scores = torchmetrics.MetricCollection([torchmetrics.AUROC("multiclass", num_classes=kit.CLASSES)])
        self.outputs, self.history = [], []

    def training_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("most", float(batch_idx), reduce_fx="max", on_epoch=True, batch_size=1)
        self.outputs.append(loss := super().training_step(batch, batch_idx))
        return loss

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1])
        self.log_dict(self.scores)
        super().validation_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.history.append((torch.stack(self.outputs).mean().item(), kit.as_lists(self.trainer.callback_metrics)))
        self.outputs.clear()


@setup
def metrics():
    model = Measured()
    return Setup(model, shows=lambda: model.history)


class Splitting(pl.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = data.random_split(kit.Blobs(56), [40, 16])

    def train_dataloader(self):
        return data.DataLoader(self.train, 8, shuffle=True)

    def val_dataloader(self):
        return [data.DataLoader(self.val, 8, shuffle=True), data.DataLoader(self.val, 16)]


@setup
def datamodule():
    return Setup(data={"datamodule": Splitting()})


@setup
def reloading():
    def train_dataloader(self):
        rows = torch.randperm(40)[: 24 + 8 * self.current_epoch].tolist()
        return data.DataLoader(data.Subset(self.train_set, rows), 8 - self.current_epoch, shuffle=True)

    return Setup(variant(train_dataloader=train_dataloader)(), flags={"reload_dataloaders_every_n_epochs": 1})


@setup
def late_layers():
    def set_up(self, stage):
        self.head = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, kit.CLASSES))

    def configure_model(self):
        if len(self.backbone) == 4:
            self.backbone.append(nn.Linear(8, 8))

    return Setup(variant(setup=set_up, configure_model=configure_model)())


@setup
def growing():
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.add_module("late", nn.Linear(8, 8))
            self.optimizers().optimizer.add_param_group({"params": self.backbone[-1].parameters()})

    return Setup(variant(on_train_epoch_start=on_train_epoch_start)())


@setup
def lazy_and_tied():
    model = kit.Classifier()
    model.backbone.extend([nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 8)])
    model.backbone[-1].weight = model.backbone[2].weight
    nn.utils.parametrizations.spectral_norm(model.head[1])
    return Setup(model)


class Manual(kit.Classifier):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(self.backbone.parameters()), torch.optim.RMSprop(self.head.parameters())]
        return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


@setup
def manual():
    return Setup(Manual(), flags={"max_epochs": -1, "max_steps": 26})


@setup
def workers():
    return Setup(kit.Classifier(noise=0.1, workers=2))


@setup
def own_generator():
    return loading(lambda rows: data.DataLoader(rows, 8, shuffle=True, generator=torch.Generator().manual_seed(1)))


@setup
def weighted():
    return loading(lambda rows: data.DataLoader(rows, 8, sampler=data.WeightedRandomSampler(range(1, 41), 40)))


@setup
def with_replacement():
    return loading(lambda rows: data.DataLoader(rows, 8, sampler=data.RandomSampler(rows, True, 72)), noise=0.1)


@setup
def subset():
    return loading(lambda rows: data.DataLoader(rows, 8, sampler=data.SubsetRandomSampler(range(3, 39))))


@setup
def by_epoch():
    return loading(lambda rows: data.DataLoader(rows, 8, sampler=data.DistributedSampler(rows, 1, 0)))


class Buckets(data.Sampler):
    def __iter__(self):
        order = np.random.permutation(40)
        batches = [order[at : at + 8].tolist() for at in range(0, 40, 8)]
        random.shuffle(batches)
        yield from batches

    def __len__(self):
        return 5


@setup
def batch_sampler():
    return loading(lambda rows: data.DataLoader(rows, batch_sampler=Buckets()))


@setup
def batch_sampler_workers():
    return loading(lambda rows: data.DataLoader(rows, batch_sampler=Buckets(), num_workers=1), noise=0.1)


class Shuffler(data.Sampler):
    def __init__(self):
        self.rng, self.order = random.Random(2), list(range(40))

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 40


@setup
def own_sampler():
    return loading(lambda rows: data.DataLoader(rows, 8, sampler=Shuffler()))


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for index in torch.randperm(len(self.rows)).tolist():
            yield self.rows[index]


@setup
def iterable():
    return loading(lambda rows: data.DataLoader(Stream(rows), 8), noise=0.1)


@setup
def iterable_workers():
    return loading(lambda rows: data.DataLoader(Stream(rows), 8, num_workers=2), noise=0.1, rows=20)


class Reservoir(Stream):
    """A shuffle buffer over an endless stream."""

    def __iter__(self):
        buffer, position = [], random.randrange(40)
        while True:
            position += random.randrange(1, 3)
            buffer.append(self.rows[position % 40])
            if len(buffer) > 6:
                yield buffer.pop(random.randrange(len(buffer)))


@setup
def endless():
    made = loading(lambda rows: data.DataLoader(Reservoir(rows), 8))
    return attrs.evolve(made, flags={"limit_train_batches": 5})


@setup
def combined():
    def train_dataloader(self):
        sets = {"long": self.train_set, "short": self.val_set}
        return CombinedLoader({k: data.DataLoader(v, 8, shuffle=True) for k, v in sets.items()}, "max_size_cycle")

    def training_step(self, batch, batch_idx):
        return sum(self.loss("train", part) for part in batch.values())

    return Setup(variant(train_dataloader=train_dataloader, training_step=training_step)())


@setup
def passed():
    loaders = [data.DataLoader(kit.Blobs(count), 8, shuffle=True) for count in (40, 16)]
    return Setup(data=dict(zip(("train_dataloaders", "val_dataloaders"), loaders, strict=True)))


@setup
def persistent_workers():
    return loading(lambda rows: data.DataLoader(rows, 8, shuffle=True, num_workers=1, persistent_workers=True))


@setup
def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return loading(lambda rows: StatefulDataLoader(rows, 8, shuffle=True), noise=0.1)


class Counting:
    """A loader that is not a DataLoader, and keeps its own place."""

    def __init__(self, rows):
        self.rows, self.next = rows, 0

    def __len__(self):
        return 5

    def __iter__(self):
        while self.next < 5:
            self.next += 1
            yield self.rows[8 * self.next - 8 : 8 * self.next]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@setup
def own_state_dict():
    made = loading(Counting)
    type(made.model).on_train_epoch_end = lambda self: self.trainer.train_dataloader.load_state_dict({"next": 0})
    return made


@setup
def stateful_loader_workers():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return loading(lambda rows: StatefulDataLoader(rows, 8, shuffle=True, num_workers=1))


@setup
def many_rows_workers():
    made = loading(lambda rows: data.DataLoader(rows, 8, shuffle=True, num_workers=1), rows=120_000, noise=0.1)
    return attrs.evolve(made, flags={"limit_train_batches": 5})


@setup
def own_fetching():
    def training_step(self, dataloader_iter):
        return self.loss("train", next(dataloader_iter)[0])

    return Setup(variant(training_step=training_step)())


@setup
def short_epochs():
    return Setup(variant(on_train_batch_start=lambda self, batch, index: -1 if index == 3 else None)())


class Layers(kit.Classifier):
    def __init__(self):
        super().__init__()
        self.lstm, self.attend = nn.LSTM(8, 8), nn.TransformerEncoderLayer(8, 2, 8, activation="gelu")
        self.embed, self.activate = nn.Embedding(4, 8), functools.partial(torch.clamp, min=-1)
        self.example_input_array = torch.zeros(2, kit.FEATURES)

    def forward(self, x):
        hidden = self.backbone(x) + self.embed((x[:, 0] > 0).long())
        return self.head(self.activate(self.attend(self.lstm(hidden)[0])))


@setup
def many_layers():
    return Setup(Layers())


@setup
def second_order():
    return Setup(variant(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2))())


@setup
def scaler():
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))
    return Setup(flags={"plugins": plugin, "accumulate_grad_batches": 2}, shows=plugin.scaler.state_dict)


@setup
def configured():
    from omegaconf import OmegaConf

    model = kit.Classifier()
    model.config = OmegaConf.create({"optim": {"lr": 0.1, "betas": [0.9, 0.99]}, "name": "${optim.lr}"})
    return Setup(model, shows=lambda: OmegaConf.to_container(model.config, resolve=True))


class Journalist(pl.loggers.Logger):
    name, version = "journal", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        kit.JOURNAL.append(("log", False, step, metrics))


@setup
def reporting():
    flags = {"enable_progress_bar": True, "enable_model_summary": True}
    loggers = [Journalist(), pl.loggers.CSVLogger("logs")]
    extras = [lightning.TQDMProgressBar(), lightning.LearningRateMonitor("step")]
    return Setup(callbacks=extras, flags=flags | {"logger": loggers, "val_check_interval": 2})


@setup
def rich_bar():
    return Setup(callbacks=[lightning.RichProgressBar()], flags={"enable_progress_bar": True})
