"""Lightning comes as `pytorch_lightning` and as `lightning.pytorch`. An object's classes tell which it belongs to."""

import importlib
from typing import Any

import torch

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


def lightning_bases(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith(_PREFIXES)}


def is_a(obj: Any, *names: str) -> bool:
    """`isinstance` for Lightning's classes, of either namespace."""
    return not lightning_bases(type(obj)).isdisjoint(names)


def namespace_of(obj: Any) -> str | None:
    modules = [str(base.__module__) for base in type(obj).__mro__]
    return next((name for name in NAMESPACES if any(module.startswith(f"{name}.") for module in modules)), None)


def module_for(obj: Any, path: str = "") -> Any:
    """A module of the Lightning that the object belongs to, such as `trainer.call`."""
    return importlib.import_module(f"{namespace_of(obj)}.{path}".rstrip("."))


def uncompiled(model: Any) -> Any:
    """The module inside what `torch.compile` returned. `fit` would then compile its steps, which changes it."""
    inner = getattr(model, "__dict__", {}).get("_modules", {}).get("_orig_mod")
    return inner if is_a(inner, "LightningModule") else model


def is_machinery(cls: type) -> bool:
    return not _MACHINERY.isdisjoint(lightning_bases(cls))


def process_local_attributes(cls: type) -> set[str]:
    own = {name for base in lightning_bases(cls) for name in _PROCESS_LOCAL.get(base, ())}
    if issubclass(cls, torch.optim.Optimizer):
        own.add("step")  # a scheduler's wrapper, which only notes that it was called
    return own | {"_iterator"} if hasattr(cls, "__iter__") else own


def hyperparameters_of(owner: Any) -> tuple[Any, Any]:
    """The current and the initial ones, or None. The public properties would create the first and copy the second."""
    attributes = getattr(owner, "__dict__", {})
    return attributes.get("_hparams"), attributes.get("_hparams_initial")
