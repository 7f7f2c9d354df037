"""Recognise data that is too large for an undo entry for each of its parts, and notice when it changes."""

import array
import collections
import copy
import functools
import itertools
import json
import marshal
import operator
import sys
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from snapshot.blobs import CHUNK
from snapshot.objects.rng import SavedRNG
from snapshot.objects.shapes import (
    ATOM_TYPES,
    CONTAINERS,
    MAPPINGS,
    Policy,
    Shape,
    encode_atom,
    in_fixed_order,
    is_handle,
    read_attributes,
    read_items,
    write_attributes,
    write_items,
)
from snapshot.objects.tensors import bytes_to_check, dense_parts

# The objects that one container may hold, to a few levels down, and the bytes of its numbers and text.
MOST_OBJECTS = {Policy.PLAIN: 100_000, Policy.DATA: 10_000, Policy.SHALLOW: 100_000}
MOST_BYTES = 32 << 20
MOST_LITERALS = 100_000  # in one container, unless they are numbers of one type
MOST_COPIED = 4_000_000  # items inside large data that are copied, so that a change to them can be undone
FEW = 32  # a container this short is structure, whatever it holds

_LEVELS = 6
_BATCH = 1 << 14
_ARROW_ROWS = 256  # that are read together
_TEXT = frozenset({str, bytes})
_MARSHALLED = _TEXT | {type(None), bool, int, float, complex}
_BUILTIN: dict[type, str] = {dict: "dict", list: "list", tuple: "tuple", collections.deque: "deque"}

ShapeOf = Callable[[type], Shape]


def is_numbers(values: list[Any]) -> bool:
    """Whether the values are all ints or all floats."""
    return type(values[0]) in (int, float) and len(set(map(type, values))) == 1


def is_large(values: list[Any], most_objects: int, shape: ShapeOf) -> bool:
    """Whether a container with these items counts as large data. It stops at the limits, so the effort is bounded."""
    if len(values) > MOST_LITERALS:
        return True
    objects = size = 0
    seen: set[int] = set()
    for _ in range(_LEVELS):
        kinds = set(map(type, values))
        size += 8 * len(values)
        if kinds & _TEXT:
            size += sum(len(each) for each in values if type(each) in _TEXT)
        if size > MOST_BYTES or kinds <= ATOM_TYPES:
            return size > MOST_BYTES
        inner = {id(each): each for each in values if type(each) not in ATOM_TYPES and id(each) not in seen}
        seen.update(inner)
        objects += len(inner)
        if objects > most_objects:
            return True
        held = [values_of(obj, shape(type(obj))) for obj in inner.values()]
        if sum(len(each) > FEW for each in held) <= FEW:  # a few long ones are neighbours, each judged by itself
            held = [each for each in held if len(each) <= FEW]
        if 8 * sum(map(len, held)) > MOST_BYTES:
            return True
        values = list(itertools.chain.from_iterable(held))
    return False


def values_of(obj: Any, shape: Shape) -> Collection[object]:
    if shape.kind in CONTAINERS:
        return CONTAINERS[shape.kind].values(obj) if shape.kind in MAPPINGS else obj
    return read_attributes(obj, shape).values() if shape.kind == "object" and shape.policy is None else ()


class LargeData:
    """A checksum of every value in a large object, and copies of the containers inside it, up to `MOST_COPIED`.

    Many containers of one type are read at a time, by functions that are written in C.
    """

    def __init__(self, root: object, shape: ShapeOf, *, keeps_copies: bool = True) -> None:
        self._shape = shape
        self._room = MOST_COPIED if keeps_copies else -1
        self._copies: list[Callable[[], object]] = []  # each puts some back
        self._is_intact = False
        self.others: list[object] = []  # modules and the like, which are state wherever they are held
        self._checksum = 0
        self._numbers = {id(root): 0}
        self._waiting = collections.defaultdict[type, list[Any]](list, {type(root): [root]})
        self._passing: list[object] = []  # kept alive, so that their ids stay theirs
        while self._waiting:
            cls, objects = self._waiting.popitem()
            self._read(cls, objects)
        self.checksum = f"{self._checksum:08x}"
        del self._numbers, self._passing

    def put_back(self, live: object) -> None:
        self._is_intact = False
        if self._copies and self.has_changed(live):
            for put_back in self._copies:
                put_back()
        else:
            self._is_intact = bool(self._copies)

    def has_changed(self, live: object) -> bool:
        """Whether the data differs from its checksum. Call it after `put_back`, whose comparison it may reuse."""
        return not self._is_intact and checksum_of(live, self._shape) != self.checksum

    def _read(self, cls: type, objects: list[Any]) -> None:
        shape = self._shape(cls)
        self._add(cls.__name__.encode())
        if (kind := _BUILTIN.get(cls)) is not None:
            self._add(array.array("q", map(len, objects)))
            if kind != "tuple" and self._has_room(sum(map(len, objects)) + 8 * len(objects)):
                self._copies.append(functools.partial(_refill, kind, objects, list(map(copy.copy, objects))))
            self._add_values(itertools.chain.from_iterable(objects))
            if kind == "dict":
                self._add_values(itertools.chain.from_iterable(map(dict.values, objects)))
        elif shape.policy not in (None, Policy.DATA):
            self.others += objects
        else:
            for obj in objects:
                self._read_one(obj, shape)

    def _read_one(self, obj: Any, shape: Shape) -> None:
        kind = shape.kind
        if kind in CONTAINERS:
            keys, items = read_items(obj, kind)
            if self._has_room(len(items)):
                self._copies.append(functools.partial(write_items, obj, kind, keys, items))
            self._add_values([len(items), *(keys or ()), *in_fixed_order(items, kind)])
        elif kind == "array" and obj.dtype.hasobject:
            self._add_values(obj.ravel().tolist())
        elif kind in ("tensor", "array"):
            parts = dense_parts(obj) if kind == "tensor" else [obj]
            for view in itertools.chain.from_iterable(map(bytes_to_check, parts)):
                self._add(view)
        elif kind == "buffer" or isinstance(obj, bytes):
            self._add(obj)
        elif kind == "generator":
            saved = SavedRNG.of(obj)
            if self._has_room(1):
                self._copies.append(functools.partial(saved.put_back, obj))
            self._add(json.dumps(saved.to_json()).encode())
        elif kind == "table":
            columns = [column for _, column in obj.items()] if obj.ndim == 2 else [obj]
            arrays = [column.to_numpy() for column in (obj.index, *columns)]
            if self._has_room(obj.size):
                self._copies.append(functools.partial(_refill_table, obj, obj.copy()))
            self._passing.append(arrays)
            self._add_values(arrays)
        elif kind == "arrow":  # it cannot change, and may be far larger than memory, so a large one is only sampled
            for batch in obj.to_batches(_ARROW_ROWS)[:: obj.nbytes // MOST_BYTES + 1]:
                self._add(batch.serialize())
        elif kind == "object":
            attributes = read_attributes(obj, shape)
            if is_handle(attributes):
                return
            if self._has_room(len(attributes) + 32):
                self._copies.append(functools.partial(write_attributes, obj, shape, attributes))
            self._add_values([*attributes, *attributes.values()])

    def _add_values(self, values: Iterable[object]) -> None:
        values = iter(values)
        while batch := list[Any](itertools.islice(values, _BATCH)):
            kinds = set(map(type, batch))
            if not kinds <= _MARSHALLED:
                batch = [each if type(each) in _MARSHALLED else self._stand_in(each) for each in batch]
            is_heavy = kinds & _TEXT and sum(map(operator.length_hint, batch)) > CHUNK
            pieces = batch if is_heavy else [batch]
            for each in pieces:
                self._add(marshal.dumps(each, 2))  # later versions note which objects are shared

    def _stand_in(self, obj: Any) -> tuple[object, ...]:
        if type(obj) not in _BUILTIN and self._shape(type(obj)).kind == "atom":
            return encode_atom(obj) or (str(obj),)
        if (number := self._numbers.get(id(obj))) is None:
            number = self._numbers[id(obj)] = len(self._numbers)
            self._waiting[type(obj)].append(obj)
        return (number,)

    def _add(self, data: Any) -> None:
        self._checksum = zlib.crc32(data, self._checksum)

    def _has_room(self, items: int) -> bool:
        if items > self._room:
            return False
        self._room -= items
        return True


def checksum_of(obj: object, shape: ShapeOf) -> str:
    return LargeData(obj, shape, keeps_copies=False).checksum


def _refill(kind: str, containers: list[Any], copies: list[Any]) -> None:
    for container, old in zip(containers, copies, strict=True):
        write_items(container, kind, *read_items(old, kind))


def _refill_table(table: Any, old: Any) -> None:
    """Give a pandas table its old rows and columns. No public method but the constructor replaces both in place."""
    pandas = sys.modules["pandas"]
    (pandas.DataFrame if table.ndim == 2 else pandas.Series).__init__(table, old.copy())
    table.attrs = old.attrs
