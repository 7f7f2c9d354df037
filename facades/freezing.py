"""Lightning Flash's finetuning strategies: what is frozen, and when each part thaws."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from snapshot import UsageError
from snapshot.errors import is_whole

_FORMS = "'no_freeze', 'freeze', ('freeze_unfreeze', epoch), ('unfreeze_milestones', ((first, second), layers))"


@attrs.frozen
class Thaw:
    """From `epoch` on, the frozen layers from `start` to `end` train. Both count from the last layer."""

    epoch: int
    start: int | None = None
    end: int | None = None


@attrs.frozen
class Freezing:
    freezes: bool
    thaws: tuple[Thaw, ...] = ()


def parse_strategy(strategy: Any) -> Freezing:
    """Lists will do for tuples, as a YAML file has no others."""
    match strategy:
        case "no_freeze" | "freeze":
            return Freezing(strategy == "freeze")
        case ["freeze_unfreeze", epoch] if is_whole(epoch):
            return Freezing(True, (Thaw(int(epoch)),))
        case ["unfreeze_milestones", [[first, second], layers]] if all(map(is_whole, (first, second, layers))):
            if first <= second and layers:
                return Freezing(True, (Thaw(int(first), start=-int(layers)), Thaw(int(second), end=-int(layers))))
    raise UsageError(
        f"strategy={strategy!r} cannot be used. Give one of {_FORMS}, with epochs in order and at least one layer, "
        "or a BaseFinetuning callback."
    )


def modules_to_freeze(model: Any, given: Any) -> list[torch.nn.Module]:
    if given is None and callable(getattr(model, "modules_to_freeze", None)):
        given = model.modules_to_freeze()
    elif given is None:
        given = getattr(model, "backbone", None)
    elif callable(given) and not isinstance(given, torch.nn.Module):
        given = given(model)
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str | torch.nn.Module) else [given]
    inside = {id(module): name for name, module in model.named_modules()}
    named = dict(model.named_modules(remove_duplicate=False))
    modules: list[Any] = [named.get(each) if isinstance(each, str) else each for each in found]
    for each, module in zip(found or [None], modules or [None], strict=True):
        if not isinstance(module, torch.nn.Module) or not any(id(part) in inside for part in module.modules()):
            what = "nothing" if each is None else repr(each) if isinstance(each, str) else f"a {type(each).__name__}"
            raise UsageError(
                f"Finetuning needs modules of {type(model).__name__} to freeze, and got {what}. Pass `modules=` (the "
                "modules or their names), define `modules_to_freeze()`, or give the model a `backbone`."
            )
    return modules


@contextmanager
def parameters_compared_by_identity(base_finetuning: Any) -> Iterator[None]:
    """Lightning leaves out of a new group any parameter that equals one in the optimizer, as fresh LayerNorms do."""

    def not_yet_in(optimizer: Any, params: Iterable[Any]) -> list[Any]:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return list({id(parameter): parameter for parameter in params if id(parameter) not in held}.values())

    original = vars(base_finetuning)["filter_on_optimizer"]
    base_finetuning.filter_on_optimizer = staticmethod(not_yet_in)
    try:
        yield
    finally:
        base_finetuning.filter_on_optimizer = original
