"""`AutoResume`."""

import functools
from collections.abc import Callable
from typing import Any

from facades.callbacks.searching import answers_of, recall_first
from facades.signatures import arguments_checked
from facades.tuning import SearchMemory
from finders.results import Report
from finders.search import Options, TimeLimit, in_seconds
from snapshot import UsageError
from snapshot.interface import (
    AnyModule,
    AnyTrainer,
    Ranks,
    Series,
    Trainer,
    Url,
    check_namespace,
    is_a,
    rng_kept,
    whole,
)
from snapshot.live.run_state import is_lightnings_finder
from snapshot.live.side_effects import in_trial, is_trial_or_replay
from snapshot.restart.files import event_files
from snapshot.restart.fit import ResumableFit
from snapshot.restart.script import Script, stored_state
from snapshot.restart.signals import WaitingSignals


class AutoResumeBase(SearchMemory):
    """Store the run as it goes and when the job is told to end, and continue from there when it starts again.

    Args:
        url: A folder or an fsspec URL, for this run alone. All ranks must reach it.
        every_n_steps: Store after each so many optimizer steps. It replaces `every`.
        every: The time between snapshots: seconds, or a time as `max_time` takes it. None stores only at the end.
        keep: How many snapshots to keep.
        storage_options: For the fsspec store. They are not stored.
    """

    _process_local = ("url", "every_n_steps", "every", "keep", "storage_options", "_fit", "_script")
    _notes = ""  # in a snapshot: the settings, the logs and the checkpoints that a restart goes by
    _script: Script | None = None

    @arguments_checked
    def __init__(
        self,
        url: Url,
        *,
        every_n_steps: int | None = None,
        every: TimeLimit = "00:10:00",
        keep: int = 2,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self.url, self.storage_options = url, storage_options
        self._series()  # it refuses a URL that cannot be used
        self.every_n_steps = None if every_n_steps is None else whole("every_n_steps", every_n_steps, 1)
        self.every, self.keep = in_seconds(every, "every"), whole("keep", keep, 1)
        self._fit: ResumableFit | None = None
        self._answers: dict[str, Any] = {}  # of the searching callbacks
        self._tuned: list[list[Any]] = []  # the finder and the result of each search before the fit

    def note_untuned(self, values: dict[str, Any]) -> None:
        script = self._this_script()
        script.untuned = values | script.untuned

    def once(self, trainer: Trainer, options: Options, find: Callable[[], Report]) -> tuple[Report, bool]:
        with rng_kept():
            newest = None if self._this_script().has_fitted else self._series().newest(Ranks(None))
        stored = [fields for name, fields in stored_state(newest)[0].get("_tuned", []) if name == options.name]
        earlier = stored[sum(name == options.name for name, _ in self._tuned) :]
        result = options.result_class.from_dict(earlier[0]) if earlier else self._search(trainer, find)
        self._tuned.append([options.name, result.to_dict()])
        return result, not earlier

    def _search(self, trainer: Trainer, find: Callable[[], Report]) -> Report:
        """Search with a cluster's warning held back for the fit, which can store the answer."""
        if trainer.is_global_zero:
            with rng_kept():
                self._series().check_writable()
        with WaitingSignals(self._this_script().signals).holding_warnings(trainer):
            return find()

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if in_trial():
            return
        self._fit = None  # a restore may have brought back that of an earlier fit
        script = self._this_script()
        if stage != "fit" and (script.is_passing or not script.has_fitted):
            with rng_kept():
                script.repeated_logs += event_files(trainer)
        if stage != "fit" or trainer.fast_dev_run:
            return
        if sum(isinstance(each, AutoResumeBase) for each in trainer.callbacks) > 1:
            raise UsageError("This Trainer has several AutoResume callbacks. Keep one.")
        if any(is_a(each, "ModelPruning") for each in trainer.callbacks):
            raise UsageError(
                "AutoResume cannot continue a run that ModelPruning has pruned, as a new start lacks the masks' hooks. "
                "Leave one of the two out, or prune with `torch.nn.utils.prune` in the model's `setup`."
            )
        for name in (type(each).__name__ for each in trainer.callbacks if is_lightnings_finder(each)):
            raise UsageError(
                f"AutoResume cannot continue a run with Lightning's own {name}, which would search again at a "
                "restart. Import LearningRateFinder and BatchSizeFinder from `facades`. They take the same arguments."
            )
        series = self._series()
        with rng_kept():
            newest = script.snapshot_to_continue(trainer, series, Ranks(trainer, "callbacks"))
            script.begin_fit(newest)
            self._fit = ResumableFit(self, trainer, series, script)
            self._fit.set_up(newest, functools.partial(recall_first, trainer, follows_a_fit=script.follows_a_fit))

    def on_train_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is not None and not in_trial():
            self._fit.start_training(self)

    def on_train_batch_start(self, trainer: AnyTrainer, pl_module: AnyModule, batch: Any, batch_idx: int) -> None:
        AutoResumeBase.on_train_start(self, trainer, pl_module)  # a fit with `keep_optimizers` leaves that hook out

    def on_train_batch_end(
        self, trainer: AnyTrainer, pl_module: AnyModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._fit.after_batch()

    def on_validation_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is None or is_trial_or_replay(trainer):
            return
        if trainer.sanity_checking:
            self._this_script().begin_sanity_check()
        else:
            self._this_script().read_loaders()

    def on_sanity_check_end(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._this_script().end_sanity_check()

    def on_validation_batch_end(self, trainer: AnyTrainer, *args: Any, **kwargs: Any) -> None:
        # Ranks may have different numbers of these batches, and so cannot agree here.
        fit = self._fit
        if fit is not None and not (fit.ranks.is_shared or trainer.sanity_checking or is_trial_or_replay(trainer)):
            fit.store_if_due()

    def on_train_epoch_end(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._fit.store_if_due()

    def on_train_end(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._fit.finish()

    def teardown(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        fit = self._fit
        if fit is not None and not in_trial():
            self._fit = None
            fit.close()

    def on_exception(self, trainer: AnyTrainer, pl_module: AnyModule, exception: BaseException) -> None:
        fit = self._fit
        if fit is not None and not in_trial():
            self._fit = None
            fit.close_after(exception)

    def _before_storing(self, trainer: Trainer) -> None:
        self._answers = answers_of(trainer)

    def _this_script(self) -> Script:
        self._script = self._script or Script()
        return self._script

    def _series(self) -> Series:
        return Series.at_url(self.url, self.storage_options)
