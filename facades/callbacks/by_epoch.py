"""A callback with one finder, which searches as the fit starts or as the chosen epochs do."""

from collections.abc import Callable, Iterable
from typing import Any

from facades.callbacks.searching import Record, Searching
from snapshot import UsageError
from snapshot.interface import AnyModule, AnyTrainer, Trainer, is_whole, warn
from snapshot.live.in_trial import is_trial_or_replay
from snapshot.live.loaders import last_epoch, repeats_an_epoch
from snapshot.live.run_state import is_resuming

Epochs = int | list[int] | Callable[[int], bool] | None


class ByEpoch(Searching):
    """Knows whether a search is due. With `epochs=None`, one is due as the fit starts and never again."""

    _finder: str

    def __init__(self, epochs: Epochs) -> None:
        self.epochs = _checked(epochs)
        self._record = Record()
        self._searched_at_start: int | None = None

    def on_train_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if not isinstance(self.epochs, list) or is_trial_or_replay(trainer) or trainer.fast_dev_run:
            return
        end = last_epoch(trainer)
        late = [epoch for epoch in self.epochs if epoch > end]
        if late:
            warn(
                f"{type(self).__name__} has epochs={self.epochs}, and this run's last epoch is {end}, so it "
                f"will not search in {late}. Epochs count from 0."
            )

    def _records(self) -> dict[str, Record]:
        return {self._finder: self._record}

    def _is_due_at_start(self, trainer: Trainer) -> bool:
        """Whether to search as the fit starts, before the optimizers are final, so that it is as if set by hand."""
        self._searched_at_start = None
        if is_resuming(trainer):  # its epoch is not known yet
            return self.epochs is None
        if self.epochs is None or self._is_chosen(trainer.current_epoch):
            self._searched_at_start = trainer.current_epoch
        return self._searched_at_start is not None

    def _is_due_now(self, trainer: Trainer) -> bool:
        epoch = trainer.current_epoch
        is_in_checkpoint = self._record.is_from_checkpoint and epoch in self._record.results
        if epoch == self._searched_at_start or is_in_checkpoint or repeats_an_epoch(trainer):
            return False
        return self._is_chosen(epoch)

    def _is_chosen(self, epoch: int) -> bool:
        if callable(self.epochs):
            return bool(self.epochs(epoch))
        return self.epochs is not None and epoch in self.epochs


def _checked(epochs: Any) -> Any:
    if epochs is None or callable(epochs):
        return epochs
    values = list(epochs) if isinstance(epochs, Iterable) and not isinstance(epochs, str) else [epochs]
    if not all(map(is_whole, values)):
        raise UsageError(f"epochs={epochs!r} cannot be used. Give epochs counted from 0, or a function of the epoch.")
    return sorted(map(int, values))
