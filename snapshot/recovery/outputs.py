"""Join what a step has returned for each piece of a batch into what it would have returned for the whole.

Each part of an output has a name, and so has each of its sizes. Measuring passes tell which of these add up over the
samples: a part is joined end to end along a size that does, summed if its values do, and otherwise averaged.
"""

import itertools
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

_MOST_READ = 1 << 16  # values of an array, to see whether they add up
_LONGEST_RECORD = 8  # items of a tuple that may each have a meaning of their own


def numbers_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The lone numbers that stand for a value: itself, or its sizes and its magnitude."""
    if _is_numeric(value):
        tensor = _as_tensor(value)
        first = tensor[tuple(slice(int(_MOST_READ ** (1 / tensor.ndim))) for _ in tensor.shape)]
        yield name, tensor.clone() if tensor.numel() == 1 else first.float().abs().sum()
    for dim, size in enumerate(_sizes_of(value)):
        yield f"size {dim} of {name}", torch.tensor(size)
    for key in itertools.islice(_keys_of(value), 1 if _may_be_by_sample(value) else None):
        yield from numbers_in(_name_of(name, value, key), value[key])


def joined(name: str, values: Sequence[Any], weights: Sequence[float], is_sum: Mapping[str, bool]) -> Any:
    """The whole batch's value, from those of its pieces. What is no number and has no samples is the last piece's."""
    last = values[-1]
    dims = [dim for dim in range(len(_sizes_of(last))) if is_sum.get(f"size {dim} of {name}")]
    if dims and all(type(each) is type(last) for each in values):
        return _end_to_end(values, dims[0])
    if any(_sizes_of(each) != _sizes_of(last) for each in values):
        return last

    def part(key: Any) -> Any:
        having = [(each[key], weight) for each, weight in zip(values, weights, strict=True) if key in _keys_of(each)]
        own, own_weights = zip(*having, strict=True)
        return joined(_name_of(name, last, key), own, own_weights, is_sum)

    if isinstance(last, Mapping):
        return {key: part(key) for key in dict.fromkeys(key for each in values for key in _keys_of(each))}
    if isinstance(last, list | tuple):
        return getattr(last, "_make", type(last))(map(part, range(len(last))))
    if not all(map(_is_numeric, values)):
        return last
    if is_sum.get(name):
        return sum(values)
    may_be_a_mean = _as_tensor(last).is_floating_point() and _as_tensor(last).squeeze().ndim < 2  # and no picture
    if not (may_be_a_mean and any(weights)) or (isinstance(last, float) and len(set(values)) == 1):
        return last
    return sum(each * (weight / sum(weights)) for each, weight in zip(values, weights, strict=True) if weight)


def _end_to_end(values: Sequence[Any], dim: int) -> Any:
    """Pieces that differ in another size too, as a table of pairs or a padding of their own does, cannot be joined."""
    last = values[-1]
    if len({(*sizes[:dim], *sizes[dim + 1 :]) for sizes in map(_sizes_of, values)}) > 1:
        return last
    if isinstance(last, list | tuple):
        return type(last)(item for each in values for item in each)
    return (torch.cat if isinstance(last, torch.Tensor) else sys.modules["numpy"].concatenate)(list(values), dim)


def _is_numpys(value: object) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "shape")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not (value.is_nested or value.is_complex())
    return value.dtype.kind in "iuf" if _is_numpys(value) else type(value) in (int, float)


def _as_tensor(value: Any) -> torch.Tensor:
    """A NumPy array is copied, as torch takes none that runs backwards."""
    return torch.as_tensor(value.copy() if _is_numpys(value) else value).detach()


def _sizes_of(value: Any) -> tuple[int, ...]:
    if _is_numpys(value) or (isinstance(value, torch.Tensor) and not value.is_nested):
        return tuple(value.shape)
    return (len(value),) if isinstance(value, list | tuple) else ()


def _keys_of(value: Any) -> Collection[Any]:
    if isinstance(value, list | tuple):
        return range(len(value))
    return value.keys() if isinstance(value, Mapping) else ()


def _name_of(name: str, holder: object, key: object) -> str:
    return f"{name}[]" if _may_be_by_sample(holder) else f"{name}[{key!r}]"


def _may_be_by_sample(value: object) -> bool:
    """Whether it may have an item for each sample. Its first item then stands for all."""
    return isinstance(value, list) or (isinstance(value, tuple) and len(value) > _LONGEST_RECORD)
