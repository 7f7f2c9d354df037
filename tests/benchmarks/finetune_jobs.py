"""Small finetunes of real pretrained models, each at the rate that is customary for its method.

The models are downloaded by name, and cut to their first layers and to the words in use, for the time that they take
on a CPU. The texts are the docstrings of the standard library, and the pictures are scikit-learn's digits.
"""

import ast
import copy
import functools
import random
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import peft
import pytorch_lightning as pl
import torch
import transformers
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

MINILM, GPT2, T5 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml")
TRAINING, VALIDATION = 600, 200


class Docstring(NamedTuple):
    text: str
    name: str
    package: int


class Pretrained(NamedTuple):
    network: nn.Module
    columns: Sequence[Tensor]
    loss: Callable[..., Tensor]  # of the network and a batch's columns


@functools.cache
def docstrings() -> list[Docstring]:
    found = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in () if "test" in path.parts[-3:] else ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    found[text] = Docstring(" ".join(text.split()), node.name.replace("_", " ").strip(), label)
    return random.Random(0).sample(sorted(found.values()), TRAINING + VALIDATION)


def encoded(model: str, field: str, length: int) -> tuple[Tensor, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [getattr(each, field) for each in docstrings()]
    batch = tokenizer(texts, max_length=length, truncation=True, padding="max_length", return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]


def keep_only(network: Any, *tokens: Tensor) -> list[Tensor]:
    """Cut the vocabulary to these tokens, and return them with their new numbers."""
    kept = torch.cat([torch.zeros(1, dtype=torch.long), *(each.flatten() for each in tokens)]).unique()
    embeddings = network.get_input_embeddings().weight.data
    embeddings[: len(kept)] = embeddings[kept]
    network.resize_token_embeddings(len(kept))
    return [torch.searchsorted(kept, each) for each in tokens]


def classifier() -> Pretrained:
    network = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=len(PACKAGES), num_hidden_layers=2
    )
    tokens, mask = encoded(MINILM, "text", 14)
    columns = *keep_only(network, tokens), mask, torch.tensor([each.package for each in docstrings()])
    return Pretrained(network, columns, lambda net, tokens, mask, labels: net(tokens, mask, labels=labels).loss)


def retriever() -> Pretrained:
    """Finds the docstring of a name among those of its batch."""

    def loss(net: nn.Module, *columns: Tensor) -> Tensor:
        names, texts = (
            functional.normalize((net(tokens, mask).last_hidden_state * mask[..., None]).sum(1))
            for tokens, mask in (columns[:2], columns[2:])
        )
        return functional.cross_entropy(20 * names @ texts.T, torch.arange(len(names)))

    network = transformers.AutoModel.from_pretrained(MINILM, num_hidden_layers=2, add_pooling_layer=False)
    (names, name_mask), (texts, text_mask) = encoded(MINILM, "name", 5), encoded(MINILM, "text", 12)
    names, texts = keep_only(network, names, texts)
    return Pretrained(network, (names, name_mask, texts, text_mask), loss)


def language_model() -> Pretrained:
    network = transformers.AutoModelForCausalLM.from_pretrained(GPT2, n_layer=1, use_cache=False)
    tokens, mask = encoded(GPT2, "text", 10)
    (tokens,) = keep_only(network, tokens)
    columns = tokens, tokens.masked_fill(mask == 0, -100)
    return Pretrained(network, columns, lambda net, tokens, labels: net(tokens, labels=labels).loss)


def namer() -> Pretrained:
    """Writes the name that belongs to a docstring."""
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, num_layers=1, num_decoder_layers=1)
    (texts, text_mask), (names, name_mask) = encoded(T5, "text", 10), encoded(T5, "name", 5)
    texts, names = keep_only(network, texts, names)
    columns = texts, text_mask, names.masked_fill(name_mask == 0, -100)
    return Pretrained(network, columns, lambda net, tokens, mask, labels: net(tokens, mask, labels=labels).loss)


def on_digits(model: str, side: int, **cut: Any) -> Pretrained:
    network = transformers.AutoModelForImageClassification.from_pretrained(
        model, num_labels=10, ignore_mismatched_sizes=True, out_features=["stage1"], out_indices=[1], **cut
    )
    digits = load_digits()
    rows = random.Random(0).sample(range(len(digits.target)), TRAINING + VALIDATION)
    pictures = functional.interpolate(torch.tensor(digits.images[rows]).float()[:, None] / 8 - 1, side, mode="bilinear")
    columns = pictures.repeat(1, 3, 1, 1), torch.tensor(digits.target[rows])
    return Pretrained(network, columns, lambda net, pictures, labels: net(pictures, labels=labels).loss)


def resnet() -> Pretrained:
    return on_digits("microsoft/resnet-50", 24, depths=[2, 2], hidden_sizes=[256, 512])


def dino() -> Pretrained:
    return on_digits("facebook/dinov2-small", 28, num_hidden_layers=2)


class Job(NamedTuple):
    load: Callable[[], Pretrained]
    lr: float
    batch_size: int
    epochs: int = 1
    lora: tuple[str, ...] = ()  # the layers to adapt. Without any, all weights are trained
    decays: bool = False  # linearly after a warm-up, and with clipped gradients
    sgd: bool = False


JOBS = {
    "classifier": Job(classifier, 5e-5, 8, epochs=2, decays=True),
    "classifier, LoRA": Job(classifier, 3e-4, 8, epochs=3, lora=("query", "value")),
    "retriever": Job(retriever, 2e-5, 6),
    "retriever, LoRA": Job(retriever, 2e-4, 6, epochs=2, lora=("query", "value"), decays=True),
    "GPT-2": Job(language_model, 5e-5, 6, decays=True),
    "GPT-2, LoRA": Job(language_model, 2e-4, 3, lora=("c_attn",)),
    "T5, LoRA": Job(namer, 1e-3, 3, lora=("q", "v"), decays=True),
    "ResNet, SGD": Job(resnet, 1e-2, 8, epochs=2, decays=True, sgd=True),
    "ResNet": Job(resnet, 1e-4, 8, epochs=2),
    "DINOv2": Job(dino, 2e-5, 6, epochs=2, decays=True),
}


@functools.lru_cache(maxsize=1)
def loaded(job: Job) -> Pretrained:
    torch.manual_seed(0)
    pretrained = job.load()
    if not job.lora:
        return pretrained
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(job.lora), modules_to_save=["classifier"])
    return pretrained._replace(network=peft.get_peft_model(pretrained.network, config))


class Finetune(pl.LightningModule):
    def __init__(self, job: Job, lr: float) -> None:
        super().__init__()
        network, self.columns, self.loss = loaded(job)
        self.network, self.job, self.lr = copy.deepcopy(network).train(), job, lr

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(self.network, *batch)

    def configure_optimizers(self) -> Any:
        weights = [each for each in self.parameters() if each.requires_grad]
        kind = functools.partial(torch.optim.SGD, momentum=0.9) if self.job.sgd else torch.optim.AdamW
        optimizer, steps = kind(weights, self.lr, fused=True), self.trainer.estimated_stepping_batches
        if not self.job.decays:
            return optimizer
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(*(each[:TRAINING] for each in self.columns)), self.job.batch_size, shuffle=True)

    def held_out_loss(self) -> float:
        with torch.no_grad():
            return float(self.loss(self.network.eval(), *(each[TRAINING:] for each in self.columns)))
