"""Run a set-up whole, capturing on the way, and continue it from a capture. As a script: continue in a new process."""

import json
import pickle
import sys
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch

import snapshot
from tests import kit
from tests.snapshot.setups import SETUPS

# Each is a hook, and which of its calls outside the sanity check; -1 is the last.
MOMENTS = [
    ("on_fit_start", 0),
    ("on_train_start", 0),
    *(("on_train_epoch_start", call) for call in (0, 1, -1)),
    *(("on_train_batch_start", call) for call in (0, 7)),
    *(("on_train_batch_end", call) for call in (0, 4, 6, 7, -2, -1)),
    ("on_validation_start", 0),
    ("on_validation_epoch_start", -1),
    ("on_validation_batch_start", 1),
    *(("on_validation_batch_end", call) for call in (0, -1)),
    ("on_validation_epoch_end", 0),
    *(("on_validation_end", call) for call in (0, -1)),
    *(("on_train_epoch_end", call) for call in (0, 1, -1)),
    ("on_train_end", 0),
    ("on_fit_end", 0),
]
HOOKS = {hook for hook, _ in MOMENTS}
ACTION = [None]  # kept off the callback, so that no restore can rewind it


def act(trainer, hook):
    if ACTION[0] is not None and not trainer.sanity_checking:
        ACTION[0](trainer, hook)


class Hooks(pl.Callback):
    pass


for _hook in HOOKS:
    setattr(Hooks, _hook, lambda self, trainer, *_, hook=_hook: act(trainer, hook))


class Run:
    """New objects for a set-up. `place` is who captures: the `first` or `last` callback, or the `module`."""

    def __init__(self, name, place="first", seed=0):
        self.setup = made = kit.seeded(SETUPS[name], seed=seed)
        self.model, self.datamodule = made.model, made.data.get("datamodule")
        callbacks = {"first": [Hooks(), *made.callbacks], "last": [*made.callbacks, Hooks()]}.get(place, made.callbacks)
        self.trainer = kit.make_trainer(*callbacks, **made.flags)
        if place == "module":
            base = type(self.model)
            hooks = {hook: _then_act(base, hook) for hook in HOOKS}
            self.model.__class__ = type(base.__name__, (base,), {"__module__": base.__module__, **hooks})

    def fit(self, action=None):
        ACTION[0] = action
        try:
            self.trainer.fit(self.model, **self.setup.data)
        finally:
            ACTION[0] = None
        return kit.outcome(self.trainer, self.model) | {"shows": kit.as_lists(self.setup.shows())}

    def fit_and_capture(self, moments, folder=None):
        """The run's outcome, and for each moment a snapshot and the length of the journal then."""
        calls, taken = dict.fromkeys(HOOKS, 0), {}

        def capture(trainer, hook):
            call, calls[hook] = calls[hook], calls[hook] + 1
            if (hook, call) in moments or any(each == hook and at < 0 for each, at in moments):
                url = folder and Path(folder, f"{hook}-{call}")
                taken[hook, call] = snapshot.capture(trainer, url=url), len(kit.JOURNAL)

        outcome = self.fit(capture)
        found = {(hook, call): taken.get((hook, call % max(1, calls[hook]))) for hook, call in moments}
        return outcome, {moment: each for moment, each in found.items() if each}

    def resume(self, source):
        """The outcome of continuing from a snapshot, with snaptune's warnings."""
        kit.JOURNAL.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            snapshot.restore(source, self.trainer, self.model, datamodule=self.datamodule)
            outcome = self.fit()
        return outcome | {"warnings": [str(each.message) for each in caught if "tests" in Path(each.filename).parts]}


def _then_act(base, hook):
    def method(self, *args):
        getattr(base, hook)(self, *args)
        act(self.trainer, hook)

    return method


def rest_of(outcome, done):
    return outcome | {"steps": outcome["steps"][done:], "warnings": []}


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_bytes(pickle.dumps([Run(name, place, seed=9).resume(url) for name, place, url in cases]))
