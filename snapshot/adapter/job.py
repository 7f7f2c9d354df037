"""The objects that a snapshot is taken of, checked once."""

from typing import Any

import attrs

from snapshot.adapter.annotations import LightningDataModule, LightningModule, Trainer
from snapshot.adapter.contract import check_contract
from snapshot.adapter.generators import generators_kept
from snapshot.adapter.names import is_a, module_for, namespace_of, uncompiled
from snapshot.adapter.patches import patched
from snapshot.adapter.ranks import is_connected, on_every_rank, spawns
from snapshot.adapter.strategies import require_strategy
from snapshot.adapter.usage import UsageError


@attrs.frozen(eq=False)
class Job:
    trainer: Trainer
    model: LightningModule | None = None
    datamodule: LightningDataModule | None = None
    loaders: dict[str, Any] = attrs.Factory(dict)  # ready-made ones that the Trainer has not been given yet

    @property
    def trainer_class(self) -> type:
        return module_for(self.trainer).Trainer

    def connect(self) -> None:
        """Start and join the other ranks as `fit` would, unless they are to be spawned: then there are none yet."""
        trainer = self.trainer
        if trainer.world_size > 1 and not is_connected(trainer) and not spawns(trainer):
            with generators_kept(), patched(trainer.strategy, "_lightning_module", self.model):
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
