"""Whether a model has the shape of the one in a snapshot."""

from collections.abc import Sequence
from typing import Any

import torch

from snapshot.adapter.annotations import LightningModule
from snapshot.adapter.job import Job
from snapshot.adapter.names import module_for
from snapshot.adapter.usage import UsageError
from snapshot.errors import listing, warn
from snapshot.objects.nodes import Node, Value, node_at
from snapshot.objects.plain import modules_in, registered


def check_parameters(nodes: Sequence[Node], root: Value, job: Job, stage: str, url: str) -> bool:
    """Raise for a model of another shape. Return False if the fit's set-up is yet to run, and may mend that."""
    model = job.model
    if model is None or root is None:
        return True
    stored = _stored_parameters(nodes, root, model)
    faults = []
    for name, live in _parameters(model).items():
        if name not in stored:
            faults.append(f"{name} is not in the snapshot")
        elif stored[name].layout == "lazy" or torch.nn.parameter.is_lazy(live):
            continue
        elif list(live.shape) != list(stored[name].shape):
            faults.append(f"{name} has shape {list(live.shape)} instead of {list(stored[name].shape)}")
    if faults and not (stage == "before" and _sets_up(model)):
        raise UsageError(
            f"{type(model).__name__} has another shape than the model in the snapshot at {url}: "
            f"{listing(faults, 5)}. Build the model as it was, or start afresh with another `url`."
        )
    return not faults


def warn_of_added_layers(nodes: Sequence[Node], root: Value, job: Job, url: str) -> None:
    """Name the parameters that only the snapshot has. The run may have built them, or the script dropped them."""
    model = job.model
    if model is None or root is None or _sets_up(model):
        return
    live = _parameters(model)
    absent = [name for name in _stored_parameters(nodes, root, model) if name not in live]
    if absent:
        warn(
            f"{type(model).__name__} gets these parameters from the snapshot at {url}, as it lacks them: "
            f"{listing(absent, 5)}. That is right if the run has built them. If you have removed them, start afresh."
        )


def _parameters(model: LightningModule) -> dict[str, Any]:
    return dict(torch.nn.Module.named_parameters(model, remove_duplicate=False))


def _sets_up(model: LightningModule) -> bool:
    is_overridden = module_for(model, "utilities.model_helpers").is_overridden
    return any(is_overridden(hook, model) for hook in ("setup", "configure_model"))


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
