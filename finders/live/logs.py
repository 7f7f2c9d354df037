"""A CSVLogger deletes its `metrics.csv` before any callback runs. So each snapshot carries the rows up to its step."""

import csv
from typing import Any

from snapshot.interface import Trainer, is_a


def read_logs(trainer: Trainer) -> list[str]:
    texts = []
    for writer in _writers(trainer):
        writer.save()
        path = writer.metrics_file_path
        texts.append(writer._fs.cat_file(path).decode(errors="surrogateescape") if writer._fs.isfile(path) else "")
    return texts


def write_logs(trainer: Trainer, texts: list[str]) -> None:
    """What this start has logged so far is among those rows already."""
    for writer, text in zip(_writers(trainer), texts, strict=False):
        writer.metrics = []
        writer.metrics_keys = next(csv.reader([text.partition("\n")[0]]), [])
        if text:
            writer._fs.pipe_file(writer.metrics_file_path, text.encode(errors="surrogateescape"))
        elif writer._fs.isfile(writer.metrics_file_path):
            writer._fs.rm_file(writer.metrics_file_path)


def _writers(trainer: Trainer) -> list[Any]:
    return [each.experiment for each in trainer.loggers if is_a(each, "CSVLogger") and trainer.is_global_zero]
