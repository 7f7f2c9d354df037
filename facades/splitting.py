"""Cut a batch into pieces, and join what the pieces returned."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def length_of_batch(batch: Any) -> int | None:
    """The number of samples, or None if the arrays in the batch disagree, or there are none."""
    lengths = set(_lengths(batch))
    return lengths.pop() if len(lengths) == 1 else None


def piece_of(batch: Any, length: int, start: int, stop: int) -> Any:
    """Samples `start` to `stop`. Whatever is not per sample, such as a scalar or a name, goes to every piece."""
    if _is_array(batch) or (_is_column(batch) and len(batch) == length):
        return batch[start:stop]
    if isinstance(batch, Mapping):
        piece: Any = copy.copy(batch) if hasattr(batch, "__setitem__") else dict(batch)
        for key, value in batch.items():
            piece[key] = piece_of(value, length, start, stop)
        return piece
    if isinstance(batch, list | tuple):
        parts = [piece_of(part, length, start, stop) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        piece = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(piece, field.name, piece_of(getattr(batch, field.name), length, start, stop))
        return piece
    return batch


def joined(values: list[Any], lengths: list[int]) -> Any:
    """Scalars become their weighted mean, and what is per sample is concatenated. Otherwise, the last piece's."""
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
    """Strings and numbers, one for each sample, as the default collator leaves them."""
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(isinstance(each, str | bytes | int | float) for each in value)
    )


def _lengths(batch: Any) -> Iterator[int]:
    if _is_array(batch):
        yield len(batch)
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _lengths(part)
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        for field in dataclasses.fields(batch):
            yield from _lengths(getattr(batch, field.name))
