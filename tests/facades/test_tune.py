"""A bare `tune()`: a size that trains well, a cost that fits the run, and a way to stop."""

import datetime
import itertools
import logging
import re
import time

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import facades
import finders
import snapshot
from tests.finders.helpers import unchanged
from tests.kit import Classifier, make_trainer, no_steps, outcome, seeded, sizes

pytestmark = pytest.mark.slow

ROWS = 2048


class Slow(Classifier):
    """Its steps take time on a clock of the test's own, and one of them may be interrupted."""

    clock, interrupted = [0.0], None

    def training_step(self, batch, batch_idx):
        Slow.clock[0] += 1
        if finders.in_trial() and len(sizes(trial=True)) == self.interrupted:
            raise KeyboardInterrupt
        return super().training_step(batch, batch_idx)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: Slow.clock[0])
    monkeypatch.setattr(time, "perf_counter", lambda: Slow.clock[0])
    return Slow.clock


def efficient(model, **flags):
    return finders.scale_batch_size(make_trainer(**flags), model, mode="efficient")


def test_the_run_is_better_for_it_and_is_the_run_with_those_values_by_hand():
    model, trainer = seeded(lr=1e-6, batch_size=2, rows=512), make_trainer(max_epochs=6)
    found = facades.tune(trainer, model)
    size, rate = found["scale_batch_size"], found["lr_find"].suggestion()
    assert 8 <= size <= 256
    assert found["lr_find"].verified
    assert sum(sizes(trial=True)) < 4 * 6 * 512
    assert size in {trial.size for trial in found["lr_find"].quality_trials}
    trainer.fit(model)
    tuned = outcome(trainer, model)
    assert tuned["metrics"]["val_loss"] < 0.35  # untuned, it stays above 1
    by_hand, trainer = seeded(lr=rate, batch_size=size, rows=512), make_trainer(max_epochs=6)
    trainer.fit(by_hand)
    assert tuned == outcome(trainer, by_hand)


def test_memory_bounds_the_size_and_the_users_own_too():
    for own in (8, 100):
        model = seeded(rows=512, limit=10, batch_size=own)
        model.head[0].p = 0.0
        result = efficient(model, max_epochs=4)
        assert (result.suggestion(), result.limited_by, result.planned_steps) == (8, "memory", 256)


@pytest.mark.parametrize(
    ("flags", "samples"),
    [({"accumulate_grad_batches": 2}, ROWS / 2), ({"limit_train_batches": 0.25}, ROWS / 4)],
)
def test_the_planned_run_counts(flags, samples):
    result = efficient(seeded(rows=ROWS), max_epochs=2, **flags)
    assert result.planned_steps == 2 * samples / result.suggestion() >= 16


def test_a_run_of_fixed_steps_keeps_them():
    result = efficient(seeded(rows=ROWS), max_epochs=-1, max_steps=1000)
    assert result.planned_steps == 1000
    assert (result.suggestion(), result.quality_trials) == (8, ())
    assert "would not change the number of steps" in result.reason


@pytest.mark.parametrize("mode", ["power", "efficient"])
def test_planned_steps_count_a_short_last_batch_and_take_1000_epochs_as_they_are(mode):
    for epochs in (999, 1000):
        model = seeded(rows=33, batch_size=32)
        result = facades.tune(
            trainer := make_trainer(max_epochs=epochs),
            model,
            scale_batch_size_kwargs={"mode": mode, "max_val": 32},
            budget=0.02 if mode == "efficient" else None,
        )
        assert result == {"scale_batch_size": 32}
        assert facades.tuner.TrainersOwnTuner(trainer).results["scale_batch_size"].planned_steps == 2 * epochs


def test_with_no_time_to_measure_anything_both_values_stay():
    model = seeded(rows=ROWS, batch_size=64, lr=0.03)
    facades.tune(make_trainer(), model, time_limit=1e-6)
    assert (model.hparams.batch_size, model.hparams.lr) == (64, 0.03)
    assert 64 in sizes(trial=True)


def test_a_run_of_fixed_time_is_counted_by_the_measured_speed(clock):
    assert efficient(seeded(Slow, rows=256), max_epochs=-1, max_time={"seconds": 300}).planned_steps == 300
    trainer = make_trainer(max_epochs=-1, max_time={"seconds": 100}, limit_val_batches=0)
    assert finders.lr_find(trainer, seeded(Slow)).steps < finders.lr_find(make_trainer(max_epochs=400), seeded()).steps


def test_a_trainer_that_has_finished_a_fit_can_tune_for_the_next():
    model, trainer = seeded(rows=512, limit=10), make_trainer(cls=facades.Trainer, max_epochs=1)
    trainer.fit(model)
    trainer.max_epochs += 2
    size = trainer.tune(model)["scale_batch_size"]
    assert trainer.tuner.results["scale_batch_size"].planned_steps == 2 * 512 / size
    trainer.fit(model)
    assert set(sizes(epoch=2)) == {size}


def test_a_loader_that_is_passed_in_and_a_stage_that_does_not_train():
    model = seeded(rows=512)
    result = finders.scale_batch_size(make_trainer(), model, model.train_dataloader(), mode="efficient")
    assert result.suggestion() < 512
    assert facades.tune(make_trainer(), seeded(limit=10), method="test") == {"scale_batch_size": 8}


def test_lightnings_modes_warn_when_few_steps_are_left(recwarn):
    assert finders.scale_batch_size(make_trainer(max_epochs=100), seeded(rows=256)).suggestion() == 256
    assert finders.scale_batch_size(make_trainer(max_epochs=-1, max_steps=5), seeded(rows=256)).suggestion() == 256
    assert not [each for each in recwarn if "efficient" in str(each.message)]
    with pytest.warns(UserWarning, match='only 5 optimizer steps.*mode="efficient"'):
        assert facades.Tuner(make_trainer(max_epochs=5)).scale_batch_size(seeded(rows=256)) == 256


@pytest.mark.parametrize(("asked", "other"), [("lr_find", "scale_batch_size"), ("scale_batch_size", "lr_find")])
def test_one_finder_alone_says_how_to_get_both(asked, other, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    facades.tune(make_trainer(), seeded(), **{f"{asked}_kwargs": {}})
    assert f"For more, add `{other}_kwargs=" in caplog.text


@pytest.mark.parametrize("limit", [1, 12, 60, 120])
def test_a_time_limit_is_for_the_whole_call_and_is_used_up(limit, clock):
    model, began = seeded(Slow, rows=ROWS, lr=1e-3), clock[0]
    trainer = make_trainer(ModelCheckpoint(monitor="val_loss"), max_epochs=20, enable_checkpointing=True)
    found = facades.tune(trainer, model, time_limit=limit)
    assert limit <= clock[0] - began <= max(limit + 1, 9)  # the model's own size is always tried for memory
    assert found["scale_batch_size"] == model.hparams.batch_size <= max(sizes(trial=True))
    assert found["lr_find"].suggestion() == model.hparams.lr
    assert (model.hparams.lr > 1e-3) == (limit >= 60)
    assert found["lr_find"].cut_short
    assert "cut short" in str(found["lr_find"])


@pytest.mark.parametrize(("lr", "outcome"), [(1e-3, "yours stay"), (1e-6, "it is lowered")])
def test_less_evidence_gives_no_bolder_rate_to_a_run_that_keeps_its_last_epoch(lr, outcome, clock):
    result = facades.tune(make_trainer(max_epochs=20), seeded(Slow, rows=ROWS, lr=lr), time_limit=120)["lr_find"]
    assert result.cut_short and outcome in result.reason
    assert result.suggestion() == lr if lr == 1e-3 else lr < result.suggestion() < 1e-3


def test_a_search_that_is_cut_short_does_not_lower_a_size_that_works(clock):
    model = seeded(Slow, rows=ROWS, batch_size=1000)
    facades.tune(make_trainer(), model, scale_batch_size_kwargs={}, time_limit=4)
    assert model.hparams.batch_size == 1000 in sizes(trial=True)


def test_a_long_search_says_what_it_will_cost_and_logs_a_line_now_and_then(clock, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    began = clock[0]
    facades.tune(make_trainer(max_epochs=4), seeded(Slow, rows=512))
    first, *others = dict.fromkeys(each.message for each in caplog.records if "written to" not in each.message)
    assert re.match(
        r"Tuning by val_loss, where lower is better. A run is 256 steps, and this costs at most 4 runs", first
    )
    assert len(others) == (clock[0] - began) // 30 > 3
    assert re.match(r"Finding the batch size and the rate: \d+%, trials, rate [\d.e-]+, \d+:\d\d left", others[1])


@pytest.mark.parametrize("mode", ["power", "binsearch", "throughput", "efficient"])
def test_a_size_that_was_cut_short_has_run(mode, clock):
    result = finders.scale_batch_size(make_trainer(), seeded(Slow, rows=ROWS, limit=900), mode=mode, time_limit=5)
    assert (result.cut_short, result.limited_by) == (True, "time")
    assert result.suggestion() <= max(trial.size for trial in result.trials if trial.fits)


@pytest.mark.parametrize(
    "limit", [45, 45.0, "45", "00:00:00:45", "00:00:45", {"seconds": 45}, datetime.timedelta(0, 45)]
)
def test_the_forms_of_a_time_limit(limit, clock):
    result = finders.lr_find(make_trainer(max_epochs=400), seeded(Slow), time_limit=limit)
    assert (result.steps, result.cut_short, result.confident) == (45, True, False)


def test_a_rule_reads_the_part_of_a_sweep_that_there_was_time_for(clock):
    result = finders.lr_find(make_trainer(), seeded(Slow), rule="minimum", time_limit=80)
    assert (len(result.results["lr"]), result.cut_short, result.rule) == (80, True, "minimum")


def test_a_limit_that_is_not_reached_changes_nothing():
    assert finders.lr_find(make_trainer(), seeded(), time_limit=600) == finders.lr_find(make_trainer(), seeded())


@pytest.mark.parametrize("limit", [0, -1, True, "soon", "1:30", {"fortnights": 1}, float("nan"), [3]])
def test_a_bad_time_limit_is_refused(limit):
    with no_steps(), pytest.raises(snapshot.UsageError, match=r"time_limit=.*DD:HH:MM:SS"):
        facades.tune(make_trainer(), seeded(), time_limit=limit)


def test_ctrl_c_prints_the_best_so_far_and_applies_nothing(capsys):
    model, trainer = seeded(Slow, rows=256), make_trainer()
    model.interrupted = 40
    with unchanged(trainer, model), pytest.raises(KeyboardInterrupt):
        facades.tune(trainer, model)
    assert re.search("The best so far: Batch size 8.* Learning rate", capsys.readouterr().out)


def test_a_size_that_is_applied_without_a_rate_is_judged_at_the_users_rate():
    tuner = facades.Tuner(make_trainer(max_epochs=4))
    tuner.scale_batch_size(model := seeded(rows=1024, batch_size=4), mode="efficient")
    result = tuner.results["scale_batch_size"]
    assert {each.rate for each in result.quality_trials} == {result.learning_rate} == {model.hparams.lr} == {0.01}


def test_the_callback_takes_the_mode_in_mid_run():
    class Untouched(pl.Callback):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1 and not finders.in_trial():
                with unchanged(trainer, model):
                    finders.scale_batch_size(trainer, model, mode="efficient")

    finder = facades.BatchSizeFinder(mode="efficient", epochs=[1])
    make_trainer(finder, Untouched()).fit(model := seeded(rows=512, lr=1e-3))
    assert len({trial.loss for trial in finder.result.quality_trials}) == len(finder.result.quality_trials) > 1
    assert finder.result.planned_steps == 2 * 512 // model.hparams.batch_size
    assert max(sizes(epoch=2)) == finder.optimal_batch_size
    assert torch.load(_saved(finder), weights_only=True) == finder.state_dict()


def _saved(callback):
    torch.save(callback.state_dict(), "state.pt")
    return "state.pt"


def test_a_size_that_must_be_a_multiple_is_tuned():
    class InFours(Classifier):
        def train_dataloader(self):
            assert self.hparams.batch_size % 4 == 0
            return super().train_dataloader()

    found = facades.tune(make_trainer(), seeded(InFours, batch_size=4, rows=ROWS))["scale_batch_size"]
    assert found > 4


def test_a_loader_around_a_loader_has_that_ones_size():
    class Around(torch.utils.data.DataLoader):
        def __iter__(self):
            return iter(self.dataset)

    class Wrapped(Classifier):
        def train_dataloader(self):
            return Around(torch.utils.data.DataLoader(self.train_set, 10))

    assert facades.tune(make_trainer(), Wrapped())["scale_batch_size"] == 10


def test_short_epochs_of_an_endless_generator_are_counted():
    class Epochs:
        def __init__(self, loader):
            self.batches = (batch for _ in itertools.count() for batch in loader)

        def __iter__(self):
            return itertools.islice(self.batches, 20)

    model = seeded()
    with pytest.warns(UserWarning, match="cannot be rewound"):
        facades.tune(make_trainer(), model, Epochs(model.train_dataloader()))
    assert 0 < len(sizes(trial=True)) <= 4 * 3 * 20
