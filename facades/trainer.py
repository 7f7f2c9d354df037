"""A Trainer with `tune()`, as in Lightning 1.x, and with settings that can be assigned."""

import inspect
from typing import Any

from facades.signatures import shown_as
from facades.tuner import TrainersOwnTuner, Tuner, tune
from facades.tuning import FLAGS
from finders.search import TimeLimit
from snapshot import UsageError
from snapshot.interface import (
    AnyDataModule,
    AnyModule,
    Assignable,
    Loaders,
    Trainer,
    check_namespace,
    continue_last_fit,
    environment_defaults,
    has_pending_resume,
    is_a,
    job_of,
    watching_for_stop,
)


class TrainerBase(Assignable):
    """What `facades.Trainer` adds to Lightning's. It takes all of that one's arguments, and two more.

    Args:
        auto_scale_batch_size: Have `tune` find the batch size. A string is a mode, or else the attribute's name.
        auto_lr_find: Have `tune` find the learning rate. A string is the attribute's name.
    """

    auto_scale_batch_size: bool | str
    auto_lr_find: bool | str

    def tune(
        self,
        model: AnyModule,
        train_dataloaders: Loaders | AnyDataModule | None = None,
        val_dataloaders: Loaders | None = None,
        datamodule: AnyDataModule | None = None,
        *,
        dataloaders: Loaders | AnyDataModule | None = None,
        scale_batch_size_kwargs: dict[str, Any] | None = None,
        lr_find_kwargs: dict[str, Any] | None = None,
        method: str = "fit",
        time_limit: TimeLimit = None,
        num_workers_kwargs: dict[str, Any] | None = None,
        budget: float | None = None,
        monitor: str | None = None,
        maximize: bool | None = None,
        compare_kwargs: dict[str, Any] | None = None,
        attr_name: str | None = None,
        batch_arg_name: str | None = None,
        max_batch_size: int | None = None,
    ) -> dict[str, Any] | None:
        """Find the batch size and the learning rate, and apply them. Yours stay unless others do better.

        Args:
            model: The LightningModule.
            train_dataloaders: As for `fit`.
            val_dataloaders: As for `fit`.
            datamodule: As for `fit`.
            dataloaders: As for `validate`, `test` and `predict`.
            scale_batch_size_kwargs: Arguments for the search for the batch size, which runs if they are given.
            lr_find_kwargs: Arguments for the search for the learning rate, which runs if they are given.
            method: The stage to find a batch size for: fit, validate, test or predict.
            time_limit: For the whole call: seconds, or a time as `max_time` takes it.
            num_workers_kwargs: Arguments for the search for the loader's workers, which runs only if they are given.
            budget: The most that tuning may cost, in runs. By default up to 4, and 10,000 steps for a long run.
            monitor: The logged value that judges trials. By default that of a callback, or the validation loss.
            maximize: Whether more of the monitor is better. By default, as that callback or its name has it.
            compare_kwargs: The `candidates` and other arguments of a comparison, which runs only if they are given.
            attr_name: The attribute that holds the rate, perhaps a dotted path. By default it is found by its effect.
            batch_arg_name: Likewise for the batch size.
            max_batch_size: The largest batch size to try.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        return tune(self, **arguments)

    @property
    def tuner(self) -> Tuner:
        """Its `lr_find` applies nothing unless `update_attr` is True. Its `results` include those of `tune`."""
        return TrainersOwnTuner(self)


def complete(cls: Any) -> Any:
    """Give a subclass of TrainerBase and a Lightning Trainer its constructor and `fit`, with their full signatures."""
    base = next(each for each in cls.__mro__[1:] if hasattr(each, "fit"))

    def __init__(self: Any, **kwargs: Any) -> None:
        kwargs = environment_defaults(cls, self) | kwargs
        for name in FLAGS:
            if not isinstance(value := kwargs.pop(name, False), bool | str):
                raise UsageError(f"{name}={value!r} cannot be used. Give True, False or a name.")
            setattr(self, name, value)
        callbacks = kwargs.get("callbacks")
        for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
            check_namespace(self, callback)
        getattr(base.__init__, "__wrapped__", base.__init__)(self, **kwargs)  # the wrapper would pass on the two flags
        self._is_built = True

    def fit(self: Any, *args: Any, keep_optimizers: bool = False, **kwargs: Any) -> None:
        given = inspect.signature(base.fit).bind(self, *args, **kwargs).arguments
        check_namespace(self, given["model"])
        if keep_optimizers and self.optimizers and not has_pending_resume(self):
            _keep_optimizers(self, given)
        with watching_for_stop(self):
            base.fit(self, *args, **kwargs)

    cls.__init__ = shown_as(base.__init__, __init__, dict.fromkeys(FLAGS, bool | str))
    cls.fit = shown_as(base.fit, fit, {"keep_optimizers": bool})
    return cls


def _keep_optimizers(trainer: Trainer, given: dict[str, Any]) -> None:
    source = given.get("train_dataloaders")
    datamodule = source if is_a(source, "LightningDataModule") else given.get("datamodule")
    job = job_of(trainer, given["model"], datamodule)
    if job.model is not trainer.lightning_module or given.get("ckpt_path"):
        what = f"ckpt_path={given['ckpt_path']!r}" if given.get("ckpt_path") else "another model than last time"
        raise UsageError(f"`fit` was given keep_optimizers=True and {what}. Leave out one of the two.")
    continue_last_fit(job, next(each for each in (datamodule, source, job.model) if each is not None))
