"""Keep the folders of a run's ModelCheckpoints in step with its snapshots.

A checkpoint that a snapshot knows of is not deleted until a newer snapshot is whole. One that is written after the
newest snapshot is noted beside the snapshots first, so that a restart can remove it, and nothing else. The
file that each start opens for TensorBoard is noted in the same way.
"""

import os
from typing import Any

from fsspec.core import url_to_fs

from snapshot.interface import Series, Trainer, Transient, generators_kept, is_a
from snapshot.restart.declared import callbacks_by_key
from snapshot.restart.files import delete_checkpoint, is_event_file, watch_checkpoints

Place = list[str]  # the key of a callback, and a path inside its folder. It outlasts a move of that folder
_FOR_REQUEUE = "hpc_ckpt_"  # on SLURM, Lightning would load such a file in every later `fit` and `test`
_DIRECTORY_BYTES = 1 << 16  # at the end of a checkpoint, where the zip format keeps the checksums of its parts


class Checkpoints(Transient):
    """Tracks which checkpoint files the callbacks and the snapshots need. It acts only on the first rank."""

    def __init__(self, trainer: Trainer, series: Series) -> None:
        self._trainer, self._series = trainer, series
        self.current: dict[str, Place] = {}  # by path: those that the callbacks count on
        self._spent: dict[str, Place] = {}  # those that they are done with
        self._stored: set[str] = set()  # by the newest whole snapshot
        self._storing: set[str] | None = None  # by the one that is being written
        self._noted: dict[str, Place] | None = None
        if trainer.is_global_zero:
            watch_checkpoints(trainer, self.note_saving, self.remove)

    def go_back_to(self, stored: dict[str, Place]) -> dict[str, str]:
        """Remove what was written after a snapshot that knew of these. Return the new paths of those that moved."""
        later = {path: place for path, place in self._series.read_notes().items() if path not in stored}
        now = {path: self._where(path, place) for path, place in (stored | later).items()}
        self.current = {now[path]: place for path, place in stored.items()}
        self._stored = set(self.current)
        for path in map(now.__getitem__, later):
            if path not in self.current and (self._place_of(path) or _is_for_requeue(path) or self._is_log(path)):
                delete_checkpoint(self._trainer, path)
        self._note()
        return {path: now[path] for path in stored if now[path] != path}

    def begin_snapshot(self) -> None:
        self._storing = set(self.current)

    def abandon_snapshot(self) -> None:
        self._storing = None

    def end_snapshot(self) -> None:
        """Once a snapshot is whole, delete the files that only the last one needed. A second call does nothing."""
        if self._storing is not None:
            self._stored, self._storing = self._storing, None
            self.sweep()

    def sweep(self) -> None:
        for path in [each for each in self._spent if not self._is_needed(each)]:
            delete_checkpoint(self._trainer, path)
            del self._spent[path]
        self._note()

    def note_saving(self, path: str) -> None:
        if (place := self._place_of(path)) or self._is_log(path):
            self.current[path] = place or []
            self._spent.pop(path, None)
        if _is_for_requeue(path):
            self._spent[path] = self.current.pop(path, [])
        self._note()

    def remove(self, path: str) -> None:
        place = self.current.pop(path, [])
        if self._is_needed(path):
            self._spent[path] = place
        else:
            delete_checkpoint(self._trainer, path)
        self._note()

    def is_latest(self, path: str) -> bool:
        """Whether a `ckpt_path` is the `last.ckpt` of one of the run's own callbacks, or the one for a requeue."""
        place = self._place_of(path) or self._place_of(os.path.realpath(path))
        return _is_for_requeue(path) or (place is not None and os.path.basename(path).startswith("last"))

    def _is_log(self, path: str) -> bool:
        return is_event_file(self._trainer, path)

    def _is_needed(self, path: str) -> bool:
        return path in self._stored or path in (self._storing or ())

    def _note(self) -> None:
        notes = {path: place for path, place in self.current.items() if path not in self._stored} | self._spent
        if notes != self._noted and self._trainer.is_global_zero:
            with generators_kept():
                self._series.write_notes(notes)
            self._noted = notes

    def _place_of(self, path: str) -> Place | None:
        for key, folder in self._folders().items():
            if path.startswith(folder):
                return [key, path.removeprefix(folder)]
        return None

    def _where(self, path: str, place: Place) -> str:
        """A checkpoint's path now. A namesake in a new folder counts only if it is a copy, or the first has gone."""
        folder = self._folders().get(place[0]) if place else None
        if folder is None or folder + place[1] == path:
            return path
        new, old = _ending(folder + place[1]), _ending(path)
        return folder + place[1] if new is not None and old in (None, new) else path

    def _folders(self) -> dict[str, str]:
        return {key: os.path.join(each.dirpath, "") for key, each in _savers(self._trainer).items() if each.dirpath}


def _savers(trainer: Trainer) -> dict[str, Any]:
    return {key: each for key, each in callbacks_by_key(trainer).items() if is_a(each, "ModelCheckpoint")}


def _is_for_requeue(path: str) -> bool:
    return os.path.basename(path).startswith(_FOR_REQUEUE)


def _ending(url: str) -> bytes | None:
    """The last bytes of a checkpoint, to compare it by, or None if there is none. A sharded one is a folder."""
    fs, path = url_to_fs(url)
    if not fs.exists(path):
        return None
    return fs.cat_file(path, start=-_DIRECTORY_BYTES) if fs.isfile(path) else url.encode()
