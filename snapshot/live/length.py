"""How long the run is that the trials stand for. Every finder takes that from here."""

import math

import attrs

from snapshot.interface import Trainer, is_a

# A run with no end in sight counts as the longer of these.
USUAL_EPOCHS, USUAL_STEPS = 10, 2000


@attrs.frozen
class RunLength:
    """What is left of the run, in optimizer steps. What has no limit, or is not known, is infinite."""

    epoch: float = math.inf  # the steps in one
    epochs: float = math.inf  # by `max_epochs`
    most_steps: float = math.inf  # by `max_steps` and `max_time`
    check_interval: float = math.inf  # `val_check_interval`, in steps
    check_every: int | None = 1  # `check_val_every_n_epoch`
    patience: int | None = None  # EarlyStopping's, in validations
    least_steps: float = 0  # before which it cannot stop the run

    @property
    def cap(self) -> float:
        """The steps at which a limit of the Trainer ends the run."""
        steps = min(self.epoch * self.epochs, self.most_steps)
        return steps if steps == math.inf else max(1, round(steps))

    @property
    def between_validations(self) -> float:
        if self.check_every is None and self.check_interval < math.inf:
            return self.check_interval
        return min(self.check_interval, self.epoch) * (self.check_every or 1)

    @property
    def steps(self) -> int:
        """The best guess that takes no training. A run that stops early is taken to improve for as long as it waits."""
        steps = self.cap if self.patience is None else self.if_best_after(self.patience + 2)
        if steps == math.inf:
            steps = max(USUAL_STEPS, USUAL_EPOCHS * self.epoch if self.epoch < math.inf else 0)
        return round(steps)

    @property
    def fewest_steps(self) -> float:
        """The steps of the run if it stops as early as it can."""
        return self.cap if self.patience is None else self.if_best_after(1)

    def if_best_after(self, validations: int) -> float:
        """Where EarlyStopping ends the run, unless a limit does so first."""
        stop = (validations + (self.patience or 0)) * self.between_validations
        return min(self.cap, max(stop, self.least_steps))


def length_of_run(trainer: Trainer, into_epoch: float = 0.0) -> RunLength:
    """What is left of a fit that has its loaders and optimizers. `into_epoch` is the share of its epoch done."""
    accumulation, model = trainer.accumulate_grad_batches, trainer.lightning_module
    epoch = trainer.num_training_batches / accumulation
    epoch = epoch if epoch == math.inf else max(1, math.ceil(epoch))
    counted_a_step = 1 if model.automatic_optimization else max(1, len(trainer.optimizers))  # by `global_step`
    patiences = [each.patience for each in trainer.callbacks if is_a(each, "EarlyStopping")]
    by_min_epochs = ((trainer.min_epochs or 0) - trainer.current_epoch) * epoch if epoch < math.inf else 0
    interval = (getattr(trainer, "val_check_batch", None) or math.inf) / accumulation
    return RunLength(
        epoch=epoch,
        epochs=_left(trainer.max_epochs, trainer.current_epoch + into_epoch),
        most_steps=_left(trainer.max_steps, trainer.global_step) / counted_a_step,
        check_interval=interval if interval == math.inf else math.ceil(interval),
        check_every=trainer.check_val_every_n_epoch,
        patience=min(patiences, default=None),
        least_steps=max(by_min_epochs, (trainer.min_steps or 0) - trainer.global_step),
    )


def _left(limit: int | None, done: float) -> float:
    """What is left of a limit. A run that is over is taken to be followed by one as long."""
    if limit is None or limit < 1:
        return math.inf
    return limit - done if done < limit else limit
