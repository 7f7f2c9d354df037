"""Callbacks, with or without a `state_dict`."""

import collections
from typing import Any

import attrs

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.adapter.names import is_a
from snapshot.errors import without_passwords
from snapshot.objects.nodes import Value
from snapshot.trainer.kinds.state import State, part

# What these hold belongs to a terminal or to one process's clock.
BOUND_TO_PROCESS = ("ProgressBar", "Timer", "SaveConfigCallback")


@attrs.frozen
class CallbackState(State):
    name = "callbacks"
    callbacks: Value = part("callbacks", in_place=True)
    order: Value = part("trainer.callbacks")
    timers: Value = part("timers", in_fit=True, compared=False)

    def states(self) -> dict[str, dict[str, Any]]:
        """Each callback's attributes as plain values, under the name of its class."""
        return (self._read(self.timers, "a Timer") or {}) | self._read(self.callbacks, "a callback")

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        named = by_name(job.trainer)
        return {
            "callbacks": stored_callbacks(job.trainer),
            "order": list(named),
            "timers": {name: callback.state_dict() for name, callback in named.items() if is_a(callback, "Timer")},
        }

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        for name, callback in by_name(job.trainer).items():
            if name in (values.get("timers") or ()):
                callback.load_state_dict(values["timers"][name])
            if is_a(callback, "ModelCheckpoint") and "://" in str(callback.dirpath):
                _give_password_back(callback)


def _give_password_back(saver: Any) -> None:
    """A stored snapshot has stars for the password in the URLs of a ModelCheckpoint's files."""
    starred, own = without_passwords(saver.dirpath), saver.dirpath
    vars(saver).update({name: each.replace(starred, own) for name, each in vars(saver).items() if type(each) is str})
    saver.best_k_models = {path.replace(starred, own): score for path, score in saver.best_k_models.items()}


def by_name(trainer: Trainer) -> dict[str, Any]:
    """The callbacks by class, and by number within a class, so that another Trainer may have more or fewer."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in trainer.callbacks:
        name = type(callback).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
    return named


def stored_callbacks(trainer: Trainer) -> dict[str, Any]:
    """The callbacks whose attributes a stored snapshot holds, by their names there."""
    return {name: callback for name, callback in by_name(trainer).items() if not is_a(callback, *BOUND_TO_PROCESS)}
