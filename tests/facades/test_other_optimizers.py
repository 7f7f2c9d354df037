"""Optimizers and schedulers of other libraries keep rates and state in places where torch's have none."""

import math
import sys
import types
import warnings

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch.optim import SGD
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler, SequentialLR

import facades
import finders
import snapshot
from facades import AutoResume, DivergenceRecovery, LearningRateFinder
from snapshot.recovery.copies import cut_rates
from tests.facades.test_auto_resume import At, Crash, crash, crashed, start
from tests.kit import Classifier, make_trainer, seeded, steps


class WithAPeak(LRScheduler):
    """As the popular CosineAnnealingWarmupRestarts, it takes no notice of the optimizer's rate."""

    def __init__(self, optimizer, max_lr):
        self.base_max_lr, self.max_lr, self.min_lr = max_lr, max_lr, 1e-6
        super().__init__(optimizer)

    def get_lr(self):
        self.max_lr = self.base_max_lr
        return [self.min_lr + (self.max_lr - self.min_lr) * self.last_epoch / 20]


class WithARatioAndACap(LRScheduler):
    """Neither number is a copy of the rate, whatever its name."""

    def __init__(self, optimizer):
        self.min_lr_ratio, self.max_lr = 0.1, 100.0
        super().__init__(optimizer)

    def get_lr(self):
        return [min(self.max_lr, self.base_lrs[0] * max(self.min_lr_ratio, 1 - self.last_epoch / 10))]


class WithASlope:
    """As timm's, it works out the slope of its warm-up once, and is told the step."""

    def __init__(self, optimizer):
        self.optimizer, self.warmup_t, self.warmup_lr_init = optimizer, 20, 1e-6
        self.base_values = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.warmup_steps = [(rate - self.warmup_lr_init) / self.warmup_t for rate in self.base_values]
        self.step(0)

    def step(self, step):
        self.optimizer.param_groups[0]["lr"] = self.warmup_lr_init + step * self.warmup_steps[0]

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class WithItsOwnCopy(SGD):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.starting_lr = lr

    def step(self, closure):
        loss, self.param_groups[0]["steps"] = closure(), self.param_groups[0].get("steps", 0) + 1
        if self.param_groups[0]["steps"] > 8:  # as Ranger21 does for its warm-down
            self.param_groups[0]["lr"] = self.starting_lr
        super().step()
        return loss


def scheduled(optimizer, make):
    return [optimizer], [{"scheduler": make(optimizer), "interval": "step"}]


KINDS = {
    "a peak": lambda weights, lr: scheduled(SGD(weights, lr), lambda each: WithAPeak(each, lr)),
    "a ratio and a cap": lambda weights, lr: scheduled(SGD(weights, lr), WithARatioAndACap),
    "a slope": lambda weights, lr: scheduled(SGD(weights, lr), WithASlope),
    "a copy": WithItsOwnCopy,
}


def model_of(make, literal=None, lr=0.001):
    class Model(Classifier):
        def configure_optimizers(self):
            return make(self.parameters(), literal or self.hparams.lr)

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(*[self.global_step] * isinstance(scheduler, WithASlope))

    model = seeded(Model, lr)
    if literal:
        del model.hparams["lr"]
    return model


def fitted(model, *callbacks):
    make_trainer(*callbacks).fit(model)
    return steps()


def last_rate(model):
    return model.trainer.optimizers[0].param_groups[0]["lr"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tuned_literal_gives_the_run_that_it_gives_by_hand(kind):
    model, trainer = model_of(KINDS[kind], literal=0.001), make_trainer()
    found = facades.tune(trainer, model, max_batch_size=8)["lr_find"]
    trainer.fit(model)
    assert (found.previous, found.suggestion() > 0.01) == (0.001, True)
    assert steps() == fitted(model_of(KINDS[kind], literal=found.suggestion()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rate_that_is_found_in_mid_run_holds_to_the_end(kind):
    fitted(tuned := model_of(KINDS[kind]), LearningRateFinder(epochs=[1], min_lr=0.02, num_training_steps=8))
    fitted(by_hand := model_of(KINDS[kind], lr=tuned.hparams.lr))
    assert last_rate(tuned) == pytest.approx(last_rate(by_hand))


@pytest.mark.parametrize("kind", KINDS)
def test_a_lowered_rate_outlasts_the_next_step_and_the_next_rewind(kind):
    def halve_and_ruin(trainer, model, *_):
        if trainer.global_step == 3:
            cut_rates(trainer, 0.5)
        if trainer.global_step == 6:
            model.head[1].weight.data.fill_(math.nan)

    recovery = DivergenceRecovery()
    fitted(lowered := model_of(KINDS[kind]), LambdaCallback(on_train_batch_end=halve_and_ruin), recovery)
    fitted(by_hand := model_of(KINDS[kind], lr=0.0005))
    assert [event.to_step < 3 for event in recovery.events] == [True]
    assert last_rate(lowered) == pytest.approx(last_rate(by_hand))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rate_that_is_edited_at_a_restart_is_followed_once(kind):
    def fail(trainer, *_):
        if trainer.global_step == 7 and trainer.lightning_module.hparams.lr == 0.001:
            crash()

    def restarted(lr):
        fitted(
            model := model_of(KINDS[kind], lr=lr),
            LambdaCallback(on_train_batch_start=fail),
            AutoResume("runs", every_n_steps=3),
        )
        return model

    with pytest.raises(Crash):
        restarted(0.001)
    fitted(by_hand := model_of(KINDS[kind], lr=0.0003))
    assert last_rate(restarted(0.0003)) == pytest.approx(last_rate(by_hand))


class Noam(LRScheduler):
    def get_lr(self):
        return [0.01 / math.sqrt(self.last_epoch + 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_literal_that_a_callback_has_tuned_outlasts_a_restart(kind):
    def run(url, crash_at=None):
        At.step, At.action = crash_at, crash
        callbacks = At(), LearningRateFinder(min_lr=0.02, num_training_steps=8), AutoResume(url, every_n_steps=3)
        return fitted(model_of(KINDS[kind], literal=0.001), *callbacks)

    with pytest.raises(Crash):
        run("runs", crash_at=7)
    assert run("runs") == run("calm")[6:]
    assert run("runs") == [], "it has finished, and is the same run"


def test_a_floor_of_torchs_that_a_rate_happens_to_equal_changes_nothing():
    def make(weights, lr):
        optimizer = SGD(weights, lr)
        parts = [LinearLR(optimizer, 0.5, total_iters=5), CosineAnnealingLR(optimizer, 10, eta_min=0.0005)]
        return scheduled(optimizer, lambda each: SequentialLR(each, parts, [5]))

    model, trainer = model_of(make, literal=0.001), make_trainer()
    found = facades.tune(trainer, model, max_batch_size=8)["lr_find"].suggestion()
    trainer.fit(model)
    assert found > 0.01 and steps() == fitted(model_of(make, literal=found))


def test_a_table_of_rates_keeps_them_in_mid_run_and_is_named():
    class Table(LRScheduler):
        def __init__(self, optimizer, lr):
            self.table = torch.linspace(lr, lr / 2, 40)
            super().__init__(optimizer)

        def get_lr(self):
            return [float(self.table[self.last_epoch])]

    def make(weights, lr):
        return scheduled(SGD(weights, lr), lambda each: Table(each, lr))

    with pytest.warns(UserWarning, match="Table sets rates of its own. To have them tuned, tune before the fit"):
        assert fitted(model_of(make), LearningRateFinder(epochs=[1])) == fitted(model_of(make))


@pytest.mark.parametrize("literal", [None, 0.001])
def test_a_scheduler_that_takes_no_notice_of_the_rate_is_named(literal):
    model = model_of(lambda weights, lr: scheduled(SGD(weights, lr), Noam), literal)
    found = facades.tune(make_trainer(limit_val_batches=0), model)["lr_find"]
    assert found.suggestion() == 0.001
    assert "Noam sets rates of its own" in found.reason
    with pytest.raises(snapshot.UsageError, match="Noam sets rates of its own"):
        finders.lr_find(make_trainer(), model)


def test_a_scheduler_that_refuses_a_rate_below_its_floor_is_tuned_above_it():
    def make(weights, lr):
        assert lr > 1e-4
        return scheduled(SGD(weights, lr), WithARatioAndACap)

    assert finders.lr_find(make_trainer(), model_of(make), min_lr=1e-3).suggestion() > 1e-3


def test_a_scheduler_whose_floor_is_the_users_rate_is_tuned_above_it():
    class Floored(LRScheduler):
        def get_lr(self):
            return [max(0.001, self.base_lrs[0]) * (1 - self.last_epoch / 20)]

    model = model_of(lambda weights, lr: scheduled(SGD(weights, lr), Floored))
    assert facades.tune(make_trainer(), model)["lr_find"].suggestion() > 0.01


class Adapts(SGD):
    """As Prodigy, it keeps what it has learnt of the gradients in its groups."""

    def step(self, closure):
        loss, group = super().step(closure), self.param_groups[0]
        group["d"] = group.get("d", 0.0) + float(group["params"][0].grad.norm()) + group.get("scheduled", 0)
        return loss


class Counts:
    steps = 0


def test_a_rewind_takes_back_the_state_in_the_groups_but_not_the_privacy_spent(monkeypatch):
    def spend_and_ruin(trainer, model, *_):
        model.accountant.steps += 1
        if trainer.global_step == 5:
            trainer.optimizers[0].param_groups[0]["scheduled"] = 1
        if trainer.global_step == 6:
            model.head[1].weight.data.fill_(math.nan)

    monkeypatch.setitem(sys.modules, "opacus.accountants", types.SimpleNamespace(IAccountant=Counts))
    model, recovery = model_of(Adapts), DivergenceRecovery()
    model.accountant = Counts()
    fitted(model, LambdaCallback(on_train_batch_end=spend_and_ruin), recovery)
    assert len(recovery.events) == 1
    assert math.isfinite(model.trainer.optimizers[0].param_groups[0]["d"])
    assert model.trainer.optimizers[0].param_groups[0]["scheduled"] == 1
    assert model.accountant.steps == model.trainer.global_step


class Projector:
    __module__ = "a_library"


class Projects(SGD):
    """As GaLore, it keeps an object of its own package in its state."""

    __module__ = "a_library"

    def step(self, closure):
        loss = closure()
        for weight in self.param_groups[0]["params"]:
            projector = self.state[weight].setdefault("projector", Projector())
            weight.grad *= vars(projector).setdefault("basis", weight.grad.abs() + 1)
        super().step()
        return loss


def test_a_restart_builds_the_helpers_of_the_optimizers_own_package(monkeypatch):
    class Model(Classifier):
        def configure_optimizers(self):
            return Projects(self.parameters(), 0.1)

    monkeypatch.setitem(sys.modules, "a_library", library := types.ModuleType("a_library"))
    library.Projector = Projector
    expected = start(cls=Model, url=None)["weights"]
    crashed(7, cls=Model, every_n_steps=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The snapshot")
        assert start(cls=Model)["weights"] == expected
