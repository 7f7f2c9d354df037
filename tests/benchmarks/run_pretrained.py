"""Finetune a real pretrained model untuned, after Lightning's tuner and after ours.

    python tests/benchmarks/run_pretrained.py

The task is to tell, from the start of a docstring, which of eight packages of the standard library it is from. The
model is downloaded by name. The cost of a search is as in `run_quality.py`.
"""

import ast
import logging
import random
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lr_quality import QUIET
from run_quality import tune
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
EPOCHS, TOKENS, HELD_OUT = 2, 16, 250
STARTS = {"untuned": 1e-3, "customary": 5e-5, "lightning": 1e-3, "snaptune": 1e-3}  # rates, all at a size of 32


def docstrings() -> tuple[TensorDataset, TensorDataset]:
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            nodes = () if "test" in path.parts[-3:] else ast.walk(ast.parse(path.read_bytes()))
            texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
            labels |= {" ".join(text.split()[:TOKENS]): label for text in texts if text}
    texts = random.Random(0).sample(sorted(labels), len(labels))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    encoded = tokenizer(texts, max_length=TOKENS, truncation=True, padding=True, return_tensors="pt")
    columns = encoded["input_ids"], encoded["attention_mask"], torch.tensor([labels[text] for text in texts])
    return TensorDataset(*(c[HELD_OUT:] for c in columns)), TensorDataset(*(c[:HELD_OUT] for c in columns))


class Finetuned(pl.LightningModule):
    def __init__(self, data: TensorDataset, lr: float) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False).train()
        self.encoder.embeddings.requires_grad_(False)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(PACKAGES))
        self.data, self.lr, self.batch_size = data, lr, 32

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(*batch[:2]), batch[2])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr, fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.data, batch_size=self.batch_size, shuffle=True, drop_last=True)


def judge(model: Finetuned, data: TensorDataset) -> tuple[float, float]:
    """Loss and accuracy."""
    *inputs, labels = data.tensors
    with torch.no_grad():
        logits = model.eval()(*inputs)
    return float(torch.nn.functional.cross_entropy(logits, labels)), float((logits.argmax(1) == labels).float().mean())


def main(root: str) -> None:
    train, held_out = docstrings()
    print(f"{len(train)} docstrings to train on")
    print("| Method | Size | Rate | Validation loss | Accuracy | Search, in runs | In seconds | Run, in seconds |")
    for method, rate in STARTS.items():
        model = Finetuned(train, rate)
        runs, seconds = tune(method, model, EPOCHS, len(train))
        began = time.process_time()
        pl.Trainer(max_epochs=EPOCHS, default_root_dir=root, **QUIET).fit(model)
        costs = f"{runs:.2f} | {seconds:.0f} | {time.process_time() - began:.0f}"
        loss, accuracy = judge(model, held_out)
        print(f"| {method} | {model.batch_size} | {model.lr:.1e} | {loss:.3f} | {accuracy:.0%} | {costs} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
