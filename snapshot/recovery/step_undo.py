"""Take back one training step, or one pass of it."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from snapshot import UsageError
from snapshot.interface import TorchGenerator, Trainer, global_rngs
from snapshot.live.run_state import logged_sums
from snapshot.objects.shapes import ATOM_TYPES
from snapshot.objects.tensors import is_a_leaf
from snapshot.objects.undo import REGISTRIES
from snapshot.recovery.splitting import WIDEST

LARGEST_BUFFER = 1 << 16  # bytes. Running statistics are smaller; masks and tables, which no step changes, are larger
_TABLES = (dict, collections.defaultdict, collections.Counter)  # in which a step may collect values
_MOST_SUMS = 32  # tensors in such a table. More are a cache, which is too slow to copy before each step
_DEEPEST = 6  # levels of a batch


@attrs.frozen(eq=False)
class Watch:
    """What a step may change. Finding that walks the model, so it is done once an epoch."""

    logged: Any  # the running sums behind `self.log`, by key
    owners: list[Any]  # the LightningModule and its metrics
    buffers: list[tuple[dict[str, Any], str]]
    generators: list[Any]
    parameters: list[torch.Tensor]

    @classmethod
    def of(cls, trainer: Trainer) -> "Watch":
        modules = list(trainer.lightning_module.modules())
        tables = [module._buffers for module in modules]
        buffers = [(table, name) for table in tables for name, buffer in table.items() if is_small_tensor(buffer)]
        # Python's and NumPy's generators serve the data, not the step, and cost more to read than all the rest.
        generators = [each for each in global_rngs(trainer).values() if isinstance(each, TorchGenerator)]
        owners = [modules[0], *(module for module in modules if hasattr(module, "add_state"))]
        return cls(logged_sums(trainer), owners, buffers, generators, list(modules[0].parameters()))


class StepUndo:
    """Takes back what a failed step has done. It is made before every step, so it is far leaner than a snapshot."""

    def __init__(self, watch: Watch, *, keeps_gradients: bool = True) -> None:
        self._watch = watch
        self._logged = dict(watch.logged)
        self._attributes = [(vars(each), vars(each).copy()) for each in (*watch.owners, *self._logged.values())]
        model, *metrics = watch.owners
        states = [vars(metric)[name] for metric in metrics for name in metric._defaults]
        values = [*vars(model).values(), *states]
        tables = [each for name, each in vars(model).items() if type(each) in _TABLES and name not in REGISTRIES]
        tables = [each for each in tables if len(each) <= WIDEST]
        self._attributes += [(each, dict(each)) for each in tables]
        collected = [item for each in tables for item in each.values()]
        self._lengths = [(each, len(each)) for each in (*values, *collected) if type(each) in (list, collections.deque)]
        values += [item for each in tables if len(each) <= _MOST_SUMS for item in each.values()]
        self._buffers = [table[name] for table, name in watch.buffers]
        small = [each for each in values if is_small_tensor(each) and is_a_leaf(each)]
        self._tensors = [*filter(torch.is_tensor, self._buffers), *small]
        with torch.no_grad():
            self._copies = [each.clone() for each in self._tensors]
        self._generators = [each.get_state() for each in watch.generators]
        # Copying the gradients would take the very memory that is short. Their versions tell which were added to.
        self._versions = [_version(each) for each in watch.parameters] if keeps_gradients else None

    def undo(self) -> list[torch.Tensor]:
        """Put it back. Return the parameters whose gradient has the failed pass's share, which must stay."""
        logged = self._watch.logged
        for key in logged.keys() - self._logged.keys():
            del logged[key]
        for attributes, before in self._attributes:
            attributes.clear()
            dict.update(attributes, before)
        for container, length in self._lengths:
            while len(container) > length:
                container.pop()
        for (table, name), buffer in zip(self._watch.buffers, self._buffers, strict=True):
            table[name] = buffer
        for tensor, saved in zip(self._tensors, self._copies, strict=True):
            if tensor.shape == saved.shape and not torch.equal(tensor, saved):
                tensor.data.copy_(saved)
        for state, generator in zip(self._generators, self._watch.generators, strict=True):
            generator.set_state(state)
        reached = []
        for parameter, version in zip(self._watch.parameters, self._versions or (), strict=False):
            if version is None:
                parameter.grad = None
            elif version != _version(parameter):
                reached.append(parameter)
        return reached


class BatchUndo:
    """Takes back what a step has done to its batch, such as `batch.pop("labels")` or `x /= 255`.

    It is made before every step, so it only reads, whatever the batch's classes are.
    """

    def __init__(self, batch: Any) -> None:
        self._containers: list[tuple[Any, Any]] = []  # each with what it held
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._copies: list[torch.Tensor] = []
        self._note(batch, _DEEPEST)

    def _note(self, part: Any, depth: int) -> None:
        if isinstance(part, torch.Tensor):
            self._versions += [] if part.is_inference() else [(part, part._version)]  # no step can write into such
        elif isinstance(part, dict | list | tuple):
            if not (depth and part and len(part) <= WIDEST) or (isinstance(part, list) and type(part[0]) in ATOM_TYPES):
                return
            held = dict(part) if isinstance(part, dict) else list(part)
            self._containers.append((part, held))
            for each in held.values() if isinstance(held, dict) else held:
                self._note(each, depth - 1)
        elif depth == _DEEPEST or isinstance(part, Mapping) or dataclasses.is_dataclass(type(part)):
            self._note(getattr(part, "__dict__", {}), depth)

    def copy_tensors(self, *, to_host: bool) -> None:
        """Only for a step that may write into them. The host is slow, but a run that just fits still does."""
        self._copies = [each.detach().to("cpu" if to_host else each.device, copy=True) for each, _ in self._versions]

    @property
    def is_written_into(self) -> bool:
        return any(tensor._version != version for tensor, version in self._versions)

    def undo_containers(self) -> None:
        for container, held in self._containers:
            if isinstance(container, list):
                container[:] = held
            elif isinstance(container, dict) and _identities(container) != _identities(held):  # it may be read-only
                container.clear()
                container.update(held)

    def undo_tensors(self) -> None:
        if self.is_written_into and not self._copies:
            raise UsageError(
                "A training step ran out of memory after it had changed its batch in place, which no step before it "
                "had done. OutOfMemoryRecovery has no copy to run again. Have the step work on a `clone()`."
            )
        for (tensor, version), saved in zip(self._versions, self._copies, strict=False):
            if tensor._version != version:
                tensor.data = saved.to(tensor.device)


def _identities(table: dict[Any, Any]) -> list[int]:
    return [id(each) for pair in dict.items(table) for each in pair]


def is_small_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and value.nbytes <= LARGEST_BUFFER


def _version(parameter: torch.Tensor) -> tuple[int, int] | None:
    grad = parameter.grad
    return None if grad is None else (id(grad), grad._version)
