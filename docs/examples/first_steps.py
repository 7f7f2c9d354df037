"""A script in the style of Lightning's first tutorial: the rate is a literal, and the loader is passed to `fit`.

The one line that tunes it is marked.
"""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import facades


class AutoEncoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 8))
        self.decoder = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 64))

    def loss(self, batch):
        return nn.functional.mse_loss(self.decoder(self.encoder(batch[0])), batch[0])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-epochs", type=int, default=10)
    L.seed_everything(0)
    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    train_set, val_set = random_split(TensorDataset(images), [0.8, 0.2])
    train_loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 128)

    model, trainer = AutoEncoder(), L.Trainer(max_epochs=parser.parse_args().max_epochs)
    facades.tune(trainer, model, train_loader, val_loader)  # the one line
    trainer.fit(model, train_loader, val_loader)
    print(f"Validation loss: {trainer.callback_metrics['val_loss']:.5g}")


if __name__ == "__main__":
    main()
