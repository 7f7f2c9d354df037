"""Running the job at one size: the effect that the pure search is handed."""

import collections
import itertools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from finders.attribute import Attribute
from finders.batch.heaviest import Scan, heaviest_first
from finders.batch.loaders import resized_sources
from finders.batch.search import SizeTrial
from finders.memory import Meter, Reading
from finders.out_of_memory import is_out_of_memory, let_go_of, release_memory
from finders.trial.lockstep import PeerFailed
from finders.trial.session import Session, peer_error
from finders.trial.steps import Trial
from snapshot._lightning import loaders
from snapshot.settings import SETTINGS

LEAST_UPDATES = 2  # the optimizer's state appears in the first, so only the second shows the whole cost
MOST_SKIPPED_UPDATES = 24  # a gradient scaler halves its scale from 2**16 until gradients are finite
MOST_ACCUMULATED = 4  # further batches of one optimizer step take no more memory than these


@attrs.frozen
class Load:
    """What one trial runs."""

    size: int
    stages: tuple[str, ...]
    val_size: int | None = None  # where validation has a size of its own
    accumulation: int | None = None


class SizeRunner:
    def __init__(self, session: Session, meter: Meter, size: Attribute, val_size: Attribute | None, steps: int) -> None:
        self._session, self._trainer, self._meter = session, session.trainer, meter
        self._size, self._val_size, self._steps = size, val_size, steps
        self.scans: dict[str, list[Scan]] = {}
        self.sets_up_again = False  # the loaders are built in `setup`
        self.doubtful_error: Exception | None = None
        self._smallest_that_ran = math.inf

    @contextmanager
    def trial_at(self, load: Load) -> Iterator[Trial]:
        trainer, seen = self._trainer, collections.Counter[str]()

        def set_sizes() -> None:
            self._size.write(load.size)
            if self._val_size is not None:
                self._val_size.write(load.val_size or load.size)

        def adapt(stage: str, loader: Any) -> Any:
            scans = self.scans.get(stage, [])
            seen[stage] += 1
            return heaviest_first(loader, scans[seen[stage] - 1]) if seen[stage] <= len(scans) else loader

        with self._session.trial(adapt, before_setup=set_sizes if self.sets_up_again else None) as trial:
            set_sizes()
            for stage, source in resized_sources(self._session.request.sources, load.size).items():
                loaders.set_data_source(trainer, stage, source)
            # A limit would only cut a trial short, or be refused at a size that leaves few batches.
            for name in ("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches"):
                if SETTINGS[name].read(trainer):
                    SETTINGS[name].write(trainer, 1.0)
            SETTINGS["val_check_interval"].write(trainer, 1.0)
            yield trial

    def run(self, load: Load, label: str) -> SizeTrial:
        session, size = self._session, load.val_size or load.size
        outcome, error = SizeTrial(size, False, stage=label, rank=self._trainer.global_rank), None
        try:
            with self.trial_at(load) as trial:
                self._meter.begin()
                seconds = self._exercise(trial, load)
                reading = self._meter.end()
            outcome = _measured(outcome, reading, seconds)
        except PeerFailed:
            outcome = attrs.evolve(outcome, fits=True)  # as far as this rank knows
        except Exception as caught:
            error = caught
        # Until a smaller size has run, a doubtful message is taken for memory on trust, and raised if none does.
        is_memory = error is not None and is_out_of_memory(error, smaller_has_run=True)
        if error is not None and is_memory:
            outcome = attrs.evolve(
                outcome, failure=f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            )
            let_go_of(error)
            if not is_out_of_memory(error, smaller_has_run=self._smallest_that_ran < size):
                self.doubtful_error = self.doubtful_error or error
            error = None
        news = session.ranks.gather((outcome, error and f"{type(error).__name__}: {error}"))
        if error is not None:
            raise error
        if any(message for _, message in news):
            raise peer_error([message for _, message in news])
        worst = min((each for each, _ in news), key=_headroom)
        if worst.fits:
            self._smallest_that_ran = min(self._smallest_that_ran, size)
        elif worst.failure:
            self._recover(is_memory)
        return worst

    def _exercise(self, trial: Trial, load: Load) -> float | None:
        """Run the job's stages. Return the time of the quickest batch of the stage whose size is being tried."""
        trainer, clock = self._trainer, list[float]()

        def tick() -> None:
            self._meter.wait()
            clock.append(time.perf_counter())

        trial.on_batch_end = tick
        quickest = {}
        for stage in load.stages:
            if stage == "train":
                trial.start_fit()
                accumulation = load.accumulation or trainer.accumulate_grad_batches
                SETTINGS["accumulate_grad_batches"].write(trainer, min(accumulation, MOST_ACCUMULATED))
            clock[:] = [time.perf_counter()]
            if stage == "train":
                self._train(trial)
            else:
                trial.evaluate(stage, max(self._steps, 2))
            quickest[stage] = _quickest([after - before for before, after in itertools.pairwise(clock)])
        return quickest["val" if load.val_size else load.stages[0]]

    def _train(self, trial: Trial) -> None:
        for count, _ in enumerate(trial.steps(), 1):
            has_state = trial.updates >= LEAST_UPDATES or count >= MOST_SKIPPED_UPDATES
            if count >= max(self._steps, LEAST_UPDATES) and (has_state or self._trainer.scaler is None):
                return

    def _recover(self, failed_here: bool) -> None:
        """A full collection visits every imported module, so it is kept for when the memory has not come back."""
        self._session.rewind()
        release_memory(self._trainer.strategy.root_device, collect=False)
        if failed_here and self._meter.has_leaked():
            release_memory(self._trainer.strategy.root_device)


def _quickest(seconds: list[float]) -> float | None:
    """Noise only ever adds time. The first batch also pays for starting workers and choosing kernels."""
    return min(seconds[1:] or seconds, default=None)


def _measured(outcome: SizeTrial, reading: Reading | None, seconds: float | None) -> SizeTrial:
    speed = outcome.size / seconds if seconds else None
    if reading is None:
        return attrs.evolve(outcome, fits=True, samples_per_second=speed)
    return attrs.evolve(outcome, fits=reading.peak <= reading.budget, samples_per_second=speed, **attrs.asdict(reading))


def _headroom(trial: SizeTrial) -> tuple[bool, float]:
    return trial.fits, -math.inf if trial.failure else (trial.budget or math.inf) - (trial.peak or 0)
