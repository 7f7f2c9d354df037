"""Nodes as plain values, for a process that has none of the classes that they name."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from snapshot.blobs import Reader
from snapshot.errors import StorageError
from snapshot.objects.nodes import Node, Ref, Value, node_at
from snapshot.objects.shapes import CONTAINERS
from snapshot.objects.tensors import Values
from snapshot.objects.transfer import build_leaf

_UNSTORED = ("reference", "code")
_MUTABLE: dict[str, type] = {"ordered": collections.OrderedDict, "dict": dict, "object": dict, "set": set}


def modules_in(nodes: Sequence[Node], root: Value) -> Iterator[tuple[str, Node]]:
    """Yield a module and its submodules, each with its prefix, in the order of a state dict."""
    stack: list[tuple[str, Value, frozenset[Value]]] = [("", root, frozenset())]
    for _ in range(16 * len(nodes)):  # shared modules come once for each name, which a manifest could make endless
        if not stack:
            return
        prefix, value, above = stack.pop()
        module = node_at(nodes, value, "object")
        yield prefix, module
        inner = registered(nodes, module, "_modules", "object").items()
        stack += reversed([(f"{prefix}{name}.", each, above | {value}) for name, each in inner if each not in above])


def registered(nodes: Sequence[Node], module: Node, registry: str, kind: str) -> dict[Value, Ref]:
    """A module's parameters, buffers or modules, by name."""
    table = module.attributes.get(registry)
    pairs = nodes[table.index].as_dict().items() if isinstance(table, Ref) else ()
    return {name: item for name, item in pairs if isinstance(item, Ref) and nodes[item.index].kind == kind}


class PlainValues:
    """Reads nodes as plain values: an object as a dict, a module as its state dict, and an enum member as its name.

    What was not stored, such as a function, is left out of attributes, and is None elsewhere.
    """

    def __init__(self, nodes: Sequence[Node], reader: Reader) -> None:
        self.nodes, self._reader = nodes, reader
        self._built: dict[int, Any] = {}
        self._unfilled: list[int] = []

    def of(self, value: Value) -> Any:
        result = self._get(value)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        return result

    def _get(self, value: Value) -> Any:
        if not isinstance(value, Ref):
            return value
        if value.index not in self._built:
            self._built[value.index] = self._begin(value.index)
        return self._built[value.index]

    def _begin(self, index: int) -> object:
        node = self.nodes[index]
        if node.kind in _UNSTORED:
            return None
        if node.kind == "enum":
            return node.detail["name"]
        if node.kind == "tensor":
            return self._tensor(node.detail["values"])
        if node.kind in ("tuple", "frozenset"):
            return tuple(map(self._get, node.items or ()))
        if node.kind in (*CONTAINERS, "object", "objects"):
            self._unfilled.append(index)
            return _MUTABLE.get("ordered" if node.detail.get("module") else node.kind, list)()
        if node.kind == "array":
            self._reader.verify([node.detail["blob"]])
        return build_leaf(node, self._reader)

    def _fill(self, index: int) -> None:
        node, built = self.nodes[index], self._built[index]
        attributes = {name: each for name, each in node.attributes.items() if self._kind(each) not in _UNSTORED}
        if node.detail.get("module"):
            built.update({name: self._get(each) for name, each in self._state_of(Ref(index))})
            built._metadata = {prefix[:-1]: {"version": 1} for prefix, _ in modules_in(self.nodes, Ref(index))}
        elif node.kind == "object":
            built.update({name: self._get(each) for name, each in attributes.items()})
        elif node.keys is not None:
            built.update(zip(map(self._key, node.keys), map(self._get, node.items or ()), strict=True))
            if node.kind == "ordered" and "_metadata" in attributes:  # the versions that `load_state_dict` goes by
                built._metadata = self._get(attributes["_metadata"])
        elif node.kind == "set":
            built.update(map(self._key, node.items or ()))
        else:
            built.extend(map(self._get, node.items or ()))

    def _state_of(self, root: Ref) -> Iterator[tuple[str, Ref]]:
        for prefix, module in modules_in(self.nodes, root):
            left_out = module.attributes.get("_non_persistent_buffers_set")
            names = self.nodes[left_out.index].items or () if isinstance(left_out, Ref) else ()
            for registry in ("_parameters", "_buffers"):
                held = registered(self.nodes, module, registry, "tensor")
                yield from ((f"{prefix}{name}", each) for name, each in held.items() if name not in names)

    def _tensor(self, values: Values) -> torch.Tensor:
        self._reader.verify(part.blob for part in values.parts)
        if values.layout == "lazy":
            return torch.nn.UninitializedParameter(requires_grad=False)
        if values.layout != "wrapped":
            return values.build(self._reader, torch.device("cpu"))
        if [(part.dtype, tuple(part.shape)) for part in values.parts] != [(values.dtype, tuple(values.shape))]:
            raise StorageError(
                f"The snapshot holds a {values.detail} only as its parts on this rank, so it cannot be read as a plain "
                "tensor. Restore the snapshot, and ask the live object."
            )
        return values.parts[0].read(self._reader)

    def _key(self, value: Value) -> object:
        """A dict key or set member as a plain value. One that might not be hashable becomes its class and number."""
        items = self.nodes[value.index].items or () if isinstance(value, Ref) else ()
        parts = items if self._kind(value) == "tuple" else [value]
        if all(self._kind(each) in (None, "atom", "enum") for each in parts):
            return self._get(value)
        assert isinstance(value, Ref)
        return f"{self.nodes[value.index].class_name} {value.index}"

    def _kind(self, value: Value) -> str | None:
        return self.nodes[value.index].kind if isinstance(value, Ref) else None
