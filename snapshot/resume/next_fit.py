"""Make the next fit, or one that is setting up, continue from a snapshot that was taken inside a fit."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import attrs

from snapshot.adapter.classes import LIGHTNING_RULES, LightningModule, Trainer, is_a, module_for
from snapshot.adapter.distributed import Ranks, move_to, reshard, rewrap, trainable_parameters, write_buckets
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.iterators import forget_workers, is_stateful, seek
from snapshot.adapter.job import Job, global_rngs, job_of, rng_kept, warn_of_rnn_dropout
from snapshot.adapter.loaders import Stage, passed_loaders, set_epoch_length
from snapshot.adapter.loops import (
    has_workers_running,
    iterating,
    last_batch,
    on_device,
    read_counters,
    with_cursors,
    write_counters,
    write_place,
)
from snapshot.adapter.patches import NextRun, before_next
from snapshot.adapter.usage import UsageError
from snapshot.errors import StorageError, listing, warn
from snapshot.objects.nodes import node_at
from snapshot.objects.undo import UndoLog
from snapshot.resume import replay
from snapshot.resume.by_path import Plan, check_parameters, rebuild
from snapshot.resume.replay import Replay
from snapshot.trainer.archive import folder_at, read_archive
from snapshot.trainer.record import Snapshot, contents_of, live_of, states_of
from snapshot.trainer.savepoint import ByKind, remember, undone
from snapshot.trainer.state import BOUND_TO_PROCESS, KINDS, by_name

_EPOCH_IS_OVER = ("on_train_epoch_end", *replay.FINISHED)


def has_pending_resume(trainer: Trainer) -> bool:
    """Whether the Trainer's next fit will continue from a snapshot."""
    return NextRun.of(trainer) is not None


class Resume(NextRun):
    """Stands in for the Trainer's next run. `validate`, `test` and `predict` pass through, and leave it waiting."""

    def __init__(self, job: Job, by_stored_name: dict[str, Any] | None = None) -> None:
        """`by_stored_name` are the callbacks that go by other names in the snapshot."""
        super().__init__(job.trainer)
        self.job, self._by_stored_name = job, by_stored_name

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
        with replay.Replay(trainer, self.destination):
            return self.original(model, *args, **kwargs)

    def get_ready(self) -> None:
        raise NotImplementedError

    def destination(self) -> replay.Destination:
        raise NotImplementedError

    def _heading_for(
        self, loops: dict[str, Any], should_stop: Any, started: list[Any], put_back: Callable[[], ByKind]
    ) -> replay.Destination:
        def was_called(owner: object) -> bool:
            owners = by_name(self.job.trainer) | (self._by_stored_name or {}) | {"model": self.job.model}
            return any(owners.get(name) is owner for name in loops["had"])

        wake = functools.partial(self._wake, put_back)
        arguments = on_device(loops["arguments"], self.job.trainer.strategy.root_device)
        return replay.Destination(
            loops["hook"], was_called, arguments, loops["counters"], bool(should_stop), started, wake
        )

    def _wake(self, put_back: Callable[[], ByKind]) -> None:
        job, trainer = self.job, self.job.trainer
        trainable = list(map(id, trainable_parameters(trainer.lightning_module)))
        values = put_back()
        data = values["data"].get("train_loaders"), values["data"].get("val_loaders"), job.datamodule
        with undone(trainer, *data):  # building a loader draws
            for kind in KINDS:
                kind.restore(job, values[kind.name])
            has_finished = values["loops"]["hook"] in replay.FINISHED
            for stage in ("train", "val"):
                if has_finished and values["data"].get(f"{stage}_loaders") is None:
                    Stage(trainer, stage).renew()  # this fit's loaders are from before the state came back
            if trainable != list(map(id, trainable_parameters(trainer.lightning_module))):
                rewrap(trainer)
            write_buckets(trainer, values["loops"].get("buckets"))
        seek_data(job, values)
        warn_of_rnn_dropout(trainer, "a resume")


class InPlaceResume(Resume):
    """The objects hold the state already. It is kept from the start of the fit, so changes made until then count."""

    def __init__(self, job: Job, values: ByKind) -> None:
        super().__init__(job)
        self._values, self._datamodule = values, job.datamodule

    def get_ready(self) -> None:
        job, values = self.job, self._values
        for kind in KINDS:
            if kind.name in ("optimizers", "trainer"):
                values[kind.name] = kind.capture(job, HookPosition()) | {
                    "should_stop": values["trainer"]["should_stop"]
                }
        lightning = module_for(job.trainer, "callbacks")
        self._callbacks = list(job.trainer.callbacks)
        callbacks = [callback for callback in self._callbacks if not is_a(callback, *BOUND_TO_PROCESS)]
        if job.datamodule is not self._datamodule:  # one that is new to the run must keep what its `setup` makes
            values["data"] = dict.fromkeys(values["data"])
        self._passed = passed_loaders(job.trainer)
        objects = global_rngs(job.trainer), job.model, callbacks, self._datamodule, self._passed, values
        self._state = remember(job.trainer, *objects, weights=True, stop_at=(lightning.ProgressBar, lightning.Timer))

    def destination(self) -> replay.Destination:
        def put_back() -> ByKind:
            job = self.job
            device = job.trainer.strategy.root_device
            reshard(job.model)
            self._put_back_state()
            move_to(job.trainer.lightning_module, self._values["optimizers"]["optimizers"], device)
            data = self._values["data"]
            for stage in self._passed.keys() & {"train", "val"}:  # what this fit was given is what it trains on
                data[f"{stage}_loaders"] = None
            return self._values

        callbacks = [callback for callback in self.job.trainer.callbacks if not is_a(callback, *BOUND_TO_PROCESS)]
        should_stop = self._values["trainer"]["should_stop"]
        return self._heading_for(self._values["loops"], should_stop, [*callbacks, self.job.model], put_back)

    def _put_back_state(self) -> None:
        """Put the objects' state back. What this fit's set-up has given the callbacks for its own use stays."""
        callbacks = self.job.trainer.callbacks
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


class ResumeByPath(Resume):
    """The fit sets up from the objects as they were built, and the snapshot is written over what that makes."""

    def __init__(
        self,
        job: Job,
        snapshot: Snapshot,
        as_built: UndoLog,
        warned: frozenset[str],
        by_stored_name: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(job, by_stored_name)
        self._snapshot: Snapshot | None = snapshot
        self._where = snapshot.url, contents_of(snapshot).folder.storage_options
        self._as_built, self._warned = as_built, warned

    def __getstate__(self) -> dict[str, Any]:
        """Leave the snapshot out, as a spawned rank reads its own part of it."""
        return vars(self) | {"_snapshot": None, "_as_built": None}

    def get_ready(self) -> None:
        if self._as_built is not None:
            self._as_built.put_back()
        replay.reattach(self.job)

    def destination(self) -> replay.Destination:
        job, snapshot = self.job, self._snapshot
        ranks = Ranks(job.trainer)
        with ranks.together(StorageError), rng_kept():
            if snapshot is None or contents_of(snapshot).rank != job.trainer.global_rank:
                snapshot = read_archive(folder_at(*self._where), job.trainer.global_rank, job.trainer.world_size)
            loops = stored_position(snapshot, job)

        def put_back() -> ByKind:
            assert snapshot is not None
            for stage in ("train", "val"):
                if getattr(snapshot.data, f"{stage}_loaders") is not None:
                    Stage(job.trainer, stage).build()
            with ranks.together(StorageError):
                plan = Plan(snapshot, job, "inside", self._by_stored_name)
                values = plan.carry_out()
            plan.warn_of_missing(but=self._warned)
            device = job.trainer.strategy.root_device
            if plan.devices.stored.type != device.type or snapshot.loops.hook in replay.FINISHED:
                move_to(job.trainer.lightning_module, values["optimizers"]["optimizers"], device)
            return values

        return self._heading_for(loops, snapshot.trainer.should_stop, [], put_back)


def stored_position(snapshot: Snapshot, job: Job) -> dict[str, Any]:
    loops = snapshot.loops
    had, counters, arguments = rebuild(snapshot, job, loops.had, loops.counters, loops.arguments)
    if arguments is None and loops.hook == "on_train_batch_start":
        raise UsageError(
            f"The snapshot at {snapshot.url} was taken in on_train_batch_start, with a batch that cannot be stored. "
            "Capture in on_train_batch_end."
        )
    with contents_of(snapshot).folder.errors("read"):
        if arguments is None:
            arguments = rebuild(
                snapshot, job, *node_at(contents_of(snapshot).nodes, loops.arguments, "list").items or ()
            )
    return {"hook": loops.hook, "had": had, "counters": counters, "arguments": arguments}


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
    around_restore: Callable[[], AbstractContextManager[None]],
    by_stored_name: dict[str, Any],
    *,
    overrules_stop: bool,
) -> Callable[[], None]:
    """Have this fit continue from the snapshot. Return what to call if the fit fails.

    Args:
        after_setup: Runs in place of the loading of a checkpoint.
        around_restore: A context around the putting back of the state.
        by_stored_name: By a callback's name in the snapshot, the callback that gets its state, or None.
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
    plain = ResumeByPath(job, snapshot, UndoLog(), frozenset(), by_stored_name).destination()
    should_stop, counters = plain.should_stop and not overrules_stop, read_counters(trainer)

    def wake() -> None:
        with ExitStack() as stack:
            try:
                stack.enter_context(around_restore())
            except UsageError:
                write_counters(trainer, counters)  # the replay has moved them
                raise
            plain.wake()
            trainer.should_stop = should_stop

    replay = Replay(trainer, lambda: attrs.evolve(plain, should_stop=should_stop, wake=wake))
    replay.begin_in_setup(after_setup)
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
    with undone(trainer, train, val, job.datamodule, checks=not between_epochs):
        for stage, each in places.items():
            for loader, cursor in with_cursors(trainer, stage, each):
                if has_workers_running(loader):
                    forget_workers(loader)
                iterator, exact = seek(loader, cursor, load=not between_epochs, last=last.get(stage))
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
