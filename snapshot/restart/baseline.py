"""What a start of a script begins with, as a digest for each path. What the run never changes of it is the script's.

A snapshot leaves such values out, and a restart takes them from the script. Only what may have been drawn at random as
the script started is stored although it never changes, as no later start could make it again.
"""

import enum
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from snapshot import Snapshot
from snapshot.adapter import module_for
from snapshot.blobs import Blob, Source
from snapshot.interface import LIGHTNING_RULES, Trainer, Transient, is_a
from snapshot.live.rates import GROUP_RATES, SCHEDULER_RATES
from snapshot.objects.large import FEW, LargeData
from snapshot.objects.nodes import Node, Numbering, Ref, Value, describe
from snapshot.objects.paths import REGISTRIES, attribute, step
from snapshot.objects.shapes import shape_of
from snapshot.objects.undo import plain_torch
from snapshot.objects.walk import Walk
from snapshot.objects.withheld import Edge, Slot, blobs_of, digest_of, is_mark, mark, slots_of, with_marks
from snapshot.trainer.record import contents_of
from snapshot.trainer.secrets import copies_of, left_out_strings, marks_for, parameters_of

OPTIMIZERS, LOADERS = ("optimizers", "schedulers"), ("train_loaders", "val_loaders")  # the roots that a fit builds

_DEEPEST = 40
_LONGEST_LIST, _WIDEST_DICT = 8, 100  # a larger container is one value
_MOST_READ = 32 << 20  # bytes. A larger array that is not large data is a copy of the weights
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

    digest: str  # a number's is that number. Any other is its class and shape, a `#`, and a hash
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


class Digests:
    """The digests of the values in one graph. Parameters and generators go by their class alone."""

    def __init__(self, nodes: Sequence[Node], read: Callable[[Blob], bytes], salt: str) -> None:
        self._nodes, self._read, self._salt = nodes, read, salt
        self._known: dict[int, str] = {}

    @classmethod
    def lent(cls, nodes: Sequence[Node], sources: list[Source], salt: str) -> "Digests":
        lenders = dict(sources)

        def read(blob: Blob) -> bytes:
            view, _owner = lenders[blob]()
            return bytes(view)

        return cls(nodes, read, salt)

    def of(self, value: Value, depth: int = _DEEPEST) -> str:
        if not isinstance(value, Ref):
            return f"#{digest_of(value, self._salt)}" if isinstance(value, str) else repr(value)
        node = self._nodes[value.index]
        if is_mark(node):
            return node.detail["withheld"]
        if value.index not in self._known:
            self._known[value.index] = form = f"{node.class_name}{_shape_of(node) or ''}#"  # what a cycle gets
            if depth and node.kind != "generator" and not node.detail.get("parameter"):
                self._known[value.index] = form + digest_of(repr(self._contents(node, depth - 1)), self._salt)
        return self._known[value.index]

    def _contents(self, node: Node, depth: int) -> list[object]:
        if node.kind in ("tensor", "array"):
            return [digest_of(self._read(each), self._salt) for each in blobs_of(node)[:1] if each.size <= _MOST_READ]
        lists = (node.keys or (), node.items or (), [node.attributes[name] for name in sorted(node.attributes)])
        held = [[self.of(each, depth) if type(each) in (Ref, str) else each for each in values] for values in lists]
        return [node.detail, sorted(node.attributes), held]


def _shape_of(node: Node) -> list[int]:
    if node.kind == "tensor":
        return list(node.detail["values"].shape)
    return node.detail.get("shape", [len(node.items or ())] if node.kind in ("list", "tuple") else [])


class Baseline(Transient):
    """The values that this start has begun with, by path. Each root is read where every start can read it alike."""

    def __init__(self, salt: str | None) -> None:
        self.salt = salt or os.urandom(16).hex()
        self.seen: dict[str, Seen] = {}
        self.lists: dict[str, Listed] = {}
        self.secrets: set[str] = set()
        self.is_seeded: bool | None = None
        self._large: dict[int, LargeData] = {}  # by `id`, so that large data is read once

    def forget(self, *roots: str) -> None:
        self.seen = {path: each for path, each in self.seen.items() if not path.startswith(roots)}
        self.lists = {path: each for path, each in self.lists.items() if path in self.seen}
        self._large.clear()

    def read(self, trainer: Trainer, roots: Mapping[str, Any]) -> None:
        """Add the roots that are new. What has changed in the others is stored from now on, whatever it holds then.

        A restart's hooks change it again before the snapshot is written over it, so the script's value is not at hand.
        """
        if self.is_seeded is None:
            self.is_seeded = _is_seeded()
            self.secrets = {text for each in roots.values() for text in left_out_strings(each).values()}
        now = self._look_at(trainer, roots)
        known = {path: each for path, each in self.seen.items() if path.startswith(tuple(roots))}
        changed = {path for path, old in known.items() if path not in now or now[path].digest != old.digest}
        aliases = {now[path].digest for path in changed & now.keys()}
        new_roots = tuple(name for name in roots if name not in self.seen)
        new = {path: each for path, each in now.items() if path.startswith(new_roots) and path not in self.seen}
        self.seen |= new
        for path in changed | {path for path, each in new.items() if each.digest in aliases}:
            self.seen[path] = attrs.evolve(self.seen[path], whose=max(self.seen[path].whose, Whose.SCRIPT_BUT_STORED))

    def _look_at(self, trainer: Trainer, roots: Mapping[str, Any]) -> dict[str, Seen]:
        walk = Walk(roots, rules=LIGHTNING_RULES, stop_at=(module_for(trainer).Trainer,), checks=False)
        numbering, shape = Numbering(), functools.cache(functools.partial(shape_of, rules=LIGHTNING_RULES))
        values = {name: numbering.value(each) for name, each in roots.items()}
        with plain_torch():
            for entry in walk.log.data:
                if id(entry.obj) not in self._large:
                    self._large[id(entry.obj)] = LargeData(entry.obj, shape, keeps_copies=False)
                entry.large = self._large[id(entry.obj)]
            nodes = describe(walk.log, numbering)
            sorting = _Sorting(nodes, numbering.objects, Digests.lent(nodes, walk.sources, self.salt), self.is_seeded)
            for name, value in values.items():
                sorting.visit(value, _Place(name, is_data=name in LOADERS))
        self.lists |= {path: each for path, each in sorting.lists.items() if path not in self.seen}
        return sorting.seen

    def key_of(self, path: str) -> str:
        """A path as it is stored. The keys of a dict may be as private as its values."""
        return digest_of(path, self.salt)

    def notes(self) -> dict[str, Any]:
        """What the next start compares its own with."""
        digests = {self.key_of(path): each.digest for path, each in self.seen.items()}
        orders = {self.key_of(path): each.order for path, each in self.lists.items()}
        return {"salt": self.salt, "digests": digests, "orders": orders}

    def withholding(self, callbacks: dict[str, str]) -> Callable[[Snapshot, list[Source]], list[Node]]:
        """A function for another thread, which gives a snapshot's nodes without what belongs to the script."""
        seen = dict(self.seen)

        def nodes_of(snapshot: Snapshot, sources: list[Source]) -> list[Node]:
            nodes = contents_of(snapshot).nodes
            digests, marks = (
                Digests.lent(nodes, sources, self.salt),
                marks_for(copies_of(self.secrets, nodes), self.salt),
            )
            roots = roots_in(snapshot, callbacks)
            queue = [(path, roots[path]) for path in roots if path in seen and path not in OPTIMIZERS]
            for holder, value in queue:
                for edge, path, held in parts_in(nodes, value, seen[holder]):
                    if (
                        seen[path].whose is Whose.SCRIPT
                        and _tells(nodes, held)
                        and digests.of(held) == seen[path].digest
                    ):
                        marks[edge] = mark(seen[path].digest)
                    elif seen[path].parts:
                        queue.append((path, held))
            return with_marks(nodes, marks)

        return nodes_of


def roots_in(snapshot: Snapshot, callbacks: dict[str, str]) -> dict[str, Value]:
    """A snapshot's values by the names of a baseline's roots. `callbacks` has their names there, by their keys."""
    held = snapshot.callbacks.callbacks
    by_name = dict(slots_of(contents_of(snapshot).nodes[held.index])) if isinstance(held, Ref) else {}
    return {
        "datamodule": snapshot.data.datamodule,
        "model": snapshot.model.module,
        **{key: by_name.get((False, name)) for key, name in callbacks.items()},
        **{name: getattr(snapshot.data, name) for name in LOADERS},
        **{name: getattr(snapshot.optimizers, name) for name in OPTIMIZERS},
    }


def parts_in(nodes: Sequence[Node], value: Value, seen: Seen) -> Iterator[tuple[Edge, str, Value]]:
    """The parts of `seen` that a stored value has too: where each is, its path, and what it holds."""
    if isinstance(value, Ref) and seen.parts:
        slots = dict(slots_of(nodes[value.index]))
        yield from (((value.index, slot), path, slots[slot]) for slot, path in seen.parts.items() if slot in slots)


def _tells(nodes: Sequence[Node], value: Value) -> bool:
    """Whether a value is worth withholding. A lone number is not, and a reader of `states()` counts on it."""
    if not isinstance(value, Ref):
        return isinstance(value, str) and bool(value)
    node = nodes[value.index]
    return node.items != [] and node.detail.get("codec") != "float"


def _is_seeded() -> bool:
    """Whether the script has seeded torch, and NumPy if it has drawn from that. No one types a seed of 64 bits."""
    numpy = sys.modules.get("numpy.random")
    if numpy is None:
        return torch.initial_seed() < 2**32
    stream = numpy.get_bit_generator()
    is_untouched = stream.state["bit_generator"] != "MT19937" or stream.state["state"]["key"][0] == 1 << 31
    return torch.initial_seed() < 2**32 and (getattr(stream, "seed_seq", None) is None or bool(is_untouched))


@attrs.frozen
class _Place:
    path: str
    name: str = ""  # in its holder
    is_data: bool = False
    is_argument: bool = False
    is_in_bulk: bool = False  # inside a container that counts as one value
    at_least: Whose = Whose.SCRIPT
    depth: int = 0


class _Sorting:
    """Goes through the graph of the live objects, and tells whose each value is."""

    def __init__(self, nodes: Sequence[Node], objects: list[Any], digests: Digests, is_seeded: bool | None) -> None:
        self._nodes, self._objects, self._digests, self._is_seeded = nodes, objects, digests, is_seeded
        self._whose: dict[int, Whose] = {}
        self._indices: dict[Value, list[int]] = {}
        self.seen: dict[str, Seen] = {}
        self.lists: dict[str, Listed] = {}

    def visit(self, value: Value, place: _Place) -> Whose:
        parts: dict[Slot, str] = {}
        if place.at_least is Whose.RUN or place.depth > _DEEPEST // 2:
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

    def _has_its_own_root(self, obj: object, place: _Place) -> bool:
        if isinstance(obj, torch.optim.Optimizer | LRScheduler):
            return not place.path.startswith(OPTIMIZERS)
        return place.depth > 0 and is_a(obj, "Callback", "LightningDataModule")

    def _of_node(self, index: int, place: _Place, parts: dict[Slot, str]) -> Whose:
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
            path = "" if is_bulk else place.path + (attribute(name) if is_attribute else step(slot[1]))
            is_argument = (place.is_argument and not is_module) or (is_attribute and name.lstrip("_") in arguments)
            inner = _Place(path, name, is_data, is_argument, is_bulk, _at_least(obj, name, place), place.depth + 1)
            whose = max(whose, self.visit(value, inner))
            if not is_bulk:
                parts[slot] = path
        if node.kind == "list" and is_long and is_data and whose is Whose.SCRIPT and not place.is_in_bulk:
            order = [self._digests.of(each)[-12:] for each in node.items or ()]
            self.lists |= {place.path: Listed(obj, order)} if len(set(order)) == len(order) else {}
        return Whose.RUN if whose is Whose.DRAWN and not is_bulk else whose

    def _of_array(self, index: int, place: _Place) -> Whose:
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


def _at_least(holder: object, name: str, place: _Place) -> Whose:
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
