"""Write stored nodes into the live objects that they were matched with, building what is missing."""

import collections
from collections.abc import Collection, Iterable
from typing import Any

import torch

from snapshot.blobs import Reader
from snapshot.objects import aliases, dense
from snapshot.objects.build import as_stored, build_leaf, build_shell, build_tensor, build_tuple, can_build, class_for
from snapshot.objects.match import Match
from snapshot.objects.nodes import Node, Ref, Value
from snapshot.objects.saved import SavedGenerator, new_gradient
from snapshot.objects.shapes import CONTAINERS, read_attributes, read_items, write_attributes, write_items

_IMMUTABLE = ("tuple", "frozenset")


class Transfer:
    """Restores matched nodes: creating it plans, `prepare` builds new objects, and only `write` changes live ones."""

    def __init__(self, match: Match, roots: Iterable[Value], packages: Collection[str]) -> None:
        self._match, self._nodes, self._packages = match, match.nodes, packages
        aliases.untangle(match.nodes, match.found)
        self._objects = dict(match.found)
        self._unfilled: Collection[int] = ()
        self.reached = self._reach(roots)
        self.unbuildable = {
            index
            for index in self.reached
            if index not in match.found and not can_build(self._nodes[index], match, packages)
        }
        self.spare: set[int] = set()  # the nodes that only shadow a method, and may go missing
        self.lost = self._spread(self.unbuildable)

    def is_lost(self, value: Value) -> bool:
        return isinstance(value, Ref) and value.index in self.lost

    def get(self, value: Value) -> Any:
        """The live or new object for a value. What cannot be built is None, also inside what can."""
        return self._objects.get(value.index) if isinstance(value, Ref) else value

    def prepare(self, reader: Reader) -> None:
        new = [index for index in self.reached if index not in self._objects and index not in self.unbuildable]
        self._unfilled = views = aliases.new_views(self._nodes, self._match.found, new, self._match.devices)
        self._objects |= {index: as_stored(self._nodes[index], view) for index, view in views.items()}
        for index in new:
            if self._nodes[index].kind not in _IMMUTABLE and index not in views:
                self._objects[index] = build_shell(self._nodes[index], self._match, self._packages, reader)
        for index in (index for index in new if self._nodes[index].kind == "array"):
            if (view := aliases.array_view(self._nodes[index], self._objects)) is not None:
                self._objects[index] = view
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
                dense.overwrite(obj, node.detail["blob"], reader)
            elif node.kind == "generator":
                generators.append((SavedGenerator.from_json(node.detail["family"], node.detail["state"]), obj))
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

    def _reach(self, roots: Iterable[Value]) -> list[int]:
        order = list(dict.fromkeys(root.index for root in roots if isinstance(root, Ref)))
        seen = set(order)
        for index in order:
            fresh = [child for child in dict.fromkeys(_refs(self._nodes[index])) if child not in seen]
            seen.update(fresh)
            order.extend(fresh)
        return order

    def _spread(self, unbuildable: set[int]) -> set[int]:
        """The unbuildable nodes, and the new objects that hold them: half an object is worse than the old one."""
        holders = collections.defaultdict(list)
        for index in self.reached:
            if index not in self._match.found:
                node = self._nodes[index]
                cls = class_for(node, self._match, self._packages) if node.attributes else None
                # A function that only shadows a method, as a scheduler's wrapper of `step` does, can go missing.
                spare = [name for name in node.attributes if callable(getattr(cls, name, None))]
                self.spare |= set(_refs(node)) - set(_refs(node, but=spare))
                for child in _refs(node, but=spare):
                    holders[child].append(index)
        lost, queue = set(unbuildable), list(unbuildable)
        for index in queue:
            fresh = [holder for holder in holders[index] if holder not in lost]
            lost.update(fresh)
            queue.extend(fresh)
        return lost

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
                cls = class_for(node, self._match, self._packages)
                self._objects[index] = build_tuple(node, cls, [self.get(item) for item in node.items or ()])

    def _write_tensor(self, node: Node, tensor: Any, is_live: bool, reader: Reader) -> None:
        values, grad = node.detail["values"], node.detail["grad"]
        if values.layout in ("lazy", "valueless"):
            return
        if tensor.is_leaf:
            tensor.grad = None
        if is_live and values.suits(tensor):
            values.fill(tensor, reader)
        elif is_live and (values.layout == "wrapped" or hasattr(tensor, "__tensor_flatten__") or tensor.is_meta):
            return  # it is not sharded or materialised yet: that happens in the fit, which transfers again
        elif is_live:
            tensor.data = build_tensor(values, self._match, reader).to(tensor.device)
            if torch.nn.parameter.is_lazy(tensor):
                tensor.__class__ = tensor.cls_to_become  # type: ignore[union-attr]
        if tensor.is_leaf and not tensor.is_inference():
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
        if not node.attributes or not (shape.has_dict or shape.slots):
            return
        if node.detail.get("module") and not vars(obj):
            torch.nn.Module.__init__(obj)  # for its tables of hooks, which are not stored
        # Attributes that only the live object has stay: newer code, or a newer torch, may need them.
        attributes = read_attributes(obj, shape)
        if isinstance(obj, torch.optim.Optimizer) and not attributes:
            torch.optim.Optimizer.__setstate__(obj, {"defaults": {}})
            attributes = read_attributes(obj, shape)
        attributes.update({name: self.get(value) for name, value in node.attributes.items() if not self.is_lost(value)})
        write_attributes(obj, shape, attributes)


def _refs(node: Node, but: Collection[str] = ()) -> list[int]:
    attributes = [value for name, value in node.attributes.items() if name not in but]
    return [value.index for value in (*attributes, *(node.keys or ()), *(node.items or ())) if type(value) is Ref]
