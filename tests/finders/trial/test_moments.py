"""From every hook, a search leaves no trace or is refused by name."""

import inspect

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.core import hooks

import finders
import snapshot
from tests import kit
from tests.finders.helpers import At, find_nothing, find_rate, find_size

pytestmark = pytest.mark.slow

IN_A_STEP = {
    *("training_step", "backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
}
CALLBACK_HOOKS = ["setup", "teardown", *(name for name in vars(pl.Callback) if name.startswith("on_"))]
MODULE_HOOKS = [
    *(
        name
        for cls in (hooks.ModelHooks, hooks.DataHooks)
        for name, value in vars(cls).items()
        if inspect.isfunction(value) and not name.startswith("_") and name != "configure_sharded_model"
    ),
    *("configure_callbacks", "configure_optimizers", "validation_step", "test_step", "predict_step"),
    *sorted(name for name in IN_A_STEP if not name.startswith("on_")),
]
FLAGS = {"max_epochs": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1}


def methods_of(hook):
    if hook in ("setup", "teardown", "prepare_data", "configure_model", "configure_callbacks") or "transfer" in hook:
        return ["fit", "predict"]
    if "test" in hook or "predict" in hook:
        return ["test" if "test" in hook else "predict"]
    return ["fit", "validate"] if "val" in hook and "zero_grad" not in hook else ["fit"]


def cases(names):
    return [
        (hook, method)
        for hook in names
        if "checkpoint" not in hook and hook != "on_exception"
        for method in methods_of(hook)
    ]


def both(trainer, model):
    """Refusals are returned, and their number tells which searches were refused."""
    refusals = []
    for search in (
        lambda *job: find_size(*job, max_val=2),
        lambda *job: find_rate(*job, num_training=2, rule=lambda rates, losses: 0.02),
    ):
        try:
            assert search(trainer, model).tried
        except snapshot.UsageError as error:
            refusals.append(str(error))
    return refusals


def run(method, model, *callbacks):
    trainer = kit.make_trainer(*callbacks, **FLAGS)
    returned = getattr(trainer, method)(model, **({"verbose": False} if method in ("validate", "test") else {}))
    return kit.outcome(trainer, model) | {"returned": kit.as_lists(returned)}


def check(hook, refusals):
    if hook in IN_A_STEP or hook.endswith("_dataloader"):
        assert len(refusals) == 2
        assert all("cannot run in" in refusal and "on_train_batch_end" in refusal for refusal in refusals)
    else:
        assert refusals == []


@pytest.fixture(scope="module")
def plain():
    return {method: run(method, kit.seeded(rows=24)) for method in ("fit", "validate", "test", "predict")}


@pytest.mark.parametrize(("hook", "method"), cases(CALLBACK_HOOKS))
def test_from_a_callback(hook, method, plain):
    at = At(hook, both, nth=2 if "batch" in hook or hook.startswith("on_train_epoch") else 1)
    assert run(method, kit.seeded(rows=24), at) == plain[method]
    check(hook, at.results[0])
    assert all(hook in refusal for refusal in at.results[0])


@pytest.mark.parametrize(("hook", "method"), cases(MODULE_HOOKS))
def test_from_the_module(hook, method, plain):
    results, inherited = [], getattr(kit.Classifier, hook)

    def searching(self, *args, **kwargs):
        if not results:
            results.append(None)
            results[0] = both(self.trainer, self)
        return inherited(self, *args, **kwargs)

    searching.__signature__ = inspect.signature(inherited)
    model = kit.seeded(type("Searching", (kit.Classifier,), {hook: searching}), rows=24)
    assert run(method, model) == plain[method]
    check(hook, results[0])


@pytest.mark.parametrize("hook", ["on_save_checkpoint", "on_load_checkpoint"])
def test_from_a_checkpoint_hook(hook):
    class Stateful(At):
        def state_dict(self):
            return {"any": 1}  # or Lightning would not call `on_load_checkpoint`

    def resumed(search):
        at, model = Stateful(hook, search), kit.seeded()
        first = kit.make_trainer(at, max_epochs=1)
        first.fit(model)
        first.save_checkpoint("one.ckpt")
        second = kit.make_trainer(at, max_epochs=2)
        second.fit(model, ckpt_path="one.ckpt")
        return kit.outcome(second, model), at.results

    outcome, (refusals,) = resumed(both)
    assert outcome == resumed(find_nothing)[0]
    assert [hook in refusal for refusal in refusals] == ([True, True] if "load" in hook else [])


@pytest.mark.parametrize("hook", ["setup", "configure_model", "on_load_checkpoint", "on_fit_start", "on_train_start"])
def test_from_the_module_as_a_fit_resumes(hook):
    first = kit.make_trainer(max_epochs=1)
    first.fit(kit.seeded())
    first.save_checkpoint("one.ckpt")

    def resumed(search):
        results = []

        def searching(self, *args, **kwargs):
            if not finders.in_trial() and not results:
                results.append(search(self.trainer, self))

        model, trainer = kit.seeded(type("Searching", (kit.Classifier,), {hook: searching})), kit.make_trainer()
        trainer.fit(model, ckpt_path="one.ckpt")
        return kit.outcome(trainer, model), results

    expected = resumed(find_nothing)[0]
    assert resumed(both) == (expected, [[]])
    assert {step[2] for step in kit.steps(trial=True)} == {1}


def test_a_search_inside_a_trial_returns_the_current_value():
    inner = []

    class Nested(pl.Callback):
        def on_train_batch_start(self, trainer, model, *_):
            inner.append((find_size(trainer, model), find_rate(trainer, model)))

    find_size(kit.make_trainer(Nested()), kit.seeded(), max_val=2)
    assert {(size.suggestion(), size.tried, rate.suggestion(), rate.tried) for size, rate in inner} == {
        (2, False, 0.01, False)
    }
    assert not finders.in_trial()


def test_a_trial_sees_the_live_epoch_and_step():
    seen = []

    class Looks(kit.Classifier):
        def on_train_batch_start(self, *_):
            if finders.in_trial():
                seen.append((self.current_epoch, self.global_step))

    kit.make_trainer(At("on_train_batch_end", find_rate, 7), limit_val_batches=0).fit(kit.seeded(Looks))
    assert min(seen) == (1, 7)
    assert {epoch for epoch, _ in seen} == {1}


def test_another_model_than_the_running_one_is_refused():
    at = At("on_train_start", lambda trainer, _: find_rate(trainer, kit.Classifier()))
    with pytest.raises(snapshot.UsageError, match="another model"):
        kit.make_trainer(at).fit(kit.seeded())


def test_training_hooks_find_the_validation_loader():
    class Looks(kit.Classifier):
        def on_train_batch_end(self, *_):
            next(iter(self.trainer.val_dataloaders))

    assert both(kit.make_trainer(), kit.seeded(Looks)) == []


def test_steps_under_autocast_see_their_updates():
    class Casts(kit.Classifier):
        def forward(self, x):
            with torch.autocast("cpu"):
                return self.head[1](x.repeat(1, 2)[:, :8]).float()

    model, x = kit.seeded(Casts, batch_size=40), torch.ones(1, kit.FEATURES)
    with torch.autocast("cpu"):
        before = model(x)
        result = finders.lr_find(kit.make_trainer(), model, num_training=20)
        assert torch.is_autocast_enabled("cpu")
        assert torch.equal(model(x), before)
    assert result.confident
    assert min(trial.score for trial in result.trials) < result.sweep.raw[0] / 2
