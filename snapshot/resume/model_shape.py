"""Whether a model has the shape of the one in a snapshot, allowing for layers that its code builds late."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from snapshot.adapter.annotations import LightningModule
from snapshot.adapter.interpreter import attributes_changed_by
from snapshot.adapter.job import Job
from snapshot.adapter.names import module_for
from snapshot.adapter.usage import UsageError
from snapshot.errors import listing
from snapshot.objects.nodes import Node, Value, node_at
from snapshot.objects.plain import modules_in, registered

_FRAMEWORKS = ("torch", "pytorch_lightning", "lightning", "lightning_fabric", "builtins")


def check_parameters(nodes: Sequence[Node], root: Value, job: Job, stage: str, url: str) -> bool:
    """Raise for a model of another shape. Return False if only the fit's set-up can give it the right one."""
    if (model := job.model) is None or root is None:
        return True
    stored = _stored_parameters(nodes, root, model)
    live = dict(torch.nn.Module.named_parameters(model, remove_duplicate=False))
    unlike = {name: "is not in the snapshot" for name in live if name not in stored}
    for name in stored.keys() & live.keys():
        if stored[name].layout != "lazy" and not torch.nn.parameter.is_lazy(live[name]):
            shapes = list(live[name].shape), list(stored[name].shape)
            unlike |= {name: "has shape {} instead of {}".format(*shapes)} if shapes[0] != shapes[1] else {}
    absent = [name for name in stored if name not in live]
    if not unlike and not absent:
        return True
    is_overridden = module_for(model, "utilities.model_helpers").is_overridden
    sets_up = any(is_overridden(hook, model) for hook in ("setup", "configure_model"))
    late = _assigned_late([*model.modules(), *job.trainer.callbacks])
    faults = [
        f"{name} {unlike[name]}"
        for name in live
        if name in unlike and not (stage == "before" and sets_up and late.intersection(name.split(".")))
    ]
    if stage != "inside" and not sets_up:
        faults += [f"{name} is not in the model" for name in absent if late.isdisjoint(name.split("."))]
    if faults:
        raise UsageError(
            f"{type(model).__name__} has another shape than the model in the snapshot at {url}: "
            f"{listing(faults, 5)}. Build the model as it was when it was captured."
        )
    return not unlike


def _assigned_late(owners: list[Any]) -> set[str]:
    """The attributes that the user's methods, constructors apart, assign or add to."""
    classes = {base for owner in owners for base in type(owner).__mro__}
    own = (cls for cls in classes if cls.__module__.partition(".")[0] not in _FRAMEWORKS)
    methods = (
        each for cls in own for name, each in vars(cls).items() if name != "__init__" and inspect.isfunction(each)
    )
    return {name for method in methods for name in attributes_changed_by(method)}


def _stored_parameters(nodes: Sequence[Node], root: Value, model: LightningModule) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for prefix, module in modules_in(nodes, root):
        held = registered(nodes, module, "_parameters", "tensor")
        found |= {f"{prefix}{name}": nodes[item.index].detail["values"] for name, item in held.items()}
        if module.items is not None:  # a scripted module, whose tensors are stored in their order
            tensors = [node_at(nodes, item, "tensor").detail for item in module.items]
            named = zip(model.get_submodule(prefix.rstrip(".")).state_dict(), tensors, strict=False)
            found |= {prefix + name: detail["values"] for name, detail in named if detail["parameter"]}
    return found
