"""The insides of a Python iterator: how to read them, and how to give them to a new one that has gone as far.

A replay brings a generator to the same line. The numbers, containers and random generators among its locals are then
replaced with those of the old one. That recovers a shuffled order with no help from the sampler.
"""

import functools
import gc
import io
import itertools
import operator
import os
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import BatchSampler, dataloader

from snapshot.adapter.classes import Loader
from snapshot.adapter.interpreter import globals_named_by, held_by, on_the_stack_of, set_variables, variables_of
from snapshot.objects.large import ShapeOf, is_numbers, values_of
from snapshot.objects.rng import SavedRNG
from snapshot.objects.shapes import ATOM_TYPES, CONTAINERS, read_attributes, read_items, shape_of, write_items
from snapshot.objects.undo import UndoLog

_LIST_ITERATOR: Any = type(iter([]))
_TUPLE_ITERATOR: Any = type(iter(()))
_SET_ITERATOR: Any = type(iter(set()))
_INDEX_ITERATOR: Any = type(iter(type("Indexed", (), {"__getitem__": id})()))  # as that of a NumPy array is
_COUNTED = (_LIST_ITERATOR, type(iter(range(0))))
_CALLING = (map, filter, type(iter(int, 0)))
_OF_A_DEQUE = type(iter(deque[int]()))  # which fails once the deque has been written to
_OF_A_LOADER = dataloader._BaseDataLoaderIter
_MOST_LOCALS = 256  # a tuple longer than this holds samples, not the state of an iteration
_DEEPEST, _SAMPLED = 4, 32
_SCALARS = (bool, int, float, str)

Pairs = list[tuple[Any, Any]]


class _Data:
    """What the loaders held before a replay, and the global variables that the generators name.

    An iterator may hold parts of these, which must not be written into.
    """

    def __init__(self, log: UndoLog, generators: list[Any]) -> None:
        self._log, self._globals = log, [value for each in generators for value in globals_named_by(each)]

    def __contains__(self, obj: object) -> bool:
        return id(_base_of(obj)) in self._ids or getattr(_base_of(obj), "_mmap", None) is not None

    def protects(self, obj: object) -> bool:
        """A global itself may be an order that is shuffled in place, which nothing else would put back."""
        return not any(obj is each for each in self._globals) and obj in self

    @functools.cached_property
    def _ids(self) -> set[int]:
        large = [entry.obj for entry in self._log.data]  # the walk has not gone into these
        return {id(_base_of(entry.obj)) for entry in self._log.entries.values()} | _ids_inside([*large, self._globals])


def _ids_inside(level: list[Any]) -> set[int]:
    found: dict[int, object] = {}
    shape: ShapeOf = functools.cache(shape_of)
    for _ in range(_DEEPEST):
        held = (part for each in level for part in values_of(each, shape(type(each))))
        new = {id(part): part for part in held if type(part) not in ATOM_TYPES and id(part) not in found}
        found, level = found | new, list(new.values())
    return {id(_base_of(each)) for each in found.values()}


def _base_of(obj: Any) -> Any:
    """The tensor or the array that a view is of. Anything else is its own base."""
    if isinstance(obj, torch.Tensor):
        return obj if obj._base is None else obj._base
    is_array = isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return obj.base if is_array and hasattr(obj.base, "base") else obj


def _is_a_view(obj: object) -> bool:
    return _base_of(obj) is not obj


def _shape(obj: object) -> object:
    return getattr(obj, "shape", ())


def source_of(iterator: dataloader._BaseDataLoaderIter) -> Any:
    """The iterator in this process that decides what comes next."""
    order = () if vars(iterator).get("_regrouped") else iterator._sampler_iter  # its recipe is stored whole
    return getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", order)


def epoch_order(loader: Loader, saved: list[Any]) -> Any:
    """The epoch's batches of indices from the start, so that workers see what they saw before."""
    order = iter(loader._index_sampler)
    first = next(order, ())  # a generator shuffles when it is first asked
    one_batch = (1, len(first) if isinstance(first, list) else 1)
    parts = _parts(order)
    fresh = _mutable(parts, loader)
    # A list's iterator can be put back to its start, but an `islice` around it cannot.
    keeps_count = any(type(part).__module__ == "itertools" or type(part) is enumerate for part in parts)
    if list(map(type, fresh)) == list(map(type, saved)) and not keeps_count:
        for cursor in [part for part in parts if isinstance(part, _LIST_ITERATOR)]:
            if len(state := cursor.__reduce__()) == 3:
                items = state[1][0]
                old = next((old for old, new in zip(saved, fresh, strict=True) if new is items), ())
                if len(old) == len(items) and state[2] in one_batch:
                    items[:] = old
                    cursor.__setstate__(0)
                    return order
    return iter(loader._index_sampler)


def _parts(iterator: Iterator[Any]) -> list[Any]:
    """What a generator or a built-in iterator holds, and what the iterators among those hold, in a fixed order.

    What an earlier snaptune did not look into comes last, so that its snapshots describe the start of this list.
    """
    found = {id(iterator): iterator}
    for look in (_held_by_part, lambda part: _held_by_part(part) + _hidden_in(part)):
        queue = list(found.values())
        for obj in queue:
            new = {id(part): part for part in look(obj) if id(part) not in found}
            found |= new
            queue += new.values()
    return list(found.values())


def _held_by_part(part: object) -> list[Any]:
    if isinstance(part, types.GeneratorType):
        is_batching = part.gi_code is BatchSampler.__iter__.__code__  # its other locals are batches handed out
        variables = variables_of(part) if is_batching else None
        return held_by(part) if variables is None else [variables.get("sampler_iter")]
    if isinstance(part, types.CellType) or (type(part) is tuple and len(part) <= _MOST_LOCALS):
        return gc.get_referents(part)
    return gc.get_referents(part) if isinstance(part, Iterator) and not hasattr(part, "__dict__") else []


def _hidden_in(part: object) -> list[Any]:
    """The source of a loader's iterator, and the tensor behind a long loop, which is one over a tuple of its views."""
    if isinstance(part, _OF_A_LOADER):
        return [source_of(part)]
    first = part[0] if type(part) is tuple and len(part) > _MOST_LOCALS else None
    return [first._base] if isinstance(first, torch.Tensor) and first._base is not None else []


def _counted(parts: list[Any]) -> list[Any]:
    return [part for kinds in (_COUNTED, (_TUPLE_ITERATOR, _INDEX_ITERATOR)) for part in parts if type(part) in kinds]


def locals_of(iterator: Iterator[Any], loader: Loader) -> list[Any]:
    return _mutable(_parts(iterator), loader)


def _mutable(parts: list[Any], loader: Loader) -> list[Any]:
    """The mutable values among an iterator's parts, apart from the loader and what it holds: they are kept anyway."""
    known = {id(loader), *map(id, getattr(loader, "__dict__", {}).values())}
    kinds = ("list", "deque", "dict", "set", "tensor", "array", "generator", "object")
    return [part for part in parts if id(part) not in known and shape_of(type(part)).kind in kinds]


def read_insides(iterator: Iterator[Any], loader: Loader) -> dict[str, Any]:
    parts = _parts(iterator)
    return {
        "locals": _mutable(parts, loader),
        "scalars": [_scalars(part) for part in parts if isinstance(part, types.GeneratorType)],
        "left": list(map(operator.length_hint, _counted(parts))),
        "files": _files_among(parts),
        "hidden": _hidden_orders(parts),
    }


def _hidden_orders(parts: list[Any]) -> int:
    """A checksum of the orders that cannot be overwritten, which shows whether a replay has others.

    Those are the rest of a loop over a tuple or a set, and what the function of a `map` or its like is bound to.
    """
    orders = [part for part in parts if type(part) in (_TUPLE_ITERATOR, _SET_ITERATOR)]
    orders += [part.base.reshape(-1) for part in parts if type(part).__name__ == "flatiter"]
    for function in (each for part in parts if type(part) in _CALLING for each in gc.get_referents(part)):
        orders += gc.get_referents(*getattr(function, "__closure__", None) or ())
        orders.append(getattr(function, "__self__", None))
    samples = (order[:: len(order) // _SAMPLED + 1] for order in map(_rest_of, orders))
    items = (item for each in samples for item in (each.tolist() if hasattr(each, "tolist") else each))
    leaves = (leaf for item in items for leaf in (item[:_SAMPLED] if type(item) in (list, tuple) else [item]))
    return zlib.crc32(repr([str(leaf) for leaf in leaves if isinstance(leaf, Integral | str)]).encode())


def _rest_of(order: Any) -> Any:
    if type(order) in (_TUPLE_ITERATOR, _LIST_ITERATOR, _SET_ITERATOR):
        _, (items,), *place = order.__reduce__()
        return items[sum(place) :]
    is_a_vector = type(order).__name__ in ("Tensor", "ndarray") and order.ndim == 1
    is_a_vector = is_a_vector and getattr(order, "layout", torch.strided) is torch.strided
    return order if is_a_vector or type(order) in (list, tuple) else ()


def _files_among(parts: list[Any]) -> list[str]:
    """The names of the files that are still being read."""
    files = [part for part in parts if isinstance(part, io.IOBase) and not part.closed]
    if not files:
        return []
    looped = {id(each) for part in parts if not isinstance(part, types.BuiltinMethodType) for each in _worked_on(part)}
    names = (getattr(each, "name", None) for each in files if id(each) in looped or _has_more(each))
    return [os.path.basename(name) for name in names if isinstance(name, str | os.PathLike)]


def _has_more(file: io.IOBase) -> bool:
    try:
        return os.lseek(file.fileno(), 0, os.SEEK_CUR) < os.fstat(file.fileno()).st_size
    except OSError:  # a pipe, or a file in a store
        return True


def _scalars(generator: Any) -> dict[str, Any] | None:
    """The variables of a generator that cannot be overwritten in place, or None if it has ended."""
    variables = variables_of(generator)
    return variables and {name: value for name, value in variables.items() if _is_scalar_or_sample(value)}


def _is_scalar_or_sample(value: object) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and _is_plain(value))


def _is_plain(value: Any) -> bool:
    if (kind := shape_of(type(value)).kind) in CONTAINERS:
        return len(value) <= _MOST_LOCALS and all(map(_is_plain, read_items(value, kind)[1]))
    return kind in ("atom", "tensor", "array")


def has_the_lengths(cursor: dict[str, Any], iterator: Iterator[Any], loader: Loader) -> bool:
    """Whether a replayed iterator's loops have as far to go as the old one's, and its arrays are as large."""
    now = read_insides(iterator, loader)
    pairs = zip(cursor["locals"], now["locals"], strict=False)
    return now["left"] == cursor["left"] and all(_shape(old) == _shape(new) for old, new in pairs)


def mend(cursor: dict[str, Any], iterator: Any, loader: Loader, before: UndoLog, has_arrived: bool | None) -> bool:
    """Make a replayed iterator like the old one. Return whether it is at that one's place, or was already.

    `before` is what the loaders held before the replay.
    """
    if isinstance(iterator, types.GeneratorType) and cursor["scalars"] == [None]:
        iterator.close()
        return True
    replayed = _Replayed(cursor, iterator, loader, before)
    # What the workers of a loader inside it have loaded cannot be replaced, so their order must be right already.
    inner = [part for part in replayed.parts if isinstance(part, _OF_A_LOADER) and part._num_workers]
    if inner and has_arrived is None:
        orders = {id(part) for each in inner for part in _parts(each)}
        has_arrived = all(is_same(new, old) for old, new in replayed.pairs if id(new) in orders)
    is_mended = replayed.can_follow() and replayed.follow()
    return (is_mended and not inner) or bool(has_arrived)


class _Replayed:
    """The parts of a replayed iterator, beside what the cursor has of the old one's.

    Attributes:
        pairs: Each old local, with the new one in its place.
    """

    def __init__(self, cursor: dict[str, Any], iterator: Iterator[Any], loader: Loader, before: UndoLog) -> None:
        self._cursor, self.parts = cursor, _parts(iterator)
        generators = [part for part in self.parts if isinstance(part, types.GeneratorType)]
        self._found = {"locals": _mutable(self.parts, loader), "scalars": generators, "left": _counted(self.parts)}
        if "files" not in cursor:  # an earlier snaptune has stored it
            self._found = {name: found[: len(cursor[name])] for name, found in self._found.items()}
        self.pairs = list(zip(cursor["locals"], self._found["locals"], strict=False))
        self._in_use = {id(each) for part in self.parts for each in _worked_on(part)}
        self._data = _Data(before, self._found["scalars"])

    def can_follow(self) -> bool:
        """Whether it is built like the old one, and the cursor has all that decides its course."""
        cursor, files = self._cursor, _files_among(self.parts)
        return (
            all(len(found) == len(cursor[name]) for name, found in self._found.items())
            and _OF_A_DEQUE not in map(type, self.parts)
            and not any(type(new) is set and id(new) in self._in_use and new != old for old, new in self.pairs)
            and all(_can_be_stored(each, _DEEPEST) for each in self._found["locals"])
            and files == cursor.get("files", files)  # or it would go on with half of another's sample
            and not any(id(each) in self._in_use or isinstance(each, list | Iterator) for each in self._lost)
        )

    def follow(self) -> bool:
        """Give it the old one's values, and move its loops on. Return whether it is then at that one's place."""
        cursor, data, (live, generators, counted) = self._cursor, self._data, self._found.values()
        pairs = [(old, new) for old, new in self._whole if type(old) is type(new) and old is not new]
        # An equal set is left alone, as filling it anew may change its order.
        pairs = [(old, new) for old, new in pairs if type(new) is not set or new != old]
        scalars = list(zip(generators, cursor["scalars"], strict=True))
        looped = [pair for pair in (*pairs, *_tuples_among(scalars)) if id(pair[1]) in self._in_use]
        is_in_step = all(_is_in_step(self.pairs, counted, *each) for each in scalars)
        is_in_step &= _loops_can_follow(looped, scalars, data) and not any(map(_holds_samples, self._lost))
        if itertools.groupby in map(type, self.parts):  # it has read ahead in what the replay gave it
            is_in_step &= all(is_same(new, old) for old, new in looped)
        _put_in(pairs, scalars, self._in_use, _ids_inside(live), data)
        is_in_step &= all(data.protects(new) or is_same(new, old) for old, new in looped)
        for part, left in zip(counted, cursor["left"], strict=True):
            skip(part, max(0, operator.length_hint(part) - left))
        is_in_step &= (hidden := _hidden_orders(self.parts)) == cursor.get("hidden", hidden)
        return is_in_step and list(map(operator.length_hint, counted)) == cursor["left"]

    @functools.cached_property
    def _whole(self) -> Pairs:
        return [(old if _is_whole(old, new) else None, new) for old, new in self.pairs]

    @functools.cached_property
    def _lost(self) -> list[Any]:
        """The locals that were not stored, as they are too large or of a library's class."""
        return [new for old, new in self._whole if old is None and new not in self._data]


def _holds_samples(helper: object) -> bool:
    """As a buffer does. The list of a pipeline of transforms holds only functions."""
    return any(isinstance(each, list | deque) and not all(map(callable, each)) for each in _worked_on(helper))


def _tuples_among(scalars: Pairs) -> Pairs:
    held = ((variables_of(generator) or {}, stored or {}) for generator, stored in scalars)
    return [(old, own[name]) for own, stored in held for name, old in stored.items() if type(own.get(name)) is tuple]


def _put_in(pairs: Pairs, scalars: Pairs, in_use: set[int], inside_others: set[int], data: _Data) -> None:
    """Overwrite the locals in place, as others may hold them too. A variable that may name data gets another value."""
    variables = [variables_of(generator) or {} for generator, _ in scalars]
    free = {id(value) for each in variables for value in each.values()} - in_use
    replacements = {}
    for old, new in sorted(pairs, key=lambda pair: _is_a_view(pair[1])):
        if _is_a_view(new) and is_same(new, old):  # it has changed with its base, and must go on doing so
            continue
        is_a_part = id(new) in inside_others or (_is_a_view(new) and not isinstance(new, torch.Tensor))
        if id(new) in free and (is_a_part or data.protects(new) or _shape(old) != _shape(new)):
            replacements[id(new)] = old
        else:
            _overwrite(old, new, data, _DEEPEST)
    for (generator, stored), own in zip(scalars, variables, strict=True):
        values = {name: replacements[id(value)] for name, value in own.items() if id(value) in replacements}
        values |= {name: value for name, value in (stored or {}).items() if _is_whole(value, own.get(name))}
        set_variables(generator, values)


def _worked_on(part: Any) -> list[Any]:
    """What an iterator, a method or a helper is at work on. That must keep its identity."""
    if isinstance(part, Iterator | types.BuiltinMethodType) and not hasattr(part, "__dict__"):
        # From Python 3.15, a loop over a list or a tuple has that on the stack, and no iterator.
        is_generator = isinstance(part, types.GeneratorType)
        held = on_the_stack_of(part) if is_generator else gc.get_referents(part)  # type: ignore[arg-type]
        looped = [each for each in held if type(each) is tuple and (is_generator or type(part) is _TUPLE_ITERATOR)]
        return [*held, *(each for items in looped for each in _held_by_part(items) + _hidden_in(items))]
    shape = shape_of(type(part))
    return list(read_attributes(part, shape).values()) if shape.kind == "object" and shape.policy is None else []


def _is_whole(old: Any, new: Any) -> bool:
    """A snapshot has None for the items that it could not store."""
    if old is new or (isinstance(old, list) and old and is_numbers(old)):
        return True
    has_gaps, had_gaps = (any(leaf is None for leaf in tree_leaves(each)) for each in (old, new))
    return had_gaps or not has_gaps


def _loops_can_follow(pairs: Pairs, scalars: Pairs, data: _Data) -> bool:
    """A loop over another part of the data cannot. If nothing else has gone otherwise, that data has been edited."""
    protected = [pair for pair in pairs if data.protects(pair[1])]
    if all(is_same(new, old) for old, new in protected):
        return True
    numbers = ((_scalars(generator) or {}, stored or {}) for generator, stored in scalars)
    moved = (now.get(name) != was for now, stored in numbers for name, was in stored.items() if type(was) in _SCALARS)
    return not any(moved) and all(data.protects(new) or is_same(new, old) for old, new in pairs)


def _can_be_stored(value: Any, depth: int) -> bool:
    """Whether a snapshot holds all of this. It has None for threads, generators and an extension's objects."""
    kind = shape_of(type(value)).kind
    if kind in CONTAINERS and depth:
        return all(_can_be_stored(item, depth - 1) for item in read_items(value, kind)[1][:_MOST_LOCALS])
    return kind not in ("opaque", "one-shot") or callable(value)


def _is_in_step(pairs: Pairs, counted: list[Any], generator: Any, scalars: dict[str, Any] | None) -> bool:
    """Whether a generator is at the old one's place. From Python 3.15, only a loop's variable shows that."""
    if sys.version_info < (3, 15):
        return True
    moved = {id(part) for each in counted for part in gc.get_referents(each)}
    held = set(map(id, held_by(generator))) - moved
    now = _scalars(generator) or {}
    numbers = ((value, now.get(name)) for name, value in (scalars or {}).items() if type(value) in _SCALARS)
    changed = [(was, value) for was, value in numbers if was != value]
    for old, new in pairs:
        if id(new) not in held or type(old) is not list or type(new) is not list:
            continue
        old, new = _only_scalars(old), _only_scalars(new)
        places = [(old.index(was), new.index(value)) for was, value in changed if was in old and value in new]
        if old != new and places and not any(was == place for was, place in places):
            return False
    return True


def _only_scalars(items: list[Any]) -> list[Any]:
    """The list with a placeholder for all but its scalars, as tensors cannot be compared with `==`."""
    return [each if type(each) in _SCALARS else ... for each in items]


def _overwrite(old: Any, new: Any, data: _Data, depth: int) -> None:
    shape = shape_of(type(new))
    if old is new or type(old) is not type(new) or not depth or data.protects(new):
        return
    if shape.kind == "tensor" and _is_a_view(new):  # it gets other memory, as its own may be that of the data
        new.data = old
    elif shape.kind in ("list", "deque"):
        new.clear()
        new.extend(old)
    elif shape.kind in ("dict", "set"):
        write_items(new, shape.kind, *read_items(old, shape.kind))
    elif shape.kind == "generator":
        SavedRNG.of(old).put_back(new)
    elif shape.kind == "tensor" and old.shape == new.shape and not torch.equal(old, new):
        new.data.copy_(old)
    elif shape.kind == "array" and old.shape == new.shape and new.flags.writeable:
        new[...] = old
    elif shape.kind == "object":
        for name, value in read_attributes(old, shape).items():
            if type(value) in _SCALARS and type(getattr(new, name, None)) is type(value):
                object.__setattr__(new, name, value)
            _overwrite(value, getattr(new, name, None), data, depth - 1)


def skip(iterator: Iterator[Any], count: int) -> None:
    for _ in itertools.islice(iterator, count):
        pass


def is_same(new: Any, old: Any) -> bool:
    """Whether two batches or states have equal tensors, numbers and text."""
    first, second = tree_leaves(new), tree_leaves(old)
    return len(first) == len(second) and all(map(_is_same_leaf, first, second))


def _is_same_leaf(new: Any, old: Any) -> bool:
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and new.layout is old.layout is torch.strided:
        return new.shape == old.shape and torch.allclose(new.cpu(), old.to("cpu", new.dtype), 0, 0, equal_nan=True)
    if shape_of(type(new)).kind == "array":
        return type(old) is type(new) and new.tobytes() == old.tobytes()
    return not isinstance(new, int | str) or new == old
