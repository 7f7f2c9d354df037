"""A search, from its capture to its restore, and the trials inside it. Each trial starts from the same state.

- Set-up hooks run once a search, or in each trial where `setup` builds the loaders. Start hooks run in each trial,
  unless the live run has had them.
- The global generators are seeded from `global_step` and the rank, so every facade gets the same answer.
- A loader's workers serve all trials, so what a data set keeps inside a worker carries over.
- Under DDP, trials bypass the wrapper, whose state they would change, and average the gradients themselves.
"""

import collections
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

import attrs
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from finders.common.options import Options
from finders.trial import loops
from finders.trial.conditions import as_in_training, compiler_left_alone, seed_generators
from finders.trial.divergence import device_assert_error, is_device_assert
from finders.trial.host import free_host_memory
from finders.trial.lockstep import Lockstep, PeerFailed, share_weights
from finders.trial.memory import in_units
from finders.trial.progress import Progress
from finders.trial.silence import quiet_lightning, silence_callbacks
from finders.trial.steps import Trial
from finders.trial.stopping import Deadline, OutOfTime, sigterm_held
from finders.trial.workers import Workers
from snapshot import Error, UsageError
from snapshot.adapter import do_nothing, family_of, loader_classes_kept, patch, patched, timer_of
from snapshot.interface import Loader, Savepoint, Url, look_at, warn_of_rnn_dropout
from snapshot.live import aside, run_state
from snapshot.live.in_trial import searching
from snapshot.live.length import RunLength, length_of_run
from snapshot.live.loggers import silence_loggers
from snapshot.live.request import Request
from snapshot.live.resizing import altered
from snapshot.live.run_state import logger_for
from snapshot.recovery.out_of_memory import first_line_of, is_out_of_memory, let_go_of, release_memory

Adapt = Callable[[str, int, Any], Any]  # (stage, number in the stage, loader) -> the loader that the trial uses
ROOM_TO_TRAIN = 4  # a snapshot stays in memory if this many fit: gradients and optimizer state are yet to come
_STEPS_TO_TIME = 3  # the first pays for starting up


@attrs.define
class Attempt:
    """How a block under `Session.tolerating` has ended."""

    failure: str = ""  # the error of this rank
    has_failed: bool = False  # on any rank


class Session:
    """A context that puts everything back as it ends. `most_in_memory` is the size above which a snapshot spills.

    Trials that are `like_a_fit` give up some speed to do just what a fit does: each runs `setup`,
    starts its own workers, draws from the generators as they stand, and runs the hooks that end an epoch.
    """

    def __init__(
        self,
        request: Request,
        finder: str,
        options: Options,
        deadline: Deadline,
        most_in_memory: float = math.inf,
        like_a_fit: bool = False,
    ) -> None:
        self.request, self.trainer, self.model = request, request.trainer, request.model
        self._finder, self._options, self._most_in_memory = finder, options, most_in_memory
        self.deadline, self.progress = deadline, Progress(do_nothing, deadline)
        self.into_epoch = run_state.share_of_epoch_done(self.trainer, request.moment)
        timer = timer_of(self.trainer)
        left = timer and timer.time_remaining()
        self.run_seconds_left = math.inf if left is None else max(0.0, left)  # under `max_time`
        self._workers = collections.defaultdict[tuple[str, int], Workers](Workers)
        self.has_ddp_buffers = isinstance(self.trainer.strategy.model, DistributedDataParallel)
        self.rate_on_trial = 0.0
        self.on_trial: dict[str, object] = {}  # the other values, by their names
        self.like_a_fit = like_a_fit
        self._has_had_a_trial = self._is_for_loaders = False
        self._sets_up_again = like_a_fit and request.moment.is_ahead("prepare_data")
        self.trained = self.validated = 0  # samples, by all trials

    def __enter__(self) -> "Session":
        job = self.request.job
        if self.request.live.method == "fit":
            warn_of_rnn_dropout(self.trainer, "a search in mid-run")
        with ExitStack() as stack:
            stack.enter_context(sigterm_held(self.trainer))
            stack.push(self._leave)
            stack.enter_context(run_state.clocks_stopped(self.trainer))
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="snaptune-"))
            self.before = stack.enter_context(Savepoint(job, self._place_for))
            self._has_one_shots = self.before.warn_of_one_shots()
            stack.callback(self.before.warn_of_changes)
            stack.enter_context(searching(self._finder))
            stack.enter_context(quiet_lightning(self.trainer))
            stack.enter_context(as_in_training(self.trainer))
            self._limit_compiling = stack.enter_context(compiler_left_alone())
            stack.callback(self.before.rewind)
            stack.callback(self._stop_workers)
            self._set_aside()
            self.ranks = Lockstep(self.trainer)
            with self.ranks.guarded(), loader_classes_kept():
                self._set_up()
            self._starts = stack.enter_context(ExitStack())
            self._save_start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            if isinstance(error[1], Exception) and not isinstance(error[1], Error):
                self._note_values(error[1])
            if error[1] is not None and is_out_of_memory(error[1], smaller_has_run=False):
                let_go_of(error[1])  # the restore needs room for the gradients that the trial dropped
                release_memory(self.trainer.strategy.root_device)
            self._stack.__exit__(*error)
        finally:  # after such an assert, the restore fails too, and must not hide the cause
            if error[1] is not None and is_device_assert(error[1]):
                raise device_assert_error(self.rate_on_trial) from error[1]

    def _note_values(self, error: Exception) -> None:
        """Add the values on trial to an error of the user's code, which may work well with their own."""
        values = [f"{name}={value!r}" for name, value in self.on_trial.items()]
        if self.rate_on_trial:
            values.append(f"a learning rate of up to {self.rate_on_trial:.3g}")
        note = f"This happened in a trial of {self._finder}{' at ' if values else ''}{' and '.join(values)}."
        if self._finder == "scale_batch_size":
            note += (
                " If that batch size is the cause, bound the search with `max_val`. For a bare `tune()`, that is "
                '`scale_batch_size_kwargs={"mode": "efficient", "max_val": ...}, lr_find_kwargs={}`.'
            )
        vars(error).setdefault("__notes__", []).append(note)  # `add_note` came with Python 3.11

    def _save_start(self) -> None:
        if self.request.method == "fit":
            self.model.zero_grad()  # each trial would begin by dropping them
        self._start: Savepoint | None = self._starts.enter_context(
            Savepoint(self.request.job, self._place_for, self.before)
        )

    def _leave(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):  # the others may be anywhere
            return
        if "ranks" not in vars(self):  # the capture has failed, and the others are on their way to join this rank
            self.request.job.connect()
            self.ranks = Lockstep(self.trainer)
        self.ranks.leave(error)

    def _set_aside(self) -> None:
        trainer, request = self.trainer, self.request
        loops.leave_evaluation(trainer, request.live)
        aside.set_aside(trainer, self.model, request.method)
        aside.attach(trainer, self.model, request.datamodule, request.sources)
        silence_loggers(request.job, self._scratch)
        if request.live.method is None:
            trainer.strategy.setup_environment()

    def _set_up(self) -> None:
        """Do what a run does before it makes its optimizers."""
        trainer, request, moment = self.trainer, self.request, self.request.moment
        ckpt_path = loops.checkpoint_to_load(trainer, request.method, moment, self._options.ckpt_path)
        if ckpt_path is not None and (family_of(trainer) == "sharded" or not moment.is_ahead("on_load_checkpoint")):
            raise UsageError(
                f"A search cannot load ckpt_path={ckpt_path!r} into a sharded model or a run that has begun. "
                "Resume with `fit(ckpt_path=...)`, and search from a callback."
            )
        loops.attach_callbacks(trainer, request.given_model, moment)
        silence_callbacks(trainer, self._scratch, self.like_a_fit)
        loops.set_up(trainer, moment, ckpt_path)
        if family_of(trainer) == "ddp" and self.ranks.is_shared and not self.has_ddp_buffers:
            share_weights(self.model)
        self.is_resumed = run_state.has_checkpoint_pending(trainer)

    @contextmanager
    def trial(
        self, adapt: Adapt | None = None, write: Callable[[], object] | None = None, seed: int | None = None
    ) -> Iterator[Trial]:
        """Fresh loops on the state that the search began with. Errors on other ranks arrive as PeerFailed.

        `write` sets the attributes that the loaders are built from. A `seed` gives other batches.
        """
        with self.ranks.guarded(), loader_classes_kept():
            self._rewind_for(write)
            (write or do_nothing)()
            if seed is not None or not self.like_a_fit:
                seed_generators(self.trainer, seed or 0)
            self._serve_loaders(adapt)
            self._limit_compiling()
            with closing(Trial(self.request, self.ranks, self.has_ddp_buffers)) as trial:
                try:
                    yield trial
                finally:
                    self.trained += trial.trained
                    self.validated += trial.validated
        self.on_trial = {}

    def _rewind_for(self, write: Callable[[], object] | None) -> None:
        """Go back to just after the set-up. Where `setup` must see what is written, it runs again."""
        is_first = not self._has_had_a_trial
        self._has_had_a_trial = True
        before_setup = write if self._sets_up_again else None
        if before_setup is not None or self._start is None:
            self._starts.close()  # or it would keep the layers that an earlier `setup` built
            self._start = None
            self.before.rewind()
            (before_setup or do_nothing)()
            self._set_aside()
            self._set_up()
            if before_setup is None:
                self._save_start()
        elif is_first or self._is_for_loaders:
            self._start.rewind_but_device_values()
        else:
            self._start.rewind()

    def only_loaders(self) -> AbstractContextManager[None]:
        """A context for trials that only build loaders, and so need no weights sent to the device."""
        return patched(self, "_is_for_loaders", True)

    def _serve_loaders(self, adapt: Adapt | None) -> None:
        trainer = self.trainer

        def process(loader: Loader) -> Any:
            if isinstance(loader, DataLoader):
                loader = altered(loader)  # or the trial would reset the live run's persistent workers
            stage = run_state.running_stage(trainer)
            number = seen[stage, trainer.current_epoch]  # a later epoch may build its loaders again
            seen[stage, trainer.current_epoch] += 1
            loader = loader if adapt is None else adapt(stage, number, loader)
            if not self.like_a_fit:
                self._workers[stage, number].serve(loader)
            return own(loader)

        own, seen = trainer.strategy.process_dataloader, collections.Counter[tuple[str, int]]()
        patch(trainer.strategy, "process_dataloader", process)

    @contextmanager
    def tolerating(self, is_expected: Callable[[Exception], bool]) -> Iterator[Attempt]:
        """A context around a trial. An expected error on any rank ends it on all, and any other is raised on all."""
        attempt, unexpected = Attempt(), None
        try:
            yield attempt
        except PeerFailed:
            attempt.has_failed = True
        except OutOfTime:
            self.ranks.fail_together(None)
            raise
        except Exception as error:
            if is_expected(error):
                attempt.failure, attempt.has_failed = first_line_of(error), True
            else:
                unexpected = error
        self.ranks.fail_together(unexpected)

    def check_time(self) -> None:
        """Raise OutOfTime once the time limit has passed. All ranks must call."""
        if self.deadline.has_passed(self.ranks):
            raise OutOfTime

    @contextmanager
    def beyond_the_deadline(self) -> Iterator[None]:
        """Lift the time limit, for the few steps without which there would be no answer."""
        deadline, self.deadline = self.deadline, Deadline()
        yield
        self.deadline = deadline

    def run_length(self, trial: Trial) -> RunLength:
        """The run's length, the same on every rank, once a trial has started its fit. `max_time` is timed."""
        length = length_of_run(self.trainer, self.into_epoch)
        if self.run_seconds_left < math.inf:
            steps, seconds = trial.steps(), []
            for _ in range(_STEPS_TO_TIME):
                began = time.perf_counter()
                next(steps, None)
                seconds.append(time.perf_counter() - began)
            in_time = self.run_seconds_left / max(min(seconds), 1e-9)
            length = attrs.evolve(length, most_steps=min(length.most_steps, in_time))
        return min(self.ranks.gather(length), key=lambda each: (each.cap, each.epoch))  # their data may be uneven

    def ways_to_build_loaders(self) -> Iterator[None]:
        """Yield once, and if the caller's `for` loop goes on, again with trials that run `setup`, which is slower.

        Leave the loop as soon as the loaders are seen to follow the setting on trial.
        """
        yield
        if self.request.moment.is_ahead("prepare_data"):
            self._sets_up_again = True
            yield

    def is_one_shot(self, loader: Loader) -> bool:
        """Whether what is taken from this loader stays taken."""
        return self._has_one_shots and bool(look_at(self.trainer, loader).out_of_reach())

    def rewind(self) -> None:
        """Let go of all that the last trial made."""
        (self._start or self.before).rewind_but_device_values()

    def _stop_workers(self) -> None:
        for workers in self._workers.values():
            workers.close()

    def _place_for(self, size: int) -> Url | None:
        if self._options.snapshot_url is not None:
            return self._options.snapshot_url
        free = free_host_memory()
        too_large = size * ROOM_TO_TRAIN > free
        if not too_large and size <= self._most_in_memory:
            return None
        if self.trainer.is_global_zero:
            logger_for(self.trainer).log(
                logging.WARNING if too_large else logging.INFO,
                "The search keeps its snapshot of %s on disk, in the temporary folder %s, %s. "
                "Pass `snapshot_url=` for another place.",
                in_units(size),
                self._scratch,
                f"as only {in_units(free)} of memory is free" if too_large else "out of the memory that it measures",
            )
        return self._scratch
