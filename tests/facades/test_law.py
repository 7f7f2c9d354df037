"""Where a run validates and the budget buys whole runs, the fit after a search never scores worse than without it."""

import tempfile

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, ModelPruning, StochasticWeightAveraging

import facades
from tests.kit import JOURNAL, Blobs, Classifier, make_trainer, seeded

DOORS = {
    "tune": facades.tune,
    "lr_find": lambda trainer, model: facades.Tuner(trainer).lr_find(model, num_training=40),
    "compare": lambda trainer, model: facades.Tuner(trainer).compare(model, {"lr": [2e-3, 2e-2, 0.2]}),
    "callback": lambda trainer, model: trainer.callbacks.append(facades.LearningRateFinder(num_training_steps=40)),
    "finetuning": lambda trainer, model: trainer.callbacks.append(facades.Finetuning("no_freeze")),
}
jobs = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 100),
        "lr": st.sampled_from([1e-4, 3e-3, 3e-2, 0.3]),
        "batch_size": st.sampled_from([4, 16]),
        "mislabelled": st.sampled_from([0, 2, 3]),  # one label in so many
        "epochs": st.sampled_from([3, 10]),
        "keeps_best": st.booleans(),
        "patience": st.sampled_from([None, 1, 3]),
    }
)


def score(door, seed, lr, batch_size, mislabelled, epochs, keeps_best, patience):
    model = seeded(Classifier, seed=seed, lr=lr, batch_size=batch_size, rows=48)
    if mislabelled:
        model.train_set.y[::mislabelled] = torch.randint(3, model.train_set.y[::mislabelled].shape)
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder, monitor="val_loss", save_weights_only=True)
        callbacks = [saver] * keeps_best + [EarlyStopping("val_loss", patience=patience or 0)] * bool(patience)
        trainer = make_trainer(*callbacks, max_epochs=epochs, enable_checkpointing=keeps_best)
        if door is not None:
            door(trainer, model)
        trainer.fit(model)
    return float(saver.best_model_score if keeps_best else trainer.callback_metrics["val_loss"])


@pytest.mark.parametrize("door", DOORS)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(jobs)
def test_a_tuned_run_scores_no_worse(door, job):
    assert score(DOORS[door], **job) <= score(None, **job)


AFTER_THE_LAST_VALIDATION = {
    "epochs": lambda: make_trainer(max_epochs=19, check_val_every_n_epoch=10),
    "steps": lambda: make_trainer(max_epochs=-1, max_steps=110, val_check_interval=60, check_val_every_n_epoch=None),
    "averaging": lambda: make_trainer(StochasticWeightAveraging(0.3, 0.5, 1), max_epochs=12),
    "pruning": lambda: make_trainer(
        ModelPruning("l1_unstructured", amount=0.25, use_lottery_ticket_hypothesis=False), max_epochs=6
    ),
}


@pytest.mark.parametrize(("door", "seed"), [("tune", 1), ("compare", 0), ("compare", 1)])
@pytest.mark.parametrize("ending", AFTER_THE_LAST_VALIDATION)
def test_a_model_that_changes_after_the_last_validation_ends_no_worse(ending, door, seed):
    def scores(door):
        model, trainer = seeded(Classifier, seed=seed, lr=0.005, rows=48), AFTER_THE_LAST_VALIDATION[ending]()
        model.train_set.y[::3] = torch.randint(3, (16,))
        door(trainer, model)
        trainer.fit(model)
        return trainer.callback_metrics["val_loss"], make_trainer().validate(model, verbose=False)[0]["val_loss"]

    tuned, untuned = scores(DOORS[door]), scores(lambda *_: None)
    assert tuned[0] <= untuned[0] and tuned[1] <= untuned[1] + 1e-6, "another size sums in another order"


@pytest.mark.skipif(pl.__version__ < "2.6", reason="new in Lightning 2.6")
def test_a_run_that_validates_by_the_clock_gets_an_estimate():
    trainer = make_trainer(max_epochs=20, val_check_interval={"seconds": 60}, check_val_every_n_epoch=None)
    found = facades.tune(trainer, seeded(Classifier, lr=1e-5))["lr_find"]
    assert not found.verified and "the clock decides where the run validates" in found.reason


class ReadsItsEpoch(Classifier):
    def on_train_epoch_start(self):
        self.seen = [1]

    def on_train_epoch_end(self):
        self.seen.clear()

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.log("first", float(self.seen[0]))


def test_hooks_that_cannot_validate_after_the_run_make_the_answer_an_estimate():
    trainer = make_trainer(max_epochs=-1, max_steps=63)
    found = facades.tune(trainer, seeded(ReadsItsEpoch, lr=1e-5))["lr_find"]
    assert found.suggestion() > 1e-3 and not found.verified and "your hooks fail in another one" in found.reason


def test_they_still_get_a_larger_size():
    model = seeded(ReadsItsEpoch, lr=1e-5, batch_size=4, rows=2048)
    assert facades.tune(make_trainer(), model, budget=1.5)["scale_batch_size"] > 4


@pytest.mark.parametrize("budget", [4, 6])
def test_the_validation_after_a_run_is_within_the_budget(budget):
    def spent():
        return sum(samples / (3 if stage == "val" else 1) for stage, _, _, samples, *_ in JOURNAL)

    model = seeded(Classifier, rows=512, batch_size=16)
    model.val_set, flags = Blobs(2048), {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}
    facades.tune(make_trainer(**flags), model, budget=budget)
    assert spent() <= 1.05 * budget * (3 * 512 + 2048 / 3)
