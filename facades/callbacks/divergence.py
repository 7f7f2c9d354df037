"""`DivergenceRecovery`."""

import numbers
from functools import partial
from typing import Any

import torch

from facades.callbacks.auto_resume import AutoResumeBase
from facades.callbacks.searching import searches_made
from facades.signatures import arguments_checked
from snapshot import UsageError
from snapshot.interface import AnyModule, AnyTrainer, check_namespace, require_strategy, whole
from snapshot.live.side_effects import in_trial, is_trial_or_replay
from snapshot.recovery.divergence import Diverged, ResumableRun, Rewind, Rewinder, RewindingCallback
from snapshot.recovery.updates import Course

__all__ = ["Diverged", "DivergenceRecoveryBase", "Rewind"]  # snapshots and pickles name the last two by this module


class DivergenceRecoveryBase(RewindingCallback):
    """When an update ruins the model, go back to a recent state of it, and on with the next batches.

    Args:
        every_n_steps: The optimizer steps between copies of the state. None spends 0.3% of the time on them, and
            makes at least 10 in a run.
        max_retries: How many rewinds in a row there may be. One more divergence ends the run.
        lr_factor: Multiplies the rates at each rewind in a row but the first, and `max_retries - 1` times in all.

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
        self._fit: Rewinder | None = None

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if stage == "fit" and not in_trial():
            require_strategy(trainer, "DivergenceRecovery", ("single", "ddp"), "Use AutoResume, and restart by hand.")
            self._course = Course()  # a fit that continues a run writes that run's over it
            self._fit = Rewinder(trainer, partial(searches_made, trainer), partial(_stored_run, trainer))
            # It goes first, so that no callback stores a bad step's weights. Lightning is still using the old list.
            vars(trainer)["callbacks"] = sorted(trainer.callbacks, key=lambda each: each is not self)

    def on_train_batch_start(self, trainer: AnyTrainer, pl_module: AnyModule, batch: Any, batch_idx: int) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._fit.before_batch(self, batch_idx)

    def on_before_backward(self, trainer: AnyTrainer, pl_module: AnyModule, loss: torch.Tensor) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._fit.note_loss(loss)

    def on_before_optimizer_step(self, trainer: AnyTrainer, pl_module: AnyModule, optimizer: Any) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._fit.before_update()

    def on_train_batch_end(
        self, trainer: AnyTrainer, pl_module: AnyModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._fit.after_batch(outputs.get("loss") if isinstance(outputs, dict) else outputs)

    def on_validation_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is not None:
            self._fit.leave_the_batches()

    on_train_epoch_end = on_validation_start

    def teardown(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        if not in_trial():
            self._fit = None

    def on_exception(self, trainer: AnyTrainer, pl_module: AnyModule, exception: BaseException) -> None:
        DivergenceRecoveryBase.teardown(self, trainer, pl_module)


def _stored_run(trainer: AnyTrainer) -> ResumableRun | None:
    return next((each._fit for each in trainer.callbacks if isinstance(each, AutoResumeBase)), None)
