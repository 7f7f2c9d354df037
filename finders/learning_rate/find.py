"""`lr_find`. Snapshots of format 1 name `RateOptions` by this module, so it must go on importing that."""

import functools
import math
from collections.abc import Sequence

import attrs

from finders.common.finder import Call
from finders.common.options import TimeLimit
from finders.learning_rate.driver import RateDriver, with_rule_applied
from finders.learning_rate.options import RATE_DEFAULTS, RateOptions, rate_attribute
from finders.learning_rate.result import LearningRateResult, Rule
from finders.trial.driver import drive
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Trainer, Url, spawns
from snapshot.live.attribute import Attribute
from snapshot.live.in_trial import WHY_UNTRIED, is_trial_or_replay
from snapshot.live.rates import reference_rate
from snapshot.live.request import Request, check_moment, request_for


def lr_find(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    min_lr: float | None = None,
    max_lr: float | None = None,
    num_training: int = RATE_DEFAULTS.num_training,
    mode: str = RATE_DEFAULTS.mode,
    early_stop_threshold: float | None = RATE_DEFAULTS.early_stop_threshold,
    attr_name: str = RATE_DEFAULTS.attr_name,
    rule: str | Rule = RATE_DEFAULTS.rule,
    optimizer: int | None = None,
    monitor: str | None = None,
    maximize: bool = RATE_DEFAULTS.maximize,
    time_limit: TimeLimit = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> LearningRateResult:
    """Find a learning rate by short training runs from one snapshot. It applies nothing, and leaves no trace.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = pl.Trainer(max_steps=500, logger=False, enable_progress_bar=False)
    >>> result = lr_find(trainer, BoringModel(), min_lr=1e-4, max_lr=1.0, num_training=20)
    >>> 1e-4 <= result.suggestion() <= 1.0
    True

    Args:
        trainer: Before a run, between runs, or inside one, where the search uses that run's data.
        model: The LightningModule.
        train_dataloaders: As for `fit`.
        val_dataloaders: As for `fit`. They are used only with `monitor`.
        datamodule: As for `fit`.
        min_lr: A bound that is never crossed. None leaves it to the search.
        max_lr: Likewise.
        num_training: The scale of the search. It takes about three times this many optimizer steps: more where the
            evidence is weak, and fewer for a short run. A rule that reads the sweep takes at most this many.
        mode: The spacing of the sweep, "exponential" or "linear".
        early_stop_threshold: Scales the test for divergence. None turns it off.
        attr_name: The attribute that `configure_optimizers` reads, perhaps a dotted path. By default `lr` or
            `learning_rate`. Without one, the optimizer's groups are scaled.
        rule: "trials", or a rule that reads the sweep: "steepest", "valley", "slide", "minimum" (a tenth of the
            rate with the least loss), or a function from the rates and the losses to a rate.
        optimizer: With several optimizers, the number of the one to tune. By default all move together.
        monitor: Judge trials by this value from `validation_step`, such as "val_loss".
        maximize: Whether the monitor is a score, such as "val_acc", of which more is better.
        time_limit: End with the best rate so far after this many seconds, or a time as `max_time` takes it.
        ckpt_path: Search from this checkpoint.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if it does not fit.

    Raises:
        UsageError: For a bad argument, or a moment that is not safe, before any step.
        SearchError: If the loss responds to no rate.
    """
    options = RateOptions(**RateOptions.among(locals()))
    return find_rate(request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule), options, Call())


def find_rate(request: Request, options: RateOptions, call: Call) -> LearningRateResult:
    trainer, attribute = request.trainer, rate_attribute(request, options.attr_name)
    if is_trial_or_replay(trainer):
        reason = f"It is the current rate: {WHY_UNTRIED}"
        return LearningRateResult(_current_rate(trainer, attribute), reason, tried=False, confident=False)
    check_moment(request, "lr_find")
    if call.applies and attribute is not None:
        attribute.check_writable()
    if call.aims.monitor is not None and options.monitor is None and options.rule == "trials":
        options = attrs.evolve(options, monitor=call.aims.monitor, maximize=bool(call.aims.maximize))
    if not (callable(options.rule) and spawns(trainer)):
        return drive(request, options, functools.partial(RateDriver, options, call.applies))
    # A rule of the user's own may not survive the way to a spawned process and back.
    plain = attrs.evolve(options, rule=_first_rate)
    return with_rule_applied(drive(request, plain, functools.partial(RateDriver, plain, call.applies)), options)


def _first_rate(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    return rates[0] if rates else None


def _current_rate(trainer: Trainer, attribute: Attribute | None) -> float | None:
    value = attribute.read() if attribute else None
    current = reference_rate(trainer, trainer.optimizers, value) if value is None else value
    return None if math.isnan(current) else current
