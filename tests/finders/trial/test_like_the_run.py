"""Code that works in the run works in a trial, and a search ends when the job has to."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import types
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch.utils.data import DataLoader

import facades
import finders
import snapshot
from tests import kit
from tests.distributed.ranks import ddp_trainer, on_ranks, rank

SEARCHES = [
    lambda *job, **more: finders.lr_find(*job, num_training=8, **more),
    lambda *job, **more: finders.scale_batch_size(*job, max_val=8, **more),
]


class Pictures(pl.loggers.CSVLogger):
    most = 4

    def __init__(self):
        super().__init__("logs")
        self._every, self.layout, self.picture_dir = 3, {"rows": [1, 2]}, "pictures"

    @property
    def every(self):
        return self._every


def test_the_settings_of_loggers_and_silenced_callbacks_can_be_read():
    class Reads(kit.Classifier):
        def on_train_batch_end(self, *_):
            logger, trainer = self.logger, self.trainer
            assert (logger.every, logger.most, logger.layout["rows"].pop()) in ((3, 4, 2), (3, 4, 1))
            logger.layout["rows"].append(1)
            assert trainer.progress_bar_callback.total_train_batches == 5
            for folder in (logger.picture_dir, trainer.checkpoint_callback.dirpath):
                Path(folder, "picture").touch()

    trainer = kit.make_trainer(logger=Pictures(), enable_checkpointing=True, enable_progress_bar=True)
    finders.lr_find(trainer, Reads(), num_training=4)
    assert (trainer.logger.layout, os.listdir()) == ({"rows": [1, 2]}, [])


def test_the_hooks_of_a_tracker_are_off_in_trials_and_back_afterwards():
    """As `WandbLogger.watch` registers them. This machine has no wandb."""
    model, tracker, calls = kit.Classifier(), types.ModuleType("wandb.integration.torch"), []
    tracker.calls = calls
    exec("hook = lambda *_: calls.append(1)", vars(tracker))
    model.head.register_forward_hook(tracker.hook)
    model.head[1].weight.register_hook(tracker.hook)
    finders.lr_find(trainer := kit.make_trainer(max_steps=1, limit_val_batches=0), model, num_training=4)
    assert calls == []
    trainer.fit(model)
    assert calls == [1, 1]


@pytest.mark.parametrize("counter", ["global_step", "own"])
def test_a_table_that_ends_with_the_run_ends_no_search(counter):
    class Tabled(kit.Classifier):
        own = 0

        def training_step(self, batch, batch_idx):
            weight, self.own = ([1.0] * 15)[getattr(self, counter)], self.own + 1
            return weight * super().training_step(batch, batch_idx)

    result = finders.lr_find(kit.make_trainer(), Tabled(), rule="minimum", max_lr=1.0, early_stop_threshold=None)
    assert (len(result.results["lr"]), result.results["lr"][-1]) == (100 if counter == "global_step" else 15, 1.0)


def test_the_gradient_scale_is_settled_once():
    class Loud(kit.Classifier):
        def training_step(self, batch, batch_idx):
            return 1e4 * super().training_step(batch, batch_idx)

    scaler = torch.amp.GradScaler("cpu")
    result = finders.lr_find(
        kit.make_trainer(max_epochs=20, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]), kit.seeded(Loud)
    )
    assert 1e-3 < result.suggestion() < 1 and scaler.get_scale() == 2**16


class Pickles(pl.Callback):
    """A spawned worker gets the Trainer with a `collate_fn` that is a method of the datamodule."""

    def on_train_batch_end(self, trainer, *_):
        pickle.loads(pickle.dumps(trainer))

    def on_validation_batch_end(self, trainer, *_):
        pickle.loads(pickle.dumps(trainer))


def test_a_trainer_can_be_pickled_in_trials_and_beside_the_callbacks():
    callbacks = (
        facades.Finetuning("freeze", lr_find={"num_training": 2}, scale_batch_size={"max_val": 2}),
        facades.OutOfMemoryRecovery(),
    )
    trainer = kit.make_trainer(Pickles(), *callbacks, max_steps=2, logger=Pictures())
    trainer.fit(kit.Classifier(workers=1))
    assert trainer.global_step == 2


class Planned:
    def __init__(self, batch_size):
        self.batch_size, self._batches = batch_size, torch.arange(40).view(-1, batch_size).tolist()

    def __iter__(self):
        return iter(self._batches)

    def __len__(self):
        return len(self._batches)


class Cached(DataLoader):
    def __iter__(self):
        return iter(DataLoader(self.dataset, 4))


@pytest.mark.parametrize("loader", [DataLoader(kit.Blobs(), batch_sampler=Planned(4)), Cached(kit.Blobs(), 4)])
def test_a_size_that_does_not_arrive_is_no_answer(loader):
    with kit.no_steps(), pytest.raises(snapshot.UsageError, match="the same whatever"):
        finders.scale_batch_size(kit.make_trainer(), kit.Classifier(), loader)


def test_a_loader_with_planned_batches_is_not_resized():
    with pytest.raises(snapshot.UsageError, match="Planned gives batches of 4"):
        finders.with_batch_size(DataLoader(kit.Blobs(), batch_sampler=Planned(4)), 8)


@pytest.mark.integration
@pytest.mark.parametrize("search", SEARCHES)
def test_sigterm_ends_the_process_at_the_next_batch_and_leaves_no_file(search, tmp_path):
    steps = multiprocessing.Value("i", 0)

    class Terminated(kit.Classifier):
        def on_train_batch_end(self, *_):
            steps.value += 1
            Path("written").touch()
            signal.raise_signal(signal.SIGTERM)

    def run():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        tempfile.tempdir = str(tmp_path)
        search(kit.make_trainer(), Terminated(), snapshot_url="spill")

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    assert (process.exitcode, os.listdir(), steps.value) == (-signal.SIGTERM, [], 1)


def outcomes_on_two_ranks(function):
    def run():
        try:
            function()
        except BaseException as error:
            return type(error).__name__, str(error)
        return "done", ""

    return list(zip(*on_ranks(2, run), strict=True))


@pytest.mark.integration
@pytest.mark.parametrize("search", SEARCHES)
def test_all_ranks_end_when_one_cannot_write(search):
    Path("place-1").touch()
    kinds, messages = outcomes_on_two_ranks(
        lambda: search(ddp_trainer(), kit.Classifier(), snapshot_url=f"place-{rank()}/a")
    )
    assert kinds == ("FatalSearchError", "StorageError") and all("place-1" in each for each in messages)


@pytest.mark.integration
@pytest.mark.parametrize(("synchronised", "kind"), [(False, "done"), (True, "SearchError")])
def test_ranks_with_uneven_data_finish_or_say_so(synchronised, kind):
    class Logs(kit.Classifier):
        def on_train_batch_end(self, *_):
            self.log("one", 1.0, sync_dist=synchronised)

    def search():
        trainer = ddp_trainer(accumulate_grad_batches=2, use_distributed_sampler=False)
        finders.lr_find(trainer, Logs(rows=40 + 8 * rank()), num_training=12)

    kinds, messages = outcomes_on_two_ranks(search)
    assert kinds == (kind, kind) and ("out of step" in messages[0]) == synchronised


@pytest.mark.integration
@pytest.mark.parametrize(
    ("how", "kinds"), [("exit", ("FatalSearchError", "SystemExit")), ("signal", ("SIGTERMException",) * 2)]
)
def test_all_ranks_end_when_one_is_told_to(how, kinds):
    class Ends(kit.Classifier):
        def on_train_batch_end(self, *_):
            if rank() == 1 and how == "exit":
                raise SystemExit(3)
            if rank() == 1:
                signal.raise_signal(signal.SIGTERM)

    def search():
        signal.signal(signal.SIGTERM, lambda *_: None)
        finders.lr_find(ddp_trainer(), Ends())

    assert outcomes_on_two_ranks(search)[0] == kinds


@pytest.mark.integration
def test_no_rank_resumes_when_the_payload_of_one_is_damaged():
    def store():
        snapshot.capture(ddp_trainer(), kit.seeded(seed=rank()), url="last")

    assert outcomes_on_two_ranks(store)[0] == ("done", "done")
    (payload,) = Path("last").glob("payload-*-1.bin")
    payload.write_bytes(bytes(payload.stat().st_size))
    kinds, messages = outcomes_on_two_ranks(lambda: snapshot.restore("last", ddp_trainer(), kit.Classifier()))
    assert kinds == ("StorageError", "Damaged") and all(payload.name in each for each in messages)
