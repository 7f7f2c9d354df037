"""Find a batch size, a learning rate and a number of workers. The finders apply nothing, and leave no trace."""

from finders.batch.find import scale_batch_size
from finders.batch.loaders import with_batch_size
from finders.batch.result import BatchSizeResult
from finders.common.errors import SearchError
from finders.lr.find import lr_find
from finders.lr.result import LearningRateResult
from finders.trial.in_trial import in_trial
from finders.workers.find import find_num_workers
from finders.workers.result import NumWorkersResult

__all__ = [
    "BatchSizeResult",
    "LearningRateResult",
    "NumWorkersResult",
    "SearchError",
    "find_num_workers",
    "in_trial",
    "lr_find",
    "scale_batch_size",
    "with_batch_size",
]
