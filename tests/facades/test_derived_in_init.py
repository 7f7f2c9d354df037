"""A run by hand passes the value to the constructor, so a number that is worked out there would differ."""

import functools
import warnings

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import facades
from tests.kit import Blobs, Classifier, make_trainer

RATE = {"lr_find_kwargs": {"num_training": 6}}
SIZE = {"scale_batch_size_kwargs": {"max_val": 4}}


class TwoRates(Classifier):
    def __init__(self, lr=0.01):
        super().__init__(lr)
        self.head_lr = 10 * lr

    def configure_optimizers(self):
        head = {"params": self.head.parameters(), "lr": self.head_lr}
        return torch.optim.Adam([{"params": self.backbone.parameters()}, head], self.hparams.lr)


class ThroughALocal(TwoRates):
    def __init__(self, rate=0.01):
        Classifier.__init__(self)
        self.lr, self.epochs = rate, 3
        faster: float = rate * 10
        self.head_lr = faster


class Independent(TwoRates):
    def __init__(self, lr=0.01, head_lr=None):
        Classifier.__init__(self, lr)
        self.head_lr = head_lr or lr
        self.never_read = 2 * lr


class Scaled(Classifier):
    def __init__(self, batch_size=8):
        super().__init__(batch_size=batch_size)
        self.lr = 0.01 * batch_size / 8

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Counted(pl.LightningDataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.rows = 5 * self.hparams.batch_size

    def train_dataloader(self):
        return DataLoader(Blobs(self.rows), self.hparams.batch_size)


def named_by(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [text.split()[3] for text in (str(each.message) for each in caught) if text.startswith("`__init__`")]


@pytest.mark.parametrize(
    ("make", "arguments", "paths"),
    [
        (TwoRates, RATE, ["TwoRates.head_lr"]),
        (TwoRates, SIZE, []),
        (TwoRates, {"lr_find_kwargs": {"num_training": 6, "update_attr": False}}, []),
        (ThroughALocal, RATE, ["ThroughALocal.head_lr"]),
        (Independent, RATE, ["Independent.head_lr"]),
        (lambda: Independent(head_lr=0.02), RATE, []),
        (Scaled, SIZE, ["Scaled.lr"]),
        (Scaled, SIZE | RATE, []),
        (lambda: Scaled(4), SIZE, []),
        (Classifier, SIZE | {"datamodule": Counted()}, ["Counted.rows"]),
    ],
)
def test_only_a_number_that_is_left_behind_is_named(make, arguments, paths):
    assert named_by(lambda: facades.tune(make_trainer(), make(), **arguments)) == paths


def test_a_callback_names_it_too():
    trainer = make_trainer(facades.LearningRateFinder(num_training_steps=6), max_epochs=1)
    assert named_by(lambda: trainer.fit(TwoRates())) == ["TwoRates.head_lr"]


def test_a_number_that_is_read_by_its_name_is_named_beside_a_method_that_wraps_a_builtin():
    class Odd(Classifier):
        size = functools.wraps(len)(lambda self: 0)

        def __init__(self, lr=1e-5):
            super().__init__(lr)
            self.floor = lr / 10

        def on_train_start(self):
            assert vars(self)["floor"]

    with pytest.warns(UserWarning, match="`__init__` works out Odd.floor from `lr`"):
        facades.Tuner(make_trainer()).lr_find(Odd(), num_training=8)
