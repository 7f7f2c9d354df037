"""The sizes that one job allows: by its data, by its bounds, and by its memory."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.data_limits import DataLimits, data_limits, whole_data
from finders.batch_size.modes import MODES, Answer, Cap, Goal, so_far
from finders.batch_size.notes import batch_norm_notes, memory_notes
from finders.batch_size.probe import Load, MemoryProbe
from finders.batch_size.result import BatchSizeResult
from finders.batch_size.search import Prober, first_size
from finders.errors import SearchError
from finders.search import INTERRUPTIONS
from finders.trial.memory import in_units, meter_for
from finders.trial.session import Session
from finders.trial.stopping import OutOfTime
from snapshot import UsageError
from snapshot.interface import data_ranks
from snapshot.live.apply import size_in_use
from snapshot.live.request import STAGES_OF

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions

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
