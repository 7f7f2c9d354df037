"""The processes of a job: starting them, and having them agree."""

import math
import pickle
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import distributed

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.interpreter import callers
from snapshot.adapter.names import is_a
from snapshot.adapter.usage import UsageError
from snapshot.errors import Error

T = TypeVar("T")
_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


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
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        distributed.all_reduce(sums, group=self._group)
        return sums.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        if not self.is_shared:
            return [value]
        values: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value, group=self._group)
        return values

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
    function, args = pickle.loads(call)
    return function(*args)
