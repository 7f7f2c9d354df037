"""Keep a run's checkpoints and logs in step with its snapshots.

A checkpoint that a snapshot knows of is not deleted until a newer snapshot is whole. One that is written after the
newest snapshot is noted beside the snapshots first, so that a restart can remove it, and nothing else. The
file that each start opens for TensorBoard is noted in the same way. A note has no password, so a file with one in its
URL is found again by its `Place`.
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

from snapshot.errors import StorageError, without_passwords
from snapshot.interface import Ranks, RunPatch, Series, Trainer, Transient, is_a, patched, rng_kept, warn
from snapshot.restart.baseline import callbacks_by_key

Place = list[str]  # who writes a file, and the rest of its path after that one's prefix. It outlasts a move
_FOR_REQUEUE = "hpc_ckpt_"  # on SLURM, Lightning would load such a file in every later `fit` and `test`
_DIRECTORY_BYTES = 1 << 16  # at the end of a checkpoint, where the zip format keeps the checksums of its parts
_STARS = ":***@"  # in a stored URL, for its password
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")


class RunFiles(Transient):
    """Tracks which files the callbacks and the snapshots need. Only the first rank touches them."""

    def __init__(self, trainer: Trainer, series: Series, kept: Collection[str]) -> None:
        """Those that are `kept` are never deleted."""
        self._trainer, self._series, self._kept = trainer, series, kept
        self._current: dict[str, Place] = {}  # by path: those that the callbacks count on
        self._spent: dict[str, Place] = {}  # those that they are done with
        self._stored: set[str] = set()  # by the newest whole snapshot
        self._storing: set[str] | None = None  # by the one that is being written
        self._noted: dict[str, Place] | None = None
        if trainer.is_global_zero:
            _Saving(trainer, trainer.strategy, "save_checkpoint", self._note_saving).install()
            _Removing(trainer, trainer.strategy, "remove_checkpoint", self._remove).install()

    def notes(self) -> dict[str, Any]:
        """What a snapshot holds of the files."""
        events = {os.path.basename(url): size for url, size in event_files(self._trainer).items()}
        return {"checkpoints": _starred(self._current), "logs": _read_tables(self._trainer), "events": events}

    def go_back_to(self, notes: dict[str, Any], ranks: Ranks, *, trains: bool) -> None:
        """Bring the files back to a snapshot with these notes, or with none to the beginning. All ranks must call it.

        A start that `trains` also takes over TensorBoard's files.
        """
        trainer, moves = self._trainer, {}
        with rng_kept(), ranks.together(StorageError):
            if trainer.is_global_zero:
                _write_tables(trainer, notes.get("logs", []))
                moves = self._remove_all_since(notes.get("checkpoints", {}))
            if trains:
                _cut_event_files(trainer, notes.get("events", {}))
                for path in event_files(trainer):
                    self._note_saving(path)
        _follow_moves(trainer, ranks.gather(moves)[0])

    def begin_snapshot(self) -> None:
        self._storing = set(self._current)

    def abandon_snapshot(self) -> None:
        self._storing = None

    def end_snapshot(self) -> None:
        """Once a snapshot is whole, delete the files that only the last one needed. A second call does nothing."""
        if self._storing is not None:
            self._stored, self._storing = self._storing, None
            self._sweep()

    def is_latest(self, path: str) -> bool:
        """Whether a `ckpt_path` is the run's own `last.ckpt`, or one that Lightning has taken by itself."""
        if any(is_a(each, "OnExceptionCheckpoint") and each.ckpt_path == path for each in self._trainer.callbacks):
            return True
        place = self._place_of(path) or self._place_of(os.path.realpath(path))
        return _is_for_requeue(path) or (bool(place) and os.path.basename(path).startswith("last"))

    def _remove_all_since(self, stored: dict[str, Place]) -> dict[str, str]:
        """Remove what was written after a snapshot that knew of these. Return their paths now, by those in it."""
        now = {path: self._where(path, place) for path, place in stored.items()}
        self._current = {now[path]: place for path, place in stored.items()}
        self._stored = set(self._current)
        noted = [self._where(path, place) for path, place in self._series.read_notes().items()]
        self._spent |= {path: place for path in noted if path not in self._stored and (place := self._place_of(path))}
        self._sweep()
        return now

    def _note_saving(self, path: str) -> None:
        if _is_for_requeue(path):
            self._spent[path] = self._place_of(path)
        elif place := self._place_of(path):
            self._current[path] = place
            self._spent.pop(path, None)
        self._note()

    def _remove(self, path: str) -> None:
        place = self._current.pop(path, [])
        if path not in self._kept:
            self._spent[path] = place
        self._sweep()

    def _sweep(self) -> None:
        """Delete the spent files that no snapshot needs."""
        strategy = self._trainer.strategy
        for path in self._spent.keys() - self._stored - (self._storing or set()):
            type(strategy).remove_checkpoint(strategy, path)  # the instance's method is `_remove`
            del self._spent[path]
        self._note()

    def _note(self) -> None:
        notes = {path: place for path, place in self._current.items() if path not in self._stored} | self._spent
        if notes != self._noted and self._trainer.is_global_zero:
            with rng_kept():
                self._series.write_notes(_starred(notes))
            self._noted = notes

    def _prefixes(self) -> dict[str, str]:
        """How the paths of the run's files begin at this start, by who writes them."""
        prefixes = {key: os.path.join(each.dirpath, "") for key, each in _savers(self._trainer).items() if each.dirpath}
        for number, logger in enumerate(_loggers(self._trainer, "TensorBoardLogger")):
            prefixes[f"TensorBoardLogger {number}"] = os.path.join(_absolute(logger.log_dir), "events.out.tfevents.")
        return prefixes | {"Trainer": os.path.join(self._trainer.default_root_dir, _FOR_REQUEUE)}

    def _place_of(self, path: str) -> Place:
        """Empty for a file that is not the run's."""
        for key, prefix in self._prefixes().items():
            if path.startswith(prefix):
                return [key, path.removeprefix(prefix)]
        return []

    def _where(self, path: str, place: Place) -> str:
        """A noted file's path now. A namesake in a new folder counts only if it is a copy, or the first has gone."""
        if not place or (prefix := self._prefixes().get(place[0])) is None:
            return path
        here = prefix + place[1]
        if path in (here, without_passwords(here)):
            return here
        new, old = _ending(here), None if _STARS in path else _ending(path)
        return here if new is not None and old in (None, new) else path


def _starred(places: dict[str, Place]) -> dict[str, Place]:
    return {without_passwords(path) if "://" in path else path: place for path, place in places.items()}


def _absolute(url: str) -> str:
    return url if "://" in url else os.path.abspath(url)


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


def _follow_moves(trainer: Trainer, moves: dict[str, str]) -> None:
    """Give the ModelCheckpoints the new paths of files whose folder has moved."""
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


def _read_tables(trainer: Trainer) -> list[str]:
    """The text of each CSVLogger's file, for a snapshot: a new start deletes the file before any callback runs."""
    texts = []
    for writer in (each.experiment for each in _loggers(trainer, "CSVLogger")):
        writer.save()
        path = writer.metrics_file_path
        texts.append(writer._fs.cat_file(path).decode(errors="surrogateescape") if writer._fs.isfile(path) else "")
    return texts


def _write_tables(trainer: Trainer, texts: list[str]) -> None:
    """Put those texts back. What this start has logged so far is in them already."""
    for logger, text in zip(_loggers(trainer, "CSVLogger"), texts, strict=False):
        writer = logger.experiment
        writer.metrics = []
        writer.metrics_keys = next(csv.reader([text.partition("\n")[0]]), [])
        if text:
            writer._fs.pipe_file(writer.metrics_file_path, text.encode(errors="surrogateescape"))
        elif writer._fs.isfile(writer.metrics_file_path):
            writer._fs.rm_file(writer.metrics_file_path)


def event_files(trainer: Trainer) -> dict[str, int]:
    """The file that each TensorBoardLogger is writing, with its size once all that was logged is in it."""
    sizes = {}
    for logger in _loggers(trainer, "TensorBoardLogger"):
        events = logger.experiment._get_file_writer().event_writer
        events.flush()
        url = getattr(events, "_ev_writer", events)._file_name  # tensorboardX has one more layer
        fs, path = url_to_fs(url)
        sizes[_absolute(url)] = fs.size(path) if fs.exists(path) else 0
    return sizes


def _cut_event_files(trainer: Trainer, sizes: dict[str, int]) -> None:
    for logger, (name, size) in zip(_loggers(trainer, "TensorBoardLogger"), sizes.items(), strict=False):
        fs, path = url_to_fs(os.path.join(logger.log_dir, name))
        if not fs.isfile(path) or fs.size(path) <= size:
            continue
        if isinstance(fs, LocalFileSystem):
            os.truncate(path, size)
        else:
            fs.pipe_file(path, fs.cat_file(path, end=size))


def remove_repeated_events(urls: Iterable[str], earlier: Collection[str]) -> None:
    """Remove this start's files that lie beside those of an `earlier` one, which has logged the same.

    At a step that goes back, as that of a `validate` before the fit does, TensorBoard drops the curve that it has.
    """
    for folder, name in map(os.path.split, urls):
        if _exists(folder, name) and any(_exists(folder, each) for each in earlier):
            fs, path = url_to_fs(os.path.join(folder, name))
            fs.rm_file(path)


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
