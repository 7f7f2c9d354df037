"""The device that these tests run on, and a model for it."""

import contextlib
import gc
import os
import shutil

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import finders
from tests import kit

sim = None
if torch.accelerator.is_available():
    DEVICE = torch.device(torch.accelerator.current_accelerator().type, 0)
    DESCRIPTION = getattr(getattr(torch, DEVICE.type), "get_device_name", lambda _: DEVICE.type)(DEVICE)
elif shutil.which(os.environ.get("CXX", "g++")):
    from tests.device import sim

    DEVICE, DESCRIPTION = sim.DEVICE, "simulated"
else:
    DEVICE, DESCRIPTION = None, "none: there is no accelerator, and no C++ compiler to build the simulated one"
DESCRIPTION += f" (torch {torch.__version__}, Lightning {pl.__version__})"
MODULE = DEVICE and getattr(torch, DEVICE.type)
WIDTH = 4096
WEIGHTS = 4 * 66 * WIDTH  # bytes
ROOM = 24_000_000 if sim else 200_000_000  # a real allocator takes memory in blocks of up to 20 MB

simulated = pytest.mark.skipif(sim is None, reason="only the simulated device can tell")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def on_device(*callbacks, **flags):
    return kit.make_trainer(*callbacks, **(sim.flags() if sim else {"accelerator": DEVICE.type}), **flags)


def in_use():
    gc.collect()
    return torch.mps.current_allocated_memory() if DEVICE.type == "mps" else MODULE.memory_allocated(DEVICE)


@contextlib.contextmanager
def room(size=ROOM):
    """The device has this much beside what is in use."""
    if sim:
        with sim.cap(in_use() + size):
            yield
        return
    if not hasattr(MODULE, "set_per_process_memory_fraction"):
        pytest.skip(f"the memory of {DEVICE.type} cannot be capped")
    total = torch.mps.recommended_max_memory() if DEVICE.type == "mps" else MODULE.mem_get_info(DEVICE)[1]
    gc.collect()
    MODULE.empty_cache()
    held = MODULE.memory_reserved(DEVICE) if hasattr(MODULE, "memory_reserved") else in_use()  # the cap is on that
    MODULE.set_per_process_memory_fraction((held + size) / total)
    try:
        yield
    finally:
        MODULE.set_per_process_memory_fraction(1.0)


class Wide(pl.LightningModule):
    """It drops out on the device, logs a mean, and keeps an average of a weight outside any buffer."""

    def __init__(self, lr=1e-4, batch_size=8, rows=32, dropout=0.2):
        super().__init__()
        torch.manual_seed(0)
        self.lr, self.batch_size, self.rows, self.dropout = lr, batch_size, rows, dropout
        self.net, self.average = self.layers(), None

    def layers(self):
        return nn.Sequential(nn.Linear(64, WIDTH), nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(WIDTH, 1))

    def training_step(self, batch, batch_idx):
        last = self.net[3].weight.detach()
        self.average = last.clone() if self.average is None else (self.average + last) / 2
        loss = nn.functional.mse_loss(self.net(batch[0]) + self.average.mean(), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def train_dataloader(self):
        x = torch.randn(self.rows, 64, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x[:, :1] - x[:, 1:2]), self.batch_size, shuffle=True)


class At(pl.Callback):
    """Calls `action(trainer, model)` in a hook, at a step of the real run."""

    def __init__(self, step, action, hook="on_train_batch_end"):
        def call(trainer, model, *_):
            if trainer.global_step == step and not finders.in_trial():
                action(trainer, model)

        self.step, self.call, self.hook = step, staticmethod(call), hook

    def on_train_batch_start(self, *arguments):
        if self.hook == "on_train_batch_start":
            self.call(*arguments)

    def on_train_batch_end(self, *arguments):
        if self.hook == "on_train_batch_end":
            self.call(*arguments)


def weights_after(trainer, model):
    trainer.fit(model)
    return torch.cat([each.detach().cpu().flatten() for each in model.parameters()])
