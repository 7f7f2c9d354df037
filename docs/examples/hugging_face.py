"""A Hugging Face finetune: a pretrained encoder, two groups of weights, and a linear schedule with a warm-up.

It learns which module of Python's standard library a docstring is from. It needs `transformers`, and downloads the
model. The one line that tunes it is marked.
"""

import argparse
import importlib
import inspect
import random

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

import facades

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("asyncio", "decimal", "logging", "os", "tarfile", "unittest")


def docstrings(module):
    members = [each for _, each in inspect.getmembers(importlib.import_module(module), callable)]
    members += [each for cls in filter(inspect.isclass, members) for each in vars(cls).values() if callable(each)]
    return sorted({each.__doc__ for each in members if isinstance(each.__doc__, str)})


class Docstrings(L.LightningDataModule):
    def __init__(self, rows, train_batch_size=16, eval_batch_size=64):
        super().__init__()
        self.rows, self.train_batch_size, self.eval_batch_size = rows, train_batch_size, eval_batch_size
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def setup(self, stage):
        pairs = [(text, label) for label, module in enumerate(MODULES) for text in docstrings(module)]
        random.Random(0).shuffle(pairs)
        self.train_set, self.val_set = pairs[: self.rows], pairs[-self.rows // 4 :]

    def collate(self, pairs):
        texts, labels = zip(*pairs, strict=True)
        batch = self.tokenizer(list(texts), max_length=16, truncation=True, padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels)}

    def train_dataloader(self):
        return DataLoader(self.train_set, self.train_batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.eval_batch_size, collate_fn=self.collate)


class Classifier(L.LightningModule):
    def __init__(self, layers, learning_rate=2e-5, weight_decay=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForSequenceClassification.from_pretrained(
            MODEL, num_labels=len(MODULES), num_hidden_layers=layers
        ).train()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss, prog_bar=True, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        groups = [
            {
                "params": [each for each in self.parameters() if each.ndim > 1],
                "weight_decay": self.hparams.weight_decay,
            },
            {"params": [each for each in self.parameters() if each.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer, steps = (
            torch.optim.AdamW(groups, self.hparams.learning_rate),
            self.trainer.estimated_stepping_batches,
        )
        scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-epochs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=512, help="to train on")
    parser.add_argument("--layers", type=int, default=6, help="of the encoder's six")
    args = parser.parse_args()
    L.seed_everything(0)
    model, data = Classifier(args.layers), Docstrings(args.rows)
    trainer = L.Trainer(max_epochs=args.max_epochs, enable_checkpointing=False)
    facades.tune(trainer, model, datamodule=data)  # the one line
    trainer.fit(model, datamodule=data)
    print(f"Validation loss: {trainer.callback_metrics['val_loss']:.5g}")


if __name__ == "__main__":
    main()
