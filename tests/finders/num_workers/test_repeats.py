"""Which iterable data sets may have several workers."""

import functools
import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from finders.num_workers import streams
from finders.num_workers.streams import Sharing, look_into, sharing_of

LONG = 2000


class Stream(IterableDataset):
    def __init__(self, length, split=None, shuffle=None, noise=None, classes=None):
        self.ids, self.split, self.shuffle, self.noise = list(range(length)), split, shuffle, noise
        self.classes = classes or length

    def over(self, ids):
        self.ids, self.classes = ids, len(ids)
        return self

    def __iter__(self):
        ids = list(self.ids)
        if self.split is not None:
            ids = ids[get_worker_info().id % self.split :: min(self.split, get_worker_info().num_workers)]
        if self.shuffle:
            self.shuffle().shuffle(ids)
        noise = self.noise() if self.noise else None
        for each in ids:
            yield {"x": torch.full((3,), each % self.classes + (noise.random() if noise else 0.0))}


class ShufflesFirst(Stream):
    def __iter__(self):
        (self.shuffle or seeded)().shuffle(self.ids)
        return iter(Stream(0, self.split).over(self.ids))


class Fresh(IterableDataset):
    def __iter__(self):
        return (torch.rand(3) for _ in itertools.count())


def seeded():
    return random


def by_worker():
    return random.Random(get_worker_info().id)


def take_a_share(worker):
    info = get_worker_info()
    info.dataset.ids = info.dataset.ids[worker :: info.num_workers]


ALL = 99
CASES = {
    "plain": (Stream(20), Sharing.REPEATS),
    "plain and long": (Stream(LONG), Sharing.REPEATS),
    "augmented where no seed reaches": (Stream(20, noise=random.Random), Sharing.REPEATS),
    "shuffled and long": (Stream(LONG // 2, shuffle=seeded), Sharing.REPEATS),
    "shuffled by the worker's number": (Stream(LONG // 2, shuffle=by_worker), Sharing.REPEATS),
    "shuffled before the split": (ShufflesFirst(40, ALL), Sharing.REPEATS),
    "shuffled before the split, and long": (ShufflesFirst(200_000, ALL), Sharing.REPEATS),
    "shuffled alike before the split": (ShufflesFirst(LONG, ALL, lambda: random.Random(0)), Sharing.SPLITS),
    "shuffled after the split": (Stream(400, ALL, seeded), Sharing.SPLITS),
    "split": (Stream(21, ALL), Sharing.SPLITS),
    "split, with equal samples": (Stream(20, ALL, classes=1), Sharing.SPLITS),
    "split and long": (Stream(LONG, ALL), Sharing.SPLITS),
    "split and long, with few kinds": (Stream(LONG, ALL, by_worker, classes=7), Sharing.SPLITS),
    "split, shuffled and augmented": (Stream(LONG, ALL, random.Random, random.Random), Sharing.SPLITS),
    "augmented and long": (Stream(LONG, noise=seeded), Sharing.UNKNOWN),
    "augmented where no seed reaches, and long": (Stream(LONG, noise=random.Random), Sharing.UNKNOWN),
    "fresh samples": (Fresh(), Sharing.UNKNOWN),
}


@pytest.fixture(autouse=True)
def short_looks(monkeypatch):
    monkeypatch.setattr(streams, "_MOST_SAMPLES", 150)


def verdict(data, workers=2, **arguments):
    alone = look_into(DataLoader(data, num_workers=1, **arguments), 60, 60, True)
    return sharing_of(alone, functools.partial(look_into, DataLoader(data, num_workers=workers, **arguments), 60, 60))


@pytest.mark.parametrize(("data", "expected"), CASES.values(), ids=CASES)
def test_the_verdict(data, expected):
    assert verdict(data) is expected


@pytest.mark.parametrize("length", [20, LONG])
def test_a_split_in_the_workers_start_function_counts(length):
    assert verdict(Stream(length), worker_init_fn=take_a_share) is Sharing.SPLITS


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("length", [40, LONG])
def test_a_split_for_two_repeats_with_four(length):
    assert (verdict(Stream(length, 2)), verdict(Stream(length, 2), 4)) == (Sharing.SPLITS, Sharing.REPEATS)
