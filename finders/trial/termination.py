"""A search gives way to SIGTERM: it stops at the next batch, restores, cleans up, and then passes the signal on."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from snapshot.adapter import module_for
from snapshot.interface import HeldSignals, Trainer

ASKED = threading.Event()  # by SIGTERM to any rank


def stop_for_sigterm(trainer: Trainer) -> SystemExit:
    return module_for(trainer, "utilities.exceptions").SIGTERMException()


@contextmanager
def sigterm_held(trainer: Trainer) -> Iterator[None]:
    """The handler that was there sees the run's own state, and may save it."""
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
