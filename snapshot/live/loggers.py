"""Stand-ins for loggers and trackers, for code that runs and must report nothing. The caller's snapshot undoes them."""

import argparse
import copy
import dataclasses
import enum
import inspect
import numbers
import re
import sys
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from snapshot.interface import Job, LightningModule, Unwalked, do_nothing, patch, patched
from snapshot.live.run_state import experiment_of

_PLACE = re.compile("dir|path|folder|file")  # a trial must not write there


_TEXT = re.compile("(dir|path|folder|name|id|url)$")  # of an experiment: names that hold a string


_TRACKERS = ("wandb.", "comet_ml.", "neptune.", "mlflow.", "clearml.", "aim.")


# By module or class, the functions with which a script reports to a tracker by itself.
_REPORTS = {
    "wandb": re.compile("log.*(?<!login)(?<!logger)|save|alert|watch|define_metric|summary|init|finish"),
    "wandb.sdk.wandb_run:Run": re.compile("log.*|save|alert|watch|define_metric|finish"),
    "wandb.sdk.wandb_summary:SummaryDict": re.compile("__setitem__|update"),
    "mlflow": re.compile("log_.*|set_tags?"),
    "optuna.trial:Trial": re.compile("report|should_prune|set_user_attr"),
    "ray.train": re.compile("report"),
    "ray.tune": re.compile("report"),
}


class Nowhere(Unwalked):
    """Takes any call, attribute, item or `with`, and does nothing with it. As a path, it is a scratch folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __fspath__(self) -> str:
        return self._folder

    __str__ = __fspath__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Text(self._folder) if _TEXT.search(name) else self

    def __call__(self, *args: object, **kwargs: object) -> "Nowhere":
        return self

    __getitem__ = __enter__ = __call__
    __setitem__ = __exit__ = do_nothing

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _Text(str):
    """A string that can also be called, as a name such as `get_logdir` may be that of a method."""

    def __call__(self, *args: object, **kwargs: object) -> "_Text":
        return self


class StandInLogger(Nowhere):
    """Passes for a logger of the user's class, with its plain settings. Its folders are one that the search removes."""

    def __init__(self, logger: Any, folder: str) -> None:
        super().__init__(folder)
        self._class, self._own = type(logger), dict(getattr(logger, "__dict__", {}))
        self.name, self.version = "trial", 0
        self.log_dir = self.save_dir = self.root_dir = folder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._class

    def __getattr__(self, name: str) -> Any:
        own = vars(self).get("_own", {})
        value = own.get(name, inspect.getattr_static(vars(self).get("_class"), name, self))
        if value is self and name != "experiment":
            raise AttributeError(name)  # so that `hasattr` picks the same branch as in the real run
        if isinstance(value, property) and value.fget and not _is_lightnings(value.fget) and name != "experiment":
            with suppress(Exception):  # it reads this stand-in's settings, which may not be enough for it
                return value.fget(self)
        if _is_setting(value) and not _PLACE.search(name) and not (value is None and name.startswith("_")):
            return vars(self).setdefault(name, copy.deepcopy(value))
        return _Text(self._folder) if isinstance(value, str) else getattr(Nowhere(self._folder), name)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return Nowhere, (self._folder,)


def _is_lightnings(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("lightning", "pytorch_lightning"))


def _is_setting(value: object, depth: int = 4) -> bool:
    if isinstance(value, dict | argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(value):
        value = list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values())
    if isinstance(value, list | tuple | set | frozenset):
        return depth > 0 and len(value) <= 1000 and all(_is_setting(each, depth - 1) for each in value)
    return value is None or isinstance(value, numbers.Number | str | enum.Enum)


def silence_loggers(job: Job, folder: str) -> None:
    trainer = job.trainer
    stand_ins: dict[int, Any] = {}
    for logger in trainer.loggers:
        stand_ins[id(logger)] = logger if type(logger) is StandInLogger else StandInLogger(logger, folder)
        if type(logger) is not StandInLogger and experiment_of(logger) is not None:
            stand_ins[id(experiment_of(logger))] = Nowhere(folder)
    trainer.loggers[:] = [stand_ins[id(logger)] for logger in trainer.loggers]
    for owner in (job.model, job.datamodule, *trainer.callbacks):
        attributes = getattr(owner, "__dict__", {})
        attributes.update({name: stand_ins[id(value)] for name, value in attributes.items() if id(value) in stand_ins})
    patch(trainer, "save_checkpoint", do_nothing)
    silence_trackers(trainer.lightning_module)


def silence_trackers(model: LightningModule) -> None:
    """Take off the hooks with which a tracker logs by itself, as after `WandbLogger.watch`."""
    tables = [
        getattr(module, f"_{when}_hooks")
        for module in model.modules()
        for when in ("forward", "forward_pre", "backward")
    ]
    for table in filter(None, (*tables, *(parameter._backward_hooks for parameter in model.parameters()))):
        for key, hook in list(table.items()):
            if f"{getattr(hook, '__module__', '')}.".startswith(_TRACKERS):
                del table[key]


@contextmanager
def trackers_muted(folder: str) -> Iterator[None]:
    """Have a block's own calls to trackers, such as `wandb.log`, do nothing. Only those that are imported can be."""
    with ExitStack() as stack:
        for place, pattern in _REPORTS.items():
            module, _, cls = place.partition(":")
            owner = getattr(sys.modules.get(module), cls, None) if cls else sys.modules.get(module)
            for name in filter(pattern.fullmatch, list(getattr(owner, "__dict__", ()))):
                stack.enter_context(patched(owner, name, do_nothing if cls else Nowhere(folder)))
        if "wandb" in sys.modules:  # in the real run, the logger will have started one
            stack.enter_context(patched(sys.modules["wandb"], "run", Nowhere(folder)))
        yield
