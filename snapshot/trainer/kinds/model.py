"""The model: everything that can be reached from it."""

from typing import Any

import attrs
import torch

from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.adapter.usage import UsageError
from snapshot.objects.nodes import Value
from snapshot.objects.undo import plain_torch
from snapshot.trainer.kinds.state import State, exported, own_state_dict, part


@attrs.frozen
class ModelState(State):
    name = "model"
    module: Value = part("model", in_place=True)
    own_state: Value = exported("model.state_dict()")

    def state_dict(self) -> dict[str, Any]:
        """What the model's `state_dict()` gave at the capture, with new tensors on the CPU."""
        if self.module is None:
            raise UsageError("This snapshot holds no model. Pass `model` to `capture`.")
        return self._read(self.own_state or self.module, "the model")

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        return {"module": job.model}

    @staticmethod
    def export(job: Job) -> dict[str, object]:
        model = job.model
        if model is None or not _has_own_state_dict(list(model.modules())):
            return {}
        return {"own_state": own_state_dict(lambda: _without_aliases(model))}


def _has_own_state_dict(modules: list[torch.nn.Module]) -> bool:
    """Whether any module customises its state dict. If none does, the stored parameters and buffers are enough."""
    return any(map(_overrides, set(map(type, modules)))) or any(
        module._state_dict_hooks or module._state_dict_pre_hooks or "state_dict" in vars(module) for module in modules
    )


def _overrides(cls: type[torch.nn.Module]) -> bool:
    names = "state_dict", "_save_to_state_dict", "get_extra_state"
    return (
        issubclass(cls, torch.jit.ScriptModule)
        or cls._version != 1
        or any(getattr(cls, name) is not getattr(torch.nn.Module, name) for name in names)
    )


def _without_aliases(model: torch.nn.Module) -> dict[str, Any]:
    """The state dict with the model's own tensors in place of their detached aliases, so none is stored twice."""
    state = model.state_dict()
    with plain_torch():
        own = {_memory_of(each): each for each in (*model.parameters(), *model.buffers())}
        tensors = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
        state.update({name: own.get(_memory_of(each), each) for name, each in tensors.items()})
    return state


def _memory_of(tensor: torch.Tensor) -> object:
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided or local.is_nested:
        return id(tensor)
    return local.device, local.data_ptr() or id(tensor), local.dtype, local.shape, local.stride()
