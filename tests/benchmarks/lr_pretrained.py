"""Finetune a real pretrained model, and judge suggested learning rates by a grid of full runs.

    python tests/benchmarks/lr_pretrained.py

The task is to tell, from the start of a docstring, which of eight packages of the standard library it is from. The
model is downloaded by name. Regret is as in `lr_quality.py`.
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
from lr_quality import regret
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

import finders

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
STEPS, BATCH, TOKENS, HELD_OUT = 150, 8, 16, 250
GRID = [10 ** (rung / 3) for rung in range(-14, -8)]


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
    def __init__(self, data: TensorDataset, lr: float = 1e-3) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False).train()
        self.encoder.embeddings.requires_grad_(False)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(PACKAGES))
        self.data, self.lr = data, lr

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(*batch[:2]), batch[2])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr, fused=True)
        schedule = get_linear_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.data, batch_size=BATCH, shuffle=True, drop_last=True)


def judge(model: Finetuned, data: TensorDataset) -> tuple[float, float]:
    """Loss and accuracy."""
    *inputs, labels = data.tensors
    with torch.no_grad():
        logits = model.eval()(*inputs)
    return float(torch.nn.functional.cross_entropy(logits, labels)), float((logits.argmax(1) == labels).float().mean())


def main(root: str) -> None:
    def trainer() -> pl.Trainer:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        return pl.Trainer(max_steps=STEPS, default_root_dir=root, **quiet)

    train, held_out = docstrings()
    print(f"{len(train)} docstrings to train on\n| Rate | Validation loss | Accuracy |\n|---|---|---|")
    curve: dict[str, Any] = {"start": judge(Finetuned(train), held_out)[0], "lr": GRID, "loss": []}
    for rate in GRID:
        trainer().fit(model := Finetuned(train, rate))
        loss, accuracy = judge(model, held_out)
        curve["loss"].append(loss)
        print(f"| {rate:.1e} | {loss:.3f} | {accuracy:.0%} |", flush=True)
    for name, find in (("snaptune", finders.lr_find), ("lightning", lambda own, model: Tuner(own).lr_find(model))):
        began = time.process_time()
        rate = find(trainer(), Finetuned(train)).suggestion()
        seconds = time.process_time() - began
        verdict = f"regret {regret(curve, rate):.1%}" if GRID[0] <= (rate or 0) <= GRID[-1] else "outside the grid"
        print(f"{name}: {rate or 0:.1e}, {verdict}, {seconds:.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
