"""One batch-size search on one rank: survey the data, find each size, and gather the evidence."""

from collections.abc import Callable
from typing import Any

import attrs

from finders.batch.modes import MODES, Answer, Goal
from finders.batch.options import SizeOptions, current_size, size_attributes
from finders.batch.result import BatchSizeResult
from finders.batch.runner import Load, SizeRunner
from finders.batch.search import Prober, SizeTrial
from finders.batch.survey import Survey, survey
from finders.errors import SearchError
from finders.memory import in_units, meter_for
from finders.progress import Advance, progress_bar
from finders.request import STAGES_OF, Request
from finders.trial.session import Session
from snapshot import UsageError

SNAPSHOT_SHARE = 0.005  # of the room: a larger snapshot would show in the answer, so it goes to disk
STEPS_TO_TIME = 6  # the quickest of fewer steps is too noisy to tell 5% apart


def search_sizes(request: Request, options: SizeOptions) -> BatchSizeResult:
    trainer = request.job.trainer
    size, val_size = size_attributes(request, options)
    size_before = current_size(request, size)
    meter = meter_for(trainer.strategy.root_device, options.memory_limit, trainer.num_devices)
    steps = max(options.steps_per_trial, STEPS_TO_TIME if options.mode == "throughput" else 0)
    most_in_memory = max(0.0, meter.room()) * SNAPSHOT_SHARE
    with (
        Session(request, "scale_batch_size", options.ckpt_path, options.snapshot_url, most_in_memory) as session,
        progress_bar(trainer, "Finding the batch size", None, "trials") as advance,
    ):
        result = _Sizing(session, SizeRunner(session, meter, size, val_size, steps), options, advance).run(size_before)
    meter.release()
    return result


class _Sizing:
    def __init__(self, session: Session, runner: SizeRunner, options: SizeOptions, advance: Advance) -> None:
        self._session, self._runner, self._options, self._advance = session, runner, options, advance
        self._method, self._stages = session.request.method, STAGES_OF[session.request.method]
        self._per_rank = (options.effective_batch_size or 0) // session.trainer.world_size
        self._trials: list[SizeTrial] = []

    def run(self, size_before: Any) -> BatchSizeResult:
        found, val_name = self._survey(), self._options.val_batch_arg_name
        answer = self._main_size(found, self._stages[:1] if val_name else self._stages)
        limiting = min(self._trials, key=lambda trial: (trial.fits, -trial.size if trial.fits else trial.size))
        answer = self._without_a_last_batch_of_one(answer, found)
        accumulation = self._per_rank // answer.size or None
        val_answer = self._val_size(found, answer.size) if val_name else None
        notes = [f"Validation batch size {val_answer.size}. {val_answer.reason}"] if val_answer else []
        if self._runner.trains_batch_norm:
            notes += _batch_norm_notes(size_before, answer.size, accumulation, found.last_batches(answer.size))
        scans = [scan for stage in self._stages for scan in found.scans[stage]]
        totals = [scan.total for scan in scans if scan.total is not None]
        has_ranks = self._session.trainer.world_size > 1
        return BatchSizeResult(
            answer.size,
            answer.reason,
            mode=self._options.mode,
            method=self._method,
            trials=tuple(self._trials),
            val_batch_size=val_answer.size if val_answer else None,
            accumulate_grad_batches=accumulation,
            samples_seen=sum(scan.seen for scan in scans),
            samples_total=sum(totals) if len(totals) == len(scans) else None,
            limiting_rank=limiting.rank if has_ranks and answer.is_limited_by_memory else None,
            notes=tuple(notes),
        )

    def _survey(self) -> Survey:
        session, runner, options = self._session, self._runner, self._options
        start, stages = Goal(options.init_val, 1, "").start, self._stages

        def surveyed(stages: tuple[str, ...], load: Callable[[int], Load]) -> Survey | None:
            try:
                found = survey(
                    lambda size: runner.trial_at(load(size)), stages, start, runner.flags, session.is_one_shot
                )
            except Exception as error:
                session.fail_together(error)
                raise
            return found if any(session.ranks.gather(found.follows[stages[0]])) else None

        # If the loaders do not follow the attribute, `setup` may be building them, and then it must run in each trial.
        for runner.sets_up_again in (False, True) if session.request.moment.is_ahead("prepare_data") else (False,):
            stage, argument = stages[0], "batch_arg_name"
            found = surveyed(stages[:1] if options.val_batch_arg_name else stages, lambda size: Load(size, stages))
            if found is not None and options.val_batch_arg_name:
                stage, argument = "val", "val_batch_arg_name"
                val = surveyed(("val",), lambda size: Load(start, stages, size))
                found = val and attrs.evolve(found, scans=found.scans | val.scans, caps=found.caps | val.caps)
            if found is not None:
                runner.scans = found.scans
                return found
        raise UsageError(
            f"The {stage} loader is the same whatever `{getattr(options, argument)}` is. Build it from that attribute "
            f"in the `*_dataloader` hook, or name the attribute that it is built from with `{argument}=`."
        )

    def _main_size(self, found: Survey, stages: tuple[str, ...]) -> Answer:
        goal = self._goal([cap for stage in stages for cap in found.caps[stage]], self._per_rank or None)
        return self._answer(
            goal, lambda size: Load(size, stages, None, -(-self._per_rank // size) or None), self._method
        )

    def _without_a_last_batch_of_one(self, answer: Answer, found: Survey) -> Answer:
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

    def _val_size(self, found: Survey, train_size: int) -> Answer:
        """Validation runs beside the optimizer's state, but after the activations of training are gone."""
        lengths = [(scan.total, "that is the length of the data") for scan in found.scans["val"] if scan.total]
        goal = self._goal(found.caps["val"] + sorted(lengths)[-1:], None)
        small, accumulation = min(train_size, goal.start), self._per_rank // train_size or None
        return self._answer(goal, lambda size: Load(small, self._stages, size, accumulation), "val")

    def _goal(self, caps: list[tuple[int, str]], divides: int | None) -> Goal:
        options = self._options
        doublings = min(options.max_trials - 1, options.max_val.bit_length())
        caps = [
            *caps,
            *([(divides, "that is the effective batch size")] if divides else []),
            (options.max_val, "that is `max_val`"),
            (options.init_val << doublings, f"max_trials={options.max_trials} allows no more"),
        ]
        cap, reason = min((cap for each in self._session.ranks.gather(caps) for cap in each), key=lambda cap: cap[0])
        return Goal(options.init_val, cap, reason, options.margin, divides)

    def _answer(self, goal: Goal, load: Callable[[int], Load], label: str) -> Answer:
        def try_size(size: int) -> SizeTrial:
            if (trial := self._run(load(size), label)) is None:
                if not self._trials:
                    raise UsageError("The search may try no size but 1, which BatchNorm refuses. Allow larger ones.")
                raise _nothing_fits(self._trials[-1], self._session.trainer.world_size)
            self._trials.append(trial)
            self._advance(f"{size} {'fits' if trial.fits else 'does not fit'}")
            return trial

        answer = MODES[self._options.mode](Prober(try_size), goal)
        if not answer.size:
            raise self._runner.doubtful_error or _nothing_fits(self._trials[-1], self._session.trainer.world_size)
        return answer


def _nothing_fits(last: SizeTrial, ranks: int) -> SearchError:
    over = f"it takes {in_units(last.peak or 0)} in all, and the budget is {in_units(last.budget or 0)}"
    where = f", on rank {last.rank}" if ranks > 1 else ""
    return SearchError(
        f"Not even a batch of {last.size} fits in memory for {last.stage}{where} ({last.failure or over}). Use a "
        "smaller model, shorter samples or a lower precision, or allow more memory."
    )


def _batch_norm_notes(before: Any, size: int, accumulation: int | None, last_batches: list[int]) -> list[str]:
    notes = []
    if accumulation is not None and accumulation > 1:
        notes = [f"BatchNorm will see {size} samples at a time, not the effective batch (ghost batch normalisation)."]
    elif before not in (None, size):
        notes = [f"BatchNorm will see {size} samples at a time instead of {before}."]
    if 1 in last_batches:
        notes.append("An epoch will end on a batch of one sample, which BatchNorm may refuse: use `drop_last=True`.")
    return notes
