"""Where Lightning keeps the constructor's arguments, and the constructor's own checks of them."""

import datetime
import time
from typing import Any

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.names import is_a, module_for


def home_of(trainer: Trainer, name: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a setting, and its key there."""
    if name in ("max_epochs", "min_epochs"):
        return vars(trainer.fit_loop), name
    if name in ("max_steps", "min_steps"):
        return vars(trainer.fit_loop.epoch_loop), name
    return vars(trainer), "_loggers" if name == "loggers" else name


def batch_limit(trainer: Trainer, name: str, value: Any) -> Any:
    return module_for(trainer, "trainer.setup")._determine_batch_limits(value, name)


def ordered_callbacks(trainer: Trainer, callbacks: list[Any]) -> list[Any]:
    module_for(trainer, "trainer.connectors.callback_connector")._validate_callbacks_list(callbacks)
    return trainer._callback_connector._reorder_callbacks(callbacks)


def time_interval(trainer: Trainer, value: Any) -> datetime.timedelta:
    setup = module_for(trainer, "trainer.setup")
    if not hasattr(setup, "_parse_time_interval_seconds"):
        raise ValueError("this Lightning takes no length of time here")
    return datetime.timedelta(seconds=setup._parse_time_interval_seconds(value))


def read_validation_interval(trainer: Trainer) -> Any:
    seconds = vars(trainer).get("_val_check_time_interval")
    return vars(trainer).get("val_check_interval") if seconds is None else datetime.timedelta(seconds=seconds)


def write_validation_interval(trainer: Trainer, value: Any) -> None:
    timed = isinstance(value, datetime.timedelta)
    if timed:
        vars(trainer).setdefault("_last_val_time", time.monotonic())
    else:
        vars(trainer)["val_check_interval"] = value
    if timed or "_val_check_time_interval" in vars(trainer):
        vars(trainer)["_val_check_time_interval"] = value.total_seconds() if timed else None


def duration_of(timer: Any) -> datetime.timedelta | None:
    return None if timer is None or timer._duration is None else datetime.timedelta(seconds=timer._duration)


def timer_of(trainer: Trainer) -> Any:
    return next((callback for callback in trainer.callbacks if is_a(callback, "Timer")), None)


def read_time_limit(trainer: Trainer) -> datetime.timedelta | None:
    return duration_of(timer_of(trainer))


def write_time_limit(trainer: Trainer, limit: datetime.timedelta | None) -> None:
    """Set `max_time`, which is a Timer. One that is there keeps the time that has passed."""
    timer = timer_of(trainer)
    if timer is not None:
        timer._duration = None if limit is None else limit.total_seconds()
    elif limit is not None:
        timer = module_for(trainer, "callbacks").Timer(limit)
        if trainer.state.status == "running":
            timer.on_train_start(trainer, trainer.lightning_module)
        trainer.callbacks[:] = ordered_callbacks(trainer, [*trainer.callbacks, timer])


# Settings that the Trainer does not keep as they were given: how to read and to write each.
DERIVED: dict[str, tuple[Any, Any]] = {
    "val_check_interval": (read_validation_interval, write_validation_interval),
    "max_time": (read_time_limit, write_time_limit),
}


def environment_defaults(trainer_class: Any, like: Any) -> dict[str, Any]:
    """The arguments of a Trainer class that `PL_TRAINER_*` variables give."""
    return vars(
        module_for(like, "utilities.argparse")._parse_env_variables(trainer_class, "PL_TRAINER_%(cls_argument)s")
    )
