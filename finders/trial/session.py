"""`Session`: a search from its capture to its restore. `trial` is the one way to train in it, and `run` plays the run.

- Each trial starts from the same state. `prepare_data` runs once, and start hooks in each, unless the live run has had
  them.
- Under DDP, trials bypass the wrapper, whose state they would change, and average the gradients themselves.
"""

import collections
import copy
import functools
import itertools
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from finders.results import SHORTEST, RunTrial, label_of, no_batches
from finders.trial import loops
from finders.trial.lengths import Lengths
from finders.trial.live_loaders import LiveLoaders
from finders.trial.loaders import Recording, Workers, seed_rngs
from finders.trial.memory import free_host_memory, in_units
from finders.trial.monitor import monitor_of
from finders.trial.output import Progress, quiet_lightning, silence_callbacks
from finders.trial.ranks import Deadline, Lockstep, OutOfTime, PeerFailed, share_weights, sigterm_held
from finders.trial.run import ScoredRun, Until, by_name
from finders.trial.trial import Trial, device_assert_error
from snapshot import Error, UsageError
from snapshot.interface import (
    HookPosition,
    Loader,
    Savepoint,
    Trainer,
    Url,
    add_note,
    do_nothing,
    family_of,
    loader_classes_kept,
    look_at,
    patch,
    patched,
    warn_of_rnn_dropout,
)
from snapshot.live import run_state
from snapshot.live.apply import Size, Values, apply, follow_setup, names_of, write
from snapshot.live.attribute import Attribute
from snapshot.live.loaders import altered, use_resized
from snapshot.live.optimizers import Rate
from snapshot.live.run_state import Request, tell
from snapshot.live.side_effects import WrittenFiles, global_generators, searching, silence_loggers, trackers_muted
from snapshot.recovery.numerical_errors import is_device_assert
from snapshot.recovery.out_of_memory import first_line_of, is_out_of_memory, let_go_of, release_memory

if TYPE_CHECKING:
    from finders.search import Aims, Options

Adapt = Callable[[str, int, Loader], Any]  # from a loader, with its stage and its number, to the one that a trial uses
_ROOM_TO_TRAIN = 4  # a snapshot stays in memory if this many fit: gradients and optimizer state are yet to come
_MOST_TO_SETTLE = 64  # steps, in which a gradient scaler finds its scale


@attrs.define
class Attempt:
    """How a block has ended that may fail."""

    has_failed: bool = False  # on any rank
    failure: str = ""  # of this rank


class Session:
    """A context that puts everything back as it ends. All ranks must make each call.

    Attributes:
        monitor: What scores the trials. The first trial that runs to its end settles it.
        steps: The optimizer steps that all trials have taken.
        trained, validated: The samples that all trials have taken.
        on_trial, highest_rate: The settings of the trial at hand, and the highest rate that it was given.
        shared_size: The user's batch size, where validation shares it. A run at another validates at this one too.
        at_exit: For what must follow the restore.
    """

    def __init__(
        self, request: Request, options: "Options", aims: "Aims", deadline: Deadline, most_in_memory: float = math.inf
    ) -> None:
        self.request, self.trainer, self.model = request, request.trainer, request.model
        self._options, self._aims, self._most_in_memory = options, aims, most_in_memory
        self.deadline, self.progress = deadline, Progress(do_nothing, deadline)
        self.lengths, self.at_exit = Lengths(self), ExitStack()
        self.follows_a_fit = request.position.method is None and self.trainer.global_step > 0
        self.is_told_to_stop = request.position.method == "fit" and self.trainer.should_stop
        self.has_a_fast_clock = True  # in shortened runs
        self.steps = self.trained = self.validated = 0
        self.on_trial: Values = {}
        self.shared_size: Values = {}
        self.highest_rate = 0.0
        self._workers = collections.defaultdict[tuple[str, int], Workers](Workers)
        self._recordings: dict[tuple[str, int], Recording] = {}
        self._has_ddp_buckets = isinstance(self.trainer.strategy.model, DistributedDataParallel)
        self.live_loaders = LiveLoaders(request)
        self._probes_set_up = False  # whether `setup` must see their settings
        self._is_untouched = True
        self._told_at = logging.NOTSET  # that its snapshot is on disk
        self._within_reach = set[str]()
        self._scaler_state: dict[str, float] | None = None
        self._first_look: RunTrial | None = None
        self._setup_changes_data: bool | None = None

    def __enter__(self) -> "Session":
        request, trainer = self.request, self.trainer
        if request.live.method == "fit":
            warn_of_rnn_dropout(trainer, "a search in mid-run")
        with ExitStack() as stack:
            stack.enter_context(self.at_exit)
            if request.live.method is None:
                stack.callback(trainer.accelerator.teardown)  # as a run ends: it frees the workspaces and the cache
            stack.enter_context(sigterm_held(trainer))
            stack.push(self._leave)
            stack.enter_context(run_state.clocks_stopped(trainer))
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="snaptune-"))
            self.global_generators = global_generators(trainer)
            self.before = stack.enter_context(Savepoint(request.job, self._place_for, also=self.global_generators))
            self.has_one_shots = self.before.warn_of_one_shots()
            stack.callback(self.before.warn_of_changes)
            stack.enter_context(searching(self._options.name))
            stack.enter_context(quiet_lightning(trainer))
            stack.enter_context(_as_in_training(trainer, request.live.hook))
            self._limit_compiling = stack.enter_context(_compiler_left_alone())
            self._files = WrittenFiles(self._scratch, request.job)
            stack.callback(self._files.put_back)  # after the rewind, which closes the files that a trial has opened
            stack.callback(self.before.rewind)
            stack.callback(self._stop_workers)
            self._set_aside()
            self.ranks = Lockstep(trainer)
            self._before_setup: Savepoint | None = None
            with self._running_their_code():
                if request.position.is_ahead("prepare_data"):
                    loops.prepare_data(trainer)
                    self._before_setup = stack.enter_context(self._savepoint()) if loops.has_set_up(trainer) else None
                self._set_up()
            self._starts = stack.enter_context(ExitStack())
            self._after_setup: Savepoint | None = self._starts.enter_context(self._savepoint())
            self.monitor = monitor_of(trainer, self._aims.monitor, self._aims.maximize)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        try:
            if isinstance(error, Exception) and not isinstance(error, Error):
                self._note_values(error)
            if error is not None and is_out_of_memory(error, smaller_has_run=False):
                let_go_of(error)  # the restore needs room for the gradients that the trial dropped
                release_memory(self.trainer.strategy.root_device)
            self._stack.__exit__(kind, error, trace)
        finally:  # after such an assert, the restore fails too, and must not hide the cause
            if is_device_assert(error):
                raise device_assert_error(self.highest_rate) from error

    def run(
        self, settings: Values, share: float = 1.0, *, seed: int | None = None, until: Until | None = None
    ) -> RunTrial:
        """Play the whole run with these settings, or a share of it by a fast clock.

        A `seed` gives other batches, and `until` may end the run early.
        """
        if share < 1:
            self.lengths.measure({})
            self.settle_scaler(settings)
        elif self.monitor.is_named and not self.monitor.is_settled:
            self.first_look(settings)  # or a misspelt name would cost a whole run
        run = ScoredRun(self, share, until)
        with self.tolerating(run.is_expected) as attempt, self.trial(settings, self.replayed, share, seed) as trial:
            run.take_steps(trial)
        if attempt.has_failed and any(self.ranks.gather(run.was_too_fast)):
            failure = f"A hook fails where the epochs go by faster ({attempt.failure})"
            tell(self.trainer, f"{failure}, so each short trial is the start of the run, with its own schedule.")
            self.has_a_fast_clock = False
            return self.run(settings, share, seed=seed, until=until)
        return run.record(settings, attempt.has_failed)

    @contextmanager
    def trial(
        self,
        settings: Values,
        adapt: Adapt | None = None,
        share: float = 0.0,
        seed: int | None = None,
        needs_weights: bool = True,
    ) -> Iterator[Trial]:
        """A trial from the saved state, for a block inside `tolerating`. It stands for a `share` of the run.

        One with no share is a probe, which gives up some likeness for speed. `setup` runs once for all probes, and they
        share their loaders' workers. Their generators are seeded from the step, so that all facades get one answer.
        """
        self.on_trial = settings
        self.highest_rate = next((value for key, value in settings.items() if isinstance(key, Rate)), 0.0)
        is_probe = not share
        waits = not is_probe and self.has_trained  # until the trial has the run's optimizers and loaders
        with self._running_their_code():
            self._start_with({} if waits else settings, is_probe, needs_weights)
            self._files.put_back()
            if seed is not None or is_probe:
                seed_rngs(self.trainer, seed or 0)
            self._serve_loaders(adapt, is_probe)
            self._limit_compiling()
            if self._scaler_state and share < 1:
                scaler: Any = self.trainer.scaler
                scaler.load_state_dict(scaler.state_dict() | self._scaler_state)
            with closing(Trial(self.request, share, self.ranks, self.deadline, self._has_ddp_buckets)) as trial:
                if self.live_loaders.has_drawn and not is_probe:
                    trial.while_building = self.live_loaders.building_the_first(as_the_fit=share == 1 and seed is None)
                if waits and share == 1 and self.live_loaders.lend():
                    trial.on_started = functools.partial(loops.restart_batches, self.trainer)
                if waits:
                    between_epochs = attrs.evolve(self.request, live=HookPosition("fit", "on_train_start"))
                    trial.on_prepared = lambda: apply(between_epochs, settings)
                try:
                    yield trial
                finally:
                    self.steps += len(trial.losses)
                    self.trained += trial.trained
                    self.validated += trial.validated
        self.on_trial, self.highest_rate = {}, 0.0

    @contextmanager
    def tolerating(self, is_expected: Callable[[Exception], bool] = lambda error: False) -> Iterator[Attempt]:
        """An expected error ends the block on all ranks, and any other is raised on all."""
        attempt, unexpected = Attempt(), None
        try:
            yield attempt
        except (PeerFailed, OutOfTime):
            attempt.has_failed = True
        except Exception as error:
            if is_expected(error):
                attempt.has_failed, attempt.failure = True, first_line_of(error)
            else:
                unexpected = error
        self.ranks.fail_together(unexpected)
        if attempt.has_failed:
            self.check_time()

    @contextmanager
    def probe(self, settings: Values, adapt: Adapt | None = None, *, needs_weights: bool = True) -> Iterator[Trial]:
        """A probe that expects no error. Without `needs_weights`, none are sent to the device for it."""
        with self.tolerating(), self.trial(settings, adapt, needs_weights=needs_weights) as trial:
            yield trial

    def first_look(self, settings: Values) -> RunTrial:
        """The shortest trial of the user's run. It shows the monitor, and what a step and a validation cost."""
        self._first_look = self._first_look or self.run(settings, SHORTEST)
        if not self._first_look.steps:
            raise no_batches()
        return self._first_look

    def settle_scaler(self, settings: Values) -> None:
        """Have short trials start at the scale that a gradient scaler finds, as it skips steps until it has."""
        if self._scaler_state is not None or self.trainer.scaler is None or not self.trainer.scaler.is_enabled():
            return
        self._scaler_state = {}
        with self.probe(settings, self.replayed) as trial:
            trial.start_fit()
            scaler: Any = self.trainer.scaler
            first = scale = scaler.get_scale()
            for loss in itertools.islice(trial.steps(), _MOST_TO_SETTLE):
                before, scale = scale, scaler.get_scale()
                if math.isfinite(loss) and scale >= before:
                    self._scaler_state = {"scale": scale / 2} if scale < first else {}  # room for a harder batch
                    break

    def replayed(self, stage: str, number: int, loader: Loader) -> Any:
        """The loader, or a recording of one that gives each batch only once. Paired trials need the same batches."""
        if (stage, number) not in self._recordings and self.is_one_shot(loader):
            self._recordings[stage, number] = Recording(loader)
        return self._recordings.get((stage, number), loader)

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
        if loops.has_set_up(self.trainer) and not self._probes_set_up:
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
        return self.is_resumed or not self.request.position.is_ahead("on_fit_start")

    def attribute(self, name: str) -> Attribute:
        """Refuses one that no rewind would put back."""
        attribute = Attribute(name, self.model, self.request.datamodule)
        if "." in name and name not in self._within_reach:
            attribute.check_within(look_at(self.trainer, self.model, self.request.datamodule).entries)
            self._within_reach.add(name)
        return attribute

    def is_one_shot(self, loader: Loader) -> bool:
        """Whether what is taken from this loader stays taken."""
        return self.has_one_shots and bool(look_at(self.trainer, loader).out_of_reach())

    def rewind(self) -> None:
        """Let go of all that the last trial made."""
        (self._after_setup or self._before_setup or self.before).rewind_but_device_values()
        self._files.put_back()

    @contextmanager
    def _running_their_code(self) -> Iterator[None]:
        with self.ranks.guarded(), loader_classes_kept(), trackers_muted(self._scratch), self._files.watched():
            yield

    def _start_with(self, settings: Values, is_probe: bool, needs_weights: bool) -> None:
        """Go back to just after the set-up, with these settings. Where `setup` must see them, it runs again."""
        for name in names_of(settings):
            self.attribute(name)
        give = self._write if is_probe else self._apply
        sets_up = self._probes_set_up or not is_probe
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
        write_all = functools.partial(write, settings, self.model, self.request.datamodule)
        if self._probes_set_up and (names := names_of(settings)):  # where the live fit has run `setup` already
            follow_setup(self.request, names, write_all)
        write_all()
        for key, size in settings.items():
            if isinstance(key, Size) and not key.is_for_validation:
                use_resized(self.trainer, self.request.sources, size)

    def _savepoint(self) -> Savepoint:
        if self.request.method == "fit":
            loops.drop_gradients(self.model, self.request.position)  # as each trial would, so they need no copy
        return Savepoint(
            self.request.job, self._place_for, self.before, [self.global_generators, self.live_loaders.lent]
        )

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
        trainer, request, position = self.trainer, self.request, self.request.position
        ckpt_path = loops.checkpoint_to_load(trainer, request.method, position, self._options.ckpt_path)
        if ckpt_path is not None and (family_of(trainer) == "sharded" or not position.is_ahead("on_load_checkpoint")):
            raise UsageError(
                f"A search cannot load ckpt_path={ckpt_path!r} into a sharded model or a run that has begun. "
                "Resume with `fit(ckpt_path=...)`, and search from a callback."
            )
        loops.attach_callbacks(trainer, request.given_model, position)
        silence_callbacks(trainer, self._scratch)
        loops.set_up(trainer, position, ckpt_path)
        if family_of(trainer) == "ddp" and self.ranks.is_shared and not self._has_ddp_buckets:
            share_weights(self.model)
        self.is_resumed = run_state.has_checkpoint_pending(trainer)

    def _serve_loaders(self, adapt: Adapt | None, is_probe: bool) -> None:
        trainer = self.trainer
        own, seen = trainer.strategy.process_dataloader, collections.Counter[tuple[str, int]]()

        def process(loader: Loader) -> Any:
            if isinstance(loader, DataLoader):
                loader = altered(loader)  # or the trial would reset the live run's persistent workers
            stage = run_state.running_stage(trainer)
            number = seen[stage, trainer.current_epoch]  # a later epoch may build its loaders again
            seen[stage, trainer.current_epoch] += 1
            loader = adapt(stage, number, loader) if adapt else loader
            if is_probe:
                self._workers[stage, number].serve(loader)
            return own(loader)

        patch(trainer.strategy, "process_dataloader", process)

    def _note_values(self, error: Exception) -> None:
        """Add the values on trial to an error of the user's code, which may work well with their own."""
        values = f" at {label_of(by_name(self.on_trial), '=')}" if self.on_trial else ""
        note = f"This happened in a trial of {self._options.name}{values}."
        if any(isinstance(key, Size) for key in self.on_trial):
            note += " If that batch size is the cause, bound the search with `max_val`."
        note += " A trial has no checkpoints, logs or progress bar: guard what needs them with `finders.in_trial()`."
        add_note(error, note)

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
        """Where a snapshot of so many bytes goes. None is in memory."""
        if self._options.snapshot_url is not None:
            return self._options.snapshot_url
        free = free_host_memory()
        if size * _ROOM_TO_TRAIN > free:
            level, why = logging.WARNING, f"as only {in_units(free)} of memory is free"
        elif size > self._most_in_memory:
            level, why = logging.INFO, "out of the memory that it measures"
        else:
            return None
        place = f"The search keeps its snapshot of {in_units(size)} on disk, in the temporary folder {self._scratch}"
        if level > self._told_at:  # a search that runs `setup` in each trial takes many
            self._told_at = level
            tell(self.trainer, f"{place}, {why}. Pass `snapshot_url=` for another place.", level)
        return self._scratch


@contextmanager
def _as_in_training(trainer: Trainer, hook: str) -> Iterator[None]:
    """Leave the inference mode, the autocast and the default device of the hook that the search is called from."""
    device = trainer.strategy.root_device.type
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        if hook == "configure_model":
            stack.enter_context(torch.device("cpu"))
        if torch.amp.is_autocast_available(device):
            stack.enter_context(torch.autocast(device, enabled=False))
        # An autocast block keeps its casts of the weights, so trials inside one would see no update.
        torch.autocast_increment_nesting()  # only a change of the depth tells it
        for _ in range(torch.autocast_decrement_nesting()):
            torch.autocast_decrement_nesting()
            stack.callback(torch.autocast_increment_nesting)
        torch.clear_autocast_cache()
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # divergence is expected here
        yield


@contextmanager
def _compiler_left_alone() -> Iterator[Callable[[], None]]:
    """Keep trials from changing what `torch.compile` makes for the real run, by the shapes that it has seen.

    If nothing has been compiled yet, trials compile as the run will, and that is forgotten afterwards. Otherwise they
    use what is there, and run the rest eagerly. So they do once the sizes on trial have used up Dynamo's limit on
    recompiling, which under `fullgraph` is an error: call what the block is given before each trial.
    """
    from torch._dynamo import config, convert_frame  # slow to import, but every optimizer does

    limit = config.cache_size_limit
    with ExitStack() as stack:

        def stop_at_the_limit() -> None:
            if max(convert_frame.FRAME_COMPILE_COUNTER.values(), default=0) >= limit:
                stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))

        if convert_frame.input_codes.seen:
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        else:
            stack.callback(lambda: torch.compiler.reset() if convert_frame.input_codes.seen else None)
            stack.enter_context(config.patch(cache_size_limit=2 * limit))  # room for the trial that passes it
        yield stop_at_the_limit
