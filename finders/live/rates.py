"""The rates of parameter groups, and of the schedulers that drive them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from snapshot.adapter import Trainer

GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr", "base_values")  # the last is timm's
_LOOK_AHEAD = 20_000  # steps of a schedule that are searched for its peak


def schedulers_of(trainer: Trainer, optimizer: Optimizer) -> Iterator[Any]:
    """Chained and sequential schedulers come with those inside them."""
    found = [config.scheduler for config in trainer.lr_scheduler_configs]
    seen = set()
    for scheduler in found:
        if id(scheduler) not in seen and getattr(scheduler, "optimizer", None) is optimizer:
            seen.add(id(scheduler))
            found += [inner for value in vars(scheduler).values() for inner in _schedulers_in(value)]
            yield scheduler


def _schedulers_in(value: Any) -> list[Any]:
    return [
        each
        for each in (value if isinstance(value, list | tuple) else [value])
        if isinstance(each, lr_scheduler.LRScheduler)
    ]


def nominal_rates(trainer: Trainer, optimizer: Optimizer) -> list[float]:
    """Each group's rate as the user gave it: the top of its schedule, wherever the schedule is now."""
    cyclic = next((each.max_lrs for each in schedulers_of(trainer, optimizer) if hasattr(each, "max_lrs")), ())
    groups = optimizer.param_groups
    rates = [group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups]
    if len(cyclic) == len(groups):
        rates = list(cyclic)
    return [math.nan if rate is None else float(rate) for rate in rates]


def reference_rate(trainer: Trainer, optimizers: Sequence[Optimizer], attribute_value: float | None) -> float:
    """The rate that "the learning rate" means: the attribute's if a group has it, and otherwise the highest."""
    rates = [rate for optimizer in optimizers for rate in nominal_rates(trainer, optimizer) if not math.isnan(rate)]
    same = (rate for rate in rates if attribute_value and math.isclose(rate, attribute_value, rel_tol=1e-6))
    return next(same, max(rates, default=math.nan))


def scale_rates(trainer: Trainer, optimizers: Sequence[Optimizer], old: float, new: float) -> None:
    """Move every rate from `old` to `new` in proportion. A rate that was `old` becomes exactly `new`."""

    def moved(rate: Any) -> Any:
        return _like(rate, new * (float(rate) / old) if old else new)

    for optimizer in optimizers:
        for group in (*optimizer.param_groups, getattr(optimizer, "defaults", {})):
            group.update({key: moved(group[key]) for key in GROUP_RATES if group.get(key) is not None})
        for scheduler in schedulers_of(trainer, optimizer):
            for name in SCHEDULER_RATES:
                if isinstance(rates := getattr(scheduler, name, None), list):
                    setattr(scheduler, name, [moved(rate) for rate in rates])


def set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _like(old: Any, rate: float) -> Any:
    return torch.full_like(old, rate) if isinstance(old, torch.Tensor) else rate


def schedule_shape(trainer: Trainer, optimizer: Optimizer, steps: int | None) -> tuple[float, bool]:
    """The schedule's peak as a multiple of the nominal rate, and whether it ends below half of that.

    Only a `LambdaLR` can peak elsewhere than at the nominal rate, as the Transformer's schedule does. This moves
    the schedulers, so it is for a trial.
    """
    peak, decays = 1.0, False
    by_epoch = all(config.interval == "epoch" for config in trainer.lr_scheduler_configs)
    end = max(1, (trainer.max_epochs or 1) if by_epoch else (steps or _LOOK_AHEAD))
    for scheduler in schedulers_of(trainer, optimizer):
        if isinstance(scheduler, lr_scheduler.LambdaLR):
            factors = [float(scheduler.lr_lambdas[0](step)) for step in range(min(end, _LOOK_AHEAD))]
            highest = max(factors)
            is_top_level = any(config.scheduler is scheduler for config in trainer.lr_scheduler_configs)
            if is_top_level and factors[-1] < highest:
                peak = highest
            decays |= float(scheduler.lr_lambdas[0](end - 1)) < highest / 2
        elif hasattr(scheduler, "_get_closed_form_lr"):
            scheduler.last_epoch = end
            decays |= float(scheduler._get_closed_form_lr()[0]) < float(scheduler.base_lrs[0]) / 2
        else:
            cycles = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, lr_scheduler.CosineAnnealingWarmRestarts)
            decays |= isinstance(scheduler, cycles)
    return peak, decays
