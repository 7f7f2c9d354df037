"""Stored snapshots, pickles and configs name a class by its module. So these former modules still answer."""

import sys
import types

from facades.pytorch_lightning import BatchSizeFinder, Finetuning, LearningRateFinder, OutOfMemoryRecovery, Trainer
from finders.during_fit.searching import Record
from finders.live.freezing import Freezing, Thaw

_MOVED = {
    "agenda": (Record,),
    "callbacks.searching": (Record,),
    "classes": (BatchSizeFinder, Finetuning, LearningRateFinder, OutOfMemoryRecovery, Trainer),
    "freezing": (Freezing, Thaw),
}

for _name, _classes in _MOVED.items():
    _module = sys.modules[f"facades.{_name}"] = types.ModuleType(f"facades.{_name}")
    vars(_module).update({cls.__name__: cls for cls in _classes})
    _package, _, _last = _module.__name__.rpartition(".")
    setattr(sys.modules[_package], _last, _module)
