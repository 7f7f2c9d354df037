"""The fewest workers with which an epoch is as short as it gets. It is handed a function that times a count.

The count doubles until the step no longer waits or a batch comes no sooner. The gap below the first good count is then
halved. Counts that came close are timed again, and so is the one below the answer.
"""

import collections
import math
import socket
from collections.abc import Callable
from typing import NamedTuple

import attrs

from finders.trial import memory
from finders.trial.memory import in_units

_AS_GOOD = 1.05  # an epoch up to this many times the shortest is no reason for more workers
NO_WAIT = 0.04  # of a step: no count could gain more
_CLOSE = 1.25  # counts that are this near to each other are timed again
_TIMINGS = 3
# Workers deliver in rounds of one batch each, so batches are timed over whole rounds. The first is left out.
_FEWEST_ROUNDS = 3
_FEWEST_BATCHES, _FEWEST_SECONDS = 24, 0.4
_ENOUGH_SECONDS = 5.0  # for slow steps, in place of that many batches
_USUAL_BATCHES = 1000  # in an epoch that shows no end
_SHARED_SHARE = 0.8  # of the free shared memory: batches differ in size, and validation's come through it too
_ANY = 1e9  # stands for no limit
_IN_USE = 2  # batches in shared memory beside those that are loaded ahead: the step's, and the one before


@attrs.frozen
class WorkerTrial:
    """One count of workers. The times are seconds, and None if the loader failed.

    Attributes:
        batches: In an epoch. An iterable data set that has shown no end is taken to have 1000.
        epoch_seconds: For training on those, with starting and stopping the workers.
        batch_seconds: From one batch to the next, once the workers are running.
        waiting: The share of that which is spent waiting for the batch.
        start_seconds: The part of an epoch that goes to starting and stopping the workers.
        restart_seconds: The part of that which persistent workers would save.
        memory: The bytes that all of one rank's workers take.
    """

    workers: int
    batches: int = 0
    epoch_seconds: float | None = None
    batch_seconds: float | None = None
    waiting: float | None = None
    start_seconds: float | None = None
    restart_seconds: float | None = None
    memory: int = 0
    failure: str | None = None


@attrs.frozen(order=True)
class Limit:
    """The most workers that something allows: its `kind` for `limited_by`, and why, for a sentence."""

    most: int
    kind: str
    why: str


class CountSearch:
    """Finds the count of workers. It keeps its evidence as it goes, so it has an answer whenever it is stopped."""

    def __init__(self, time: Callable[[int], WorkerTrial], limit_below: Callable[[int], Limit | None]) -> None:
        self._time, self._limit_below = time, limit_below
        self._trials: dict[int, WorkerTrial] = {}
        self._timings = collections.Counter[int]()
        self.limit: Limit | None = None  # what ended the climb while the step was still waiting
        self.has_climbed = False

    @property
    def trials(self) -> tuple[WorkerTrial, ...]:
        return tuple(self._trials[count] for count in sorted(self._trials))

    @property
    def answer(self) -> WorkerTrial | None:
        shortest = min(map(epoch_of, self.trials), default=math.inf)
        return next((each for each in self.trials if not each.failure and epoch_of(each) <= _AS_GOOD * shortest), None)

    def run(self) -> None:
        self._climb()
        self.has_climbed = True
        self._bisect()
        shortest = min(self.trials, key=epoch_of)
        close = [each.workers for each in self.trials if epoch_of(each) < _CLOSE * epoch_of(shortest)]
        if len(close) > 1 and shortest.workers:  # noise may have chosen between them
            for count in sorted({*close[:2], shortest.workers}) * (_TIMINGS - 1):
                self._try(count)
            self._bisect()
        # One stall, such as a garbage collection, can be most of a short epoch.
        while answer := self.answer:
            one_fewer = answer.workers - 1
            if self._timings[one_fewer] != 1 or self._trials[one_fewer].failure:
                return
            self._try(one_fewer)
            self._bisect()

    def _climb(self) -> None:
        """Double the count while that pays, going by the time for a batch, which the cost of starting cannot hide."""
        count, quickest = 0, math.inf
        while True:
            trial = self._try(count)
            # One worker may gain nothing, where the step is short, and two gain half.
            if count > 1 and not trial.failure and _AS_GOOD * _batch_of(trial) > quickest:
                trial = self._try(count)  # a slow spell of the machine must not end the climb
            if trial.failure and count:
                most = max(each for each in self._trials if each < count)
                self.limit = Limit(most, "failure", f"with {count}, the loader fails ({trial.failure})")
                return
            is_fed = trial.waiting is not None and trial.waiting <= NO_WAIT
            is_hopeless = (trial.start_seconds or 0) - (trial.restart_seconds or 0) > min(map(epoch_of, self.trials))
            if is_fed or is_hopeless or (count > 1 and _AS_GOOD * _batch_of(trial) > quickest):
                return
            quickest = min(quickest, _batch_of(trial))
            following = max(1, 2 * count)
            while limit := self._limit_below(following):
                if (following := limit.most) <= count:
                    self.limit = attrs.evolve(limit, most=count)  # that many have run
                    return
            count = following

    def _bisect(self) -> None:
        while answer := self.answer:
            if not answer.workers or answer.workers - 1 in self._trials:
                return
            below = max(count for count in self._trials if count < answer.workers)
            self._try((below + answer.workers) // 2)

    def _try(self, count: int) -> WorkerTrial:
        """Time a count and record the trial. Noise only ever adds time, so the quickest timing of a count stands."""
        trial = self._time(count)
        self._timings[count] += 1
        if not trial.failure:  # it may have been the first to come to the end of a stream
            self._trials = {key: _for_epoch(each, trial.batches) for key, each in self._trials.items()}
            fewer = [_step_of(each) for each in self.trials if each.workers < count and not each.failure]
            trial = _with_step_of_at_least(trial, min(fewer, default=0.0))
        self._trials[count] = trial if trial.failure else min(trial, self._trials.get(count, trial), key=epoch_of)
        return trial


def _for_epoch(trial: WorkerTrial, batches: int) -> WorkerTrial:
    if trial.epoch_seconds is None or trial.batch_seconds is None:
        return trial
    seconds = trial.epoch_seconds + (batches - trial.batches) * trial.batch_seconds
    return attrs.evolve(trial, batches=batches, epoch_seconds=seconds)


def _with_step_of_at_least(trial: WorkerTrial, seconds: float) -> WorkerTrial:
    """Lengthen a trial's step to `seconds`. Workers cannot speed up the step itself, so a quicker one was luck."""
    if (luck := seconds - _step_of(trial)) <= 0:
        return trial
    batch = _batch_of(trial) + luck
    epoch = epoch_of(trial) + trial.batches * luck
    return attrs.evolve(trial, epoch_seconds=epoch, batch_seconds=batch, waiting=1 - seconds / batch)


def _step_of(trial: WorkerTrial) -> float:
    return _batch_of(trial) * (1 - (trial.waiting or 0.0))


def _batch_of(trial: WorkerTrial) -> float:
    return math.inf if trial.batch_seconds is None else trial.batch_seconds


def epoch_of(trial: WorkerTrial) -> float:
    return math.inf if trial.epoch_seconds is None else trial.epoch_seconds


class Mark(NamedTuple):
    """The batches done, the seconds passed and the seconds waited for data, since the epoch began."""

    batches: int
    seconds: float
    waited: float


@attrs.frozen
class Timing:
    """The timed start of an epoch with `count` workers."""

    count: int
    marks: list[Mark]  # after the first batch, the first round and the last batch
    stopping: float  # the seconds that the workers took to end
    is_persistent: bool


def ends_a_round(batches: int, count: int, fewest: int = _FEWEST_ROUNDS) -> bool:
    rounds, rest = divmod(batches - 1, max(1, count))
    return not rest and rounds >= fewest


def is_enough(batches: int, seconds: float) -> bool:
    return seconds >= (_FEWEST_SECONDS if batches > _FEWEST_BATCHES else _ENOUGH_SECONDS)


def whole_epoch(timing: Timing, epoch_batches: float, epochs: float, load_seconds: float) -> WorkerTrial:
    """Extend a timing to a whole epoch. A loader serves `epochs`; a batch takes `load_seconds` without workers."""
    count, first, last = timing.count, timing.marks[0], timing.marks[-1]
    start = max((each for each in timing.marks if 2 * each.batches <= last.batches), default=Mark(0, 0.0, 0.0))
    per_batch = (last.seconds - start.seconds) / (last.batches - start.batches)
    waiting = (last.waited - start.waited) / (last.seconds - start.seconds)
    batches = _USUAL_BATCHES if epoch_batches == math.inf else int(epoch_batches)
    epoch = last.seconds + (batches - last.batches) * per_batch
    if not count:
        return WorkerTrial(count, batches, epoch, per_batch, waiting, 0.0, 0.0)
    # Workers that are running need as long for an epoch's first batch, and to finish one before they stop.
    load = min(first.waited, count * per_batch, load_seconds)
    stopping = timing.stopping if last.batches == epoch_batches else max(0.0, timing.stopping - load)
    start_up = first.waited - load + stopping
    needless = start_up * (1 - 1 / epochs)
    saved = needless if timing.is_persistent else 0.0
    return WorkerTrial(count, batches, epoch + stopping - saved, per_batch, waiting, start_up - saved, needless - saved)


@attrs.frozen
class Cpus:
    """What one rank may run on."""

    machine: str = attrs.Factory(socket.gethostname)
    numbers: set[int] = attrs.Factory(memory.usable_cpus)
    quotas: dict[str, float] = attrs.Factory(memory.cpu_quotas)


def cpus_for_each(ranks: list[Cpus]) -> float:
    """Return the fewest CPUs that any rank has. Ranks that share a CPU, or a control group, divide it."""
    users = collections.Counter((rank.machine, each) for rank in ranks for each in (*rank.numbers, *rank.quotas))
    by_affinity = [sum(1 / users[rank.machine, number] for number in rank.numbers) for rank in ranks]
    by_quota = [quota / users[rank.machine, group] for rank in ranks for group, quota in rank.quotas.items()]
    return round(min(by_affinity + by_quota), 6)


def cpu_limit(cpus: float, ranks: int, loaders: int) -> Limit:
    who, unit = "each rank" if ranks > 1 else "the process", "CPU" if cpus == 1 else "CPUs"
    shared = f" for {loaders} loaders" if loaders > 1 else ""
    remedy = "If the loader waits on a disk or a network, allow more with `max_workers=`"
    return Limit(max(1, int(cpus / loaders)), "cpus", f"{who} may use {cpus:.3g} {unit}{shared}. {remedy}")


def memory_limit(room: float, for_each: float) -> Limit:
    why = f"each worker takes {in_units(for_each)} of memory, and there is room for {in_units(max(0, room))}"
    return Limit(max(0, int(min(room / max(1, for_each), _ANY))), "memory", why)


def shared_memory_limit(free: float, batch: int, ahead: int) -> Limit:
    """Return the most workers whose batches fit in shared memory, if each loads `ahead` batches in advance."""
    batches = min(_SHARED_SHARE * free / max(1, batch), _ANY)
    why = (
        f"each worker keeps {ahead} batches of {in_units(batch)} in shared memory, of which {in_units(free)} is free. "
        "Enlarge /dev/shm, as with Docker's --shm-size"
    )
    return Limit(max(0, int((batches - _IN_USE) / ahead)), "shared_memory", why)
