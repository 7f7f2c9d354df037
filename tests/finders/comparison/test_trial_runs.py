"""`trial_runs`: a whole trial is the fit, a share plays the same schedule, and nothing is left behind."""

import math
import os
import random
import threading

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from torch.optim import lr_scheduler

import finders
import snapshot
from tests import kit
from tests.finders.comparison.jobs import RATES, SCHEDULES, Job, Validations, rates
from tests.finders.helpers import At, during_fit, unchanged
from tests.kit import make_trainer, no_steps, outcome, seeded

pytestmark = pytest.mark.slow

INTERVALS = [
    {},
    {"val_check_interval": 0.5},
    {"val_check_interval": 2},
    {"check_val_every_n_epoch": 2},
    {"check_val_every_n_epoch": None, "val_check_interval": 4},
    {"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0},
    {"limit_train_batches": 3, "max_steps": 7},
]


def assert_a_trial_is_the_fit(make_model, make_callbacks, tried, by_hand, **flags):
    trainer, model = make_trainer(*make_callbacks(), **flags), seeded(make_model)
    with finders.trial_runs(trainer, model, monitor="val_loss") as run:
        run({"lr": 0.5}, share=0.5)
        trial = run(tried)
    watcher, model = Validations(), seeded(make_model)
    trainer = make_trainer(watcher, *make_callbacks(), **flags)
    by_hand(model)
    trainer.fit(model)
    best = getattr(trainer.checkpoint_callback, "best_model_score", None)
    assert trial.score == (watcher.curve[-1][1] if best is None else best.item())
    assert (trial.curve, trial.steps) == (tuple(dict(watcher.curve).items()), trainer.global_step)


@settings(max_examples=25)
@given(
    st.sampled_from([None, *SCHEDULES]),
    st.integers(1, 3),
    st.sampled_from(INTERVALS),
    st.none() | st.integers(1, 2),
    st.booleans(),
    st.sampled_from([0.003, 0.3]),
    st.sampled_from([6, 8]),
)
def test_a_whole_trial_scores_what_the_fit_scores(schedule, accumulation, interval, patience, keeps_best, rate, size):
    def callbacks():
        stoppers = [EarlyStopping("val_loss", patience=patience, min_delta=0.01)] if patience else []
        return stoppers + [ModelCheckpoint(monitor="val_loss")] * keeps_best

    def by_hand(model):
        model.hparams.lr, model.hparams.batch_size, model.weight_decay, model.head[0].p = rate, size, 0.1, 0.4

    tried = {"lr": rate, "batch_size": size, "weight_decay": 0.1, "head.0.p": 0.4}
    flags = {"max_epochs": 4, "accumulate_grad_batches": accumulation, "enable_checkpointing": keeps_best} | interval
    assert_a_trial_is_the_fit(lambda: Job(schedule=schedule, noise=0.1), callbacks, tried, by_hand, **flags)


class BuiltInSetup(Job):
    width = 4

    def setup(self, stage):
        self.hparams.lr *= 2
        self.head = torch.nn.Sequential(torch.nn.Linear(8, self.width), torch.nn.Linear(self.width, kit.CLASSES))


class DecaysByHand(Job):
    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5


class Manual(Job):
    def __init__(self):
        super().__init__(schedule="cosine")
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.lr_schedulers().step()


@pytest.mark.parametrize(
    ("model", "callbacks"),
    [
        (BuiltInSetup, list),
        (DecaysByHand, list),
        (Manual, list),
        (lambda: Job(noise=0.1, workers=1), list),
        (Job, lambda: [StochasticWeightAveraging(0.05, swa_epoch_start=2)]),
    ],
)
def test_so_it_does_in_other_set_ups(model, callbacks):
    def by_hand(model):
        model.hparams.lr, model.width = 0.02, 6

    tried = {"lr": 0.02} | ({"width": 6} if model is BuiltInSetup else {})
    assert_a_trial_is_the_fit(model, callbacks, tried, by_hand)


def test_only_the_epochs_count_that_a_checkpoint_looks_at():
    def callbacks():
        return [ModelCheckpoint(monitor="val_loss", every_n_epochs=2)]

    assert_a_trial_is_the_fit(Job, callbacks, {}, lambda model: None, enable_checkpointing=True)


@pytest.mark.parametrize(
    "make", [*(lambda name=name: Job(schedule=name) for name in ("cosine", "one cycle", "stairs")), Manual]
)
def test_a_share_plays_the_whole_schedule_faster(make):
    model = seeded(make)
    with finders.trial_runs(make_trainer(max_epochs=8), model) as run:
        run({})
        whole = [rate for _, _, rate, _ in rates(True)]
        run({}, share=0.5)
        RATES.clear()
        trial = run({}, share=0.25)
    assert (trial.steps, trial.curve[-1][0]) == (10, 10)
    assert [rate for _, _, rate, _ in rates(True)] == pytest.approx(whole[::4])
    assert [epoch for epoch, *_ in rates(True)] == [step // 5 for step in range(0, 40, 4)]


def test_a_share_sees_the_runs_global_step_and_all_its_epochs_and_new_samples():
    hooks = []
    watcher = pl.callbacks.LambdaCallback(
        on_train_epoch_start=lambda trainer, model: kit.JOURNAL.append(("start", None, trainer.current_epoch)),
        on_train_end=lambda *_: hooks.append("end"),
    )
    with finders.trial_runs(make_trainer(watcher, max_epochs=10), seeded(Job, rows=80)) as run:
        run({}, share=0.5)
        RATES.clear(), kit.JOURNAL.clear()
        run({}, share=0.05)
    assert [step for _, step, *_ in rates(True)] == [0, 20, 40, 60, 80]
    assert [step[2] for step in kit.JOURNAL if step[0] == "start"] == list(range(9))
    assert len({tuple(row) for step in kit.steps(trial=True) for row in step[4]}) == 40


def test_it_leaves_no_trace_and_writes_nothing():
    def fit(tries):
        model = seeded(Job, schedule="cosine", noise=0.1)
        trainer = make_trainer(ModelCheckpoint("kept", monitor="val_loss"), enable_checkpointing=True, logger=True)
        if tries:
            with unchanged(trainer, model), finders.trial_runs(trainer, model) as run:
                run({"lr": 0.1, "head.0.p": 0.5}), run({"batch_size": 4}, share=0.3)
                assert (model.hparams.lr, model.head[0].p) == (0.01, 0.2)
            assert not os.path.exists("kept")
        trainer.fit(model)
        return outcome(trainer, model)

    assert fit(True) == fit(False)


HOOKS = {
    "on_fit_start": (1, 20),
    "on_train_epoch_start": (2, 15),
    "on_train_batch_start": (8, 13),
    "on_train_batch_end": (7, 13),
    "on_validation_end": (3, 10),
    "on_train_epoch_end": (2, 10),
}


@pytest.mark.parametrize("schedule", ["cosine", "one cycle", "stairs", "plateau"])
@pytest.mark.parametrize("hook", HOOKS)
def test_in_mid_run_a_trial_is_the_rest_of_the_run_and_does_not_disturb_it(hook, schedule):
    def try_out(trainer, model):
        with finders.trial_runs(trainer, model, monitor="val_loss") as run:
            short = run({"lr": 0.1}, share=0.5)
            RATES[:] = [each for each in RATES if not each[0]]
            return short, run({"lr": 0.02, "weight_decay": 0.3})

    def fit(search):
        at, model = At(hook, search, HOOKS[hook][0]), seeded(Job, schedule=schedule)
        trainer = make_trainer(at, max_epochs=4)
        trainer.fit(model)
        return at.results[0], outcome(trainer, model)

    plain, left = fit(lambda *_: None)[1], HOOKS[hook][1]
    (short, whole), disturbed = fit(try_out)
    assert disturbed == plain
    assert (whole.steps, short.steps, whole.curve[-1][0]) == (left, round(left / 2), left)
    tried, real = rates(True), rates(False)[-left:]
    assert [each[:2] for each in tried] == [each[:2] for each in real]
    assert {each[3] for each in tried} == {0.3}
    compared = 1 if schedule == "plateau" else left  # later plateaus depend on the loss
    if (hook, schedule) != ("on_train_epoch_end", "plateau"):
        assert [each[2] for each in tried][:compared] == pytest.approx([2 * each[2] for each in real][:compared])


def test_in_mid_run_the_optimizer_keeps_its_state():
    def try_out(trainer, model):
        with finders.trial_runs(trainer, model) as run:
            return run({}).curve, run({"weight_decay": 0.0}).curve

    live, rebuilt = during_fit(try_out, seeded(Job, schedule="one cycle"))
    assert live == rebuilt


def test_a_trial_goes_on_from_a_checkpoint():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(seeded(Job))
    trainer.save_checkpoint("one.ckpt")
    with finders.trial_runs(make_trainer(max_epochs=3), seeded(Job), ckpt_path="one.ckpt") as run:
        assert run({"lr": 0.05}).steps == 10
    assert rates(True)[0] == (1, 5, 0.05, 0.0)


def test_groups_that_cannot_be_built_again_are_refused_in_mid_run():
    def try_out(trainer, model):
        trainer.optimizers[0].add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
        with (
            pytest.raises(snapshot.UsageError, match=r"other parameter groups.*before the fit"),
            finders.trial_runs(trainer, model) as run,
        ):
            run({"weight_decay": 0.1})
        return True

    assert during_fit(try_out, seeded(Job))


@pytest.mark.parametrize(("maximize", "worst"), [(False, math.inf), (True, -math.inf)])
def test_a_trial_that_diverges_has_the_worst_score(maximize, worst):
    with finders.trial_runs(make_trainer(), seeded(Job), monitor="val_loss", maximize=maximize) as run:
        assert [run({"lr": 1e30}, share).score for share in (1, 0.5)] == [worst] * 2
        assert math.isfinite(run({}).score)


@pytest.mark.parametrize(
    ("settings", "share", "message"),
    [
        ({"weight_deacy": 0.1}, 1, "`weight_deacy` is no attribute.*Did you mean `weight_decay`"),
        ({"haed.0.p": 0.1}, 1, "Did you mean `head.0.p`"),
        ({"head.0.pp": 0.1}, 1, "Did you mean `head.0.p`"),
        ({"lr": "1e-3"}, 1, "`lr` is a number.*'1e-3' is text"),
        ({"betas": 0.9}, 1, "`betas` is .0.9, 0.99., and 0.9 is one number"),
        ([("lr", 1)], 1, "Give a dict"),
        ({}, 0, "share=0 cannot"),
        ({}, 25, "share=25 cannot"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(settings, share, message):
    with finders.trial_runs(make_trainer(num_sanity_val_steps=0), seeded(Job)) as run:
        with no_steps(), pytest.raises(snapshot.UsageError, match=message):
            run(settings, share)
        assert run({}).steps == 15


def test_a_setting_that_changes_nothing_is_refused():
    with finders.trial_runs(make_trainer(), seeded(Job)) as run:
        assert run({}).curve == run({}).curve == run({"weight_decay": 1e-12}).curve  # it does reach the optimizer
        with pytest.raises(snapshot.UsageError, match=r"`unused` changed nothing.*`__init__` may have used it up"):
            run({"unused": 2})


def test_the_block_may_draw_at_random_and_gets_the_same_batches():
    with finders.trial_runs(make_trainer(), seeded(Job, noise=0.1)) as run:
        drawn = [(random.random(), run({}).score) for _ in range(2)]
    assert drawn[0][0] != drawn[1][0] and drawn[0][1] == drawn[1][1]


def test_run_is_refused_outside_its_block_and_its_thread():
    def elsewhere():
        with pytest.raises(snapshot.UsageError, match="only inside its `with` block"):
            run({})
        refusals.append(True)

    refusals = []
    with finders.trial_runs(make_trainer(), seeded(Job)) as run:
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
    elsewhere()
    assert refusals == [True, True]


def test_a_run_that_is_over_is_refused():
    trainer, model = make_trainer(max_epochs=1), seeded(Job)
    trainer.fit(model)
    with pytest.raises(snapshot.UsageError, match="The run is over"):
        finders.trial_runs(trainer, model).__enter__()


def test_a_schedule_that_the_model_keeps_plays_too():
    class Keeps(Job):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.own = lr_scheduler.LinearLR(optimizer, 1, 0, 40)
            return optimizer

        def on_train_batch_end(self, *_):
            self.own.step()

    with finders.trial_runs(make_trainer(max_epochs=8), seeded(Keeps)) as run:
        run({}, share=0.1)
    assert [rate for _, _, rate, _ in rates(True)[-4:]] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
