"""Tune a small CNN on scikit-learn's digits, and train it with the values found."""

import warnings

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import facades


class DigitsCNN(pl.LightningModule):
    def __init__(self, lr=1e-3, batch_size=16):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 4 * 4, 10)),
        )
        pixels, labels = load_digits(return_X_y=True)
        images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        train, val = train_test_split(range(len(images)), test_size=0.2, stratify=labels, random_state=0)
        self.train_set = TensorDataset(images[train], torch.tensor(labels[train]))
        self.val_set = TensorDataset(images[val], torch.tensor(labels[val]))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.net(images)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels))
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=128)


def main():
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")
    pl.seed_everything(0)
    torch.set_num_threads(1)  # a model this small gains nothing from more
    model = DigitsCNN()
    trainer = facades.Trainer(max_epochs=10, logger=False, enable_checkpointing=False, enable_model_summary=False)
    found = trainer.tune(model)
    found["lr_find"].plot().savefig("tuning.png", dpi=110)
    trainer.fit(model)

    print(f"\nBatch size {model.hparams.batch_size}, learning rate {model.hparams.lr:.3g}")
    print(f"Validation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")
    print("The plot of the search is in tuning.png")


if __name__ == "__main__":
    main()
