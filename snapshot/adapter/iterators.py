"""Where a data iterator stands, and a new iterator that stands in the same place.

A loader's own `state_dict` is used where it has one. Otherwise a new iterator replays as many items, and `insides.py`
then makes it like the old one.
"""

import collections
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeGuard

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset, dataloader

from snapshot.adapter.classes import Loader
from snapshot.adapter.insides import (
    epoch_order,
    has_the_lengths,
    is_same,
    locals_of,
    mend,
    read_insides,
    skip,
    source_of,
)
from snapshot.adapter.loaders import length_of
from snapshot.adapter.patches import patched
from snapshot.objects.undo import UndoLog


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
        **read_insides(source_of(iterator), loader),
        "regrouped": vars(iterator).get("_regrouped"),
        "in_flight": [info[1] for info in _in_flight(iterator).values()],
    }


def seek(
    loader: Loader, cursor: dict[str, Any], before: UndoLog, *, load: bool = True, last: Any = None
) -> tuple[Any, bool]:
    """A new iterator at the cursor, and whether its order could be recovered. It disturbs the random generators.

    `before` is what the loaders hold now. With `load=False` the epoch is over, so the iterator only has to exist.
    `last` is the old iterator's last batch, where that is known. A replay that ends in another has missed the place.
    """
    if "state" in cursor:
        return _from_own_state(loader, cursor["state"], load)
    if "seed" not in cursor or not isinstance(loader, DataLoader):
        return _seek_by_replay(lambda: iter(loader), loader, cursor, before, last) if load else (iter(loader), True)
    if not load:
        return _start_iterator(loader, cursor["seed"], None), True
    if not isinstance(loader.dataset, IterableDataset):
        if length_of(loader.dataset) < (cursor.get("samples") or 0):  # the stored order names samples that are gone
            return _seek_by_index(loader, cursor | {"locals": [], "in_flight": [], "regrouped": None}), False
        live = _seek_by_index(loader, cursor)
        if len(_in_flight(live)) != len(cursor["in_flight"]):  # other workers, so the sampler is not as far ahead
            return live, is_same(locals_of(source_of(live), loader), cursor["locals"])
        return live, mend(cursor, source_of(live), loader, before, None)

    def start() -> Any:
        recipe = cursor.get("regrouped")
        live = _start_iterator(loader, cursor["seed"], recipe and _regrouped_order(recipe))
        live._regrouped = recipe
        return live

    if loader.num_workers:  # the stream is in their processes
        return (live := start()), _replay(live, cursor["taken"], last) is not False
    return _seek_by_replay(start, loader, cursor, before, last)


def _seek_by_replay(
    start: Callable[[], Any], loader: Loader, cursor: dict[str, Any], before: UndoLog, last: Any
) -> tuple[Any, bool]:
    """A stream may fill its owner's lists and then loop over them, as with the rollout of a policy.

    Those hold the old stream's items already, and a replay adds as many again. It is then made anew without the old.
    """

    def replayed() -> tuple[Any, Any, bool | None]:
        live = start()
        has_arrived = _replay(live, cursor["taken"], last)
        return live, source_of(live) if isinstance(live, dataloader._BaseDataLoaderIter) else live, has_arrived

    live, source, has_arrived = replayed()
    if handed_over := _handed_over(before, locals_of(source, loader)):
        before.put_back()
        for attributes, name in handed_over:  # or putting the owner back would empty the stream's list
            attributes[name] = list(attributes[name])
        live, source, has_arrived = replayed()
    lists = [entry for entry in before.entries.values() if entry.shape.kind == "list" and entry.items]
    grown = [(entry.obj, added) for entry in lists if (added := len(entry.obj) - len(entry.items or ())) > 0]
    if not grown or has_the_lengths(cursor, source, loader):
        return live, mend(cursor, source, loader, before, has_arrived)
    before.put_back()
    for held, added in grown:
        del held[-added:]
    live, source, has_arrived = replayed()
    before.put_back()  # a rollout's length may be drawn, and a loop's place is told from its end
    is_alike = has_the_lengths(cursor, source, loader)
    return live, mend(cursor, source, loader, before, has_arrived) and is_alike


def _handed_over(before: UndoLog, own: list[Any]) -> list[tuple[dict[str, Any], str]]:
    """The attributes whose lists a stream has made its `own`, as in `rollout, self.buffer = self.buffer, []`."""
    lists = {id(each) for each in own if type(each) is list}
    owners = [entry for entry in before.entries.values() if entry.shape.has_dict] if lists else []
    held = ((vars(entry.obj), *pair) for entry in owners for pair in (entry.attributes or {}).items())
    return [(now, name) for now, name, old in held if id(old) in lists and now.get(name, old) is not old]


def _from_own_state(loader: Any, state: Any, load: bool) -> tuple[Any, bool]:
    loader.load_state_dict(state)
    is_loaded = is_same(loader.state_dict(), state)
    iterator = iter(loader)
    if inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
        return _loading_late(loader, state), True
    return iterator, not (load and is_loaded) or is_same(loader.state_dict(), state)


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
    return is_same(replayed[0], last)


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
