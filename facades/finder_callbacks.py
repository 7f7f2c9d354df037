"""`LearningRateFinder` and `BatchSizeFinder`, with the arguments, attributes and methods of Lightning's."""

from collections.abc import Callable
from typing import Any

from facades.agenda import Epochs, Record, Searching, checked_epochs, is_due, is_resuming
from facades.apply import watch_first_loaders
from finders import BatchSizeResult, LearningRateResult
from finders.batch.modes import MODES as SIZE_MODES
from finders.batch.options import SizeOptions
from finders.deadline import TimeLimit
from finders.lr.options import RateOptions
from snapshot._lightning import live


class _Finder(Searching):
    def __init__(self, epochs: Epochs) -> None:
        self.epochs = checked_epochs(epochs)
        self._record = Record()
        self._searched_at_start: int | None = None

    @property
    def results(self) -> dict[int, Any]:
        """The results of the searches in a fit, by epoch."""
        return self._record.results

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._record.load_state_dict(state_dict)
        self._adopt()

    def _key(self, **identity: Any) -> str:
        epochs = (
            getattr(self.epochs, "__qualname__", type(self.epochs).__name__) if callable(self.epochs) else self.epochs
        )
        return f"{type(self).__qualname__}{identity | {'epochs': epochs}}"

    def _is_due_at_start(self, trainer: Any) -> bool:
        """A search for the first epoch is made before the optimizers are final, so that it is as if set by hand."""
        due = self.epochs is None or (not is_resuming(trainer) and is_due(self.epochs, trainer.current_epoch))
        self._searched_at_start = trainer.current_epoch if due and not is_resuming(trainer) else None
        return due

    def _is_due_now(self, trainer: Any) -> bool:
        epoch = trainer.current_epoch
        is_done = epoch == self._searched_at_start or (self._record.is_from_checkpoint and epoch in self.results)
        return not is_done and not live.repeats_an_epoch(trainer) and is_due(self.epochs, epoch)


class LearningRateFinderBase(_Finder):
    """Find the learning rate inside `fit`, and apply it.

    Args:
        min_lr: A bound that is never crossed. None leaves it to the search.
        max_lr: Likewise.
        num_training_steps: The scale of the search, which takes about three times this many steps.
        mode: The spacing of the sweep, "exponential" or "linear".
        early_stop_threshold: Scales the test for divergence. None turns it off.
        update_attr: False searches, and applies and records nothing.
        attr_name: The attribute that holds the rate. By default `lr` or `learning_rate`.
        epochs: Search as these epochs start: a list, or a function of the epoch. None searches as the fit starts.
        rule: "trials", or a rule that reads the sweep.
        optimizer: With several optimizers, the number of the one to tune.
        monitor: Judge trials by this value from `validation_step`.
        maximize: Whether more of the monitor is better.
        time_limit: For each search: seconds, or a time as `max_time` takes it.
        snapshot_url: Where the search keeps its snapshot.
    """

    _turn = 2

    def __init__(
        self,
        min_lr: float | None = None,
        max_lr: float | None = None,
        num_training_steps: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
        epochs: Epochs = None,
        *,
        rule: str | Callable[..., Any] = "trials",
        optimizer: int | None = None,
        monitor: str | None = None,
        maximize: bool = False,
        time_limit: TimeLimit = None,
        snapshot_url: str | None = None,
    ) -> None:
        super().__init__(epochs)
        # Under Lightning's names, which subclasses change between searches.
        self._min_lr, self._max_lr, self._num_training_steps = min_lr, max_lr, num_training_steps
        self._mode, self._early_stop_threshold = mode, early_stop_threshold
        self._update_attr, self._attr_name = update_attr, attr_name
        self._more: dict[str, Any] = {
            "rule": rule,
            "optimizer": optimizer,
            "monitor": monitor,
            "maximize": maximize,
            "time_limit": time_limit,
            "snapshot_url": snapshot_url,
        }
        self._is_postponed = False
        self.optimal_lr: LearningRateResult | None = None
        self._options()

    @property
    def state_key(self) -> str:
        return self._key(attr_name=self._attr_name, optimizer=self._more["optimizer"])

    def lr_find(self, trainer: Any, pl_module: Any) -> None:
        """Search now. The result is in `optimal_lr`."""
        if is_resuming(trainer):  # the checkpoint has the answer, or else would overwrite it
            self._is_postponed = not self._record.is_from_checkpoint
            return
        result = self._search_rate(trainer, pl_module, self._record, self._options(), update=self._update_attr)
        self.optimal_lr = result or self.optimal_lr

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_due_at_start(trainer):
            self.lr_find(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self._record.state_dict() if self._update_attr else {}

    def _find_rate_if_due(self, trainer: Any) -> None:
        is_postponed, self._is_postponed = self._is_postponed, False
        if is_postponed or self._is_due_now(trainer):
            self.lr_find(trainer, trainer.lightning_module)

    def _options(self) -> RateOptions:
        return RateOptions(
            min_lr=self._min_lr,
            max_lr=self._max_lr,
            num_training=self._num_training_steps,
            mode=self._mode,
            early_stop_threshold=self._early_stop_threshold,
            attr_name=self._attr_name,
            **self._more,
        )

    def _records(self) -> dict[str, Record]:
        return self._records_to_share() if self._update_attr else {}

    def _records_to_share(self) -> dict[str, Record]:
        return {"lr_find": self._record}

    def _adopt(self) -> None:
        self.optimal_lr = self._record.latest


class BatchSizeFinderBase(_Finder):
    """Find the batch size inside `fit`, `validate`, `test` or `predict`, and apply it.

    Args:
        mode: "power", "binsearch", "throughput" or "efficient".
        steps_per_trial: Steps at each size.
        init_val: The size that "power" doubles and halves.
        max_trials: No answer exceeds `init_val * 2**(max_trials - 1)`.
        batch_arg_name: The attribute that the loaders are built from.
        margin: The share of the limit that "binsearch" leaves free.
        max_val: No answer exceeds this.
        epochs: Search as these epochs of a fit start: a list, or a function of the epoch. None searches as each
            stage starts.
        memory_limit: The most that each process may use: bytes, "8GB", or a share of the device.
        effective_batch_size: Choose a size and an accumulation that make exactly this many samples a step.
        val_batch_arg_name: The attribute for validation, where that has a size of its own.
        time_limit: For each search: seconds, or a time as `max_time` takes it.
        snapshot_url: Where the search keeps its snapshot.
    """

    SUPPORTED_MODES: Any = tuple(SIZE_MODES)
    _turn = 0

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
        epochs: Epochs = None,
        *,
        memory_limit: int | float | str | None = None,
        effective_batch_size: int | None = None,
        val_batch_arg_name: str | None = None,
        time_limit: TimeLimit = None,
        snapshot_url: str | None = None,
    ) -> None:
        super().__init__(epochs)
        # Under Lightning's names, which subclasses change between searches.
        self._mode, self._steps_per_trial, self._init_val = mode, steps_per_trial, init_val
        self._max_trials, self._batch_arg_name = max_trials, batch_arg_name
        self._margin, self._max_val = margin, max_val
        self._more: dict[str, Any] = {
            "memory_limit": memory_limit,
            "time_limit": time_limit,
            "snapshot_url": snapshot_url,
        }
        self._for_fit: dict[str, Any] = {
            "effective_batch_size": effective_batch_size,
            "val_batch_arg_name": val_batch_arg_name,
        }
        self._is_fitting = True
        self.optimal_batch_size: int | None = init_val
        self.result: BatchSizeResult | None = None
        self._size_options()

    @property
    def state_key(self) -> str:
        return self._key(batch_arg_name=self._batch_arg_name)

    def setup(self, trainer: Any, pl_module: Any, stage: str | None = None) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_fitting = stage == "fit"
        if self._is_fitting:
            watch_first_loaders(trainer, pl_module)

    def scale_batch_size(self, trainer: Any, pl_module: Any) -> None:
        """Search now. The size is in `optimal_batch_size`, and the evidence in `result`."""
        self._is_fitting = trainer.state.fn == "fit"
        if (result := self._search_size(trainer, pl_module, self._record)) is not None:
            self.result, self.optimal_batch_size = result, result.suggestion()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_due_at_start(trainer):
            self.scale_batch_size(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate" and self.epochs is None:
            self.scale_batch_size(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self.epochs is None:
            self.scale_batch_size(trainer, pl_module)

    on_predict_start = on_test_start

    def state_dict(self) -> dict[str, Any]:
        return self._record.state_dict()

    def _find_size_if_due(self, trainer: Any) -> None:
        if self._is_due_now(trainer):
            self.scale_batch_size(trainer, trainer.lightning_module)

    def _size_options(self) -> SizeOptions:
        # Outside a fit there is no training, and the size to find is that of validation, where it has its own.
        name = self._batch_arg_name if self._is_fitting else self._for_fit["val_batch_arg_name"] or self._batch_arg_name
        return SizeOptions(
            mode=self._mode,
            steps_per_trial=self._steps_per_trial,
            init_val=self._init_val,
            max_trials=self._max_trials,
            batch_arg_name=name,
            margin=self._margin,
            max_val=self._max_val,
            **self._more,
            **(self._for_fit if self._is_fitting else {}),
        )

    def _records(self) -> dict[str, Record]:
        return {"scale_batch_size": self._record}

    def _adopt(self) -> None:
        if (result := self._record.latest) is not None:
            self.result, self.optimal_batch_size = result, result.suggestion()
