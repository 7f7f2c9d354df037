"""What the data allows, found out before any step: which loaders follow the size, and how far it can go."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import attrs
from torch.utils.data import DataLoader, IterableDataset

from finders.batch.heaviest import Scan, scan, weigh
from finders.batch.loaders import batch_size_of
from finders.trial.steps import Trial
from snapshot import UsageError
from snapshot._lightning.loaders import length_of

TrialAt = Callable[[int], AbstractContextManager[Trial]]


@attrs.frozen
class Sight:
    """One loader at one size. Where it does not say its batch size, the weight of its first batch stands in."""

    batch: int
    batches: float
    samples: float
    drops_last: bool
    says_size: bool


@attrs.frozen
class Survey:
    scans: dict[str, list[Scan]]
    caps: dict[str, list[tuple[int, str]]]  # by stage: the sizes above which its data or its flags give out, and why
    follows: dict[str, bool]


def survey(trial_at: TrialAt, stages: tuple[str, ...], size: int, flags: dict[str, Any]) -> Survey:
    """Build the loaders at two sizes. `flags` are the Trainer's own settings, which the trials have lifted."""
    with trial_at(size) as trial:
        small = {stage: [_look(loader) for loader in trial.loaders(stage)] for stage in stages}
    with trial_at(2 * size) as trial:
        large = {stage: [_look(loader) for loader in trial.loaders(stage)] for stage in stages}
    with trial_at(size) as trial:  # afresh, as looking at a first batch may have used up some data
        scans = {stage: [scan(loader) for loader in trial.loaders(stage)] for stage in stages}
    if all(0 in (sight.samples, found.total) for sight, found in zip(small[stages[0]], scans[stages[0]], strict=True)):
        raise UsageError(f"The {stages[0]} loader is empty, so there is nothing to search on. Give it batches.")
    caps, follows = {}, {}
    for stage in stages:
        moving = [
            (_largest_size(before, after, found, size), before)
            for before, after, found in zip(small[stage], large[stage], scans[stage], strict=True)
            if (before.batch, before.batches) != (after.batch, after.batches) or before.batches == 1
        ]
        follows[stage] = bool(moving)
        caps[stage] = list(_caps(stage, moving, flags)) if moving else []
    return Survey(scans, caps, follows)


def _look(loader: Any) -> Sight:
    size, batches = batch_size_of(loader), length_of(loader)
    if size is None:
        first = [batch for batch, _ in zip(loader, range(1), strict=False)]
        return Sight(weigh(first), batches, batches if first else 0, False, False)
    is_stream = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    samples = length_of(loader.dataset if is_stream else getattr(loader.batch_sampler, "sampler", loader.dataset))
    return Sight(size, batches, samples, bool(getattr(loader.batch_sampler, "drop_last", False)), True)


def _largest_size(before: Sight, after: Sight, found: Scan, size: int) -> float:
    """The value of the setting at which one batch is all of the data."""
    if not before.says_size:
        return before.batches * size
    samples = before.samples if before.samples != math.inf or found.total is None else found.total
    per_unit = (after.batch - before.batch) / size or 1.0  # a hook may pass on a multiple of the setting
    return samples / per_unit


def _caps(stage: str, moving: list[tuple[float, Sight]], flags: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """A size at which Lightning would refuse to start does not fit the job either."""
    longest = max(largest for largest, _ in moving)
    if longest != math.inf and stage != "val":
        yield max(1, int(longest)), "that is the length of the data"
    name = f"limit_{'val' if stage == 'validate' else stage}_batches"
    needs = (
        [(1, "a larger one would leave a loader with `drop_last` empty")]
        if any(s.drops_last for _, s in moving)
        else []
    )
    if isinstance(flags[name], float) and 0 < flags[name] < 1:
        needs.append((math.ceil(1 / flags[name]), f"{name}={flags[name]} needs that many batches"))
    interval, share = flags["val_check_interval"], flags[name] if isinstance(flags[name], float) else 1.0
    validates = flags["limit_val_batches"] > 0 and flags["check_val_every_n_epoch"] is not None
    if stage == "train" and validates and isinstance(interval, int) and interval > 1 and share:
        needs.append((math.ceil(interval / share), f"val_check_interval={interval} needs that many batches an epoch"))
    for batches, why in needs:
        for largest, sight in moving:
            if largest != math.inf and (sight.drops_last or batches > 1):
                most = largest // batches if sight.drops_last else math.ceil(largest / (batches - 1)) - 1
                yield max(1, int(most)), why
