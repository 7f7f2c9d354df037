"""FSDP2 and tensor parallelism, through ModelParallelStrategy."""

import contextlib
import warnings

import pytest
import pytorch_lightning as pl
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import facades
import finders
import snapshot
from tests.distributed.ranks import ddp_trainer, on_ranks
from tests.kit import Classifier, outcome, seeded, steps

pytestmark = [pytest.mark.integration, pytest.mark.timeout(400)]


class Sharded(Classifier):
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 1}

    def configure_model(self):
        if not isinstance(self.backbone[0].weight, DTensor):
            self.shard()

    def shard(self):
        for module in (self.backbone[0], self.backbone, self.head):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Grouped(Sharded):
    """The root's group holds both layers, so a backward pass may fail with half of its gradients made."""

    def shard(self):
        for module in (self.backbone, self.head):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Split(Sharded):
    sizes = {"data_parallel_size": 1, "tensor_parallel_size": 2}

    def shard(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.backbone, self.device_mesh["tensor_parallel"], plan)


def sharded_trainer(model, *callbacks):
    return ddp_trainer(*callbacks, strategy=pl.strategies.ModelParallelStrategy(**model.sizes))


def local_outcome(trainer, model):
    def local(tensors):
        return [(each.to_local() if isinstance(each, DTensor) else each).tolist() for each in tensors]

    states = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
    shards = local(model.state_dict().values()), local(states)
    trainer.optimizers = []
    return outcome(trainer, pl.LightningModule()), shards


class Search(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 0):
            finders.lr_find(trainer, module, num_training=4)

    def on_validation_end(self, trainer, module):
        finders.lr_find(trainer, module, num_training=2)


@pytest.mark.parametrize("cls", [Sharded, Split])
def test_a_tuned_run_equals_the_run_by_hand(cls, monkeypatch):
    monkeypatch.setattr(DTensor, "full_tensor", None)  # nothing may gather the model

    def run(rate):
        model = seeded(cls, lr=rate or 1e-7)
        trainer = sharded_trainer(model, *[] if rate else [Search()])
        if rate is None:
            facades.Tuner(trainer).lr_find(model, num_training=8)
        trainer.fit(model)
        return model.hparams.lr, local_outcome(trainer, model)

    tuned = on_ranks(2, run, None)
    assert tuned[0][0] == tuned[1][0] > 1e-4
    assert tuned == on_ranks(2, run, tuned[0][0])


class Saver(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 0):
            snapshot.capture(trainer, url="saved")


@pytest.mark.parametrize("cls", [Sharded, Split])
def test_exact_resume_from_the_shards(cls, monkeypatch):
    monkeypatch.setattr(DTensor, "full_tensor", None)

    def run(resumes):
        model = seeded(cls, seed=int(resumes))
        trainer = sharded_trainer(model, *[] if resumes else [Saver()])
        if resumes:
            snapshot.restore("saved", trainer, model)
        trainer.fit(model)
        return local_outcome(trainer, model)

    for (unbroken, shards), resumed in zip(on_ranks(2, run, False), on_ranks(2, run, True), strict=True):
        assert resumed == (unbroken | {"steps": unbroken["steps"][-len(resumed[0]["steps"]) :]}, shards)


def test_auto_resume_on_the_shards():
    def run(url, last):
        class Stop(pl.Callback):
            def on_train_batch_start(self, trainer, *_):
                if trainer.global_step == last:
                    raise InterruptedError

        model = seeded(Sharded)
        trainer = sharded_trainer(model, Stop(), facades.AutoResume(url, every_n_steps=2))
        with contextlib.suppress(InterruptedError):
            trainer.fit(model)
            return len(steps()), local_outcome(trainer, model)[1]

    unbroken = on_ranks(2, run, "whole", None)
    assert on_ranks(2, run, "runs", 5) == [None, None]
    assert on_ranks(2, run, "runs", None) == [(count - 4, shards) for count, shards in unbroken]


@pytest.mark.parametrize(
    ("cls", "phase"),
    [(Sharded, "forward"), (Sharded, "backward"), (Grouped, "backward"), (Split, "forward"), (Split, "backward")],
)
def test_a_batch_search_goes_on_after_one_rank_ran_out_of_memory(cls, phase):
    def run(size):
        def fail(batch):
            if len(batch) > 9 and model.global_rank == 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        def watch(module, inputs, output):
            if phase == "forward":
                fail(output)
            elif output.requires_grad:
                output.register_hook(fail)

        model = seeded(cls, batch_size=size or 2, rows=80)
        model.backbone[1].register_forward_hook(watch)
        finder = facades.BatchSizeFinder(init_val=8, max_val=16 if cls is Grouped else 64)  # ends on a failed trial
        trainer = sharded_trainer(model, *[] if size else [finder])
        trainer.fit(model)
        return model.hparams.batch_size, local_outcome(trainer, model)

    tuned = on_ranks(2, run, None)
    assert tuned[0][0] == tuned[1][0] == 8
    assert tuned == on_ranks(2, run, 8)


@pytest.mark.parametrize(("cls", "accumulation"), [(Sharded, 2), (Split, 4)])
def test_the_effective_size_counts_the_ranks_that_take_different_batches(cls, accumulation):
    def run():
        model = cls(rows=80, limit=8)
        trainer = sharded_trainer(model)
        result = finders.scale_batch_size(trainer, model, effective_batch_size=32)
        trainer.fit(model)
        return result.suggestion(), result.accumulate_grad_batches

    assert on_ranks(2, run) == [(8, accumulation)] * 2


def test_gradients_that_the_shards_have_not_had_are_named():
    class Defers(Sharded):
        def on_train_batch_start(self, batch, batch_idx):
            self.backbone.set_requires_gradient_sync(batch_idx % 2 == 1)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                snapshot.capture(self.trainer)
            said.append(any("model.backbone" in str(each.message) for each in caught))

    def run():
        strategy = pl.strategies.ModelParallelStrategy(**Defers.sizes)
        ddp_trainer(strategy=strategy, accumulate_grad_batches=2, max_steps=1).fit(Defers())
        return said

    said = []
    assert on_ranks(2, run) == [[True, False]] * 2
