"""Loaders that give only the heaviest batches that a run may meet.

A step's memory may follow any axis of its samples, padded or packed. So each axis has its own heaviest batch.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from finders.batch_size.scan import Extents, LargestSamples, collated, measure_sample, weigh
from finders.trial.loaders import Around, Collate, Wrapper, is_stream
from snapshot.live.loaders import altered, batches_plainly, first_batches


def at_its_heaviest(loader: DataLoader, found: LargestSamples) -> tuple[Any, int]:
    """Return a loader that takes turns among the heaviest batches, and how many those are.

    They come again and again, as memory peaks only once the optimizer's state is there too.
    """
    if not found.seen:
        return loader, 1
    if is_stream(loader):
        size = int(min(loader.batch_size or 1, found.total or math.inf))
        target = _heaviest_window(found.sums[0], size)[1] if found.heaviest else 0
        fill = functools.partial(_fill, size, found.heaviest, target)
        return altered(loader, collate_fn=Around(fill, loader.collate_fn)), 1
    sampler: Any = loader.batch_sampler
    own = sampler
    if found.is_grouped:
        own = list(filter(None, first_batches(sampler)))  # it may give them only once
        heaviest = _of_its_own(own, found)
    elif batches_plainly(loader):
        size = len(next(iter(sampler), ())) if found.heaviest else 0
        heaviest = _of_any_samples(size, found) if size else []
    else:
        return loader, 1
    return altered(loader, batch_sampler=_Heaviest(sampler, own, heaviest)), len(heaviest) or 1


class _Heaviest(Wrapper):
    """A batch sampler that yields the heaviest batches, as many times as the one that it wraps yields a batch.

    Where all samples are alike, it only keeps a short batch out.
    """

    def __init__(self, sampler: Any, own: Iterable[list[Any]], heaviest: list[list[Any]]) -> None:
        self._wrapped, self._own, self._heaviest = sampler, own, heaviest

    def __iter__(self) -> Iterator[list[Any]]:
        first: list[Any] = []
        for number, batch in enumerate(self._own):
            first = first or batch
            if self._heaviest:
                yield list(self._heaviest[number % len(self._heaviest)])
            else:
                yield list(first) if len(batch) < len(first) else batch


def _of_any_samples(size: int, found: LargestSamples) -> list[list[Any]]:
    """A heavy batch with the longest samples in it, for padding, and the heaviest along each axis, for packing."""
    starts = [_heaviest_window(sums, size)[0] for sums in found.sums]
    windows = [list(itertools.islice(itertools.cycle(found.order[start : start + size]), size)) for start in starts]
    padded, longest = list(windows[0]), found.heaviest[:size]
    places = sorted(range(size), key=lambda place: (padded[place] in longest, found.extents[padded[place]]))
    for place, index in zip(places, [index for index in longest if index not in padded], strict=False):
        padded[place] = index
    return _costliest([padded, *windows], found.extents.__getitem__)


def _of_its_own(batches: list[list[Any]], found: LargestSamples) -> list[list[Any]]:
    """Pick among the sampler's own batches: one that groups by length keeps long samples out of large ones."""
    usual = tuple(sum(lengths) // len(lengths) for lengths in zip(*found.extents.values(), strict=True))
    return _costliest(batches, lambda index: found.extents.get(index, usual))


def _costliest(batches: list[list[Any]], extents_of: Callable[[Any], Extents]) -> list[list[Any]]:
    """Enough of these batches to have the costliest by each of `_costs`."""
    chosen: list[int] = []
    for costs in zip(*(_costs(list(map(extents_of, batch))) for batch in batches), strict=True):
        most = max(costs)
        if all(costs[number] < most for number in chosen):
            chosen.append(costs.index(most))
    return [batches[number] for number in chosen]


def _costs(samples: list[Extents]) -> list[int]:
    """What a batch may cost: padded along all axes or along one, under attention, and packed."""
    axes = list(zip(*samples, strict=True))
    longest = list(map(max, axes))
    padded = [math.prod(longest[1:]), sum(longest[1:]), *longest, *(length**2 for length in longest)]
    return [*(len(samples) * each for each in padded), *map(sum, axes)]


def _heaviest_window(sums: Sequence[int], size: int) -> tuple[int, float]:
    """Return the start and weight of the heaviest `size` samples in a row.

    It may start anywhere, not only where a batch would, so that a size that fits vouches for smaller ones.
    """
    if size >= len(sums):
        return 0, sums[-1] * size / (len(sums) - 1)
    weight, start = max(zip(map(operator.sub, sums[size:], sums), itertools.count()))
    return start, weight


def _fill(size: int, heaviest: tuple[Any, ...], target: float, collate: Collate, samples: list[Any]) -> Any:
    """Collate a full, heavy batch of a stream. That has no indices, so its heaviest samples replace others."""
    samples = list(itertools.islice(itertools.cycle(samples), size))
    if heaviest:
        most, *weights = (measure_sample(collate, sample)[0] for sample in (heaviest[0], *samples))
        total = sum(weights)
        for index, weight in enumerate(weights):
            samples[index], total = heaviest[0], total + most - weight
            if total >= target:
                break
    if len(heaviest) < 2:
        return collated(collate, samples)
    with_the_longest = [*heaviest, *samples[len(heaviest) :]][:size]
    return max(collated(collate, with_the_longest), collated(collate, samples), key=weigh)
