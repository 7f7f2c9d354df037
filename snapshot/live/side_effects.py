"""Keep a trial's effects in: `in_trial()`, stand-ins for loggers and trackers, and files that are put back.

The caller's snapshot undoes the stand-ins. For files, an audit hook is told of a write before it happens, so the file
can be copied aside first. Downloads and caches stay: those are written in `prepare_data` and `setup`, by a data set, or
by one of a few libraries.
"""

import argparse
import copy
import dataclasses
import enum
import functools
import inspect
import io
import itertools
import numbers
import os
import re
import shutil
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from snapshot.interface import (
    Job,
    LightningModule,
    Trainer,
    Unwalked,
    calling_hook,
    do_nothing,
    is_replaying,
    look_at,
    patch,
    patched,
    uninterrupted,
)
from snapshot.live.run_state import experiment_of
from snapshot.objects.rng import rng_family

_DATA = (Dataset, DataLoader, Sampler)
WHY_UNTRIED = "no search starts inside a trial, or in a hook that a resumed run repeats."
MEASURING_MEMORY = "memory"  # the finder in those trials that must see each failure, so that none is recovered from
_finder: ContextVar[str | None] = ContextVar("snaptune_finder", default=None)
_under_way: list[str] = []  # the finders of all threads


def in_trial() -> bool:
    """Whether a finder is running this code, for hooks whose effects no restore can take back.

    >>> def on_train_batch_end(self, *args):
    ...     if not in_trial():
    ...         print("send a message, write a file, ...")
    >>> in_trial()
    False
    """
    return running_finder() is not None


def running_finder() -> str | None:
    """The finder that runs this code. On an accelerator, backward hooks run in a thread of torch's own."""
    finder = _finder.get()
    if finder is None and _under_way and torch._C._current_graph_task_id() != -1:
        return _under_way[-1]
    return finder


@contextmanager
def searching(finder: str) -> Iterator[None]:
    token = _finder.set(finder)
    _under_way.append(finder)
    try:
        yield
    finally:
        _under_way.remove(finder)
        _finder.reset(token)


def is_trial_or_replay(trainer: Trainer) -> bool:
    """Whether this call comes from a trial, or from a hook that a resumed run goes through again."""
    return bool(_under_way and in_trial()) or is_replaying(trainer)  # hooks ask at each step, so it must be quick


def global_generators(trainer: Trainer) -> list[Any]:
    """The random generators in the global variables of the user's own modules, and the data there that has one."""
    return [each for each in _global_values(_may_draw) if look_at(trainer, each).generators]


def _may_draw(cls: type) -> bool:
    return bool(rng_family(cls)) or issubclass(cls, _DATA)


def trained_outside(model: LightningModule, optimizers: list[Any]) -> list[Any]:
    """The parameters that are trained and are not the model's, as Pyro's are, and the global modules that have them."""
    trained = (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
    strays = set(trained).difference(model.parameters())
    modules = _global_values(lambda cls: issubclass(cls, torch.nn.Module)) if strays else []
    return [*strays, *(each for each in modules if not strays.isdisjoint(each.parameters()))]


def _global_values(is_wanted: Callable[[type], bool]) -> list[Any]:
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    found = []
    for name, module in list(sys.modules.items()):
        variables = vars(module) if type(module) is types.ModuleType else {}
        if name == "__main__" or not (variables.get("__file__") or installed[0]).startswith(installed):
            found += [each for each in list(variables.values()) if is_wanted(type(each))]
    return found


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
            owner = _imported(place)
            for name in filter(pattern.fullmatch, list(getattr(owner, "__dict__", ()))):
                stack.enter_context(patched(owner, name, do_nothing if ":" in place else Nowhere(folder)))
        if "wandb" in sys.modules:  # in the real run, the logger will have started one
            stack.enter_context(patched(sys.modules["wandb"], "run", Nowhere(folder)))
        yield


def _imported(place: str) -> object:
    """The module, or the `module:class`, if it has been imported."""
    module, _, cls = place.partition(":")
    return getattr(sys.modules.get(module), cls, None) if cls else sys.modules.get(module)


_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# By event: where its arguments have the paths that change, and the folders that those are relative to.
_EVENTS = {
    "open": (slice(1), slice(0)),
    "os.truncate": (slice(1), slice(0)),
    "os.remove": (slice(1), slice(1, 2)),
    "os.rmdir": (slice(1), slice(1, 2)),
    "os.mkdir": (slice(1), slice(2, 3)),
    "os.rename": (slice(2), slice(2, 4)),
    "os.link": (slice(1, 2), slice(3, 4)),
    "os.symlink": (slice(1, 2), slice(2, 3)),
    "shutil.rmtree": (slice(1), slice(1, 2)),
}
# By module or class, the functions that write from C++ or Rust, which raises no event.
_NATIVE_WRITERS = {
    "torch._C:PyTorchFileWriter": "__init__",  # behind `torch.save`, `torch.export.save` and `torch.package`
    "torch._C:ScriptModule": "save",
    "torch._C:ScriptFunction": "save",
    "safetensors.torch": "serialize_file",
    "tokenizers:Tokenizer": "save",
}
_CACHING = (
    *("importlib.", "torch._dynamo.convert_frame.", "torch._inductor.", "torch.utils.cpp_extension.", "triton."),
    *("torch.hub.", "urllib.", "datasets.", "joblib.memory.", "matplotlib.font_manager."),
    *("huggingface_hub.file_download.", "huggingface_hub._snapshot_download.", "huggingface_hub._login."),
    *("numba.", "logging.", "torch.utils.data."),
)
_PREPARING = ("setup", "prepare_data", "configure_model", "_dataloader")
_watching = threading.local()


class WrittenFiles:
    """The files that have changed while they were `watched`, with copies below `folder` to put back."""

    def __init__(self, folder: str, job: Job) -> None:
        self._copies = (os.path.join(folder, f"written-{number}") for number in itertools.count())
        self._undo, self._seen = ExitStack(), set[tuple[str, bool]]()
        held = look_at(job.trainer, job.model, job.datamodule, job.trainer.callbacks).one_shots
        self._open: list[Any] = [each.obj for each in held if _is_own_file(each.obj)]
        self._ends: list[tuple[Any, int, int]] = []  # of the open files, as a write to one raises no event

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Watch this thread's writes for a block."""
        _listen()
        self._ends = self._ends or [_end_of(each) for each in self._open if not each.closed]
        with ExitStack() as stack:
            for place, name in _NATIVE_WRITERS.items():
                owner = _imported(place)
                if name in getattr(owner, "__dict__", ()):
                    stack.enter_context(patched(owner, name, _announced(getattr(owner, name))))
            stack.enter_context(patched(_watching, "files", self))
            yield

    def put_back(self) -> None:
        with uninterrupted(), patched(_watching, "files", None):
            self._seen.clear()
            self._undo.close()
            for end in self._ends:
                _cut_back(*end)
        if getattr(_watching, "files", None) is not self:  # whatever is written until the next watch is the user's own
            self._ends = []

    def keep_the_name(self, folder: str, new_name: str) -> None:
        self._seen.clear()  # the paths below either name are about to mean other files
        self._undo.callback(_rename_back, new_name, folder)

    def keep(self, path: str, is_appended_to: bool) -> None:
        """Note how to bring a path back to what it is now."""
        if (path, False) in self._seen or (path, is_appended_to) in self._seen:
            return
        self._seen.add((path, is_appended_to))
        if not os.path.lexists(path):
            self._undo.callback(_remove, path)
        elif os.path.islink(path):
            self._undo.callback(_link_again, os.readlink(path), path)
        elif os.path.isdir(path):
            copy = shutil.copytree(path, next(self._copies), symlinks=True)
            self._undo.callback(_move_back, copy, path)
        elif is_appended_to and os.path.isfile(path):
            self._undo.callback(_shorten, path, os.path.getsize(path))
        elif os.path.isfile(path):  # and no device or pipe
            self._undo.callback(_move_back, shutil.copy2(path, next(self._copies)), path)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # it cannot be removed, and is idle outside `watched`


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (files := getattr(_watching, "files", None)) is None:
        return
    paths, folders = (arguments[part] for part in _EVENTS[event])
    flags = arguments[2] if event == "open" else _WRITING
    if not flags & _WRITING or set(folders) - {None, -1}:
        return
    if (hook := calling_hook(not_through=_CACHING)) is None or hook.endswith(_PREPARING):
        return
    with patched(_watching, "files", None):
        if event == "os.rename" and os.path.isdir(paths[0]) and not os.path.lexists(paths[1]):
            files.keep_the_name(*map(os.path.abspath, map(os.fsdecode, paths)))
            return
        for path in (os.fsdecode(each) for each in paths if not isinstance(each, int)):
            is_no_change = event == "os.mkdir" and os.path.lexists(path)
            if not is_no_change and not (event == "open" and os.path.isdir(path)):
                where = os.path.realpath(path) if event == "open" else os.path.abspath(path)
                files.keep(where, bool(flags & os.O_APPEND))


def _announced(writer: Callable[..., Any]) -> Callable[..., Any]:
    """A native writer that raises the event for its path, which is the first string that it is given."""

    def write(*args: Any, **kwargs: Any) -> Any:
        paths = [each for each in (*args, *kwargs.values()) if isinstance(each, str | os.PathLike)]
        if paths:
            _on_event("open", (paths[0], "w", os.O_TRUNC))
        return writer(*args, **kwargs)

    return write


def _is_own_file(file: Any) -> bool:
    """Whether it is a file on disk that is open for writing, and does not stand in for the console."""
    if not isinstance(file, io.TextIOWrapper | io.BufferedWriter) or file in (sys.stdout, sys.stderr) or file.closed:
        return False
    name = getattr(file, "name", None)
    return file.writable() and isinstance(name, str | os.PathLike) and os.path.isfile(name)


def _end_of(file: Any) -> tuple[Any, int, int]:
    file.flush()
    return file, file.tell(), os.fstat(file.fileno()).st_size


def _cut_back(file: Any, position: int, size: int) -> None:
    if not file.closed:
        file.flush()
        file.truncate(size)
        file.seek(position)
    else:
        _shorten(file.name, size)


def _shorten(path: str, size: int) -> None:
    with suppress(FileNotFoundError):  # another rank has made it, and taken that back
        os.truncate(path, min(size, os.path.getsize(path)))


def _remove(path: str) -> None:
    """Remove what a trial has made. A folder stays if it has since got a download, or another process's file."""
    if not os.path.isdir(path) or os.path.islink(path):
        with suppress(FileNotFoundError):
            os.remove(path)
    else:
        with suppress(OSError):
            os.rmdir(path)


def _rename_back(new_name: str, folder: str) -> None:
    if not os.path.exists(folder):  # or the renaming has failed
        os.rename(new_name, folder)


def _link_again(target: str, path: str) -> None:
    _remove(path)
    os.symlink(target, path)


def _move_back(copy: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.isdir(copy):
        shutil.rmtree(path, ignore_errors=True)
    shutil.move(copy, path)
