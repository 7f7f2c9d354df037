"""One trial: real steps, through Lightning's own loops."""

import collections
import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from finders.results import FatalSearchError
from finders.trial import loops
from finders.trial.output import hold_finetuning, hold_weight_averaging, silence_early_stopping
from finders.trial.ranks import Deadline, Lockstep, OutOfTime, average_gradients, share_buffers
from snapshot.interface import (
    LightningModule,
    Local,
    Stage,
    Trainer,
    abandon_step,
    broadcasts_buffers,
    do_nothing,
    family_of,
    module_for,
    remember,
    trainable_parameters,
)
from snapshot.live import run_state
from snapshot.live.groups import groups_added_once
from snapshot.live.run_state import LOST, Request
from snapshot.live.side_effects import silence_trackers, trained_outside
from snapshot.recovery.numerical_errors import weight_norm

MOST_BATCHES_PER_STEP = 64  # under manual optimization: when to stop waiting for an optimizer to be stepped


class Trial:
    """Takes steps on the fresh loops of one trial. Set the `on_*` attributes to watch or steer it."""

    def __init__(
        self, request: Request, share: float, ranks: Lockstep, deadline: Deadline, has_ddp_buckets: bool
    ) -> None:
        self.trainer, self.model, self._share = request.trainer, request.model, share
        self._position, self._ranks, self._deadline = request.position, ranks, deadline
        self._averages = ranks.is_shared and family_of(self.trainer) == "ddp"
        self._needs_buckets = self._averages and not has_ddp_buckets
        self._has_own_buffers = True  # DDP shares rank 0's again after each pass that has averaged the gradients
        self.while_building: AbstractContextManager[None] = nullcontext()  # around the training loader's first draws
        self.on_prepared: Callable[[], object] = do_nothing  # where the live run would get an answer
        self.on_started: Callable[[], object] = do_nothing  # after the start hooks
        self.on_batch_start: Callable[[], None] = do_nothing
        self.on_before_backward: Callable[[torch.Tensor], None] = do_nothing
        self.on_before_update: Callable[[], None] = do_nothing  # at least once between backward and the update
        self.on_batch_end: Callable[[Any], None] = do_nothing  # is given each batch of any stage, as it ends
        self.has_left_the_epoch = False  # that the live run is ending
        self.batches = 0  # of training
        self.trained = self.validated = 0  # samples
        self.losses: list[float] = []  # of its steps
        self.validation_names: list[str] = []  # that the last validation logged
        self.validations: list[tuple[int, float]] = []  # the samples and the seconds of each
        self._before_validation: tuple[dict[str, Any], int, float] = {}, 0, 0.0
        self._updates = collections.Counter[int]()  # that optimizers really made: a gradient scaler skips some
        self._returned: Any = None
        self._backward_losses: list[tuple[torch.Tensor, torch.Tensor | float]] = []  # each with its scale
        self._stepped: list[Any] = []
        self._held: list[Any] = []
        self._patches = ExitStack()
        self._patches.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._patches.enter_context(register_optimizer_step_post_hook(self._count_update))

    @property
    def fewest_updates(self) -> int:
        return min((self._updates[_identity(optimizer)] for optimizer in self.trainer.optimizers), default=0)

    def loaders(self, stage: str) -> list[Any]:
        if stage == "val" and not self.trainer.enable_validation:
            return []
        Stage(self.trainer, stage).build()
        return Stage(self.trainer, stage).loaders or []

    def new_loaders(self, stage: str) -> list[Any]:
        """A stage's loaders, as the user's hook gives them now. No iterator starts."""
        if stage == "val" and not self.trainer.enable_validation:
            return []
        return Stage(self.trainer, stage).ask()

    def drop_workspaces(self) -> None:
        """As the run will when it starts. cuBLAS then takes new ones in mid-step, which can pin a large block."""
        if self._position.is_ahead("on_load_checkpoint"):
            self.trainer.accelerator.teardown()

    def start_fit(self, *, new_optimizers: bool = False) -> None:
        """Make the optimizers, unless the live run has them, and run the start hooks that it has not had.

        In a probe, the schedules stand still.
        """
        if new_optimizers or self._position.is_ahead("configure_optimizers"):
            run_state.make_optimizers(self.trainer)
        if outside := trained_outside(self.model, self.trainer.optimizers):  # the search's snapshot may lack them
            self._patches.enter_context(remember(self.trainer, *outside, weights=True, skip=[self.model]))
        if self._share < 1:
            silence_early_stopping(self.trainer)
        if not self._share:
            hold_weight_averaging(self.trainer)
        loops.prepare_fit(self.trainer, self._position, self._share == 1, self.while_building)
        if self._share and self._position.hook == "on_train_epoch_end":
            loops.start_next_epoch(self.trainer)
            self.has_left_the_epoch = True
        self.on_prepared()
        self._patches.enter_context(groups_added_once())
        loops.start_training(self.trainer, self._position)
        self.on_started()
        if not self._share:
            run_state.hold_schedules(self.trainer)
            hold_finetuning(self.trainer)
        silence_trackers(self.model)
        if self._needs_buckets:  # DDP keeps a second copy of the gradients, in its buckets
            self._held = [torch.zeros_like(parameter) for parameter in trainable_parameters(self.model)]
        first = self._watcher(
            on_after_backward=self._average,
            on_before_optimizer_step=lambda trainer, model, optimizer: self._stepped.append(optimizer),
            on_validation_start=self._validation_start,
        )
        last = self._watcher(
            on_train_batch_start=self._batch_start,
            on_before_backward=self._before_backward,
            on_after_backward=lambda *_: self.on_before_update(),
            on_train_batch_end=self._train_batch_end,
            on_validation_batch_end=functools.partial(self._evaluation_batch_end, "val"),
            on_validation_end=self._validation_end,
        )
        self.trainer.callbacks[:] = [first, *self.trainer.callbacks, last]

    def steps(self, training: Iterator[None] | None = None) -> Iterator[float]:
        """Take optimizer steps for as long as asked, and yield the loss of each, averaged over batches and ranks.

        It is inf for a loss that is not finite, and nan for a step without one. `training` takes the batches,
        and by default goes round the data with no validation.
        """
        pending: list[Callable[[], float]] = []  # reading one waits for the device, so that is left to the step's end
        updates, batches = self._updates.total(), self.batches
        for _ in training or loops.without_end(self.trainer, ends_epochs=False):
            if (loss := self._take_loss()) is not None:
                pending.append(loss)
            if self.model.automatic_optimization:
                is_done = not run_state.is_accumulating(self.trainer)
            else:
                is_done = self._updates.total() > updates or self.batches - batches >= MOST_BATCHES_PER_STEP
            if is_done:
                yield self._end_step(pending)
                pending, updates, batches = [], self._updates.total(), self.batches
        if self.batches and not self.losses:  # it has ended inside its first accumulation
            yield self._end_step(pending)

    def _end_step(self, pending: list[Callable[[], float]]) -> float:
        losses = [loss if math.isfinite(loss) else math.inf for loss in (read() for read in pending)]
        self.losses.append(self._ranks.mean(sum(losses) / len(losses) if losses else math.nan))
        return self.losses[-1]

    def evaluate(self, stage: str, batches: int, *, keep_gradients: bool) -> None:
        """Run the first batches of a stage. The watchers of `start_fit` see those of a fit's validation."""
        if stage != "val":
            hook = f"on_{'validation' if stage == 'validate' else stage}_batch_end"
            self.trainer.callbacks.append(self._watcher(**{hook: functools.partial(self._evaluation_batch_end, stage)}))
        if self.loaders(stage):
            loops.evaluate(self.trainer, stage, self._position, batches, keep_gradients)

    def has_lost_weights(self) -> bool:
        """Whether any rank's weights are huge or NaN. In another step, some kernels would then kill the device."""
        return self._ranks.mean(not weight_norm(self.model) < LOST) > 0

    def close(self) -> None:
        self._patches.close()
        run_state.let_go(self.trainer)
        abandon_step(self.model)
        self._held, self._returned = [], None

    def _check_if_ended(self) -> None:
        """Stop after SIGTERM or at the deadline. Ranks need not come here equally often, so each looks for itself."""
        self._ranks.check_alone()
        if not self._deadline.seconds_left:
            raise OutOfTime

    def _watcher(self, **hooks: Callable[..., object]) -> Any:
        callback = module_for(self.trainer, "callbacks").LambdaCallback
        return callback(**{name: Local(each) for name, each in hooks.items()})

    def _take_loss(self) -> Callable[[], float] | None:
        returned, backward = self._returned, self._backward_losses
        self._returned, self._backward_losses, self._stepped = None, [], []
        # What is returned can be from a closure's last call, made after the weights were fitted to this batch.
        loss = returned.get("loss") if isinstance(returned, dict) else returned
        if isinstance(loss, torch.Tensor) and not (self.model.automatic_optimization and backward):
            value = loss.detach().clone()
            return lambda: float(value.cpu().double().mean())  # MPS has no float64
        if not backward:
            return None
        factor = int(self.trainer.accumulate_grad_batches) if self.model.automatic_optimization else 1
        return lambda: factor * sum(float(each) / float(scale) for each, scale in backward)

    def _before_backward(self, trainer: Trainer, model: LightningModule, loss: torch.Tensor) -> None:
        self.on_before_backward(loss)
        # A closure that an optimizer calls again gives a loss from inside the update.
        is_repeat = self._stepped and (model.automatic_optimization or isinstance(self._stepped[-1], torch.optim.LBFGS))
        if not is_repeat:
            scale = 1.0 if trainer.scaler is None else trainer.scaler.scale(torch.ones((), device=loss.device))
            self._backward_losses.append((loss.detach().float().sum(), scale))

    def _average(self, trainer: Trainer, model: LightningModule) -> None:
        if self._averages and not run_state.is_accumulating(trainer):
            with torch.no_grad():
                average_gradients(model)
            self._has_own_buffers = True

    def _share_buffers(self) -> None:
        if self._averages and self._has_own_buffers and broadcasts_buffers(self.trainer):
            self._has_own_buffers = False
            share_buffers(self.model)

    def _batch_start(self, *_: object) -> None:
        self._check_if_ended()
        self._share_buffers()
        self.on_batch_start()

    def _train_batch_end(self, trainer: Trainer, model: LightningModule, outputs: Any, batch: Any, *_: object) -> None:
        self._returned = outputs
        self.batches += 1
        self.trained += run_state.samples_in(trainer, "train", batch)
        self.on_batch_end(batch)

    def _evaluation_batch_end(
        self, stage: str, trainer: Trainer, model: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self.validated += run_state.samples_in(trainer, stage, batch)
        self.on_batch_end(batch)
        self._check_if_ended()

    def _validation_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._share_buffers()
        self._before_validation = dict(trainer.callback_metrics), self.validated, time.perf_counter()

    def _validation_end(self, trainer: Trainer, model: LightningModule) -> None:
        before, validated, began = self._before_validation
        metrics = trainer.callback_metrics
        self.validation_names = [name for name, each in metrics.items() if each is not before.get(name)]
        self.validations.append((self.validated - validated, time.perf_counter() - began))

    def _before_update(self, *_: object) -> None:
        if not self.model.automatic_optimization:  # the step may call `backward` itself, which runs no hook
            self.on_before_update()

    def _count_update(self, optimizer: Optimizer, *_: object) -> None:
        self._updates[_identity(optimizer)] += 1


def _identity(optimizer: Optimizer) -> int:
    """A key that is the same for an optimizer and for one that wraps it, as Lookahead does."""
    return next((id(parameter) for group in optimizer.param_groups for parameter in group["params"]), 0)


def device_assert_error(rate: float) -> FatalSearchError:
    """The error to raise for such an assert. `rate` is the trial's highest, or 0 if its weights did not move."""
    cause = (
        f"while training at a rate of {rate:.3g}. The usual cause is a NaN from a diverged model in "
        f"`binary_cross_entropy`. Search with max_lr={rate / 10:.1g}, or use `binary_cross_entropy_with_logits`"
        if rate
        else "at no raised rate, so the cause is in the data or the model, such as a label out of range. Run a few "
        "steps on the CPU to see the line"
    )
    return FatalSearchError(
        f"A trial hit a device-side assert {cause}. The device is of no more use to this process, and the run could "
        "not be restored: start it again."
    )
