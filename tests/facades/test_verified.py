"""A result is `verified` only if the run's own score has decided, and the fit then scores what the answer's run did."""

import logging
import random

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset

import facades
import finders
import snapshot
from tests import kit
from tests.kit import Classifier, make_trainer, no_steps, seeded

pytestmark = pytest.mark.slow


class Logs(Classifier):
    def __init__(self, values=lambda epoch, loss: {"val_loss": loss}):
        super().__init__(lr=3e-4, rows=64)
        self.values = values

    def validation_step(self, batch, batch_idx):
        self.log_dict(self.values(self.current_epoch, self.loss("val", batch)), batch_size=len(batch[0]))


def promised(result):
    return next(each.loss for each in result.quality_trials if each.rate == result.suggestion())


def tuned_and_fitted(model, *callbacks, flags=None, **arguments):
    trainer = make_trainer(*callbacks, **{"max_epochs": 10} | (flags or {}))
    result = facades.tune(trainer, model, **arguments)["lr_find"]
    trainer.fit(model)
    assert result.verified and result.suggestion() > 3e-4
    assert promised(result) == float(trainer.callback_metrics[result.monitor])
    return result


EPOCHS = {"late": range(4, 10), "last": [9], "odd": range(1, 10, 2), "every fifth": [0, 5]}


@pytest.mark.parametrize("monitor", [None, "val_loss"])
@pytest.mark.parametrize("epochs", EPOCHS)
def test_a_score_that_only_some_epochs_log_decides(epochs, monitor):
    model = seeded(Logs, lambda epoch, loss: {"val_loss": loss} if epoch in EPOCHS[epochs] else {})
    assert tuned_and_fitted(model, monitor=monitor).monitor == "val_loss"


def test_compare_ranks_shortened_runs_by_such_a_score():
    model = seeded(Logs, lambda epoch, loss: {"val_loss": loss} if epoch in EPOCHS["every fifth"] else {})
    result = facades.Tuner(make_trainer(max_epochs=10)).compare(model, {"lr": [1e-5, 1e-4, 1e-3, 2e-2]})
    assert (result.monitor, result.changes) == ("val_loss", {"lr": 2e-2})
    assert not any(each.diverged for each in result.trials)


@pytest.mark.parametrize(
    ("factors", "chosen"),
    [
        ({"val/kl_loss": 0.1, "val/recon_loss": 0.9, "val/total_loss": 1}, "val/total_loss"),
        ({"kl_loss": 0.1, "elbo_loss": 1}, "elbo_loss"),
        ({"kl_loss": 30, "valid/loss": 1}, "valid/loss"),
        ({"val_kl_loss": 30, "val_recon_loss": 1}, "val_recon_loss"),
        ({"kl_loss_weight": 30, "val_mse_loss": 1}, "val_mse_loss"),
        ({"val_r2": -1}, "val_r2"),
        ({"mAP": -1}, "mAP"),
        ({"val_ce": 1, "val_dice": -1}, "val_ce"),
        ({"ndcg@10": -1, "val_mape": 1}, "val_mape"),
    ],
)
def test_the_choice_among_what_validation_logs(factors, chosen):
    model = seeded(Logs, lambda epoch, loss: {name: factor * loss for name, factor in factors.items()})
    assert tuned_and_fitted(model).monitor == chosen


def test_a_value_of_an_unknown_kind_is_named_in_the_reason():
    model = seeded(Logs, lambda epoch, loss: {"val_elbo": -loss})
    result = facades.tune(make_trainer(max_epochs=10), model)["lr_find"]
    assert not result.verified and "whether val_elbo is a score. Name one with `monitor=`" in result.reason


def test_a_name_that_tells_no_direction_is_not_minimised_against_the_evidence():
    def model():
        return seeded(Logs, lambda epoch, loss: {"goodness": -loss, "badness": loss})

    with pytest.raises(snapshot.UsageError, match=r"'goodness' rises .* `maximize=True`"):
        facades.tune(make_trainer(max_epochs=10), model(), monitor="goodness")
    tuned_and_fitted(model(), monitor="goodness", maximize=True)
    tuned_and_fitted(model(), monitor="badness")


def test_a_checkpoint_that_keeps_every_epoch_does_not_turn_a_score_into_a_loss(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="val_acc", save_top_k=-1)
    model = seeded(Logs, lambda epoch, loss: {"val_acc": -loss})
    assert facades.tune(make_trainer(saver, enable_checkpointing=True), model)["lr_find"].suggestion() > 3e-3


def test_the_validation_loss_stands_in_for_a_monitor_that_is_not_logged(tmp_path):
    trainer = make_trainer(ModelCheckpoint(tmp_path, monitor="val_acc"), enable_checkpointing=True)
    result = facades.tune(trainer, seeded(Logs))["lr_find"]
    assert result.monitor == "val_loss" and "`val_acc` could not judge" in result.reason and not result.verified


class Changes(Logs):
    def train_dataloader(self):
        return DataLoader(Subset(self.train_set, range(self.rows_in(self.current_epoch))), 8, shuffle=True)


@pytest.mark.parametrize(
    ("plan", "rows_in"),
    [
        ({0: 8, 2: 1}, lambda epoch: 256),
        ({0: 1, 2: 8}, lambda epoch: 256),
        (None, lambda epoch: 25 * (1 + epoch)),
        (None, lambda epoch: 64 if epoch else 256),
    ],
)
def test_a_run_whose_epochs_differ_in_their_steps_is_run_to_its_end_within_the_budget(plan, rows_in, caplog):
    caplog.set_level(logging.INFO)
    callbacks, model = [GradientAccumulationScheduler(plan)] if plan else [], seeded(Changes)
    model.train_set, model.rows_in = kit.Blobs(256), rows_in
    tuned_and_fitted(model, *callbacks, flags={"reload_dataloaders_every_n_epochs": int(plan is None)})
    spent, a_run = (sum(kit.sizes(trial=each)) + sum(kit.sizes("val", each)) / 3 for each in (True, False))
    assert spent <= 4.1 * a_run
    assert f"A run is {model.trainer.global_step} steps" in caplog.text


class Samples(Logs):
    def __init__(self, is_lazy):
        super().__init__()
        self.example_input_array = torch.zeros(2, kit.FEATURES)
        self.backbone[0] = torch.nn.LazyLinear(8) if is_lazy else self.backbone[0]

    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))


@pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:`torch.jit", "ignore:The total number of parameters"
)
@pytest.mark.parametrize("reader", ["summary", "summary of a lazy model", "graph"])
def test_what_passes_the_example_through_the_model_does_so_in_a_whole_trial_too(reader, tmp_path):
    graph = {"logger": TensorBoardLogger(tmp_path, log_graph=True)}
    tuned_and_fitted(
        seeded(Samples, "lazy" in reader), flags=graph if reader == "graph" else {"enable_model_summary": True}
    )
    assert [each.name for each in tmp_path.glob("*/version_*")] == ["version_0"] * (reader == "graph")


SHUFFLING, NOISE = torch.Generator(), random.Random()


class UsesGlobals(Logs):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] + NOISE.gauss(0, 0.1), batch[1]), batch_idx)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True, generator=SHUFFLING)


def test_the_generators_in_global_variables_are_put_back():
    def as_a_new_script(**values):
        SHUFFLING.manual_seed(0), NOISE.seed(0)
        model = seeded(UsesGlobals)
        model.hparams.update(values)
        return model

    result = tuned_and_fitted(model := as_a_new_script())
    (trainer := make_trainer(max_epochs=10)).fit(as_a_new_script(**model.hparams))
    assert promised(result) == float(trainer.callback_metrics["val_loss"])


def test_a_block_that_draws_its_settings_from_one_gets_new_ones():
    with finders.trial_runs(make_trainer(), seeded(UsesGlobals)) as run:
        rates = {run({"lr": NOISE.uniform(1e-3, 1e-2)}).settings["lr"] for _ in range(3)}
    assert len(rates) == 3


class WarmsUp(Logs):
    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] = self.hparams.lr * min(1, (self.current_epoch + 1) / 6)


@pytest.mark.parametrize("cls", [Logs, WarmsUp])
def test_a_rate_for_a_checkpoint_holds_in_the_fit_that_resumes_from_it(cls, tmp_path):
    first = make_trainer()
    first.fit(seeded(cls))
    first.save_checkpoint(path := tmp_path / "third.ckpt")
    trainer, model = make_trainer(max_epochs=10), seeded(cls)
    result = facades.Tuner(trainer).lr_find(model, ckpt_path=path)
    trainer.fit(model, ckpt_path=path)
    assert not result.verified and "as a fit from a checkpoint" in result.reason
    assert trainer.optimizers[0].param_groups[0]["lr"] == result.suggestion() > 3e-4
    assert promised(result) == float(trainer.callback_metrics["val_loss"])


def test_after_a_fit_the_answer_is_an_estimate():
    trainer, model = make_trainer(cls=facades.Trainer), seeded(Logs)
    trainer.fit(model)
    trainer.max_epochs += 5
    result = trainer.tune(model)["lr_find"]
    assert not result.verified and "estimate, and may do worse than yours, as a second fit" in result.reason


@pytest.mark.parametrize(
    ("make", "is_verified"),
    [
        (lambda: facades.Finetuning("no_freeze"), False),
        (lambda: facades.Finetuning("no_freeze", lr_find=False), True),
        (lambda: facades.LearningRateFinder(epochs=[2]), False),
        (lambda: facades.LearningRateFinder(update_attr=False), True),
        (facades.BatchSizeFinder, False),
    ],
)
def test_an_answer_that_a_callback_may_replace_in_the_fit_is_an_estimate(make, is_verified):
    result = facades.tune(make_trainer(make(), max_epochs=10), seeded(Logs))["lr_find"]
    assert (result.verified, "a callback searches again" in result.reason) == (is_verified, not is_verified)


def test_a_rate_is_verified_with_the_workers_that_the_fit_will_have():
    class Augments(Logs):
        num_workers = 1

        def train_dataloader(self):
            return DataLoader(kit.Blobs(64, noise=0.5), 8, num_workers=self.num_workers)

    model = seeded(Augments)
    tuned_and_fitted(model, lr_find_kwargs={}, num_workers_kwargs={"max_workers": 0})
    assert model.num_workers == 0


def test_inside_an_epoch_the_answer_is_an_estimate():
    class Tunes(Logs):
        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                results.append(facades.Tuner(self.trainer).compare(self, {"lr": [1e-2]}))

    results = []
    make_trainer().fit(seeded(Tunes))
    assert results[-1].changes and not results[-1].verified and "inside an epoch" in results[-1].reason


def found_in_mid_run(model, *callbacks, hook="on_train_epoch_start", **flags):
    def search(trainer, model):
        if trainer.current_epoch == 1 and not finders.in_trial():
            results.append(facades.Tuner(trainer).lr_find(model, num_training=20))

    results = []
    make_trainer(LambdaCallback(**{hook: search}), *callbacks, max_epochs=6, **flags).fit(model)
    return results[0]


class Seeds(Logs):
    def train_dataloader(self):
        return DataLoader(self.train_set, 8, shuffle=True, generator=torch.Generator().manual_seed(0))


class Accumulates(Logs):
    automatic_optimization, every = False, 3

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if (batch_idx + 1) % self.every == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_validation_model_zero_grad(self):
        """The last batches of an epoch count in the first update of the next."""


class ShufflesByEpoch(Logs):
    def train_dataloader(self):
        return DataLoader(self.train_set, 8, sampler=DistributedSampler(self.train_set, 1, 0))


class DrawsSubsets(Logs):
    def train_dataloader(self):
        return DataLoader(Subset(self.train_set, random.sample(range(64), 48)), 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(self.train_set, torch.randperm(64)[:16].tolist()), 8)


class Grows(Logs):
    def train_dataloader(self):
        return DataLoader(self.train_set, 8, sampler=RandomSampler(self.train_set, num_samples=32))

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.sampler._num_samples += 8


@pytest.mark.parametrize(
    ("cls", "reloads"),
    [
        *((cls, 0) for cls in (Logs, Seeds, Accumulates, WarmsUp, ShufflesByEpoch, DrawsSubsets, Grows)),
        *((DrawsSubsets, every) for every in (1, 2)),
    ],
)
def test_as_an_epoch_starts_the_fit_scores_what_the_answer_did(cls, reloads):
    model = seeded(cls)
    result = found_in_mid_run(model, reload_dataloaders_every_n_epochs=reloads)
    assert result.verified and promised(result) == float(model.trainer.callback_metrics["val_loss"])


class ShufflesAtOnce:
    """A batch sampler that draws as its iterator is made, as any does under workers."""

    def __init__(self, size):
        self.batches = torch.arange(64).view(-1, size).tolist()

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(random.sample(self.batches, len(self)))


class AsksForItsLength(Logs):
    def train_dataloader(self):
        return DataLoader(self.train_set, batch_sampler=ShufflesAtOnce(self.hparams.batch_size))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def test_a_loader_that_has_drawn_before_the_search_draws_the_same_in_its_trials():
    finder = facades.LearningRateFinder(num_training_steps=20)
    (trainer := make_trainer(finder, max_epochs=6)).fit(seeded(AsksForItsLength))
    assert finder.optimal_lr.verified and promised(finder.optimal_lr) == float(trainer.callback_metrics["val_loss"])


def test_and_at_a_new_size_it_draws_as_in_the_run_by_hand():
    make_trainer(facades.BatchSizeFinder(max_val=16), max_epochs=20).fit(tuned := seeded(AsksForItsLength))
    by_hand = seeded(AsksForItsLength)
    by_hand.hparams.batch_size = 16
    make_trainer(max_epochs=20).fit(by_hand)
    torch.testing.assert_close(tuned.state_dict(), by_hand.state_dict(), rtol=0, atol=0)


class KeepsItsWorkers(Logs):
    def val_dataloader(self):
        return DataLoader(self.train_set, 32, num_workers=1, persistent_workers=True)


@pytest.mark.parametrize(
    ("cls", "flags", "why"),
    [
        (Logs, {"hook": "on_train_epoch_end"}, "inside an epoch"),
        (KeepsItsWorkers, {}, "draw other batches"),
        (Logs, {"min_epochs": 3}, "told to stop"),
    ],
)
def test_a_search_in_mid_run_says_if_its_trials_are_not_the_rest_of_the_fit(cls, flags, why):
    stopper = EarlyStopping("val_loss", patience=9, stopping_threshold=9 if "min_epochs" in flags else 0)
    result = found_in_mid_run(seeded(cls), stopper, **flags)
    assert not result.verified and why in result.reason


def test_a_run_that_stops_before_its_next_update_keeps_its_rate():
    stopper = EarlyStopping("val_loss", patience=2, min_delta=9)
    flags = {"limit_train_batches": 4, "accumulate_grad_batches": 4, "val_check_interval": 2}
    assert found_in_mid_run(seeded(Logs), stopper, **flags).suggestion() == 3e-4


@pytest.mark.parametrize("every", [2, 8])
def test_a_model_that_accumulates_by_hand_is_tuned_within_the_budget(every):
    model = seeded(Accumulates)
    model.every = every
    tuned_and_fitted(model, flags={"max_epochs": 60})
    spent, a_run = (sum(kit.sizes(trial=each)) + sum(kit.sizes("val", each)) / 3 for each in (True, False))
    assert spent <= 4.1 * a_run


class Stacks(Logs):
    def on_fit_start(self):
        self.outputs, self.history = [], []

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self.loss("val", batch))

    def on_train_epoch_end(self):
        self.history.append(torch.stack(self.outputs).mean())
        self.log("val_loss", self.history[self.current_epoch])
        self.outputs.clear()


class StepsOnAPlateau(Accumulates):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)]

    def on_train_epoch_end(self):
        self.lr_schedulers().step(self.trainer.callback_metrics["val_loss"])


@pytest.mark.parametrize(("cls", "has_a_fast_clock"), [(Stacks, False), (StepsOnAPlateau, True)])
def test_an_epoch_may_end_with_a_hook_that_needs_its_validation(cls, has_a_fast_clock, caplog):
    with caplog.at_level("INFO"):
        tuned_and_fitted(seeded(cls), monitor="val_loss")
    assert ("each short trial is the start of the run" in caplog.text) != has_a_fast_clock


def test_a_hook_that_fails_by_any_clock_ends_the_search():
    class Fails(Logs):
        def on_train_epoch_end(self):
            raise KeyError("column")

    with pytest.raises(KeyError, match="column"):
        facades.tune(make_trainer(), seeded(Fails))


@pytest.mark.parametrize("lr", [0.003, 0.03])
def test_runs_that_divergence_recovery_would_change_cannot_replace_yours(lr):
    class Spikes(Logs):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1e4 if self.global_step in (17, 44) else 1)

    model = seeded(Spikes)
    model.hparams.lr = lr
    result = facades.tune(make_trainer(facades.DivergenceRecovery(), max_epochs=10), model)["lr_find"]
    assert result.suggestion() == lr and not result.verified


def test_a_healthy_run_is_verified_beside_divergence_recovery():
    tuned_and_fitted(seeded(Logs), facades.DivergenceRecovery())


def test_a_size_that_runs_in_pieces_stays_and_its_rate_is_verified():
    class Tight(Logs):
        def val_dataloader(self):
            return DataLoader(self.val_set, 4)

    model = seeded(Tight)
    model.limit = 5
    tuned_and_fitted(model, facades.OutOfMemoryRecovery())
    assert model.hparams.batch_size == 8


def test_a_rate_that_a_lambda_of_the_constructor_holds_stays():
    class Closes(Classifier):
        def __init__(self, lr=3e-4):
            super().__init__(lr)
            self.factor = lambda epoch: (1e-5 + lr * 0.9**epoch) / lr

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, self.factor)]

    result = facades.tune(make_trainer(), seeded(Closes))["lr_find"]
    assert result.suggestion() == 3e-4 and "Closes.factor" in result.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_arg_name": "lr"}, "holds 0.01, which is no batch size"),
        ({"lr_find_kwargs": {}, "compare_kwargs": {"candidates": {"nois": [1]}}}, "`nois` is no attribute"),
    ],
)
def test_a_name_that_cannot_be_meant_is_refused_before_any_search(arguments, message):
    with no_steps(), pytest.raises(snapshot.UsageError, match=message):
        facades.tune(make_trainer(), Classifier(), **arguments)
