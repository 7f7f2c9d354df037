"""Make a fit that has already begun to set up continue from a snapshot, as a callback must."""

from collections.abc import Callable

from snapshot.adapter.job import Job
from snapshot.adapter.usage import UsageError
from snapshot.objects.nodes import node_at
from snapshot.objects.undo import UndoLog
from snapshot.resume.model_shape import check_parameters
from snapshot.resume.next_fit import ResumeByPath
from snapshot.resume.replay import Replay
from snapshot.trainer.record import Snapshot, contents_of


def continue_from(snapshot: Snapshot, job: Job, after_setup: Callable[[], None]) -> Callable[[], None]:
    """`after_setup` runs in place of the loading of a checkpoint. Return what to call if the fit fails."""
    nodes = contents_of(snapshot).nodes
    stored, own = node_at(nodes, snapshot.model.module, "object").class_name, type(job.model).__name__
    if stored.removeprefix("FSDP") != own.removeprefix("FSDP"):
        raise UsageError(
            f"The snapshot at {snapshot.url} is of a {stored}, and this model is a {own}. Give each run a folder of "
            "its own."
        )
    check_parameters(nodes, snapshot.model.module, job, "before", snapshot.url)
    replay = Replay(job.trainer, ResumeByPath(job, snapshot, UndoLog(), frozenset()).destination)
    replay.begin_in_setup(after_setup)
    return replay.__exit__
