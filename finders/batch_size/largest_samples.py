"""Look through the data for its largest samples, with no model and within a bounded effort."""

import collections
import itertools
import math
import random
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import attrs
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from finders.trial.batches import weigh
from finders.trial.stopping import ASKED
from finders.trial.workers import Around, Collate, is_shuffling, is_stream, share_workers
from snapshot.interface import length_of
from snapshot.live.resizing import MOST_SAMPLES, batches_plainly, first_batches
from snapshot.recovery.out_of_memory import first_line_of

T = TypeVar("T")

# The effort that one loader gets, beside MOST_SAMPLES: whichever ends first.
MOST_ELEMENTS = 500_000_000
MOST_SECONDS = 30.0

_MOST_DRAWS = 100_000  # of a shuffled run's samples, among which its heaviest batch is looked for
_CHUNK = 64  # samples that are loaded together
_STREAM_CHUNK = 8  # fewer, as the size of a sample cannot be looked up first
_CHUNK_ELEMENTS = 1_000_000  # a chunk is smaller than this, so that the scan itself takes little memory
_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.WeightedRandomSampler)


@attrs.frozen
class LargestSamples:
    """What was seen of one loader. All but the counts are empty if every sample weighs the same."""

    seen: int = 0
    total: int | None = None
    heaviest: tuple[Any, ...] = ()  # an index, or for an iterable data set the sample itself
    weights: Mapping[Any, int] = attrs.Factory(dict)  # by index
    order: Sequence[Any] = ()  # the indices as a run may meet them
    sums: Sequence[int] = ()  # the running total of the weights in that order, from 0
    shares: tuple[int, ...] = ()  # of a stream that was read to its end: the samples that each worker batches
    error: str = ""  # that ended the scan


def weigh_sample(collate: Collate, sample: Any) -> int:
    """Return the weight of two copies of a sample, collated. It is two, as a collator may need more than one."""
    if collate is not data.default_collate:
        with suppress(Exception):  # if the fault is real, a trial will meet it
            return weigh(collate([sample, sample]))
    return 2 * weigh(sample)


def largest_samples(
    loader: DataLoader, epochs: int, seconds: float = math.inf, most: float = math.inf
) -> LargestSamples:
    """Scan up to `most` samples for the largest. A loader with no batch sampler is not looked into."""
    if not isinstance(loader, data.DataLoader) or loader.batch_sampler is None:
        return LargestSamples()
    most = int(min(most, MOST_SAMPLES))
    try:
        return (
            _scan_stream(loader, seconds, most) if is_stream(loader) else _scan_indices(loader, epochs, seconds, most)
        )
    except Exception as error:  # it may be the scan's own small batches that the data set refuses
        return LargestSamples(error=first_line_of(error))


def bounded(
    weighed: Iterable[tuple[list[int], T]], seconds: float = math.inf, most: int = MOST_SAMPLES
) -> Iterator[tuple[list[int], T]]:
    """Yield from `weighed` until the limit on samples, elements or seconds is reached, or the search is stopped."""
    samples, elements, began = 0, 0, time.monotonic()
    for weights, rest in weighed:
        yield weights, rest
        samples, elements = samples + len(weights), elements + sum(weights) // 2
        if (
            ASKED.is_set()
            or samples >= most
            or elements >= MOST_ELEMENTS
            or time.monotonic() - began > min(seconds, MOST_SECONDS)
        ):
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

    def weighed(chunks: list[Sequence[Any]]) -> Iterator[tuple[list[int], Sequence[Any]]]:
        collate = Around(_weigh_chunk, loader.collate_fn)
        batches = [list(chunk) for chunk in chunks]
        return zip(_plain(loader, batch_sampler=batches, collate_fn=collate), chunks, strict=False)

    step = max(1, min(_CHUNK, 2 * _CHUNK_ELEMENTS // max(1, next(weighed([indices[:1]]))[0][0])))
    numbers = _spread(-(-len(indices) // step), -(-most // step))
    chunks = [indices[number * step : (number + 1) * step] for number in numbers]
    weights = {
        index: weight
        for own, chunk in bounded(weighed(chunks), seconds, most)
        for index, weight in zip(chunk, own, strict=False)
    }
    if len(set(weights.values())) < 2:
        return LargestSamples(len(weights), _known(total))
    if is_shuffling(sampler):
        order = _shuffled(list(weights), min(_MOST_DRAWS, epochs * len(indices)))
    else:
        order = sorted(weights) if isinstance(indices, range) else [index for index in indices if index in weights]
    sums = array("q", itertools.accumulate(map(weights.__getitem__, order), initial=0))
    return LargestSamples(len(weights), _known(total), (max(weights, key=weights.__getitem__),), weights, order, sums)


def _scan_stream(loader: DataLoader, seconds: float, most_samples: int) -> LargestSamples:
    collate = Around(_with_heaviest, loader.collate_fn)
    chunks = iter(_plain(loader, batch_size=_STREAM_CHUNK, collate_fn=collate))
    weights, most, heaviest = list[int](), -1, None
    by_worker = collections.Counter[int]()
    for own, (sample, worker) in bounded(chunks, seconds, most_samples):
        weights += own
        by_worker[worker] += len(own)
        if max(own) > most:
            most, heaviest = max(own), sample
    if next(chunks, None) is None:
        found = LargestSamples(len(weights), len(weights), shares=tuple(by_worker.values()))
    else:
        found = LargestSamples(len(weights), _known(length_of(loader.dataset)))
    if len(set(weights)) < 2:
        return found
    return attrs.evolve(found, heaviest=(heaviest,), sums=array("q", itertools.accumulate(weights, initial=0)))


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


def _weigh_chunk(collate: Collate, samples: Any) -> list[int]:
    """Return each sample's weight. Collating is slow, so they are collated one by one only if they may differ."""
    if not isinstance(samples, list):  # `__getitems__` has batched them already, so they cannot be told apart
        return [0]
    if collate is not data.default_collate and len(set(map(weigh, samples))) == 1:
        first, last = weigh_sample(collate, samples[0]), weigh_sample(collate, samples[-1])
        with suppress(Exception):
            if first == last and 2 * weigh(collate(list(samples))) == first * len(samples):
                return [first] * len(samples)
    return [weigh_sample(collate, sample) for sample in samples]


def _with_heaviest(collate: Collate, samples: list[Any]) -> tuple[list[int], Any]:
    weights = _weigh_chunk(collate, samples)
    return weights, (samples[weights.index(max(weights))], getattr(data.get_worker_info(), "id", 0))


def _is_key(index: Any) -> bool:
    return isinstance(index, int | str | tuple) or (hasattr(index, "__index__") and not isinstance(index, torch.Tensor))


def _known(length: Any) -> int | None:
    return None if length == float("inf") else int(length)
