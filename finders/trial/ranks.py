"""Keep ranks from waiting for one that has failed, and end a search on all at once: at its time limit, or on SIGTERM.

Before every collective in a search, the ranks tell each other that they are still going, and which one comes next. A
rank that fails sends its news in place of the next such message, whichever collective the others have come to.
Collectives are guarded by patching `torch.distributed`, which misses a function that was imported from it earlier.
"""

import functools
import math
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import attrs
import torch
from torch import distributed

from finders.results import FatalSearchError, SearchError
from snapshot.interface import HeldSignals, LightningModule, Ranks, Trainer, module_for, patched, trainable_parameters

T = TypeVar("T")

_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "all_gather_object", "all_to_all"),
    *("all_to_all_single", "barrier", "broadcast", "broadcast_object_list", "gather", "gather_object", "reduce"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single", "scatter"),
)
_FUNCTIONAL = ("all_reduce", "all_gather_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single")
ASKED = threading.Event()  # by SIGTERM to any rank
_BUCKET = 25 << 20  # DDP's own size for a message


class PeerFailed(Exception):
    """Another rank has left the trial."""


class Lockstep(Ranks):
    """The ranks of a trial, in which the user's code may call collectives of its own."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, "trials")
        self._trainer = trainer
        self._has_failed = False  # all know that a rank has failed, and not yet why
        self._has_agreed = False  # all have raised for it
        self._is_ending = False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all: with PeerFailed on those that were not at fault."""
        if not self.is_shared:
            yield
            return
        functional = sys.modules.get("torch.distributed._functional_collectives")  # what DTensor calls
        try:
            with ExitStack() as stack:
                for module, names in ((distributed, _COLLECTIVES), (functional, _FUNCTIONAL)):
                    for name in (name for name in names if hasattr(module, name)):
                        stack.enter_context(patched(module, name, self._guard(name, getattr(module, name))))
                yield
            self.check("the end of a trial")
        except (Exception, SystemExit):
            if not self._has_failed:
                self._report(failed=True)
            raise

    def check(self, coming: str) -> None:
        """Raise, on all ranks alike, if one has failed, has been told to end, or is at another collective."""
        if not self.is_shared:
            self.check_alone()
            return
        self._has_agreed = False
        is_in_step = self._has_failed or self._report(failed=False, coming=coming)
        if self._has_failed:
            raise PeerFailed
        if self._is_ending:
            raise stop_for_sigterm(self._trainer)
        if not is_in_step:
            raise SearchError(
                f"The ranks are out of step: rank {self._trainer.global_rank} has come to {coming}, and another has "
                "not. Give every rank the same number of batches, as a DistributedSampler does."
            )

    def check_alone(self) -> None:
        """With one process, stop here after SIGTERM. Ranks do not, as they need not come here equally often."""
        if not self.is_shared and ASKED.is_set():
            raise stop_for_sigterm(self._trainer)

    def fail_together(self, error: BaseException | None) -> None:
        """Raise on every rank, unless none has an error of its own. All must call, with an error or without."""
        if self.is_shared and not self._has_failed:
            self._report(failed=error is not None)
        if self._has_failed or not self.is_shared:
            self._has_failed, self._has_agreed = False, True
            self.raise_together(None if isinstance(error, PeerFailed) else error, FatalSearchError)
            self._has_agreed = False

    def leave(self, error: BaseException | None) -> None:
        """End the search on all ranks together, unless they have already raised together."""
        if not self._has_agreed:
            self.fail_together(error)

    def gather(self, value: T) -> list[T]:
        self.check("a comparison of results")
        return super().gather(value)

    def mean(self, value: float) -> float:
        self.check("the end of a step")
        [total] = self.totals(value)
        return total / self._trainer.world_size

    def _report(self, *, failed: bool, coming: str = "") -> bool:
        """Tell the other ranks where this one is and whether it has failed. Return whether all are at one place."""
        place = zlib.crc32(coming.encode())
        news = torch.tensor([failed, ASKED.is_set(), place, -place], dtype=torch.int64, device="cpu")
        self._reduced(news, distributed.ReduceOp.MAX)
        self._has_failed, self._is_ending = bool(news[0]), bool(news[1])
        if self._is_ending:
            ASKED.set()
        return bool(news[2] == -news[3])

    def _guard(self, name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not self.is_channel(kwargs.get("group")):  # AutoResume's writer uses one, in a thread of its own
                self.check(name)
            return collective(*args, **kwargs)

        return guarded


def share_weights(model: LightningModule) -> None:
    """Give every rank the weights of rank 0, as DDP does when it wraps a model."""
    for parameter in model.parameters():
        if not torch.nn.parameter.is_lazy(parameter):
            staged = parameter.data.contiguous()
            distributed.broadcast(staged, src=0)
            parameter.data.copy_(staged)


def share_buffers(model: LightningModule) -> None:
    """Give every rank the buffers of rank 0, as DDP does before a forward pass."""
    buffers = [each.data for each in model.buffers() if not torch.nn.parameter.is_lazy(each)]
    for dtype in dict.fromkeys(each.dtype for each in buffers):
        alike = [each for each in buffers if each.dtype == dtype]
        _exchange(alike, functools.partial(distributed.broadcast, src=0))


def average_gradients(model: LightningModule) -> None:
    """Average the gradients over the ranks, as DDP does, but from Python, where collectives can be guarded."""
    parameters = trainable_parameters(model)
    device = parameters[0].device
    used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32, device=device)
    distributed.all_reduce(used)
    bucket: list[torch.Tensor] = []
    for parameter in (parameter for parameter, count in zip(parameters, used.tolist(), strict=True) if count):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        grad = parameter.grad
        if grad.is_sparse or (grad.nbytes >= _BUCKET and grad.is_contiguous()):
            distributed.all_reduce(grad.div_(distributed.get_world_size()))
            continue
        if bucket and (grad.dtype != bucket[0].dtype or sum(each.nbytes for each in bucket) >= _BUCKET):
            _average(bucket)
        bucket.append(grad)
    _average(bucket)


def _average(bucket: list[torch.Tensor]) -> None:
    if bucket:
        _exchange(bucket, lambda flat: distributed.all_reduce(flat.div_(distributed.get_world_size())))
        bucket.clear()


def _exchange(tensors: list[torch.Tensor], collective: Callable[[torch.Tensor], object]) -> None:
    """Run one collective on the tensors end to end, and write the outcome back."""
    flat = torch.cat([each.reshape(-1) for each in tensors])
    collective(flat)
    for tensor, new in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
        tensor.copy_(new.view(tensor.shape))


class OutOfTime(Exception):
    """Ends a search between two batches."""


@attrs.frozen
class Deadline:
    """The end of a search's time limit."""

    at: float = math.inf  # on the monotonic clock, which spawned ranks share

    @classmethod
    def after(cls, seconds: float | None) -> "Deadline":
        return cls() if seconds is None else cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def has_passed(self, ranks: Lockstep) -> bool:
        """Whether the time is up on any rank. All must ask."""
        return self.at != math.inf and ranks.mean(float(not self.seconds_left)) > 0


def stop_for_sigterm(trainer: Trainer) -> SystemExit:
    return module_for(trainer, "utilities.exceptions").SIGTERMException()


@contextmanager
def sigterm_held(trainer: Trainer) -> Iterator[None]:
    """Have SIGTERM stop the search at its next batch, and pass it on once the run's own state is back."""
    signals = HeldSignals(on_arrival=ASKED.set)
    signals.hold([signal.SIGTERM])
    try:
        yield
    finally:
        signals.release()
        if ASKED.is_set():
            ASKED.clear()
            signal.raise_signal(signal.SIGTERM)
            raise stop_for_sigterm(trainer)
