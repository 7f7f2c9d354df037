"""The rate of a trial reaches real optimizers as the user's own code would give it to them."""

import types

import pytest
import torch
from omegaconf import OmegaConf
from torch import optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import finders
from tests import kit
from tests.finders.helpers import during_fit, find_rate, unchanged, variant
from tests.finders.learning_rate.test_find import search, trains_well


@pytest.fixture
def updates(monkeypatch):
    """The optimizer's class and the rates of its groups, at each update of a short trial. No whole run is made."""
    monkeypatch.setattr("finders.learning_rate.find._FOR_WHOLE_RUNS", 0)
    seen = set()

    def note(optimizer, *_):
        if finders.in_trial():
            seen.add((type(optimizer).__name__, *(float(group["lr"]) for group in optimizer.param_groups)))

    with register_optimizer_step_post_hook(note):
        yield seen


def rates_of(result):
    return [0.0, *(trial.rate for trial in result.trials), *result.results["lr"]]


def assert_updates(updates, result, expected):
    """`expected` gives the updates that a rate should make."""
    wanted = [update for rate in rates_of(result) for update in expected(rate)]
    assert all(any(update == pytest.approx(other) for other in wanted) for update in updates)
    assert all(any(update == pytest.approx(other) for other in updates) for update in wanted)


def grouped(backbone_rate):
    def configure_optimizers(self):
        slow = {"params": self.backbone.parameters(), "lr": backbone_rate(self.hparams.lr)}
        return optim.Adam([slow, {"params": self.head.parameters()}], self.hparams.lr)

    return variant(configure_optimizers=configure_optimizers)


@pytest.mark.parametrize("backbone_rate", [lambda rate: rate / 10, lambda rate: 1e-5], ids=["a tenth", "fixed"])
def test_before_a_fit_each_group_gets_what_the_users_code_gives_it(backbone_rate, updates):
    result = find_rate(kit.make_trainer(), grouped(backbone_rate))
    assert_updates(updates, result, lambda rate: [("Adam", backbone_rate(rate), rate)])


def test_a_group_with_a_floor_gets_what_the_users_code_gives_it_in_each_trial(updates):
    result = finders.lr_find(kit.make_trainer(), grouped(lambda rate: min(rate, 3e-3)), num_training=10)
    for trial in result.trials:
        assert any(update == pytest.approx(("Adam", min(trial.rate, 3e-3), trial.rate)) for update in updates)


def test_in_a_fit_the_live_groups_keep_their_ratios(updates):
    result = during_fit(find_rate, grouped(lambda rate: 1e-4))
    assert_updates(updates, result, lambda rate: [("Adam", rate / 100, rate)])


def test_with_no_attribute_the_groups_are_scaled(updates):
    model = variant(configure_optimizers=lambda self: optim.SGD(self.parameters(), torch.tensor(0.5)))
    del model.hparams["lr"]
    result = find_rate(kit.make_trainer(), model)
    assert result.attr_name is None
    assert_updates(updates, result, lambda rate: [("SGD", rate)])


SCHEDULES = {
    "warm-up": lambda each, rate: lr_scheduler.LambdaLR(each, lambda step: min(1, step / 1000)),
    "cosine": lambda each, rate: lr_scheduler.CosineAnnealingLR(each, 8),
    "one-cycle": lambda each, rate: lr_scheduler.OneCycleLR(each, rate, 15),
    "cyclic": lambda each, rate: lr_scheduler.CyclicLR(each, rate / 10, rate),
    "sequential": lambda each, rate: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each, 0.01), lr_scheduler.ExponentialLR(each, 0.9)], [3]
    ),
    "chained": lambda each, rate: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(each), lr_scheduler.StepLR(each, 2)]
    ),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_trial_holds_the_top_of_the_schedule(name, inside, updates):
    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [{"scheduler": SCHEDULES[name](optimizer, self.hparams.lr), "interval": "step"}]

    model = variant(configure_optimizers=configure_optimizers)
    result = during_fit(find_rate, model) if inside else find_rate(kit.make_trainer(), model)
    assert_updates(updates, result, lambda rate: [("Adam", rate)])


def test_a_warm_up_by_hand_is_held_at_its_top_too(updates):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.param_groups[0]["lr"] = self.hparams.lr * (self.global_step + 1) / 500
        optimizer.step(closure)

    result = find_rate(kit.make_trainer(), variant(optimizer_step=optimizer_step))
    assert_updates(updates, result, lambda rate: [("Adam", rate)])


class Manual(kit.Classifier):
    def __init__(self, raw=False, every=1):
        super().__init__()
        self.automatic_optimization, self.raw, self.every = False, raw, every

    def training_step(self, batch, index):
        optimizers, loss = self.optimizers(use_pl_optimizer=not self.raw), self.loss("train", batch)
        loss.backward() if self.raw else self.manual_backward(loss)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            if (index + 1) % self.every == 0:
                optimizer.step()
                optimizer.zero_grad()
        return loss.detach() if self.raw else None


@pytest.mark.parametrize("rule", ["trials", "minimum"])
@pytest.mark.parametrize("options", [{}, {"raw": True}, {"every": 2}], ids=str)
def test_manual_optimization(options, rule, updates):
    result = search(kit.seeded(Manual, **options), rule=rule)
    assert rule != "trials" or (trains_well(result) and ("Adam", 0.0) in updates)


def test_manual_optimization_whose_loss_is_only_logged():
    class Logs(Manual):
        def training_step(self, batch, index):
            self.log("loss", super().training_step(batch, index))

    with pytest.raises(finders.SearchError, match="manual_backward"):
        search(kit.seeded(Logs, raw=True))


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
@pytest.mark.parametrize("manual", [False, True])
def test_an_optimizer_that_calls_its_closure_many_times(line_search, manual):
    def training_step(self, batch, index):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss("train", batch))
            return loss

        self.optimizers().step(closure) if manual else None
        return None if manual else self.loss("train", batch)

    def configure_optimizers(self):
        return optim.LBFGS(self.parameters(), self.hparams.lr, max_iter=3, line_search_fn=line_search)

    model = variant(configure_optimizers=configure_optimizers, training_step=training_step)
    model.automatic_optimization, model.hparams.batch_size, model.head[0].p = not manual, 40, 0.0
    result = search(model, num_training=10)
    assert result.sweep.raw[0] == pytest.approx(kit.steps(trial=True)[0][-1])
    assert 0 < result.suggestion() < 100


class TwoOptimizers(Manual):
    head_lr = 0.002

    def configure_optimizers(self):
        return optim.Adam(self.backbone.parameters(), self.hparams.lr), optim.SGD(self.head.parameters(), self.head_lr)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"optimizer": 0}, lambda rate: [("Adam", rate), ("SGD", 0.002)]),
        ({"optimizer": 1}, lambda rate: [("Adam", 0.01), ("SGD", rate)]),
        ({"attr_name": "head_lr"}, lambda rate: [("Adam", 0.01), ("SGD", rate)]),
    ],
    ids=["first", "second", "by attribute"],
)
def test_one_of_several_optimizers(options, expected, inside, updates):
    def named(trainer, model):
        return find_rate(trainer, model, **options)

    model = kit.seeded(TwoOptimizers)
    assert_updates(updates, during_fit(named, model) if inside else named(kit.make_trainer(), model), expected)


def test_several_live_optimizers_move_together(updates):
    result = during_fit(find_rate, kit.seeded(TwoOptimizers))
    assert_updates(updates, result, lambda rate: [("Adam", rate), ("SGD", rate / 5)])


@pytest.mark.parametrize(
    "config", [OmegaConf.create({"optim": {"lr": None}}), types.SimpleNamespace(optim=types.SimpleNamespace(lr="auto"))]
)
def test_a_dotted_name_that_holds_a_placeholder(config, updates):
    model = variant(configure_optimizers=lambda self: optim.Adam(self.parameters(), self.cfg.optim.lr))
    model.cfg, trainer, before = config, kit.make_trainer(), config.optim.lr
    with unchanged(trainer, model):
        result = find_rate(trainer, model, attr_name="cfg.optim.lr")
    assert (result.attr_name, config.optim.lr) == ("cfg.optim.lr", before)
    assert_updates(updates, result, lambda rate: [("Adam", rate)])
