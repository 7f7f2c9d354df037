"""Jobs whose loaders sleep, for so long that no load on the machine changes the answer."""

import time

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from tests.kit import Blobs, Classifier


class Slow(Blobs):
    def __init__(self, seconds=0.0, count=None):
        """A slow one is so long that the workers' start is as nothing beside an epoch."""
        super().__init__(count or (16_000 if seconds else 32), noise=0.1)
        self.seconds = seconds

    def __getitems__(self, indices):
        time.sleep(self.seconds)
        return [self[index] for index in indices]


class Job(Classifier):
    """A batch takes `seconds` to load."""

    def __init__(self, seconds=0.0, num_workers=0, lr=0.01, batch_size=8, loader=None):
        super().__init__(lr, batch_size)
        self.save_hyperparameters("lr", "batch_size", "num_workers")
        self.train_set, self.loader = Slow(seconds=seconds), loader or {}

    def train_dataloader(self):
        own = self.hparams
        return DataLoader(self.train_set, own.batch_size, shuffle=True, num_workers=own.num_workers, **self.loader)


SLOW = 0.03


class BuiltInSetup(pl.LightningDataModule):
    def __init__(self, workers=0):
        super().__init__()
        self.workers = workers

    def setup(self, stage):
        self.loader = DataLoader(Slow(seconds=SLOW), 8, num_workers=self.workers)

    def train_dataloader(self):
        return self.loader
