"""The Snapshot record, and its two halves: portable values in a store, and the live objects that they go back into."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.job import Job
from snapshot.blobs import Blob, reading
from snapshot.errors import StorageError, without_passwords
from snapshot.objects.nodes import Node, Numbering, Value, describe, paths_of
from snapshot.objects.plain import PlainValues
from snapshot.objects.shapes import Unwalked
from snapshot.objects.undo import UndoLog, plain_torch
from snapshot.storage import Folder
from snapshot.trainer.state import (
    KINDS,
    CallbackState,
    DataState,
    LoggerState,
    LoopState,
    ModelState,
    OptimizerState,
    RandomState,
    State,
    TrainerState,
)


@attrs.frozen(eq=False)
class Live:
    """The live objects of a snapshot and their undo log, which exist only in the process that captured it."""

    job: Job
    position: HookPosition
    log: UndoLog
    numbering: Numbering
    iterators: list[Callable[[], Any]]  # weak where they can be
    fetcher: Any


@attrs.define(eq=False)
class Contents:
    """The data behind a snapshot's records: its folder, its blobs, its nodes and its live objects."""

    id: str
    folder: Folder
    blobs: list[Blob]
    world_size: int = 1
    rank: int = 0
    own_folder: bool = False
    live: Live | None = None
    described: list[Node] | None = None
    discarded: bool = False

    @property
    def nodes(self) -> list[Node]:
        """The object graph as nodes, made when first asked for: a restore in the same process does not need them."""
        self.check_present()
        if self.described is None:
            assert self.live is not None
            self.described = describe(self.live.log, self.live.numbering)
        return self.described

    @contextmanager
    def plain_values(self) -> Iterator[PlainValues]:
        with plain_torch(), self.folder.errors("read"), reading() as reader:
            yield PlainValues(self.nodes, reader)

    def check_present(self) -> None:
        if self.discarded:
            raise StorageError(f"The snapshot at {self.folder.url} has been discarded. Capture another.")


@attrs.frozen(eq=False, repr=False)
class Snapshot(Unwalked):
    """The state of a Trainer, its model and its data at one moment. `capture` and `load` make one.

    `model.state_dict()`, `optimizers.state_dicts()` and `callbacks.states()` read it, with no Trainer and none of the
    classes that were captured.

    >>> import pytorch_lightning as pl, snapshot
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> list(snapshot.capture(pl.Trainer(logger=False), BoringModel()).model.state_dict())
    ['layer.weight', 'layer.bias']
    """

    trainer: TrainerState
    loops: LoopState
    callbacks: CallbackState
    loggers: LoggerState
    model: ModelState
    optimizers: OptimizerState
    data: DataState
    random: RandomState
    _contents: Contents

    def __attrs_post_init__(self) -> None:
        for state in states_of(self):
            object.__setattr__(state, "_values", self._contents.plain_values)

    @property
    def url(self) -> str:
        """Where it is stored."""
        return self._contents.folder.url

    @property
    def nbytes(self) -> int:
        """The size of its tensors and arrays, for this rank."""
        return sum(blob.size for blob in self._contents.blobs)

    def discard(self) -> None:
        """Remove the snapshot's own files, and free its memory and its live objects. A second call does nothing."""
        contents = self._contents
        if contents.discarded:
            return
        with contents.folder.errors("discard"):
            contents.folder.remove(contents.id, with_folder=contents.own_folder)
        contents.discarded, contents.live, contents.described = True, None, None
        for blob in contents.blobs:
            blob.place = None  # which frees those that are in memory

    def __deepcopy__(self, memo: dict[int, Any]) -> "Snapshot":
        return self  # averaging callbacks copy the model, and with it any snapshot that it holds

    def __repr__(self) -> str:
        state = "discarded" if self._contents.discarded else f"{self.nbytes / 1e6:.1f} MB"
        url = without_passwords(self.url)
        return f"Snapshot(epoch {self.loops.current_epoch}, step {self.loops.global_step}, {state}, url={url!r})"


def contents_of(snapshot: Snapshot) -> Contents:
    return snapshot._contents


def live_of(snapshot: Snapshot) -> Live:
    """The live objects of a snapshot, which this process must have taken, and not discarded."""
    live = snapshot._contents.live
    assert live is not None
    return live


def states_of(snapshot: Snapshot) -> list[State]:
    return [getattr(snapshot, kind.name) for kind in KINDS]


def roots_of(snapshot: Snapshot) -> Iterator[tuple[str, Value]]:
    for state in states_of(snapshot):
        for field, value in state.parts():
            yield field.metadata["label"], value


def paths_in(snapshot: Snapshot) -> dict[int, str]:
    return paths_of(contents_of(snapshot).nodes, roots_of(snapshot))
