"""The number of workers through each facade, and the promise for it."""

import sys

import pytest
import pytorch_lightning as pl
import yaml
from torch.utils.data import DataLoader

import facades
import finders
import snapshot
from tests.finders.helpers import At
from tests.finders.num_workers.jobs import SLOW, Job, Slow
from tests.kit import QUIET, make_trainer, no_steps, outcome, seeded, sizes

pytestmark = pytest.mark.usefixtures("brief_timings")


def quick(model):
    model.train_set = Slow()
    return model


def by_hand(**values):
    model, trainer = seeded(Job, **values), make_trainer(max_epochs=2)
    trainer.fit(model)
    return outcome(trainer, model)


def test_the_tuned_run_is_the_run_with_that_number():
    model, trainer = seeded(Job, SLOW), make_trainer(max_epochs=2)
    tuner = facades.Tuner(trainer)
    assert tuner.find_num_workers(model, max_workers=2) == model.hparams.num_workers == 2
    assert isinstance(tuner.results["num_workers"], finders.NumWorkersResult)
    trainer.fit(quick(model))
    assert outcome(trainer, model) == by_hand(num_workers=2) != by_hand(num_workers=0)


@pytest.mark.parametrize("hook", ["setup", "on_fit_start"])
def test_so_it_is_when_tuned_as_the_fit_starts(hook):
    at = At(hook, lambda trainer, model: facades.Tuner(trainer).find_num_workers(model))
    model, trainer = seeded(Job, num_workers=2), make_trainer(at, max_epochs=2)
    trainer.fit(model)
    assert at.results == [0] and outcome(trainer, model) == by_hand(num_workers=0)


def test_once_the_loader_has_drawn_its_seeds_a_warning_says_so():
    at = At("on_train_start", lambda trainer, model: facades.Tuner(trainer).find_num_workers(model))
    trainer = make_trainer(at, max_epochs=1)
    with pytest.warns(UserWarning, match="had drawn its seeds already"):
        trainer.fit(seeded(Job, num_workers=2))
    assert trainer.train_dataloader.num_workers == 0


def test_in_mid_epoch_it_holds_from_the_next_epoch():
    class Notes(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            seen.extend([] if finders.in_trial() else [trainer.train_dataloader.num_workers])

    seen, at = [], At("on_train_batch_end", lambda trainer, model: facades.Tuner(trainer).find_num_workers(model), 2)
    make_trainer(at, Notes(), max_epochs=2).fit(seeded(Job, num_workers=1))
    assert seen == [1] * 4 + [0] * 4


def test_a_fit_that_keeps_its_optimizers_takes_the_new_number():
    model, trainer = seeded(Job, num_workers=1), make_trainer(cls=facades.Trainer, max_epochs=1)
    trainer.fit(model)
    trainer.max_epochs += 1
    assert trainer.tuner.find_num_workers(model) == 0
    trainer.fit(model, keep_optimizers=True)
    assert trainer.train_dataloader.num_workers == 0


def test_tune_runs_it_only_when_asked_and_at_the_tuned_size():
    trainer = make_trainer(cls=facades.Trainer)
    assert list(trainer.tune(seeded(Job), time_limit=1)) == ["scale_batch_size", "lr_find"]
    assert trainer.tune(seeded(Job, num_workers=1), num_workers_kwargs={}) == {"num_workers": 0}
    found = trainer.tune(seeded(Job), num_workers_kwargs={}, scale_batch_size_kwargs={"max_val": 16})
    assert list(found.items()) == [("scale_batch_size", 16), ("num_workers", 0)] and sizes(trial=True)[-1] == 16
    assert trainer.tuner.results["num_workers"].trials[0].batches == 2


def test_loaders_that_were_passed_stay_as_they_are(caplog):
    loader = DataLoader(Slow(), 8, num_workers=1)
    with caplog.at_level("INFO", "pytorch_lightning.snaptune"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("pytorch_lightning._logger.propagate", True)
        assert facades.Tuner(make_trainer()).find_num_workers(seeded(), loader) == 0
    assert loader.num_workers == 1 and "build them with num_workers=0" in caplog.text


def test_a_restarted_script_keeps_the_number_that_it_found():
    def script(seconds):
        model, trainer = seeded(Job, seconds), make_trainer(facades.AutoResume("run"), max_epochs=1)
        found = facades.Tuner(trainer).find_num_workers(model, max_workers=2)
        trainer.fit(quick(model))
        return found

    assert script(SLOW) == 2
    assert script(0) == 2 and not sizes(trial=True)


def test_the_cli_writes_it_into_the_config(monkeypatch):
    class Model(Job):
        def __init__(self, num_workers: int = 2, lr: float = 0.01, batch_size: int = 8):
            super().__init__(0.0, num_workers, lr, batch_size)

    monkeypatch.setattr(sys, "argv", ["app"])
    facades.TunerCLI(Model, args=["tune", "--num_workers_kwargs={}"], trainer_defaults=QUIET)
    with open("tuned.yaml") as file:
        config = yaml.safe_load(file)
    assert config["model"] == {"num_workers": 0, "lr": 0.01, "batch_size": 8} and "num_workers_kwargs" not in config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_workers_kwargs": {"max_worker": 2}}, "Did you mean `max_workers`"),
        ({"num_workers_kwargs": {}, "method": "test"}, "method='fit' is the only valid one"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, message):
    with no_steps(), pytest.raises(snapshot.UsageError, match=message):
        facades.tune(make_trainer(), Job(), **arguments)
