"""The Trainer's settings that can change after construction: one table, for `override` and `facades.Trainer`."""

import datetime
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import attrs

from snapshot.adapter.classes import AnyTrainer, Trainer, is_a, module_for
from snapshot.adapter.job import check_namespace, check_trainer
from snapshot.adapter.loaders import Stage
from snapshot.adapter.usage import UsageError, did_you_mean, is_whole

Check = Callable[[Trainer, str, Any], object]

FIXED = (
    *("accelerator", "devices", "num_devices", "num_nodes", "strategy", "precision", "plugins", "sync_batchnorm"),
    *("use_distributed_sampler", "deterministic", "benchmark", "inference_mode", "detect_anomaly"),
)
AS_CALLBACKS = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def ordered_callbacks(trainer: Trainer, callbacks: list[Any]) -> list[Any]:
    module_for(trainer, "trainer.connectors.callback_connector")._validate_callbacks_list(callbacks)
    return trainer._callback_connector._reorder_callbacks(callbacks)


def duration_of(timer: Any) -> datetime.timedelta | None:
    return None if timer is None or timer._duration is None else datetime.timedelta(seconds=timer._duration)


def timer_of(trainer: Trainer) -> Any:
    return next((callback for callback in trainer.callbacks if is_a(callback, "Timer")), None)


def reset_timer(trainer: Trainer) -> None:
    """Before a fit that goes on from another. Lightning keeps the time of the last end, and then counts backwards."""
    if (timer := timer_of(trainer)) is not None:
        timer._start_time["train"] = timer._end_time["train"] = None


def environment_defaults(trainer_class: Any, like: Any) -> dict[str, Any]:
    """The arguments of a Trainer class that `PL_TRAINER_*` variables give."""
    return vars(
        module_for(like, "utilities.argparse")._parse_env_variables(trainer_class, "PL_TRAINER_%(cls_argument)s")
    )


def _whole(least: int, *, optional: bool = False, default: int | None = None) -> Check:
    def check(trainer: Trainer, name: str, value: Any) -> Any:
        if value is None and (optional or default):
            return default
        if not is_whole(value, least):
            raise ValueError(f"it must be a whole number of {least} or more{', or None' if optional else ''}")
        return int(value)

    return check


def _limit(trainer: Trainer, name: str, value: Any) -> Any:
    if value is not None and not isinstance(value, int | float):
        raise ValueError("it must be a number of batches, or a share of them from 0.0 to 1.0")
    return module_for(trainer, "trainer.setup")._determine_batch_limits(value, name)


def _interval(trainer: Trainer, name: str, value: Any) -> Any:
    if not isinstance(value, str | dict | datetime.timedelta):
        return _limit(trainer, name, value)
    setup = module_for(trainer, "trainer.setup")
    if not hasattr(setup, "_parse_time_interval_seconds"):
        raise ValueError("this Lightning takes no length of time here")
    return datetime.timedelta(seconds=setup._parse_time_interval_seconds(value))


def _time_limit(trainer: Trainer, name: str, value: Any) -> Any:
    if value is not None and not isinstance(value, str | dict | datetime.timedelta):
        raise ValueError("it must be 'DD:HH:MM:SS', a timedelta, a dict of a timedelta's arguments, or None")
    return duration_of(module_for(trainer, "callbacks").Timer(value))


def _sanity_steps(trainer: Trainer, name: str, value: Any) -> Any:
    if value in (-1, float("inf")):
        return float("inf")
    return _whole(0, default=2)(trainer, name, value)


def _clip_value(trainer: Trainer, name: str, value: Any) -> Any:
    if value is not None and not isinstance(value, int | float):
        raise ValueError("it must be a number, or None")
    return value


def _clip_algorithm(trainer: Trainer, name: str, value: Any) -> Any:
    algorithms = module_for(trainer, "utilities").GradClipAlgorithmType
    if value is not None and not (isinstance(value, str) and algorithms.supported_type(value.lower())):
        raise ValueError("it must be 'norm', 'value' or None")
    return None if value is None else algorithms(value.lower())


def _list_of(cls: str) -> Check:
    def check(trainer: Trainer, name: str, value: Any) -> list[Any]:
        items = [] if value is None or value is False else [value]
        if isinstance(value, Iterable) and not is_a(value, cls):
            items = list(value)
        for item in items:
            check_namespace(trainer, item)
            if not is_a(item, cls):
                raise ValueError(f"{item!r} is not a {cls}")
        if cls == "Callback" and timer_of(trainer) and not any(is_a(each, "Timer") for each in items):
            items.append(timer_of(trainer))  # it is `max_time`, a setting of its own
        return ordered_callbacks(trainer, items) if cls == "Callback" else items

    return check


@attrs.frozen
class Setting:
    """One setting that the Trainer keeps as it was given. Each of the others has a subclass."""

    name: str
    check: Check
    is_list: bool = False
    stage: str | None = None  # whose batches must be counted again, if a fit is under way

    def home(self, trainer: Trainer) -> tuple[dict[str, Any], str]:
        """The dict that holds it, and its key there."""
        if self.name in ("max_epochs", "min_epochs"):
            return vars(trainer.fit_loop), self.name
        if self.name in ("max_steps", "min_steps"):
            return vars(trainer.fit_loop.epoch_loop), self.name
        return vars(trainer), "_loggers" if self.name == "loggers" else self.name

    def read(self, trainer: Trainer) -> Any:
        home, key = self.home(trainer)
        return home.get(key)

    def write(self, trainer: Trainer, value: Any) -> None:
        """Store a value that has been checked. A list is changed in place."""
        self._store(trainer, value)
        if self.stage and trainer.state.status == "running":
            Stage(trainer, self.stage).recount()

    def _store(self, trainer: Trainer, value: Any) -> None:
        home, key = self.home(trainer)
        if self.is_list and key in home:
            home[key][:] = value
        else:
            home[key] = value


class _ValidationInterval(Setting):
    """Lightning keeps a length of time apart from a number or a share of batches."""

    def read(self, trainer: Trainer) -> Any:
        seconds = vars(trainer).get("_val_check_time_interval")
        return super().read(trainer) if seconds is None else datetime.timedelta(seconds=seconds)

    def _store(self, trainer: Trainer, value: Any) -> None:
        timed = isinstance(value, datetime.timedelta)
        if timed:
            vars(trainer).setdefault("_last_val_time", time.monotonic())
        else:
            vars(trainer)[self.name] = value
        if timed or "_val_check_time_interval" in vars(trainer):
            vars(trainer)["_val_check_time_interval"] = value.total_seconds() if timed else None


class _TimeLimit(Setting):
    """`max_time` is a Timer. One that is there keeps the time that has passed."""

    def read(self, trainer: Trainer) -> Any:
        return duration_of(timer_of(trainer))

    def _store(self, trainer: Trainer, value: Any) -> None:
        timer = timer_of(trainer)
        if timer is not None:
            timer._duration = None if value is None else value.total_seconds()
        elif value is not None:
            timer = module_for(trainer, "callbacks").Timer(value)
            if trainer.state.status == "running":
                timer.on_train_start(trainer, trainer.lightning_module)
            trainer.callbacks[:] = ordered_callbacks(trainer, [*trainer.callbacks, timer])


SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("max_epochs", _whole(-1, optional=True)),
        Setting("min_epochs", _whole(0, optional=True)),
        Setting("max_steps", _whole(-1)),
        Setting("min_steps", _whole(0, optional=True)),
        _TimeLimit("max_time", _time_limit),
        Setting("limit_train_batches", _limit, stage="train"),
        Setting("limit_val_batches", _limit, stage="val"),
        Setting("limit_test_batches", _limit),
        Setting("limit_predict_batches", _limit),
        _ValidationInterval("val_check_interval", _interval, stage="train"),
        Setting("check_val_every_n_epoch", _whole(1, optional=True)),
        Setting("num_sanity_val_steps", _sanity_steps),
        Setting("reload_dataloaders_every_n_epochs", _whole(0)),
        Setting("log_every_n_steps", _whole(0, default=50)),
        Setting("gradient_clip_val", _clip_value),
        Setting("gradient_clip_algorithm", _clip_algorithm),
        Setting("accumulate_grad_batches", _whole(1)),
        Setting("callbacks", _list_of("Callback"), is_list=True),
        Setting("loggers", _list_of("Logger"), is_list=True),
    )
}


def checked_settings(trainer: Trainer, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as the constructor would store them. Raises before any is changed."""
    values = {}
    for name, value in settings.items():
        name = "loggers" if name == "logger" else name
        if name in FIXED:
            raise UsageError(
                f"`{name}` cannot change on a Trainer that exists, to {value!r} or anything else. Make a new Trainer "
                "with it, and bring the run along with `snapshot.restore` or `fit(ckpt_path=...)`."
            )
        if name in AS_CALLBACKS:
            raise UsageError(f"{name}={value!r} is only for the constructor. Add or remove that one of `callbacks`.")
        if name not in SETTINGS:
            hint = did_you_mean(name, SETTINGS)
            raise UsageError(f"`{name}` is not a setting of the Trainer that can change. {hint}")
        try:
            values[name] = SETTINGS[name].check(trainer, name, value)
        except UsageError:
            raise
        except Exception as error:  # Lightning's own checks raise several kinds
            raise UsageError(f"The Trainer cannot take {name}={value!r}: {str(error).rstrip('.')}.") from None
    every = values.get("check_val_every_n_epoch", trainer.check_val_every_n_epoch)
    if every is None and isinstance(settings.get("val_check_interval"), float):
        raise UsageError(
            f"val_check_interval={settings['val_check_interval']!r} is a share of an epoch, but "
            "check_val_every_n_epoch is None. Give a number of batches."
        )
    return values


@contextmanager
def override(trainer: AnyTrainer, **settings: Any) -> Iterator[None]:
    """Give any Trainer other settings for the length of a block.

    >>> import pytorch_lightning as pl
    >>> trainer = pl.Trainer(max_steps=1000, logger=False)
    >>> with override(trainer, max_steps=10, callbacks=[]):
    ...     trainer.max_steps, trainer.callbacks
    (10, [])
    >>> trainer.max_steps
    1000

    Raises:
        UsageError: For a value that the constructor would refuse, or a setting that cannot change.
    """
    check_trainer(trainer)
    values = checked_settings(trainer, settings)
    # `fit` settles the epoch limits from all four limits, and the result must not outlive the block.
    also = []
    if any(name.startswith(("max_", "min_")) for name in values):
        also += ["max_epochs", "min_epochs"]
    if "max_time" in values:
        also.append("callbacks")  # it may add a Timer
    with ExitStack() as stack:
        for name in dict.fromkeys((*also, *values)):
            setting = SETTINGS[name]
            before = setting.read(trainer)
            stack.callback(setting.write, trainer, list(before) if setting.is_list else before)
            if setting.is_list:  # `configure_callbacks` makes the Trainer start a new list
                home, key = setting.home(trainer)
                stack.callback(home.__setitem__, key, before)
            if name in values:
                setting.write(trainer, values[name])
        yield


class Assignable:
    """A base, before Lightning's Trainer, with a property for each setting. Set `_is_built` after its constructor."""

    _is_built = False

    def __setattr__(self, name: str, value: object) -> None:
        if name in (*FIXED, *AS_CALLBACKS) and self._is_built:
            checked_settings(cast(Trainer, self), {name: value})  # which refuses these
        super().__setattr__(name, value)


def _assign(setting: Setting, trainer: Any, value: object) -> None:
    if trainer._is_built:
        setting.write(trainer, checked_settings(trainer, {setting.name: value})[setting.name])
    else:
        home, key = setting.home(trainer)
        home[key] = value


for _setting in SETTINGS.values():
    setattr(Assignable, _setting.name, property(_setting.read, functools.partial(_assign, _setting)))
