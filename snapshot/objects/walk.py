"""Walk the object graph from some roots, and write the undo log."""

import collections
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import torch

from snapshot.blobs import Blob, Source, copy_to_memory
from snapshot.objects.large import FEW, MOST_OBJECTS, LargeData, is_large, is_numbers
from snapshot.objects.rng import SavedRNG, rngs_in_use
from snapshot.objects.shapes import (
    ATOM_TYPES,
    CONTAINERS,
    TORCH_RULES,
    Policy,
    Rules,
    Shape,
    Unwalked,
    is_handle,
    parts_of_callable,
    read_attributes,
    read_items,
    shape_of,
)
from snapshot.objects.tensors import SavedArray, SavedSequence, SavedTensor, Values, is_a_leaf, lend_bytes
from snapshot.objects.undo import REGISTRIES, Entry, UndoLog, plain_torch, properties_of

# The bytes of arrays that one attribute may hold before they count as large data.
LARGE_BYTES = {Policy.PLAIN: 32 << 20, Policy.DATA: 8 << 20, Policy.SHALLOW: 0}
SMALL_BYTES = 1 << 20  # copied even beside large data, as a counter next to a table is
_STATE, _SHALLOW = Policy.STATE, Policy.SHALLOW  # looking up a member of an enum is slow
_BUILTIN_CONTAINERS = frozenset({dict, collections.OrderedDict, list, set})


class Walk(Unwalked):
    """Records in `log` what the roots hold. The caller must store the bytes in `sources` before anything changes."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        rules: Rules = TORCH_RULES,
        stop_at: tuple[type, ...] = (),
        weights: bool = True,
        checks: bool = True,
        whole: Collection[str] = (),
        skip: Collection[Any] = (),
    ) -> None:
        """Instances of `stop_at` are entered only as roots. `weights=False` leaves out the tensors of training.

        With `checks=False`, large data is not read, so a change inside it is neither undone nor noticed.
        Below the roots named in `whole`, nothing counts as large data. The objects in `skip` are not entered.
        """
        self._skip = set(map(id, skip))
        self._weights, self._checks = weights, checks
        self.log = UndoLog(rules, stop_at)
        self.sources: list[Source] = []
        self.owners: list[int] = []  # for each source, a key that it has in every walk over the same object
        self._shape: Callable[[type], Shape] = functools.cache(functools.partial(shape_of, rules=rules))
        self._queue: collections.deque[tuple[Iterable[Any], Entry | str, Policy, Any]] = collections.deque()
        self._arrays: dict[tuple[Policy, Any], list[Entry]] = collections.defaultdict(list)
        self._tensors: list[Entry] = []  # those that are state beyond doubt
        self._state: set[int] = set()  # the objects that were met again, as state
        with plain_torch():
            for name, root in roots.items():
                self._queue.append(((root,), name, Policy.STATE if name in whole else Policy.PLAIN, name))
                while self._queue:
                    self._visit(*self._queue.popleft())
            self._save_arrays()

    def in_memory(self) -> UndoLog:
        """Copy the sources to host memory, which lasts as long as the log, and return the log."""
        with plain_torch():
            copy_to_memory(self.sources)
        return self.log

    def _visit(self, objects: Iterable[Any], holder: Entry | str, policy: Policy, group: Hashable) -> None:
        entries = self.log.entries
        for obj in objects:
            cls, key = type(obj), id(obj)
            if cls in ATOM_TYPES or key in self._skip:
                continue
            if key in entries:
                if policy is _STATE:
                    self._state.add(key)
                continue
            shape = self._shape(cls)
            kind = shape.kind
            if kind in ("atom", "opaque") or (policy is _SHALLOW and kind not in CONTAINERS):
                continue
            if kind == "object" and not isinstance(holder, str) and issubclass(cls, self.log.stop_at):
                continue
            attributes = read_attributes(obj, shape) if shape.has_dict or shape.slots else None
            if attributes and shape.policy is None and kind == "object" and is_handle(attributes):
                continue
            entries[key] = entry = Entry(obj, cls, shape, holder, attributes)
            if kind == "tensor":
                self._visit_tensor(entry, policy, group)
            elif kind in CONTAINERS:
                entry.keys, entry.items = read_items(obj, kind)
                self._follow_items(entry, policy, group)
            elif kind != "object":
                self._visit_special(entry, policy, group)
            if attributes:
                self._follow_attributes(entry, policy, group)

    def _visit_tensor(self, entry: Entry, policy: Policy, group: Hashable) -> None:
        if policy is _STATE:
            self._tensors.append(entry)
        else:
            self._arrays[policy, group].append(entry)
        hooks = entry.obj._backward_hooks, entry.obj._post_accumulate_grad_hooks
        if any(hooks):
            self._queue.append((hooks, entry, Policy.PLAIN, group))

    def _visit_special(self, entry: Entry, policy: Policy, group: Hashable) -> None:
        kind, obj = entry.shape.kind, entry.obj
        if kind == "array" and obj.dtype.hasobject:
            entry.saved, entry.items = SavedSequence(obj.copy()), obj.ravel().tolist()
            self._follow_items(entry, policy, group)
        elif kind == "array":
            self._arrays[policy, group].append(entry)
        elif kind == "generator":
            entry.saved = SavedRNG.of(obj)
            self.log.generators.append(entry)
        elif kind == "buffer" and memoryview(obj).nbytes <= LARGE_BYTES[Policy.DATA]:
            entry.saved = SavedSequence(copy.copy(obj))
        elif kind in ("buffer", "table", "arrow"):
            self._note_large(entry, policy, group)
        elif kind == "method":
            entry.items = parts_of_callable(obj)
            self._follow_items(entry, policy, group)
        elif kind == "one-shot":
            self.log.one_shots.append(entry)

    def _follow_items(self, entry: Entry, policy: Policy, group: Hashable) -> None:
        assert entry.items is not None
        items = entry.items
        if len(items) > FEW and is_numbers(items):  # such as labels, or a shuffled order: never large
            items = []
        elif len(items) > FEW and policy is not _STATE:
            # A deque is a queue, such as a replay buffer, and hardly ever a data set.
            most = MOST_OBJECTS[Policy.PLAIN if entry.shape.kind == "deque" else policy]
            if is_large(items, most, self._shape):
                self._note_large(entry, policy, group)
                return
        self._queue.append((entry.keys + items if entry.keys else items, entry, policy, group))

    def _note_large(self, entry: Entry, policy: Policy, group: Hashable) -> None:
        entry.is_whole = False
        if policy is _SHALLOW:
            return
        self.log.data.append(entry)
        if self._checks:
            entry.large = LargeData(entry.obj, self._shape)
            self._queue.append((entry.large.others, entry, policy, group))

    def _follow_attributes(self, entry: Entry, policy: Policy, group: Hashable) -> None:
        assert entry.attributes is not None
        shape: Shape = entry.shape
        # Each attribute is weighed by itself, except in the records of a collection, which are weighed together.
        in_collection = shape.policy is None and isinstance(entry.holder, Entry) and entry.holder.items is not None
        policy = shape.policy or policy
        empties = self.log.empties
        for name, value in entry.attributes.items():
            cls = type(value)
            if cls in _BUILTIN_CONTAINERS and not value:
                empties.append(value)
            elif cls in ATOM_TYPES:
                continue
            elif shape.is_module and name in REGISTRIES:
                self._queue.append(((value,), entry, _STATE, None))
            else:
                self._queue.append(((value,), entry, policy, group if in_collection else (entry, name)))
        if shape.is_module and entry.cls.__module__ == torch.nn.utils.parametrize.__name__:
            self.log.properties[entry.cls] = properties_of(entry.cls)
        if shape.is_module and isinstance(entry.obj, torch.jit.ScriptModule):  # its state is on the C++ side
            self.log.scripted_modes.append((entry.obj, entry.obj.training))
            entry.items = list(entry.obj.state_dict(keep_vars=True).values())
            self._follow_items(entry, Policy.STATE, None)

    def _save_arrays(self) -> None:
        if self._weights:
            for entry in self._tensors:
                self._save(entry)
        everything = itertools.chain(self._tensors, *self._arrays.values())
        # An array shaped like a parameter is taken for a shadow of it, such as a moving average, whatever its size.
        weights = {
            entry.obj.size()
            for entry in everything
            if issubclass(entry.cls, torch.nn.Parameter) and not entry.obj.is_nested
        }
        for (policy, _), entries in self._arrays.items():
            loose = []
            shapes_of_state = weights if policy is Policy.PLAIN else set()
            for entry in entries:
                if policy is not _STATE and not self._is_state(entry, shapes_of_state):
                    loose.append(entry)
                elif self._weights:
                    self._save(entry)
            room = LARGE_BYTES.get(policy, 0)
            if sum(entry.obj.nbytes for entry in loose) > room:
                room = SMALL_BYTES
            for entry in sorted(loose, key=lambda entry: entry.obj.nbytes):
                room -= entry.obj.nbytes
                if room >= 0 and not _is_mapped(entry.obj):
                    self._save(entry)
                else:
                    self._note_large(entry, policy, None)

    def _is_state(self, entry: Entry, weights: set[Any]) -> bool:
        obj = entry.obj
        if id(obj) in self._state:
            return True
        if entry.shape.kind == "array":
            return False
        if entry.cls is not torch.Tensor or obj.layout is not torch.strided:
            return True
        if obj.is_nested or obj.is_quantized or obj.is_meta:
            return True
        return (is_a_leaf(obj) and obj.requires_grad) or obj.shape in weights

    def _save(self, entry: Entry) -> None:
        obj = entry.obj
        if entry.shape.kind == "array":
            entry.saved = SavedArray(obj.dtype, obj.shape, Blob(obj.nbytes))
            self._lend(obj, [(entry.saved.blob, functools.partial(lend_bytes, obj))])
            return
        # An empty table, such as `torch.load` gives every tensor, is as good as none.
        hooks = (obj._backward_hooks or None, obj._post_accumulate_grad_hooks or None)
        entry.saved = saved = SavedTensor(self._values(obj), obj.requires_grad, is_a_leaf(obj), hooks)
        if saved.is_leaf and obj.grad is not None:
            saved.grad_tensor = weakref.ref(obj.grad)
            saved.grad = self._values(obj.grad)

    def _values(self, tensor: torch.Tensor) -> Values:
        values, arrays = Values.of(tensor)
        parts = zip(values.parts, arrays, strict=True)
        self._lend(tensor, [(part.blob, functools.partial(lend_bytes, array)) for part, array in parts])
        return values

    def _lend(self, owner: object, sources: list[Source]) -> None:
        self.sources += sources
        self.owners += range(id(owner), id(owner) + len(sources))


def rewindable(*objects: object) -> UndoLog:
    """Remember modules, optimizers or any other objects, and the global random generators. It needs no Trainer.

    Call `rewind()` on the result to go back. As a context, it also rewinds on every exit.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer, before = torch.optim.Adam(model.parameters()), model.weight.clone()
    >>> with rewindable(model, optimizer):
    ...     model(torch.rand(2)).backward()
    ...     optimizer.step()
    >>> torch.equal(model.weight, before), model.weight.grad, len(optimizer.state)
    (True, None, 0)
    """
    roots = {f"objects[{number}]": each for number, each in enumerate(objects)}
    # An array that is named outright is state, however large.
    arrays = [
        name for name, each in roots.items() if isinstance(each, torch.Tensor) or hasattr(each, "__array_interface__")
    ]
    # MPS does not tell whether it has been started.
    generators = rngs_in_use(torch.device("mps") if torch.backends.mps.is_available() else None)
    log = Walk({"random": generators, **roots}, whole=arrays).in_memory()
    log.warn_of_one_shots()
    return log


def _is_mapped(array: Any) -> bool:
    """Whether an array is memory-mapped, so that writing to it would write to the user's file."""
    return getattr(array, "_mmap", None) is not None
