"""A script in the style of lightning-hydra-template: the optimizer is a `partial`, and `setup` shares out the batch.

It needs `hydra-core`. The one line that tunes it is marked.
"""

import hydra
import lightning as L
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy, MaxMetric

import facades


class DigitsDataModule(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.batch_size_per_device = batch_size

    def setup(self, stage):
        self.batch_size_per_device = self.hparams.batch_size // self.trainer.world_size
        pixels, labels = load_digits(return_X_y=True)
        rows = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
        self.train_set, self.val_set = random_split(rows, [0.8, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size_per_device, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size_per_device)


class DigitsModule(L.LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore=["net"])
        self.net, self.accuracy, self.best_accuracy = net, Accuracy("multiclass", num_classes=10), MaxMetric()

    def on_train_start(self):
        self.best_accuracy.reset()  # of the sanity check

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log_dict({"val/loss": torch.nn.functional.cross_entropy(logits, batch[1]), "val/acc": self.accuracy})

    def on_validation_epoch_end(self):
        self.best_accuracy(self.accuracy.compute())
        self.log("val/acc_best", self.best_accuracy.compute(), prog_bar=True)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}


@hydra.main(version_base="1.3", config_path=".", config_name="train")
def main(cfg):
    L.seed_everything(cfg.seed)
    data, model, trainer = (hydra.utils.instantiate(cfg[part]) for part in ("data", "model", "trainer"))
    facades.tune(trainer, model, datamodule=data)  # the one line
    trainer.fit(model, datamodule=data)
    print(f"Best validation accuracy: {trainer.checkpoint_callback.best_model_score:.5g}")


if __name__ == "__main__":
    main()
