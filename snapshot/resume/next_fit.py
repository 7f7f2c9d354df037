"""Make the next fit continue from a snapshot that was taken inside one."""

import functools
from collections.abc import Callable
from typing import Any

from snapshot.adapter import sharding, strategies
from snapshot.adapter.annotations import LightningModule, Trainer
from snapshot.adapter.batches import on_device
from snapshot.adapter.generators import generators_kept, global_generators, warn_of_rnn_dropout
from snapshot.adapter.hooks import NextRun
from snapshot.adapter.job import Job
from snapshot.adapter.loaders import Stage, passed_loaders
from snapshot.adapter.moments import Moment
from snapshot.adapter.names import is_a, module_for
from snapshot.adapter.ranks import Ranks
from snapshot.adapter.rules import LIGHTNING_RULES
from snapshot.adapter.usage import UsageError
from snapshot.errors import StorageError
from snapshot.objects.nodes import node_at
from snapshot.objects.undo import UndoLog
from snapshot.resume import replay
from snapshot.resume.by_path import Plan, rebuild
from snapshot.resume.iterators import seek_data
from snapshot.trainer.archive import folder_at, read_archive
from snapshot.trainer.kinds import KINDS
from snapshot.trainer.kinds.callbacks import BOUND_TO_PROCESS, by_name
from snapshot.trainer.record import Snapshot, contents_of, live_of, states_of
from snapshot.trainer.undo import ByKind, remember, undone


def has_pending_resume(trainer: Trainer) -> bool:
    """Whether the Trainer's next fit will continue from a snapshot."""
    return NextRun.of(trainer) is not None


class Resume(NextRun):
    """Stands in for the Trainer's next run. `validate`, `test` and `predict` pass through, and leave it waiting."""

    def __init__(self, job: Job, heirs: dict[str, Any] | None = None) -> None:
        """`heirs` are the callbacks that go by other names in the snapshot."""
        super().__init__(job.trainer)
        self.job, self._heirs = job, heirs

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
            owners = by_name(self.job.trainer) | (self._heirs or {}) | {"model": self.job.model}
            return any(owners.get(name) is owner for name in loops["had"])

        wake = functools.partial(self._wake, put_back)
        arguments = on_device(loops["arguments"], self.job.trainer.strategy.root_device)
        return replay.Destination(
            loops["hook"], was_called, arguments, loops["counters"], bool(should_stop), started, wake
        )

    def _wake(self, put_back: Callable[[], ByKind]) -> None:
        job, trainer = self.job, self.job.trainer
        trainable = list(map(id, strategies.trainable_parameters(trainer.lightning_module)))
        values = put_back()
        data = values["data"].get("train_loaders"), values["data"].get("val_loaders"), job.datamodule
        with undone(trainer, *data):  # building a loader draws
            for kind in KINDS:
                kind.restore(job, values[kind.name])
            has_finished = values["loops"]["hook"] in replay.FINISHED
            for stage in ("train", "val"):
                if has_finished and values["data"].get(f"{stage}_loaders") is None:
                    Stage(trainer, stage).renew()  # this fit's loaders are from before the state came back
            if trainable != list(map(id, strategies.trainable_parameters(trainer.lightning_module))):
                strategies.rewrap(trainer)
            strategies.write_buckets(trainer, values["loops"].get("buckets"))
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
                values[kind.name] = kind.capture(job, Moment()) | {"should_stop": values["trainer"]["should_stop"]}
        lightning = module_for(job.trainer, "callbacks")
        self._callbacks = list(job.trainer.callbacks)
        callbacks = [callback for callback in self._callbacks if not is_a(callback, *BOUND_TO_PROCESS)]
        if job.datamodule is not self._datamodule:  # one that is new to the run must keep what its `setup` makes
            values["data"] = dict.fromkeys(values["data"])
        self._passed = passed_loaders(job.trainer)
        objects = global_generators(job.trainer), job.model, callbacks, self._datamodule, self._passed, values
        self._state = remember(job.trainer, *objects, weights=True, stop_at=(lightning.ProgressBar, lightning.Timer))

    def destination(self) -> replay.Destination:
        def put_back() -> ByKind:
            job = self.job
            device = job.trainer.strategy.root_device
            sharding.reshard(job.model)
            self._put_back_state()
            strategies.move_to(job.trainer.lightning_module, self._values["optimizers"]["optimizers"], device)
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
        heirs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(job, heirs)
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
        with ranks.together(StorageError), generators_kept():
            if snapshot is None or contents_of(snapshot).rank != job.trainer.global_rank:
                snapshot = read_archive(folder_at(*self._where), job.trainer.global_rank, job.trainer.world_size)
            position = position_in(snapshot, job)

        def put_back() -> ByKind:
            assert snapshot is not None
            for stage in ("train", "val"):
                if getattr(snapshot.data, f"{stage}_loaders") is not None:
                    Stage(job.trainer, stage).build()
            with ranks.together(StorageError):
                plan = Plan(snapshot, job, "inside", self._heirs)
                values = plan.carry_out()
            plan.warn_of_missing(but=self._warned)
            device = job.trainer.strategy.root_device
            if plan.devices.stored.type != device.type or snapshot.loops.hook in replay.FINISHED:
                strategies.move_to(job.trainer.lightning_module, values["optimizers"]["optimizers"], device)
            return values

        return self._heading_for(position, snapshot.trainer.should_stop, [], put_back)


def position_in(snapshot: Snapshot, job: Job) -> dict[str, Any]:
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
