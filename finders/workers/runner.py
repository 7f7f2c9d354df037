"""Running the start of an epoch with so many workers: the effect that the pure search is handed."""

import functools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import attrs
import torch

from finders.common.attribute import Attribute
from finders.trial import host, loops
from finders.trial.deadline import Deadline, OutOfTime
from finders.trial.lockstep import PeerFailed
from finders.trial.memory import USABLE_SHARE, Meter, NoMeter, in_units
from finders.trial.out_of_memory import first_line_of, is_out_of_memory, let_go_of
from finders.trial.session import DEFAULT_EPOCHS, Session
from finders.trial.steps import Trial
from finders.workers.loaders import Timed, further_on, with_workers
from finders.workers.search import WorkerTrial
from snapshot import UsageError
from snapshot.adapter import SETTINGS, Loader, Stage, length_of
from snapshot.interface import look_at

# Workers deliver in rounds of one batch each, so a pace is taken over whole rounds. The first is left out.
_FEWEST_ROUNDS = 3
_FEWEST_BATCHES, _FEWEST_SECONDS = 24, 0.4
_ENOUGH_SECONDS = 5.0  # for slow steps, in place of that many batches
_WARM_UP = 3  # batches
_USUAL_BATCHES = 1000  # in an epoch that shows no end


class _Mark(NamedTuple):
    batches: int
    seconds: float
    waited: float
    memory: int = 0


class WorkerRunner:
    """`meter` is the host's."""

    def __init__(self, session: Session, attribute: Attribute, meter: Meter, deadline: Deadline) -> None:
        self._session, self._trainer, self._meter = session, session.trainer, meter
        self._attribute, self._deadline = attribute, deadline
        self._loaded = 0  # batches, by all trials so far
        self._load_seconds = math.inf  # of one batch, without workers
        self._has_had_a_batch = False  # in the trial at hand
        self.epoch_batches = math.inf
        self.batch_bytes, self.room = 0, math.inf  # the host memory that is left for workers
        self.first_error: Exception | None = None

    @contextmanager
    def loaders_at(self, count: int, stage: str) -> Iterator[list[Loader]]:
        """As the user's hook gives them."""
        with self._trial_at(count, []):
            is_used = stage == "train" or self._trainer.enable_validation
            yield [self._at(count, stage, each) for each in Stage(self._trainer, stage).ask()] if is_used else []

    def run(self, count: int) -> WorkerTrial:
        """The outcome on the rank that waits most. The others wait for that one, inside their steps."""
        own, error = WorkerTrial(count), None
        try:
            if not self._loaded:
                self._warm_up(count)
            own = self._measure(count)
        except PeerFailed:
            pass
        except OutOfTime:
            self._session.ranks.fail_together(None)
            raise
        except Exception as caught:
            if self._is_due_to(count, caught):
                let_go_of(caught)
                own, self.first_error = WorkerTrial(count, failure=first_line_of(caught)), self.first_error or caught
            else:
                error = caught
        self._session.ranks.fail_together(error)
        self._loaded = min(self._session.ranks.gather(self._loaded))
        return max(self._session.ranks.gather(own), key=lambda each: (bool(each.failure), each.waiting or 0.0))

    def _is_due_to(self, count: int, error: Exception) -> bool:
        """Some loaders work only with workers, and some only without. A later error is in the data or the step."""
        is_full = is_out_of_memory(error, smaller_has_run=True) and not isinstance(error, torch.OutOfMemoryError)
        is_full = is_full or "Too many open files" in str(error)
        return (count > 0 and is_full) or not self._has_had_a_batch

    def _at(self, count: int, stage: str, loader: Loader) -> Loader:
        is_ready_made = stage == "train" and self._session.request.has_ready_made_loaders
        return with_workers(loader, count) if is_ready_made else loader

    @contextmanager
    def _trial_at(self, count: int, timed: list[Timed]) -> Iterator[Trial]:
        def adapt(stage: str, number: int, loader: Loader) -> Loader:
            if stage != "train":
                return loader
            timed.append(Timed(further_on(self._at(count, stage, loader), self._loaded)))
            stack.callback(timed[-1].stop)
            return timed[-1]

        self._has_had_a_batch = False
        write = functools.partial(self._attribute.write, count, in_trial=True)
        with self._session.trial(adapt, write) as trial, ExitStack() as stack:
            yield trial

    def _batches(self, trial: Trial) -> Iterator[None]:
        trial.on_batch_start = lambda: setattr(self, "_has_had_a_batch", True)
        for _ in trial.each_batch():
            if self._deadline.has_passed(self._session.ranks):
                raise OutOfTime
            yield
        raise UsageError("The train loader is empty, so there is nothing to time. Give it batches.")

    def _warm_up(self, count: int) -> None:
        """A process's first steps are slow, as they compile and choose kernels."""
        timed: list[Timed] = []
        with self._trial_at(count, timed) as trial:
            trial.start_fit()
            for _ in zip(range(_WARM_UP), self._batches(trial), strict=False):
                tensors = look_at(self._trainer, [each.last_batch for each in timed]).objects(torch.Tensor)
                self.batch_bytes = max(self.batch_bytes, sum(each.numel() * each.element_size() for each in tensors))
        self._loaded = _WARM_UP

    def _measure(self, count: int) -> WorkerTrial:
        timed: list[Timed] = []
        with self._trial_at(count, timed) as trial:
            self._meter.begin()
            others = host.memory_of_workers()
            trial.start_fit()
            if any(each.waited for each in timed):  # a hook, or Lightning looking ahead, has given them a head start
                for each in timed:
                    each.stop()
                loops.restart_batches(self._trainer)
            marks = self._train(trial, timed, max(1, count))
            reading, in_use = self._meter.end(), host.memory_of_workers()
            spare = USABLE_SHARE * host.free_physical() / self._trainer.num_devices
            self.room = (reading.budget - reading.peak if reading else spare) + in_use - others
            is_persistent = all(each.persistent_workers for each in timed if getattr(each, "num_workers", 0))
            began = time.perf_counter() - sum(each.ending or 0.0 for each in timed)
            for each in timed:
                each.stop()
            stopping = time.perf_counter() - began
        self._loaded += trial.batches + 3 * count  # with those that the workers had loaded ahead
        memory = max(0, marks[0].memory - others, in_use - others)
        if count and memory > self.room:
            return WorkerTrial(
                count, memory=memory, failure=f"they take {in_units(memory)}, for which there is no room"
            )
        return attrs.evolve(self._outcome(count, marks, stopping, is_persistent), memory=memory)

    def _train(self, trial: Trial, timed: list[Timed], stride: int) -> list[_Mark]:
        """Marks after the first batch, the first round and the last batch."""
        trainer, ranks, device = self._trainer, self._session.ranks, NoMeter(self._trainer.strategy.root_device)
        steps_left = trainer.max_steps - trainer.global_step
        by_steps = steps_left * trainer.accumulate_grad_batches if steps_left > 0 else math.inf
        self.epoch_batches = min(self.epoch_batches, *ranks.gather(min(trainer.num_training_batches, by_steps)))
        is_stream = math.inf in map(length_of, timed)
        began, marks = time.perf_counter(), list[_Mark]()

        def mark() -> _Mark:
            device.wait()
            seconds = time.perf_counter() - began - sum(each.ending or 0.0 for each in timed)
            return _Mark(trial.batches, seconds, sum(each.waited for each in timed))

        for _ in self._batches(trial):
            if trial.batches in (1, 1 + stride):
                marks.append(mark())
            if trial.batches == 1 and is_stream:  # its workers may have ended by the last batch
                marks[0] = marks[0]._replace(memory=host.memory_of_workers())
                began = time.perf_counter() - marks[0].seconds
            if ranks.mean(is_stream and all(each.ending is not None for each in timed)):
                self.epoch_batches = trial.batches
            rounds, rest = divmod(trial.batches - 1, stride)
            is_round_over = not rest and rounds >= _FEWEST_ROUNDS
            enough = _FEWEST_SECONDS if trial.batches > _FEWEST_BATCHES else _ENOUGH_SECONDS
            if trial.batches >= self.epoch_batches or (
                is_round_over and ranks.mean(time.perf_counter() - began - marks[-1].seconds >= enough)
            ):
                break
        return [*marks, mark()]

    def _outcome(self, count: int, marks: list[_Mark], stopping: float, is_persistent: bool) -> WorkerTrial:
        first, last = marks[0], marks[-1]
        start = max((each for each in marks if 2 * each.batches <= last.batches), default=_Mark(0, 0.0, 0.0))
        pace = (last.seconds - start.seconds) / (last.batches - start.batches)
        waiting = (last.waited - start.waited) / (last.seconds - start.seconds)
        batches = _USUAL_BATCHES if self.epoch_batches == math.inf else int(self.epoch_batches)
        epoch = last.seconds + (batches - last.batches) * pace
        if not count:
            self._load_seconds = waiting * pace
            return WorkerTrial(count, batches, epoch, pace, waiting, 0.0)
        # Workers that are running need as long for an epoch's first batch, and to finish one before they stop.
        load = min(first.waited, count * pace, self._load_seconds)
        stopping = stopping if last.batches == self.epoch_batches else max(0.0, stopping - load)
        restart = (first.waited - load + stopping) * (1 - 1 / self._epochs_of_a_loader(batches))
        saved = restart if is_persistent else 0.0
        return WorkerTrial(count, batches, epoch + stopping - saved, pace, waiting, restart - saved)

    def _epochs_of_a_loader(self, batches: float) -> float:
        trainer = self._trainer
        by_epochs = (trainer.max_epochs or 0) - trainer.current_epoch if self._session.has_epoch_limit else 0
        by_steps = math.ceil((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches / batches)
        limits = by_epochs, by_steps, SETTINGS["reload_dataloaders_every_n_epochs"].read(trainer)
        return min((each for each in limits if each > 0), default=DEFAULT_EPOCHS)
