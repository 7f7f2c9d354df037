"""`AutoResume`."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs

from facades.callbacks.searching import answers_of, arguments_checked, recall_first
from finders.common.finder import Finder
from finders.common.messages import logger_for
from finders.common.options import TimeLimit, in_seconds, whole
from finders.common.report import Report
from finders.live.signals import HeldSignals
from finders.trial.in_trial import in_trial, is_trial_or_replay
from finders.tuning import SearchMemory
from snapshot import Snapshot, StorageError, UsageError
from snapshot.adapter import AnyModule, AnyTrainer, Ranks, Trainer, check_namespace, do_nothing, is_a, job_of
from snapshot.interface import (
    Series,
    Transient,
    Url,
    Writer,
    continue_from,
    folder_at,
    generators_kept,
    is_replaying,
    moment_to_capture,
    warn,
)


@attrs.define
class _Fit(Transient):
    """What one process knows during one fit."""

    writer: Writer
    signals: HeldSignals
    ranks: Ranks
    end_replay: Callable[[], None] = do_nothing
    stored_at: float = attrs.Factory(time.monotonic)
    step: int = 0  # as the batch began
    has_passed_on: bool = False


class AutoResumeBase(SearchMemory):
    """Store the run as it goes and when the job is told to end, and continue from there when it starts again.

    Args:
        url: A folder or an fsspec URL, for this run alone. All ranks must reach it.
        every_n_steps: Store after each so many optimizer steps. It replaces `every`.
        every: The time between snapshots: seconds, or a time as `max_time` takes it. None stores only at the end.
        keep: How many snapshots to keep.
        storage_options: For the fsspec store. They are not stored.
    """

    _process_local = ("url", "every_n_steps", "every", "keep", "storage_options", "_fit", "_has_run")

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
        folder_at(url, storage_options)
        self.url, self.storage_options = url, storage_options
        self.every_n_steps = None if every_n_steps is None else whole("every_n_steps", every_n_steps, 1)
        self.every, self.keep = in_seconds(every, "every"), whole("keep", keep, 1)
        self._fit: _Fit | None = None
        self._has_run = False
        self._answers: dict[str, Any] = {}  # of the searching callbacks
        self._tuned: list[list[Any]] = []  # the finder and the result of each search before the fit

    def once(self, finder: Finder[Any, Any], find: Callable[[], Report]) -> Report:
        with generators_kept():
            newest = None if self._has_run else self._series().newest(Ranks(None))
        earlier = self._own_state(newest).get("_tuned", [])[len(self._tuned) :]
        result = finder.from_dict(earlier[0][1]) if earlier and earlier[0][0] == finder.name else find()
        self._tuned.append([finder.name, result.to_dict()])
        return result

    def setup(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        check_namespace(trainer, self)
        if in_trial():
            return
        self._fit = None  # a restore may have brought back that of an earlier fit
        if stage != "fit" or trainer.fast_dev_run:
            return
        if sum(isinstance(each, AutoResumeBase) for each in trainer.callbacks) > 1:
            raise UsageError("This Trainer has several AutoResume callbacks. Keep one.")
        job, series, ranks = job_of(trainer), self._series(), Ranks(trainer, "callbacks")
        with generators_kept():
            newest = self._to_continue(trainer, series, ranks)
            self._fit = _Fit(Writer(series, self.keep, Ranks(trainer, "writer")), HeldSignals(trainer), ranks)
            self._has_run = True
            if newest is not None:
                answers = self._own_state(newest).get("_answers", {})
                self._fit.end_replay = continue_from(newest, job, lambda: recall_first(trainer, answers))
                self._say(trainer, f"Continuing from step {newest.loops.global_step}, stored at {newest.url}.")
            with ranks.together(StorageError):
                if trainer.is_global_zero:
                    series.clear_leftovers()

    def on_train_start(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is not None and not in_trial():
            self._fit.signals.install()
            self._fit.step = trainer.global_step

    def on_train_batch_start(self, trainer: AnyTrainer, pl_module: AnyModule, batch: Any, batch_idx: int) -> None:
        AutoResumeBase.on_train_start(self, trainer, pl_module)  # a fit with `keep_optimizers` leaves that hook out

    def on_train_batch_end(
        self, trainer: AnyTrainer, pl_module: AnyModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (fit := self._fit) is not None and not is_trial_or_replay(trainer):
            steps = self.every_n_steps
            self._check(trainer, fit, steps is not None and trainer.global_step // steps > fit.step // steps)
            if trainer.global_step > fit.step:  # the optimizer has its state by now
                fit.writer.get_ready(trainer)

    def on_validation_batch_end(self, trainer: AnyTrainer, *args: Any, **kwargs: Any) -> None:
        # Ranks may have different numbers of these batches, and so cannot agree here.
        fit = self._fit
        if fit is not None and not (fit.ranks.is_shared or trainer.sanity_checking or is_trial_or_replay(trainer)):
            self._check(trainer, fit, False)

    def on_train_epoch_end(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if self._fit is not None and not is_trial_or_replay(trainer):
            self._check(trainer, self._fit, False)

    def on_train_end(self, trainer: AnyTrainer, pl_module: AnyModule) -> None:
        if (fit := self._fit) is not None and not is_trial_or_replay(trainer):
            self._store(trainer, fit)
            fit.writer.wait()

    def teardown(self, trainer: AnyTrainer, pl_module: AnyModule, stage: str | None = None) -> None:
        if not in_trial() and (fit := self._fit) is not None:
            self._fit = None
            fit.end_replay()
            fit.writer.wait()

    def on_exception(self, trainer: AnyTrainer, pl_module: AnyModule, exception: BaseException) -> None:
        if in_trial() or (fit := self._fit) is None:
            return
        self._fit, was_replaying = None, is_replaying(trainer)
        fit.end_replay()
        try:
            if is_a(exception, "SIGTERMException") and not (fit.has_passed_on or was_replaying):
                with suppress(UsageError):  # no fit could continue from here, and the last snapshot stands
                    self._store(trainer, fit)
            fit.writer.wait()
        except StorageError as error:  # raising would hide what has ended the run
            warn(str(error))

    def _check(self, trainer: Trainer, fit: _Fit, is_due: bool) -> None:
        is_late = self.every_n_steps is None and time.monotonic() - fit.stored_at >= (self.every or float("inf"))
        late, busy, failed, *signals = fit.ranks.totals(
            is_late, fit.writer.is_busy, fit.writer.has_failed, *fit.signals.take()
        )
        if failed:
            fit.writer.wait()
        if is_due or (late and not busy) or any(signals):
            self._store(trainer, fit)
        if any(signals):
            fit.writer.wait()
            self._say(trainer, f"Stored step {trainer.global_step} in {self.url}, as the job has been told to end.")
            fit.has_passed_on = bool(signals[0])
            fit.signals.pass_on(signals)

    def _store(self, trainer: Trainer, fit: _Fit) -> None:
        self._answers = answers_of(trainer)
        fit.writer.store(job_of(trainer), moment_to_capture(trainer, str(self.url)))
        fit.stored_at = time.monotonic()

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
        return newest

    def _series(self) -> Series:
        return Series(folder_at(self.url, self.storage_options))

    def _own_state(self, snapshot: Snapshot | None) -> dict[str, Any]:
        states = snapshot.callbacks.states().values() if snapshot else ()
        return next((state for state in states if "_tuned" in state), {})

    def _say(self, trainer: Trainer, text: str) -> None:
        if trainer.is_global_zero:
            logger_for(trainer).info("%s", text)
