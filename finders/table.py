"""One row for each finder, in the order in which they run: the best rate depends on the size.

The workers come last. Their number follows from timings, and changes the augmentations that a search would see.
"""

from typing import Any

from finders.batch_size.apply import SizeApplier
from finders.batch_size.find import find_size
from finders.batch_size.options import SizeOptions
from finders.batch_size.result import size_result_from
from finders.common.finder import Finder
from finders.comparison.apply import SettingsApplier
from finders.comparison.find import find_settings
from finders.comparison.options import CompareOptions
from finders.comparison.result import comparison_from
from finders.learning_rate.apply import RateApplier
from finders.learning_rate.find import find_rate
from finders.learning_rate.options import RateOptions
from finders.learning_rate.result import rate_result_from
from finders.num_workers.apply import WorkersApplier
from finders.num_workers.find import find_workers
from finders.num_workers.options import WorkerOptions
from finders.num_workers.result import workers_result_from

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
