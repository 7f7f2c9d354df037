"""Searches that are cheap, and ways to start one from any hook."""

import contextlib

import pytorch_lightning as pl

import finders
import snapshot
from tests import kit


def find_rate(trainer, model, *args, **options):
    return finders.lr_find(trainer, model, *args, **{"num_training": 8, "min_lr": 1e-2, "max_lr": 0.05} | options)


def find_size(trainer, model, *args, **options):
    return finders.scale_batch_size(trainer, model, *args, **{"max_val": 16, "steps_per_trial": 2} | options)


def find_nothing(trainer, model, *args, **options):
    return None


def variant(**methods):
    return kit.seeded(type("Variant", (kit.Classifier,), methods))


class At(pl.Callback):
    """Calls `search(trainer, model)` at the nth call of a hook in the real run, and has no guard against trials."""

    def __init__(self, hook, search, nth=1):
        self.hook, self.search, self.nth = hook, search, nth
        self.calls, self.results = 0, []
        if hook is not None:
            setattr(self, hook, self.count)

    def count(self, trainer, model, *args, **kwargs):
        self.calls += 1
        if self.calls == self.nth:
            self.results.append(self.search(trainer, model))


def during_fit(search, model=None, hook="on_train_batch_end", nth=7, callbacks=(), **flags):
    """What a search returns from inside a fit."""
    at = At(hook, search, nth)
    kit.make_trainer(at, *callbacks, **{"max_epochs": 2} | flags).fit(model or kit.seeded())
    return at.results[0]


@contextlib.contextmanager
def unchanged(trainer, model, datamodule=None):
    before = snapshot.capture(trainer, model, datamodule=datamodule)
    yield
    assert snapshot.diff(before, snapshot.capture(trainer, model, datamodule=datamodule)) == []
