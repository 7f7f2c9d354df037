"""Find a batch size, a learning rate, the workers or any setting. The finders apply nothing, and leave no trace."""

from finders.batch_size.find import scale_batch_size
from finders.batch_size.result import BatchSizeResult
from finders.comparison.find import compare
from finders.comparison.result import Comparison
from finders.comparison.trial_runs import trial_runs
from finders.errors import SearchError
from finders.learning_rate.find import lr_find
from finders.learning_rate.result import LearningRateResult
from finders.num_workers.find import find_num_workers
from finders.num_workers.result import NumWorkersResult
from snapshot.former_names import let_pickle_find_them
from snapshot.live.in_trial import in_trial
from snapshot.live.resizing import with_batch_size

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

let_pickle_find_them(__name__, "finders.trial")
