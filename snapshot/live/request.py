"""What a search is asked to run on: the job, the stage, the data and the moment."""

from typing import Any

import attrs

from snapshot import UsageError
from snapshot.interface import (
    AnyDataModule,
    Job,
    LightningDataModule,
    LightningModule,
    Loaders,
    Moment,
    Stage,
    Trainer,
    is_a,
    is_ready_made,
    job_of,
    module_for,
    moment_of,
    one_of,
)
from snapshot.live.run_state import last_hook_of

STAGES_OF = {"fit": ("train", "val"), "validate": ("validate",), "test": ("test",), "predict": ("predict",)}


@attrs.frozen(eq=False)
class Request:
    job: Job
    given_model: LightningModule  # as it was passed, which may be what `torch.compile` returned
    method: str
    sources: dict[str, Any]  # by stage: the module, the datamodule or ready-made loaders
    datamodule: LightningDataModule | None
    live: Moment  # where the Trainer is now, whatever it is running

    @property
    def trainer(self) -> Trainer:
        return self.job.trainer

    @property
    def model(self) -> LightningModule:
        assert self.job.model is not None
        return self.job.model

    @property
    def moment(self) -> Moment:
        """How far the run that the trials stand for has come: nowhere, if that is not the live run."""
        return self.live if self.live.method == self.method and not self.live.is_winding_up else Moment()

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
