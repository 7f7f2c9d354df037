"""Lightning's classes. They come as `pytorch_lightning` and as `lightning.pytorch`, whose classes are copies.

So one set serves for annotations, and `is_a` takes the place of `isinstance`.
"""

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import pytorch_lightning as pl
from torch.utils.data import BatchSampler, DataLoader

from snapshot.objects.shapes import Policy, Rules

if TYPE_CHECKING:

    class Trainer(pl.Trainer):
        """With what its connectors set on it, which Lightning does not declare."""

        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        profiler: pl.profilers.Profiler
        fast_dev_run: int | bool
        overfit_batches: int | float
        check_val_every_n_epoch: int | None
        _last_val_time: float

else:
    Trainer = pl.Trainer

LightningModule: TypeAlias = pl.LightningModule
LightningDataModule: TypeAlias = pl.LightningDataModule

# For public signatures: a caller may pass the class of either namespace, and the body is checked against this one.
AnyTrainer: TypeAlias = Trainer | Any
AnyModule: TypeAlias = pl.LightningModule | Any
AnyDataModule: TypeAlias = pl.LightningDataModule | Any

# One loader: usually a DataLoader, but any iterable will do for Lightning.
Loader: TypeAlias = DataLoader | Any
# What `fit` takes for a stage: any iterable, or lists and dicts of them.
Loaders: TypeAlias = Iterable[Any]

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")
_PREFIXES = ("pytorch_lightning.", "lightning.pytorch.", "lightning_fabric.", "lightning.fabric.")

# These stand for processes, signals, devices and files, which no restore can rewind.
_MACHINERY = frozenset({"Profiler", "_Launcher", "ClusterEnvironment", "_SignalConnector", "CheckpointIO"})

# Links to the running Trainer, and caches keyed by `id`. Lightning sets them again in any other process.
_PROCESS_LOCAL = {
    "LightningModule": (
        *("_trainer", "_current_fx_name", "_metric_attributes", "_compiler_ctx"),
        *("_device", "_device_mesh", "_fabric", "_fabric_optimizers"),
    ),
    "LightningDataModule": ("trainer",),
    "Callback": ("log", "log_dict"),
    "ModelCheckpoint": ("dirpath", "_fs", "_last_time_checked"),  # where to write is for each Trainer to say
}
# Lightning's note of how a hook built a loader or a batch sampler. It only repeats what that holds.
_HOW_IT_WAS_BUILT = {
    *("__pl_saved_args", "__pl_saved_kwargs", "__pl_saved_arg_names", "__pl_saved_default_kwargs"),
    *("__pl_attrs_record", "__dataset"),
}


def lightning_bases(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith(_PREFIXES)}


def is_a(obj: object, *names: str) -> TypeGuard[Any]:
    """`isinstance` for Lightning's classes, of either namespace."""
    return not lightning_bases(type(obj)).isdisjoint(names)


def namespace_of(obj: object) -> str | None:
    modules = [str(base.__module__) for base in type(obj).__mro__]
    return next((name for name in NAMESPACES if any(module.startswith(f"{name}.") for module in modules)), None)


def module_for(obj: object, path: str = "") -> Any:
    """A module of the Lightning that the object belongs to, such as `trainer.call`."""
    return importlib.import_module(f"{namespace_of(obj)}.{path}".rstrip("."))


def uncompiled(model: LightningModule) -> Any:
    """The module inside what `torch.compile` returned. `fit` would then compile its steps, which changes it."""
    inner = getattr(model, "__dict__", {}).get("_modules", {}).get("_orig_mod")
    return inner if is_a(inner, "LightningModule") else model


def hyperparameters_of(owner: object) -> tuple[Any, Any]:
    """The current and the initial hparams, or None. The public properties would create one and copy the other."""
    attributes = getattr(owner, "__dict__", {})
    return attributes.get("_hparams"), attributes.get("_hparams_initial")


class LightningRules(Rules):
    def is_outside(self, cls: type) -> bool:
        return not _MACHINERY.isdisjoint(lightning_bases(cls)) or super().is_outside(cls)

    def policy(self, cls: type) -> Policy | None:
        bases = lightning_bases(cls)
        if "Logger" in bases:
            return Policy.SHALLOW
        if "LightningDataModule" in bases:
            return Policy.DATA
        return Policy.PLAIN if bases & {"Callback", "Trainer", "_Loop"} else super().policy(cls)

    def process_local(self, cls: type) -> set[str]:
        own = {name for base in lightning_bases(cls) for name in _PROCESS_LOCAL.get(base, ())}
        own |= _HOW_IT_WAS_BUILT if issubclass(cls, DataLoader | BatchSampler) else set()
        return own | super().process_local(cls)


LIGHTNING_RULES = LightningRules()
