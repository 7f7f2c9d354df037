"""Hold the signals that announce the end of a job, until the run is at a point where it can be stored."""

import signal
import threading
from typing import Any

from snapshot.adapter import Trainer, requeue_signal


class HeldSignals:
    """It stands in front of Lightning's handlers, and Lightning's teardown takes both away."""

    def __init__(self, trainer: Trainer) -> None:
        wanted = signal.SIGTERM, getattr(signal, "SIGUSR1", None), requeue_signal(trainer)
        self._numbers = [number for number in dict.fromkeys(wanted) if number is not None]
        self._handlers: dict[int, Any] = {}
        self._received: set[int] = set()

    def install(self) -> None:
        if not self._handlers and threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._receive) for number in self._numbers}

    def _receive(self, number: int, frame: object) -> None:
        self._received.add(number)

    def take(self) -> list[float]:
        """For each signal, 1 if it has come since the last call."""
        received = [number for number in self._numbers if number in self._received]
        self._received.difference_update(received)
        return [float(number in received) for number in self._numbers]

    def pass_on(self, counts: list[float]) -> None:
        """This stays in front, as Lightning's first rank sends SIGTERM on to the others, who have it already."""
        for number in (number for number, count in zip(self._numbers, counts, strict=True) if count):
            if callable(handler := self._handlers.get(number)):
                handler(number, None)
            elif handler == signal.SIG_DFL:
                signal.signal(number, handler)
                signal.raise_signal(number)
