"""Three ways to run the finders and apply their answers: `tune()`, a `Tuner`, and callbacks."""

import importlib
from typing import Any

from facades.pytorch_lightning import (
    AutoResume,
    BatchSizeFinder,
    DivergenceRecovery,
    Finetuning,
    LearningRateFinder,
    OutOfMemoryRecovery,
    Trainer,
)
from facades.tuner import Tuner, tune
from snapshot.former_names import let_pickle_find_them

__all__ = [
    "AutoResume",
    "BatchSizeFinder",
    "DivergenceRecovery",
    "Finetuning",
    "LearningRateFinder",
    "OutOfMemoryRecovery",
    "Trainer",
    "Tuner",
    "TunerCLI",
    "tune",
]

let_pickle_find_them(__name__)


def __getattr__(name: str) -> Any:
    """The CLI and the other namespace are slow to import, and may not be installed."""
    if name == "TunerCLI":
        return importlib.import_module("facades.cli").cli_for(Trainer, __name__)
    if name == "lightning":
        return importlib.import_module("facades.lightning")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
