"""Lightning Flash's finetuning strategies: what is frozen, and when each part thaws."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from snapshot import UsageError
from snapshot.interface import (
    LightningModule,
    Trainer,
    before_next,
    is_a,
    is_whole,
    listing,
    module_for,
    patched,
    rewrap,
    warn,
)
from snapshot.live.groups import add_group, add_like_the_scripts, held_by
from snapshot.live.rates import follow_new_groups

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
    """Check a strategy and turn it into a record. Lists will do for tuples, as a YAML file has no others."""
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
    inside = set(map(id, model.modules()))
    modules = []
    for each in _asked_for(model, given) or [None]:
        module = each
        with suppress(AttributeError):  # it is refused below
            module = model.get_submodule(each) if isinstance(each, str) else each
        if not isinstance(module, torch.nn.Module) or inside.isdisjoint(map(id, module.modules())):
            what = repr(each) if isinstance(each, str) else f"a {type(each).__name__}"
            raise UsageError(
                f"Finetuning needs modules of {type(model).__name__} to freeze, and got "
                f"{'nothing' if each is None else what}. Pass `modules=` (the modules or their names), define "
                "`modules_to_freeze()`, or give the model a `backbone`."
            )
        modules.append(module)
    return modules


def _asked_for(model: LightningModule, given: Any) -> list[Any]:
    """What the user or the model asks to freeze: modules, or their names."""
    if given is None:
        hook = getattr(model, "modules_to_freeze", None)
        given = hook() if callable(hook) else getattr(model, "backbone", None)
    elif callable(given) and not isinstance(given, torch.nn.Module):
        given = given(model)
    is_one = isinstance(given, str | torch.nn.Module) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def freeze_backbone(trainer: Trainer, given: Any, train_bn: bool) -> None:
    """Freeze it now, as Lightning's callbacks do, or else once the model's set-up has built or replaced it."""
    model, base = trainer.lightning_module, module_for(trainer, "callbacks").BaseFinetuning
    early = torch.nn.ModuleList()
    with suppress(UsageError, AttributeError):  # it is raised again below, unless the backbone is there by then
        early.extend(modules_to_freeze(model, given))
    base.freeze(early, train_bn)
    frozen = set(early.parameters())

    def freeze_the_new() -> None:
        new = [each for each in modules_to_freeze(model, given) if frozen.isdisjoint(each.parameters())]
        base.freeze(new, train_bn)

    before_next(trainer, trainer.strategy, "setup", freeze_the_new)


def unfreeze(trainer: Trainer, modules: list[torch.nn.Module], thaw: Thaw) -> None:
    """Thaw some layers. Parameters that no optimizer holds yet join the one that they belong to, as new groups."""
    base = module_for(trainer, "callbacks").BaseFinetuning
    layers = base.flatten_modules(modules)[thaw.start : thaw.end]
    with finetuning_mended(trainer):
        base.make_trainable(layers)
        held = set[int]().union(*map(held_by, trainer.optimizers))
        loose = [each for each in base.filter_params(layers) if id(each) not in held]
    names = {id(each): name for name, each in trainer.lightning_module.named_parameters()}
    if own := {names[id(each)]: each for each in loose if id(each) in names}:
        add_like_the_scripts(trainer, own)


def unfreezes_of(callback: Any) -> list[Thaw]:
    """Those that a finetuning callback is known to plan."""
    callback = getattr(callback, "_wrapped", None) or callback
    if is_a(callback, "BackboneFinetuning"):
        return [Thaw(callback.unfreeze_backbone_at_epoch)]
    return list(callback._freezing.thaws) if isinstance(getattr(callback, "_freezing", None), Freezing) else []


@contextmanager
def finetuning_mended(trainer: Trainer, *, train_bn: bool = True) -> Iterator[None]:
    """Mend three faults of Lightning's finetuning callbacks for a block.

    BaseFinetuning leaves out of a new group any parameter that equals one in the optimizer, as fresh LayerNorms do, and
    fails on an integer parameter. BackboneFinetuning freezes with `train_bn=True`, whatever it was given.
    """
    base = module_for(trainer, "callbacks").BaseFinetuning
    own_freeze = base.freeze

    def filter_on_optimizer(optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
        held = held_by(optimizer)
        return list({id(parameter): parameter for parameter in params if id(parameter) not in held}.values())

    def make_trainable(modules: object) -> None:
        for module in base.flatten_modules(modules):
            if isinstance(module, _BatchNorm):
                module.track_running_stats = True
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()

    mended: dict[str, Any] = {"filter_on_optimizer": filter_on_optimizer, "make_trainable": make_trainable}
    if not train_bn:
        mended["freeze"] = lambda modules, train_bn=False: own_freeze(modules, False)
    with ExitStack() as stack:
        for name, function in mended.items():
            stack.enter_context(patched(base, name, staticmethod(function)))
        yield


def layout_of(trainer: Trainer) -> dict[str, Any]:
    """The trainable parameters and the optimizers' groups, by name, as plain data."""
    model = trainer.lightning_module
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    tracking = {name: each.track_running_stats for name, each in model.named_modules() if isinstance(each, _BatchNorm)}

    def names_in(group: dict[str, Any]) -> list[str | None]:
        return [names.get(id(parameter)) for parameter in group["params"]]

    groups = [list(map(names_in, optimizer.param_groups)) for optimizer in trainer.optimizers]
    return {"trainable": trainable, "tracking": tracking, "groups": groups}


def follow_layout(trainer: Trainer, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Tell the schedulers of new groups, and DDP of other trainable parameters."""
    if now["groups"] != before.get("groups"):
        follow_new_groups(trainer)
    if now["trainable"] != before.get("trainable"):
        rewrap(trainer)
    thawed = set(now["trainable"]).difference(before.get("trainable", now["trainable"]))
    if thawed and all(thawed.isdisjoint(group) for groups in now["groups"] for group in groups):
        warn(
            f"Your code has unfrozen {listing(sorted(thawed), 4)}, which no optimizer holds, so they will not train. "
            "Give them to the optimizer in `configure_optimizers`, or with `add_param_group` as you unfreeze them."
        )


def thaw_as_in(trainer: Trainer, layout: dict[str, Any]) -> None:
    """Thaw the model as a checkpoint had it, so that its optimizer state fits. `setup` has frozen it again."""
    model = trainer.lightning_module
    parameters, trainable = dict(model.named_parameters()), set(layout["trainable"])
    for name, parameter in parameters.items():
        parameter.requires_grad = name in trainable
    for name, is_tracking in layout["tracking"].items():
        model.get_submodule(name).track_running_stats = is_tracking
    for optimizer, groups in zip(trainer.optimizers, layout["groups"], strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            add_group(optimizer, {name: parameters[name] for name in names}, {})
    follow_new_groups(trainer)
    rewrap(trainer)
