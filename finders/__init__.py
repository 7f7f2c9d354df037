"""Find a batch size, a learning rate, the workers or any setting. The finders apply nothing, and leave no trace."""

from finders.batch_size.find import scale_batch_size
from finders.batch_size.result import BatchSizeResult
from finders.candidates import trial_runs
from finders.comparison import Comparison, compare
from finders.learning_rate.find import lr_find
from finders.learning_rate.result import LearningRateResult
from finders.num_workers.find import NumWorkersResult, find_num_workers
from finders.results import SearchError
from snapshot.former_names import let_pickle_find_them
from snapshot.live.loaders import with_batch_size
from snapshot.live.side_effects import in_trial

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
