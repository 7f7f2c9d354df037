"""The promise holds with cuDNN, mixed precision, fused optimizers, pinned memory and compiled models."""

import warnings

import pytest

import facades
import finders
import snapshot
from tests.device.backend import At, cuda, on_device
from tests.device.setups import SETUPS, Recurrent, job, outcome_of

pytestmark = cuda
each_setup = pytest.mark.parametrize("setup", SETUPS)


def search(trainer, model):
    finders.scale_batch_size(trainer, model, init_val=8, max_val=16)
    finders.lr_find(trainer, model, num_training=4)


def store(trainer, model):
    snapshot.capture(trainer, url="stored")


@each_setup
def test_a_tuned_run_is_the_run_by_hand(setup):
    trainer, model = job(setup, lr=1e-6)
    sizes = {"mode": "efficient", "init_val": 8, "max_val": 16}
    facades.tune(trainer, model, scale_batch_size_kwargs=sizes, lr_find_kwargs={}, monitor="val_loss", budget=6)
    assert outcome_of(trainer, model) == outcome_of(*job(setup, lr=model.lr, batch_size=model.batch_size))


@each_setup
def test_nothing_shows_in_mid_run(setup):
    guards = facades.AutoResume("runs", every_n_steps=2), facades.DivergenceRecovery(), facades.OutOfMemoryRecovery()
    assert outcome_of(*job(setup, At(3, search), *guards)) == outcome_of(*job(setup))


@each_setup
def test_a_resumed_run_is_the_unbroken_run(setup):
    unbroken = outcome_of(*job(setup, At(3, store)))
    trainer, model = job(setup, At(-1, None))
    snapshot.restore("stored", trainer, model)
    assert outcome_of(trainer, model) == unbroken


def test_the_weights_of_an_rnn_stay_in_one_block():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights are not part of single contiguous chunk")
        outcome_of(*job("recurrent", At(3, search), At(4, store)))
        trainer, model = job("recurrent", At(-1, None), At(-1, None))
        snapshot.restore("stored", trainer, model)
        trainer.fit(model)
    assert trainer.global_step == 12


class DropsInside(Recurrent):
    dropout = 0.3


def test_the_dropout_inside_an_rnn_is_exact_after_tuning():
    trainer, model = on_device(deterministic=True), DropsInside()
    search(trainer, model)
    assert outcome_of(trainer, model) == outcome_of(on_device(deterministic=True), DropsInside())


def test_the_dropout_inside_an_rnn_goes_on_after_a_capture():
    captured = outcome_of(on_device(At(3, store), deterministic=True), DropsInside())
    assert captured == outcome_of(on_device(deterministic=True), DropsInside())


def test_the_dropout_inside_an_rnn_is_named_after_a_search_in_mid_run():
    with pytest.warns(UserWarning, match=r"dropout inside .*model.net.0.* draws other masks"):
        on_device(At(3, search)).fit(DropsInside())
