"""Count the samples of a batch, copy it, and cut it into pieces."""

import copy
import dataclasses
import functools
import itertools
import math
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch
from lightning_utilities import apply_to_collection
from torch.utils._pytree import tree_leaves

from snapshot import UsageError

WIDEST = 1000  # items of a container whose parts a step may change. A wider one is a table, such as a vocabulary
_PLAIN_SETTERS = (dict.__setitem__, OrderedDict.__setitem__, UserDict.__setitem__)  # another dict may be read-only


class _Whole(type):
    def __instancecheck__(cls, value: object) -> bool:
        return _is_array(value) or _is_column(value) or _is_record(value)


class _Part(metaclass=_Whole):
    """What `apply_to_collection` is not to look into. It would refuse a frozen dataclass."""


def length_of_batch(batch: object) -> int | None:
    """The number of samples, or None if the arrays in the batch disagree, or there are none."""
    lengths: set[int] = set()
    _each_sequence(batch, lambda part: lengths.add(len(part)) if _is_array(part) else None)
    return lengths.pop() if len(lengths) == 1 else None


def piece_of(batch: object, length: int, start: int, stop: int) -> Any:
    """Samples `start` to `stop`. Whatever is not per sample, such as a scalar or a name, goes to every piece."""
    return _each_sequence(batch, lambda part: part[start:stop] if _is_array(part) or len(part) == length else part)


def copy_of(batch: Any, *, is_whole: bool = True) -> Any:
    """A batch that a step may edit. No constructor runs, and of other objects only the batch itself is copied."""
    inner = functools.partial(copy_of, is_whole=False)
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    if _is_array(batch) or _is_column(batch) or (isinstance(batch, dict | list) and len(batch) > WIDEST):
        return copy.copy(batch)
    if type(batch) in (list, tuple) or hasattr(type(batch), "_make"):
        return getattr(type(batch), "_make", type(batch))(map(inner, batch))
    if getattr(type(batch), "__setitem__", None) in _PLAIN_SETTERS:
        twin = _shallow_copy(batch)
        for key, each in batch.items():
            twin[key] = inner(each)
        return twin
    if isinstance(batch, dict) or not (hasattr(batch, "__dict__") and (is_whole or _is_record(batch))):
        return batch
    twin = copy.copy(batch)
    vars(twin).update(inner(dict(vars(twin))))
    return twin


def _shallow_copy(table: Any) -> Any:
    """Python 3.10's `copy` fails on a dict whose keys are its attributes, as it asks that for `__getstate__`."""
    if type(table).__base__ is not dict or not hasattr(type(table), "__getattr__"):
        return copy.copy(table)
    twin = dict.__new__(type(table))
    vars(twin).update(vars(table))
    return twin


def _has_samples_elsewhere(batch: object, batch_size: int) -> bool:
    """Whether they are the items of a list, or lie along the second dimension, as they do where time comes first."""

    def has_an_item_each(part: object) -> bool:
        return isinstance(part, list | tuple) and len(part) == batch_size and not _is_column(part)

    parts = tree_leaves(batch, is_leaf=has_an_item_each)
    seconds = {tuple(part.shape[1:2]) for part in parts if _is_array(part)}
    return batch_size > 2 and (any(map(has_an_item_each, parts)) or seconds == {(batch_size,)})  # a pair is any batch


def _each_sequence(batch: object, function: Callable[[Any], object]) -> Any:
    """A copy of the batch, with the function applied to its arrays and columns."""

    def apply(part: Any) -> object:
        if not dataclasses.is_dataclass(part):
            return function(part)
        changed = copy.copy(part)
        for field in dataclasses.fields(part):
            object.__setattr__(changed, field.name, _each_sequence(getattr(part, field.name), function))
        return changed

    return apply_to_collection(batch, _Part, apply)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "dtype") and getattr(value, "ndim", 0) > 0


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _is_column(value: Any) -> bool:
    """Whether this is a list of strings or numbers, one for each sample, as the default collator leaves them."""
    kinds = str | bytes | int | float
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, kinds) for each in value)


@attrs.frozen
class Splitter:
    """Counts and cuts batches, by the user's own functions where there are any."""

    _split: Callable[[Any, int], Iterable[Any]] | None
    _length: Callable[[Any], int] | None

    def count(self, batch: Any, batch_size: int | None = None) -> int | None:
        """The samples in a batch. None if they cannot be told apart, or if a loader's `batch_size` belies the count."""
        if self._length is not None:
            return self._length(batch)
        length = length_of_batch(batch)
        if self._split is not None:
            return len(batch) if length is None and hasattr(batch, "__len__") else length
        return None if batch_size and batch_size != length and _has_samples_elsewhere(batch, batch_size) else length

    def pieces(self, batch: Any, length: int, size: int) -> list[tuple[Any, int]]:
        """The pieces with their sizes, as even as they can be: a remainder of one sample would break BatchNorm."""
        number = math.ceil(length / size)
        if self._split is None:
            bounds = itertools.pairwise(length * index // number for index in range(number + 1))
            return [(piece_of(batch, length, start, stop), stop - start) for start, stop in bounds]
        pieces = [(piece, self.count(piece) or 0) for piece in self._split(batch, math.ceil(length / number))]
        counts = [count for _, count in pieces]
        if sum(counts) != length or max(counts) >= length:
            raise UsageError(
                f"`split` cut a batch of {length} samples into pieces of {counts}, when asked for at most {size} each. "
                "It must return smaller batches that hold every sample once; `count=` says how to count them."
            )
        return [(piece, count) for piece, count in pieces if count]

    def halves(self, batch: Any, length: int) -> tuple[Any, Any] | None:
        """None for one sample, or if the user's `split` makes more than two."""
        parts = [part for part, _ in self.pieces(batch, length, math.ceil(length / 2))] if length > 1 else []
        return (parts[0], parts[1]) if len(parts) == 2 else None

    def wholes_and_halves(self, batch: Any, length: int, size: int) -> Iterator[tuple[Any, Any, Any]]:
        """Batches of up to `size` samples, each with its halves. Where they can be, the halves are the same samples."""
        if self._split is not None:
            for whole, count in self.pieces(batch, length, size) if length > size else [(batch, length)]:
                if halves := self.halves(whole, count):
                    yield whole, *halves
            return
        for half, count in self.pieces(batch, length, size // 2):

            def doubled(part: Any, count: int = count) -> Any:
                return part[list(range(count)) * 2] if _is_array(part) else part * (2 if len(part) == count else 1)

            yield _each_sequence(half, doubled), half, half
