"""Keep a run's checkpoints and logs in step with its snapshots.

A checkpoint that a snapshot knows of is not deleted until a newer snapshot is whole. One that is written after the
newest snapshot is noted beside the snapshots first, so that a restart can remove it, and nothing else. The
file that each start opens for TensorBoard is noted in the same way.
"""

import csv
import functools
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import attrs
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from snapshot.errors import without_passwords
from snapshot.interface import RunPatch, Series, Trainer, Transient, is_a, patched, rng_kept, warn
from snapshot.restart.baseline import callbacks_by_key

Place = list[str]  # the key of a callback, and a path inside its folder. It outlasts a move of that folder
_FOR_REQUEUE = "hpc_ckpt_"  # on SLURM, Lightning would load such a file in every later `fit` and `test`
_DIRECTORY_BYTES = 1 << 16  # at the end of a checkpoint, where the zip format keeps the checksums of its parts
_STARS = ":***@"  # in a stored URL whose folder, and so whose password, this start does not have
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")


class Checkpoints(Transient):
    """Tracks which checkpoint files the callbacks and the snapshots need. It acts only on the first rank."""

    def __init__(self, trainer: Trainer, series: Series, kept: Collection[str]) -> None:
        """Those that are `kept` are never deleted."""
        self._trainer, self._series, self._kept = trainer, series, kept
        self.current: dict[str, Place] = {}  # by path: those that the callbacks count on
        self._spent: dict[str, Place] = {}  # those that they are done with
        self._stored: set[str] = set()  # by the newest whole snapshot
        self._storing: set[str] | None = None  # by the one that is being written
        self._noted: dict[str, Place] | None = None
        if trainer.is_global_zero:
            _Saving(trainer, trainer.strategy, "save_checkpoint", self.note_saving).install()
            _Removing(trainer, trainer.strategy, "remove_checkpoint", self.remove).install()

    def to_store(self) -> dict[str, Place]:
        return self._starred(self.current)

    def go_back_to(self, stored: dict[str, Place]) -> dict[str, str]:
        """Remove what was written after a snapshot that knew of these. Return the new paths of those that moved."""
        stored, noted = self._unstarred(stored), self._unstarred(self._series.read_notes())
        later = {path: place for path, place in noted.items() if path not in stored}
        now = {path: self._where(path, place) for path, place in (stored | later).items()}
        self.current = {now[path]: place for path, place in stored.items()}
        self._stored = set(self.current)
        for path in map(now.__getitem__, later):
            is_ours = _STARS not in path and (self._place_of(path) or _is_for_requeue(path) or self._is_log(path))
            if is_ours and path not in self.current:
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
        elif path not in self._kept:
            delete_checkpoint(self._trainer, path)
        self._note()

    def is_latest(self, path: str) -> bool:
        """Whether a `ckpt_path` is the run's own `last.ckpt`, or one that Lightning has taken by itself."""
        if any(is_a(each, "OnExceptionCheckpoint") and each.ckpt_path == path for each in self._trainer.callbacks):
            return True
        place = self._place_of(path) or self._place_of(os.path.realpath(path))
        return _is_for_requeue(path) or (place is not None and os.path.basename(path).startswith("last"))

    def _starred(self, places: dict[str, Place]) -> dict[str, Place]:
        return {without_passwords(path) if "://" in path else path: place for path, place in places.items()}

    def _unstarred(self, places: dict[str, Place]) -> dict[str, Place]:
        """Give stored URLs the passwords of this start's folders."""
        logs = [each.log_dir for each in _loggers(self._trainer, "TensorBoardLogger")]
        for folder in (*self._folders().values(), *logs, self._trainer.default_root_dir):
            places = {path.replace(without_passwords(folder), folder, 1): place for path, place in places.items()}
        return places

    def _is_log(self, path: str) -> bool:
        folder, name = os.path.split(url_to_fs(path)[1])
        is_here = any(url_to_fs(each.log_dir)[1] == folder for each in _loggers(self._trainer, "TensorBoardLogger"))
        return is_here and name.startswith("events.out.tfevents.")

    def _is_needed(self, path: str) -> bool:
        return path in self._stored or path in (self._storing or ())

    def _note(self) -> None:
        notes = {path: place for path, place in self.current.items() if path not in self._stored} | self._spent
        if notes != self._noted and self._trainer.is_global_zero:
            with rng_kept():
                self._series.write_notes(self._starred(notes))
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
        new, old = _ending(folder + place[1]), None if _STARS in path else _ending(path)
        return folder + place[1] if new is not None and old in (None, new) else path

    def _folders(self) -> dict[str, str]:
        return {key: os.path.join(each.dirpath, "") for key, each in _savers(self._trainer).items() if each.dirpath}


def _savers(trainer: Trainer) -> dict[str, Any]:
    return {key: each for key, each in callbacks_by_key(trainer).items() if is_a(each, "ModelCheckpoint")}


def best_checkpoints(trainer: Trainer) -> list[str]:
    return [each.best_model_path for each in _savers(trainer).values()]


def _is_for_requeue(path: str) -> bool:
    return os.path.basename(path).startswith(_FOR_REQUEUE)


def _ending(url: str) -> bytes | None:
    """The last bytes of a checkpoint, to compare it by, or None if there is none. A sharded one is a folder."""
    fs, path = url_to_fs(url)
    if not fs.exists(path):
        return None
    return fs.cat_file(path, start=-_DIRECTORY_BYTES) if fs.isfile(path) else url.encode()


@attrs.define(eq=False)
class _Saving(RunPatch):
    before_saving: Callable[[str], None]

    def __call__(self, checkpoint: object, filepath: Any, *args: object, **kwargs: object) -> None:
        self.before_saving(os.fspath(filepath))
        self.original(checkpoint, filepath, *args, **kwargs)


@attrs.define(eq=False)
class _Removing(RunPatch):
    remove: Callable[[str], None]

    def __call__(self, filepath: Any) -> None:
        self.remove(os.fspath(filepath))


def delete_checkpoint(trainer: Trainer, path: str) -> None:
    """Really delete one, whether or not the checkpoints are being watched."""
    type(trainer.strategy).remove_checkpoint(trainer.strategy, path)


def follow_moves(trainer: Trainer, moves: dict[str, str]) -> None:
    """Give the ModelCheckpoints the new paths of files whose folder has moved."""
    if not moves:
        return
    for saver in _savers(trainer).values():
        saver.best_k_models = {moves.get(path, path): score for path, score in saver.best_k_models.items()}
        for name in _PATHS:
            path = getattr(saver, name)
            setattr(saver, name, moves.get(path, path))


def follow_lower_top_k(trainer: Trainer) -> None:
    """Have each ModelCheckpoint forget its files beyond `save_top_k`, or it would never delete one again."""
    for saver in _savers(trainer).values():
        if 0 < saver.save_top_k <= len(saver.best_k_models):
            scores = saver.best_k_models
            best = sorted(scores, key=scores.get, reverse=saver.mode == "max")[: saver.save_top_k]
            saver.best_k_models = {path: scores[path] for path in best}
            saver.kth_best_model_path, saver.kth_value = best[-1], scores[best[-1]]


def read_logs(trainer: Trainer) -> list[str]:
    """The text of each CSVLogger's file, for a snapshot: a new start deletes the file before any callback runs."""
    texts = []
    for writer in _writers(trainer):
        writer.save()
        path = writer.metrics_file_path
        texts.append(writer._fs.cat_file(path).decode(errors="surrogateescape") if writer._fs.isfile(path) else "")
    return texts


def event_files(trainer: Trainer) -> dict[str, int]:
    """The file that each TensorBoardLogger is writing, with its size once all that was logged is in it."""
    sizes = {}
    for logger in _loggers(trainer, "TensorBoardLogger"):
        events = logger.experiment._get_file_writer().event_writer
        events.flush()
        url = getattr(events, "_ev_writer", events)._file_name  # tensorboardX has one more layer
        fs, path = url_to_fs(url)
        sizes[url if "://" in url else path] = fs.size(path) if fs.exists(path) else 0
    return sizes


def write_logs(trainer: Trainer, texts: list[str], events: dict[str, int]) -> None:
    """Put those texts back, and cut those files back. What this start has logged so far is in them already."""
    for logger, (url, size) in zip(_loggers(trainer, "TensorBoardLogger"), events.items(), strict=False):
        fs, path = url_to_fs(os.path.join(logger.log_dir, os.path.basename(url)))
        if not fs.isfile(path) or fs.size(path) <= size:
            continue
        if isinstance(fs, LocalFileSystem):
            os.truncate(path, size)
        else:
            fs.pipe_file(path, fs.cat_file(path, end=size))
    for writer, text in zip(_writers(trainer), texts, strict=False):
        writer.metrics = []
        writer.metrics_keys = next(csv.reader([text.partition("\n")[0]]), [])
        if text:
            writer._fs.pipe_file(writer.metrics_file_path, text.encode(errors="surrogateescape"))
        elif writer._fs.isfile(writer.metrics_file_path):
            writer._fs.rm_file(writer.metrics_file_path)


def _writers(trainer: Trainer) -> list[Any]:
    return [each.experiment for each in _loggers(trainer, "CSVLogger")]


def _loggers(trainer: Trainer, name: str) -> list[Any]:
    return [each for each in trainer.loggers if is_a(each, name) and trainer.is_global_zero]


def keep_logged_parameters(trainer: Trainer, events: Iterable[str]) -> AbstractContextManager[object]:
    """A context in which a restart leaves the record of the settings that the first start has made.

    The CLI would refuse to write its config again, MLflow refuses a second value for a parameter, and TensorBoard would
    show a second `hp_metric` in the folder that has the earlier `events` files.
    """
    patches = ExitStack()
    for saver in (each for each in trainer.callbacks if is_a(each, "SaveConfigCallback") and not each.overwrite):
        if (folder := trainer.log_dir) and _exists(folder, saver.config_filename):
            saver.already_saved = True
    for logger in _loggers(trainer, "TensorBoardLogger"):
        if any(_exists(logger.log_dir, name) for name in events):
            patches.enter_context(patched(logger, "_default_hp_metric", False))
    for logger in _loggers(trainer, "MLFlowLogger"):
        patches.enter_context(patched(logger, "log_hyperparams", _unless_logged(logger.log_hyperparams)))
    return patches


def _exists(folder: str, name: str) -> bool:
    fs, path = url_to_fs(os.path.join(folder, name))
    return fs.exists(path)


def _unless_logged(log: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(log)
    def log_unless_logged(*args: object, **kwargs: object) -> None:
        try:
            log(*args, **kwargs)
        except Exception as error:  # MLflow's own class may not be importable
            if "Changing param values is not allowed" not in str(error):
                raise
            warn("MLflow allows no second value for a parameter, so it goes on showing those of the first start.")

    return log_unless_logged
