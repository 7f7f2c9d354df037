"""The portable form of an undo log: a flat table of nodes that name each other by number."""

import array
import collections
import enum
import functools
import math
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from snapshot.former_names import home_of
from snapshot.objects.large import MOST_BYTES, checksum_of
from snapshot.objects.rng import SavedRNG
from snapshot.objects.shapes import (
    CONSTANTS,
    CONTAINERS,
    describe_numpy_dtype,
    encode_atom,
    in_fixed_order,
    shape_of,
)
from snapshot.objects.tensors import SavedArray, SavedSequence, SavedTensor, Values
from snapshot.objects.undo import REGISTRIES, Entry, UndoLog, attribute_step, item_step, shortened

_LITERALS = frozenset({type(None), bool, int, str})


@attrs.frozen
class Ref:
    """The number of a node."""

    index: int


Value = Ref | str | int | float | bool | None


@attrs.frozen(eq=False)
class Node:
    """One value that is not a JSON literal. `docs/format.md` lists the kinds and their details."""

    kind: str
    cls: str
    attributes: dict[str, Value] = attrs.Factory(dict)
    keys: list[Value] | None = None
    items: list[Value] | None = None
    detail: dict[str, Any] = attrs.Factory(dict)

    @property
    def class_name(self) -> str:
        return self.cls.rpartition(":")[2].rpartition(".")[2]

    def as_dict(self) -> dict[Value, Value]:
        """The items of a dict by their keys. Any other kind has none."""
        return dict(zip(self.keys or (), self.items or (), strict=False))


class Numbering:
    """Gives each object a node number when it is first met."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._refs: dict[int, Ref] = {}

    def value(self, obj: Any) -> Value:
        cls = type(obj)
        if obj is None or cls in (str, int, bool) or (cls is float and math.isfinite(obj)):
            return obj
        if id(obj) not in self._refs:
            self._refs[id(obj)] = Ref(len(self.objects))
            self.objects.append(obj)
        return self._refs[id(obj)]

    def values(self, objects: list[Any]) -> list[Value]:
        kinds = set(map(type, objects))
        if kinds <= _LITERALS or (kinds == {float} and all(map(math.isfinite, objects))):
            return objects
        return list(map(self.value, objects))

    def replace(self, replacements: Mapping[int, Any]) -> None:
        """Hand node numbers over to new objects. `replacements` has each under the `id` of the one it replaces."""
        for key in replacements.keys() & self._refs.keys():
            self._refs[id(replacements[key])] = ref = self._refs.pop(key)
            self.objects[ref.index] = replacements[key]

    def resolve(self, value: Value) -> Any:
        return self.objects[value.index] if isinstance(value, Ref) else value


def describe(log: UndoLog, numbering: Numbering) -> list[Node]:
    """The nodes of everything that can be reached from the objects numbered so far, as the log saw it."""
    empties = set(map(id, log.empties))
    nodes: list[Node] = []
    while len(nodes) < len(numbering.objects):
        obj = numbering.objects[len(nodes)]
        entry = log.entries.get(id(obj))
        if entry is None and id(obj) in empties:
            shape = shape_of(type(obj))
            entry = Entry(obj, type(obj), shape, "", keys=[] if isinstance(obj, dict) else None, items=[])
        nodes.append(_describe_unwalked(obj) if entry is None else _describe_entry(entry, log, empties, numbering))
    mark_views(nodes, numbering.objects)
    return nodes


def node_at(nodes: Sequence[Node], value: Value, *kinds: str) -> Node:
    if not isinstance(value, Ref) or nodes[value.index].kind not in kinds:
        raise ValueError(f"the manifest has no {kinds[0]} where one belongs")
    return nodes[value.index]


def held_nodes(node: Node, but: Collection[str] = ()) -> list[int]:
    """The numbers of the nodes that this one holds, except in the attributes `but`."""
    attributes = [value for name, value in node.attributes.items() if name not in but]
    return [value.index for value in (*attributes, *(node.keys or ()), *(node.items or ())) if type(value) is Ref]


def reachable(nodes: Sequence[Node], roots: Iterable[Value]) -> list[int]:
    """The numbers of the nodes that the roots lead to, nearest first."""
    order = list(dict.fromkeys(root.index for root in roots if isinstance(root, Ref)))
    seen = set(order)
    for index in order:
        fresh = [child for child in dict.fromkeys(held_nodes(nodes[index])) if child not in seen]
        seen.update(fresh)
        order.extend(fresh)
    return order


def qualified(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_imported(name: str) -> Any:
    """What a qualified name stands for, if its module is already imported. Nothing is imported or called."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(home_of(module, path))
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found.__func__ if type(found) is staticmethod else found


def name_of(obj: Any) -> str:
    """A name for a value that cannot be stored, the same in every process."""
    if isinstance(obj, functools.partial):
        return name_of(obj.func)
    if issubclass(type(obj), CONSTANTS) or type(obj).__module__ == "typing":
        return type(obj).__name__
    if issubclass(type(obj), int):  # a member of an extension's enumeration
        return f"{type(obj).__name__}({int.__repr__(obj)})"
    named = isinstance(obj, type) or (callable(obj) and type(obj).__module__ == "builtins")
    return str(getattr(obj, "__qualname__", "")) if named and "proxy" not in type(obj).__name__.lower() else ""


def is_hook_table(name: str, value: Any) -> bool:
    """Whether an attribute is a module's or optimizer's dict of hooks, whose keys differ from run to run."""
    return isinstance(value, dict) and name.startswith("_") and "_hooks" in name


def hook_names(hooks: Iterable[Any]) -> str:
    return ", ".join(name_of(hook) or type(hook).__name__ for hook in hooks)


def _describe_unwalked(obj: Any) -> Node:
    cls = qualified(type(obj))
    if type(obj) is _Hooks:
        return Node("reference", "builtins:dict", detail={"name": obj.names, "hooks": True})
    if issubclass(type(obj), enum.Enum):
        return Node("enum", cls, detail={"name": obj.name})
    if type(obj) is bytes and len(obj) > MOST_BYTES:
        return Node("reference", cls, detail={"name": "", "checksum": checksum_of(obj, shape_of)})
    if type(obj) is bytes:
        return Node("atom", cls, detail={"codec": "bytes", "text": obj})
    if encoded := encode_atom(obj):
        return Node("atom", cls, detail={"codec": encoded[0], "text": encoded[1]})
    name = name_of(obj)
    # A closure may hold state, but those that torch makes hold only their maker's arguments.
    is_from_torch = type(obj) is types.FunctionType and str(obj.__module__).startswith("torch.optim")
    if name and ("<" not in name or is_from_torch):
        home = obj.__module__ if isinstance(obj, type | types.FunctionType) else ""
        return Node("code", cls, detail={"name": name, "module": str(home)})
    return Node("reference", cls, detail={"name": name})


@attrs.frozen
class _Hooks:
    names: str


def _describe_entry(entry: Entry, log: UndoLog, empties: set[int], numbering: Numbering) -> Node:
    kind, cls = entry.shape.kind, qualified(entry.cls)
    if not entry.is_whole:
        checksum = {"checksum": entry.large.checksum} if entry.large else {}
        return Node("reference", cls, detail={"name": "", **checksum})
    if kind == "method" or issubclass(entry.cls, log.stop_at):
        return Node("code", cls, detail={"name": name_of(entry.obj), "module": ""})
    if kind == "one-shot":
        return Node("reference", cls, detail={"name": ""})

    attributes = {}
    skipped = log.rules.process_local(entry.cls) if entry.attributes else ()
    for name, value in (entry.attributes or {}).items():
        if name in skipped or type(name) is not str or _is_own_method(entry, name, value):
            continue
        if not is_hook_table(name, value):
            attributes[name] = numbering.value(value)
        elif id(value) not in empties and id(value) in log.entries and name.endswith("_hooks"):
            attributes[name] = numbering.value(_Hooks(hook_names(log.entries[id(value)].items or ())))
    keys = None if entry.keys is None else numbering.values(entry.keys)
    items = None if entry.items is None else numbering.values(in_fixed_order(entry.items, kind))
    detail = _detail(entry, log)
    return Node("objects" if kind == "array" and items is not None else kind, cls, attributes, keys, items, detail)


def _is_own_method(entry: Entry, name: str, value: Any) -> bool:
    """Whether an attribute is just the object's own bound method, as DDP's steps leave after swapping `forward`."""
    if type(value) is not types.MethodType:
        return False
    return value.__self__ is entry.obj and value.__func__ is getattr(entry.cls, name, None)


def _detail(entry: Entry, log: UndoLog) -> dict[str, Any]:
    saved, obj = entry.saved, entry.obj
    if isinstance(saved, SavedTensor):
        tables = [log.entries[id(table)] for table in saved.hooks if id(table) in log.entries]
        hooks = [hook for table in tables for hook in table.items or ()]
        return {
            "values": saved.values,
            "grad": saved.grad,
            "requires_grad": saved.requires_grad and saved.is_leaf,
            "parameter": issubclass(entry.cls, torch.nn.Parameter) or "_is_param" in (entry.attributes or ()),
            "hooks": hook_names(hooks),
        }
    if isinstance(saved, SavedArray):
        return {"dtype": describe_numpy_dtype(saved.dtype), "shape": list(saved.shape), "blob": saved.blob}
    if isinstance(saved, SavedRNG):
        return {"family": saved.family, "state": saved.to_json(), "device": str(getattr(obj, "device", "cpu"))}
    if isinstance(saved, SavedSequence):
        if entry.items is not None:
            return {"shape": list(saved.copy.shape)}
        return {"typecode": obj.typecode if isinstance(obj, array.array) else "", "text": bytes(saved.copy)}
    if entry.shape.kind == "deque":
        return {"maxlen": obj.maxlen}
    if entry.shape.kind in CONTAINERS and hasattr(entry.cls, "default_factory"):
        return {"factory": name_of(obj.default_factory)}
    return {"module": True} if entry.shape.is_module else {}


def children(node: Node, path: str, in_module: bool, key_text: Any) -> Iterator[tuple[Any, Value, str, bool]]:
    """Each value in a node: its key, the value, its path, and whether it is one of a module's registries."""
    for name, value in node.attributes.items():
        registry = node.detail.get("module") is True and name in REGISTRIES
        yield ("attribute", name), value, path if registry else path + attribute_step(name), registry
    for index, value in enumerate(node.items or ()):
        key = index if node.keys is None else node.keys[index]
        if isinstance(key, Ref):
            text = key_text(key)
            yield ("key", text), value, f"{path}[{text}]", False
        else:
            yield ("item", key), value, path + item_step(key, dotted=in_module), False


def paths_of(nodes: Sequence[Node], roots: Iterable[tuple[str, Value]]) -> dict[int, str]:
    """The shortest path to each node from the first root that reaches it."""
    paths: dict[int, str] = {}
    for name, root in roots:
        queue = [(root, name, False)]
        for value, path, in_module in queue:
            if isinstance(value, Ref) and value.index not in paths:
                node = nodes[value.index]
                paths[value.index] = path = shortened(path)
                if node.items and Ref not in set(map(type, node.items)):  # a list of numbers has no paths worth making
                    node = attrs.evolve(node, keys=None, items=None)
                found = children(node, path, in_module, functools.partial(key_text, nodes, paths))
                queue.extend(child[1:] for child in found if isinstance(child[1], Ref))
    return paths


def key_text(nodes: Sequence[Node], paths: dict[int, str], key: Value, depth: int = 0) -> str:
    """A key of a dict as text. An object, such as a parameter in an optimizer's state, goes by its own path."""
    if not isinstance(key, Ref):
        return repr(key)
    node = nodes[key.index]
    if node.kind in ("tuple", "frozenset") and depth < 8:
        return f"({', '.join(key_text(nodes, paths, item, depth + 1) for item in (node.items or ())[:8])})"
    if node.kind in ("atom", "enum", "code"):
        return str(node.detail.get("text", node.detail.get("name")))
    return paths.get(key.index, node.class_name)


def dense_values(nodes: Sequence[Any], indices: Iterable[int]) -> dict[int, Values]:
    found = {index: nodes[index].detail["values"] for index in indices if nodes[index].kind == "tensor"}
    return {index: values for index, values in found.items() if values.layout == "dense" and all(values.shape)}


def mark_views(nodes: Sequence[Any], objects: Sequence[Any]) -> None:
    """Note in the nodes what shares memory: a tensor gets its group and offset, and a NumPy view gets its base."""
    arrays = {id(objects[index]): index for index, node in enumerate(nodes) if node.kind == "array"}
    for index in arrays.values():
        nodes[index].detail["base"] = place_in_base(objects[index], arrays)
    groups = collections.defaultdict(list)
    for values in dense_values(nodes, range(len(nodes))).values():
        groups[values.memory].append(values)
    for number, group in enumerate(group for group in groups.values() if len(group) > 1):
        start = min(values.start for values in group) // 16 * 16  # a multiple of every item size
        for values in group:
            values.view = (number, (values.start - start) // values.dtype.itemsize)


def place_in_base(view: Any, arrays: dict[int, int]) -> list[int] | None:
    """The node number of a NumPy view's base, its offset there and its strides. None if it has no usable base."""
    base = view.base
    if id(base) not in arrays or not base.flags.c_contiguous or not view.size:
        return None
    return [arrays[id(base)], view.ctypes.data - base.ctypes.data, *view.strides]
