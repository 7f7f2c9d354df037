"""How near the best is an epoch at the suggested number of workers? Run it on an idle machine.

Each job is searched, and then trained at every count up to the search's limit, in interleaved fits. Beside it stands
the count that Lightning's warning names. The model is an MLP on one thread. A device is stood in for by a small model
that sleeps for 10 ms in each step.
"""

import argparse
import logging
import os
import statistics
import time
import warnings

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import suggested_max_num_workers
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
    def __init__(self, data, on_device, num_workers=0):
        super().__init__()
        hidden = 8 if on_device else 1024
        self.net = nn.Sequential(
            nn.Linear(WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.Linear(hidden, WIDTH)
        )
        self.data, self.on_device, self.num_workers = data, on_device, num_workers

    def training_step(self, batch, batch_idx):
        time.sleep(0.01 * self.on_device)
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return DataLoader(self.data, BATCH, shuffle=True, num_workers=self.num_workers)


# name: (the data, whether the step stands for one on a device, max_workers)
JOBS = {
    "I/O": (Rows(150, sleep=0.002), False, None),
    "I/O, up to 8": (Rows(150, sleep=0.002), False, 8),
    "I/O, up to 8, device": (Rows(150, sleep=0.003), True, 8),
    "I/O, up to 8, device, 20 batches": (Rows(20, sleep=0.003), True, 8),
    "CPU-bound": (Rows(150, work=20_000), False, None),
    "CPU-bound, up to 4, device": (Rows(150, work=20_000), True, 4),
    "In memory": (Rows(150), False, None),
    "In memory, device": (Rows(150), True, None),
}


def trainer_for(epochs):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)


def epoch_seconds(job, count):
    trainer, model = trainer_for(1), Model(*job, count)
    began = time.perf_counter()
    trainer.fit(model)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="searches for each job, and fits for each count")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    repeats = arguments.repeats
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    print("| Loader | Suggested | Its epoch | Best | With 0 | With Lightning's count | Search |\n" + "|---" * 7 + "|")
    worst, lightning = 0.0, suggested_max_num_workers(1)
    for name in arguments.jobs:
        *job, most = JOBS[name]
        found, rounds, search = [], [], 0.0
        for _ in range(repeats):  # in turns, as the machine's own speed wanders
            began = time.perf_counter()
            found.append(finders.find_num_workers(trainer_for(10), Model(*job), max_workers=most))
            search += (time.perf_counter() - began) / repeats
            rounds.append([epoch_seconds(job, count) for count in range((most or CPUS) + 1)])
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
