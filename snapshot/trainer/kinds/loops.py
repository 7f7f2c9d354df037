"""The loops: their counters, the logged values, and the hook that a fit is in."""

from types import SimpleNamespace
from typing import Any

import attrs

from snapshot.adapter import progress, strategies
from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.objects.nodes import Value
from snapshot.trainer.kinds.callbacks import by_name
from snapshot.trainer.kinds.state import State, part


@attrs.frozen
class LoopState(State):
    name = "loops"
    current_epoch: Value = part("trainer.current_epoch")
    global_step: Value = part("trainer.global_step")
    counters: Value = part("loops")
    metrics: Value = part("metrics")
    hook: Value = part("loops.hook", in_fit=True)
    had: Value = part("loops.had", in_fit=True, compared=False)  # the callbacks and model that have run the hook
    arguments: Value = part("loops.arguments", in_fit=True, whole=True)
    running: Value = part("loops.running", in_fit=True)
    buckets: Value = part("loops.buckets", in_fit=True, compared=False)

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        trainer = job.trainer
        values = {
            "current_epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "counters": progress.read_counters(trainer),
            "metrics": SimpleNamespace(**progress.read_metrics(trainer)),
        }
        if moment.method != "fit" or not moment.hook:
            return values | {"hook": moment.hook if moment.method is None and moment.hook else None}
        owners = by_name(trainer) | {"model": job.model}
        called = set(map(id, moment.called))
        return values | {
            "hook": moment.place,
            "had": [name for name, owner in owners.items() if id(owner) in called],
            "arguments": list(moment.arguments) if "_batch_" in moment.hook else [],
            "running": progress.read_running_state(trainer),
            "buckets": strategies.read_buckets(trainer),
        }

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        progress.write_counters(job.trainer, values["counters"])
        progress.write_metrics(job.trainer, vars(values["metrics"]))
        if values.get("running") is not None:
            progress.write_running_state(job.trainer, values["running"])
