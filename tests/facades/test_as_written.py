"""A bare `tune()` changes what it can reach safely, leaves the rest, and says which."""

import argparse
import dataclasses
import functools
import logging
import types

import attrs
import jsonargparse
import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn, optim
from torch.utils.data import DataLoader

import facades
import finders
import snapshot
from tests import kit
from tests.finders.helpers import variant
from tests.kit import FEATURES, Blobs, make_trainer, no_steps, outcome, seeded

pytestmark = pytest.mark.slow


class Plain(pl.LightningModule):
    """It has no `lr` and no `batch_size`, and a layer as wide as its batches."""

    def __init__(self, **attributes):
        super().__init__()
        self.width, self.layer = 4, nn.Linear(FEATURES, 3)
        vars(self).update(attributes)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), 1e-4)

    def train_dataloader(self):
        return DataLoader(Blobs(256), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Blobs(64, seed=1), 64)


def plain(attributes=None, **methods):
    return seeded(type("Written", (Plain,), methods), **attributes or {})


def tune(model, *data, callbacks=(), flags=None, **arguments):
    flags = {"max_epochs": 3, "enable_checkpointing": bool(callbacks)} | (flags or {})
    trainer = make_trainer(*callbacks, cls=facades.Trainer, **flags)
    trainer.tune(model, *data, **arguments)
    return trainer, trainer.tuner.results["scale_batch_size"], trainer.tuner.results["lr_find"]


@pytest.mark.parametrize(
    ("attributes", "configure", "path"),
    [
        ({"alpha": 1e-4, "eps": 1e-4}, lambda self: optim.Adam(self.parameters(), self.alpha, eps=self.eps), "alpha"),
        ({"args": {"lr": 1e-4}}, lambda self: optim.Adam(self.parameters(), **self.args), "args.lr"),
        ({"base_lr": 5e-5}, lambda self: optim.Adam(self.parameters(), 2 * self.base_lr), "base_lr"),
        ({"lr": 0.5, "rate": 1e-4}, lambda self: optim.Adam(self.parameters(), self.rate), "rate"),
        (
            {"build": functools.partial(optim.Adam, lr=1e-4)},
            lambda self: self.build(self.parameters()),
            "build.keywords.lr",
        ),
    ],
)
def test_the_rate_is_found_by_its_effect(attributes, configure, path):
    model = plain(attributes, configure_optimizers=configure)
    trainer, _, rate = tune(model)
    trainer.fit(model)
    assert rate.attr_name == path and rate.suggestion() > 1e-3
    assert float(trainer.callback_metrics["val_loss"]) == min(each.loss for each in rate.quality_trials)


class CFG:
    lr, rows = 1e-4, 4


@dataclasses.dataclass(slots=True)
class InSlots:
    lr: float = 1e-4
    rows: int = 4


def configured(cfg):
    return plain(
        {"cfg": cfg},
        configure_optimizers=lambda self: optim.Adam(self.parameters(), self.cfg.lr),
        train_dataloader=lambda self: DataLoader(Blobs(256), self.cfg.rows, shuffle=True),
    )


class TableConfig:
    """As those of mmengine and ml_collections, it is no Mapping, and keeps its values in one."""

    def __init__(self, **values):
        vars(self)["_values"] = values

    def __iter__(self):
        return iter(self._values)

    def __getattr__(self, name):
        if name not in vars(self).get("_values", ()):
            raise AttributeError(name)
        return self._values[name]

    def __setattr__(self, name, value):
        self._values[name] = value


def with_extras():
    return pytest.importorskip("pydantic").create_model("Made", __config__={"extra": "allow"})(lr=1e-4, rows=4)


def with_bounds():
    pydantic = pytest.importorskip("pydantic")
    fields = {"lr": (float, pydantic.Field(1e-4, lt=0.9)), "rows": (int, 4)}
    return pydantic.create_model("Made", __config__={"validate_assignment": True}, **fields)()


CONFIGS = {
    "defaults of a class": CFG,
    "slots": InSlots,
    "attrs": attrs.make_class("Made", {"lr": attrs.field(default=1e-4), "rows": attrs.field(default=4)}, slots=True),
    "pydantic": lambda: pytest.importorskip("pydantic").create_model("Made", lr=(float, 1e-4), rows=(int, 4))(),
    "pydantic with bounds": with_bounds,
    "pydantic's extras": with_extras,
    "a table": lambda: TableConfig(lr=1e-4, rows=4),
    "a dict with attributes": lambda: type("Dots", (dict,), {"__getattr__": dict.__getitem__})(lr=1e-4, rows=4),
    "jsonargparse": lambda: jsonargparse.Namespace(lr=1e-4, rows=4),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_both_are_found_in_any_kind_of_config_and_a_finder_leaves_it_as_it_was(kind):
    model = configured(CONFIGS[kind]())
    finders.lr_find(make_trainer(), model, num_training=8)
    assert (model.cfg.lr, model.cfg.rows) == (1e-4, 4)
    _, size, rate = tune(model)
    assert (rate.attr_name, size.attr_name) == ("cfg.lr", "cfg.rows")
    assert model.cfg.lr == rate.suggestion() > CFG.lr == 1e-4


def test_an_answer_that_a_validator_would_change_is_refused():
    pydantic = pytest.importorskip("pydantic")
    cap = {"cap": pydantic.field_validator("lr")(lambda rate: min(rate, 2e-4))}
    options = {"__config__": {"validate_assignment": True}, "__validators__": cap}
    model = configured(pydantic.create_model("Made", **options, lr=(float, 1e-4), rows=(int, 4))())
    with pytest.raises(snapshot.UsageError, match=r"its validator makes 0\.0002 of that.* bounds"):
        tune(model)
    assert (model.cfg.lr, model.cfg.rows) == (1e-4, 4)


@pytest.mark.parametrize(
    "search",
    [
        lambda *job: finders.lr_find(*job, attr_name="cfg.lr"),
        lambda *job: finders.scale_batch_size(*job, batch_arg_name="cfg.rows"),
        lambda *job: finders.compare(*job, {"cfg.lr": [0.1, 0.01]}),
        lambda *job: facades.tune(*job, attr_name="cfg.lr"),
    ],
)
@pytest.mark.parametrize("is_a_module", [False, True])
def test_a_config_that_no_search_could_put_back_is_refused(search, is_a_module):
    cfg = types.ModuleType("config") if is_a_module else type("CFG", (), {})
    cfg.lr, cfg.rows = 1e-4, 4
    with pytest.raises(snapshot.UsageError, match=r"Written\.cfg\.\w+ is in a class, a module .* `self.cfg = CFG\(\)`"):
        search(make_trainer(), configured(cfg))
    assert (cfg.lr, cfg.rows) == (1e-4, 4)


@pytest.mark.parametrize("is_spread", [True, False])
def test_hyperparameters_follow_a_config_only_if_they_were_saved_from_it(is_spread):
    class Saves(Plain):
        def __init__(self, cfg, lr=1e-4):
            super().__init__()
            self.save_hyperparameters(*[cfg] * is_spread)
            self.cfg = cfg

        def configure_optimizers(self):
            return optim.Adam(self.parameters(), self.cfg.lr)

    tune(model := seeded(Saves, argparse.Namespace(lr=1e-4)))
    assert model.cfg.lr > 1e-3 and model.hparams.lr == model.hparams_initial.lr == (model.cfg.lr if is_spread else 1e-4)


def test_a_copy_of_a_hyperparameter_is_written_with_it():
    class Renames(Plain):
        def __init__(self, lr=1e-4):
            super().__init__()
            self.save_hyperparameters()
            self.step_size = lr

        def configure_optimizers(self):
            return optim.Adam(self.parameters(), self.step_size)

    tune(model := seeded(Renames))
    assert model.hparams.lr == model.hparams_initial.lr == model.step_size > 1e-3


@pytest.mark.parametrize("methods", [{}, {"setup": lambda self, stage: setattr(self, "lr", 1e-4)}])
def test_a_literal_rate_holds_for_the_next_fit_and_the_answer_says_what_to_write(methods, caplog, monkeypatch):
    def configured(rate):
        return plain(configure_optimizers=lambda self: optim.Adam(self.parameters(), rate))

    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    if methods:
        model = plain({"lr": 1e-4}, configure_optimizers=lambda self: optim.Adam(self.parameters(), self.lr), **methods)
    else:
        model = configured(1e-4)
    trainer, size, rate = tune(model)
    trainer.fit(model)
    tuned = outcome(trainer, model)
    assert f"write lr={rate.suggestion()} into `configure_optimizers`" in caplog.text
    assert "batch size     4       unchanged" in caplog.text and "from no attribute" in size.reason
    by_hand, other = configured(rate.suggestion()), make_trainer()
    other.fit(by_hand)
    assert tuned == outcome(other, by_hand)
    trainer.max_epochs += 1
    trainer.fit(model)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 1e-4


def test_two_rates_that_could_be_meant_are_refused_with_both_names():
    def configure(self):
        return optim.SGD([{"params": self.layer.weight, "lr": self.lr_a}, {"params": self.layer.bias}], self.lr_b)

    model = plain({"lr_a": 1e-3, "lr_b": 1e-4}, configure_optimizers=configure)
    with no_steps(), pytest.raises(snapshot.UsageError, match=r"`lr_a`, `lr_b`.* attr_name='lr_a'"):
        tune(model)
    tune(model, attr_name="lr_a")
    assert model.lr_a > 1e-3 and model.lr_b == 1e-4


def test_a_rate_that_a_config_interpolates_is_one_rate():
    cfg = OmegaConf.create({"eta": "${base}", "base": 1e-4})
    model = plain({"cfg": cfg}, configure_optimizers=lambda self: optim.Adam(self.parameters(), self.cfg.eta))
    assert tune(model)[2].attr_name == "cfg.base"
    assert cfg.eta == cfg.base > 1e-3


def test_a_read_only_config_is_left_as_it_is():
    cfg = OmegaConf.create({"eta": 1e-4}, flags={"readonly": True})
    model = plain({"cfg": cfg}, configure_optimizers=lambda self: optim.Adam(self.parameters(), self.cfg.eta))
    assert (tune(model)[2].reason, cfg.eta) == ("It stays, as `cfg.eta` is read-only.", 1e-4)


@pytest.mark.parametrize(("budget", "share"), [(3, "whole"), (1, "part")])
def test_a_short_run_with_a_small_budget_is_still_checked(budget, share):
    rate = tune(seeded(rows=128), flags={"max_epochs": 3 if budget == 3 else 12}, budget=budget)[2]
    assert rate.verified == (share == "whole")
    assert "yours" in {each.role for each in rate.quality_trials}


def test_the_size_is_found_through_setup_and_bounded_by_the_argument():
    def setup(self, stage):
        self.for_a_rank = self.cfg["rows"] // self.trainer.world_size

    def train_dataloader(self):
        return DataLoader(Blobs(2048), self.for_a_rank, shuffle=True)

    model = plain({"cfg": {"rows": 4}, "for_a_rank": 4}, setup=setup, train_dataloader=train_dataloader)
    trainer, size, _ = tune(model, flags={"limit_val_batches": 0}, max_batch_size=8)
    trainer.fit(model)
    assert (size.attr_name, model.cfg["rows"], model.width) == ("cfg.rows", 8, 4)
    assert trainer.train_dataloader.batch_size == size.suggestion() == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_batch_size": 0}, "max_batch_size=0"),
        ({"attr_name": "lr", "scale_batch_size_kwargs": {}}, "which this call does not tune"),
        ({"max_batch_size": 8, "scale_batch_size_kwargs": {"max_val": 4}}, "contradicts max_val=4"),
        ({"batch_arg_name": "rows"}, "`rows` is on neither"),
    ],
)
def test_a_bad_refinement_is_refused(arguments, message):
    with no_steps(), pytest.raises(snapshot.UsageError, match=message):
        tune(seeded(), **arguments)


def scheduled(total):
    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters(), self.hparams.lr)
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, total or self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return {"configure_optimizers": configure_optimizers}


def of_a_batch(self, batch, batch_idx):
    self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none").max())


def with_noise(self, batch, batch_idx):
    self.log("val_loss", self.loss("val", (batch[0] + 0.3 * torch.randn_like(batch[0]), batch[1])))


def by_the_attribute(self, batch, batch_idx):
    total = nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="sum")
    self.log("val_loss", total / min(self.hparams.batch_size, len(self.val_set)))


def only_small_batches(self, batch, batch_idx):
    torch.zeros(4)[: len(batch[0])].copy_(batch[1])


@pytest.mark.parametrize(
    ("methods", "arguments", "why"),
    [
        (scheduled(None), {}, None),
        (scheduled(3 * 512), {}, "schedule has a length in steps"),
        ({}, {"callbacks": [ModelCheckpoint(every_n_train_steps=500)]}, "checkpoints are written every so many steps"),
        ({}, {"flags": {"val_check_interval": 100}}, "validation runs every so many batches"),
        ({}, {"flags": {"limit_val_batches": 2}}, "the same model has another val_loss"),
        ({"validation_step": of_a_batch}, {}, "the same model has another val_loss"),
        ({"validation_step": with_noise}, {}, None),
        ({"validation_step": by_the_attribute}, {}, None),
        ({}, {"flags": {"limit_val_batches": 1000}}, None),
        ({}, {"train_dataloaders": DataLoader(Blobs(2048), 4)}, "the loader was passed in"),
        ({"on_train_batch_start": only_small_batches}, {}, "fails at another size (RuntimeError"),
    ],
)
def test_a_size_changes_only_if_the_whole_run_follows(methods, arguments, why):
    model = variant(**methods)
    model.train_set, model.hparams.batch_size, model.hparams.lr = Blobs(2048), 4, 1e-5
    _, size, rate = tune(model, budget=1.5, **arguments)
    assert rate.suggestion() > 1e-3
    assert (size.suggestion() == model.hparams.batch_size == 4) == (why is not None)
    assert (why or "") in size.reason
    assert (size.error is not None) == ("on_train_batch_start" in methods)


@pytest.mark.parametrize("is_a_module", [False, True])
def test_what_is_trained_in_a_global_variable_is_put_back(is_a_module, monkeypatch):
    outside = nn.BatchNorm1d(3) if is_a_module else nn.Parameter(torch.ones(3))
    monkeypatch.setitem(globals(), "OUTSIDE", outside)
    tensors = list(outside.state_dict(keep_vars=True).values()) if is_a_module else [outside]
    before = [each.tolist() for each in tensors]

    class Leans(kit.Classifier):
        def forward(self, x):
            return outside(super().forward(x)) if is_a_module else outside * super().forward(x)

        def configure_optimizers(self):
            return torch.optim.Adam([*self.parameters(), *tensors[:2]], self.hparams.lr)

    facades.tune(make_trainer(), seeded(Leans))
    assert [each.tolist() for each in tensors] == before and tensors[0].grad is None
