"""Optimizers, their schedulers and the gradient scaler."""

from typing import Any

import attrs

from snapshot._lightning.moments import Moment
from snapshot.graph.nodes import Value
from snapshot.job import Job
from snapshot.kinds.state import State, part


@attrs.frozen
class OptimizerState(State):
    name = "optimizers"
    optimizers: Value = part("optimizers", in_place=True)
    schedulers: Value = part("schedulers", in_place=True)
    scaler: Value = part("scaler", in_place=True)

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        trainer = job.trainer
        return {"optimizers": trainer.optimizers, "schedulers": trainer.lr_scheduler_configs, "scaler": trainer.scaler}

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        if "optimizers" in values:
            job.trainer.strategy.optimizers = values["optimizers"]  # the setter wraps them for `self.optimizers()`
        if "schedulers" in values:
            job.trainer.strategy.lr_scheduler_configs = values["schedulers"]
