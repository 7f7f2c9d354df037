"""What AutoResume and DivergenceRecovery cost a run.

    python tests/benchmarks/long_runs.py

The first table has the time for which training stands still at a save: the median over five saves of the time between
the end of a step and the start of the next. The size is that of the weights with Adam's two moments. Saves come at
every second step, and each write has ended before the next begins. The second table has the share of a run that is
spent in DivergenceRecovery's hooks.
"""

import logging
import statistics
import tempfile
import threading
import time
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from facades import AutoResume, DivergenceRecovery
from facades.callbacks.divergence import DivergenceRecoveryBase

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False) | {"accelerator": "cpu"}
SAVES = 5
DATA = {
    "": lambda: None,
    ", a 2 GB data set": lambda: torch.ones(500_000, 1000),
    ", 300,000 records": lambda: [{"text": f"sample {n}", "ids": list(range(20))} for n in range(300_000)],
}


class Weights(pl.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.weights, self.pauses, self.ended = nn.ParameterList(torch.ones(size // 240) for _ in range(20)), [], None

    def training_step(self, batch):
        if self.ended is not None:
            self.pauses.append(time.perf_counter() - self.ended)
        wait_for_writes(self.trainer)
        return sum(weight.sum() for weight in self.weights)

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.ended = time.perf_counter()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


def wait_for_writes(trainer):
    if executor := getattr(trainer.strategy.checkpoint_io, "_executor", None):
        executor.submit(int).result()
    for thread in (each for each in threading.enumerate() if each.name == "snaptune-writer"):
        thread.join()


def pauses(size, data, way):
    with tempfile.TemporaryDirectory() as root:
        ours = way == "AutoResume"
        saver = AutoResume(root, every_n_steps=2) if ours else pl.callbacks.ModelCheckpoint(root, every_n_train_steps=2)
        plugins = [AsyncCheckpointIO()] if way == "AsyncCheckpointIO" else []
        flags = {"callbacks": [saver], "plugins": plugins, "enable_checkpointing": not ours}
        model, samples = Weights(size), TensorDataset(torch.zeros(2 * SAVES + 2))
        samples.held = data
        pl.Trainer(max_steps=2 * SAVES + 1, **flags, **QUIET).fit(model, DataLoader(samples))
    return model.pauses[1::2]


class Mlp(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 32)
        )

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def share_of_recovery(width, steps):
    recovery, spent = DivergenceRecovery(), [0.0]

    def timed(hook):
        def call(*args):
            began = time.perf_counter()
            hook(*args)
            spent[0] += time.perf_counter() - began

        return call

    for name in (each for each in vars(DivergenceRecoveryBase) if each.startswith("on_")):
        setattr(recovery, name, timed(getattr(recovery, name)))
    trainer = pl.Trainer(max_steps=steps, callbacks=[recovery], enable_checkpointing=False, **QUIET)
    model, began = Mlp(width), time.perf_counter()
    trainer.fit(model, DataLoader(torch.randn(6400, 32), 64))
    assert not recovery.events
    return spent[0] / (time.perf_counter() - began)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    ways = ("AutoResume", "ModelCheckpoint", "AsyncCheckpointIO")
    print(f"| Size | {' | '.join(ways)} |\n|---|---|---|---|")
    for size, data in (*((50_000_000, each) for each in DATA), (1_000_000_000, "")):
        times = [pauses(size, DATA[data](), way) for way in ways]
        cells = [f"{statistics.median(each) * 1e3:.0f} ms (first {each[0] * 1e3:.0f})" for each in times]
        print(f"| {size // 10**6} MB{data} | {' | '.join(cells)} |", flush=True)
    for width, steps in ((64, 2000), (1024, 500)):
        low, _, middle, _, high = sorted(share_of_recovery(width, steps) for _ in range(5))
        print(f"DivergenceRecovery, MLP of width {width}, {steps} steps: {middle:.1%} ({low:.1%} to {high:.1%})")
