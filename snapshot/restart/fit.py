"""One fit under AutoResume: go on from the newest snapshot, and store new ones as they fall due."""

import functools
import json
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

from snapshot import Snapshot, StorageError, UsageError
from snapshot.interface import (
    Ranks,
    Series,
    Trainer,
    Transient,
    Writer,
    before_signal_handlers,
    continue_from,
    do_nothing,
    hook_position,
    is_a,
    is_replaying,
    position_to_capture,
    rng_kept,
    warn,
)
from snapshot.live.rates import left_of_run
from snapshot.live.run_state import tell
from snapshot.recovery.health import Health, steps_done
from snapshot.restart.changes import meanings_of
from snapshot.restart.edits import Edits
from snapshot.restart.files import RunFiles, keep_logged_parameters, remove_repeated_events
from snapshot.restart.metrics import following_new_metrics
from snapshot.restart.script import Script, Values, notes_of, rates_of, searches_in
from snapshot.restart.signals import WaitingSignals, ending_signals
from snapshot.resume.next_fit import build_stored_loaders


class ResumeCallback(Protocol):
    """What is needed of the AutoResume callback. A snapshot holds its attributes, and so its notes."""

    url: Any
    every_n_steps: int | None
    every: float | None
    keep: int
    _notes: str
    _answers: Values

    def _before_storing(self, trainer: Trainer) -> None: ...


class ResumableFit(Transient):
    """Decides when to store, and continues a stored run. With several ranks, all must make each call."""

    def __init__(self, owner: ResumeCallback, trainer: Trainer, series: Series, script: Script) -> None:
        self._owner, self._trainer, self._series, self._script = owner, trainer, series, script
        self.ranks = Ranks(trainer, "callbacks")
        self._writer = Writer(series, owner.keep, Ranks(trainer, "writer"))
        self._files = RunFiles(trainer, series, script.checkpoints)
        self._ckpt_path = str(hook_position(trainer).ckpt_path or "")
        self._begun_from = script.baseline.key_of(self._ckpt_path)
        self._signals, self._patches = WaitingSignals(script.signals), ExitStack()
        self._health: Health | None = None
        self._stored_at, self._step = time.monotonic(), 0
        self._is_resumed = self._has_started = self._has_passed_on = self._has_warned = False
        # The newest snapshot, and the newest that a sound step has followed. DivergenceRecovery keeps that up.
        self._newest: int | None = None
        self._sound: int | None = None
        self.check_weights: Callable[[], None] = do_nothing  # DivergenceRecovery puts its own here

    def set_up(self, newest: Snapshot | None, recall: Callable[[Values], None]) -> None:
        """Take the folder, and go on from a snapshot if there is one. `recall` applies the searches' stored answers."""
        trainer = self._trainer
        with self.ranks.together(StorageError):
            if trainer.is_global_zero:
                self._patches.enter_context(self._series.locked())
        self._patches.enter_context(self._signals.holding_warnings(trainer))
        before_signal_handlers(trainer, self._signals.release)  # Lightning adds no handler where it finds one
        if newest is not None:
            self._continue_from(newest, recall)
        else:
            self._script.repeated_logs.clear()
        self._script.watch_the_set_up(has_checkpoint=bool(self._ckpt_path))  # last, or the replay would hide it
        with self.ranks.together(StorageError):
            if trainer.is_global_zero:
                self._series.clear_leftovers()
                if newest is None:
                    self._series.check_writable()

    def _continue_from(self, snapshot: Snapshot, recall: Callable[[Values], None]) -> None:
        notes, edits = notes_of(snapshot), Edits(self._trainer, snapshot, self._script, str(self._owner.url))
        self._check_ckpt_path(notes)

        def read_loaders() -> None:
            build_stored_loaders(snapshot, self._trainer)
            self._script.read_before_training()

        @contextmanager
        def around_restore() -> Iterator[None]:
            read_loaders()
            is_over = not self._has_started
            with edits.around_restore(is_over=is_over):
                tell(self._trainer, f"Continuing from step {snapshot.loops.global_step}, stored at {snapshot.url}.")
                self._script.hooks.remove_again()
                yield
            self._owner._notes = ""
            self._patches.enter_context(following_new_metrics(self._trainer, is_edited=bool(edits.changes)))
            if not (is_over and self._script.is_passing):  # the later fit has files of its own
                self._files.go_back_to(notes, self.ranks, trains=not is_over)
                with rng_kept(), self.ranks.together(StorageError):
                    remove_repeated_events(self._script.repeated_logs, notes.get("events", ()))

        after_setup, goes_on = functools.partial(edits.recall_answers, recall), edits.overrule_a_stop()
        if_it_fails = continue_from(
            snapshot,
            self._trainer,
            after_setup,
            read_loaders,
            around_restore,
            edits.by_stored_name(),
            first_counters=self._script.first_counters,
            overrules_stop=goes_on,
        )
        self._patches.callback(if_it_fails)
        self._is_resumed, self._newest = True, Series.number_of(snapshot)
        older = [each for each in self._series.numbers(committed=True) if each < self._newest]
        self._sound = notes.get("sound") or max(older, default=None)
        self._patches.enter_context(keep_logged_parameters(self._trainer, notes.get("events", ())))

    def _check_ckpt_path(self, notes: Values) -> None:
        """Refuse a checkpoint that the run did not begin from. Its own last one only stands for going on."""
        given, self._begun_from = self._begun_from, notes.get("begun_from", self._begun_from)
        if self._ckpt_path and given != self._begun_from and not self._files.is_latest(self._ckpt_path):
            raise UsageError(
                f"`fit` was given ckpt_path={self._ckpt_path!r}, and {self._owner.url} holds a run that did not begin "
                "from that. To go on with that run, leave `ckpt_path` out. For a new one, use another `url`."
            )

    def start_training(self, owner: ResumeCallback) -> None:
        """Get ready to store. A second call only notes the step and the owner, which `keep_optimizers` may swap."""
        self._owner, trainer = owner, self._trainer
        self._step = steps_done(trainer)
        if self._has_started:
            return
        self._has_started, self._health = True, Health(trainer.lightning_module)
        self._signals.hold(ending_signals(trainer))
        stores_as_it_goes = self._owner.every is not None or self._owner.every_n_steps is not None
        starts_afresh = not self._is_resumed and not trainer.global_step
        with rng_kept(), self.ranks.together(StorageError):
            if trainer.is_global_zero and self._is_resumed:  # a finished run may be in a folder that is read-only
                self._series.check_writable()
        if starts_afresh and stores_as_it_goes:  # an earlier start may have ended before its first snapshot
            self._files.go_back_to({}, self.ranks, trains=True)

    def after_batch(self) -> None:
        every, step = self._owner.every_n_steps, steps_done(self._trainer)
        self.store_if_due(every is not None and step // every > self._step // every)
        if step > self._step:  # the optimizer has its state by now
            self._writer.get_ready(self._trainer)

    def store_if_due(self, is_due: bool = False) -> None:
        owner, numbers = self._owner, ending_signals(self._trainer)
        is_late = owner.every_n_steps is None and time.monotonic() - self._stored_at >= (owner.every or float("inf"))
        received = [number in self._signals.received for number in numbers]
        is_busy = self._writer.is_busy
        late, busy, failed, *counts = self.ranks.totals(is_late, is_busy, self._writer.has_failed, *received)
        if failed or not busy:
            self.wait()
        if signals := [number for number, count in zip(numbers, counts, strict=True) if count]:
            self._store_and_pass_on(signals)
        elif is_due or (late and not busy):
            self.store()

    def _store_and_pass_on(self, signals: list[int]) -> None:
        has_stored = self.store()
        self.wait()
        if has_stored:
            step = self._trainer.global_step
            tell(self._trainer, f"Stored step {step} in {self._owner.url}, as the job has been told to end.")
        self._has_passed_on |= signal.SIGTERM in signals
        self._signals.received.difference_update(signals)
        for number in signals:
            self._signals.pass_on(number)

    def store(self, *, is_last: bool = False) -> bool:
        """Start writing a snapshot, unless the state is not finite. Return whether one was started."""
        trainer, owner, script = self._trainer, self._owner, self._script
        position = position_to_capture(trainer, str(owner.url))
        self.check_weights()
        self._stored_at = time.monotonic()
        fault = self._health and self._health.fault(trainer)
        if fault := next(filter(None, self.ranks.gather(fault)), None):
            self._warn_of_ruin(fault)
            return False
        self.wait()
        rate_searches = searches_in(owner._answers, "lr_find")
        owner._before_storing(trainer)
        if searches_in(owner._answers, "lr_find") > rate_searches:  # an edit is to replace the rate that it has found
            script.settings.rates = rates_of(trainer)
        notes = script.notes() | {"sound": self._sound, "begun_from": self._begun_from}
        notes["left"] = left_of_run(trainer, position)
        with rng_kept(), self.ranks.together(StorageError):
            notes |= self._files.notes()
            notes |= {"meanings": meanings_of(script.baseline)} if is_last else {}
        owner._notes = json.dumps(notes)
        try:
            withholding = script.baseline.withholding(script.settings.names_of_callbacks)
            self._newest = self._writer.store(trainer, position, withholding, [self._sound, *script.ends])
        finally:
            owner._notes = ""
        script.note_snapshot(self._newest)
        self._files.begin_snapshot()
        self._stored_at = time.monotonic()
        return True

    def wait(self) -> None:
        try:
            self._writer.wait()
        except BaseException:
            self._files.abandon_snapshot()
            raise
        self._files.end_snapshot()

    def finish(self) -> None:
        self._sound = None
        self.store(is_last=True)
        self.wait()

    def note_sound_step(self) -> None:
        self._sound = self._newest

    def earlier_snapshot(self) -> Snapshot | None:
        """The last snapshot that a sound step followed, for a run that diverges from the one that it resumed."""
        trainer, found = self._trainer, None
        self.wait()
        if self._sound is not None:
            try:
                with rng_kept():
                    found = self._series.read(self._sound, trainer.global_rank, trainer.world_size)
            except StorageError as error:
                warn(f"The rewind cannot go further back, to an earlier snapshot. {error}")
        return found if all(self.ranks.gather(found is not None)) else None

    def close(self) -> None:
        with self._patches:
            self.wait()
            if signal.SIGINT in self._signals.received:  # it has come after the last batch
                self._signals.pass_on(signal.SIGINT)
        self._script.end_fit(self._newest)

    def close_after(self, exception: BaseException) -> None:
        was_replaying, is_preempted = is_replaying(self._trainer), is_a(exception, "SIGTERMException")
        if is_preempted and isinstance(exception, SystemExit):
            exception.code = 128 + signal.SIGTERM  # Lightning's has none, and a scheduler takes 0 for done
        try:
            if is_preempted and not (self._has_passed_on or was_replaying):
                with suppress(UsageError):  # no fit could continue from here, and the last snapshot stands
                    self.store()
            self.wait()
        except StorageError as error:  # raising would hide what has ended the run
            warn(str(error))
        finally:
            self._patches.close()
            with suppress(RuntimeError):  # a device that has failed cannot be read, and bears no other attempt
                self._script.note_what_is_left()

    def _warn_of_ruin(self, fault: str) -> None:
        if not self._has_warned and self._trainer.is_global_zero:
            warn(
                f"At step {self._trainer.global_step} {fault}, so AutoResume stores nothing while that lasts. Earlier "
                "snapshots stay. Add DivergenceRecovery, or start again with a lower rate."
            )
        self._has_warned = True
