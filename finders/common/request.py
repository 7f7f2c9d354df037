"""What a search is asked to run on: the job, the stage, the data and the moment."""

from typing import Any

import attrs

from snapshot.interface import (
    Job,
    LightningDataModule,
    LightningModule,
    Moment,
    Trainer,
    is_ready_made,
)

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
