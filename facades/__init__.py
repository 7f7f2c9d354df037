"""Three doors to the same two finders: `tune()`, a `Tuner`, and callbacks."""

import importlib
from typing import Any

from facades.classes import BatchSizeFinder, Finetuning, LearningRateFinder, OutOfMemoryRecovery, Trainer
from facades.tuner import Tuner, tune

__all__ = [
    "BatchSizeFinder",
    "Finetuning",
    "LearningRateFinder",
    "OutOfMemoryRecovery",
    "Trainer",
    "Tuner",
    "TunerCLI",
    "tune",
]


def __getattr__(name: str) -> Any:
    """The CLI and the other namespace are slow to import, and may not be installed."""
    if name == "TunerCLI":
        return importlib.import_module("facades.cli").cli_for(Trainer, __name__)
    if name == "lightning":
        return importlib.import_module("facades.lightning")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
