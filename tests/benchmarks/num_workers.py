"""How near the best is an epoch at the suggested number of workers? Run it on an idle machine.

Each job is searched, and then trained at every count up to the search's limit, in interleaved fits. Beside it stands
the count that Lightning's warning names.
"""

import argparse
import logging
import os
import statistics
import time
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.data import suggested_max_num_workers
from torch import nn
from torch.utils.data import DataLoader, Dataset

import finders

WIDTH, BATCH = 256, 16
CPUS = len(os.sched_getaffinity(0))


class Rows(Dataset):
    def __init__(self, batches, sleep=0.0, work=0):
        self.x, self.sleep, self.work = torch.randn(batches * BATCH, WIDTH), sleep, work

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.sleep:
            time.sleep(self.sleep)
        sum(number * number for number in range(self.work))
        return self.x[index]


class Model(pl.LightningModule):
    def __init__(self, data, num_workers=0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, WIDTH))
        self.data, self.num_workers = data, num_workers

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return DataLoader(self.data, BATCH, shuffle=True, num_workers=self.num_workers)


# name: (the data, max_workers)
JOBS = {
    "waits on I/O": (Rows(200, sleep=0.002), None),
    "waits on I/O, max_workers=10": (Rows(200, sleep=0.002), 10),
    "waits on I/O, short epochs, max_workers=10": (Rows(12, sleep=0.002), 10),
    "CPU-bound": (Rows(200, work=20_000), None),
    "CPU-bound, max_workers=6": (Rows(200, work=20_000), 6),
    "in memory": (Rows(200), None),
}


def trainer_for(epochs):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)


def epoch_seconds(data, count):
    trainer, model = trainer_for(1), Model(data, count)
    began = time.perf_counter()
    trainer.fit(model)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="searches for each job, and fits for each count")
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    print("| Loader | Suggested | Its epoch | Best | With 0 | With Lightning's count | Search |\n" + "|---" * 7 + "|")
    worst, lightning = 0.0, suggested_max_num_workers(1)
    for name, (data, most) in JOBS.items():
        began = time.perf_counter()
        found = [finders.find_num_workers(trainer_for(10), Model(data), max_workers=most) for _ in range(repeats)]
        search, counts = (time.perf_counter() - began) / repeats, range((most or CPUS) + 1)
        rounds = [[epoch_seconds(data, count) for count in counts] for _ in range(repeats)]
        seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
        answers, best = [each.suggestion() for each in found], seconds.index(min(seconds))
        slowest = max(seconds[answer] for answer in answers)
        worst = max(worst, slowest / seconds[best] - 1)
        print(
            f"| {name} | {', '.join(map(str, answers))} | {slowest:.2f} s | {best}: {seconds[best]:.2f} s "
            f"| {seconds[0]:.2f} s | {lightning}: {seconds[lightning]:.2f} s | {search:.1f} s |",
            flush=True,
        )
    print(f"The worst suggestion is {worst:.1%} slower than the best count.")


if __name__ == "__main__":
    main()
