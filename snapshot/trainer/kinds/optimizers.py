"""Optimizers, their schedulers and the gradient scaler."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
from torch.optim import Optimizer

from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.adapter.pace import heed_pace
from snapshot.objects.nodes import Node, Value, node_at
from snapshot.objects.plain import PlainValues
from snapshot.objects.shapes import MAPPINGS
from snapshot.trainer.kinds.state import State, exported, own_state_dict, part


@attrs.frozen
class OptimizerState(State):
    name = "optimizers"
    optimizers: Value = part("optimizers", in_place=True)
    schedulers: Value = part("schedulers", in_place=True)
    scaler: Value = part("scaler", in_place=True)
    own_states: Value = exported("optimizers.state_dicts()")

    def state_dicts(self) -> list[dict[str, Any]]:
        """What each optimizer's `state_dict()` gave at the capture, with new tensors on the CPU."""
        with self._values() as values:
            optimizers = node_at(values.nodes, self.optimizers, "list").items or []
            own: list[Value] = [None] * len(optimizers)
            if self.own_states:
                own = node_at(values.nodes, self.own_states, "list").items or []
            return [
                _state_dict(values, optimizer) if given is None else self._read(given, f"optimizer {number}")
                for number, (optimizer, given) in enumerate(zip(optimizers, own, strict=True))
            ]

    @staticmethod
    def export(job: Job) -> dict[str, object]:
        own = [
            own_state_dict(each.state_dict) if _has_own_state_dict(each) else None for each in job.trainer.optimizers
        ]
        return {"own_states": own} if any(own) else {}

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        trainer = job.trainer
        return {"optimizers": trainer.optimizers, "schedulers": trainer.lr_scheduler_configs, "scaler": trainer.scaler}

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        if "optimizers" in values:
            job.trainer.strategy.optimizers = values["optimizers"]  # the setter wraps them for `self.optimizers()`
        if "schedulers" in values:
            job.trainer.strategy.lr_scheduler_configs = values["schedulers"]
            for config in values["schedulers"]:
                heed_pace(config.scheduler)


def _has_own_state_dict(optimizer: Optimizer) -> bool:
    hooks = [vars(optimizer).get(f"_optimizer_state_dict_{when}_hooks") for when in ("pre", "post")]
    return type(optimizer).state_dict is not Optimizer.state_dict or any(hooks) or "state" not in vars(optimizer)


def _state_dict(values: PlainValues, optimizer: Value) -> dict[str, Any]:
    """Build a stored optimizer's state dict as torch packs it, with each parameter replaced by its number."""
    nodes = values.nodes
    numbers: dict[Value, int] = {}
    count = itertools.count()
    groups = []
    attributes = node_at(nodes, optimizer, "object").attributes
    for group in node_at(nodes, attributes["param_groups"], "list").items or ():
        settings = _pairs(nodes, group)
        parameters = node_at(nodes, settings.pop("params"), "list").items or ()
        packed = [numbers.setdefault(each, next(count)) for each in parameters]
        groups.append({name: values.of(each) for name, each in settings.items()} | {"params": packed})
    state = {
        numbers[key] if key in numbers else values.of(key): values.of(each)
        for key, each in _pairs(nodes, attributes["state"]).items()
    }
    return {"state": state, "param_groups": groups}


def _pairs(nodes: Sequence[Node], mapping: Value) -> dict[Value, Value]:
    node = node_at(nodes, mapping, *MAPPINGS)
    return dict(zip(node.keys or (), node.items or (), strict=True))
