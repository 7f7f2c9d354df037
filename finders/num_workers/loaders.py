"""The loaders of a trial: with workers of their own, with batches that no trial has loaded yet, and timed."""

import collections
import itertools
import math
import time
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from finders.trial.workers import is_shuffling, is_stream, stop_workers
from snapshot.interface import Loader, Transient, length_of
from snapshot.live.resizing import altered

_USUAL_PREFETCH = 2  # torch's
_HALF_A_TRIAL, _MOST_SKIPPED = 16, 10_000  # batches
_SECONDS_A_LOOK = 1.0
_DRIFT = 0.03  # of an epoch
_MOST_PASSES = 1000  # of a sampler in one trial: one that has run dry must not be asked for ever


def with_workers(loader: Loader, count: int) -> Loader:
    """A copy of a ready-made loader, with the arguments that go with that count."""
    if not isinstance(loader, DataLoader):
        return loader
    if count:
        return altered(loader, num_workers=count, prefetch_factor=loader.prefetch_factor or _USUAL_PREFETCH)
    return altered(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)


def with_timeout(loader: Loader, seconds: float) -> Loader:
    """Return the loader with a timeout, as a worker may never answer after a fork beside a thread with a lock."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers
    return altered(loader, timeout=min(loader.timeout or seconds, seconds)) if has_workers else loader


def further_on(loader: Loader, loaded: int, epoch_batches: float) -> Loader:
    """A copy that passes over the batches that earlier trials have `loaded`, as those would come from a cache.

    Data in a fixed order may grow heavier as it goes, so there all trials stay near the middle of the epoch.
    """
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not is_plain or is_stream(loader) or not 0 < (length := length_of(loader.batch_sampler)) < math.inf:
        return loader
    if not is_shuffling(getattr(loader.batch_sampler, "sampler", None)):
        length = min(length, epoch_batches)
        loaded = int(min(max(0, length // 2 - _HALF_A_TRIAL), _MOST_SKIPPED) + min(loaded, length * _DRIFT))
    return altered(loader, batch_sampler=_Rotated(loader.batch_sampler, loaded))


def _look_for_dead_workers(iterator: Any) -> None:
    """Make the iterator check its workers every second. torch checks only when a wait, up to the timeout, ends."""
    if not hasattr(type(iterator), "_try_get_data"):
        return
    own: Any = weakref.proxy(iterator)

    def wait(timeout: float = _SECONDS_A_LOOK) -> tuple[bool, Any]:
        end = time.monotonic() + timeout
        while True:
            has_come, data = own.__class__._try_get_data(own, min(timeout, _SECONDS_A_LOOK))
            if has_come or time.monotonic() >= end:
                return has_come, data

    iterator._try_get_data = wait


class _Rotated:
    def __init__(self, sampler: Any, skipped: int) -> None:
        self._length = len(sampler)
        self._batches = itertools.chain.from_iterable(itertools.repeat(sampler, _MOST_PASSES))
        collections.deque(itertools.islice(self._batches, skipped % self._length), maxlen=0)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, self._length)


class Timed(Transient):
    """Stands in for a loader, and counts the time spent waiting for it. No worker starts until a batch is asked for."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._iterators = loader, list[Iterator[Any]]()
        self.waited, self.last_batch = 0.0, None
        self.ending: float | None = None  # the time that it took to say that the data has ended, and stop its workers

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "state_dict" in name:
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        asked = time.perf_counter()
        self._iterators.append(iter(self._loader))
        _look_for_dead_workers(self._iterators[-1])
        for batch in self._iterators[-1]:
            self.waited, self.last_batch = self.waited + time.perf_counter() - asked, batch
            yield batch
            asked = time.perf_counter()
        self.ending = time.perf_counter() - asked

    def stop(self) -> None:
        """End the workers, and begin the count again."""
        while self._iterators:
            stop_workers(self._iterators.pop())
        self._loader = altered(self._loader) if isinstance(self._loader, DataLoader) else self._loader
        self.waited, self.ending = 0.0, None
