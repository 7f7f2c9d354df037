"""A user's command-line program."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import facades
from tests.kit import Blobs, Classifier


class Model(Classifier):
    def __init__(self, lr: float = 1e-7, limit: int = 20, title: str = "", batch_size: int = 2):
        super().__init__(lr=lr, batch_size=batch_size, limit=limit)
        self.title = title

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.hparams.lr)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 2):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(Blobs(64), batch_size=self.batch_size, shuffle=True)

    val_dataloader = train_dataloader


if __name__ == "__main__":
    facades.TunerCLI(Model, Data)
