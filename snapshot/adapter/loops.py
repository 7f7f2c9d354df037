"""The state of Lightning's loops as plain data, and back: counters, logged values, and the place in the data."""

import collections
import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from snapshot.adapter.classes import Loader, Trainer, is_a, module_for
from snapshot.adapter.iterators import is_stateful, read_cursor, regroup
from snapshot.adapter.loaders import Stage, batch_size_of, has_batches_left, length_of, set_epoch_length
from snapshot.objects.walk import Walk

_LOOPS = ("fit_loop", "validate_loop", "test_loop", "predict_loop")
_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_current_fx", "_first_loop_iter")
_METRIC = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_COLLECTION = ("batch_size", "dataloader_idx")

_MODE_COUNTERS = ("_idx", "_consumed", "_iterator_idx")

_STAYS = "_stays_on_host"  # the user's transfer hook left it there, as it must with the lengths of packed sequences


def _trackers(loop: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, value in vars(loop).items():
        if is_a(value, "_BaseProgress"):
            yield f"{path}.{name}", value
        elif is_a(value, "_Loop"):
            yield from _trackers(value, f"{path}.{name}")


def _all_trackers(trainer: Trainer) -> dict[str, Any]:
    return {path: tracker for name in _LOOPS for path, tracker in _trackers(getattr(trainer, name), name)}


def read_counters(trainer: Trainer) -> dict[str, Any]:
    counters = {path: tracker.state_dict() for path, tracker in _all_trackers(trainer).items()}
    epoch_loop = trainer.fit_loop.epoch_loop
    return counters | {
        "logged_steps": epoch_loop._batches_that_stepped,
        "logged_validation_steps": dict(epoch_loop.val_loop._seen_batches_per_dataloader),
    }


def write_counters(trainer: Trainer, counters: dict[str, Any]) -> None:
    for path, tracker in _all_trackers(trainer).items():
        if path in counters:
            tracker.load_state_dict(counters[path])
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop._batches_that_stepped = counters["logged_steps"]
    epoch_loop.val_loop._seen_batches_per_dataloader = collections.defaultdict(int, counters["logged_validation_steps"])


@contextmanager
def counted_as(trainer: Trainer, counters: dict[str, Any]) -> Iterator[None]:
    own = read_counters(trainer)
    write_counters(trainer, counters)
    try:
        yield
    finally:
        write_counters(trainer, own)


def batches_begun(counters: dict[str, Any]) -> list[int]:
    return [tracker["total"]["ready"] for path, tracker in counters.items() if path.endswith("batch_progress")]


def read_metrics(trainer: Trainer) -> dict[str, Any]:
    """The logged metrics, from the fields: the Trainer's properties would compute and synchronise pending ones."""
    return {name.lstrip("_"): getattr(trainer._logger_connector, name) for name in _CONNECTOR}


def write_metrics(trainer: Trainer, metrics: dict[str, Any]) -> None:
    for name in _CONNECTOR:
        value = metrics[name.lstrip("_")]
        setattr(trainer._logger_connector, name, dict(value) if isinstance(value, dict) else value)


@contextmanager
def progress_kept(trainer: Trainer) -> Iterator[None]:
    """Around a swap of the loops, put the new ones at the old ones' epoch and step, outside any hook."""
    counters, metrics = read_counters(trainer), read_metrics(trainer)
    yield
    write_counters(trainer, counters)
    write_metrics(trainer, metrics | {"current_fx": None, "first_loop_iter": None})


def read_running_state(trainer: Trainer) -> dict[str, Any]:
    """What a fit in progress holds besides its counters, such as the running sums behind `self.log`."""
    fit_loop = trainer.fit_loop
    val_loop = fit_loop.epoch_loop.val_loop
    return {
        "training": _read_results(fit_loop.epoch_loop._results),
        "validation": _read_results(val_loop._results),
        "validation_outputs": list(val_loop._logged_outputs),
        "modes_before_validation": dict(val_loop._module_mode.mode) if trainer.validating else {},
        "reloaded": [fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch],
        "skip_backward": fit_loop.epoch_loop.automatic_optimization._skip_backward,
    }


def write_running_state(trainer: Trainer, state: dict[str, Any]) -> None:
    fit_loop = trainer.fit_loop
    val_loop = fit_loop.epoch_loop.val_loop
    _write_results(trainer, fit_loop.epoch_loop._results, state["training"])
    _write_results(trainer, val_loop._results, state["validation"])
    val_loop._logged_outputs = list(state["validation_outputs"])
    val_loop._module_mode.mode.update(state["modes_before_validation"])
    fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = state["reloaded"]
    fit_loop.epoch_loop.automatic_optimization._skip_backward = state["skip_backward"]


def logged_results(trainer: Trainer) -> list[Any]:
    """The loops' collections of logged values. Each holds its loop's last `batch`, to tell `self.log` the size."""
    epoch_loop = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)]


def _read_results(results: Any) -> dict[str, Any]:
    metrics = {}
    for key, metric in results.items():
        meta = {field.name: getattr(metric.meta, field.name) for field in dataclasses.fields(metric.meta)}
        sync = meta.pop("_sync")
        metrics[key] = {
            "meta": meta | {"reduce_fx": metric.meta.reduce_fx.__name__},
            "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
            "is_tensor": metric.is_tensor,
            "state": {name: getattr(metric, name) for name in _METRIC if hasattr(metric, name)},
        }
    return {"metrics": metrics, **{name: getattr(results, name) for name in _COLLECTION}}


def _write_results(trainer: Trainer, results: Any, saved: dict[str, Any]) -> None:
    classes = module_for(trainer, "trainer.connectors.logger_connector.result")
    results.clear()
    for key, fields in saved["metrics"].items():
        if not hasattr(fields["state"].get("value"), "device"):  # a metric object that the model no longer has
            continue
        meta = classes._Metadata(**fields["meta"])
        meta.sync = classes._Sync(fn=trainer.strategy.reduce, **fields["sync"])
        results[key] = metric = classes._ResultMetric(meta, fields["is_tensor"])
        vars(metric).update(fields["state"])
        if metric.is_tensor and metric.value.is_cpu:  # the run may have moved
            metric.to(trainer.strategy.root_device)
    for name in _COLLECTION:
        setattr(results, name, saved[name])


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
        total = regroup(live_iterators(trainer)[0], old, size, begun, total)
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
    counts = Stage(trainer, stage).counts() if stage == "train" else combined.limits
    # A loader's length may vary by epoch, and Lightning goes on with the one that it has first seen.
    outdated = {} if counts == combined.limits else {"counts": [counts, list(combined.limits), loop.max_batches]}
    return outdated | {
        "cursors": [read_cursor(*each) for each in zip(active, mode.iterators, taken, strict=True)],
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
    if "counts" in place and place["counts"][0] == Stage(trainer, stage).counts():
        _, limits, batches = place["counts"]
        Stage(trainer, stage).recount(limits)
        set_epoch_length(trainer, batches)
        fetcher.length = len(combined)
    for (loader, _), iterator in zip(with_cursors(trainer, stage, place), iterators, strict=True):
        if hasattr(loader, "_iterator") and (getattr(loader, "persistent_workers", False) or is_stateful(loader)):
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


def on_host(arguments: Sequence[Any], device: torch.device) -> list[Any]:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().cpu()
        if tensor.is_cpu:
            vars(moved)[_STAYS] = True
        return moved

    return _with_tensors(arguments, device, move)


def on_device(arguments: Sequence[Any], device: torch.device) -> list[Any]:
    return _with_tensors(arguments, device, lambda tensor: tensor if _STAYS in vars(tensor) else tensor.to(device))


def _with_tensors(arguments: Sequence[Any], device: torch.device, move: Callable[[Any], Any]) -> list[Any]:
    """A copy with `move` applied to each tensor. A batch may be of any class, so they are found by a walk."""
    if device.type == "cpu":
        return list(arguments)
    tensors = Walk({"": arguments}, weights=False, checks=False, whole=[""]).log.objects(torch.Tensor)
    moved = {id(tensor): move(tensor) for tensor in tensors}
    try:
        return copy.deepcopy(list(arguments), moved)
    except Exception:  # it holds a handle or an iterator
        return list(arguments)
