"""Finetune a pretrained sentence encoder, frozen and then unfrozen, in one `fit`.

The task is to tell which package of Python's standard library a sentence of documentation is from, so the data ships
with Python. Run it with `--keep-first-rate` to see the same run without the second search.
"""

import argparse
import ast
import pathlib
import random
import re
import sysconfig
import warnings

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import facades

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")


def sentences_of(package):
    found = set()
    for path in (pathlib.Path(sysconfig.get_path("stdlib")) / package).rglob("*.py"):
        if "test" in path.parent.parts[-2:]:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                found.update(re.split(r"(?<=\.) ", " ".join((ast.get_docstring(node) or "").split())))
    return sorted(sentence for sentence in found if len(sentence.split()) >= 6)


def load_rows(most_per_package=200):
    shuffler = random.Random(0)
    rows = []
    for label, package in enumerate(PACKAGES):
        sentences = sentences_of(package)
        rows += [(text, label) for text in shuffler.sample(sentences, min(len(sentences), most_per_package))]
    shuffler.shuffle(rows)
    return rows[len(rows) // 4 :], rows[: len(rows) // 4]


class SentenceClassifier(pl.LightningModule):
    def __init__(self, lr=1e-3, batch_size=16):
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
        self.backbone = AutoModel.from_pretrained(CHECKPOINT, add_pooling_layer=False).train()
        self.head = nn.Linear(self.backbone.config.hidden_size, len(PACKAGES))
        self.train_rows, self.val_rows = load_rows()

    def forward(self, tokens):
        mask = tokens["attention_mask"][..., None]
        return self.head((self.backbone(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))

    def training_step(self, batch, batch_idx):
        tokens, labels = batch
        return nn.functional.cross_entropy(self(tokens), labels)

    def validation_step(self, batch, batch_idx):
        tokens, labels = batch
        accuracy = (self(tokens).argmax(1) == labels).float().mean()
        self.log("val_accuracy", accuracy, prog_bar=True, batch_size=len(labels))

    def configure_optimizers(self):
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trainable, lr=self.hparams.lr, fused=True)

    def collate(self, rows):
        texts, labels = zip(*rows, strict=True)
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=24, return_tensors="pt")
        return dict(tokens), torch.tensor(labels)

    def train_dataloader(self):
        return DataLoader(self.train_rows, batch_size=self.hparams.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.val_rows, batch_size=64, collate_fn=self.collate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep-first-rate", action="store_true", help="search once, while the backbone is frozen")
    parser.add_argument("--max-epochs", type=int, default=4)
    parser.add_argument("--num-training", type=int, default=60, help="the scale of each search")
    parser.add_argument("--limit-batches", type=int, default=None, help="shorten the epochs, to try things out")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")
    pl.seed_everything(0)

    strategy = ("freeze_unfreeze", args.max_epochs // 2)
    if args.keep_first_rate:
        first_search = facades.LearningRateFinder(num_training_steps=args.num_training)
        callbacks = [facades.Finetuning(strategy, lr_find=False), first_search]
    else:
        callbacks = [facades.Finetuning(strategy, lr_find={"num_training": args.num_training})]
    trainer = pl.Trainer(
        max_epochs=args.max_epochs,
        limit_train_batches=args.limit_batches,
        limit_val_batches=args.limit_batches,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(SentenceClassifier())
    print(f"Validation accuracy: {trainer.callback_metrics['val_accuracy']:.1%}")


if __name__ == "__main__":
    main()
