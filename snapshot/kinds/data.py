"""The datamodule, the loaders, and where a fit stands in its epoch."""

from typing import Any

import attrs

from snapshot._lightning import loaders
from snapshot._lightning.moments import Moment
from snapshot.graph.nodes import Value
from snapshot.job import Job
from snapshot.kinds.state import State, part


@attrs.frozen
class DataState(State):
    name = "data"
    datamodule: Value = part("datamodule", in_place=True)
    train_loaders: Value = part("trainer.train_dataloader", in_place=True, in_fit=True)
    val_loaders: Value = part("trainer.val_dataloaders", in_place=True, in_fit=True)
    batches: Value = part("data.place, loaded ahead", in_fit=True, compared=False, whole=True)
    place: Value = part("data.place", in_fit=True)
    val_place: Value = part("data.place in validation", in_fit=True)

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        if moment.method != "fit":
            return {"datamodule": job.datamodule}
        batches_to_come = job.trainer.validating and not moment.hook.endswith(("epoch_end", "validation_end"))
        place = loaders.read_place(job.trainer) if moment.hook else None
        val_place = loaders.read_place(job.trainer, "val") if batches_to_come else None
        return {
            "datamodule": job.datamodule,
            "train_loaders": loaders.built_loaders(job.trainer, "train"),
            "val_loaders": loaders.built_loaders(job.trainer, "val"),
            "batches": [loaders.loaded_ahead(each) for each in (place, val_place) if each],
            "place": place,
            "val_place": val_place,
        }

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        loaders.use_loaders(job.trainer, "train", values.get("train_loaders"))
        loaders.use_loaders(job.trainer, "val", values.get("val_loaders"))
