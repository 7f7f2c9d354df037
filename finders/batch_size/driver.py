"""One batch-size search on one rank: look at the data, find each size, and gather the evidence."""

import math
from collections.abc import Callable

import attrs

from finders.batch_size.data_limits import DataLimits, data_limits, whole_data
from finders.batch_size.efficient import FEW_STEPS
from finders.batch_size.joint import JointSearch
from finders.batch_size.miniatures import Miniatures
from finders.batch_size.modes import MODES, Answer, Cap, Goal, so_far
from finders.batch_size.options import SizeOptions, current_size, size_attributes
from finders.batch_size.reasons import batch_norm_notes, memory_notes
from finders.batch_size.result import BatchSizeResult
from finders.batch_size.runner import Load, SizeRunner
from finders.batch_size.search import Prober, SizeTrial, first_size
from finders.common.errors import SearchError
from finders.common.finder import Call
from finders.trial.driver import Driven
from finders.trial.memory import in_units, meter_for
from finders.trial.session import Session
from finders.trial.stopping import OutOfTime
from snapshot import UsageError
from snapshot.interface import data_ranks
from snapshot.live.request import STAGES_OF, Request

SNAPSHOT_SHARE = 0.005  # of the room: a larger snapshot would show in the answer, so it goes to disk
STEPS_TO_TIME = 6  # the quickest of fewer steps is too noisy to tell 5% apart
GROWTH_TO_COME = 4  # for the estimate of the time left: the trials to come, as a multiple of the one at hand
USUAL_SIZE = 32  # to start from, where the attribute holds no size


class SizeDriver(Driven[BatchSizeResult]):
    finder, title = "scale_batch_size", "Finding the batch size"
    like_a_fit = False

    def __init__(self, request: Request, options: SizeOptions, call: Call) -> None:
        trainer = request.trainer
        self._options, self._call = options, call
        self._method, self._stages = request.method, STAGES_OF[request.method]
        self._attributes = size_attributes(request, options)
        size = current_size(request, self._attributes[0])
        self._size_before = size if isinstance(size, int) and size > 0 else None
        self._meter = meter_for(trainer.strategy.root_device, options.memory_limit, trainer.num_devices)
        self.most_in_memory = max(0.0, self._meter.room()) * SNAPSHOT_SHARE
        self._searches: list[tuple[Prober, Goal]] = []  # for training, and then for validation's own size
        self._joint: JointSearch | None = None

    def run(self, session: Session) -> BatchSizeResult:
        options = self._options
        steps = options.steps_per_trial
        if options.mode == "throughput":
            steps = max(steps, STEPS_TO_TIME)
        self._session = session
        self._runner = SizeRunner(session, self._meter, *self._attributes, steps)
        self._per_rank = (options.effective_batch_size or 0) // data_ranks(session.trainer)
        session.progress.begin("data", 1)
        session.progress.advance("looking for the largest samples", 0)
        found = self._data_limits()
        if options.val_batch_arg_name:
            result = self._result(self._main_size(found, self._stages[:1]), found)
            result = self._with_val_size(result, found)
        else:
            result = self._result(self._main_size(found, self._stages), found)
        has_compared_runs = self._joint is not None and self._joint.search is not None
        if self._method == "fit" and not self._per_rank and not has_compared_runs:
            result = self._with_steps(result, found)
        return result if self._joint is None else self._joint.added_to(result)

    def _result(self, answer: Answer, found: DataLimits) -> BatchSizeResult:
        prober, _ = self._searches[0]
        accumulation = self._per_rank // answer.size or None
        notes = memory_notes(self._session, self._runner, prober, answer, self._options.mode)
        if accumulation not in (None, 1):
            notes.append(f"The loss still sees {answer.size} at a time, so a contrastive one gets no more negatives.")
        if self._runner.trains_batch_norm:
            notes += batch_norm_notes(self._size_before, answer.size, accumulation, found)
        trials = [
            attrs.evolve(each, samples_per_second=answer.speeds.get(each.size, each.samples_per_second))
            for each in prober.trials
        ]
        scans = [scan for stage in self._stages for scan in found.scans[stage]]
        totals = [scan.total for scan in scans if scan.total is not None]
        is_one_ranks_limit = self._session.trainer.world_size > 1 and answer.limited_by == "memory"
        return BatchSizeResult(
            answer.size,
            answer.reason,
            mode=self._options.mode,
            method=self._method,
            trials=tuple(trials),
            accumulate_grad_batches=accumulation,
            samples_seen=sum(scan.seen for scan in scans),
            samples_total=sum(totals) if len(totals) == len(scans) else None,
            limiting_rank=prober.at_the_limit().rank if is_one_ranks_limit else None,
            notes=tuple(notes),
            limited_by=answer.limited_by,
            cut_short=answer.limited_by == "time",
        )

    def best_so_far(self) -> str | None:
        if self._joint is not None:
            return self._joint.best_so_far()
        answer = so_far(*self._searches[0]) if self._searches else None
        return f"Batch size {answer.size}. {answer.reason}" if answer and answer.size else None

    def after_restore(self) -> None:
        self._meter.release()

    def _with_steps(self, result: BatchSizeResult, found: DataLimits) -> BatchSizeResult:
        """Add the number of steps that the run has at this size to the result, and whether that is too few.

        Only training can tell when EarlyStopping ends a run, so there the cap is given only if it is near.
        """
        session, size = self._session, result.suggestion()
        with session.tolerating(lambda error: False), self._runner.trial_as_planned(size) as trial:
            trial.start_fit()
            length = session.run_length(trial)
            if length.epoch == math.inf and found.samples < math.inf:
                batches = math.ceil(found.samples / size)
                length = attrs.evolve(length, epoch=math.ceil(batches / trial.trainer.accumulate_grad_batches))
        starves = length.cap < min(FEW_STEPS, length.most_steps / 2) and size > 2 * first_size(self._options.init_val)
        is_known = length.cap < math.inf and (starves or length.steps == length.cap)
        return attrs.evolve(result, planned_steps=int(length.cap) if is_known else None, starves_the_run=starves)

    def _data_limits(self) -> DataLimits:
        session, runner, options = self._session, self._runner, self._options
        start, stages = first_size(options.init_val), self._stages

        def limits_of(stages: tuple[str, ...], load: Callable[[int], Load]) -> DataLimits | None:
            """Return the data's limits, or None if the loaders do not follow the size.

            A budget of nodes or tokens may mean nothing while it is small, so the user's own value is tried next.
            """
            own = max(start, self._size_before or 0)
            errors: list[Exception] = []

            def may_be_too_small(error: Exception) -> bool:
                errors.append(error)
                return size < own

            for size in sorted({start, own}):
                with session.tolerating(may_be_too_small) as attempt:
                    found = data_limits(lambda each: runner.trial_at(load(each)), stages, size, runner.flags, session)
                if attempt.has_failed:
                    continue
                session.ranks.fail_together(errors[0] if errors and found.counts_samples else None)
                if any(session.ranks.gather(found.follows[stages[0]])):
                    return found
            return None

        for _ in session.ways_to_build_loaders():
            stage, argument = stages[0], "batch_arg_name"
            found = limits_of(stages[:1] if options.val_batch_arg_name else stages, lambda size: Load(size, stages))
            if found is not None and options.val_batch_arg_name:
                stage, argument = "val", "val_batch_arg_name"
                val = limits_of(("val",), lambda size: Load(start, stages, size))
                found = val and attrs.evolve(found, scans=found.scans | val.scans, caps=found.caps | val.caps)
            if found is not None:
                runner.scans = found.scans
                return found
        raise UsageError(
            f"The {stage} loader is the same whatever `{getattr(options, argument)}` is. Build it from that attribute "
            f"in the `*_dataloader` hook, or name the attribute that it is built from with `{argument}=`. A batch "
            "sampler that plans its batches must be built there too."
        )

    def _main_size(self, found: DataLimits, stages: tuple[str, ...]) -> Answer:
        goal = self._goal([cap for stage in stages for cap in found.caps[stage]], self._per_rank or None)
        goal = attrs.evolve(goal, start=found.start)
        prober = self._prober(lambda size: Load(size, stages, None, -(-self._per_rank // size) or None), self._method)
        if self._method == "fit" and self._options.has_a_budget:  # the efficient mode
            return self._efficient_size(found, prober, goal)
        return self._without_a_last_batch_of_one(self._answer(prober, goal, self._size_before), found)

    def _efficient_size(self, found: DataLimits, prober: Prober, goal: Goal) -> Answer:
        def usable(size: int) -> int:
            return self._without_a_last_batch_of_one(Answer(size, ""), found).size

        def next_size(size: int, factor: float) -> int | None:
            sizes = [each for each in goal.sizes() if 1 < each <= max(2, size * factor)]
            other = usable(sizes[-1]) if sizes else size
            return other if other != size and (other > size) == (factor > 1) else None

        def fits(size: int) -> bool:
            return prober.largest(goal.up_to(size), goal.start).fits == size

        self._searches.append((prober, goal))
        with self._session.beyond_the_deadline():
            first = prober.largest(goal.up_to(self._size_before or USUAL_SIZE), goal.start).fits
        if not first:
            raise self._runner.doubtful_error or _nothing_fits(prober.trials[-1], self._session.trainer.world_size)
        speed = prober.run(first).samples_per_second or math.inf
        is_own = first == self._size_before
        first = first if is_own else usable(first)
        miniatures = Miniatures(self._session, self._attributes[0], first, self._call, next_size, fits)
        self._joint = joint = JointSearch(self._session, miniatures, is_own, self._call)
        joint.run(speed)
        size, limit = (first, None) if joint.search is None else (joint.search.size, joint.search.limit)
        if joint.cut_short:
            return Answer(size, joint.size_reason(), "time")
        if limit != "quality" and size >= goal.cap.size:
            return Answer(size, f"{joint.size_reason()} No more was tried: {goal.cap.reason}.", goal.cap.limit)
        if limit == "memory" or (limit != "quality" and size < (self._size_before or 0)):
            return Answer(size, f"{joint.size_reason()} A larger one does not fit in memory.", "memory")
        return Answer(size, joint.size_reason(), limit if limit == "quality" else None)

    def _without_a_last_batch_of_one(self, answer: Answer, found: DataLimits) -> Answer:
        """Lower the size if an epoch would end on one sample and BatchNorm refuses that, which only a trial tells."""
        is_at_risk = self._runner.trains_batch_norm and answer.size > 1 and 1 in found.last_batches(answer.size)
        if not any(self._session.ranks.gather(is_at_risk)) or self._run(Load(1, self._stages[:1]), "fit") is not None:
            return answer
        sizes = (size for size in range(answer.size - 1, 1, -1) if self._per_rank % size == 0)
        safe_here = next((size for size in sizes if 1 not in found.last_batches(size)), 0)
        size = min(self._session.ranks.gather(safe_here))
        why = f"It is the next below {answer.size}, which would end an epoch on one sample, and BatchNorm refuses that."
        return attrs.evolve(answer, size=size, reason=why) if size else answer

    def _run(self, load: Load, label: str) -> SizeTrial | None:
        """Run one trial. Return None if the size is 1, and BatchNorm cannot train on that."""
        try:
            return self._runner.run(load, label)
        except (ValueError, SearchError) as error:
            if load.size == 1 and "more than 1 value per channel" in str(error):
                return None
            raise

    def _with_val_size(self, result: BatchSizeResult, found: DataLimits) -> BatchSizeResult:
        """Find and add validation's own size. It runs beside the optimizer's state, but no training activations."""
        lengths = [whole_data(scan.total) for scan in found.scans["val"] if scan.total]
        goal = self._goal(found.caps["val"] + sorted(lengths)[-1:], None)
        small = min(result.suggestion(), goal.start)
        prober = self._prober(lambda size: Load(small, self._stages, size, result.accumulate_grad_batches), "val")
        answer = self._answer(prober, goal)
        return attrs.evolve(
            result,
            val_batch_size=answer.size,
            trials=(*result.trials, *prober.trials),
            notes=(f"Validation batch size {answer.size}. {answer.reason}", *result.notes),
            cut_short=result.cut_short or answer.limited_by == "time",
        )

    def _goal(self, caps: list[Cap], divides: int | None) -> Goal:
        options = self._options
        doublings = min(options.max_trials - 1, options.max_val.bit_length())
        caps = [
            *caps,
            *([Cap(divides, "effective_batch_size", "that is the effective batch size")] if divides else []),
            Cap(options.max_val, "max_val", "that is `max_val`"),
            Cap(options.init_val << doublings, "max_trials", f"max_trials={options.max_trials} allows no more"),
        ]
        cap = min((cap for each in self._session.ranks.gather(caps) for cap in each), key=lambda cap: cap.size)
        return Goal(options.init_val, cap, options.margin, divides)

    def _prober(self, load: Callable[[int], Load], label: str) -> Prober:
        def try_size(size: int) -> SizeTrial:
            # An answer has always run, so the time ends no search before a size has fitted.
            if any(each.fits for each in prober.trials):
                self._session.check_time()
            work = size * self._options.steps_per_trial
            with self._session.progress.aside(
                "speed" if self._options.mode == "throughput" else "memory", GROWTH_TO_COME * work
            ):
                self._session.progress.advance(f"size {size}", 0)
                trial = self._run(load(size), label)
                self._session.progress.advance(f"size {size}", work)
            if trial is None and not prober.trials:
                raise UsageError("The search may try no size but 1, which BatchNorm refuses. Allow larger ones.")
            if trial is None:
                raise _nothing_fits(prober.trials[-1], self._session.trainer.world_size)
            return trial

        prober = Prober(try_size)
        return prober

    def _answer(self, prober: Prober, goal: Goal, current: int | None = None) -> Answer:
        self._searches.append((prober, goal))
        try:
            answer = MODES[self._options.mode](prober, goal)
        except OutOfTime:
            if current is not None and so_far(prober, goal).size < current:
                with self._session.beyond_the_deadline():  # rather than lower a size that works
                    prober.largest(goal.up_to(current), goal.start)
            answer = so_far(prober, goal)
        if not answer.size:
            raise self._runner.doubtful_error or _nothing_fits(prober.trials[-1], self._session.trainer.world_size)
        return answer


def _nothing_fits(last: SizeTrial, ranks: int) -> SearchError:
    over = f"it takes {in_units(last.peak or 0)} in all, and the budget is {in_units(last.budget or 0)}"
    where = f", on rank {last.rank}" if ranks > 1 else ""
    return SearchError(
        f"Not even a batch of {last.size} fits in memory for {last.stage}{where} ({last.failure or over}). Use a "
        "smaller model, shorter samples or a lower precision, or allow more memory."
    )
