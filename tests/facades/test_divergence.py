import collections
import math
import random
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import facades
import finders
import snapshot
from facades import AutoResume, DivergenceRecovery, LearningRateFinder
from snapshot.recovery.divergence import PATIENCE
from snapshot.recovery.forward_undo import LARGEST_STATISTIC
from snapshot.recovery.health import SUDDEN, History
from tests.benchmarks import divergence
from tests.distributed.ranks import ddp_trainer, on_ranks
from tests.kit import make_trainer, outcome, seeded

pytestmark = pytest.mark.slow

X = torch.randn(320, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :2].sum(1, keepdim=True)


class Regression(pl.LightningModule):
    def __init__(self, lr=0.05, poison=None, rows=(100,)):
        super().__init__()
        self.lr, self.targets = lr, Y.clone()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))
        self.targets[list(rows)] *= 1 if poison is None else poison

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def train_dataloader(self):
        return DataLoader(TensorDataset(X, self.targets), 16, shuffle=True)

    def error(self):
        return nn.functional.mse_loss(self.eval().net(X), Y).item()


class Manual(Regression):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def fitted(model, *more, flags=None, **options):
    recovery = DivergenceRecovery(**options)
    make_trainer(recovery, *more, **{"max_epochs": 8} | (flags or {})).fit(model)
    return recovery.events


@pytest.mark.parametrize("cls", [Regression, Manual])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e4])
def test_a_poisoned_batch_in_every_epoch_ends_in_a_good_model(cls, poison):
    model = seeded(cls, poison=poison)
    with pytest.warns(UserWarning, match="have gone back to step"):
        events = fitted(model, every_n_steps=50)
    assert len(events) == 8 and model.error() < 0.1


class SpeedsUp(Regression):
    """Its updates grow thirtyfold at step 24, and its loss is NaN at step 28."""

    def training_step(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = self.lr * (30 if self.global_step >= 24 else 1)
        return super().training_step(batch, batch_idx) * (math.nan if self.global_step == 28 else 1)


def test_one_bad_batch_costs_only_itself_while_the_updates_grow():
    with pytest.warns(UserWarning, match="have gone back to step"):
        events = fitted(seeded(SpeedsUp, lr=3e-4), every_n_steps=1)
    assert [(each.step, each.to_step) for each in events] == [(29, 28)]


def test_weights_that_grow_after_a_search_has_raised_the_rate_are_stored_as_they_are():
    class Grows(Regression):
        def __init__(self):
            super().__init__(lr=1e-5)
            self.targets *= 100

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    finder = LearningRateFinder(min_lr=0.3, max_lr=0.5, num_training_steps=8, epochs=[2])
    assert fitted(seeded(Grows), finder, AutoResume("runs", every_n_steps=5), flags={"max_epochs": 4}) == []


def test_a_search_with_no_answer_leaves_a_run_that_has_trained_to_go_on():
    class BadStart(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if finders.in_trial() else 1)

    with pytest.warns(UserWarning, match="keeps its rate, as the search in epoch 1 has no answer"):
        fitted(model := seeded(BadStart), LearningRateFinder(epochs=[1]))
    assert model.lr == 0.05 and model.error() < 0.1
    with pytest.raises(finders.SearchError):
        fitted(seeded(BadStart), LearningRateFinder())


def test_a_search_that_has_lost_the_device_ends_the_run():
    class Asserts(Regression):
        def on_train_batch_end(self, *_):
            if finders.in_trial():
                raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(finders.SearchError, match="device-side assert"):
        fitted(seeded(Asserts), LearningRateFinder(epochs=[1]))


class Centred(Regression):
    """Keeps a running mean of its targets, as DINO does of its outputs."""

    def __init__(self, way, poison=None, size=1, skips=False):
        super().__init__(poison=poison)
        self.way, self.skips = way, skips
        if way in ("tensor", "float"):
            self.centre = torch.zeros(1) if way == "tensor" else 0.0
        elif way == "parameter":
            self.centre = nn.Parameter(torch.zeros(size), requires_grad=False)
        else:
            self.register_buffer("centre", torch.zeros(size))

    def training_step(self, batch, batch_idx):
        loss = super().training_step((batch[0], batch[1] - torch.as_tensor(self.centre).mean()), batch_idx)
        new = 0.99 * self.centre + 0.01 * batch[1].mean().item()
        if self.way in ("in place", "parameter"):
            self.centre.data.copy_(new)
        else:
            self.centre = new
        return None if self.skips and not loss.isfinite() else loss


@pytest.mark.parametrize("way", ["in place", "rebound", "tensor", "float", "parameter"])
@pytest.mark.parametrize(("poison", "skips"), [(math.nan, False), (math.nan, True), (1e6, False)])
def test_a_bad_batch_is_taken_back_from_the_models_own_statistics(way, poison, skips):
    skips = skips and way != "float"  # a number may be NaN on purpose, as a record of the last loss is
    model = seeded(Centred, way, poison, skips=skips)
    with pytest.warns(UserWarning, match="have gone back to step"):
        events = fitted(model)
    assert abs(float(model.centre)) < 0.2 and model.error() < 0.1
    assert len(events) == 8 and all(each.step - each.to_step <= 1 for each in events)


def test_a_module_that_only_passes_on_batch_norms_flag_has_its_own_statistics_taken_back():
    model = seeded(Centred, "rebound", math.nan)
    model.track_running_stats = True
    with pytest.warns(UserWarning, match="have gone back to step"):
        assert len(fitted(model)) == 8
    assert abs(float(model.centre)) < 0.2


@pytest.mark.parametrize("skips", [False, True])
def test_a_statistic_too_large_to_copy_costs_a_rewind_at_once(skips):
    class Once(Centred):
        def on_train_epoch_end(self):
            self.targets.copy_(Y)

    model = seeded(Once, "in place", math.nan, size=LARGEST_STATISTIC, skips=skips)
    with pytest.warns(UserWarning, match="have gone back to step"):
        (event,) = fitted(model)
    assert event.step <= 20 and model.centre.isfinite().all() and model.error() < 0.1


def test_a_nan_that_no_look_finds_costs_a_rewind_even_in_short_epochs():
    class InAList(Regression):
        def training_step(self, batch, batch_idx):
            self.means[0] = 0.9 * self.means[0] + 0.1 * (math.nan if self.global_step == 30 else batch[1].mean())
            return super().training_step((batch[0], batch[1] - 0.1 * self.means[0]), batch_idx)

    model = seeded(InAList)
    model.means = [torch.zeros(())]
    with pytest.warns(UserWarning, match="have gone back to step"):
        fitted(model)
    assert model.means[0].isfinite() and model.error() < 0.1


def test_the_hook_that_ends_a_bad_batch_sees_its_outputs_and_is_undone_too():
    class Late(Regression):
        def training_step(self, batch, batch_idx):
            self.seen = batch[1]
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert self.seen is batch[1]
            self.centre.lerp_(self.seen.mean(), 0.1)

    model = seeded(Late, poison=math.nan)
    model.seen = None
    model.register_buffer("centre", torch.zeros(()))
    with pytest.warns(UserWarning, match="have gone back to step"):
        assert len(fitted(model)) == 8
    assert model.centre.isfinite()


def test_a_step_that_is_left_out_may_set_a_nan_or_a_mask_on_purpose():
    class LeavesOut(Regression):
        def training_step(self, batch, batch_idx):
            loss, is_left_out = super().training_step(batch, batch_idx), batch_idx % 3 == 2
            self.last, self.mask[0] = (math.nan, -math.inf) if is_left_out else (1.0, 0.0)
            return None if is_left_out else loss

    model = seeded(LeavesOut)
    model.last, model.mask = 0.0, torch.zeros(2)
    assert not fitted(model)


def test_a_cache_that_a_bad_batch_has_built_stays():
    class Caches(Regression):
        def training_step(self, batch, batch_idx):
            if self.length <= self.global_step:
                self.length, self.mask = self.global_step + 1, torch.full((self.global_step + 1,), -math.inf)
            assert len(self.mask) == self.length
            return super().training_step(batch, batch_idx)

        def on_train_batch_start(self, *arguments):
            assert self.mask is None or len(self.mask) == self.length

    model = seeded(Caches, poison=math.nan)
    model.length, model.mask, model.fixed = 0, None, torch.ones(1).expand(4)
    with pytest.warns(UserWarning, match="have gone back to step"):
        assert len(fitted(model)) == 8


def test_a_rewind_keeps_what_the_hooks_of_epochs_have_set():
    class Phases(Regression):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                self.is_late, self.net[1].momentum = True, 0.3

        def on_train_epoch_end(self):
            self.temperature /= 2

        def training_step(self, batch, batch_idx):
            self.is_set_up = self.is_set_up or self.global_step == 41
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *arguments):
            if self.global_step == 43:
                self.net[0].weight.data.fill_(math.nan)

    model = seeded(Phases)
    model.is_late, model.is_set_up, model.temperature = False, False, 1.0
    with pytest.warns(UserWarning, match="have gone back to step"):
        (event,) = fitted(model, every_n_steps=1000)
    assert event.to_step < 40 and not model.is_set_up
    assert (model.is_late, model.net[1].momentum, model.temperature) == (True, 0.3, 2**-8)


@pytest.mark.parametrize("rate", [0.4, 0.8])
def test_a_rate_that_is_too_high_is_lowered(rate):
    ruined, model = seeded(Regression, rate), seeded(Regression, rate)
    make_trainer().fit(ruined)
    events = fitted(model, max_retries=4)
    assert not ruined.error() < 1 and model.error() < 0.2
    assert (
        model.trainer.optimizers[0].param_groups[0]["lr"] == rate * math.prod(each.lr_factor for each in events) < rate
    )


def test_it_gives_up_with_good_weights():
    model, recovery = seeded(Regression, poison=math.nan, rows=range(320)), DivergenceRecovery(max_retries=2)
    with pytest.raises(snapshot.Error, match="for most batches"):
        make_trainer(recovery).fit(model)
    assert [each.lr_factor for each in recovery.events] == [1] and math.isfinite(model.error())


def test_harm_from_the_very_last_update_is_undone():
    class BadGradient(Regression):
        def on_after_backward(self):
            self.net[0].weight.grad *= math.nan if self.global_step == 39 else 1

    model = seeded(BadGradient)
    assert [each.step for each in fitted(model, flags={"max_epochs": 2}, every_n_steps=5)] == [40]
    assert model.error() < 0.2


def test_the_schedule_goes_on_through_a_rewind():
    class Scheduled(Regression):
        def configure_optimizers(self):
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer := super().configure_optimizers(), 0.99)
            return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]

    model = seeded(Scheduled, poison=math.nan)
    assert len(fitted(model, flags={"max_epochs": 1})) == 1
    assert model.schedule.last_epoch == 20
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.99**20)


@pytest.mark.parametrize("every", [None, 1])
def test_a_run_that_never_diverges_is_the_run_without_it(every):
    def run(*callbacks):
        finder = LearningRateFinder(num_training_steps=5, epochs=[1])
        trainer, model = make_trainer(*callbacks, finder, accumulate_grad_batches=2), seeded(noise=0.1)
        trainer.fit(model)
        return outcome(trainer, model)

    assert run(DivergenceRecovery(every_n_steps=every), AutoResume("runs", every_n_steps=2)) == run()


def test_no_snapshot_has_the_weights_of_a_bad_step():
    callbacks = AutoResume("runs", every_n_steps=1, keep=30), DivergenceRecovery()
    make_trainer(*callbacks, max_epochs=1).fit(seeded(Regression, poison=math.nan))
    stored = [snapshot.load(each).model.state_dict() for each in Path("runs").iterdir()]
    assert len(stored) == 21 and all(each["net.0.weight"].isfinite().all() for each in stored)


def test_its_events_outlast_a_restart():
    first = fitted(seeded(Regression, poison=math.nan), AutoResume("runs"), flags={"max_epochs": 1})
    later = fitted(seeded(Regression, poison=math.nan), AutoResume("runs"), flags={"max_epochs": 2})
    assert [each.step for each in later[:1]] == [first[0].step] and len(later) == 2


def test_a_spike_in_the_first_batch_after_a_restart_is_seen():
    class Stopped(Regression):
        stop_at = 30

        def training_step(self, batch, batch_idx):
            if self.global_step == Stopped.stop_at:
                Stopped.stop_at = None
                raise ConnectionError
            return super().training_step(batch, batch_idx) * (1e4 if self.global_step == 30 else 1)

    with pytest.raises(ConnectionError):
        fitted(seeded(Stopped), AutoResume("runs", every_n_steps=10))
    events = fitted(model := seeded(Stopped), AutoResume("runs", every_n_steps=10))
    assert [(each.step, each.to_step) for each in events] == [(31, 30)] and model.error() < 0.1


@pytest.mark.parametrize("by_the_model", [False, True])
def test_both_callbacks_go_on_in_a_fit_that_keeps_its_optimizers(by_the_model):
    own = {"configure_callbacks": lambda _: DivergenceRecovery()} if by_the_model else {}
    model, given = seeded(type("Own", (Regression,), own), poison=math.nan), [] if own else [DivergenceRecovery()]
    trainer = make_trainer(AutoResume("runs", every_n_steps=5), *given, cls=facades.Trainer)
    for trainer.max_epochs in (1, 2, 3):
        trainer.fit(model, keep_optimizers=True)
    assert len(trainer.callbacks[0].events) == 3 and math.isfinite(model.error())
    assert snapshot.latest("runs").loops.global_step == 60


@pytest.mark.parametrize("inside", [False, True])
def test_after_a_restore_it_goes_back_to_no_later_state(inside):
    taken, is_poisoned = [], []

    class Restores(Regression):
        def training_step(self, batch, batch_idx):
            self.net[0].weight.data *= math.nan if is_poisoned and self.global_step == 7 else 1
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            if self.global_step == 5 and not taken:
                taken.append(snapshot.capture(self.trainer))
            if self.global_step == 18 and not is_poisoned:
                is_poisoned.append(True)
                snapshot.restore(taken[0], self.trainer) if inside else None

    model, recovery = seeded(Restores), DivergenceRecovery(every_n_steps=3)
    (trainer := make_trainer(recovery, max_epochs=1)).fit(model)
    if not inside:
        snapshot.restore(taken[0], trainer)
        trainer.fit(model)
    assert [(each.step, each.to_step) for each in recovery.events] == [(8, 5)]


@pytest.mark.integration
def test_all_ranks_go_back_when_one_has_the_bad_batch():
    def run():
        model, recovery = seeded(Regression, poison=math.nan), DivergenceRecovery()
        ddp_trainer(recovery, max_epochs=6).fit(model)
        return [(each.step, each.to_step) for each in recovery.events], model.net[0].weight.tolist()

    first, second = on_ranks(2, run)
    assert first == second and len(first[0]) == 6 and math.isfinite(first[1][0][0])


NOISES = {
    "heavy tails": lambda chance, step: (0.1 + 2 * 0.99**step) * chance.lognormvariate(0, 0.7),
    "rare mistakes of a sure classifier": lambda chance, step: 0.7 * 0.95**step + 4 * (chance.random() < 0.02),
    "around zero": lambda chance, step: chance.gauss(0, 1),
    "falling below zero": lambda chance, step: 1 - step / 20 + chance.gauss(0, 0.3),
    "slowly rising": lambda chance, step: 0.7 + step / 100 + chance.gauss(0, 0.1),
}


def faults(losses):
    history = History()
    for loss in losses:
        yield history.fault(loss)
        history = history.after(loss)


@settings(max_examples=60)
@given(st.sampled_from(sorted(NOISES)), st.integers(0, 10**6))
def test_noise_is_no_fault(noise, seed):
    chance = random.Random(seed)
    assert not any(faults(NOISES[noise](chance, step) for step in range(600)))


def test_a_lasting_rise_that_stays_below_the_first_loss_is_one():
    chance = random.Random(0)
    losses = [2.5 + 8 * 0.95**step + chance.gauss(0, 0.1) for step in range(300)] + [7.0] * 5
    assert [step for step, fault in enumerate(faults(losses)) if fault] == [304]


class NanGradient(Regression):
    at = 30

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss + (loss * 0).sqrt() if self.global_step == self.at else loss


def test_a_nan_gradient_under_an_ordinary_loss_costs_a_rewind_and_the_next_only_itself():
    class Twice(NanGradient):
        at = property(lambda self: 33 if self.global_step < 40 else 53)

    events = fitted(model := seeded(Twice), flags={"max_epochs": 3}, every_n_steps=10)
    assert [(each.step, each.to_step, each.lr_factor) for each in events] == [(35, 20, 1), (54, 53, 1)]
    assert model.error() < 0.2


def test_no_checkpoint_and_no_snapshot_has_the_weights_of_a_nan_gradient(recwarn):
    saver = pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1)
    for callback in (saver, AutoResume("runs", every_n_steps=1)):
        flags = {"max_epochs": 2, "enable_checkpointing": callback is saver}
        assert [each.step for each in fitted(seeded(NanGradient), callback, flags=flags)] == [31]
    assert all(torch.load(each)["state_dict"]["net.0.weight"].isfinite().all() for each in Path("saved").iterdir())
    assert not [each for each in recwarn if "stores nothing" in str(each.message)]


@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("shard", [range(2, 9), range(9, 59), range(22, 30), range(41, 290)], ids=str)
def test_a_shard_of_nan_costs_no_good_update_and_leaves_the_rate_alone(shard, accumulate, scaler):
    class Sharded(Regression):
        def train_dataloader(self):
            rows = X.repeat(20, 1)
            rows[16 * shard.start : 16 * shard.stop] = math.nan
            return DataLoader(TensorDataset(rows, Y.repeat(20, 1)), 16)

        def on_train_batch_start(self, batch, batch_idx):
            weights.append(self.net[0].weight.tolist())

    weights, flags = [], {"max_epochs": 1, "accumulate_grad_batches": accumulate}
    if scaler:
        flags["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=16))
    (event,) = fitted(model := seeded(Sharded), AutoResume("runs", every_n_steps=50), flags=flags)
    assert (event.to_step, event.lr_factor) == (shard.start // accumulate, 1)
    assert weights[shard.stop] == weights[shard.start] and model.error() < 0.2


def test_a_run_that_ends_just_as_its_weights_are_suspected_keeps_them():
    class EndsBadly(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if self.global_step >= 100 else 1)

        def train_dataloader(self):
            return DataLoader(TensorDataset(X.repeat(10, 1), Y.repeat(10, 1)), 16)

    make_trainer(max_steps=100).fit(good := seeded(EndsBadly))
    fitted(model := seeded(EndsBadly), flags={"max_steps": 100 + PATIENCE}, every_n_steps=1000)
    assert model.error() == good.error()


def test_by_itself_auto_resume_stores_no_ruined_state():
    with pytest.warns(UserWarning, match="At step 35 the weights are not finite"):
        make_trainer(AutoResume("runs", every_n_steps=5)).fit(seeded(NanGradient))
    assert snapshot.latest("runs").loops.global_step == 30


def test_no_validation_sees_a_bad_update():
    class Validates(NanGradient):
        val_dataloader = Regression.train_dataloader

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", Regression.training_step(self, batch, batch_idx))

    stopper, model = pl.callbacks.EarlyStopping("val_loss", patience=99), seeded(Validates)
    fitted(model, stopper, flags={"max_epochs": 2, "val_check_interval": 1, "limit_val_batches": 1})
    assert model.global_step == 40 and model.error() < 0.2


class RuinedByAHook(Regression):
    backbone = property(lambda self: self.net[0])
    val_dataloader = Regression.train_dataloader

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.is_last_batch and self.current_epoch == 1 and self.trainer.is_global_zero:
            self.net[2].bias.data.fill_(math.nan)

    def validation_step(self, batch, batch_idx):
        assert self.training_step(batch, batch_idx).isfinite()

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.lr)


@pytest.mark.parametrize("flags", [{}, {"limit_val_batches": 0}, {"limit_val_batches": 0, "max_epochs": 2}], ids=str)
def test_weights_that_a_hook_ruins_after_an_epochs_last_update_are_neither_validated_nor_copied(flags):
    events = fitted(model := seeded(RuinedByAHook), pl.callbacks.BackboneFinetuning(2), flags={"max_epochs": 3} | flags)
    assert [each.step for each in events] == [40] and math.isfinite(model.error())


@pytest.mark.integration
def test_all_ranks_go_back_when_a_hook_ruins_the_weights_of_one():
    def run():
        ddp_trainer(recovery := DivergenceRecovery(), max_epochs=3).fit(seeded(RuinedByAHook))
        return [each.step for each in recovery.events]

    assert on_ranks(2, run) == [[20]] * 2


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_are_lost_just_as_the_optimizer_changes_are_not_trusted(value):
    class Late(RuinedByAHook):
        on_train_batch_end = Regression.on_train_batch_end

        def on_train_epoch_start(self):
            self.net[2].bias.data += value if self.current_epoch == 2 else 0

    with pytest.raises(snapshot.Error, match="At step 40 the weights are not finite, and no copy"):
        fitted(seeded(Late), pl.callbacks.BackboneFinetuning(2))


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("at", [0, 20, 25, 39])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_an_undone_batch_leaves_the_epochs_mean_finite(fault, at, accumulate):
    class Logs(Regression):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.trainer.fit_loop.total_batch_idx == at:
                loss = loss * math.nan if fault == "loss" else loss + (loss * 0).sqrt()
            self.log("loss", loss, on_step=True, on_epoch=True)
            return loss

    stopper, model = pl.callbacks.EarlyStopping("loss_epoch", patience=99), seeded(Logs)
    assert fitted(model, stopper, flags={"max_epochs": 3, "accumulate_grad_batches": accumulate})
    assert model.current_epoch == 3 and model.trainer.callback_metrics["loss_epoch"] < 1


def test_the_epochs_mean_is_mended_after_a_search_and_a_restart():
    class Logs(Regression):
        def training_step(self, batch, batch_idx):
            if self.global_step == stop_at:
                raise ConnectionError
            loss = super().training_step(batch, batch_idx) * (math.nan if self.global_step == 39 else 1)
            self.log("loss", loss, on_step=False, on_epoch=True)
            return loss

    def run():
        callbacks = AutoResume("runs", every_n_steps=5), LearningRateFinder(num_training_steps=5)
        fitted(model := seeded(Logs), *callbacks, flags={"max_epochs": 2})
        return model.trainer.callback_metrics["loss"]

    stop_at = 25
    with pytest.raises(ConnectionError):
        run()
    stop_at = None
    assert run().isfinite()


def test_a_rewind_covers_a_moving_average_in_a_dict():
    class Average(pl.Callback):
        def on_fit_start(self, trainer, model):
            self.weights = {name: each.detach().clone() for name, each in model.named_parameters()}

        def on_before_zero_grad(self, trainer, model, optimizer):
            for name, each in model.named_parameters():
                self.weights[name].lerp_(each.detach(), 0.1)

    events = fitted(seeded(Regression, poison=30), average := Average(), every_n_steps=5)
    assert events and all(each.abs().max() < 5 for each in average.weights.values())


@pytest.mark.parametrize("bad", [[0], [7], [19], [3, 4, 5, 12]], ids=str)
def test_a_bad_batch_is_left_out_of_the_statistics_of_an_averaged_model(bad):
    class Averaged(Regression):
        def __init__(self, skips):
            super().__init__()
            self.skips = skips

        def training_step(self, batch, batch_idx):
            if self.current_epoch < 4 or batch_idx not in bad:
                return super().training_step(batch, batch_idx)
            return None if self.skips else super().training_step((batch[0] * math.nan, batch[1]), batch_idx)

    def averaging():
        return pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)

    make_trainer(averaging(), max_epochs=4).fit(expected := seeded(Averaged, skips=True))
    events = fitted(model := seeded(Averaged, skips=False), averaging(), flags={"max_epochs": 4})
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [(each.step, each.to_step) for each in events] in ([(80, 80)], [(81, 81)])


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("at", [20, 21, 23])
def test_a_step_that_returns_none_for_its_nan_loses_only_that_batch(at, accumulate):
    class Guarded(Regression):
        def training_step(self, batch, batch_idx):
            is_bad = self.trainer.fit_loop.total_batch_idx == at
            loss = super().training_step((batch[0] * (math.nan if is_bad else 1), batch[1]), batch_idx)
            return loss if loss.isfinite() else None

    flags = {"accumulate_grad_batches": accumulate}
    make_trainer(max_epochs=8, **flags).fit(unguarded := seeded(Guarded))
    (event,) = fitted(model := seeded(Guarded), flags=flags)
    torch.testing.assert_close(list(model.parameters()), list(unguarded.parameters()), rtol=0, atol=0)
    assert event.step == event.to_step and math.isnan(unguarded.error()) and model.error() < 0.1


@pytest.mark.parametrize("later_spike", [False, True])
def test_a_restart_from_damaged_weights_falls_back_on_the_snapshot_before(later_spike, monkeypatch):
    class Damaged(Regression):
        stop_at = 30

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            self.net[2].weight.data *= 1e4 if self.global_step == 29 else 1
            self.net[2].weight.data *= 30 if later_spike and self.global_step == 100 else 1

        def on_train_batch_start(self, *_):
            if self.global_step == Damaged.stop_at:
                Damaged.stop_at = None
                raise ConnectionError

    with pytest.raises(ConnectionError), monkeypatch.context() as patch:
        patch.setattr("snapshot.recovery.updates.SOARING", math.inf)  # or the snapshot would take the good copy
        fitted(seeded(Damaged), AutoResume("runs", every_n_steps=10, keep=1))
    events = fitted(model := seeded(Damaged), AutoResume("runs", every_n_steps=10, keep=1))
    assert [each.to_step for each in events if each.step < 100][-1] == 20 and model.error() < 0.1
    assert any(100 < each.step < 110 for each in events) == later_spike


@pytest.mark.parametrize(
    "name",
    [
        "a_heavy_head_switched_on",
        "a_loss_scaled_up_a_thousandfold",
        "batches_without_labels",
        "a_weight_in_cycles",
        "targets_that_shift",
        "a_rare_task_on_another_scale",
    ],
)
def test_a_noisy_but_healthy_run_ends_no_worse(name):
    result = divergence.outcome(name, seed=0)
    assert result.regret <= divergence.WORSE and not result.has_ended


@pytest.mark.parametrize(
    "name",
    [
        "nan_under_a_two_pass_optimizer",
        "an_outlier_under_adam",
        "an_overflow_under_adam",
        "a_long_bad_shard",
        "a_shard_of_nan",
        "an_outlier_under_a_scaler",
        "a_shard_of_nan_under_a_scaler",
        "an_overflow_for_good_in_float16",
        "a_flipped_bit",
    ],
)
def test_a_broken_run_is_saved(name):
    result = divergence.outcome(name, seed=0)
    assert result.regret <= divergence.SAVED < result.unguarded_regret and not result.has_ended


def test_a_loss_that_has_changed_for_good_leaves_the_rate_alone():
    class Shifted(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0], batch[1] + 10 * (self.global_step >= 100)), batch_idx)

    events = fitted(seeded(Shifted, lr=0.01), every_n_steps=20)
    assert len(events) <= 2 and all(each.lr_factor == 1 for each in events)


class Leaps(Regression):
    """One update ruins the weights, and the next batch has a loss of 0 by chance, as a classifier's may."""

    def __init__(self, at=45, factor=1e4, stop_at=None):
        super().__init__(lr=0.01)
        self.at, self.factor, self.stop_at = at, factor, stop_at

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (self.global_step != self.at)

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.net[2].weight.data *= self.factor if self.global_step + 1 == self.at else 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def on_train_batch_start(self, *_):
        if self.global_step == self.stop_at:
            raise ConnectionError


@pytest.mark.parametrize("at", [1, *range(36, 46)])  # at one of these the norms are read with the loss of 0
def test_one_low_loss_does_not_clear_a_leap(at):
    events = fitted(model := seeded(Leaps, at), every_n_steps=8)
    assert events[-1].to_step < at and model.error() < 0.1


def test_spikes_are_tried_on_the_older_copy_before_they_count_as_usual(recwarn):
    class Turned(Leaps):  # no norm of a weight shows this
        def training_step(self, batch, batch_idx):
            self.net[2].bias.data *= -1 if self.global_step == 100 else 1
            return Regression.training_step(self, (batch[0], batch[1] + 1000), batch_idx)

    model = seeded(Turned, factor=1)
    model.net[2].bias.data += 1000
    events = fitted(model, every_n_steps=20)
    model.net[2].bias.data -= 1000
    assert [(each.step, each.to_step, each.reason) for each in events] == [(101, 100, SUDDEN), (104, 80, SUDDEN)]
    assert model.error() < 0.1 and not [each for each in recwarn if "counts as usual" in str(each.message)]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_loss_that_is_high_with_good_weights_too_counts_as_usual(is_restarted):
    class Scaled(Leaps):
        def training_step(self, batch, batch_idx):
            return Regression.training_step(self, batch, batch_idx) * (1e4 if self.global_step >= 60 else 1)

    if is_restarted:
        with pytest.raises(ConnectionError):
            fitted(seeded(Scaled, factor=1, stop_at=60), AutoResume("runs", every_n_steps=60))
    with pytest.warns(UserWarning, match="At step 64 the loss is high .* counts as usual"):
        events = fitted(model := seeded(Scaled, factor=1), AutoResume("runs", every_n_steps=60))
    assert [(each.step, each.to_step) for each in events] == [(61, 60)] and model.error() < 0.1


@pytest.mark.parametrize("stored_at", [45, 46])
def test_a_snapshot_takes_the_good_copy_if_the_weights_have_just_soared(stored_at):
    with pytest.raises(ConnectionError), pytest.warns(UserWarning, match="has ruined the model"):
        fitted(seeded(Leaps, stop_at=stored_at), AutoResume("runs", every_n_steps=stored_at), every_n_steps=8)
    assert snapshot.latest("runs").model.state_dict()["net.2.weight"].norm() < 3
    events = fitted(model := seeded(Leaps), AutoResume("runs"), every_n_steps=8)
    assert [each.step for each in events] == [stored_at] and model.error() < 0.1


@pytest.mark.integration
def test_all_ranks_store_the_good_copy():
    def run():
        recovery = DivergenceRecovery(every_n_steps=8)
        ddp_trainer(recovery, AutoResume("runs", every_n_steps=45), max_epochs=5).fit(seeded(Leaps))
        return [(each.step, each.to_step < 45) for each in recovery.events]

    assert on_ranks(2, run) == [[(45, True)]] * 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_validation_after_every_batch_does_not_put_off_the_try_of_the_older_copy(accumulate):
    class Scaled(Leaps):
        val_dataloader = Regression.train_dataloader

        def training_step(self, batch, batch_idx):
            return Regression.training_step(self, batch, batch_idx) * (1e4 if self.global_step >= 30 else 1)

        def validation_step(self, batch, batch_idx):
            weights[self.global_step] = self.net[0].weight.tolist()

    weights = {}
    flags = {"max_steps": 36, "val_check_interval": 1, "limit_val_batches": 1, "accumulate_grad_batches": accumulate}
    with pytest.warns(UserWarning, match="At step 34 the loss is high"):
        fitted(seeded(Scaled, factor=1), flags=flags)
    assert weights[30] == weights[33] == weights[34] != weights[35]


def test_a_restart_from_weights_that_have_leapt_gives_up_if_it_has_no_others():
    class Fragile(Leaps):  # its leap is too small for the snapshot to be sure of
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1e4 if self.net[2].weight.norm() > 3 else 1)

    with pytest.raises(ConnectionError):
        fitted(seeded(Fragile, factor=6, stop_at=45), AutoResume("runs", every_n_steps=45))
    with pytest.raises(snapshot.Error, match="rewinds in a row have not helped"):
        fitted(seeded(Fragile, factor=6), AutoResume("runs", every_n_steps=45))


def test_it_gives_up_where_most_batches_are_undone():
    class Hopeless(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if self.global_step % 3 else 1)

    with pytest.raises(snapshot.Error, match="rewinds"):
        fitted(seeded(Hopeless))


def test_a_few_bad_batches_do_not_end_a_run_with_short_epochs():
    class Short(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if 4 <= self.global_step < 9 else 1)

    events = fitted(model := seeded(Short), flags={"limit_train_batches": 2, "max_epochs": 30})
    assert len(events) == 1 and model.error() < 0.2


def test_a_rate_that_is_a_tensor_stays_that_tensor():
    class InPlace(Regression):
        def configure_optimizers(self):
            rates.append(torch.tensor(self.lr))
            return torch.optim.SGD(self.parameters(), rates[0])

    rates = []
    events = fitted(model := seeded(InPlace, 0.8), max_retries=4, every_n_steps=1000)
    assert model.trainer.optimizers[0].param_groups[0]["lr"] is rates[0]
    assert rates[0].item() == pytest.approx(0.8 * math.prod(each.lr_factor for each in events)) != 0.8


@pytest.mark.parametrize("cls", [Regression, Manual])
def test_an_ordinary_step_reads_from_the_device_once(cls, monkeypatch):
    reads = collections.Counter()

    def counted(read):
        def call(tensor):
            reads[model.trainer.fit_loop.total_batch_idx] += "recovery" in sys._getframe(1).f_code.co_filename
            return read(tensor)

        return call

    model = seeded(cls)
    for name in ("item", "tolist", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    fitted(model, flags={"max_epochs": 2}, every_n_steps=1000)
    reads[19] -= 1  # the weights are checked as the epoch ends
    assert {reads[batch] for batch in range(10, 39)} == {1}


def test_the_rate_never_falls_below_a_quarter():
    class Shaken(Regression):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            self.net[2].weight.data *= 1e4 if self.global_step % 210 in (100, 105) else 1

    model = seeded(Shaken)
    assert len(fitted(model, flags={"max_epochs": 40}, every_n_steps=10)) == 8
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0.05 / 4


def test_a_thawed_backbone_keeps_its_lower_rate():
    class Shaken(Regression):
        backbone = property(lambda self: self.net[0])

        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.lr)

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            self.net[2].weight.data *= 1e4 if self.global_step in (100, 105) else 1

    thawing = pl.callbacks.BackboneFinetuning(1, lambda epoch: 1)
    fitted(model := seeded(Shaken), thawing, every_n_steps=10)
    assert [each["lr"] for each in model.trainer.optimizers[0].param_groups] == pytest.approx([0.025, 0.0025])


class Changes(Regression):
    """It changes its layers at step 80, and has a NaN gradient two steps later."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def on_train_epoch_start(self):
        if self.current_epoch == 4:
            self.change(self.net)
            self.changed = repr(self.net), len(self.net[0]._forward_hooks)

    def on_after_backward(self):
        if self.global_step == 82:
            self.net[2].bias.grad.fill_(math.nan)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: nn.utils.parametrizations.spectral_norm(net[0]),
        lambda net: net.append(nn.Identity()),
        lambda net: net[0].register_forward_hook(lambda *_: None),
    ],
    ids=["parametrization", "layer", "hook"],
)
def test_a_rewind_does_not_undo_a_change_of_layers_between_epochs(change):
    model, recovery = seeded(Changes, change), DivergenceRecovery(every_n_steps=50)
    with pytest.warns(UserWarning, match="gone back to step 80"):
        make_trainer(recovery, max_epochs=5).fit(model)
    assert (repr(model.net), len(model.net[0]._forward_hooks)) == model.changed


def test_a_new_hook_does_not_cost_the_good_copy_after_a_huge_update():
    class Watches(Regression):
        def on_train_epoch_start(self):
            self.net.register_forward_hook(lambda *_: None)

        def on_train_batch_end(self, *_):
            if self.global_step == 80:
                self.net[2].weight.data.add_(30)

    model, recovery = seeded(Watches), DivergenceRecovery()
    with pytest.warns(UserWarning, match="gone back to step [67]"):
        make_trainer(recovery, max_epochs=5).fit(model)
    assert model.error() < 0.1


def test_a_model_whose_layers_are_all_lazy_gets_copies_too():
    model, recovery = seeded(Regression, poison=math.nan), DivergenceRecovery()
    model.net = nn.Sequential(nn.LazyLinear(16), nn.LazyLinear(1))
    with pytest.warns(UserWarning, match="not finite"):
        make_trainer(recovery, max_epochs=3).fit(model)
    assert [event.step - event.to_step for event in recovery.events] == [1, 1, 1]


class Likelihood(Regression):
    """torch's distributions raise an error for a NaN."""

    def __init__(self, scale=lambda step: 1.0):
        super().__init__()
        self.scale = scale

    def training_step(self, batch, batch_idx):
        normal = torch.distributions.Normal(self.net(batch[0]), self.scale(self.global_step))
        return -normal.log_prob(batch[1]).mean()

    def on_after_backward(self):
        if self.global_step == 45:
            self.net[2].bias.grad.fill_(math.nan)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_error_for_a_nan_counts_as_a_nan_loss(precision):
    model, recovery = seeded(Likelihood), DivergenceRecovery()
    with pytest.warns(UserWarning, match="At step 46, this error counts as a NaN loss: ValueError: Expected"):
        make_trainer(recovery, max_epochs=5, precision=precision).fit(model)
    assert len(recovery.events) == 1 and model.error() < 0.1


@pytest.mark.parametrize(
    ("scale", "error"), [(lambda step: 3.0 - step, ValueError), (lambda step: {0: 1.0, 1: 1.0, 2: 1.0}[step], KeyError)]
)
def test_a_fault_in_the_code_still_ends_the_run(scale, error):
    with pytest.raises(error):
        make_trainer(DivergenceRecovery()).fit(seeded(Likelihood, scale))
