"""The model: everything that can be reached from it."""

from typing import Any

import attrs

from snapshot._lightning.moments import Moment
from snapshot.graph.nodes import Value
from snapshot.job import Job
from snapshot.kinds.state import State, part


@attrs.frozen
class ModelState(State):
    name = "model"
    module: Value = part("model", in_place=True)

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        return {"module": job.model}
