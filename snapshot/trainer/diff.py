"""Where two snapshots differ."""

import functools
from collections.abc import Iterator
from typing import Any

import attrs

from snapshot.adapter.usage import UsageError
from snapshot.blobs import Reader, reading
from snapshot.objects.nodes import Node, Ref, Value, children, key_text
from snapshot.objects.tensors import Values
from snapshot.objects.undo import plain_torch, shortened
from snapshot.trainer.record import Snapshot, contents_of, paths_in, states_of

_ABSENT: Any = object()
_MOST_PER_CONTAINER = 100  # literals that differ in one container; a shuffled order would give thousands
_SHOWN_VALUES = 4


@attrs.frozen
class Difference:
    """One place where two snapshots differ. `a` and `b` describe what each has at `path`."""

    path: str
    a: str
    b: str

    def __str__(self) -> str:
        return f"{self.path}: {self.a} != {self.b}"


def diff(a: Snapshot, b: Snapshot) -> list[Difference]:
    """List where two snapshots differ, bit for bit. They may be of different objects, or from different processes.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> from snapshot import capture
    >>> trainer, model = pl.Trainer(logger=False), BoringModel()
    >>> before = capture(trainer, model)
    >>> _ = model.layer.eval()
    >>> print(*diff(before, capture(trainer, model)))
    model.layer.training: True != False
    """
    for name, snapshot in (("a", a), ("b", b)):
        if not isinstance(snapshot, Snapshot):
            raise UsageError(f"`{name}` is {snapshot!r}. Pass a Snapshot; `snapshot.load` opens a stored one.")
    with plain_torch(), reading() as reader:
        return list(_Comparison(a, b, reader).run())


class _Comparison:
    def __init__(self, a: Snapshot, b: Snapshot, reader: Reader) -> None:
        self._snapshots, self._reader = (a, b), reader
        self._nodes = contents_of(a).nodes, contents_of(b).nodes
        self._key_text = [
            functools.partial(key_text, nodes, paths_in(each)) for nodes, each in zip(self._nodes, (a, b), strict=True)
        ]
        self._seen: set[tuple[int, int]] = set()

    def run(self) -> Iterator[Difference]:
        for states in zip(*map(states_of, self._snapshots), strict=True):
            for (field, a), (_, b) in zip(*(state.parts() for state in states), strict=True):
                if field.metadata["compared"] and not (field.metadata["in_fit"] and None in (a, b)):
                    queue = [(a, b, field.metadata["label"], False)]
                    for item in queue:
                        yield from self._compare(*item, queue)

    def _compare(self, a: Value, b: Value, path: str, in_module: bool, queue: list[Any]) -> Iterator[Difference]:
        if not (isinstance(a, Ref) and isinstance(b, Ref)):
            if _differ(a, b):
                yield Difference(path, self._show(0, a), self._show(1, b))
            return
        if (a.index, b.index) in self._seen:
            return
        self._seen.add((a.index, b.index))
        first, second = self._nodes[0][a.index], self._nodes[1][b.index]
        if (first.kind, first.class_name) != (second.kind, second.class_name) or not self._same_core(first, second):
            shown_a, shown_b = self._show(0, a), self._show(1, b)
            if shown_a == shown_b:
                shown_b += " with other contents"
            yield Difference(path, shown_a, shown_b)
        if first.kind != second.kind:
            return
        if first.kind == "tensor":
            yield from self._compare_extras(first.detail, second.detail, path)
        held = [
            {key: rest for key, *rest in children(node, path, in_module, text)}
            for node, text in zip((first, second), self._key_text, strict=True)
        ]
        room = _MOST_PER_CONTAINER
        of_either = held[0] if held[0].keys() == held[1].keys() else held[1] | held[0]
        for key, (_, child_path, is_registry) in of_either.items():
            values = [side[key][0] if key in side else _ABSENT for side in held]
            if not all(isinstance(value, Ref) for value in values):
                if not room or not _differ(*values):
                    continue
                room -= 1
            queue.append((*values, shortened(str(child_path)), is_registry))

    def _same_core(self, first: Node, second: Node) -> bool:
        a, b = first.detail, second.detail
        if first.kind == "tensor":
            return self._same_values(a["values"], b["values"])
        if first.kind == "array":
            return (a["dtype"], a["shape"]) == (b["dtype"], b["shape"]) and self._reader.same(a["blob"], b["blob"])
        if {"checksum", "fingerprint"} <= a.keys() | b.keys():  # large data in two formats, which cannot be compared
            return True
        return a == b or "withheld" in a.keys() & b.keys()  # nor can digests with two salts

    def _same_values(self, a: Values | None, b: Values | None) -> bool:
        if a is None or b is None:
            return a is b
        if (a.layout, a.dtype, tuple(a.shape), len(a.parts)) != (b.layout, b.dtype, tuple(b.shape), len(b.parts)):
            return False
        return all(self._reader.same(x.blob, y.blob) for x, y in zip(a.parts, b.parts, strict=True))

    def _compare_extras(self, a: dict[str, Any], b: dict[str, Any], path: str) -> Iterator[Difference]:
        if not self._same_values(a["grad"], b["grad"]):
            yield Difference(f"{path}.grad", self._show_values(a["grad"]), self._show_values(b["grad"]))
        for name in ("requires_grad", "hooks"):
            if a[name] != b[name]:
                yield Difference(f"{path}.{name}", repr(a[name]), repr(b[name]))

    def _show(self, side: int, value: Any) -> str:
        if not isinstance(value, Ref):
            return "nothing" if value is _ABSENT else repr(value)[:200]
        node = self._nodes[side][value.index]
        if node.kind == "tensor":
            return self._show_values(node.detail["values"])
        if node.kind == "atom":
            return str(node.detail["text"][:200])
        if node.kind == "array":
            return f"array of {node.detail['dtype']} {node.detail['shape']}"
        extra = node.detail.get("name") or (f"of {len(node.items)} items" if node.items is not None else "")
        return f"{node.class_name} {extra}".rstrip()

    def _show_values(self, values: Values | None) -> str:
        if values is None:
            return "None"
        text = f"{str(values.dtype).removeprefix('torch.')}{list(values.shape)}"
        if values.layout != "dense":
            return f"{values.layout} {text}"
        try:
            head = values.parts[0].read(self._reader).flatten()[: _SHOWN_VALUES + 1].tolist()
        except RuntimeError:  # a dtype of raw bits
            return text
        shown = [f"{number:.6g}" for number in head[:_SHOWN_VALUES]]
        if len(head) > _SHOWN_VALUES:
            shown.append("...")
        return f"{text} ({', '.join(shown)})"


def _differ(a: Any, b: Any) -> bool:
    return type(a) is not type(b) or (repr(a) != repr(b) if isinstance(a, float) else a != b)
