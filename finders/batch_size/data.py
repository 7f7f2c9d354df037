"""The batch sizes that the data allows, from loaders that are built at two sizes."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import attrs

from finders.batch_size.scan import LargestSamples, bounded, largest_samples, weigh
from finders.batch_size.search import Cap
from finders.results import no_batches
from finders.trial.loaders import is_stream
from finders.trial.session import Session
from snapshot.interface import Loader, batch_size_of, length_of
from snapshot.live.apply import Values
from snapshot.live.loaders import MOST_SAMPLES, batches_plainly, largest_batch
from snapshot.live.run_state import lift_batch_limits

T = TypeVar("T")
_SCAN_SHARE = 0.25  # of the time left, for looking through one loader
_MANY_EPOCHS = 1000  # assumed of a run with no limit on them
_MOST_COUNTED = 4096  # batches of a loader that has no length: at the usual first size, as far as the usual `max_val`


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
    is_shared: bool  # a fit's validation follows the size too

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
        return largest_samples(loader, epochs if stage in ("train", "val") else 1, seconds, most)

    small = each_loader(size, lambda loader, _: _look(loader, session.is_one_shot(loader), counting=True))
    large = each_loader(2 * size, lambda loader, _: _look(loader, session.is_one_shot(loader), counting=False))
    scans = each_loader(size, scan)
    first = list(zip(small[stages[0]], scans[stages[0]], strict=True))
    if all(0 in (facts.samples, found.total) for facts, found in first):
        raise no_batches(stages[0])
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
    is_shared = bool(moving.get("val"))
    return DataLimits(scans, caps, bool(moving[stages[0]]), kept_whole, samples, size, counts_samples, is_shared)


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
    weighed = (([(2 * weigh(batch),)], None) for batch in loader)
    counting = counting and not is_one_shot and batches == math.inf
    weights = [extents[0] for (extents,), _ in itertools.islice(bounded(weighed), _MOST_COUNTED if counting else 1)]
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
