"""The datamodule, the loaders, and where a fit stands in its epoch."""

from typing import Any

import attrs

from snapshot.adapter import position
from snapshot.adapter.job import Job
from snapshot.adapter.loaders import Stage
from snapshot.adapter.moments import Moment
from snapshot.objects.nodes import Value
from snapshot.trainer.kinds.state import State, part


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
        place = position.read_place(job.trainer) if moment.hook else None
        val_place = position.read_place(job.trainer, "val") if batches_to_come else None
        return {
            "datamodule": job.datamodule,
            "train_loaders": Stage(job.trainer, "train").loaders,
            "val_loaders": Stage(job.trainer, "val").loaders,
            "batches": [position.loaded_ahead(each) for each in (place, val_place) if each],
            "place": place,
            "val_place": val_place,
        }

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        Stage(job.trainer, "train").use(values.get("train_loaders"))
        Stage(job.trainer, "val").use(values.get("val_loaders"))
