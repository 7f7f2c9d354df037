"""Salted digests of the values in a graph, which show whether two graphs hold the same without showing what."""

from collections.abc import Callable, Sequence

from snapshot.blobs import Blob, Source
from snapshot.objects.nodes import Node, Ref, Value
from snapshot.objects.withheld import blobs_of, digest_of, is_mark

_DEEPEST = 40
_MOST_READ = 32 << 20  # bytes. A larger array that is not large data is a copy of the weights


class Digests:
    """A number's digest is that number. Any other is its class and shape, a `#`, and a hash of what it holds.

    Parameters and random generators have no hash.
    """

    def __init__(self, nodes: Sequence[Node], read: Callable[[Blob], bytes], salt: str) -> None:
        self._nodes, self._read, self._salt = nodes, read, salt
        self._known: dict[int, str] = {}

    @classmethod
    def lent(cls, nodes: Sequence[Node], sources: list[Source], salt: str) -> "Digests":
        lenders = dict(sources)

        def read(blob: Blob) -> bytes:
            view, _owner = lenders[blob]()
            return bytes(view)

        return cls(nodes, read, salt)

    def of(self, value: Value, depth: int = _DEEPEST) -> str:
        if not isinstance(value, Ref):
            return f"#{digest_of(value, self._salt)}" if isinstance(value, str) else repr(value)
        node = self._nodes[value.index]
        if is_mark(node):
            return node.detail["withheld"]
        if value.index not in self._known:
            self._known[value.index] = form = f"{node.class_name}{_shape_of(node) or ''}#"  # what a cycle gets
            if depth and node.kind != "generator" and not node.detail.get("parameter"):
                self._known[value.index] = form + digest_of(repr(self._contents(node, depth - 1)), self._salt)
        return self._known[value.index]

    def _contents(self, node: Node, depth: int) -> list[object]:
        if node.kind in ("tensor", "array"):
            return [digest_of(self._read(each), self._salt) for each in blobs_of(node)[:1] if each.size <= _MOST_READ]
        lists = (node.keys or (), node.items or (), [node.attributes[name] for name in sorted(node.attributes)])
        held = [[self.of(each, depth) if type(each) in (Ref, str) else each for each in values] for values in lists]
        return [node.detail, sorted(node.attributes), held]


def _shape_of(node: Node) -> list[int]:
    if node.kind == "tensor":
        return list(node.detail["values"].shape)
    return node.detail.get("shape", [len(node.items or ())] if node.kind in ("list", "tuple") else [])
