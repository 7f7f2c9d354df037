"""`lr_find`."""

import math
from typing import Any

import attrs

from finders.attribute import Attribute
from finders.deadline import Deadline, TimeLimit
from finders.lr.groups import reference_rate
from finders.lr.options import RateOptions, rate_attribute
from finders.lr.result import LearningRateResult, Rule
from finders.lr.search import search_rates, with_rule_applied
from finders.request import Request, check_moment, request_for
from finders.trial.marker import is_echo
from finders.trial.session import run_search


def lr_find(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    datamodule: Any = None,
    min_lr: float | None = None,
    max_lr: float | None = None,
    num_training: int = 100,
    mode: str = "exponential",
    early_stop_threshold: float | None = 4.0,
    attr_name: str = "",
    rule: str | Rule = "trials",
    optimizer: int | None = None,
    monitor: str | None = None,
    maximize: bool = False,
    time_limit: TimeLimit = None,
    ckpt_path: Any = None,
    snapshot_url: Any = None,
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
    options = RateOptions(
        min_lr=min_lr,
        max_lr=max_lr,
        num_training=num_training,
        mode=mode,
        early_stop_threshold=early_stop_threshold,
        attr_name=attr_name,
        rule=rule,
        optimizer=optimizer,
        monitor=monitor,
        maximize=maximize,
        time_limit=time_limit,
        ckpt_path=ckpt_path,
        snapshot_url=snapshot_url,
    )
    return find_rate(request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule), options)


def find_rate(
    request: Request, options: RateOptions, *, to_apply: bool = False, expected: float | None = None
) -> LearningRateResult:
    """`to_apply`: refuse, before any step, a job in which the answer would have nowhere to go.

    `expected` is the rate that a search for the batch size has arrived at.
    """
    trainer, attribute = request.job.trainer, rate_attribute(request, options.attr_name)
    if is_echo(trainer):
        reason = "It is the current rate: no search starts inside a trial, or in a hook that a resumed run repeats."
        return LearningRateResult(_current_rate(trainer, attribute), reason, tried=False, confident=False)
    check_moment(request, "lr_find")
    rule, deadline = options.rule, Deadline.after(options.time_limit)
    if rule != "trials" or options.monitor is not None:  # the other search went by the training loss
        expected = None
    # A rule of the user's own is applied here, as it may not survive the way to a spawned process and back.
    portable = attrs.evolve(options, rule="steepest") if callable(rule) else options
    result = run_search(request, search_rates, portable, to_apply, expected, deadline)
    return result if rule == "trials" else with_rule_applied(result, options)


def _current_rate(trainer: Any, attribute: Attribute | None) -> float | None:
    value = attribute.read() if attribute else None
    current = reference_rate(trainer, trainer.optimizers, value) if value is None else value
    return None if math.isnan(current) else current
