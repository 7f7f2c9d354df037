"""Write stored nodes into the live objects that they were matched with, and build those that are missing.

Nothing is imported to build one, and no constructor of a class runs.
"""

import argparse
import array
import collections
import dataclasses
import enum
import math
import os
import random
import sys
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from snapshot.blobs import Reader
from snapshot.objects.match import Devices, Match
from snapshot.objects.nodes import (
    Node,
    Ref,
    Value,
    dense_values,
    find_imported,
    held_nodes,
    place_in_base,
    qualified,
    reachable,
)
from snapshot.objects.rng import SavedRNG
from snapshot.objects.shapes import (
    CONTAINERS,
    decode_atom,
    numpy_dtype,
    read_attributes,
    read_items,
    write_attributes,
    write_items,
)
from snapshot.objects.tensors import Values, is_a_leaf, new_gradient, overwrite_bytes

_IMMUTABLE = ("tuple", "frozenset")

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
_BUILDING_BLOCKS = (
    "torch.nn.functional.",
    "torch.nn.modules.",
    "torch.optim.",
    "torchmetrics.metric.",
    "torchmetrics.utilities.data.",
)
_OF_A_METRIC = "_update_signature"  # it cannot be stored, and `__setstate__` makes it again
_OF_A_COLLATOR = "_generator_pid"  # Hugging Face's seed their generator anew if they find another process's id there
_OF_A_RECORD = ("__attrs_attrs__", "__pydantic_fields_set__")
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


class Transfer:
    """Restores matched nodes: creating it plans, `prepare` builds new objects, and only `write` changes live ones."""

    def __init__(self, match: Match, roots: Iterable[Value], packages: Collection[str]) -> None:
        self._match, self._nodes, self._packages = match, match.nodes, packages
        untangle(match.nodes, match.found)
        self._objects = dict(match.found)
        self._unfilled: Collection[int] = ()
        self.reached = reachable(self._nodes, roots)
        self.new = [index for index in self.reached if index not in match.found]  # those with no live object
        self.unbuildable = {index for index in self.new if not self._can_build(self._nodes[index])}
        self.spare: set[int] = set()  # the nodes that only shadow a method, and may go missing
        self.lost = self._spread(self.unbuildable)

    def is_lost(self, value: Value) -> bool:
        return isinstance(value, Ref) and value.index in self.lost

    def get(self, value: Value) -> Any:
        """The live or new object for a value. What cannot be built is None, also inside what can."""
        return self._objects.get(value.index) if isinstance(value, Ref) else value

    def prepare(self, reader: Reader) -> None:
        new = [index for index in self.new if index not in self.unbuildable]
        self._unfilled = views = new_views(self._nodes, self._match.found, new, self._match.devices)
        self._objects |= {index: as_stored(self._nodes[index], view) for index, view in views.items()}
        for index in new:
            if self._nodes[index].kind not in _IMMUTABLE and index not in views:
                self._objects[index] = self._build_shell(self._nodes[index], reader)
        for index in (index for index in new if self._nodes[index].kind == "array"):
            if (view := array_view(self._nodes[index], self._objects)) is not None:
                self._objects[index] = view
        for index in (index for index in new if _is_of_subclass(self._nodes[index])):
            self._objects[index] = _as_instance(self._class_for(self._nodes[index]), self._objects[index])
        for index in new:
            self._build_tuples(index)

    def write(self, reader: Reader) -> None:
        generators = []
        # Children first, so that a key is complete before it is hashed.
        for index in reversed(self.reached):
            node = self._nodes[index]
            if index not in self._objects or node.kind in ("reference", "code", "atom", "enum"):
                continue
            obj, is_live = self._objects[index], index in self._match.found
            if node.kind == "tensor":
                self._write_tensor(node, obj, is_live or index in self._unfilled, reader)
            elif node.kind == "array" and is_live:
                overwrite_bytes(obj, node.detail["blob"], reader)
            elif node.kind == "generator":
                generators.append((SavedRNG.from_json(node.detail["family"], node.detail["state"]), obj))
            elif node.kind == "buffer":
                obj[:] = build_leaf(node, reader)
            elif node.kind == "objects":
                for position, item in enumerate(node.items or ()):
                    obj.flat[position] = self.get(item)
            elif node.kind in CONTAINERS:
                self._write_items(node, obj, is_live)
            self._write_attributes(node, obj)
        for saved, generator in generators:
            saved.put_back(generator)

    def _spread(self, unbuildable: set[int]) -> set[int]:
        """The unbuildable nodes, and the new objects that hold them: half an object is worse than the old one."""
        holders = collections.defaultdict(list)
        for index in self.new:
            node = self._nodes[index]
            cls = self._class_for(node) if node.attributes else None
            # A function that only shadows a method, as a scheduler's wrapper of `step` does, can go missing.
            spare = [name for name in node.attributes if callable(getattr(cls, name, None)) or name == _OF_A_METRIC]
            self.spare |= set(held_nodes(node)) - set(held_nodes(node, but=spare))
            for child in held_nodes(node, but=spare):
                holders[child].append(index)
        lost, queue = set(unbuildable), list(unbuildable)
        for index in queue:
            fresh = [holder for holder in holders[index] if holder not in lost]
            lost.update(fresh)
            queue.extend(fresh)
        return lost

    def _can_build(self, node: Node) -> bool:
        if node.kind in ("reference", "code"):
            return node.kind == "code" and self._code_for(node) is not None
        if _is_of_subclass(node) and self._class_for(node) is None:
            return False
        if node.kind == "tensor":
            values = node.detail["values"]
            return values.detail in self._match.wrappers if values.layout == "wrapped" else values.layout != "lazy"
        if node.kind == "generator":  # each type of device has a state of its own kind
            device = torch.device(node.detail["device"])
            return self._match.devices.place(device).type == device.type
        if node.kind in (*CONTAINERS, "object", "enum"):
            return self._class_for(node) is not None
        return True

    def _class_for(self, node: Node) -> Any:
        """The class to build a node with, or None if there is none that may be used."""
        cls = self._match.classes.get(node.cls) or find_imported(node.cls)
        if not isinstance(cls, type) or hasattr(cls, "__del__"):
            return None
        if node.kind == "enum":
            return cls if issubclass(cls, enum.Enum) and node.detail["name"] in cls.__members__ else None
        if self._match.shape(cls).kind != node.kind or issubclass(cls, torch.jit.ScriptModule):
            return None
        if node.detail.get("factory") and node.detail["factory"] not in _FACTORIES:
            return None
        is_record = dataclasses.is_dataclass(cls) or any(hasattr(cls, name) for name in _OF_A_RECORD)
        is_trusted = issubclass(cls, _STATE_CLASSES) or cls.__module__.partition(".")[0] in self._packages
        return cls if is_record or is_trusted or _is_of_subclass(node) else None

    def _code_for(self, node: Node) -> Any:
        """The function or class that a node names, if it is one of the job's own or a building block of torch."""
        home, name = node.detail["module"], node.detail["name"]
        if home.partition(".")[0] not in self._packages and not f"{home}.".startswith(_BUILDING_BLOCKS):
            return None
        found = find_imported(f"{home}:{name}")
        # What a module has merely imported, such as `os.system`, is not its own.
        return found if isinstance(found, type | types.FunctionType) and qualified(found) == f"{home}:{name}" else None

    def _build_shell(self, node: Node, reader: Reader) -> Any:
        """A new object for any node but a tuple. Containers and objects come empty, as they may hold each other."""
        kind, detail = node.kind, node.detail
        if kind == "code":
            return self._code_for(node)
        if kind == "tensor":
            return as_stored(node, self._build_tensor(detail["values"], reader))
        if kind == "objects":
            return sys.modules["numpy"].empty(detail["shape"], object)
        if kind in ("atom", "array", "buffer", "generator"):
            return build_leaf(node, reader, self._match.devices)
        cls = self._class_for(node)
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

    def _build_tensor(self, values: Values, reader: Reader) -> torch.Tensor:
        if values.layout != "wrapped":
            return values.build(reader, self._match.devices.place(values.device, values))
        tensor = torch.empty_like(self._match.wrappers[values.detail], dtype=values.dtype)
        values.fill(tensor, reader)
        return tensor

    def _build_tuples(self, top: int) -> None:
        stack, entered = [top], set()
        while stack:
            index = stack[-1]
            if index in self._objects or index in self.unbuildable:
                stack.pop()
                continue
            node = self._nodes[index]
            waiting = [item.index for item in node.items or () if isinstance(item, Ref)]
            waiting = [item for item in waiting if item not in self._objects and item not in self.unbuildable]
            if waiting and index in entered:
                raise ValueError("a tuple holds itself")
            entered.add(index)
            stack.extend(waiting)
            if not waiting:
                cls = self._class_for(node)
                self._objects[index] = build_tuple(node, cls, [self.get(item) for item in node.items or ()])

    def _write_tensor(self, node: Node, tensor: Any, is_live: bool, reader: Reader) -> None:
        values, grad = node.detail["values"], node.detail["grad"]
        if values.layout in ("lazy", "valueless"):
            return
        if is_a_leaf(tensor):
            tensor.grad = None
        if is_live and values.suits(tensor):
            values.fill(tensor, reader)
        elif is_live and (values.layout == "wrapped" or hasattr(tensor, "__tensor_flatten__") or tensor.is_meta):
            return  # it is not sharded or materialised yet: that happens in the fit, which transfers again
        elif is_live:
            tensor.data = self._build_tensor(values, reader).to(tensor.device)
            if torch.nn.parameter.is_lazy(tensor):
                tensor.__class__ = tensor.cls_to_become  # type: ignore[union-attr]
        if is_a_leaf(tensor) and not tensor.is_inference():
            tensor.requires_grad = node.detail["requires_grad"]
            tensor.grad = None if grad is None else new_gradient(grad, tensor, reader)

    def _write_items(self, node: Node, container: Any, is_live: bool) -> None:
        keys, items = node.keys, node.items or []
        if is_live and any(map(self.is_lost, items if keys is None else keys)):
            return
        if keys is None:
            write_items(container, node.kind, None, [self.get(item) for item in items])
            return
        old_keys, old_items = read_items(container, node.kind)
        old = dict(zip(old_keys or (), old_items, strict=True))
        new = {}
        for key, item in zip(keys, items, strict=True):
            if self.is_lost(key):
                continue
            if not is_live or not self.is_lost(item):
                new[self.get(key)] = self.get(item)
            elif self.get(key) in old:
                new[self.get(key)] = old[self.get(key)]
        write_items(container, node.kind, list(new), list(new.values()))

    def _write_attributes(self, node: Node, obj: Any) -> None:
        shape = self._match.shape(type(obj))
        if not node.attributes or not (shape.has_dict or shape.slots) or isinstance(obj, torch.jit.ScriptModule):
            return
        if node.detail.get("module") and not vars(obj):
            torch.nn.Module.__init__(obj)  # for its tables of hooks, which are not stored
        # Attributes that only the live object has stay: newer code, or a newer torch, may need them.
        attributes = read_attributes(obj, shape)
        if isinstance(obj, torch.optim.Optimizer) and not attributes:
            torch.optim.Optimizer.__setstate__(obj, {"defaults": {}})
            attributes = read_attributes(obj, shape)
        # Newer code may have a layer or a buffer where there was a plain value, which would hide it.
        layers = {*attributes.get("_modules", ()), *attributes.get("_buffers", ())} if shape.is_module else ()
        stored = {name: value for name, value in node.attributes.items() if name in attributes or name not in layers}
        # The run may likewise have put a layer in the place of a None.
        attributes = {name: each for name, each in attributes.items() if name in node.attributes or name not in layers}
        attributes.update({name: self.get(value) for name, value in stored.items() if not self.is_lost(value)})
        if attributes.get(_OF_A_COLLATOR) is not None:
            attributes[_OF_A_COLLATOR] = os.getpid()
        write_attributes(obj, shape, attributes)
        if _OF_A_METRIC in node.attributes and _OF_A_METRIC not in attributes and shape.is_module:
            # A new metric wraps its two methods, which were stored by the names of those that they wrap.
            obj.__setstate__({name: types.MethodType(getattr(type(obj), name), obj) for name in ("update", "compute")})


def _is_of_subclass(node: Node) -> bool:
    """Whether a tensor, an array or a `random.Random` has another class than the one that it is built as."""
    if node.kind == "tensor":  # a wrapper gets its class from a template
        return node.class_name not in ("Tensor", "Parameter") and node.detail["values"].layout != "wrapped"
    is_plain = node.class_name in ("ndarray", "Random")
    return not is_plain and (node.kind == "array" or node.detail.get("family") == "python")


def _as_instance(cls: type, built: Any) -> Any:
    if isinstance(built, torch.Tensor | random.Random):
        built.__class__ = cls
        return built
    return built.view(cls)


def build_leaf(node: Node, reader: Reader, devices: Devices | None = None) -> Any:
    """Build an atom, an array, a buffer or a random generator: the kinds that need none of the user's classes."""
    kind, detail = node.kind, node.detail
    if kind == "atom":
        atom = decode_atom(detail["codec"], detail["text"])
        return devices.place(atom) if isinstance(atom, torch.device) and devices and devices.uses_accelerators else atom
    if kind == "array":
        built = sys.modules["numpy"].empty(detail["shape"], numpy_dtype(detail["dtype"]))
        overwrite_bytes(built, detail["blob"], reader)
        return built
    if kind == "buffer":
        data = detail["text"]
        return array.array(detail["typecode"], data) if detail["typecode"] else bytearray(data)
    device = (devices or Devices()).place(torch.device(detail["device"]))
    return SavedRNG.from_json(detail["family"], detail["state"]).build(device)


def as_stored(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(tensor, requires_grad=False) if node.detail["parameter"] else tensor


def build_tuple(node: Node, cls: Any, items: list[Any]) -> Any:
    if cls is torch.Size:
        return torch.Size(items)
    if hasattr(cls, "n_sequence_fields"):  # such as what torch.max returns
        return cls(items)
    return CONTAINERS[node.kind].__new__(cls, items)


def untangle(nodes: Sequence[Any], found: dict[int, Any]) -> None:
    """Drop from `found` the tensors and arrays that do not share memory as stored, so that they are built anew.

    Parameters are never dropped.
    """
    dense = dense_values(nodes, found)
    owners: dict[int, object] = {}  # the group that each live storage belongs to
    places: dict[object, tuple[int, int]] = {}  # the storage and the byte at which each group starts
    for index in sorted(
        dense, key=lambda index: (not nodes[index].detail["parameter"], -math.prod(dense[index].shape))
    ):
        live, values = found[index], dense[index]
        if (storage := _storage(live)) is None:
            continue
        group, offset = values.view or (("alone", index), 0)
        place = storage.data_ptr(), (live.storage_offset() - offset) * live.dtype.itemsize
        is_first = group not in places
        is_in_place = owners.setdefault(place[0], group) == group and places.setdefault(group, place) == place
        is_alike = is_first or (live.shape, live.stride()) == (values.shape, tuple(values.detail))
        if not (is_in_place and is_alike) and not nodes[index].detail["parameter"]:
            del found[index]
    arrays = {id(live): index for index, live in found.items() if nodes[index].kind == "array"}
    for index in arrays.values():
        base = place_in_base(found[index], arrays)
        if base != nodes[index].detail.get("base", base):  # format 1 does not say
            del found[index]


def array_view(node: Any, objects: dict[int, Any]) -> Any:
    """Build a stored NumPy view on the restored array that is its base. Return None if there is no usable base."""
    number, offset, *strides = node.detail.get("base") or (-1, 0)
    base = objects.get(number)
    if base is None or not hasattr(base, "flags") or base.dtype.hasobject or not base.flags.c_contiguous:
        return None
    dtype = numpy_dtype(node.detail["dtype"])
    return sys.modules["numpy"].ndarray(node.detail["shape"], dtype, base, offset, strides)


def new_views(
    nodes: Sequence[Any], found: dict[int, Any], new: Iterable[int], devices: Devices
) -> dict[int, torch.Tensor]:
    """Unfilled tensors for the new nodes that belong to a group, in the memory of its live members if it has any."""
    wanted = {index: values for index, values in dense_values(nodes, new).items() if values.view}
    if not wanted:
        return {}
    bases: dict[int, tuple[Any, int]] = {}
    for index, values in dense_values(nodes, found).items():
        live, storage = found[index], _storage(found[index])
        if values.view and storage is not None and (live.dtype, live.stride()) == (values.dtype, tuple(values.detail)):
            bases[values.view[0]] = storage, (live.storage_offset() - values.view[1]) * values.dtype.itemsize
    sizes: dict[int, int] = collections.defaultdict(int)
    for values in wanted.values():
        sizes[values.view[0]] = max(sizes[values.view[0]], _end_in_storage(values))
    views = {}
    for index, values in wanted.items():
        group, offset = values.view
        storage, shift = bases.get(group, (None, 0))
        if storage is None or not 0 <= shift <= storage.nbytes() - sizes[group] or shift % values.dtype.itemsize:
            storage = torch.UntypedStorage(sizes[group], device=devices.place(values.device, values))
            shift = 0
            bases[group] = storage, shift
        empty = torch.empty(0, dtype=values.dtype, device=storage.device)
        views[index] = empty.set_(storage, offset + shift // values.dtype.itemsize, values.shape, values.detail)
    return views


def _end_in_storage(values: Values) -> int:
    last = sum((length - 1) * stride for length, stride in zip(values.shape, values.detail, strict=True))
    return int((values.view[1] + last + 1) * values.dtype.itemsize)


def _storage(tensor: Any) -> Any:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    usable = plain and not (tensor.is_nested or tensor.is_meta) and tensor.numel() and tensor.data_ptr()
    return tensor.untyped_storage() if usable else None
