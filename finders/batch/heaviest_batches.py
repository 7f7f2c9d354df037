"""The loaders of a trial: every batch is full, and as heavy as the heaviest that the real run may meet."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from finders.batch.largest_samples import LargestSamples, weigh_sample
from finders.trial.batches import batches_plainly, first_batches
from finders.trial.workers import Around, Collate, altered, is_stream


def at_its_heaviest(loader: DataLoader, found: LargestSamples) -> Any:
    """Every batch, since the most memory is taken only once optimizer state and gradients are there too."""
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
    """Stands in for a batch sampler, and is as long."""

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
        """The most in all, for a collator that packs, with the longest among them, for one that pads."""
        found = self._found
        start = _heaviest_window(found.sums, size)[0]
        batch = list(itertools.islice(itertools.cycle(found.order[start : start + size]), size))
        if found.heaviest[0] not in batch:
            batch[batch.index(min(batch, key=found.weights.__getitem__))] = found.heaviest[0]
        return batch

    def _of_its_own(self, batches: list[list[Any]]) -> list[list[Any]]:
        """A sampler that groups by length never puts the longest sample in its largest batch."""
        weights = self._found.weights
        usual = sum(weights.values()) / len(weights)
        weighed = [(batch, [weights.get(index, usual) for index in batch]) for batch in batches if batch]
        costs = (sum, lambda own: len(own) * max(own))
        return [max(weighed, key=lambda pair: cost(pair[1]))[0] for cost in costs if weighed]


def _heaviest_window(sums: Sequence[int], size: int) -> tuple[int, float]:
    """Where it starts, and its weight. Any start will do, so that a size that fits vouches for smaller ones."""
    if size >= len(sums):
        return 0, sums[-1] * size / (len(sums) - 1)
    weight, start = max(zip(map(operator.sub, sums[size:], sums), itertools.count()))
    return start, weight


def _fill(size: int, heaviest: tuple[Any, ...], target: float, collate: Collate, samples: list[Any]) -> Any:
    """A stream cannot be indexed, so its heaviest sample stands in for others until the batch weighs enough."""
    samples = list(itertools.islice(itertools.cycle(samples), size))
    if heaviest:
        most, weights = weigh_sample(collate, heaviest[0]), [weigh_sample(collate, sample) for sample in samples]
        total = sum(weights)
        for index, weight in enumerate(weights):
            samples[index], total = heaviest[0], total + most - weight
            if total >= target:
                break
    return collate(samples)
