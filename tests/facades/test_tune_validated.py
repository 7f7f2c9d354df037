"""A bare `tune()` goes by the run's own judge, length and schedule, and keeps to its budget."""

import logging

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn, optim
from torch.utils.data import DataLoader

import facades
import finders
import snapshot
from tests import kit
from tests.finders.helpers import unchanged, variant
from tests.kit import Blobs, Classifier, make_trainer, no_steps, seeded

pytestmark = pytest.mark.slow


class Scored(Classifier):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.hits += (self(batch[0]).argmax(1) == batch[1]).tolist()

    def on_validation_epoch_start(self):
        self.hits = []

    def on_validation_epoch_end(self):
        self.log("val_acc", sum(self.hits) / len(self.hits))

    def on_train_epoch_end(self):
        self.log("late", self.trainer.callback_metrics["val_loss"])

    def on_train_end(self):
        assert not finders.in_trial()


def tuned(*callbacks, model=None, flags=None, **arguments):
    flags = {"max_epochs": 4, "enable_checkpointing": True} | (flags or {})
    model = model or seeded(Scored, rows=256, lr=1e-4)
    return facades.tune(make_trainer(*callbacks, **flags), model, **arguments)["lr_find"]


def cost():
    return sum(kit.sizes(trial=True)) + sum(kit.sizes("val", trial=True)) / 3


@pytest.mark.parametrize(
    ("callbacks", "arguments", "judge"),
    [
        (lambda: [], {}, "val_loss"),
        (lambda: [], {"monitor": "val_acc"}, "val_acc"),
        (lambda: [EarlyStopping("val_loss")], {}, "val_loss"),
        (lambda: [EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_acc", mode="max")], {}, "val_acc"),
        (lambda: [ModelCheckpoint(monitor="step", mode="max"), EarlyStopping("val_acc", mode="max")], {}, "val_acc"),
        (lambda: [EarlyStopping("val_loss")], {"monitor": "val_acc", "maximize": True}, "val_acc"),
        (lambda: [EarlyStopping("val_acc", mode="max")], {"monitor": "val_acc"}, "val_acc"),
        (lambda: [EarlyStopping("train_loss_epoch")], {}, "train_loss_epoch"),
        (lambda: [ModelCheckpoint(monitor="late")], {}, "late"),
    ],
)
def test_the_judge(callbacks, arguments, judge):
    result = tuned(*callbacks(), **arguments)
    assert result.monitor == judge
    assert result.suggestion() > 1e-3
    assert f"In whole runs: {judge} " in result.reason and "with yours" in result.reason


@pytest.mark.parametrize("keeps_best", [False, True])
def test_the_best_or_the_last_value_counts_as_in_the_run(keeps_best):
    callbacks = [ModelCheckpoint(monitor="val_loss")] if keeps_best else []
    trials = tuned(*callbacks, model=seeded(rows=64, lr=0.3), flags={"max_epochs": 12}).quality_trials
    curves = [(each.loss, [value for _, value in each.curve]) for each in trials]
    assert any(min(values) < values[-1] for _, values in curves)
    assert all(loss == (min(values) if keeps_best else values[-1]) for loss, values in curves)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 0}, "budget=0 cannot"),
        ({"budget": "2"}, "budget='2' cannot"),
        ({"monitor": 3}, "monitor=3 cannot"),
        ({"maximize": "max"}, "maximize='max' cannot"),
        ({"budget": 1, "lr_find_kwargs": {}}, "budget=1.0 is for searches by shortened runs"),
        ({"monitor": "val_loss", "scale_batch_size_kwargs": {}}, "No search of this call goes by monitor"),
    ],
)
def test_bad_arguments(arguments, message):
    with no_steps(), pytest.raises(snapshot.UsageError, match=message):
        tuned(model=Classifier(), **arguments)


def test_a_misspelt_monitor_is_refused_before_the_trials():
    trainer, model = make_trainer(max_epochs=100), seeded()
    with unchanged(trainer, model), pytest.raises(snapshot.UsageError, match="Did you mean `val_loss`"):
        facades.tune(trainer, model, monitor="val_los")
    assert len(kit.steps(trial=True)) <= 10


def test_lr_find_has_whole_runs_decide_only_if_they_fit_its_scale():
    short, long = (tuned(lr_find_kwargs={"num_training": scale}) for scale in (8, 40))
    assert (short.verified, short.monitor, long.verified, long.monitor) == (False, None, True, "val_loss")
    assert "It is an estimate, and may do worse than yours, as two whole runs take more than 25 times" in short.reason


def test_a_trainer_that_has_finished_is_told_why_no_whole_run_decides():
    trainer, model = make_trainer(max_epochs=1), seeded()
    trainer.fit(model)
    result = facades.tune(trainer, model)["lr_find"]
    assert not result.verified
    assert "as this Trainer has reached its limit" in result.reason


def test_a_hook_that_writes_over_every_rate_is_suspected():
    class Overwrites(Classifier):
        def on_train_batch_start(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 1e-4

    result = facades.tune(make_trainer(max_epochs=10), seeded(Overwrites, lr=1e-4))["lr_find"]
    assert result.suggestion() == 1e-4 and "the very same run. A hook of yours" in result.reason


def test_a_cap_that_is_never_reached_changes_nothing():
    def answer(cap):
        result = tuned(EarlyStopping("val_loss", patience=2), model=seeded(rows=64, lr=0.03), flags={"max_epochs": cap})
        return result.suggestion(), result.quality_trials

    first, *others = map(answer, (200, 999, 1000, -1))
    assert others == [first] * 3
    assert max(trial.size for trial in first[1]) <= 32


def test_good_values_stay_and_the_answer_says_so():
    model = seeded(rows=1024, lr=0.0128, batch_size=12, limit=12)
    result = tuned(model=model, monitor="val_loss")
    assert (model.hparams.lr, model.hparams.batch_size) == (0.0128, 12)
    assert result.reason.startswith("Yours are as good as any tried: val_loss")


@pytest.mark.parametrize("budget", [0.3, 1, 4, None])
def test_the_budget_is_kept_and_used(budget):
    tuned(model=seeded(rows=512, lr=1e-3), monitor="val_loss", budget=budget)
    assert 0.5 * (budget or 4) < cost() / (4 * (512 + 16 / 3)) <= (budget or 4)


def test_a_budget_that_allows_no_trial_changes_nothing():
    model = seeded(rows=512)
    result = tuned(model=model, budget=0.01)
    assert (model.hparams.lr, model.hparams.batch_size, result.tried) == (0.01, 8, False)
    assert "ended before rates could be compared" in result.reason and len(kit.steps(trial=True)) <= 10


def test_a_run_of_100_000_steps_plans_for_a_tenth(caplog, monkeypatch):
    class Ends(Classifier):
        def training_step(self, batch, batch_idx):
            if len(kit.JOURNAL) > 50:
                raise KeyboardInterrupt
            return super().training_step(batch, batch_idx)

    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    with pytest.raises(KeyboardInterrupt):
        tuned(model=seeded(Ends), flags={"max_epochs": -1, "max_steps": 100_000})
    assert "A run is 100,000 steps" in caplog.text and "at most 0.1 runs" in caplog.text


class LearnsByHeart(Classifier):
    def __init__(self, lr):
        super().__init__(lr, rows=128)
        self.backbone, self.head = torch.nn.Sequential(torch.nn.Linear(5, 96), torch.nn.ReLU()), torch.nn.Linear(96, 3)
        self.train_set.y[::3] = torch.randint(3, (43,))
        self.val_set = kit.Blobs(64, seed=1)
        self.val_set.y[::3] = torch.randint(3, (22,))


def kept_by_a_long_run(lr, *callbacks, tunes, keeps_best=False):
    model, saver = seeded(LearnsByHeart, lr), ModelCheckpoint("saved", monitor="val_loss" if keeps_best else None)
    trainer = make_trainer(saver, *callbacks, max_epochs=60, enable_checkpointing=True)
    result = tunes and facades.tune(trainer, model, budget=0.6, max_batch_size=8)["lr_find"]
    trainer.fit(model)
    return float(saver.best_model_score if keeps_best else trainer.callback_metrics["val_loss"]), result


@pytest.mark.parametrize(("lr", "outcome"), [(1e-5, "it is lowered"), (5e-4, "yours stay")])
def test_a_part_of_a_long_run_vouches_for_no_more_than_it_has_seen(lr, outcome):
    loss, result = kept_by_a_long_run(lr, tunes=True)
    assert loss <= kept_by_a_long_run(lr, tunes=False)[0] and outcome in result.reason
    assert lr <= result.suggestion() < max(each.rate for each in result.quality_trials) / 5
    low, high = result.plot().axes[1].get_ylim()
    assert all(low < each.loss < high for each in result.quality_trials)


def test_early_stopping_alone_keeps_the_last_epoch_too():
    _, result = kept_by_a_long_run(5e-4, EarlyStopping("val_loss", patience=30), tunes=True)
    assert result.suggestion() == 5e-4 and "may overfit" in result.reason


def test_a_long_run_that_keeps_its_best_epoch_gets_the_rate_that_won():
    _, result = kept_by_a_long_run(1e-5, tunes=True, keeps_best=True)
    assert result.suggestion() == max(each.rate for each in result.quality_trials)


def fitted_after_lr_find(lr, *callbacks, **flags):
    model, trainer = seeded(LearnsByHeart, lr), make_trainer(*callbacks, max_epochs=60, **flags)
    result = facades.Tuner(trainer).lr_find(model, num_training=30)
    trainer.fit(model)
    return float(trainer.callback_metrics.get("val_loss", "nan")), result


@pytest.mark.parametrize(("lr", "outcome"), [(1e-5, "it is lowered"), (1e-3, "yours stay")])
def test_lr_find_allows_for_a_long_run_that_may_overfit(lr, outcome):
    loss, result = fitted_after_lr_find(lr)
    assert outcome in result.reason and not result.verified and result.usable[0] == result.suggestion()
    assert loss <= kept_by_a_long_run(lr, tunes=False)[0]


def test_lr_find_lowers_nothing_where_the_best_epoch_is_kept_or_none_is_scored():
    _, held = fitted_after_lr_find(1e-5)
    _, best = fitted_after_lr_find(1e-5, ModelCheckpoint("saved", monitor="val_loss"), enable_checkpointing=True)
    _, unscored = fitted_after_lr_find(1e-5, limit_val_batches=0)
    assert best.suggestion() == unscored.suggestion() == pytest.approx(10 * held.suggestion(), rel=0.01)


def test_a_trial_validates_on_all_the_data_in_order():
    class Keeps(Scored):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.labels = (self.labels if batch_idx else []) + batch[1].tolist()

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                passes.append(self.labels)

    passes, model = [], seeded(Keeps, rows=256, batch_size=16)
    model.val_set = Blobs(700, seed=1)
    tuned(model=model)
    assert len(passes) > 8 and all(each == model.val_set.y.tolist() for each in passes)


@pytest.mark.parametrize("monitor", [None, "val_loss"])
@pytest.mark.parametrize("rate", [1e-8, 3.0, 300.0])
def test_a_rate_that_is_far_off_is_left_behind(rate, monitor):
    assert 3e-3 < tuned(model=seeded(rows=512, lr=rate), monitor=monitor).suggestion() < 0.3


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_epoch_start"])
def test_a_schedule_that_is_stepped_by_hand_each_epoch_plays_once(hook):
    class Manual(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        def training_step(self, batch, batch_idx):
            rate = self.optimizers().param_groups[0]["lr"]
            seen.append(rate / self.hparams.lr * 2 ** (self.current_epoch + (hook == "on_train_epoch_start")))
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    seen = []
    setattr(Manual, hook, lambda self: self.lr_schedulers().step())
    model = seeded(Manual, rows=256)
    model.automatic_optimization = False
    trials = tuned(model=model).quality_trials
    assert seen[-trials[-1].steps :] == pytest.approx([1] * trials[-1].steps)


def test_a_loss_that_is_a_sum_gets_the_size_of_a_mean():
    def size(**methods):
        model = variant(**methods)
        model.train_set, model.hparams.batch_size = Blobs(1024), 4
        tuned(model=model, flags={"limit_val_batches": 0})
        return model.hparams.batch_size

    assert size(loss=lambda self, stage, batch: Classifier.loss(self, stage, batch) * len(batch[0])) == size() > 4


def test_a_last_batch_of_one_is_avoided_under_batch_norm():
    model = seeded(rows=1025, batch_size=5)
    model.head[0] = nn.BatchNorm1d(8)
    trials = finders.scale_batch_size(make_trainer(max_epochs=4), model, mode="efficient").quality_trials
    assert max(each.size for each in trials) > 5
    assert all(1025 % each.size != 1 for each in trials)


def test_an_optimizer_that_is_handed_out_gets_the_rate_too():
    model = variant(configure_optimizers=lambda self: self.optimizer)
    model.optimizer, model.train_set = optim.Adam(model.parameters(), 1e-4), Blobs(256)
    result = tuned(model=model)
    assert result.quality_trials[0].rate == 1e-4
    assert model.optimizer.param_groups[0]["lr"] == result.suggestion() > 1e-3


@pytest.mark.parametrize("door", ["tune", "lr_find"])
def test_lbfgs_keeps_a_rate_that_works(door):
    def final_loss(tunes):
        model = variant(configure_optimizers=lambda self: optim.LBFGS(self.parameters(), self.hparams.lr, max_iter=4))
        model.head[0].p, model.hparams.lr, model.hparams.batch_size = 0.0, 0.5, 40
        trainer = make_trainer(max_epochs=10)
        if tunes:
            facades.tune(trainer, model) if door == "tune" else facades.Tuner(trainer).lr_find(model)
        trainer.fit(model)
        return kit.steps()[-1][5]

    assert final_loss(True) < final_loss(False) + 0.05


def test_a_loss_that_is_never_finite_has_no_answer():
    model = variant(loss=lambda self, stage, batch: Classifier.loss(self, stage, batch) * torch.nan)
    with pytest.raises(finders.SearchError, match="not finite"):
        tuned(model=model)


def test_a_stream_without_a_length_is_counted():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Blobs(512).__getitem__, range(512))

    model = variant(train_dataloader=lambda self: DataLoader(Stream(), self.hparams.batch_size))
    result = finders.scale_batch_size(make_trainer(max_epochs=2), model, mode="efficient")
    assert result.planned_steps == 2 * 512 / result.suggestion()
    assert result.quality_trials[0].steps == round(128 * result.quality_trials[0].share)


def test_a_model_that_gives_its_own_callbacks_is_judged_by_them():
    model = variant(configure_callbacks=lambda self: [pl.callbacks.EarlyStopping("val_loss")])
    assert tuned(model=model).monitor == "val_loss"


def test_with_no_budget_to_check_it_a_merely_cautious_rate_is_not_applied():
    class LearnsNothing(Classifier):
        """Any step harms it."""

        def training_step(self, batch, batch_idx):
            bias = self.head[1].bias
            moved = sum((each - first).square().sum() for each, first in zip(self.parameters(), start, strict=True))
            return batch[0].mean() + moved + (bias - bias.detach()).sum()

    model = seeded(LearnsNothing, lr=1e-3, rows=256)
    start = [each.detach().clone() for each in model.parameters()]
    found = facades.tune(make_trainer(max_epochs=2), model, budget=1)["lr_find"]
    assert found.suggestion() == 1e-3 and "no clear and lasting fall" in found.reason
    assert found.usable[0] <= 1e-3 <= found.usable[1]
