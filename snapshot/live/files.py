"""Take back what the user's steps and hooks write to files, from Python or with `torch.save`.

An audit hook is told of a write before it happens, so the file can be copied aside first. Downloads and caches stay:
those are written in `prepare_data` and `setup`, by a data set, or by one of a few libraries.
"""

import functools
import io
import itertools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from snapshot.interface import Job, calling_hook, look_at, patched, uninterrupted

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
# These write from C++ or Rust, which raises no event. By module: the function, and which argument is the path.
_NATIVE_WRITERS = {"torch.serialization": ("_open_zipfile_writer", 0), "safetensors.torch": ("serialize_file", 1)}
_CACHING = (
    *("importlib.", "torch._dynamo.convert_frame.", "torch._inductor.", "torch.utils.cpp_extension.", "triton."),
    *("torch.hub.", "huggingface_hub.", "urllib.", "datasets.", "joblib.memory.", "matplotlib.font_manager."),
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
            for module, (name, number) in _NATIVE_WRITERS.items():
                if hasattr(sys.modules.get(module), name):
                    announced = functools.partial(_announce, getattr(sys.modules[module], name), number)
                    stack.enter_context(patched(sys.modules[module], name, announced))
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


def _announce(writer: Callable[..., Any], number: int, *args: Any, **kwargs: Any) -> Any:
    if len(args) > number and isinstance(args[number], str | os.PathLike):
        _on_event("open", (args[number], "w", os.O_TRUNC))
    return writer(*args, **kwargs)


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
