"""Whether a model's state is ruined, and how far its updates move it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snapshot.interface import LightningModule, Trainer
from snapshot.live.run_state import LOST, is_accumulating


def steps_done(trainer: Trainer) -> int:
    """The steps so far. If an optimizer's own methods leave `global_step` at 0, each batch counts as one."""
    if trainer.global_step or trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def norms_of(tensors: Sequence[Tensor], scalars: Sequence[Tensor] = ()) -> list[float]:
    """The norm of each tensor, and then the value of each scalar, with one wait for the device."""
    found = [*(torch._foreach_norm(list(tensors)) if tensors else ()), *scalars]
    try:
        return torch.stack(found).tolist() if found else []
    except RuntimeError:  # they are on several devices, which is too rare to ask at every step
        return torch.stack([each.to(found[0].device) for each in found]).tolist()


def _values(tensor: Tensor) -> Tensor:
    """A tensor's values on this rank, and of a sparse one only those that it stores."""
    local = tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor).detach()
    if local.layout is torch.strided:
        return local
    return local._values() if local.is_sparse else local.values()


class Reading(NamedTuple):
    loss: float | None
    gradient: float  # the norm of all
    norms: list[float]  # of each weight


class Health:
    """Reads the norms of a model. Make it while the model is sound, to learn its own infinities, such as a CRF's."""

    def __init__(self, model: LightningModule) -> None:
        self._model = model
        self._names: list[str] = []
        self._weights: list[Tensor] = []
        self.look_again()
        start = zip(self._names, norms_of([_values(each) for each in self._weights]), strict=True)
        self._unbounded = {name for name, norm in start if norm >= LOST}

    def look_again(self) -> None:
        """Find the model's weights and normalising layers anew, as it may have got others."""
        named = self._model.named_parameters()
        weights = {name: each for name, each in named if each.requires_grad and not nn.parameter.is_lazy(each)}
        self._names, self._weights = list(weights), list(weights.values())
        norms = [each for each in self._model.modules() if getattr(each, "track_running_stats", False)]
        self._normalisers: list[Any] = [each for each in norms if not any(map(nn.parameter.is_lazy, each.buffers()))]

    @property
    def statistics(self) -> list[Tensor]:
        """The running statistics of BatchNorm and its like, which a forward pass changes."""
        return [each for module in self._normalisers for each in (module.running_mean, module.running_var)]

    def read(self, losses: Sequence[Tensor] = (), *, gradients: bool = False, weights: bool = False) -> Reading:
        """Read all that is asked for, with one wait for the device."""
        first = [_values(each) for each in self._weights] if weights else []
        grads = [each.grad for each in self._weights] if gradients else []
        second = [_values(grad) for grad in grads if grad is not None]
        values = norms_of(first + second, losses)
        norms, end = values[: len(first)], len(first) + len(second)
        if self._unbounded:
            pairs = zip(self._names, norms, strict=False)
            norms = [0.0 if name in self._unbounded and norm >= LOST else norm for name, norm in pairs]
        return Reading(sum(values[end:]) if losses else None, math.hypot(*values[len(first) : end]), norms)

    def weight_norms(self) -> list[float]:
        return self.read(weights=True).norms

    def has_ruined_batch(self, trainer: Trainer) -> bool:
        """Whether a batch has ruined the statistics, an optimizer's state, or gradients that wait for an update."""
        total = sum(norms_of(self.statistics + _state_of_optimizers(trainer)))
        if is_accumulating(trainer) and trainer.scaler is None:  # a scaler passes over such gradients
            total += self.read(gradients=True).gradient
        return not math.isfinite(total)

    def fault(self, trainer: Trainer) -> str | None:
        self.look_again()
        if are_lost(self.weight_norms()):
            return "the weights are not finite"
        if self.has_ruined_batch(trainer):
            return "the gradients, the optimizer's state or the running statistics are not finite"
        return None


def _state_of_optimizers(trainer: Trainer) -> list[Tensor]:
    """The optimizers' tensors. An infinite second moment leaves the weights finite, and stops them for good."""
    states = [state for each in trainer.optimizers for state in getattr(each, "state", {}).values()]
    values = [value for state in states if isinstance(state, dict) for value in state.values()]
    return [_values(each) for each in values if isinstance(each, Tensor) and each.is_floating_point()]


def are_lost(weight_norms: Sequence[float]) -> bool:
    return not sum(weight_norms) < LOST
