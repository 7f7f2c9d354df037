"""The promise, through every door: a tuned run is the run that was given the tuned values by hand."""

import logging

import pytest
import pytorch_lightning as pl
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import facades
import finders
import snapshot
from facades import BatchSizeFinder, LearningRateFinder, Tuner
from tests.kit import Blobs, Classifier, make_trainer, no_steps, outcome, seeded, sizes
from tests.limited import finishes, needs_rlimit, under_memory_limit

SHORT = {"num_training": 12}


def through_trainer(model, **flags):
    trainer = make_trainer(cls=facades.Trainer, auto_scale_batch_size=True, auto_lr_find=True, **flags)
    trainer.tune(model, lr_find_kwargs=SHORT)
    return trainer


def through_tune(model, **flags):
    trainer = make_trainer(**flags)
    facades.tune(trainer, model, scale_batch_size_kwargs={}, lr_find_kwargs=SHORT)
    return trainer


def through_tuner(model, **flags):
    trainer = make_trainer(**flags)
    Tuner(trainer).scale_batch_size(model)
    Tuner(trainer).lr_find(model, **SHORT)
    return trainer


def through_callbacks(model, **flags):
    return make_trainer(LearningRateFinder(num_training_steps=12), BatchSizeFinder(), **flags)


def through_first_epoch(model, **flags):
    return make_trainer(LearningRateFinder(num_training_steps=12, epochs=[0]), BatchSizeFinder(epochs=[0]), **flags)


DOORS = [through_trainer, through_tune, through_tuner, through_callbacks, through_first_epoch]


def scheduled(make_scheduler, interval="step", **extra):
    class Scheduled(Classifier):
        def configure_optimizers(self):
            groups = [
                {"params": self.backbone.parameters(), "lr": self.hparams.lr / 7},
                {"params": self.head.parameters()},
            ]
            optimizer = torch.optim.AdamW(groups, lr=self.hparams.lr)
            scheduler = make_scheduler(optimizer, self.hparams.lr, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": interval, **extra}]

    return Scheduled


SCHEDULES = {
    "warm-up": scheduled(lambda opt, lr, n: lr_scheduler.LambdaLR(opt, lambda step: min(step / 3, 1 - step / n))),
    "cosine": scheduled(lambda opt, lr, n: lr_scheduler.CosineAnnealingLR(opt, n)),
    "one-cycle": scheduled(lambda opt, lr, n: lr_scheduler.OneCycleLR(opt, [lr / 7, lr], total_steps=n)),
    "plateau": scheduled(
        lambda opt, lr, n: lr_scheduler.ReduceLROnPlateau(opt, patience=0), "epoch", monitor="val_loss"
    ),
    "chained": scheduled(
        lambda opt, lr, n: lr_scheduler.SequentialLR(
            opt, [lr_scheduler.LinearLR(opt, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(opt, n)], [2]
        )
    ),
}


def assert_as_by_hand(door, cls=Classifier, flags=None, **kwargs):
    model = seeded(cls, lr=1e-7, batch_size=2, limit=20, **kwargs)
    trainer = door(model, **flags or {})
    trainer.fit(model)
    tuned = outcome(trainer, model)
    assert model.hparams.batch_size == 16
    assert model.hparams.lr > 1e-4

    by_hand = seeded(cls, lr=model.hparams.lr, batch_size=16, limit=20, **kwargs)
    trainer = make_trainer(**flags or {})
    trainer.fit(by_hand)
    assert tuned == outcome(trainer, by_hand)
    assert model.hparams_initial == by_hand.hparams_initial
    return model.hparams.lr


def test_every_door_gives_the_same_run_as_by_hand():
    assert len({assert_as_by_hand(door, noise=0.1) for door in DOORS}) == 1


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_groups_and_schedules_are_built_on_the_answers(schedule):
    assert len({assert_as_by_hand(door, SCHEDULES[schedule]) for door in (through_tuner, through_callbacks)}) == 1


def test_workers_that_were_started_for_the_schedule_get_the_same_seeds():
    assert_as_by_hand(through_callbacks, SCHEDULES["cosine"], noise=0.1, workers=1)


def test_accumulation_clipping_and_the_validation_interval_follow():
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "val_check_interval": 0.5}
    assert_as_by_hand(through_callbacks, SCHEDULES["cosine"], flags, rows=96)


@pytest.mark.parametrize("door", [through_tuner, through_callbacks])
def test_the_answers_reach_loggers_and_checkpoints(door, tmp_path):
    loggers = [pl.loggers.CSVLogger("csv"), pl.loggers.TensorBoardLogger("board")]
    model = seeded(batch_size=2, limit=20)
    trainer = door(model, logger=loggers, enable_checkpointing=True)
    trainer.fit(model)
    for folder in ("csv", "board"):
        (version,) = (tmp_path / folder / "lightning_logs").iterdir()
        assert pl.core.saving.load_hparams_from_yaml(version / "hparams.yaml") == dict(model.hparams)
    assert "tuned/batch_size" in (tmp_path / "csv/lightning_logs/version_0/metrics.csv").read_text()
    assert any(b"PNG" in path.read_bytes() for path in (tmp_path / "board").rglob("events*"))
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert saved["hyper_parameters"] == {"lr": model.hparams.lr, "batch_size": 16}


def test_without_update_attr_nothing_is_applied_or_recorded(tmp_path):
    model = seeded()
    trainer = make_trainer(logger=pl.loggers.CSVLogger("csv"))
    assert Tuner(trainer).lr_find(model, update_attr=False, **SHORT).suggestion() != model.hparams.lr == 0.01
    assert not list(tmp_path.iterdir())
    finder = LearningRateFinder(num_training_steps=12, update_attr=False)
    make_trainer(finder).fit(model)
    assert (model.hparams.lr, finder.state_dict(), list(finder.results)) == (0.01, {}, [0])


def test_one_summary_says_what_why_and_where(caplog):
    logger = logging.getLogger("pytorch_lightning.snaptune")
    logger.addHandler(caplog.handler)
    try:
        Tuner(make_trainer()).scale_batch_size(Classifier(limit=20))
    finally:
        logger.removeHandler(caplog.handler)
    (message,) = {record.getMessage() for record in caplog.records if record.name == logger.name}
    assert message.splitlines() == [
        "setting     yours  new  written to",
        "batch size  8      16   Classifier.hparams.batch_size",
        "",
        "Batch size 16. It fits, and 32 does not.",
    ]


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=1000):
        super().__init__()
        self.save_hyperparameters()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(Blobs(2000), self.batch_size)

    val_dataloader = train_dataloader


def test_a_placeholder_on_the_model_does_not_hide_the_datamodule():
    model, data = Classifier(batch_size="unset", limit=300), Data()
    model.batch_size = "unset"
    limits = {f"limit_{stage}_batches": 1 for stage in ("train", "val", "test", "predict")}
    trainer = make_trainer(cls=facades.Trainer, auto_scale_batch_size=True, logger=pl.loggers.CSVLogger("."), **limits)
    found = trainer.tune(model=model, datamodule=data, scale_batch_size_kwargs={"init_val": 1000, "max_trials": 10})
    assert found == {"scale_batch_size": 250}
    assert model.batch_size == data.batch_size == data.hparams.batch_size == data.hparams_initial.batch_size == 250
    trainer.fit(model, datamodule=data)
    assert set(sizes()) == {250}


@needs_rlimit
def test_tune_then_fit_under_a_real_memory_limit():
    class Wide(Classifier):
        def forward(self, x):
            return super().forward(x) + (self.backbone(x)[:, :1] * torch.ones(100_000)).tanh().mean()

    def run(tunes):
        model, data = Wide(batch_size="unset"), Data()
        limits = {f"limit_{stage}_batches": 1 for stage in ("train", "val", "test", "predict")}
        trainer = make_trainer(cls=facades.Trainer, auto_scale_batch_size=True, **limits)
        if tunes:
            trainer.tune(model=model, datamodule=data, scale_batch_size_kwargs={"init_val": 1000, "max_trials": 10})
        return finishes(trainer, model, data), data.batch_size

    assert under_memory_limit(200, run, False) == (False, 1000)
    assert under_memory_limit(200, run, True) in [(True, 62), (True, 125)]


def test_tune_applies_nothing_if_the_second_search_fails():
    class Fails(Classifier):
        def training_step(self, batch, batch_idx):
            if self.hparams.lr != 0.01:
                raise KeyboardInterrupt
            return super().training_step(batch, batch_idx)

    model, trainer = Fails(limit=20), make_trainer()
    before = snapshot.capture(trainer, model)
    with pytest.raises(KeyboardInterrupt):
        facades.tune(trainer, model, scale_batch_size_kwargs={"effective_batch_size": 32}, lr_find_kwargs=SHORT)
    assert snapshot.diff(before, snapshot.capture(trainer, model)) == []


class NoRate(Classifier):
    def __init__(self):
        super().__init__()
        del self.hparams["lr"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda trainer: facades.tune(trainer, NoRate(), scale_batch_size_kwargs={}, lr_find_kwargs={}),
            "`lr` or `learning_rate` is on neither NoRate",
        ),
        (lambda trainer: Tuner(trainer).lr_find(NoRate()), "pass `attr_name=`"),
        (lambda trainer: Tuner(trainer).scale_batch_size(Classifier(), batch_arg_name="bs"), "`bs` is on neither"),
        (lambda trainer: facades.tune(trainer, Classifier(), lr_find_kwargs={"min_lr": 1, "max_lr": 1}), "min_lr=1"),
        (lambda trainer: facades.tune(trainer, Classifier(), lr_find_kwargs={"num_trainin": 1}), "`num_training`?"),
        (lambda trainer: facades.tune(trainer, Classifier(), scale_batch_size_kwargs=3), "Give a dict"),
        (lambda trainer: Tuner(trainer).scale_batch_size(Classifier(), mode="best"), "mode='best'"),
        (lambda trainer: Tuner(trainer).lr_find(Classifier(), method="test"), "method='test'"),
        (lambda trainer: Tuner(trainer).lr_find(Classifier(), DataLoader([])), "empty"),
        (lambda trainer: Tuner(Classifier()), "Pass a Lightning Trainer"),
        (lambda trainer: LearningRateFinder(epochs=[-1]), r"epochs=\[-1\]"),
        (lambda trainer: BatchSizeFinder(margin=1), "margin=1"),
    ],
)
def test_bad_input_is_refused_before_any_step(call, message):
    with no_steps(), pytest.raises(snapshot.UsageError, match=message):
        call(make_trainer())


def test_tune_takes_placeholders_for_both():
    model = Classifier(lr=None, batch_size=None)
    found = facades.tune(make_trainer(), model, scale_batch_size_kwargs={}, lr_find_kwargs=SHORT)
    assert dict(model.hparams) == {"lr": found["lr_find"].suggestion(), "batch_size": 40}


def test_a_callback_needs_no_attribute():
    model, finder = NoRate(), LearningRateFinder(num_training_steps=12)
    trainer = make_trainer(finder)
    trainer.fit(model)
    assert trainer.optimizers[0].param_groups[0]["lr"] == finder.optimal_lr.suggestion()


def test_an_optimizer_that_the_model_holds_is_scaled():
    model = seeded(NoRate)
    model.optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    model.configure_optimizers = lambda: model.optimizer
    rate = Tuner(make_trainer()).lr_find(model, **SHORT).suggestion()
    assert (model.optimizer.param_groups[0]["lr"], dict(model.optimizer.state)) == (rate, {})


def test_loaders_that_are_passed_in():
    loader, model = DataLoader(Blobs(64), 2), Classifier(limit=20)
    found = facades.tune(make_trainer(), model, loader, scale_batch_size_kwargs={}, lr_find_kwargs=SHORT)
    assert (found["scale_batch_size"], loader.batch_size, sizes(trial=True)[-1]) == (16, 2, 16)
    make_trainer(BatchSizeFinder()).fit(model, loader, DataLoader(Blobs(32), 2))
    assert (set(sizes()), set(sizes("val")), loader.batch_size) == ({16}, {16}, 2)


def test_accumulation_for_a_loader_that_stays_as_it_is_gets_a_warning():
    with pytest.warns(UserWarning, match=r"with_batch_size\(loader, 16\)"):
        Tuner(make_trainer()).scale_batch_size(Classifier(limit=20), DataLoader(Blobs()), effective_batch_size=32)


def test_effective_batch_size_sets_the_accumulation():
    model = Classifier(rows=96, limit=20)
    trainer = make_trainer(BatchSizeFinder(effective_batch_size=48))
    trainer.fit(model)
    assert (model.hparams.batch_size, trainer.accumulate_grad_batches, trainer.global_step) == (16, 3, 6)


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_the_callback_sizes_other_stages(method):
    model, finder = Classifier(batch_size=1, limit=5), BatchSizeFinder()
    getattr(make_trainer(finder), method)(model)
    assert (finder.optimal_batch_size, sizes({"validate": "val"}.get(method, method))) == (4, [4] * 4)


def test_fast_dev_run_searches_nothing():
    model, trainer = Classifier(), make_trainer(cls=facades.Trainer, fast_dev_run=True)
    for call in (trainer.tune, Tuner(trainer).lr_find, Tuner(trainer).scale_batch_size):
        with no_steps(), pytest.warns(UserWarning, match="fast_dev_run"):
            assert call(model) is None
    with pytest.warns(UserWarning, match="fast_dev_run"):
        through_callbacks(model, fast_dev_run=True).fit(model)
    assert sizes(trial=True) == []


def test_a_facade_inside_a_trial_applies_nothing():
    seen = []

    class Again(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append(Tuner(trainer).lr_find(module).tried)

    finders.lr_find(make_trainer(Again()), Classifier(), num_training=2)
    assert set(seen) == {False}


@pytest.mark.parametrize("find", [finders.lr_find, finders.scale_batch_size, facades.tune])
def test_a_run_whose_batches_are_limited_to_none_is_refused_by_that_limit(find):
    with pytest.raises(snapshot.UsageError, match="limit_train_batches is 0"):
        find(make_trainer(limit_train_batches=0), seeded())
