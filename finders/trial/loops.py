"""Drive a trial's fresh loops: the start hooks, and the batches of a whole, an endless or a shortened run."""

import bisect
import copy
import functools
import math
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from torch.optim import lr_scheduler

from finders.trial.output import is_our_own, is_reporter
from snapshot.interface import (
    START,
    HookPosition,
    LightningModule,
    Local,
    Stage,
    Trainer,
    call_order,
    do_nothing,
    is_a,
    module_for,
    patch,
    patched,
)
from snapshot.live import run_state
from snapshot.live.loaders import drawing_nothing
from snapshot.live.run_state import RunLength

Note = Callable[[bool], None]  # is called where a monitor may have a new value, with whether an epoch has ended
_FEWEST_STEPS = 4  # of a shortened run
_MOST_STEPPED = 64  # a scheduler that has further to go jumps there, if it can
_BY_POSITION = ("LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts")  # they need no closed form to jump


def leave_evaluation(trainer: Trainer, position: HookPosition) -> None:
    """Give the modules the modes that they will have when the live evaluation is over."""
    if any(word in position.hook for word in ("validation", "test", "predict")) and "zero_grad" not in position.hook:
        loop = trainer.predict_loop if trainer.predicting else trainer._evaluation_loop
        loop._module_mode.restore(trainer.lightning_module)


def attach_callbacks(trainer: Trainer, given_model: LightningModule, position: HookPosition) -> None:
    if position.method is None:
        module_for(trainer, "utilities.compile")._maybe_unwrap_optimized(given_model)
        trainer._callback_connector._attach_model_callbacks()
    trainer._callback_connector._attach_model_logging_functions()
    module_for(trainer, "trainer.configuration_validator")._verify_loop_configurations(trainer)


def prepare_data(trainer: Trainer) -> None:
    trainer._data_connector.prepare_data()


def set_up(trainer: Trainer, position: HookPosition, ckpt_path: Any) -> None:
    """What `Trainer._run` does before it makes the optimizers, as far as the live run has not done it."""
    call, strategy, checkpoints = module_for(trainer, "trainer.call"), trainer.strategy, trainer._checkpoint_connector
    if position.is_ahead("setup"):
        for module in trainer.lightning_module.modules():
            if is_a(module, "_DeviceDtypeModuleMixin"):
                module._device = strategy.root_device
        _call(trainer, position, "setup", stage=trainer.state.fn)
    if position.is_ahead("configure_model", trainer.lightning_module):
        call._call_configure_model(trainer)
    if ckpt_path is not None:
        checkpoints.resume_start(ckpt_path)
        checkpoints.restore_model()
        checkpoints.restore_datamodule()
        checkpoints.restore_callbacks()
    if position.is_ahead("on_load_checkpoint"):
        with patched(strategy, "setup_optimizers", do_nothing), patched(strategy, "configure_ddp", do_nothing):
            strategy.setup(trainer)


def checkpoint_to_load(trainer: Trainer, method: str, position: HookPosition, ckpt_path: Any) -> Any:
    """The file that the run would start from, if it has not loaded it yet."""
    if ckpt_path is None and position.method is not None:
        return position.ckpt_path if position.is_ahead("on_load_checkpoint") else None
    if ckpt_path is None and not trainer._checkpoint_connector._user_managed:
        return None
    fn = module_for(trainer, "trainer.states").TrainerFn(method)
    return trainer._checkpoint_connector._select_ckpt_path(fn, ckpt_path, model_provided=True, model_connected=True)


def prepare_fit(
    trainer: Trainer, position: HookPosition, is_whole: bool, building: AbstractContextManager[None]
) -> None:
    """Run `on_fit_start`, load a pending checkpoint and build the loaders. `is_whole` adds the sanity check.

    `building` is the context in which the training loader is built, and draws its seeds.
    """
    has_an_example = is_whole and trainer.lightning_module.example_input_array is not None
    if has_an_example:
        _summarise_quietly(trainer)
    _call(trainer, position, "on_fit_start")
    if has_an_example and position.is_ahead("on_fit_start"):
        _trace_for_tensorboard(trainer)
    checkpoints = trainer._checkpoint_connector
    if loaded := checkpoints._loaded_checkpoint:
        # An optimizer adopts the tensors that it is given, and would train the checkpoint's own.
        kept = ("optimizer_states", "lr_schedulers", "loops")
        checkpoints._loaded_checkpoint = loaded | {key: copy.deepcopy(loaded[key]) for key in kept if key in loaded}
        checkpoints.restore_training_state()
        trainer.fit_loop.restarting = trainer.fit_loop.epoch_loop.restarting = False
        trainer.fit_loop.epoch_progress.current.completed = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
    drop_gradients(trainer.lightning_module, position)
    if is_whole and position.is_ahead("sanity check"):
        with module_for(trainer, "utilities.seed").isolate_rng():
            trainer._run_sanity_check()
    with building:
        Stage(trainer, "train").build()
    # Training hooks may look at them. A fit builds them late if its first epoch does not validate.
    if trainer.fit_loop.epoch_loop._should_check_val_epoch() if is_whole else trainer.enable_validation:
        Stage(trainer, "val").build()


def _summarise_quietly(trainer: Trainer) -> None:
    """Have a silenced ModelSummary pass the example through the model, which may draw or build lazy layers."""
    base = module_for(trainer, "callbacks").ModelSummary
    for summary in (each for each in trainer.callbacks if isinstance(each, base)):
        patch(summary, "on_fit_start", Local(functools.partial(base.on_fit_start, summary)))
        patch(summary, "summarize", do_nothing)


def _trace_for_tensorboard(trainer: Trainer) -> None:
    """So does a logger with `log_graph=True`. Its stand-in has a scratch folder."""
    base = module_for(trainer, "loggers").TensorBoardLogger
    for logger in trainer.loggers if getattr(trainer, "enable_autolog_hparams", True) else ():
        if isinstance(logger, base) and logger._log_graph:
            twin = base(logger.save_dir, log_graph=True)
            with closing(twin.experiment):
                twin.log_graph(trainer.lightning_module)


def start_training(trainer: Trainer, position: HookPosition) -> None:
    _call(trainer, position, "on_train_start")
    _call(trainer, position, "on_train_epoch_start")


def drop_gradients(model: LightningModule, position: HookPosition) -> None:
    """As a fit does before it trains. Once it has begun, a manual step may be keeping them for a later update."""
    if model.automatic_optimization or position.is_ahead("on_train_start"):
        model.zero_grad()


def training_data(trainer: Trainer) -> Iterable[Any]:
    """The batches of an epoch, from all loaders together."""
    combined = trainer.fit_loop._combined_loader
    return () if combined is None else combined


def restart_batches(trainer: Trainer) -> None:
    if (fetcher := trainer.fit_loop._data_fetcher) is not None:
        iter(fetcher)


def evaluate(trainer: Trainer, stage: str, position: HookPosition, batches: int, keep_gradients: bool) -> None:
    """Run the first batches of each loader of a stage, with the hooks that start it and none that end it."""
    loop, model = Stage(trainer, stage).loop, trainer.lightning_module
    if stage == "val":
        trainer.validating = True
        if not keep_gradients:
            module_for(trainer, "trainer.call")._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        position = HookPosition()
    Stage(trainer, stage).build()
    counts = loop.max_batches if stage == "predict" else loop._max_batches
    counts[:] = [min(count, batches) for count in counts]

    def start() -> None:
        set_mode, *hooks = START["validate" if stage == "val" else stage]
        getattr(model, set_mode)()
        for hook in hooks:
            _call(trainer, position, hook)

    patch(loop, "setup_data", do_nothing)
    patch(loop, "on_run_start", start)
    patch(loop, "on_run_end", do_nothing)
    loop.run()


def validate(trainer: Trainer) -> None:
    """Validate as in mid-fit."""
    connector = trainer._logger_connector
    first_loop_iter = connector._first_loop_iter
    trainer.validating = True
    module_for(trainer, "trainer.call")._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
    Stage(trainer, "val").loop.run()
    trainer.training = True
    connector._first_loop_iter = first_loop_iter


def finish_the_model(trainer: Trainer) -> None:
    """After a whole run, give the model the average that a fit ends with, and stand in the last epoch again."""
    base = module_for(trainer, "callbacks").StochasticWeightAveraging  # a subclass's hook may write or upload
    for averaging in (each for each in trainer.callbacks if isinstance(each, base)):
        base.on_train_end(averaging, trainer, trainer.lightning_module)
    set_epoch(trainer, max(0, trainer.current_epoch - 1))


def watch_saves(checkpoint: Any, on_save: Callable[[Mapping[str, Any]], object]) -> None:
    """Have a silenced ModelCheckpoint follow its own rules again, and call `on_save(metrics)` where it would save."""
    base = module_for(checkpoint, "callbacks").ModelCheckpoint  # a subclass's hooks may write or upload
    for hook in ("on_train_batch_end", "on_train_epoch_end", "on_validation_end"):
        patch(checkpoint, hook, Local(functools.partial(getattr(base, hook), checkpoint)))
    patch(checkpoint, "_save_topk_checkpoint", lambda trainer, metrics: on_save(metrics))
    patch(checkpoint, "_save_last_checkpoint", do_nothing)


def overrides(trainer: Trainer, hook: str, *, callbacks: bool = True) -> bool:
    """Whether the model, the datamodule or a callback that is not silenced has code of its own for a hook."""
    is_overridden = module_for(trainer, "utilities.model_helpers").is_overridden
    owners = [each for each in call_order(trainer, hook) if not (is_reporter(each) or is_our_own(each))]
    owners = [each for each in owners if not is_a(each, "EarlyStopping")]
    return any(is_overridden(hook, each) for each in owners if callbacks or not is_a(each, "Callback"))


def has_set_up(trainer: Trainer) -> bool:
    """Whether code of the user's may read a setting before the optimizers and the loaders are built."""
    is_overridden = module_for(trainer, "utilities.model_helpers").is_overridden
    hooks = ("configure_model", "configure_callbacks", "on_load_checkpoint")
    return overrides(trainer, "setup") or any(is_overridden(hook, trainer.lightning_module) for hook in hooks)


def _call(trainer: Trainer, position: HookPosition, hook: str, **kwargs: Any) -> None:
    """Call a hook on the callbacks and modules that have not run it in the live run."""
    call = module_for(trainer, "trainer.call")
    for owner in call_order(trainer, hook):
        if not position.is_ahead(hook, owner):
            continue
        if owner is trainer.datamodule:
            call._call_lightning_datamodule_hook(trainer, hook, **kwargs)
        elif owner is trainer.lightning_module:
            call._call_lightning_module_hook(trainer, hook, **kwargs)
        elif callable(method := getattr(owner, hook)):
            _as_hook(trainer.lightning_module, hook, method, trainer, **kwargs)


def _as_hook(model: LightningModule, hook_name: str, method: Any, trainer: Trainer, **kwargs: Any) -> None:
    """Call a callback's hook. `calling_hook` knows this frame by its name, and reads `hook_name` from it."""
    with patched(model, "_current_fx_name", hook_name):  # `self.log` goes by this name
        method(trainer, model, **kwargs)


def whole_run(trainer: Trainer, position: HookPosition, note: Note) -> Iterator[None]:
    """What `fit_loop.run` does after the first epoch's start hooks. In mid-epoch, the batches left are fresh ones."""
    loop: Any = trainer.fit_loop
    if run_state.is_inside_epoch(position) and position.hook != "on_train_epoch_end":
        _stand_after_last_batch(trainer)
        if position.hook != "on_train_batch_start":
            _after_batch(trainer, note)
    else:
        loop.epoch_loop.reset()
    while True:
        while not loop.epoch_loop.done:
            try:
                loop.epoch_loop.advance(loop._data_fetcher)
            except StopIteration:
                break
            yield
            _after_batch(trainer, note)
        loop.on_advance_end()
        note(True)
        if loop.done:
            return
        loop.on_advance_start()
        loop.epoch_loop.reset()
        restart_batches(trainer)


def without_end(trainer: Trainer, *, ends_epochs: bool) -> Iterator[None]:
    """Go round the data as often as it takes, unless it gives no batch. With `ends_epochs`, validate and end each.

    At the run's end the step and the epoch start again, as the user's tables and schedules end there.
    Validation takes back its random draws, so that the batches are the same with it and without.
    """
    loop: Any = trainer.fit_loop
    epoch_loop, first_step, first_epoch = loop.epoch_loop, trainer.global_step, trainer.current_epoch
    last_step = run_state.last_step(trainer)
    while loop._data_fetcher is not None:
        epoch_loop.reset()
        while not epoch_loop._num_ready_batches_reached():
            try:
                epoch_loop.advance(loop._data_fetcher)
            except StopIteration:
                break
            yield
            if ends_epochs:
                with drawing_nothing(trainer) if epoch_loop._should_check_val_fx(loop._data_fetcher) else nullcontext():
                    epoch_loop.on_advance_end(loop._data_fetcher)
            if trainer.global_step >= last_step:
                run_state.set_global_step(trainer, first_step)
        if not epoch_loop.batch_progress.current.completed:
            return
        if ends_epochs:
            loop.on_advance_end()
            if trainer.current_epoch == trainer.max_epochs:
                set_epoch(trainer, first_epoch)
            loop.on_advance_start()
        restart_batches(trainer)


def set_epoch(trainer: Trainer, epoch: int) -> None:
    counts: Any = trainer.fit_loop.epoch_progress.current
    counts.processed = counts.completed = epoch


def start_next_epoch(trainer: Trainer) -> None:
    """Leave an epoch whose end the live run has seen to."""
    set_epoch(trainer, trainer.fit_loop.epoch_progress.current.completed + 1)
    trainer.fit_loop.on_advance_start()
    trainer.fit_loop.epoch_loop.reset()


def _after_batch(trainer: Trainer, note: Note) -> None:
    loop: Any = trainer.fit_loop
    validates = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
    loop.epoch_loop.on_advance_end(loop._data_fetcher)
    if validates:
        note(False)


def _stand_after_last_batch(trainer: Trainer) -> None:
    loop: Any = trainer.fit_loop
    progress = loop.epoch_loop.batch_progress
    for counts in (progress.current, progress.total):
        counts.ready = counts.started = counts.completed = counts.processed
    progress.is_last_batch = progress.current.processed >= trainer.num_training_batches
    loop._data_fetcher.fetched += progress.current.processed


def steps_of_share(total: int, share: float) -> int:
    return min(total, max(_FEWEST_STEPS, round(share * total)))


def validations_of_share(length: RunLength, total: int, share: float) -> int:
    count = share * total / length.between_validations
    return max(1, round(count) if share < 1 else int(count))


def shortened_run(
    trainer: Trainer, length: RunLength, total: int, share: float, into_epoch: float, note: Note
) -> Iterator[None]:
    """Take a share of the run's `total` steps and of its validations. The batches go on from one epoch to the next."""
    steps, count = steps_of_share(total, share), validations_of_share(length, total, share)
    checks = {math.ceil(steps * number / count) for number in range(1, count + 1)}
    clock, taken = _Clock(trainer, length.epoch, into_epoch), 0
    needs_metrics = overrides(trainer, "on_train_epoch_end")  # the hook may read what validation has logged
    for _ in without_end(trainer, ends_epochs=False):
        yield
        if run_state.is_accumulating(trainer):
            continue
        taken += 1
        ended = clock.move_to(taken * total // steps, steps_schedules=taken < steps)
        if taken in checks or (ended and needs_metrics):
            needs_metrics = False
            if trainer.enable_validation:
                validate(trainer)
            note(False)
            clock.after_validation()
        if ended or taken == steps:
            clock.end_epochs(ended if taken < steps else 0, note)
        if taken == steps:
            return


def is_from_a_hurried_epoch(error: Exception) -> bool:
    """Whether the fast clock was ending an epoch, whose hooks may need its validation or every epoch before it."""
    return any(frame.f_code is _Clock.end_epochs.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def start_of_run(trainer: Trainer, position: HookPosition, steps: int, note: Note) -> Iterator[None]:
    """Take the run's first steps by its own clock, and then validate and end the epoch."""
    for _ in whole_run(trainer, position, note):
        yield
        steps -= not run_state.is_accumulating(trainer)
        if not steps:
            if trainer.enable_validation:
                validate(trainer)
            note(False)
            trainer.fit_loop.on_advance_end()
            note(True)
            return


class _Clock:
    """The fast clock of a shortened run: where the real run's schedules, `global_step` and epochs would be."""

    def __init__(self, trainer: Trainer, epoch: float, into_epoch: float) -> None:
        self._trainer, self._epoch = trainer, int(min(epoch, 2**62))
        self._steps = self._offset = round(into_epoch % 1 * self._epoch)  # since the start of the first epoch
        self._steps_before = trainer.global_step - self._steps
        self._configs = trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
        stepped = [config.scheduler for config in self._configs]
        by_user = [each for each in run_state.schedulers_in(trainer) if each not in stepped]
        self._stepped_by_user = {each: each.last_epoch for each in by_user if _goes_by_a_count(each)}
        self._has_news = False  # for the schedulers that wait for a plateau
        patch(trainer.fit_loop.epoch_loop, "update_lr_schedulers", do_nothing)

    def move_to(self, steps: int, *, steps_schedules: bool) -> int:
        """Move to so many steps after the start, and return how many epochs end on the way."""
        trainer, old = self._trainer, self._steps
        self._steps = new = steps + self._offset
        trainer.fit_loop.epoch_loop._batches_that_stepped += 1
        if trainer.lightning_module.automatic_optimization:  # a manual step may take turns by this count
            run_state.set_global_step(trainer, self._steps_before + new)
        if steps_schedules:
            self._repeat_users_steps(new - old - 1)
            for config in self._due("step", on_a_plateau=False):
                # Lightning counts a frequency in the batches of an epoch, and steps only where the optimizer does.
                every = config.frequency // math.gcd(config.frequency, trainer.accumulate_grad_batches)
                self._advance(config.scheduler, self._times_due(new, every) - self._times_due(old, every))
            self._step_on_a_plateau([each for each in self._due("step", on_a_plateau=True) if each.frequency == 1])
        return new // self._epoch - old // self._epoch

    def after_validation(self) -> None:
        self._has_news = True
        self._step_on_a_plateau([each for each in self._due("step", on_a_plateau=True) if each.frequency > 1])

    def end_epochs(self, count: int, note: Note) -> None:
        """End the epoch, and start the one `count` later. Those between had no batch, so they get no end hooks."""
        trainer, first = self._trainer, self._trainer.current_epoch
        trainer.fit_loop.on_advance_end()
        note(True)
        if not count:
            return
        self._repeat_users_steps(count - 1)
        if overrides(trainer, "on_train_epoch_start"):
            for epoch in range(first + 1, first + count):
                set_epoch(trainer, epoch)
                _call(trainer, HookPosition(), "on_train_epoch_start")
        set_epoch(trainer, first + count - 1)
        for config in self._due("epoch", on_a_plateau=False):
            self._advance(config.scheduler, (first + count) // config.frequency - first // config.frequency)
        if self._has_news:
            self._step_on_a_plateau(self._due("epoch", on_a_plateau=True))
        self._has_news = False
        set_epoch(trainer, first + count)
        trainer.fit_loop.on_advance_start()
        self._repeat_users_steps(0)

    def _times_due(self, steps: int, every: int) -> int:
        epochs, rest = divmod(steps, self._epoch)
        return epochs * (self._epoch // every) + rest // every

    def _due(self, interval: str, *, on_a_plateau: bool) -> list[Any]:
        return [each for each in self._configs if (each.interval, each.reduce_on_plateau) == (interval, on_a_plateau)]

    def _step_on_a_plateau(self, configs: list[Any]) -> None:
        for config in configs:
            if (value := self._trainer.callback_metrics.get(config.monitor)) is not None:
                self._trainer.lightning_module.lr_scheduler_step(config.scheduler, value)

    def _repeat_users_steps(self, times: int) -> None:
        """Repeat what the user's own code has just done to its schedulers."""
        for scheduler, before in self._stepped_by_user.items():
            self._advance(scheduler, (scheduler.last_epoch - before) * times, scheduler.step)
            self._stepped_by_user[scheduler] = scheduler.last_epoch

    def _advance(self, scheduler: Any, count: int, step: Callable[[], object] | None = None) -> None:
        trainer = self._trainer
        step = step or functools.partial(trainer.lightning_module.lr_scheduler_step, scheduler, None)
        if count > _MOST_STEPPED and hasattr(scheduler, "last_epoch"):
            sharing = [each for each in run_state.schedulers_in(trainer) if each.optimizer is scheduler.optimizer]
            if len(sharing) == 1 and _jump(scheduler, scheduler.last_epoch + count):
                return
        for _ in range(count):
            step()


def _jump(scheduler: Any, position: int) -> bool:
    """Put one of torch's schedulers at a position, if its rate follows from that alone."""
    if type(scheduler) is lr_scheduler.SequentialLR:
        starts = [0, *scheduler._milestones]
        part = bisect.bisect_right(starts, position) - 1
        has_jumped = _jump(scheduler._schedulers[part], position - starts[part])
        scheduler.last_epoch = position if has_jumped else scheduler.last_epoch
        return has_jumped
    has_formula = hasattr(scheduler, "_get_closed_form_lr") or type(scheduler).__name__ in _BY_POSITION
    if not has_formula or type(scheduler).__module__ != lr_scheduler.__name__:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the argument is deprecated
        scheduler.step(position)
    return True


def _goes_by_a_count(scheduler: Any) -> bool:
    return hasattr(scheduler, "last_epoch") and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
