"""Cut a batch into pieces, and join what the pieces returned."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from lightning_utilities import apply_to_collection

from snapshot import UsageError


class _Whole(type):
    def __instancecheck__(cls, value: object) -> bool:
        return (
            _is_array(value) or _is_column(value) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
        )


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


def joined(values: list[Any], lengths: list[int]) -> Any:
    """Join the pieces' outputs: scalars by a weighted mean, samples end to end, and else the last piece's."""
    first = values[0]
    if isinstance(first, Mapping) and all(isinstance(each, Mapping) and each.keys() == first.keys() for each in values):
        return {key: joined([each[key] for each in values], lengths) for key in first}
    if not all(isinstance(each, torch.Tensor) and each.shape[1:] == first.shape[1:] for each in values):
        return values[-1]
    if first.ndim and [len(each) for each in values] == lengths:
        return torch.cat(values)
    if first.numel() == 1 and first.is_floating_point():
        return sum(each * (length / sum(lengths)) for each, length in zip(values, lengths, strict=True))
    return values[-1]


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 and hasattr(value, "dtype")


def _is_column(value: Any) -> bool:
    """Whether this is a list of strings or numbers, one for each sample, as the default collator leaves them."""
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(isinstance(each, str | bytes | int | float) for each in value)
    )


@attrs.frozen
class Splitter:
    """Counts and cuts batches, by the user's own functions where there are any."""

    _split: Callable[[Any, int], Iterable[Any]] | None
    _length: Callable[[Any], int] | None

    def count(self, batch: Any) -> int | None:
        if self._length is not None:
            return self._length(batch)
        length = length_of_batch(batch)
        return len(batch) if length is None and self._split is not None and hasattr(batch, "__len__") else length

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
