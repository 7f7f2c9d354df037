"""Lightning's insides, of either namespace. `contract.py` lists the private names relied on.

The trial machinery, the code that changes a live run and the Trainer's settings import from here, not from the files.
"""

from snapshot.adapter.assignable import Assignable
from snapshot.adapter.cursors import forget_workers
from snapshot.adapter.flags import environment_defaults, timer_of
from snapshot.adapter.hooks import NextFitsOptimizers, RunPatch, before_next, before_signal_handlers
from snapshot.adapter.interpreter import calling_hook, held_where_raised
from snapshot.adapter.job import job_of
from snapshot.adapter.loaders import Stage, loader_classes_kept, map_loaders, passed_loaders
from snapshot.adapter.moments import START, call_order, hook_name_kept, moment_of
from snapshot.adapter.names import module_for
from snapshot.adapter.patches import Local, do_nothing, patch, patched
from snapshot.adapter.position import can_rebatch, rebatch
from snapshot.adapter.progress import progress_kept
from snapshot.adapter.ranks import on_every_rank, requeue_signal
from snapshot.adapter.settings import SETTINGS
from snapshot.adapter.sharding import abandon_step
from snapshot.adapter.strategies import family_of, rewrap, trainable_parameters
