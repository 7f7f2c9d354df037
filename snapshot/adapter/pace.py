"""Have a scheduler take more or fewer of its own steps for each step of the optimizer.

The pace is a plain attribute, so checkpoints and snapshots hold it. The class that heeds it is not stored: after a
load, `heed_pace` puts that back.
"""

import functools
import math
from typing import Any

PACE, _OWED = "_snaptune_pace", "_snaptune_steps_owed"


def pace_of(scheduler: object) -> float:
    return getattr(scheduler, PACE, 1.0)


def set_pace(scheduler: Any, pace: float) -> None:
    if pace != pace_of(scheduler):
        setattr(scheduler, PACE, pace)
        heed_pace(scheduler)


def heed_pace(scheduler: Any) -> None:
    if hasattr(scheduler, PACE) and not hasattr(scheduler, "unpaced_class"):
        scheduler.__class__ = _paced(scheduler.__class__)


@functools.cache
def _paced(cls: Any) -> type:
    """A subclass under the same name, by which Lightning's monitor and stored snapshots know the scheduler."""

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        owed = getattr(self, _OWED, 0.0) + pace_of(self)
        due = math.floor(owed + 1e-9)  # three thirds are a whole step
        setattr(self, _OWED, owed - due)
        for _ in range(due):
            cls.step(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (cls,), vars(self)

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), {"step": step, "__reduce_ex__": reduce, "unpaced_class": cls, **names})
