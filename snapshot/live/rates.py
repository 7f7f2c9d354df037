"""The rates of parameter groups, and of the schedulers that drive them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch.optim import Optimizer, lr_scheduler

USUAL_NAMES = ("lr", "learning_rate")  # of the attribute that holds the rate
GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr", "base_values")  # the last is timm's


class HasOptimizers(Protocol):
    @property
    def optimizers(self) -> list[Optimizer]: ...
    @property
    def lr_scheduler_configs(self) -> list[Any]: ...


def schedulers_of(trainer: HasOptimizers, optimizer: Optimizer) -> Iterator[Any]:
    """The schedulers of one optimizer, with those inside chained and sequential ones."""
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
    """Move every rate of each group from an old value to a new one. No floor is left above the new top."""
    defaults = getattr(optimizer, "defaults", {})
    for group, move in (*zip(optimizer.param_groups, moves, strict=True), (defaults, moves[0])):
        group.update({key: moved(group[key], *move) for key in GROUP_RATES if group.get(key) is not None})
    top = max(nominal_rates(trainer, optimizer))
    for scheduler in schedulers_of(trainer, optimizer):
        for name in (*SCHEDULER_RATES, "min_lrs"):
            rates = getattr(scheduler, name, None)
            if isinstance(rates, list) and (name in SCHEDULER_RATES or max(rates, default=0) >= top):
                setattr(scheduler, name, [moved(rate, *move) for rate, move in zip(rates, moves, strict=False)])
        if getattr(scheduler, "eta_min", 0) >= top > 0:
            scheduler.eta_min = moved(scheduler.eta_min, *moves[0])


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
