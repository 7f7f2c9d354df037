"""The shape of the run's schedule. These functions move the schedulers, so they are for a trial."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple, cast

from torch.optim import Optimizer, lr_scheduler

from snapshot.interface import Trainer
from snapshot.live.length import RunLength, length_of_run
from snapshot.live.rates import factors_of, nominal_rates, schedulers_of

_LOOK_AHEAD = 20_000  # steps of a schedule that are searched for its peak


class Shape(NamedTuple):
    peak: float  # as a multiple of the nominal rate
    decays: bool  # it ends below half of that


def run_schedules(trainer: Trainer) -> list[list[list[float]]]:
    """Step the schedulers through the run, and return the rate at each step, by optimizer and group."""
    configs = [each for each in trainer.lr_scheduler_configs if not each.reduce_on_plateau]
    by_step = any(each.interval == "step" for each in configs)
    length = _end(trainer, "step" if by_step else "epoch", length_of_run(trainer))
    epoch = -(-trainer.num_training_batches // trainer.accumulate_grad_batches) if by_step else 1
    courses = [[list[float]() for _ in optimizer.param_groups] for optimizer in trainer.optimizers]
    with suppress(Exception), warnings.catch_warnings():  # one may need a metric, or end before the run does
        warnings.simplefilter("ignore")
        for step in range(1, min(length, _LOOK_AHEAD) + 1):
            for optimizer, groups in zip(trainer.optimizers, courses, strict=True):
                for group, course in zip(optimizer.param_groups, groups, strict=True):
                    course.append(float(group.get("lr") or 0.0))
            for config in (each for each in configs if each.interval == "step" or step % epoch == 0):
                cast(Any, type(config.scheduler)).step(config.scheduler)  # the trial has muted its own
    return courses


def schedule_shapes(trainer: Trainer, length: RunLength) -> list[Shape]:
    """Return the shape of each optimizer's schedule: its peak, and whether it decays."""
    nominal = [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]
    unknown = [number for number, each in enumerate(trainer.optimizers) if not _is_known(trainer, each)]
    courses = run_schedules(trainer) if unknown else []
    shapes = [_known_shape(trainer, optimizer, length) for optimizer in trainer.optimizers]
    for number in unknown:
        if not nominal[number] or not nominal[number][0] > 0:
            continue
        course = courses[number][0]
        peak = max(course, default=0.0) / nominal[number][0]
        # One that is still rising, or is past its peak already, says nothing of a lower one.
        if peak > 1.05 or (0 < peak < 0.95 and course[-1] < max(course) and not trainer.global_step):
            shapes[number] = shapes[number]._replace(peak=peak)
    return shapes


def _is_known(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Whether an optimizer has at most one scheduler, and that is torch's. Several may multiply their rates."""
    own = [
        each.scheduler
        for each in trainer.lr_scheduler_configs
        if getattr(each.scheduler, "optimizer", None) is optimizer
    ]
    return len(own) < 2 and all(type(each).__module__ == lr_scheduler.__name__ for each in own)


def _end(trainer: Trainer, interval: str, length: RunLength) -> int:
    """The step or the epoch at which the run ends."""
    if interval == "step":
        return trainer.global_step + length.steps
    return trainer.current_epoch + max(1, round(min(length.steps / length.epoch or length.epochs, length.steps)))


def _known_shape(trainer: Trainer, optimizer: Optimizer, length: RunLength) -> Shape:
    """Read the shape off torch's schedulers. Only a `LambdaLR` can peak elsewhere than at the nominal rate."""
    peak, decays = 1.0, False
    intervals = {id(config.scheduler): config.interval for config in trainer.lr_scheduler_configs}
    usual = "epoch" if set(intervals.values()) == {"epoch"} else "step"
    for scheduler in schedulers_of(trainer, optimizer):
        interval = intervals.get(id(scheduler), usual)
        end = _end(trainer, interval, length)
        if isinstance(scheduler, lr_scheduler.LambdaLR):
            factors = factors_of(scheduler, range(min(end, _LOOK_AHEAD))) or [1.0]
            highest = max(factors)
            if id(scheduler) in intervals and factors[-1] < highest:
                peak = highest
            decays |= (factors_of(scheduler, [end - 1]) or factors)[-1] < highest / 2
        elif hasattr(scheduler, "_get_closed_form_lr"):
            scheduler.last_epoch = end
            decays |= float(scheduler._get_closed_form_lr()[0]) < float(scheduler.base_lrs[0]) / 2
        else:
            cycles = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, lr_scheduler.CosineAnnealingWarmRestarts)
            decays |= isinstance(scheduler, cycles)
    return Shape(peak, decays)
