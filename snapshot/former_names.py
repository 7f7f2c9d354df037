"""Snapshots and pickles name a class by its module. This is the one table of the modules that classes have left."""

import functools
import importlib
import sys
import types
from typing import Any

# By a module of today: the names of its stored classes, and the modules by which earlier releases stored them.
_MOVES = {
    "facades.callbacks.searching": ("Record", "facades.agenda finders.during_fit.searching"),
    "facades.pytorch_lightning": (
        "BatchSizeFinder Finetuning LearningRateFinder OutOfMemoryRecovery Trainer",
        "facades.classes",
    ),
    "finders.batch_size.find": ("SizeOptions", "finders.batch.options"),
    "finders.batch_size.result": ("BatchSizeResult", "finders.batch.result"),
    "finders.batch_size.search": ("SizeTrial", "finders.batch.search"),
    "finders.comparison": ("Comparison", "finders.compare.result"),
    "finders.learning_rate.sweep": ("Sweep", "finders.lr.evidence"),
    "finders.learning_rate.trials": ("RateTrial", "finders.lr.evidence"),
    "finders.learning_rate.find": ("RateOptions", "finders.lr.find finders.lr.options"),
    "finders.learning_rate.result": ("LearningRateResult", "finders.lr.find finders.lr.result"),
    "finders.num_workers.find": ("NumWorkersResult", "finders.workers.result"),
    "finders.num_workers.search": ("WorkerTrial", "finders.workers.search"),
    "finders.results": ("QualityTrial RunTrial", "finders.batch.miniatures finders.common.curves finders.trial.player"),
    "snapshot.live.freezing": ("Freezing Thaw", "facades.freezing finders.live.freezing"),
    "snapshot.live.optimizers": ("Built Drift", "finders.live.optimizers finders.lr.built"),
    "snapshot.recovery.divergence": ("Diverged Rewind", "finders.live.divergence"),
    "snapshot.recovery.health": ("History Peaks", "finders.live.spikes"),
    "snapshot.recovery.updates": ("Course", "finders.live.divergence snapshot.recovery.divergence"),
}
_HOMES = {
    (former, name): home
    for home, (names, formers) in _MOVES.items()
    for name in names.split()
    for former in formers.split()
}


def home_of(module: str, name: str) -> str:
    """The module that holds a stored class today."""
    return _HOMES.get((module, name), module)


def let_pickle_find_them(package: str, *still_there: str) -> None:
    """Have a package's former modules answer. `pickle` takes no table: it imports the module that was stored."""
    formers = {former for former, _ in _HOMES if former.startswith(f"{package}.")}
    for module in formers | {former.rpartition(".")[0] for former in formers}.difference([package], still_there):
        stand_in = sys.modules[module] = types.ModuleType(module)
        vars(stand_in)["__getattr__"] = functools.partial(_moved_class, module)


def _moved_class(module: str, name: str) -> Any:
    if (module, name) not in _HOMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(home_of(module, name)), name)
