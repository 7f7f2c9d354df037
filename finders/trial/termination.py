"""A search gives way to SIGTERM: it stops at the next batch, restores, cleans up, and then passes the signal on."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from snapshot.adapter import Trainer, module_for

ASKED = threading.Event()


def stop_for_sigterm(trainer: Trainer) -> SystemExit:
    return module_for(trainer, "utilities.exceptions").SIGTERMException()


@contextmanager
def sigterm_held(trainer: Trainer) -> Iterator[None]:
    """The handler that was there sees the run's own state, and may save it."""
    handler, process = signal.getsignal(signal.SIGTERM), os.getpid()
    if threading.current_thread() is not threading.main_thread() or handler in (signal.SIG_IGN, None):
        yield
        return

    def pass_on() -> None:
        signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: ASKED.set() if os.getpid() == process else pass_on())  # a trial may fork
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if ASKED.is_set():
            ASKED.clear()
            pass_on()
            raise stop_for_sigterm(trainer)
