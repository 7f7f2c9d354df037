"""The one door to the core for the layers above it, beside the public names. It is no promise to users."""

from snapshot.adapter.classes import (
    LIGHTNING_RULES,
    AnyDataModule,
    AnyModule,
    AnyTrainer,
    LightningDataModule,
    LightningModule,
    Loader,
    Loaders,
    Trainer,
    hyperparameters_of,
    is_a,
    module_for,
    namespace_of,
)
from snapshot.adapter.distributed import (
    Ranks,
    abandon_step,
    broadcasts_buffers,
    data_ranks,
    family_of,
    on_every_rank,
    requeue_signal,
    require_strategy,
    rewrap,
    send_to_parent,
    spawns,
    trainable_parameters,
)
from snapshot.adapter.hooks import START, HookPosition, between_hooks, call_order, hook_name_kept, hook_position
from snapshot.adapter.interpreter import calling_hook, held_where_raised
from snapshot.adapter.iterators import forget_workers
from snapshot.adapter.job import (
    Job,
    check_namespace,
    check_trainer,
    global_rngs,
    job_of,
    rng_kept,
    warn_of_rnn_dropout,
)
from snapshot.adapter.loaders import (
    Stage,
    batch_size_of,
    has_batches_left,
    is_ready_made,
    length_of,
    loader_classes_kept,
    map_loaders,
    passed_loaders,
    plain_loaders_in,
)
from snapshot.adapter.loops import can_rebatch, has_workers_running, progress_kept, rebatch
from snapshot.adapter.patches import (
    Local,
    NextFitsOptimizers,
    RunPatch,
    before_every,
    before_next,
    before_signal_handlers,
    before_training,
    do_nothing,
    patch,
    patched,
)
from snapshot.adapter.settings import SETTINGS, Assignable, environment_defaults, timer_of
from snapshot.adapter.usage import did_you_mean, is_whole, one_of, whole
from snapshot.errors import add_note, listing, warn
from snapshot.objects.rng import TorchGenerator, host_rngs
from snapshot.objects.shapes import Transient, Unwalked
from snapshot.objects.undo import UndoLog
from snapshot.resume.last_fit import continue_last_fit, watching_for_stop
from snapshot.resume.next_fit import continue_from, has_pending_resume
from snapshot.resume.replay import call_off_replay, is_replaying, position_to_capture
from snapshot.signals import HeldSignals, uninterrupted
from snapshot.storage import Url
from snapshot.trainer.savepoint import Savepoint, look_at, remember, undone
from snapshot.trainer.series import Series, Writer
from snapshot.trainer.state import stored_callbacks
