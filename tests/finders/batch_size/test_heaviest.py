"""Data of variable length: the search must meet the worst batch of the real run."""

import random

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import finders
from finders.batch_size import data
from tests import kit

TOKENS = 2000


class Tokens(pl.LightningModule):
    """Runs out of memory above `TOKENS` in a batch, but in training only once the optimizer has state."""

    def __init__(self, loader):
        super().__init__()
        self.loader, self.batch_size, self.weight = loader, 2, torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, index):
        return self.predict_step(batch, index) if self.trainer.optimizers[0].state else self.weight * 1

    def predict_step(self, batch, index):
        if batch.numel() > TOKENS:
            raise torch.OutOfMemoryError
        return self.weight * batch.mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return self.loader(self.batch_size)

    predict_dataloader = train_dataloader


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Buckets:
    """Groups rows by length."""

    def __init__(self, rows, batch_size):
        self.order, self.batch_size = sorted(range(len(rows)), key=lambda index: len(rows[index])), batch_size

    def __iter__(self):
        return (
            self.order[-start - self.batch_size :][: self.batch_size]
            for start in range(0, len(self.order), self.batch_size)
        )

    def __len__(self):
        return -(-len(self.order) // self.batch_size)


def rows(length, count=600):
    return [torch.ones(length(index)) for index in range(count)]


def padded(samples):
    return pad_sequence(samples, batch_first=True)


RARE = rows(lambda index: 100 if index == 417 else 10)
PADDED = {
    "one long row": lambda size: DataLoader(RARE, batch_size=size, collate_fn=padded),
    "shuffled": lambda size: DataLoader(RARE, size, shuffle=True, collate_fn=padded),
    "a subset": lambda size: DataLoader(Subset(RARE, range(200, 500)), size, collate_fn=padded),
    "weighted": lambda size: DataLoader(RARE, size, sampler=WeightedRandomSampler([1] * 600, 300), collate_fn=padded),
    "a stream": lambda size: DataLoader(Stream(RARE), size, collate_fn=padded),
    "stateful": lambda size: StatefulDataLoader(RARE, size, collate_fn=padded),
    "bucketed": lambda size: DataLoader(RARE, batch_sampler=Buckets(RARE, size), collate_fn=padded),
    "in every chunk": lambda size: DataLoader(
        rows(lambda i: 100 if i % 64 == 61 else 10, 640), size, collate_fn=padded
    ),
    "built by the collator": lambda size: DataLoader(
        range(600), size, collate_fn=lambda ids: padded([RARE[i] for i in ids])
    ),
    "text": lambda size: DataLoader(
        [{"text": "x" * len(row)} for row in RARE],
        size,
        collate_fn=lambda all: padded([torch.ones(len(s["text"])) for s in all]),
    ),
}


def exact(model, method="fit", **flags):
    return finders.scale_batch_size(kit.make_trainer(**flags), model, mode="binsearch", margin=0, method=method)


@pytest.mark.parametrize("name", PADDED)
def test_the_longest_row_sets_the_size(name):
    assert exact(Tokens(PADDED[name])).suggestion() == TOKENS // 100


def test_it_does_under_accumulation_and_for_predict():
    model = Tokens(PADDED["one long row"])
    assert exact(model, accumulate_grad_batches=4).suggestion() == exact(model, "predict").suggestion() == 20


@pytest.mark.parametrize("kind", ["in order", "shuffled", "stream"])
def test_packed_batches_are_judged_by_their_sum(kind):
    source = random.Random(0)
    data = rows(lambda index: source.randint(1, 20) + index // 20)
    model = kit.seeded(
        Tokens,
        lambda size: DataLoader(
            Stream(data) if kind == "stream" else data, size, kind == "shuffled", collate_fn=torch.cat
        ),
    )
    model.batch_size = finders.scale_batch_size(kit.make_trainer(), model, mode="binsearch").suggestion()
    assert model.batch_size >= (65 if kind == "shuffled" else 46)
    kit.make_trainer().fit(model)


@pytest.mark.parametrize(("name", "total"), [("one long row", "600"), ("a stream", "an unknown number of")])
def test_the_effort_is_bounded_and_reported(name, total, monkeypatch):
    monkeypatch.setattr(data, "MOST_SAMPLES", 128)
    result = exact(Tokens(PADDED[name]))
    assert 64 < result.samples_seen <= 128
    assert f"Looked at {result.samples_seen} of {total} samples" in str(result)


def pictures(shapes):
    return torch.ones(len(shapes), *map(max, zip(*shapes, strict=True)))


def texts_and_summaries(lengths):
    return {name: torch.ones(len(lengths), max(each[part] for each in lengths)) for part, name in enumerate("xy")}


class Summarizes(Tokens):
    def predict_step(self, batch, index):
        return super().predict_step(torch.cat([batch["x"], batch["y"]], dim=1), index)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("model", "collate", "usual", "rare"),
    [
        (Tokens, pictures, (3, 3), {17: (10, 4), 417: (2, 10)}),
        (Tokens, pictures, (5, 4), {17: (10, 2), 417: (2, 10)}),
        (Summarizes, texts_and_summaries, (20, 5), {17: (70, 5), 417: (10, 30)}),
    ],
    ids=["tall and wide", "all of one area", "a long text and a long summary"],
)
def test_each_axis_is_padded_to_its_own_longest(model, collate, usual, rare, is_stream):
    samples = [rare.get(index, usual) for index in range(600)]
    dataset = Stream(samples) if is_stream else samples
    found = exact(model(lambda size: DataLoader(dataset, size, not is_stream, collate_fn=collate)))
    assert found.suggestion() == TOKENS // 100


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_light_sample_with_one_long_part_does_not_lighten_a_packed_batch(is_stream):
    def packed(lengths):
        return {name: torch.ones(1, sum(each[part] for each in lengths)) for part, name in enumerate("xy")}

    samples = [(1, 20)] + [(400, 1)] * 99
    dataset = Stream(samples) if is_stream else samples
    assert exact(Summarizes(lambda size: DataLoader(dataset, size, collate_fn=packed))).suggestion() == 4
