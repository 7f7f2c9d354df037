"""The weights, the optimizers' state and the callbacks' state of a snapshot, read with no Trainer."""

import enum
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn

import snapshot
from tests import kit

FIXTURES = Path(__file__).parent / "fixtures"


class Extra(nn.Module):
    def get_extra_state(self):
        return {"seen": [1, 2], "mean": torch.ones(2)}

    def set_extra_state(self, state):
        pass


def persistent_metric():
    metric = torchmetrics.SumMetric()
    metric.persistent(True)
    metric.update(3.0)
    return metric


def with_a_passing_buffer():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_parameter("absent", None)
    return module


def renaming():
    module = nn.Linear(2, 2)
    module.register_state_dict_post_hook(
        lambda _, state, prefix, __: state.update(half=state.pop(f"{prefix}bias").half())
    )
    return module


PARTS = {
    "buffers": with_a_passing_buffer,
    "shared": lambda: nn.Sequential(*[nn.Linear(2, 2)] * 2),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
    "extra state": Extra,
    "metric": persistent_metric,
    "hook": renaming,
    "scripted": lambda: torch.jit.script(nn.BatchNorm1d(2)),
}


def stored(trainer, model=None):
    """Moved, so that only its files can be used."""
    snapshot.capture(trainer, model, url="first")
    return snapshot.load(Path("first").rename("moved"))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("take", [snapshot.capture, stored])
def test_the_state_dict_is_that_of_the_capture_and_belongs_to_the_caller(part, take):
    model = kit.Classifier()
    model.part = PARTS[part]()
    expected, taken = kit.as_lists(dict(model.state_dict())), take(kit.make_trainer(), model)
    model.head[1].weight.data.zero_()
    taken.model.state_dict()["head.1.bias"].zero_()
    state = taken.model.state_dict()
    assert list(kit.as_lists(dict(state)).items()) == list(expected.items())
    assert all(
        type(each) is torch.Tensor and not each.requires_grad for each in state.values() if torch.is_tensor(each)
    )


class Versioned(nn.Linear):
    _version = 2


@pytest.mark.parametrize("part", [nn.LazyLinear(1), Versioned(1, 1)], ids=["lazy", "versioned"])
def test_the_state_dict_loads_with_the_versions_of_the_modules(part):
    model = kit.Classifier()
    model.part = part
    state = stored(kit.make_trainer(), model).model.state_dict()
    assert state._metadata == model.state_dict()._metadata
    model.load_state_dict(state)


def test_a_state_dict_of_the_users_own_does_not_store_the_weights_twice():
    model = kit.Classifier()
    before = snapshot.capture(kit.make_trainer(), model).nbytes
    model.part = Extra()
    assert snapshot.capture(kit.make_trainer(), model).nbytes == before + 8


def test_a_state_dict_that_fails_stops_the_reader_and_not_the_capture():
    model = kit.Classifier()
    model.register_state_dict_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(snapshot.UsageError, match="ZeroDivisionError"):
        stored(kit.make_trainer(), model).model.state_dict()


class Counting(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"count": 7}


@pytest.mark.parametrize("cls", [torch.optim.Adam, Counting])
def test_optimizer_states_are_in_the_form_that_load_state_dict_takes(cls):
    class Grouped(kit.Classifier):
        def configure_optimizers(self):
            return cls([{"params": self.head.parameters()}, {"params": self.backbone.parameters(), "lr": 0.1}], lr=0.01)

    trainer, model = kit.make_trainer(max_steps=2), Grouped()
    assert snapshot.capture(trainer, model).optimizers.state_dicts() == []
    trainer.fit(model)
    (state,) = stored(trainer).optimizers.state_dicts()
    assert kit.as_lists(state) == kit.as_lists(trainer.optimizers[0].state_dict())
    model.configure_optimizers().load_state_dict(state)


class Notes(pl.Callback):
    Phase = enum.Enum("Phase", "EARLY LATE")

    def __init__(self):
        self.phase, self.rule, self.inner = self.Phase.LATE, lambda: None, kit.Blobs(2)
        self.loop = [{(1, 2): {3}}]
        self.loop.append(self.loop)


def test_callback_states_are_plain_values():
    trainer = kit.make_trainer(pl.callbacks.EarlyStopping("val_loss", patience=9), Notes(), Notes(), max_epochs=1)
    trainer.fit(kit.Classifier())
    states = stored(trainer).callbacks.states()
    assert list(states) == ["EarlyStopping", "Notes", "Notes 2"]
    stopping = states["EarlyStopping"]
    assert (stopping["patience"], stopping["best_score"]) == (9, trainer.early_stopping_callback.best_score)
    notes = states["Notes"]
    assert (notes["phase"], notes["inner"]["noise"], notes["loop"][0]) == ("LATE", 0.0, {(1, 2): {3}})
    assert "rule" not in notes and notes["loop"][1] is notes["loop"]


def test_a_damaged_payload_is_not_read():
    taken = stored(kit.make_trainer(), kit.Classifier())
    (payload,) = Path("moved").glob("payload*")
    payload.write_bytes(bytes(payload.stat().st_size))
    with pytest.raises(snapshot.StorageError, match="digest"):
        taken.model.state_dict()


@pytest.mark.integration
def test_a_released_snapshot_is_read_in_a_process_without_its_classes():
    code = f"""
import sys, snapshot
taken = snapshot.load({str(FIXTURES / "format-1")!r})
state, (adam,) = taken.model.state_dict(), taken.optimizers.state_dicts()
assert list(state) == ["net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"], state
assert state["net.0.weight"].equal(state["net.2.weight"]) and adam["state"][2]["step"] == 4
assert not any(name.startswith("tests") for name in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
