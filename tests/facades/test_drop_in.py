"""Code written for Lightning's tuner, with only the import changed, in both of Lightning's namespaces."""

import importlib
import inspect
import subprocess
import sys
import types

import pytest
import torch
from torch.utils.data import DataLoader

import snapshot
from tests.kit import QUIET, Blobs, Classifier


@pytest.fixture(
    params=[("pytorch_lightning", "facades"), ("lightning.pytorch", "facades.lightning")], ids=lambda p: p[0]
)
def ns(request):
    pl, ours = map(importlib.import_module, request.param)

    class LitModel(pl.LightningModule):
        def __init__(self, learning_rate=1e-7, batch_size=2):
            super().__init__()
            self.learning_rate, self.batch_size = learning_rate, batch_size
            self.backbone, self.head = torch.nn.Linear(5, 5), torch.nn.Linear(5, 3)

        def training_step(self, batch, batch_idx):
            if len(batch[0]) > 20:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return torch.nn.functional.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

        def train_dataloader(self):
            return DataLoader(Blobs(), batch_size=self.batch_size)

        def configure_optimizers(self):
            return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=self.learning_rate)

        validation_step = test_step = predict_step = training_step
        val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    names = {name: getattr(ours, name) for name in ours.__all__ if name != "TunerCLI"}
    return types.SimpleNamespace(pl=pl, ours=ours, LitModel=LitModel, trainer=pl.Trainer(**QUIET), **names)


def test_lightnings_arguments_are_there_in_lightnings_order(ns):
    theirs = importlib.import_module(f"{ns.pl.__name__}.tuner").Tuner
    for old, new in [
        (theirs.lr_find, ns.Tuner.lr_find),
        (theirs.scale_batch_size, ns.Tuner.scale_batch_size),
        (ns.pl.callbacks.LearningRateFinder, ns.LearningRateFinder),
        (ns.pl.callbacks.BatchSizeFinder, ns.BatchSizeFinder),
        (ns.pl.Trainer, ns.Trainer),
    ]:
        expected = list(inspect.signature(old).parameters)
        assert list(inspect.signature(new).parameters)[: len(expected)] == expected


def test_the_documented_uses_of_lr_find(ns):
    model = ns.LitModel()
    lr_finder = ns.Tuner(ns.trainer).lr_find(model, num_training=30)
    assert set(lr_finder.results) == {"lr", "loss"}
    assert lr_finder.suggestion(skip_begin=10, skip_end=1) == lr_finder.suggestion() == model.learning_rate
    figure = lr_finder.plot(suggest=True)
    assert lr_finder.plot(suggest=False, show=False, ax=figure.axes[0]) is figure
    ns.trainer.fit(model)
    assert ns.trainer.optimizers[0].param_groups[0]["lr"] == model.learning_rate
    linear = ns.Tuner(ns.trainer).lr_find(
        model, mode="linear", min_lr=0.01, max_lr=0.1, num_training=10, early_stop_threshold=None
    )
    assert linear.results["lr"][0] == pytest.approx(0.01)


@pytest.mark.parametrize("method", ["fit", "validate", "test", "predict"])
def test_the_documented_uses_of_scale_batch_size(ns, method):
    class LitDataModule(ns.pl.LightningDataModule):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return DataLoader(Blobs(), batch_size=self.hparams.batch_size)

        val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    model, data, tuner = ns.LitModel(), LitDataModule(batch_size=32), ns.Tuner(ns.trainer)
    assert tuner.scale_batch_size(model, mode="power", method=method) == model.batch_size == 16
    assert (
        tuner.scale_batch_size(model, datamodule=data, mode="binsearch", method=method) == data.hparams.batch_size == 19
    )


def test_subclasses_that_search_from_a_hook_of_their_own(ns):
    class FineTuneLearningRateFinder(ns.LearningRateFinder):
        def __init__(self, milestones, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.milestones = milestones

        def on_fit_start(self, *args, **kwargs):
            return

        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch in self.milestones or trainer.current_epoch == 0:
                self.lr_find(trainer, pl_module)

    class EvalBatchSizeFinder(ns.BatchSizeFinder):
        def on_fit_start(self, *args, **kwargs):
            return

        def on_test_start(self, trainer, pl_module):
            self.scale_batch_size(trainer, pl_module)

    rate, size, model = FineTuneLearningRateFinder((2,), num_training_steps=6), EvalBatchSizeFinder(), ns.LitModel()
    trainer = ns.pl.Trainer(callbacks=[rate, size], **QUIET)
    trainer.fit(model)
    assert (list(rate.results), model.learning_rate, model.batch_size) == ([0, 2], rate.optimal_lr.suggestion(), 2)
    trainer.test(model, verbose=False)
    assert size.optimal_batch_size == model.batch_size == 16
    assert isinstance(rate, ns.pl.callbacks.LearningRateFinder)


def test_the_uses_of_lightning_1(ns):
    model, trainer = ns.LitModel(), ns.Trainer(auto_lr_find=True, auto_scale_batch_size="binsearch", **QUIET)
    result = trainer.tune(model, lr_find_kwargs={"num_training": 10})
    assert (result["scale_batch_size"], result["lr_find"].suggestion()) == (19, model.learning_rate)
    assert trainer.tuner.scale_batch_size(model, max_trials=2) == 4
    trainer.fit(model)
    assert trainer.global_step == 30


def test_lightnings_errors_are_caught_as_before(ns):
    model = ns.LitModel()
    with pytest.raises(importlib.import_module(f"{ns.pl.__name__}.utilities.exceptions").MisconfigurationException):
        ns.Tuner(ns.trainer).scale_batch_size(model, batch_arg_name="size")
    with pytest.raises(AttributeError):
        ns.Tuner(ns.trainer).lr_find(model, attr_name="rate")
    with pytest.raises(ValueError, match="should be one of"):
        ns.BatchSizeFinder(mode="best")


def test_finetuning_recovery_snapshots_and_the_cli(ns, monkeypatch, tmp_path):
    model = ns.LitModel(batch_size=40)
    callbacks = [
        ns.Finetuning(ns.pl.callbacks.BackboneFinetuning(1), lr_find={"num_training": 4}),
        ns.OutOfMemoryRecovery(),
    ]
    trainer = ns.Trainer(callbacks=callbacks, limit_val_batches=0, **QUIET)
    with snapshot.preserved(trainer, model), pytest.warns(UserWarning, match="pieces"):
        trainer.fit(model)
        assert list(callbacks[0].results) == [0, 1]
    assert trainer.global_step == 0
    monkeypatch.setattr(sys, "argv", ["app"])
    ns.ours.TunerCLI(ns.LitModel, args=["tune", "--scale_batch_size_kwargs={}", "--trainer.logger=False"])
    assert "batch_size: 16" in (tmp_path / "tuned.yaml").read_text()


def test_a_mix_of_the_two_is_refused():
    import lightning.pytorch

    import facades.lightning

    with pytest.raises(
        snapshot.UsageError, match=r"from `lightning.pytorch` but Classifier is from `pytorch_lightning`"
    ):
        facades.Tuner(lightning.pytorch.Trainer(**QUIET)).lr_find(Classifier())
    for callback in (
        facades.lightning.LearningRateFinder(),
        facades.lightning.Finetuning("freeze"),
        facades.lightning.OutOfMemoryRecovery(),
    ):
        with pytest.raises(snapshot.UsageError, match=r"`facades.lightning` with `lightning.pytorch`"):
            facades.Trainer(callbacks=[callback], **QUIET).fit(Classifier())


@pytest.mark.integration
def test_importing_asks_for_nothing_optional():
    code = (
        "import sys, pytorch_lightning; before = set(sys.modules); import facades;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert set(added) - sys.stdlib_module_names <= {
        "facades",
        "finders",
        "snapshot",
        "attr",
        "attrs",
        "fsspec",
        "psutil",
    }
