"""A rate that is applied in mid-run gives the optimizers what the user's own code gives for that value."""

import dataclasses
import functools

import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from torch.optim import SGD, lr_scheduler

import facades
import finders
import snapshot
from tests import kit

SEARCH = {"min_lr": 1e-4, "max_lr": 5e-3, "num_training_steps": 8}


class Model(kit.Classifier):
    def __init__(self, configure, lr=0.2):
        super().__init__(lr=lr)
        self.configure = configure

    def configure_optimizers(self):
        return self.configure(self, self.hparams.lr)


class Rates(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self.seen += [group[key] for group in groups for key in ("lr", "weight_decay")] if trainer.current_epoch else []


def scheduled(model, lr, make):
    optimizer = SGD(model.parameters(), lr)
    return [optimizer], [{"scheduler": make(optimizer), "interval": "step"}]


def two_groups(model, first, second, **more):
    return SGD(
        [{"params": model.head.parameters()}, {"params": model.backbone.parameters(), "lr": second}], first, **more
    )


class Peaked(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, peak):
        self.peak = peak
        super().__init__(optimizer)

    def get_lr(self):
        return [self.peak * min(1, (self.last_epoch + 1) / 4)]


CONFIGURATIONS = {
    "a multiple": lambda model, lr: SGD(model.parameters(), 3 * lr),
    "a fixed group": lambda model, lr: two_groups(model, lr, 0.2),
    "a clamped group": lambda model, lr: two_groups(model, lr, max(lr, 0.01)),
    "a derived decay": lambda model, lr: two_groups(model, lr, lr / 10, weight_decay=1e-5 / lr),
    "a floor": lambda model, lr: scheduled(model, lr, lambda o: lr_scheduler.CosineAnnealingLR(o, 15, lr / 10)),
    "a schedule that reads it": lambda model, _: scheduled(
        model, 1.0, lambda o: lr_scheduler.LambdaLR(o, lambda step: model.hparams.lr * min(1, (step + 1) / 8))
    ),
    "a schedule that holds it": lambda model, lr: scheduled(
        model, 1.0, lambda o: lr_scheduler.LambdaLR(o, lambda step: lr * min(1, (step + 1) / 8))
    ),
}


def rates_in(model, *callbacks):
    kit.make_trainer(*callbacks, rates := Rates()).fit(model)
    return rates.seen


@pytest.mark.parametrize("name", CONFIGURATIONS)
@pytest.mark.parametrize("epochs", [None, [1]])
def test_the_rates_are_those_of_a_run_that_was_given_the_value(name, epochs):
    model = Model(CONFIGURATIONS[name])
    tuned = rates_in(model, facades.LearningRateFinder(attr_name="lr", epochs=epochs, **SEARCH))
    assert model.hparams.lr <= 5e-3
    assert tuned == pytest.approx(rates_in(Model(CONFIGURATIONS[name], model.hparams.lr)), rel=1e-9)


def test_a_scheduler_of_the_users_own_that_holds_the_rate_works_at_the_start_and_is_refused_later():
    def configure(model, lr):
        return scheduled(model, 0.0, lambda optimizer: Peaked(optimizer, lr))

    model = Model(configure)
    assert rates_in(model, facades.LearningRateFinder(**SEARCH))[-2] == model.hparams.lr <= 5e-3
    with pytest.raises(snapshot.UsageError, match="through Peaked"):
        rates_in(Model(configure), facades.LearningRateFinder(epochs=[1], **SEARCH))


def test_with_no_name_given_a_fixed_group_keeps_its_ratio_in_mid_run_and_is_named():
    model = Model(CONFIGURATIONS["a fixed group"])
    with pytest.warns(UserWarning, match="group 1 of optimizer 0.*attr_name='lr'"):
        assert rates_in(model, facades.LearningRateFinder(epochs=[1], **SEARCH))[:4] == [model.hparams.lr, 0] * 2


def test_a_fixed_floor_is_not_left_above_the_new_rate():
    model = Model(lambda model, lr: scheduled(model, lr, lambda o: lr_scheduler.CosineAnnealingLR(o, 15, 0.05)))
    assert max(rates_in(model, facades.LearningRateFinder(epochs=[1], **SEARCH))) <= model.hparams.lr


@pytest.mark.parametrize("name", ["decay", "noise"])
@pytest.mark.parametrize("epochs", [None, [1]])
def test_an_attribute_that_is_no_rate_is_refused(name, epochs):
    model = Model(lambda model, lr: SGD(model.parameters(), lr, weight_decay=model.decay))
    model.decay, model.noise = 0.2, 0.5
    with pytest.raises(snapshot.UsageError, match=f"'{name}' is not a learning rate"):
        rates_in(model, facades.LearningRateFinder(attr_name=name, epochs=epochs))
    assert (model.decay, model.noise, kit.steps(trial=True)) == (0.2, 0.5, [])


def test_schedulers_that_multiply_each_other_are_tried_at_their_joint_peak():
    def configure(model, lr):
        optimizer = SGD(model.parameters(), lr)
        rising = {"scheduler": lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), "interval": "step"}
        return [optimizer], [rising, lr_scheduler.LambdaLR(optimizer, [1.0, 1.0, 0.5, 0.1].__getitem__)]

    class Watched(Model):
        def on_before_optimizer_step(self, optimizer):
            ratios.add(round(optimizer.param_groups[0]["lr"] / self.hparams.lr, 6))

    ratios = set()
    finders.lr_find(kit.make_trainer(limit_val_batches=0), Watched(configure), num_training=8)
    assert ratios == {0, 10}


@dataclasses.dataclass(frozen=True)
class Config:
    rate: float = 0.01
    size: int = 8


def read_only():
    config = OmegaConf.create(dataclasses.asdict(Config()))
    OmegaConf.set_readonly(config, True)
    return config


@pytest.mark.parametrize("make", [Config, read_only])
def test_a_read_only_config_can_be_searched_and_takes_no_answer(make):
    class Configured(Model):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_set, self.cfg.size)

    model, trainer = Configured(lambda model, _: SGD(model.parameters(), model.cfg.rate)), kit.make_trainer()
    model.cfg = make()
    assert finders.lr_find(trainer, model, attr_name="cfg.rate", num_training=8).attr_name == "cfg.rate"
    assert finders.scale_batch_size(trainer, model, batch_arg_name="cfg.size", max_val=16).suggestion() == 16
    with kit.no_steps(), pytest.raises(snapshot.UsageError, match=r"cfg\.rate is read-only"):
        facades.Tuner(trainer).lr_find(model, attr_name="cfg.rate")
    assert (model.cfg.rate, model.cfg.size) == (0.01, 8)


def test_the_hyperparameters_that_are_logged_have_the_rate_of_a_partial():
    class Injected(kit.Classifier):
        def configure_optimizers(self):
            return self.hparams.make(self.parameters())

    model = Injected()
    for hyperparameters in (model.hparams, model._hparams_initial):
        hyperparameters["make"] = functools.partial(SGD, lr=1e-9)
    result = facades.Tuner(kit.make_trainer()).lr_find(model, attr_name="make.keywords.lr", num_training=8)
    assert model.hparams_initial["make"].keywords["lr"] == result.suggestion()


def test_a_monitor_has_the_new_rate_for_the_epoch_that_was_searched(tmp_path):
    monitor, model = pl.callbacks.LearningRateMonitor("epoch"), kit.Classifier()
    finder = facades.LearningRateFinder(epochs=[1], **SEARCH)
    kit.make_trainer(monitor, finder, logger=pl.loggers.CSVLogger(tmp_path)).fit(model)
    assert monitor.lrs == {"lr-Adam": [0.01, model.hparams.lr, model.hparams.lr]}
