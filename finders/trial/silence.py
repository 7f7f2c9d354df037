"""Keep a trial from reporting: to loggers, checkpoints, bars and the console. The snapshot undoes all of this."""

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from snapshot.adapter import Local, do_nothing, module_for, patch
from snapshot.interface import Trainer, is_a
from snapshot.live.run_state import place_average

# They stay in `trainer.callbacks`, where user code may look them up, but get no hooks.
REPORTERS = (
    *("Checkpoint", "EarlyStopping", "ProgressBar", "Timer", "ModelSummary", "SaveConfigCallback", "SpikeDetection"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "BasePredictionWriter"),
    *("LearningRateFinder", "BatchSizeFinder"),
)


def silence_callbacks(trainer: Trainer, folder: str, like_a_fit: bool) -> None:
    """Mute the callbacks that report. A trial that is `like_a_fit` keeps those that change how a run goes."""
    for callback in trainer.callbacks:
        if like_a_fit and is_a(callback, "EarlyStopping"):
            callback.verbose = False
        elif is_a(callback, *REPORTERS):
            _silence(trainer, callback)
            if is_a(callback, "ModelCheckpoint") and callback.dirpath is None:  # `setup` would have chosen one
                callback.dirpath = folder
        elif is_a(callback, "StochasticWeightAveraging") and not like_a_fit:
            # It would take over the rate. Its memory still counts.
            patch(callback, "on_train_epoch_start", Local(functools.partial(place_average, callback)))


def silence_early_stopping(trainer: Trainer) -> None:
    for callback in trainer.callbacks:
        if is_a(callback, "EarlyStopping"):
            _silence(trainer, callback)


def silence_epoch_ends(trainer: Trainer) -> bool:
    """Mute every `on_train_epoch_end`. Return whether the model has one of its own."""
    has_one = module_for(trainer, "utilities.model_helpers").is_overridden(
        "on_train_epoch_end", trainer.lightning_module
    )
    for owner in (*trainer.callbacks, trainer.lightning_module):
        patch(owner, "on_train_epoch_end", do_nothing)
    return bool(has_one)


def _silence(trainer: Trainer, callback: object) -> None:
    hooks = [name for name in vars(module_for(trainer).Callback) if name.startswith("on_")]
    setup = () if is_a(callback, "ProgressBar") else ("setup",)  # a bar's settings need its Trainer
    for name in (*hooks, *setup, "load_state_dict"):
        patch(callback, name, do_nothing)


@contextmanager
def quiet_lightning(trainer: Trainer) -> Iterator[None]:
    """Hide Lightning's messages and warnings, which the real run gives once and each trial would repeat."""
    logger = module_for(trainer, "utilities.rank_zero").rank_zero_module.log  # that of the Lightning imported last
    level = logger.level
    logger.setLevel(max(logging.WARNING, logger.getEffectiveLevel()))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning)\.")
            yield
    finally:
        logger.setLevel(level)
