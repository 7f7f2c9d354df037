"""Make a fit that has already begun to set up continue from a snapshot, as a callback must."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import attrs

from snapshot.adapter.job import Job
from snapshot.adapter.usage import UsageError
from snapshot.objects.nodes import node_at
from snapshot.objects.undo import UndoLog
from snapshot.resume.model_shape import check_parameters
from snapshot.resume.next_fit import ResumeByPath
from snapshot.resume.replay import Replay
from snapshot.trainer.record import Snapshot, contents_of


@attrs.frozen
class Continuation:
    """What a start of a script adds to the plain continuing of a snapshot."""

    after_setup: Callable[[], None]  # runs in place of the loading of a checkpoint
    around_restore: Callable[[], AbstractContextManager[None]]
    callbacks: dict[str, Any]  # by their names in the snapshot: who gets that state, or None
    overrules_stop: bool


def continue_from(snapshot: Snapshot, job: Job, how: Continuation) -> Callable[[], None]:
    """Return what to call if the fit fails."""
    nodes = contents_of(snapshot).nodes
    stored, own = node_at(nodes, snapshot.model.module, "object").class_name, type(job.model).__name__
    if stored.removeprefix("FSDP") != own.removeprefix("FSDP"):
        raise UsageError(
            f"The snapshot at {snapshot.url} is of a {stored}, and this model is a {own}. Give each run a folder of "
            "its own."
        )
    check_parameters(nodes, snapshot.model.module, job, "before", snapshot.url)
    plain = ResumeByPath(job, snapshot, UndoLog(), frozenset(), how.callbacks).destination()
    should_stop = plain.should_stop and not how.overrules_stop

    def wake() -> None:
        with how.around_restore():
            plain.wake()
            job.trainer.should_stop = should_stop

    replay = Replay(job.trainer, lambda: attrs.evolve(plain, should_stop=should_stop, wake=wake))
    replay.begin_in_setup(how.after_setup)
    return replay.__exit__
