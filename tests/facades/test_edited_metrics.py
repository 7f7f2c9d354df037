"""Edits of what a script logs, monitors and builds its layers from, which show in no hyperparameter."""

import contextlib
import functools
from collections import OrderedDict

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, GradientAccumulationScheduler
from pytorch_lightning.utilities.exceptions import MisconfigurationException

import snapshot
from facades import AutoResume
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import CLASSES, Classifier, make_trainer, no_steps, seeded

pytestmark = pytest.mark.slow


def start(*callbacks, crash_at=None, url="runs", max_epochs=4, **methods):
    At.step, At.action = crash_at, crash
    built = methods.pop("built", dict)
    model = seeded(type("Script", (Classifier,), methods))
    for name, value in built().items():
        setattr(model, name, value)
    with contextlib.suppress(Crash):
        make_trainer(At(), *callbacks, AutoResume(url, every_n_steps=1), max_epochs=max_epochs).fit(model)
    return model


def logging_with(**arguments):
    def training_step(self, batch):
        loss = self.loss("train", batch)
        self.log("train_loss", loss, **{"on_step": False, "on_epoch": True} | arguments)
        return loss

    return training_step


@pytest.mark.parametrize("edit", [{"prog_bar": True}, {"on_step": True}])
def test_a_value_that_is_shown_elsewhere_keeps_its_mean(edit):
    start(training_step=logging_with(), crash_at=17)
    got, fresh = (start(training_step=logging_with(**edit), url=url).trainer for url in ("runs", "fresh"))
    assert got.callback_metrics == fresh.callback_metrics
    assert got.progress_bar_metrics == fresh.progress_bar_metrics


def test_a_value_that_is_reduced_otherwise_begins_anew():
    start(training_step=logging_with(), crash_at=7)
    got, fresh = (start(training_step=logging_with(reduce_fx="max"), url=url).trainer for url in ("runs", "fresh"))
    assert got.callback_metrics == fresh.callback_metrics


def test_two_sets_of_arguments_in_one_script_are_still_refused():
    def twice(self, batch):
        logging_with()(self, batch)
        return logging_with(prog_bar=True)(self, batch)

    start(training_step=logging_with(), crash_at=7)
    with pytest.raises(MisconfigurationException, match="twice"):
        start(training_step=twice)


def validating(names):
    return lambda self, batch: self.log_dict(dict.fromkeys(names(self.current_epoch), self.loss("val", batch)))


def test_a_monitor_that_is_no_longer_logged_is_missed_as_in_a_new_run():
    start(EarlyStopping("val_loss"), crash_at=7)
    with pytest.raises(RuntimeError, match="`val_loss` which is not available"):
        start(EarlyStopping("val_loss"), validation_step=validating(lambda epoch: ["val/loss"]))


def test_a_value_of_an_earlier_epoch_stays():
    step = validating(lambda epoch: ["val_loss"] if epoch else ["val_loss", "costly"])
    start(validation_step=step, crash_at=7)
    assert start(validation_step=step).trainer.callback_metrics.keys() >= {"costly", "val_loss"}


def scoring(**classes):
    def built():
        members = {name: cls("multiclass", num_classes=CLASSES) for name, cls in classes.items()}
        return {"scores": torchmetrics.MetricCollection(members)}

    def validation_step(self, batch):
        self.scores.update(self(batch[0]), batch[1])
        self.log_dict(self.scores)

    return {"built": built, "validation_step": validation_step}


@pytest.mark.filterwarnings("error:The snapshot")
@pytest.mark.parametrize("names", [["acc", "f1", "kappa"], ["f1"], ["accuracy", "f1"]])
def test_a_collection_gains_and_loses_members(names):
    classes = {"f1": torchmetrics.F1Score, "kappa": torchmetrics.CohenKappa}
    start(**scoring(acc=torchmetrics.Accuracy, f1=torchmetrics.F1Score), crash_at=7)
    edited = scoring(**{name: classes.get(name, torchmetrics.Accuracy) for name in names})
    got, fresh = (start(**edited, url=url).trainer.callback_metrics for url in ("runs", "fresh"))
    assert [got[name] for name in names] == [fresh[name] for name in names]


def test_an_edited_member_no_longer_shares_its_state():
    start(**scoring(acc=torchmetrics.Accuracy, f1=torchmetrics.F1Score), crash_at=7)
    edited = scoring(acc=functools.partial(torchmetrics.Accuracy, ignore_index=0), f1=torchmetrics.F1Score)
    got, fresh = (start(**edited, url=url).trainer.callback_metrics for url in ("runs", "fresh"))
    assert got == fresh


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"0": "Tanh", "1": "Softplus"}, {"0": "Tanh"}),
        ({"0": "Dropout", "1": "Tanh"}, {"0": "Tanh"}),
        ({"drop": "Dropout", "squash": "Tanh"}, {"squash": "Tanh"}),
        ({"squash": "Tanh"}, {"drop": "Dropout", "squash": "Tanh"}),
        ({"drop": "Dropout", "squash": "Tanh"}, {"squash": "Tanh", "drop": "Dropout"}),
    ],
)
def test_the_layers_without_weights_are_those_of_the_script(old, new):
    def layers(names):
        return {
            "after": torch.nn.Sequential(OrderedDict({key: getattr(torch.nn, name)() for key, name in names.items()}))
        }

    start(built=lambda: layers(old), crash_at=7)
    start(built=lambda: layers(new), crash_at=12)
    assert str(start(built=lambda: layers(new)).after) == str(layers(new)["after"])


def test_a_layer_that_the_run_has_added_stays_beside_an_edit():
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.own = torch.nn.Dropout()

    start(on_train_epoch_start=on_train_epoch_start, built=lambda: {"old": torch.nn.Tanh()}, crash_at=7)
    model = start(on_train_epoch_start=on_train_epoch_start)
    assert isinstance(model.own, torch.nn.Dropout) and not hasattr(model, "old")


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_a_run_goes_on_without_its_validation():
    start(crash_at=7)
    assert start(val_dataloader=pl.LightningModule.val_dataloader).trainer.global_step == 20


@pytest.mark.filterwarnings("ignore:The script has changed")
def test_the_accumulation_of_a_callback_goes_with_it():
    start(GradientAccumulationScheduler({0: 5}), crash_at=2)
    trainer = start().trainer
    assert trainer.accumulate_grad_batches == 1 and trainer.global_step == 12


@pytest.mark.filterwarnings("error:The snapshot")
def test_the_metrics_that_the_run_has_made_are_built_again():
    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.tracker.increment()
        self.tracker.update(self(batch[0]), batch[1])
        return self.loss("train", batch)

    script = {
        "training_step": training_step,
        "built": lambda: {
            "tracker": torchmetrics.MetricTracker(torchmetrics.Accuracy("multiclass", num_classes=CLASSES), True)
        },
    }
    start(**script, crash_at=7)
    start(**script, crash_at=12)
    got, fresh = (start(**script, url=url).tracker for url in ("runs", "fresh"))
    assert got.compute_all().tolist() == fresh.compute_all().tolist() and got[2].update_count == 5


def test_a_plateau_forgets_the_best_of_another_monitor():
    def on_a_plateau(monitor, mode):
        def configure_optimizers(self):
            optimizer = Classifier.configure_optimizers(self)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": monitor}]

        def validation_step(self, batch):
            self.log_dict({"score": 0.1 + self.current_epoch / 100, "error": 9.0 - self.current_epoch})

        return {"configure_optimizers": configure_optimizers, "validation_step": validation_step}

    start(**on_a_plateau("score", "max"), crash_at=7)
    assert start(**on_a_plateau("error", "min")).trainer.optimizers[0].param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("old", [None, torch.relu])
def test_a_layer_takes_the_place_of_a_plain_value(old):
    start(built=lambda: {"drop": old}, crash_at=7)
    assert isinstance(start(built=lambda: {"drop": torch.nn.Dropout()}).drop, torch.nn.Dropout)


@pytest.mark.parametrize(("cls", "option"), [("Adam", "amsgrad"), ("RMSprop", "centered"), ("RMSprop", "momentum")])
def test_an_option_that_needs_a_new_state_is_refused(cls, option):
    def optimizer(**options):
        return {"configure_optimizers": lambda self: getattr(torch.optim, cls)(self.parameters(), **options)}

    start(**optimizer(), crash_at=7)
    with pytest.raises(snapshot.UsageError, match=f"the optimizer's `{option}`"):
        start(**optimizer(**{option: 0.9 if option == "momentum" else True}))


@pytest.mark.parametrize("name", ["LearningRateFinder", "BatchSizeFinder"])
def test_lightnings_own_finders_are_refused(name):
    with pytest.raises(snapshot.UsageError, match=f"Lightning's own {name}"), no_steps():
        start(getattr(pl.callbacks, name)())
