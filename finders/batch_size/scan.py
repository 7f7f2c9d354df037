"""Measure a loader's samples, with no model and within a bounded effort."""

import collections
import copy
import dataclasses
import itertools
import math
import random
import time
from array import array
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import attrs
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from finders.trial.loaders import Around, Collate, is_shuffling, is_stream, share_workers
from finders.trial.ranks import ASKED
from snapshot.interface import length_of, warn
from snapshot.live.loaders import MOST_SAMPLES, batches_plainly, first_batches
from snapshot.recovery.out_of_memory import first_line_of

T = TypeVar("T")
Extents = tuple[int, ...]  # of a collated sample: its weight, and then its length along each axis of each part
_MOST_AXES, _MOST_UNEVEN_AXES = 64, 6
_DEEPEST, _DEEPEST_IN_OBJECT = 8, 3  # an object of unknown class may lead to the whole data set
_MOST_ELEMENTS, _MOST_SECONDS = 500_000_000, 30.0  # for one loader, beside MOST_SAMPLES: whichever ends first
_MOST_DRAWS = 100_000  # of a shuffled run's samples, among which its heaviest batch is looked for
_MAY_NOT_FIT = "the largest samples may be missed, and may not fit in memory at the size that is found."
_CHUNK = 64  # samples that are loaded together
_STREAM_CHUNK = 8  # fewer, as the size of a sample cannot be looked up first
_CHUNK_ELEMENTS = 1_000_000  # a chunk is smaller than this, so that the scan itself takes little memory
_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)


def weigh(batch: Any) -> int:
    """The number of elements, which stands in for the memory that a step will take."""
    return sum(elements for _, elements in _leaves(batch, _DEEPEST))


def bytes_in(batch: Any) -> int:
    leaves = _leaves(batch, _DEEPEST)
    return sum(elements * getattr(getattr(leaf, "dtype", None), "itemsize", 1) for leaf, elements in leaves)


def _leaves(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    """Each part of a batch of any type, with its number of elements."""
    try:
        elements = _elements_of(value)
        parts = list(_parts_of(value)) if elements is None and depth else None
    except Exception as error:
        warn(f"A {type(value).__name__} in the data cannot be measured ({type(error).__name__}), so {_MAY_NOT_FIT}")
        return
    if parts is None:
        yield value, 1 if elements is None else elements
        return
    is_container = isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)
    for part in parts:
        yield from _leaves(part, (depth if is_container else min(depth, _DEEPEST_IN_OBJECT)) - 1)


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


@attrs.frozen
class LargestSamples:
    """What was seen of one loader. All but the counts are empty if all samples are alike."""

    seen: int = 0
    total: int | None = None
    heaviest: tuple[Any, ...] = ()  # and the longest along each axis: indices, or for a stream the samples themselves
    extents: Mapping[Any, Extents] = attrs.Factory(dict)  # by index, with only the axes along which samples differ
    is_grouped: bool = False  # so only the sampler's own batches can be tried
    order: Sequence[Any] = ()  # the indices as a run may meet them
    sums: Sequence[Sequence[int]] = ()  # the running totals of the weight and of each axis in that order, from 0
    shares: tuple[int, ...] = ()  # of a stream that was read to its end: the samples that each worker batches
    error: str = ""  # that ended the scan


def _extents(batch: Any) -> Extents:
    leaves = list(_leaves(batch, _DEEPEST))
    shapes = (leaf.shape if type(leaf) is torch.Tensor and not leaf.is_nested else [count] for leaf, count in leaves)
    return sum(count for _, count in leaves), *itertools.islice(itertools.chain(*shapes), _MOST_AXES)


def collated(collate: Collate, samples: Iterable[Any]) -> Any:
    """Collate samples that may be used again, or stand twice in the batch. A collator may pop their keys."""
    return collate([copy.copy(each) if type(each) is dict or isinstance(each, UserDict) else each for each in samples])


def measure_sample(collate: Collate, sample: Any) -> Extents:
    """Return the extents of two copies of a sample, collated. It is two, as a collator may need more than one."""
    if collate is not data.default_collate:
        try:
            return _extents(collated(collate, [sample, sample]))
        except Exception as error:  # if the fault is real, a trial will meet it
            warn(f"The `collate_fn` refuses a batch of two ({type(error).__name__}), so {_MAY_NOT_FIT}")
    weight, *lengths = _extents(sample)
    return 2 * weight, *lengths


def _extremes(measured: Iterable[tuple[Extents, T]]) -> list[tuple[Extents, T]]:
    """The heaviest sample, and then the longest along each axis."""
    ranked = sorted(measured, key=lambda pair: -pair[0][0])
    axes = itertools.zip_longest(*(extents for extents, _ in ranked), fillvalue=0)
    return [ranked[number] for number in dict.fromkeys(lengths.index(max(lengths)) for lengths in axes)]


def _uneven_axes(measured: Sequence[Extents]) -> Iterator[Extents]:
    """Each sample's weight, with its lengths along the first few axes that tell anything more."""
    axes = dict.fromkeys(itertools.zip_longest(*measured, fillvalue=0))
    telling = [lengths for number, lengths in enumerate(axes) if not number or min(lengths) < max(lengths)]
    return zip(*telling[: 1 + _MOST_UNEVEN_AXES], strict=True)


def _can_share_a_batch(collate: Collate, samples: list[Any]) -> bool:
    try:
        collated(collate, samples)
    except Exception:  # so the run has a sampler that keeps them apart, or fails by itself
        return False
    return True


def largest_samples(loader: DataLoader, epochs: int, seconds: float, most: int) -> LargestSamples:
    """Scan up to `most` samples for the largest. A loader with no batch sampler is not looked into."""
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return LargestSamples()
    chunks = _chunks_of(loader) if is_stream(loader) else None  # no run could read a stream that fails here
    try:
        return _scan_stream(loader, chunks, seconds, most) if chunks else _scan_indices(loader, epochs, seconds, most)
    except Exception as error:  # the run may never meet it, or only the scan's small batches do. The result has a note
        return LargestSamples(error=first_line_of(error))


def bounded(
    weighed: Iterable[tuple[Sequence[Extents], T]], seconds: float = math.inf, most: int = MOST_SAMPLES
) -> Iterator[tuple[Sequence[Extents], T]]:
    """Yield from `weighed` until the limit on samples, elements or seconds is reached, or the search is stopped."""
    samples, elements, end = 0, 0, time.monotonic() + min(seconds, _MOST_SECONDS)
    for extents, rest in weighed:
        yield extents, rest
        samples, elements = samples + len(extents), elements + sum(each[0] for each in extents) // 2
        if samples >= most or elements >= _MOST_ELEMENTS or time.monotonic() > end or ASKED.is_set():
            return


def _scan_indices(loader: Any, epochs: int, seconds: float, most: int) -> LargestSamples:
    sampler = getattr(loader.batch_sampler, "sampler", None) if batches_plainly(loader) else None
    if type(sampler) in _WHOLE:
        indices: Sequence[Any] = range(length_of(loader.dataset))
        total = len(indices)
    else:
        indices = [index for batch in first_batches(loader.batch_sampler) for index in batch]
        total = len(indices) if len(indices) < MOST_SAMPLES else length_of(loader.dataset)
    if not indices or not _is_key(indices[0]):
        return LargestSamples(0, _known(total))
    if type(loader.dataset) is data.TensorDataset and loader.collate_fn is data.default_collate:
        return LargestSamples(len(indices), _known(total))  # the rows of a tensor are all alike

    def load(look: Callable[..., T], chunks: Sequence[Sequence[Any]]) -> Iterator[T]:
        return iter(_plain(loader, batch_sampler=list(map(list, chunks)), collate_fn=Around(look, loader.collate_fn)))

    first_weight = next(load(_measure_chunk, [indices[:1]]))[0][0]
    step = max(1, min(_CHUNK, 2 * _CHUNK_ELEMENTS // max(1, first_weight)))
    numbers = _spread(math.ceil(len(indices) / step), math.ceil(most / step))
    chunks = [indices[number * step : (number + 1) * step] for number in numbers]
    scanned = bounded(zip(load(_measure_chunk, chunks), chunks, strict=False), seconds, most)
    measured = {index: each for of_chunk, chunk in scanned for index, each in zip(chunk, of_chunk, strict=False)}
    if len(set(measured.values())) < 2:
        return LargestSamples(len(measured), _known(total))
    extents = dict(zip(measured, _uneven_axes(list(measured.values())), strict=True))
    heaviest = tuple(index for _, index in _extremes(zip(extents.values(), extents, strict=True)))
    unlike = [*heaviest, min(extents, key=extents.__getitem__)]
    if not batches_plainly(loader) or not next(load(_can_share_a_batch, [unlike])):
        return LargestSamples(len(extents), _known(total), heaviest, extents, is_grouped=True)
    if is_shuffling(sampler):
        order = _shuffled(list(extents), min(_MOST_DRAWS, epochs * len(indices)))
    else:
        order = sorted(extents) if isinstance(indices, range) else [index for index in indices if index in extents]
    sums = list(map(_running_total, zip(*map(extents.__getitem__, order), strict=True)))
    return LargestSamples(len(extents), _known(total), heaviest, extents, False, order, sums)


def _running_total(values: Iterable[int]) -> Sequence[int]:
    return array("q", itertools.accumulate(values, initial=0))


def _chunks_of(stream: DataLoader) -> Iterator[Any]:
    """Start to read a stream: the extents of a few samples at a time, with the extreme ones and their worker."""
    chunks = iter(_plain(stream, batch_size=_STREAM_CHUNK, collate_fn=Around(_with_extremes, stream.collate_fn)))
    return itertools.chain(list(itertools.islice(chunks, 1)), chunks)


def _scan_stream(loader: DataLoader, chunks: Iterator[Any], seconds: float, most_samples: int) -> LargestSamples:
    weights, extremes = list[int](), list[tuple[Extents, Any]]()
    by_worker = collections.Counter[int]()
    for extents, (of_chunk, worker) in bounded(chunks, seconds, most_samples):
        weights += [each[0] for each in extents]
        by_worker[worker] += len(extents)
        extremes = _extremes([*extremes, *of_chunk])
    heaviest = tuple(sample for _, sample in extremes)
    if len(heaviest) > 1 and not _can_share_a_batch(loader.collate_fn, list(heaviest)):
        heaviest = heaviest[:1]
    if next(chunks, None) is None:
        found = LargestSamples(len(weights), len(weights), shares=tuple(by_worker.values()))
    else:
        found = LargestSamples(len(weights), _known(length_of(loader.dataset)))
    if len(set(weights)) < 2 and len(heaviest) < 2:
        return found
    return attrs.evolve(found, heaviest=heaviest, sums=[_running_total(weights)])


def _shuffled(indices: list[Any], count: int) -> list[Any]:
    source, order = random.Random(0), list[Any]()
    while len(order) < count:
        order += source.sample(indices, len(indices))
    return order


def _spread(count: int, most: int) -> list[int]:
    """Numbers below `count`, the ends first and then ever finer, so that stopping early still covers the whole."""
    chosen = dict.fromkeys([0, count - 1])
    stride = 1 << count.bit_length()
    while stride > 1 and len(chosen) < most:
        stride //= 2
        chosen.update(dict.fromkeys(range(0, count, stride)))
    return list(chosen)[:most]


def _plain(loader: DataLoader, **arguments: Any) -> Any:
    """Return a new loader of the same data, with the same workers, as some data sets work only inside a worker."""
    workers = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    return share_workers(loader, data.DataLoader(loader.dataset, **workers, **arguments))


def _measure_chunk(collate: Collate, samples: Any) -> list[Extents]:
    """Return each sample's extents. Collating is slow, so they are collated one by one only if they may differ."""
    if not isinstance(samples, list):  # `__getitems__` has batched them already, so they cannot be told apart
        return [(0,)]
    if collate is not data.default_collate and len(set(map(weigh, samples))) == 1:
        first, last = measure_sample(collate, samples[0]), measure_sample(collate, samples[-1])
        with suppress(Exception):  # this is only a short cut
            if first == last and 2 * weigh(collated(collate, samples)) == first[0] * len(samples):
                return [first] * len(samples)
    return [measure_sample(collate, sample) for sample in samples]


def _with_extremes(collate: Collate, samples: list[Any]) -> tuple[list[Extents], Any]:
    extents = _measure_chunk(collate, samples)
    return extents, (_extremes(zip(extents, samples, strict=True)), getattr(data.get_worker_info(), "id", 0))


def _is_key(index: Any) -> bool:
    return isinstance(index, int | str | tuple) or (hasattr(index, "__index__") and not isinstance(index, torch.Tensor))


def _known(length: Any) -> int | None:
    return None if length == math.inf else int(length)
