"""Replace an attribute or a method, and put it back. `hooks.py` lifts the patches that last for a run."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs

from snapshot.adapter.annotations import Trainer
from snapshot.objects.shapes import Transient, Unwalked

OwnPatch = TypeVar("OwnPatch", bound="MethodPatch")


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
    """Replace an attribute, only inside a block that rewinds the object, as a search does. Else use `patched`."""
    if isinstance(obj, type):
        setattr(obj, name, value)
        return
    if isinstance(value, types.FunctionType | types.MethodType) and not isinstance(obj, types.ModuleType):
        value = Local(value)
    vars(obj)[name] = value


@contextmanager
def patched(obj: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of an instance, module or class for a block. One that is replaced meanwhile is left."""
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


@attrs.define(eq=False, slots=False)
class MethodPatch(Unwalked):
    """Stands in front of a method of one object. A subclass gives `__call__`.

    No list of these is kept, as a restore may take any away or bring it back. They are found again by their class.
    """

    trainer: Trainer
    owner: object
    name: str
    _hidden: Callable[..., object] | None = attrs.field(default=None, init=False)  # the owner's own, if it had one

    @classmethod
    def on(cls: type[OwnPatch], owner: object, name: str) -> OwnPatch | None:
        """The patch of this class that is in place there, if one is."""
        found = vars(owner).get(name)
        return found if isinstance(found, cls) else None

    @classmethod
    def lift_from(cls, owner: object, name: str) -> None:
        found = cls.on(owner, name)
        if found is not None:
            found.lift()

    def put_in_place(self) -> None:
        """It replaces a patch of its own class, and hides any other."""
        self.lift_from(self.owner, self.name)
        self._hidden = vars(self.owner).get(self.name)
        vars(self.owner)[self.name] = self

    def lift(self) -> None:
        attributes = vars(self.owner)
        if attributes.get(self.name) is self:
            del attributes[self.name]
            if self._hidden is not None:
                attributes[self.name] = self._hidden

    def original(self, *args: object, **kwargs: object) -> Any:
        """Call the method that this one stands in front of."""
        method = self._hidden or functools.partial(getattr(type(self.owner), self.name), self.owner)
        return method(*args, **kwargs)
