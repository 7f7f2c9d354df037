"""Put a learning rate where the run will use it."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.optim import Optimizer

from finders.common.finder import Applied, Applier
from finders.learning_rate.options import RateOptions, rate_attribute
from finders.learning_rate.result import LearningRateResult, change_of
from snapshot import UsageError
from snapshot.interface import LightningDataModule, LightningModule, Trainer, listing, look_at, undone
from snapshot.live import aside
from snapshot.live.attribute import Attribute
from snapshot.live.built import move_settings, moves_between
from snapshot.live.derived import follow_setup
from snapshot.live.loaders import drawing_nothing
from snapshot.live.rate_change import _lambda_factors
from snapshot.live.rate_change import _log_rates_again as log_rates_again
from snapshot.live.rates import HasOptimizers, nominal_rates, reference_rate, scale_rates, schedulers_of
from snapshot.live.request import Request


class RateApplier(Applier[RateOptions, LearningRateResult]):
    is_in_checkpoints = True

    def targets(self, request: Request, options: RateOptions) -> dict[str, str]:
        attribute = rate_attribute(request, options.attr_name)
        return {"lr": attribute.name if attribute else "lr"}

    def write(
        self,
        options: RateOptions,
        result: LearningRateResult,
        model: LightningModule,
        datamodule: LightningDataModule | None,
    ) -> list[str]:
        return Attribute(result.attr_name, model, datamodule).write(result.suggestion()) if result.attr_name else []

    def prepare(self, request: Request, options: RateOptions) -> None:
        """Refuse a rate with nowhere to go before other finders train, and replace a None, which would break them."""
        attribute = rate_attribute(request, options.attr_name)
        if attribute is None:
            if request.moment.is_ahead("configure_optimizers") and not ready_made_optimizers(request).optimizers:
                raise nowhere_to_go(request, None)
            return
        attribute.check_writable()
        if attribute.read() is None:
            attribute.write(options.min_lr or 1e-3)

    def apply(self, request: Request, options: RateOptions, result: LearningRateResult) -> Applied:
        trainer, owners = request.trainer, (request.model, request.datamodule)
        before = Attribute(result.attr_name, *owners).read() if result.attr_name else None
        factors = _lambda_factors(trainer)
        places, derived = self.recall(request, options, result)
        warning = ""
        if derived and not result.reconfigures:
            warning = (
                f"`setup` works out {listing(derived)} from `{result.attr_name}`, but the optimizer has been given the "
                "answer itself. To have it follow your own code, do that arithmetic in `configure_optimizers`."
            )
        has_optimizers = not request.moment.is_ahead("configure_optimizers")
        if result.reconfigures and has_optimizers:
            with drawing_nothing(trainer):
                aside.make_optimizers(trainer)
        elif has_optimizers or (result.reconfigures and trainer.optimizers):  # the latter, for `keep_optimizers`
            _scale(trainer, trainer, result, before, factors)
            log_rates_again(request)
        elif result.reconfigures:
            return Applied(request, places)
        else:
            ready_made = ready_made_optimizers(request)
            if not ready_made.optimizers:
                return Applied(request, places)
            _scale(trainer, ready_made, result, before, {})
        return Applied(request, [*places, "the optimizer"], warning=warning)

    def recall(self, request: Request, options: RateOptions, result: LearningRateResult) -> tuple[list[str], list[str]]:
        """Set the attribute. Return the places, and those among them that `setup` derives from it."""
        write = functools.partial(self.write, options, result, request.model, request.datamodule)
        derived = follow_setup(request, [result.attr_name], write) if result.attr_name else []
        return write() + derived, derived


def move_live_rate(request: Request, result: LearningRateResult) -> None:
    """Give the optimizers of a trial the result's rate, as `RateApplier.apply` does to those of the run."""
    trainer = request.trainer
    attribute = Attribute(result.attr_name, request.model, request.datamodule) if result.attr_name else None
    before = attribute.read() if attribute else None
    factors = _lambda_factors(trainer)
    if attribute is not None:
        attribute.write(result.suggestion(), in_trial=True)
    _scale(trainer, trainer, result, before, factors)


def _scale(
    trainer: Trainer, owner: HasOptimizers, result: LearningRateResult, before: float | None, factors: dict[Any, float]
) -> None:
    """Move optimizers and schedulers to the new rate. `factors` are the LambdaLRs' before the attribute was set."""
    tuned = {number: optimizer for number, optimizer in enumerate(owner.optimizers) if number in result.optimizers}
    old, new = reference_rate(owner, list(tuned.values()), before), result.suggestion()
    change = change_of(result)
    bases = {scheduler: list(scheduler.base_lrs) for scheduler in factors}
    if change is not None:
        move_settings(owner, *change)
    for number, optimizer in tuned.items():
        live = nominal_rates(owner, optimizer)
        moves = [(old, new)] * len(live) if change is None else moves_between(*change, number, live)
        scale_rates(owner, optimizer, moves)
        if change is not None:
            old, new = moves[-1]
    for scheduler, factor in _lambda_factors(trainer).items():
        if factors.get(scheduler, factor) != factor:  # its function reads the attribute, and so has moved already
            scheduler.base_lrs = bases[scheduler]
            for group, base in zip(scheduler.optimizer.param_groups, scheduler.base_lrs, strict=False):
                group["initial_lr"] = base
    # BackboneFinetuning sets the backbone's rate each epoch, from a copy of its own.
    for callback in (*trainer.callbacks, *(getattr(each, "strategy", None) for each in trainer.callbacks)):
        if getattr(callback, "previous_backbone_lr", None) is not None and old:
            callback.previous_backbone_lr = new * (callback.previous_backbone_lr / old)  # type: ignore[union-attr]


def check_schedule_can_follow(request: Request, numbers: Sequence[int]) -> None:
    for number in numbers:
        for scheduler in schedulers_of(request.trainer, request.trainer.optimizers[number]):
            if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
                raise UsageError(
                    f"The rate reaches the optimizer through {type(scheduler).__name__}, which cannot be changed in "
                    "mid-run. Give the optimizer the rate as `lr=`, or tune before the fit."
                )


@attrs.frozen
class Optimizers:
    optimizers: list[Optimizer]
    lr_scheduler_configs: list[Any]


def ready_made_optimizers(request: Request) -> Optimizers:
    """Return the optimizers if `configure_optimizers` hands out existing ones, as with a CLI's `--optimizer`."""
    trainer, model = request.trainer, request.model
    held = look_at(trainer, model).objects(torch.optim.Optimizer)
    if not held:
        return Optimizers([], [])
    with undone(trainer, model, trainer):
        aside.set_aside(trainer, model, "fit")
        aside.attach(trainer, model, request.datamodule, request.sources)
        trainer.strategy.setup_optimizers(trainer)
        made = Optimizers(list(trainer.optimizers), list(trainer.lr_scheduler_configs))
    return made if all(any(each is other for other in held) for each in made.optimizers) else Optimizers([], [])


def nowhere_to_go(request: Request, attribute: Attribute | None) -> UsageError:
    if attribute is None:
        return Attribute("lr", request.model).missing("attr_name", "`lr` or `learning_rate`")
    return UsageError(
        f"`configure_optimizers` does not take the rate to tune from `{attribute.name}` alone, so setting that would "
        "not apply the answer. Read it there, not in `__init__` or `setup`; name the attribute that is read with "
        "`attr_name=`; or use the LearningRateFinder callback, which changes the live optimizer."
    )
