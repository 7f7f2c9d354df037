"""Data of variable length: the search must meet the worst batch of the real run."""

import random

import numpy as np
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


class Records:
    """Only the collator knows how long a row is."""

    def __len__(self):
        return len(RARE)

    def __getitem__(self, index):
        return {"length": len(RARE[index])}


def popped(records):
    return padded([torch.ones(each.pop("length")) for each in records])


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
    "popped by the collator": lambda size: DataLoader(Records(), size, collate_fn=popped),
    "popped from a stream": lambda size: DataLoader(Stream(Records()), size, collate_fn=popped),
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


class Costs(Tokens):
    """Its batches are lists of samples, and `cost` stands for their memory."""

    def __init__(self, loader, cost):
        super().__init__(loader)
        self.cost = cost

    def predict_step(self, batch, index):
        if self.cost(batch) > TOKENS:
            raise torch.OutOfMemoryError
        return self.weight * 1

    test_step, test_dataloader = predict_step, Tokens.train_dataloader


def pairs(first, second, count=600):
    source = random.Random(0)
    return [tuple(torch.ones(int(source.lognormvariate(*each)) + 1) for each in (first, second)) for _ in range(count)]


def longest(batch, part):
    return max(len(sample[part]) for sample in batch)


def in_chunks(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def within_a_budget(order, budget):
    batches = [[]]
    for index in order:
        if batches[-1] and (len(batches[-1]) + 1) * len(TEXTS[index][0]) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


TEXTS, GRAPHS = pairs((4, 0.5), (1.5, 0.7)), pairs((6, 0.3), (2, 1))
BY_LENGTH = sorted(range(len(TEXTS)), key=lambda index: len(TEXTS[index][0]))
COSTS = {
    "attention under a budget of tokens": (
        lambda size: DataLoader(TEXTS, batch_sampler=within_a_budget(BY_LENGTH, 16 * size), collate_fn=list),
        lambda batch: len(batch) * longest(batch, 0) ** 2 / 150,
    ),
    "long targets in buckets by source": (
        lambda size: DataLoader(TEXTS, batch_sampler=in_chunks(BY_LENGTH, size), collate_fn=list),
        lambda batch: len(batch) * longest(batch, 1),
    ),
    "edges beside wide nodes": (
        lambda size: DataLoader(GRAPHS, size, collate_fn=list),
        lambda batch: 3 * sum(len(edges) for _, edges in batch),
    ),
    "strings that the step pads": (
        lambda size: DataLoader([{"x": "x" * len(x), "y": "y" * len(y)} for x, y in TEXTS], size),
        lambda batch: len(batch["y"]) * max(map(len, batch["y"])),
    ),
}


@pytest.mark.parametrize("method", ["fit", "test"])
@pytest.mark.parametrize("name", COSTS)
def test_memory_may_follow_any_axis(name, method):
    loader, cost = COSTS[name]
    size = exact(Costs(loader, cost), method).suggestion()
    assert TOKENS / 2 < max(map(cost, loader(size))) <= TOKENS


@pytest.mark.parametrize("limit", [27, 41, 55])
def test_a_size_with_a_margin_is_tried_where_the_longest_end_in_a_short_batch(limit):
    def loader(size):
        return DataLoader(TEXTS, batch_sampler=in_chunks(BY_LENGTH, size), collate_fn=list)

    def cost(batch):
        return TOKENS * len(batch) / limit * (longest(batch, 0) / longest(TEXTS, 0)) ** 2

    size = finders.scale_batch_size(kit.make_trainer(), Costs(loader, cost), mode="binsearch").suggestion()
    assert max(map(cost, loader(size))) <= TOKENS


@pytest.mark.parametrize("form", [np.array, torch.tensor, iter])
def test_a_sampler_may_give_arrays_or_give_its_batches_once(form):
    def loader(size):
        batches = in_chunks(BY_LENGTH, size)
        return DataLoader(
            TEXTS, batch_sampler=iter(batches) if form is iter else list(map(form, batches)), collate_fn=list
        )

    cost = COSTS["long targets in buckets by source"][1]
    assert TOKENS / 2 < max(map(cost, loader(exact(Costs(loader, cost), max_epochs=1).suggestion()))) <= TOKENS


def test_samples_that_a_sampler_keeps_apart_are_not_mixed():
    shapes = [torch.ones(10, 10)] * 24 + [torch.ones(5, 8)] * 576

    def loader(size):
        batches = [*in_chunks(range(24), size), *in_chunks(range(24, 600), size)]
        return DataLoader(shapes, size, sampler=[index for each in batches if len(each) == size for index in each])

    assert finders.scale_batch_size(kit.make_trainer(), Tokens(loader)).suggestion() in (16, 32)
