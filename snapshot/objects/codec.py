"""Nodes as JSON, and back. Decoding checks every field, so later steps can trust what they are given."""

import array
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from snapshot.blobs import Blob, Reader
from snapshot.objects.nodes import Node, Ref, Value
from snapshot.objects.rng import SavedRNG
from snapshot.objects.shapes import CONTAINERS, MAPPINGS, decode_atom, numpy_dtype, torch_dtype
from snapshot.objects.tensors import LAYOUTS, Part, Values

# Only structure belongs in a manifest. A list of this many literals, and text or bytes this long, go to the payload.
_PACK_FROM, _LONG_TEXT = 32, 256
_DETAILS: dict[str, dict[str, Any]] = {
    **{kind: {} for kind in (*CONTAINERS, "object")},
    "deque": {"maxlen": int | None},
    "atom": {"codec": str, "text": str | dict},
    "enum": {"name": str},
    "code": {"name": str, "module": str},
    "reference": {"name": str},
    "tensor": {"values": dict, "grad": dict | None, "requires_grad": bool, "parameter": bool, "hooks": str},
    "array": {"dtype": str | list, "shape": list, "blob": int},
    "objects": {"shape": list},
    "buffer": {"typecode": str, "text": str | dict},
    "generator": {"family": str, "state": str | list | dict, "device": str},
}


class Encoder:
    """Turns nodes into JSON. `blobs` collects the blobs that they name, and `packed` the bytes of the new blobs."""

    def __init__(self) -> None:
        self.blobs: dict[Blob, int] = {}
        self.packed: list[tuple[Blob, Callable[[], tuple[memoryview, Any]]]] = []

    def node(self, node: Node) -> dict[str, Any]:
        encoded: dict[str, Any] = {"kind": node.kind, "class": node.cls}
        if node.attributes:
            encoded["attributes"] = {name: self.value(value) for name, value in node.attributes.items()}
        for name, values in (("keys", node.keys), ("items", node.items)):
            if values is not None:
                encoded[name] = self._pack(values) or list(map(self.value, values))
        if node.detail:
            encoded["detail"] = {name: self._detail(value) for name, value in node.detail.items()}
        return encoded

    def value(self, value: Value) -> Any:
        if type(value) is str and len(value) >= _LONG_TEXT:
            return {"text": self._store(value.encode(errors="surrogatepass"))}
        return {"node": value.index} if isinstance(value, Ref) else value

    def number(self, blob: Blob) -> int:
        return self.blobs.setdefault(blob, len(self.blobs))

    def _detail(self, value: Any) -> Any:
        if isinstance(value, Blob):
            return self.number(value)
        if isinstance(value, bytes):
            return {"bytes": self._store(value)} if len(value) >= _LONG_TEXT else value.hex()
        if not isinstance(value, Values):
            return value
        return {
            "layout": value.layout,
            "dtype": str(value.dtype),
            "shape": list(value.shape),
            "device": str(value.device),
            "detail": value.detail,
            "view": value.view,
            "parts": [[str(part.dtype), list(part.shape), self.number(part.blob)] for part in value.parts],
        }

    def _pack(self, values: list[Any]) -> dict[str, Any] | None:
        if len(values) < _PACK_FROM:
            return None
        kinds = set(map(type, values))
        if Ref in kinds:
            return None
        if kinds == {float} or (kinds == {int} and -(2**63) <= min(values) <= max(values) < 2**63):
            numbers = array.array("q" if kinds == {int} else "d", values)
            return {"typecode": numbers.typecode, "blob": self._store(numbers)}
        return {"json": self._store(json.dumps(values, separators=(",", ":")).encode())}

    def _store(self, data: "bytes | array.array[Any]") -> int:
        blob = Blob(memoryview(data).nbytes)
        self.packed.append((blob, lambda: (memoryview(data).cast("B"), data)))
        return self.number(blob)


class Decoder:
    """Turns JSON back into nodes. Raises ValueError, TypeError or LookupError for anything malformed."""

    def __init__(self, count: int, blobs: Sequence[Blob], reader: Reader) -> None:
        self._count, self._blobs, self._reader = count, blobs, reader
        self._taken: set[Blob] = set()

    def node(self, encoded: Mapping[str, Any]) -> Node:
        kind, detail = encoded["kind"], dict(encoded.get("detail", {}))
        for name, expected in _DETAILS[kind].items():
            expect(detail[name], expected)
        keys, items = (self._values(encoded[name]) if name in encoded else None for name in ("keys", "items"))
        if (keys is not None) != (kind in MAPPINGS) or (kind in (*CONTAINERS, "objects") and items is None):
            raise ValueError(f"a {kind} has the wrong parts")
        if keys is not None and len(keys) != len(items or ()):
            raise ValueError("a dict has more keys than items, or fewer")
        self._check_detail(kind, detail, items)
        attributes = {name: self.value(value) for name, value in encoded.get("attributes", {}).items()}
        return Node(kind, expect(encoded["class"], str), attributes, keys, items, detail)

    def value(self, encoded: Any) -> Value:
        if isinstance(encoded, dict) and "text" in encoded:
            return self._read(encoded["text"]).decode(errors="surrogatepass")
        if isinstance(encoded, dict):
            return Ref(_index(encoded["node"], self._count))
        return expect(encoded, str | int | float | None)

    def _values(self, encoded: Any) -> list[Value]:
        if not isinstance(encoded, dict):
            return [self.value(value) for value in expect(encoded, list)]
        if "json" in encoded:
            literals = expect(json.loads(self._read(encoded["json"])), list)
            return [expect(value, str | int | float | None) for value in literals]
        typecode = {"q": "q", "d": "d"}[encoded["typecode"]]  # any other is a KeyError
        numbers: list[Any] = array.array(typecode, self._read(encoded["blob"])).tolist()
        return numbers

    def _read(self, number: object) -> bytes:
        """Verify and read a blob. Each may be read once, or a manifest could ask for many times its payload's size."""
        if (blob := self._blob(number)) in self._taken:
            raise ValueError("a blob is used twice")
        self._taken.add(blob)
        self._reader.verify([blob])
        return self._reader.read(blob)

    def _check_detail(self, kind: str, detail: dict[str, Any], items: list[Value] | None) -> None:
        if kind == "tensor":
            detail["values"] = self._tensor(detail["values"])
            detail["grad"] = None if detail["grad"] is None else self._tensor(detail["grad"])
        elif kind == "array":
            size = math.prod(_shape(detail["shape"])) * numpy_dtype(detail["dtype"]).itemsize
            detail["blob"] = self._blob(detail["blob"], size)
            for number in expect(detail.get("base") or [], list):
                expect(number, int)
        elif kind == "objects" and math.prod(_shape(detail["shape"])) != len(items or ()):
            raise ValueError("an array of objects has the wrong number of them")
        elif kind == "buffer" or (kind == "atom" and detail["codec"] == "bytes"):
            text = detail["text"]
            detail["text"] = bytes.fromhex(text) if isinstance(text, str) else self._read(text["bytes"])
        elif kind == "atom":
            decode_atom(detail["codec"], detail["text"])
        elif kind == "generator" and torch.device(detail["device"]).type == "cpu":
            SavedRNG.from_json(detail["family"], detail["state"]).build(torch.device("cpu"))

    def _tensor(self, encoded: Mapping[str, Any]) -> Values:
        parts = []
        for name, lengths, number in encoded["parts"]:
            dtype, shape = torch_dtype(name), _shape(lengths)
            parts.append(Part(dtype, shape, self._blob(number, math.prod(shape) * dtype.itemsize)))
        layout, shape, detail = encoded["layout"], _shape(encoded["shape"]), encoded["detail"]
        dtype = torch_dtype(encoded["dtype"])
        if layout not in LAYOUTS:
            raise ValueError(f"unknown layout {layout!r}")
        if layout == "dense":
            detail = _shape(detail)
            (part,) = parts
            if part.dtype != dtype or any(
                own not in (1, full) for own, full, _ in zip(part.shape, shape, detail, strict=True)
            ):
                raise ValueError("a tensor does not agree with its bytes")
        view = None
        if encoded["view"] is not None:
            group, offset = _shape(encoded["view"])
            view = group, offset
        return Values(layout, dtype, shape, torch.device(encoded["device"]), parts, detail, view=view)

    def _blob(self, number: Any, size: int | None = None) -> Blob:
        blob = self._blobs[_index(number, len(self._blobs))]
        if size not in (None, blob.size):
            raise ValueError(f"{size} bytes are needed where {blob.size} are stored")
        return blob


def expect(value: Any, expected: Any) -> Any:
    if not isinstance(value, expected):
        raise TypeError(f"{str(value)[:40]!r} is not of type {expected}")
    return value


def _index(value: Any, count: int) -> int:
    if not 0 <= expect(value, int) < count:
        raise IndexError(f"there is no number {value}")
    return int(value)


def _shape(lengths: Any) -> tuple[int, ...]:
    return tuple(_index(length, sys.maxsize) for length in expect(lengths, list))
