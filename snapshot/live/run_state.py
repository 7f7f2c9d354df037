"""Read and set what a Trainer's run stands at: its step, its stage, its settings, its schedulers and its clocks."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from snapshot.interface import (
    SETTINGS,
    LightningModule,
    Moment,
    Stage,
    Trainer,
    batch_size_of,
    do_nothing,
    is_a,
    moment_of,
    namespace_of,
    patch,
)

LOST = 1e10  # from this size of a weight on, a product of a few overflows


def has_checkpoint_pending(trainer: Trainer) -> bool:
    """Whether optimizers and loops are about to be overwritten from a checkpoint."""
    return bool(trainer._checkpoint_connector._loaded_checkpoint)


def is_resuming(trainer: Trainer) -> bool:
    """Whether this fit has yet to load the optimizers and the epoch of a checkpoint."""
    moment = moment_of(trainer)
    return (
        moment.method == "fit"
        and moment.is_ahead("on_fit_start")
        and bool(moment.ckpt_path or has_checkpoint_pending(trainer))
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


def is_inside_epoch(moment: Moment) -> bool:
    return moment.method == "fit" and not moment.is_ahead("on_train_epoch_start") and moment.hook != "on_train_end"


def share_of_epoch_done(trainer: Trainer, moment: Moment) -> float:
    """How much of the live run's current epoch is over, from 0 to 1."""
    if not is_inside_epoch(moment):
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


def place_average(averaging: Any, trainer: Trainer, model: LightningModule) -> None:
    """Put StochasticWeightAveraging's copy of the model where it goes when the averaging starts."""
    if averaging._average_model is not None:
        averaging._average_model.to(averaging._device or model.device)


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
        if vars(trainer).get("_val_check_time_interval") is not None and "_last_val_time" in vars(trainer):
            trainer._last_val_time += took


def logger_for(trainer: Trainer) -> logging.Logger:
    """snaptune's logger. It is below Lightning's, so that silencing or redirecting that does the same to this."""
    return logging.getLogger(f"{namespace_of(trainer)}.snaptune")
