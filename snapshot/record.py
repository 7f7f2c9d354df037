"""The Snapshot record, and its two halves: portable values in a store, and the live objects that they go back into."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs

from snapshot._lightning.moments import Moment
from snapshot.errors import StorageError
from snapshot.graph.nodes import Node, Numbering, Value, describe, paths_of
from snapshot.graph.shapes import Unwalked
from snapshot.graph.undo import UndoLog
from snapshot.job import Job
from snapshot.kinds import KINDS, State
from snapshot.kinds.callbacks import CallbackState
from snapshot.kinds.data import DataState
from snapshot.kinds.generators import RandomState
from snapshot.kinds.loggers import LoggerState
from snapshot.kinds.loops import LoopState
from snapshot.kinds.model import ModelState
from snapshot.kinds.optimizers import OptimizerState
from snapshot.kinds.trainer import TrainerState
from snapshot.storage.folder import Folder
from snapshot.storage.payload import Blob


@attrs.frozen(eq=False)
class Live:
    """The half that stays in the process that captured."""

    job: Job
    moment: Moment
    log: UndoLog
    numbering: Numbering
    owners: list[int]  # of the blobs, in their order
    iterators: list[Callable[[], Any]]  # weak where they can be
    fetcher: Any


@attrs.define(eq=False)
class Contents:
    """What is behind a snapshot's records."""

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
        """Worked out when first asked for: a restore in the same process does not need them."""
        self.check_present()
        if self.described is None:
            assert self.live is not None
            self.described = describe(self.live.log, self.live.numbering)
        return self.described

    def check_present(self) -> None:
        if self.discarded:
            raise StorageError(f"The snapshot at {self.folder.url} has been discarded. Capture another.")


@attrs.frozen(eq=False, repr=False)
class Snapshot(Unwalked):
    """The state of a Trainer, its model and its data at one moment. `capture` and `load` make one.

    Each record's fields hold literals, or the numbers of nodes in the snapshot's graph. `diff` reads them.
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

    @property
    def url(self) -> str:
        """Where it is stored."""
        return self._contents.folder.url

    @property
    def nbytes(self) -> int:
        """The size of its tensors and arrays, for this rank."""
        return sum(blob.size for blob in self._contents.blobs)

    def discard(self) -> None:
        """Remove the snapshot's own files, and let go of the live objects. A second call does nothing."""
        contents = self._contents
        if contents.discarded:
            return
        with contents.folder.errors("discard"):
            contents.folder.remove(contents.id, with_folder=contents.own_folder)
        contents.discarded, contents.live, contents.described = True, None, None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Snapshot":
        return self  # averaging callbacks copy the model, and with it any snapshot that it holds

    def __repr__(self) -> str:
        state = "discarded" if self._contents.discarded else f"{self.nbytes / 1e6:.1f} MB"
        return f"Snapshot(epoch {self.loops.current_epoch}, step {self.loops.global_step}, {state}, url={self.url!r})"


def contents_of(snapshot: Snapshot) -> Contents:
    return snapshot._contents


def live_of(snapshot: Snapshot) -> Live:
    """For a snapshot that this process has taken, and not discarded."""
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
