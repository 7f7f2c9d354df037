"""Keep a trial from reporting: to loggers, checkpoints, bars and the console. The snapshot undoes all of this."""

import functools
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from snapshot.interface import Local, Trainer, do_nothing, is_a, module_for, patch
from snapshot.live.run_state import place_average

# They stay in `trainer.callbacks`, where user code may look them up, but get no hooks.
REPORTERS = (
    *("Checkpoint", "ProgressBar", "Timer", "ModelSummary", "SaveConfigCallback", "SpikeDetection"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "BasePredictionWriter"),
    *("LearningRateFinder", "BatchSizeFinder"),
)
_OF_OTHER_TUNERS = re.compile("PyTorchLightningPruningCallback|(Tune|RayTrain)(Report(Checkpoint)?)?Callback")


def is_reporter(callback: object) -> bool:
    return is_a(callback, *REPORTERS) or any(_OF_OTHER_TUNERS.fullmatch(cls.__name__) for cls in type(callback).__mro__)


def silence_callbacks(trainer: Trainer, folder: str) -> None:
    """Mute the callbacks that report, apart from EarlyStopping, which ends a whole trial."""
    for callback in trainer.callbacks:
        if is_a(callback, "EarlyStopping"):
            callback.verbose = False
        elif is_reporter(callback):
            _silence(trainer, callback)
            if is_a(callback, "ModelCheckpoint") and callback.dirpath is None:  # `setup` would have chosen one
                callback.dirpath = folder


def silence_early_stopping(trainer: Trainer) -> None:
    for callback in trainer.callbacks:
        if is_a(callback, "EarlyStopping"):
            _silence(trainer, callback)


def hold_finetuning(trainer: Trainer) -> None:
    """Keep what trains as it is now. A later unfreeze has a search of its own, and may need a smaller batch."""
    for callback in trainer.callbacks:
        if is_a(callback, "BaseFinetuning") or is_our_own(callback):
            patch(callback, "on_train_epoch_start", do_nothing)


def is_our_own(callback: object) -> bool:
    return type(callback).__module__.startswith("facades.")


def hold_weight_averaging(trainer: Trainer) -> None:
    """Keep StochasticWeightAveraging from taking over the rate. Its memory still counts."""
    for callback in trainer.callbacks:
        if is_a(callback, "StochasticWeightAveraging"):
            patch(callback, "on_train_epoch_start", Local(functools.partial(place_average, callback)))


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
