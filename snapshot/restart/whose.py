"""Tell whose each value is that a script begins with: its own, or the run's, as weights and random draws are."""

import enum
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from snapshot.interface import is_a
from snapshot.live.rates import GROUP_RATES, SCHEDULER_RATES
from snapshot.objects.large import FEW
from snapshot.objects.nodes import Node, Ref, Value
from snapshot.objects.undo import REGISTRIES, attribute_step, item_step
from snapshot.objects.withheld import Digests, Slot, slots_of
from snapshot.trainer.capture import parameters_of

OPTIMIZERS, LOADERS = ("optimizers", "schedulers"), ("train_loaders", "val_loaders")  # the roots that a fit builds

_DEEPEST = 20
_LONGEST_LIST, _WIDEST_DICT = 8, 100  # a larger container is one value
_RATES = {*GROUP_RATES, *SCHEDULER_RATES, "last_epoch"}  # an edit scales them, as schedules keep changing them
_OF_A_MODULE = (*REGISTRIES, "_non_persistent_buffers_set")  # `state_dict` is read from these


class Whose(enum.IntEnum):
    """Whose a value is, for as long as the run has not changed it. A holder takes the highest of its parts."""

    SCRIPT = 0  # and it is not stored
    SCRIPT_BUT_STORED = 1
    DRAWN = 2  # the run's, unless a restart shows that it has been edited
    RUN = 3


@attrs.frozen
class Seen:
    """One value as the script began with it."""

    digest: str
    whose: Whose
    is_argument: bool  # it is among the hyperparameters, or kept under the name that a constructor gave it
    is_data: bool
    parts: dict[Slot, str]  # their paths
    indices: list[int] | None  # the first few, if it is a list or array of distinct integers

    @property
    def form(self) -> str:
        return self.digest.rpartition("#")[0]


class Listed(NamedTuple):
    """A list of distinct records, which a script may have shuffled or split at random."""

    live: list[Any]
    order: list[str]  # the digests of its items


def is_seeded() -> bool:
    """Whether the script has seeded torch, and NumPy if it has drawn from that. No one types a seed of 64 bits."""
    numpy = sys.modules.get("numpy.random")
    if numpy is None:
        return torch.initial_seed() < 2**32
    stream = numpy.get_bit_generator()
    is_untouched = stream.state["bit_generator"] != "MT19937" or stream.state["state"]["key"][0] == 1 << 31
    return torch.initial_seed() < 2**32 and (getattr(stream, "seed_seq", None) is None or bool(is_untouched))


@attrs.frozen
class Place:
    path: str
    name: str = ""  # in its holder
    is_data: bool = False
    is_argument: bool = False
    is_in_bulk: bool = False  # inside a container that counts as one value
    at_least: Whose = Whose.SCRIPT
    depth: int = 0


class Sorting:
    """Goes through the graph of the live objects, and tells whose each value is."""

    def __init__(self, nodes: Sequence[Node], objects: list[Any], digests: Digests, is_seeded: bool | None) -> None:
        self._nodes, self._objects, self._digests, self._is_seeded = nodes, objects, digests, is_seeded
        self._whose: dict[int, Whose] = {}
        self._indices: dict[Value, list[int]] = {}
        self.seen: dict[str, Seen] = {}
        self.lists: dict[str, Listed] = {}

    def visit(self, value: Value, place: Place) -> Whose:
        parts: dict[Slot, str] = {}
        if place.at_least is Whose.RUN or place.depth > _DEEPEST:
            whose = Whose.RUN
        elif not isinstance(value, Ref):
            is_free = "seed" in place.name or not (place.is_argument or place.is_data or place.is_in_bulk)
            whose = Whose.DRAWN if is_free and isinstance(value, int | float) and not _is_round(value) else Whose.SCRIPT
        elif self._has_its_own_root(self._objects[value.index], place):
            whose = Whose.RUN
        elif value.index in self._whose:
            whose = self._whose[value.index]
        else:
            self._whose[value.index] = Whose.RUN  # what a cycle gets
            whose = self._whose[value.index] = self._of_node(value.index, place, parts)
        whose = max(whose, place.at_least)
        if not place.is_in_bulk:
            digest, indices = self._digests.of(value), self._indices.get(value)
            self.seen[place.path] = Seen(digest, whose, place.is_argument, place.is_data, parts, indices)
        return whose

    def _has_its_own_root(self, obj: object, place: Place) -> bool:
        if isinstance(obj, torch.optim.Optimizer | LRScheduler):
            return not place.path.startswith(OPTIMIZERS)
        return place.depth > 0 and is_a(obj, "Callback", "LightningDataModule")

    def _of_node(self, index: int, place: Place, parts: dict[Slot, str]) -> Whose:
        node, obj = self._nodes[index], self._objects[index]
        if node.kind == "generator" or node.detail.get("parameter") or node.detail.get("requires_grad"):
            return Whose.RUN
        if node.kind == "reference":  # a restore goes on naming a lambda or a handle that it cannot bring back
            return Whose.SCRIPT if "checksum" in node.detail or place.is_in_bulk else Whose.SCRIPT_BUT_STORED
        kinds = set(map(type, node.items or ()))
        is_long = len(node.items or ()) > (_LONGEST_LIST if node.keys is None else _WIDEST_DICT)
        is_numbers = node.kind in ("list", "tuple") and kinds in ({int}, {float})
        if node.kind in ("tensor", "array") or (is_numbers and (is_long or place.name == "indices")):
            return self._of_array(index, place)
        is_module = node.detail.get("module", False)
        is_data = isinstance(obj, Dataset | DataLoader | Sampler) or is_a(obj, "LightningDataModule")
        is_data = is_data or (place.is_data and not is_module)
        is_bulk = is_long or node.kind in ("set", "frozenset") or Ref in map(type, node.keys or ())
        is_bulk = place.is_in_bulk or (is_bulk and place.name not in REGISTRIES)
        arguments = parameters_of(obj) | {"hparams", "hparams_initial"} if node.attributes and not is_bulk else ()
        whose = Whose.SCRIPT_BUT_STORED if is_module else Whose.SCRIPT
        for slot, value in slots_of(node) if node.attributes or Ref in kinds or not is_bulk else ():
            is_attribute, name = slot[0], str(slot[1])
            path = "" if is_bulk else place.path + (attribute_step(name) if is_attribute else item_step(slot[1]))
            is_argument = (place.is_argument and not is_module) or (is_attribute and name.lstrip("_") in arguments)
            inner = Place(path, name, is_data, is_argument, is_bulk, _at_least(obj, name, place), place.depth + 1)
            whose = max(whose, self.visit(value, inner))
            if not is_bulk:
                parts[slot] = path
        if node.kind == "list" and is_long and is_data and whose is Whose.SCRIPT and not place.is_in_bulk:
            order = [self._digests.of(each)[-12:] for each in node.items or ()]
            self.lists |= {place.path: Listed(obj, order)} if len(set(order)) == len(order) else {}
        return Whose.RUN if whose is Whose.DRAWN and not is_bulk else whose

    def _of_array(self, index: int, place: Place) -> Whose:
        if place.is_in_bulk:
            return Whose.SCRIPT if place.is_data else Whose.DRAWN
        numbers = _as_list(self._objects[index])
        if (len(numbers) > _LONGEST_LIST or place.name == "indices") and _are_distinct_ints(numbers):
            self._indices[Ref(index)] = numbers[:FEW]
            return Whose.DRAWN
        if place.is_data:
            return Whose.SCRIPT if self._is_seeded else Whose.DRAWN
        is_typed = 0 < len(numbers) <= FEW and all(type(each) is float and _is_round(each) for each in numbers)
        return Whose.SCRIPT_BUT_STORED if is_typed else Whose.DRAWN


def _at_least(holder: object, name: str, place: Place) -> Whose:
    """Whose a part is because of where it is."""
    if place.path.startswith(OPTIMIZERS):
        return Whose.RUN if name in _RATES else Whose.SCRIPT
    if isinstance(holder, DataLoader | Sampler) or place.name == "batch_sampler":
        # The place in the epoch is found again by the old size. Lightning sets the epoch.
        return Whose.RUN if name in ("batch_size", "epoch") else Whose.SCRIPT
    return Whose.SCRIPT_BUT_STORED if name in _OF_A_MODULE else Whose.SCRIPT


def _as_list(values: Any) -> list[Any]:
    """The numbers of a list, or of a dense array of one dimension or none."""
    if isinstance(values, list | tuple):
        return list(values)
    is_dense = getattr(values, "layout", torch.strided) is torch.strided and not getattr(values, "is_meta", False)
    is_plain = type(values).__name__ in ("Tensor", "ndarray") and not getattr(values, "is_quantized", False)
    return values.reshape(-1).tolist() if is_plain and is_dense and values.ndim < 2 else []


def _are_distinct_ints(numbers: list[Any]) -> bool:
    return bool(numbers) and type(numbers[0]) is int and len(set(numbers)) == len(numbers)


def _is_round(number: float) -> bool:
    """Whether a number looks typed, also as float32 holds it."""
    return abs(number) > 1e300 or math.isclose(number, float(f"{number:.4g}"), rel_tol=1e-7)
