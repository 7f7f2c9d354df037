"""The iterable data sets of a job, and the counts of workers at which they would repeat their samples."""

import enum
import functools
import hashlib
import io
import math
import pickle
import time
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader, get_worker_info

from finders.num_workers.probe import TimingProbe
from finders.num_workers.search import Limit
from finders.trial.loaders import seed_host, stop_workers
from finders.trial.session import Session

_MOST_SAMPLES = 4096
_SECONDS_TO_LOOK = 2.0  # into a data set, each time
_CHUNK = 4  # samples that a worker sends together
_FEWEST_CHUNKS = 2  # from each worker, however long they take
_MORE = 1.25  # times one worker's samples: more than workers that each round their share up would give
_MOST_VALUES = 4096  # of a tensor, spread over all of it, that stand for it


class Sharing(enum.Enum):
    """What a stream does with its samples under several workers."""

    SPLITS = enum.auto()
    REPEATS = enum.auto()
    UNKNOWN = enum.auto()


@attrs.frozen
class Seen:
    """The digests of the first samples, by worker."""

    by_worker: list[list[bytes]]
    has_ended: bool = False
    has_asked: bool = False  # the data set has asked how many workers there are, as it must to split itself

    @property
    def total(self) -> int:
        return sum(map(len, self.by_worker))

    @property
    def distinct(self) -> set[bytes]:
        return set[bytes]().union(*self.by_worker)

    def share_among(self, alone: "Seen") -> float:
        """Return the share of the last worker's first samples that are among the first of one worker alone."""
        first = set(self.by_worker[-1][: alone.total // len(self.by_worker)])
        return len(first & alone.distinct) / max(1, len(first))

    @property
    def overlaps(self) -> bool:
        """Whether workers gave the same samples, beyond the data's own duplicates, which show inside a worker too."""
        own = sum(len(set(each)) for each in self.by_worker)
        within, between = self.total - own, own - len(self.distinct)
        first, *others = self.by_worker
        is_copied = any(each and first and each[: len(first)] == first[: len(each)] for each in others)
        return is_copied or between > 2 * len(others) * (within + 1)


def sharing_of(alone: Seen, several: Callable[[bool], Seen]) -> Sharing:
    """Judge whether workers repeat samples. `several(True)` seeds all alike, so randomness cannot hide a repeat."""
    real = several(False)
    if alone.has_ended and real.total > _MORE * alone.total + len(real.by_worker):
        return Sharing.REPEATS
    if alone.has_ended and real.has_ended:
        is_other = real.total > alone.total or len(real.distinct) < len(alone.distinct)
        return Sharing.REPEATS if real.overlaps and is_other else Sharing.SPLITS
    if real.overlaps:
        return Sharing.REPEATS
    if (alike := several(True)).overlaps:  # it does not split its samples, but each may be a fresh one
        return Sharing.UNKNOWN
    if alike.share_among(alone) > max(0.5, 2 * real.share_among(alone)):  # each takes a share of a shuffle of its own
        return Sharing.REPEATS
    # Samples also differ where each worker shuffles or augments with a generator that no seed reaches.
    return Sharing.SPLITS if alike.has_asked else Sharing.UNKNOWN


def look_into(loader: DataLoader, seconds: float, patience: float, seeded_alike: bool) -> Seen:
    """Digest each worker's first samples. `seconds` counts from the first, as workers may be slow to start."""
    workers = max(1, loader.num_workers)
    probe = DataLoader(
        loader.dataset,
        _CHUNK,
        num_workers=workers,
        collate_fn=_digests,
        worker_init_fn=functools.partial(_start, loader.worker_init_fn, seeded_alike),
        multiprocessing_context=loader.multiprocessing_context,
        timeout=patience,
    )
    seen, end, chunks = Seen([[] for _ in range(workers)]), math.inf, None
    try:
        for count, (worker, has_asked, digests) in enumerate(chunks := iter(probe), 1):
            seen.by_worker[worker].extend(digests)
            seen = attrs.evolve(seen, has_asked=has_asked)
            end = min(end, time.monotonic() + seconds)
            if count >= _FEWEST_CHUNKS * workers and (time.monotonic() > end or seen.total > _MOST_SAMPLES * workers):
                return seen
    except Exception:  # a look that has failed cannot vouch for a split, so the result will say "may repeat"
        return attrs.evolve(seen, has_asked=False)
    finally:
        stop_workers(chunks)
    return attrs.evolve(seen, has_ended=True)


class _WatchedInfo:
    """Stands in for what `get_worker_info` gives, in a worker that ends with the look."""

    def __init__(self, info: object) -> None:
        self._info, self.has_asked = info, False

    def __getattr__(self, name: str) -> Any:
        self.has_asked |= name == "num_workers"
        return getattr(self._info, name)


def _start(own: Callable[[int], None] | None, seeded_alike: bool, worker: int) -> None:
    vars(torch.utils.data._utils.worker)["_worker_info"] = _WatchedInfo(get_worker_info())
    if own is not None:
        own(worker)
    if seeded_alike:
        seed_host(0)


class _ByValue(pickle.Pickler):
    """Pickles a tensor as a selection of its values, since a tensor's own pickle holds its address."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        values = obj.to_dense().flatten()
        return tuple, (values[:: len(values) // _MOST_VALUES + 1].tolist(),)


def _digests(samples: list[Any]) -> tuple[int, bool, list[bytes]]:
    digests = []
    for sample in samples:
        _ByValue(buffer := io.BytesIO()).dump(sample)
        digests.append(hashlib.sha256(buffer.getvalue()).digest()[:8])
    info: Any = get_worker_info()
    return info.id, info.has_asked, digests


class Streams:
    """Checks whether workers would repeat the samples of iterable data sets. All ranks must make each call."""

    def __init__(self, probe: TimingProbe, session: Session, current: int) -> None:
        self._probe, self._session, self._current = probe, session, current
        self.places: list[tuple[str, int]] = []  # the stage and the number of each one's loader
        self._alone: dict[tuple[str, int], Seen] = {}
        self._limits: dict[int, Limit | None] = {}

    def limit_below(self, count: int, safe: int) -> Limit | None:
        """Return a limit if `count` workers may repeat samples. `safe` is the highest lower count known not to."""
        for place in (place for place in self.places if place not in self._alone):
            self._alone[place] = self._with_one_worker(*place)
        if count > 1 and self.places and count not in self._limits:
            own = [self._limit_of(*place, count, safe) for place in self.places]
            by_rank = self._session.ranks.gather(own)
            found = (each for limits in by_rank for each in limits if each and each.most < count)
            self._limits[count] = min(found, default=None)
        return self._limits.get(count)

    def _with_one_worker(self, stage: str, number: int) -> Seen:
        """Read a stream's first samples with one worker. If the stream ends, note the length of an epoch too."""
        probe, seconds = self._probe, self._seconds_to_look()
        with probe.loaders_at(1, stage) as loaders:
            seen = look_into(loaders[number], seconds, probe.patience, True)
        if stage == "train" and len(loaders) == 1 and seen.has_ended and seen.total:
            probe.epoch_batches = min(probe.epoch_batches, math.ceil(seen.total / (loaders[0].batch_size or 1)))
        return seen

    def _limit_of(self, stage: str, number: int, count: int, safe: int) -> Limit | None:
        alone = self._alone[stage, number]
        seconds = self._seconds_to_look() * (2 if alone.has_ended else 1)
        with self._probe.loaders_at(count, stage) as loaders:
            sharing = sharing_of(alone, functools.partial(look_into, loaders[number], seconds, self._probe.patience))
        name = type(loaders[number].dataset).__name__ + (" in validation" if stage == "val" else "")
        remedy = "Have it split them by `torch.utils.data.get_worker_info()`, before any shuffle"
        if sharing is Sharing.REPEATS:
            return Limit(safe, "repeats", f"more workers would repeat the samples of {name}. {remedy}")
        why = (
            f"more workers may repeat the samples of {name}, which could not be compared. {remedy}, or set the number "
            "by hand if every sample is a fresh one"
        )
        return Limit(max(safe, self._current), "may_repeat", why) if sharing is Sharing.UNKNOWN else None

    def _seconds_to_look(self) -> float:
        self._session.check_time()
        return min(_SECONDS_TO_LOOK, self._session.deadline.seconds_left / 10)
