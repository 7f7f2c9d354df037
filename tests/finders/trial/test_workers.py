"""A loader's workers start once a search, and give every trial the same batches."""

import functools
import multiprocessing
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

import finders
from tests import kit


def note_start(worker):
    assert isinstance(torch.utils.data.get_worker_info().dataset, kit.Blobs | Stream)
    with open("starts", "a") as file:
        file.write("x")


def starts():
    return len(Path("starts").read_text())


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return map(self.data.__getitem__, torch.randperm(len(self.data)).tolist())


def model_with(make=lambda model: model.train_set, collate=lambda model: None, **options):
    class Loading(kit.Classifier):
        def train_dataloader(self):
            data, size = make(self), self.hparams.batch_size
            shuffle = not isinstance(data, Stream)
            return DataLoader(
                data, size, shuffle, num_workers=1, worker_init_fn=note_start, collate_fn=collate(self), **options
            )

    return kit.seeded(Loading, rows=256, noise=0.1)


DATA = {"indexed": lambda model: model.train_set, "stream": lambda model: Stream(model.train_set)}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("data", DATA)
def test_the_rate_search(data, persistent):
    model = model_with(DATA[data], persistent_workers=persistent)
    result = finders.lr_find(kit.make_trainer(limit_val_batches=0), model, num_training=16)
    inputs = [step[4] for step in kit.steps(trial=True)]
    assert inputs.count(inputs[0]) > len(result.trials) > 3
    assert inputs[0] != inputs[1]
    assert starts() == 1
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("mode", ["binsearch", "power"])
@pytest.mark.parametrize("data", DATA)
def test_the_size_search(data, mode):
    model = model_with(DATA[data])
    model.limit = 50
    result = finders.scale_batch_size(kit.make_trainer(), model, mode=mode)
    assert result.suggestion() in kit.sizes(trial=True) or mode == "binsearch"
    assert len(result.trials) > 1
    assert starts() == 1
    assert not multiprocessing.active_children()


def padded(samples, size):
    return default_collate((samples * size)[:size])


def test_a_collator_that_holds_the_size_gets_new_workers():
    model = model_with(collate=lambda model: functools.partial(padded, size=model.hparams.batch_size))
    model.limit = 50
    assert finders.scale_batch_size(kit.make_trainer(), model).suggestion() == 32


@pytest.mark.integration
def test_workers_that_are_spawned():
    finders.lr_find(kit.make_trainer(limit_val_batches=0), model_with(multiprocessing_context="spawn"), num_training=8)
    assert starts() == 1


def test_a_hook_may_go_through_the_loader_in_mid_epoch():
    class Peek(kit.pl.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            if batch_idx == 0:
                next(iter(trainer.train_dataloader))

    finders.lr_find(kit.make_trainer(Peek()), model_with(), num_training=8, rule="minimum")
    inputs = [str(step[4]) for step in kit.steps(trial=True)]
    assert len(set(inputs)) == len(inputs) > 4


def test_an_error_in_a_worker_arrives_and_leaves_no_process():
    with pytest.raises(ZeroDivisionError):
        finders.lr_find(kit.make_trainer(), model_with(collate=lambda model: lambda samples: 1 / 0))
    assert not multiprocessing.active_children()
