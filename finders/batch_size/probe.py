"""A trial of one batch size, which measures its memory and its speed."""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from finders.batch_size.heaviest import at_its_heaviest
from finders.batch_size.scan import LargestSamples, bytes_in
from finders.batch_size.search import SizeTrial
from finders.results import SearchError
from finders.trial import memory
from finders.trial.memory import USABLE_SHARE, Reading, in_units, meter_for
from finders.trial.session import Session
from finders.trial.trial import MOST_BATCHES_PER_STEP, Trial
from snapshot.interface import Loader, Trainer, is_a, length_of
from snapshot.live.apply import Values
from snapshot.live.loaders import batches_plainly
from snapshot.live.run_state import kept_predictions, lift_batch_limits, loaders_of, settings_of
from snapshot.live.side_effects import MEASURING_MEMORY, searching
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of, release_memory

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions

_LEAST_UPDATES = 2  # the optimizer's state appears in the first, so only the second shows the whole cost
_MOST_SKIPPED_UPDATES = 24  # a gradient scaler halves its scale from 2**16 until gradients are finite
_GROWTH_TO_COME = 4  # for the estimate of the time left: the trials to come, as a multiple of the one at hand
_MOST_ACCUMULATED = 4  # further batches of one optimizer step take no more memory than these
_CLOSE_TO_FULL = 0.95  # of the memory that is there for a step
# Of a step's memory. On an H100, sizes that had run with less to spare went on to run out of it in the fit.
_SPARE, _SPARE_IF_UNEVEN = 0.05, 0.2
_STEPS_TO_TIME = 6  # the quickest of fewer steps is too noisy to tell 5% apart


class MemoryProbe:
    """A few steps of each stage, with the batch limits lifted, and each batch the heaviest that the run may meet."""

    def __init__(self, session: Session, options: "SizeOptions", own: int | None) -> None:
        self._session, self._trainer, self._options = session, session.trainer, options
        self._trusted = 0 if options.mode == "binsearch" else own or 0  # up to which a size only has to run
        ranks = self._trainer.num_devices
        self._meter = meter_for(self._trainer.strategy.root_device, options.memory_limit, ranks)
        session.at_exit.callback(self._meter.release)
        self._steps = max(options.steps_per_trial, _STEPS_TO_TIME if options.mode == "throughput" else _LEAST_UPDATES)
        self.flags = settings_of(self._trainer)  # before any is lifted
        self.scans: dict[str, list[LargestSamples]] = {}
        self.doubtful_error: Exception | None = None
        self.trains_batch_norm = self._has_frozen_weights = False
        self._signs: dict[tuple[str, int], tuple[int, float]] = {}  # by stage and size: retries, and the kept bytes
        self._kept_bytes = 0.0  # that an epoch would leave on the device
        self._queued: dict[str, int] = {}  # by stage, the bytes of the workers' full queues
        self._turns: dict[str, int] = {}  # by stage, how many heaviest batches its loaders take turns among
        rooms = {"/dev/shm": memory.free_shared_memory(), "the host's memory": memory.free_physical()}
        self._queues_place = min(rooms, key=rooms.__getitem__)
        self._queues_room = USABLE_SHARE * rooms[self._queues_place] / ranks
        self._smallest_that_ran = math.inf

    def settings(self, size: int, val_size: int | None = None) -> Values:
        key, val_key = self._options.key, self._options.val_key
        return {key: size, val_key: val_size or size} if val_key else {key: size}

    def run(self, stages: tuple[str, ...], per_step: int, size: int, val_size: int | None = None) -> SizeTrial:
        """Run one size on all ranks, and return the outcome of the rank with the least memory to spare.

        Batches accumulate to `per_step` samples, or at 0 as the run's do. The size on trial is `val_size`, if given.
        """
        session, device = self._session, self._trainer.strategy.root_device
        stage, rank = "val" if val_size else session.request.method, self._trainer.global_rank
        blank = outcome = SizeTrial(val_size or size, False, stage=stage, rank=rank)
        settings, work = self.settings(size, val_size), blank.size * self._steps
        # cuDNN tries huge workspaces once for each shape, and the run needs none, so only a second trial counts.
        count = 2 if torch.backends.cudnn.benchmark and device.type == "cuda" else 1
        # An answer has always run, so the time ends no search before a size has fitted.
        limit = session.beyond_the_deadline() if self._smallest_that_ran == math.inf else nullcontext()
        with limit, session.progress.aside("memory", _GROWTH_TO_COME * work):
            session.progress.advance(f"size {blank.size}", 0)
            for _ in range(count):
                with session.tolerating(functools.partial(self._is_out_of_memory, blank.size)) as attempt:
                    outcome = self._measure(blank, settings, stages, math.ceil(per_step / size))
                if attempt.has_failed:  # where another rank has, the size fits as far as this one knows
                    outcome = attrs.evolve(blank, fits=not attempt.failure, failure=attempt.failure)
                    break
            session.progress.advance(f"size {blank.size}", work)
        worst = min(session.ranks.gather(outcome), key=_headroom)
        if worst.fits:
            self._smallest_that_ran = min(self._smallest_that_ran, worst.size)
        elif worst.failure:
            session.rewind()
            release_memory(device, collect=False)
            if outcome.failure and self._meter.has_leaked():  # only then, as a garbage collection is slow
                release_memory(device)
        return worst

    def notes(self, trial: SizeTrial, limited_by: str | None) -> Iterator[str]:
        """What may still go wrong at a size that has fitted in this trial."""
        peak, resident, budget = trial.peak or 0, trial.resident or 0, trial.budget or 0
        signs = self._session.ranks.gather(self._signs.get((trial.stage, trial.size), (0, 0.0)))
        retries, kept = max(each[0] for each in signs), max(each[1] for each in signs)
        left, has_margin = in_units(budget - peak), self._options.mode == "binsearch"
        # Over a long run, an allocator's free memory breaks into pieces, and a size that only just fitted fails.
        if retries or (not has_margin and peak - resident > _CLOSE_TO_FULL * (budget - resident)):
            sign = f"the allocator had to retry {retries} times" if retries else f"only {left} is left"
            remedy = "a larger `margin`" if has_margin else "mode='binsearch', which keeps a margin"
            yield f"This is close to the limit ({sign}), and fragmentation may end a long run. Consider {remedy}."
        if kept > budget - peak:
            yield (
                f"Each batch leaves more on the device, which may come to {in_units(kept)} by the end of the epoch, "
                f"and only {left} is left. Keep outputs on the CPU, or leave them room with `memory_limit`."
            )
        if limited_by == "memory" and self._has_frozen_weights:
            yield "Some weights are frozen. If they are to thaw, search again then, as `Finetuning` can."

    def _is_out_of_memory(self, size: int, error: Exception) -> bool:
        """A doubtful error counts too, and is raised later if nothing fits."""
        if not is_out_of_memory(error, smaller_has_run=True):
            return False
        let_go_of(error)
        if not is_out_of_memory(error, smaller_has_run=self._smallest_that_ran < size):
            self.doubtful_error = self.doubtful_error or error
        return True

    def _share_to_spare(self, size: int) -> float:
        """A run's free memory breaks into pieces as it goes on, most of all where its batches differ in size."""
        if size <= self._trusted:
            return 0.0
        return _SPARE_IF_UNEVEN if any(scan.heaviest for each in self.scans.values() for scan in each) else _SPARE

    def _heaviest(self, stage: str, number: int, loader: Loader) -> Any:
        scans = self.scans.get(stage, [])
        loader, turns = at_its_heaviest(loader, scans[number]) if number < len(scans) else (loader, 1)
        self._turns[stage] = max(turns, self._turns.get(stage, 1))
        return loader

    def _measure(self, blank: SizeTrial, settings: Values, stages: tuple[str, ...], accumulation: int) -> SizeTrial:
        """Run the stages, and fill in the `blank` record of a trial with what they show."""
        self._kept_bytes, self._queued, self._turns = 0.0, {}, {}
        with searching(MEASURING_MEMORY), self._session.trial(settings, self._heaviest) as trial:
            lift_batch_limits(self._trainer)
            trial.drop_workspaces()
            with self._meter.sparing(self._share_to_spare(blank.size)) as has_spare:
                self._meter.begin()
                seconds = []
                for stage in stages:
                    times = self._train(trial, accumulation) if stage == "train" else self._evaluate(trial, stage)
                    seconds.append(times)
                queued = sum(self._queued.values())
                reading = self._meter.end(queued)
            if reading is not None and stages == ("predict",):
                reading = self._with_all_predictions(trial, reading)
            timed = seconds[-1 if blank.stage == "val" else 0]
            if not timed:
                raise SearchError(
                    f"The {stages[0]} loader gave no batch at size {blank.size}, so nothing shows that it fits. Give "
                    "the search data that can be read more than once, or lower `max_val`."
                )
        if queued > self._queues_room:
            room = f"{self._queues_place} has {in_units(self._queues_room)}"
            return attrs.evolve(blank, failure=f"the batches that workers prefetch take {in_units(queued)}, and {room}")
        # Noise only ever adds time. The first batch also pays for starting workers and choosing kernels.
        ran = attrs.evolve(blank, fits=True, samples_per_second=blank.size / max(min(timed[1:] or timed), 1e-9))
        if reading is None:
            return ran
        if has_spare and reading.refusals and torch.are_deterministic_algorithms_enabled():
            return attrs.evolve(blank, failure="it ran only on other kernels than a run with more memory would take")
        self._signs[ran.stage, ran.size] = 0 if has_spare else reading.retries, self._kept_bytes
        peak, budget = reading.peak, reading.budget
        return attrs.evolve(ran, fits=peak <= budget, peak=peak, resident=reading.resident, budget=budget)

    def _train(self, trial: Trial, accumulation: int) -> list[float]:
        """Train a few optimizer steps, and return the seconds that a batch took in each."""
        trainer = self._trainer
        trial.start_fit()
        trial.on_batch_end = functools.partial(self._note_queues, "train")
        trainer.accumulate_grad_batches = min(accumulation or _most_accumulation(trainer), _MOST_ACCUMULATED)
        may_end_short = not all(map(batches_plainly, trial.loaders("train")))
        updates = _LEAST_UPDATES - 1 + self._turns.get("train", 1)
        least = max(self._steps, _LEAST_UPDATES + may_end_short, updates)
        marks, held = [(self._now(), 0)], []
        for count, _ in enumerate(trial.steps(), 1):
            marks.append((self._now(), trial.batches))
            held.append(self._meter.held())
            if count >= least and not self._awaits_state(trial, count, updates):
                break
        self._has_frozen_weights = any(not each.requires_grad for each in trial.model.parameters())
        self._count_kept_outputs(trial, "train", held, trial.batches)
        self.trains_batch_norm = any(isinstance(each, _BatchNorm) and each.training for each in trial.model.modules())
        return [(end - start) / (after - before) for (start, before), (end, after) in itertools.pairwise(marks)]

    def _awaits_state(self, trial: Trial, steps: int, updates: int) -> bool:
        if trial.fewest_updates >= updates or steps >= _MOST_SKIPPED_UPDATES:
            return False
        if not trial.model.automatic_optimization:  # one optimizer may be stepped more rarely than another
            return trial.batches < _LEAST_UPDATES * MOST_BATCHES_PER_STEP
        return self._trainer.scaler is not None

    def _evaluate(self, trial: Trial, stage: str) -> list[float]:
        """Run a few batches of an evaluation stage, and return the seconds that each took."""
        marks, held = [self._now()], list[int]()

        def mark(batch: Any) -> None:
            self._note_queues(stage, batch)
            marks.append(self._now())
            held.append(self._meter.held())

        trial.on_batch_end = mark
        interval = self.flags["val_check_interval"]
        mid_epoch = not isinstance(interval, float) or interval != 1.0
        trial.loaders(stage)  # which counts their turns
        batches = max(self._steps, self._turns.get(stage, 1))
        trial.evaluate(stage, batches, keep_gradients=mid_epoch and _most_accumulation(self._trainer) > 1)
        self._count_kept_outputs(trial, stage, held, len(held))
        return [end - start for start, end in itertools.pairwise(marks)]

    def _note_queues(self, stage: str, batch: Any) -> None:
        """Count the batches that workers keep ready. A trial of a few steps ends before their queue has filled."""
        for loader in loaders_of(self._trainer, stage) or ():
            if depth := (getattr(loader, "num_workers", 0) or 0) * (getattr(loader, "prefetch_factor", 0) or 0):
                full = int(min(depth, length_of(loader))) * bytes_in(batch)
                self._queued[stage] = max(self._queued.get(stage, 0), full)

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


def _most_accumulation(trainer: Trainer) -> int:
    plans = (each.scheduling for each in trainer.callbacks if is_a(each, "GradientAccumulationScheduler"))
    to_come = (count for plan in plans for epoch, count in plan.items() if epoch >= trainer.current_epoch)
    return max([trainer.accumulate_grad_batches, *to_come])


def _headroom(trial: SizeTrial) -> tuple[bool, float]:
    return trial.fits, -math.inf if trial.failure else (trial.budget or math.inf) - (trial.peak or 0)
