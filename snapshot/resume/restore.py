"""Put a snapshot back: through its undo log if the objects are the captured ones, and otherwise by path."""

import functools
from collections.abc import Callable
from contextlib import nullcontext

from snapshot.adapter.hooks import HookPosition, hook_position
from snapshot.adapter.job import Job, rng_kept
from snapshot.adapter.loops import batches_begun, fetcher_of, live_iterators, read_counters
from snapshot.adapter.patches import NextRun
from snapshot.adapter.usage import UsageError
from snapshot.blobs import reading
from snapshot.errors import warn
from snapshot.objects.rng import rngs_in_use
from snapshot.resume.by_path import Plan, warn_of_added_layers
from snapshot.resume.next_fit import InPlaceResume, ResumeByPath, live_values, seek_data, stored_position
from snapshot.resume.replay import is_resumable, leaving_the_run
from snapshot.signals import uninterrupted
from snapshot.trainer.archive import check_world_size
from snapshot.trainer.record import Live, Snapshot, contents_of, live_of
from snapshot.trainer.savepoint import remember, undo
from snapshot.trainer.state import KINDS

# In these hooks Lightning holds nothing of the run in local variables that it will use again.
_REWINDABLE = ("on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end", "on_validation_end")


def prepare_restore(snapshot: Snapshot, job: Job) -> Callable[[], None]:
    """Check everything, and change nothing. Return the function that restores."""
    contents = contents_of(snapshot)
    contents.check_present()
    live, now = contents.live, hook_position(job.trainer)
    if live is None or not _is_same(live.job, job):
        return _prepare_by_path(snapshot, job, now)
    resumes = now.method is None and is_resumable(snapshot, job.trainer)
    has_moved = now.method is not None and _check_rewind(snapshot, live, now)
    with rng_kept(), contents.folder.errors("read"), reading() as reader:
        reader.verify(contents.blobs)
    return functools.partial(_in_place, snapshot, now, resumes=resumes, has_moved=has_moved)


def _in_place(snapshot: Snapshot, now: HookPosition, *, resumes: bool, has_moved: bool) -> None:
    live = live_of(snapshot)
    job = live.job
    late = _attached_since(live)
    leaving = now.method is None and live.position.method is not None
    with leaving_the_run(job.trainer) if leaving else nullcontext():
        undo(live.job, live.log)
    if resumes:
        InPlaceResume(live.job, live_values(snapshot)).put_in_place()
    elif has_moved:
        seek_data(live.job, live_values(snapshot))
    live.log.warn_of_changes()
    if late:
        warn(
            f"The Trainer got its {' and '.join(late)} only after the capture, so the restore leaves that as it is. "
            "A Trainer that has not run has no model or datamodule: pass them to `capture` or `preserved`."
        )


def _attached_since(live: Live) -> list[str]:
    trainer = live.job.trainer
    held = {"model": trainer.lightning_module, "datamodule": trainer.datamodule}
    return [
        name
        for name, obj in held.items()
        if obj is not None and getattr(live.job, name) is None and id(obj) not in live.log.entries
    ]


def _is_same(captured: Job, job: Job) -> bool:
    # A model or a datamodule that the Trainer got after the capture is simply taken off it again.
    pairs = ((captured.model, job.model), (captured.datamodule, job.datamodule))
    return captured.trainer is job.trainer and all(old is None or new is None or old is new for old, new in pairs)


def _check_rewind(snapshot: Snapshot, live: Live, now: HookPosition) -> bool:
    """Whether the run has moved on since the capture. Raises if it cannot be taken back from here."""
    trainer, then = live.job.trainer, live.position
    if (then.method, then.hook) != (now.method, now.hook):
        raise _not_from_here(snapshot, f"in {then.hook}" if then.method else "outside a run", now)
    counters = live.numbering.resolve(snapshot.loops.counters)
    iterators = live_iterators(trainer)
    same_iterators = list(map(id, iterators)) == [id(reference()) for reference in live.iterators]
    if same_iterators and batches_begun(counters) == batches_begun(read_counters(trainer)):
        return False
    if now.method != "fit" or now.hook not in _REWINDABLE:
        raise _not_from_here(snapshot, f"in {then.hook} of another batch", now)
    if live.fetcher is not fetcher_of(trainer) and "epoch" not in now.hook:
        raise UsageError(
            f"The loaders have been reloaded since the snapshot at {snapshot.url}, so {now.hook} cannot go back to it. "
            "Capture and restore in on_train_epoch_end, or restore outside the run and call `fit` again."
        )
    return True


def _not_from_here(snapshot: Snapshot, taken: str, now: HookPosition) -> UsageError:
    return UsageError(
        f"The snapshot at {snapshot.url} was taken {taken}, and the loop cannot go back there from "
        f"{now.hook or 'here'}. Capture and restore in the same hook, such as on_train_batch_end or "
        "on_train_epoch_end, or restore outside the run and call `fit` again."
    )


def _prepare_by_path(snapshot: Snapshot, job: Job, now: HookPosition) -> Callable[[], None]:
    trainer = job.trainer
    check_world_size(snapshot.url, contents_of(snapshot).world_size, trainer.world_size)
    if now.method is not None:
        raise _not_from_here(snapshot, "of another run", now)
    if job.model is None and snapshot.model.module is not None:
        raise UsageError(f"The snapshot at {snapshot.url} holds a model, and this Trainer has none. Pass `model`.")
    resumes = is_resumable(snapshot, trainer)
    if job.datamodule is None and snapshot.data.datamodule is not None and not resumes:
        warn(f"The snapshot at {snapshot.url} holds a datamodule, which is left out. Pass `datamodule=`.")
    with rng_kept():
        plan = Plan(snapshot, job, "before" if resumes else "outside")
        if resumes:
            stored_position(snapshot, job)
    return functools.partial(_by_path, snapshot, job, plan, resumes=resumes)


def _by_path(snapshot: Snapshot, job: Job, plan: Plan, *, resumes: bool) -> None:
    trainer = job.trainer
    earlier = NextRun.of(trainer)
    if isinstance(earlier, ResumeByPath):
        earlier.get_ready()
    objects = rngs_in_use(None), job.model, job.datamodule, *trainer.callbacks
    as_built = remember(trainer, *objects) if resumes else None
    warn_of_added_layers(snapshot, job)
    with uninterrupted(), contents_of(snapshot).folder.errors("restore"):
        values = plan.carry_out()
        for kind in KINDS:
            waits_for_the_fit = resumes and kind.name != "loops"
            kind.restore(job, {} if waits_for_the_fit else values[kind.name])
        trainer.datamodule = job.datamodule
        if job.model is not None:  # which counter is `global_step` depends on the model
            trainer.strategy.connect(job.model)
    warned = plan.warn_of_missing()
    if earlier is not None:
        earlier.lift()
    if as_built is not None:
        ResumeByPath(job, snapshot, as_built, warned).put_in_place()
