"""The sizes that one job allows: by its data, by its bounds, and by trials that measure its memory."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from finders.batch_size.data import DataLimits, LargestSamples, at_its_heaviest, bytes_in, data_limits, whole_data
from finders.batch_size.result import BatchSizeResult
from finders.batch_size.search import MODES, Answer, Cap, Goal, Prober, SizeTrial, first_size, so_far
from finders.results import SearchError
from finders.search import INTERRUPTIONS
from finders.trial import loops, memory
from finders.trial.memory import USABLE_SHARE, Meter, Reading, in_units, meter_for
from finders.trial.ranks import OutOfTime
from finders.trial.run import Probe
from finders.trial.session import Session
from finders.trial.trial import MOST_BATCHES_PER_STEP, Trial
from snapshot import UsageError
from snapshot.interface import Loader, Trainer, data_ranks, is_a, length_of
from snapshot.live.apply import Size, Values, size_in_use
from snapshot.live.loaders import batches_plainly
from snapshot.live.run_state import (
    STAGES_OF,
    kept_predictions,
    lift_batch_limits,
    loaders_of,
    running_stage,
    settings_of,
)
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of, release_memory

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions


class Queues:
    """The shared memory that prefetched batches take, whatever the device. This machine's `ranks` divide it."""

    def __init__(self, ranks: int) -> None:
        self._shared_room = USABLE_SHARE * memory.free_shared_memory() / ranks
        self._host_room = USABLE_SHARE * memory.free_physical() / ranks
        self._by_stage: dict[str, int] = {}

    @property
    def total(self) -> int:
        """The bytes of the watched trial's queues, once they are full."""
        return sum(self._by_stage.values())

    def watch(self, trial: Trial) -> None:
        trainer = trial.trainer

        def note(batch: Any) -> None:
            stage = running_stage(trainer)
            if depth := max(map(_depth_of, loaders_of(trainer, stage) or ()), default=0):
                self._by_stage[stage] = max(self._by_stage.get(stage, 0), depth * bytes_in(batch))

        self._by_stage, trial.on_batch = {}, note

    def shortage(self) -> str:
        """Why the full queues would not fit, or "" if there is room."""
        room = min(self._shared_room, self._host_room)
        if self.total <= room:
            return ""
        where = "/dev/shm" if room == self._shared_room else "the host's memory"
        return f"the batches that workers prefetch take {in_units(self.total)}, and {where} has {in_units(room)}"


def _depth_of(loader: Loader) -> int:
    depth = (getattr(loader, "num_workers", 0) or 0) * (getattr(loader, "prefetch_factor", 0) or 0)
    return int(min(depth, length_of(loader))) if depth else 0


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
        for count, _ in enumerate(trial.steps(loops.without_end(trainer, ends_epochs=False)), 1):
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


CLOSE_TO_FULL = 0.95  # of the memory that is there for a step


def memory_notes(session: Session, probe: MemoryProbe, prober: Prober, answer: Answer, mode: str) -> list[str]:
    # A size with a margin has not run itself: the next above it vouches for it.
    fitted = sorted((each for each in prober.trials if each.fits), key=lambda each: each.size)
    own = next((each for each in fitted if each.size >= answer.size), fitted[-1])
    peak, resident, budget = own.peak or 0, own.resident or 0, own.budget or 0
    left = budget - peak
    retries = max(session.ranks.gather(probe.retries.get((own.stage, own.size), 0)))
    kept = max(session.ranks.gather(probe.kept_outputs.get((own.stage, own.size), 0)))
    has_margin = mode == "binsearch"
    notes = []
    # Over a long run, an allocator's free memory breaks into pieces, and a size that only just fitted fails.
    if retries or (not has_margin and peak - resident > CLOSE_TO_FULL * (budget - resident)):
        sign = f"the allocator had to retry {retries} times" if retries else f"only {in_units(left)} is left"
        remedy = "a larger `margin`" if has_margin else "mode='binsearch', which keeps a margin"
        notes.append(f"This is close to the limit ({sign}), and fragmentation may end a long run. Consider {remedy}.")
    if kept > left:
        notes.append(
            f"Each batch leaves more on the device, which may come to {in_units(kept)} by the end of the epoch, and "
            f"only {in_units(left)} is left. Keep outputs on the CPU, or leave them room with `memory_limit`."
        )
    if answer.limited_by == "memory" and probe.has_frozen_weights:
        notes.append("Some weights are frozen. If they are to thaw, search again then, as `Finetuning` can.")
    return notes


def batch_norm_notes(before: Any, size: int, accumulation: int | None, found: DataLimits) -> list[str]:
    notes = []
    if accumulation is not None and accumulation > 1:
        notes = [f"BatchNorm will see {size} samples at a time, not the effective batch (ghost batch normalisation)."]
    elif before not in (None, size):
        notes = [f"BatchNorm will see {size} samples at a time instead of {before}."]
    if 1 in found.last_batches(size) or (math.inf in found.kept_whole and size != before):
        verb = "will" if 1 in found.last_batches(size) else "of this stream may"
        notes.append(f"An epoch {verb} end on a batch of one sample, which BatchNorm may refuse: use `drop_last=True`.")
    return notes


STEPS_TO_TIME = 6  # the quickest of fewer steps is too noisy to tell 5% apart
FEW_STEPS = 50  # of a whole run. The jobs that need the fewest, such as a linear model, lose a few percent below this
_ONE_SAMPLE = "more than 1 value per channel"  # BatchNorm's refusal


class Sizing:
    """Looks at the data as it is made, and then probes sizes as it is asked. All ranks must make each call.

    Attributes:
        own: The size that the run has, if it has one.
        goal: The sizes to choose from, for the first stage.
    """

    def __init__(self, session: Session, options: "SizeOptions", most_samples: float = math.inf) -> None:
        self._session, self._options, request, trainer = session, options, session.request, session.trainer
        session.rewind()
        own = size_in_use(request, options.key)
        self.own = own if isinstance(own, int) and own > 0 else None
        self._all_stages = STAGES_OF[request.method]
        self._stages = self._all_stages[:1] if options.val_batch_arg_name else self._all_stages
        self._per_rank = (options.effective_batch_size or 0) // data_ranks(trainer)
        meter = meter_for(trainer.strategy.root_device, options.memory_limit, trainer.num_devices)
        session.at_exit.callback(meter.release)
        steps = max(options.steps_per_trial, STEPS_TO_TIME if options.mode == "throughput" else 0)
        self._probe = MemoryProbe(session, meter, options.key, options.val_key, steps)
        session.progress.begin("data", 1)
        session.progress.advance("looking for the largest samples", 0)
        self.data = self._data_limits(most_samples)
        self._probe.scans = self.data.scans
        caps = [cap for stage in self._stages for cap in self.data.caps[stage]]
        self.goal = attrs.evolve(self._goal(caps, self._per_rank or None), start=self.data.start)
        self.prober = Prober(functools.partial(self._probe.run, self._load, request.method))

    def largest_up_to(self, size: int) -> int:
        """The largest size up to this one that fits, or 0."""
        return self.prober.largest(self.goal.up_to(size), self.goal.start).fits

    def by_mode(self) -> Iterator[BatchSizeResult]:
        """Yield the answer of a mode that goes by memory or speed."""
        try:
            answer = self._answer(self.prober, self.goal)
        except INTERRUPTIONS as error:
            if isinstance(error, OutOfTime) and so_far(self.prober, self.goal).size < (self.own or 0):
                with self._session.beyond_the_deadline():  # rather than lower a size that works
                    self.largest_up_to(self.own or 0)
            if not (answer := so_far(self.prober, self.goal)).size:
                raise
            yield self.result(answer)
            if not isinstance(error, OutOfTime):
                raise
        with self._session.beyond_the_deadline():
            result = self.result(self.without_a_last_batch_of_one(answer))
            if self._session.request.method == "fit" and not self._per_rank:
                result = self._with_steps(result)
        yield self._with_val_size(result) if self._options.val_batch_arg_name else result

    def result(self, answer: Answer) -> BatchSizeResult:
        session, accumulation = self._session, self._per_rank // answer.size or None
        notes = memory_notes(session, self._probe, self.prober, answer, self._options.mode)
        if accumulation not in (None, 1):
            notes.append(f"The loss still sees {answer.size} at a time, so a contrastive one gets no more negatives.")
        if self._probe.trains_batch_norm:
            notes += batch_norm_notes(self.own, answer.size, accumulation, self.data)
        speeds = {each.size: each.samples_per_second for each in self.prober.trials} | dict(answer.speeds)
        scans = [scan for stage in self._all_stages for scan in self.data.scans[stage]]
        for error in {scan.error for scan in scans} - {""}:
            notes.append(f"The data could not be looked through ({error}), so its largest samples may not fit.")
        totals = [scan.total for scan in scans if scan.total is not None]
        is_one_ranks_limit = session.trainer.world_size > 1 and answer.limited_by == "memory"
        return BatchSizeResult(
            answer.size,
            answer.reason,
            mode=self._options.mode,
            method=session.request.method,
            trials=tuple(attrs.evolve(each, samples_per_second=speeds[each.size]) for each in self.prober.trials),
            accumulate_grad_batches=accumulation,
            samples_seen=sum(scan.seen for scan in scans),
            samples_total=sum(totals) if len(totals) == len(scans) else None,
            limiting_rank=self.prober.at_the_limit().rank if is_one_ranks_limit else None,
            notes=tuple(notes),
            limited_by=answer.limited_by,
            cut_short=answer.limited_by == "time",
            previous=self.own,
        )

    def without_a_last_batch_of_one(self, answer: Answer) -> Answer:
        """Lower the size if an epoch would end on one sample and BatchNorm refuses that, which only a trial tells."""
        ranks, last_batches = self._session.ranks, self.data.last_batches
        is_at_risk = self._probe.trains_batch_norm and answer.size > 1 and 1 in last_batches(answer.size)
        if not any(ranks.gather(is_at_risk)):
            return answer
        try:
            self._probe.run(lambda size: Load(size, self._stages[:1]), "fit", 1)
        except (ValueError, SearchError) as error:
            if _ONE_SAMPLE not in str(error):
                raise
        else:
            return answer
        sizes = (size for size in range(answer.size - 1, 1, -1) if self._per_rank % size == 0)
        size = min(ranks.gather(next((size for size in sizes if 1 not in last_batches(size)), 0)))
        why = f"It is the next below {answer.size}, which would end an epoch on one sample, and BatchNorm refuses that."
        return attrs.evolve(answer, size=size, reason=why) if size else answer

    def nothing_fits(self, prober: Prober) -> Exception:
        last = prober.trials[-1]
        over = f"it takes {in_units(last.peak or 0)} in all, and the budget is {in_units(last.budget or 0)}"
        where = f", on rank {last.rank}" if self._session.trainer.world_size > 1 else ""
        return self._probe.doubtful_error or SearchError(
            f"Not even a batch of {last.size} fits in memory for {last.stage}{where} ({last.failure or over}). Use a "
            "smaller model, shorter samples or a lower precision, or allow more memory."
        )

    def _load(self, size: int) -> Load:
        return Load(size, self._stages, None, -(-self._per_rank // size) or None)

    def _answer(self, prober: Prober, goal: Goal) -> Answer:
        try:
            answer = MODES[self._options.mode](prober, goal)
        except (ValueError, SearchError) as error:
            if _ONE_SAMPLE not in str(error) or any(each.fits for each in prober.trials):
                raise
            if prober.trials:
                raise self.nothing_fits(prober) from None
            raise UsageError("The search may try no size but 1, which BatchNorm refuses. Allow larger ones.") from None
        if not answer.size:
            raise self.nothing_fits(prober)
        return answer

    def _with_steps(self, result: BatchSizeResult) -> BatchSizeResult:
        """Add the number of steps that the run has at this size to the result, and whether that is too few.

        Only training can tell when EarlyStopping ends a run, so there the cap is given only if it is near.
        """
        size = result.suggestion()
        length = self._session.lengths.measure(self._probe.settings(size), counts=False)
        if length.epoch == math.inf and self.data.samples < math.inf:
            batches = math.ceil(self.data.samples / size)
            length = attrs.evolve(length, epoch=math.ceil(batches / self._probe.flags["accumulate_grad_batches"]))
        starves = length.cap < min(FEW_STEPS, length.most_steps / 2) and size > 2 * first_size(self._options.init_val)
        is_known = length.cap < math.inf and (starves or length.steps == length.cap)
        return attrs.evolve(result, planned_steps=int(length.cap) if is_known else None, starves_the_run=starves)

    def _with_val_size(self, result: BatchSizeResult) -> BatchSizeResult:
        """Find and add validation's own size. It runs beside the optimizer's state, but no training activations."""
        lengths = [whole_data(scan.total) for scan in self.data.scans["val"] if scan.total]
        goal = self._goal(self.data.caps["val"] + sorted(lengths)[-1:], None)
        small = min(result.suggestion(), goal.start)

        def load(size: int) -> Load:
            return Load(small, self._all_stages, size, result.accumulate_grad_batches)

        prober = Prober(functools.partial(self._probe.run, load, "val"))
        try:
            with self._session.beyond_the_deadline():
                prober.largest(goal.up_to(goal.start), goal.start)
            answer = self._answer(prober, goal)
        except OutOfTime:
            answer = so_far(prober, goal)
        return attrs.evolve(
            result,
            val_batch_size=answer.size,
            trials=(*result.trials, *prober.trials),
            notes=(f"Validation batch size {answer.size}. {answer.reason}", *result.notes),
            cut_short=result.cut_short or answer.limited_by == "time",
        )

    def _data_limits(self, most_samples: float) -> DataLimits:
        session, probe, options = self._session, self._probe, self._options
        start = first_size(options.init_val)

        def limits_of(stages: tuple[str, ...], sizes: Callable[[int], tuple[int, ...]]) -> DataLimits | None:
            """Return the data's limits, or None if the loaders do not follow the size.

            A budget of nodes or tokens may mean nothing while it is small, so the user's own value is tried next.
            """
            too_small = None
            for size in sorted({start, own := max(start, self.own or 0)}):
                try:
                    arguments = stages, size, probe.flags, session, most_samples
                    found = data_limits(lambda each: probe.loaders_at(*sizes(each)), *arguments)
                except Exception as error:
                    if size == own:
                        raise
                    too_small = error
                    continue
                if too_small is not None and found.counts_samples:
                    raise too_small
                if any(session.ranks.gather(found.follows[stages[0]])):
                    return found
            return None

        for _ in session.ways_to_set_up():
            stage, argument = self._stages[0], "batch_arg_name"
            found = limits_of(self._stages, lambda size: (size,))
            if found is not None and options.val_batch_arg_name:
                stage, argument = "val", "val_batch_arg_name"
                val = limits_of(("val",), lambda size: (start, size))
                found = val and attrs.evolve(found, scans=found.scans | val.scans, caps=found.caps | val.caps)
            if found is not None:
                return found
        raise UsageError(
            f"The {stage} loader is the same whatever `{getattr(options, argument)}` is. Build it from that attribute "
            f"in the `*_dataloader` hook, or name the attribute that it is built from with `{argument}=`. A batch "
            "sampler that plans its batches must be built there too."
        )

    def _goal(self, caps: list[Cap], divides: int | None) -> Goal:
        options = self._options
        doublings = min(options.max_trials - 1, options.max_val.bit_length())
        caps = [
            *caps,
            *([Cap(divides, "effective_batch_size", "that is the effective batch size")] if divides else []),
            Cap(options.max_val, "max_val", "that is `max_val`, or `max_batch_size`"),
            Cap(options.init_val << doublings, "max_trials", f"max_trials={options.max_trials} allows no more"),
        ]
        cap = min((cap for each in self._session.ranks.gather(caps) for cap in each), key=lambda cap: cap.size)
        return Goal(options.init_val, cap, options.margin, divides)
