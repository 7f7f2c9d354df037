"""Make a fit that has already begun to set up continue from a snapshot, as a callback must."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import attrs

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.job import job_of
from snapshot.adapter.usage import UsageError
from snapshot.objects.nodes import node_at
from snapshot.objects.undo import UndoLog
from snapshot.resume.model_shape import check_parameters
from snapshot.resume.next_fit import ResumeByPath
from snapshot.resume.replay import Replay
from snapshot.trainer.record import Snapshot, contents_of


def continue_from(
    snapshot: Snapshot,
    trainer: Trainer,
    after_setup: Callable[[], None],
    around_restore: Callable[[], AbstractContextManager[None]],
    heirs: dict[str, Any],
    *,
    overrules_stop: bool,
) -> Callable[[], None]:
    """Have this fit continue from the snapshot. Return what to call if the fit fails.

    Args:
        after_setup: Runs in place of the loading of a checkpoint.
        around_restore: A context around the putting back of the state.
        heirs: By a callback's name in the snapshot, the callback that gets its state, or None.
        overrules_stop: Whether to go on although the stored run had been told to stop.
    """
    job = job_of(trainer)
    nodes = contents_of(snapshot).nodes
    stored, own = node_at(nodes, snapshot.model.module, "object").class_name, type(job.model).__name__
    if stored.removeprefix("FSDP") != own.removeprefix("FSDP"):
        raise UsageError(
            f"The snapshot at {snapshot.url} is of a {stored}, and this model is a {own}. Give each run a folder of "
            "its own."
        )
    check_parameters(nodes, snapshot.model.module, job, "before", snapshot.url)
    plain = ResumeByPath(job, snapshot, UndoLog(), frozenset(), heirs).destination()
    should_stop = plain.should_stop and not overrules_stop

    def wake() -> None:
        with around_restore():
            plain.wake()
            trainer.should_stop = should_stop

    replay = Replay(trainer, lambda: attrs.evolve(plain, should_stop=should_stop, wake=wake))
    replay.begin_in_setup(after_setup)
    return replay.__exit__
