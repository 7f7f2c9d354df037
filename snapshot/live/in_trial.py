"""Whether the caller is inside a trial."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from snapshot.interface import Trainer, is_replaying

WHY_UNTRIED = "no search starts inside a trial, or in a hook that a resumed run repeats."
_finder: ContextVar[str | None] = ContextVar("snaptune_finder", default=None)
_under_way: list[str] = []  # the finders of all threads


def in_trial() -> bool:
    """Whether a finder is running this code, for hooks whose effects no restore can take back.

    >>> def on_train_batch_end(self, *args):
    ...     if not in_trial():
    ...         print("send a message, write a file, ...")
    >>> in_trial()
    False
    """
    return running_finder() is not None


def running_finder() -> str | None:
    """The finder that runs this code. On an accelerator, backward hooks run in a thread of torch's own."""
    finder = _finder.get()
    if finder is None and _under_way and torch._C._current_graph_task_id() != -1:
        return _under_way[-1]
    return finder


@contextmanager
def searching(finder: str) -> Iterator[None]:
    token = _finder.set(finder)
    _under_way.append(finder)
    try:
        yield
    finally:
        _under_way.remove(finder)
        _finder.reset(token)


def is_trial_or_replay(trainer: Trainer) -> bool:
    """Whether this call comes from a trial, or from a hook that a resumed run goes through again."""
    return in_trial() or is_replaying(trainer)
