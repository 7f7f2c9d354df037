"""Lightning's insides, of either namespace. `contract.py` lists the private names relied on.

The trial machinery, the code that changes a live run and the facades import from here, and not from the files below.
"""

from snapshot.adapter.cursors import forget_workers
from snapshot.adapter.flags import environment_defaults, home_of, timer_of
from snapshot.adapter.hooks import RunPatch, before_every, before_next, before_signal_handlers, before_training
from snapshot.adapter.job import check_namespace, check_trainer, connect, job_of
from snapshot.adapter.loaders import (
    STAGES,
    Stage,
    loader_classes_kept,
    map_loaders,
    passed_loaders,
    set_epoch_length,
)
from snapshot.adapter.moments import START, between_hooks, call_order, hook_name_kept, last_hook_of, moment_of
from snapshot.adapter.names import module_for
from snapshot.adapter.patches import Local, do_nothing, patch, patched
from snapshot.adapter.position import can_rebatch, rebatch
from snapshot.adapter.progress import progress_kept
from snapshot.adapter.ranks import on_every_rank, requeue_signal, send_to_parent
from snapshot.adapter.settings import AS_CALLBACKS, FIXED, SETTINGS, Setting, checked_settings
from snapshot.adapter.sharding import abandon_step, can_recover_shards
from snapshot.adapter.strategies import family_of, require_strategy, rewrap, trainable_parameters, wrapper_of
