"""`facades.Trainer`: its flags, its assignable settings, and `keep_optimizers`."""

import datetime
import pickle
import types

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import facades
import snapshot
from tests.facades.test_doors import SCHEDULES, SHORT
from tests.kit import Blobs, Classifier, make_trainer, outcome, seeded, sizes


def trainer_with(*callbacks, **flags):
    return make_trainer(*callbacks, cls=facades.Trainer, **flags)


@pytest.mark.parametrize(
    ("flags", "kwargs", "ran"),
    [
        ({"auto_scale_batch_size": True}, {}, {"scale_batch_size"}),
        ({"auto_lr_find": True}, {"lr_find_kwargs": SHORT}, {"lr_find"}),
        ({"auto_scale_batch_size": "binsearch"}, {"lr_find_kwargs": SHORT}, {"scale_batch_size", "lr_find"}),
        ({}, {"scale_batch_size_kwargs": {}}, {"scale_batch_size"}),
        ({}, {}, {"scale_batch_size", "lr_find"}),
        ({}, {"method": "test"}, {"scale_batch_size"}),
    ],
)
def test_which_finders_run(flags, kwargs, ran):
    assert set(trainer_with(**flags).tune(Classifier(limit=10), **kwargs)) == ran


def test_a_flag_may_name_a_mode_or_an_attribute():
    class Named(Classifier):
        size, rate = 2, 1e-7

        def train_dataloader(self):
            return DataLoader(self.train_set, self.size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.rate)

    model = Named(limit=21)
    found = trainer_with(auto_scale_batch_size="size", auto_lr_find="rate").tune(model, lr_find_kwargs=SHORT)
    assert (model.size, model.rate, model.hparams.lr) == (16, found["lr_find"].suggestion(), 0.01)
    assert trainer_with(auto_scale_batch_size="binsearch").tune(Classifier(limit=21)) == {"scale_batch_size": 19}


def test_the_trainers_own_tuner_applies_a_rate_only_if_asked():
    model, trainer = Classifier(), trainer_with()
    trainer.tuner.lr_find(model, **SHORT)
    assert model.hparams.lr == 0.01
    assert trainer.tuner.lr_find(model, update_attr=True, **SHORT).suggestion() == model.hparams.lr


def test_environment_variables_count_also_for_a_subclass(monkeypatch):
    class Mine(facades.Trainer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    monkeypatch.setenv("PL_TRAINER_MAX_STEPS", "7")
    monkeypatch.setenv("PL_TRAINER_AUTO_LR_FIND", "True")
    for cls in (facades.Trainer, Mine):
        assert (cls(logger=False).max_steps, cls(logger=False).auto_lr_find) == (7, True)
    assert facades.Trainer(max_steps=3, logger=False).max_steps == 3


ASSIGNED = {
    "max_epochs": 2,
    "min_epochs": 1,
    "max_steps": 5,
    "min_steps": 2,
    "limit_train_batches": 0.8,
    "limit_val_batches": 1,
    "val_check_interval": 0.5,
    "check_val_every_n_epoch": 2,
    "num_sanity_val_steps": -1,
    "log_every_n_steps": 2,
    "gradient_clip_val": 0.01,
    "gradient_clip_algorithm": "value",
    "accumulate_grad_batches": 2,
}


def test_assigning_settings_equals_constructing_with_them():
    model, assigned = seeded(), trainer_with()
    for name, value in ASSIGNED.items():
        setattr(assigned, name, value)
    assigned = pickle.loads(pickle.dumps(assigned))
    assigned.fit(model)
    first = outcome(assigned, model)
    model, constructed = seeded(), make_trainer(**ASSIGNED)
    constructed.fit(model)
    assert first == outcome(constructed, model)
    assert all(getattr(assigned, name) == getattr(constructed, name) for name in ASSIGNED)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("max_epochs", -2, "max_epochs=-2"),
        ("limit_val_batches", 1.5, "limit_val_batches=1.5"),
        ("gradient_clip_algorithm", "both", "'norm', 'value'"),
        ("callbacks", [3], "not a Callback"),
        ("max_time", "soon", "max_time='soon'"),
        ("enable_progress_bar", True, "Add or remove"),
        ("devices", 2, "Make a new Trainer"),
        ("precision", "64-true", "Make a new Trainer"),
        ("strategy", "ddp", "Make a new Trainer"),
    ],
)
def test_a_bad_assignment_changes_nothing(name, value, message):
    trainer = trainer_with()
    before = getattr(trainer, name, None)
    with pytest.raises(snapshot.UsageError, match=message):
        setattr(trainer, name, value)
    assert getattr(trainer, name, None) == before


def test_max_time_is_a_timer():
    trainer = trainer_with(max_time="00:01:00:00")
    trainer.max_time -= datetime.timedelta(hours=1)
    trainer.fit(Classifier())
    assert (trainer.global_step, len(trainer.callbacks)) == (0, 1)
    plain = make_trainer()
    with snapshot.override(plain, max_time={"seconds": 0}):
        plain.fit(Classifier())
    assert (plain.global_step, plain.callbacks) == (0, [])


def test_lists_change_in_place():
    trainer = trainer_with()
    callbacks, loggers = trainer.callbacks, trainer.loggers
    checkpoint, timer, logger = pl.callbacks.ModelCheckpoint(), pl.callbacks.Timer(), pl.loggers.CSVLogger(".")
    trainer.callbacks += [checkpoint, timer]
    trainer.loggers = logger
    assert (callbacks, loggers) == ([timer, checkpoint], [logger])
    trainer.logger = None
    assert trainer.loggers is loggers == []


def test_a_limit_assigned_inside_a_fit_takes_effect():
    class Shorten(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            trainer.limit_train_batches = 5 - trainer.current_epoch

    trainer_with(Shorten()).fit(Classifier())
    assert [len(sizes(epoch=epoch)) for epoch in range(3)] == [5, 4, 3]
    assert len(sizes("val", epoch=2)) == 2


def test_a_second_fit_goes_on_counting_with_new_optimizers():
    model, trainer = Classifier(), trainer_with(max_epochs=1)
    trainer.fit(model)
    trainer.max_epochs += 2
    trainer.fit(model)
    assert (trainer.global_step, trainer.optimizers[0].state[model.head[1].bias]["step"]) == (15, 10)


class OwnGenerator(Classifier):
    def train_dataloader(self):
        return DataLoader(self.train_set, 8, shuffle=True, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("cls", [Classifier, OwnGenerator, SCHEDULES["plateau"]])
@pytest.mark.parametrize(("limit", "short", "long"), [("max_epochs", 1, 3), ("max_steps", 4, 8), ("max_steps", 3, 8)])
def test_keep_optimizers_equals_the_longer_run(cls, limit, short, long):
    flags = {"max_epochs": None, "accumulate_grad_batches": 2}
    model, trainer = seeded(cls, noise=0.1), trainer_with(**flags | {limit: long})
    trainer.fit(model)
    longer = outcome(trainer, model)

    model, trainer = seeded(cls, noise=0.1), trainer_with(**flags | {limit: short})
    trainer.fit(model)
    optimizer = trainer.optimizers[0]
    setattr(trainer, limit, long)
    trainer.fit(model, keep_optimizers=True)
    assert outcome(trainer, model) == longer
    assert trainer.optimizers[0] is optimizer


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_run_that_goes_on_after_its_end_ends_once_more(from_snapshot):
    ends, snapshots = [], []

    def on_train_end(trainer, module):
        snapshots.append(snapshot.capture(trainer))

    model = Classifier()
    model.on_train_end = lambda: ends.append(model.current_epoch)
    trainer = trainer_with(pl.callbacks.LambdaCallback(on_train_end=on_train_end), max_epochs=1)
    trainer.fit(model)
    if from_snapshot:
        snapshot.restore(snapshots[0], trainer)
    trainer.max_epochs = 2
    trainer.fit(model, keep_optimizers=not from_snapshot)
    assert ends == [1, 2]


class Splits(pl.LightningDataModule):
    def setup(self, stage):
        self.train_set, self.val_set = torch.utils.data.random_split(Blobs(48), [32, 16])

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=8)


def test_keep_optimizers_after_a_restore_into_new_objects_keeps_the_split():
    model, trainer = seeded(), trainer_with(max_epochs=2)
    trainer.fit(model, Splits())
    longer = outcome(trainer, model)
    model, trainer = seeded(), trainer_with(max_epochs=1)
    trainer.fit(model, Splits())
    saved = snapshot.capture(trainer)
    model, data, trainer = Classifier(), Splits(), trainer_with(max_epochs=2)
    snapshot.restore(saved, trainer, model, datamodule=data)
    trainer.fit(model, data, keep_optimizers=True)
    assert outcome(trainer, model) == longer


def train_on(trainer, *arguments):
    trainer.max_epochs += 1
    trainer.fit(*arguments, keep_optimizers=True)


def test_the_time_limit_holds_for_both_fits_together(monkeypatch):
    trainer, model = trainer_with(max_epochs=1, max_time={"seconds": 8}), Classifier()
    clock = types.SimpleNamespace(monotonic=lambda: float(trainer.global_step))
    monkeypatch.setattr("pytorch_lightning.callbacks.timer.time", clock)
    trainer.fit(model)
    trainer.max_epochs = 9
    train_on(trainer, model)
    assert trainer.global_step == 8
    train_on(trainer, model)
    assert trainer.global_step == 8


def test_new_callbacks_leave_the_time_limit():
    trainer = trainer_with(max_time={"seconds": 8})
    with snapshot.override(trainer, callbacks=[]):
        assert trainer.max_time.seconds == 8
    trainer.callbacks = []
    assert trainer.max_time.seconds == 8


def test_a_callback_that_is_added_between_the_fits_sets_up_and_starts():
    class Watches(pl.Callback):
        def setup(self, *_, **__):
            self.passes = 0

        def on_train_start(self, trainer, model):
            model.head.register_forward_hook(self.count)

        def count(self, head, *_):
            self.passes += head.training

    trainer, model = trainer_with(max_epochs=1), Classifier()
    trainer.fit(model)
    trainer.callbacks.append(watches := Watches())
    train_on(trainer, model)
    train_on(trainer, model)
    assert watches.passes == 10


def test_a_data_set_of_the_same_length_that_the_script_has_put_in_is_used():
    trainer, model = trainer_with(max_epochs=1), Classifier()
    trainer.fit(model)
    model.train_set = other = Blobs(len(model.train_set), seed=5)
    train_on(trainer, model)
    assert trainer.train_dataloader.dataset is other


def test_a_fit_does_not_go_on_with_the_data_that_a_test_has_left():
    class OneAttribute(Classifier):
        def setup(self, stage):
            self.train_set = Blobs(40 if stage == "fit" else 16)

        test_dataloader = Classifier.train_dataloader

    trainer, model = trainer_with(max_epochs=1), OneAttribute()
    trainer.fit(model)
    trainer.test(model, verbose=False)
    with pytest.raises(snapshot.UsageError, match="an attribute of its own"):
        train_on(trainer, model)


def test_keep_optimizers_with_a_new_datamodule():
    model, data, trainer = Classifier(), Splits(), trainer_with(max_epochs=1)
    trainer.fit(model)
    trainer.max_epochs += 1
    trainer.fit(model, data, keep_optimizers=True)
    assert trainer.train_dataloader.dataset is data.train_set
    assert sizes(epoch=1) == [8] * 4


def test_keep_optimizers_takes_new_data_and_a_tuned_rate():
    model, trainer = Classifier(), trainer_with(max_epochs=1)
    trainer.fit(model)
    model.hparams.batch_size = 20
    rate = trainer.tune(model, lr_find_kwargs=SHORT)["lr_find"].suggestion()
    trainer.max_epochs += 1
    trainer.fit(model, keep_optimizers=True)
    trainer.max_epochs += 1
    trainer.fit(model, DataLoader(Blobs(), 10), keep_optimizers=True)
    assert (sizes(epoch=1), sizes(epoch=2)) == ([20] * 2, [10] * 4)
    assert trainer.optimizers[0].param_groups[0]["lr"] == rate
    assert trainer.optimizers[0].state[model.head[1].bias]["step"] == 11
    with pytest.raises(snapshot.UsageError, match="another model"):
        trainer.fit(Classifier(), keep_optimizers=True)


def test_the_trainers_own_tuner_holds_what_it_and_tune_found():
    trainer, model = make_trainer(cls=facades.Trainer), seeded(limit=20)
    found = trainer.tune(model, scale_batch_size_kwargs={}, lr_find_kwargs=SHORT)
    assert trainer.tuner.results["lr_find"] is found["lr_find"]
    assert trainer.tuner.results["scale_batch_size"].suggestion() == 16
    again = trainer.tuner.lr_find(model, **SHORT)
    assert trainer.tuner.results["lr_find"] is again
    assert make_trainer(cls=facades.Trainer).tuner.results == facades.Tuner(trainer).results == {}
