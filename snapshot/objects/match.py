"""Find the live objects of stored nodes again, by path, and the devices for the others. Matching changes nothing."""

import collections
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import attrs
import torch

from snapshot.objects.large import checksum_of
from snapshot.objects.nodes import Node, Ref, Value, find_imported, hook_names, name_of, qualified
from snapshot.objects.rng import rng_family
from snapshot.objects.shapes import (
    CONTAINERS,
    Rules,
    Shape,
    decode_atom,
    describe_numpy_dtype,
    read_attributes,
    read_items,
    shape_of,
)
from snapshot.objects.tensors import Values, wrapper_signature
from snapshot.objects.undo import plain_torch
from snapshot.objects.withheld import is_mark, stands_for

CPU = torch.device("cpu")

_ABSENT = object()
_MOST_FOLLOWED = 10_000  # items of one container. A longer one is large data


@attrs.frozen
class Devices:
    """Maps stored devices to this run's. By default, everything is built on the CPU, and no accelerator is started."""

    stored: torch.device = CPU  # the one that the captured run trained on
    live: torch.device = CPU
    followers: frozenset[Values] = frozenset()  # from a run on the CPU: the tensors that go with the model
    uses_accelerators: bool = False

    @property
    def leaves_host_in_doubt(self) -> bool:
        """Whether a stored "cpu" may mean the run's own device, or the run has no device yet."""
        return not self.uses_accelerators or self.stored == CPU != self.live

    def place(self, device: torch.device, values: Values | None = None) -> torch.device:
        if device == self.stored and (device.type != "cpu" or values in self.followers):
            return self.live
        if device.type in ("cpu", "meta"):
            return device
        backend = vars(torch).get(device.type) if self.uses_accelerators else None
        is_here = backend is not None and backend.is_available() and (device.index or 0) < backend.device_count()
        return device if is_here else self.live


class Match:
    """Pairs stored nodes with live objects. `found` has the objects by node number; any other node has to be built."""

    def __init__(self, nodes: Sequence[Node], rules: Rules, devices: Devices | None = None) -> None:
        self.nodes, self.devices = nodes, devices or Devices()
        self.found: dict[int, Any] = {}
        self.classes: dict[str, type] = {}  # of the live objects, local classes included
        self.wrappers: dict[str, torch.Tensor] = {}
        self.shape: Callable[[type], Shape] = functools.cache(functools.partial(shape_of, rules=rules))
        self.follows_devices = False  # the live model is on its device
        self._taken: set[int] = set()
        self._copies: list[tuple[Ref, Any]] = []  # the nodes whose live object another has taken

    def pair(self, root: Value, live: Any) -> None:
        queue = collections.deque([(root, live, True)])
        visited = set()
        while queue:
            value, obj, is_root = queue.popleft()
            if not isinstance(value, Ref) or obj is _ABSENT or value.index in self.found or value.index in visited:
                continue
            node = self.nodes[value.index]
            if is_mark(node) and "same_as" not in node.detail:
                self.found[value.index] = obj
            if is_mark(node) or obj is None:
                continue
            if node.kind in ("reference", "code"):
                if type(obj).__name__ == node.class_name or node.detail.get("hooks") or node.kind == "code":
                    self.found[value.index] = obj
                continue
            if isinstance(obj, torch.device) and node.class_name == "device" and self.devices.leaves_host_in_doubt:
                self.found[value.index] = obj
                continue
            if node.kind in ("atom", "enum"):  # it cannot be written into, so the stored one takes its place
                self.classes.setdefault(qualified(type(obj)), type(obj))
                continue
            if not self._agrees(node, obj, is_root):
                continue
            if id(obj) in self._taken:
                self._copies.append((value, obj))
                continue
            self.classes[node.cls] = type(obj)
            if node.kind in ("tuple", "frozenset") or _is_frozen(type(obj)):
                visited.add(value.index)  # it may be a constant, so it is rebuilt around its parts
            else:
                self.found[value.index] = obj
                self._taken.add(id(obj))
            if node.kind == "tensor" and hasattr(obj, "__tensor_flatten__"):
                self.wrappers[wrapper_signature(obj)] = obj
            queue.extend((child, held, False) for child, held in self._children(node, obj))

    def settle_withheld(self) -> None:
        """After all pairing, see that nothing is written into a withheld value, as a stored one began as its alias."""
        self._pair_marks_in_copies()
        marks = {index: node for index, node in enumerate(self.nodes) if is_mark(node)}
        queue, inside = [self.found[index] for index in marks if index in self.found], set()
        for obj in queue:
            shape = self.shape(type(obj))
            if shape.kind in ("atom", "opaque") or shape.is_module or id(obj) in inside:
                continue
            inside.add(id(obj))
            queue += read_attributes(obj, shape).values()
            queue += read_items(obj, shape.kind)[1][:_MOST_FOLLOWED] if shape.kind in CONTAINERS else ()
        for index in [index for index, obj in self.found.items() if id(obj) in inside]:
            if self.nodes[index].kind not in ("reference", "code"):
                del self.found[index]
        homes = {index: node.detail.get("same_as") for index, node in marks.items()}
        self.found |= {index: self.found[home] for index, home in homes.items() if home in self.found}

    def _pair_marks_in_copies(self) -> None:
        """Two places that began with one object may have parted. What is built anew needs the withheld parts too."""
        visited = set()
        for value, obj in self._copies:
            if value.index in self.found or value in visited:
                continue
            visited.add(value)
            node = self.nodes[value.index]
            if is_mark(node) and "same_as" not in node.detail:
                self.found[value.index] = obj
            elif self._agrees(node, obj, is_root=False):
                pairs = self._children(node, obj)
                self._copies += [(each, held) for each, held in pairs if isinstance(each, Ref) and held is not _ABSENT]

    def is_as_stored(self, index: int) -> bool:
        """Whether a value that could not be stored has a live counterpart with the same name or checksum."""
        node, live = self.nodes[index], self.found.get(index)
        if is_mark(node):  # only a secret has a salt of its own, and may be something that the run has changed
            return "salt" not in node.detail or stands_for(node, live)
        if live is None:
            return False
        if node.detail.get("hooks"):
            return isinstance(live, dict) and hook_names(live.values()) == node.detail["name"]
        if "checksum" in node.detail:
            with plain_torch():
                return checksum_of(live, self.shape) == node.detail["checksum"]
        return node.kind == "code" and name_of(live).rpartition(".")[2] == node.detail["name"].rpartition(".")[2]

    def _agrees(self, node: Node, obj: Any, is_root: bool) -> bool:
        cls = type(obj)
        kind = self.shape(cls).kind
        if kind != node.kind:
            return False
        if kind == "tensor":
            values = node.detail["values"]
            stored = values.device
            is_parameter = isinstance(obj, torch.nn.Parameter)
            # The run itself has moved such a tensor, and nothing would move this one.
            is_astray = self.follows_devices and stored.type != "cpu" and obj.device != self.devices.place(stored)
            was_subclass = cls is torch.Tensor and node.class_name != "Tensor" and values.layout == "dense"
            return is_parameter == node.detail["parameter"] and (is_parameter or not (is_astray or was_subclass))
        if kind == "generator":
            is_same_device = torch.device(node.detail["device"]).type == getattr(obj, "device", CPU).type
            return rng_family(cls) == node.detail["family"] and is_same_device
        if kind == "array":
            same_type = not obj.dtype.hasobject and describe_numpy_dtype(obj.dtype) == node.detail["dtype"]
            is_alike = same_type and cls.__name__ == node.class_name and list(obj.shape) == node.detail["shape"]
            return is_alike and obj.flags.writeable
        if kind == "deque" and obj.maxlen != node.detail["maxlen"]:
            return False
        if kind == "buffer" and getattr(obj, "typecode", "") != node.detail["typecode"]:
            return False
        if node.detail.get("module"):
            return isinstance(obj, torch.nn.Module) and (is_root or _may_be_same_module(node, cls))
        return is_root or cls.__name__ == node.class_name

    def _children(self, node: Node, obj: Any) -> list[tuple[Value, Any]]:
        attributes = read_attributes(obj, self.shape(type(obj)))
        pairs = [(value, attributes.get(name, _ABSENT)) for name, value in node.attributes.items()]
        if isinstance(obj, torch.jit.ScriptModule):
            return pairs + list(zip(node.items or (), obj.state_dict(keep_vars=True).values(), strict=False))
        if node.kind not in CONTAINERS or node.kind in ("set", "frozenset"):
            return pairs
        keys, items = read_items(obj, node.kind)
        if keys is None:
            return pairs + list(zip(node.items or (), items, strict=False))
        by_literal = {
            key: item for key, item in zip(keys, items, strict=True) if self.shape(type(key)).kind in ("atom", "tuple")
        }
        by_identity = dict(zip(map(id, keys), items, strict=True))
        by_name = {name_of(key): key for key in keys if self.shape(type(key)).kind == "opaque"}
        for key, value in node.as_dict().items():
            if isinstance(key, Ref) and self.nodes[key.index].kind == "code":
                self.pair(key, by_name.get(self.nodes[key.index].detail["name"]))
            if isinstance(key, Ref) and key.index in self.found and not is_mark(self.nodes[key.index]):
                pairs.append((value, by_identity.get(id(self.found[key.index]), _ABSENT)))
            elif isinstance(value, Ref):
                with suppress(TypeError):  # a slice cannot be looked up
                    pairs.append((value, by_literal.get(self._constant(key), _ABSENT)))
        return pairs

    def _constant(self, value: Value, depth: int = 8) -> object:
        """The value of a key such as a path, a member of an enum or a tuple of literals."""
        node = self.nodes[value.index] if isinstance(value, Ref) else None
        if node is None or not depth:
            return value
        if isinstance(value, Ref) and is_mark(node):
            return self.found.get(value.index, value)
        if node.kind == "atom":
            return decode_atom(node.detail["codec"], node.detail["text"])
        if node.kind == "enum":
            return getattr(find_imported(node.cls), "__members__", {}).get(node.detail["name"], value)
        if node.kind == "tuple":
            return tuple(self._constant(each, depth - 1) for each in (node.items or ())[:8])
        return value


def _is_frozen(cls: type) -> bool:
    options = getattr(cls, "__dataclass_params__", None)
    return bool(getattr(options, "frozen", False)) and not issubclass(cls, torch.nn.Module)


def _may_be_same_module(node: Node, cls: Any) -> bool:
    """Whether a live module of class `cls` may be the stored one, even if their classes differ.

    Wrapping, sharding and laziness change a module's class, and so does moving or renaming it in the code.
    """
    stored = find_imported(node.cls)
    if not isinstance(stored, type) or cls.__name__ == node.class_name:
        return True
    first, second = (getattr(each, "cls_to_become", None) or each for each in (stored, cls))
    return issubclass(first, second) or issubclass(second, first)
