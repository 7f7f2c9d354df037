"""Running the job at one size: the effect that the pure search is handed."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import attrs
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from finders.batch_size.heaviest_batches import at_its_heaviest
from finders.batch_size.largest_samples import LargestSamples
from finders.batch_size.search import SizeTrial
from finders.errors import SearchError
from finders.trial import epochs
from finders.trial.batches import bytes_in
from finders.trial.memory import Meter, Reading
from finders.trial.prefetch import Queues
from finders.trial.probes import Probe
from finders.trial.session import Session
from finders.trial.trial import MOST_BATCHES_PER_STEP, Trial
from snapshot.interface import Loader, Trainer, is_a, length_of
from snapshot.live.apply import Size, Values
from snapshot.live.resizing import batches_plainly
from snapshot.live.run_state import kept_predictions, lift_batch_limits, settings_of
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of, release_memory

LEAST_UPDATES = 2  # the optimizer's state appears in the first, so only the second shows the whole cost
MOST_SKIPPED_UPDATES = 24  # a gradient scaler halves its scale from 2**16 until gradients are finite
GROWTH_TO_COME = 4  # for the estimate of the time left: the trials to come, as a multiple of the one at hand
MOST_ACCUMULATED = 4  # further batches of one optimizer step take no more memory than these


@attrs.frozen
class Load:
    """What one trial runs."""

    size: int
    stages: tuple[str, ...]
    val_size: int | None = None  # where validation has a size of its own
    accumulation: int | None = None


class MemoryProbe(Probe):
    """A few steps of each stage, with the batch limits lifted, and each batch the heaviest that the run may meet."""

    def __init__(self, session: Session, meter: Meter, size: Size, val_size: Size | None, steps: int) -> None:
        self._session, self._trainer, self._meter = session, session.trainer, meter
        self._size, self._val_size, self._steps = size, val_size, max(steps, LEAST_UPDATES)
        self.flags = settings_of(self._trainer)  # before any is lifted
        self.scans: dict[str, list[LargestSamples]] = {}
        self.doubtful_error: Exception | None = None
        self.trains_batch_norm = self.has_frozen_weights = False
        self.retries: dict[tuple[str, int], int] = {}  # the allocator's, by stage and size
        self.kept_outputs: dict[tuple[str, int], float] = {}  # the bytes that an epoch would leave, likewise
        self._kept_bytes = 0.0
        self._queues = Queues(self._trainer.num_devices)
        self._smallest_that_ran = math.inf

    def settings(self, size: int, val_size: int | None = None) -> Values:
        return {self._size: size} | ({self._val_size: val_size or size} if self._val_size else {})

    @contextmanager
    def loaders_at(self, size: int, val_size: int | None = None) -> Iterator[Trial]:
        with self._session.prepared(self.settings(size, val_size), needs_weights=False) as trial:
            lift_batch_limits(self._trainer)
            yield trial

    def adapt(self, stage: str, number: int, loader: Loader) -> Any:
        scans = self.scans.get(stage, [])
        return at_its_heaviest(loader, scans[number]) if number < len(scans) else loader

    def run(self, load: Callable[[int], Load], label: str, size: int) -> SizeTrial:
        """Run one size on all ranks, and return the outcome of the rank with the least memory to spare."""
        session, self._load, work = self._session, load(size), size * self._steps
        settings = self.settings(self._load.size, self._load.val_size)
        # cuDNN tries huge workspaces once for each shape, and the run needs none, so only a second trial counts.
        is_tuned = torch.backends.cudnn.benchmark and self._trainer.strategy.root_device.type == "cuda"
        # An answer has always run, so the time ends no search before a size has fitted.
        limit = session.beyond_the_deadline() if self._smallest_that_ran == math.inf else nullcontext()
        with limit, session.progress.aside("memory", GROWTH_TO_COME * work):
            session.progress.advance(f"size {size}", 0)
            for _ in range(1 + is_tuned):
                self._outcome = SizeTrial(size, False, stage=label, rank=self._trainer.global_rank)
                session.run(settings, probe=self)
                if self.has_failed:  # where another rank has, the size fits as far as this one knows
                    self._outcome = attrs.evolve(self._outcome, fits=not self.failure, failure=self.failure)
                    break
            session.progress.advance(f"size {size}", work)
        worst = min(session.ranks.gather(self._outcome), key=_headroom)
        if worst.fits:
            self._smallest_that_ran = min(self._smallest_that_ran, size)
        elif worst.failure:
            self._recover(bool(self._outcome.failure))
        return worst

    def tolerates(self, error: Exception) -> bool:
        """Whether an error counts as out of memory. A doubtful one does too, and is raised later if nothing fits."""
        if not is_out_of_memory(error, smaller_has_run=True):
            return False
        let_go_of(error)
        if not is_out_of_memory(error, smaller_has_run=self._smallest_that_ran < self._outcome.size):
            self.doubtful_error = self.doubtful_error or error
        return True

    def take_steps(self, trial: Trial) -> None:
        load, seconds, self._kept_bytes = self._load, {}, 0.0
        lift_batch_limits(self._trainer)
        self._meter.begin()
        self._queues.watch(trial)
        for stage in load.stages:
            seconds[stage] = self._train(trial, load) if stage == "train" else self._evaluate(trial, stage)
        reading = self._meter.end(self._queues.total)
        if reading is not None and load.stages == ("predict",):
            reading = self._with_all_predictions(trial, reading)
        self._outcome = self._read(self._outcome, reading, seconds["val" if load.val_size else load.stages[0]])

    def _read(self, outcome: SizeTrial, reading: Reading | None, timed: list[float]) -> SizeTrial:
        if not timed:
            raise SearchError(
                f"The {self._load.stages[0]} loader gave no batch at size {outcome.size}, so nothing shows that it "
                "fits. Give the search data that can be read more than once, or lower `max_val`."
            )
        # Noise only ever adds time. The first batch also pays for starting workers and choosing kernels.
        speed = outcome.size / max(min(timed[1:] or timed), 1e-9)
        if shortage := self._queues.shortage():
            return attrs.evolve(outcome, failure=shortage)
        if reading is None:
            return attrs.evolve(outcome, fits=True, samples_per_second=speed)
        fits = reading.peak <= reading.budget
        self.retries[outcome.stage, outcome.size] = reading.retries
        self.kept_outputs[outcome.stage, outcome.size] = self._kept_bytes
        memory: dict[str, Any] = {"peak": reading.peak, "resident": reading.resident, "budget": reading.budget}
        return attrs.evolve(outcome, fits=fits, samples_per_second=speed, **memory)

    def _train(self, trial: Trial, load: Load) -> list[float]:
        """Train a few optimizer steps, and return the seconds that a batch took in each."""
        trainer = self._trainer
        trial.start_fit()
        accumulation = load.accumulation or _most_accumulation(trainer)
        trainer.accumulate_grad_batches = min(accumulation, MOST_ACCUMULATED)
        # Other loaders take turns between their two heaviest batches, or may end on a short one.
        least = max(self._steps, LEAST_UPDATES + (not all(map(batches_plainly, trial.loaders("train")))))
        marks, held = [(self._now(), 0)], []
        for count, _ in enumerate(trial.steps(epochs.without_end(trainer, ends_epochs=False)), 1):
            marks.append((self._now(), trial.batches))
            held.append(self._meter.held())
            if count >= least and not self._awaits_state(trial, count):
                break
        self.has_frozen_weights = any(not each.requires_grad for each in trial.model.parameters())
        self._count_kept_outputs(trial, "train", held, trial.batches)
        self.trains_batch_norm = any(isinstance(each, _BatchNorm) and each.training for each in trial.model.modules())
        return [(end - start) / (after - before) for (start, before), (end, after) in itertools.pairwise(marks)]

    def _awaits_state(self, trial: Trial, steps: int) -> bool:
        if trial.fewest_updates >= LEAST_UPDATES:
            return False
        if not trial.model.automatic_optimization:  # one optimizer may be stepped more rarely than another
            return steps < MOST_SKIPPED_UPDATES and trial.batches < LEAST_UPDATES * MOST_BATCHES_PER_STEP
        return self._trainer.scaler is not None and steps < MOST_SKIPPED_UPDATES

    def _evaluate(self, trial: Trial, stage: str) -> list[float]:
        """Run a few batches of an evaluation stage, and return the seconds that each took."""
        marks, held = [self._now()], list[int]()

        def mark() -> None:
            marks.append(self._now())
            held.append(self._meter.held())

        trial.on_batch_end = mark
        interval = self.flags["val_check_interval"]
        mid_epoch = not isinstance(interval, float) or interval != 1.0
        trial.evaluate(stage, self._steps, keep_gradients=mid_epoch and _most_accumulation(self._trainer) > 1)
        self._count_kept_outputs(trial, stage, held, len(held))
        return [end - start for start, end in itertools.pairwise(marks)]

    def _count_kept_outputs(self, trial: Trial, stage: str, held: list[int], batches: int) -> None:
        """Add to `_kept_bytes` the memory that the rest of the epoch would keep, if every step so far kept more.

        `held` is the memory in use, read at even intervals over the `batches` that have run.
        """
        gains = [after - before for before, after in itertools.pairwise(held)]
        if len(gains) > 1 and min(gains) > 0:
            in_all = sum(self._batches_of(stage, loader) for loader in trial.loaders(stage))
            if batches < in_all < math.inf:
                self._kept_bytes += min(gains) * len(held) * (in_all / batches - 1)

    def _batches_of(self, stage: str, loader: Loader) -> float:
        limit = self.flags[f"limit_{'val' if stage == 'validate' else stage}_batches"]
        return min(length_of(loader), limit) if isinstance(limit, int) else length_of(loader) * limit

    def _with_all_predictions(self, trial: Trial, reading: Reading) -> Reading:
        """Add to the peak the results that a whole `predict` would keep on the host, where a trial keeps few."""
        if self._trainer.strategy.root_device.type != "cpu":
            return reading
        more = 0.0
        for loader, kept in zip(trial.loaders("predict"), kept_predictions(self._trainer), strict=False):
            batches = self._batches_of("predict", loader)
            if kept and batches != math.inf:
                more += bytes_in(kept) * max(0.0, batches / len(kept) - 1)
        if reading.resident + more < reading.budget:
            return attrs.evolve(reading, peak=int(reading.peak + more))
        return reading  # they fit at no size, so the run must be one with `return_predictions=False`

    def _now(self) -> float:
        self._meter.wait()
        return time.perf_counter()

    def _recover(self, failed_here: bool) -> None:
        """Rewind and free memory after a failure. Garbage collection is slow, so it runs only after a leak."""
        self._session.rewind()
        release_memory(self._trainer.strategy.root_device, collect=False)
        if failed_here and self._meter.has_leaked():
            release_memory(self._trainer.strategy.root_device)


def _most_accumulation(trainer: Trainer) -> int:
    plans = (each.scheduling for each in trainer.callbacks if is_a(each, "GradientAccumulationScheduler"))
    to_come = (count for plan in plans for epoch, count in plan.items() if epoch >= trainer.current_epoch)
    return max([trainer.accumulate_grad_batches, *to_come])


def _headroom(trial: SizeTrial) -> tuple[bool, float]:
    return trial.fits, -math.inf if trial.failure else (trial.budget or math.inf) - (trial.peak or 0)
