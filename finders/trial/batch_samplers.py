"""How a loader groups its samples into batches."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch.utils.data import BatchSampler, DataLoader

from finders.trial.run_state import batch_sampler_of

MOST_SAMPLES = 50_000  # that are looked at in one loader


def batches_plainly(loader: object) -> bool:
    """Whether any samples may share a batch, as they may not under a sampler that groups them."""
    if not isinstance(loader, DataLoader):
        return False
    sampler = batch_sampler_of(loader)
    if not isinstance(sampler, BatchSampler):
        return False
    return type(sampler).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")


def first_batches(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Of a batch sampler, which may have no end."""
    count = 0
    for batch in batches:
        yield list(batch)
        count += len(batch)
        if count >= MOST_SAMPLES:
            return


def largest_batch(loader: DataLoader) -> int:
    """A batch sampler that has planned its batches gives the same ones whatever its `batch_size` says."""
    return max(map(len, first_batches(cast(Iterable[Any], loader.batch_sampler))), default=0)
