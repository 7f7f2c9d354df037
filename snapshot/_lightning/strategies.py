"""Which strategies work, starting their processes, and what DDP and FSDP2 keep out of the undo log's sight."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from snapshot._lightning.names import is_a, lightning_bases, module_for
from snapshot._lightning.shadows import shadowed
from snapshot.errors import UsageError

T = TypeVar("T")
_UNSUPPORTED = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def family_of(trainer: Any) -> str | None:
    """`single`, `ddp` or `sharded`; None for a strategy that has not been shown to work."""
    bases = lightning_bases(type(trainer.strategy))
    if not bases.isdisjoint(_UNSUPPORTED):
        return None
    families = {"SingleDeviceStrategy": "single", "DDPStrategy": "ddp", "ModelParallelStrategy": "sharded"}
    return next((family for base, family in families.items() if base in bases), None)


def require_strategy(trainer: Any, feature: str, families: tuple[str, ...], instead: str) -> None:
    if family_of(trainer) not in families:
        raise UsageError(f"{feature} does not work with {type(trainer.strategy).__name__}. {instead}")


def is_connected(trainer: Any) -> bool:
    return trainer.world_size > 1 and distributed.is_available() and distributed.is_initialized()


def spawns(trainer: Any) -> bool:
    """Whether this process only starts the ranks and waits for them."""
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher") and trainer.state.status != "running"


def gather(trainer: Any, value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if not is_connected(trainer):
        return [value]
    values: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(values, value)
    return values


def on_every_rank(trainer: Any, function: Callable[..., T], *args: Any) -> T:
    """Call a function where a fit would run, starting the processes if need be. A parent gets rank 0's result."""
    launcher = trainer.strategy.launcher
    if launcher is None or trainer.state.status == "running":
        return function(*args)
    if not spawns(trainer):
        return launcher.launch(function, *args)
    if launcher._start_method == "fork":
        return launcher.launch(function, *args)
    # Sent as they are, tensors would move to shared memory, and the ranks would write to this process's own.
    return launcher.launch(_call_pickled, pickle.dumps((function, args)))


def send_to_parent(trainer: Any, key: str, function: Callable[..., None], *args: Any) -> None:
    """Have `function(trainer, datamodule, *args)` called in the process that spawned this one, when the run ends."""
    launcher = trainer.strategy.launcher
    if is_a(launcher, "_MultiProcessingLauncher"):
        collect = launcher.get_extra_results
        launcher.get_extra_results = lambda trainer: collect(trainer) | {key: _Delivery(function, args)}


class _Delivery:
    """The parent runs no hooks. All that it does with the ranks' results is to unpickle them, so that is the call."""

    def __init__(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._call


def _deliver(function: Callable[..., None], args: tuple[Any, ...]) -> None:
    frame: Any = sys._getframe()
    while not (frame.f_code.co_name == "launch" and is_a(frame.f_locals.get("trainer"), "Trainer")):
        frame = frame.f_back
    datamodule = next((each for each in frame.f_locals["args"] if is_a(each, "LightningDataModule")), None)
    function(frame.f_locals["trainer"], datamodule, *args)


def connect(trainer: Any, model: Any) -> None:
    """Start the other ranks, if Lightning is to, and join them."""
    with shadowed(trainer.strategy, "_lightning_module", model):
        on_every_rank(trainer, trainer.strategy.setup_environment)


def _call_pickled(call: bytes) -> Any:
    function, args = pickle.loads(call)
    return function(*args)


def move_to(model: Any, optimizers: list[Any], device: torch.device) -> None:
    """Undo the move to the CPU with which a fit ends."""
    if device.type != "cpu":
        model.to(device)
        module_for(model, "strategies.strategy")._optimizers_to_device(optimizers, device)


def trainable_parameters(model: Any) -> list[torch.Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def wrapper_of(trainer: Any) -> Any:
    return trainer.strategy.model if isinstance(trainer.strategy.model, DistributedDataParallel) else None


def rewrap(trainer: Any) -> None:
    """DDP averages only the parameters that were trainable when it wrapped the model, so wrap it again."""
    if (wrapper := wrapper_of(trainer)) is None:
        return
    wrapper._remove_autograd_hooks()
    trainer.strategy.model = wrapper.module
    del wrapper
    # The wrapper's constructor copies rank 0's buffers over each rank's own.
    buffers = [(buffer, buffer.clone()) for buffer in trainer.lightning_module.buffers()]
    trainer.strategy.configure_ddp()
    for buffer, own in buffers:
        buffer.data.copy_(own)


def settle_buckets(trainer: Any) -> None:
    """Have DDP regroup now, if it would before its next step, so that `read_buckets` sees it. All ranks must call."""
    if (wrapper := wrapper_of(trainer)) is not None and wrapper.reducer._rebuild_buckets():
        wrapper._has_rebuilt_buckets = True


def read_buckets(trainer: Any) -> dict[str, Any] | None:
    """DDP regroups the gradients after its first step. With three ranks or more, that decides the order of sums."""
    if (wrapper := wrapper_of(trainer)) is None:
        return None
    return {"order": _gradient_order(wrapper), "sync": wrapper.require_forward_param_sync}


def _gradient_order(wrapper: Any) -> list[int]:
    if not wrapper._has_rebuilt_buckets:
        return []
    if logged := wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [int(index) for index in logged.replace(",", " ").split()]
    # The log lags by a step. This way takes a passing copy of the buckets.
    numbers = {id(parameter): number for number, parameter in enumerate(_reduced_parameters(wrapper))}
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [numbers.get(id(parameter), -1) for bucket in buckets for parameter in bucket.parameters()]


def _reduced_parameters(wrapper: Any) -> list[Any]:
    return [parameter for parameter in wrapper._module_parameters if parameter.requires_grad]


def write_buckets(trainer: Any, buckets: dict[str, Any] | None) -> None:
    """Have a new wrapper regroup as the old one did, by a backward pass that reaches the parameters in that order."""
    if buckets is None or (wrapper := wrapper_of(trainer)) is None:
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


def sharded_modules(model: Any) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    cls = getattr(fsdp, "FSDPModule", None)
    return [] if cls is None or model is None else [module for module in model.modules() if isinstance(module, cls)]


def reshard(model: Any) -> None:
    """After a forward pass alone, FSDP2 leaves gathered copies registered in place of the shards."""
    for module in sharded_modules(model):
        module.reshard()


def forget_sharding(modules: list[Any], model: Any) -> None:
    """torch refuses to shard a module twice, even one that a restore has made whole again."""
    still = set(map(id, sharded_modules(model)))
    for module in modules:
        if id(module) not in still:
            sys.modules["torch.distributed._composable_state"]._module_state_mapping.pop(module, None)
