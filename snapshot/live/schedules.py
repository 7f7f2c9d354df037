"""Keep live schedulers in step with a new parameter group, and with a new number of steps."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import lr_scheduler

from snapshot.adapter.pace import heed_pace, pace_of, set_pace
from snapshot.interface import Moment, Trainer, has_batches_left, warn
from snapshot.live.loaders import steps_left
from snapshot.live.rates import GROUP_RATES, SCHEDULER_RATES, factors_of, schedulers_of, set_rate
from snapshot.live.run_state import is_inside_epoch

USUAL_RATIO = 0.1  # Lightning's and Flash's, for an unfrozen group, where the head's rate is too small to tell by
_SHARED_LISTS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")
_SHARED_KEYS = ("base_momentum", "max_momentum")
LENGTHS = ("total_steps", "T_max", "total_iters")


def follow_new_groups(trainer: Trainer) -> None:
    """Give the schedulers entries for groups that were added later: the first group's, in proportion."""
    for optimizer in trainer.optimizers:
        head, *others = optimizer.param_groups or [{}]
        ratios = [1.0]
        for group in others:
            ratio = float(group["lr"] / head["lr"]) if head["lr"] else USUAL_RATIO
            ratios.append(ratio)
            for key in (*GROUP_RATES, *_SHARED_KEYS):
                if key in head and key not in group:
                    group[key] = head[key] * ratio if key in GROUP_RATES else head[key]
        for scheduler in schedulers_of(trainer, optimizer):
            _lengthen_lists(scheduler, ratios)


def _lengthen_lists(scheduler: object, ratios: list[float]) -> None:
    for name in (*SCHEDULER_RATES, *_SHARED_LISTS):
        entries = getattr(scheduler, name, None)
        if isinstance(entries, list) and 0 < len(entries) < len(ratios):
            added = [entries[0] * ratio if name in SCHEDULER_RATES else entries[0] for ratio in ratios[len(entries) :]]
            setattr(scheduler, name, entries + added)


def left_of_run(trainer: Trainer, moment: Moment) -> dict[str, float]:
    """How often the fit has yet to step a scheduler, by its interval."""
    has_stepped = is_inside_epoch(moment) and not has_batches_left(trainer)
    epochs = trainer.max_epochs if trainer.max_epochs not in (None, -1) else math.inf
    steps = trainer.max_steps if trainer.max_steps != -1 else math.inf
    return {
        "step": max(0, min(steps_left(trainer, moment), steps - trainer.global_step)),
        "epoch": max(0, epochs - trainer.current_epoch - has_stepped),
    }


def follow_new_end(trainer: Trainer, before: dict[str, float], after: dict[str, float]) -> None:
    """After a new size or accumulation, have each schedule go through the rest of its course in the steps now left."""
    for scheduler, old, new in _with_new_ends(trainer, before, after):
        if not _stretch(scheduler, old, new) and old and _goes_by_steps(scheduler):
            set_pace(scheduler, pace_of(scheduler) * old / new)


def follow_new_limits(trainer: Trainer, before: dict[str, float], after: dict[str, float]) -> None:
    """Stretch each schedule that was to end with the run to the new end, from the point that it has reached."""
    for scheduler, old, new in _with_new_ends(trainer, before, after):
        _stretch(scheduler, old, new)


def _with_new_ends(
    trainer: Trainer, before: dict[str, float], after: dict[str, float]
) -> Iterator[tuple[Any, float, float]]:
    for config in trainer.lr_scheduler_configs:
        old, new = before.get(config.interval, 0), after.get(config.interval, 0)
        if old != new and 0 < new < math.inf and old < math.inf:
            yield config.scheduler, old, new


def _goes_by_steps(scheduler: object) -> bool:
    return isinstance(scheduler, lr_scheduler.LRScheduler) and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def heed_loaded_paces(trainer: Trainer) -> None:
    """Have the schedulers of a checkpoint go on at the pace that a new size had given them."""
    for config in trainer.lr_scheduler_configs:
        heed_pace(config.scheduler)


def align_lambdas(trainer: Trainer, moment: Moment) -> None:
    """After a restart with another length, move each LambdaLR to its place in the function that it has now."""
    left = left_of_run(trainer, moment)
    for config in trainer.lr_scheduler_configs:
        scheduler, steps = config.scheduler, left[config.interval]
        if not isinstance(scheduler, lr_scheduler.LambdaLR) or not 0 < steps < math.inf:
            continue
        if config.interval == "step":
            set_pace(scheduler, 1.0)
            scheduler.last_epoch = max(0, int(trainer.estimated_stepping_batches - steps))
        _set_rates(scheduler, scheduler.get_lr)


def warn_of_spent_lambdas(trainer: Trainer, moment: Moment) -> None:
    """Warn of a LambdaLR whose function was written for a shorter run than this has become."""
    for config in trainer.lr_scheduler_configs:
        scheduler, steps = config.scheduler, left_of_run(trainer, moment).get(config.interval, 0)
        if isinstance(scheduler, lr_scheduler.LambdaLR) and steps < math.inf:
            ahead = range(max(1, scheduler.last_epoch), int(scheduler.last_epoch + steps * pace_of(scheduler)) - 1)
            if min(factors_of(scheduler, ahead), default=1) <= 0:
                warn(
                    "The schedule of this LambdaLR falls to 0 before the run's new end. Have its function take the "
                    "length from `trainer.estimated_stepping_batches`, in `configure_optimizers`."
                )


def _last_part(scheduler: Any) -> Any:
    return scheduler._schedulers[-1] if isinstance(scheduler, lr_scheduler.SequentialLR) else scheduler


def _stretch(whole: Any, before: float, after: float) -> bool:
    """Give a schedule that ends with the run its new length. Return whether it was one."""
    scheduler = _last_part(whole)
    name = next((name for name in LENGTHS if hasattr(scheduler, name)), None)
    if name is None:
        return False
    place = whole.last_epoch - (0 if scheduler is whole else whole._milestones[-1])  # negative during a warm-up
    old_length = getattr(scheduler, name)
    spare = old_length - place - before
    if spare not in (0, 1):
        return False
    if place > 0 and before:
        place = scheduler.last_epoch = round(place * after / before)
    length = max(1, int(place + after + spare))
    setattr(scheduler, name, length)
    for phase in getattr(scheduler, "_schedule_phases", ()):
        phase["end_step"] = (phase["end_step"] + 1) * length / old_length - 1
    if not before:  # it has reached its end, and goes back to where the longer run would be
        _set_rates(scheduler, getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr))
    return True


def _set_rates(scheduler: Any, formula: Callable[[], Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that `get_last_lr` is the way to ask
        scheduler._last_lr = list(formula())
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        set_rate(group, float(rate))
