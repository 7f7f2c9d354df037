"""`scale_batch_size` on real Trainers, with steps that fail above a set size as they would on a GPU."""

import multiprocessing

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import finders
import snapshot
from tests import kit
from tests.finders.batch_size.helpers import Rows, exact, failing_if, plain, run_out
from tests.finders.helpers import unchanged, variant
from tests.finders.trial.setups import Data, build


@settings(max_examples=25)
@given(
    st.integers(1, 60),
    st.integers(1, 50),
    st.sampled_from(["power", "binsearch", "throughput"]),
    st.sampled_from(["fit", "validate", "test", "predict"]),
    st.integers(1, 100),
)
def test_the_job_runs_at_the_size_that_is_found(limit, rows, mode, method, init_val):
    trainer, model = kit.make_trainer(max_epochs=1), kit.seeded(limit=limit, rows=rows)
    size = finders.scale_batch_size(trainer, model, mode=mode, method=method, init_val=init_val).suggestion()
    stage = {"fit": "train", "validate": "val"}.get(method, method)
    assert 1 <= size <= max(kit.sizes(stage, trial=True))
    model.hparams.batch_size = size
    getattr(trainer, method)(model)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"mode": "power"}, 16),
        ({"mode": "power", "init_val": 3}, 24),
        ({"mode": "power", "init_val": 1000}, 15),
        ({"mode": "power", "max_trials": 3}, 8),
        ({"mode": "power", "max_val": 10}, 10),
        ({}, 25),
        ({"margin": 0.2}, 20),
        ({"max_trials": 1, "init_val": 5}, 5),
    ],
    ids=str,
)
def test_which_answer_is_wanted(options, size):
    assert exact(kit.seeded(limit=25), **options).suggestion() == size


@pytest.mark.parametrize(
    "flags",
    [
        {"limit_train_batches": 1},
        {"max_epochs": 1},
        {"max_steps": 1},
        pytest.param(
            {"val_check_interval": "00:01:00:00"}, marks=pytest.mark.skipif(pl.__version__ < "2.6", reason="new in 2.6")
        ),
    ],
    ids=str,
)
def test_every_size_that_fits_has_run_its_steps_on_full_batches(flags):
    trainer, model = kit.make_trainer(**flags), kit.seeded()
    trainer.fit(model)
    result = finders.scale_batch_size(trainer, model, steps_per_trial=4, max_val=32)
    assert kit.sizes(trial=True) == [trial.size for trial in result.trials for _ in range(4)]


def test_no_trials():
    with kit.no_steps():
        result = exact(kit.Classifier(), max_trials=0, init_val=7)
    assert (result.suggestion(), result.tried) == (7, False)
    assert "untried" in str(result)


def test_nothing_fits():
    trainer, model = kit.make_trainer(), kit.seeded(limit=0)
    with unchanged(trainer, model), pytest.raises(finders.SearchError, match="Not even a batch of 1 fits"):
        finders.scale_batch_size(trainer, model)


@pytest.mark.parametrize("accumulation", [1, 3, 16])
def test_the_optimizers_state_and_accumulated_gradients_count(accumulation):
    def on_before_backward(self, loss):
        is_full = self.trainer.optimizers[0].state and (accumulation == 1 or self.head[1].bias.grad is not None)
        if is_full and kit.JOURNAL[-1][3] > 13:
            run_out()

    model, flags = variant(on_before_backward=on_before_backward), {"accumulate_grad_batches": accumulation}
    assert exact(model, flags=flags, steps_per_trial=1).suggestion() == 13


def test_updates_that_a_gradient_scaler_skips_do_not_count():
    model, parts = build(["scaler"])
    model.limit = None
    model.head.register_forward_hook(lambda _, __, out: out * 300)
    model.head.register_forward_pre_hook(
        lambda _, x: run_out() if model.trainer.optimizers[0].state and len(x[0]) > 5 else None
    )
    assert exact(model, flags=parts.flags).suggestion() == 5


def test_an_optimizer_that_is_stepped_rarely_counts():
    def training_step(self, batch, index):
        self.manual_backward(self.loss("train", batch))
        for optimizer in self.optimizers()[: 1 + (self.global_step % 6 == 4)]:
            optimizer.step()

    model = failing_if(
        lambda self, stage, size: size > 11 and self.trainer.optimizers[1].state,
        training_step=training_step,
        configure_optimizers=lambda self: [torch.optim.Adam(part.parameters()) for part in (self.backbone, self.head)],
    )
    model.automatic_optimization = False
    assert exact(model, flags={"limit_val_batches": 0}).suggestion() == 11


def test_validation_that_shares_the_size_counts():
    model = failing_if(lambda self, stage, size: stage == "val" and size > 9)
    assert exact(model).suggestion() == 9
    assert exact(model, flags={"limit_val_batches": 0}).suggestion() == 40


def test_validation_in_the_middle_of_accumulation_runs_beside_the_gradients():
    model = failing_if(lambda self, stage, size: stage == "val" and size > 9 and self.head[1].bias.grad is not None)
    assert exact(model, flags={"accumulate_grad_batches": 2}).suggestion() == 40
    assert exact(model, flags={"accumulate_grad_batches": 2, "val_check_interval": 0.5}).suggestion() == 9


def test_validation_with_a_size_of_its_own():
    model = failing_if(
        lambda self, stage, size: size > {"train": 7, "val": 30}[stage],
        val_dataloader=lambda self: DataLoader(self.train_set, self.val_size),
    )
    model.val_size = 1
    result = exact(model, val_batch_arg_name="val_size")
    assert (result.suggestion(), result.val_batch_size, model.val_size) == (7, 30, 1)


def test_a_placeholder_on_the_model_and_a_size_on_the_datamodule():
    model, data = kit.seeded(limit=20), Data(1000)
    model.batch_size = "unset"
    flags = {f"limit_{stage}_batches": 1 for stage in ("train", "val", "test", "predict")}
    assert exact(model, datamodule=data, flags=flags, mode="power", init_val=1000, max_trials=10).suggestion() == 15
    assert (model.batch_size, data.hparams.batch_size) == ("unset", 1000)


@pytest.mark.parametrize(("target", "answer"), [(96, (12, 8)), (10, (10, 1)), (17, (1, 17))])
def test_an_effective_batch_size_is_reached_exactly(target, answer):
    result = exact(kit.seeded(limit=13), effective_batch_size=target)
    assert (result.suggestion(), result.accumulate_grad_batches) == answer


def test_the_report_says_what_batch_norm_will_see():
    model = kit.seeded(rows=33, limit=20)
    assert "BatchNorm" not in str(exact(model))
    model.backbone.append(nn.BatchNorm1d(8))
    assert "will see 20 samples at a time instead of 8" in str(exact(model))
    assert "ghost batch" in str(exact(model, effective_batch_size=40))
    assert exact(model, mode="power").suggestion() == 15
    with pytest.raises(finders.SearchError, match="Not even a batch of 2 fits in memory"):
        exact(model, memory_limit="100MB")
    model.backbone.eval()
    assert "BatchNorm" not in str(exact(model))


@pytest.mark.parametrize("limit", [1, 20])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.integration)])
def test_running_out_of_memory_in_the_collator(workers, limit):
    def collate(samples):
        if len(samples) > limit:
            raise MemoryError
        return torch.utils.data.default_collate(samples)

    loader = plain(100, num_workers=workers, collate_fn=collate)
    assert exact(kit.seeded(), loader, mode="power", flags={"limit_val_batches": 0}).suggestion() == min(limit, 16)
    assert not multiprocessing.active_children()


def test_a_doubtful_message_counts_only_if_a_smaller_size_runs():
    def doubtful(limit):
        def loss(self, stage, batch):
            if len(batch[0]) > limit:
                raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.")
            return kit.Classifier.loss(self, stage, batch)

        return variant(loss=loss)

    assert exact(doubtful(9)).suggestion() == 9
    with pytest.raises(RuntimeError, match=r"^cuDNN") as caught:
        exact(doubtful(0))
    assert type(caught.value) is RuntimeError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "fast"}, "binsearch"),
        ({"method": "train"}, "validate"),
        ({"margin": 1}, "margin"),
        ({"init_val": 0}, "init_val"),
        ({"steps_per_trial": 0}, "steps_per_trial"),
        ({"max_trials": -1}, "max_trials"),
        ({"memory_limit": "much"}, "8GB"),
        ({"batch_arg_name": "size"}, "`size` is on neither"),
        ({"batch_arg_name": "limit"}, "the same whatever"),
        ({"val_batch_arg_name": "size"}, "`size` is on neither"),
        ({"val_batch_arg_name": "limit"}, "val loader is the same"),
        ({"effective_batch_size": 8, "method": "test"}, "is for method='fit'"),
        ({"dataloaders": plain(8)}, "train_dataloaders"),
        ({"train_dataloaders": plain(8), "datamodule": Data()}, "one or the other"),
        ({"train_dataloaders": plain(0)}, "empty"),
        ({"train_dataloaders": DataLoader(Rows(0), 2)}, "empty"),
        ({"train_dataloaders": plain(8, None)}, "no batch size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_fail_before_any_step(options, message):
    with kit.no_steps(), pytest.raises(snapshot.UsageError, match=message):
        exact(kit.Classifier(), **options)


@pytest.mark.parametrize(("callbacks", "is_noted"), [([], False), ([pl.callbacks.BackboneFinetuning(2)], True)])
def test_a_size_that_memory_set_for_frozen_weights_says_so(callbacks, is_noted):
    result = finders.scale_batch_size(kit.make_trainer(*callbacks), kit.Classifier(limit=9))
    assert ("frozen" in str(result)) == is_noted
