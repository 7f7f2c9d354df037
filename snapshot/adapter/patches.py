"""Replace an attribute or a method for a block or for a run, and put it back, after an exception too."""

import functools
import operator
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs

from snapshot.adapter.classes import Trainer
from snapshot.adapter.hooks import between_hooks
from snapshot.objects.shapes import Transient, Unwalked

OwnPatch = TypeVar("OwnPatch", bound="MethodPatch")

# When: the path to an object, its method that comes next, and the hook that has just been run.
_BETWEEN_HOOKS = {
    "epoch": ("fit_loop", "advance", "on_train_epoch_start"),
    "fetch": ("fit_loop.epoch_loop", "advance", "on_train_batch_end"),
    "step": ("strategy", "on_train_batch_start", "on_train_batch_start"),
}
_OWNERS = operator.attrgetter(
    "strategy",
    "_signal_connector",
    "_checkpoint_connector",
    "fit_loop",
    "fit_loop.epoch_loop",
    "fit_loop.epoch_loop.val_loop",
    "fit_loop.epoch_loop.automatic_optimization",
)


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


class RunPatch(MethodPatch, Transient):
    """A patch on the Trainer, its strategy or a fit's loops, which is lifted as the run ends."""

    def install(self) -> None:
        _end_with_the_run(self.trainer)
        self.put_in_place()


class _EndOfRun(RunPatch):
    """Lightning calls `_teardown` after the last hook of the loop, and after an exception."""

    def __call__(self) -> None:
        for owner in (self.trainer, *_OWNERS(self.trainer)):
            while patch := _a_patch_on(owner):  # lifting one may uncover another
                patch.lift()
        if self.trainer.state.fn == "fit" and not self.trainer.interrupted:  # another attempt needs it again
            NextFitsOptimizers.lift_from(self.trainer.strategy, "setup_optimizers")
        self.original()


def _a_patch_on(owner: object) -> RunPatch | None:
    return next((each for each in vars(owner).values() if isinstance(each, RunPatch) and each.owner is owner), None)


@attrs.define(eq=False)
class _Before(RunPatch):
    action: Callable[[], object]
    hook: str | None  # the action counts as coming after this one
    once: bool

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.once:
            self.lift()
        if self.hook is None:
            self.action()
        else:
            between_hooks(self.trainer, self.hook, self.action)
        return self.original(*args, **kwargs)


def before_every(trainer: Trainer, when: str, action: Callable[[Any], None]) -> None:
    """Call `action(trainer)` after all hooks, so that the order of the callbacks does not matter."""
    path, method, hook = _BETWEEN_HOOKS[when]
    owner = operator.attrgetter(path)(trainer)
    _Before(trainer, owner, method, functools.partial(action, trainer), hook, once=False).install()


def before_next(trainer: Trainer, owner: object, method: str, action: Callable[[], object]) -> None:
    _Before(trainer, owner, method, action, None, once=True).install()


def before_training(trainer: Trainer, action: Callable[[Any], None]) -> None:
    """Call `action(trainer)` once, when a checkpoint has been loaded in full and no batch has run."""
    _Before(
        trainer, trainer, "_run_sanity_check", functools.partial(action, trainer), "on_fit_start", once=True
    ).install()


def before_signal_handlers(trainer: Trainer, action: Callable[[], object]) -> None:
    """Call `action()` once, before Lightning looks at the handlers that there are, and adds its own."""
    before_next(trainer, trainer._signal_connector, "register_signal_handlers", action)


def before_checkpoint_loads(trainer: Trainer, modules: Callable[[], object], optimizers: Callable[[], object]) -> None:
    """Call each once, where a checkpoint would be loaded into those: after `setup`, and after `on_fit_start`."""
    before_next(trainer, trainer._checkpoint_connector, "_restore_modules_and_callbacks", modules)
    before_next(trainer, trainer._checkpoint_connector, "restore_training_state", optimizers)


class NextRun(MethodPatch):
    """A patch that waits for the Trainer's next run, and stands in for it. A Trainer has at most one."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, trainer, "_run")

    @staticmethod
    def of(trainer: Trainer) -> "NextRun | None":
        return NextRun.on(trainer, "_run")

    def put_in_place(self) -> None:
        NextRun.lift_from(self.owner, self.name)
        super().put_in_place()


class NextFitsOptimizers(MethodPatch):
    """Calls `action(trainer)` on the optimizers that the Trainer's next fit of this model builds, until that ends."""

    def __init__(self, trainer: Trainer, model: object, action: Callable[[Trainer], object]) -> None:
        super().__init__(trainer, trainer.strategy, "setup_optimizers")
        self._model, self._action = model, action

    def __call__(self, trainer: Trainer) -> None:
        self.original(trainer)
        if trainer.lightning_module is self._model:
            self._action(trainer)
            _end_with_the_run(trainer)


def _end_with_the_run(trainer: Trainer) -> None:
    if _EndOfRun.on(trainer, "_teardown") is None:
        _EndOfRun(trainer, trainer, "_teardown").put_in_place()
