"""Which strategies work, and what DDP keeps out of the undo log's reach."""

from typing import TYPE_CHECKING, Any, cast

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snapshot.adapter.annotations import LightningModule, Trainer
from snapshot.adapter.names import lightning_bases, module_for
from snapshot.adapter.usage import UsageError

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy

_UNSUPPORTED = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def family_of(trainer: Trainer) -> str | None:
    """`single`, `ddp` or `sharded`; None for a strategy that has not been shown to work."""
    bases = lightning_bases(type(trainer.strategy))
    if not bases.isdisjoint(_UNSUPPORTED):
        return None
    families = {"SingleDeviceStrategy": "single", "DDPStrategy": "ddp", "ModelParallelStrategy": "sharded"}
    return next((family for base, family in families.items() if base in bases), None)


def require_strategy(trainer: Trainer, feature: str, families: tuple[str, ...], instead: str) -> None:
    if family_of(trainer) not in families:
        raise UsageError(f"{feature} does not work with {type(trainer.strategy).__name__}. {instead}")


def move_to(model: LightningModule, optimizers: list[Optimizer], device: torch.device) -> None:
    """Move the model and its optimizers from the CPU, where a run was or where it has left them at its end."""
    if device.type != "cpu":
        model.to(device)
        module_for(model, "strategies.strategy")._optimizers_to_device(optimizers, device)
    for optimizer in optimizers:  # Lightning leaves the step counts, which only fused kernels want on the device
        for group in (each for each in optimizer.param_groups if each.get("fused") or each.get("capturable")):
            for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
                if "step" in state:
                    state["step"] = state["step"].to(device)


def trainable_parameters(model: LightningModule) -> list[torch.Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def wrapper_of(trainer: Trainer) -> Any:
    return trainer.strategy.model if isinstance(trainer.strategy.model, DistributedDataParallel) else None


def rewrap(trainer: Trainer) -> None:
    """Wrap the model in DDP again, which averages only the parameters that were trainable when it was wrapped."""
    if (wrapper := wrapper_of(trainer)) is None:
        return
    wrapper._remove_autograd_hooks()
    trainer.strategy.model = wrapper.module
    del wrapper
    # The wrapper's constructor copies rank 0's buffers over each rank's own.
    buffers = [(buffer, buffer.clone()) for buffer in trainer.lightning_module.buffers()]
    cast("DDPStrategy", trainer.strategy).configure_ddp()
    for buffer, own in buffers:
        buffer.data.copy_(own)


def settle_buckets(trainer: Trainer) -> None:
    """Have DDP regroup now, if it would before its next step, so that `read_buckets` sees it. All ranks must call."""
    wrapper = wrapper_of(trainer)
    if wrapper is not None and wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True


def read_buckets(trainer: Trainer) -> dict[str, Any] | None:
    """The order into which DDP has regrouped the gradients. With three ranks or more, it decides that of sums."""
    if (wrapper := wrapper_of(trainer)) is None:
        return None
    return {"order": _gradient_order(wrapper), "sync": wrapper.require_forward_param_sync}


def _gradient_order(wrapper: DistributedDataParallel) -> list[int]:
    if not wrapper._has_rebuilt_buckets:
        return []
    if logged := wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [int(index) for index in logged.replace(",", " ").split()]
    # The log lags by a step. This way takes a passing copy of the buckets.
    numbers = {id(parameter): number for number, parameter in enumerate(_reduced_parameters(wrapper))}
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [numbers.get(id(parameter), -1) for bucket in buckets for parameter in bucket.parameters()]


def _reduced_parameters(wrapper: DistributedDataParallel) -> list[Any]:
    return [parameter for parameter in wrapper._module_parameters if parameter.requires_grad]


def write_buckets(trainer: Trainer, buckets: dict[str, Any] | None) -> None:
    """Have a new wrapper regroup as the old one did, by a backward pass that reaches the parameters in that order."""
    wrapper = wrapper_of(trainer)
    if buckets is None or wrapper is None:
        return
    wrapper.require_forward_param_sync = buckets["sync"]
    parameters = _reduced_parameters(wrapper)
    if wrapper._has_rebuilt_buckets or sorted(buckets["order"]) != list(range(len(parameters))):
        return
    gradients = [parameter.grad for parameter in parameters]
    with torch.enable_grad():
        for parameter in parameters:
            parameter.grad = None
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        for index in buckets["order"]:
            parameters[index].backward(torch.zeros_like(parameters[index]))
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def data_ranks(trainer: Trainer) -> int:
    """How many different batches the ranks take in a step. Those that split a tensor share theirs."""
    split = getattr(trainer.strategy, "_tensor_parallel_size", 1)
    return max(1, trainer.world_size // (trainer.num_devices if split == "auto" else split))
