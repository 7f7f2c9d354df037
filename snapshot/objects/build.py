"""Make new objects for the nodes that have no live one. Nothing is imported, and no constructor of a class runs."""

import argparse
import array
import collections
import dataclasses
import enum
import sys
import types
from collections.abc import Collection
from typing import Any

import torch

from snapshot.blobs import Reader
from snapshot.objects import atoms, dense
from snapshot.objects.devices import Devices
from snapshot.objects.match import Match
from snapshot.objects.nodes import Node, find_imported, qualified
from snapshot.objects.saved import SavedGenerator
from snapshot.objects.shapes import CONTAINERS
from snapshot.objects.tensors import Values

# A manifest must not be able to conjure an instance of just any class that happens to be imported. Besides the
# classes of the job's own packages, it may name these kinds, which hold training state.
_STATE_CLASSES = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.utils.data.Dataset,
    torch.utils.data.Sampler,
    argparse.Namespace,
    types.SimpleNamespace,
    collections.UserDict,
    collections.UserList,
    *CONTAINERS.values(),
)
_BUILDING_BLOCKS = ("torch.nn.functional.", "torch.nn.modules.", "torch.optim.")
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


def class_for(node: Node, match: Match, packages: Collection[str]) -> Any:
    """The class to build a node with, or None if there is none that may be used."""
    cls = match.classes.get(node.cls) or find_imported(node.cls)
    if not isinstance(cls, type) or hasattr(cls, "__del__"):
        return None
    if node.kind == "enum":
        return cls if issubclass(cls, enum.Enum) and node.detail["name"] in cls.__members__ else None
    if match.shape(cls).kind != node.kind or issubclass(cls, torch.jit.ScriptModule):
        return None
    if node.detail.get("factory") and node.detail["factory"] not in _FACTORIES:
        return None
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    is_trusted = issubclass(cls, _STATE_CLASSES) or cls.__module__.partition(".")[0] in packages
    return cls if is_record or is_trusted else None


def _code_for(node: Node, packages: Collection[str]) -> Any:
    """The function or class that a node names, if it is one of the job's own or a building block of torch."""
    home, name = node.detail["module"], node.detail["name"]
    if home.partition(".")[0] not in packages and not f"{home}.".startswith(_BUILDING_BLOCKS):
        return None
    found = find_imported(f"{home}:{name}")
    # What a module has merely imported, such as `os.system`, is not its own.
    return found if isinstance(found, type | types.FunctionType) and qualified(found) == f"{home}:{name}" else None


def can_build(node: Node, match: Match, packages: Collection[str]) -> bool:
    if node.kind in ("reference", "code"):
        return node.kind == "code" and _code_for(node, packages) is not None
    if node.kind == "tensor":
        values = node.detail["values"]
        return values.detail in match.wrappers if values.layout == "wrapped" else values.layout != "lazy"
    if node.kind == "generator":  # each type of device has a state of its own kind
        device = torch.device(node.detail["device"])
        return match.devices.place(device).type == device.type
    if node.kind in (*CONTAINERS, "object", "enum"):
        return class_for(node, match, packages) is not None
    return True


def build_shell(node: Node, match: Match, packages: Collection[str], reader: Reader) -> Any:
    """A new object for any node but a tuple. Containers and objects come empty, as they may hold each other."""
    kind, detail = node.kind, node.detail
    if kind == "code":
        return _code_for(node, packages)
    if kind == "tensor":
        return as_stored(node, build_tensor(detail["values"], match, reader))
    if kind == "objects":
        return sys.modules["numpy"].empty(detail["shape"], object)
    if kind in ("atom", "array", "buffer", "generator"):
        return build_leaf(node, reader, match.devices)
    cls = class_for(node, match, packages)
    if kind == "enum":
        return cls[detail["name"]]
    if kind == "object":
        return types.SimpleNamespace.__new__(cls) if issubclass(cls, types.SimpleNamespace) else object.__new__(cls)
    base = collections.defaultdict if issubclass(cls, collections.defaultdict) else CONTAINERS[kind]
    container = base.__new__(cls)
    if kind == "deque":
        base.__init__(container, maxlen=detail["maxlen"])
    elif base is collections.defaultdict:
        container.default_factory = _FACTORIES.get(detail.get("factory", ""))
    return container


def build_leaf(node: Node, reader: Reader, devices: Devices | None = None) -> Any:
    """Build an atom, an array, a buffer or a random generator: the kinds that need none of the user's classes."""
    kind, detail = node.kind, node.detail
    if kind == "atom":
        atom = atoms.decode(detail["codec"], detail["text"])
        return devices.place(atom) if isinstance(atom, torch.device) and devices and devices.uses_accelerators else atom
    if kind == "array":
        built = sys.modules["numpy"].empty(detail["shape"], atoms.numpy_dtype(detail["dtype"]))
        dense.overwrite(built, detail["blob"], reader)
        return built
    if kind == "buffer":
        data = detail["text"]
        return array.array(detail["typecode"], data) if detail["typecode"] else bytearray(data)
    device = (devices or Devices()).place(torch.device(detail["device"]))
    return SavedGenerator.from_json(detail["family"], detail["state"]).build(device)


def as_stored(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(tensor, requires_grad=False) if node.detail["parameter"] else tensor


def build_tuple(node: Node, cls: Any, items: list[Any]) -> Any:
    if cls is torch.Size:
        return torch.Size(items)
    if hasattr(cls, "n_sequence_fields"):  # such as what torch.max returns
        return cls(items)
    return CONTAINERS[node.kind].__new__(cls, items)


def build_tensor(values: Values, match: Match, reader: Reader) -> torch.Tensor:
    if values.layout != "wrapped":
        return values.build(reader, match.devices.place(values.device, values))
    tensor = torch.empty_like(match.wrappers[values.detail], dtype=values.dtype)
    values.fill(tensor, reader)
    return tensor
