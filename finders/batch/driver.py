"""One batch-size search on one rank: look at the data, find each size, and gather the evidence."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs

from finders.batch.data_limits import DataLimits, data_limits, whole_data
from finders.batch.modes import MODES, Answer, Cap, Goal, so_far
from finders.batch.notes import batch_norm_notes, memory_notes
from finders.batch.options import SizeOptions, current_size, size_attributes
from finders.batch.planned_run import planned_run, run_length
from finders.batch.quality import QualitySearch
from finders.batch.result import BatchSizeResult
from finders.batch.run_length import MOST_PASSES, USUAL_EPOCHS, RunLength
from finders.batch.runner import Load, SizeRunner
from finders.batch.search import Prober, SizeTrial, first_size
from finders.common.errors import SearchError
from finders.common.request import STAGES_OF, Request
from finders.lr.options import RateOptions
from finders.trial.deadline import Deadline, OutOfTime
from finders.trial.memory import in_units, meter_for
from finders.trial.progress import Progress, progress_bar, telling_if_interrupted
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.adapter import data_ranks

SNAPSHOT_SHARE = 0.005  # of the room: a larger snapshot would show in the answer, so it goes to disk
STEPS_TO_TIME = 6  # the quickest of fewer steps is too noisy to tell 5% apart
GROWTH_TO_COME = 4  # for the estimate of the time left: the trials to come, as a multiple of the one at hand
FEW_STEPS = 50  # the jobs that need the fewest, such as a linear model, lose a few percent below this


def search_sizes(request: Request, options: SizeOptions, rates: RateOptions, deadline: Deadline) -> BatchSizeResult:
    trainer = request.trainer
    size, val_size = size_attributes(request, options)
    size_before = current_size(request, size)
    meter = meter_for(trainer.strategy.root_device, options.memory_limit, trainer.num_devices)
    most_in_memory = max(0.0, meter.room()) * SNAPSHOT_SHARE
    with Session(request, "scale_batch_size", options, most_in_memory) as session:
        is_timed = options.mode == "throughput" or (options.mode == "efficient" and session.seconds_left < math.inf)
        steps = max(options.steps_per_trial, STEPS_TO_TIME if is_timed else 0)
        driver = _Driver(session, SizeRunner(session, meter, size, val_size, steps), options, deadline, size_before)
        with (
            telling_if_interrupted(trainer, driver.best_so_far),
            progress_bar(trainer, "Finding the batch size", deadline) as progress,
        ):
            result = driver.run(rates, progress)
    meter.release()
    return result


class _Driver:
    def __init__(
        self, session: Session, runner: SizeRunner, options: SizeOptions, deadline: Deadline, size_before: Any
    ) -> None:
        self._session, self._runner, self._options, self._deadline = session, runner, options, deadline
        self._method, self._stages = session.request.method, STAGES_OF[session.request.method]
        self._per_rank = (options.effective_batch_size or 0) // data_ranks(session.trainer)
        self._size_before = size_before
        self._searches: list[tuple[Prober, Goal]] = []  # for training, and then for validation's own size

    def run(self, rates: RateOptions, progress: Progress) -> BatchSizeResult:
        self._progress = progress
        progress.begin("data", 1)
        progress.advance("looking for the largest samples", 0)
        found, val_name = self._data_limits(), self._options.val_batch_arg_name
        # With an effective batch size, the steps are the same at any size.
        has_steps = self._method == "fit" and not self._per_rank
        length = run_length(self._session, self._runner, found.samples) if has_steps else None
        answer = self._main_size(found, self._stages[:1] if val_name else self._stages, length, rates)
        prober, goal = self._searches[0]
        limiting = min(prober.trials, key=lambda trial: (trial.fits, -trial.size if trial.fits else trial.size))
        answer = self._without_a_last_batch_of_one(answer, found)
        accumulation = self._per_rank // answer.size or None
        val_answer = self._val_size(found, answer.size) if val_name else None
        notes = [f"Validation batch size {val_answer.size}. {val_answer.reason}"] if val_answer else []
        notes += memory_notes(self._session, self._runner, prober, answer, self._options.mode)
        if self._runner.trains_batch_norm:
            notes += batch_norm_notes(self._size_before, answer.size, accumulation, found.last_batches(answer.size))
        if length is not None and goal.quality is not None and not length.has_end:
            notes.append(f"The run has no set end, and was taken to be at least {USUAL_EPOCHS} epochs long.")
        scans = [scan for stage in self._stages for scan in found.scans[stage]]
        totals = [scan.total for scan in scans if scan.total is not None]
        has_ranks = self._session.trainer.world_size > 1
        steps = length.steps(answer.size, _speed(prober, answer.size)) if length and length.has_end else None
        return BatchSizeResult(
            answer.size,
            answer.reason,
            mode=self._options.mode,
            method=self._method,
            trials=(
                *(
                    attrs.evolve(each, samples_per_second=answer.speeds.get(each.size, each.samples_per_second))
                    for each in prober.trials
                ),
                *(trial for other, _ in self._searches[1:] for trial in other.trials),
            ),
            val_batch_size=val_answer.size if val_answer else None,
            accumulate_grad_batches=accumulation,
            samples_seen=sum(scan.seen for scan in scans),
            samples_total=sum(totals) if len(totals) == len(scans) else None,
            limiting_rank=limiting.rank if has_ranks and answer.limited_by == "memory" else None,
            notes=tuple(notes),
            limited_by=answer.limited_by,
            cut_short="time" in (answer.limited_by, val_answer and val_answer.limited_by),
            planned_steps=None if steps is None else math.ceil(round(steps, 6)),
            quality_trials=goal.quality.trials if goal.quality else (),
            learning_rate=goal.quality.rate_at(answer.size) if goal.quality else None,
            starves_the_run=bool(length and steps and steps < min(FEW_STEPS, length.steps(goal.start) / 2)),
        )

    def best_so_far(self) -> str | None:
        answer = so_far(*self._searches[0]) if self._searches else None
        return f"Batch size {answer.size}. {answer.reason}" if answer and answer.size else None

    def _data_limits(self) -> DataLimits:
        session, runner, options = self._session, self._runner, self._options
        start, stages = first_size(options.init_val), self._stages

        def limits_of(stages: tuple[str, ...], load: Callable[[int], Load]) -> DataLimits | None:
            found = data_limits(
                lambda size: runner.trial_at(load(size)),
                stages,
                start,
                runner.flags,
                session.is_one_shot,
                self._deadline,
            )
            return found if any(session.ranks.gather(found.follows[stages[0]])) else None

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

    def _main_size(
        self, found: DataLimits, stages: tuple[str, ...], length: RunLength | None, rates: RateOptions
    ) -> Answer:
        goal = self._goal([cap for stage in stages for cap in found.caps[stage]], self._per_rank or None)
        prober = self._prober(lambda size: Load(size, stages, None, -(-self._per_rank // size) or None), self._method)
        if length is not None and self._options.mode == "efficient":

            def speed(size: int) -> float | None:
                with suppress(OutOfTime):
                    prober.largest(goal.up_to(size), goal.start)
                return _speed(prober, size)

            planned = planned_run(self._session, self._runner, length, speed, rates, self._deadline, self._progress)
            quality = QualitySearch(planned, lambda samples: self._progress.begin("quality", samples))
            current = self._size_before if isinstance(self._size_before, int) else None
            goal = attrs.evolve(goal, quality=quality, current=current)
            most = max(length.largest_without_repeating, current or 0, goal.start)
            if most < goal.cap.size:
                why = f"in the run's fixed steps, a larger one would go through the data set over {MOST_PASSES} times"
                goal = attrs.evolve(goal, cap=Cap(goal.up_to(most)[-1], "data", why))
        return self._answer(prober, goal)

    def _without_a_last_batch_of_one(self, answer: Answer, found: DataLimits) -> Answer:
        """BatchNorm refuses one sample, unless that has more dimensions to average over. A trial tells which."""
        is_at_risk = self._runner.trains_batch_norm and answer.size > 1 and 1 in found.last_batches(answer.size)
        if not any(self._session.ranks.gather(is_at_risk)) or self._run(Load(1, self._stages[:1]), "fit") is not None:
            return answer
        sizes = (size for size in range(answer.size - 1, 1, -1) if self._per_rank % size == 0)
        size = min(self._session.ranks.gather(next((size for size in sizes if 1 not in found.last_batches(size)), 0)))
        why = f"It is the next below {answer.size}, which would end an epoch on one sample, and BatchNorm refuses that."
        return attrs.evolve(answer, size=size, reason=why) if size else answer

    def _run(self, load: Load, label: str) -> SizeTrial | None:
        """None if the size is 1, and the model cannot train on that."""
        try:
            return self._runner.run(load, label)
        except (ValueError, SearchError) as error:
            if load.size == 1 and "more than 1 value per channel" in str(error):
                return None
            raise

    def _val_size(self, found: DataLimits, train_size: int) -> Answer:
        """Validation runs beside the optimizer's state, but after the activations of training are gone."""
        lengths = [whole_data(scan.total) for scan in found.scans["val"] if scan.total]
        goal = self._goal(found.caps["val"] + sorted(lengths)[-1:], None)
        small, accumulation = min(train_size, goal.start), self._per_rank // train_size or None
        return self._answer(self._prober(lambda size: Load(small, self._stages, size, accumulation), "val"), goal)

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
            if any(each.fits for each in prober.trials) and self._deadline.has_passed(self._session.ranks):
                raise OutOfTime
            work = size * self._options.steps_per_trial
            with self._progress.aside(
                "speed" if self._options.mode == "throughput" else "memory", GROWTH_TO_COME * work
            ):
                self._progress.advance(f"size {size}", 0)
                trial = self._run(load(size), label)
                self._progress.advance(f"size {size}", work)
            if trial is None and not prober.trials:
                raise UsageError("The search may try no size but 1, which BatchNorm refuses. Allow larger ones.")
            if trial is None:
                raise _nothing_fits(prober.trials[-1], self._session.trainer.world_size)
            return trial

        prober = Prober(try_size)
        return prober

    def _answer(self, prober: Prober, goal: Goal) -> Answer:
        self._searches.append((prober, goal))
        try:
            answer = MODES[self._options.mode](prober, goal)
        except OutOfTime:
            deadline, self._deadline = self._deadline, Deadline()
            if goal.current:  # the user's own size is worth a trial or two more, rather than a needlessly small one
                prober.largest(goal.up_to(goal.current), goal.start)
            self._deadline, answer = deadline, so_far(prober, goal)
        if not answer.size:
            raise self._runner.doubtful_error or _nothing_fits(prober.trials[-1], self._session.trainer.world_size)
        return answer


def _speed(prober: Prober, size: int) -> float | None:
    """That of the nearest size that has run."""
    timed = [trial for trial in prober.trials if trial.samples_per_second]
    return min(timed, key=lambda trial: abs(trial.size - size)).samples_per_second if timed else None


def _nothing_fits(last: SizeTrial, ranks: int) -> SearchError:
    over = f"it takes {in_units(last.peak or 0)} in all, and the budget is {in_units(last.budget or 0)}"
    where = f", on rank {last.rank}" if ranks > 1 else ""
    return SearchError(
        f"Not even a batch of {last.size} fits in memory for {last.stage}{where} ({last.failure or over}). Use a "
        "smaller model, shorter samples or a lower precision, or allow more memory."
    )
