"""The global random generators."""

from typing import Any

import attrs

from snapshot.adapter.generators import global_generators
from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.objects.nodes import Value
from snapshot.trainer.kinds.state import State, part


@attrs.frozen
class RandomState(State):
    name = "random"
    generators: Value = part("random", in_place=True)

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        return {"generators": global_generators(job.trainer)}
