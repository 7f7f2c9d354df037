"""One file for each kind of state."""

from snapshot.trainer.kinds.callbacks import CallbackState
from snapshot.trainer.kinds.data import DataState
from snapshot.trainer.kinds.generators import RandomState
from snapshot.trainer.kinds.loggers import LoggerState
from snapshot.trainer.kinds.loops import LoopState
from snapshot.trainer.kinds.model import ModelState
from snapshot.trainer.kinds.optimizers import OptimizerState
from snapshot.trainer.kinds.state import State
from snapshot.trainer.kinds.trainer import TrainerState

# An object that several kinds can reach belongs to the first, and is named by its path from there.
KINDS: tuple[type[State], ...] = (
    RandomState,
    ModelState,
    OptimizerState,
    CallbackState,
    DataState,
    LoggerState,
    TrainerState,
    LoopState,
)
