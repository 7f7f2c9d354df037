"""The signals that end a job. They wait for a snapshot, and the loaders' workers outlive them."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from snapshot.interface import HeldSignals, Trainer, patched, requeue_signal
from snapshot.live.side_effects import in_trial


def _warning_signals(trainer: Trainer) -> list[int]:
    """The signals that a cluster sends some time before SIGTERM."""
    wanted = getattr(signal, "SIGUSR1", None), requeue_signal(trainer)
    return [number for number in dict.fromkeys(wanted) if number and number not in (signal.SIGTERM, signal.SIGINT)]


def ending_signals(trainer: Trainer) -> list[int]:
    return [signal.SIGTERM, *_warning_signals(trainer), signal.SIGINT]


class WaitingSignals(HeldSignals):
    """Signals that wait in `received` until there is a step to store."""

    def __init__(self, received: set[int]) -> None:
        super().__init__(self._let_ctrl_c_through)
        self.received, self._is_interrupted = received, False

    @contextmanager
    def holding_warnings(self, trainer: Trainer) -> Iterator[None]:
        self.hold(_warning_signals(trainer))
        try:
            with _workers_sheltered(trainer):
                yield
        finally:
            self.release()
            self.received.discard(signal.SIGINT)  # unlike a cluster's warning, it is not meant for a later fit

    def _let_ctrl_c_through(self) -> None:
        """Only the first waits, as a step may hang, and none waits for a search."""
        if signal.SIGINT in self.received and (self._is_interrupted or in_trial()):
            self.received.remove(signal.SIGINT)
            self.pass_on(signal.SIGINT)
        self._is_interrupted = signal.SIGINT in self.received


@contextmanager
def _workers_sheltered(trainer: Trainer) -> Iterator[None]:
    """Have workers that start in the block outlive those signals, so that the run can get to its next snapshot.

    Each loader library starts its workers by code of its own, and all of them as daemons of `multiprocessing`.
    """
    start, numbers = BaseProcess.start, ending_signals(trainer)

    def start_sheltered(process: Any) -> None:
        with ExitStack() as stack:
            if process.daemon and process._target is not None and os.name == "posix":
                process._target = functools.partial(_sheltered, numbers, os.getpid(), process._target)
                if hasattr(signal, "sigwaitinfo"):
                    connect = functools.partial(_connect_to_own_server, numbers)
                    stack.enter_context(patched(forkserver, "connect_to_new_process", connect))
            start(process)

    with patched(BaseProcess, "start", start_sheltered):
        yield


def _connect_to_own_server(numbers: list[int], descriptors: list[int]) -> tuple[int, int]:
    """Fork a worker from a server that blocks the signals. From Python 3.14, workers end with their server."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # that has let SIGTERM through again
        return _own_server(os.getpid()).connect_to_new_process(descriptors)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@functools.cache
def _own_server(process: int) -> forkserver.ForkServer:
    """A fork server for loader workers alone, as the user's other processes must go on obeying signals."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


def _sheltered(numbers: list[int], parent: int, work: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    os.setpgid(0, 0)  # torchrun and `timeout` signal the process group
    if hasattr(signal, "sigwaitinfo"):  # systemd and SLURM signal each process
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_obey_only, args=(parent, numbers), daemon=True).start()
    work(*args, **kwargs)


def _obey_only(parent: int, numbers: list[int]) -> None:
    """Swallow the signals, apart from a SIGTERM from the parent, which is how that ends a worker."""
    while True:
        received = signal.sigwaitinfo(numbers)
        if received.si_signo == signal.SIGTERM and received.si_pid == parent:
            os._exit(0)
