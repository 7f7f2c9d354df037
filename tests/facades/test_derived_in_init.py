"""A run by hand passes the value to the constructor, so a number that is worked out there would differ."""

import functools

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import facades
import snapshot
from tests.kit import JOURNAL, Blobs, Classifier, make_trainer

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


class InADict(Classifier):
    def __init__(model, lr=0.01):
        Classifier.__init__(model, lr)
        model.rates = {"head": 10 * lr, "backbone": 0.5}

    def configure_optimizers(self):
        head = {"params": self.head.parameters(), "lr": self.rates["head"]}
        return torch.optim.Adam([{"params": self.backbone.parameters()}, head], self.hparams.lr)


class Renewed(TwoRates):
    def setup(self, stage):
        self.head_lr = 10 * self.hparams.lr


def named_by(run):
    """What a refusal says has been worked out. It must come before any step."""
    JOURNAL.clear()
    try:
        run()
    except snapshot.UsageError as error:
        assert not JOURNAL and str(error).startswith("`__init__` has worked out")
        return [str(error).split()[4]]
    return []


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
        (InADict, RATE, ["InADict.rates.head"]),
        (Renewed, RATE, []),
        (Classifier, SIZE | {"datamodule": Counted()}, ["Counted.rows"]),
    ],
)
def test_a_search_by_name_is_refused_only_for_a_number_that_would_be_left_behind(make, arguments, paths):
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

    with pytest.raises(snapshot.UsageError, match=r"`__init__` has worked out Odd\.floor from `lr`"):
        facades.Tuner(make_trainer()).lr_find(Odd(), num_training=8)


@pytest.mark.parametrize(("make", "stays"), [(TwoRates, "lr"), (InADict, "lr"), (Scaled, "batch_size")])
def test_a_bare_tune_leaves_what_is_used_up_and_says_so(make, stays):
    model, trainer = make(), make_trainer(cls=facades.Trainer)
    before = dict(model.hparams)
    trainer.tune(model)
    assert model.hparams[stays] == before[stays]
    assert (
        "`__init__` has worked out" in trainer.tuner.results["lr_find" if stays == "lr" else "scale_batch_size"].reason
    )


def test_what_setup_works_out_again_follows():
    model, trainer = Renewed(1e-5), make_trainer()
    facades.tune(trainer, model)
    trainer.fit(model)
    assert model.head_lr == 10 * model.hparams.lr > 1e-3
