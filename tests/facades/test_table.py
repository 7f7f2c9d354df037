"""A finder is one folder and one row, and whatever a callback patches is lifted as its run ends."""

import contextlib
import functools
import itertools
import pickle
import pkgutil

import attrs
import pytest
import pytorch_lightning as pl

import facades
import finders
import snapshot
from facades.asking import searches_for
from facades.tuning import run_searches
from finders.common.finder import Applier, Finder
from finders.common.options import Options
from finders.common.report import Report
from finders.table import FINDERS
from finders.trial.driver import Driven, drive
from finders.trial.stopping import OutOfTime
from snapshot.live.attribute import Attribute
from snapshot.live.in_trial import is_trial_or_replay
from snapshot.live.request import request_for
from tests import kit
from tests.facades import released_run


@attrs.frozen(kw_only=True)
class DropoutOptions(Options):
    candidates: tuple[float, ...] = (0.9, 0.0, 0.6)


@attrs.frozen
class DropoutResult(Report):
    dropout: float
    batches: int = 0

    def _answer(self):
        return {"dropout": self.dropout}

    def _summary(self):
        return f"Dropout {self.dropout}."


class DropoutApplier(Applier):
    def targets(self, request, options):
        return {"dropout": "dropout"}

    def write(self, options, result, model, datamodule):
        return Attribute("dropout", model, datamodule).write(result.dropout)


class DropoutDriver(Driven):
    finder, title = "dropout", "Finding the dropout"

    def __init__(self, options):
        self._options = options

    def run(self, session):
        attribute, losses = Attribute("dropout", session.model, session.request.datamodule), {}
        with contextlib.suppress(OutOfTime):
            for value in self._options.candidates:
                with session.trial(write=functools.partial(attribute.write, value, in_trial=True)) as trial:
                    trial.start_fit()
                    losses[value] = sum(itertools.islice(trial.steps(), 30))
                    batches = len(trial.loaders("train")[0])
                session.check_time()
        return DropoutResult(min(losses, key=losses.get), batches)


def find_dropout(request, options, call):
    if is_trial_or_replay(request.trainer):
        return DropoutResult(request.model.dropout)
    return drive(request, options, functools.partial(DropoutDriver, options))


def dropout_result_from(fields):
    return DropoutResult(fields["dropout"], fields["batches"])


DROPOUT = Finder("dropout", "dropout", DropoutOptions, find_dropout, dropout_result_from, DropoutApplier())


class Drops(kit.Classifier):
    dropout = 0.5

    def setup(self, stage):
        self.head[0].p = self.dropout


@pytest.fixture
def tune(monkeypatch):
    def tune(trainer, model, **arguments):
        return run_searches(request_for(trainer, model), searches_for(trainer, arguments, "fit"))

    monkeypatch.setitem(FINDERS, "dropout", DROPOUT)
    return tune


def test_a_new_row_runs_only_when_asked_for(tune):
    assert [each.finder.name for each in searches_for(kit.make_trainer(), {}, "fit")] == ["scale_batch_size", "lr_find"]


def test_a_new_finder_sees_the_earlier_answers_and_gives_the_run_by_hand(tune):
    trainer, model = kit.make_trainer(), kit.seeded(Drops)
    result = tune(trainer, model, dropout_kwargs={}, scale_batch_size_kwargs={"max_val": 4})["dropout"]
    assert (result.suggestion(), result.batches, model.dropout, str(result)) == (0.0, 10, 0.0, "Dropout 0.0.")
    trainer.fit(model)
    tuned = kit.outcome(trainer, model)

    trainer, model = kit.make_trainer(), kit.seeded(Drops, batch_size=4)
    model.dropout = 0.0
    trainer.fit(model)
    assert kit.outcome(trainer, model) == tuned


def test_a_new_finder_heeds_the_time_limit(tune):
    assert tune(kit.make_trainer(), Drops(), dropout_kwargs={"time_limit": 1e-9})["dropout"].suggestion() == 0.9


def test_an_answer_with_nowhere_to_go_is_refused(tune):
    with pytest.raises(snapshot.UsageError, match="`dropout` is no attribute of Classifier"):
        tune(kit.make_trainer(), kit.Classifier(), dropout_kwargs={})


def test_no_finder_can_start_trials_inside_a_trial():
    class Nests(Drops):
        def on_train_start(self):
            drive(request_for(self.trainer, self), Options(), functools.partial(DropoutDriver, DropoutOptions()))

    with pytest.raises(snapshot.UsageError, match="no search starts inside a trial"):
        finders.lr_find(kit.make_trainer(), Nests())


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


@pytest.mark.parametrize(
    "name", ["agenda:Record", "callbacks.searching:Record", "classes:Finetuning", "classes:Trainer", "freezing:Thaw"]
)
def test_former_module_names_still_lead_to_their_classes(name):
    module, cls = f"facades.{name}".split(":")
    assert pickle.loads(f"c{module}\n{cls}\n.".encode()) is pkgutil.resolve_name(f"{module}.{cls}")
