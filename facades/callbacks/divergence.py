"""`DivergenceRecovery`."""

import math
import numbers
from typing import Any

import attrs
import torch

from facades.callbacks.searching import arguments_checked, searches_made
from finders.common.options import whole
from finders.live.divergence import Course, Fallback
from finders.live.rates import scale_rates
from finders.trial.divergence import largest_weight
from finders.trial.in_trial import in_trial, is_trial_or_replay
from snapshot import Error, UsageError
from snapshot.adapter import AnyModule, AnyTrainer, Ranks, Trainer, check_namespace, require_strategy
from snapshot.interface import Transient, warn


class Diverged(Error, RuntimeError):
    """The run has diverged more often in a row than it may."""


@attrs.frozen
class Rewind:
    """One recovery. `lr_factor` is what it multiplied the rates by."""

    step: int
    to_step: int
    loss: float
    reason: str
    lr_factor: float

    def __str__(self) -> str:
        rates = "" if self.lr_factor == 1 else f", at {self.lr_factor:g} times the learning rate"
        return (
            f"At step {self.step} the loss {self.reason} ({self.loss:.4g}). The model and its optimizers have gone "
            f"back to step {self.to_step}, and training goes on with the next batch{rates}."
        )


@attrs.define
class _Fit(Transient):
    fallback: Fallback
    ranks: Ranks
    step: int = -1  # as the batch began
    backward_loss: torch.Tensor | None = None
    has_finite_weights: bool | None = None  # as it began: a model may hold infinities of its own


class DivergenceRecoveryBase:
    """When the loss is not finite or spikes, go back to a recent state of the model, and on with the next batches.

    Args:
        every_n_steps: The optimizer steps between copies of the state. None spends 0.3% of the time on them.
        max_retries: How many rewinds in a row there may be. One more divergence ends the run.
        lr_factor: Multiplies the rates at each rewind in a row but the first.

    Attributes:
        events: One record for each rewind, with `step`, `to_step`, `loss`, `reason` and `lr_factor`.
    """

    _process_local = ("every_n_steps", "max_retries", "lr_factor", "_fit")

    @arguments_checked
    def __init__(self, *, every_n_steps: int | None = None, max_retries: int = 3, lr_factor: float = 0.5) -> None:
        if not isinstance(lr_factor, numbers.Real) or not 0 < lr_factor <= 1:
            raise UsageError(f"lr_factor={lr_factor!r} cannot be used. Give a number above 0 and up to 1, such as 0.5.")
        self.every_n_steps: int | None = None if every_n_steps is None else whole("every_n_steps", every_n_steps, 1)
        self.max_retries: int = whole("max_retries", max_retries, 0)
        self.lr_factor: float = float(lr_factor)
        self.events: list[Rewind] = []
        self._course: Course = Course()
        self._fit: _Fit | None = None

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if stage == "fit" and not in_trial():
            require_strategy(trainer, "DivergenceRecovery", ("single", "ddp"), "Use AutoResume, and restart by hand.")
            self._course = Course()  # a fit that continues a run writes that run's over it
            self._fit = _Fit(Fallback(self.every_n_steps), Ranks(trainer, "callbacks"))
            # It goes first, so that no callback stores a bad step's weights. Lightning is still using the old list.
            vars(trainer)["callbacks"] = sorted(trainer.callbacks, key=lambda each: each is not self)

    def on_train_batch_start(self, trainer: AnyTrainer, pl_module: AnyModule, batch: Any, batch_idx: int) -> None:
        if (fit := self._fit) is not None and not is_trial_or_replay(trainer):
            layout = [(id(each), len(each.param_groups)) for each in trainer.optimizers], searches_made(trainer)
            fit.fallback.keep_if_due(trainer, self._course, layout)
            fit.step, fit.backward_loss = trainer.global_step, None
            if fit.has_finite_weights is None:
                fit.has_finite_weights = math.isfinite(largest_weight(pl_module))

    def on_before_backward(self, trainer: AnyTrainer, pl_module: AnyModule, loss: torch.Tensor) -> None:
        """For a step that returns no loss."""
        if (fit := self._fit) is not None and not pl_module.automatic_optimization and not in_trial():
            own = loss.detach().float().sum() / (1.0 if trainer.scaler is None else trainer.scaler.get_scale())
            fit.backward_loss = own if fit.backward_loss is None else fit.backward_loss + own

    def on_train_batch_end(
        self, trainer: AnyTrainer, pl_module: AnyModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # A resumed run may wake between the two hooks, and then has no state to go back to yet.
        if (fit := self._fit) is None or is_trial_or_replay(trainer) or not fit.fallback.has_state:
            return
        own = outputs.get("loss") if isinstance(outputs, dict) else outputs
        own = own if isinstance(own, torch.Tensor) else fit.backward_loss
        loss = 0.0 if own is None else (own.float().mean() if own.dim() else own).item()
        # No later loss would show it in time, if the last update before a validation or the end has done the harm.
        step = trainer.global_step
        is_last = trainer.is_last_batch or step == trainer.max_steps
        if is_last and fit.has_finite_weights and not math.isfinite(largest_weight(pl_module)):
            own, loss = True, math.nan
        total, count, is_time = fit.ranks.totals(loss, own is not None, fit.fallback.is_time)
        if count and (fault := fit.fallback.judge(total / count)):
            self._recover(trainer, fit.fallback, total / count, fault)
        elif step != fit.step:
            fit.fallback.plan(step, bool(is_time))

    def teardown(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        self._fit = self._fit if in_trial() else None

    def on_exception(self, trainer: AnyTrainer, pl_module: AnyModule, exception: BaseException) -> None:
        self._fit = self._fit if in_trial() else None

    def _recover(self, trainer: Trainer, fallback: Fallback, loss: float, fault: str) -> None:
        to_step = fallback.rewind(trainer)
        if self._course.retries >= self.max_retries:
            raise Diverged(
                f"At step {trainer.global_step} the loss {fault} ({loss:.4g}), and max_retries={self.max_retries} "
                f"rewinds in a row have not helped. The model has its state of step {to_step}. Check the data and the "
                "loss, lower the learning rate, or raise `max_retries`."
            )
        factor = self.lr_factor if self._course.retries else 1.0
        self._course.retries += 1
        for optimizer in trainer.optimizers if factor != 1 else ():
            scale_rates(trainer, optimizer, [(1.0, factor)] * len(optimizer.param_groups))
        self.events.append(Rewind(trainer.global_step, to_step, loss, fault, factor))
        if trainer.is_global_zero:
            warn(str(self.events[-1]))
