"""Where a fit stands in its data: the live iterators, the fetcher and the batches that were loaded ahead."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from snapshot.adapter import cursors
from snapshot.adapter.annotations import Loader, Trainer
from snapshot.adapter.loaders import Stage, batch_size_of, has_batches_left, length_of, set_epoch_length

_MODE_COUNTERS = ("_idx", "_consumed", "_iterator_idx")


def live_iterators(trainer: Trainer) -> list[Any]:
    """The iterators of the training loaders, in their order; none if no epoch is under way."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None or combined._iterator is None else combined._iterator.iterators


def can_rebatch(trainer: Trainer) -> bool:
    """Whether the rest of this epoch could come in batches of another size."""
    iterators = live_iterators(trainer)
    if len(iterators) != 1:
        return False
    return getattr(iterators[0], "_auto_collation", False) and not hasattr(iterators[0], "state_dict")


def rebatch(trainer: Trainer) -> None:
    """Renew the loaders in mid-epoch. The live iterator goes on, and hands out what it has left in new batches."""
    stage, total = Stage(trainer, "train"), trainer.fit_loop.max_batches
    goes_on, old = has_batches_left(trainer), (stage.loaders or [])[0]
    stage.renew()
    size = batch_size_of(stage.loaders)
    if goes_on and size is not None:
        begun = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        total = cursors.regroup(live_iterators(trainer)[0], old, size, begun, total)
    set_epoch_length(trainer, total)


def holders_of_workers(trainer: Trainer) -> list[tuple[Any, Callable[[], Any]]]:
    """The objects of a fit whose `_iterator` keeps worker processes alive, each with a weak way to get it back."""
    found: list[tuple[Any, Callable[[], Any]]] = []
    for stage in ("train", "val"):
        if (combined := Stage(trainer, stage).loop._combined_loader) is None:
            continue
        if combined._iterator is not None and any(map(_has_workers, combined._iterator.iterators)):
            found.append((combined, _recipe_for(combined._iterator)))
        for loader in combined.flattened:
            if _has_workers(getattr(loader, "_iterator", None)):
                found.append((loader, weakref.ref(loader._iterator)))
    return found


def weakly(iterator: Any) -> Callable[[], Any]:
    return weakref.ref(iterator) if type(iterator).__weakrefoffset__ else lambda: iterator


def _has_workers(iterator: Any) -> bool:
    return bool(getattr(iterator, "_workers", None))


def _recipe_for(mode: Any) -> Callable[[], Any]:
    cls, iterators = type(mode), list(map(weakly, mode.iterators))
    fields = vars(mode) | {"iterators": None}
    counters = {name: _copied(fields[name]) for name in _MODE_COUNTERS if name in fields}

    def make() -> Any:
        made = object.__new__(cls)
        vars(made).update(fields | copy.deepcopy(counters), iterators=[recall() for recall in iterators])
        return made

    return make


def fetcher_of(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_fetcher


def iterating(trainer: Trainer, stage: str) -> list[Any]:
    """The loaders that have a live iterator. Validation goes through its loaders one at a time."""
    combined = Stage(trainer, stage).loop._combined_loader
    if combined is None or combined._iterator is None or Stage(trainer, stage).loop._data_fetcher is None:
        return []
    first = getattr(combined._iterator, "_iterator_idx", 0)
    return combined.flattened[first : first + len(combined._iterator.iterators)]


def read_place(trainer: Trainer, stage: str = "train") -> dict[str, Any] | None:
    """Where the training or validation data stands in its epoch."""
    active = iterating(trainer, stage)
    if not active:
        return None
    loop = Stage(trainer, stage).loop
    fetcher, combined = loop._data_fetcher, loop._combined_loader
    mode = combined._iterator
    counters = {name: _copied(getattr(mode, name)) for name in _MODE_COUNTERS if hasattr(mode, name)}
    validation = Stage(trainer, "val").loaders or ()
    taken = [_taken(mode._idx, length_of(loader), combined._mode) for loader in active]
    return {
        "cursors": [cursors.read_cursor(*each) for each in zip(active, mode.iterators, taken, strict=True)],
        "fetcher": {name: getattr(fetcher, name) for name in ("fetched", "done")},
        "prefetched": list(getattr(fetcher, "batches", ())),
        "combined": counters,
        "validation_workers": list(map(has_workers_running, validation)),
    }


def loaded_ahead(place: dict[str, Any]) -> list[Any]:
    return [place["prefetched"], *(cursor.get("in_flight") for cursor in place["cursors"])]


def last_batch(place: dict[str, Any]) -> Any:
    """The batch that Lightning has loaded ahead from a single loader, as it does with no length to go by."""
    if len(place["cursors"]) > 1 or not place["prefetched"] or place["fetcher"]["done"]:
        return None
    return place["prefetched"][-1][0]


def with_cursors(trainer: Trainer, stage: str, place: dict[str, Any] | None) -> list[tuple[Any, Any]]:
    """Each cursor of a place, with its loader."""
    combined = Stage(trainer, stage).loop._combined_loader
    if place is None or combined is None or combined._iterator is None:
        return []
    return list(zip(combined.flattened[place["combined"].get("_iterator_idx", 0) :], place["cursors"], strict=False))


def write_place(trainer: Trainer, stage: str, place: Any, iterators: list[Any]) -> None:
    fetcher, combined = Stage(trainer, stage).loop._data_fetcher, Stage(trainer, stage).loop._combined_loader
    combined._iterator.iterators = iterators
    for (loader, _), iterator in zip(with_cursors(trainer, stage, place), iterators, strict=True):
        if hasattr(loader, "_iterator") and (
            getattr(loader, "persistent_workers", False) or cursors.is_stateful(loader)
        ):
            loader._iterator = iterator
    vars(combined._iterator).update({name: _copied(value) for name, value in place["combined"].items()})
    vars(fetcher).update(place["fetcher"])
    if hasattr(fetcher, "batches"):
        fetcher.batches = list(place["prefetched"])


def has_workers_running(loader: Loader) -> bool:
    return bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None


def _taken(batches: int, length: float, mode: str) -> int:
    if batches <= length:
        return batches
    return int((batches - 1) % length + 1 if mode == "max_size_cycle" else length)


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value
