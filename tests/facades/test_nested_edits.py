"""An edit is seen however the script holds the value, and nothing else passes for one."""

import contextlib
import functools
import itertools
import logging
import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import snapshot
from tests.facades.test_script_values import is_stored, start, weights
from tests.kit import Blobs, Classifier, seeded, sizes, steps
from tests.libraries import library

pytestmark = pytest.mark.filterwarnings("error:The snapshot", "error:The order")


class Configured(Classifier):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def training_step(self, batch, batch_idx):
        return self.config.weight * super().training_step(batch, batch_idx)


class ConfiguredData(pl.LightningDataModule):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def train_dataloader(self):
        return DataLoader(Blobs(), self.config.size)


@pytest.mark.parametrize("order", list(itertools.permutations(["name", "data", "model"])), ids=" ".join)
def test_parts_of_one_config_may_go_to_the_model_and_the_datamodule(order, caplog):
    def run(weight, crash_at=None):
        sections = {"name": "first", "data": {"size": 8}, "model": {"weight": weight}}
        config = OmegaConf.create({name: sections[name] for name in order})
        return start(seeded(Configured, config.model), ConfiguredData(config.data), crash_at, limit_val_batches=0)

    run(0.1, crash_at=7)
    with caplog.at_level(logging.INFO):
        assert run(0.5).config.weight == 0.5
    assert "config.model.weight from 0.1 to 0.5" in caplog.text
    with pytest.raises(snapshot.UsageError, match=r"finished run.*weight from 0\.5 to 0\.7"):
        run(0.7)


def test_a_layer_deep_inside_wrappers_is_the_scripts():
    def run(share, crash_at=None):
        model = seeded()
        dropout = model.head[0] = torch.nn.Dropout(share)
        dropout.label = "a private label"
        for _ in range(30):
            model.head[0] = torch.nn.Sequential(model.head[0])
        start(model, crash_at=crash_at)
        return dropout.p

    run(0.1, crash_at=7)
    assert not is_stored("a private label")
    assert run(0.4) == 0.4


@pytest.mark.parametrize(
    "bind",
    [
        lambda share: functools.partial(torch.mul, other=share),
        lambda share: lambda loss: share * loss,
        torch.optim.swa_utils.get_ema_multi_avg_fn,
    ],
    ids=["partial", "lambda", "wrapped"],
)
@pytest.mark.filterwarnings("ignore:The snapshot.*model.weigh")
def test_a_number_that_a_function_holds_tells_two_runs_apart(bind):
    def run(share):
        model = seeded()
        model.weigh = bind(share)
        return weights(start(model))

    assert run(0.1) == run(0.1)
    with pytest.raises(snapshot.UsageError, match=r"finished run.*model\.weigh\.\w+ from 0\.1 to 0\.3"):
        run(0.3)


def test_a_lambda_of_the_script_is_not_missed():
    for crash_at in (7, None):
        model = seeded()
        model.activation = lambda x: x.relu()
        start(model, crash_at=crash_at)
    assert len(steps()) == 8


class Diffuses(Classifier):
    def __init__(self, most):
        super().__init__()
        self.most = most
        self.register_buffer("betas", torch.linspace(1e-4, most, 100))
        self.register_buffer("kept", torch.cumprod(1 - self.betas, 0))
        self.register_buffer("projection", torch.tensor(np.random.default_rng().normal(size=(100, 4))))


def test_a_schedule_follows_its_argument_and_a_projection_stays():
    first = start(seeded(Diffuses, 0.02), crash_at=7)
    second = start(seeded(Diffuses, 0.05))
    assert second.kept.equal(Diffuses(0.05).kept) and second.projection.equal(first.projection)


class Cycles(Classifier):
    ends = 1e4

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9, final_div_factor=self.ends)]


def test_other_ends_for_one_cycle_are_refused(monkeypatch):
    start(seeded(Cycles), crash_at=7)
    monkeypatch.setattr(Cycles, "ends", 10)
    with pytest.raises(snapshot.UsageError, match="cannot go on with these edits: the first and the last rate"):
        start(seeded(Cycles))


class Buckets(torch.utils.data.Sampler):
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __len__(self):
        return 40 // self.batch_size

    def __iter__(self):
        return iter(torch.arange(40).view(-1, self.batch_size).tolist())


def test_a_batch_sampler_needs_no_drop_last_to_get_another_size():
    start(seeded(), DataLoader(Blobs(), batch_sampler=Buckets(8)), crash_at=7)
    start(seeded(), DataLoader(Blobs(), batch_sampler=Buckets(4)))
    assert sizes() == [4] * (6 + 10)


class Planned(Buckets):
    def __init__(self, batch_size):
        self.batch_size, self.batches = batch_size, torch.arange(40).view(-1, batch_size).tolist()

    def __iter__(self):
        random.shuffle(self.batches)
        yield from self.batches


@pytest.mark.parametrize(("old", "new"), [(8, 4), (4, 2), (2, 4)])
def test_batches_that_the_run_has_shuffled_are_planned_anew_for_another_size(old, new):
    start(seeded(), DataLoader(Blobs(), batch_sampler=Planned(old)), crash_at=2)
    with pytest.warns(UserWarning, match="The order") if new > old else contextlib.nullcontext():
        start(seeded(), DataLoader(Blobs(), batch_sampler=Planned(new)))
    assert set(sizes()) == {new} and len(sizes()) > 40 // new


class Caching(Blobs):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, super().__getitem__(index))


class SharesItsRows(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rows = Caching()

    def train_dataloader(self):
        return DataLoader(self.rows, 8, sampler=range(8, 40))

    def val_dataloader(self):
        return DataLoader(self.rows, 8, sampler=range(8))


def test_a_cache_that_the_sanity_check_has_filled_is_no_edit():
    finished = start(seeded(), SharesItsRows())
    assert weights(start(seeded(), SharesItsRows())) == weights(finished) and not steps()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [(0, 1), (2, 0), (2, 1)])
def test_other_workers_neither_skip_nor_repeat_a_batch(workers):
    def batches(workers, **options):
        start(seeded(rows=96, workers=workers), max_epochs=1, **options)
        return [step[4] for step in steps()]

    assert batches(workers[0], crash_at=3) + batches(workers[1]) == batches(0, url=None)


def test_other_workers_make_no_other_run():
    assert weights(start(seeded())) == weights(start(seeded(workers=1))) and not steps()


def test_a_sampler_that_a_hook_builds_tells_two_runs_apart(monkeypatch):
    def run(power):
        sampler = torch.utils.data.WeightedRandomSampler(torch.arange(1, 41) ** power, 40)
        monkeypatch.setattr(Classifier, "train_dataloader", lambda self: DataLoader(Blobs(), 8, sampler=sampler))
        start(seeded())

    run(1)
    with pytest.raises(snapshot.UsageError, match=r"finished run.*sampler\.weights"):
        run(2)


class Arrow(pl.LightningDataModule):
    """Hugging Face's `map` fingerprints this whole object, with its token and its Trainer."""

    def __init__(self, token="hf_0123456789abcdef", split=0, label=0):
        super().__init__()
        self.token, self.split, self.label = token, split, label

    def setup(self, stage):
        rows = library("datasets").Dataset.from_dict({"x": Blobs().x.tolist(), "y": [self.label] + [1] * 39})
        self.sets = rows.map(self.encode).train_test_split(0.2, seed=self.split)

    def encode(self, row):
        return row

    def collate(self, rows):
        return [torch.tensor([row[name] for row in rows]) for name in "xy"]

    def train_dataloader(self):
        return DataLoader(self.sets["train"], 8, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.sets["test"], 8, collate_fn=self.collate)


@pytest.mark.integration
def test_a_hugging_face_data_set_is_known_by_its_rows():
    start(seeded(), Arrow(), crash_at=5)
    with pytest.raises(snapshot.UsageError, match="would validate on samples that it has trained on"):
        start(seeded(), Arrow(split=1))
    expected = weights(start(seeded(), Arrow(), url=None))
    assert weights(start(seeded(), Arrow())) == expected
    assert weights(start(seeded(), Arrow(token="hf_fedcba9876543210"))) == expected
    with pytest.raises(snapshot.UsageError, match="holds a finished run, and this is another"):
        start(seeded(), Arrow(label=2))
