"""The rates of parameter groups, and the schedulers that drive them through a new group or a new length."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch.optim import Optimizer, lr_scheduler

from snapshot.adapter.pace import heed_pace, pace_of, set_pace
from snapshot.interface import HookPosition, Trainer, has_batches_left, patched
from snapshot.live.loaders import steps_left
from snapshot.live.run_state import is_inside_epoch

USUAL_NAMES = ("lr", "learning_rate")  # of the attribute that holds the rate
GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr", "base_values")  # the last is timm's
# Among the attributes of a scheduler or an optimizer that is not torch's.
NAME_OF_A_PEAK = re.compile(r"\b_?((base_)?(max|peak|base|init|initial|starting|target)_lr|lr|lr_max|eta_max)$")
_NAME_OF_A_FLOOR = re.compile(r"(min|init|start|end|final|warmup)_lr$|(lr|eta)_(min|init)$")


class HasOptimizers(Protocol):
    @property
    def optimizers(self) -> list[Optimizer]: ...
    @property
    def lr_scheduler_configs(self) -> list[Any]: ...


def schedulers_of(trainer: HasOptimizers, optimizer: Optimizer) -> list[Any]:
    """The schedulers of one optimizer, with those inside chained and sequential ones."""
    outer = (config.scheduler for config in trainer.lr_scheduler_configs)
    return parts_of(*(each for each in outer if getattr(each, "optimizer", None) is optimizer))


def parts_of(*schedulers: Any) -> list[Any]:
    """These schedulers, and then all that they hold."""
    found, seen = list(schedulers), {}
    for scheduler in found:
        if id(scheduler) not in seen:
            seen[id(scheduler)] = scheduler
            for value in vars(scheduler).values():
                held = value if isinstance(value, list | tuple) else [value]
                found += [each for each in held if isinstance(each, lr_scheduler.LRScheduler)]
    return list(seen.values())


def nominal_rates(trainer: HasOptimizers, optimizer: Optimizer) -> list[float]:
    """Each group's rate as the user gave it: the top of its schedule, wherever the schedule is now."""
    cyclic = next((each.max_lrs for each in schedulers_of(trainer, optimizer) if hasattr(each, "max_lrs")), ())
    groups = optimizer.param_groups
    rates = [group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups]
    if len(cyclic) == len(groups):
        rates = list(cyclic)
    return [math.nan if rate is None else float(rate) for rate in rates]


def reference_rate(trainer: HasOptimizers, optimizers: Sequence[Optimizer], attribute_value: float | None) -> float:
    """The rate that "the learning rate" means: the attribute's if a group has it, and otherwise the highest."""
    return reference_among([rate for each in optimizers for rate in nominal_rates(trainer, each)], attribute_value)


def reference_among(nominal: Sequence[float], attribute_value: float | None) -> float:
    rates = [rate for rate in nominal if not math.isnan(rate)]
    same = (rate for rate in rates if attribute_value and math.isclose(rate, attribute_value, rel_tol=1e-6))
    return next(same, max(rates, default=math.nan))


def moved(rate: Any, old: float, new: float) -> Any:
    """A rate scaled by `new / old`. One that was `old` becomes exactly `new`."""
    if old == new:
        return rate
    return _like(rate, new * (float(rate) / old) if old else new)


def scale_rates(trainer: HasOptimizers, optimizer: Optimizer, moves: Sequence[tuple[float, float]]) -> None:
    """Move every rate of each group from an old value to a new one. A floor stays, unless it is above the new top."""
    schedulers, nominal = schedulers_of(trainer, optimizer), nominal_rates(trainer, optimizer)
    top = max(moved(rate, *move) for rate, move in zip(nominal, moves, strict=True))
    # Another library's schedule may stand at its floor, or go on from there.
    floors = (rate for outermost in schedulers[:1] for rate in _named(outermost, _NAME_OF_A_FLOOR).values())
    staying = {rate for rate in floors if rate < top and rate not in nominal}

    def move(rate: Any, old_and_new: tuple[float, float]) -> Any:
        return rate if isinstance(rate, float) and rate in staying else moved(rate, *old_and_new)

    defaults = getattr(optimizer, "defaults", {})
    for group, each in (*zip(optimizer.param_groups, moves, strict=True), (defaults, moves[0])):
        group.update({key: move(group[key], each) for key in GROUP_RATES if group.get(key) is not None})
    for holder in (optimizer, *schedulers):
        for name, rate in peaks_of(holder, nominal).items():
            setattr(holder, name, moved(rate, *moves[nominal.index(rate)]))
        for name in (*SCHEDULER_RATES, "min_lrs"):
            rates = vars(holder).get(name)
            if isinstance(rates, list) and (name in SCHEDULER_RATES or max(rates, default=0) >= top):
                setattr(holder, name, list(map(move, rates, moves)))
    for part in schedulers:
        if getattr(part, "eta_min", 0) >= top > 0:
            part.eta_min = moved(part.eta_min, *moves[0])
    renew_slopes(schedulers)


def renew_slopes(schedulers: Iterable[Any]) -> None:
    """timm's schedulers work out the slopes of their warm-up only once, and call them `warmup_steps`."""
    for each in schedulers:
        if getattr(each, "warmup_t", 0) and hasattr(each, "base_values"):
            each.warmup_steps = [(rate - each.warmup_lr_init) / each.warmup_t for rate in each.base_values]


def peaks_of(holder: object, nominal: Sequence[float]) -> dict[str, float]:
    """The copies that a scheduler or an optimizer keeps of the groups' rates, and would write over new ones."""
    return {name: rate for name, rate in _named(holder, NAME_OF_A_PEAK).items() if rate and rate in nominal}


def _named(holder: object, pattern: re.Pattern[str]) -> dict[str, float]:
    own = {} if is_torchs(type(holder)) else vars(holder)
    return {name: value for name, value in own.items() if isinstance(value, float) and pattern.search(name)}


def is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.optim.")


def move_backbone_rate(trainer: Trainer, old: float, new: float) -> None:
    """BackboneFinetuning sets the backbone's rate each epoch, from a copy of its own."""
    callbacks: list[Any] = [*trainer.callbacks, *(getattr(each, "strategy", None) for each in trainer.callbacks)]
    for callback in callbacks:
        if getattr(callback, "previous_backbone_lr", None) is not None and old:
            callback.previous_backbone_lr = moved(callback.previous_backbone_lr, old, new)


def set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _like(old: Any, rate: float) -> Any:
    return torch.full_like(old, rate) if isinstance(old, torch.Tensor) else rate


def factors_of(scheduler: lr_scheduler.LambdaLR, steps: Iterable[int]) -> list[float]:
    """A LambdaLR's factors at these steps, as far as its function gives them: a table may end early."""
    factors: list[float] = []
    with suppress(LookupError):
        factors.extend(float(scheduler.lr_lambdas[0](step)) for step in steps)
    return factors


_USUAL_RATIO = 0.1  # Lightning's and Flash's, for an unfrozen group, where the head's rate is too small to tell by
_SHARED_LISTS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")
_SHARED_KEYS = ("base_momentum", "max_momentum", "swa_lr")
_LENGTHS = ("total_steps", "T_max", "total_iters")


def follow_new_groups(trainer: Trainer) -> None:
    """Give the schedulers entries for groups that were added later: the first group's, in proportion."""
    for optimizer in trainer.optimizers:
        head, *others = optimizer.param_groups or [{}]
        ratios = [1.0]
        for group in others:
            by = "initial_lr" if "initial_lr" in group and head.get("initial_lr") else "lr"  # a schedule may be at 0
            ratio = float(group[by] / head[by]) if head[by] else _USUAL_RATIO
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


def epochs_done(trainer: Trainer, position: HookPosition) -> int:
    """As a scheduler counts them. It is stepped with an epoch's last batch."""
    return trainer.current_epoch + (is_inside_epoch(position) and not has_batches_left(trainer))


def left_of_run(trainer: Trainer, position: HookPosition) -> dict[str, float]:
    """How often the fit has yet to step a scheduler, by its interval."""
    epochs = trainer.max_epochs if trainer.max_epochs not in (None, -1) else math.inf
    steps = trainer.max_steps if trainer.max_steps != -1 else math.inf
    return {
        "step": max(0, min(steps_left(trainer, position), steps - trainer.global_step)),
        "epoch": max(0, epochs - epochs_done(trainer, position)),
    }


def interval_of(trainer: Trainer, config: Any) -> str:
    """Under manual optimization the user's code steps a scheduler, and only its count shows how often."""
    is_ahead = any(getattr(part, "last_epoch", 0) > trainer.current_epoch + 1 for part in parts_of(config.scheduler))
    return "step" if is_ahead and not trainer.lightning_module.automatic_optimization else config.interval


def asks_for_the_length(trainer: Trainer, scheduler: Any) -> bool:
    """Whether this is a LambdaLR whose function reads the run's length from the Trainer each time it is called."""
    if not isinstance(scheduler, lr_scheduler.LambdaLR) or (end := trainer.estimated_stepping_batches) == math.inf:
        return False
    steps = int(end // 2), int(end - 1)
    with patched(trainer.fit_loop, "max_batches", 2 * trainer.num_training_batches):
        in_a_longer_run = factors_of(scheduler, steps)
    return factors_of(scheduler, steps) != in_a_longer_run


def follow_new_end(trainer: Trainer, before: dict[str, float], after: dict[str, float]) -> None:
    """After a new size or accumulation, have each schedule go through the rest of its course in the steps now left."""
    for scheduler, old, new in _with_new_ends(trainer, before, after):
        if old and asks_for_the_length(trainer, scheduler):
            scheduler.last_epoch = round(scheduler.last_epoch * new / old)
        elif not _stretch(scheduler, old, new) and old and goes_by_steps(scheduler):
            set_pace(scheduler, pace_of(scheduler) * old / new)


def follow_new_limits(trainer: Trainer, before: dict[str, float], after: dict[str, float], spared: list[Any]) -> None:
    """Stretch each schedule that was to end with the run to the new end, from the point that it has reached."""
    for scheduler, old, new in _with_new_ends(trainer, before, after):
        parts = scheduler._schedulers if isinstance(scheduler, lr_scheduler.ChainedScheduler) else [scheduler]
        for part in parts if scheduler not in spared else ():
            _stretch(part, old, new)


def _with_new_ends(
    trainer: Trainer, before: dict[str, float], after: dict[str, float]
) -> Iterator[tuple[Any, float, float]]:
    for config in trainer.lr_scheduler_configs:
        interval = interval_of(trainer, config)
        old, new = before.get(interval, 0), after.get(interval, 0)
        if old != new and 0 < new < math.inf and old < math.inf:
            yield config.scheduler, old, new


def goes_by_steps(scheduler: object) -> bool:
    return isinstance(scheduler, lr_scheduler.LRScheduler) and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def heed_loaded_paces(trainer: Trainer) -> None:
    """Have the schedulers of a checkpoint go on at the pace that a new size had given them."""
    for config in trainer.lr_scheduler_configs:
        heed_pace(config.scheduler)


def _last_part(scheduler: Any) -> Any:
    return scheduler._schedulers[-1] if isinstance(scheduler, lr_scheduler.SequentialLR) else scheduler


def _stretch(whole: Any, before: float, after: float) -> bool:
    """Give a schedule that ends with the run its new length. Return whether it was one."""
    scheduler = _last_part(whole)
    name = next((name for name in _LENGTHS if hasattr(scheduler, name)), None)
    if name is None:
        return False
    place = whole.last_epoch - (0 if scheduler is whole else whole._milestones[-1])  # negative during a warm-up
    if place > 0:  # an earlier stretch may have moved the last part on its own
        place = scheduler.last_epoch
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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that `get_last_lr` is the way to ask
            scheduler._last_lr = list(getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)())
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
            set_rate(group, float(rate))
    return True
