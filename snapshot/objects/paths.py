"""Readable paths to the values in a graph, as in `model.net.0.weight` or `optimizers[0].param_groups[0]['lr']`."""

from typing import Any

# A module shows the contents of these as its own attributes, and so do paths.
REGISTRIES = ("_parameters", "_buffers", "_modules")
# Attributes that users know by the name of a property.
_PUBLIC_NAMES = {"_hparams": "hparams", "_hparams_initial": "hparams_initial"}
_LONGEST = 400


def attribute(name: str) -> str:
    return f".{_PUBLIC_NAMES.get(name, name)}"


def step(key: Any, *, dotted: bool = False) -> str:
    return f".{key}" if dotted else f"[{key!r}]"


def shortened(path: str) -> str:
    """Cut the middle out of a long path, or the paths along a chain would take memory by the square of its length."""
    return path if len(path) <= _LONGEST else f"{path[: _LONGEST // 2]}...{path[3 - _LONGEST // 2 :]}"
