"""A finder is one folder and one row, and whatever a callback patches is lifted as its run ends."""

import contextlib
import pickle
import pkgutil

import attrs
import pytest
import pytorch_lightning as pl

import facades
import finders
from finders.asking import searches_for
from finders.common.attribute import Attribute
from finders.common.finder import Applier, Finder
from finders.common.options import Options
from finders.common.report import Report
from finders.table import FINDERS
from finders.trial.driver import Driven, drive
from finders.trial.requests import request_for
from finders.tuning import run_searches
from tests import kit
from tests.facades import released_run


@attrs.frozen
class Patience(Report):
    epochs: int

    def _answer(self):
        return {"patience": self.epochs}

    def _summary(self):
        return f"Patience {self.epochs}."


class Applies(Applier):
    def targets(self, request, options):
        return {"patience": "patience"}

    def write(self, options, result, model, datamodule):
        return Attribute("patience", model, datamodule).write(result.epochs)


class CountsBatches(Driven):
    finder, title = "patience", "Finding the patience"

    def run(self, session):
        with session.trial() as trial:
            trial.start_fit()
            next(trial.steps())  # the loss of one optimizer step
            return Patience(len(trial.loaders("train")[0]))


def find(request, options, call):
    return drive(request, options, CountsBatches)


THIRD = Finder("patience", "patience", Options, find, lambda fields: Patience(fields["epochs"]), Applies())


def test_a_new_row_runs_when_asked_for_and_sees_the_earlier_answers(monkeypatch):
    monkeypatch.setitem(FINDERS, "patience", THIRD)
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.patience = 0
    assert [each.finder.name for each in searches_for(trainer, {}, "fit")] == ["scale_batch_size", "lr_find"]
    searches = searches_for(trainer, {"patience_kwargs": {}, "scale_batch_size_kwargs": {"max_val": 4}}, "fit")
    result = run_searches(request_for(trainer, model), searches)["patience"]
    assert (result.suggestion(), model.patience, str(result)) == (10, 10, "Patience 10.")


def patches_on(trainer):
    loop = trainer.fit_loop.epoch_loop
    owners = trainer, trainer.strategy, trainer.fit_loop, loop, loop.val_loop, loop.automatic_optimization
    return [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]


class Meddles(pl.Callback):
    """A search in the last epoch leaves patches waiting for an epoch that never comes."""

    def __init__(self, error):
        self.error = error

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (3, 1) and not finders.in_trial():
            facades.Tuner(trainer).scale_batch_size(model, max_val=4)
            assert {"on_advance_start", "advance", "_make_closure"} <= set(patches_on(trainer))
            if self.error:
                raise self.error


@pytest.mark.parametrize("error", [None, ValueError])
def test_no_patch_outlives_its_fit(error):
    trainer = released_run.make_trainer(Meddles(error))
    with pytest.raises(error) if error else contextlib.nullcontext():
        trainer.fit(released_run.Model())
    assert patches_on(trainer) == []


@pytest.mark.parametrize("name", ["agenda:Record", "classes:Finetuning", "classes:Trainer", "freezing:Thaw"])
def test_former_module_names_still_lead_to_their_classes(name):
    module, cls = f"facades.{name}".split(":")
    assert pickle.loads(f"c{module}\n{cls}\n.".encode()) is pkgutil.resolve_name(f"{module}.{cls}")
