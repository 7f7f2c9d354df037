"""Give a new iterator the variables of an old one.

A Python generator cannot be copied. But a new one can be brought to the same line by taking as many items, and the
numbers, containers and random generators among its locals can be overwritten with those of the old one. That recovers a
shuffled order with no help from the sampler, and without having watched the epoch begin.
"""

import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler

from snapshot.adapter.annotations import Loader
from snapshot.adapter.interpreter import held_by, set_variables, variables_of
from snapshot.objects.saved import SavedGenerator
from snapshot.objects.shapes import CONTAINERS, read_attributes, read_items, shape_of, write_items

_LIST_ITERATOR: Any = type(iter([]))
_COUNTED = (_LIST_ITERATOR, type(iter(range(0))))
_MOST_LOCALS = 256  # a tuple longer than this holds samples, not the state of an iteration
_DEEPEST = 4
_SCALARS = (bool, int, float, str)


def epoch_order(loader: Loader, saved: list[Any]) -> Any:
    """The epoch's batches of indices from the start, so that workers see what they saw before."""
    order = iter(loader._index_sampler)
    first = next(order, ())  # a generator shuffles when it is first asked
    one_batch = (1, len(first) if isinstance(first, list) else 1)
    fresh = _locals(order, loader)
    if list(map(type, fresh)) == list(map(type, saved)):
        for cursor in [part for part in _parts(order) if isinstance(part, _LIST_ITERATOR)]:
            if len(state := cursor.__reduce__()) == 3:
                items = state[1][0]
                old = next((old for old, new in zip(saved, fresh, strict=True) if new is items), ())
                if len(old) == len(items) and state[2] in one_batch:
                    items[:] = old
                    cursor.__setstate__(0)
                    return order
    return iter(loader._index_sampler)


def _parts(iterator: Iterator[Any]) -> list[Any]:
    """What a generator or a built-in iterator holds, and what the iterators among those hold, in a fixed order."""
    found, seen = list[object]([iterator]), {id(iterator)}
    for obj in found:
        if isinstance(obj, types.GeneratorType):
            is_batching = obj.gi_code is BatchSampler.__iter__.__code__  # its other locals are batches handed out
            variables = variables_of(obj) if is_batching else None
            held = held_by(obj) if variables is None else [variables.get("sampler_iter")]
        elif isinstance(obj, types.CellType) or (type(obj) is tuple and len(obj) <= _MOST_LOCALS):
            held = gc.get_referents(obj)
        else:
            held = gc.get_referents(obj) if isinstance(obj, Iterator) and not hasattr(obj, "__dict__") else []
        for part in held:
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def _locals(iterator: Iterator[Any], loader: Loader) -> list[Any]:
    """The mutable values inside an iterator, apart from the loader and what it holds: they are kept anyway."""
    known = {id(loader), *map(id, getattr(loader, "__dict__", {}).values())}
    kinds = ("list", "deque", "dict", "set", "tensor", "array", "generator", "object")
    return [part for part in _parts(iterator) if id(part) not in known and shape_of(type(part)).kind in kinds]


def read_insides(iterator: Iterator[Any], loader: Loader) -> dict[str, Any]:
    parts = _parts(iterator)
    return {
        "locals": _locals(iterator, loader),
        "scalars": [_scalars(part) for part in parts if isinstance(part, types.GeneratorType)],
        "left": [operator.length_hint(part) for part in parts if type(part) in _COUNTED],
    }


def _scalars(generator: Any) -> dict[str, Any] | None:
    """The numbers and texts among a generator's variables, or None if it has ended."""
    variables = variables_of(generator)
    return variables and {name: value for name, value in variables.items() if type(value) in _SCALARS}


def make_like(cursor: dict[str, Any], iterator: Iterator[Any], loader: Loader) -> bool:
    """Give an iterator that has yielded as many items the contents of the old one. Return whether that worked."""
    if isinstance(iterator, types.GeneratorType) and cursor["scalars"] == [None]:
        iterator.close()
        return True
    parts, live = _parts(iterator), _locals(iterator, loader)
    generators = [part for part in parts if isinstance(part, types.GeneratorType)]
    counted = [part for part in parts if type(part) in _COUNTED]
    if [len(live), len(generators), len(counted)] != [len(cursor[name]) for name in ("locals", "scalars", "left")]:
        return False
    if not all(_can_be_stored(each, _DEEPEST) for each in live):
        return False
    is_in_step = all(
        map(functools.partial(_is_in_step, cursor["locals"], live, counted), generators, cursor["scalars"])
    )
    for old, new in zip(cursor["locals"], live, strict=True):
        _overwrite(old, new, _DEEPEST)
    for generator, scalars in zip(generators, cursor["scalars"], strict=True):
        if scalars and _scalars(generator) not in (None, scalars):
            set_variables(generator, scalars)
    for part, left in zip(counted, cursor["left"], strict=True):
        skip(part, max(0, operator.length_hint(part) - left))
    return is_in_step and list(map(operator.length_hint, counted)) == cursor["left"]


def _can_be_stored(value: Any, depth: int) -> bool:
    """Whether a snapshot holds all of this. It has None for threads, generators and an extension's objects."""
    kind = shape_of(type(value)).kind
    if kind in CONTAINERS and depth:
        return all(_can_be_stored(item, depth - 1) for item in read_items(value, kind)[1][:_MOST_LOCALS])
    return kind not in ("opaque", "one-shot") or callable(value)


def _is_in_step(
    stored: list[Any], live: list[Any], counted: list[Any], generator: Any, scalars: dict[str, Any] | None
) -> bool:
    """Whether a generator is at the old one's place. From Python 3.15, only a loop's variable shows that."""
    if sys.version_info < (3, 15):
        return True
    moved = {id(part) for each in counted for part in gc.get_referents(each)}
    held = set(map(id, held_by(generator))) - moved
    now = _scalars(generator) or {}
    changed = [(value, now.get(name)) for name, value in (scalars or {}).items() if value != now.get(name)]
    for old, new in zip(stored, live, strict=True):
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


def _overwrite(old: Any, new: Any, depth: int) -> None:
    shape = shape_of(type(new))
    if old is new or type(old) is not type(new) or not depth:
        return
    if shape.kind in ("list", "deque"):
        new.clear()
        new.extend(old)
    elif shape.kind in ("dict", "set"):
        write_items(new, shape.kind, *read_items(old, shape.kind))
    elif shape.kind == "generator":
        SavedGenerator.of(old).put_back(new)
    elif shape.kind == "tensor" and old.shape == new.shape and not torch.equal(old, new):
        new.data.copy_(old)
    elif shape.kind == "array" and old.shape == new.shape and new.flags.writeable:
        new[...] = old
    elif shape.kind == "object":
        for name, value in read_attributes(old, shape).items():
            _overwrite(value, getattr(new, name, None), depth - 1)


def skip(iterator: Iterator[Any], count: int) -> None:
    for _ in itertools.islice(iterator, count):
        pass
