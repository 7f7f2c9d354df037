"""Change one method of one object for a while, by putting an instance attribute in front of it."""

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


def patch(obj: object, name: str, value: object) -> Callable[[], None]:
    """Set the attribute, and return the function that takes it away again."""
    if isinstance(value, types.FunctionType | types.MethodType) and not isinstance(obj, types.ModuleType):
        value = Local(value)
    was_there, before = name in vars(obj), vars(obj).get(name)
    vars(obj)[name] = value

    def lift() -> None:
        # Naming itself here would make a cycle, which keeps the object, and an optimizer's state with it.
        if name not in vars(obj) or vars(obj)[name] is not value:
            return
        if was_there:
            vars(obj)[name] = before
        else:
            del vars(obj)[name]

    return lift


@contextmanager
def patched(obj: object, name: str, value: object) -> Iterator[None]:
    lift = patch(obj, name, value)
    try:
        yield
    finally:
        lift()


def next_call(
    obj: object, name: str, *, before: Callable[[], Any] = do_nothing, after: Callable[[], Any] = do_nothing
) -> Callable[[], None]:
    """Run something around the next call of a method, once."""
    original = getattr(obj, name)

    def once(*args: object, **kwargs: object) -> Any:
        lift()
        before()
        result = original(*args, **kwargs)
        after()
        return result

    lift = patch(obj, name, once)
    return lift
