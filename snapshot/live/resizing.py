"""Copies of ready-made loaders at another batch size."""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch.utils.data import BatchSampler, DataLoader

from snapshot import UsageError, rewindable
from snapshot.interface import (
    Loader,
    Loaders,
    Stage,
    Trainer,
    batch_size_of,
    forget_workers,
    is_ready_made,
    length_of,
    map_loaders,
    whole,
)
from snapshot.live.run_state import batch_sampler_of

MOST_SAMPLES = 50_000  # that are looked at in one loader


def with_batch_size(loader: Loaders, size: int) -> Any:
    """A copy of a loader at another batch size. The loader itself is left as it is.

    >>> small = DataLoader(range(10), batch_size=2)
    >>> len(with_batch_size(small, 5)), len(small)
    (2, 5)

    Args:
        loader: A DataLoader, or a list, dict or CombinedLoader of them. The copy shares its data set and sampler,
            and keeps `drop_last`, even where that was chosen for the old size.
        size: The new batch size.

    Raises:
        UsageError: If the loader does not make its batches from a `batch_size`.
    """
    return _resized(loader, whole("size", size, 1), checks=True)


def _resized(loader: Loaders, size: int, *, checks: bool) -> Any:
    return map_loaders(functools.partial(_one_resized, size=size, checks=checks), loader)


def _one_resized(loader: object, size: int, *, checks: bool) -> DataLoader:
    if not isinstance(loader, DataLoader) or batch_size_of(loader) is None:
        raise UsageError(
            f"This {type(loader).__name__} has no batch size that can be changed. Build it in a `*_dataloader` hook "
            "from a `batch_size` attribute, or use a DataLoader whose batch sampler has a `batch_size`."
        )
    sampler: Any = copy.copy(loader.batch_sampler)
    sampler.batch_size = size
    _update_saved_argument(sampler, "batch_size", size)
    resized = altered(loader, batch_sampler=sampler, batch_size=None if loader.batch_size is None else size)
    for name in ("batch_sampler", "batch_size"):
        _update_saved_argument(resized, name, getattr(resized, name))
    if checks and not batches_plainly(loader):
        with rewindable(loader):
            before, after = largest_batch(loader), largest_batch(resized)
        if after == before == batch_size_of(loader) != size and after < length_of(loader.dataset):
            raise UsageError(
                f"{type(loader.batch_sampler).__name__} gives batches of {after} whatever its `batch_size` is, as it "
                f"has planned them already. Build a new one with {size}."
            )
    return resized


def resized_sources(sources: dict[str, Any], size: int) -> dict[str, Any]:
    """The ready-made loaders among a run's sources, resized. Validation follows if it had the size of training."""
    (stage, first), *others = sources.items()
    if not is_ready_made(first):
        return {}
    sharing = [name for name, other in others if batch_size_of(other) == batch_size_of(first)]
    return {name: _resized(sources[name], size, checks=False) for name in (stage, *sharing)}


def use_resized(trainer: Trainer, sources: dict[str, Any], size: int) -> None:
    """Have the Trainer use resized copies of ready-made loaders, from the next time that it builds its loaders."""
    for stage, source in resized_sources(sources, size).items():
        Stage(trainer, stage).set_source(source)


def resize_stage(trainer: Trainer, stage: str, size: int) -> None:
    """Do what `use_resized` does for one stage alone, and the loaders that it has now."""
    use_resized(trainer, {stage: Stage(trainer, stage).source}, size)


def _update_saved_argument(obj: Any, name: str, value: object) -> None:
    """Change an argument in Lightning's note of how a loader was built, from which it builds one for DDP."""
    saved = vars(obj)
    if name in saved.get("__pl_saved_kwargs", ()):
        saved["__pl_saved_kwargs"] = saved["__pl_saved_kwargs"] | {name: value}
    elif name in saved.get("__pl_saved_arg_names", ()):
        pairs = zip(saved["__pl_saved_arg_names"], saved["__pl_saved_args"], strict=True)
        saved["__pl_saved_args"] = tuple(value if key == name else old for key, old in pairs)


def altered(loader: Loader, **attributes: Any) -> Any:
    """A copy with no workers running. A shallow one keeps a subclass's own state, which its constructor could not."""
    changed = copy.copy(loader)
    vars(changed).update(attributes)  # a DataLoader refuses `setattr` for these
    vars(changed).pop("_get_iterator", None)  # or a copy of a trial's loader would give the batches of the original
    forget_workers(changed)
    return changed


def batches_plainly(loader: object) -> bool:
    """Whether any samples may share a batch, as they may not under a sampler that groups them."""
    if not isinstance(loader, DataLoader):
        return False
    sampler = batch_sampler_of(loader)
    if not isinstance(sampler, BatchSampler):
        return False
    return type(sampler).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")


def first_batches(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """A batch sampler's batches, up to `MOST_SAMPLES` samples, as it may have no end."""
    count = 0
    for batch in batches:
        yield list(batch)
        count += len(batch)
        if count >= MOST_SAMPLES:
            return


def largest_batch(loader: DataLoader) -> int:
    """The size of the largest batch that a loader really makes, whatever its `batch_size` says."""
    return max(map(len, first_batches(cast(Iterable[Any], loader.batch_sampler))), default=0)
