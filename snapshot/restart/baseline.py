"""What a start of a script begins with, as a digest for each path. What the run never changes of it is the script's.

A snapshot leaves such values out, and a restart takes them from the script. Only what may have been drawn at random as
the script started is stored although it never changes, as no later start could make it again.
"""

import collections
import enum
import functools
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, Sampler

from snapshot import Snapshot
from snapshot.blobs import Source
from snapshot.errors import without_passwords
from snapshot.interface import LIGHTNING_RULES, Trainer, Transient, is_a, module_for, stored_callbacks
from snapshot.live.rates import GROUP_RATES, SCHEDULER_RATES
from snapshot.objects.large import FEW, LargeData
from snapshot.objects.nodes import Node, Numbering, Ref, Value, describe, reachable
from snapshot.objects.shapes import shape_of
from snapshot.objects.undo import REGISTRIES, attribute_step, item_step, plain_torch
from snapshot.objects.walk import Walk
from snapshot.objects.withheld import DEEPEST, Digests, Edge, Slot, digest_of, mark, slots_of, with_marks
from snapshot.restart.vocabulary import Vocabulary
from snapshot.trainer.record import contents_of
from snapshot.trainer.secrets import (
    A_WORD,
    is_credential,
    named_texts,
    parameters_of,
    texts_left_out,
    without_copies,
    without_url_passwords,
)

OWNERS = ("model", "datamodule")  # the roots that a script builds, beside its callbacks
OPTIMIZERS, LOADERS = ("optimizers", "schedulers"), ("train_loaders", "val_loaders")  # the roots that a fit builds

_LEAST_DRAWN_SEED = 10**8  # so large a seed comes from the system, the clock or a draw, and is seldom typed
_LONGEST_LIST, _WIDEST_DICT = 8, 100  # a larger container is one value
_OF_A_MODULE = (*REGISTRIES, "_non_persistent_buffers_set")  # `state_dict` is read from these
_OF_WORDS = re.compile(
    "label|class|vocab|tag|categor|token|char|word|name|col|feat|target|itos|id2|idx2", re.IGNORECASE
)
_OF_A_CHOICE = re.compile(r"(\b|_)(loss|criterion|optim|schedul|model|arch|backbone|encoder|activation|task|data)")
_OF_DATA = re.compile(r"(\b|_)(data|csv|image|label)(?!.*(out|cache|tmp))")
_A_HYPERPARAMETER = re.compile(r"(model|datamodule)\.hparams\['\w+'\]")
_NOISE = re.compile(r"\{.*\}|\._(content|val|parent|modules|buffers)\b")  # a callback's key, and the insides of holders


class Owner(enum.IntEnum):
    """Whose a value is, for as long as the run has not changed it. A holder takes the highest of its parts."""

    SCRIPT = 0  # and it is not stored
    SCRIPT_BUT_STORED = 1
    DRAWN = 2  # the run's, unless a restart shows that it has been edited
    RUN = 3


class Listed(NamedTuple):
    """A list of distinct records, which a script may have shuffled or split at random."""

    live: list[Any]
    order: list[str]  # the digests of its items


@attrs.frozen
class Seen:
    """One value as the script began with it."""

    digest: str
    owner: Owner
    is_argument: bool  # it is among the hyperparameters, or kept under the name that a constructor gave it
    is_data: bool
    parts: dict[Slot, str]  # their paths
    indices: list[int] | None  # the first few, if it is a list or array of distinct integers
    text: Any  # the value itself, if it is a string, a path or a list with paths
    first_path: str  # another than its own, if the same object has been met before
    listed: Listed | None  # only at its first path
    vocabulary: Vocabulary | None  # likewise

    @property
    def is_number(self) -> bool:
        """Whether it is a number, a truth value or None, whose digest is the value itself."""
        return "#" not in self.digest


def readable(path: str) -> str:
    """A path as the user would write it."""
    return re.sub(r"\['(\w+)'\]", r".\1", _NOISE.sub("", path))


def is_seeded() -> bool:
    """Whether the script has given torch a fixed seed, and NumPy too if it has drawn from that."""
    if torch.initial_seed() >= _LEAST_DRAWN_SEED:
        return False
    if (numpy := sys.modules.get("numpy.random")) is None:
        return True
    stream = numpy.get_bit_generator()
    is_untouched = stream.state["bit_generator"] != "MT19937" or stream.state["state"]["key"][0] == 1 << 31
    return getattr(stream, "seed_seq", None) is None or bool(is_untouched)


@attrs.frozen
class Place:
    path: str
    name: str = ""  # in its holder
    is_data: bool = False
    is_argument: bool = False
    is_in_bulk: bool = False  # inside a container that counts as one value
    at_least: Owner = Owner.SCRIPT
    depth: int = 0


class OwnerFinder:
    """Goes through the graph of the live objects, and tells whose each value is."""

    def __init__(self, nodes: Sequence[Node], objects: list[Any], digests: Digests, is_seeded: bool | None) -> None:
        self._nodes, self._objects, self._digests, self._is_seeded = nodes, objects, digests, is_seeded
        self._owners: dict[int, Owner] = {}
        self._indices: dict[Value, list[int]] = {}
        self._lists: dict[str, Listed] = {}
        self._vocabularies: dict[str, Vocabulary | None] = {}
        self._paths: dict[Value, str] = {}
        # The attribute with such a config shares them. The run may put a copy there, which an edit must still reach.
        self._parts_of_hyperparameters: dict[Value, dict[Slot, str]] = {}
        self.seen: dict[str, Seen] = {}

    def visit(self, value: Value, place: Place) -> Owner:
        parts: dict[Slot, str] = {}
        if place.at_least is Owner.RUN or place.depth > DEEPEST:
            owner = Owner.RUN
        elif not isinstance(value, Ref):
            is_free = "seed" in place.name or not (place.is_argument or place.is_data or place.is_in_bulk)
            owner = Owner.DRAWN if is_free and isinstance(value, int | float) and not is_round(value) else Owner.SCRIPT
        elif self._has_its_own_root(self._objects[value.index], place):
            owner = Owner.RUN
        elif value.index in self._owners:
            owner = self._owners[value.index]
            parts = self._parts_of_hyperparameters.pop(value, {}) if place.depth == 1 else {}
        else:
            self._owners[value.index] = Owner.RUN  # what a cycle gets
            owner = self._owners[value.index] = self._of_node(value.index, place, parts)
            if _A_HYPERPARAMETER.fullmatch(place.path):
                self._parts_of_hyperparameters[value] = parts
        owner = max(owner, place.at_least)
        if not place.is_in_bulk:
            first_path = self._paths.setdefault(value, place.path) if isinstance(value, Ref) else place.path
            text = _if_text(self._objects[value.index] if isinstance(value, Ref) else value)
            facts = place.is_argument, place.is_data, parts, self._indices.get(value), text, first_path
            orders = self._lists.get(place.path), self._vocabularies.get(place.path)
            self.seen[place.path] = Seen(self._digests.of(value), owner, *facts, *orders)
        return owner

    def _has_its_own_root(self, obj: object, place: Place) -> bool:
        if isinstance(obj, torch.optim.Optimizer | LRScheduler):
            return not place.path.startswith(OPTIMIZERS)
        return place.depth > 0 and is_a(obj, "Callback", "LightningDataModule")

    def _of_node(self, index: int, place: Place, parts: dict[Slot, str]) -> Owner:
        node, obj = self._nodes[index], self._objects[index]
        if node.kind == "generator" or node.detail.get("parameter") or node.detail.get("requires_grad"):
            return Owner.RUN
        for name, number in _numbers_bound_in(obj) if not place.is_in_bulk else ():
            parts[True, name] = path = f"{place.path}.{name}"
            self.visit(number, attrs.evolve(place, path=path, name=name, is_argument=True))
        if node.kind == "reference":  # a restore goes on naming a closure or a handle, whose state it cannot bring back
            is_data = "checksum" in node.detail or place.is_data or place.is_in_bulk
            return Owner.SCRIPT if is_data or node.detail["name"].endswith("<lambda>") else Owner.SCRIPT_BUT_STORED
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
        owner = Owner.SCRIPT_BUT_STORED if is_module else Owner.SCRIPT
        slots = slots_of(node) if node.attributes or Ref in kinds or not is_bulk else ()
        for slot, value in slots:
            is_attribute, name = slot[0], str(slot[1])
            path = "" if is_bulk else place.path + (attribute_step(name) if is_attribute else item_step(slot[1]))
            is_argument = (place.is_argument and not is_module) or (is_attribute and name.lstrip("_") in arguments)
            inner = Place(path, name, is_data, is_argument, is_bulk, _at_least(obj, name, place), place.depth + 1)
            owner = max(owner, self.visit(value, inner))
            if not is_bulk:
                parts[slot] = path
        if node.kind == "list" and is_long and is_data and owner is Owner.SCRIPT and not place.is_in_bulk:
            order = [self._digests.of(each)[-12:] for each in node.items or ()]
            self._lists |= {place.path: Listed(obj, order)} if len(set(order)) == len(order) else {}
        elif not place.is_in_bulk and not _may_be_in_a_chosen_order(node, place):
            self._vocabularies[place.path] = Vocabulary.of(obj, self._digests.salt)
        return Owner.RUN if owner is Owner.DRAWN and not is_bulk else owner

    def _of_array(self, index: int, place: Place) -> Owner:
        if place.is_in_bulk:
            return Owner.SCRIPT if place.is_data else Owner.DRAWN
        numbers = _as_list(self._objects[index])
        if (len(numbers) > _LONGEST_LIST or place.name == "indices") and _are_distinct_ints(numbers):
            self._indices[Ref(index)] = numbers[:FEW]
            return Owner.DRAWN
        if place.is_data:
            return Owner.SCRIPT if self._is_seeded else Owner.DRAWN
        is_typed = 0 < len(numbers) <= FEW and all(type(each) is float and is_round(each) for each in numbers)
        return Owner.SCRIPT_BUT_STORED if is_typed else Owner.DRAWN


def _may_be_in_a_chosen_order(node: Node, place: Place) -> bool:
    """Whether this may be a list of settings, such as augmentations, which the user puts in an order."""
    is_typed = place.is_argument or len(node.items or ()) <= _LONGEST_LIST
    return node.kind == "list" and is_typed and not _OF_WORDS.search(place.name)


def _at_least(holder: object, name: str, place: Place) -> Owner:
    """Whose a part is because of where it is."""
    if place.path.startswith(OPTIMIZERS):
        rates = (
            (*SCHEDULER_RATES, "last_epoch") if isinstance(holder, LRScheduler) else (*GROUP_RATES, *SCHEDULER_RATES)
        )
        return Owner.RUN if name in rates else Owner.SCRIPT  # an edit scales them, as schedules keep changing them
    if isinstance(holder, DataLoader | Sampler) or place.name == "batch_sampler":
        # The place in the epoch is found again by the old size. Lightning sets the epoch.
        return Owner.RUN if name in ("batch_size", "epoch") else Owner.SCRIPT
    return Owner.SCRIPT_BUT_STORED if name in _OF_A_MODULE else Owner.SCRIPT


def _numbers_bound_in(function: object) -> Iterator[tuple[str, float]]:
    """The settings in a partial or a closure. No snapshot holds them, and yet they may be all that tells two runs."""
    bound: dict[Any, Any] = {}
    if isinstance(function, functools.partial):
        bound = dict(enumerate(function.args)) | function.keywords
    elif inspect.isfunction(function):
        with suppress(ValueError, TypeError):  # a variable has no value yet, or a builtin has been wrapped
            bound = dict(inspect.getclosurevars(inspect.unwrap(function)).nonlocals)
    return ((str(name), each) for name, each in bound.items() if type(each) in (bool, int, float) and is_round(each))


def _if_text(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) > _LONGEST_LIST:
        names = [each for each in tree_leaves(value[0]) if isinstance(each, str | os.PathLike)]
        return value if any(map(os.path.exists, names)) else None
    return value if isinstance(value, str | os.PathLike) else None


def _as_list(values: Any) -> list[Any]:
    """The numbers of a list, or of a dense array of one dimension or none."""
    if isinstance(values, list | tuple):
        return list(values)
    is_dense = getattr(values, "layout", torch.strided) is torch.strided and not getattr(values, "is_meta", False)
    is_plain = type(values).__name__ in ("Tensor", "ndarray") and not getattr(values, "is_quantized", False)
    return values.reshape(-1).tolist() if is_plain and is_dense and values.ndim < 2 else []


def _are_distinct_ints(numbers: list[Any]) -> bool:
    return bool(numbers) and type(numbers[0]) is int and len(set(numbers)) == len(numbers)


def is_round(number: float) -> bool:
    """Whether a number looks typed, also as float32 holds it."""
    return abs(number) > 1e300 or math.isclose(number, float(f"{number:.4g}"), rel_tol=1e-7)


class Baseline(Transient):
    """The values that this start has begun with, by path. Each root is read where every start can read it alike."""

    def __init__(self, notes: dict[str, Any]) -> None:
        """The `notes` are those of the last start, if there was one."""
        self.salt = notes.get("salt") or os.urandom(16).hex()
        self.renumbered: list[str] = []  # the vocabularies that have been given the last start's order
        self._word_orders: dict[str, list[str]] = notes.get("words", {})
        self.seen: dict[str, Seen] = {}
        self.secrets: set[str] = set()  # which may be renewed, and are never stored
        self._left_out: dict[str, str] = {}  # the strings among the arguments, which are never stored either
        self.from_hooks: set[str] | None = None  # the paths that `on_fit_start` has set, once that is known
        self.is_seeded: bool | None = None
        self._large: dict[int, LargeData] = {}  # by `id`, so that large data is read once
        self._left_by_fit: dict[str, str] = {}  # the digests, from the end of one fit until the next has read them
        self._stand_ins: dict[str, str] = {}  # a value's digest before the sanity check, by the one after it

    @property
    def lists(self) -> dict[str, Listed]:
        return {path: each.listed for path, each in self.seen.items() if each.listed}

    def end_fit(self, trainer: Trainer, roots: Mapping[str, Any]) -> None:
        """Note what a fit has left, so that the next one can tell what the script has set since."""
        if not self._left_by_fit:  # or this fit has failed before it could look
            self._stand_ins = {}
            self._left_by_fit = self.digests_now(trainer, roots)
        self._large.clear()

    def discount_sanity_check(self, before: dict[str, str], after: dict[str, str]) -> None:
        """Have the loaders be read as if that check had filled none of their caches, since a restart makes none."""
        self._stand_ins = {after[path]: old for path, old in before.items() if after.get(path, old) != old}

    def digests_now(self, trainer: Trainer, roots: Mapping[str, Any]) -> dict[str, str]:
        return {path: each.digest for path, each in self._look_at(trainer, roots).items()}

    def forget_what_a_fit_builds(self) -> None:
        self.seen = {path: each for path, each in self.seen.items() if not path.startswith(OPTIMIZERS + LOADERS)}

    def read(self, trainer: Trainer, roots: Mapping[str, Any]) -> None:
        """Add the roots that are new. What has changed in the others is stored from now on, whatever it holds then.

        A restart's hooks change it again before the snapshot is written over it, so the script's value is not at hand.
        """
        if self.is_seeded is None:
            self.is_seeded = is_seeded()
            self._left_out = texts_left_out(roots["model"], roots["datamodule"])
            self.secrets = {text for name, text in self._left_out.items() if not _is_a_setting(name, text)}
        now = self._look_at(trainer, roots)
        if self._renumber(now):
            now = self._look_at(trainer, roots)
        new_roots = tuple(name for name in roots if name not in self.seen)
        if self._left_by_fit:
            self._add_edits_between_fits({path: each for path, each in now.items() if not path.startswith(new_roots)})
        known = {path: each for path, each in self.seen.items() if path.startswith(tuple(roots))}
        changed = {path for path, old in known.items() if path not in now or now[path].digest != old.digest}
        aliases = {now[path].digest for path in changed & now.keys()}
        new = {path: each for path, each in now.items() if path.startswith(new_roots) and path not in self.seen}
        self.seen |= new
        texts = ((readable(path), each.text) for path, each in now.items() if isinstance(each.text, str))
        self.secrets.update(text for name, text in texts if is_credential(name, text))
        for path in changed | {path for path, each in new.items() if each.digest in aliases}:
            self.seen[path] = attrs.evolve(self.seen[path], owner=max(self.seen[path].owner, Owner.SCRIPT_BUT_STORED))

    def _renumber(self, now: dict[str, Seen]) -> bool:
        """Put back the order of the vocabularies that are read for the first time. Return whether any had another."""
        count = len(self.renumbered)
        for path, each in now.items():
            order = self._word_orders.pop(self.key_of(path), None) if each.vocabulary else None
            if order and each.vocabulary and each.vocabulary.renumber(order):
                self.renumbered.append(readable(path))
        return len(self.renumbered) > count

    def _add_edits_between_fits(self, now: dict[str, Seen]) -> None:
        """Numbers and strings are the script's. A holder is then judged by its parts, which the run may have added."""
        left, self._left_by_fit = self._left_by_fit, {}
        for path, new in now.items():
            is_set = left.get(path) != new.digest
            if is_set and not new.parts and (new.text is not None or new.is_number):
                self.seen[path] = new
            elif path not in self.seen or (is_set and new.parts):
                self.seen[path] = attrs.evolve(new, owner=Owner.RUN)

    def read_after_start_hooks(self, trainer: Trainer, roots: Mapping[str, Any]) -> None:
        """Add the strings and the numbers that `on_fit_start` has set, as every start sets them again."""
        if self.from_hooks is not None:  # a later fit of the same model, which the run has changed since
            return
        self.from_hooks = set()
        for path, new in self._look_at(trainer, roots).items():
            old = self.seen.get(path)
            if old is not None and old.digest == new.digest:
                continue
            if new.parts:
                self.seen[path] = attrs.evolve(new, owner=Owner.RUN)
            elif old and old.is_argument and old.digest != "None" and path.startswith(OWNERS):
                continue  # a search has replaced it
            elif new.text is not None:
                self.seen[path] = new
            elif new.is_number:  # it may be the time, or the step that this start has resumed at
                self.seen[path] = attrs.evolve(new, owner=Owner.SCRIPT_BUT_STORED if new.is_argument else Owner.DRAWN)
                self.from_hooks.add(path)
            elif old is None:
                self.seen[path] = attrs.evolve(new, owner=Owner.RUN)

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
            digests = Digests.lent(nodes, walk.sources, self.salt)
            digests.in_place_of = self._stand_ins
            finder = OwnerFinder(nodes, numbering.objects, digests, self.is_seeded)
            for name, value in values.items():
                finder.visit(value, Place(name, is_data=name in LOADERS))
        return finder.seen

    def key_of(self, path: str) -> str:
        """A path as it is stored. The keys of a dict may be as private as its values."""
        return digest_of(path, self.salt)

    def notes(self) -> dict[str, Any]:
        """What the next start compares its own with."""
        digests = {self.key_of(path): each.digest for path, each in self.seen.items()}
        orders = {self.key_of(path): each.order for path, each in self.lists.items()}
        vocabularies = {path: each.vocabulary for path, each in self.seen.items() if each.vocabulary}
        words = {self.key_of(path): each.order for path, each in vocabularies.items()}
        return {"salt": self.salt, "digests": digests, "orders": orders, "words": words}

    def withholding(self, callbacks: dict[str, str]) -> Callable[[Snapshot, list[Source]], list[Node]]:
        """A function for another thread, which gives a snapshot's nodes without the script's values and secrets."""
        seen, secrets = dict(self.seen), self.secrets.union(self._left_out.values())

        def nodes_of(snapshot: Snapshot, sources: list[Source]) -> list[Node]:
            nodes, roots = without_url_passwords(list(contents_of(snapshot).nodes)), roots_in(snapshot, callbacks)
            nodes = with_marks(nodes, _marks_of_the_script(nodes, roots, seen, Digests.lent(nodes, sources, self.salt)))
            of_the_run = named_texts(nodes, reachable(nodes, roots.values()))
            fetched = {text for _, name, text in of_the_run if _is_secret(name, text)}
            return without_copies(nodes, secrets | fetched, self._left_out, self.salt)

        return nodes_of


def callbacks_by_key(trainer: Trainer) -> dict[str, Any]:
    """The callbacks by `state_key`, numbered where they share one. Those that only display are left out."""
    counts, found = collections.Counter[str](), {}
    for callback in stored_callbacks(trainer).values():
        if not is_a(callback, "ModelSummary"):
            key = str(callback.state_key).partition(", 'epochs': ")[0]  # a finder's are an argument like any other
            key += "}" * (key.count("{") - key.count("}"))
            counts[key] += 1
            found[key if counts[key] == 1 else f"{key} {counts[key]}"] = callback
    return found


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


def _marks_of_the_script(
    nodes: Sequence[Node], roots: dict[str, Value], seen: dict[str, Seen], digests: Digests
) -> dict[Edge, Node]:
    """A mark for each value of a snapshot that belongs to the script, and is still as the script began with it."""
    marks: dict[Edge, Node] = {}
    queue = [(seen[path], root) for path, root in roots.items() if path in seen and path not in OPTIMIZERS]
    for holder, value in queue:
        if not (holder.parts and isinstance(value, Ref)):
            continue
        for slot, held in slots_of(nodes[value.index]):
            if slot not in holder.parts:
                continue
            part = seen[holder.parts[slot]]
            if part.owner is Owner.SCRIPT and _tells(nodes, held) and digests.of(held) == part.digest:
                marks[value.index, slot] = mark(part.digest)
            else:
                queue.append((part, held))
    return marks


def _is_a_setting(name: str, text: str) -> bool:
    """Whether a string that the hyperparameters leave out tells one run from another, as a loss's name or data do."""
    name = name.partition(".")[2]
    if os.path.exists(text):
        return bool(_OF_DATA.search(name))
    return bool(_OF_A_CHOICE.search(name) and A_WORD.fullmatch(text)) and not is_credential(name, text)


def _is_secret(name: str, text: str) -> bool:
    return is_credential(name, text) or ("://" in text and without_passwords(text) != text)


def _tells(nodes: Sequence[Node], value: Value) -> bool:
    """Whether a value is worth withholding. A lone number is not, and a reader of `states()` counts on it."""
    if not isinstance(value, Ref):
        return isinstance(value, str) and bool(value)
    node = nodes[value.index]
    is_a_number = node.kind == "atom" and node.class_name.startswith(("int", "uint", "float"))  # NumPy's too
    return node.items != [] and not is_a_number
