"""Find a batch size, a learning rate, the workers or any setting. The finders apply nothing, and leave no trace."""

from finders.batch.find import scale_batch_size
from finders.batch.result import BatchSizeResult
from finders.common.errors import SearchError
from finders.compare.find import compare, trial_runs
from finders.compare.result import Comparison
from finders.live.resizing import with_batch_size
from finders.lr.find import lr_find
from finders.lr.result import LearningRateResult
from finders.trial.in_trial import in_trial
from finders.workers.find import find_num_workers
from finders.workers.result import NumWorkersResult

__all__ = [
    "BatchSizeResult",
    "Comparison",
    "LearningRateResult",
    "NumWorkersResult",
    "SearchError",
    "compare",
    "find_num_workers",
    "in_trial",
    "lr_find",
    "scale_batch_size",
    "trial_runs",
    "with_batch_size",
]
