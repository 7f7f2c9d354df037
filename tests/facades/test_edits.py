"""A script is edited between two starts. Each edit is used, or refused."""

import contextlib
import functools
import logging
import warnings
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import BackboneFinetuning, EarlyStopping, ModelCheckpoint
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import snapshot
from facades import AutoResume, BatchSizeFinder, LearningRateFinder, Trainer, Tuner
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import Blobs, Classifier, make_trainer, outcome, seeded, sizes

pytestmark = pytest.mark.slow

RATES = []
SCHEDULES = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "linear": lambda optimizer, steps: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps),
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps),
}
FIXED = {"fixed": lambda optimizer, steps: SCHEDULES["lambda"](optimizer, 15)}


class OwnDecay(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, steps):
        self.steps = steps
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (1 - self.last_epoch / self.steps) for rate in self.base_lrs]


BY_THE_LENGTH = {
    "milestones": lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4]),
    "stairs": lambda optimizer, steps: lr_scheduler.StepLR(optimizer, steps // 4, 0.5),
    "exponential": lambda optimizer, steps: lr_scheduler.ExponentialLR(optimizer, 0.01 ** (1 / steps)),
    "restarts": lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, steps // 2),
    "cyclic": lambda optimizer, steps: lr_scheduler.CyclicLR(optimizer, 1e-4, 0.01, steps // 2),
    "the user's": OwnDecay,
}


def stored_files():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


class Model(Classifier):
    def __init__(self, lr=0.01, batch_size=8, rows=40, decay=0.0, optimizer="Adam", schedule=None):
        super().__init__(lr, batch_size, rows)
        self.save_hyperparameters("lr", "batch_size", "decay", "optimizer", "schedule")

    def configure_optimizers(self):
        hparams = self.hparams
        optimizer = getattr(torch.optim, hparams.optimizer)(self.parameters(), hparams.lr, weight_decay=hparams.decay)
        if hparams.schedule is None:
            return optimizer
        schedule = (SCHEDULES | FIXED | BY_THE_LENGTH)[hparams.schedule](
            optimizer, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        RATES.append(optimizer.param_groups[0]["lr"])


class Start:
    """One start of the script, with what it said."""

    def __init__(self, caplog):
        self._caplog = caplog
        caplog.set_level(logging.INFO)

    def __call__(self, *callbacks, crash_at=None, model=None, before=None, **flags):
        At.step, At.action = crash_at, crash
        self.model = seeded(Model, **model or {})
        flags["enable_checkpointing"] = any(isinstance(each, ModelCheckpoint) for each in callbacks)
        self.trainer = make_trainer(At(), *callbacks, AutoResume("runs", every_n_steps=1), **flags)
        if before:
            before(self.trainer, self.model)
        RATES.clear()
        self._caplog.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.trainer.fit(self.model)
            except Crash:
                assert crash_at is not None
        self.warned = [str(each.message) for each in caught if "lightning" not in each.filename]
        self.announced = [each for each in self._caplog.messages if "edits" in each]


@pytest.fixture
def start(caplog):
    return Start(caplog)


@pytest.mark.parametrize("schedule", [None, *SCHEDULES])
def test_without_an_edit_nothing_is_said(start, schedule):
    for step in (7, 9, None):
        start(EarlyStopping("val_loss", patience=9), crash_at=step, model={"schedule": schedule})
        assert not start.warned and not start.announced


@pytest.mark.parametrize("schedule", [None, "cosine", "lambda"])
def test_a_new_rate_is_the_top_of_the_schedule_and_is_used_once(start, schedule):
    make_trainer().fit(seeded(Model, lr=0.002, schedule=schedule))
    by_hand = RATES[-15:]
    start(crash_at=7, model={"schedule": schedule})
    start(crash_at=11, model={"schedule": schedule, "lr": 0.002})
    assert pytest.approx(by_hand[7:11]) == RATES and start.model.hparams.lr == 0.002
    assert len(start.announced) == 1 and "lr from 0.01 to 0.002" in start.announced[0] and not start.warned
    start(model={"schedule": schedule, "lr": 0.002})
    assert pytest.approx(by_hand[11:]) == RATES and not start.announced and not start.warned


@pytest.mark.parametrize("how", ["callback", "tuner"])
def test_a_tuned_rate_is_no_edit_and_gives_way_to_one(start, how):
    def run(lr, step):
        tuner = (lambda trainer, model: Tuner(trainer).lr_find(model, num_training=5)) if how == "tuner" else None
        finder = [] if tuner else [LearningRateFinder(num_training_steps=5)]
        start(*finder, crash_at=step, model={"lr": lr}, before=tuner)
        return RATES[-1]

    tuned = run(1e-5, 4)
    assert run(1e-5, 7) == tuned != 1e-5 and not start.announced
    assert run(3e-3, 10) == pytest.approx(3e-3) and start.announced
    assert run(3e-3, None) == pytest.approx(3e-3) and not start.announced


@pytest.mark.parametrize("plateau", [False, True])
@pytest.mark.parametrize("how", ["callback", "later", "tuner", "named"])
def test_a_tuned_rate_gives_way_to_an_edit_of_a_literal_or_of_another_attribute(how, plateau):
    def run(rate, step):
        class Literal(Model):
            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), self.eta if how == "named" else rate)
                schedule = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
                return {"optimizer": optimizer} | ({"lr_scheduler": schedule} if plateau else {})

        At.step, At.action, model = step, crash, seeded(Literal)
        del model.hparams["lr"]
        options = {"later": {"epochs": [1]}, "named": {"attr_name": "eta"}}.get(how, {})
        model.eta = rate if how == "named" else None
        finder = [] if how == "tuner" else [LearningRateFinder(min_lr=1e-2, num_training_steps=5, **options)]
        trainer = make_trainer(At(), *finder, AutoResume("runs", every_n_steps=1), cls=Trainer)
        if how == "tuner":
            trainer.tune(model)
        with contextlib.suppress(Crash):
            trainer.fit(model)
        return RATES[-1]

    tuned = run(1e-5, 7)
    assert run(1e-5, 9) == tuned > 1e-4
    assert [run(3e-3, 11), run(3e-3, 13), run(1e-5, None)] == pytest.approx([3e-3, 3e-3, 1e-5])


def test_an_edit_of_a_compared_class_reaches_the_model_as_a_class():
    class Activates(Model):
        def forward(self, x):
            return super().forward(self.layer()(x))

    def run(layer, step):
        At.step, At.action, model = step, crash, seeded(Activates)
        model.layer = layer
        trainer = make_trainer(At(), AutoResume("runs", every_n_steps=1))
        Tuner(trainer).compare(model, {"layer": [torch.nn.ReLU]})
        with contextlib.suppress(Crash):
            trainer.fit(model)
        return model.layer

    run(torch.nn.Tanh, 7)
    assert [run(torch.nn.GELU, 9), run(torch.nn.GELU, None)] == [torch.nn.GELU] * 2


@pytest.mark.parametrize("how", ["callback", "tuner"])
@pytest.mark.parametrize("name", ["batch_size", "rows_per_step"])
def test_a_tuned_size_gives_way_to_an_edit_under_any_name(name, how):
    class Named(Model):
        def train_dataloader(self):
            return DataLoader(self.train_set, self.hparams[name])

    def run(size, step):
        At.step, At.action, model = step, crash, seeded(Named)
        model.hparams[name], options = size, {"batch_arg_name": name, "max_val": 10}
        finder = [BatchSizeFinder(**options)] if how == "callback" else []
        trainer = make_trainer(At(), *finder, AutoResume("runs", every_n_steps=1))
        if not finder:
            Tuner(trainer).scale_batch_size(model, **options)
        with contextlib.suppress(Crash):
            trainer.fit(model)
        return set(sizes())

    assert [run(4, 3), run(4, 5), run(2, 9), run(2, None)] == [{10}, {10}, {2}, {2}]


def test_a_thawed_backbone_follows_a_new_rate():
    def backbone_rate(step, lr):
        At.step, At.action = step, crash
        finetuning = BackboneFinetuning(1, lambda_func=lambda epoch: 1, should_align=False)
        trainer = make_trainer(At(), finetuning, AutoResume("runs", every_n_steps=1))
        with contextlib.suppress(Crash):
            trainer.fit(seeded(lr=lr))
        return trainer.optimizers[0].param_groups[1]["lr"]

    before = backbone_rate(7, 0.01)
    assert backbone_rate(None, 0.002) == pytest.approx(before / 5)


def test_half_the_size_and_twice_the_accumulation_go_on_with_the_epochs_other_rows(start):
    start(crash_at=7)
    start(model={"batch_size": 4}, accumulate_grad_batches=2)
    assert sizes(epoch=1) == [4] * 6 and sizes(epoch=2) == [4] * 10 and start.trainer.global_step == 15
    assert (
        "batch_size from 8 to 4" in start.announced[0] and "accumulate_grad_batches from 1 to 2" in start.announced[0]
    )
    assert not start.warned


def test_a_restart_after_a_new_size_is_exact(start, tmp_path, monkeypatch):
    def run(folder, *crashes):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        start(crash_at=6, model={"schedule": "cosine"})
        for step in (*crashes, None):
            start(crash_at=step, model={"schedule": "cosine", "batch_size": 3})
        return outcome(start.trainer, start.model) | {"steps": None}

    assert run("once") == run("again", 9, 20)


@pytest.mark.parametrize("stream", [False, True])
def test_loaders_that_are_passed_in_get_their_new_sizes(stream):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(Blobs().x, Blobs().y, strict=True)

    def run(step, train_size, val_size):
        At.step, At.action = step, crash
        model, trainer = seeded(Model), make_trainer(At(), AutoResume("runs", every_n_steps=1), max_epochs=4)
        with contextlib.suppress(Crash):
            trainer.fit(model, DataLoader(Stream() if stream else Blobs(), train_size), DataLoader(Blobs(16), val_size))

    run(7, 8, 8)
    run(9, 4, 16)
    first = sum(sizes(epoch=1))
    run(None, 4, 16)
    assert first + sum(sizes(epoch=1)) == 24 and sizes(epoch=2) == [4] * 10 and sizes("val", epoch=3) == [16]


def test_a_size_that_must_wait_for_the_next_epoch_outlasts_another_restart(caplog):
    class TwoLoaders(Model):
        def train_dataloader(self):
            return [super().train_dataloader(), super().train_dataloader()]

        def training_step(self, batches, batch_idx):
            return super().training_step(batches[0], batch_idx)

    def run(step, size):
        At.step, At.action = step, crash
        with contextlib.suppress(Crash):
            make_trainer(At(), AutoResume("runs", every_n_steps=1)).fit(seeded(TwoLoaders, batch_size=size))
        return sizes()

    caplog.set_level(logging.INFO)
    assert [run(7, 8), run(9, 4), run(12, 4), run(None, 4)] == [[8] * 7, [8] * 2, [8, 4, 4], [4] * 8]
    assert caplog.text.count("get their new size with the next epoch") == 2


def test_clipping_is_used(start):
    start(crash_at=7)
    start(gradient_clip_val=0.5)
    assert start.trainer.gradient_clip_val == 0.5 and "gradient_clip_val from None to 0.5" in start.announced[0]


@pytest.mark.parametrize("crash_at", [7, None])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_more_epochs_stretch_the_schedule(start, schedule, crash_at):
    start(crash_at=crash_at, model={"schedule": schedule})
    start(model={"schedule": schedule}, max_epochs=6)
    assert start.trainer.global_step == 30 and "max_epochs from 3 to 6" in start.announced[0] and not start.warned
    assert sorted(RATES[-12:], reverse=True) == RATES[-12:] and RATES[-2] > 0 and RATES[-1] < 0.001 < RATES[0]


def test_more_patience_continues_a_run_that_had_stopped(start):
    for patience, epochs in ((1, 2), (1, 2), (3, 4)):
        start(EarlyStopping("val_loss", min_delta=10, patience=patience), max_epochs=9)
        assert start.trainer.current_epoch == epochs
    assert "patience from 1 to 3" in start.announced[0]


def test_more_time_continues_a_run_whose_time_was_up(start):
    start(max_time={"microseconds": 1})
    assert start.trainer.current_epoch == 1
    start(max_time={"hours": 1})
    assert start.trainer.current_epoch == 3


@pytest.mark.parametrize("schedule", [None, "cosine"])
def test_a_weight_decay_reaches_the_optimizer_and_is_announced_once(start, schedule):
    start(crash_at=7, model={"schedule": schedule})
    start(crash_at=9, model={"schedule": schedule, "decay": 0.1})
    assert "decay from 0.0 to 0.1" in start.announced[0] and not start.warned
    start(model={"schedule": schedule, "decay": 0.1})
    assert start.trainer.optimizers[0].param_groups[0]["weight_decay"] == start.model.hparams.decay == 0.1
    assert not start.announced


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_weights_of_another_precision_are_refused(start, precision):
    start(crash_at=7)
    with pytest.raises(snapshot.UsageError, match=r"the precision of the weights from \['torch.float32'\]"):
        start(precision=precision)
    start(precision="bf16-mixed")
    assert start.trainer.current_epoch == 3


def test_a_stored_answer_is_shown_as_such(start, caplog):
    def tune(trainer, model):
        Tuner(trainer).scale_batch_size(model, max_val=8)
        shown.append("An earlier start has found this" in caplog.text)

    shown = []
    start(crash_at=7, before=tune)
    start(before=tune)
    assert shown == [False, True]


def test_a_finder_that_comes_too_late_says_so(start):
    start(crash_at=7)
    start(BatchSizeFinder(max_val=16), LearningRateFinder(epochs=[2], num_training_steps=10))
    assert start.announced[0].count(" is new") == 2 and start.announced[0].count("needs `epochs=`") == 1
    assert start.model.hparams.batch_size == 8


@pytest.mark.parametrize("edit", [{"optimizer": "NAdam"}, {"schedule": "cosine"}])
def test_an_edit_that_cannot_be_used_is_refused_with_nothing_changed(start, edit):
    start(crash_at=7)
    before = stored_files()
    with pytest.raises(snapshot.UsageError, match=r"cannot go on with these edits: the .* of the optimizer"):
        start(model=edit)
    torch.testing.assert_close(start.model.state_dict(), seeded(Model).state_dict(), rtol=0, atol=0)
    assert stored_files() == before


@pytest.mark.parametrize("schedule", ["one cycle", "lambda"])
@pytest.mark.parametrize("crash_at", [7, 9, 10])
@pytest.mark.parametrize("rows", [16, 80])
def test_data_of_another_length_is_used_and_the_schedule_ends_with_it(start, rows, crash_at, schedule):
    start(crash_at=crash_at, model={"schedule": schedule}, max_epochs=5)
    start(model={"rows": rows, "schedule": schedule}, max_epochs=5)
    assert sum(sizes(epoch=2)) == sum(sizes(epoch=4)) == rows and "train_set.x" in start.announced[0]
    assert 0 < RATES[-1] < 0.002


@pytest.mark.parametrize("crash_at", [6, 7, 10])
@pytest.mark.parametrize("size", [2, 4, 20])
def test_a_lambda_that_follows_the_length_ends_with_the_run_at_a_new_size(start, size, crash_at):
    start(crash_at=crash_at, model={"schedule": "lambda"}, max_epochs=4)
    start(model={"schedule": "lambda", "batch_size": size}, max_epochs=4)
    total = 4 * 40 // size
    assert RATES[::-1] == pytest.approx([0.01 * (left + 1) / total for left in range(len(RATES))]) and not start.warned


@pytest.mark.parametrize("schedule", BY_THE_LENGTH)
def test_a_schedule_that_is_made_for_the_length_keeps_its_course_at_a_new_size(start, schedule):
    make_trainer(max_epochs=4).fit(seeded(Model, schedule=schedule))
    unbroken, rates = RATES[-15:], []
    start(crash_at=5, model={"schedule": schedule}, max_epochs=4)
    for crash_at in (12, None):  # the second restart has no edit
        start(crash_at=crash_at, model={"schedule": schedule, "batch_size": 4}, max_epochs=4)
        rates += RATES
    assert rates[::2] == pytest.approx(unbroken) and not start.warned


@pytest.mark.parametrize("in_two_restarts", [False, True])
@pytest.mark.parametrize("schedule", ["the user's", "milestones", "cyclic"])
def test_such_a_schedule_follows_a_new_size_and_a_new_limit(start, schedule, in_two_restarts):
    edited = {"schedule": schedule, "batch_size": 4}
    make_trainer(max_epochs=6).fit(seeded(Model, **edited))
    fresh = RATES[-39:]
    start(crash_at=5, model={"schedule": schedule}, max_epochs=4)
    if in_two_restarts:
        start(crash_at=15, model=edited, max_epochs=4)
    start(model=edited, max_epochs=6)
    assert RATES[-39:] == pytest.approx(fresh)


@pytest.mark.parametrize("epochs", [3, 8])
def test_milestones_that_move_with_the_limit_count_once(start, epochs):
    make_trainer(max_epochs=epochs).fit(seeded(Model, schedule="milestones"))
    fresh = RATES[-(5 * epochs - 13) :]
    start(crash_at=13, model={"schedule": "milestones"}, max_epochs=4)
    start(model={"schedule": "milestones"}, max_epochs=epochs)
    assert pytest.approx(fresh) == RATES


def test_a_restart_tells_a_schedule_of_no_group_that_it_did_not_know():
    class Head(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.head.parameters())
            return [optimizer], [lr_scheduler.MultiStepLR(optimizer, [self.trainer.max_epochs // 2])]

    for At.step, epochs in ((7, 4), (9, 4), (None, 8)):
        At.action = crash
        trainer = make_trainer(At(), BackboneFinetuning(1), AutoResume("runs", every_n_steps=1), max_epochs=epochs)
        with contextlib.suppress(Crash):
            trainer.fit(seeded(Head))
        assert len(trainer.lr_scheduler_configs[0].scheduler.base_lrs) == 1
    assert trainer.global_step == 40 and len(trainer.optimizers[0].param_groups) == 2


def test_a_cosine_in_a_chain_is_stretched_to_a_new_limit(start, monkeypatch):
    def chained(optimizer, steps):
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, steps)]
        return lr_scheduler.ChainedScheduler(parts)

    monkeypatch.setitem(FIXED, "fixed", chained)
    start(crash_at=7, model={"schedule": "fixed"})
    start(model={"schedule": "fixed"}, max_epochs=6)
    assert sorted(RATES, reverse=True) == RATES and 0 < RATES[-1] < 1e-4


def test_an_edited_decay_is_used_beside_a_new_size(start, monkeypatch):
    for crash_at, size, gamma in ((5, 8, 0.5), (None, 4, 0.1)):
        stairs = functools.partial(lambda optimizer, _, gamma: lr_scheduler.StepLR(optimizer, 10, gamma), gamma=gamma)
        monkeypatch.setitem(FIXED, "fixed", stairs)
        start(crash_at=crash_at, model={"schedule": "fixed", "batch_size": size})
    assert pytest.approx([0.01] * 10 + [0.001] * 10) == RATES


def test_a_lambda_that_is_written_for_fixed_steps_keeps_its_course_at_a_new_size(start):
    start(crash_at=5, model={"schedule": "fixed"})
    start(model={"schedule": "fixed", "batch_size": 4})
    assert len(RATES) == 20 and RATES[10] == pytest.approx(0.01 / 3) and RATES[-1] > 0 and not start.warned


def test_a_callback_that_is_gone_is_named(start):
    start(EarlyStopping("val_loss", patience=9), crash_at=7)
    start()
    assert len(start.warned) == 1 and "EarlyStopping" in start.warned[0]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"model": {"lr": 0.1}}, "lr from 0.01 to 0.1"),
        ({"model": {"rows": 48}}, "train_set.x"),
        ({"model": {"batch_size": 4}}, "batch_size from 8 to 4"),
        ({"model": {"seed": 1}}, "the seed from 0 to 1"),
        ({"gradient_clip_val": 1.0}, "gradient_clip_val"),
    ],
)
def test_a_finished_run_refuses_another(start, edit, words):
    start()
    before = stored_files()
    with pytest.raises(snapshot.UsageError, match=f"holds a finished run.*{words}"):
        start(**edit)
    assert stored_files() == before
    start(log_every_n_steps=2)
    assert not RATES and start.trainer.global_step == 15


def test_callbacks_are_matched_by_their_keys(start):
    start(first := ModelCheckpoint("by_loss", monitor="val_loss"), crash_at=7)
    added, old = (
        ModelCheckpoint("other", monitor="train_loss", mode="max"),
        ModelCheckpoint("by_loss", monitor="val_loss"),
    )
    start(added, old, crash_at=8)
    assert (added.monitor, added.mode, added.best_model_path) == ("train_loss", "max", "")
    assert old.best_model_path == first.best_model_path != ""


def test_restore_still_puts_back_everything(start):
    start(crash_at=7)
    trainer, model = make_trainer(At(), AutoResume("other")), seeded(Model, lr=0.5)
    snapshot.restore(snapshot.latest("runs"), trainer, model)
    RATES.clear()
    trainer.fit(model)
    assert set(RATES) == {0.01}
