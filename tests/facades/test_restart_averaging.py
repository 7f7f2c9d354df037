"""Edits of a run with StochasticWeightAveraging."""

import contextlib
import signal

import pytest
import torch
from pytorch_lightning.callbacks import Callback, StochasticWeightAveraging

from facades import AutoResume
from snapshot import UsageError
from tests.kit import make_trainer, seeded


class Preempts(Callback):
    epoch = None  # on the class, so that no snapshot holds it

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (Preempts.epoch, 2):
            signal.raise_signal(signal.SIGTERM)


def run(epochs, start=0.8, *, url="runs", stop_in=None, resumes_first=False):
    Preempts.epoch, model = stop_in, seeded()
    model.backbone.append(torch.nn.BatchNorm1d(8))
    callbacks = [StochasticWeightAveraging(0.01, start)] if start else []
    callbacks.insert(0 if resumes_first else 1, AutoResume(url))
    trainer = make_trainer(Preempts(), *callbacks, max_epochs=epochs)
    with contextlib.suppress(SystemExit):
        trainer.fit(model)
    state = {name: each.tolist() for name, each in model.state_dict().items()}
    return state, trainer.global_step, trainer.accumulate_grad_batches, model.backbone[-1].momentum


def test_a_raised_limit_moves_a_start_that_is_still_to_come():
    run(5, stop_in=1)
    assert run(10) == run(10, url="whole")


@pytest.mark.parametrize("start", [0.8, None])
def test_averaging_that_has_begun_cannot_be_put_off_or_removed(start):
    run(5, stop_in=4)
    with pytest.raises(UsageError, match="Keep it, with swa_epoch_start=4"):
        run(10, start)
    assert run(10, 4) == run(10, 4, url="whole")


@pytest.mark.parametrize("resumes_first", [False, True])
@pytest.mark.parametrize("stop_in", [3, None])
def test_a_limit_that_is_raised_in_or_after_the_epoch_for_batch_norm_trains_as_usual(stop_in, resumes_first):
    _, before, *_ = run(3, 2, stop_in=stop_in, resumes_first=resumes_first)
    _, after, *settings = run(6, 2, resumes_first=resumes_first)
    assert settings == [1, 0.1]
    assert after - before == (13 if stop_in else 11), "two epochs of five, the rest of this one, and one for BatchNorm"


def test_an_unedited_restart_in_the_epoch_for_batch_norm_is_exact():
    run(3, 2, stop_in=3)
    assert run(3, 2) == run(3, 2, url="whole")
