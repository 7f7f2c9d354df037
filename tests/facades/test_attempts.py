"""Another attempt at a fit in the same process, as in a notebook, is the unbroken run too."""

import contextlib
import enum
import gc
import logging
import types
import weakref

import pytest
import torch

import facades
import snapshot
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import Classifier, make_trainer, seeded, steps


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


class Anneals(Classifier):
    """Its hook changes values that a snapshot leaves to the script for as long as they are unchanged."""

    def __init__(self):
        super().__init__()
        self.weights, self.stages, self.name, self.phase = {"kl": 1.0}, [3.0, 2.0, 1.0], "warm", Phase.WARM
        self.config = types.SimpleNamespace(scale=1.0)

    def on_train_epoch_end(self):
        self.weights["kl"] /= 2
        self.config.scale /= 2
        self.stages, self.name, self.phase = self.stages[1:], self.name + "er", Phase.MAIN

    def training_step(self, batch, batch_idx):
        factor = self.weights["kl"] + self.stages[0] + len(self.name) + self.phase.value + self.config.scale
        return super().training_step(batch, batch_idx) + factor * self(batch[0]).square().mean()


class Literal(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-5)


class Hooked(Classifier):
    def setup(self, stage):
        self.handles = [self.head.register_forward_hook(lambda *_: None) for _ in range(12)]


def trainer_at(url, *more, **flags):
    return make_trainer(At(), *more, facades.AutoResume(url, every_n_steps=4), **flags)


def tuned(trainer, model):
    facades.tune(trainer, model)
    return trainer


def fit(trainer, model, crash_at=None):
    At.step, At.action = crash_at, crash
    with contextlib.suppress(Crash):
        trainer.fit(model)
    return [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("is_new", [False, True])
def test_what_the_failed_attempt_did_after_its_snapshot_is_taken_back(is_new):
    expected, trainer, model = fit(trainer_at("calm"), seeded(Anneals)), trainer_at("runs"), seeded(Anneals)
    for crash_at in (6, 7, 11, None):
        weights = fit(trainer, model, crash_at)
        trainer = trainer_at("runs") if is_new else trainer
    assert weights == expected


def test_an_edit_of_such_a_value_stays_also_after_a_refusal():
    fit(trainer := trainer_at("runs"), model := seeded(Anneals), 6)
    model.name = "edited"
    model.backbone.requires_grad_(False)
    with pytest.raises(snapshot.UsageError, match="frozen"):
        trainer.fit(model)
    assert model.weights == {"kl": 0.5}
    model.backbone.requires_grad_(True)
    fit(trainer, model)
    assert (model.name, model.weights) == ("edited" + "er" * 3, {"kl": 0.125})


def test_what_the_snapshot_cannot_hold_is_not_taken_back():
    class Renews(Classifier):
        def __init__(self):
            super().__init__()
            self.token, self.tools = "made-up-token-0", {"name": "noise", "scale": lambda x: x}

        def on_train_batch_start(self, *_):
            if self.global_step == 2:
                self.token, self.tools["scale"] = "made-up-token-1", lambda x: 2 * x

    fit(trainer := trainer_at("runs"), model := seeded(Renews), 6)
    with pytest.warns(UserWarning, match="stay as they are"):
        fit(trainer, model)
    assert (model.token, model.tools["scale"](1)) == ("made-up-token-1", 2)


@pytest.mark.parametrize("is_new", [False, True])
def test_a_split_that_setup_draws_anew_is_no_other_fold(is_new):
    class Splits(Classifier):
        def setup(self, stage):
            self.parts = torch.utils.data.random_split(self.train_set, [38, 2])

        def train_dataloader(self):
            return torch.utils.data.DataLoader(self.parts[0], 8, shuffle=True)

        def val_dataloader(self):
            return torch.utils.data.DataLoader(self.parts[1], 8)

    expected = fit(trainer_at("calm"), seeded(Splits))
    fit(trainer := trainer_at("runs"), model := seeded(Splits), 6)
    assert fit(trainer_at("runs") if is_new else trainer, model) == expected


def test_a_tuned_literal_rate_holds_for_another_attempt():
    model = seeded(Literal)
    expected = fit(tuned(trainer_at("calm"), model), model)
    trainer = tuned(trainer_at("runs"), model := seeded(Literal))
    fit(trainer, model, 6)
    assert fit(trainer, model) == expected and trainer.optimizers[0].param_groups[0]["lr"] > 1e-4


@pytest.mark.parametrize("door", ["tune", "callback"])
@pytest.mark.parametrize("first", [{"crash_at": 6}, {"epochs": 1}], ids=["failed", "finished"])
def test_a_cell_that_is_run_again_leaves_the_tuned_rate_for_a_restart(door, first, caplog):
    def cell(model, url="runs", crash_at=None, epochs=3):
        more = [facades.LearningRateFinder(num_training_steps=10)] if door == "callback" else []
        trainer = trainer_at(url, *more, max_epochs=epochs)
        return fit(trainer if more else tuned(trainer, model), model, crash_at), model.hparams.lr

    caplog.set_level(logging.INFO)
    cell(seeded(lr=1e-5), "calm", **first)
    expected = cell(seeded(lr=1e-5), "calm")
    cell(model := seeded(lr=1e-5), **first)
    cell(model, crash_at=11)
    assert cell(seeded(lr=1e-5)) == cell(seeded(lr=1e-5)) == expected and expected[1] > 1e-4
    assert "lr from" not in caplog.text


def test_a_rate_that_is_edited_before_the_cell_is_run_again_replaces_the_tuned_one():
    fit(tuned(trainer_at("runs"), model := seeded(lr=1e-5)), model, 6)
    model.hparams.lr = 3e-4
    fit(trainer := tuned(trainer_at("runs"), model), model)
    assert trainer.optimizers[0].param_groups[0]["lr"] == model.hparams.lr == 3e-4


def test_a_second_stage_with_the_same_limits_is_still_refused():
    fit(trainer_at("runs"), model := seeded())
    with pytest.raises(snapshot.UsageError, match="the first weights"):
        trainer_at("runs").fit(model)


def test_no_model_is_kept_alive_for_another_attempt():
    fit(trainer_at("runs"), model := seeded(Anneals), 6)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


@pytest.mark.filterwarnings("ignore:The snapshot")
def test_the_handles_of_hooks_make_no_other_run():
    expected, model = fit(trainer_at("runs"), seeded(Hooked)), seeded(Hooked)
    assert fit(trainer_at("runs"), model) == expected and not steps()
    for handle in model.handles:
        handle.remove()
    assert not model.head._forward_hooks
