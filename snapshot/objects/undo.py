"""The undo log: what every reachable object held, to be put back in place."""

import collections
import gc
import io
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from snapshot.blobs import Reader, reading
from snapshot.errors import MOST_LISTED, StorageError, listing, warn
from snapshot.objects.large import LargeData
from snapshot.objects.rng import SavedRNG
from snapshot.objects.shapes import (
    ATOM_TYPES,
    CONTAINERS,
    TORCH_RULES,
    Rules,
    Shape,
    Unwalked,
    write_attributes,
    write_items,
)
from snapshot.objects.tensors import SavedArray, SavedSequence, SavedTensor
from snapshot.signals import uninterrupted

Saved = SavedTensor | SavedArray | SavedSequence | SavedRNG

# A module shows the contents of these as its own attributes, and so do paths.
REGISTRIES = ("_parameters", "_buffers", "_modules")
# Attributes that users know by the name of a property.
_PUBLIC_NAMES = {"_hparams": "hparams", "_hparams_initial": "hparams_initial"}
_LONGEST_PATH = 400

_REPLACEABLE = ("dict", "ordered", "list", "deque")

_MANY_NEW_OBJECTS = 20_000
_COLLECT_EVERY = 32
_promotions = itertools.count(1)


@attrs.define(eq=False, slots=False)
class Entry:
    """One object as it was."""

    obj: Any
    cls: type
    shape: Shape
    holder: "Entry | str"  # what it was first reached from; for a root, the root's name
    attributes: dict[str, Any] | None = None
    keys: list[Any] | None = None
    items: list[Any] | None = None
    saved: Saved | None = None
    is_whole: bool = True  # False: it is large data, and the walk did not go on into what it holds
    large: LargeData | None = None

    def put_back(self, reader: Reader, device_values: bool) -> None:
        obj = self.obj
        if type(obj) is not self.cls:
            object.__setattr__(obj, "__class__", self.cls)
        if self.attributes or (
            self.attributes is not None and (self.shape.slots or object.__getattribute__(obj, "__dict__"))
        ):
            write_attributes(obj, self.shape, self.attributes)
        if self.items is not None and self.shape.kind in CONTAINERS:
            write_items(obj, self.shape.kind, self.keys, self.items)
        if isinstance(self.saved, SavedTensor):
            self.saved.put_back(obj, reader, device_values)
        elif self.saved is not None:
            self.saved.put_back(obj, reader)
        if self.large is not None:
            self.large.put_back(obj)

    @property
    def path(self) -> str:
        steps, entry = [], self
        while not isinstance(entry.holder, str):
            steps.append(entry.holder._step_to(entry.obj))
            entry = entry.holder
        return shortened(entry.holder + "".join(reversed(steps)))

    def _step_to(self, child: object) -> str:
        for name, value in (self.attributes or {}).items():
            if value is child:
                return "" if self.shape.is_module and name in REGISTRIES else attribute_step(name)
        for index, value in enumerate(self.items or ()):
            if value is child:
                in_module = isinstance(self.holder, Entry) and not self.holder._step_to(self.obj)
                key = index if self.keys is None else self.keys[index]
                return item_step(key if type(key) in ATOM_TYPES else "...", dotted=in_module and self.keys is not None)
        return ""


@attrs.define(eq=False, slots=False, repr=False)
class UndoLog(Unwalked):
    """Some objects as they were at one moment. As a context, it rewinds on every exit."""

    rules: Rules = TORCH_RULES
    stop_at: tuple[type, ...] = ()
    entries: dict[int, Entry] = attrs.Factory(dict)
    empties: list[Any] = attrs.Factory(list)  # most of a module's containers are empty; they need no entry
    one_shots: list[Entry] = attrs.Factory(list)
    generators: list[Entry] = attrs.Factory(list)
    data: list[Entry] = attrs.Factory(list)  # too large to copy
    loose: list[tuple[Any, Any, Any]] = attrs.Factory(list)  # see `let_go`
    scripted_modes: list[tuple[Any, bool]] = attrs.Factory(list)
    # torch gives each parametrized layer a class of its own, and adds and removes the properties there.
    properties: dict[type, dict[str, property]] = attrs.Factory(dict)

    def __enter__(self) -> "UndoLog":
        return self

    def __exit__(self, *error: object) -> None:
        self.rewind()

    def rewind(self) -> None:
        """Put everything back, in place, and warn of large data that has changed."""
        self.put_back()
        self.warn_of_changes()

    def put_back(self, *, device_values: bool = True) -> None:
        """Undo every change. Ctrl-C waits until that is done, and an object that fails does not stop the others.

        With `device_values=False`, tensors on accelerators get back their memory and layout, but not their values.
        """
        failures = []
        with uninterrupted(), plain_torch(), reading() as reader:
            for container in filter(None, self.empties):
                container.clear()
            placeholders = [held[key] for held, key, _ in self.loose]
            for held, key, recall in self.loose:
                held[key] = recall()
            for entry in self.entries.values():
                try:
                    entry.put_back(reader, device_values)
                except Exception as error:
                    failures.append((entry, error))
            for (held, key, _), placeholder in zip(self.loose, placeholders, strict=True):
                held[key] = placeholder
            for module, training in self.scripted_modes:
                module.training = training
            for cls, properties in self.properties.items():
                _write_properties(cls, properties)
            self.put_back_rngs()  # again, in case the store's client has drawn random numbers
        if failures:
            first = failures[0][1]
            # A path takes a search to work out, so those that are only counted get none.
            paths = [entry.path if number < MOST_LISTED else "" for number, (entry, _) in enumerate(failures)]
            raise StorageError(
                f"{listing(paths)} could not be put back ({type(first).__name__}: {first}). All else has been restored."
            ) from first

    def let_go(self, holder: Any, name: str, recall: Callable[[], Any]) -> None:
        """Drop the log's reference to the value of an attribute. A restore calls `recall` for a value instead."""
        entry = self.entries.get(id(holder))
        if entry is not None and entry.attributes:
            entry.attributes[name] = None
            self.loose.append((entry.attributes, name, recall))

    def put_back_rngs(self) -> None:
        for entry in self.generators:
            assert isinstance(entry.saved, SavedRNG)
            entry.saved.put_back(entry.obj)

    def objects(self, cls: Any) -> list[Any]:
        return [entry.obj for entry in self.entries.values() if issubclass(entry.cls, cls)]

    def changed_data(self) -> list[str]:
        """The paths of the large data that differs from what it was at the capture. It is all read to tell."""
        with plain_torch():
            return [entry.path for entry in self.data if entry.large and entry.large.has_changed(entry.obj)]

    def warn_of_changes(self) -> None:
        """Warn of large data that has changed since the capture, and was not copied."""
        if paths := self.changed_data():
            warn(
                f"{listing(paths)} changed after the capture, and cannot be put back: it was taken for data, and is "
                "too large to be copied. If it is state, keep it in a buffer, or in an object that has a `state_dict`."
            )

    def warn_of_one_shots(self, but: tuple[str, ...] = ()) -> bool:
        """Warn of iterators and files that cannot be rewound, except at paths under `but`. Return whether it warned."""
        if paths := [path for path in self.out_of_reach() if not path.startswith(but)]:
            warn(
                f"{listing(paths)} cannot be rewound: whatever is taken from it between capture and restore stays "
                "taken. Keep what it goes through there, such as a list, a module or a DataLoader."
            )
        return bool(paths)

    def out_of_reach(self) -> list[str]:
        """The paths of generators, iterators and files open for reading: what is taken from them stays taken."""
        found = ((entry.path, entry.cls.__name__) for entry in self.one_shots if _is_source(entry.obj))
        # A loader's `_iterator` is the live iterator, which is accounted for by its cursor.
        return [f"{path} (a {name})" for path, name in found if "._iterator" not in path]


def properties_of(cls: type) -> dict[str, property]:
    return {name: each for name, each in vars(cls).items() if isinstance(each, property)}


def _write_properties(cls: type, properties: dict[str, property]) -> None:
    now = properties_of(cls)
    for name in now.keys() - properties.keys():
        delattr(cls, name)
    for name, each in properties.items() - now.items():
        setattr(cls, name, each)


def _is_source(obj: object) -> bool:
    return not isinstance(obj, io.IOBase) or (not obj.closed and obj.readable() and not obj.writable())


@contextmanager
def plain_torch() -> Iterator[None]:
    """Handle tensors as memory: no autograd, no inference mode, no subclass's hooks, no default device."""
    with collector_paused(), torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        yield


def attribute_step(name: str) -> str:
    return f".{_PUBLIC_NAMES.get(name, name)}"


def item_step(key: Any, *, dotted: bool = False) -> str:
    return f".{key}" if dotted else f"[{key!r}]"


def shortened(path: str) -> str:
    """Cut the middle out of a long path, or the paths along a chain would take memory by the square of its length."""
    return path if len(path) <= _LONGEST_PATH else f"{path[: _LONGEST_PATH // 2]}...{path[3 - _LONGEST_PATH // 2 :]}"


class StandIn:
    """Takes a tensor's place in the log. A call gives that tensor, or an empty one to fill if it has gone."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._dtype, self._device = weakref.ref(tensor), tensor.dtype, tensor.device

    def __call__(self) -> torch.Tensor:
        if (tensor := self._tensor()) is None:
            tensor = torch.empty(0, dtype=self._dtype, device=self._device)
            self._tensor = weakref.ref(tensor)
        return tensor


def hold_weakly(log: UndoLog) -> dict[int, StandIn]:
    """Swap the log's accelerator tensors for stand-ins where it can. Return those by the `id` of their tensors."""
    entries = _droppable(log)
    if not entries:
        return {}
    stand_ins = {id(entry.obj): StandIn(entry.obj) for entry in entries}
    for holder in log.entries.values():
        for held, pairs in (
            (holder.attributes, (holder.attributes or {}).items()),
            (holder.items, enumerate(holder.items or ())),
        ):
            log.loose += [(held, key, stand_ins[id(value)]) for key, value in pairs if id(value) in stand_ins]
    for held, key, recall in log.loose:
        if isinstance(recall, StandIn):
            held[key] = recall
    for entry in entries:
        del log.entries[id(entry.obj)]
        entry.obj = stand_ins[id(entry.obj)]
        log.entries[id(entry.obj)] = entry
        log.loose.append((vars(entry), "obj", entry.obj))
    return stand_ins


def _droppable(log: UndoLog) -> list[Entry]:
    """The entries of the accelerator tensors that a new tensor could replace: not keys, nor any that share memory."""
    tensors = ((entry, entry.saved.values) for entry in log.entries.values() if isinstance(entry.saved, SavedTensor))
    memory = {entry: values.memory for entry, values in tensors if values.is_on_accelerator}
    if not memory:
        return []
    users = collections.Counter(memory.values())
    fixed: set[int] = set()
    for holder in log.entries.values():
        fixed.update(map(id, holder.keys or ()))
        if holder.shape.kind not in _REPLACEABLE:
            fixed.update(map(id, holder.items or ()))
    alone = [entry for entry, place in memory.items() if users[place] == 1]
    return [entry for entry in alone if entry.cls is torch.Tensor and id(entry.obj) not in fixed]


@contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        promote = gc.get_count()[0] > _MANY_NEW_OBJECTS and not gc.get_freeze_count()
        if promote:  # this pair moves the new objects to the oldest generation, in constant time
            gc.freeze()
            gc.unfreeze()
        gc.enable()
        if promote and not next(_promotions) % _COLLECT_EVERY:
            gc.collect()  # promoting also resets the counts that would have led to this
