"""A search, from its capture to its restore, and the trials inside it. Each trial starts from the same state."""

import collections
import copy
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from finders.errors import SearchError
from finders.host import free_host_memory
from finders.memory import in_units
from finders.request import Request
from finders.trial.conditions import as_in_training, compiler_left_alone, seed_generators
from finders.trial.lockstep import Lockstep, PeerFailed, share_weights
from finders.trial.marker import searching
from finders.trial.silence import quiet_lightning, silence_callbacks, silence_loggers
from finders.trial.steps import Trial
from finders.trial.workers import Workers
from snapshot import Snapshot, UsageError
from snapshot._lightning import strategies, trial_loops
from snapshot._lightning.names import is_a, namespace_of
from snapshot._lightning.shadows import shadow
from snapshot.graph import cursors
from snapshot.graph.walk import Walk
from snapshot.kinds.generators import generators_kept
from snapshot.record import live_of
from snapshot.restoring import undo, warn_of_changed_data
from snapshot.storage.folder import Folder, fresh_id
from snapshot.taking import take_scratch, warn_of_one_shots

T = TypeVar("T")
Adapt = Callable[[str, int, Any], Any]  # (stage, number in the stage, loader) -> the loader that the trial uses
DEFAULT_EPOCHS = 1000  # what `fit` puts in place of no limit, so it says nothing of the run's length
ROOM_TO_TRAIN = 4  # a snapshot stays in memory if this many fit: gradients and optimizer state are yet to come


def logger_for(trainer: Any) -> logging.Logger:
    """Below Lightning's own, so that whoever silences or redirects Lightning does the same to this."""
    return logging.getLogger(f"{namespace_of(trainer)}.snaptune")


def run_search(request: Request, search: Callable[..., T], *args: Any) -> T:
    """Call `search(request, *args)` on every rank."""
    return strategies.on_every_rank(request.job.trainer, search, request, *args)


class Session:
    """A context that puts everything back as it ends. `most_in_memory` is the size above which a snapshot spills."""

    def __init__(
        self, request: Request, finder: str, ckpt_path: Any, snapshot_url: Any, most_in_memory: float = float("inf")
    ) -> None:
        self.request, self.trainer, self.model = request, request.job.trainer, request.job.model
        self._finder, self._ckpt_path, self._most_in_memory = finder, ckpt_path, most_in_memory
        self._place = None if snapshot_url is None else Folder.at(snapshot_url)
        self._stack = ExitStack()
        self.has_epoch_limit = self.trainer.max_epochs not in (None, -1, DEFAULT_EPOCHS)
        timers = (each.time_remaining() for each in self.trainer.callbacks if is_a(each, "Timer"))
        self.seconds_left = max(0.0, min((left for left in timers if left is not None), default=math.inf))  # of the run
        self._workers = collections.defaultdict[tuple[str, int], Workers](Workers)
        self.has_ddp_buffers = strategies.wrapper_of(self.trainer) is not None

    def __enter__(self) -> "Session":
        with ExitStack() as stack:
            self._stack = stack
            stack.enter_context(trial_loops.clocks_stopped(self.trainer))
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="snaptune-"))
            self.before = self._take(None)
            self._has_one_shots = warn_of_one_shots(live_of(self.before).log)
            stack.callback(warn_of_changed_data, self.before)
            stack.enter_context(searching(self._finder))
            stack.enter_context(quiet_lightning(self.trainer))
            stack.enter_context(as_in_training(self.trainer))
            stack.enter_context(compiler_left_alone())
            stack.callback(undo, self.before)
            stack.callback(self._stop_workers)
            self._start = self.before
            self.set_up()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def set_up(self, prepare: Callable[[], None] | None = None) -> None:
        """Do what a run does before it makes its optimizers. `prepare` makes it happen again, after that call."""
        trainer, request, moment = self.trainer, self.request, self.request.moment
        if prepare is not None:
            undo(self.before)
            prepare()
        trial_loops.leave_evaluation(trainer, request.live)
        self._set_aside()
        if request.live.method is None:
            trainer.strategy.setup_environment()
        self.ranks = Lockstep(trainer)
        ckpt_path = trial_loops.checkpoint_to_load(trainer, request.method, moment, self._ckpt_path)
        if ckpt_path is not None and (
            strategies.family_of(trainer) == "sharded" or not moment.is_ahead("on_load_checkpoint")
        ):
            raise UsageError(
                f"A search cannot load ckpt_path={ckpt_path!r} into a sharded model or a run that has begun. "
                "Resume with `fit(ckpt_path=...)`, and search from a callback."
            )
        with self.together():
            trial_loops.attach_callbacks(trainer, request.given_model, moment)
            silence_callbacks(trainer)
            trial_loops.set_up(trainer, moment, ckpt_path)
            if strategies.family_of(trainer) == "ddp" and self.ranks.is_shared and not self.has_ddp_buffers:
                share_weights(self.model)
        self.is_resumed = trial_loops.has_checkpoint_pending(trainer)
        if prepare is None:
            self._start = self._take(self.before)

    @contextmanager
    def trial(self, adapt: Adapt | None = None, *, before_setup: Callable[[], None] | None = None) -> Iterator[Trial]:
        """Fresh loops on the state that the search began with. Errors on other ranks arrive as PeerFailed."""
        trainer = self.trainer
        if before_setup is None:
            undo(self._start)
        else:
            self.set_up(before_setup)
        seed_generators(trainer)

        def process(loader: Any) -> Any:
            if isinstance(loader, DataLoader):
                loader = copy.copy(loader)  # or the trial would reset the live run's persistent workers
                cursors.forget_workers(loader)
            stage = trainer.state.stage.value
            stage = "val" if stage == "validate" and self.request.method == "fit" else stage
            seen[stage] += 1
            loader = loader if adapt is None else adapt(stage, seen[stage] - 1, loader)
            self._workers[stage, seen[stage] - 1].serve(loader)
            return own(loader)

        own, seen = trainer.strategy.process_dataloader, collections.Counter[str]()
        shadow(trainer.strategy, "process_dataloader", process)
        trial = Trial(self.request, self.ranks, self.has_ddp_buffers)
        try:
            with self.ranks.guarded():
                yield trial
        finally:
            trial.close()

    def is_one_shot(self, loader: Any) -> bool:
        """Whether what is taken from this loader stays taken."""
        return self._has_one_shots and bool(Walk({"loader": loader}, weights=False).log.out_of_reach())

    def rewind(self) -> None:
        """Let go of all that the last trial made."""
        undo(self._start)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around guarded work whose errors end the search: every rank raises, and names the rank at fault."""
        try:
            with self.ranks.guarded():
                yield
        except Exception as error:
            self.fail_together(error)
            raise

    def fail_together(self, error: Exception) -> None:
        """After an error that all ranks know of. On those that were not at fault, raise one that says what it was."""
        messages = self.ranks.gather(None if isinstance(error, PeerFailed) else f"{type(error).__name__}: {error}")
        if isinstance(error, PeerFailed):
            raise peer_error(messages) from None

    def _stop_workers(self) -> None:
        for workers in self._workers.values():
            workers.close()

    def _set_aside(self) -> None:
        request = self.request
        trial_loops.set_aside(self.trainer, self.model, request.method)
        trial_loops.attach(self.trainer, self.model, request.datamodule, request.sources)
        silence_loggers(request.job, self._scratch)

    def _take(self, base: Snapshot | None) -> Snapshot:
        snapshot = take_scratch(self.request.job, self._choose_folder, base)
        self._stack.callback(self._discard, snapshot)
        return snapshot

    def _discard(self, snapshot: Snapshot) -> None:
        with generators_kept(self.trainer):
            snapshot.discard()

    def _choose_folder(self, size: int) -> Folder | None:
        if self._place is not None:
            with self._place.errors("write"):
                if not self._place.fs.exists(self._place.path):
                    self._stack.callback(self._place.remove, fresh_id(), with_folder=True)
            return self._place.below(f"search-{fresh_id()}")
        free = free_host_memory()
        too_large = free is not None and size * ROOM_TO_TRAIN > free
        if not too_large and size <= self._most_in_memory:
            return None
        if self.trainer.is_global_zero:
            logger_for(self.trainer).log(
                logging.WARNING if too_large else logging.INFO,
                "The search keeps its snapshot of %s on disk, in the temporary folder %s, %s. "
                "Pass `snapshot_url=` for another place.",
                in_units(size),
                self._scratch,
                f"as only {in_units(free or 0)} of memory is free"
                if too_large
                else "out of the memory that it measures",
            )
        return Folder.at(self._scratch).below(fresh_id())


def peer_error(messages: list[str | None]) -> SearchError:
    rank, message = next((rank, message) for rank, message in enumerate(messages) if message)
    return SearchError(f"The search failed on rank {rank}, with {message}")
