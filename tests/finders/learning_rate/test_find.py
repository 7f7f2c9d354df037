"""`lr_find` on real Trainers: losses, data, rules and arguments."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

import finders
import snapshot
from tests import kit
from tests.finders.helpers import during_fit, find_rate, unchanged, variant
from tests.finders.trial.setups import build


def search(model, *, flags=None, **options):
    return finders.lr_find(kit.make_trainer(**flags or {}), model, **{"num_training": 30} | options)


def stepping(change):
    return variant(training_step=lambda self, batch, index: change(self.loss("train", batch), index))


def trains_well(result):
    return 0.01 < result.suggestion() < 0.3


def test_the_suggestion_trains_the_model():
    model = kit.seeded(lr=1e-7)
    result = search(model, num_training=100, flags={"max_epochs": 20})
    assert result.confident
    assert result.usable[0] <= result.suggestion() <= result.usable[1]
    assert result.steps == len(kit.steps(trial=True)) < 450
    assert model.hparams.lr == 1e-7
    model.hparams.lr = result.suggestion()
    kit.make_trainer(max_epochs=20).fit(model)
    assert max(step[-1] for step in kit.steps()[-5:]) < 0.4


def test_a_constant_added_to_the_loss_changes_nothing():
    plain, shifted = (search(stepping(lambda loss, _, by=by: loss + by)).suggestion() for by in (0, -50))
    assert shifted == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda loss, index: None if index % 2 else loss,
        lambda loss, index: loss + (math.nan if index == 3 else 0),
        lambda loss, index: loss + (math.inf if index == 0 else 0),
        lambda loss, index: {"loss": loss, "other": 1},
    ],
    ids=["none", "nan", "inf", "dict"],
)
def test_odd_losses(change):
    assert trains_well(search(stepping(change)))


@pytest.mark.parametrize(
    "flags", [{"limit_train_batches": 1}, {"max_epochs": 1}, {"max_steps": 1}, {"overfit_batches": 2}], ids=str
)
def test_limits_of_the_run_do_not_cut_a_search_short(flags):
    trainer, model = kit.make_trainer(**flags), kit.seeded()
    trainer.fit(model)
    result = finders.lr_find(trainer, model, num_training=30, rule="minimum", early_stop_threshold=None)
    assert len(result.results["lr"]) == len(kit.steps(trial=True)) == 30


def test_accumulation_counts_optimizer_steps():
    result = search(kit.seeded(rows=48), flags={"accumulate_grad_batches": 3}, rule="minimum")
    assert len(kit.steps(trial=True)) == 3 * result.steps == 3 * len(result.results["lr"])
    assert result.sweep.raw[0] == pytest.approx(sum(step[-1] for step in kit.steps(trial=True)[:3]) / 3)


def test_a_gradient_scaler_does_not_show_in_the_losses():
    model, parts = build(["scaler"])
    result = search(model, flags=parts.flags)
    assert trains_well(result)
    assert 0.5 < result.sweep.raw[0] < 2


def test_every_trial_sees_the_same_batches():
    result = find_rate(kit.make_trainer(), kit.seeded(noise=0.1))
    first = kit.steps(trial=True)[0]
    assert sum(step == first for step in kit.steps(trial=True)) == len(result.trials) + 2


def frozen(model):
    return model.requires_grad_(False)


@pytest.mark.parametrize("rule", ["trials", "steepest"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: frozen(kit.seeded()),
        lambda: frozen(variant(configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), self.hparams.lr))),
        lambda: stepping(lambda loss, _: loss.detach()),
        lambda: stepping(lambda loss, _: loss.detach().requires_grad_()),
        lambda: stepping(lambda loss, _: 0 * loss + loss.detach()),
    ],
    ids=["no parameters", "frozen", "detached", "a new leaf", "no gradient"],
)
def test_a_loss_that_responds_to_no_rate_is_an_error_that_says_so(make, rule):
    trainer, model = kit.make_trainer(), make()
    with unchanged(trainer, model), pytest.raises(finders.SearchError, match=r"frozen.*detached"):
        finders.lr_find(trainer, model, num_training=20, rule=rule)


@pytest.mark.parametrize("rule", ["trials", "valley"])
@pytest.mark.parametrize(
    ("change", "message"), [(lambda *_: None, "returned a loss"), (lambda x, _: x * math.nan, "not finite")]
)
def test_no_usable_loss(change, message, rule):
    with pytest.raises(finders.SearchError, match=message):
        search(stepping(change), rule=rule)


def test_an_error_that_a_high_rate_causes_is_a_divergence():
    class Gaussian(kit.Classifier):
        def training_step(self, batch, index):
            mean, scale, _ = self(batch[0]).T
            return -torch.distributions.Normal(mean, scale.exp()).log_prob(batch[0][:, 0]).mean()

    result = search(kit.seeded(Gaussian), min_lr=1e-4, max_lr=1e4, early_stop_threshold=None)
    assert result.suggestion() < 1
    assert result.sweep.raw[-1] == math.inf


class LossIsLost(Exception):
    pass


@pytest.mark.parametrize("cls", [Exception, LossIsLost])
def test_a_step_may_refuse_a_nan_with_an_error_of_any_class(cls):
    def refusing(message, factor=math.nan):
        def training_step(self, batch, _):
            loss = self.loss("train", batch)
            if self.head[1].weight.abs().max() > 1:
                loss = loss * factor
                raise cls(message)
            return loss

        return variant(training_step=training_step)

    result = search(refusing("Loss is NaN, training stopped."), min_lr=1e-3, max_lr=100)
    assert result.suggestion() < 1
    assert math.inf in (*result.sweep.raw, *(trial.score for trial in result.trials))
    with pytest.raises(cls, match="maintenance"):
        search(refusing("The server is down for maintenance."), min_lr=1e-3, max_lr=100)
    with pytest.raises(cls, match="column nan"):
        search(refusing("column nan is missing", factor=1), min_lr=1e-3, max_lr=100)


def test_a_trained_model_gets_an_answer_that_admits_its_doubt():
    class Fitted(kit.Classifier):
        def training_step(self, batch, index):
            return (self.head[1].bias - torch.randn(3)).square().mean()

    model = kit.seeded(Fitted)
    model.head[1].bias.data.zero_()
    result = finders.lr_find(kit.make_trainer(limit_val_batches=0), model, num_training=20)
    assert not result.confident
    assert "weak evidence" in str(result)
    assert result.suggestion() < 0.3


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_range_widens_by_itself(scale):
    model = variant(
        training_step=lambda self, batch, _: scale * self.loss("train", batch),
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), self.hparams.lr),
    )
    assert 0.05 < search(model).suggestion() * scale < 3


@pytest.mark.parametrize(
    ("rule", "mode"),
    [
        ("trials", "linear"),
        ("minimum", "linear"),
        *((rule, "exponential") for rule in ("steepest", "valley", "slide")),
    ],
)
def test_every_rule_stays_within_the_bounds(rule, mode):
    result = search(kit.seeded(batch_size=40), min_lr=1e-3, max_lr=0.2, rule=rule, mode=mode, num_training=20)
    for rate in (result.suggestion(), result.suggestion(skip_begin=1, skip_end=1), *result.results["lr"]):
        assert 1e-3 <= rate <= 0.2


def test_a_rule_of_the_users_own():
    result = search(kit.seeded(), rule=lambda rates, losses: rates[0], max_lr=1.0)
    assert (result.suggestion(), result.suggestion(skip_begin=0)) == (result.results["lr"][3], result.results["lr"][0])
    with pytest.raises(finders.SearchError, match="found no rate"):
        search(kit.seeded(), rule=lambda rates, losses: None)


@pytest.mark.parametrize("inside", [False, True])
def test_trials_can_be_judged_on_validation_loss(inside):
    def judged(trainer, model):
        return finders.lr_find(trainer, model, num_training=30, monitor="val_loss")

    model = kit.seeded(lr=1e-4)
    result = during_fit(judged, model) if inside else judged(kit.make_trainer(), model)
    losses = [step[-1] for step in kit.steps("val", trial=True)]
    means = [pytest.approx((one + two) / 2) for one, two in zip(losses[::2], losses[1::2], strict=True)]
    assert all(trial.diverged or trial.score in means for trial in result.trials)
    assert trains_well(result)


def test_a_monitor_that_is_not_logged():
    with pytest.raises(snapshot.UsageError, match=r"'accuracy' is not among.*val_loss"):
        search(kit.seeded(), monitor="accuracy")


def test_a_run_without_a_limit_gets_one_answer_before_it_and_at_its_start():
    def stopping(trainer, model):
        trainer.should_stop = True
        return finders.lr_find(trainer, model, num_training=30)

    before = search(kit.seeded(), flags={"max_epochs": None})
    assert during_fit(stopping, hook="on_fit_start", nth=1, max_epochs=None).suggestion() == before.suggestion()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_lr": 1.0, "max_lr": 1.0}, "not below"),
        ({"min_lr": 0}, "min_lr=0"),
        ({"max_lr": math.nan}, "max_lr=nan"),
        ({"num_training": 0}, "num_training=0"),
        ({"mode": "cubic"}, "exponential"),
        ({"rule": "best"}, "valley"),
        ({"early_stop_threshold": -1}, "early_stop_threshold"),
        ({"attr_name": "rate"}, "`rate` is on neither"),
        ({"attr_name": 3}, "cannot name"),
        ({"optimizer": 1}, "does not exist"),
        ({"monitor": "val_loss", "rule": "valley"}, "judges trials"),
        ({"monitor": "val_loss", "flags": {"limit_val_batches": 0}}, "validation"),
        ({"train_dataloaders": DataLoader([])}, "empty"),
        ({"train_dataloaders": DataLoader(kit.Blobs(3), 8, drop_last=True)}, "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_bad_arguments_fail_before_any_step(options, message):
    with kit.no_steps(), pytest.raises(snapshot.UsageError, match=message):
        search(kit.Classifier(), **options)
