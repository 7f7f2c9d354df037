"""K-fold cross-validation on one Trainer and one model. Each fold equals a run on freshly built objects."""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import snapshot

FOLDS = 5


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def build() -> tuple[pl.Trainer, Classifier]:
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(
        max_epochs=5,
        callbacks=[pl.callbacks.EarlyStopping("accuracy", mode="max", patience=2)],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return trainer, Classifier()


def run_fold(trainer: pl.Trainer, model: Classifier, fold: int) -> float:
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train = Subset(digits, [row for row in range(len(digits)) if row % FOLDS != fold])
    held_out = Subset(digits, range(fold, len(digits), FOLDS))
    trainer.fit(model, DataLoader(train, 128, shuffle=True), DataLoader(held_out, 512))
    return trainer.callback_metrics["accuracy"].item()


def cross_validate(trainer: pl.Trainer, model: Classifier) -> list[float]:
    scores = []
    for fold in range(FOLDS):
        # Weights, optimizer, counters, early stopping and random generators all go back when the block ends.
        with snapshot.preserved(trainer, model):
            scores.append(run_fold(trainer, model, fold))
    return scores


if __name__ == "__main__":
    scores = cross_validate(*build())
    for fold, score in enumerate(scores):
        print(f"fold {fold}: accuracy {score:.3f}")
    print(f"mean: {sum(scores) / FOLDS:.3f}")
