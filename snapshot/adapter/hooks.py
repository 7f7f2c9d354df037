"""Act between the hooks of a run. Every patch that this takes is lifted as the run ends, after an exception too."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import attrs

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.moments import between_hooks
from snapshot.objects.shapes import Transient

# When: the path to an object, its method that comes next, and the hook that has just been run.
_MOMENTS = {
    "epoch": ("fit_loop", "advance", "on_train_epoch_start"),
    "fetch": ("fit_loop.epoch_loop", "advance", "on_train_batch_end"),
    "step": ("strategy", "on_train_batch_start", "on_train_batch_start"),
}
_OWNERS = operator.attrgetter(
    "strategy",
    "_signal_connector",
    "fit_loop",
    "fit_loop.epoch_loop",
    "fit_loop.epoch_loop.val_loop",
    "fit_loop.epoch_loop.automatic_optimization",
)


@attrs.define(eq=False)
class RunPatch(Transient):
    """Stands in front of a method of the Trainer, its strategy or a fit's loops, until the run ends.

    No list of them is kept, as a restore may take any away or bring it back. They are found again by their class.
    """

    trainer: Trainer
    owner: object
    name: str
    _hidden: Callable[..., object] | None = attrs.field(default=None, init=False)  # the owner's own, if it had one

    def install(self) -> None:
        if not isinstance(vars(self.trainer).get("_teardown"), _EndOfRun):
            _EndOfRun(self.trainer, self.trainer, "_teardown").put_in_place()
        self.put_in_place()

    def lift(self) -> None:
        attributes = vars(self.owner)
        if attributes.get(self.name) is self:
            del attributes[self.name]
            if self._hidden is not None:
                attributes[self.name] = self._hidden

    def original(self, *args: object, **kwargs: object) -> Any:
        method = self._hidden or functools.partial(getattr(type(self.owner), self.name), self.owner)
        return method(*args, **kwargs)

    def put_in_place(self) -> None:
        if type(earlier := vars(self.owner).get(self.name)) is type(self):
            earlier.lift()
        self._hidden, vars(self.owner)[self.name] = vars(self.owner).get(self.name), self


class _EndOfRun(RunPatch):
    """Lightning calls `_teardown` after the last hook of the loop, and after an exception."""

    def __call__(self) -> None:
        for owner in (self.trainer, *_OWNERS(self.trainer)):
            while patch := _a_patch_on(owner):  # lifting one may uncover another
                patch.lift()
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
    path, method, hook = _MOMENTS[when]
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
