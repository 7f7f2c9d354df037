"""Make the next fit, or one that is setting up, continue from a snapshot that was taken inside a fit."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from snapshot.adapter.classes import LIGHTNING_RULES, LightningModule, Trainer, module_for
from snapshot.adapter.distributed import Ranks, move_to, reshard, rewrap, trainable_parameters, write_buckets
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.iterators import forget_workers, is_stateful, seek
from snapshot.adapter.job import Job, global_rngs, job_of, rng_kept, warn_of_rnn_dropout
from snapshot.adapter.loaders import Stage, passed_loaders, set_epoch_length
from snapshot.adapter.loops import (
    has_workers_running,
    iterating,
    last_batch,
    read_counters,
    with_cursors,
    write_counters,
    write_place,
)
from snapshot.adapter.patches import NextRun, before_next
from snapshot.adapter.settings import reset_timer
from snapshot.adapter.usage import UsageError
from snapshot.errors import StorageError, listing, warn
from snapshot.objects.nodes import node_at
from snapshot.objects.undo import UndoLog
from snapshot.resume.by_path import Plan, check_parameters, rebuild
from snapshot.resume.replay import FINISHED, Destination, Replay
from snapshot.trainer.archive import folder_at, read_archive
from snapshot.trainer.record import Snapshot, contents_of, live_of, states_of
from snapshot.trainer.savepoint import ByKind, remember, undone
from snapshot.trainer.state import KINDS, CallbackState, OptimizerState, TrainerState, stored_callbacks

_EPOCH_IS_OVER = ("on_train_epoch_end", *FINISHED)


def has_pending_resume(trainer: Trainer) -> bool:
    """Whether the Trainer's next fit will continue from a snapshot."""
    return NextRun.of(trainer) is not None


class Resume(NextRun):
    """Stands in for the Trainer's next run. `validate`, `test` and `predict` pass through, and leave it waiting."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.trainer)
        self.job = job

    def __call__(self, model: LightningModule, *args: Any, **kwargs: Any) -> Any:
        trainer = self.job.trainer
        if trainer.state.fn != "fit":
            return self.original(model, *args, **kwargs)
        if model is not self.job.model or kwargs.get("ckpt_path"):
            given = f"ckpt_path={kwargs['ckpt_path']!r}" if model is self.job.model else "another model"
            raise UsageError(
                f"This Trainer is set to continue a run, but `fit` was given {given}. "
                "Leave that out, or use a new Trainer."
            )
        self.lift()
        self.job = Job(trainer, model, trainer.datamodule)
        self.get_ready()
        with Replay(trainer, self.destination):
            return self.original(model, *args, **kwargs)

    def get_ready(self) -> None:
        raise NotImplementedError

    def destination(self) -> Destination:
        raise NotImplementedError


class InPlaceResume(Resume):
    """The objects hold the state already. It is kept from the start of the fit, so changes made until then count."""

    def __init__(self, job: Job, values: ByKind, newcomers: Sequence[Any] = ()) -> None:
        """The `newcomers` are callbacks that the run has not had. They set up and start as in any fit."""
        super().__init__(job)
        self._values, self._datamodule, self._newcomers = values, job.datamodule, list(newcomers)

    def get_ready(self) -> None:
        job, values = self.job, self._values
        values["optimizers"] = OptimizerState.capture(job, HookPosition())
        values["trainer"]["settings"] = TrainerState.capture(job, HookPosition())["settings"]
        if job.datamodule is not self._datamodule:  # one that is new to the run must keep what its `setup` makes
            values["data"] = dict.fromkeys(values["data"])
        self._callbacks, self._passed = list(job.trainer.callbacks), passed_loaders(job.trainer)
        callbacks, lightning = stored_callbacks(job.trainer), module_for(job.trainer, "callbacks")
        objects = global_rngs(job.trainer), job.model, callbacks, self._datamodule, self._passed, values
        stop_at = lightning.ProgressBar, lightning.Timer
        self._state = remember(job.trainer, *objects, weights=True, stop_at=stop_at, skip=self._newcomers)
        reset_timer(job.trainer)
        CallbackState.restore(job, values["callbacks"])  # so that a Timer that has run out ends the fit at once

    def destination(self) -> Destination:
        job, values = self.job, self._values
        started = [*stored_callbacks(job.trainer).values(), job.model]
        return Destination(job, values["loops"], values["trainer"]["should_stop"], self._wake, started=started)

    def _wake(self) -> None:
        """What the newcomers' start hooks do to the model must come after its state."""
        trainer = self.job.trainer
        _wake(self.job, self._put_back)
        for hook, callback in itertools.product(("on_fit_start", "on_train_start"), self._newcomers):
            getattr(callback, hook)(trainer, trainer.lightning_module)

    def _put_back(self) -> ByKind:
        """Put the objects' state back. What this fit's set-up has given the callbacks for its own use stays."""
        trainer, values, callbacks = self.job.trainer, self._values, self.job.trainer.callbacks
        reshard(self.job.model)
        own = [
            {name: value for name, value in vars(each).items() if name in LIGHTNING_RULES.process_local(type(each))}
            for each in callbacks
        ]
        self._state.put_back()
        del self._state
        # `configure_callbacks` has made new ones in place of those that hold the state.
        if list(map(type, callbacks)) == list(map(type, self._callbacks)):
            callbacks[:] = self._callbacks
        for callback, attributes in zip(callbacks, own, strict=True):
            vars(callback).update(attributes)
        move_to(trainer.lightning_module, values["optimizers"]["optimizers"], trainer.strategy.root_device)
        for stage in self._passed.keys() & {"train", "val"}:  # what this fit was given is what it trains on
            values["data"][f"{stage}_loaders"] = None
        return values


class ResumeByPath(Resume):
    """The fit sets up from the objects as they were built, and the snapshot is written over what that makes."""

    def __init__(self, job: Job, snapshot: Snapshot, as_built: UndoLog, warned: frozenset[str]) -> None:
        super().__init__(job)
        self._snapshot: Snapshot | None = snapshot
        self._where = snapshot.url, contents_of(snapshot).folder.storage_options
        self._as_built, self._warned = as_built, warned

    def __getstate__(self) -> dict[str, Any]:
        """Leave the snapshot out, as a spawned rank reads its own part of it."""
        return vars(self) | {"_snapshot": None, "_as_built": None}

    def get_ready(self) -> None:
        if self._as_built is not None:
            self._as_built.put_back()
        for owner in (self.job.model, self.job.datamodule):
            if owner is not None:
                owner.trainer = self.job.trainer

    def destination(self) -> Destination:
        job, trainer, snapshot = self.job, self.job.trainer, self._snapshot
        with Ranks(trainer).together(StorageError), rng_kept():
            if snapshot is None or contents_of(snapshot).rank != trainer.global_rank:
                snapshot = read_archive(folder_at(*self._where), trainer.global_rank, trainer.world_size)
            position = stored_position(snapshot, job)
        put_back = functools.partial(_put_back_by_path, snapshot, job, warned=self._warned)
        return Destination(job, position, bool(snapshot.trainer.should_stop), functools.partial(_wake, job, put_back))


def build_stored_loaders(snapshot: Snapshot, trainer: Trainer) -> None:
    """Build those that the captured run had built, unless this fit no longer validates."""
    for stage in ("train", "val") if trainer.enable_validation else ("train",):
        if getattr(snapshot.data, f"{stage}_loaders") is not None:
            Stage(trainer, stage).build()


def _put_back_by_path(
    snapshot: Snapshot, job: Job, by_stored_name: dict[str, Any] | None = None, warned: frozenset[str] = frozenset()
) -> ByKind:
    build_stored_loaders(snapshot, job.trainer)
    with Ranks(job.trainer).together(StorageError):
        plan = Plan(snapshot, job, "inside", by_stored_name)
        values = plan.carry_out()
    plan.warn_of_missing(but=warned)
    device = job.trainer.strategy.root_device
    if plan.devices.stored.type != device.type or snapshot.loops.hook in FINISHED:
        move_to(job.trainer.lightning_module, values["optimizers"]["optimizers"], device)
    return values


def _wake(job: Job, put_back: Callable[[], ByKind]) -> None:
    """Have `put_back` restore the objects, and bring the Trainer, its wrapper and its loaders in line with them."""
    trainer = job.trainer
    trainable = list(map(id, trainable_parameters(trainer.lightning_module)))
    values = put_back()
    data = values["data"].get("train_loaders"), values["data"].get("val_loaders"), job.datamodule
    with undone(trainer, *data):  # building a loader draws
        for kind in KINDS:
            kind.restore(job, values[kind.name])
        has_finished = values["loops"]["hook"] in FINISHED
        for stage in ("train", "val"):
            if has_finished and values["data"].get(f"{stage}_loaders") is None:
                Stage(trainer, stage).renew()  # this fit's loaders are from before the state came back
        if trainable != list(map(id, trainable_parameters(trainer.lightning_module))):
            rewrap(trainer)
        write_buckets(trainer, values["loops"].get("buckets"))
    seek_data(job, values)
    warn_of_rnn_dropout(trainer, "a resume")


def stored_position(snapshot: Snapshot, job: Job) -> dict[str, Any]:
    """The fields of `snapshot.loops` that a replay heads for. An argument of the hook that was not stored is None."""
    loops, contents = snapshot.loops, contents_of(snapshot)
    with contents.folder.errors("read"):
        stored = node_at(contents.nodes, loops.arguments, "list").items or []
        reloaded = node_at(contents.nodes, loops.running, "dict").as_dict()["reloaded"] if loops.running else None
    had, counters, reloaded, *arguments = rebuild(snapshot, job, loops.had, loops.counters, reloaded, *stored)
    if loops.hook == "on_train_batch_start" and arguments[0] is None and stored[0] is not None:
        raise UsageError(
            f"The snapshot at {snapshot.url} was taken in on_train_batch_start, with a batch that cannot be stored. "
            "Capture in on_train_batch_end."
        )
    return {"hook": loops.hook, "had": had, "counters": counters, "reloaded": reloaded, "arguments": arguments}


def live_values(snapshot: Snapshot) -> ByKind:
    """The values of a snapshot's fields, once its undo log has put them back."""
    numbering = live_of(snapshot).numbering
    return {
        state.name: {field.name: numbering.resolve(value) for field, value in state.parts()}
        for state in states_of(snapshot)
    }


def continue_from(
    snapshot: Snapshot,
    trainer: Trainer,
    after_setup: Callable[[], None],
    before_reload: Callable[[], None],
    around_restore: Callable[[], AbstractContextManager[None]],
    by_stored_name: dict[str, Any],
    *,
    first_counters: dict[str, Any],
    overrules_stop: bool,
) -> Callable[[], None]:
    """Have this fit continue from the snapshot. Return what to call if the fit fails.

    Args:
        after_setup: Runs in place of the loading of a checkpoint.
        before_reload: Runs while the fit has its first loaders, if the run has gone on to others.
        around_restore: A context around the putting back of the state.
        by_stored_name: By a callback's name in the snapshot, the callback that gets its state, or None.
        first_counters: Those with which the snapshot's fit began.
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
    check_parameters(snapshot, job, may_set_up=True)
    with Ranks(trainer).together(StorageError), rng_kept():
        position = stored_position(snapshot, job)
    should_stop, counters = bool(snapshot.trainer.should_stop) and not overrules_stop, read_counters(trainer)

    def wake() -> None:
        with ExitStack() as stack:
            try:
                stack.enter_context(around_restore())
            except UsageError:
                write_counters(trainer, counters)  # the replay has moved them
                raise
            _wake(job, functools.partial(_put_back_by_path, snapshot, job, by_stored_name))
            trainer.should_stop = should_stop

    destination = Destination(
        job, position, should_stop, wake, by_stored_name=by_stored_name, before_reload=before_reload
    )
    replay = Replay(trainer, lambda: destination)
    replay.begin_in_setup(after_setup, first_counters)
    return replay.__exit__


def seek_data(job: Job, values: ByKind) -> None:
    trainer, data, hook = job.trainer, values["data"], values["loops"]["hook"]
    place = data.get("place")
    train, val = iterating(trainer, "train"), Stage(trainer, "val").loaders or []
    if place is None or len(train) != len(place["cursors"]):
        return
    between_epochs = hook in _EPOCH_IS_OVER or (hook == "on_train_epoch_start" and trainer.current_epoch > 0)
    places = {"train": place, "val": data.get("val_place")}
    last = {stage: last_batch(each) for stage, each in places.items() if each}
    if last["train"] is None:
        last["train"] = _batch_of_the_hook(values["loops"], train)
    sought: dict[str, list[Any]] = {}
    lost = []
    with undone(trainer, train, val, job.datamodule, checks=not between_epochs) as before:
        for stage, each in places.items():
            for loader, cursor in with_cursors(trainer, stage, each):
                if has_workers_running(loader):
                    forget_workers(loader)
                iterator, exact = seek(loader, cursor, before, load=not between_epochs, last=last.get(stage))
                sought.setdefault(stage, []).append(iterator)
                if not exact:
                    lost.append(loader)
    for stage, iterators in sought.items():
        write_place(trainer, stage, places[stage], iterators)
    recipe = place["cursors"][0].get("regrouped")
    if recipe and not between_epochs:
        set_epoch_length(trainer, recipe["batches"])
        before_next(trainer, trainer.fit_loop, "on_advance_start", Stage(trainer, "train").recount)
    with rng_kept():  # persistent workers draw their seed once, and the captured run had done so
        for loader, running in zip(val, place["validation_workers"], strict=False):
            if running and not has_workers_running(loader):
                iter(loader)
    _warn_of_differences(train, val, lost, is_first_epoch=trainer.current_epoch == 0 and not between_epochs)


def _batch_of_the_hook(loops: dict[str, Any], train: list[Any]) -> Any:
    """The batch that the snapshot's hook was given. Hooks may have changed it, so it can only confirm a place."""
    is_single = len(train) == 1 and not getattr(train[0], "num_workers", 0)
    if loops["hook"] != "on_train_batch_end" or not is_single or not loops.get("arguments"):
        return None
    _, batch, _ = loops["arguments"]
    return batch


def _warn_of_differences(train: list[Any], val: list[Any], lost: list[Any], *, is_first_epoch: bool) -> None:
    names = {id(loader): f"trainer.val_dataloaders[{index}]" for index, loader in enumerate(val)}
    names |= {id(loader): f"trainer.train_dataloader[{index}]" for index, loader in enumerate(train)}
    if lost:
        paths = [names[id(each)] for each in lost]
        warn(
            f"The order of {listing(paths)} for the rest of this epoch could not be recovered. Give the loader a "
            "`state_dict`, as torchdata's StatefulDataLoader has, or capture at the end of an epoch."
        )
    aged = [names[id(each)] for each in train if has_workers_running(each) and not is_stateful(each)]
    if aged and not is_first_epoch:
        warn(
            f"The persistent workers of {listing(aged)} have started afresh. The order of the data is kept, but what "
            "they draw at random is not. For an exact resume, use persistent_workers=False."
        )
