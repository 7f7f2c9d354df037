"""Lightning comes as `pytorch_lightning` and as `lightning.pytorch`. An object's classes tell which it belongs to."""

import importlib
from typing import Any, TypeGuard

from snapshot.adapter.annotations import LightningModule

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")
_PREFIXES = ("pytorch_lightning.", "lightning.pytorch.", "lightning_fabric.", "lightning.fabric.")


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
