"""Replace an attribute for the length of a block. `hooks.py` has the patches that last for a run."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from snapshot.objects.shapes import Transient


def do_nothing(*args: object, **kwargs: object) -> None:
    pass


class Local(Transient):
    """A function that could not be pickled, and that a loader's worker has no use for."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)  # Lightning reads a hook's `__wrapped__` and `__code__`


def patch(obj: object, name: str, value: object) -> None:
    """Only inside a block that rewinds the object as it ends, as a search does. Elsewhere, use `patched`."""
    if isinstance(obj, type):
        setattr(obj, name, value)
        return
    if isinstance(value, types.FunctionType | types.MethodType) and not isinstance(obj, types.ModuleType):
        value = Local(value)
    vars(obj)[name] = value


@contextmanager
def patched(obj: object, name: str, value: object) -> Iterator[None]:
    """Of an instance, a module, or a class that has the attribute. One that has been replaced since is left."""
    was_there, before = name in vars(obj), vars(obj).get(name)
    patch(obj, name, value)
    in_place = vars(obj)[name]
    try:
        yield
    finally:
        if name not in vars(obj) or vars(obj)[name] is not in_place:
            pass
        elif isinstance(obj, type):
            setattr(obj, name, before)
        elif was_there:
            vars(obj)[name] = before
        else:
            del vars(obj)[name]
