"""Lightning, of either namespace, as the rest of snaptune sees it. `contract.py` lists the private names relied on.

`finders` and `facades` import from here, and not from the files below.
"""

from snapshot.adapter.annotations import (
    AnyDataModule,
    AnyModule,
    AnyTrainer,
    LightningDataModule,
    LightningModule,
    Loader,
    Loaders,
    Trainer,
)
from snapshot.adapter.cursors import forget_workers, regroup
from snapshot.adapter.flags import environment_defaults, home_of, timer_of
from snapshot.adapter.hooks import RunPatch, before_every, before_next, before_signal_handlers, before_training
from snapshot.adapter.interpreter import names_in
from snapshot.adapter.job import Job, check_namespace, check_trainer, connect, job_of
from snapshot.adapter.loaders import (
    STAGES,
    Stage,
    batch_size_of,
    combined_like,
    has_batches_left,
    holds_loaders,
    is_ready_made,
    length_of,
    loader_classes_kept,
    passed_loaders,
    plain_loaders_in,
    set_epoch_length,
)
from snapshot.adapter.moments import START, Moment, between_hooks, call_order, hook_name_kept, moment_of
from snapshot.adapter.names import is_a, module_for, namespace_of
from snapshot.adapter.patches import Local, do_nothing, patch, patched
from snapshot.adapter.position import live_iterators
from snapshot.adapter.progress import progress_kept
from snapshot.adapter.ranks import Ranks, on_every_rank, requeue_signal, send_to_parent, spawns
from snapshot.adapter.settings import AS_CALLBACKS, FIXED, SETTINGS, Setting, checked_settings
from snapshot.adapter.sharding import abandon_step, can_recover_shards
from snapshot.adapter.strategies import (
    data_ranks,
    family_of,
    require_strategy,
    rewrap,
    trainable_parameters,
    wrapper_of,
)
from snapshot.adapter.usage import did_you_mean, is_whole
