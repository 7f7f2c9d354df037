"""LightningCLI and the `PL_TRAINER_*` variables go by signatures, which a wrapper's `**kwargs` would hide."""

import functools
import inspect
from typing import Any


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
