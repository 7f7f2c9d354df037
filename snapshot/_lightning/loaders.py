"""The loaders and iterators inside Lightning's loops, and the batch counts that follow from them."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from snapshot._lightning.names import is_a, module_for
from snapshot.graph import cursors

STAGES = ("train", "val", "validate", "test", "predict")
_MODE_COUNTERS = ("_idx", "_consumed", "_iterator_idx")


def loop_of(trainer: Any, stage: str) -> Any:
    """`val` is the validation inside a fit, and `validate` a run of its own."""
    if stage in ("train", "val"):
        return trainer.fit_loop if stage == "train" else trainer.fit_loop.epoch_loop.val_loop
    return getattr(trainer, f"{stage}_loop")


def data_source(trainer: Any, stage: str) -> Any:
    """The module, the datamodule or the ready-made loaders that a stage gets its data from."""
    return loop_of(trainer, stage)._data_source.instance


def set_data_source(trainer: Any, stage: str, source: Any) -> None:
    loop_of(trainer, stage)._data_source.instance = source


def is_ready_made(source: Any) -> bool:
    return source is not None and not is_a(source, "LightningModule", "LightningDataModule")


def passed_loaders(trainer: Any) -> dict[str, Any]:
    return {stage: source for stage in STAGES if is_ready_made(source := data_source(trainer, stage))}


def built_loaders(trainer: Any, stage: str) -> list[Any] | None:
    combined = loop_of(trainer, stage)._combined_loader
    return None if combined is None else list(combined.flattened)


def live_iterators(trainer: Any) -> list[Any]:
    """The iterators of the training loaders, in their order; none if no epoch is under way."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None or combined._iterator is None else combined._iterator.iterators


def holders_of_workers(trainer: Any) -> list[tuple[Any, Callable[[], Any]]]:
    """The objects of a fit whose `_iterator` keeps worker processes alive, each with a weak way to get it back."""
    found: list[tuple[Any, Callable[[], Any]]] = []
    for stage in ("train", "val"):
        if (combined := loop_of(trainer, stage)._combined_loader) is None:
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


def fetcher_of(trainer: Any) -> Any:
    return trainer.fit_loop._data_fetcher


def build_loaders(trainer: Any, stage: str) -> None:
    """Have Lightning build a stage's loaders, if they are not there."""
    stages = module_for(trainer, "trainer.states").RunningStage
    before = trainer.state.stage
    trainer.state.stage = {"train": stages.TRAINING, "test": stages.TESTING, "predict": stages.PREDICTING}.get(
        stage, stages.VALIDATING
    )
    try:
        if loop_of(trainer, stage)._combined_loader is None:
            loop_of(trainer, stage).setup_data()
    finally:
        trainer.state.stage = before


def use_loaders(trainer: Any, stage: str, loaders: list[Any] | None) -> None:
    """Put these loaders in place of a stage's own, where the stage has as many."""
    if loaders is None or (stage == "val" and not trainer.enable_validation):
        return
    build_loaders(trainer, stage)
    combined = loop_of(trainer, stage)._combined_loader
    if combined is not None and len(combined.flattened) == len(loaders):
        combined.flattened[:] = loaders  # in place, since the live iterator shares the list
        combined.flattened = combined.flattened
        recount(trainer, stage)


def recount(trainer: Any, stage: str) -> None:
    """Bring a stage's number of batches, and when to validate, in line with its loaders and the Trainer's limits."""
    loop = loop_of(trainer, stage)
    combined = loop._combined_loader
    if combined is None:
        return
    stages = module_for(trainer, "trainer.states").RunningStage
    count = module_for(trainer, "trainer.connectors.data_connector")._parse_num_batches
    name, limit = (
        (stages.TRAINING, trainer.limit_train_batches)
        if stage == "train"
        else (stages.VALIDATING, trainer.limit_val_batches)
    )
    limits = [count(name, length_of(loader), limit) for loader in combined.flattened]
    if stage != "train":
        loop._max_batches = limits
        return
    combined.limits = limits
    if combined._iterator is not None:
        combined._iterator.limits = limits
        set_epoch_length(trainer, combined._iterator.__len__())


def set_epoch_length(trainer: Any, batches: float) -> None:
    loop = trainer.fit_loop
    loop.max_batches = batches
    if loop._data_fetcher is not None and batches != float("inf"):
        loop._data_fetcher.length = batches
        loop._data_fetcher.done = loop._data_fetcher.fetched >= batches
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        trainer.val_check_batch = None
    elif isinstance(trainer.val_check_interval, int):
        trainer.val_check_batch = trainer.val_check_interval
    else:
        share = batches * trainer.val_check_interval
        trainer.val_check_batch = share if batches == float("inf") else max(1, int(share))


def length_of(sized: Any) -> Any:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return float("inf")


def iterating(trainer: Any, stage: str) -> list[Any]:
    """The loaders that have a live iterator. Validation goes through its loaders one at a time."""
    combined = loop_of(trainer, stage)._combined_loader
    if combined is None or combined._iterator is None or loop_of(trainer, stage)._data_fetcher is None:
        return []
    first = getattr(combined._iterator, "_iterator_idx", 0)
    return combined.flattened[first : first + len(combined._iterator.iterators)]


def read_place(trainer: Any, stage: str = "train") -> dict[str, Any] | None:
    """Where the training or validation data stands in its epoch."""
    if not (active := iterating(trainer, stage)):
        return None
    fetcher, combined = loop_of(trainer, stage)._data_fetcher, loop_of(trainer, stage)._combined_loader
    mode = combined._iterator
    taken = [_taken(mode._idx, length_of(loader), combined._mode) for loader in active]
    return {
        "cursors": [cursors.read_cursor(*each) for each in zip(active, mode.iterators, taken, strict=True)],
        "fetcher": {name: getattr(fetcher, name) for name in ("fetched", "done")},
        "prefetched": list(getattr(fetcher, "batches", ())),
        "combined": {name: _copied(getattr(mode, name)) for name in _MODE_COUNTERS if hasattr(mode, name)},
        "validation_workers": [has_workers_running(loader) for loader in built_loaders(trainer, "val") or ()],
    }


def loaded_ahead(place: dict[str, Any]) -> list[Any]:
    return [place["prefetched"], *(cursor.get("in_flight") for cursor in place["cursors"])]


def with_cursors(trainer: Any, stage: str, place: dict[str, Any] | None) -> list[tuple[Any, Any]]:
    """Each cursor of a place, with its loader."""
    combined = loop_of(trainer, stage)._combined_loader
    if place is None or combined is None or combined._iterator is None:
        return []
    return list(zip(combined.flattened[place["combined"].get("_iterator_idx", 0) :], place["cursors"], strict=False))


def write_place(trainer: Any, stage: str, place: Any, iterators: list[Any]) -> None:
    fetcher, combined = loop_of(trainer, stage)._data_fetcher, loop_of(trainer, stage)._combined_loader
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


def has_workers_running(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None


def _taken(batches: int, length: float, mode: str) -> int:
    if batches <= length:
        return batches
    return int((batches - 1) % length + 1 if mode == "max_size_cycle" else length)


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value


def mode_of(combined: Any) -> str:
    return str(combined._mode)


def update_saved_argument(obj: Any, name: str, value: Any) -> None:
    """Lightning notes the arguments of a loader that a hook builds, and builds it again from them for DDP."""
    saved = vars(obj)
    if name in saved.get("__pl_saved_kwargs", ()):
        saved["__pl_saved_kwargs"] = saved["__pl_saved_kwargs"] | {name: value}
    elif name in saved.get("__pl_saved_arg_names", ()):
        pairs = zip(saved["__pl_saved_arg_names"], saved["__pl_saved_args"], strict=True)
        saved["__pl_saved_args"] = tuple(value if key == name else old for key, old in pairs)
