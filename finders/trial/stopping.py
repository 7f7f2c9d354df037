"""What ends a search early: its time limit, and SIGTERM."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from snapshot.interface import HeldSignals, Trainer, module_for

if TYPE_CHECKING:
    from finders.trial.lockstep import Lockstep

ASKED = threading.Event()  # by SIGTERM to any rank


class OutOfTime(Exception):
    """Ends a search between two batches."""


@attrs.frozen
class Deadline:
    at: float = math.inf  # on the monotonic clock, which spawned ranks share

    @classmethod
    def after(cls, seconds: float | None) -> "Deadline":
        return cls() if seconds is None else cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def has_passed(self, ranks: "Lockstep") -> bool:
        """Whether the time is up on any rank. All must ask."""
        return self.at != math.inf and ranks.mean(float(not self.seconds_left)) > 0


def stop_for_sigterm(trainer: Trainer) -> SystemExit:
    return module_for(trainer, "utilities.exceptions").SIGTERMException()


@contextmanager
def sigterm_held(trainer: Trainer) -> Iterator[None]:
    """Have SIGTERM stop the search at its next batch, and pass it on once the run's own state is back."""
    signals = HeldSignals(on_arrival=ASKED.set)
    signals.hold([signal.SIGTERM])
    try:
        yield
    finally:
        signals.release()
        if ASKED.is_set():
            ASKED.clear()
            signal.raise_signal(signal.SIGTERM)
            raise stop_for_sigterm(trainer)
