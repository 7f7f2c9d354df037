"""Run steps on fresh loops, with the live ones set aside. The caller's snapshot undoes all of this."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from finders.trial.silence import is_our_own, is_reporter
from snapshot.interface import (
    START,
    LightningModule,
    Local,
    Moment,
    Stage,
    Trainer,
    call_order,
    do_nothing,
    is_a,
    module_for,
    patch,
    patched,
)


def leave_evaluation(trainer: Trainer, moment: Moment) -> None:
    """Give the modules the modes that they will have when the live evaluation is over."""
    if any(word in moment.hook for word in ("validation", "test", "predict")) and "zero_grad" not in moment.hook:
        loop = trainer.predict_loop if trainer.predicting else trainer._evaluation_loop
        loop._module_mode.restore(trainer.lightning_module)


def attach_callbacks(trainer: Trainer, given_model: LightningModule, moment: Moment) -> None:
    if moment.method is None:
        module_for(trainer, "utilities.compile")._maybe_unwrap_optimized(given_model)
        trainer._callback_connector._attach_model_callbacks()
    trainer._callback_connector._attach_model_logging_functions()
    module_for(trainer, "trainer.configuration_validator")._verify_loop_configurations(trainer)


def prepare_data(trainer: Trainer) -> None:
    trainer._data_connector.prepare_data()


def set_up(trainer: Trainer, moment: Moment, ckpt_path: Any) -> None:
    """What `Trainer._run` does before it makes the optimizers, as far as the live run has not done it."""
    call, strategy, checkpoints = module_for(trainer, "trainer.call"), trainer.strategy, trainer._checkpoint_connector
    if moment.is_ahead("setup"):
        for module in trainer.lightning_module.modules():
            if is_a(module, "_DeviceDtypeModuleMixin"):
                module._device = strategy.root_device
        _call(trainer, moment, "setup", stage=trainer.state.fn)
    if moment.is_ahead("configure_model", trainer.lightning_module):
        call._call_configure_model(trainer)
    if ckpt_path is not None:
        checkpoints.resume_start(ckpt_path)
        checkpoints.restore_model()
        checkpoints.restore_datamodule()
        checkpoints.restore_callbacks()
    if moment.is_ahead("on_load_checkpoint"):
        with patched(strategy, "setup_optimizers", do_nothing), patched(strategy, "configure_ddp", do_nothing):
            strategy.setup(trainer)


def checkpoint_to_load(trainer: Trainer, method: str, moment: Moment, ckpt_path: Any) -> Any:
    """The file that the run would start from, if it has not loaded it yet."""
    if ckpt_path is None and moment.method is not None:
        return moment.ckpt_path if moment.is_ahead("on_load_checkpoint") else None
    if ckpt_path is None and not trainer._checkpoint_connector._user_managed:
        return None
    fn = module_for(trainer, "trainer.states").TrainerFn(method)
    return trainer._checkpoint_connector._select_ckpt_path(fn, ckpt_path, model_provided=True, model_connected=True)


def start_fit(trainer: Trainer, moment: Moment, is_whole: bool, building: AbstractContextManager[None]) -> None:
    """Load a pending checkpoint, build the loaders and run the start hooks. `is_whole` adds the sanity check.

    `building` is the context in which the training loader is built, and draws its seeds.
    """
    _call(trainer, moment, "on_fit_start")
    checkpoints = trainer._checkpoint_connector
    if loaded := checkpoints._loaded_checkpoint:
        # An optimizer adopts the tensors that it is given, and would train the checkpoint's own.
        kept = ("optimizer_states", "lr_schedulers", "loops")
        checkpoints._loaded_checkpoint = loaded | {key: copy.deepcopy(loaded[key]) for key in kept if key in loaded}
        checkpoints.restore_training_state()
        trainer.fit_loop.restarting = trainer.fit_loop.epoch_loop.restarting = False
        trainer.fit_loop.epoch_progress.current.completed = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
    trainer.lightning_module.zero_grad()
    if is_whole and moment.is_ahead("sanity check"):
        with module_for(trainer, "utilities.seed").isolate_rng():
            trainer._run_sanity_check()
    with building:
        Stage(trainer, "train").build()
    # Training hooks may look at them. A fit builds them late if its first epoch does not validate.
    if trainer.fit_loop.epoch_loop._should_check_val_epoch() if is_whole else trainer.enable_validation:
        Stage(trainer, "val").build()
    _call(trainer, moment, "on_train_start")
    _call(trainer, moment, "on_train_epoch_start")


def training_data(trainer: Trainer) -> Iterable[Any]:
    """The batches of an epoch, from all loaders together."""
    combined = trainer.fit_loop._combined_loader
    return () if combined is None else combined


def restart_batches(trainer: Trainer) -> None:
    if (fetcher := trainer.fit_loop._data_fetcher) is not None:
        iter(fetcher)


def evaluate(trainer: Trainer, stage: str, moment: Moment, batches: int | None, keep_gradients: bool = False) -> None:
    """Run the first batches of each loader of a stage, with the hooks that start it and none that end it."""
    loop, model = Stage(trainer, stage).loop, trainer.lightning_module
    if stage == "val":
        trainer.validating = True
        if not keep_gradients:
            module_for(trainer, "trainer.call")._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        moment = Moment()
    Stage(trainer, stage).build()
    if batches is not None:
        counts = loop.max_batches if stage == "predict" else loop._max_batches
        counts[:] = [min(count, batches) for count in counts]

    def start() -> None:
        set_mode, *hooks = START["validate" if stage == "val" else stage]
        getattr(model, set_mode)()
        for hook in hooks:
            _call(trainer, moment, hook)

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


def _call(trainer: Trainer, moment: Moment, hook: str, **kwargs: Any) -> None:
    """Call a hook on the callbacks and modules that have not run it in the live run."""
    call = module_for(trainer, "trainer.call")
    for owner in call_order(trainer, hook):
        if not moment.is_ahead(hook, owner):
            continue
        if owner is trainer.datamodule:
            call._call_lightning_datamodule_hook(trainer, hook, **kwargs)
        elif owner is trainer.lightning_module:
            call._call_lightning_module_hook(trainer, hook, **kwargs)
        elif callable(method := getattr(owner, hook)):
            _as_hook(trainer.lightning_module, hook, method, trainer, **kwargs)


def _as_hook(
    model: LightningModule, hook_name: str, method: Callable[..., Any], trainer: Trainer, **kwargs: Any
) -> None:
    with patched(model, "_current_fx_name", hook_name):  # `self.log` goes by this name
        method(trainer, model, **kwargs)
