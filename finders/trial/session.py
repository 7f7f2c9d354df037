"""`Session`: a search from its capture to its restore, and `run`, the one way to train in it.

- Each trial starts from the same state. `prepare_data` runs once, and start hooks in each, unless the live run has had
  them.
- Under DDP, trials bypass the wrapper, whose state they would change, and average the gradients themselves.
"""

import collections
import copy
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from finders.results import RunTrial, shown
from finders.trial import loops
from finders.trial.loaders import Replays, Workers, seed_generators
from finders.trial.memory import free_host_memory, in_units
from finders.trial.output import Progress, quiet_lightning, silence_callbacks
from finders.trial.ranks import Deadline, Lockstep, OutOfTime, PeerFailed, share_weights, sigterm_held
from finders.trial.run import Lengths, Probe, Settling, TheRun, Until, judge_of
from finders.trial.trial import Trial, device_assert_error, is_device_assert
from snapshot import Error, UsageError
from snapshot.adapter import do_nothing, family_of, loader_classes_kept, patch, patched
from snapshot.interface import (
    Loader,
    Moment,
    Savepoint,
    Trainer,
    Url,
    look_at,
    warn_of_rnn_dropout,
)
from snapshot.live import run_state
from snapshot.live.apply import Size, Values, apply, name_of, write
from snapshot.live.attribute import Attribute
from snapshot.live.loaders import altered, drawing_nothing, use_resized, uses_its_first_iterator
from snapshot.live.optimizers import Rate
from snapshot.live.run_state import Request, logger_for
from snapshot.live.side_effects import WrittenFiles, searching, silence_loggers, trackers_muted
from snapshot.recovery.out_of_memory import first_line_of, is_out_of_memory, let_go_of, release_memory

if TYPE_CHECKING:
    from finders.search import Aims, Options

SHORTEST = 1e-9  # a share at which a trial has its fewest steps
ROOM_TO_TRAIN = 4  # a snapshot stays in memory if this many fit: gradients and optimizer state are yet to come


class Session:
    """A context that puts everything back as it ends. All ranks must make each call.

    Attributes:
        judge: What scores the trials. The first trial that validates may settle it.
        steps: The optimizer steps that all trials have taken.
        trained, validated: The samples that all trials have taken.
        at_exit: For what must follow the restore.
    """

    def __init__(
        self, request: Request, finder: str, options: "Options", aims: "Aims", deadline: Deadline, most_in_memory: float
    ) -> None:
        self.request, self.trainer, self.model = request, request.trainer, request.model
        self._finder, self._options, self._aims, self._most_in_memory = finder, options, aims, most_in_memory
        self.deadline, self.progress = deadline, Progress(do_nothing, deadline)
        self.lengths, self.replays, self.at_exit = Lengths(self), Replays(self.is_one_shot), ExitStack()
        self.steps = self.trained = self.validated = 0
        self.label, self.rate_on_trial = "", 0.0  # for the progress bar, and for errors
        self._workers = collections.defaultdict[tuple[str, int], Workers](Workers)
        self._has_ddp_buffers = isinstance(self.trainer.strategy.model, DistributedDataParallel)
        self._has_drawn = request.moment.method == "fit" and uses_its_first_iterator(self.trainer, request.moment)
        self._probes_set_up = False  # whether `setup` must see their settings
        self._is_untouched, self._is_resized = True, False
        self._settling: Settling | None = None
        self._first_look: RunTrial | None = None
        self._setup_changes_data: bool | None = None

    def __enter__(self) -> "Session":
        request, trainer = self.request, self.trainer
        if request.live.method == "fit":
            warn_of_rnn_dropout(trainer, "a search in mid-run")
        with ExitStack() as stack:
            stack.enter_context(self.at_exit)
            stack.enter_context(sigterm_held(trainer))
            stack.push(self._leave)
            stack.enter_context(run_state.clocks_stopped(trainer))
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="snaptune-"))
            self.before = stack.enter_context(Savepoint(request.job, self._place_for))
            self.has_one_shots = self.before.warn_of_one_shots()
            stack.callback(self.before.warn_of_changes)
            stack.enter_context(searching(self._finder))
            stack.enter_context(quiet_lightning(trainer))
            stack.enter_context(as_in_training(trainer))
            self._limit_compiling = stack.enter_context(compiler_left_alone())
            self._files = WrittenFiles(self._scratch, request.job)
            stack.callback(self._files.put_back)  # after the rewind, which closes the files that a trial has opened
            stack.callback(self.before.rewind)
            stack.callback(self._stop_workers)
            self._set_aside()
            self.ranks = Lockstep(trainer)
            self._before_setup: Savepoint | None = None
            with self._running_their_code():
                if request.moment.is_ahead("prepare_data"):
                    loops.prepare_data(trainer)
                    self._before_setup = stack.enter_context(self._savepoint()) if loops.has_set_up(trainer) else None
                self._set_up()
            self._starts = stack.enter_context(ExitStack())
            self._after_setup: Savepoint | None = self._starts.enter_context(self._savepoint())
            self.judge = judge_of(trainer, self._aims.monitor, self._aims.maximize)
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

    def run(
        self,
        settings: Values,
        share: float = 1.0,
        *,
        seed: int | None = None,
        until: Until | None = None,
        probe: Probe | None = None,
    ) -> RunTrial:
        """Train with these settings: the whole run, a share of it by a fast clock, or what a `probe` asks for.

        A `seed` gives other batches, and `until` may end the run early.
        """
        if probe is None and share < 1:
            self.lengths.measure({})
            self.settle_scaler(settings)
        probe = probe or TheRun(self, share, until)
        with self.tolerating(probe), self._trial(settings, probe, seed, is_whole=share == 1) as trial:
            probe.take_steps(trial)
        return probe.record(settings)

    @contextmanager
    def prepared(self, settings: Values, probe: Probe | None = None, *, needs_weights: bool = True) -> Iterator[Trial]:
        """A trial to look at, with no step taken. Without `needs_weights`, none are sent to the device for it."""
        probe = probe or Probe()
        with self.tolerating(probe), self._trial(settings, probe, needs_weights=needs_weights) as trial:
            yield trial

    def first_look(self, settings: Values) -> RunTrial:
        """The shortest trial of the user's run. It shows the judge, and what a step and a validation cost."""
        self._first_look = self._first_look or self.run(settings, SHORTEST)
        if not self._first_look.steps:
            raise UsageError("The training loader gives no batches, so there is nothing to search on.")
        return self._first_look

    def settle_scaler(self, settings: Values) -> None:
        """Have the trials that follow start at the scale that a gradient scaler finds. Whole runs find their own."""
        scaler = self.trainer.scaler
        if self._settling is None and scaler is not None and scaler.is_enabled():
            self.run(settings, probe=(settling := Settling(self)))
            self._settling = settling

    @contextmanager
    def tolerating(self, probe: Probe) -> Iterator[None]:
        """An error that the probe tolerates ends the block on all ranks, and any other is raised on all."""
        probe.failure, probe.has_failed, unexpected = "", False, None
        try:
            yield
        except (PeerFailed, OutOfTime):
            probe.has_failed = True
        except Exception as error:
            if probe.tolerates(error):
                probe.failure, probe.has_failed = first_line_of(error), True
            else:
                unexpected = error
        self.ranks.fail_together(unexpected)
        if probe.has_failed:
            self.check_time()

    def check_time(self) -> None:
        """Raise OutOfTime on all ranks once the time limit has passed on any."""
        if self.deadline.has_passed(self.ranks):
            raise OutOfTime

    @contextmanager
    def beyond_the_deadline(self) -> Iterator[None]:
        """Lift the time limit, for the few steps without which there would be no answer."""
        with patched(self, "deadline", Deadline()):
            yield

    def ways_to_set_up(self) -> Iterator[None]:
        """Yield once, and if the caller's `for` loop goes on, again with probes that run `setup`, which is slower.

        Leave the loop as soon as the run is seen to follow the setting on trial.
        """
        yield
        if self._before_setup is not None and not self._probes_set_up:
            self._probes_set_up = True
            yield
            self._probes_set_up = False

    def set_up_if_it_matters(self, look: Callable[[], object]) -> None:
        """Have probes run `setup` from now on, if `look` sees something else when it does."""
        if self._before_setup is not None and not self._probes_set_up:
            without = look()
            self._probes_set_up = True
            self._probes_set_up = any(self.ranks.gather(repr(look()) != repr(without)))

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Have a block's probes run `setup`, as a fit does."""
        with patched(self, "_probes_set_up", True):
            yield

    @property
    def has_trained(self) -> bool:
        """Whether the run's optimizers have a state, so that they cannot simply be built again."""
        return self.is_resumed or not self.request.moment.is_ahead("on_fit_start")

    def attribute(self, name: str) -> Attribute:
        return Attribute(name, self.model, self.request.datamodule)

    def is_one_shot(self, loader: Loader) -> bool:
        """Whether what is taken from this loader stays taken."""
        return self.has_one_shots and bool(look_at(self.trainer, loader).out_of_reach())

    def rewind(self) -> None:
        """Let go of all that the last trial made."""
        (self._after_setup or self._before_setup or self.before).rewind_but_device_values()
        self._files.put_back()

    @contextmanager
    def _trial(
        self,
        settings: Values,
        probe: Probe,
        seed: int | None = None,
        is_whole: bool = False,
        needs_weights: bool = True,
    ) -> Iterator[Trial]:
        self.label = ", ".join(f"{name_of(key) or 'lr'}={shown(value)}" for key, value in settings.items())
        self._is_resized = any(isinstance(key, Size) for key in settings)
        self.rate_on_trial = next((value for key, value in settings.items() if isinstance(key, Rate)), 0.0)
        waits = probe.is_the_run and self.has_trained  # until the trial has the run's optimizers and loaders
        give = self._apply if probe.is_the_run else self._write
        with self._running_their_code():
            sets_up = self._probes_set_up or probe.is_the_run
            self._start_with({} if waits else settings, give, sets_up, needs_weights)
            self._files.put_back()
            if seed is not None or not probe.is_the_run:
                seed_generators(self.trainer, seed or 0)
            self._serve_loaders(probe)
            self._limit_compiling()
            if self._settling and self._settling.scale and not (is_whole and probe.is_the_run):
                scaler: Any = self.trainer.scaler
                scaler.load_state_dict(scaler.state_dict() | {"scale": self._settling.scale})
            with closing(Trial(self.request, self.ranks, self.deadline, self._has_ddp_buffers)) as trial:
                if probe.is_the_run and self._has_drawn:
                    trial.while_building = drawing_nothing(self.trainer)
                if waits:
                    between_epochs = attrs.evolve(self.request, live=Moment("fit", "on_train_start"))
                    trial.on_started = lambda: apply(between_epochs, settings)
                try:
                    yield trial
                finally:
                    self.steps += len(trial.losses)
                    self.trained += trial.trained
                    self.validated += trial.validated
        self.label, self.rate_on_trial, self._is_resized = "", 0.0, False

    @contextmanager
    def _running_their_code(self) -> Iterator[None]:
        with self.ranks.guarded(), loader_classes_kept(), trackers_muted(self._scratch), self._files.watched():
            yield

    def _start_with(self, settings: Values, give: Callable[[Values], None], sets_up: bool, needs_weights: bool) -> None:
        """Go back to just after the set-up, with these settings. If it `sets_up`, `setup` runs again and sees them."""
        is_untouched, self._is_untouched = self._is_untouched, False
        early: Values = {}
        if self._before_setup is not None and (self._after_setup is None or (sets_up and settings)):
            self._starts.close()  # or it would keep the layers that an earlier `setup` built
            self._after_setup = None
            self._rewind_setup(self._before_setup)
            if sets_up:
                made_by_setup = [key for key in settings if isinstance(key, str) and not self.attribute(key).exists]
                early = {key: value for key, value in settings.items() if key not in made_by_setup}
                give(early)
            self._set_up()
            if not early:
                self._after_setup = self._starts.enter_context(self._savepoint())
        elif self._after_setup is not None and (is_untouched or not needs_weights):
            self._after_setup.rewind_but_device_values()
        elif self._after_setup is not None:
            self._after_setup.rewind()
        give({key: value for key, value in settings.items() if key not in early})

    def _rewind_setup(self, before_setup: Savepoint) -> None:
        """Large data is slow to look over, so that is done again only if `setup` has been seen to change it."""
        if self._setup_changes_data is None:
            self._setup_changes_data = loops.overrides(self.trainer, "setup") and self.before.has_data_changed()
        if self._setup_changes_data:
            self.before.rewind()
        before_setup.rewind()

    def _apply(self, settings: Values) -> None:
        if settings:
            apply(self.request, copy.deepcopy(settings))

    def _write(self, settings: Values) -> None:
        write(settings, self.model, self.request.datamodule)
        for key, size in settings.items():
            if isinstance(key, Size) and not key.is_for_validation:
                use_resized(self.trainer, self.request.sources, size)

    def _savepoint(self) -> Savepoint:
        if self.request.method == "fit":
            self.model.zero_grad()  # each trial would begin by dropping them
        return Savepoint(self.request.job, self._place_for, self.before)

    def _set_aside(self) -> None:
        trainer, request = self.trainer, self.request
        loops.leave_evaluation(trainer, request.live)
        run_state.set_aside(trainer, self.model, request.method)
        run_state.attach(trainer, self.model, request.datamodule, request.sources)
        silence_loggers(request.job, self._scratch)
        if request.live.method is None:
            trainer.strategy.setup_environment()

    def _set_up(self) -> None:
        """Do what a run does between `prepare_data` and making its optimizers."""
        trainer, request, moment = self.trainer, self.request, self.request.moment
        ckpt_path = loops.checkpoint_to_load(trainer, request.method, moment, self._options.ckpt_path)
        if ckpt_path is not None and (family_of(trainer) == "sharded" or not moment.is_ahead("on_load_checkpoint")):
            raise UsageError(
                f"A search cannot load ckpt_path={ckpt_path!r} into a sharded model or a run that has begun. "
                "Resume with `fit(ckpt_path=...)`, and search from a callback."
            )
        loops.attach_callbacks(trainer, request.given_model, moment)
        silence_callbacks(trainer, self._scratch)
        loops.set_up(trainer, moment, ckpt_path)
        if family_of(trainer) == "ddp" and self.ranks.is_shared and not self._has_ddp_buffers:
            share_weights(self.model)
        self.is_resumed = run_state.has_checkpoint_pending(trainer)

    def _serve_loaders(self, probe: Probe) -> None:
        trainer = self.trainer

        def process(loader: Loader) -> Any:
            if isinstance(loader, DataLoader):
                loader = altered(loader)  # or the trial would reset the live run's persistent workers
            stage = run_state.running_stage(trainer)
            number = seen[stage, trainer.current_epoch]  # a later epoch may build its loaders again
            seen[stage, trainer.current_epoch] += 1
            loader = probe.adapt(stage, number, loader)
            if not probe.is_the_run:
                self._workers[stage, number].serve(loader)
            return own(loader)

        own, seen = trainer.strategy.process_dataloader, collections.Counter[tuple[str, int]]()
        patch(trainer.strategy, "process_dataloader", process)

    def _note_values(self, error: Exception) -> None:
        """Add the values on trial to an error of the user's code, which may work well with their own."""
        note = f"This happened in a trial of {self._finder}{' at ' if self.label else ''}{self.label}."
        if self._is_resized:
            note += " If that batch size is the cause, bound the search with `max_val`."
        vars(error).setdefault("__notes__", []).append(note)  # `add_note` came with Python 3.11

    def _leave(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):  # the others may be anywhere
            return
        if "ranks" not in vars(self):  # the capture has failed, and the others are on their way to join this rank
            self.request.job.connect()
            self.ranks = Lockstep(self.trainer)
        self.ranks.leave(error)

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


@contextmanager
def as_in_training(trainer: Trainer) -> Iterator[None]:
    """Leave the inference mode and the autocast of an evaluation hook."""
    device = trainer.strategy.root_device.type
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if torch.amp.is_autocast_available(device):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(_outside_autocast_blocks())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # divergence is expected here
        yield


@contextmanager
def _outside_autocast_blocks() -> Iterator[None]:
    """Step out of any autocast block. It keeps its casts of the weights, so trials would see no update."""
    depth = torch.autocast_increment_nesting() - 1
    for _ in range(depth + 1):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        for _ in range(depth):
            torch.autocast_increment_nesting()


@contextmanager
def compiler_left_alone() -> Iterator[Callable[[], None]]:
    """Keep trials from changing what `torch.compile` makes for the real run, by the shapes that it has seen.

    If nothing has been compiled yet, trials compile as the run will, and that is forgotten afterwards. Otherwise they
    use what is there, and run the rest eagerly. So they do once the sizes on trial have used up Dynamo's limit on
    recompiling, which under `fullgraph` is an error: call what the block is given before each trial.
    """
    from torch._dynamo import config, convert_frame  # slow to import, but every optimizer does

    limit = config.cache_size_limit
    with ExitStack() as stack:

        def stop_compiling() -> None:
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))

        def stop_at_the_limit() -> None:
            if max(convert_frame.FRAME_COMPILE_COUNTER.values(), default=0) >= limit:
                stop_compiling()

        if convert_frame.input_codes.seen:
            stop_compiling()
        else:
            stack.callback(lambda: torch.compiler.reset() if convert_frame.input_codes.seen else None)
            stack.enter_context(config.patch(cache_size_limit=2 * limit))  # room for the trial that passes it
        yield stop_at_the_limit
