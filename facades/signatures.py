"""Wrappers that keep a signature, which LightningCLI and the `PL_TRAINER_*` variables go by."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from snapshot import UsageError
from snapshot.interface import did_you_mean

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class UnknownArgument(UsageError, TypeError):
    """A callback was given an argument that it lacks. It is also the TypeError that Python would raise."""


def shown_as(original: Any, function: Any, annotations: dict[str, Any]) -> Any:
    """Give `function` the documentation and the parameters of `original`, with these annotations.

    A name that `original` lacks becomes a keyword that is False by default.
    """
    signature = inspect.signature(original)
    parameters = {name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}
    for name, annotation in annotations.items():
        added = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False)
        parameters[name] = parameters.get(name, added).replace(annotation=annotation)
    functools.update_wrapper(function, original)
    function.__annotations__ = original.__annotations__ | annotations
    function.__signature__ = signature.replace(parameters=list(parameters.values()))
    return function


def arguments_checked(constructor: Constructor) -> Constructor:
    """Refuse an unknown argument with a hint, as Lightning's callbacks and its Tuner name some differently."""
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: object, *args: object, **kwargs: object) -> None:
        for name in kwargs.keys() - known:
            raise UnknownArgument(f"{type(self).__name__} has no argument `{name}`. {did_you_mean(name, known)}")
        constructor(self, *args, **kwargs)

    return cast(Constructor, checked)
