"""Hold signals back, so that they are handled at a safe moment."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class HeldSignals:
    """Replaces the handlers of some signals, and notes the signals that arrive. Works only on the main thread."""

    def __init__(self, on_arrival: Callable[[], None] = lambda: None) -> None:
        self.received: set[int] = set()
        self._on_arrival = on_arrival
        self._process = os.getpid()
        self._handlers: dict[int, Any] = {}

    def hold(self, numbers: Iterable[int]) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            if number not in self._handlers and signal.getsignal(number) is not None:
                self._handlers[number] = signal.signal(number, self._receive)

    def release(self) -> None:
        """Put the original handlers back, except where other code has installed its own since."""
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)
        self._handlers = {}

    def pass_on(self, number: int) -> None:
        """Do what the signal would have done, and go on holding it."""
        handler = self._handlers.get(number)
        if callable(handler):
            handler(number, None)
        elif handler == signal.SIG_DFL:
            signal.signal(number, handler)
            signal.raise_signal(number)

    def _receive(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a forked child
            self.pass_on(number)
        elif self._handlers.get(number) != signal.SIG_IGN:
            self.received.add(number)
            self._on_arrival()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C and SIGTERM until the block ends. Half a restore is worse than none."""
    signals = HeldSignals()
    signals.hold([signal.SIGINT, signal.SIGTERM])
    try:
        yield
    finally:
        signals.release()
        for number in sorted(signals.received):
            signal.raise_signal(number)
