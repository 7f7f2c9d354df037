"""`LearningRateFinder` and `BatchSizeFinder`, with the arguments, attributes and methods of Lightning's."""

from collections.abc import Callable, Iterable
from typing import Any

from facades.callbacks.searching import Finder, Record, Searching
from facades.signatures import arguments_checked
from facades.tuning import Search, search_for
from finders.batch_size.find import SIZE_DEFAULTS, SizeOptions
from finders.batch_size.result import BatchSizeResult
from finders.batch_size.search import MODES
from finders.batch_size.sizing import FixedLoader
from finders.learning_rate.find import RATE_DEFAULTS, RateOptions
from finders.learning_rate.result import LearningRateResult
from finders.results import Report
from finders.search import TimeLimit
from snapshot import UsageError
from snapshot.interface import AnyModule, AnyTrainer, Trainer, is_whole, warn
from snapshot.live.loaders import last_epoch, repeats_an_epoch
from snapshot.live.run_state import is_resuming
from snapshot.live.side_effects import is_trial_or_replay

Epochs = int | list[int] | Callable[[int], bool] | None


class ByEpoch(Searching):
    """Knows whether a search is due. With `epochs=None`, one is due as the fit starts and never again."""

    _finder: Finder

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

    def _records(self) -> dict[Finder, Record]:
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


class _Finder(ByEpoch):
    """What the two callbacks share: their results in checkpoints and pickles, and their arguments."""

    _shown_as: str  # the public attribute that holds the latest result
    _more: dict[str, Any]

    @property
    def results(self) -> dict[int, Any]:
        """The results of the searches in a fit, by epoch."""
        return self._record.results

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._record.load_state_dict(state_dict, self._finder)
        self._adopt()

    def state_dict(self) -> dict[str, Any]:
        return self._record.state_dict() if self._applied() else {}

    def __getstate__(self) -> dict[str, Any]:
        """Results as plain data, so that a loader which admits only listed classes needs no class but the callback's.

        They stay objects for a subclass that unpickles itself, and with a rule of the user's, which no dict holds.
        """
        state = dict(vars(self))
        if type(self).__setstate__ is not _Finder.__setstate__ or callable(self._more.get("rule")):
            return state
        for name in ("log", "log_dict"):  # Lightning lends these for each run, and they would bring the model along
            state.pop(name, None)
        state["_record"] = self._record.state_dict() | {"is_from_checkpoint": self._record.is_from_checkpoint}
        if isinstance(state[self._shown_as], Report):
            state["_record"]["shown"] = state.pop(self._shown_as).to_dict()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(plain := state["_record"], dict):  # older pickles hold the objects
            self._record = Record()
            self._record.load_state_dict(plain, self._finder)
            self._record.is_from_checkpoint = plain["is_from_checkpoint"]
            if "shown" in plain:
                vars(self)[self._shown_as] = self._finder.result_class.from_dict(plain["shown"])

    def _arguments(self, *names: str) -> dict[str, Any]:
        """The search's arguments. They are kept under Lightning's names, which subclasses change between searches."""
        return {name.removesuffix("_steps"): getattr(self, f"_{name}") for name in names}

    def _key(self, **identity: Any) -> str:
        epochs = (
            getattr(self.epochs, "__qualname__", type(self.epochs).__name__) if callable(self.epochs) else self.epochs
        )
        return f"{type(self).__qualname__}{identity | {'epochs': epochs}}"


class LearningRateFinderBase(_Finder):
    """Find the learning rate inside `fit`, and apply it.

    Args:
        min_lr: A bound that is never crossed. None leaves it to the search.
        max_lr: Likewise.
        num_training_steps: The scale of the search. Short trials take about three times this many steps, and whole
            runs up to 25 times.
        mode: The spacing of the sweep, "exponential" or "linear".
        early_stop_threshold: Scales the test for divergence. None turns it off.
        update_attr: False searches, and applies and records nothing.
        attr_name: The attribute that holds the rate. By default `lr`, `learning_rate` or the one that it follows.
        epochs: Search as these epochs start: a list, or a function of the epoch. None searches as the fit starts.
        rule: "trials", or a rule that reads the sweep.
        optimizer: With several optimizers, the number of the one to tune.
        monitor: Judge trials by this value from validation.
        maximize: Whether more of the monitor is better.
        time_limit: For each search: seconds, or a time as `max_time` takes it.
        snapshot_url: Where the search keeps its snapshot.
    """

    _finder, _shown_as, _turn = RateOptions, "optimal_lr", 2

    @arguments_checked
    def __init__(
        self,
        min_lr: float | None = None,
        max_lr: float | None = None,
        num_training_steps: int = RATE_DEFAULTS.num_training,
        mode: str = RATE_DEFAULTS.mode,
        early_stop_threshold: float | None = RATE_DEFAULTS.early_stop_threshold,
        update_attr: bool = True,
        attr_name: str = RATE_DEFAULTS.attr_name,
        epochs: Epochs = None,
        *,
        rule: str | Callable[..., Any] = RATE_DEFAULTS.rule,
        optimizer: int | None = None,
        monitor: str | None = None,
        maximize: bool | None = None,
        time_limit: TimeLimit = None,
        snapshot_url: str | None = None,
    ) -> None:
        super().__init__(epochs)
        self._min_lr, self._max_lr, self._num_training_steps = min_lr, max_lr, num_training_steps
        self._mode, self._early_stop_threshold = mode, early_stop_threshold
        self._update_attr, self._attr_name = update_attr, attr_name
        self._more: dict[str, Any] = {"rule": rule, "optimizer": optimizer, "monitor": monitor, "maximize": maximize}
        self._more |= {"time_limit": time_limit, "snapshot_url": snapshot_url}
        self._is_postponed = False
        self.optimal_lr: LearningRateResult | None = None
        self._search_of(self._finder)

    @property
    def state_key(self) -> str:
        return self._key(attr_name=self._attr_name, optimizer=self._more["optimizer"])

    def lr_find(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        """Search now. The result is in `optimal_lr`."""
        if is_resuming(trainer):  # the checkpoint has the answer, or else would overwrite it
            self._is_postponed = not self._record.is_from_checkpoint
            return
        self.optimal_lr = self._search(self._finder, trainer, pl_module) or self.optimal_lr

    def on_fit_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._is_due_at_start(trainer):
            self.lr_find(trainer, pl_module)

    def _search_if_due(self, finder: Finder, trainer: Trainer) -> None:
        if self._is_postponed or self._is_due_now(trainer):
            self.lr_find(trainer, trainer.lightning_module)
        self._is_postponed = False

    def _search_of(self, finder: Finder) -> Search:
        names = "min_lr", "max_lr", "num_training_steps", "mode", "early_stop_threshold", "attr_name", "update_attr"
        return search_for(finder, self._arguments(*names) | self._more, type(self).__name__)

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

    SUPPORTED_MODES: Any = MODES
    _finder, _shown_as, _turn = SizeOptions, "result", 0

    @arguments_checked
    def __init__(
        self,
        mode: str = SIZE_DEFAULTS.mode,
        steps_per_trial: int = SIZE_DEFAULTS.steps_per_trial,
        init_val: int = SIZE_DEFAULTS.init_val,
        max_trials: int = SIZE_DEFAULTS.max_trials,
        batch_arg_name: str = SIZE_DEFAULTS.batch_arg_name,
        margin: float = SIZE_DEFAULTS.margin,
        max_val: int = SIZE_DEFAULTS.max_val,
        epochs: Epochs = None,
        *,
        memory_limit: int | float | str | None = None,
        effective_batch_size: int | None = None,
        val_batch_arg_name: str | None = None,
        time_limit: TimeLimit = None,
        snapshot_url: str | None = None,
    ) -> None:
        super().__init__(epochs)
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
        self._search_of(self._finder)

    @property
    def state_key(self) -> str:
        return self._key(batch_arg_name=self._batch_arg_name)

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_fitting = stage == "fit"

    def scale_batch_size(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        """Search now. The size is in `optimal_batch_size`, and the evidence in `result`."""
        self._is_fitting = trainer.state.fn == "fit"
        if (result := self._search(self._finder, trainer, pl_module)) is not None:
            self.result, self.optimal_batch_size = result, result.suggestion()

    def on_fit_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._is_due_at_start(trainer):
            self.scale_batch_size(trainer, pl_module)

    def on_validation_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if trainer.state.fn == "validate":
            self._search_for_evaluation(trainer, pl_module)

    def on_test_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        self._search_for_evaluation(trainer, pl_module)

    on_predict_start = on_test_start

    def _search_for_evaluation(self, trainer: Trainer, pl_module: AnyModule) -> None:
        try:
            if self.epochs is None:
                self.scale_batch_size(trainer, pl_module)
        except FixedLoader as error:  # the callback may be there only for the fit
            warn(f"{type(self).__name__} leaves this size as it is. {error}")

    def _search_if_due(self, finder: Finder, trainer: Trainer) -> None:
        if self._is_due_now(trainer):
            self.scale_batch_size(trainer, trainer.lightning_module)

    def _search_of(self, finder: Finder) -> Search:
        arguments = self._arguments(
            "mode", "steps_per_trial", "init_val", "max_trials", "batch_arg_name", "margin", "max_val"
        )
        if self._is_fitting:
            arguments |= self._for_fit
        elif name := self._for_fit["val_batch_arg_name"]:  # with no training, the size to find is that of validation
            arguments["batch_arg_name"] = name
        return search_for(finder, arguments | self._more, type(self).__name__)

    def _adopt(self) -> None:
        if (result := self._record.latest) is not None:
            self.result, self.optimal_batch_size = result, result.suggestion()
