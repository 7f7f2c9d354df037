"""Where a Trainer's run stands: its data, step, stage, settings and length. Also how to set its live loops aside."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from snapshot import UsageError
from snapshot.errors import without_passwords
from snapshot.interface import (
    SETTINGS,
    AnyDataModule,
    HookPosition,
    Job,
    LightningDataModule,
    LightningModule,
    Loaders,
    Stage,
    Trainer,
    batch_size_of,
    do_nothing,
    hook_position,
    is_a,
    is_ready_made,
    job_of,
    module_for,
    namespace_of,
    one_of,
    patch,
    progress_kept,
)

STAGES_OF = {"fit": ("train", "val"), "validate": ("validate",), "test": ("test",), "predict": ("predict",)}


@attrs.frozen(eq=False)
class Request:
    """What a search is asked to run on: the job, the stage, the data, and the hook that the caller is in."""

    job: Job
    given_model: LightningModule  # as it was passed, which may be what `torch.compile` returned
    method: str
    sources: dict[str, Any]  # by stage: the module, the datamodule or ready-made loaders
    datamodule: LightningDataModule | None
    live: HookPosition  # where the Trainer is now, whatever it is running

    @property
    def trainer(self) -> Trainer:
        return self.job.trainer

    @property
    def model(self) -> LightningModule:
        assert self.job.model is not None
        return self.job.model

    @property
    def position(self) -> HookPosition:
        """How far the run that the trials stand for has come: nowhere, if that is not the live run."""
        return self.live if self.live.method == self.method and not self.live.is_winding_up else HookPosition()

    @property
    def stage(self) -> str:
        return STAGES_OF[self.method][0]

    @property
    def has_ready_made_loaders(self) -> bool:
        return is_ready_made(self.sources[self.stage])


_HOOK_OF = {
    "fit": "train_dataloader",
    "validate": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}


def request_for(
    trainer: Trainer,
    model: LightningModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    dataloaders: Loaders | AnyDataModule | None = None,
    datamodule: LightningDataModule | None = None,
    method: str | None = "fit",
) -> Request:
    if is_a(train_dataloaders, "LightningDataModule"):
        train_dataloaders, datamodule = None, train_dataloaders
    elif is_a(dataloaders, "LightningDataModule"):
        dataloaders, datamodule = None, dataloaders
    job = job_of(trainer, model, datamodule)
    if job.model is None:
        raise UsageError("`model` is None, and the Trainer has none. Pass a LightningModule.")
    live = hook_position(trainer)
    method = one_of("method", method or live.method or "fit", STAGES_OF)
    stages = STAGES_OF[method]
    passed = _passed_loaders(method, train_dataloaders, val_dataloaders, dataloaders)
    if passed and datamodule is not None:
        raise UsageError("Both loaders and a datamodule were passed. Pass one or the other.")
    owner = job.model if datamodule is None else datamodule
    sources = {stage: passed.get(stage, owner) for stage in stages}
    hook = _HOOK_OF[method]
    is_overridden = module_for(trainer, "utilities.model_helpers").is_overridden
    # With no data given, a run in progress has the say, and the last run's data beats having none.
    inherits = live.method is not None or not is_overridden(hook, job.model)
    if not passed and datamodule is None and inherits and trainer.lightning_module is job.model:
        for stage in stages:
            if Stage(trainer, stage).source is not None:
                sources[stage] = Stage(trainer, stage).source
        datamodule = next((source for source in sources.values() if is_a(source, "LightningDataModule")), None)
    first = sources[stages[0]]
    if not is_ready_made(first) and not is_overridden(hook, first):
        raise UsageError(
            f"There is no data for method={method!r}: {type(first).__name__} has no `{hook}`. "
            "Add it, or pass loaders or a datamodule."
        )
    given_model = job.model if model is None else model
    return Request(attrs.evolve(job, loaders=passed), given_model, method, sources, datamodule, live)


def _passed_loaders(method: str, train: Any, val: Any, other: Any) -> dict[str, Any]:
    if method == "fit" and other is not None:
        raise UsageError("`dataloaders` is not for method='fit'. Pass `train_dataloaders` and `val_dataloaders`.")
    if method != "fit" and (train is not None or val is not None):
        raise UsageError(
            f"`train_dataloaders` and `val_dataloaders` are not for method={method!r}. Pass `dataloaders`."
        )
    given = {"train": train, "val": val, method: other}
    return {stage: loaders for stage, loaders in given.items() if loaders is not None}


def check_hook(request: Request, finder: str) -> None:
    """Refuse the few hooks in which a search could not be undone."""
    live, trainer = request.live, request.trainer
    if live.method is None:
        return
    place = live.inner_hook or last_hook_of(trainer) or "this place"
    if not live.hook and place in ("on_load_checkpoint", "load_state_dict"):
        why = "a checkpoint is half loaded"
    elif not live.hook:
        why = "the run is going on, and the call comes from none of its hooks"
    elif live.in_training_step:
        why = "a training step is half done, and its gradients and graph cannot be set aside"
    elif "_dataloader" in live.inner_hook:
        why = "Lightning is building the loaders that a trial needs"
    elif live.hook == "prepare_data" and trainer.world_size > 1:
        why = "only one rank runs that hook"
    elif trainer.lightning_module is not request.model:
        why = f"this Trainer is running another model than the {type(request.model).__name__} that was passed"
    else:
        return
    raise UsageError(
        f"{finder} cannot run in {place}: {why}. Call it before the run, or from a hook "
        "such as on_train_epoch_start, on_train_batch_start or on_train_batch_end."
    )


LOST = 1e10  # from this size of a weight on, a product of a few overflows


def has_checkpoint_pending(trainer: Trainer) -> bool:
    """Whether optimizers and loops are about to be overwritten from a checkpoint."""
    return bool(trainer._checkpoint_connector._loaded_checkpoint)


def is_resuming(trainer: Trainer) -> bool:
    """Whether this fit has yet to load the optimizers and the epoch of a checkpoint."""
    position = hook_position(trainer)
    return (
        position.method == "fit"
        and position.is_ahead("on_fit_start")
        and bool(position.ckpt_path or has_checkpoint_pending(trainer))
    )


def last_hook_of(trainer: Trainer) -> str | None:
    """The hook that the module is in. Lightning notes it even where it calls one by a way of its own."""
    return getattr(trainer.lightning_module, "_current_fx_name", None)


def samples_in(trainer: Trainer, stage: str, batch: Any) -> int:
    """The samples in a batch: the loader's batch size, or else the length of the first tensor."""
    if (size := batch_size_of(Stage(trainer, stage).loaders)) is not None:
        return size
    lengths = (each.size(0) for each in tree_leaves(batch) if isinstance(each, Tensor) and each.dim())
    return next(lengths, 0) or 1


def is_inside_epoch(position: HookPosition) -> bool:
    return (
        position.method == "fit" and not position.is_ahead("on_train_epoch_start") and position.hook != "on_train_end"
    )


def share_of_epoch_done(trainer: Trainer, position: HookPosition) -> float:
    """How much of the live run's current epoch is over, from 0 to 1."""
    if not is_inside_epoch(position):
        return 0.0
    done = trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]
    return min(1.0, done / (trainer.num_training_batches or math.inf))


def last_step(trainer: Trainer) -> float:
    """The `global_step` at which the run ends. Under manual optimization, each optimizer counts."""
    total = trainer.estimated_stepping_batches
    if total <= trainer.global_step:
        return math.inf
    if trainer.lightning_module.automatic_optimization or trainer.max_steps > 0:
        return total
    return total * len(trainer.optimizers)


def set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.manual_optimization.optim_step_progress.total.completed = step


def schedulers_in(trainer: Trainer) -> list[Any]:
    """All schedulers of a run: those that Lightning steps, and those that the model keeps to itself."""
    found: list[Any] = [config.scheduler for config in trainer.lr_scheduler_configs]
    for value in vars(trainer.lightning_module).values():
        group = value if isinstance(value, list | tuple) else [value]
        if len(group) < 100:
            found += [each for each in group if isinstance(each, LRScheduler)]
    return list(dict.fromkeys(found))


def hold_schedules(trainer: Trainer) -> None:
    patch(trainer.fit_loop.epoch_loop, "update_lr_schedulers", do_nothing)
    for scheduler in schedulers_in(trainer):  # under manual optimization, the user's step calls them
        patch(scheduler, "step", do_nothing)


def settings_of(trainer: Trainer) -> dict[str, Any]:
    """The Trainer's settings that can change, apart from its callbacks and loggers."""
    return {name: setting.read(trainer) for name, setting in SETTINGS.items() if not setting.is_list}


def change_setting(trainer: Trainer, name: str, value: object) -> None:
    SETTINGS[name].write(trainer, value)


def loaders_of(trainer: Trainer, stage: str) -> list[Any] | None:
    """The loaders that a stage uses, or None until they are built."""
    return Stage(trainer, stage).loaders


def lift_batch_limits(trainer: Trainer) -> None:
    """Lift the `limit_*_batches`. They would cut a trial short, or be refused at a size that leaves few batches."""
    for name in ("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches"):
        if SETTINGS[name].read(trainer):
            change_setting(trainer, name, 1.0)
    change_setting(trainer, "val_check_interval", 1.0)


def running_stage(trainer: Trainer) -> str:
    """The stage that is running, by the name that `Stage` takes."""
    stage = getattr(trainer.state.stage, "value", "train")
    return "val" if stage == "validate" and trainer.state.fn == "fit" else stage


def is_accumulating(trainer: Trainer) -> bool:
    return bool(trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def logged_sums(trainer: Trainer) -> Any:
    """The running sums behind `self.log` in training, by key."""
    return trainer.fit_loop.epoch_loop._results


def kept_predictions(trainer: Trainer) -> list[list[Any]]:
    """The results that `predict` has collected so far, by loader and batch."""
    return list(trainer.predict_loop._predictions)


def batch_sampler_of(loader: DataLoader) -> Any:
    """A loader's batch sampler, without the wrapper that Lightning adds for `predict`."""
    sampler = loader.batch_sampler
    return sampler._batch_sampler if is_a(sampler, "_IndexBatchSamplerWrapper") else sampler


def experiment_of(logger: Any) -> Any:
    """A logger's experiment, or None if it has none yet. Reading `logger.experiment` would make one."""
    return getattr(logger, "__dict__", {}).get("_experiment")


def saves_by_step(checkpoint: Any) -> bool:
    return bool(checkpoint._every_n_train_steps)


def is_lightnings_finder(callback: Any) -> bool:
    """Whether it would search in a fit that then goes on. Ours, and those of Lightning's Tuner, do not count."""
    return is_a(callback, "LearningRateFinder", "BatchSizeFinder") and not getattr(callback, "_early_exit", True)


def place_average(averaging: Any, trainer: Trainer, model: LightningModule) -> None:
    """Put StochasticWeightAveraging's copy of the model where it goes when the averaging starts."""
    if averaging._average_model is not None:
        averaging._average_model.to(averaging._device or model.device)


def validates_by_the_clock(trainer: Trainer) -> bool:
    return vars(trainer).get("_val_check_time_interval") is not None


@contextmanager
def clocks_stopped(trainer: Trainer) -> Iterator[None]:
    """The time that a block takes counts neither towards `max_time` nor towards a timed validation."""
    began = time.monotonic()
    try:
        yield
    finally:
        took = time.monotonic() - began
        for timer in (callback for callback in trainer.callbacks if is_a(callback, "Timer")):
            for stage, start in timer._start_time.items():
                if start is not None and (timer._end_time[stage] is None or timer._end_time[stage] < start):
                    timer._start_time[stage] = start + took
        if validates_by_the_clock(trainer) and "_last_val_time" in vars(trainer):
            trainer._last_val_time += took


def logger_for(trainer: Trainer) -> logging.Logger:
    """snaptune's logger. It is below Lightning's, so that silencing or redirecting that does the same to this."""
    return logging.getLogger(f"{namespace_of(trainer)}.snaptune")


def tell(trainer: Trainer, message: str, level: int = logging.INFO) -> None:
    """Log a message, once for all ranks."""
    if trainer.is_global_zero:
        logger_for(trainer).log(level, "%s", without_passwords(message))


# A run with no end in sight counts as the longer of these.
USUAL_EPOCHS, USUAL_STEPS = 10, 2000


@attrs.frozen
class RunLength:
    """What is left of the run, in optimizer steps. What has no limit, or is not known, is infinite."""

    epoch: float = math.inf  # the steps in one
    epochs: float = math.inf  # by `max_epochs`
    most_steps: float = math.inf  # by `max_steps` and `max_time`
    check_interval: float = math.inf  # `val_check_interval`, in steps
    check_every: int | None = 1  # `check_val_every_n_epoch`
    patience: int | None = None  # EarlyStopping's, in validations
    least_steps: float = 0  # before which it cannot stop the run

    @property
    def cap(self) -> float:
        """The steps at which a limit of the Trainer ends the run."""
        steps = min(self.epoch * self.epochs, self.most_steps)
        return steps if steps == math.inf else max(1, round(steps))

    @property
    def between_validations(self) -> float:
        if self.check_every is None and self.check_interval < math.inf:
            return self.check_interval
        return min(self.check_interval, self.epoch) * (self.check_every or 1)

    @property
    def steps(self) -> int:
        """The best guess that takes no training. A run that stops early is taken to improve for as long as it waits."""
        steps = self.cap if self.patience is None else self.if_best_after(self.patience + 2)
        if steps == math.inf:
            steps = max(USUAL_STEPS, USUAL_EPOCHS * self.epoch if self.epoch < math.inf else 0)
        return round(steps)

    @property
    def fewest_steps(self) -> float:
        """The steps of the run if it stops as early as it can."""
        return self.cap if self.patience is None else self.if_best_after(1)

    def if_best_after(self, validations: int) -> float:
        """Where EarlyStopping ends the run, unless a limit does so first."""
        stop = (validations + (self.patience or 0)) * self.between_validations
        return min(self.cap, max(stop, self.least_steps))


def length_of_run(trainer: Trainer, into_epoch: float = 0.0) -> RunLength:
    """What is left of a fit that has its loaders and optimizers. `into_epoch` is the share of its epoch done."""
    accumulation, model = trainer.accumulate_grad_batches, trainer.lightning_module
    epoch = trainer.num_training_batches / accumulation
    epoch = epoch if epoch == math.inf else max(1, math.ceil(epoch))
    counted_a_step = 1 if model.automatic_optimization else max(1, len(trainer.optimizers))  # by `global_step`
    patiences = [each.patience for each in trainer.callbacks if is_a(each, "EarlyStopping")]
    by_min_epochs = ((trainer.min_epochs or 0) - trainer.current_epoch) * epoch if epoch < math.inf else 0
    interval = (getattr(trainer, "val_check_batch", None) or math.inf) / accumulation
    return RunLength(
        epoch=epoch,
        epochs=_left(trainer.max_epochs, trainer.current_epoch + into_epoch),
        most_steps=_left(trainer.max_steps, trainer.global_step) / counted_a_step,
        check_interval=interval if interval == math.inf else math.ceil(interval),
        check_every=trainer.check_val_every_n_epoch,
        patience=min(patiences, default=None),
        least_steps=max(by_min_epochs, (trainer.min_steps or 0) - trainer.global_step),
    )


def epochs_may_differ(trainer: Trainer) -> bool:
    """Whether later epochs may have other numbers of steps than this one, by which `length_of_run` goes."""
    has_a_plan = any(is_a(each, "GradientAccumulationScheduler") for each in trainer.callbacks)
    return has_a_plan or bool(settings_of(trainer)["reload_dataloaders_every_n_epochs"])


def _left(limit: int | None, done: float) -> float:
    """What is left of a limit. A run that is over is taken to be followed by one as long."""
    if limit is None or limit < 1:
        return math.inf
    return limit - done if done < limit else limit


def set_aside(trainer: Trainer, model: LightningModule, method: str) -> None:
    """Swap in fresh loops, which stand at the live epoch and step."""
    states = module_for(trainer, "trainer.states")
    with progress_kept(trainer):
        _make_loops(trainer)
    trainer.profiler = module_for(trainer, "profilers").PassThroughProfiler()
    trainer.strategy.connect(model)  # without DDP's wrapper, whose state a trial would change
    trainer.should_stop = False
    trainer.state.fn, trainer.state.status = states.TrainerFn(method), states.TrainerStatus.RUNNING
    trainer.state.stage = states.RunningStage("train" if method == "fit" else method)
    patch(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", do_nothing)  # ranks may differ in a step's batches


def _make_loops(trainer: Trainer) -> None:
    loops, live = module_for(trainer, "loops"), trainer.fit_loop
    limits = (live.min_steps, live.max_steps, live.min_epochs, live.max_epochs)
    trainer.fit_loop = loops._FitLoop(
        trainer, *module_for(trainer, "loops.utilities")._parse_loop_limits(*limits, trainer)
    )
    trainer.fit_loop.epoch_loop.min_steps, trainer.fit_loop.epoch_loop.max_steps = limits[:2]
    for name in ("validate_loop", "test_loop"):
        old = getattr(trainer, name)
        setattr(trainer, name, loops._EvaluationLoop(trainer, old._trainer_fn, old._stage, False, old.inference_mode))
    returning = trainer.predict_loop._return_predictions or trainer.state.fn != "predict"
    trainer.predict_loop = loops._PredictionLoop(trainer, trainer.predict_loop.inference_mode)
    trainer.predict_loop._return_predictions = returning
    trainer._logger_connector = module_for(trainer, "trainer.connectors.logger_connector")._LoggerConnector(trainer)


def attach(
    trainer: Trainer, model: LightningModule, datamodule: LightningDataModule | None, sources: dict[str, Any]
) -> None:
    """Give the fresh loops the model and the data."""
    trainer.datamodule = None
    trainer._data_connector.attach_data(model, datamodule=datamodule)
    for stage, source in sources.items():
        Stage(trainer, stage).set_source(source)


def make_optimizers(trainer: Trainer) -> None:
    strategy = trainer.strategy
    strategy.setup_optimizers(trainer)
    strategy.setup_precision_plugin()
    module_for(trainer, "strategies.strategy")._optimizers_to_device(strategy.optimizers, strategy.root_device)


def let_go(trainer: Trainer) -> None:
    """Stop the workers and drop the results. A loop and its fetcher form a cycle, which would keep both."""
    trainer.predict_loop._predictions = []
    for stage in Stage.all_of(trainer):
        fetcher = stage.loop._data_fetcher
        # One whose loader failed to start has no iterator, and its teardown would raise over the real error.
        if fetcher is not None and fetcher.combined_loader._iterator is not None:
            fetcher.teardown()
