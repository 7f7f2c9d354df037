"""Where a data iterator stands, and a new iterator that stands in the same place.

A Python generator cannot be copied. But a new one can be brought to the same line by taking as many items, and the
numbers, containers and random generators among its locals can be overwritten with those of the old one. That recovers a
shuffled order with no help from the sampler, and without having watched the epoch begin.
"""

import gc
import itertools
import operator
import types
from collections.abc import Iterator
from typing import Any, TypeGuard, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader

from snapshot.adapter.annotations import Loader
from snapshot.adapter.interpreter import held_by, set_variables, variables_of
from snapshot.objects.saved import SavedGenerator
from snapshot.objects.shapes import read_attributes, read_items, shape_of, write_items

_LIST_ITERATOR: Any = type(iter([]))
_COUNTED = (_LIST_ITERATOR, type(iter(range(0))))
_MOST_LOCALS = 256  # a tuple longer than this holds samples, not the state of an iteration
_DEEPEST = 4


def is_stateful(loader: object) -> TypeGuard[Any]:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def read_cursor(loader: Loader, iterator: Iterator[Any], taken: int) -> dict[str, Any]:
    """Describe a live iterator without moving it. `taken` counts its items, for iterators that do not."""
    if is_stateful(loader):
        return {"state": loader.state_dict()}
    if not isinstance(iterator, dataloader._BaseDataLoaderIter):
        return {"taken": taken, **_inside(iterator, loader)}
    return {
        "taken": iterator._num_yielded,
        "seed": iterator._base_seed,
        **_inside(_source(iterator), loader),
        "in_flight": [info[1] for info in _in_flight(iterator).values()],
    }


def seek(loader: Loader, cursor: dict[str, Any], *, load: bool = True) -> tuple[Any, bool]:
    """A new iterator at the cursor, and whether its order could be recovered. It disturbs the random generators.

    With `load=False` the epoch is over, so the iterator only has to exist.
    """
    if "state" in cursor:
        cast(Any, loader).load_state_dict(cursor["state"])
        return iter(loader), True
    taken, saved = cursor["taken"] if load else 0, cursor["locals"]
    if "seed" not in cursor or not isinstance(loader, DataLoader):
        iterator = iter(loader)
        _skip(iterator, taken)
        return iterator, not load or _make_like(cursor, iterator, loader)
    by_index = not isinstance(loader.dataset, IterableDataset)
    live: Any = _start(loader, cursor["seed"], _order(loader, saved) if by_index and taken else None)
    if not load:
        return live, True
    if by_index and not loader.num_workers:  # the samples themselves need not be loaded
        _skip(live._sampler_iter, taken)
        live._num_yielded = taken
    else:
        _skip(live, taken)
    for (index, info), batch in zip(_in_flight(live).items(), cursor["in_flight"], strict=False):
        if batch is not None:
            live._task_info[index] = (info[0], batch)
    return live, _make_like(cursor, _source(live), loader)


def forget_workers(loader: Loader) -> None:
    """Make a loader start new persistent workers. The old ones end when nothing refers to them."""
    loader._iterator = None


def _start(loader: Loader, seed: int, order: Any) -> Any:
    """What `iter(loader)` does, with this seed for the workers and, if given, this order."""
    if type(loader).__iter__ is not DataLoader.__iter__ or type(loader)._get_iterator is not DataLoader._get_iterator:
        return iter(loader)
    cls = dataloader._MultiProcessingDataLoaderIter if loader.num_workers else dataloader._SingleProcessDataLoaderIter
    fixed = {"_base_seed": seed} | ({} if order is None else {"_sampler_iter": order})
    # The constructor draws both and starts the workers at once, so they are pinned while it runs.
    pins = {name: property(lambda _, value=value: value, lambda *_: None) for name, value in fixed.items()}  # type: ignore[misc]
    iterator = type(cls.__name__, (cls,), pins)(loader)
    iterator.__class__ = cls
    vars(iterator).update(fixed)
    if loader.persistent_workers:
        loader._iterator = iterator
    return iterator


def _order(loader: Loader, saved: list[Any]) -> Any:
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


def _source(iterator: dataloader._BaseDataLoaderIter) -> Any:
    """The iterator in this process that decides what comes next."""
    return getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", iterator._sampler_iter)


def _in_flight(iterator: Any) -> dict[int, Any]:
    """Wait for the batches that workers were asked for, and file them as the loader files early arrivals."""
    by_index = iterator._dataset_kind == dataloader._DatasetKind.Map
    if not (by_index and iterator._num_workers and getattr(iterator, "_in_order", True)) or iterator._shutdown:
        return {}
    while iterator._tasks_outstanding:
        index, batch = iterator._get_data()
        iterator._tasks_outstanding -= 1
        iterator._task_info[index] += (batch,)
    return dict(sorted(iterator._task_info.items()))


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


def _inside(iterator: Iterator[Any], loader: Loader) -> dict[str, Any]:
    parts = _parts(iterator)
    return {
        "locals": _locals(iterator, loader),
        "scalars": [_scalars(part) for part in parts if isinstance(part, types.GeneratorType)],
        "left": [operator.length_hint(part) for part in parts if type(part) in _COUNTED],
    }


def _scalars(generator: Any) -> dict[str, Any] | None:
    """None for a generator that has ended."""
    variables = variables_of(generator)
    return variables and {name: value for name, value in variables.items() if type(value) in (bool, int, float, str)}


def _make_like(cursor: dict[str, Any], iterator: Iterator[Any], loader: Loader) -> bool:
    """Give an iterator that has yielded as many items the contents of the old one. Return whether that worked."""
    if isinstance(iterator, types.GeneratorType) and cursor["scalars"] == [None]:
        iterator.close()
        return True
    parts, live = _parts(iterator), _locals(iterator, loader)
    generators = [part for part in parts if isinstance(part, types.GeneratorType)]
    counted = [part for part in parts if type(part) in _COUNTED]
    if [len(live), len(generators), len(counted)] != [len(cursor[name]) for name in ("locals", "scalars", "left")]:
        return False
    for old, new in zip(cursor["locals"], live, strict=True):
        _overwrite(old, new, _DEEPEST)
    for generator, scalars in zip(generators, cursor["scalars"], strict=True):
        if scalars and _scalars(generator) not in (None, scalars):
            set_variables(generator, scalars)
    for part, left in zip(counted, cursor["left"], strict=True):
        _skip(part, max(0, operator.length_hint(part) - left))
    return list(map(operator.length_hint, counted)) == cursor["left"]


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


def _skip(iterator: Iterator[Any], count: int) -> None:
    for _ in itertools.islice(iterator, count):
        pass
