"""How a loader groups its samples into batches, and how much a batch holds."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

_DEEPEST, _DEEPEST_IN_OBJECT = 8, 3  # an object of unknown class may lead to the whole data set


def weigh(batch: Any) -> int:
    """The number of elements, which stands in for the memory that a step will take."""
    return sum(elements for _, elements in _leaves(batch, _DEEPEST))


def bytes_in(batch: Any) -> int:
    leaves = _leaves(batch, _DEEPEST)
    return sum(elements * getattr(getattr(leaf, "dtype", None), "itemsize", 1) for leaf, elements in leaves)


def _leaves(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    """Each part of a batch of any type, with its number of elements. This is only an aid, so it never raises."""
    with suppress(Exception):
        elements = _elements_of(value)
        if elements is not None:
            yield value, elements
        elif not depth:
            yield None, 1
        else:
            is_container = isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)
            depth = depth if is_container else min(depth, _DEEPEST_IN_OBJECT)
            for part in _parts_of(value):
                yield from _leaves(part, depth - 1)


def _elements_of(value: Any) -> int | None:
    """The number of elements in an array, a text or a number. None for a container."""
    if isinstance(value, torch.Tensor):
        return value.numel() if value.layout in (torch.strided, torch.jagged) else value._nnz()
    if isinstance(value, int | float | type):
        return 1
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple):
        is_numbers = value and isinstance(value[0], int | float) and isinstance(value[-1], int | float)
        return len(value) if is_numbers else None
    if hasattr(type(value), "dtype") and isinstance(getattr(value, "size", None), int):
        return int(value.size)
    if hasattr(type(value), "getbands"):  # a PIL image
        return int(value.width * value.height)
    return None


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [part for name, part in getattr(value, "__dict__", {}).items() if "parent" not in name] or [0]
