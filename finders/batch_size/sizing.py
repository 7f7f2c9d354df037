"""The sizes that one job allows: by its data, by its bounds, and by trials that measure its memory."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from finders.batch_size.data import DataLimits, data_limits, whole_data
from finders.batch_size.probe import MemoryProbe
from finders.batch_size.result import BatchSizeResult
from finders.batch_size.scan import LargestSamples
from finders.batch_size.search import Answer, Cap, SizeSearch, first_size
from finders.results import SearchError
from finders.trial.memory import in_units
from finders.trial.ranks import OutOfTime
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import data_ranks
from snapshot.live.apply import Values, size_in_use
from snapshot.live.run_state import STAGES_OF

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions

FEW_STEPS = 50  # of a whole run. The jobs that need the fewest, such as a linear model, lose a few percent below this
_ONE_SAMPLE = "more than 1 value per channel"  # BatchNorm's refusal


class FixedLoader(UsageError):
    """The loader does not follow the size."""


class Sizing:
    """Looks at the data as it is made, and then probes sizes as it is asked. All ranks must make each call.

    Attributes:
        own: The size that the run has, if it has one.
        search: The sizes to choose from for the first stage, and their trials.
    """

    def __init__(self, session: Session, options: "SizeOptions", most_samples: float = math.inf) -> None:
        self._session, self._options = session, options
        session.rewind()
        own = size_in_use(session.request, options.key)
        self.own = own if isinstance(own, int) and own > 0 else None
        self._all_stages = STAGES_OF[session.request.method]
        self._stages = self._all_stages[:1] if options.val_batch_arg_name else self._all_stages
        self._per_rank = (options.effective_batch_size or 0) // data_ranks(session.trainer)
        self._probe = MemoryProbe(session, options, self.own)
        session.progress.begin("data", 1)
        session.progress.advance("looking for the largest samples", 0)
        self.data = self._data_limits(most_samples)
        self._probe.scans = self.data.scans
        caps = [cap for stage in self._stages for cap in self.data.caps[stage]]
        if self._per_rank:
            caps.append(Cap(self._per_rank, "effective_batch_size", "that is the effective batch size"))
        try_size = functools.partial(self._probe.run, self._stages, self._per_rank)
        cap, divides = self._lowest(caps), self._per_rank or None
        is_steady = self._is_steady(self._stages)
        self.search = SizeSearch(try_size, options.init_val, cap, self.data.start, options.margin, divides, is_steady)

    def by_mode(self) -> Iterator[BatchSizeResult]:
        """Yield the answer of a mode that goes by memory or speed."""
        try:
            answer = self._answer(self.search)
        except KeyboardInterrupt:
            if (answer := self.search.so_far()).size:
                yield self.result(answer)
            raise
        except OutOfTime:
            if self.own and self.search.so_far().size < self.own:
                with self._session.beyond_the_deadline():  # rather than lower a size that works
                    self.search.largest_up_to(self.own)
            if not (answer := self.search.so_far()).size:
                raise
        with self._session.beyond_the_deadline():
            result = self.result(self.without_a_last_batch_of_one(answer))
            if self._session.request.method == "fit" and not self._per_rank:
                result = self._with_steps(result)
        yield self._with_val_size(result) if self._options.val_batch_arg_name else result

    def result(self, answer: Answer) -> BatchSizeResult:
        scans = [scan for stage in self._all_stages for scan in self.data.scans[stage]]
        totals = [scan.total for scan in scans if scan.total is not None]
        is_one_ranks_limit = self._session.trainer.world_size > 1 and answer.limited_by == "memory"
        return BatchSizeResult(
            answer.size,
            answer.reason,
            mode=self._options.mode,
            method=self._session.request.method,
            trials=tuple(self.search.trials.values()),
            accumulate_grad_batches=self._per_rank // answer.size or None,
            samples_seen=sum(scan.seen for scan in scans),
            samples_total=sum(totals) if len(totals) == len(scans) else None,
            limiting_rank=self.search.at_the_limit().rank if is_one_ranks_limit else None,
            notes=tuple(self._notes(answer, scans)),
            limited_by=answer.limited_by,
            cut_short=answer.limited_by == "time",
            previous=self.own,
        )

    def without_a_last_batch_of_one(self, answer: Answer) -> Answer:
        """Lower the size if an epoch would end on one sample and BatchNorm refuses that, which only a trial tells."""
        ranks, ends_on_one = self._session.ranks, self.data.ends_on_one_sample
        is_at_risk = self._probe.trains_batch_norm and answer.size > 1 and ends_on_one(answer.size)
        if not any(ranks.gather(is_at_risk)):
            return answer
        try:
            self._probe.run(self._stages[:1], 0, 1)
            return answer
        except (ValueError, SearchError) as error:
            if _ONE_SAMPLE not in str(error):
                raise
        sizes = (size for size in range(answer.size - 1, 1, -1) if self._per_rank % size == 0)
        size = min(ranks.gather(next((size for size in sizes if not ends_on_one(size)), 0)))
        why = f"It is the next below {answer.size}, which would end an epoch on one sample, and BatchNorm refuses that."
        return Answer(size, why, answer.limited_by) if size else answer

    def nothing_fits(self, search: SizeSearch) -> Exception:
        last = search.at_the_limit()
        over = f"it takes {in_units(last.peak or 0)} in all, and the budget is {in_units(last.budget or 0)}"
        where = f", on rank {last.rank}" if self._session.trainer.world_size > 1 else ""
        return self._probe.doubtful_error or SearchError(
            f"Not even a batch of {last.size} fits in memory for {last.stage}{where} ({last.failure or over}). Use a "
            "smaller model, shorter samples or a lower precision, or allow more memory."
        )

    def _answer(self, search: SizeSearch) -> Answer:
        try:
            answer = search.answer(self._options.mode)
        except (ValueError, SearchError) as error:
            if _ONE_SAMPLE not in str(error) or any(each.fits for each in search.trials.values()):
                raise
            if search.trials:
                raise self.nothing_fits(search) from None
            raise UsageError("The search may try no size but 1, which BatchNorm refuses. Allow larger ones.") from None
        if not answer.size:
            raise self.nothing_fits(search)
        return answer

    def _notes(self, answer: Answer, scans: list[LargestSamples]) -> Iterator[str]:
        size, has_batch_norm = answer.size, self._probe.trains_batch_norm
        # A size with a margin has not run itself: the next above it vouches for it.
        fitted = [trial for _, trial in sorted(self.search.trials.items()) if trial.fits]
        yield from self._probe.notes(
            next((each for each in fitted if each.size >= size), fitted[-1]), answer.limited_by
        )
        accumulates = self._per_rank // size > 1
        if accumulates:
            yield f"The loss still sees {size} at a time, so a contrastive one gets no more negatives."
        if has_batch_norm and accumulates:
            yield f"BatchNorm will see {size} samples at a time, not the effective batch (ghost batch normalisation)."
        elif has_batch_norm and self.own not in (None, size):
            yield f"BatchNorm will see {size} samples at a time instead of {self.own}."
        is_sure = self.data.ends_on_one_sample(size)
        if has_batch_norm and (is_sure or (math.inf in self.data.kept_whole and size != self.own)):
            verb = "will" if is_sure else "of this stream may"
            yield f"An epoch {verb} end on a batch of one sample, which BatchNorm may refuse: use `drop_last=True`."
        for error in {scan.error for scan in scans} - {""}:
            yield f"The data could not be looked through ({error}), so its largest samples may not fit."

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
        options, start = self._options, first_size(self._options.init_val)
        lengths = [whole_data(scan.total) for scan in self.data.scans["val"] if scan.total]
        cap = self._lowest(self.data.caps["val"] + sorted(lengths)[-1:])
        small = min(result.suggestion(), start)  # for training
        per_step = small * (result.accumulate_grad_batches or 0)
        try_size = functools.partial(self._probe.run, self._all_stages, per_step, small)
        search = SizeSearch(try_size, options.init_val, cap, start, options.margin, is_steady=self._is_steady(("val",)))
        try:
            with self._session.beyond_the_deadline():
                search.largest_up_to(start)
            answer = self._answer(search)
        except OutOfTime:
            answer = search.so_far()
        return attrs.evolve(
            result,
            val_batch_size=answer.size,
            trials=(*result.trials, *search.trials.values()),
            notes=(f"Validation batch size {answer.size}. {answer.reason}", *result.notes),
            cut_short=result.cut_short or answer.limited_by == "time",
        )

    def _is_steady(self, stages: tuple[str, ...]) -> bool:
        is_grouped = any(scan.is_grouped for stage in stages for scan in self.data.scans[stage])
        return not any(self._session.ranks.gather(is_grouped))

    def _data_limits(self, most_samples: float) -> DataLimits:
        options, settings, start = self._options, self._probe.settings, first_size(self._options.init_val)
        for _ in self._session.ways_to_set_up():
            stage, argument = self._stages[0], "batch_arg_name"
            found = self._limits_of(self._stages, settings, most_samples)
            if found is not None and options.val_batch_arg_name:
                stage, argument = "val", "val_batch_arg_name"
                val = self._limits_of(("val",), functools.partial(settings, start), most_samples)
                found = val and attrs.evolve(found, scans=found.scans | val.scans, caps=found.caps | val.caps)
            if found is not None:
                return found
        raise FixedLoader(
            f"The {stage} loader is the same whatever `{getattr(options, argument)}` is. Build it from that attribute "
            f"in the `*_dataloader` hook, or name the attribute that it is built from with `{argument}=`. A batch "
            "sampler that plans its batches must be built there too."
        )

    def _limits_of(self, stages: tuple[str, ...], settings: Callable[[int], Values], most: float) -> DataLimits | None:
        """Return the data's limits, or None if the loaders do not follow the size.

        A budget of nodes or tokens may mean nothing while it is small, so the user's own value is tried next.
        So it is where `tune` goes on from that value, as a sampler may need a multiple of some number.
        """
        start, too_small = first_size(self._options.init_val), None
        own = max(start, self.own or 0)
        for size in sorted({start, own}):
            try:
                found = data_limits(self._session, settings, stages, size, self._probe.flags, most)
            except Exception as error:
                if size == own or isinstance(error, OSError):
                    raise
                too_small = error
                continue
            if too_small is not None and found.counts_samples and self._options.mode != "efficient":
                raise too_small
            if any(self._session.ranks.gather(found.follows)):
                return found
        return None

    def _lowest(self, caps: list[Cap]) -> Cap:
        """The lowest of these caps on any rank, and of the user's own."""
        options = self._options
        doublings = min(options.max_trials - 1, options.max_val.bit_length())
        caps = [
            *caps,
            Cap(options.max_val, "max_val", "that is `max_val`, or `max_batch_size`"),
            Cap(options.init_val << doublings, "max_trials", f"max_trials={options.max_trials} allows no more"),
        ]
        return min((cap for each in self._session.ranks.gather(caps) for cap in each), key=lambda cap: cap.size)
