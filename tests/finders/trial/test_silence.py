"""A trial reports nothing, and ends nothing."""

import time
import types
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks, loggers, profilers

import finders
from tests import kit
from tests.finders.helpers import At, find_nothing, find_rate, find_size, unchanged

searches = pytest.mark.parametrize("search", [find_rate, find_size])


class Recording(loggers.Logger):
    name, version = "recording", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        self.rows.append(dict(params))


@searches
def test_loggers_get_no_file_and_lose_no_version(search):
    class Plots(kit.Classifier):
        def on_train_batch_end(self, *_):
            assert isinstance(self.logger, loggers.TensorBoardLogger)
            self.logger.experiment.add_histogram("weights", self.head[1].weight, self.global_step)
            self.loggers[1].log_metrics({"by hand": 1.0})
            Path(self.trainer.log_dir, "note.txt").write_text("")
            Path(self.logger.experiment.log_dir + "/other.txt").write_text("")
            Path(self.logger.experiment.get_logdir(), "other.txt").write_text("")

    both = [loggers.TensorBoardLogger("board"), loggers.CSVLogger("csv")]
    trainer, model = kit.make_trainer(logger=both, enable_checkpointing=True, max_epochs=1), kit.seeded(Plots)
    search(trainer, model)
    assert not list(Path().iterdir())
    trainer.fit(model)
    assert [logger.version for logger in trainer.loggers] == [0, 0]


@searches
def test_a_logger_of_the_users_own_gets_nothing_from_a_trial(search):
    class Writes(kit.Classifier):
        def on_train_batch_end(self, *_):
            self.logger.rows.append("by hand")

    def rows(search):
        logger = Recording()
        kit.make_trainer(At("on_train_batch_end", search, 7), logger=logger).fit(kit.seeded(Writes))
        return logger.rows

    assert rows(search) == rows(find_nothing)


@searches
def test_which_hooks_run(search):
    called = set()
    names = ["setup", "teardown", *(name for name in vars(pl.Callback) if name.startswith("on_"))]
    spy = callbacks.LambdaCallback(
        **{name: lambda *_, name=name, **__: called.add(name) for name in names if "sanity" not in name}
    )
    search(kit.make_trainer(spy), kit.seeded())
    assert {"setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_end"} <= called
    assert ({"on_train_epoch_end", "on_validation_end"} <= called) == (search is find_rate)
    assert called.isdisjoint({"on_train_end", "on_fit_end", "teardown", "on_save_checkpoint", "on_exception"})

    at = At("on_train_batch_end", lambda *job: (called.clear(), search(*job), set(called))[-1], 7)
    kit.make_trainer(at, spy).fit(kit.seeded())
    assert at.results[0].isdisjoint({"setup", "on_fit_start", "on_train_start"})


def test_a_search_does_not_count_towards_max_time(monkeypatch):
    clock, real = types.SimpleNamespace(ahead=0.0), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + clock.ahead)

    class Slow(kit.Classifier):
        def on_train_batch_end(self, *_):
            vars(clock)["ahead"] += 3600 * finders.in_trial()

    trainer = kit.make_trainer(At("on_train_batch_end", find_rate, 2), max_time={"hours": 1})
    trainer.fit(kit.seeded(Slow))
    assert trainer.global_step == 15


@searches
def test_the_profiler_sees_only_the_real_run(search):
    def counts(search):
        profiler = profilers.SimpleProfiler(dirpath=".", filename="profile")
        kit.make_trainer(At("on_train_batch_end", search, 7), profiler=profiler).fit(kit.seeded())
        return {action: len(times) for action, times in profiler.recorded_durations.items()}

    assert counts(search) == counts(find_nothing)


def test_a_prediction_writer_writes_nothing():
    written = []

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, *args):
            written.append(args)

    assert find_size(kit.make_trainer(Writer("batch")), kit.seeded(limit=9), method="predict").suggestion() == 8
    assert written == []


@searches
def test_weight_averaging_does_not_advance(search):
    swa = callbacks.StochasticWeightAveraging(0.5, swa_epoch_start=1)
    trainer, model = kit.make_trainer(swa), kit.seeded()
    with unchanged(trainer, model):
        search(trainer, model)


@searches
def test_a_callback_that_freezes_takes_effect(search):
    frozen = set()

    class Looks(kit.Classifier):
        def on_train_batch_start(self, *_):
            frozen.add(not self.backbone[0].weight.requires_grad)

    model = kit.seeded(Looks)
    search(kit.make_trainer(callbacks.BackboneFinetuning(5)), model)
    assert frozen == {True}
    assert model.backbone[0].weight.requires_grad


@searches
def test_trials_have_the_users_precision_accumulation_and_clipping(search):
    seen = set()

    class Looks(kit.Classifier):
        def on_before_backward(self, loss):
            seen.add((torch.finfo(self.head[1].weight.dtype).bits, self.trainer.accumulate_grad_batches))

        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            seen.add(gradient_clip_val)

    model = kit.seeded(Looks)
    search(kit.make_trainer(precision="64-true", accumulate_grad_batches=3, gradient_clip_val=0.5), model)
    assert seen == {(64, 3), 0.5}
    assert model.head[1].weight.dtype == torch.float32
