"""Searching in the middle of a run."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

import snapshot
from facades import BatchSizeFinder, LearningRateFinder
from tests.facades.test_doors import SCHEDULES
from tests.kit import JOURNAL, Blobs, Classifier, make_trainer, outcome, seeded, sizes, steps


class Shrinking(Classifier):
    """From epoch 1 on, fewer samples fit."""

    def on_train_epoch_start(self):
        self.limit = 16 if self.current_epoch == 0 else 5


class RatesSeen(pl.Callback):
    def __init__(self):
        self.rates = []

    def on_train_batch_start(self, trainer, *_):
        self.rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])


def assert_every_sample_once(epoch, count=40):
    seen = [tuple(row) for step in steps() if step[2] == epoch for row in step[4]]
    assert sorted(seen) == sorted(map(tuple, Blobs(count).x.tolist()))


@pytest.mark.parametrize("epochs", [[1, 2], lambda epoch: epoch > 0])
def test_epochs_is_a_list_or_a_predicate(epochs):
    rate, size = LearningRateFinder(num_training_steps=8, epochs=epochs), BatchSizeFinder(epochs=epochs)
    model = Shrinking()
    trainer = make_trainer(rate, size, logger=pl.loggers.CSVLogger("."))
    trainer.fit(model)
    assert list(rate.results) == list(size.results) == [1, 2]
    assert [set(sizes(epoch=epoch)) for epoch in range(3)] == [{8}, {4}, {4}]
    assert sizes(trial=True)[-1] == 4, "the rate is found at the new size"
    assert trainer.optimizers[0].param_groups[0]["lr"] == model.hparams.lr == rate.optimal_lr.suggestion()
    assert_every_sample_once(1)
    logged = pl.core.saving.load_hparams_from_yaml(f"{trainer.log_dir}/hparams.yaml")
    assert logged == {"lr": model.hparams.lr, "batch_size": 4}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_rate_found_in_mid_run_scales_the_groups_and_the_schedule(schedule):
    plain, tuned, finder = RatesSeen(), RatesSeen(), LearningRateFinder(num_training_steps=8, epochs=[1])
    make_trainer(plain, max_epochs=2).fit(seeded(SCHEDULES[schedule]))
    make_trainer(tuned, finder, max_epochs=2).fit(seeded(SCHEDULES[schedule]))
    factor = finder.optimal_lr.suggestion() / 0.01
    assert tuned.rates[:5] == plain.rates[:5]
    torch.testing.assert_close(torch.tensor(tuned.rates[5:]), factor * torch.tensor(plain.rates[5:]), atol=0, rtol=1e-5)


@pytest.mark.parametrize("schedule", ["cosine", "one-cycle"])
def test_a_schedule_still_ends_with_the_run_after_the_size_changes(schedule):
    model = type("Both", (Shrinking, SCHEDULES[schedule]), {})()
    trainer = make_trainer(BatchSizeFinder(epochs=[1]))
    trainer.fit(model)
    assert trainer.global_step == 5 + 10 + 10
    assert trainer.optimizers[0].param_groups[1]["lr"] < 1e-4


def test_effective_batch_size_keeps_the_schedule():
    model = type("Both", (Shrinking, SCHEDULES["warm-up"]), {})(rows=48)
    trainer = make_trainer(BatchSizeFinder(epochs=[0, 1], effective_batch_size=16))
    trainer.fit(model)
    assert (trainer.global_step, trainer.accumulate_grad_batches, set(sizes(epoch=2))) == (9, 4, {4})
    assert trainer.optimizers[0].param_groups[1]["lr"] == 0


class InMidEpoch(BatchSizeFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 2):
            self.scale_batch_size(trainer, module)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(Blobs().x, Blobs().y, strict=True)


class SizedStream(Stream):
    def __len__(self):
        return 40


@pytest.mark.parametrize("limit", [3, 16])
@pytest.mark.parametrize("kind", ["map", "workers", "stream", "sized stream"])
def test_a_size_found_in_mid_epoch_skips_and_repeats_nothing(kind, limit):
    class Model(Classifier):
        def train_dataloader(self):
            if "stream" in kind:
                return DataLoader(Stream() if kind == "stream" else SizedStream(), self.hparams.batch_size)
            return super().train_dataloader()

    model = Model(batch_size=4, workers=int(kind == "workers"))
    make_trainer(InMidEpoch(init_val=limit, max_trials=1)).fit(model)
    for epoch in range(3):
        assert_every_sample_once(epoch)
    assert sizes(epoch=1)[:3] == [4] * 3
    assert limit in sizes(epoch=1)[3:]
    assert set(sizes(epoch=2)[:-1]) == {limit}
    assert sum(sizes("val", epoch=1)) == sum(sizes("val", epoch=2)) == 16


def test_accumulation_cannot_change_in_mid_epoch():
    with pytest.raises(snapshot.UsageError, match="on_train_batch_end an epoch is half done"):
        make_trainer(InMidEpoch(effective_batch_size=16)).fit(Classifier())


def test_a_size_that_stays_leaves_no_trace():
    model, trainer = seeded(limit=8, noise=0.1), make_trainer(BatchSizeFinder(epochs=[0, 1, 2]))
    trainer.fit(model)
    searched = outcome(trainer, model)
    model, trainer = seeded(limit=8, noise=0.1), make_trainer()
    trainer.fit(model)
    assert searched == outcome(trainer, model)


@pytest.mark.integration
@pytest.mark.parametrize("bar", [pl.callbacks.TQDMProgressBar, pl.callbacks.RichProgressBar])
def test_the_progress_bar_follows(bar):
    totals = []

    class Bar(bar):
        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            totals.append(self.train_progress_bar.total)

    make_trainer(Bar(), BatchSizeFinder(epochs=[1]), enable_progress_bar=True, max_epochs=2).fit(Shrinking())
    assert totals == [5] * 5 + [10] * 10


def test_a_resumed_run_applies_the_record_and_does_not_search_again():
    def run(epochs, **fit):
        callbacks = LearningRateFinder(num_training_steps=8), BatchSizeFinder(epochs=[0, 1])
        model, trainer = Shrinking(), make_trainer(*callbacks, max_epochs=epochs)
        trainer.fit(model, **fit)
        return trainer, model, callbacks

    trainer, first, saved = run(2)
    trainer.save_checkpoint("two.ckpt")
    torch.load("two.ckpt", weights_only=True)
    JOURNAL.clear()
    trainer, model, callbacks = run(3, ckpt_path="two.ckpt")
    assert (sizes(trial=True), sizes()) == ([], [4] * 10)
    assert model.hparams == first.hparams
    assert trainer.optimizers[0].param_groups[0]["lr"] == model.hparams.lr
    assert [each.results for each in callbacks] == [each.results for each in saved]


def test_a_first_search_in_a_resumed_run_outlasts_the_checkpoint():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Classifier())
    trainer.save_checkpoint("one.ckpt")
    finder, model = LearningRateFinder(num_training_steps=8), Classifier(limit=20)
    trainer = make_trainer(finder, BatchSizeFinder())
    trainer.fit(model, ckpt_path="one.ckpt")
    assert list(finder.results) == [1]
    assert trainer.optimizers[0].param_groups[0]["lr"] == finder.optimal_lr.suggestion() == model.hparams.lr
    assert sizes(epoch=1) == [16, 16, 8]


def test_two_of_a_kind_have_their_own_state_and_a_resumed_run_may_list_other_epochs():
    def run(epochs, max_epochs, **fit):
        finders = LearningRateFinder(num_training_steps=4), LearningRateFinder(num_training_steps=4, epochs=epochs)
        trainer = make_trainer(*finders, max_epochs=max_epochs)
        trainer.fit(Classifier(), **fit)
        trainer.save_checkpoint("last.ckpt")
        return [list(finder.results) for finder in finders]

    assert run([1], 1) == [[0], []]
    assert run([1], 2, ckpt_path="last.ckpt") == [[0], [1]]
    assert run([2], 3, ckpt_path="last.ckpt") == [[0], [1, 2]]


def test_an_argument_under_the_tuners_name_is_pointed_to_the_callbacks():
    with pytest.raises(TypeError, match="Did you mean `num_training_steps`"):
        LearningRateFinder(num_training=10)


@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_epochs": -1, "max_steps": 6}])
def test_epochs_past_the_end_of_the_run_get_a_warning(length):
    with pytest.warns(UserWarning, match=r"last epoch is 1, so it will not search in \[2\]"):
        make_trainer(BatchSizeFinder(max_val=8, init_val=8, epochs=[1, 2]), **length).fit(Classifier())


def test_a_memory_limit_with_no_unit_is_refused():
    with pytest.raises(ValueError, match=r"means 8 bytes.*'8GB'"):
        BatchSizeFinder(memory_limit=8)


def test_an_evaluation_whose_loader_has_a_fixed_size_goes_on():
    class Fixed(Classifier):
        def val_dataloader(self):
            return torch.utils.data.DataLoader(self.val_set, batch_size=5)

    model, trainer = seeded(Fixed), make_trainer(BatchSizeFinder(max_val=4))
    trainer.fit(model)
    for evaluate in (trainer.validate, trainer.test, trainer.predict):
        with pytest.warns(UserWarning, match="leaves this size as it is"):
            assert evaluate(model)
    assert sizes("test") == sizes("predict") == [5, 5, 5, 1] and model.hparams.batch_size == 4


def test_an_effective_size_is_refused_beside_a_schedule_for_the_accumulation():
    callbacks = BatchSizeFinder(effective_batch_size=16), pl.callbacks.GradientAccumulationScheduler({1: 2})
    with pytest.raises(snapshot.UsageError, match="so does GradientAccumulationScheduler"):
        make_trainer(*callbacks).fit(Classifier())
