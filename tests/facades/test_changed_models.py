"""Runs that change more than their weights, and models with layers that are not plain."""

import contextlib
import dataclasses
from typing import NamedTuple

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import snapshot
from facades import AutoResume, DivergenceRecovery
from tests.facades.test_auto_resume import At, Crash, crash
from tests.facades.test_script_values import is_stored
from tests.kit import Classifier, make_trainer, seeded

pytestmark = pytest.mark.filterwarnings("error:The (snapshot|order)", "ignore:`torch.jit")


def fit(model, url="runs", crash_at=None, more=(), **flags):
    At.step, At.action = crash_at, crash
    with contextlib.suppress(Crash):
        make_trainer(At(), *more, AutoResume(url, every_n_steps=1), **flags).fit(model)
    return [each.tolist() for each in model.state_dict().values()]


def halve(*arguments):
    return arguments[-1] / 2


class Unhooks(Classifier):
    """It halves an output or a gradient in its first epoch only."""

    def __init__(self, where):
        super().__init__()
        self.where, self.handles = where, []
        if where == "layer":
            self.handles.append(self.head.register_forward_hook(halve))

    def on_train_start(self):
        if self.where == "weight":
            self.handles.append(self.head[1].weight.register_hook(halve))

    def on_train_epoch_end(self):
        while self.handles:
            self.handles.pop().remove()


@pytest.mark.parametrize("where", ["layer", "weight"])
def test_a_hook_that_the_run_has_removed_stays_removed(where):
    for crash_at in (3, 7, 12):
        fit(seeded(Unhooks, where), crash_at=crash_at)
    assert fit(seeded(Unhooks, where)) == fit(seeded(Unhooks, where), "calm")
    fit(finished := seeded(Unhooks, where))
    assert not finished.head._forward_hooks


def test_a_hook_that_an_edit_has_added_beside_it_stays():
    fit(seeded(Unhooks, "layer"), crash_at=7)
    model = seeded(Unhooks, "layer")
    model.head.register_forward_hook(watch := lambda *_: None)
    fit(model)
    assert list(model.head._forward_hooks.values()) == [watch]


@pytest.mark.parametrize("which", [0, 1])
def test_of_two_hooks_with_one_name_the_right_one_is_removed(which):
    class Twice(Classifier):
        def on_train_start(self):
            self.handles = [self.head.register_forward_hook(lambda *args, by=by: args[-1] * by) for by in (2, 3)]

        def on_train_epoch_end(self):
            self.handles[which].remove()

    fit(seeded(Twice), crash_at=7)
    assert fit(seeded(Twice)) == fit(seeded(Twice), "calm")


def test_a_hook_that_is_removed_as_the_run_ends_is_there_for_a_longer_one():
    class Tidies(pl.Callback):
        def on_train_start(self, trainer, model):
            self.handle = model.head.register_forward_hook(halve)

        def on_train_end(self, *_):
            self.handle.remove()

    fit(seeded(), more=[Tidies()], max_epochs=2)
    assert fit(seeded(), more=[Tidies()]) == fit(seeded(), "calm", more=[Tidies()])


class Named(NamedTuple):
    scale: float
    phase: int
    api_key: str


@dataclasses.dataclass(frozen=True)
class Frozen:
    scale: float
    phase: int
    api_key: str


def validated():
    pydantic = pytest.importorskip("pydantic")
    return pydantic.create_model("Made", __module__="library", scale=(float, ...), phase=(int, ...), api_key=(str, ...))


class Replaces(Classifier):
    def __init__(self, cfg):
        super().__init__()
        self.hparams["cfg"] = self.cfg = cfg

    def on_train_epoch_end(self):
        self.cfg = type(self.cfg)(scale=self.cfg.scale, phase=self.cfg.phase + 1, api_key=self.cfg.api_key)


@pytest.mark.parametrize("make", [lambda: Named, lambda: Frozen, validated])
def test_an_edit_reaches_the_copy_that_the_run_has_made_of_a_config(make):
    cls = make()
    fit(seeded(Replaces, cls(scale=1.0, phase=0, api_key="made-up-key-1")), crash_at=7)
    assert not is_stored("made-up")
    fit(model := seeded(Replaces, cls(scale=2.0, phase=0, api_key="made-up-key-2")))
    assert model.cfg == cls(scale=2.0, phase=3, api_key="made-up-key-2")


@dataclasses.dataclass
class Stage:
    weight: float = 1.0
    name: str = "plain"


@pytest.mark.parametrize("changes_the_original", [False, True])
def test_each_copy_of_a_config_keeps_the_runs_values(changes_the_original):
    class Anneals(Classifier):
        def __init__(self):
            super().__init__()
            self.hparams["cfg"] = self.cfg = self.best = Stage()

        def on_train_epoch_end(self):
            self.best, self.cfg = self.cfg, dataclasses.replace(self.cfg, weight=self.cfg.weight / 2)
            self.hparams["cfg"].weight += changes_the_original

    fit(calm := seeded(Anneals), "calm")
    fit(seeded(Anneals), crash_at=12)
    for _ in ("unfinished", "finished"):
        fit(model := seeded(Anneals))
        assert (model.cfg, model.best, model.hparams["cfg"]) == (calm.cfg, calm.best, calm.hparams["cfg"])


@pytest.mark.parametrize("compile", [torch.jit.script, lambda layer: torch.jit.trace(layer, torch.randn(4, 8))])
def test_a_model_with_a_scripted_layer_resumes(compile):
    def made():
        model = seeded()
        model.backbone.append(compile(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))))
        return model

    fit(made(), crash_at=7, more=[DivergenceRecovery()])
    assert fit(made(), more=[DivergenceRecovery()]) == fit(made(), "calm")


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrize.remove_parametrizations(layer, "weight"),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()),
    ],
    ids=["removed", "added"],
)
def test_a_change_of_a_layers_parametrizations_is_undone(change):
    layer, x = parametrizations.weight_norm(nn.Linear(2, 2)), torch.randn(2)
    expected = layer(x)
    with snapshot.rewindable(layer):
        change(layer)
    assert torch.equal(layer(x), expected)
