"""The counters and logged values of Lightning's loops as plain data, and back."""

import collections
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.names import is_a, module_for

_LOOPS = ("fit_loop", "validate_loop", "test_loop", "predict_loop")
_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_current_fx", "_first_loop_iter")
_METRIC = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_COLLECTION = ("batch_size", "dataloader_idx")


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
        meta = classes._Metadata(**fields["meta"])
        meta.sync = classes._Sync(fn=trainer.strategy.reduce, **fields["sync"])
        results[key] = metric = classes._ResultMetric(meta, fields["is_tensor"])
        vars(metric).update(fields["state"])
        if metric.is_tensor and metric.value.is_cpu:  # the run may have moved
            metric.to(trainer.strategy.root_device)
    for name in _COLLECTION:
        setattr(results, name, saved[name])
