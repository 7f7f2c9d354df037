"""The shape of the run's schedule. These functions move the schedulers, so they are for a trial."""

from typing import NamedTuple

from torch.optim import Optimizer, lr_scheduler

from snapshot.interface import Trainer
from snapshot.live.built import LOOK_AHEAD, end_of_run, run_schedules
from snapshot.live.length import RunLength
from snapshot.live.rates import factors_of, nominal_rates, schedulers_of


class Shape(NamedTuple):
    peak: float  # as a multiple of the nominal rate
    decays: bool  # it ends below half of that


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


def _known_shape(trainer: Trainer, optimizer: Optimizer, length: RunLength) -> Shape:
    """Read the shape off torch's schedulers. Only a `LambdaLR` can peak elsewhere than at the nominal rate."""
    peak, decays = 1.0, False
    intervals = {id(config.scheduler): config.interval for config in trainer.lr_scheduler_configs}
    usual = "epoch" if set(intervals.values()) == {"epoch"} else "step"
    for scheduler in schedulers_of(trainer, optimizer):
        interval = intervals.get(id(scheduler), usual)
        end = end_of_run(trainer, interval, length)
        if isinstance(scheduler, lr_scheduler.LambdaLR):
            factors = factors_of(scheduler, range(min(end, LOOK_AHEAD))) or [1.0]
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
