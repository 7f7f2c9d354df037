"""Where a data iterator stands, and a new iterator that stands in the same place.

A loader's own `state_dict` is used where it has one. Otherwise a new iterator replays as many items, which brings a
Python generator to the same line. The numbers, containers and random generators among its locals are then overwritten
with those of the old one. That recovers a shuffled order with no help from the sampler.
"""

import collections
import functools
import gc
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, TypeGuard

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader

from snapshot.adapter.classes import Loader
from snapshot.adapter.interpreter import held_by, set_variables, variables_of
from snapshot.adapter.loaders import length_of
from snapshot.adapter.patches import patched
from snapshot.objects.rng import SavedRNG
from snapshot.objects.shapes import CONTAINERS, read_attributes, read_items, shape_of, write_items

_LIST_ITERATOR: Any = type(iter([]))
_COUNTED = (_LIST_ITERATOR, type(iter(range(0))))
_MOST_LOCALS = 256  # a tuple longer than this holds samples, not the state of an iteration
_DEEPEST = 4
_SCALARS = (bool, int, float, str)


def is_stateful(loader: object) -> TypeGuard[Any]:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def read_cursor(loader: Loader, iterator: Iterator[Any], taken: int) -> dict[str, Any]:
    """Describe a live iterator without moving it. `taken` counts its items, for iterators that do not."""
    if is_stateful(loader):
        return {"state": loader.state_dict()}
    if not isinstance(iterator, dataloader._BaseDataLoaderIter):
        return {"taken": taken, **read_insides(iterator, loader)}
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return {
        "taken": iterator._num_yielded,
        "seed": iterator._base_seed,
        "samples": length_of(loader.dataset) if is_indexed else None,
        **read_insides(_source(iterator), loader),
        "regrouped": vars(iterator).get("_regrouped"),
        "in_flight": [info[1] for info in _in_flight(iterator).values()],
    }


def seek(loader: Loader, cursor: dict[str, Any], *, load: bool = True, last: Any = None) -> tuple[Any, bool]:
    """A new iterator at the cursor, and whether its order could be recovered. It disturbs the random generators.

    With `load=False` the epoch is over, so the iterator only has to exist. `last` is the old iterator's last batch,
    where that is known. A replay that ends in another has missed the place.
    """
    if "state" in cursor:
        return _from_own_state(loader, cursor["state"], load)
    taken = cursor["taken"] if load else 0
    if "seed" not in cursor or not isinstance(loader, DataLoader):
        iterator = iter(loader)
        has_arrived = _replay(iterator, taken, last)
        return iterator, not load or make_like(cursor, iterator, loader) or bool(has_arrived)
    if not load:
        return _start_iterator(loader, cursor["seed"], None), True
    if not isinstance(loader.dataset, IterableDataset):
        if length_of(loader.dataset) < (cursor.get("samples") or 0):  # the stored order names samples that are gone
            return _seek_by_index(loader, cursor | {"locals": [], "in_flight": [], "regrouped": None}), False
        live = _seek_by_index(loader, cursor)
        if len(_in_flight(live)) != len(cursor["in_flight"]):  # other workers, so the sampler is not as far ahead
            return live, _is_same(_locals(_source(live), loader), cursor["locals"])
        return live, make_like(cursor, _source(live), loader)
    recipe = cursor.get("regrouped")
    live = _start_iterator(loader, cursor["seed"], recipe and _regrouped_order(recipe))
    live._regrouped = recipe
    has_arrived = _replay(live, taken, last)
    if loader.num_workers:  # the stream is in their processes
        return live, has_arrived is not False
    return live, make_like(cursor, _source(live), loader) or bool(has_arrived)


def _from_own_state(loader: Any, state: Any, load: bool) -> tuple[Any, bool]:
    loader.load_state_dict(state)
    is_loaded = _is_same(loader.state_dict(), state)
    iterator = iter(loader)
    if inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
        return _loading_late(loader, state), True
    return iterator, not (load and is_loaded) or _is_same(loader.state_dict(), state)


def _loading_late(loader: Any, state: Any) -> Iterator[Any]:
    """The batches of a loader that reads its state only at the first, when the restore has taken that away."""
    flags = {name: value for name, value in vars(loader).items() if isinstance(value, bool)}
    loader.load_state_dict(state)
    flags = {name: value for name, value in flags.items() if getattr(loader, name) is not value}
    iterator = iter(loader)
    with ExitStack() as patches:
        if isinstance(loader, DataLoader) and loader.generator is None:
            patches.enter_context(patched(loader, "generator", torch.Generator()))  # this epoch's seed is long drawn
        first = list(itertools.islice(iterator, 1))
    # litdata says that it is resuming until its iterator ends, and Lightning stops at the last batch.
    vars(loader).update(flags)
    yield from first
    yield from iterator


def _seek_by_index(loader: DataLoader, cursor: dict[str, Any]) -> Any:
    taken, recipe = cursor["taken"], cursor.get("regrouped")
    order = None
    if recipe:
        order = _regrouped_order(recipe)
    elif taken:
        order = epoch_order(loader, cursor["locals"])
    if order is not None and loader.num_workers:
        noted, copy = itertools.tee(order)
        live = _start_iterator(loader, cursor["seed"], noted)
        skip(live, taken)
        live._sampler_iter, live._asked_for = order, {taken: list(itertools.islice(copy, taken, _sent(live, taken)))}
    else:  # the samples themselves need not be loaded
        live = _start_iterator(loader, cursor["seed"], order)
        skip(live._sampler_iter, taken)
        live._num_yielded = taken
    for (index, info), batch in zip(_in_flight(live).items(), cursor["in_flight"], strict=False):
        if batch is not None:
            live._task_info[index] = (info[0], batch)
    live._regrouped = recipe
    return live


def _replay(iterator: Iterator[Any], count: int, last: Any) -> bool | None:
    """Skip `count` batches. Return whether the last of them was `last`, or None if that cannot be told."""
    replayed = collections.deque(itertools.islice(iterator, count), maxlen=1)
    if last is None or not replayed or not any(isinstance(each, torch.Tensor) for each in tree_leaves(last)):
        return None
    return _is_same(replayed[0], last)


def _is_same(new: Any, old: Any) -> bool:
    """Whether two batches or states have equal tensors, numbers and text."""
    first, second = tree_leaves(new), tree_leaves(old)
    return len(first) == len(second) and all(map(_is_same_leaf, first, second))


def _is_same_leaf(new: Any, old: Any) -> bool:
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and new.layout is old.layout is torch.strided:
        return new.shape == old.shape and torch.allclose(new.cpu(), old.to("cpu", new.dtype), 0, 0, equal_nan=True)
    return not isinstance(new, int | str) or new == old


def regroup(iterator: Any, old: DataLoader, size: int, begun: int, total: float) -> float:
    """Have a live iterator hand out the rest of its epoch in batches of `size`. Return the epoch's new length.

    Batches that workers are already loading keep their size, unless `seek` has just noted their indices.
    """
    sampler: Any = old.batch_sampler
    sent, is_stream = _sent(iterator, iterator._num_yielded), isinstance(old.dataset, IterableDataset)
    again = vars(iterator).pop("_asked_for", {}).get(iterator._num_yielded, [])
    settled = min(total, begun + sent - iterator._num_yielded - len(again))
    if total == math.inf and not is_stream:  # an endless sampler, which a snapshot cannot hold
        endless = itertools.chain.from_iterable(iterator._sampler_iter)
        iterator._sampler_iter = iter(lambda: list(itertools.islice(endless, size)), [])
        return total
    past = (vars(iterator).get("_regrouped") or {}).get("past", [])
    past = [*past, [sent - sum(count for count, _ in past), sampler.batch_size]]
    samples = None
    if total < math.inf:
        batches = itertools.islice(itertools.chain(again, iterator._sampler_iter), int(total - settled))
        samples = list(itertools.chain.from_iterable(batches))
        if is_stream:  # its sampler only counts, and does not know where the data ends
            del samples[max(0, len(old.dataset) - sum(count * each for count, each in past)) :]  # type: ignore[arg-type]
        if getattr(sampler, "drop_last", False):
            del samples[len(samples) - len(samples) % size :]
        total = max(begun, settled + math.ceil(len(samples) / size))
    iterator._regrouped = {"past": past, "samples": samples, "size": size, "is_stream": is_stream, "batches": total}
    iterator._sampler_iter = _regrouped_order(iterator._regrouped | {"past": []})
    skip(iterator, len(again))
    return total


def _regrouped_order(recipe: dict[str, Any]) -> Iterator[Any]:
    """A regrouped epoch's indices from its start. A stream's are only sizes, and past batches only a place."""
    samples, size = recipe["samples"], recipe["size"]
    for count, old_size in recipe["past"]:
        yield from itertools.repeat([None] * old_size if recipe["is_stream"] else samples[:1] or [0], count)
    if samples is None:
        yield from itertools.repeat([None] * size)
    for start in range(0, len(samples), size):
        yield samples[start : start + size]


def _sent(iterator: Any, taken: int) -> int:
    """How many batches the iterator has asked its sampler for."""
    return getattr(iterator, "_send_idx", taken)


def forget_workers(loader: Loader) -> None:
    """Make a loader start new persistent workers. The old ones end when nothing refers to them."""
    loader._iterator = None


def _start_iterator(loader: Loader, seed: int, order: Any) -> Any:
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


def _source(iterator: dataloader._BaseDataLoaderIter) -> Any:
    """The iterator in this process that decides what comes next."""
    order = () if vars(iterator).get("_regrouped") else iterator._sampler_iter  # its recipe is stored whole
    return getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", order)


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
        SavedRNG.of(old).put_back(new)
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
