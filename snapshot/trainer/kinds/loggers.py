"""Loggers. What they have written stays written, so a logger in another process keeps its own place."""

from typing import Any

import attrs

from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.objects.nodes import Value
from snapshot.trainer.kinds.state import State, part


@attrs.frozen
class LoggerState(State):
    name = "loggers"
    loggers: Value = part("loggers")

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        # Asking a logger for its `version` would use one up.
        described = [
            {"class": type(logger).__name__, "version": getattr(logger, "__dict__", {}).get("_version")}
            for logger in job.trainer.loggers
        ]
        return {"loggers": described}
