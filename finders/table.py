"""One row for each finder, in the order in which they run: the best rate depends on the size.

The workers come last. Their number follows from timings, and changes the augmentations that a search would see.
"""

from typing import Any

from finders.batch.apply import SizeApplier
from finders.batch.find import find_size
from finders.batch.options import SizeOptions
from finders.batch.result import size_result_from
from finders.common.finder import Finder
from finders.compare.apply import SettingsApplier
from finders.compare.find import find_settings
from finders.compare.options import CompareOptions
from finders.compare.result import comparison_from
from finders.lr.apply import RateApplier
from finders.lr.find import find_rate
from finders.lr.options import RateOptions
from finders.lr.result import rate_result_from
from finders.workers.apply import WorkersApplier
from finders.workers.find import find_workers
from finders.workers.options import WorkerOptions
from finders.workers.result import workers_result_from

_ROWS: tuple[Finder[Any, Any], ...] = (
    Finder(
        "scale_batch_size",
        "batch size",
        SizeOptions,
        find_size,
        size_result_from,
        SizeApplier(),
        needs_training=False,
        returns_number=True,
    ),
    Finder("lr_find", "learning rate", RateOptions, find_rate, rate_result_from, RateApplier()),
    Finder("compare", "comparison of settings", CompareOptions, find_settings, comparison_from, SettingsApplier()),
    Finder(
        "num_workers",
        "number of workers",
        WorkerOptions,
        find_workers,
        workers_result_from,
        WorkersApplier(),
        returns_number=True,
    ),
)
FINDERS = {finder.name: finder for finder in _ROWS}
