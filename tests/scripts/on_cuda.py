"""Jobs that need a process of their own on CUDA. A job that ends writes its values and weights to `<door>.json`."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

import facades
from tests.kit import Classifier, make_trainer, seeded


class Reports(Classifier):
    def on_train_end(self):
        weights = [getattr(each, "_local_tensor", each).tolist() for each in self.parameters()]
        if self.trainer.is_global_zero:
            Path(f"{sys.argv[2]}.json").write_text(json.dumps({"values": dict(self.hparams), "weights": weights}))


class Sharded(Reports):
    def configure_model(self):
        for module in (self.backbone, self.head):
            if not hasattr(module, "unshard"):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Asserts(Classifier):
    """As a diverged model does, it hands `binary_cross_entropy` what is no probability."""

    def training_step(self, batch, batch_idx):
        scores = self(batch[0]).sigmoid() + 2 * (self.optimizers().param_groups[0]["lr"] > 0.05)
        return nn.functional.binary_cross_entropy(scores, torch.ones_like(scores))


def flags_of(launcher):
    if launcher == "two ranks":  # NCCL refuses two on one GPU
        shared = [torch.device("cuda", 0)] * 2
        return {"strategy": pl.strategies.DDPStrategy(parallel_devices=shared, process_group_backend="gloo")}
    if launcher == "fsdp2":
        return {"strategy": pl.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1)}
    return {"strategy": launcher}


def can_search_sizes(launcher):
    """Under FSDP2, an older torch cannot go on after a step has run out of memory, so that search is refused."""
    return launcher != "fsdp2" or hasattr(FSDPModule, "reset_iter_state")


def main(launcher, door):
    if door == "asserts":
        facades.Tuner(make_trainer(accelerator="cuda")).lr_find(Asserts(), rule="steepest")
    values = json.loads(Path("tuned.json").read_text())["values"] if door == "by hand" else {"lr": 1e-7}
    model = seeded(Sharded if launcher == "fsdp2" else Reports, limit=20, rows=96, **values)
    callbacks = [facades.AutoResume("runs", every_n_steps=2), facades.LearningRateFinder(update_attr=False, epochs=[1])]
    trainer = make_trainer(*callbacks if door == "tuned" else [], accelerator="cuda", **flags_of(launcher))
    if door == "tuned":
        sizes = {} if can_search_sizes(launcher) else None
        facades.tune(trainer, model, scale_batch_size_kwargs=sizes, lr_find_kwargs={"num_training": 8})
    trainer.fit(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
