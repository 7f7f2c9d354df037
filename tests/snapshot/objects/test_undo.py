"""All state, in the process that captured it."""

import gc
import random
import warnings
import weakref

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import snapshot
from tests import kit
from tests.snapshot import values


class Lookahead(torch.optim.SGD):
    """Keeps state that its `state_dict` leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self, closure):
        loss = super().step(closure)
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=False):
            slow.lerp_(fast.detach(), 0.5)
        return loss


class Rich(kit.Classifier):
    def __init__(self):
        super().__init__()
        self.norm, self.lazy, self.spare = nn.BatchNorm1d(3), nn.LazyLinear(2), nn.Linear(2, 2)
        self.pruned, self.normed, self.wide = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(300, 300)
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.mean = torchmetrics.MeanMetric()
        self.notes, self.table, self.slotted = {"a": [1]}, np.zeros(3), values.Slotted(1, [])
        self.rngs = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()]

    def configure_optimizers(self):
        optimizer = Lookahead([*self.backbone.parameters(), *self.head.parameters()])
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rows, self.fold = kit.Blobs(), 0

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, 20, shuffle=True)


# By the path that `diff` must name. Each takes the Trainer and the model.
CHANGES = {
    "model.head.1.weight": lambda t, m: m.head[1].weight.data.add_(1),
    "model.head.1.bias": lambda t, m: setattr(m.head[1].bias, "data", torch.ones(7, dtype=torch.double)),
    "model.wide.weight": lambda t, m: m.wide.half(),
    "model.norm.weight.grad": lambda t, m: setattr(m.norm.weight, "grad", torch.ones(3)),
    "model.backbone.0.bias.grad": lambda t, m: m.backbone[0].zero_grad(),
    "model.backbone.2.bias.grad": lambda t, m: m.backbone[2].bias.grad.add_(1),
    "model.norm.bias.requires_grad": lambda t, m: m.norm.bias.requires_grad_(False),
    "model.head.0.training": lambda t, m: m.head[0].eval(),
    "model.norm.running_mean": lambda t, m: m.norm(torch.randn(4, 3)),
    "model.scratch": lambda t, m: m.scratch.resize_(500).fill_(1),
    "model.lazy": lambda t, m: m.lazy(torch.ones(1, 4)),
    "model.late": lambda t, m: setattr(m, "late", nn.Linear(1, 1)),
    "model.spare.weight": lambda t, m: setattr(m.spare, "weight", m.backbone[2].weight),
    "model.pruned.weight_mask": lambda t, m: prune.l1_unstructured(m.pruned, "weight", 0.5),
    "model.normed": lambda t, m: parametrizations.weight_norm(m.normed),
    "model.mean.mean_value": lambda t, m: m.mean.update(2.0),
    "model.notes['a'][1]": lambda t, m: m.notes["a"].append(2),
    "model.limit": lambda t, m: delattr(m, "limit"),
    "model.table": lambda t, m: m.table.fill(1),
    "model.slotted.values[0]": lambda t, m: m.slotted.values.append(1),
    "model.hparams['lr']": lambda t, m: m.hparams.update(lr=5),
    "model.head._forward_hooks": lambda t, m: m.head.register_forward_hook(print),
    "model.backbone.0.weight.hooks": lambda t, m: m.backbone[0].weight.register_hook(abs),
    "model.rngs[0]": lambda t, m: m.rngs[0].random(),
    "model.rngs[1]": lambda t, m: m.rngs[1].random(),
    "model.rngs[2]": lambda t, m: m.rngs[2].randn(),
    "model.rngs[3]": lambda t, m: torch.rand(1, generator=m.rngs[3]),
    "random['python']": lambda t, m: random.random(),
    "random['numpy']": lambda t, m: np.random.rand(),
    "random['torch']": lambda t, m: torch.rand(1),
    "optimizers[0].param_groups[1]": lambda t, m: t.optimizers[0].add_param_group({"params": m.norm.parameters()}),
    "optimizers[0].slow[0]": lambda t, m: t.optimizers[0].slow[0].zero_(),
    "optimizers[0].state[model.head.1.bias]": lambda t, m: t.optimizers[0].state.pop(m.head[1].bias),
    "schedulers[0].scheduler.last_epoch": lambda t, m: t.lr_scheduler_configs[0].scheduler.step(),
    "callbacks['EarlyStopping'].wait_count": lambda t, m: setattr(t.early_stopping_callback, "wait_count", 5),
    "trainer.callbacks[1]": lambda t, m: t.callbacks.append(pl.Callback()),
    "datamodule.fold": lambda t, m: setattr(t.datamodule, "fold", 1),
    "datamodule.rows.x": lambda t, m: t.datamodule.rows.x.mul_(2),
    "trainer.max_epochs": lambda t, m: setattr(t.fit_loop, "max_epochs", 9),
    "trainer.should_stop": lambda t, m: setattr(t, "should_stop", True),
    "metrics.callback_metrics['extra']": lambda t, m: t.callback_metrics.update(extra=torch.ones(())),
}


def trained():
    trainer = kit.make_trainer(pl.callbacks.EarlyStopping("train_loss"), max_epochs=1, limit_val_batches=0)
    trainer.fit(model := kit.seeded(Rich), datamodule=Data())
    return trainer, model


def identities(trainer, model):
    optimizer = trainer.optimizers[0]
    tensors = [*model.parameters(), *model.buffers()]
    objects = [*tensors, *model.modules(), optimizer, optimizer.param_groups, trainer.callbacks, model.notes["a"]]
    return [(id(each), type(each)) for each in objects]


@pytest.mark.parametrize("url", [None, "snapshot"])
def test_diff_names_each_change_and_restore_takes_it_back(url):
    trainer, model = trained()
    before, held = snapshot.capture(trainer, url=url), identities(trainer, model)
    for path, change in CHANGES.items():
        change(trainer, model)
        assert path in [each.path for each in snapshot.diff(before, snapshot.capture(trainer))]
        snapshot.restore(before, trainer)
        assert snapshot.diff(before, snapshot.capture(trainer)) == []
        assert identities(trainer, model) == held


def test_restore_after_any_changes_gives_an_empty_diff_and_the_same_run():
    trainer, model = trained()
    before = snapshot.capture(trainer)

    def go_on():
        kit.JOURNAL.clear()
        with snapshot.preserved(trainer), snapshot.override(trainer, max_epochs=2):
            trainer.fit(model, datamodule=trainer.datamodule)
            return kit.steps()

    expected = go_on()

    @settings(max_examples=20)
    @given(st.lists(st.sampled_from(list(CHANGES)), unique=True, min_size=2))
    def law(paths):
        for path in paths:
            CHANGES[path](trainer, model)
        snapshot.restore(before, trainer)
        assert snapshot.diff(before, snapshot.capture(trainer)) == []
        assert go_on() == expected

    law()


def test_a_scripted_module_comes_back():
    trainer, model = kit.make_trainer(), kit.Classifier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.head = torch.jit.script(model.head)
    expected = kit.as_lists(model.state_dict())
    with snapshot.preserved(trainer, model):
        trainer.fit(model)
        model.eval()
    assert kit.as_lists(model.state_dict()) == expected and model.head.training


def test_the_gradient_scaler_comes_back():
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))
    trainer, model = kit.make_trainer(plugins=plugin, max_epochs=1), kit.Classifier()
    before = trainer.scaler.state_dict()
    with snapshot.preserved(trainer, model):
        trainer.fit(model)
        assert trainer.scaler.state_dict() != before
    assert trainer.scaler.state_dict() == before


def test_a_tensor_gets_its_old_memory_back():
    trainer, model = kit.make_trainer(), kit.Classifier()
    bias = model.head[1].bias
    alias = bias.detach().numpy()
    with snapshot.preserved(trainer, model):
        bias.data = torch.ones(3)
    alias[:] = 7
    assert bias.tolist() == [7, 7, 7]


def test_a_tensor_whose_memory_was_freed_comes_back():
    trainer, model = kit.make_trainer(), kit.Classifier()
    expected = model.head[1].bias.tolist()
    with snapshot.preserved(trainer, model):
        model.head[1].bias.untyped_storage().resize_(0)
    assert model.head[1].bias.tolist() == expected


def test_tensors_made_in_inference_mode_come_back():
    trainer, model = kit.make_trainer(), kit.Classifier()
    with torch.inference_mode():
        model.total = torch.zeros(2)
        with snapshot.preserved(trainer, model):
            model.total += 1
    assert model.total.tolist() == [0, 0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(10**7),
        lambda: np.zeros(10**7),
        lambda: [torch.zeros(10**5) for _ in range(100)],
        lambda: np.memmap("rows", mode="w+", shape=2 << 20),
    ],
)
@pytest.mark.parametrize("holder", ["model", "data set"])
def test_large_data_is_not_copied_and_a_change_to_it_is_reported(make, holder):
    trainer, model = kit.make_trainer(), kit.Classifier()
    data = make()
    (model if holder == "model" else model.train_set).table = data
    taken = snapshot.capture(trainer, model)
    assert taken.nbytes < 2e6
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        snapshot.restore(taken, trainer, model)
    (data[-1] if isinstance(data, list) else data)[:] = 1
    with pytest.warns(UserWarning, match=r"model.*table.* changed after the capture"):
        snapshot.restore(taken, trainer, model)


def test_a_one_shot_source_is_named_in_one_warning():
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.train_set.stream = (row for row in range(3))
    with pytest.warns(UserWarning, match=r"model.train_set.stream \(a generator\)") as caught:  # noqa: SIM117
        with snapshot.preserved(trainer, model):
            pass
    assert len(caught) == 1


def test_a_snapshot_does_not_keep_a_large_gradient_alive():
    trainer, model = kit.make_trainer(), Rich()
    model.wide.weight.grad = torch.ones(300, 300)
    memory = weakref.ref(model.wide.weight.grad.untyped_storage())
    with snapshot.preserved(trainer, model):
        model.zero_grad()
        assert memory() is None
    assert model.wide.weight.grad.eq(1).all()


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled):
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.many = nn.ParameterList(torch.ones(1) for _ in range(5000))
    (gc.enable if enabled else gc.disable)()
    try:
        gc.freeze()
        snapshot.capture(trainer, model)
        assert gc.get_freeze_count(), "the caller's own freeze stays"
        gc.unfreeze()
        snapshot.capture(trainer, model)
        assert (gc.isenabled(), gc.get_freeze_count()) == (enabled, 0)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()
