"""Bring a new fit to the very line at which a snapshot was taken.

The fit sets up and starts as any other. Then its loops jump to the snapshot's epoch and batch, and go through that
batch, validation or end of epoch with the user's hooks muted. At the hook in which the snapshot was taken, `wake`
puts the state back, and Lightning's own code goes on from there. So no part of a loop is imitated here.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import attrs
from torch.utils._pytree import tree_map

from snapshot.adapter.classes import Trainer, is_a
from snapshot.adapter.distributed import Ranks
from snapshot.adapter.hooks import (
    BETWEEN_BATCHES,
    BETWEEN_VALIDATION_BATCHES,
    SET_UP,
    HookPosition,
    call_order,
    hook_name_kept,
    hook_position,
    interruption_of,
    position_of_stop,
)
from snapshot.adapter.interpreter import in_signal_handler
from snapshot.adapter.job import Job
from snapshot.adapter.loaders import Stage, loader_classes_kept
from snapshot.adapter.loops import counted_as, on_device, read_counters, write_counters
from snapshot.adapter.patches import do_nothing, patched
from snapshot.adapter.usage import UsageError
from snapshot.errors import warn
from snapshot.trainer.record import Snapshot
from snapshot.trainer.state import by_name

_START = ("on_fit_start", "on_train_start")
_BATCH = ("on_train_batch_start", "on_train_batch_end")
_VALIDATION = tuple(
    f"on_validation_{when}" for when in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
)
_IN_LOOP = ("on_train_epoch_start", *_BATCH, *_VALIDATION, "on_train_epoch_end")
FINISHED = ("on_train_end", "on_fit_end", "teardown")
RESUMABLE = (*_START, *_IN_LOOP, *FINISHED, BETWEEN_BATCHES, BETWEEN_VALIDATION_BATCHES)

Action = Callable[[], None]

_replaying: dict[int, "Replay"] = {}  # by the `id` of the Trainer

_WAIT_FOR_RANKS = 10  # seconds
_STARTS_AFRESH = (*SET_UP, "configure_optimizers")
_CAPTURE_INSTEAD = "Capture in a hook of the loop, such as on_train_batch_end or on_train_epoch_end."


def is_replaying(trainer: Trainer) -> bool:
    """Whether this fit is going through hooks that the run it continues has already run."""
    return id(trainer) in _replaying


def call_off_replay(trainer: Trainer) -> None:
    """Have a fit that is still setting up no longer head for its snapshot, so that it can head for another."""
    if is_replaying(trainer):
        _replaying[id(trainer)].__exit__()


@contextmanager
def leaving_the_run(trainer: Trainer) -> Iterator[None]:
    """Around a restore, outside any run, of state from inside one: keep what says that no run is going on."""
    bars = [(bar, dict(vars(bar))) for bar in trainer.callbacks if is_a(bar, "ProgressBar")]
    state = dict(vars(trainer.state))
    yield
    vars(trainer.state).update(state)
    for bar, attributes in bars:
        vars(bar).update(attributes)
    trainer.strategy._model = trainer.lightning_module
    trainer.lightning_module._current_fx_name = None


class Destination:
    """The hook and the batch that a replay heads for, and `wake`, which puts the state back there."""

    def __init__(
        self,
        job: Job,
        loops: dict[str, Any],
        should_stop: bool,
        wake: Action,
        *,
        started: Sequence[object] = (),
        by_stored_name: dict[str, Any] | None = None,
        before_reload: Action = do_nothing,
    ) -> None:
        """`loops` has the values of a `LoopState`, and `by_stored_name` the callbacks that go by other names there.

        Those `started` need no start hooks, as they are the very objects that ran them. `before_reload` sees the run's
        first loaders, if it has gone on to others.
        """
        self.reloaded, self.before_reload = loops.get("reloaded", ()), before_reload
        self.hook, self.counters = loops["hook"], loops["counters"]
        self.arguments = on_device(loops["arguments"], job.trainer.strategy.root_device)
        self.should_stop, self.wake, self.started = should_stop, wake, started
        self._job, self._had, self._by_stored_name = job, loops["had"], by_stored_name or {}

    def was_called(self, owner: object) -> bool:
        """Whether this callback or model had run the hook when the snapshot was taken."""
        owners = by_name(self._job.trainer) | self._by_stored_name | {"model": self._job.model}
        return any(owners.get(name) is owner for name in self._had)

    def batches(self, loop: str = "") -> dict[str, Any]:
        return self.counters[f"fit_loop.epoch_loop.{loop}batch_progress"]


class Replay:
    """A context around one `Trainer._run`. `plan` is asked for the destination once the processes are connected."""

    def __init__(self, trainer: Trainer, plan: Callable[[], Destination]) -> None:
        self._trainer, self._plan = trainer, plan
        self._patches, self._first_loaders = ExitStack(), ExitStack()
        self._patches.push(self._first_loaders)
        self._reloads: dict[str, int] = {}  # by stage, the epoch in which the run has built the loaders that it has
        _replaying[id(trainer)] = self
        self._patches.callback(_replaying.pop, id(trainer), None)

    def __enter__(self) -> None:
        unbegun = tree_map(lambda count: type(count)(), read_counters(self._trainer))  # the restore has moved them
        self._around(self._trainer._data_connector, "prepare_data", before=lambda: self._begin(unbegun))

    def begin_in_setup(self, instead_of_checkpoint: Callable[[], None], first_counters: dict[str, Any]) -> None:
        """Start the replay in a run that is at its `setup` hooks. The caller calls `__exit__` if that run fails."""
        self._patch(
            self._trainer._checkpoint_connector,
            "_restore_modules_and_callbacks",
            lambda *_, **__: instead_of_checkpoint(),
        )
        self._begin(first_counters)

    def __exit__(self, *error: object) -> None:
        self._patches.close()

    def _begin(self, first: dict[str, Any]) -> None:
        """`first` has the counters with which the snapshot's fit began."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        self._to = to = self._plan()
        if getattr(trainer, "reload_dataloaders_every_n_epochs", 0) and to.reloaded:
            self._begin_with_first_loaders(first)
        write_counters(trainer, to.counters)
        if to.hook in FINISHED:
            trainer.should_stop = to.should_stop
        else:
            self._unfinish()
        for owner, hook in itertools.product(to.started, _START):
            self._mute(owner, hook)
        if to.hook in _START:
            self._wake_in_hook()
        else:
            self._around(loop, "on_run_start", after=self._wake if to.hook in FINISHED else self._enter_loop)
        if to.hook != "on_fit_start":
            self._patch(trainer, "_run_sanity_check", self._feign_sanity_check)
        # A Trainer with nothing left to do skips its loop, and must have the state all the same.
        self._around(loop, "run", after=self._finish)

    def _begin_with_first_loaders(self, first: dict[str, Any]) -> None:
        """A hook may build its loader by the epoch, as for a curriculum. The set-up must get what the first one did."""
        trainer = self._trainer
        write_counters(trainer, first)
        for stage, epoch in zip(("train", "val"), self._to.reloaded, strict=True):
            loop = Stage(trainer, stage).loop
            Stage(trainer, stage).drop()  # a failed attempt has left later ones
            build = functools.partial(self._build_first, loop.setup_data, first, max(0, epoch))
            self._first_loaders.enter_context(patched(loop, "setup_data", build))
            if epoch > trainer.current_epoch and (stage == "train" or trainer.enable_validation):
                self._reloads[stage] = epoch

    def _build_first(self, build: Action, first: dict[str, Any], last_reload: int) -> None:
        try:
            with counted_as(self._trainer, first), loader_classes_kept():
                build()
        except FileNotFoundError:  # the run has deleted the shards that it has used
            with self._in_epoch(last_reload):
                build()

    def _in_epoch(self, epoch: int) -> AbstractContextManager[object]:
        return patched(self._trainer.fit_loop.epoch_progress.current, "completed", epoch)

    def _reload(self) -> None:
        """Build the loaders that the run has gone on to, in the epoch in which it did."""
        trainer, reloads, self._reloads = self._trainer, self._reloads, {}
        if reloads:
            self._to.before_reload()
        self._first_loaders.close()
        for stage, epoch in reloads.items():
            with self._in_epoch(epoch):
                Stage(trainer, stage).drop()
                Stage(trainer, stage).build()

    def _feign_sanity_check(self) -> None:
        """Build its loaders where it would, so that a hook which draws a seed or a split draws as it did before."""
        if self._trainer.enable_validation and self._trainer.num_sanity_val_steps and not self._to.started:
            Stage(self._trainer, "val").build()

    def _finish(self) -> None:
        trainer, to = self._trainer, self._to
        was_skipped = is_replaying(trainer)  # a loop that had more to do has called its own end hooks
        self._wake()
        if was_skipped and to.hook == "on_train_end":
            with ExitStack() as stack:
                for owner in call_order(trainer, to.hook):
                    if to.was_called(owner) or is_a(owner, "ProgressBar"):
                        stack.enter_context(patched(owner, to.hook, do_nothing))
                trainer.fit_loop.on_run_end()

    def _unfinish(self) -> None:
        """Set the counters back by one, or the loop would take a snapshot of the last step for a finished run."""
        trainer = self._trainer
        epochs, epoch_loop = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop
        epochs.processed = epochs.completed  # type: ignore[attr-defined]
        if 0 < trainer.max_steps == trainer.global_step:
            epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed -= 1
            epoch_loop.manual_optimization.optim_step_progress.total.completed -= 1

    def _enter_loop(self) -> None:
        trainer, to = self._trainer, self._to
        epoch_loop = trainer.fit_loop.epoch_loop
        self._reload()
        for owner in (*trainer.callbacks, trainer.lightning_module):
            if not is_a(owner, "ProgressBar"):
                for hook in _IN_LOOP:
                    self._mute(owner, hook)
        self._patch(trainer._logger_connector, "log_metrics", do_nothing)
        if to.hook in _IN_LOOP:
            self._wake_in_hook()
        if to.hook in _BATCH:
            self._patch(epoch_loop, "advance", self._feign_batch)
        elif to.hook in (*_VALIDATION, BETWEEN_VALIDATION_BATCHES):
            self._patch(epoch_loop, "advance", self._skip_batch)
            self._patch(epoch_loop.val_loop, "_evaluation_step", self._feign_validation_batch)
            self._patch(epoch_loop, "_should_check_val_fx", lambda _: True)
        elif to.hook == "on_train_epoch_end":
            self._patch(epoch_loop, "run", do_nothing)
        elif to.hook == BETWEEN_BATCHES:
            self._around(epoch_loop, "on_run_start", after=self._wake)

    def _feign_batch(self, fetcher: Any) -> None:
        """Go through the snapshot's batch again, with its stored inputs and outputs in place of a step."""
        trainer, to = self._trainer, self._to
        epoch_loop = trainer.fit_loop.epoch_loop
        *outputs, batch, index = to.arguments
        epoch_loop.batch_progress.current.ready = index
        self._skip_transfer()
        for optimization in (epoch_loop.automatic_optimization, epoch_loop.manual_optimization):
            self._patch(optimization, "run", lambda *_: outputs[0])
        self._patch(epoch_loop, "update_lr_schedulers", do_nothing)
        if is_a(fetcher, "_DataLoaderIterDataFetcher"):  # the step does the fetching, so the loop takes nothing
            fetcher._batch, fetcher._batch_idx, fetcher.done = batch, index, False
        else:
            fetcher = _OneBatch(() if batch is None else batch, to.batches()["is_last_batch"])
        type(epoch_loop).advance(epoch_loop, fetcher)

    def _skip_batch(self, fetcher: Any) -> None:
        self._trainer.fit_loop.epoch_loop.batch_progress.load_state_dict(self._to.batches())
        # The loop keeps this in a local while it validates. None would make the next batch reset the epoch's means.
        self._trainer._logger_connector._first_loop_iter = False

    def _feign_validation_batch(self, batch: Any, *rest: Any) -> None:
        """Pass over the batches before the snapshot's, and go through that one with its stored inputs and outputs."""
        to, loop = self._to, self._trainer.fit_loop.epoch_loop.val_loop
        batches = loop.batch_progress
        is_last = batches.current.ready + 1 >= to.batches("val_loop.")["current"]["ready"]
        if "_batch_" not in to.hook or not is_last:
            batches.increment_ready()
            if is_last and to.hook == BETWEEN_VALIDATION_BATCHES:
                self._wake()
            return
        outputs, stored = to.arguments[:2] if to.hook.endswith("end") else (None, to.arguments[0])
        if stored is not None:
            self._skip_transfer()
        model = self._trainer.lightning_module
        self._patch(model, "validation_step", functools.wraps(model.validation_step)(lambda *_, **__: outputs))
        type(loop)._evaluation_step(loop, batch if stored is None else stored, *rest)

    def _skip_transfer(self) -> None:
        for name in ("_on_before_batch_transfer", "_apply_batch_transfer_handler"):
            self._patch(self._trainer.lightning_module, name, lambda batch, *_, **__: batch)

    def _wake_in_hook(self) -> None:
        """Wake after the last owner that has run the hook, or before the first if none has."""
        to = self._to
        order = call_order(self._trainer, to.hook)
        called = [owner for owner in order if to.was_called(owner)]
        owner = called[-1] if called else order[0]
        current = getattr(owner, to.hook)

        @functools.wraps(current)
        def gate(*args: Any, **kwargs: Any) -> Any:
            if called:
                current(*args, **kwargs)
            self._wake()
            return None if called else getattr(owner, to.hook)(*args, **kwargs)

        self._patch(owner, to.hook, gate)

    def _wake(self) -> None:
        if is_replaying(self._trainer):
            self._reload()
            self._patches.close()
            with hook_name_kept(self._trainer.lightning_module):
                self._to.wake()

    def _mute(self, owner: object, hook: str) -> None:
        # Lightning reads a hook's signature, and whether it is overridden, through `__wrapped__`.
        self._patch(owner, hook, functools.wraps(getattr(owner, hook))(lambda *_, **__: None))

    def _patch(self, obj: object, name: str, value: Any) -> None:
        self._patches.enter_context(patched(obj, name, value))

    def _around(self, obj: object, name: str, before: Action = do_nothing, after: Action = do_nothing) -> None:
        """Run `before` and `after` around the next call of a method."""
        original, block = getattr(obj, name), self._patches.enter_context(ExitStack())

        def once(*args: object, **kwargs: object) -> Any:
            block.close()
            before()
            result = original(*args, **kwargs)
            after()
            return result

        block.enter_context(patched(obj, name, once))


@attrs.frozen
class _OneBatch:
    batch: Any
    done: bool

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, 0, 0


def position_to_capture(trainer: Trainer, stored_at: str | None) -> HookPosition:
    """The hook that the run is in. For a stored snapshot, refuse now one that no fit could continue from."""
    position, place = hook_position(trainer), None
    if (exception := interruption_of(trainer)) is not None:
        position = position_of_stop(trainer, exception) or HookPosition(None, "on_exception")
        if position.method is None:
            place = f"on_exception, as the {type(exception).__name__} may have cut a step in half"
    if position.method == "fit" and in_signal_handler():
        place = "a signal handler, which may have cut a step in half"
    elif position.method == "fit" and not position.hook and threading.current_thread() is not threading.main_thread():
        place = "another thread than the fit's, which goes on meanwhile"
    if stored_at is not None and place is not None:
        raise UsageError(
            f"No fit could continue from a snapshot taken in {place}, so nothing was written to {stored_at}. "
            f"{_CAPTURE_INSTEAD} A signal handler can set a flag for that hook. on_exception works after SIGTERM."
        )
    stop = f"{trainer.global_step} {position.hook}"
    if stored_at is not None and exception is not None and not Ranks(trainer).are_all_at(stop, _WAIT_FOR_RANKS):
        raise UsageError(
            f"Not all ranks have stopped at step {trainer.global_step}, so nothing was written to {stored_at}. "
            f"Send SIGTERM to all of them. {_CAPTURE_INSTEAD}"
        )
    hook = position.place
    if stored_at is not None and position.method == "fit" and hook not in ("", *_STARTS_AFRESH, *RESUMABLE):
        warn(f"No fit can continue from the snapshot at {stored_at}, as it is taken inside {hook}. {_CAPTURE_INSTEAD}")
    return position


def is_resumable(snapshot: Snapshot, trainer: Trainer) -> bool:
    """Whether a fit continues from the snapshot, rather than starting afresh. Raises if neither would be right."""
    hook = snapshot.loops.hook
    if hook == "on_exception" and interruption_of(trainer) is None:
        warn(
            f"The snapshot at {snapshot.url} was taken in on_exception, where a step may be half done. Its state is "
            f"restored, but a fit from it is not the run that was interrupted. {_CAPTURE_INSTEAD}"
        )
    if hook in (None, "on_exception", *_STARTS_AFRESH):
        return False
    if hook not in RESUMABLE:
        raise UsageError(
            f"The snapshot at {snapshot.url} was taken inside {hook}, and no fit can continue from the middle of that. "
            f"{_CAPTURE_INSTEAD}"
        )
    return True
