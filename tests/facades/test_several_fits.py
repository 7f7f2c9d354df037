"""A script that fits several times with one Trainer is the same under AutoResume, however often it is started."""

import contextlib
import re

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

import facades
import snapshot
from tests.facades.test_auto_resume import At, Crash, crash, names
from tests.facades.test_script_values import is_stored
from tests.kit import Blobs, Classifier, as_lists, make_trainer, seeded, steps

pytestmark = pytest.mark.slow


def unfreezes(trainer, model):
    model.backbone.requires_grad_(False)
    trainer.fit(model, DataLoader(Blobs(seed=2), 8, shuffle=True))
    model.backbone.requires_grad_(True)
    model.head[1].reset_parameters()
    model.hparams.lr /= 10
    trainer.max_epochs = trainer.current_epoch + 2
    trainer.fit(model, DataLoader(Blobs(seed=3), 8, shuffle=True))


def validates_in_rounds(trainer, model):
    scores = []
    for trainer.max_epochs in range(1, 5):
        trainer.fit(model)
        scores += trainer.validate(model, verbose=False)
    return scores


def keeps_the_optimizers(trainer, model):
    trainer.fit(model)
    trainer.max_epochs += 2
    trainer.fit(model, keep_optimizers=True)


def takes_a_new_model(trainer, model):
    trainer.fit(model)
    trainer.max_epochs = 4
    trainer.fit(Classifier(lr=0.003))


def stops_early_first(trainer, model):
    trainer.max_epochs = 4
    trainer.callbacks.insert(0, EarlyStopping("val_loss", min_delta=9, patience=1))
    trainer.fit(model)
    trainer.should_stop, trainer.early_stopping_callback.patience, model.hparams.lr = False, 9, 0.003
    trainer.fit(model)


def scores_the_best_between(trainer, model):
    trainer.callbacks.append(ModelCheckpoint(f"saved{len(trainer.callbacks)}"))
    trainer.fit(model)
    scores = trainer.test(model, ckpt_path="best", verbose=False)
    trainer.max_epochs = 4
    trainer.fit(model)
    return scores


class Steepens(Classifier):
    def training_step(self, batch, batch_idx):  # so each search has another answer
        return super().training_step(batch, batch_idx) * 10**self.current_epoch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def searches_in_both(trainer, model):
    trainer.limit_val_batches, model = 0, seeded(Steepens)
    trainer.callbacks.append(facades.LearningRateFinder(num_training_steps=10, epochs=[0, 1]))
    keeps_the_optimizers(trainer, model)


def searches_as_each_fit_starts(trainer, model, callback=None):
    trainer.limit_val_batches, model = 0, seeded(Steepens)
    trainer.callbacks.append(callback or facades.LearningRateFinder(num_training_steps=10))
    trainer.fit(model)
    trainer.max_epochs += 2
    trainer.fit(model)


def finetunes_in_both(trainer, model):
    searches_as_each_fit_starts(
        trainer, model, facades.Finetuning(("freeze_unfreeze", 1), lr_find={"num_training": 10})
    )


def start(script, url, crash_at=None):
    At.step, At.action = crash_at, crash
    resume = [facades.AutoResume(url, every_n_steps=1, keep=1)] if url else []
    trainer = make_trainer(At(), *resume, cls=facades.Trainer, max_epochs=2)
    with contextlib.suppress(Crash):
        return script(trainer, seeded()), as_lists(dict(trainer.lightning_module.state_dict())), trainer.global_step


@pytest.mark.parametrize("crashes", [(), (7,), (10,), (7, 12, 17)])
@pytest.mark.parametrize(
    "script",
    [
        unfreezes,
        validates_in_rounds,
        keeps_the_optimizers,
        takes_a_new_model,
        stops_early_first,
        scores_the_best_between,
        searches_in_both,
        searches_as_each_fit_starts,
        finetunes_in_both,
    ],
)
def test_each_start_ends_as_the_script_does_without_auto_resume(script, crashes):
    expected = start(script, None)
    assert [start(script, "runs", step) for step in (*crashes, None)][-1] == expected
    assert start(script, "runs") == expected and not steps()
    assert snapshot.latest("runs").loops.global_step == 20
    assert len(names()) == (4 if script is validates_in_rounds else 2)


def test_one_longer_fit_goes_on_from_the_newest_snapshot():
    start(keeps_the_optimizers, "runs", crash_at=17)

    def one_fit(trainer, model):
        trainer.max_epochs = 4
        trainer.fit(model)

    ended = start(one_fit, "runs")
    assert len(steps()) == 3 and ended == start(one_fit, None)


@pytest.mark.parametrize(("edit", "why"), [({"max_epochs": 3}, "cannot be given"), ({"lr": 0.1}, "between the fits")])
def test_an_edit_of_a_fit_that_has_ended_is_refused(edit, why):
    def edited(trainer, model):
        trainer.max_epochs, model.hparams.lr = edit.get("max_epochs", 2), edit.get("lr", model.hparams.lr)
        keeps_the_optimizers(trainer, model)

    start(keeps_the_optimizers, "runs", crash_at=12)
    with pytest.raises(snapshot.UsageError, match=f"has gone on to a later fit.*{why}"):
        start(edited, "runs")
    assert start(keeps_the_optimizers, "runs") == start(keeps_the_optimizers, None)


def searches_late(trainer, model):
    trainer.limit_val_batches, trainer.max_epochs = 0, 4
    trainer.callbacks.append(facades.LearningRateFinder(num_training_steps=10, epochs=[1]))
    trainer.fit(model)


def test_a_second_attempt_in_one_process_leaves_a_tuned_rate_for_the_restart():
    def tries_again(trainer, model):
        with contextlib.suppress(Crash):
            searches_late(trainer, model)
        At.step = 13
        trainer.fit(model)

    start(tries_again, "runs", crash_at=7)
    assert start(searches_late, "runs") == start(searches_late, None)


def test_a_rate_that_is_edited_before_a_second_attempt_replaces_the_tuned_one():
    def tries_again(trainer, model):
        with contextlib.suppress(Crash):
            searches_late(trainer, model)
        model.hparams.lr = 1e-5
        trainer.fit(model)
        return trainer.optimizers[0].param_groups[0]["lr"]

    assert start(tries_again, "runs", crash_at=7)[0] == 1e-5


def test_an_edit_of_a_tuned_rate_is_named_plainly(caplog):
    def tunes(rate):
        def script(trainer, model):
            model.hparams.lr = rate
            facades.Tuner(trainer).lr_find(model, num_training=10, rule="minimum")
            trainer.fit(model)

        return script

    start(tunes(0.01), "runs", crash_at=3)
    with caplog.at_level("INFO"):
        start(tunes(0.003), "runs")
    assert re.search(r"these edits: lr from 0.01 to 0.003, the rate from \S{1,12} to 0.003", caplog.text)


def test_a_tuned_rate_that_goes_by_the_batch_size_follows_an_edit_of_that():
    class Scales(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.lr * self.hparams.batch_size / 8)

    def rate_at(size):
        def script(trainer, _):
            searches_late(trainer, seeded(Scales, batch_size=size))
            return trainer.optimizers[0].param_groups[0]["lr"]

        return script

    start(rate_at(8), "runs", crash_at=7)
    assert start(rate_at(4), "runs")[0] == pytest.approx(start(rate_at(8), None)[0] / 2) != 0.005


def test_a_password_that_the_script_sets_between_two_fits_is_not_stored():
    def connects(trainer, model):
        trainer.fit(model)
        model.database, trainer.max_epochs = "postgres://ann:made-up@localhost/rows", 4
        trainer.fit(model)

    start(connects, "runs", crash_at=12)
    assert start(connects, "runs") == start(connects, None) and not is_stored("made-up")


class Weighted(Steepens):
    """Its schedule is made for the length of the run, and so for the size that a fit begins with."""

    weight, note = 1.0, ""

    def training_step(self, batch, batch_idx):
        return Classifier.training_step(self, batch, batch_idx) * self.weight * 2 ** min(2, self.current_epoch)

    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps / 2)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


FINDERS = {
    "none": list,
    "a rate": lambda: [facades.LearningRateFinder(num_training_steps=10, epochs=[0])],
    "a rate in both fits": lambda: [facades.LearningRateFinder(num_training_steps=10, epochs=[0, 2])],
    "a size": lambda: [facades.BatchSizeFinder(epochs=[0])],
    "a size in both fits": lambda: [facades.BatchSizeFinder()],
}


def sets_between(finder, keep_optimizers=False, **values):
    def script(trainer, _):
        model, crashes = seeded(Weighted, batch_size=4, limit=12), At.step is not None
        trainer.callbacks += FINDERS[finder]()
        trainer.limit_val_batches = 0
        trainer.fit(model)
        model.hparams.update(lr=values.get("lr", 1e-3), batch_size=values.get("batch_size", 5))
        model.weight, model.note = values.get("weight", 0.5), values.get("note", "a made-up remark")
        trainer.max_epochs, At.step = 4, trainer.global_step + 3 if crashes else None
        trainer.fit(model, keep_optimizers=keep_optimizers)
        used = {"lr": trainer.optimizers[0].param_groups[0]["initial_lr"], "weight": model.weight, "note": model.note}
        return used | {"batch_size": trainer.train_dataloader.batch_size}

    return script


@pytest.mark.parametrize(
    ("finder", "keep_optimizers"), [*((each, False) for each in FINDERS), ("a rate in both fits", True)]
)
def test_what_the_script_sets_between_two_fits_is_not_stored_and_is_no_edit(finder, keep_optimizers):
    script = sets_between(finder, keep_optimizers)
    start(script, "runs", crash_at=1000)
    assert not is_stored("made-up remark")
    assert start(script, "runs") == start(script, None)


@pytest.mark.parametrize("finder", ["none", "a rate", "a size"])
def test_an_edit_between_two_fits_reaches_the_later_one(finder):
    edits = {"lr": 1e-4, "batch_size": 2, "weight": 0.25, "note": "another"}
    start(sets_between(finder), "runs", crash_at=1000)
    assert start(sets_between(finder, **edits), "runs")[0] == pytest.approx(edits)


def test_a_number_may_be_set_beside_what_the_first_fit_has_added():
    class Remembers(Classifier):
        def on_train_epoch_end(self):
            self.last_loss, self.history = 0.25, [self.current_epoch]

    def script(trainer, model):
        model.__class__ = Remembers
        trainer.fit(model)
        model.limit, trainer.max_epochs = 100, 4
        trainer.fit(model)

    start(script, "runs", crash_at=13)
    assert start(script, "runs") == start(script, None)


def test_an_edit_before_a_second_attempt_reaches_it():
    def tries_again(trainer, _):
        model = seeded(Weighted)
        model.weight = 1.0
        with contextlib.suppress(Crash):
            trainer.fit(model)
        model.weight, At.step = 0.5, None
        trainer.fit(model)
        return model.weight

    assert start(tries_again, "runs", crash_at=7)[0] == 0.5


def test_freezing_before_a_second_attempt_is_refused_until_it_is_undone():
    def tries_again(trainer, model):
        with contextlib.suppress(Crash):
            trainer.fit(model)
        model.backbone.requires_grad_(False)
        At.step = None
        with pytest.raises(snapshot.UsageError, match="frozen parameters from 0 to 4"):
            trainer.fit(model)
        model.backbone.requires_grad_(True)
        trainer.fit(model)

    assert start(tries_again, "runs", crash_at=7) == start(lambda trainer, model: trainer.fit(model), None)
