"""Take a bad batch back from what its forward passes have changed before their loss could be seen."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from snapshot.interface import Trainer
from snapshot.live.run_state import logged_sums
from snapshot.recovery.health import Health, floats_in, is_a_normaliser, norms_of

LARGEST_STATISTIC = 1 << 20  # bytes. It is copied before each update, and larger buffers are mostly fixed tables

Noted = tuple[dict[str, Any], str, Any]  # a value, with the table and the name that it is under


class ForwardUndo:
    """The running statistics of BatchNorm and of the user's own layers, and the logged sums."""

    def __init__(self, trainer: Trainer, health: Health) -> None:
        self._health, self._logged = health, logged_sums(trainer)
        self._places = list(_places_of_own_statistics(trainer.lightning_module))
        self.has_statistics = bool(self._places or health.running_statistics)
        self._values: list[Noted] = []
        self._tensors: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []
        self._forms: list[tuple[torch.Size, torch.dtype]] = []
        self._sums: dict[str, dict[str, Any]] = {}
        self.note()

    def note(self) -> None:
        """Take them as they are now. This runs before each update, so it must be quick where there are none."""
        self._is_unfinished = False
        if self.has_statistics:
            self._values = [(table, name, table.get(name)) for table, name in self._places]
            self._values = [place for place in self._values if _may_be_a_statistic(place[2])]
            own = [value for *_, value in self._values if isinstance(value, torch.Tensor) and not value.requires_grad]
            self._copy(self._health.running_statistics + own)
        if self._logged:  # Lightning replaces the tensors of these sums, so none needs a copy
            self._sums = {key: vars(each).copy() for key, each in self._logged.items()}

    def _copy(self, tensors: list[torch.Tensor]) -> None:
        """Into the last copies if they still fit, as making new ones takes six times as long."""
        self._tensors, forms = tensors, [(each.shape, each.dtype) for each in tensors]
        if forms != self._forms:
            self._forms, self._copies = forms, [each.clone() for each in tensors]
        elif tensors:
            torch._foreach_copy_(self._copies, tensors)

    def has_been_ruined(self) -> bool:
        """Whether a tensor has become NaN, or one of BatchNorm's infinite. A mask is infinite on purpose."""
        if not math.isfinite(sum(_sizes(self._health.running_statistics))):
            return True
        before = [*self._copies, *(value for *_, value in self._values if isinstance(value, tuple))]
        now = [table.get(name) for table, name, _ in self._values if not isinstance(table.get(name), float)]
        return sum(map(math.isnan, _sizes(now))) > sum(map(math.isnan, _sizes(before)))

    def undo(self) -> None:
        """Plain attributes keep their values until `finish`, as the hooks that end this batch may read them."""
        self.mend_logged_means()
        self._put_back(attributes=False)
        self._is_unfinished = True

    def finish(self) -> None:
        """After those hooks, which may have brought the batch into the statistics once more."""
        if self._is_unfinished:
            self._put_back(attributes=True)
            self._is_unfinished = False

    def _put_back(self, *, attributes: bool) -> None:
        for table, name, value in self._not_rebuilt():
            if attributes or "_buffers" not in table:  # only a module's `__dict__` has that key
                table[name] = value
        for live, sound in zip(self._tensors, self._copies, strict=True):
            if live.shape == sound.shape and not torch.equal(live, sound):  # a fixed table may not be writable
                live.data.copy_(sound)

    def _not_rebuilt(self) -> Iterator[Noted]:
        """A sound value of another kind or shape is a cache, and the model knows that it has built it."""
        for table, name, value in (each for each in self._values if each[1] in each[0]):
            now = table[name]
            is_alike = type(now) is type(value) and getattr(now, "shape", ()) == getattr(value, "shape", ())
            if is_alike or any(map(math.isnan, _sizes([now]))):
                yield table, name, value

    def mend_logged_means(self) -> None:
        """Take back what has made a running mean not finite, or EarlyStopping would end the run that has been saved."""
        for key, each in self._logged.items():
            if each.is_tensor and each.meta.on_epoch and each.meta.is_mean_reduction and not each.value.isfinite():
                for name in ("value", "cumulated_batch_size"):
                    before = self._sums[key][name] if key in self._sums else torch.zeros_like(getattr(each, name))
                    setattr(each, name, before)


def _places_of_own_statistics(model: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The buffers and the public attributes in which the user's layers may keep a centre, a codebook or a baseline."""
    for module in model.modules():
        is_a_metric = hasattr(module, "add_state")
        if is_a_metric or is_a_normaliser(module) or isinstance(module, torch.jit.ScriptModule):
            continue
        yield from ((module._buffers, name) for name, each in module._buffers.items() if _may_be_a_statistic(each))
        if not type(module).__module__.startswith("torch."):
            frozen = (name for name, each in module._parameters.items() if each is not None and not each.requires_grad)
            yield from ((module._parameters, name) for name in frozen)
            public = (name for name, each in vars(module).items() if name[0] != "_" and _may_be_a_statistic(each))
            yield from ((vars(module), name) for name in public)


def _may_be_a_statistic(value: Any) -> bool:
    if type(value) is tuple:  # as an LSTM's state is
        return len(value) == 2 and all(type(each) is torch.Tensor for each in value)
    if type(value) not in (torch.Tensor, nn.Parameter):
        return value is None or type(value) is float
    return value.is_floating_point() and value.layout is torch.strided and value.nbytes <= LARGEST_STATISTIC


def _sizes(values: Sequence[Any]) -> list[float]:
    leaves = tree_leaves(values)
    tensors = [each.detach() for each in floats_in(leaves)]
    return [*norms_of(tensors), *(each for each in leaves if isinstance(each, float))]
