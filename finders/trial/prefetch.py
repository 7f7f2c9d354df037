"""The batches that a loader's workers keep ready. A trial of a few steps ends before their queue has filled."""

from typing import Any

from finders.trial import host
from finders.trial.batches import bytes_in
from finders.trial.memory import USABLE_SHARE, in_units
from finders.trial.trial import Trial
from snapshot.interface import Loader, length_of
from snapshot.live.run_state import loaders_of, running_stage


class Queues:
    """The shared memory that prefetched batches take, whatever the device. This machine's `ranks` divide it."""

    def __init__(self, ranks: int) -> None:
        self._shared_room = USABLE_SHARE * host.free_shared_memory() / ranks
        self._host_room = USABLE_SHARE * host.free_physical() / ranks
        self._by_stage: dict[str, int] = {}

    @property
    def total(self) -> int:
        """The bytes of the watched trial's queues, once they are full."""
        return sum(self._by_stage.values())

    def watch(self, trial: Trial) -> None:
        trainer = trial.trainer

        def note(batch: Any) -> None:
            stage = running_stage(trainer)
            if depth := max(map(_depth_of, loaders_of(trainer, stage) or ()), default=0):
                self._by_stage[stage] = max(self._by_stage.get(stage, 0), depth * bytes_in(batch))

        self._by_stage, trial.on_batch = {}, note

    def shortage(self) -> str:
        """Why the full queues would not fit, or "" if there is room."""
        room = min(self._shared_room, self._host_room)
        if self.total <= room:
            return ""
        where = "/dev/shm" if room == self._shared_room else "the host's memory"
        return f"the batches that workers prefetch take {in_units(self.total)}, and {where} has {in_units(room)}"


def _depth_of(loader: Loader) -> int:
    depth = (getattr(loader, "num_workers", 0) or 0) * (getattr(loader, "prefetch_factor", 0) or 0)
    return int(min(depth, length_of(loader))) if depth else 0
