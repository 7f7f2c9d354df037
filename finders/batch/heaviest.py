"""Look through the data for its largest samples, and put them at the head of a trial."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.utils import data

from finders.batch.loaders import altered, batch_size_of
from snapshot._lightning.loaders import length_of

# The effort that one loader gets, whichever ends first.
MOST_SAMPLES = 50_000
MOST_ELEMENTS = 500_000_000
MOST_SECONDS = 30.0

_CHUNK = 64  # samples that are collated and weighed together
_CHUNK_ELEMENTS = 1_000_000  # a chunk is smaller than this, so that the scan itself takes little memory
_REFINED = 4  # of the heaviest chunks, each sample is weighed by itself
_WHOLE_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


@attrs.frozen
class Scan:
    """`heaviest` is an index, or for an iterable data set the sample itself. It is empty if all weigh the same."""

    seen: int = 0
    total: int | None = None
    heaviest: tuple[Any, ...] = ()
    weights: dict[Any, float] = attrs.Factory(dict)


def weigh(batch: Any, depth: int = 8) -> int:
    """The number of elements in a batch or a sample, which stands in for the memory that it will take."""
    if isinstance(batch, torch.Tensor):
        return batch.numel() if batch.layout in (torch.strided, torch.jagged) else batch._nnz()
    if isinstance(batch, str | bytes):
        return len(batch)
    if hasattr(batch, "dtype") and isinstance(getattr(batch, "size", None), int):
        return int(batch.size)
    if isinstance(batch, Mapping):
        parts: Iterable[Any] = batch.values()
    elif isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], int | float) and isinstance(batch[-1], int | float):
            return len(batch)
        parts = batch
    elif dataclasses.is_dataclass(batch):
        parts = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    else:
        parts = [part for name, part in getattr(batch, "__dict__", {}).items() if "parent" not in name] or [0]
        depth = min(depth, 3) if hasattr(batch, "__dict__") else 0
    return sum(weigh(part, depth - 1) for part in parts) if depth else 1


def scan(loader: Any) -> Scan:
    """Load samples, with no model. A loader that batches by itself is not looked into."""
    if not isinstance(loader, data.DataLoader) or loader.batch_sampler is None:
        return Scan()
    return _scan_stream(loader) if isinstance(loader.dataset, data.IterableDataset) else _scan_indices(loader)


def heaviest_first(loader: Any, found: Scan) -> Any:
    if not found.heaviest:
        return loader
    if isinstance(loader.dataset, data.IterableDataset):
        return altered(loader, collate_fn=functools.partial(_collate_with, loader.collate_fn, found.heaviest[0]))
    return altered(loader, batch_sampler=_HeaviestFirst(loader.batch_sampler, found))


class _HeaviestFirst:
    """The sampler's own batches, after the two that may take the most memory: packed, and padded."""

    def __init__(self, batches: Any, found: Scan) -> None:
        self._batches, self._found = batches, found
        self.batch_size = getattr(batches, "batch_size", None)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        weights, (heaviest,) = self._found.weights, self._found.heaviest
        usual = sum(weights.values()) / len(weights)
        batches = [list(batch) for batch in _first_samples(self._batches)]
        if not batches:
            return
        weighed = [(batch, [weights.get(index, usual) for index in batch]) for batch in batches]
        packed = max(weighed, key=lambda pair: sum(pair[1]))[0]
        padded = max(weighed, key=lambda pair: len(pair[1]) * max(pair[1]))[0]
        # A plain sampler may put the heaviest sample in any batch. One that groups by length may not.
        if isinstance(self._batches, data.BatchSampler) and heaviest not in packed:
            packed = [heaviest, *sorted(packed, key=lambda index: weights.get(index, usual))[1:]]
        yield from itertools.islice(itertools.chain([packed, padded], batches), len(batches))


def _first_samples(batches: Iterable[Any]) -> Iterator[Any]:
    count = 0
    for batch in batches:
        yield batch
        if (count := count + len(batch)) >= MOST_SAMPLES:
            return


def _scan_indices(loader: Any) -> Scan:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) in _WHOLE_SAMPLERS and batch_size_of(loader) is not None:
        indices: Any = range(len(loader.dataset))
        total = len(indices)
    else:
        indices = [index for batch in _first_samples(loader.batch_sampler) for index in batch]
        total = len(indices) if len(indices) < MOST_SAMPLES else length_of(loader.dataset)
    if not len(indices) or not isinstance(indices[0], int | str | tuple):
        return Scan(0, total)
    # Samples go in pairs, as a collator may need more than one, and whatever it adds per batch cancels out.
    step = max(2, min(_CHUNK, 2 * _CHUNK_ELEMENTS // max(1, next(_weights(loader, [[indices[0]] * 2])))))
    count = -(-len(indices) // step)
    starts = [min(number * step, max(0, len(indices) - step)) for number in _spread(count, MOST_SAMPLES // step)]
    chunks = [list(indices[start : start + step]) for start in starts]
    weighed = list(zip(_bounded(_weights(loader, chunks)), chunks, strict=False))
    weights = {index: weight / len(chunk) for weight, chunk in weighed for index in chunk}
    if len(set(weights.values())) == 1 and len(weighed) > 1:
        return Scan(len(weights), total)
    suspects = [index for _, chunk in sorted(weighed, key=lambda pair: -pair[0])[:_REFINED] for index in chunk]
    own = dict(zip(suspects, _weights(loader, [[index] * 2 for index in suspects]), strict=True))
    if len(set(own.values())) == len(set(weights.values())) == 1:
        return Scan(len(weights), total)
    return Scan(len(weights), total, (max(own, key=own.__getitem__),), weights)


def _spread(count: int, most: int) -> list[int]:
    """Numbers below `count`, the ends first and then ever finer, so that stopping early still covers the whole."""
    chosen = dict.fromkeys([0, count - 1])
    stride = 1 << count.bit_length()
    while stride > 1 and len(chosen) < most:
        stride //= 2
        chosen.update(dict.fromkeys(range(0, count, stride)))
    return list(chosen)[:most]


def _weights(loader: Any, batches: list[list[Any]]) -> Iterator[int]:
    return iter(_plain(loader, batch_sampler=batches, collate_fn=functools.partial(_weigh_collated, loader.collate_fn)))


def _scan_stream(loader: Any) -> Scan:
    samples = _plain(loader, batch_size=None, collate_fn=functools.partial(_with_weight, loader.collate_fn))
    most, least, heaviest, seen, elements, began = 0, None, None, 0, 0, time.monotonic()
    total = length_of(loader.dataset)
    for weight, (sample,) in samples:
        seen, elements, least = seen + 1, elements + weight, min(weight, least or weight)
        if weight > most:
            most, heaviest = weight, sample
        if seen >= MOST_SAMPLES or elements >= MOST_ELEMENTS or time.monotonic() - began > MOST_SECONDS:
            break
    else:
        total = seen
    return Scan(seen, None if total == float("inf") else total, () if most == least or not seen else (heaviest,))


def _plain(loader: Any, **arguments: Any) -> Any:
    """The data is loaded where the real run loads it, as some data sets work only inside a worker."""
    workers = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    return data.DataLoader(loader.dataset, **workers, **arguments)


def _bounded(weights: Iterator[int]) -> Iterator[int]:
    elements, began = 0, time.monotonic()
    for weight in weights:
        yield weight
        if (elements := elements + weight) >= MOST_ELEMENTS or time.monotonic() - began > MOST_SECONDS:
            return


def _weigh_collated(collate: Any, samples: list[Any]) -> int:
    return weigh(collate(samples))


def _with_weight(collate: Any, sample: Any) -> tuple[int, tuple[Any]]:
    return weigh(collate([sample, sample])), (sample,)


def _collate_with(collate: Any, heaviest: Any, samples: list[Any]) -> Any:
    return collate([heaviest, *samples[1:]])
