"""What any part of `finders` and `facades` may use of the core, beside the public names. It is no promise to users."""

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
from snapshot.adapter.generators import generators_kept, global_generators, warn_of_rnn_dropout
from snapshot.adapter.hooks import before_every, before_training
from snapshot.adapter.job import Job, check_namespace, check_trainer
from snapshot.adapter.loaders import batch_size_of, has_batches_left, is_ready_made, length_of, plain_loaders_in
from snapshot.adapter.moments import Moment, between_hooks
from snapshot.adapter.names import hyperparameters_of, is_a, namespace_of
from snapshot.adapter.ranks import Ranks, send_to_parent, spawns
from snapshot.adapter.rules import LIGHTNING_RULES
from snapshot.adapter.strategies import data_ranks, require_strategy
from snapshot.adapter.usage import did_you_mean, is_whole, one_of, whole
from snapshot.errors import listing, warn
from snapshot.objects.generators import TorchGenerator, host_generators
from snapshot.objects.shapes import Transient, Unwalked
from snapshot.objects.undo import UndoLog
from snapshot.resume.from_setup import continue_from
from snapshot.resume.last_fit import continue_last_fit, watching_for_stop
from snapshot.resume.next_fit import has_pending_resume
from snapshot.resume.replay import is_replaying
from snapshot.resume.stored_moment import moment_to_capture
from snapshot.signals import HeldSignals, uninterrupted
from snapshot.storage.folder import Url
from snapshot.trainer.kinds.callbacks import stored_callbacks
from snapshot.trainer.savepoint import Savepoint
from snapshot.trainer.series import Series
from snapshot.trainer.undo import look_at, remember, undone
from snapshot.trainer.writer import Writer
