"""Finetune a real pretrained model with EarlyStopping: at a customary rate, after `tune()`, and after Optuna.

    python -m tests.benchmarks.run_pretrained [--seeds 3]

The task is to tell, from the start of a docstring, which of eight packages of the standard library it is from. The
model is downloaded by name. The cost of a search is as in `run_quality.py`.
"""

import argparse
import ast
import random
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel, AutoTokenizer

import facades
from tests.benchmarks.run_jobs import QUIET
from tests.benchmarks.run_quality import by_optuna, pruning, quietly, samples_counted

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
TOKENS, TRAINING, VALIDATION = 12, 512, 256
LAYERS = 3  # of the model's six, for the time that it takes on a CPU
RATE, SIZE = 5e-5, 32


def docstrings() -> tuple[TensorDataset, TensorDataset]:
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            nodes = () if "test" in path.parts[-3:] else ast.walk(ast.parse(path.read_bytes()))
            texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
            labels |= {" ".join(text.split()[:TOKENS]): label for text in texts if text}
    texts = random.Random(0).sample(sorted(labels), TRAINING + VALIDATION)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    encoded = tokenizer(texts, max_length=TOKENS, truncation=True, padding=True, return_tensors="pt")
    columns = encoded["input_ids"], encoded["attention_mask"], torch.tensor([labels[text] for text in texts])
    return TensorDataset(*(c[:TRAINING] for c in columns)), TensorDataset(*(c[TRAINING:] for c in columns))


class Finetuned(pl.LightningModule):
    def __init__(self, data: tuple[TensorDataset, TensorDataset], seed: int, lr: float, batch_size: int) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False, num_hidden_layers=LAYERS).train()
        self.encoder.embeddings.requires_grad_(False)
        torch.manual_seed(seed)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(PACKAGES))
        self.data, self.lr, self.batch_size = data, lr, batch_size

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(*batch[:2]), batch[2])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        logits = self(*batch[:2])
        self.log("val_loss", torch.nn.functional.cross_entropy(logits, batch[2]))
        self.log("val_accuracy", (logits.argmax(1) == batch[2]).float().mean())

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr, fused=True)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.data[0], batch_size=self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.data[1], batch_size=128)


def make_trainer(root: str, *more: pl.Callback) -> pl.Trainer:
    keeps = pl.callbacks.ModelCheckpoint(monitor="val_loss", save_weights_only=True)
    callbacks = [keeps, pl.callbacks.EarlyStopping("val_loss", patience=2), *more]
    return pl.Trainer(max_epochs=100, callbacks=callbacks, default_root_dir=root, num_sanity_val_steps=0, **QUIET)


def fit(
    model: Finetuned, root: str, should_stop: Callable[[int, float], bool] = lambda *_: False
) -> tuple[float, float, int, float]:
    """The best epoch's loss and accuracy, the epochs, and the samples."""
    scores = []

    def note(trainer: pl.Trainer, _: object) -> None:
        scores.append(tuple(float(trainer.callback_metrics[name]) for name in ("val_loss", "val_accuracy")))
        trainer.should_stop |= should_stop(len(scores), scores[-1][0])

    with samples_counted(Finetuned) as samples:
        make_trainer(root, pl.callbacks.LambdaCallback(on_validation_end=note)).fit(model)
    return *min(scores), len(scores), sum(samples)


def one_seed(data: tuple[TensorDataset, TensorDataset], seed: int, root: str) -> None:
    def train(trial: Any) -> tuple[float, float]:
        values = trial.suggest_float("lr", RATE / 100, RATE * 100, log=True), 2 ** trial.suggest_int("doublings", 4, 8)
        if values not in runs:
            runs[values] = fit(Finetuned(data, seed, *values), root, pruning(trial))
        return runs[values][0], runs[values][3]

    runs = {(RATE, SIZE): fit(Finetuned(data, seed, RATE, SIZE), root)}
    samples_of_a_run, model = runs[RATE, SIZE][3], Finetuned(data, seed, RATE, SIZE)
    with samples_counted(Finetuned) as tuning:
        facades.tune(make_trainer(root), model)
    runs[model.lr, model.batch_size] = fit(model, root)
    best, searching = by_optuna(train, {"lr": RATE, "doublings": 5}, 2 * samples_of_a_run, seed)
    answers = {
        "customary": (RATE, SIZE, 0),
        "snaptune": (model.lr, model.batch_size, sum(tuning)),
        "optuna-2": (best["lr"], 2 ** best["doublings"], searching),
    }
    for method, (rate, size, samples) in answers.items():
        loss, accuracy, epochs, _ = runs[rate, size]
        outcome = f"{loss:.3f} | {accuracy:.1%} | {epochs} | {samples / samples_of_a_run:.1f}"
        print(f"| {seed} | {method} | {size} | {rate:.1e} | {outcome} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    seeds, data = parser.parse_args().seeds, docstrings()
    print("| Seed | Method | Size | Rate | Validation loss | Accuracy | Epochs | Search, in runs |")
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as root:
            one_seed(data, seed, root)


if __name__ == "__main__":
    quietly(main)
