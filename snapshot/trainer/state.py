"""The kinds of state in a snapshot, with one record for each.

A new kind is listed in `KINDS`, and is a field of `Snapshot`. Raise `VERSION` in `storage.py`, and have `archive.py` do
without the record in older files. Searches then restore it too.
"""

import collections
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, ClassVar

import attrs
import torch
from torch.optim import Optimizer

from snapshot.adapter.classes import Trainer, is_a
from snapshot.adapter.distributed import read_buckets
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.job import Job, global_rngs
from snapshot.adapter.loaders import Stage
from snapshot.adapter.loops import (
    loaded_ahead,
    read_counters,
    read_metrics,
    read_place,
    read_running_state,
    write_counters,
    write_metrics,
    write_running_state,
)
from snapshot.adapter.pace import heed_pace
from snapshot.adapter.settings import SETTINGS
from snapshot.adapter.usage import UsageError
from snapshot.errors import without_passwords
from snapshot.objects.nodes import Value, node_at
from snapshot.objects.plain import PlainValues
from snapshot.objects.shapes import MAPPINGS
from snapshot.objects.undo import plain_torch

# What these hold belongs to a terminal or to one process's clock.
BOUND_TO_PROCESS = ("ProgressBar", "Timer", "SaveConfigCallback")

# Callbacks change these as a run goes on. The rest, such as the length of the run, is for a new Trainer to say.
_PART_OF_THE_RUN = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")


def part(
    label: str, *, in_place: bool = False, in_fit: bool = False, compared: bool = True, whole: bool = False
) -> Any:
    """A field of a record. It holds a JSON literal, or the number of a node in the snapshot's graph.

    Args:
        label: How paths into it begin.
        in_place: In another process, look for its live objects by path and write into them. Otherwise it is plain
            data, which is rebuilt and handed to `restore`.
        in_fit: It is restored only by the fit that continues from the snapshot, and is None outside a fit.
        compared: `diff` looks at it.
        whole: Its tensors are copied however large they are.
    """
    metadata = {"label": label, "in_place": in_place, "in_fit": in_fit, "compared": compared, "whole": whole}
    return attrs.field(default=None, metadata=metadata)


def exported(label: str) -> Any:
    """A field that is only read, never restored. It holds what the user's own `state_dict` gave, or why that failed."""
    return attrs.field(default=None, repr=False, metadata={"label": label, "whole": True, "exported": True})


def own_state_dict(state_dict: Callable[[], object]) -> object:
    """Call the user's `state_dict`. An error is returned as text: only readers need it, so the capture goes on."""
    try:
        return state_dict()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


class _Readable:
    __slots__ = ("_values",)
    _values: Callable[[], AbstractContextManager[PlainValues]]  # the Snapshot that the record is in sets it


@attrs.frozen
class State(_Readable):
    """One kind of state. In the process that captured it, the undo log restores it without calling `restore`."""

    name: ClassVar[str]

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        """The live values, by field. The walk copies what they hold."""
        raise NotImplementedError

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        """Hand the Trainer what writing in place could not: values that were rebuilt. A field may be left out."""

    @staticmethod
    def export(job: Job) -> dict[str, object]:
        """The values of its `exported` fields. Only a Snapshot asks for them, and a Savepoint does not."""
        return {}

    def _read(self, value: Value, what: str) -> Any:
        if isinstance(value, str):
            raise UsageError(
                f"The `state_dict` of {what} failed at the capture, with {value}. Restore the snapshot instead."
            )
        with self._values() as values:
            return values.of(value)

    def parts(self) -> list[tuple[Any, Value]]:
        """The fields that are restored and compared."""
        return [(field, value) for field, value in self.fields() if "exported" not in field.metadata]

    def fields(self) -> list[tuple[Any, Value]]:
        return [(field, getattr(self, field.name)) for field in attrs.fields(type(self))]


@attrs.frozen
class RandomState(State):
    name = "random"
    generators: Value = part("random", in_place=True)

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        return {"generators": global_rngs(job.trainer)}


@attrs.frozen
class ModelState(State):
    name = "model"
    module: Value = part("model", in_place=True)
    own_state: Value = exported("model.state_dict()")

    def state_dict(self) -> dict[str, Any]:
        """What the model's `state_dict()` gave at the capture, with new tensors on the CPU."""
        if self.module is None:
            raise UsageError("This snapshot holds no model. Pass `model` to `capture`.")
        return self._read(self.own_state or self.module, "the model")

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        return {"module": job.model}

    @staticmethod
    def export(job: Job) -> dict[str, object]:
        model = job.model
        if model is None or not _customise_state_dict(list(model.modules())):
            return {}
        return {"own_state": own_state_dict(lambda: _without_aliases(model))}


def _customise_state_dict(modules: list[torch.nn.Module]) -> bool:
    """Whether any module customises its state dict. If none does, the stored parameters and buffers are enough."""
    return any(map(_overrides, set(map(type, modules)))) or any(
        module._state_dict_hooks or module._state_dict_pre_hooks or "state_dict" in vars(module) for module in modules
    )


def _overrides(cls: type[torch.nn.Module]) -> bool:
    names = "state_dict", "_save_to_state_dict", "get_extra_state"
    return (
        issubclass(cls, torch.jit.ScriptModule)
        or cls._version != 1
        or any(getattr(cls, name) is not getattr(torch.nn.Module, name) for name in names)
    )


def _without_aliases(model: torch.nn.Module) -> dict[str, Any]:
    """The state dict with the model's own tensors in place of their detached aliases, so none is stored twice."""
    state = model.state_dict()
    with plain_torch():
        own = {_memory_of(each): each for each in (*model.parameters(), *model.buffers())}
        tensors = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
        state.update({name: own.get(_memory_of(each), each) for name, each in tensors.items()})
    return state


def _memory_of(tensor: torch.Tensor) -> object:
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided or local.is_nested:
        return id(tensor)
    return local.device, local.data_ptr() or id(tensor), local.dtype, local.shape, local.stride()


@attrs.frozen
class OptimizerState(State):
    name = "optimizers"
    optimizers: Value = part("optimizers", in_place=True)
    schedulers: Value = part("schedulers", in_place=True)
    scaler: Value = part("scaler", in_place=True)
    own_states: Value = exported("optimizers.state_dicts()")

    def state_dicts(self) -> list[dict[str, Any]]:
        """What each optimizer's `state_dict()` gave at the capture, with new tensors on the CPU."""
        with self._values() as values:
            optimizers = node_at(values.nodes, self.optimizers, "list").items or []
            own: list[Value] = [None] * len(optimizers)
            if self.own_states:
                own = node_at(values.nodes, self.own_states, "list").items or []
            return [
                _packed_state_dict(values, optimizer) if given is None else self._read(given, f"optimizer {number}")
                for number, (optimizer, given) in enumerate(zip(optimizers, own, strict=True))
            ]

    @staticmethod
    def export(job: Job) -> dict[str, object]:
        own = [
            own_state_dict(each.state_dict) if _has_own_state_dict(each) else None for each in job.trainer.optimizers
        ]
        return {"own_states": own} if any(own) else {}

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        trainer = job.trainer
        return {"optimizers": trainer.optimizers, "schedulers": trainer.lr_scheduler_configs, "scaler": trainer.scaler}

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        if "optimizers" in values:
            job.trainer.strategy.optimizers = values["optimizers"]  # the setter wraps them for `self.optimizers()`
        if "schedulers" in values:
            job.trainer.strategy.lr_scheduler_configs = values["schedulers"]
            for config in values["schedulers"]:
                heed_pace(config.scheduler)


def _has_own_state_dict(optimizer: Optimizer) -> bool:
    hooks = [vars(optimizer).get(f"_optimizer_state_dict_{when}_hooks") for when in ("pre", "post")]
    return type(optimizer).state_dict is not Optimizer.state_dict or any(hooks) or "state" not in vars(optimizer)


def _packed_state_dict(values: PlainValues, optimizer: Value) -> dict[str, Any]:
    """Build a stored optimizer's state dict as torch packs it, with each parameter replaced by its number."""
    nodes = values.nodes
    numbers: dict[Value, int] = {}
    count = itertools.count()
    groups = []
    attributes = node_at(nodes, optimizer, "object").attributes
    for group in node_at(nodes, attributes["param_groups"], "list").items or ():
        settings = node_at(nodes, group, *MAPPINGS).as_dict()
        parameters = node_at(nodes, settings.pop("params"), "list").items or ()
        packed = [numbers.setdefault(each, next(count)) for each in parameters]
        groups.append({name: values.of(each) for name, each in settings.items()} | {"params": packed})
    stored = node_at(nodes, attributes["state"], *MAPPINGS).as_dict()
    state = {numbers[key] if key in numbers else values.of(key): values.of(each) for key, each in stored.items()}
    return {"state": state, "param_groups": groups}


@attrs.frozen
class CallbackState(State):
    name = "callbacks"
    callbacks: Value = part("callbacks", in_place=True)
    order: Value = part("trainer.callbacks")
    timers: Value = part("timers", in_fit=True, compared=False)

    def states(self) -> dict[str, dict[str, Any]]:
        """Each callback's attributes as plain values, under the name of its class."""
        return (self._read(self.timers, "a Timer") or {}) | self._read(self.callbacks, "a callback")

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        named = by_name(job.trainer)
        return {
            "callbacks": stored_callbacks(job.trainer),
            "order": list(named),
            "timers": {name: callback.state_dict() for name, callback in named.items() if is_a(callback, "Timer")},
        }

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        for name, callback in by_name(job.trainer).items():
            if name in (values.get("timers") or ()):
                callback.load_state_dict(values["timers"][name])
            if is_a(callback, "ModelCheckpoint") and "://" in str(callback.dirpath):
                _give_password_back(callback)


def _give_password_back(saver: Any) -> None:
    """A stored snapshot has stars for the password in the URLs of a ModelCheckpoint's files."""
    starred, own = without_passwords(saver.dirpath), saver.dirpath
    vars(saver).update({name: each.replace(starred, own) for name, each in vars(saver).items() if type(each) is str})
    saver.best_k_models = {path.replace(starred, own): score for path, score in saver.best_k_models.items()}


def by_name(trainer: Trainer) -> dict[str, Any]:
    """The callbacks by class, and by number within a class, so that another Trainer may have more or fewer."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in trainer.callbacks:
        name = type(callback).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return named


def stored_callbacks(trainer: Trainer) -> dict[str, Any]:
    """The callbacks whose attributes a stored snapshot holds, by their names there."""
    return {name: callback for name, callback in by_name(trainer).items() if not is_a(callback, *BOUND_TO_PROCESS)}


@attrs.frozen
class DataState(State):
    name = "data"
    datamodule: Value = part("datamodule", in_place=True)
    train_loaders: Value = part("trainer.train_dataloader", in_place=True, in_fit=True)
    val_loaders: Value = part("trainer.val_dataloaders", in_place=True, in_fit=True)
    batches: Value = part("data.place, loaded ahead", in_fit=True, compared=False, whole=True)
    place: Value = part("data.place", in_fit=True)
    val_place: Value = part("data.place in validation", in_fit=True)

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        if position.method != "fit":
            return {"datamodule": job.datamodule}
        batches_to_come = job.trainer.validating and not position.hook.endswith(("epoch_end", "validation_end"))
        place = read_place(job.trainer) if position.hook else None
        val_place = read_place(job.trainer, "val") if batches_to_come else None
        return {
            "datamodule": job.datamodule,
            "train_loaders": Stage(job.trainer, "train").loaders,
            "val_loaders": Stage(job.trainer, "val").loaders,
            "batches": [loaded_ahead(each) for each in (place, val_place) if each],
            "place": place,
            "val_place": val_place,
        }

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        Stage(job.trainer, "train").use(values.get("train_loaders"))
        Stage(job.trainer, "val").use(values.get("val_loaders"))


@attrs.frozen
class LoggerState(State):
    name = "loggers"
    loggers: Value = part("loggers")

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        # Asking a logger for its `version` would use one up.
        described = [
            {"class": type(logger).__name__, "version": getattr(logger, "__dict__", {}).get("_version")}
            for logger in job.trainer.loggers
        ]
        return {"loggers": described}


@attrs.frozen
class TrainerState(State):
    name = "trainer"
    settings: Value = part("trainer")
    should_stop: Value = part("trainer.should_stop")

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        settings = {name: setting.read(job.trainer) for name, setting in SETTINGS.items() if not setting.is_list}
        return {"settings": SimpleNamespace(**settings), "should_stop": bool(job.trainer.should_stop)}

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        if "settings" in values:
            for name in _PART_OF_THE_RUN:
                SETTINGS[name].write(job.trainer, getattr(values["settings"], name))
        job.trainer.should_stop = values.get("should_stop", False)


@attrs.frozen
class LoopState(State):
    name = "loops"
    current_epoch: Value = part("trainer.current_epoch")
    global_step: Value = part("trainer.global_step")
    counters: Value = part("loops")
    metrics: Value = part("metrics")
    hook: Value = part("loops.hook", in_fit=True)
    had: Value = part("loops.had", in_fit=True, compared=False)  # the callbacks and model that have run the hook
    arguments: Value = part("loops.arguments", in_fit=True, whole=True)
    running: Value = part("loops.running", in_fit=True)
    buckets: Value = part("loops.buckets", in_fit=True, compared=False)

    @staticmethod
    def capture(job: Job, position: HookPosition) -> dict[str, Any]:
        trainer = job.trainer
        values = {
            "current_epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "counters": read_counters(trainer),
            "metrics": SimpleNamespace(**read_metrics(trainer)),
        }
        if position.method != "fit" or not position.hook:
            return values | {"hook": position.hook if position.method is None and position.hook else None}
        owners = by_name(trainer) | {"model": job.model}
        called = set(map(id, position.called))
        return values | {
            "hook": position.place,
            "had": [name for name, owner in owners.items() if id(owner) in called],
            "arguments": list(position.arguments) if "_batch_" in position.hook else [],
            "running": read_running_state(trainer),
            "buckets": read_buckets(trainer),
        }

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        write_counters(job.trainer, values["counters"])
        write_metrics(job.trainer, vars(values["metrics"]))
        if values.get("running") is not None:
            write_running_state(job.trainer, values["running"])


# An object that several kinds can reach belongs to the first, and is named by its path from there.
KINDS: tuple[type[State], ...] = (
    RandomState,
    ModelState,
    OptimizerState,
    CallbackState,
    DataState,
    LoggerState,
    TrainerState,
    LoopState,
)
