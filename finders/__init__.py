"""Find a batch size and a learning rate. The finders return evidence, apply nothing and leave no trace."""

from finders.batch.find import scale_batch_size
from finders.batch.loaders import with_batch_size
from finders.batch.result import BatchSizeResult
from finders.common.errors import SearchError
from finders.lr.find import lr_find
from finders.lr.result import LearningRateResult
from finders.trial.in_trial import in_trial

__all__ = [
    "BatchSizeResult",
    "LearningRateResult",
    "SearchError",
    "in_trial",
    "lr_find",
    "scale_batch_size",
    "with_batch_size",
]
