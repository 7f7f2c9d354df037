"""One row for each finder, in the order in which they run: the best rate depends on the size.

The workers come last. Their number follows from timings, and changes the augmentations that a search would see.
"""

from typing import Any

from finders.batch.apply import apply_size, recall_size, size_targets, write_size
from finders.batch.find import find_size
from finders.batch.modes import MODES
from finders.batch.options import SizeOptions
from finders.batch.result import size_result_from
from finders.common.finder import Finder
from finders.compare.apply import apply_settings, settings_targets, write_settings
from finders.compare.find import find_settings
from finders.compare.options import CompareOptions
from finders.compare.result import comparison_from
from finders.lr.apply import apply_rate, prepare_rate, rate_targets, recall_rate, write_rate
from finders.lr.find import find_rate
from finders.lr.options import RateOptions
from finders.lr.result import rate_result_from
from finders.workers.apply import apply_workers, workers_targets, write_workers
from finders.workers.find import find_workers
from finders.workers.options import WorkerOptions
from finders.workers.result import workers_result_from

_ROWS: tuple[Finder[Any, Any], ...] = (
    Finder(
        name="scale_batch_size",
        title="batch size",
        lightning_title="batch size scaler",
        options=SizeOptions,
        find=find_size,
        from_dict=size_result_from,
        targets=size_targets,
        write=write_size,
        apply=apply_size,
        recall=recall_size,
        flag="auto_scale_batch_size",
        from_flag=lambda text: {"mode" if text in MODES else "batch_arg_name": text},
        by_default={"mode": "efficient"},
    ),
    Finder(
        name="lr_find",
        title="learning rate",
        lightning_title="learning rate finder",
        options=RateOptions,
        find=find_rate,
        from_dict=rate_result_from,
        targets=rate_targets,
        write=write_rate,
        apply=apply_rate,
        recall=recall_rate,
        prepare=prepare_rate,
        flag="auto_lr_find",
        from_flag=lambda text: {"attr_name": text},
        by_default={},
        needs_training=True,
        takes_update_attr=True,
        is_in_checkpoints=True,
    ),
    Finder(
        name="compare",
        title="comparison of settings",
        lightning_title="comparison of settings",
        options=CompareOptions,
        find=find_settings,
        from_dict=comparison_from,
        targets=settings_targets,
        write=write_settings,
        apply=apply_settings,
        needs_training=True,
        is_in_checkpoints=True,
    ),
    Finder(
        name="num_workers",
        title="number of workers",
        lightning_title="search for the number of workers",
        options=WorkerOptions,
        find=find_workers,
        from_dict=workers_result_from,
        targets=workers_targets,
        write=write_workers,
        apply=apply_workers,
        needs_training=True,
    ),
)
FINDERS = {finder.name: finder for finder in _ROWS}
