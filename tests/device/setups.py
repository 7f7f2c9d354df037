"""The set-ups that people use on a GPU. Each is a model class and the flags of its Trainer."""

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.device.backend import DEVICE, on_device

SIDE, CLASSES = 16, 4


class Images(pl.LightningModule):
    """Convolutions, BatchNorm, dropout, a metric and a schedule."""

    adam, loading = {}, {}

    def __init__(self, lr=1e-3, batch_size=8, rows=32):
        super().__init__()
        torch.manual_seed(0)
        self.lr, self.batch_size = lr, batch_size
        self.net, self.accuracy = self.layers(), torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        images = torch.randn(rows, CLASSES, SIDE, SIDE)
        self.samples = TensorDataset(images, images.mean((2, 3)).argmax(1))

    def layers(self):
        features = nn.Conv2d(CLASSES, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 3), nn.Dropout(0.2)
        return nn.Sequential(*features, nn.Flatten(), nn.Linear(8 * (SIDE - 4) ** 2, CLASSES))

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits.argmax(1), batch[1])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("accuracy", self.accuracy)

    def rate(self):
        return self.lr

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.rate(), **self.adam)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        return DataLoader(self.samples, self.batch_size, shuffle=True, **self.loading)

    def val_dataloader(self):
        return DataLoader(self.samples, 16, **self.loading)


class Fused(Images):
    adam = {"fused": True}


class Capturable(Images):
    adam = {"capturable": True}

    def rate(self):
        return torch.tensor(self.lr, device=self.device)


class ChannelsLast(Images):
    def layers(self):
        return super().layers().to(memory_format=torch.channels_last)


class Pinned(Images):
    loading = {"num_workers": 2, "pin_memory": True}


class DataOnTheDevice(Images):
    def setup(self, stage):
        self.samples = TensorDataset(*(each.to(DEVICE) for each in self.samples.tensors))


class AugmentsOnTheDevice(Images):
    def on_fit_start(self):
        self.noise = torch.Generator(self.device).manual_seed(1)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        noise = torch.randn(batch[0].shape, device=self.device, generator=self.noise)
        return batch[0] + 0.1 * noise + 0.1 * torch.rand_like(noise), batch[1]


class OwnStream(Images):
    def on_fit_start(self):
        self.stream, self.done = torch.cuda.Stream(), torch.cuda.Event()

    def forward(self, images):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            doubled = images * 2
            self.done.record()
        self.done.wait()
        return self.net(doubled)


class Attention(Images):
    def layers(self):
        block = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.2, batch_first=True)
        rows = nn.Flatten(1, 2), nn.Linear(SIDE, 64)
        return nn.Sequential(*rows, block, nn.Flatten(), nn.Linear(CLASSES * SIDE * 64, CLASSES))


class Recomputed(Attention):
    def forward(self, images):
        return checkpoint(self.net, images, use_reentrant=False)


class Recurrent(Images):
    """cuDNN wants an RNN's weights in one block of memory, so they are views of it."""

    dropout = 0.0

    def layers(self):
        lstm = nn.LSTM(SIDE, 32, num_layers=2, dropout=self.dropout, batch_first=True)
        return nn.ModuleList([lstm, nn.Linear(32, CLASSES)])

    def forward(self, images):
        outputs, _ = self.net[0](images.flatten(1, 2))
        return self.net[1](outputs[:, -1])


class Compiled(Images):
    mode = None

    def layers(self):
        return torch.compile(super().layers(), mode=self.mode, dynamic=False)


class Graphed(Compiled):
    mode = "reduce-overhead"


SETUPS = {
    "float32": (Images, {}),
    "16-mixed": (Images, {"precision": "16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}),
    "bf16-true": (Images, {"precision": "bf16-true"}),
    "fused": (Fused, {"precision": "16-mixed"}),
    "capturable": (Capturable, {}),
    "channels last": (ChannelsLast, {"precision": "bf16-mixed"}),
    "pinned": (Pinned, {}),
    "data on the device": (DataOnTheDevice, {}),
    "augments on the device": (AugmentsOnTheDevice, {}),
    "own stream": (OwnStream, {}),
    "attention": (Attention, {"precision": "bf16-mixed"}),
    "recomputed": (Recomputed, {}),
    "recurrent": (Recurrent, {}),
    "compiled": (Compiled, {}),
    "CUDA graphs": (Graphed, {}),
}


def job(setup, *callbacks, **values):
    """Without `deterministic`, two runs by hand would differ too."""
    make, flags = SETUPS[setup]
    return on_device(*callbacks, deterministic=True, **flags), make(**values)


def outcome_of(trainer, model):
    trainer.fit(model)
    state = {name: each.tolist() for name, each in (model.state_dict() | trainer.callback_metrics).items()}
    return state, trainer.scaler and trainer.scaler.state_dict(), torch.rand(1, device=DEVICE).item()
