"""Running the start of an epoch with so many workers: the effect that the pure search is handed."""

import collections
import itertools
import math
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader

from finders.num_workers.search import Mark, Timing, WorkerTrial, ends_a_round, is_enough, whole_epoch
from finders.results import no_batches
from finders.trial import loops, memory
from finders.trial.loaders import Wrapper, is_shuffling, is_stream, stop_workers
from finders.trial.memory import USABLE_SHARE, Meter, in_units
from finders.trial.session import Session
from finders.trial.trial import Trial
from snapshot.interface import Loader, Transient, length_of, look_at
from snapshot.live.loaders import altered
from snapshot.live.run_state import RunLength, length_of_run, settings_of
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of

_WARM_UP = 3  # batches
_TRIALS_TO_COME = 3  # for the estimate of the time left
_STALLED = 300.0  # seconds without a batch, beyond the time that one takes to load
_USUAL_PREFETCH = 2  # torch's
_HALF_A_TRIAL, _MOST_SKIPPED = 16, 10_000  # batches
_SECONDS_A_LOOK = 1.0  # for workers that have died
_DRIFT = 0.03  # of an epoch
_MOST_PASSES = 1000  # of a sampler in one trial: one that has run dry must not be asked for ever
_STUCK = ("Too many open files", "DataLoader timed out", "exited unexpectedly")  # in torch's errors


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
    """A batch sampler that starts further on, and goes round."""

    def __init__(self, sampler: Any, skipped: int) -> None:
        self._length = len(sampler)
        self._batches = itertools.chain.from_iterable(itertools.repeat(sampler, _MOST_PASSES))
        collections.deque(itertools.islice(self._batches, skipped % self._length), maxlen=0)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, self._length)


class Timed(Wrapper, Transient):
    """Stands in for a loader, and counts the time spent waiting for it. No worker starts until a batch is asked for."""

    def __init__(self, loader: Loader) -> None:
        self._wrapped, self._iterators = loader, list[Iterator[Any]]()
        self.waited, self.last_batch = 0.0, None
        self.ending: float | None = None  # the time that it took to say that the data has ended, and stop its workers

    def __iter__(self) -> Iterator[Any]:
        asked = time.perf_counter()
        self._iterators.append(iter(self._wrapped))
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
        self._wrapped = altered(self._wrapped) if isinstance(self._wrapped, DataLoader) else self._wrapped
        self.waited, self.ending = 0.0, None


class TimingProbe:
    """Times the start of an epoch with a given number of workers. `meter` measures the host's memory."""

    def __init__(self, session: Session, name: str, meter: Meter) -> None:
        self._session, self._trainer, self._meter = session, session.trainer, meter
        self._name, self._count, self._timed = name, 0, list[Timed]()
        self._loaded = 0  # batches, by all trials so far
        self._load_seconds = math.inf  # of one batch, without workers
        self._has_had_a_batch, self._workers_memory = False, 0  # in the trial at hand
        self._length = RunLength()
        self.epoch_batches = math.inf
        self.batch_bytes, self.room = 0, math.inf  # the host memory that is left for workers
        self.first_error: Exception | None = None

    @property
    def patience(self) -> float:
        """The seconds to wait for a worker."""
        load = self._load_seconds if self._load_seconds < math.inf else 0.0
        return min(_STALLED + 10 * load, self._session.deadline.seconds_left + 0.01)

    @contextmanager
    def loaders_at(self, count: int, stage: str) -> Iterator[list[Loader]]:
        """Yield a stage's loaders at this number of workers, as the user's hook gives them, without starting them."""
        self._count = count
        with self._session.probe({self._name: count}, needs_weights=False) as trial:
            yield [self._with_count(stage, each) for each in trial.new_loaders(stage)]

    def run(self, count: int) -> WorkerTrial:
        """Time a count, and return the outcome of the rank that waits most. The others wait for it in their steps."""
        session, self._count, own = self._session, count, WorkerTrial(count)
        session.progress.begin("timing", _TRIALS_TO_COME)
        session.progress.advance(f"{count} workers", 0)
        with session.tolerating(self._is_the_workers_fault) as attempt:
            if not self._loaded:
                with self._trial() as trial:
                    self._warm_up(trial)
            with self._trial() as trial:
                own = self._measure(trial)
        session.progress.advance(f"{count} workers")
        own = WorkerTrial(count, failure=attempt.failure) if attempt.failure else own
        self._loaded = min(session.ranks.gather(self._loaded))
        worst = max(session.ranks.gather(own), key=lambda each: (bool(each.failure), each.waiting or 0.0))
        if worst.failure:  # the workers may only have been slow
            session.check_time()
        return worst

    @contextmanager
    def _trial(self) -> Iterator[Trial]:
        self._has_had_a_batch, self._timed = False, []
        with self._session.trial({self._name: self._count}, self._timed_copy) as trial:
            try:
                yield trial
            finally:
                _stop(self._timed)

    def _is_the_workers_fault(self, error: Exception) -> bool:
        """Whether the number of workers caused an error: any before the first batch, or a stall or shortage later.

        Some loaders work only with workers, and some only without. Other errors are in the data or the step.
        """
        is_full = is_out_of_memory(error, smaller_has_run=True) and not isinstance(error, torch.OutOfMemoryError)
        is_stuck = any(each in str(error) for each in _STUCK)
        if self._has_had_a_batch and not (self._count > 0 and (is_full or is_stuck)):
            return False
        let_go_of(error)
        self.first_error = self.first_error or error
        return True

    def _with_count(self, stage: str, loader: Loader) -> Loader:
        """A copy of a ready-made loader, with the arguments that go with the count. Others have it from their hook."""
        if not (stage == "train" and self._session.request.has_ready_made_loaders and isinstance(loader, DataLoader)):
            return loader
        if self._count:
            return altered(loader, num_workers=self._count, prefetch_factor=loader.prefetch_factor or _USUAL_PREFETCH)
        return altered(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)

    def _timed_copy(self, stage: str, number: int, loader: Loader) -> Loader:
        if stage != "train":
            return loader
        loader = self._with_count(stage, loader)
        if isinstance(loader, DataLoader) and loader.num_workers:  # one may never answer, after a fork beside a lock
            loader = altered(loader, timeout=min(loader.timeout or math.inf, self.patience))
        self._timed.append(Timed(further_on(loader, self._loaded, self.epoch_batches)))
        return self._timed[-1]

    def _batches(self, trial: Trial) -> Iterator[None]:
        trial.on_batch_start = lambda: setattr(self, "_has_had_a_batch", True)
        for _ in loops.without_end(self._trainer, ends_epochs=False):
            self._session.check_time()
            yield
        raise no_batches()

    def _warm_up(self, trial: Trial) -> None:
        """Run a few untimed batches, as first steps compile and choose kernels. Note the epoch's and a batch's size."""
        trial.start_fit()
        self._length = length_of_run(self._trainer)
        own = min(self._trainer.num_training_batches, self._length.cap * self._trainer.accumulate_grad_batches)
        self.epoch_batches = min(self._session.ranks.gather(own))
        for _ in zip(range(_WARM_UP), self._batches(trial), strict=False):
            tensors = look_at(self._trainer, [each.last_batch for each in self._timed]).objects(torch.Tensor)
            self.batch_bytes = max(self.batch_bytes, sum(each.numel() * each.element_size() for each in tensors))
        self._loaded = _WARM_UP

    def _measure(self, trial: Trial) -> WorkerTrial:
        timed, count = self._timed, self._count
        self._meter.begin()
        self._workers_memory = others = memory.memory_of_workers()
        trial.start_fit()
        if not count and any(getattr(each, "num_workers", 0) for each in timed):
            return WorkerTrial(count, failure=f"it has some even if `{self._name}` is 0")
        if any(each.waited for each in timed):  # a hook, or Lightning looking ahead, has given them a head start
            _stop(timed)
            loops.restart_batches(self._trainer)
        marks = self._train(trial, timed, count)
        reading, in_use = self._meter.end(), memory.memory_of_workers()
        spare = USABLE_SHARE * memory.free_physical() / self._trainer.num_devices
        self.room = (reading.budget - reading.peak if reading else spare) + in_use - others
        is_persistent = all(each.persistent_workers for each in timed if getattr(each, "num_workers", 0))
        timing = Timing(count, marks, _stop(timed), is_persistent)
        self._loaded += trial.batches + 3 * count  # with those that the workers had loaded ahead
        taken = max(self._workers_memory, in_use) - others if count else 0
        if taken > max(0, self.room):
            return WorkerTrial(count, memory=taken, failure=f"no room for the {in_units(taken)} that they take")
        outcome = whole_epoch(timing, self.epoch_batches, self._epochs_of_a_loader(), self._load_seconds)
        if not count:
            self._load_seconds = (outcome.waiting or 0.0) * (outcome.batch_seconds or 0.0)
        return attrs.evolve(outcome, memory=taken)

    def _train(self, trial: Trial, timed: list[Timed], count: int) -> list[Mark]:
        ranks, device = self._session.ranks, Meter(self._trainer.strategy.root_device)
        self.epoch_batches = min(ranks.gather(self.epoch_batches))  # one may have seen its stream end
        is_stream = math.inf in map(length_of, timed)
        began, marks = time.perf_counter(), list[Mark]()

        def now() -> Mark:
            seconds = time.perf_counter() - began - sum(each.ending or 0.0 for each in timed)
            return Mark(trial.batches, seconds, sum(each.waited for each in timed))

        for _ in self._batches(trial):
            if len(marks) < 2 and ends_a_round(trial.batches, count, 0):
                device.wait()
                marks.append(now())
            if is_stream and trial.batches == 1:  # its workers may have ended by the last batch
                self._workers_memory = memory.memory_of_workers()
                began = time.perf_counter() - marks[0].seconds
            if is_stream and ranks.mean(all(each.ending is not None for each in timed)):
                self.epoch_batches = trial.batches
            if trial.batches >= self.epoch_batches:
                break
            if ends_a_round(trial.batches, count):
                seconds_timed = now().seconds - marks[-1].seconds
                if ranks.mean(is_enough(trial.batches, seconds_timed)):
                    break
        device.wait()
        return [*marks, now()]

    def _epochs_of_a_loader(self) -> float:
        epoch = self.epoch_batches / self._trainer.accumulate_grad_batches
        epochs = attrs.evolve(self._length, epoch=min(epoch, self._length.epoch)).steps / epoch
        reloading = settings_of(self._trainer)["reload_dataloaders_every_n_epochs"]
        return max(1.0, min(epochs, reloading or math.inf))


def _stop(timed: list[Timed]) -> float:
    """Stop the loaders' workers. Return the seconds that they took to end, here or when their data ended."""
    began = time.perf_counter() - sum(each.ending or 0.0 for each in timed)
    for each in timed:
        each.stop()
    return time.perf_counter() - began
