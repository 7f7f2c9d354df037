import pytest
import pytorch_lightning as pl

import snapshot
from tests import kit


@pytest.mark.parametrize(
    "settings",
    [
        {"max_steps": 4},
        {"max_epochs": 1, "accumulate_grad_batches": 2},
        {"limit_train_batches": 0.5, "limit_val_batches": 1, "num_sanity_val_steps": -1},
        {"val_check_interval": 3, "check_val_every_n_epoch": None},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"reload_dataloaders_every_n_epochs": 1, "min_epochs": 1},
    ],
)
def test_an_override_equals_the_constructors_argument_and_ends_with_its_block(settings):
    def run(trainer):
        trainer.fit(model := kit.seeded())
        return kit.outcome(trainer, model)

    trainer = kit.make_trainer()
    before = {name: getattr(trainer, name) for name in settings}
    with snapshot.override(trainer, **settings):
        assert run(trainer) == run(kit.make_trainer(**settings))
    assert {name: getattr(trainer, name) for name in settings} == before


def test_lists_change_in_place_and_come_back_after_an_error():
    class Model(kit.Classifier):
        def configure_callbacks(self):
            return pl.callbacks.Timer()

    stop, logger = pl.callbacks.EarlyStopping("val_loss"), pl.loggers.CSVLogger("logs")
    trainer = kit.make_trainer(stop, logger=logger)
    callbacks, loggers = trainer.callbacks, trainer.loggers
    with pytest.raises(ZeroDivisionError), snapshot.override(trainer, callbacks=[], loggers=[], max_steps=1):
        assert (callbacks, loggers, trainer.logger) == ([], [], None)
        trainer.fit(Model())
        raise ZeroDivisionError
    assert trainer.callbacks is callbacks and trainer.loggers is loggers
    assert (callbacks, loggers) == ([stop], [logger])


def test_overrides_nest_and_what_fit_settles_does_not_outlive_them():
    trainer = kit.make_trainer(max_epochs=None)
    with snapshot.override(trainer, max_steps=5):
        with snapshot.override(trainer, max_steps=1):
            trainer.fit(kit.Classifier())
        assert (trainer.global_step, trainer.max_steps) == (1, 5)
    assert (trainer.max_steps, trainer.max_epochs) == (-1, None)


def test_a_limit_applies_to_a_trainer_that_has_run():
    trainer, model = kit.make_trainer(max_epochs=1), kit.Classifier()
    trainer.fit(model)
    with snapshot.override(trainer, max_epochs=2, limit_train_batches=2, limit_val_batches=1):
        trainer.fit(model)
    with snapshot.override(trainer, max_epochs=3):
        trainer.fit(model)
    assert [len(kit.sizes(epoch=epoch)) for epoch in range(3)] == [5, 2, 5]


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"devices": 2}, "Make a new Trainer"),
        ({"max_step": 2}, "Did you mean `max_steps`"),
        ({"max_steps": -2}, "max_steps=-2"),
        ({"limit_val_batches": 1.5}, "limit_val_batches=1.5"),
        ({"gradient_clip_algorithm": "x"}, "'norm'"),
        ({"callbacks": [3]}, "not a Callback"),
        ({"val_check_interval": 0.5, "check_val_every_n_epoch": None}, "number of batches"),
    ],
)
def test_a_bad_setting_is_refused_and_none_changes(settings, fault):
    trainer = kit.make_trainer()
    with pytest.raises(snapshot.UsageError, match=fault), snapshot.override(trainer, max_epochs=9, **settings):
        pass
    assert trainer.max_epochs == 3
