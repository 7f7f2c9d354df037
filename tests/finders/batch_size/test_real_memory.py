"""Real memory: a child process under a limit."""

import ctypes
import multiprocessing
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import finders
from tests import kit
from tests.limited import M_MMAP_THRESHOLD, limit_memory

MB = 1 << 20
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Hungry(pl.LightningModule):
    """Takes about three times `width` floats for each sample, and `surprise` bytes more above 20 samples."""

    def __init__(self, width=1 << 16, surprise=0):
        super().__init__()
        self.weight, self.batch_size, self.surprise = torch.nn.Parameter(torch.ones(width)), 1000, surprise

    def training_step(self, batch, index):
        torch.empty(self.surprise * (len(batch) > 20), dtype=torch.uint8, device=self.device)
        return (batch[:, None] * self.weight).tanh().mean()

    def predict_step(self, batch, index):
        return (batch[:, None] * self.weight).tanh()[:, :4096].clone()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return DataLoader(torch.ones(500), batch_size=self.batch_size)

    def predict_dataloader(self):
        return DataLoader(torch.ones(1000), batch_size=self.batch_size)


def in_child(function, *args, room=None, **kwargs):
    """Not a fork of this process: the holes that other tests leave in its heap would be room that no limit counts."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["finders"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(limited, room, function, *args, **kwargs).result()


def limited(room, function, *args, **kwargs):
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # freed tensors go back, so the limit is sharp
    kit.make_trainer(max_steps=1).fit(kit.Classifier())  # lazy imports would not fit under the limit
    if room is not None:
        limit_memory(room)
    return function(*args, **kwargs)


def search_and_run(model, method="fit", **options):
    trainer = kit.make_trainer(max_steps=3, accelerator=options.pop("accelerator", "cpu"))
    result = finders.scale_batch_size(trainer, model, method=method, **options)
    model.batch_size = result.suggestion()
    getattr(trainer, method)(model)
    return result


@linux
@pytest.mark.integration
@pytest.mark.parametrize("options", [{"mode": "binsearch"}, {"init_val": 1000, "max_trials": 10}], ids=str)
def test_the_job_runs_under_a_real_limit(options):
    assert 32 <= in_child(search_and_run, Hungry(), room=64 * MB, **options).suggestion() < 128


@linux
@pytest.mark.integration
def test_a_real_allocator_failure():
    result = in_child(search_and_run, Hungry(surprise=1 << 30), room=64 * MB)
    assert result.suggestion() == 16
    assert any("can't allocate memory" in trial.failure for trial in result.trials)


@linux
@pytest.mark.integration
def test_the_results_that_predict_keeps_count():
    assert in_child(search_and_run, Hungry(), "predict", mode="binsearch", room=48 * MB).suggestion() > 40


def budgeted():
    limit = psutil.Process().memory_info().rss + 64 * MB
    return limit, search_and_run(Hungry(), mode="binsearch", memory_limit=limit)


@linux
@pytest.mark.integration
def test_a_search_stays_inside_a_budget():
    limit, result = in_child(budgeted)
    assert limit - 16 * MB < max(trial.peak for trial in result.trials) <= limit + 2 * MB


@linux
def test_a_budget_that_is_spent_already():
    with pytest.raises(finders.SearchError, match=r"the budget is 1\.0 MB"):
        finders.scale_batch_size(kit.make_trainer(), kit.Classifier(), memory_limit="1MB")


def test_a_failed_steps_tensors_are_gone_before_the_next_trial():
    held, alive = [], []

    class Holds(kit.Classifier):
        def training_step(self, batch, index):
            alive.extend(tensor() is not None for tensor in held)
            local = torch.ones(1 << 20)
            if len(batch[0]) > 9:
                held.append(weakref.ref(local))
                raise torch.OutOfMemoryError
            return self.loss("train", batch)

    finders.scale_batch_size(kit.make_trainer(), Holds(), mode="binsearch")
    assert alive
    assert not any(alive)
