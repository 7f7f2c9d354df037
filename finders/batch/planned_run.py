"""The planned run as the efficient mode needs it: its length at each size, and a way to train at one."""

import functools
import math
from collections.abc import Callable, Sequence

from finders.batch.miniatures import PlannedRun
from finders.batch.run_length import RunLength
from finders.batch.runner import Load, SizeRunner
from finders.lr.evidence import Plan, Run, Stop
from finders.lr.options import RateOptions, rate_attribute
from finders.lr.runner import RateRunner
from finders.trial.deadline import Deadline
from finders.trial.progress import Progress, rate_on_trial
from finders.trial.session import Session
from snapshot.adapter import data_ranks

Speed = Callable[[int], float | None]  # samples a second at a size


def run_length(session: Session, runner: SizeRunner, samples: float) -> RunLength:
    """The same on every rank."""
    trainer, flags = session.trainer, runner.flags
    if session.is_resumed:  # the checkpoint says how much of the run is over
        with runner.trial_at(Load(2, ("train",))) as trial:
            trial.start_fit()

    def left(limit: int, done: int) -> int:
        """A run that is over is taken to be followed by one as long."""
        return limit - done if done < limit else limit

    length = RunLength(
        samples,
        left(flags["max_epochs"], trainer.current_epoch) if session.has_epoch_limit else math.inf,
        left(flags["max_steps"], trainer.global_step) if flags["max_steps"] > 0 else math.inf,
        session.seconds_left,
        flags["limit_train_batches"],
        flags["accumulate_grad_batches"],
    )
    return min(session.ranks.gather(length), key=lambda each: (each.samples, each.seconds))


def planned_run(
    session: Session,
    runner: SizeRunner,
    length: RunLength,
    speed: Speed,
    rates: RateOptions,
    deadline: Deadline,
    progress: Progress,
) -> PlannedRun:
    attribute = rate_attribute(session.request, rates.attr_name)
    size_at_hand = 0

    def speed_if_timed(size: int) -> float | None:
        return speed(size) if length.seconds < math.inf else None

    def steps(size: int) -> float:
        return length.steps(size, speed_if_timed(size))

    @functools.cache
    def rate_runner() -> RateRunner:
        return RateRunner(
            session, attribute, rates, deadline, lambda adapt: runner.trial_at(Load(size_at_hand, ("train",)), adapt)
        )

    def at(size: int) -> RateRunner:
        nonlocal size_at_hand
        if size != size_at_hand and size_at_hand:
            rate_runner().forget_batches()
        size_at_hand = size
        rate_runner().on_step = lambda rate: progress.advance(f"size {size}, {rate_on_trial(rate)}", size)
        return rate_runner()

    def train(size: int, rates: Sequence[float], stop: Stop) -> Run:
        return at(size).train(rates, stop)

    def plan(size: int) -> Plan:
        return at(size).plan(max(1, round(steps(size))))

    batches = length.accumulation * data_ranks(session.trainer)
    return PlannedRun(train, steps, plan, lambda size: length.is_fixed(size, speed_if_timed(size)), batches)
