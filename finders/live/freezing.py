"""Lightning Flash's finetuning strategies: what is frozen, and when each part thaws."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from finders.live.schedules import follow_new_groups
from snapshot import UsageError
from snapshot.adapter import LightningModule, Trainer, is_whole, module_for, rewrap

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


def modules_to_freeze(model: LightningModule, given: Any) -> list[torch.nn.Module]:
    if given is None and callable(own := getattr(model, "modules_to_freeze", None)):
        given = own()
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


def freeze(trainer: Trainer, modules: list[torch.nn.Module], train_bn: bool) -> None:
    module_for(trainer, "callbacks").BaseFinetuning.freeze(modules, train_bn=train_bn)


def unfreeze(trainer: Trainer, modules: list[torch.nn.Module], thaw: Thaw) -> None:
    base = module_for(trainer, "callbacks").BaseFinetuning
    with parameters_compared_by_identity(trainer):
        base.unfreeze_and_add_param_group(base.flatten_modules(modules)[thaw.start : thaw.end], trainer.optimizers[0])


@contextmanager
def parameters_compared_by_identity(trainer: Trainer) -> Iterator[None]:
    """Lightning leaves out of a new group any parameter that equals one in the optimizer, as fresh LayerNorms do."""

    def not_yet_in(optimizer: Optimizer, params: Iterable[Any]) -> list[Any]:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return list({id(parameter): parameter for parameter in params if id(parameter) not in held}.values())

    base_finetuning = module_for(trainer, "callbacks").BaseFinetuning
    original = vars(base_finetuning)["filter_on_optimizer"]
    base_finetuning.filter_on_optimizer = staticmethod(not_yet_in)
    try:
        yield
    finally:
        base_finetuning.filter_on_optimizer = original


def layout_of(trainer: Trainer) -> dict[str, Any]:
    """The trainable parameters and the optimizers' groups, by name, as plain data."""
    model = trainer.lightning_module
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    norms = ((name, module) for name, module in model.named_modules() if isinstance(module, _BatchNorm))
    return {
        "trainable": [name for name, parameter in model.named_parameters() if parameter.requires_grad],
        "tracking": {name: module.track_running_stats for name, module in norms},
        "groups": [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ],
    }


def thaw_as_in(trainer: Trainer, layout: dict[str, Any]) -> None:
    """`setup` has frozen the model again. Thaw it as it was, so that the checkpoint's optimizer state fits."""
    model = trainer.lightning_module
    parameters, trainable = dict(model.named_parameters()), set(layout["trainable"])
    for name, parameter in parameters.items():
        parameter.requires_grad = name in trainable
    for name, is_tracking in layout["tracking"].items():
        model.get_submodule(name).track_running_stats = is_tracking
    for optimizer, groups in zip(trainer.optimizers, layout["groups"], strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [parameters[name] for name in names]})
    follow_new_groups(trainer)
    rewrap(trainer)
