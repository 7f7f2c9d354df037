"""The files that a run writes: its checkpoints, what ModelCheckpoint remembers of them, and its logs."""

import csv
import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import attrs
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from snapshot.interface import RunPatch, Trainer, is_a, patched, warn

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path", "_last_checkpoint_saved")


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


def watch_checkpoints(trainer: Trainer, before_saving: Callable[[str], None], remove: Callable[[str], None]) -> None:
    """Until the run ends, report each checkpoint before it is written, and leave its removal to `remove`."""
    _Saving(trainer, trainer.strategy, "save_checkpoint", before_saving).install()
    _Removing(trainer, trainer.strategy, "remove_checkpoint", remove).install()


def delete_checkpoint(trainer: Trainer, path: str) -> None:
    """Really delete one, whether or not the checkpoints are being watched."""
    type(trainer.strategy).remove_checkpoint(trainer.strategy, path)


def follow_moves(trainer: Trainer, moves: dict[str, str]) -> None:
    """Give the ModelCheckpoints the new paths of files whose folder has moved."""
    if not moves:
        return
    for saver in _savers(trainer):
        saver.best_k_models = {moves.get(path, path): score for path, score in saver.best_k_models.items()}
        for name in _PATHS:
            path = getattr(saver, name)
            setattr(saver, name, moves.get(path, path))


def follow_lower_top_k(trainer: Trainer) -> None:
    """Have each ModelCheckpoint forget its files beyond `save_top_k`, or it would never delete one again."""
    for saver in _savers(trainer):
        if 0 < saver.save_top_k <= len(saver.best_k_models):
            scores = saver.best_k_models
            best = sorted(scores, key=scores.get, reverse=saver.mode == "max")[: saver.save_top_k]
            saver.best_k_models = {path: scores[path] for path in best}
            saver.kth_best_model_path, saver.kth_value = best[-1], scores[best[-1]]


def _savers(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint")]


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


def is_event_file(trainer: Trainer, url: str) -> bool:
    folder, name = os.path.split(url_to_fs(url)[1])
    is_here = any(url_to_fs(each.log_dir)[1] == folder for each in _loggers(trainer, "TensorBoardLogger"))
    return is_here and name.startswith("events.out.tfevents.")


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


def keep_logged_parameters(trainer: Trainer) -> AbstractContextManager[object]:
    """A context in which an MLflow run keeps the hyperparameters that it has. It refuses a second value for one."""
    patches = ExitStack()
    for logger in _loggers(trainer, "MLFlowLogger"):
        patches.enter_context(patched(logger, "log_hyperparams", _unless_logged(logger.log_hyperparams)))
    return patches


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
