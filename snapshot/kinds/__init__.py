"""One file for each kind of state."""

from snapshot.kinds.callbacks import CallbackState
from snapshot.kinds.data import DataState
from snapshot.kinds.generators import RandomState
from snapshot.kinds.loggers import LoggerState
from snapshot.kinds.loops import LoopState
from snapshot.kinds.model import ModelState
from snapshot.kinds.optimizers import OptimizerState
from snapshot.kinds.state import State
from snapshot.kinds.trainer import TrainerState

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
