"""What a trial does outside the job: files that it writes are put back, and trackers do not hear of it."""

import os
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import optuna
import pytest
import pytorch_lightning as pl
import torch
import torch.package

import facades
import finders
from tests.finders.helpers import find_rate, find_size, variant
from tests.kit import Blobs, make_trainer, seeded


def files():
    return {str(path): path.is_file() and (path.read_bytes(), path.stat().st_mode) for path in Path().rglob("*")}


def append(*_):
    with open("old/log.txt", "a") as file:
        file.write("more")


def replace(*_):
    Path("new.tmp").write_text("new")
    os.replace("new.tmp", "old/log.txt")


def link(*_):
    Path("latest").unlink(missing_ok=True)
    Path("latest").symlink_to("old")


WRITERS = {
    "torch.save": lambda *_: torch.save(torch.ones(1), "old/log.txt"),
    "numpy": lambda *_: np.save("rows.npy", np.ones(1)),
    "append": append,
    "append and overwrite": lambda *_: (append(), Path("old/log.txt").write_text("x")),
    "replace": replace,
    "remove": lambda *_: Path("old/log.txt").unlink(missing_ok=True),
    "folders": lambda *_: (os.makedirs("a/b", exist_ok=True), Path("a/b/c").write_text("c")),
    "tree": lambda *_: shutil.rmtree("old", ignore_errors=True),
    "move a folder": lambda *_: os.path.exists("old") and os.rename("old", "older"),
    "link": link,
}


@pytest.fixture(autouse=True)
def an_old_file():
    Path("old").mkdir()
    Path("old/log.txt").write_text("mine")
    Path("old/log.txt").chmod(0o600)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("by_a_callback", [False, True])
def test_what_hooks_write_is_put_back(writer, by_a_callback):
    before, hook = files(), WRITERS[writer]
    callbacks = [pl.callbacks.LambdaCallback(on_train_start=hook)] * by_a_callback
    find_size(make_trainer(*callbacks), seeded() if by_a_callback else variant(on_train_batch_end=hook))
    assert files() == before


EXPORTS = {
    "jit.save": lambda layer, path: torch.jit.save(torch.jit.script(layer), path),
    "a traced module": lambda layer, path: torch.jit.trace(layer, torch.ones(1)).save(Path(path)),
    "a traced function": lambda layer, path: torch.jit.trace(lambda x: x + 1, torch.ones(1)).save(filename=path),
    "export.save": lambda layer, path: torch.export.save(torch.export.export(layer, (torch.ones(1),)), path),
    "package": lambda layer, path: torch.package.PackageExporter(path).close(),
}


@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated
@pytest.mark.parametrize("export", EXPORTS)
def test_a_model_that_torch_exports_is_put_back(export):
    def save(*_):
        EXPORTS[export](torch.nn.Linear(1, 1), "old/best.pt2")

    torch.compiler.reset()  # after another test's compiling, trials compile nothing, and torch 2.6 exports by compiling
    Path("old/best.pt2").write_text("mine")
    before = files()
    with finders.trial_runs(make_trainer(max_epochs=1), variant(on_train_start=save)) as run:
        run({})
    assert files() == before
    save()
    assert files() != before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_it_is_put_back_after_an_error(error):
    def on_train_batch_end(self, *_):
        replace()
        raise error

    before = files()
    with pytest.raises(error):
        find_size(make_trainer(), variant(on_train_batch_end=on_train_batch_end))
    assert files() == before


def test_each_trial_starts_from_the_users_files():
    seen = set()
    model = variant(on_train_start=lambda self: seen.add(Path("old/log.txt").read_text()), on_train_batch_end=append)
    find_rate(make_trainer(), model)
    assert seen == {"mine"}


@pytest.mark.filterwarnings("ignore:.*cannot be rewound")
def test_a_file_that_the_model_holds_open_gets_only_the_real_runs_rows():
    model = variant(on_train_batch_end=lambda self, *_: self.file.write("x"))
    with open("rows.txt", "w") as model.file:
        make_trainer(facades.BatchSizeFinder(max_val=8), max_epochs=1).fit(model)
    assert Path("rows.txt").read_text() == "x" * 5


def test_downloads_and_a_data_sets_cache_stay():
    class Cached(Blobs):
        def __getitem__(self, index):
            Path("cache").touch()
            return super().__getitem__(index)

    model = variant(prepare_data=lambda self: Path("download").touch(), setup=lambda self, stage: Path("split").touch())
    model.train_set = Cached(40)
    find_size(make_trainer(), model)
    assert {"cache", "download", "split"} <= set(files())


def test_what_a_block_of_trial_runs_writes_itself_stays():
    with finders.trial_runs(make_trainer(), variant(on_train_batch_end=append)) as run:
        Path("scores").write_text(str(run({}).score))
        assert Path("old/log.txt").read_text() == "mine"
    assert Path("scores").exists()


def test_optuna_hears_only_of_the_real_run():
    trial = optuna.create_study().ask()

    def on_validation_end(self):
        trial.report(float(self.trainer.callback_metrics["val_loss"]), self.current_epoch)

    model = variant(on_validation_end=on_validation_end)
    find_rate(make_trainer(), model)
    assert trial.study.trials[0].intermediate_values == {}
    make_trainer(num_sanity_val_steps=0).fit(model)
    assert list(trial.study.trials[0].intermediate_values) == [0, 1, 2]


@pytest.mark.parametrize("name", ["PyTorchLightningPruningCallback", "TuneReportCheckpointCallback"])
def test_another_tuners_callback_gets_no_hooks(name):
    calls = []
    reporter = type(name, (pl.Callback,), {"on_validation_end": lambda *_: calls.append(1)})
    assert find_rate(make_trainer(type("Own", (reporter,), {})()), seeded()).verified
    assert not calls


def test_a_direct_call_to_ray_is_muted_in_trials_only(monkeypatch):
    reports = []
    monkeypatch.setitem(sys.modules, "ray.tune", types.ModuleType("ray.tune"))
    sys.modules["ray.tune"].report = reports.append
    model = variant(on_train_epoch_end=lambda self: sys.modules["ray.tune"].report(self.current_epoch))
    make_trainer(facades.LearningRateFinder(num_training_steps=8)).fit(model)
    assert reports == [0, 1, 2]


@pytest.mark.integration
@pytest.mark.parametrize("has_started", [False, True])
def test_wandb_gets_only_the_real_runs_rows(has_started, monkeypatch):
    import wandb  # it is among the `test` extra, and not the `quick` one

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", os.getcwd())
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    def on_train_batch_end(self, *_):
        wandb.log({"own": 1})
        wandb.run.summary["last"] = self.global_step

    model, logger = variant(on_train_batch_end=on_train_batch_end), pl.loggers.WandbLogger(offline=True)
    trainer = make_trainer(logger=logger, log_every_n_steps=1000, limit_val_batches=0)
    try:
        if has_started:
            logger.experiment.log({})
        facades.tune(trainer, model)
        before = logger.experiment.step
        assert before <= 5 and "last" not in logger.experiment.summary.keys()  # noqa: SIM118 - it is no dict
        trainer.fit(model)
        assert logger.experiment.summary["last"] == trainer.global_step <= logger.experiment.step - before
    finally:
        wandb.finish()
