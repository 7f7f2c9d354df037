"""Build the optimizers of a run that is under way again, from changed attributes, with the state that they had."""

import math
import numbers
import warnings
from typing import Any

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from snapshot import UsageError
from snapshot.interface import Trainer
from snapshot.live.aside import make_optimizers
from snapshot.live.rates import GROUP_RATES, scale_rates
from snapshot.live.run_state import schedulers_in

_ON_A_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


@attrs.frozen
class Drift:
    """How the live groups differ from new ones at the same step: by a plateau, or an optimizer's own counters."""

    rates: list[list[float]]  # by optimizer and group, as a factor
    others: list[list[dict[str, Any]]]
    total_steps: float  # that the schedules were sized for


def drift_of(trainer: Trainer) -> Drift:
    """Measure the live groups against new ones. That replaces the optimizers, so call it only in a trial."""
    live = [[dict(group) for group in optimizer.param_groups] for optimizer in trainer.optimizers]
    total_steps = trainer.estimated_stepping_batches
    _rebuild(trainer, total_steps)
    pairs = [
        list(zip(groups, optimizer.param_groups, strict=True))
        for groups, optimizer in zip(live, trainer.optimizers, strict=True)
    ]
    rates = [[_ratio(old.get("lr"), new.get("lr")) for old, new in groups] for groups in pairs]
    return Drift(rates, [[_changed_numbers(old, new) for old, new in groups] for groups in pairs], total_steps)


def rebuild_optimizers(trainer: Trainer, drift: Drift) -> None:
    _rebuild(trainer, drift.total_steps)
    for optimizer, factors, others in zip(trainer.optimizers, drift.rates, drift.others, strict=True):
        scale_rates(trainer, optimizer, [(1.0, factor) for factor in factors])
        for group, numbers_of_its_own in zip(optimizer.param_groups, others, strict=True):
            group.update(numbers_of_its_own)


def _rebuild(trainer: Trainer, steps_before: float) -> None:
    optimizers, schedulers = list(trainer.optimizers), schedulers_in(trainer)
    make_optimizers(trainer)
    rebuilt = schedulers_in(trainer)
    can_replay = len(rebuilt) == len(schedulers) and all(hasattr(each, "last_epoch") for each in schedulers + rebuilt)
    if list(map(_layout, optimizers)) != list(map(_layout, trainer.optimizers)) or not can_replay:
        raise UsageError(
            "Settings cannot be tried in mid-run here: `configure_optimizers` now gives other parameter groups or "
            "schedulers than the run has, as after an unfreeze, or a scheduler is not torch's. Try them before the fit."
        )
    for old, new in zip(optimizers, trainer.optimizers, strict=True):
        if type(old) is type(new) and old is not new:
            new.state.update(old.state)
    by_step = [each.scheduler for each in trainer.lr_scheduler_configs if each.interval == "step"]
    stretch = trainer.estimated_stepping_batches / steps_before if 0 < steps_before < math.inf else 1.0
    for old, new in zip(schedulers, rebuilt, strict=True):
        _catch_up(new, old, stretch if new in by_step else 1.0)


def _catch_up(new: Any, old: Any, stretch: float) -> None:
    if isinstance(new, ReduceLROnPlateau):
        vars(new).update({name: vars(old)[name] for name in _ON_A_PLATEAU if name in vars(old)})
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
        for _ in range(round(old.last_epoch * stretch) - new.last_epoch):
            new.step()


def _layout(optimizer: Optimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _ratio(live: Any, built: Any) -> float:
    return float(live) / float(built) if live and built else 1.0


def _changed_numbers(live: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in live.items() if isinstance(value, numbers.Number) and key not in GROUP_RATES}
    return {key: value for key, value in own.items() if built.get(key) != value}
