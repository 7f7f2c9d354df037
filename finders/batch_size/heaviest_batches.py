"""The loaders of a trial: every batch is full, and as heavy as the heaviest that the real run may meet."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from finders.batch_size.largest_samples import LargestSamples, weigh_sample
from finders.trial.workers import Around, Collate, is_stream
from snapshot.live.resizing import altered, batches_plainly, first_batches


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


class _Heaviest:
    """A batch sampler that yields the heaviest batches, as many times as the one that it wraps yields a batch."""

    def __init__(self, batches: Any, found: LargestSamples, is_plain: bool) -> None:
        self._batches, self._found, self._is_plain = batches, found, is_plain

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "state_dict" in name:
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        if not self._is_plain:
            batches = list(first_batches(self._batches))
            yield from itertools.islice(itertools.cycle(self._of_its_own(batches)), len(batches))
            return
        full: list[Any] = []
        for batch in self._batches:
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
        most, weights = weigh_sample(collate, heaviest[0]), [weigh_sample(collate, sample) for sample in samples]
        total = sum(weights)
        for index, weight in enumerate(weights):
            samples[index], total = heaviest[0], total + most - weight
            if total >= target:
                break
    return collate(samples)
