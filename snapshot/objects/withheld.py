"""Values that a stored snapshot leaves to the script, and the salted digests that stand in their place."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from snapshot.blobs import Blob, Source
from snapshot.objects.nodes import Node, Ref, Value, reachable

Slot = tuple[bool, Value]  # whether it is an attribute, and its name, key or position
Edge = tuple[int, Slot]  # with the number of the node that has the slot

_UNREACHED = Node("reference", "builtins:object", detail={"name": ""})

BLANK = "\0"  # around the name of an argument, in the template of a string that was made from it
DEEPEST = 100  # attributes and items below a root. A submodule takes two, and so does a level of a config
_MOST_READ = 32 << 20  # bytes. A larger array that is not large data is a copy of the weights


def digest_of(content: bytes | str, salt: str) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.blake2b(data, digest_size=8, key=salt.encode()).hexdigest()


def mark(digest: str, **more: object) -> Node:
    return Node("reference", "builtins:object", detail={"name": "", "withheld": digest, **more})


def blank_for(name: str) -> str:
    return f"{BLANK}{name}{BLANK}"


def filled_in(node: Node, arguments: Mapping[str, str]) -> str | bytes | None:
    """The string that a mark stands for, if its template gives that with these arguments, or a path that has moved."""
    text = str(node.detail.get("template", BLANK))
    for name, argument in arguments.items():
        text = text.replace(blank_for(name), argument)
    if BLANK in text or not (stands_for(node, text) or os.path.exists(text)):
        return None
    return text.encode() if node.detail.get("is_bytes") else text


def stands_for(node: Node, value: object) -> bool:
    """Whether this is the secret that a mark has taken the place of."""
    return bool(
        digest_of(value if type(value) is bytes else str(value), node.detail["salt"]) == node.detail["withheld"]
    )


def is_mark(node: Node) -> bool:
    return node.kind == "reference" and "withheld" in node.detail


def slots_of(node: Node) -> Iterator[tuple[Slot, Value]]:
    yield from (((True, name), value) for name, value in node.attributes.items())
    items = node.items or ()
    yield from (((False, key), value) for key, value in zip(node.keys or range(len(items)), items, strict=True))


def with_marks(nodes: Sequence[Node], marks: Mapping[Edge, Node]) -> list[Node]:
    """A copy of the graph with these marks in their slots. A dict gains the keys that it lacks.

    Other holders of a withheld object get a mark that points to this one, and so the script's object. A small
    container is left to them, as it may be shared by chance, or be needed to read an optimizer's state.
    """
    changed = list(nodes)
    slots = {index: dict(slots_of(nodes[index])) for index, _ in marks}
    for (index, slot), node in marks.items():
        old = slots[index].get(slot)
        if isinstance(old, Ref) and _has_identity(changed[old.index]) and not is_mark(changed[old.index]):
            changed[old.index] = mark(node.detail["withheld"], same_as=len(changed))
        slots[index][slot] = Ref(len(changed))
        changed.append(node)
    for index, values in slots.items():
        if not is_mark(changed[index]):
            changed[index] = holding(nodes[index], values)
    return changed


def _has_identity(node: Node) -> bool:
    return node.kind in ("object", "tensor", "array", "reference") or len(node.items or ()) > 8


def holding(node: Node, values: Mapping[Slot, Value]) -> Node:
    attributes = {str(name): value for (is_attribute, name), value in values.items() if is_attribute}
    items = {key: value for (is_attribute, key), value in values.items() if not is_attribute}
    keys = None if node.keys is None else list(items)
    return attrs.evolve(node, attributes=attributes, keys=keys, items=node.items and list(items.values()))


def without_unreachable(nodes: Sequence[Node], roots: Iterable[Value]) -> tuple[list[Node], set[Blob]]:
    """Blank the nodes that only withheld values led to. Also return the blobs that the others need."""
    reached = set(reachable(nodes, roots))
    kept = [node if index in reached else _UNREACHED for index, node in enumerate(nodes)]
    return kept, {blob for node in kept for blob in blobs_of(node)}


def blobs_of(node: Node) -> list[Blob]:
    if node.kind == "array":
        return [node.detail["blob"]]
    tensors: list[Any] = [node.detail["values"], node.detail["grad"]] if node.kind == "tensor" else []
    return [part.blob for values in tensors if values is not None for part in values.parts]


class Digests:
    """A number's digest is that number. Any other is its class and shape, a `#`, and a hash of what it holds.

    Parameters and random generators have no hash.
    """

    def __init__(self, nodes: Sequence[Node], read: Callable[[Blob], bytes], salt: str) -> None:
        self._nodes, self._read, self.salt = nodes, read, salt
        self._known: dict[int, str] = {}
        self.in_place_of: Mapping[str, str] = {}  # a digest to give for another, also inside what holds its value

    @classmethod
    def lent(cls, nodes: Sequence[Node], sources: list[Source], salt: str) -> "Digests":
        lenders = dict(sources)

        def read(blob: Blob) -> bytes:
            view, _owner = lenders[blob]()
            return bytes(view)

        return cls(nodes, read, salt)

    def of(self, value: Value, depth: int = DEEPEST) -> str:
        if not isinstance(value, Ref):
            return f"#{digest_of(value, self.salt)}" if isinstance(value, str) else repr(value)
        node = self._nodes[value.index]
        if is_mark(node):
            return node.detail["withheld"]
        if value.index not in self._known:
            self._known[value.index] = form = f"{node.class_name}{_shape_of(node) or ''}#"  # what a cycle gets
            if depth and node.kind != "generator" and not node.detail.get("parameter"):
                digest = form + digest_of(repr(self._contents(node, depth - 1)), self.salt)
                self._known[value.index] = self.in_place_of.get(digest, digest)
        return self._known[value.index]

    def _contents(self, node: Node, depth: int) -> list[object]:
        if node.kind in ("tensor", "array"):
            return [digest_of(self._read(each), self.salt) for each in blobs_of(node)[:1] if each.size <= _MOST_READ]
        lists = (node.keys or (), node.items or (), [node.attributes[name] for name in sorted(node.attributes)])
        held = [[self.of(each, depth) if type(each) in (Ref, str) else each for each in values] for values in lists]
        return [node.detail, sorted(node.attributes), held]


def _shape_of(node: Node) -> list[int]:
    if node.kind == "tensor":
        return list(node.detail["values"].shape)
    return node.detail.get("shape", [len(node.items or ())] if node.kind in ("list", "tuple") else [])
