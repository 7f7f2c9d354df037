"""Time and extra memory of a round trip, beside a Lightning checkpoint, as the model grows.

    python tests/benchmarks/snapshot_cost.py

A round trip captures, changes every weight and restores, in `on_train_batch_end` of a real fit with SGD. The copy
clones each weight and copies it back. Times are medians of interleaved runs. Extra memory is the largest rise of the
resident set during a round trip, which Linux reports.
"""

import contextlib
import ctypes
import logging
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn

import snapshot

RUNS = 9
LARGE, SMALL = 2_500_000, 256  # float32 values in a tensor
CASES = [(5, LARGE), (25, LARGE), (50, LARGE), (1_000, SMALL), (5_000, SMALL), (10_000, SMALL)]


@contextlib.contextmanager
def copy(trainer, model, root):
    copies = [weight.detach().clone() for weight in model.weights]
    yield
    for weight, old in zip(model.weights, copies, strict=True):
        weight.data.copy_(old)


def memory(trainer, model, root):
    return snapshot.preserved(trainer, model)


def disk(trainer, model, root):
    return snapshot.preserved(trainer, model, url=Path(root, "snapshot"))


@contextlib.contextmanager
def checkpoint(trainer, model, root):
    path = Path(root, "round.ckpt")
    trainer.save_checkpoint(path)
    yield
    model.load_state_dict(torch.load(path, weights_only=False)["state_dict"])
    path.unlink()


WAYS = (copy, memory, disk, checkpoint)


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def round_trip(way, trainer, model, root):
    weights = [weight.detach() for weight in model.weights]
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed by the last run would hide this one's
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    with way(trainer, model, root):
        for weight in weights:
            weight.add_(1)
    cost = time.perf_counter() - start, resident("VmHWM") - before
    assert not any(weight.any() for weight in weights)
    return cost


class Weights(pl.LightningModule):
    def __init__(self, count, size, measure):
        super().__init__()
        self.weights, self.measure = nn.ParameterList(torch.zeros(size) for _ in range(count)), measure

    def training_step(self, batch):
        return self.weights[0].square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_batch_end(self, *_):
        self.zero_grad()
        self.measure(self.trainer, self)


def row(count, size):
    costs = {way: [] for way in WAYS}

    def measure(trainer, model):
        for _ in range(RUNS):
            for way in WAYS:
                costs[way].append(round_trip(way, trainer, model, root))

    with tempfile.TemporaryDirectory() as root:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = pl.Trainer(max_steps=1, accelerator="cpu", **quiet)
        trainer.fit(Weights(count, size, measure), torch.utils.data.DataLoader(torch.zeros(1)))
    cells = [
        f"{statistics.median(s for s, _ in runs) * 1e3:.0f} ms, {max(extra for _, extra in runs) / 1e6:.0f} MB"
        for runs in costs.values()
    ]
    return [f"{count * size * 4 / 1e6:.0f} MB in {count:,} tensors", *cells]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    print("| Model | Bare copy | Snapshot in memory | Snapshot on disk | Lightning checkpoint |\n|---|---|---|---|---|")
    for case in CASES:
        print("|", " | ".join(row(*case)), "|", flush=True)
