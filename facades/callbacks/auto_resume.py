"""`AutoResume`."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from facades.callbacks.searching import answers_of, recall_first
from facades.signatures import arguments_checked
from facades.tuning import SearchMemory
from finders.results import Report
from finders.search import Options, TimeLimit, in_seconds
from snapshot import Snapshot, StorageError, UsageError
from snapshot.interface import (
    AnyModule,
    AnyTrainer,
    HeldSignals,
    Ranks,
    Series,
    Trainer,
    Transient,
    Url,
    check_namespace,
    is_a,
    is_replaying,
    rng_kept,
    whole,
)
from snapshot.live.side_effects import in_trial, is_trial_or_replay
from snapshot.restart.baseline import Baseline
from snapshot.restart.edits import ScriptSettings, plain
from snapshot.restart.fit import ResumableFit, notes_of, stored_state, warning_signals, workers_sheltered


@attrs.define
class _Script(Transient):
    """What this start of the script has done before the fit that is next."""

    untuned: dict[str, Any] = attrs.Factory(dict)
    signals: set[int] = attrs.Factory(set)
    finished_fits: int = 0
    built: dict[str, Any] = attrs.Factory(dict)  # by a fit that has failed, and that the next goes on with
    # The model of its last fit, and what the first fit of that model began with.
    model: object = None
    began: tuple[ScriptSettings, Baseline] | None = None


class AutoResumeBase(SearchMemory):
    """Store the run as it goes and when the job is told to end, and continue from there when it starts again.

    Args:
        url: A folder or an fsspec URL, for this run alone. All ranks must reach it.
        every_n_steps: Store after each so many optimizer steps. It replaces `every`.
        every: The time between snapshots: seconds, or a time as `max_time` takes it. None stores only at the end.
        keep: How many snapshots to keep.
        storage_options: For the fsspec store. They are not stored.
    """

    _process_local = ("url", "every_n_steps", "every", "keep", "storage_options", "_fit", "_has_run", "_script")
    _notes = ""  # in a snapshot: the settings, the logs and the checkpoints that a restart goes by
    _script: _Script | None = None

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
        self._has_run = False
        self._answers: dict[str, Any] = {}  # of the searching callbacks
        self._tuned: list[list[Any]] = []  # the finder and the result of each search before the fit

    def note_untuned(self, values: dict[str, Any]) -> None:
        script = self._this_script()
        script.untuned = {name: plain(value) for name, value in values.items()} | script.untuned

    def once(self, trainer: Trainer, options: Options, find: Callable[[], Report]) -> Report:
        with rng_kept():
            newest = None if self._has_run else self._series().newest(Ranks(None))
        earlier = stored_state(newest)[0].get("_tuned", [])[len(self._tuned) :]
        if earlier and earlier[0][0] == options.name:
            result = options.result_class.from_dict(earlier[0][1])
        else:
            result = self._search(trainer, find)
        self._tuned.append([options.name, result.to_dict()])
        return result

    def _search(self, trainer: Trainer, find: Callable[[], Report]) -> Report:
        """Search with a cluster's warning held back for the fit, which can store the answer."""
        if trainer.is_global_zero:
            with rng_kept():
                self._series().check_writable()
        signals = HeldSignals()
        signals.hold(warning_signals(trainer))
        try:
            with workers_sheltered(trainer):
                return find()
        finally:
            signals.release()
            self._this_script().signals |= signals.received

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if in_trial():
            return
        self._fit = None  # a restore may have brought back that of an earlier fit
        if stage != "fit" or trainer.fast_dev_run:
            return
        if sum(isinstance(each, AutoResumeBase) for each in trainer.callbacks) > 1:
            raise UsageError("This Trainer has several AutoResume callbacks. Keep one.")
        if any(is_a(each, "ModelPruning") for each in trainer.callbacks):
            raise UsageError(
                "AutoResume cannot continue a run that ModelPruning has pruned, as a new start lacks the masks' hooks. "
                "Leave one of the two out, or prune with `torch.nn.utils.prune` in the model's `setup`."
            )
        series, ranks = self._series(), Ranks(trainer, "callbacks")
        with rng_kept():
            newest = self._to_continue(trainer, series, ranks)
            self._fit = ResumableFit(self, trainer, series, *self._beginning(trainer, notes_of(newest).get("salt")))
            self._fit.lock()
            self._fit.hold_early_warnings(self._this_script().signals)
            self._has_run = True
            if newest is not None:
                self._fit.continue_from(newest, functools.partial(recall_first, trainer))
            self._fit.watch_the_set_up()
            with ranks.together(StorageError):
                if trainer.is_global_zero:
                    series.clear_leftovers()
                    if newest is None:
                        series.check_writable()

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
        if self._fit is not None and not (trainer.sanity_checking or is_trial_or_replay(trainer)):
            self._fit.read_loaders()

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
            self._fit, script = None, self._this_script()
            script.finished_fits, script.built = script.finished_fits + 1, {}
            fit.close()

    def on_exception(self, trainer: AnyTrainer, pl_module: AnyModule, exception: BaseException) -> None:
        fit = self._fit
        if fit is not None and not in_trial():
            self._fit = None
            fit.close_after(exception)

    def _before_storing(self, trainer: Trainer) -> None:
        self._answers = answers_of(trainer)

    def _this_script(self) -> _Script:
        self._script = self._script or _Script()
        return self._script

    def _beginning(self, trainer: Trainer, salt: str | None) -> tuple[ScriptSettings, Baseline]:
        """What the script begins with. A second fit goes by the model as it was before the first changed it."""
        script = self._this_script()
        began = script.began if script.model is trainer.lightning_module else None
        baseline = began[1] if began else Baseline(salt)
        settings = ScriptSettings.of(trainer, script.untuned, baseline)
        first = began[0] if began else settings
        script.model, script.began = trainer.lightning_module, (first, baseline)
        kept = {name: getattr(first, name) for name in ("attributes", "numbers", "origin")}
        script.built = script.built if began else {}
        return attrs.evolve(settings, earlier_fits=script.finished_fits, built=script.built, **kept), baseline

    def _to_continue(self, trainer: Trainer, series: Series, ranks: Ranks) -> Snapshot | None:
        if is_replaying(trainer) and self._has_run:  # it goes on from its own last fit
            return None
        newest = series.newest(ranks, trainer.global_rank, trainer.world_size)
        if newest is None and series.damaged:
            raise StorageError(
                f"No snapshot in {self.url} is whole. To start afresh, remove them or name another place."
            )
        if newest is not None and is_replaying(trainer):
            raise UsageError(
                f"This Trainer is set to continue a run, and AutoResume has another in {self.url}. Restore only "
                "while `snapshot.latest(url)` is None."
            )
        return None if newest is not None and self._has_passed(trainer, newest) else newest

    def _has_passed(self, trainer: Trainer, snapshot: Snapshot) -> bool:
        """Whether an earlier fit of this Trainer has ended with the snapshot, which would undo what came since."""
        script, earlier_fits = self._this_script(), notes_of(snapshot).get("declared", {}).get("earlier_fits", 0)
        is_there = script.model is trainer.lightning_module and trainer.global_step == snapshot.loops.global_step
        return is_there and earlier_fits < script.finished_fits

    def _series(self) -> Series:
        return Series.at_url(self.url, self.storage_options)
