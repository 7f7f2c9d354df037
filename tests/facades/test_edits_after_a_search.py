"""A search inside the fit has replaced a rate that is not kept as `lr`, and the script is started again."""

import contextlib
import functools

import pytest
import torch

import finders
from facades import AutoResume, LearningRateFinder
from snapshot.live.attribute import numbers_held
from tests.facades.test_auto_resume import At, Crash, crash
from tests.facades.test_new_lengths import KeepsItsPeak
from tests.kit import Classifier, make_trainer, seeded

pytestmark = pytest.mark.slow

RATES = []


class Model(Classifier):
    def __init__(self, peak):
        super().__init__()
        del self.hparams["lr"]
        self.keep(peak)

    def keep(self, peak):
        self.peak = peak

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.peak)

    def on_before_optimizer_step(self, optimizer):
        if not finders.in_trial():
            RATES.append([group["lr"] for group in optimizer.param_groups])


class ByHand(Model):
    def on_train_batch_start(self, *_):
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.peak * 0.9**self.global_step


class OwnScheduler(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": KeepsItsPeak(optimizer, 100), "interval": "step"}]


class InSetup(Model):
    def setup(self, stage):
        self.lr = 2 * self.peak

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class TwoGroups(Model):
    def keep(self, peak):
        self.peak, self.backbone_lr = peak, 2e-6

    def configure_optimizers(self):
        backbone = {"params": self.backbone.parameters(), "lr": self.backbone_lr}
        return torch.optim.Adam([{"params": self.head.parameters()}, backbone], self.peak)


class InAPartial(Model):
    def keep(self, peak):
        self.make = functools.partial(torch.optim.Adam, lr=peak)

    def configure_optimizers(self):
        return self.make(self.parameters())


def fitted(cls, peak, *callbacks, crash_at=None):
    At.step, At.action = crash_at, crash
    RATES.clear()
    model = seeded(cls, peak)
    with contextlib.suppress(Crash):
        make_trainer(At(), *callbacks, limit_val_batches=0).fit(model)
    return model, list(RATES)


def searching(epochs):
    return LearningRateFinder(num_training_steps=8, epochs=epochs), AutoResume("runs", every_n_steps=1)


@pytest.mark.parametrize("epochs", [None, [1]])
@pytest.mark.parametrize("cls", [Model, ByHand, OwnScheduler, InSetup, TwoGroups, InAPartial])
def test_an_edited_rate_replaces_the_answer(cls, epochs):
    _, tuned = fitted(cls, 1e-5, *searching(epochs), crash_at=8)
    model, edited = fitted(cls, 3e-5, *searching(epochs))
    by_hand, fresh = fitted(cls, 3e-5)
    assert tuned[-1][0] > 1e-4
    torch.testing.assert_close(edited, fresh[8:], rtol=1e-6, atol=0)
    assert numbers_held(model, None) == numbers_held(by_hand, None)


def test_an_unedited_restart_keeps_the_answer_in_a_partial():
    _, tuned = fitted(InAPartial, 1e-5, *searching([1]), crash_at=8)
    for crash_at in (12, None):
        model, _ = fitted(InAPartial, 1e-5, *searching([1]), crash_at=crash_at)
        assert model.make.keywords["lr"] == tuned[-1][0] > 1e-4
