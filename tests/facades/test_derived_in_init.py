"""A run by hand passes the value to the constructor, so a number that is worked out there would differ."""

import dataclasses
import functools

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import facades
import snapshot
from tests.kit import JOURNAL, Blobs, Classifier, make_trainer, outcome, seeded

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


class Switched(Classifier):
    def __init__(self, num_workers):
        super().__init__()
        self.num_workers, self.persistent = num_workers, num_workers > 0

    def train_dataloader(self):
        return DataLoader(self.train_set, 8, num_workers=self.num_workers, persistent_workers=self.persistent)


def test_a_switch_that_any_other_value_would_turn_counts():
    with pytest.raises(snapshot.UsageError, match=r"Switched\.persistent from `num_workers`"):
        facades.Tuner(make_trainer()).find_num_workers(Switched(0))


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


class InAHelper(TwoRates):
    def __init__(self, lr=0.01):
        Classifier.__init__(self, lr)
        self.build(layers=2)

    def build(self, layers):
        self.head_lr = 10 * self.hparams.lr
        if layers:
            self.build(layers - 1)


class FromAHelper(TwoRates):
    def __init__(self, lr=0.01, head_lr=None):
        Classifier.__init__(self, lr)
        self.head_lr = self.faster(lr)

    @staticmethod
    def faster(rate):
        return 10 * rate


class FromAnother(Classifier):
    faster, configure_optimizers = staticmethod(FromAHelper.faster), TwoRates.configure_optimizers

    def __init__(self, lr=0.01, head_lr=0.02):
        Classifier.__init__(self, lr)
        self.head_lr = self.faster(rate=head_lr)


class HasANamesake(Classifier):
    def __init__(self, batch_size=8):
        super().__init__(batch_size=batch_size)
        self.width = self.measured(batch_size=1) + self.probed()

    def measured(self, batch_size):
        return 3 * batch_size

    def probed(self):
        batch_size = 1
        return 3 * batch_size

    def on_train_start(self):
        assert self.width


class Divides(torch.nn.Module):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def forward(self, loss):
        return loss / self.batch_size


class Ignores(torch.nn.Linear):
    def __init__(self, batch_size):
        super().__init__(8, 8)
        self.batch_size = batch_size


class InALayer(Classifier):
    def __init__(self, layer, batch_size=8):
        super().__init__(batch_size=batch_size)
        self.scale = torch.nn.Sequential(layer(batch_size))

    def on_train_start(self):
        assert self.scale


@dataclasses.dataclass
class Rates:
    lr: float = 0.01

    def __post_init__(self):
        self.floor = self.lr / 10


class InAConfig(Classifier):
    def __init__(self):
        super().__init__()
        self.rates = Rates()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rates.lr, eps=self.rates.floor)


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
        (InAHelper, RATE, ["InAHelper.head_lr"]),
        (FromAHelper, RATE, ["FromAHelper.head_lr"]),
        (FromAnother, RATE, []),
        (HasANamesake, SIZE, []),
        (lambda: InALayer(Divides), SIZE, ["InALayer.scale.0.batch_size"]),
        (lambda: InALayer(Ignores), SIZE, []),
        (InAConfig, {"lr_find_kwargs": {"attr_name": "rates.lr"}}, ["InAConfig.rates.floor"]),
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


class SetsTheRate(pl.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_epoch_start(self, trainer, model):
        for group in trainer.optimizers[0].param_groups if trainer.current_epoch else ():
            group["lr"] = getattr(model, self.name) / 2


class Bare(Classifier):
    def __init__(self):
        super().__init__()
        del self.hparams["lr"]


class InKeywords(Bare):
    def __init__(self, lr=1e-5):
        super().__init__()
        self.lr, self.options = lr, {"lr": lr, "eps": 1e-7}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), **self.options)


class Arguments:
    def __init__(self, learning_rate):
        self.learning_rate = learning_rate


class InArguments(Bare):
    def __init__(self, peak=1e-5):
        super().__init__()
        self.hparams.peak, self.args = peak, Arguments(learning_rate=peak)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.args.learning_rate)


class InGroups(Bare):
    def __init__(self, lr=1e-5):
        super().__init__()
        self.lr = lr
        self.groups = [{"params": list(part.parameters()), "lr": lr} for part in (self.backbone, self.head)]

    def configure_optimizers(self):
        return torch.optim.Adam(self.groups)


class OtherwiseNamed(Bare):
    def __init__(self, peak=1e-5):
        super().__init__()
        self.peak = peak

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.peak)


def fitted(model, *callbacks, tunes=False):
    trainer = make_trainer(*callbacks, cls=facades.Trainer)
    if tunes:
        trainer.tune(model)
    trainer.fit(model)
    return outcome(trainer, model)["weights"]


@pytest.mark.parametrize("cls", [InKeywords, InGroups])
def test_the_arguments_own_attribute_gets_the_answer_too(cls):
    tuned = fitted(model := seeded(cls), SetsTheRate("lr"), tunes=True)
    by_hand = seeded(cls, model.lr)
    by_hand.hparams.batch_size = model.hparams.batch_size
    assert model.lr > 1e-4 and tuned == fitted(by_hand, SetsTheRate("lr"))


def test_the_hyperparameter_that_a_config_was_built_from_gets_the_answer_too():
    fitted(model := seeded(InArguments), tunes=True)
    assert model.hparams.peak == model.args.learning_rate > 1e-4


def test_the_callback_finds_a_rate_of_another_name():
    finder = facades.LearningRateFinder(num_training_steps=10)
    tuned = fitted(model := seeded(OtherwiseNamed), SetsTheRate("peak"), finder)
    assert model.peak == finder.optimal_lr.suggestion() > 1e-4
    assert tuned == fitted(seeded(OtherwiseNamed, model.peak), SetsTheRate("peak"))


def test_a_number_that_only_a_callback_reads_is_named():
    class Reads(pl.Callback):
        def on_train_start(self, trainer, model):
            assert model.never_read

    trainer = make_trainer(Reads())
    assert named_by(lambda: facades.tune(trainer, Independent(head_lr=0.02), **RATE)) == ["Independent.never_read"]
