"""Words that come from a set have another order in each process. Here a seed of its own stands for that."""

import random

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

import snapshot
from tests.facades.test_script_values import is_stored, start, weights
from tests.kit import FEATURES, Classifier, seeded

pytestmark = pytest.mark.slow

NUMBERINGS = {
    "list": (list, lambda words, word: words.index(word)),
    "by word": (lambda words: {word: number for number, word in enumerate(words)}, dict.get),
    "by number": (lambda words: dict(enumerate(words)), lambda words, word: [*words.values()].index(word)),
    "with padding": (lambda words: {word: 1 + number for number, word in enumerate(words)} | {"pad": 0}, dict.get),
}


class Text(pl.LightningDataModule):
    def __init__(self, kind="by word", count=20, is_encoded_early=False):
        super().__init__()
        self.kind, self.count, self.is_encoded_early = kind, count, is_encoded_early

    def setup(self, stage):
        words = [f"word-{number:03}" for number in range(self.count)]
        self.words = NUMBERINGS[self.kind][0](random.Random(self.process).sample(words, self.count))
        self.rows = self.encoded() if self.is_encoded_early else None

    def encoded(self):
        numbers = (NUMBERINGS[self.kind][1](self.words, f"word-{row % self.count:03}") for row in range(40))
        return [(torch.full((FEATURES,), number / 10), row % 3) for row, number in enumerate(numbers)]

    def train_dataloader(self):
        return DataLoader(self.rows or self.encoded(), 8, shuffle=True)


def text(process, *args, **kwargs):
    return type("Text", (Text,), {"process": process})(*args, **kwargs)  # no snapshot sees a class's attribute


@pytest.mark.parametrize(
    ("kind", "count"), [("list", 4), ("by word", 4), ("by word", 300), ("by number", 20), ("with padding", 20)]
)
def test_a_restart_has_the_order_that_the_run_began_with(kind, count):
    whole = start(seeded(), text(0, kind, count), url=None)
    start(seeded(), text(0, kind, count), crash_at=7)
    start(seeded(), text(1, kind, count), crash_at=11)
    assert weights(start(seeded(), text(2, kind, count))) == weights(whole)
    finished = text(3, kind, count)
    assert weights(start(seeded(), finished)) == weights(whole)
    assert finished.words == whole.trainer.datamodule.words and not is_stored("word-001")


def test_data_that_was_encoded_in_another_order_is_refused():
    start(seeded(), text(0, is_encoded_early=True), crash_at=7)
    with pytest.raises(
        snapshot.UsageError, match=r"datamodule\.words has its words in another order .* datamodule\.rows"
    ):
        start(seeded(), text(1, is_encoded_early=True))


def test_a_few_labels_that_the_model_is_given_keep_their_order():
    class Labelled(Classifier):
        def __init__(self, labels):
            super().__init__()
            self.labels = labels

    start(seeded(Labelled, ["cat", "dog"]), crash_at=7)
    assert start(seeded(Labelled, ["dog", "cat"])).labels == ["cat", "dog"]


def test_rows_that_have_moved_under_the_same_split_are_a_leak():
    class Split(pl.LightningDataModule):
        def __init__(self, order):
            super().__init__()
            rows = TensorDataset(order[:, None].expand(-1, FEATURES) / 40, order % 3)
            self.train_set, self.val_set = random_split(rows, [32, 8], torch.Generator().manual_seed(0))

        def train_dataloader(self):
            return DataLoader(self.train_set, 8)

        def val_dataloader(self):
            return DataLoader(self.val_set, 8)

    start(seeded(), Split(torch.arange(40)), crash_at=7)
    with pytest.raises(snapshot.UsageError, match="validate on samples that it has trained on"):
        start(seeded(), Split(torch.arange(40).flip(0)))


@pytest.mark.parametrize(
    "edit",
    [
        ({"mse": 0, "l1": 1}, {"mse": 1, "l1": 0}),
        (["flip", "crop"], ["crop", "flip"]),
        ([*"abcdefghij"], [*"jihgfedcba"]),
    ],
)
@pytest.mark.parametrize("way", [1, -1])
def test_settings_that_look_like_one_are_edits(edit, way):
    class Set(Classifier):
        def __init__(self, setting):
            super().__init__()
            self.setting = setting.copy()

    old, new = edit[::way]
    start(seeded(Set, old), crash_at=7)
    assert start(seeded(Set, new)).setting == new
