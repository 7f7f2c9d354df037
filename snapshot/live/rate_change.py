"""Give another learning rate to optimizers that will not be built again from the attribute."""

from typing import Any

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from snapshot.interface import NextFitsOptimizers, Trainer, is_a, look_at
from snapshot.live.attribute import Attribute
from snapshot.live.built import built_at, move_settings, moves_between, optimizers_for_a_look
from snapshot.live.rates import HasOptimizers, factors_of, nominal_rates, reference_rate, scale_rates, schedulers_of
from snapshot.live.request import Request


@attrs.frozen
class Rate:
    """The learning rate, as a key for `apply`.

    Attributes:
        name: The attribute that holds it, if any does.
        optimizers: The numbers of the optimizers that it is for.
        follows: Whether `configure_optimizers` takes their rates from the attribute. Groups then move as that code
            would move new ones. Otherwise they are all multiplied by one factor.
    """

    name: str | None
    optimizers: tuple[int, ...] = (0,)
    follows: bool = False


@attrs.frozen
class Optimizers:
    optimizers: list[Optimizer]
    lr_scheduler_configs: list[Any]


def ready_made_optimizers(request: Request) -> Optimizers:
    """Return the optimizers if `configure_optimizers` hands out existing ones, as with a CLI's `--optimizer`."""
    trainer = request.trainer
    held = look_at(trainer, request.model).objects(Optimizer)
    if not held:
        return Optimizers([], [])
    with optimizers_for_a_look(request):
        made = Optimizers(list(trainer.optimizers), list(trainer.lr_scheduler_configs))
    return made if all(any(each is other for other in held) for each in made.optimizers) else Optimizers([], [])


class RateChange:
    """A change of the rate. Create it before the attribute is written, and `make` it afterwards."""

    def __init__(self, request: Request, rate: Rate, new: float) -> None:
        attribute = Attribute(rate.name, request.model, request.datamodule) if rate.name else None
        self._rate, self._new, self._old = rate, new, attribute.read() if attribute else None
        self._built = built_at(request, attribute, self._old, new) if attribute and self._old and rate.follows else None
        self._factors, self.advice = _lambda_factors(request.trainer), ""

    def make(self, request: Request) -> str:
        """Move the optimizers that the run has or will have, and return the place for a message."""
        trainer = request.trainer
        if self._rate.follows or not request.moment.is_ahead("configure_optimizers"):
            self._move(trainer)
            _log_rates_again(request)
        elif (ready_made := ready_made_optimizers(request)).optimizers:
            self._move(trainer, ready_made)
        else:
            self._factors = {}
            NextFitsOptimizers(trainer, request.model, self._move).put_in_place()
            self.advice = (
                f"No attribute leads to the rate, so to keep it, write lr={self._new!r} into `configure_optimizers`, "
                "and scale any other rates there alike."
            )
            return "the optimizer of this Trainer's next fit"
        return "the optimizer"

    def _move(self, trainer: Trainer, owner: HasOptimizers | None = None) -> None:
        owner = owner or trainer
        tuned = {number: each for number, each in enumerate(owner.optimizers) if number in self._rate.optimizers}
        old, new = reference_rate(owner, list(tuned.values()), self._old), self._new
        bases = {scheduler: list(scheduler.base_lrs) for scheduler in self._factors}
        if self._built is not None:
            move_settings(owner, *self._built)
        for number, optimizer in tuned.items():
            live = nominal_rates(owner, optimizer)
            moves = [(old, new)] * len(live) if self._built is None else moves_between(*self._built, number, live)
            scale_rates(owner, optimizer, moves)
            old, new = moves[-1]
        for scheduler, factor in _lambda_factors(trainer).items():
            if self._factors.get(scheduler, factor) != factor:  # its function reads the attribute, and has moved too
                scheduler.base_lrs = bases[scheduler]
                for group, base in zip(scheduler.optimizer.param_groups, scheduler.base_lrs, strict=False):
                    group["initial_lr"] = base
        # BackboneFinetuning sets the backbone's rate each epoch, from a copy of its own.
        for callback in (*trainer.callbacks, *(getattr(each, "strategy", None) for each in trainer.callbacks)):
            if getattr(callback, "previous_backbone_lr", None) is not None and old:
                callback.previous_backbone_lr = new * (callback.previous_backbone_lr / old)  # type: ignore[union-attr]


def _lambda_factors(trainer: Trainer) -> dict[Any, float]:
    schedulers = (each for optimizer in trainer.optimizers for each in schedulers_of(trainer, optimizer))
    lambdas = (each for each in schedulers if isinstance(each, LambdaLR))
    return {each: sum(factors_of(each, [each.last_epoch, each.last_epoch + 1])) for each in lambdas}


def _log_rates_again(request: Request) -> None:
    """Have a LearningRateMonitor log the new rate, if in this hook it has already logged the old one."""
    moment = request.moment
    if moment.hook in ("on_train_epoch_start", "on_train_batch_start"):
        for monitor in (each for each in moment.called if is_a(each, "LearningRateMonitor")):
            counts = {name: len(rates) for name, rates in monitor.lrs.items()}
            getattr(monitor, moment.hook)(request.trainer, request.model, *moment.arguments)
            for name, rates in monitor.lrs.items():
                if len(rates) > counts.get(name, 0) > 0:
                    del rates[-2]
