"""Make a `Request` from the arguments of a call, and refuse the moments at which no search can run."""

from typing import Any

import attrs

from finders.common.options import one_of
from finders.common.request import STAGES_OF, Request
from finders.trial.run_state import last_hook_of
from snapshot import UsageError
from snapshot.adapter import Stage, job_of, module_for, moment_of
from snapshot.interface import (
    AnyDataModule,
    LightningDataModule,
    LightningModule,
    Loaders,
    Trainer,
    is_a,
    is_ready_made,
)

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
    live = moment_of(trainer)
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


def check_moment(request: Request, finder: str) -> None:
    """Refuse the few moments at which a search could not be undone."""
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
