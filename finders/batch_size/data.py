"""What the data allows, and its heaviest batches. All of it is found out with no model, and within a bounded effort."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
import random
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import attrs
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from finders.batch_size.search import Cap
from finders.trial.loaders import Around, Collate, Wrapper, is_shuffling, is_stream, share_workers
from finders.trial.ranks import ASKED
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import Loader, batch_size_of, length_of, warn
from snapshot.live.apply import Values
from snapshot.live.loaders import MOST_SAMPLES, altered, batches_plainly, first_batches, largest_batch
from snapshot.live.run_state import lift_batch_limits
from snapshot.recovery.out_of_memory import first_line_of

T = TypeVar("T")
_DEEPEST, _DEEPEST_IN_OBJECT = 8, 3  # an object of unknown class may lead to the whole data set
_MOST_ELEMENTS, _MOST_SECONDS = 500_000_000, 30.0  # for one loader, beside MOST_SAMPLES: whichever ends first
_SCAN_SHARE = 0.25  # of the time left, for looking through one loader
_MANY_EPOCHS = 1000  # assumed of a run with no limit on them
_MOST_COUNTED = 4096  # batches of a loader that has no length: at the usual first size, as far as the usual `max_val`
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
    """What was seen of one loader. All but the counts are empty if every sample weighs the same."""

    seen: int = 0
    total: int | None = None
    heaviest: tuple[Any, ...] = ()  # an index, or for an iterable data set the sample itself
    weights: Mapping[Any, int] = attrs.Factory(dict)  # by index
    order: Sequence[Any] = ()  # the indices as a run may meet them
    sums: Sequence[int] = ()  # the running total of the weights in that order, from 0
    shares: tuple[int, ...] = ()  # of a stream that was read to its end: the samples that each worker batches
    error: str = ""  # that ended the scan


def _weigh_sample(collate: Collate, sample: Any) -> int:
    """Return the weight of two copies of a sample, collated. It is two, as a collator may need more than one."""
    if collate is not data.default_collate:
        try:
            return weigh(collate([sample, sample]))
        except Exception as error:  # if the fault is real, a trial will meet it
            warn(f"The `collate_fn` refuses a batch of two ({type(error).__name__}), so {_MAY_NOT_FIT}")
    return 2 * weigh(sample)


def _largest_samples(loader: DataLoader, epochs: int, seconds: float, most: int) -> LargestSamples:
    """Scan up to `most` samples for the largest. A loader with no batch sampler is not looked into."""
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return LargestSamples()
    chunks = _chunks_of(loader) if is_stream(loader) else None  # no run could read a stream that fails here
    try:
        return _scan_stream(loader, chunks, seconds, most) if chunks else _scan_indices(loader, epochs, seconds, most)
    except Exception as error:  # the run may never meet it, or only the scan's small batches do. The result has a note
        return LargestSamples(error=first_line_of(error))


def _bounded(
    weighed: Iterable[tuple[list[int], T]], seconds: float = math.inf, most: int = MOST_SAMPLES
) -> Iterator[tuple[list[int], T]]:
    """Yield from `weighed` until the limit on samples, elements or seconds is reached, or the search is stopped."""
    samples, elements, end = 0, 0, time.monotonic() + min(seconds, _MOST_SECONDS)
    for weights, rest in weighed:
        yield weights, rest
        samples, elements = samples + len(weights), elements + sum(weights) // 2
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

    def weighed(chunks: list[Sequence[Any]]) -> Iterator[tuple[list[int], Sequence[Any]]]:
        collate = Around(_weigh_chunk, loader.collate_fn)
        batches = [list(chunk) for chunk in chunks]
        return zip(_plain(loader, batch_sampler=batches, collate_fn=collate), chunks, strict=False)

    first_weights, _ = next(weighed([indices[:1]]))
    step = max(1, min(_CHUNK, 2 * _CHUNK_ELEMENTS // max(1, first_weights[0])))
    numbers = _spread(math.ceil(len(indices) / step), math.ceil(most / step))
    chunks = [indices[number * step : (number + 1) * step] for number in numbers]
    weights = {
        index: weight
        for own, chunk in _bounded(weighed(chunks), seconds, most)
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


def _chunks_of(stream: DataLoader) -> Iterator[Any]:
    """Start to read a stream: the weights of a few samples at a time, with the heaviest of them and its worker."""
    chunks = iter(_plain(stream, batch_size=_STREAM_CHUNK, collate_fn=Around(_with_heaviest, stream.collate_fn)))
    return itertools.chain(list(itertools.islice(chunks, 1)), chunks)


def _scan_stream(loader: DataLoader, chunks: Iterator[Any], seconds: float, most_samples: int) -> LargestSamples:
    weights, most, heaviest = list[int](), -1, None
    by_worker = collections.Counter[int]()
    for own, (sample, worker) in _bounded(chunks, seconds, most_samples):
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
        first, last = _weigh_sample(collate, samples[0]), _weigh_sample(collate, samples[-1])
        with suppress(Exception):  # this is only a short cut
            if first == last and 2 * weigh(collate(list(samples))) == first * len(samples):
                return [first] * len(samples)
    return [_weigh_sample(collate, sample) for sample in samples]


def _with_heaviest(collate: Collate, samples: list[Any]) -> tuple[list[int], Any]:
    weights = _weigh_chunk(collate, samples)
    return weights, (samples[weights.index(max(weights))], getattr(data.get_worker_info(), "id", 0))


def _is_key(index: Any) -> bool:
    return isinstance(index, int | str | tuple) or (hasattr(index, "__index__") and not isinstance(index, torch.Tensor))


def _known(length: Any) -> int | None:
    return None if length == math.inf else int(length)


def at_its_heaviest(loader: DataLoader, found: LargestSamples) -> Any:
    """Return a loader whose every batch is its heaviest, as memory peaks only once optimizer state is there too."""
    if not found.seen:
        return loader
    if is_stream(loader):
        size = int(min(loader.batch_size or 1, found.total or math.inf))
        target = _heaviest_window(found.sums, size)[1] if found.heaviest else 0
        fill = functools.partial(_fill, size, found.heaviest, target)
        return altered(loader, collate_fn=Around(fill, loader.collate_fn))
    if not found.heaviest and not batches_plainly(loader):
        return loader
    return altered(loader, batch_sampler=_Heaviest(loader.batch_sampler, found, batches_plainly(loader)))


class _Heaviest(Wrapper):
    """A batch sampler that yields the heaviest batches, as many times as the one that it wraps yields a batch."""

    def __init__(self, batches: Any, found: LargestSamples, is_plain: bool) -> None:
        self._wrapped, self._found, self._is_plain = batches, found, is_plain

    def __iter__(self) -> Iterator[list[Any]]:
        if not self._is_plain:
            batches = list(first_batches(self._wrapped))
            yield from itertools.islice(itertools.cycle(self._of_its_own(batches)), len(batches))
            return
        full: list[Any] = []
        for batch in self._wrapped:
            full = full or (self._of_any_samples(len(batch)) if self._found.heaviest else batch)
            yield list(full) if self._found.heaviest or len(batch) < len(full) else batch

    def _of_any_samples(self, size: int) -> list[Any]:
        """Return the batch that weighs most, for a collator that packs, with the longest sample, for one that pads."""
        found = self._found
        start = _heaviest_window(found.sums, size)[0]
        batch = list(itertools.islice(itertools.cycle(found.order[start : start + size]), size))
        if found.heaviest[0] not in batch:
            batch[batch.index(min(batch, key=found.weights.__getitem__))] = found.heaviest[0]
        return batch

    def _of_its_own(self, batches: list[list[Any]]) -> list[list[Any]]:
        """Pick the sampler's own heaviest batches: one that groups by length keeps long samples out of large ones."""
        weights = self._found.weights
        usual = sum(weights.values()) / len(weights)
        weighed = [(batch, [weights.get(index, usual) for index in batch]) for batch in batches if batch]
        costs = (sum, lambda own: len(own) * max(own))
        return [max(weighed, key=lambda pair: cost(pair[1]))[0] for cost in costs if weighed]


def _heaviest_window(sums: Sequence[int], size: int) -> tuple[int, float]:
    """Return the start and weight of the heaviest `size` samples in a row.

    It may start anywhere, not only where a batch would, so that a size that fits vouches for smaller ones.
    """
    if size >= len(sums):
        return 0, sums[-1] * size / (len(sums) - 1)
    weight, start = max(zip(map(operator.sub, sums[size:], sums), itertools.count()))
    return start, weight


def _fill(size: int, heaviest: tuple[Any, ...], target: float, collate: Collate, samples: list[Any]) -> Any:
    """Collate a full, heavy batch of a stream. That has no indices, so its heaviest sample replaces others."""
    samples = list(itertools.islice(itertools.cycle(samples), size))
    if heaviest:
        most, weights = _weigh_sample(collate, heaviest[0]), [_weigh_sample(collate, sample) for sample in samples]
        total = sum(weights)
        for index, weight in enumerate(weights):
            samples[index], total = heaviest[0], total + most - weight
            if total >= target:
                break
    return collate(samples)


@attrs.frozen
class LoaderFacts:
    """What one loader is like at one size. If it has no batch size, the weight of its first batch stands in."""

    batch: int
    batches: float
    samples: float
    drops_last: bool
    says_size: bool
    shards: int = 1  # workers that each have a last batch of their own
    arrived: int | None = None  # the weight of the first batch, where the loader iterates by code of its own


@attrs.frozen
class DataLimits:
    """What the loaders of each stage allow."""

    scans: dict[str, list[LargestSamples]]
    caps: dict[str, list[Cap]]  # by stage: the sizes above which its data or its flags give out, and why
    follows: bool  # whether a loader of the first stage follows the size
    kept_whole: list[float]  # the lengths of the first stage's data that end on a short batch. inf is unknown
    samples: float  # the size at which one batch is a whole epoch of the first stage
    start: int  # a size from which the loaders follow
    counts_samples: bool  # the first stage's loaders have a batch size, and no budget of another kind

    def ends_on_one_sample(self, size: int) -> bool:
        return any((length % size or size) == 1 for length in self.kept_whole if length != math.inf)


def data_limits(
    session: Session,
    settings: Callable[[int], Values],
    stages: tuple[str, ...],
    size: int,
    flags: dict[str, Any],
    most_samples: float,
) -> DataLimits:
    """Learn the limits from loaders built at two sizes, and from up to `most_samples` of each.

    `settings` gives the loaders a size. `flags` are the Trainer's settings, which trials lift.
    """

    def each_loader(size: int, look: Callable[[Any, str], T]) -> dict[str, list[T]]:
        with session.probe(settings(size), needs_weights=False) as trial:
            lift_batch_limits(session.trainer)
            return {stage: [look(loader, stage) for loader in trial.loaders(stage)] for stage in stages}

    def scan(loader: Loader, stage: str) -> LargestSamples:
        if session.is_one_shot(loader):
            return LargestSamples()
        epochs = flags["max_epochs"] if (flags["max_epochs"] or 0) > 0 else _MANY_EPOCHS
        seconds, most = _SCAN_SHARE * session.deadline.seconds_left, int(min(most_samples, MOST_SAMPLES))
        return _largest_samples(loader, epochs if stage in ("train", "val") else 1, seconds, most)

    small = each_loader(size, lambda loader, _: _look(loader, session.is_one_shot(loader), counting=True))
    large = each_loader(2 * size, lambda loader, _: _look(loader, session.is_one_shot(loader), counting=False))
    scans = each_loader(size, scan)
    first = list(zip(small[stages[0]], scans[stages[0]], strict=True))
    if all(0 in (facts.samples, found.total) for facts, found in first):
        raise UsageError(f"The {stages[0]} loader is empty, so there is nothing to search on. Give it batches.")
    moving: dict[str, list[tuple[float, LoaderFacts]]] = {stage: [] for stage in stages}
    for stage in stages:
        for before, after, found in zip(small[stage], large[stage], scans[stage], strict=True):
            if _follows(before, after, size):
                moving[stage].append((_largest_size(before, after, found, size), before))
    caps = {stage: list(_caps(stage, moving[stage], flags)) for stage in stages}
    kept_whole: list[float] = []
    for facts, found in first:
        if facts.says_size and not facts.drops_last:
            kept_whole += found.shares or [facts.samples if facts.shards == 1 else math.inf]
    samples = max((largest for largest, _ in moving[stages[0]]), default=math.inf)
    counts_samples = all(facts.says_size for facts, _ in first)
    return DataLimits(scans, caps, bool(moving[stages[0]]), kept_whole, samples, size, counts_samples)


def whole_data(length: float) -> Cap:
    return Cap(max(1, int(length)), "data", "that is the length of the data set")


def _look(loader: Loader, is_one_shot: bool, *, counting: bool) -> LoaderFacts:
    size, batches = batch_size_of(loader), length_of(loader)
    if size is not None:
        sampler = getattr(loader.batch_sampler, "sampler", getattr(loader, "dataset", None))
        samples = length_of(loader.dataset if is_stream(loader) else sampler)
        drops_last = bool(getattr(loader.batch_sampler, "drop_last", False))
        shards = max(1, loader.num_workers) if is_stream(loader) else 1
        size = size if batches_plainly(loader) else largest_batch(loader) or size
        is_own = not type(loader).__iter__.__module__.startswith("torch")
        arrived = weigh(next(iter(loader), ())) if is_own and not is_one_shot else None
        return LoaderFacts(size, batches, samples, drops_last, True, shards, arrived)
    weighed = (([2 * weigh(batch)], None) for batch in loader)
    counting = counting and not is_one_shot and batches == math.inf
    weights = [weight for (weight,), _ in itertools.islice(_bounded(weighed), _MOST_COUNTED if counting else 1)]
    if counting and next(weighed, None) is None:
        batches = len(weights)
    return LoaderFacts(sum(weights[:1]), batches, batches if weights else 0, False, False)


def _follows(before: LoaderFacts, after: LoaderFacts, size: int) -> bool:
    if before.batch != after.batch:
        return before.arrived is None or before.arrived != after.arrived or before.samples <= before.batch
    if before.says_size:  # a hook may cut the size down to the length of the data
        return before.samples == before.batch <= size
    has_other_length = after.batches not in (math.inf, before.batches)
    return has_other_length or before.batches == 1


def _largest_size(before: LoaderFacts, after: LoaderFacts, found: LargestSamples, size: int) -> float:
    """Return the value of the batch-size attribute at which one batch is all of the data."""
    if not before.says_size:
        has_fixed_length = before.batches == after.batches > 1  # as a sampler that is told its number of steps has
        return math.inf if has_fixed_length else before.batches * size
    samples = before.samples if before.samples != math.inf or found.total is None else found.total
    per_unit = max(0, after.batch - before.batch) / size or 1.0  # a hook may pass on a multiple of the setting
    return samples / per_unit / (before.shards if before.drops_last else 1)


def _caps(stage: str, moving: list[tuple[float, LoaderFacts]], flags: dict[str, Any]) -> Iterator[Cap]:
    """Yield the caps on a stage's size: the length of its data, and any size past which Lightning would not start."""
    longest = max((largest for largest, _ in moving), default=math.inf)
    if longest != math.inf and stage != "val":
        yield whole_data(longest)
    needs = list(_batches_needed(stage, flags))
    if any(facts.drops_last for _, facts in moving):
        needs.insert(0, (1, "a larger one would leave a loader with `drop_last` empty"))
    for (batches, why), (largest, facts) in itertools.product(needs, moving):
        if largest == math.inf or (batches > 1 and facts.batches == math.inf):  # Lightning checks only a length
            continue
        if facts.drops_last:
            yield Cap(max(1, int(largest // batches)), "data", why)
        elif batches > 1:
            yield Cap(max(1, math.ceil(largest / (batches - 1)) - 1), "data", why)


def _batches_needed(stage: str, flags: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """Yield the fewest batches that each of the Trainer's settings needs in an epoch, with the reason."""
    name = "limit_val_batches" if stage == "validate" else f"limit_{stage}_batches"
    share = flags[name] if isinstance(flags[name], float) else 1.0
    if 0 < share < 1:
        yield math.ceil(1 / share), f"{name}={share} needs that many batches"
    interval = flags["val_check_interval"]
    validates = flags["limit_val_batches"] > 0 and flags["check_val_every_n_epoch"] is not None
    if stage == "train" and validates and isinstance(interval, int) and interval > 1 and share:
        yield math.ceil(interval / share), f"val_check_interval={interval} needs that many batches an epoch"
