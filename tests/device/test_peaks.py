"""A search takes no more of the device than the run. An allocator never calls the collector, so that is off here."""

import contextlib
import gc

import pytest
import pytorch_lightning as pl
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import facades
import finders
from tests.device.backend import DEVICE, MODULE, WEIGHTS, At, Wide, in_use, on_device

pytestmark = pytest.mark.skipif(not hasattr(MODULE, "max_memory_allocated"), reason="the device keeps no peak")


class Validates(Wide):
    num_workers, val_dataloader = 0, Wide.train_dataloader

    def train_dataloader(self):
        return DataLoader(super().train_dataloader().dataset, self.batch_size, num_workers=self.num_workers)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]))


def scheduled(make, **config):
    class Scheduled(Validates):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer, self.lr), **config}}

    return Scheduled


def warm_then_cosine(optimizer, _):
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 99)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


class Manual(Validates):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class BuildsInSetup(Validates):
    def setup(self, stage):
        self.net = self.layers()


SETUPS = {
    "plain": (Validates, dict),
    "cosine": (scheduled(lambda each, _: lr_scheduler.CosineAnnealingLR(each, 99)), dict),
    "one cycle": (scheduled(lambda each, lr: lr_scheduler.OneCycleLR(each, lr, 999), interval="step"), dict),
    "sequential": (scheduled(warm_then_cosine, interval="step"), dict),
    "plateau": (scheduled(lambda each, _: lr_scheduler.ReduceLROnPlateau(each), monitor="val_loss"), dict),
    "manual": (Manual, dict),
    "setup": (BuildsInSetup, dict),
    "accumulated": (Validates, lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}),
}
SEARCHES = {
    "size": lambda *job: finders.scale_batch_size(*job, mode="binsearch", max_val=8),
    "rate": lambda *job: finders.lr_find(*job, num_training=4),
    "sweep": lambda *job: finders.lr_find(*job, num_training=20, rule=lambda rates, losses: rates[0]),
    "tune": lambda *job: facades.tune(*job, scale_batch_size_kwargs={"mode": "efficient", "max_val": 8}, budget=6),
    "compare": lambda *job: finders.compare(*job, {"lr": [1e-3, 1e-2]}),
    "workers": lambda *job: finders.find_num_workers(*job, max_workers=1, time_limit=0.3),
}


@contextlib.contextmanager
def peak_into(peaks):
    before = in_use()
    MODULE.reset_peak_memory_stats(DEVICE)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
    peaks.append((MODULE.max_memory_allocated(DEVICE) - before) / WEIGHTS)


@pytest.mark.parametrize("when", ["before", "in mid-run"])
@pytest.mark.parametrize("setup", SETUPS)
def test_the_peak_of_each_search_is_that_of_the_run(setup, when):
    make, flags = SETUPS[setup]

    def peak_with(search):
        stopping, model, peaks = pl.callbacks.EarlyStopping("val_loss", patience=99), make(), []
        with peak_into(peaks):
            if when == "before" and search:
                search(on_device(stopping, **flags()), model)
            else:
                on_device(stopping, At(2 if search else -1, search), **flags()).fit(model)
        return peaks[0]

    own, peaks = peak_with(None), {name: peak_with(search) for name, search in SEARCHES.items()}
    assert {name: peak for name, peak in peaks.items() if peak > own + 0.2} == {}, own
