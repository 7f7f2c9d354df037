"""Whether a model has the shape of the one in a snapshot, allowing for layers that its code builds late."""

import dis
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from snapshot._lightning.names import module_for
from snapshot.errors import UsageError, listing
from snapshot.graph.nodes import Node, Ref, Value, node_at
from snapshot.job import Job

_ADDERS = ("append", "extend", "insert", "update", "add_module")
_FRAMEWORKS = ("torch", "pytorch_lightning", "lightning", "lightning_fabric", "builtins")


def check_parameters(nodes: Sequence[Node], root: Value, job: Job, stage: str, url: str) -> bool:
    """Raise for a model of another shape. Return False if only the fit's set-up can give it the right one."""
    model = job.model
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
    """The attributes that the user's methods, constructors apart, assign or add to.

    Nothing else tells a layer that is yet to be built from one that the model will never have.
    """
    classes = {base for owner in owners for base in type(owner).__mro__}
    names = set()
    for cls in (cls for cls in classes if cls.__module__.partition(".")[0] not in _FRAMEWORKS):
        for name, method in vars(cls).items():
            if name != "__init__" and inspect.isfunction(method):
                for this, following in itertools.pairwise(dis.get_instructions(inspect.unwrap(method))):
                    if this.opname == "STORE_ATTR" or (this.opname == "LOAD_ATTR" and following.argval in _ADDERS):
                        names.add(this.argval)
    return names


def _stored_parameters(nodes: Sequence[Node], root: Value, model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    queue: list[tuple[str, Value, frozenset[Value]]] = [("", root, frozenset())]
    for prefix, value, above in queue:
        module = node_at(nodes, value, "object")
        for registry in ("_parameters", "_modules"):
            table = module.attributes.get(registry)
            node = nodes[table.index] if isinstance(table, Ref) else Node("dict", "")
            for name, item in zip(node.keys or (), node.items or (), strict=False):
                if not isinstance(item, Ref) or item in above or len(queue) > 16 * len(nodes):
                    continue
                if nodes[item.index].kind == "tensor":
                    found[f"{prefix}{name}"] = nodes[item.index].detail["values"]
                elif nodes[item.index].kind == "object":
                    queue.append((f"{prefix}{name}.", item, above | {value}))
        if module.items is not None:  # a scripted module, whose tensors are stored in their order
            tensors = [node_at(nodes, item, "tensor").detail for item in module.items]
            named = zip(model.get_submodule(prefix.rstrip(".")).state_dict(), tensors, strict=False)
            found |= {prefix + name: detail["values"] for name, detail in named if detail["parameter"]}
    return found
