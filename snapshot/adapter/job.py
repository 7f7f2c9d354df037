"""The objects that a snapshot is taken of, checked once, and the global random generators that they draw from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from snapshot.adapter.classes import (
    LightningDataModule,
    LightningModule,
    Trainer,
    is_a,
    namespace_of,
    uncompiled,
)
from snapshot.adapter.contract import check_contract
from snapshot.adapter.distributed import is_connected, on_every_rank, require_strategy, spawns
from snapshot.adapter.patches import patched
from snapshot.adapter.usage import UsageError
from snapshot.errors import listing, warn
from snapshot.objects.rng import SavedRNG, host_rngs, rngs_in_use


@attrs.frozen(eq=False)
class Job:
    """A Trainer with its model and its data."""

    trainer: Trainer
    model: LightningModule | None = None
    datamodule: LightningDataModule | None = None
    loaders: dict[str, Any] = attrs.Factory(dict)  # ready-made ones that the Trainer has not been given yet

    def connect(self) -> None:
        """Start and join the other ranks as `fit` would, unless they are to be spawned: then there are none yet."""
        trainer = self.trainer
        if trainer.world_size > 1 and not is_connected(trainer) and not spawns(trainer):
            with rng_kept(), patched(trainer.strategy, "_lightning_module", self.model):
                on_every_rank(trainer, trainer.strategy.setup_environment)


def job_of(
    trainer: Trainer, model: LightningModule | None = None, datamodule: LightningDataModule | None = None
) -> Job:
    """Check the objects, and gather them. A model or datamodule that is not given is the Trainer's own."""
    check_trainer(trainer)
    require_strategy(
        trainer,
        "snaptune",
        ("single", "ddp", "sharded"),
        "Tune on one device, or with strategy='ddp' or ModelParallelStrategy, and give this run the values by hand.",
    )
    if model is None:
        model = trainer.lightning_module
    model = uncompiled(model)
    if datamodule is None:
        datamodule = trainer.datamodule
    for name, obj, cls in (("model", model, "LightningModule"), ("datamodule", datamodule, "LightningDataModule")):
        if obj is not None and not is_a(obj, cls):
            raise UsageError(f"`{name}` is a {type(obj).__name__}. Pass a {cls}.")
    for obj in (model, datamodule, *trainer.callbacks):
        check_namespace(trainer, obj)
    return Job(trainer, model, datamodule)


def check_trainer(trainer: Trainer) -> None:
    if not is_a(trainer, "Trainer"):
        raise UsageError(
            f"`trainer` is a {type(trainer).__name__}. Pass a Lightning Trainer first, and then the model."
        )
    check_contract(trainer)


def check_namespace(trainer: Trainer, obj: object) -> None:
    ours, theirs = namespace_of(trainer), namespace_of(obj)
    if theirs not in (None, ours):
        raise UsageError(
            f"The Trainer is from `{ours}` but {type(obj).__name__} is from `{theirs}`. Import everything from one "
            "of them: `facades` goes with `pytorch_lightning`, and `facades.lightning` with `lightning.pytorch`."
        )


def global_rngs(trainer: Trainer) -> dict[str, Any]:
    return rngs_in_use(own_device(trainer))


def own_device(trainer: Trainer) -> torch.device:
    """The device that this process trains on. A parent that forks its ranks must not start theirs."""
    return torch.device("cpu") if spawns(trainer) else trainer.strategy.root_device


def warn_of_rnn_dropout(trainer: Trainer, what: str) -> None:
    """Warn that an RNN's dropout is not exact: cuDNN hides its state, and seeds it anew when a generator is set."""
    if trainer.strategy.root_device.type != "cuda" or not torch.backends.cudnn.enabled or not trainer.global_step:
        return
    modules = trainer.lightning_module.named_modules()
    names = [
        f"model.{name}"
        for name, each in modules
        if isinstance(each, torch.nn.RNNBase) and each.dropout and each.num_layers > 1
    ]
    if names:
        warn(
            f"After {what}, the dropout inside {listing(names)} draws other masks than an unbroken run would, as cuDNN "
            "hides its state. For an exact run, put nn.Dropout between single layers."
        )


@contextmanager
def rng_kept() -> Iterator[None]:
    """Take back a block's draws on the host. A store's client draws, to space its retries."""
    states = [(generator, SavedRNG.of(generator)) for generator in host_rngs().values()]
    try:
        yield
    finally:
        for generator, saved in states:
            saved.put_back(generator)
