"""One fit under AutoResume: go on from the newest snapshot, and store new ones as they fall due."""

import json
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

from snapshot import Snapshot, StorageError, UsageError
from snapshot.adapter.patches import before_checkpoint_loads
from snapshot.interface import (
    NextFitsOptimizers,
    Ranks,
    Series,
    Stage,
    Trainer,
    Transient,
    Writer,
    before_next,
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
from snapshot.live.loaders import before_next_epoch
from snapshot.live.rates import left_of_run
from snapshot.live.run_state import loaders_of, tell
from snapshot.recovery.health import Health, steps_done
from snapshot.restart.baseline import LOADERS, callbacks_by_key
from snapshot.restart.changes import meanings_of
from snapshot.restart.edits import Edits
from snapshot.restart.files import RunFiles, keep_logged_parameters
from snapshot.restart.script import Script, notes_of, stored_state
from snapshot.restart.settings import Values, rates_of
from snapshot.restart.signals import WaitingSignals, ending_signals


class ResumeCallback(Protocol):
    """What is needed of the AutoResume callback. A snapshot holds its attributes, and so its notes."""

    url: Any
    every_n_steps: int | None
    every: float | None
    keep: int
    _notes: str
    _answers: Values

    def _before_storing(self, trainer: Trainer) -> None: ...


def _searches_in(answers: Values, finder: str) -> int:
    """How often the callbacks have called a finder, by their stored answers."""
    return sum(len(each.get(finder, {}).get("results", ())) for each in answers.values())


class ResumableFit(Transient):
    """Decides when to store, and continues a stored run. With several ranks, all must make each call."""

    def __init__(
        self, owner: ResumeCallback, trainer: Trainer, series: Series, script: Script, salt: str | None
    ) -> None:
        self._owner, self._trainer, self._series, self._script = owner, trainer, series, script
        self.ranks = Ranks(trainer, "callbacks")
        self._writer = Writer(series, owner.keep, Ranks(trainer, "writer"))
        self._files = RunFiles(trainer, series, script.checkpoints)
        script.begin_fit(trainer, salt)
        self._settings, self._baseline = script.settings, script.baseline
        self._ckpt_path = str(hook_position(trainer).ckpt_path or "")
        self._begun_from = self._baseline.key_of(self._ckpt_path)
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
        self._watch_the_set_up()  # after that, or the replay would hide its patches
        with self.ranks.together(StorageError):
            if trainer.is_global_zero:
                self._series.clear_leftovers()
                if newest is None:
                    self._series.check_writable()

    def _watch_the_set_up(self) -> None:
        """Read what the script begins with, as the fit builds it."""
        self._baseline.forget_what_a_fit_builds()
        before_checkpoint_loads(self._trainer, self._read_model, self._read_optimizers)
        before_next_epoch(self._trainer, self.read_loaders)
        if tuning := self._rate_from_tuner():  # it scales the optimizers as soon as they are made
            before_next(self._trainer, tuning, "_action", self._read_own_rates)
        else:
            before_next(self._trainer, self._trainer.strategy, "setup_precision_plugin", self._read_own_rates)

    def _rate_from_tuner(self) -> NextFitsOptimizers | None:
        """What will give the optimizers a rate that was tuned before the fit, if no attribute holds that."""
        return NextFitsOptimizers.on(self._trainer.strategy, "setup_optimizers")

    def _read_own_rates(self) -> None:
        self._settings.configured = rates_of(self._trainer)

    def _owners(self) -> Values:
        trainer = self._trainer
        callbacks = {key: each for key, each in callbacks_by_key(trainer).items() if not hasattr(each, "_tuned")}
        return {"datamodule": trainer.datamodule, "model": trainer.lightning_module} | callbacks

    def _read_model(self) -> None:
        self._baseline.read(self._trainer, self._owners())
        self._settings.read_model(self._trainer, is_seeded=bool(self._baseline.is_seeded))

    def _read_optimizers(self) -> None:
        trainer = self._trainer
        # The searching callbacks do not search again in a restart's hooks.
        repeating = {key: each for key, each in self._owners().items() if not hasattr(each, "_records")}
        self._baseline.read_after_start_hooks(trainer, repeating)
        self._baseline.read(trainer, {"optimizers": trainer.optimizers, "schedulers": trainer.lr_scheduler_configs})
        self._settings.read_optimizers(trainer, has_checkpoint=bool(self._ckpt_path))

    def read_loaders(self) -> None:
        """Read the loaders that have been built since the last call. Those of validation may come late."""
        built = {name: loaders_of(self._trainer, name.removesuffix("_loaders")) for name in LOADERS}
        if new := {name: each for name, each in built.items() if each is not None and name not in self._baseline.seen}:
            self._baseline.read(self._trainer, self._owners() | new)
            self._settings.read_loaders(self._trainer, self._baseline)

    def _continue_from(self, snapshot: Snapshot, recall: Callable[[Values], None]) -> None:
        own, states = stored_state(snapshot)
        answers, notes = own.get("_answers", {}), notes_of(snapshot)
        self._check_ckpt_path(notes)
        searched = {name for name in ("lr_find", "scale_batch_size") if _searches_in(answers, name)}
        searched |= {"lr_find"} if self._rate_from_tuner() else set()
        edits = Edits(self._trainer, snapshot, notes, self._script, searched)

        def after_setup() -> None:
            with edits.around_recall():
                recall(edits.by_new_state_key(answers))

        @contextmanager
        def around_restore() -> Iterator[None]:
            for name in (name for name in LOADERS if getattr(snapshot.data, name) is not None):
                Stage(self._trainer, name.removesuffix("_loaders")).build()
            self.read_loaders()
            is_over = not self._has_started
            with edits.around_restore(str(self._owner.url), is_over=is_over):
                tell(self._trainer, f"Continuing from step {snapshot.loops.global_step}, stored at {snapshot.url}.")
                yield
            self._owner._notes = ""
            if not (is_over and self._script.is_passing):  # the later fit has files of its own
                self._files.go_back_to(notes, self.ranks, trains=not is_over)

        goes_on = edits.overrule_a_stop(states)
        if_it_fails = continue_from(
            snapshot, self._trainer, after_setup, around_restore, edits.by_stored_name(), overrules_stop=goes_on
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
        trainer, owner = self._trainer, self._owner
        position = position_to_capture(trainer, str(owner.url))
        self.check_weights()
        self._stored_at = time.monotonic()
        fault = self._health and self._health.fault(trainer)
        if fault := next(filter(None, self.ranks.gather(fault)), None):
            self._warn_of_ruin(fault)
            return False
        self.wait()
        rate_searches = _searches_in(owner._answers, "lr_find")
        owner._before_storing(trainer)
        if _searches_in(owner._answers, "lr_find") > rate_searches:  # an edit is to replace the rate that it has found
            self._settings.rates = rates_of(trainer)
        notes: Values = {"declared": self._settings.notes(), "sound": self._sound, "begun_from": self._begun_from}
        notes |= self._baseline.notes() | {"ends": self._script.ends}
        notes |= {"left": left_of_run(trainer, position)}
        with rng_kept(), self.ranks.together(StorageError):
            notes |= self._files.notes()
            notes |= {"meanings": meanings_of(self._baseline)} if is_last else {}
        owner._notes = json.dumps(notes)
        try:
            withholding = self._baseline.withholding(self._settings.names_of_callbacks)
            self._newest = self._writer.store(trainer, position, withholding, [self._sound, *self._script.ends])
        finally:
            owner._notes = ""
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
        self._script.end_fit(self._trainer, self._newest)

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

    def _warn_of_ruin(self, fault: str) -> None:
        if not self._has_warned and self._trainer.is_global_zero:
            warn(
                f"At step {self._trainer.global_step} {fault}, so AutoResume stores nothing while that lasts. Earlier "
                "snapshots stay. Add DivergenceRecovery, or start again with a lower rate."
            )
        self._has_warned = True
