"""The signs of a divergence: norms that are not finite or have leapt, and a loss that stands out from its noise."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from snapshot.interface import LightningModule, Trainer
from snapshot.live.run_state import LOST, is_accumulating

WINDOW = 100  # losses that show what is usual
LASTING = 5  # losses in a row: noise seldom stays high for so long, and damaged weights do
OUTLANDISH = 20  # times the scale of the loss: one such batch does harm by itself
RUNAWAY = 1000  # times the first losses: for a rise too slow to stand out from the window
WARY = 10  # times the first loss: a smaller blow-up than the last can still kill every ReLU
LAG = 20  # updates after which a gradient or an update counts as usual
FIRST_SPREAD = 5  # by which the first few of those may differ
UNLEARNT = 0.25  # the share of all progress that a lasting rise must have undone

_STATISTICS = ("running_mean", "running_var")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

NOT_FINITE, SUDDEN, SUSTAINED = "is not finite", "has spiked", "has stayed far above its usual range"
RUINED = "has led to an update that has ruined the model"


def steps_done(trainer: Trainer) -> int:
    """The steps so far. If an optimizer's own methods leave `global_step` at 0, each batch counts as one."""
    if trainer.global_step or trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def norms_of(tensors: Sequence[Tensor], scalars: Sequence[Tensor] = ()) -> list[float]:
    """The norm of each tensor, and then the value of each scalar, with one wait for the device."""
    found = [*(torch._foreach_norm(list(map(_values, tensors))) if tensors else ()), *scalars]
    if len({each.device for each in found}) > 1:
        found = [each.to(found[0].device) for each in found]
    return torch.stack(found).tolist() if found else []


def _values(tensor: Tensor) -> Tensor:
    """A tensor's values on this rank, and of a sparse one only those that it stores."""
    local = tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor).detach()
    if local.layout is torch.strided:
        return local
    return local._values() if local.is_sparse else local.values()


def floats_in(values: Sequence[object]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor) and each.is_floating_point()]


def is_a_normaliser(module: nn.Module) -> bool:
    """Whether it keeps running statistics as BatchNorm does."""
    buffers = dict(module.named_buffers(recurse=False)) if hasattr(module, "track_running_stats") else {}
    return all(name in buffers for name in _STATISTICS)


class Reading(NamedTuple):
    gradient: float = 0.0  # the norm of all
    norms: Sequence[float] = ()  # of each weight
    losses: Sequence[float] = ()


class Health:
    """Reads the norms of a model. Make it while the model is sound, to learn its own infinities, such as a CRF's."""

    def __init__(self, model: LightningModule) -> None:
        self._model = model
        self.look_again()
        norms = norms_of(list(self._weights.values()))
        self._unbounded = {name for name, norm in zip(self._weights, norms, strict=True) if norm >= LOST}

    def look_again(self) -> None:
        """Find the model's weights and normalising layers anew, as it may have got others."""
        named = self._model.named_parameters()
        self._weights = {name: each for name, each in named if each.requires_grad and not nn.parameter.is_lazy(each)}
        norms = filter(is_a_normaliser, self._model.modules())
        self._normalisers: list[Any] = [each for each in norms if not any(map(nn.parameter.is_lazy, each.buffers()))]

    @property
    def running_statistics(self) -> list[Tensor]:
        """Those of BatchNorm and its like, which a forward pass changes. With no momentum, the count is one too."""
        counts = [each.num_batches_tracked for each in self._normalisers if getattr(each, "momentum", 0) is None]
        return [each._buffers[name] for each in self._normalisers for name in _STATISTICS] + counts

    def with_nans(self) -> set[str]:
        """The names of the parameters and buffers that hold one, whether they train or not."""
        named = (*self._model.named_parameters(), *self._model.named_buffers())
        floats = {name: each for name, each in named if type(each) in (Tensor, nn.Parameter) and each.dtype in _FLOATS}
        return {name for name, norm in zip(floats, norms_of(list(floats.values())), strict=True) if math.isnan(norm)}

    def read(self, losses: Sequence[Tensor] = (), *, gradients: bool = False, weights: bool = True) -> Reading:
        """Read all that is asked for, with one wait for the device."""
        first = list(self._weights.values()) if weights else []
        second = [each.grad for each in self._weights.values() if each.grad is not None] if gradients else []
        values, end = norms_of([*first, *second], losses), len(first) + len(second)
        named = zip(self._weights, values[: len(first)], strict=False)
        norms = [0.0 if name in self._unbounded and norm >= LOST else norm for name, norm in named]
        return Reading(math.hypot(*values[len(first) : end]), norms, values[end:])

    def has_ruined_batch(self, trainer: Trainer) -> bool:
        """Whether a batch has ruined the statistics, an optimizer's state, or gradients that wait for an update."""
        # An infinite second moment leaves the weights finite, and stops them for good.
        states = tree_leaves([list(getattr(each, "state", {}).values()) for each in trainer.optimizers])
        total = sum(norms_of(floats_in(self.running_statistics + states)))
        if is_accumulating(trainer) and trainer.scaler is None:  # a scaler passes over such gradients
            total += self.read(gradients=True, weights=False).gradient
        return not math.isfinite(total)

    def fault(self, trainer: Trainer) -> str | None:
        self.look_again()
        if are_lost(self.read().norms):
            return "the weights are not finite"
        if self.has_ruined_batch(trainer):
            return "the gradients, the optimizer's state or the running statistics are not finite"
        return None


def are_lost(weight_norms: Sequence[float]) -> bool:
    return not sum(weight_norms) < LOST


def distance(norms: Sequence[float], others: Sequence[float]) -> float:
    """Between two readings of the weights, or 0 if they are not of the same weights."""
    return math.dist(norms, others) if len(norms) == len(others) else 0.0


class Peaks(NamedTuple):
    """The latest of a series of sizes, and the largest of those before them."""

    earlier: float = 0.0
    latest: tuple[float, ...] = ()

    def after(self, size: float, unread: int = 0) -> "Peaks":
        """Add a size that follows so many updates for which none was read."""
        if not math.isfinite(size):
            return self
        if not self.earlier:
            return Peaks(size, (size,))
        if 0 < len(self.latest) < LASTING and size < FIRST_SPREAD * self.latest[0]:  # the first may be small by chance
            return Peaks(max(self.earlier, size), (*self.latest, size))
        sizes = (*self.latest, *[0.0] * unread, size)
        return Peaks(max((self.earlier, *sizes[:-LAG])), sizes[-LAG:])

    def is_passed_by(self, size: float, factor: float) -> bool:
        return size > factor * self.earlier > 0

    def has_leapt(self, factor: float) -> bool:
        return self.is_passed_by(max(self.latest, default=0), factor)


class History(NamedTuple):
    """The first and the recent losses of a run, against which a new one is judged."""

    first: tuple[float, ...] = ()
    recent: tuple[float, ...] = ()

    def after(self, *losses: float) -> "History":
        return History((*self.first, *losses)[:LASTING], (*self.recent, *losses)[-WINDOW - 1 :])

    @property
    def ceiling(self) -> float:
        """The highest loss that is plainly noise: the range of the usual losses, once more on top of them."""
        usual = self.recent[: -2 * LASTING] or self.recent
        return 2 * max(usual) - min(usual) if usual else -math.inf

    def fault(self, loss: float, *, is_wary: bool = False) -> str | None:
        """How the next loss stands out, if it does. After a rewind or a leap of the weights, less is enough."""
        if not self.recent or loss <= max(self.recent[:LASTING]):
            return None
        if is_wary and loss > WARY * max(abs(self.first[0]), abs(self.recent[0])):
            return SUDDEN
        start = max(map(abs, self.first))
        if loss > RUNAWAY * max(start, 1.0):
            return SUDDEN
        if len(self.recent) < LASTING:
            return None
        high, low = max(self.recent), min(self.recent)
        if loss > high + OUTLANDISH * max(start, abs(high), high - low) > 0:
            return SUDDEN
        usual, last = self.recent[: -2 * LASTING], (*self.recent[1 - LASTING :], loss)
        if len(usual) < 2 * LASTING or min(last) <= self.ceiling:
            return None
        if loss - self.ceiling < (max(self.recent[-2 * LASTING :]) - self.ceiling) / 2:
            return None  # it is well on its way down, as when the model learns targets that have changed
        middle = statistics.median(usual)
        return SUSTAINED if min(last) > middle + UNLEARNT * max(max(self.first) - middle, abs(middle)) else None
