"""Keep live schedulers in step with a new parameter group, and with a new number of steps."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler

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
    """Stretch each schedule that was to end with the run to the new end, from the point that it has reached."""
    for config in trainer.lr_scheduler_configs:
        old, new = before.get(config.interval, 0), after.get(config.interval, 0)
        if old != new and 0 < new < math.inf and old < math.inf:
            _stretch(config.scheduler, old, new)


def warn_of_fixed_schedules(trainer: Trainer, before: float, after: float) -> None:
    """Warn of a LambdaLR, which cannot be stretched, when a new batch size changes the steps that are left."""
    if before == after or not 0 < before < math.inf:
        return
    for config in trainer.lr_scheduler_configs:
        if config.interval == "step" and isinstance(_last_part(config.scheduler), lr_scheduler.LambdaLR):
            warn(
                f"The new batch size leaves {after:.0f} optimizer steps instead of {before:.0f}, and this LambdaLR "
                "cannot be stretched to match. If it was sized for the run, pass `effective_batch_size=`, which "
                "keeps the number of steps."
            )


def align_lambdas(trainer: Trainer, moment: Moment) -> None:
    """After a restart with another length, move each LambdaLR to its place in the function that it has now."""
    left = left_of_run(trainer, moment)
    for config in trainer.lr_scheduler_configs:
        scheduler, steps = config.scheduler, left[config.interval]
        if not isinstance(scheduler, lr_scheduler.LambdaLR) or not 0 < steps < math.inf:
            continue
        if config.interval == "step":
            scheduler.last_epoch = max(0, int(trainer.estimated_stepping_batches - steps))
        _set_rates(scheduler, scheduler.get_lr)
        ahead = range(max(1, scheduler.last_epoch), int(scheduler.last_epoch + steps) - 1)
        if min(factors_of(scheduler, ahead), default=1) <= 0:
            warn(
                "The schedule of this LambdaLR falls to 0 before the run's new end. Have its function take the length "
                "from `trainer.estimated_stepping_batches`, in `configure_optimizers`."
            )


def _last_part(scheduler: Any) -> Any:
    return scheduler._schedulers[-1] if isinstance(scheduler, lr_scheduler.SequentialLR) else scheduler


def _stretch(whole: Any, before: float, after: float) -> None:
    scheduler = _last_part(whole)
    name = next((name for name in LENGTHS if hasattr(scheduler, name)), None)
    if name is None:
        return
    place = whole.last_epoch - (0 if scheduler is whole else whole._milestones[-1])  # negative during a warm-up
    old_length = getattr(scheduler, name)
    spare = old_length - place - before
    if spare not in (0, 1):
        return
    if place > 0 and before:
        place = scheduler.last_epoch = round(place * after / before)
    length = max(1, int(place + after + spare))
    setattr(scheduler, name, length)
    for phase in getattr(scheduler, "_schedule_phases", ()):
        phase["end_step"] = (phase["end_step"] + 1) * length / old_length - 1
    if not before:  # it has reached its end, and goes back to where the longer run would be
        _set_rates(scheduler, getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr))


def _set_rates(scheduler: Any, formula: Callable[[], Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that `get_last_lr` is the way to ask
        scheduler._last_lr = list(formula())
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        set_rate(group, float(rate))
