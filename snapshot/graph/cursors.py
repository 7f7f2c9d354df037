"""Where a data iterator stands, and a new iterator that stands in the same place.

A Python generator cannot be copied. But a new one can be brought to the same line by taking as many items, and the
lists, arrays and random generators among its locals can be overwritten with those of the old one. That recovers a
shuffled order with no help from the sampler, and without having watched the epoch begin.
"""

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader

from snapshot.graph.cells import GeneratorCell
from snapshot.graph.shapes import read_attributes, shape_of

_LIST_ITERATOR = type(iter([]))
_MOST_LOCALS = 256  # a tuple longer than this holds samples, not the state of an iteration
_DEEPEST = 4


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def read_cursor(loader: Any, iterator: Any, taken: int) -> dict[str, Any]:
    """Describe a live iterator without moving it. `taken` counts its items, for iterators that do not."""
    if is_stateful(loader):
        return {"state": loader.state_dict()}
    if not isinstance(iterator, dataloader._BaseDataLoaderIter):
        return {"taken": taken, "locals": _locals(iterator, loader)}
    return {
        "taken": iterator._num_yielded,
        "seed": iterator._base_seed,
        "locals": _locals(_source(iterator), loader),
        "in_flight": [info[1] for info in _in_flight(iterator).values()],
    }


def seek(loader: Any, cursor: dict[str, Any], *, load: bool = True) -> tuple[Any, bool]:
    """A new iterator at the cursor, and whether its order could be recovered. It disturbs the random generators.

    With `load=False` the epoch is over, so the iterator only has to exist.
    """
    if "state" in cursor:
        loader.load_state_dict(cursor["state"])
        return iter(loader), True
    taken, saved = cursor["taken"] if load else 0, cursor["locals"]
    if "seed" not in cursor or not isinstance(loader, DataLoader):
        iterator = iter(loader)
        _skip(iterator, taken)
        return iterator, not load or _overwrite_all(saved, _locals(iterator, loader))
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
    return live, _overwrite_all(saved, _locals(_source(live), loader))


def forget_workers(loader: Any) -> None:
    """Make a loader start new persistent workers. The old ones end when nothing refers to them."""
    loader._iterator = None


def _start(loader: Any, seed: int, order: Any) -> Any:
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


def _order(loader: Any, saved: list[Any]) -> Any:
    """The epoch's batches of indices from the start, so that workers see what they saw before."""
    order = iter(loader._index_sampler)
    first = next(order, ())  # a generator shuffles when it is first asked
    one_batch = (1, len(first) if isinstance(first, list) else 1)
    fresh = _locals(order, loader)
    if list(map(type, fresh)) == list(map(type, saved)):
        for cursor in _parts(order):
            if type(cursor) is _LIST_ITERATOR and len(state := cursor.__reduce__()) == 3:
                items = state[1][0]
                old = next((old for old, new in zip(saved, fresh, strict=True) if new is items), ())
                if len(old) == len(items) and state[2] in one_batch:
                    items[:] = old
                    cursor.__setstate__(0)
                    return order
    return iter(loader._index_sampler)


def _source(iterator: Any) -> Any:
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


def _parts(iterator: Any) -> list[Any]:
    """What a generator or a built-in iterator holds, and what the iterators among those hold, in a fixed order."""
    found, seen = [iterator], {id(iterator)}
    for obj in found:
        frame = obj.gi_frame if isinstance(obj, types.GeneratorType) else obj
        if isinstance(frame, types.FrameType):
            seen |= {id(frame.f_globals), id(frame.f_builtins), id(frame.f_locals)}
            if frame.f_code is BatchSampler.__iter__.__code__:  # its other locals are batches already handed out
                held = [frame.f_locals.get("sampler_iter")]
            else:
                held = gc.get_referents(obj)
        elif isinstance(obj, types.CellType) or (type(obj) is tuple and len(obj) <= _MOST_LOCALS):
            held = gc.get_referents(obj)
        else:
            held = gc.get_referents(obj) if isinstance(obj, Iterator) and not hasattr(obj, "__dict__") else []
        for part in held:
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def _locals(iterator: Any, loader: Any) -> list[Any]:
    """The mutable values inside an iterator, apart from the loader and what it holds: they are kept anyway."""
    known = {id(loader), *map(id, getattr(loader, "__dict__", {}).values())}
    kinds = ("list", "deque", "tensor", "array", "generator", "object")
    return [part for part in _parts(iterator) if id(part) not in known and shape_of(type(part)).kind in kinds]


def _overwrite_all(saved: list[Any], live: list[Any]) -> bool:
    if len(saved) != len(live):
        return False
    for old, new in zip(saved, live, strict=True):
        _overwrite(old, new, _DEEPEST)
    return True


def _overwrite(old: Any, new: Any, depth: int) -> None:
    shape = shape_of(type(new))
    if old is new or type(old) is not type(new) or not depth:
        return
    if shape.kind in ("list", "deque"):
        new.clear()
        new.extend(old)
    elif shape.kind == "generator":
        GeneratorCell.of(old).put_back(new)
    elif shape.kind == "tensor" and old.shape == new.shape and not torch.equal(old, new):
        new.data.copy_(old)
    elif shape.kind == "array" and old.shape == new.shape and new.flags.writeable:
        new[...] = old
    elif shape.kind == "object":
        for name, value in read_attributes(old, shape).items():
            _overwrite(value, getattr(new, name, None), depth - 1)


def _skip(iterator: Any, count: int) -> None:
    for _ in itertools.islice(iterator, count):
        pass
