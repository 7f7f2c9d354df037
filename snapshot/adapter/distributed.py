"""Several processes: starting them, having them agree, and what DDP and FSDP2 keep out of the undo log's reach."""

import collections
import gc
import io
import math
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snapshot.adapter.classes import LightningModule, Trainer, is_a, lightning_bases, module_for
from snapshot.adapter.interpreter import callers
from snapshot.adapter.usage import UsageError
from snapshot.errors import Error, listing, warn

T = TypeVar("T")
_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_latest_work = collections.deque[Any](maxlen=16)

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy

_UNSUPPORTED = ("DeepSpeedStrategy", "FSDPStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


class Ranks:
    """Exchanges values between the ranks. All must make each call. With one process, nothing is sent."""

    def __init__(self, trainer: Trainer | None, channel: str | None = None) -> None:
        """A `channel` is a group on the CPU: it needs no device memory, and may be used beside training."""
        self.is_shared, self._group = trainer is not None and is_connected(trainer), None
        if self.is_shared and channel is not None:
            groups = _groups.setdefault(distributed.group.WORLD, {})
            if channel not in groups:
                groups[channel] = _gloo_group(trainer)
            self._group = groups[channel]

    def totals(self, *values: float) -> list[float]:
        """The sums over the ranks. Only for a channel."""
        if not self.is_shared:
            return list(values)
        return self._reduced(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        if not self.is_shared:
            return [value]
        values: list[Any] = [None] * distributed.get_world_size()
        if self._group is None:
            distributed.all_gather_object(values, value)
            return values
        rank, own = distributed.get_rank(), bytearray(pickle.dumps(value))
        sizes = [int(size) for size in self.totals(*(len(own) if each == rank else 0 for each in range(len(values))))]
        pickles = bytearray(sum(sizes[:rank])) + own + bytearray(sum(sizes[rank + 1 :]))
        self._reduced(torch.frombuffer(pickles, dtype=torch.uint8))  # each rank adds zeros outside its own place
        stream = io.BytesIO(pickles)
        return [pickle.load(stream) for _ in sizes]

    def _reduced(self, tensor: torch.Tensor, operation: Any = distributed.ReduceOp.SUM) -> torch.Tensor:
        """Reduce a tensor over the channel, and keep the work, so that no thread of gloo's is the last to hold it.

        Such a thread enters Python to free the tensor. Before Python 3.12, a loader's worker that is forked at that
        moment can hang for good (python/cpython#112275). `all_gather_object` does not give out its work.
        """
        work: Any = distributed.all_reduce(tensor, operation, group=self._group, async_op=True)
        work.wait()
        _latest_work.append(work)
        return tensor

    def raise_together(self, error: BaseException | None, kind: type[Error]) -> None:
        """If any rank has an error, that rank raises it, and the others raise a `kind` that says what it was."""
        messages = Ranks.gather(self, None if error is None else f"{type(error).__name__}: {error}")
        if error is not None:
            raise error
        for rank, message in enumerate(messages):
            if message:
                raise kind(f"This rank stopped because rank {rank} failed, with {message}") from None

    @contextmanager
    def together(self, kind: type[Error]) -> Iterator[None]:
        """A context for work with no collective in it: if that fails on one rank, it fails on all."""
        try:
            yield
        except Exception as error:
            self.raise_together(error, kind)
        self.raise_together(None, kind)

    def are_all_at(self, place: str, seconds: float) -> bool:
        """Wait for the others without a collective, which would never end for a rank that does not come."""
        if not self.is_shared:
            return True
        store = distributed.distributed_c10d._get_default_store()
        key = f"snaptune/{place}"
        end = time.monotonic() + seconds
        with suppress(RuntimeError):  # the rank that holds the store has gone
            arrived = store.add(key, 1)
            ranks = distributed.get_world_size()
            all_here = math.ceil(arrived / ranks) * ranks  # they may have met here before
            while time.monotonic() < end:
                if store.add(key, 0) >= all_here:
                    return True
                time.sleep(0.01)
        return False

    @staticmethod
    def is_channel(group: object) -> bool:
        return group in _groups.get(distributed.group.WORLD, {}).values()


def _gloo_group(trainer: Any) -> Any:
    try:
        return distributed.new_group(backend="gloo", timeout=getattr(trainer.strategy, "_timeout", None))
    except RuntimeError as error:
        raise UsageError(
            f"The ranks could not reach each other through gloo, which snaptune uses beside your backend ({error}). "
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines, such as eth0."
        ) from error


def is_connected(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and distributed.is_available() and distributed.is_initialized()


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal that the cluster sends ahead of a job's end, if it has one."""
    return getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)


def spawns(trainer: Trainer) -> bool:
    """Whether this process only starts the ranks and waits for them."""
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher") and trainer.state.status != "running"


def on_every_rank(trainer: Trainer, function: Callable[..., T], *args: Any) -> T:
    """Call a function where a fit would run, starting the processes if need be. A parent gets rank 0's result."""
    launcher = trainer.strategy.launcher
    if launcher is None or trainer.state.status == "running":
        return function(*args)
    if not is_a(launcher, "_MultiProcessingLauncher"):
        return launcher.launch(function, *args)
    if launcher._start_method == "fork":
        return launcher.launch(function, *args)
    # Sent as they are, tensors would move to shared memory, and the ranks would write to this process's own.
    return launcher.launch(_call_pickled, pickle.dumps((function, args)))


def send_to_parent(trainer: Trainer, key: str, function: Callable[..., None], *args: Any) -> None:
    """Have `function(trainer, datamodule, *args)` called in the process that spawned this one, when the run ends."""
    launcher = trainer.strategy.launcher
    if is_a(launcher, "_MultiProcessingLauncher"):
        collect = launcher.get_extra_results
        launcher.get_extra_results = lambda trainer: collect(trainer) | {key: _Delivery(function, args)}


class _Delivery:
    """Calls a function in the parent as it is unpickled, which is all that the parent does with a result."""

    def __init__(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._call


def _deliver(function: Callable[..., None], args: tuple[Any, ...]) -> None:
    launch = next(found for _, found in callers("launch") if is_a(found.get("trainer"), "Trainer"))
    datamodule = next((each for each in launch["args"] if is_a(each, "LightningDataModule")), None)
    function(launch["trainer"], datamodule, *args)


def _call_pickled(call: bytes) -> Any:
    """Make the call in a spawned rank, which ends right after it."""
    function, args = pickle.loads(call)
    result = function(*args)
    # A thread of gloo's that lets go of its last tensors while Python shuts down aborts the process.
    if distributed.is_initialized():
        distributed.destroy_process_group()
        gc.collect()  # a group joins its threads only as it is freed
    return result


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


def broadcasts_buffers(trainer: Trainer) -> bool:
    return bool(cast("DDPStrategy", trainer.strategy)._ddp_kwargs.get("broadcast_buffers", True))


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


def sharded_modules(model: LightningModule | None) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    cls = getattr(fsdp, "FSDPModule", None)
    if cls is None or model is None or not cls.__subclasses__():  # sharding a module gives it a subclass
        return []
    return [module for module in model.modules() if isinstance(module, cls)]


def reshard(model: LightningModule | None) -> None:
    """Put the shards back. After a forward pass alone, FSDP2 leaves gathered copies registered in their place."""
    for module in sharded_modules(model):
        module.reshard()


def abandon_step(model: LightningModule) -> None:
    """Reset FSDP2 after an error in the middle of a pass, or it would take the next step for the rest of that."""
    for module in sharded_modules(model):
        if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        for parameter in _with_whole_gradients(module):  # torch's reset leaves them
            parameter._unsharded_param.grad = parameter.unsharded_accumulated_grad = None


def warn_of_whole_gradients(model: LightningModule | None) -> None:
    held = list(filter(_with_whole_gradients, sharded_modules(model)))
    if held and model is not None:
        names = [f"model.{name}".rstrip(".") for name, module in model.named_modules() if module in held]
        warn(
            f"FSDP2 keeps gradients of {listing(names, 4)} to itself until they are reduced, so a restore or a search "
            "loses them. Capture or search after an optimizer step, or leave `set_requires_gradient_sync` on."
        )


def _with_whole_gradients(module: Any) -> list[Any]:
    """FSDP2's records of those parameters whose gradient has not been reduced to a shard yet."""
    gathered = (each for group in _groups_of(module) for each in group.fsdp_params if "_unsharded_param" in vars(each))
    return [
        each
        for each in gathered
        if each._unsharded_param.grad is not None or each.unsharded_accumulated_grad is not None
    ]


def _groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return list(filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]))


def mend_sharding(modules: list[Any], model: LightningModule | None) -> None:
    """After a restore, bring what FSDP2 keeps to itself in line with the modules that were sharded before it."""
    still = set(map(id, sharded_modules(model)))
    for module in modules:
        if id(module) not in still:  # torch refuses to shard a module twice, even one that is whole again
            sys.modules["torch.distributed._composable_state"]._module_state_mapping.pop(module, None)
            continue
        for group in _groups_of(module):
            # The first forward pass adds the hooks that reshard for `state_dict`, and no later one would.
            handles = group._module_to_pre_save_state_dict_hook_handle
            if any(handle.id not in owner._state_dict_pre_hooks for owner, handle in handles.items()):
                handles.clear()
                group._module_to_pre_load_state_dict_hook_handle.clear()
                group._register_state_dict_hooks()
