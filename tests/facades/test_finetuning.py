"""Finetuning: tuned runs equal runs by hand, and resumed runs equal unbroken ones."""

import contextlib
import functools
import inspect
import itertools

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import facades
import snapshot
from facades import BatchSizeFinder, Finetuning, LearningRateFinder
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import JOURNAL, Classifier, make_trainer, outcome, seeded, sizes
from tests.limited import finishes, needs_rlimit, under_memory_limit

pytestmark = pytest.mark.slow

SHORT = {"num_training": 8}
STRATEGIES = {
    "no_freeze": ("no_freeze", [0]),
    "freeze": ("freeze", [0]),
    "freeze_unfreeze": (("freeze_unfreeze", 2), [0, 2]),
    "unfreeze_milestones": (["unfreeze_milestones", [[1, 3], 2]], [0, 1, 3]),
    "wrapped": (None, [0, 2]),
}


class Hungry(Classifier):
    """The more of it trains, the fewer samples fit."""

    def training_step(self, batch, batch_idx):
        self.limit = 20 - 4 * sum(parameter.requires_grad for parameter in self.backbone.parameters())
        return super().training_step(batch, batch_idx)


def finetuning(name, **kwargs):
    strategy = STRATEGIES[name][0] or BackboneFinetuning(2, should_align=False)
    return Finetuning(strategy, **{"lr_find": SHORT, "scale_batch_size": True} | kwargs)


class Resizable(torch.utils.data.BatchSampler):
    """Reads the size from the model each epoch, as a user would who changes it by hand."""

    def __init__(self, sampler, hparams):
        super().__init__(sampler, 1, False)
        self.hparams = hparams

    def __iter__(self):
        self.batch_size = self.hparams.batch_size
        return super().__iter__()

    def __len__(self):
        return -(-len(self.sampler) // self.hparams.batch_size)


class HandTuned(Hungry):
    def train_dataloader(self):
        order = torch.utils.data.RandomSampler(self.train_set)
        return DataLoader(self.train_set, batch_sampler=Resizable(order, self.hparams))


class ByHand(BaseFinetuning):
    """Lightning's own tools, and a table of values."""

    def __init__(self, name, values):
        super().__init__()
        self.name, self.values = name, values

    def freeze_before_training(self, module):
        if self.name != "no_freeze":
            self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        layers = {("freeze_unfreeze", 2): module.backbone, ("wrapped", 2): module.backbone}
        layers |= {("unfreeze_milestones", 1): module.backbone[2:], ("unfreeze_milestones", 3): module.backbone[:2]}
        head = optimizer.param_groups[0]["lr"]
        if (self.name, epoch) in layers:
            rate = head * 0.1 if self.name == "wrapped" else None
            self.unfreeze_and_add_param_group(layers[self.name, epoch], optimizer, rate)
        if self.name == "wrapped" and epoch > 2:
            optimizer.param_groups[1]["lr"] *= 2.0
        if epoch in self.values and epoch:
            module.hparams.batch_size, rate = self.values[epoch]
            for group in optimizer.param_groups:
                group["lr"] = rate * (group["lr"] / head)
            loop = module.trainer.fit_loop
            loop._combined_loader.limits = loop.max_batches = len(module.trainer.train_dataloader)
            module.trainer.val_check_batch = loop.max_batches
            loop.epoch_loop.val_loop._combined_loader = None


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_tuned_run_equals_the_run_by_hand(name):
    callback, model = finetuning(name), seeded(Hungry)
    trainer = make_trainer(callback, max_epochs=4)
    trainer.fit(model)
    tuned = outcome(trainer, model)
    assert list(callback.results) == STRATEGIES[name][1]
    found = callback.results.items()
    values = {epoch: (each["scale_batch_size"].suggestion(), each["lr_find"].suggestion()) for epoch, each in found}
    assert values[max(values)][0] == (16 if name == "freeze" else 4)

    model = seeded(HandTuned, batch_size=values[0][0], lr=values[0][1])
    trainer = make_trainer(ByHand(name, values), max_epochs=4)
    trainer.fit(model)
    assert outcome(trainer, model) == tuned


class Steady(Hungry):
    """A Lightning checkpoint has no random state, so this model uses none."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head[0].p = 0.0

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.8**epoch)]


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_run_resumed_from_a_checkpoint_equals_the_unbroken_one(name):
    checkpoints = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    model, trainer = (
        seeded(Steady),
        make_trainer(finetuning(name), checkpoints, max_epochs=4, enable_checkpointing=True),
    )
    trainer.fit(model)
    unbroken = outcome(trainer, model)
    for epoch in (0, 1, 2):
        callback, model = finetuning(name), seeded(Steady, seed=1)
        trainer = make_trainer(callback, max_epochs=4)
        trainer.fit(model, ckpt_path=f"epoch={epoch}.ckpt")
        resumed = outcome(trainer, model)
        for part in ("weights", "trainable", "optimizers", "progress"):
            assert resumed[part] == unbroken[part], (epoch, part)
        first_searched = min((step[2] for step in JOURNAL if step[1]), default=None)
        assert first_searched == min((later for later in STRATEGIES[name][1] if later > epoch), default=None)
        assert list(callback.results) == STRATEGIES[name][1]


@pytest.mark.skipif(pl.__version__ < "2.5", reason="older Lightnings repeat the checkpoint's batch")
@pytest.mark.parametrize("name", ["freeze_unfreeze", "wrapped"])
def test_a_checkpoint_of_the_last_batch_before_the_unfreeze(name):
    class Unscheduled(Steady):
        configure_optimizers = Hungry.configure_optimizers

    checkpoints = pl.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=6)
    model, trainer = seeded(Unscheduled), make_trainer(finetuning(name), checkpoints, enable_checkpointing=True)
    trainer.fit(model)
    unbroken = outcome(trainer, model)
    callback, model = finetuning(name), seeded(Unscheduled, seed=1)
    trainer = make_trainer(callback)
    trainer.fit(model, ckpt_path="step=6.ckpt")
    assert list(callback.results) == [0, 2]
    assert outcome(trainer, model)["weights"] == unbroken["weights"]


class Saver(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1 and not JOURNAL[-1][1]:
            snapshot.capture(trainer, url=f"epoch-{trainer.current_epoch}")


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_run_resumed_from_a_snapshot_equals_the_unbroken_one(name):
    model, trainer = seeded(Hungry), make_trainer(finetuning(name), Saver(), max_epochs=4)
    trainer.fit(model)
    unbroken = outcome(trainer, model)
    for epoch in (0, 2):
        model, trainer = seeded(Hungry, seed=1), make_trainer(finetuning(name), max_epochs=4)
        snapshot.restore(f"epoch-{epoch}", trainer, model)
        trainer.fit(model)
        resumed = outcome(trainer, model)
        assert resumed | {"steps": None} == unbroken | {"steps": None}
        assert resumed["steps"] == unbroken["steps"][-len(resumed["steps"]) :]


def test_the_order_of_the_callbacks_does_not_matter():
    outcomes = []
    for order in itertools.permutations(range(3)):
        callbacks = [
            BackboneFinetuning(1),
            LearningRateFinder(num_training_steps=8, epochs=[1]),
            BatchSizeFinder(epochs=[1]),
        ]
        model, trainer = seeded(Hungry), make_trainer(*(callbacks[index] for index in order))
        trainer.fit(model)
        outcomes.append(outcome(trainer, model))
    assert all(each == outcomes[0] for each in outcomes)
    assert set(sizes(epoch=1)) == {4}
    head, backbone = (group["lr"] for group in trainer.optimizers[0].param_groups)
    assert backbone == pytest.approx(head * 0.2), "BackboneFinetuning doubles the tuned rate, not its old one"


SCHEDULERS = {
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + step)),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 20),
    "one-cycle": lambda opt: lr_scheduler.OneCycleLR(opt, opt.defaults["lr"], total_steps=20),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, opt.defaults["lr"] / 10, opt.defaults["lr"], 3),
    "chained": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt, 0.1, total_iters=8), lr_scheduler.CosineAnnealingLR(opt, 20)], [8]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_new_group_keeps_its_ratio_and_the_head_keeps_its_state(name):
    class Model(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": SCHEDULERS[name](optimizer), "interval": "step"}]

    model, trainer = Model(), make_trainer(Finetuning(("freeze_unfreeze", 1), lr_find=SHORT))
    trainer.fit(model)
    optimizer = trainer.optimizers[0]
    assert optimizer.param_groups[1]["lr"] == pytest.approx(optimizer.param_groups[0]["lr"] / 10)
    assert (optimizer.state[model.head[1].bias]["step"], optimizer.state[model.backbone[0].bias]["step"]) == (15, 10)


@pytest.mark.parametrize("strategy", [("freeze_unfreeze", 1), "wrapped"])
def test_parameters_that_equal_others_are_not_dropped(strategy):
    model = Classifier()
    model.backbone.extend([nn.LayerNorm(8), nn.LayerNorm(8)])
    model.unused = nn.LayerNorm(8)
    trainer = make_trainer(Finetuning(BackboneFinetuning(1) if strategy == "wrapped" else strategy, lr_find=False))
    trainer.fit(model)
    assert len(trainer.optimizers[0].param_groups[1]["params"]) == 8


@pytest.mark.parametrize("train_bn", [True, False])
def test_train_bn(train_bn):
    model = Classifier()
    model.backbone.append(nn.BatchNorm1d(8))
    make_trainer(Finetuning("freeze", train_bn=train_bn, lr_find=False)).fit(model)
    norm = model.backbone[-1]
    assert (norm.weight.requires_grad, bool(norm.running_mean.any())) == (train_bn, train_bn)
    assert not model.backbone[0].weight.requires_grad


def test_where_the_modules_come_from():
    class Own(Classifier):
        def modules_to_freeze(self):
            return [self.backbone[0]]

    def frozen(model, **kwargs):
        make_trainer(Finetuning("freeze", lr_find=False, **kwargs), max_steps=1).fit(model)
        return {name.rpartition(".")[0] for name, parameter in model.named_parameters() if not parameter.requires_grad}

    model = Own()
    assert frozen(model, modules=model.head) == {"head.1"}
    assert frozen(Own(), modules=["backbone.2"]) == {"backbone.2"}
    assert frozen(Own()) == {"backbone.0"}
    with pytest.raises(snapshot.UsageError, match="got 'trunk'"):
        frozen(Own(), modules="trunk")


@pytest.mark.parametrize("strategy", ["thaw", ("freeze_unfreeze", -1), ("unfreeze_milestones", ((3, 1), 2)), None])
def test_a_bad_strategy_is_refused(strategy):
    with pytest.raises(snapshot.UsageError, match=r"cannot be used\. Give one of 'no_freeze'"):
        Finetuning(strategy)


def test_an_unfreeze_in_mid_epoch_is_tuned_for_before_the_next_step():
    class Thaw(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (1, 0) and not JOURNAL[-1][1]:
                BaseFinetuning.unfreeze_and_add_param_group(module.backbone, trainer.optimizers[0])

    callback = finetuning("freeze")
    make_trainer(callback, Thaw()).fit(Hungry())
    assert (list(callback.results), sizes(epoch=1)) == ([0, 1], [16] + [4] * 6)


@needs_rlimit
def test_a_job_that_dies_at_the_unfreeze_finishes_with_the_callback():
    def run(scale_batch_size):
        model = Classifier(batch_size=512, rows=1024)
        model.backbone = nn.Sequential(nn.Linear(5, 8192), *(nn.GELU() for _ in range(24)), nn.Linear(8192, 8))
        callback = Finetuning(("freeze_unfreeze", 1), lr_find=False, scale_batch_size=scale_batch_size)
        trainer = make_trainer(callback, max_epochs=2)
        return finishes(trainer, model), trainer.current_epoch

    assert under_memory_limit(150, run, False) == (False, 1)
    assert under_memory_limit(150, run, {"max_val": 512}) == (True, 2)


@pytest.mark.parametrize("fails", [False, True])
def test_no_patch_outlasts_the_fit(fails):
    def fail(*args):
        raise ZeroDivisionError

    last = pl.callbacks.LambdaCallback(on_train_epoch_end=fail if fails else None)
    trainer = make_trainer(facades.Finetuning(("freeze_unfreeze", 1), lr_find=False), last, cls=facades.Trainer)
    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        trainer.fit(seeded())
    for owner in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.strategy):
        assert [name for name in vars(owner) if inspect.isfunction(getattr(type(owner), name, None))] == []


class TwoOptimizers(Classifier):
    def __init__(self, chosen):
        super().__init__()
        self.automatic_optimization, self.chosen = False, chosen
        self.backbone[0].register_parameter("count", nn.Parameter(torch.zeros((), dtype=torch.long), False))

    def configure_optimizers(self):
        second = [self.head[1].bias, *filter(self.chosen, self.backbone.parameters())]
        return torch.optim.SGD([self.head[1].weight], 0.1), torch.optim.SGD(second, 0.1)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss("train", batch))


@pytest.mark.parametrize(
    ("chosen", "sizes"),
    [
        (torch.is_floating_point, [[1], [5]]),
        (lambda each: each.requires_grad, [[1], [1, 4]]),
        (lambda _: False, [[1, 4], [1]]),
    ],
    ids=["held", "its own once trainable", "nobody's"],
)
def test_the_thawed_part_goes_to_the_optimizer_that_owns_it(chosen, sizes, recwarn):
    trainer = make_trainer(Finetuning(("freeze_unfreeze", 1), lr_find=False), max_epochs=2)
    trainer.fit(TwoOptimizers(chosen))
    assert [[len(group["params"]) for group in each.param_groups] for each in trainer.optimizers] == sizes
    assert any("backbone.0.weight" in str(each.message) for each in recwarn) == (sizes[1] == [1])


@pytest.mark.parametrize("train_bn", [True, False])
def test_train_bn_holds_for_a_wrapped_callback(train_bn):
    model = Classifier()
    model.backbone.append(nn.BatchNorm1d(8))
    make_trainer(Finetuning(pl.callbacks.BackboneFinetuning(5), train_bn=train_bn, lr_find=False), max_steps=1).fit(
        model
    )
    assert model.backbone[-1].weight.requires_grad == train_bn


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_backbone_that_is_built_late_is_frozen(hook, is_replaced):
    class Late(Classifier):
        def build(self, *_, **__):
            self.backbone = nn.Linear(5, 8)
            self.first = self.backbone.weight.tolist()

    setattr(Late, hook, Late.build)
    model = seeded(Late)
    if not is_replaced:
        del model.backbone
    trainer = make_trainer(Finetuning("freeze", lr_find=SHORT))
    facades.Tuner(trainer).lr_find(model, **SHORT)
    trainer.fit(model)
    assert model.backbone.weight.tolist() == model.first and len(trainer.optimizers[0].param_groups[0]["params"]) == 2


def test_an_adapter_that_setup_adds_to_the_frozen_backbone_trains():
    class Adapted(Classifier):
        def setup(self, stage):
            self.backbone = nn.Sequential(self.backbone, nn.Linear(8, 8))

    make_trainer(Finetuning("freeze", lr_find=False)).fit(model := seeded(Adapted))
    assert [each.requires_grad for each in model.backbone.parameters()] == [False] * 4 + [True] * 2


class Decaying(Classifier):
    def __init__(self, decay=0.3, spares_biases=True):
        super().__init__()
        self.decay, self.spares_biases = decay, spares_biases

    def configure_optimizers(self):
        trainable = [each for each in self.parameters() if each.requires_grad]
        if not self.spares_biases:
            return torch.optim.AdamW(trainable, self.hparams.lr, (0.9, 1 - self.decay), weight_decay=self.decay)
        weights, biases = ([each for each in trainable if each.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": weights, "weight_decay": self.decay}, {"params": biases, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, self.hparams.lr)


def decays_by_ndim(trainer):
    return {
        (each.ndim, group["weight_decay"]) for group in trainer.optimizers[0].param_groups for each in group["params"]
    }


@pytest.mark.parametrize("name", ["freeze_unfreeze", "unfreeze_milestones"])
def test_unfrozen_parameters_get_the_options_of_the_users_groups(name):
    trainer = make_trainer(finetuning(name, scale_batch_size=False), max_epochs=4)
    trainer.fit(seeded(Decaying))
    assert decays_by_ndim(trainer) == {(2, 0.3), (1, 0.0)}
    assert sum(len(each["params"]) for each in trainer.optimizers[0].param_groups) == 6


class Grouped(Classifier):
    """It has no group for the backbone while that is frozen."""

    def __init__(self, backbone_rate=0.01, order=1):
        super().__init__()
        self.backbone_rate, self.order = backbone_rate, order

    def configure_optimizers(self):
        groups = []
        for name, rate, scale in (("head", self.hparams.lr, 1), ("backbone", self.backbone_rate, 2))[:: self.order]:
            if trainable := [each for each in self.get_submodule(name).named_parameters(name) if each[1].requires_grad]:
                groups.append({"params": trainable, "name": name, "lr": rate, "scale": scale})
        optimizer = torch.optim.Adam(groups)
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("asked", "given"), [(1e-6, 1e-6), (0.002, 0.002), (0.01, 0.001)])
def test_an_unfrozen_group_has_the_users_names_keys_and_low_rate(order, asked, given):
    def fitted(**fit):
        saver, callback = (
            ModelCheckpoint(".", "{epoch}", save_top_k=-1),
            Finetuning(("freeze_unfreeze", 1), lr_find=False),
        )
        trainer = make_trainer(callback, LearningRateMonitor(), saver, logger=CSVLogger("."), enable_checkpointing=True)
        trainer.fit(seeded(Grouped, asked, order), **fit)
        return trainer.optimizers[0].param_groups

    for head, backbone in (fitted(), fitted(ckpt_path="epoch=1.ckpt")):
        assert (head["lr"], backbone["lr"]) == pytest.approx((0.01 / 8, given / 8))
        assert (backbone["name"], backbone["scale"], backbone["param_names"][0]) == (
            "backbone-2",
            2,
            "backbone.0.weight",
        )


class Layered(Classifier):
    """A group for each layer, by default even while that is frozen. The rates are shares of `lr`, or fixed."""

    def __init__(self, shares, schedule=None, fixed=None, batch_size=8, keeps_empty=True):
        super().__init__(batch_size=batch_size)
        self.keeps_empty = keeps_empty
        self.shares, self.schedule, self.fixed, self.seen = shares, schedule, fixed, {}

    def configure_optimizers(self):
        groups = []
        for name, share in self.shares.items():
            trainable = [each for each in self.get_submodule(name).parameters() if each.requires_grad]
            rate = self.fixed if self.fixed and name != "head" else share * self.hparams.lr
            groups.append({"params": trainable, "lr": rate})
        optimizer = torch.optim.Adam([each for each in groups if each["params"] or self.keeps_empty])
        schedules = [{"scheduler": self.schedule(optimizer), "interval": "step"}] if self.schedule else []
        return [optimizer], schedules

    def on_before_optimizer_step(self, optimizer):
        groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
        held = {name: groups.get(id(next(self.get_submodule(name).parameters()))) for name in self.shares}
        self.seen[self.global_step] = {name: (each["lr"], each["betas"][0]) for name, each in held.items() if each}


SCHEDULES = {
    "none": None,
    "at 0 as it unfreezes": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: abs(step - 5) / 10),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, [group["lr"] for group in each.param_groups], 15),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("shares", [(0.3, 0.01), (1.0, 0.01)], ids=["decaying", "one like the head"])
def test_unfrozen_layers_have_the_rates_of_groups_that_were_there_all_along(shares, schedule, order):
    def seen(strategy, top, bottom):
        layers = [("head", 1.0), ("backbone.2", top), ("backbone.0", bottom)][::order]
        model = seeded(Layered, dict(layers), SCHEDULES[schedule])
        make_trainer(Finetuning(strategy, lr_find=False)).fit(model)
        return [number for step in range(5, 15) for pair in model.seen[step].values() for number in pair]

    top, bottom = shares
    assert seen(("freeze_unfreeze", 1), *shares) == pytest.approx(seen("no_freeze", top if top < 1 else 0.1, bottom))


@pytest.mark.parametrize("order", [1, -1])
def test_a_search_by_name_leaves_the_fixed_rate_of_an_unfrozen_group(order):
    model = seeded(Layered, dict([("head", 1.0), ("backbone", None)][::order]), fixed=1e-6)
    options = {"attr_name": "lr", "num_training": 20, "rule": lambda rates, losses: 2 * model.hparams.lr}
    make_trainer(Finetuning(("freeze_unfreeze", 1), lr_find=options)).fit(model)
    assert (model.seen[5]["head"][0], model.seen[5]["backbone"][0]) == pytest.approx((0.04, 1e-6))


def test_what_the_users_code_unfreezes_and_no_optimizer_holds_is_named():
    model = seeded()
    model.on_train_epoch_start = lambda: model.backbone.requires_grad_(model.current_epoch > 0)
    with pytest.warns(UserWarning, match=r"unfrozen backbone.0.bias.*, which no optimizer holds") as caught:
        make_trainer(Finetuning("freeze", lr_find=False)).fit(model)
    assert sum("no optimizer" in str(each.message) for each in caught) == 1


def test_a_container_with_layers_from_outside_the_model_thaws_only_the_models():
    model = seeded()
    trainer = make_trainer(
        Finetuning(("freeze_unfreeze", 1), modules=nn.ModuleList([model.backbone, nn.Linear(2, 2)]), lr_find=False)
    )
    trainer.fit(model)
    assert [len(each["params"]) for each in trainer.optimizers[0].param_groups] == [2, 4]


def linear_decay(step, *, total):
    return 1 - step / total


@pytest.mark.parametrize(("size", "epochs"), [(4, 3), (8, 4)])
def test_a_schedule_like_hugging_faces_follows_a_new_length_after_an_unfreeze(size, epochs):
    def start(crash_at, size, epochs):
        def schedule(optimizer):
            total = model.trainer.estimated_stepping_batches
            return lr_scheduler.LambdaLR(optimizer, functools.partial(linear_decay, total=total))

        At.step, At.action = crash_at, crash
        model = seeded(Layered, {"head": 1.0, "backbone": 0.01}, schedule, batch_size=size, keeps_empty=False)
        callbacks = At(), Finetuning(("freeze_unfreeze", 1), lr_find=False), facades.AutoResume("runs", every_n_steps=1)
        with contextlib.suppress(Crash):
            make_trainer(*callbacks, max_epochs=epochs).fit(model)
        return model.seen[max(model.seen)]

    start(7, 8, 3)
    last, total = start(None, size, epochs), epochs * 40 / size
    assert (last["head"][0], last["backbone"][0]) == pytest.approx((0.01 / total, 0.0001 / total))


def restarted(strategy, crash_at, *arguments, max_epochs=4):
    At.step, At.action = crash_at, crash
    callback = strategy if isinstance(strategy, BaseFinetuning) else Finetuning(strategy, lr_find=False)
    trainer = make_trainer(At(), callback, facades.AutoResume("runs", every_n_steps=1), max_epochs=max_epochs)
    with contextlib.suppress(Crash):
        trainer.fit(seeded(Decaying, *arguments))
    return trainer


@pytest.mark.parametrize(
    ("first", "spares_biases", "is_lightnings"),
    [(0.3, False, False), (0.3, False, True), (0.3, True, False), (0.0, True, False)],
)
def test_an_edited_weight_decay_reaches_the_unfrozen_groups(first, spares_biases, is_lightnings):
    def strategy():
        return BackboneFinetuning(1) if is_lightnings else ("freeze_unfreeze", 1)

    restarted(strategy(), 7, first, spares_biases)
    for crash_at, decay in ((9, 0.2), (11, 0.2), (None, 0.1)):
        trainer = restarted(strategy(), crash_at, decay, spares_biases)
        assert decays_by_ndim(trainer) == {(2, decay), (1, 0.0 if spares_biases else decay)}
        assert len({each["betas"] for each in trainer.optimizers[0].param_groups}) == 1


@pytest.mark.parametrize(("head", "backbone"), [(0.01, 3e-6), (0.02, 1e-6)])
def test_an_unfrozen_group_follows_its_own_rate_at_a_restart(head, backbone):
    class TwoRates(Grouped):
        def configure_optimizers(self):
            trainable = [each for each in self.backbone.parameters() if each.requires_grad]
            groups = [{"params": self.head.parameters()}, {"params": trainable, "lr": self.backbone_rate}]
            return torch.optim.Adam(groups, self.hparams.lr)

    for At.step, rates in ((7, (0.01, 1e-6)), (None, (head, backbone))):
        At.action, model = crash, seeded(TwoRates, rates[1])
        model.hparams.lr, resume = rates[0], facades.AutoResume("runs", every_n_steps=1)
        trainer = make_trainer(At(), Finetuning(("freeze_unfreeze", 1), lr_find=False), resume)
        with contextlib.suppress(Crash):
            trainer.fit(model)
    assert [each["lr"] for each in trainer.optimizers[0].param_groups] == pytest.approx([head, backbone, backbone])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("freeze_unfreeze", 1), "freeze"),
        (("freeze_unfreeze", 1), ("freeze_unfreeze", 3)),
        (("unfreeze_milestones", ((1, 3), 2)), ("unfreeze_milestones", ((1, 3), 4))),
        (BackboneFinetuning(3), BackboneFinetuning(1)),
        (BackboneFinetuning(1), BackboneFinetuning(3)),
    ],
)
def test_an_edit_of_an_unfreeze_that_comes_too_late_is_refused(old, new):
    restarted(old, 7)
    with pytest.raises(snapshot.UsageError, match="unfreezes before epoch 2"):
        restarted(new, None)
    assert not JOURNAL


@pytest.mark.parametrize(("crash_at", "epoch"), [(7, 1), (7, 2), (None, 2)])
def test_an_unfreeze_can_be_added_to_a_run_that_has_had_none(crash_at, epoch):
    restarted("freeze", crash_at, max_epochs=2)
    trainer = restarted(("freeze_unfreeze", epoch), None)
    assert all(each.requires_grad for each in trainer.lightning_module.parameters()) and trainer.global_step == 20


@pytest.mark.parametrize("is_by_batch", [False, True])
def test_a_trial_may_come_to_the_users_own_unfreeze_again(is_by_batch):
    class Own(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 2) if is_by_batch else self.global_step == 7:
                self.backbone.requires_grad_(True)
                self.optimizers().add_param_group({"params": self.backbone.parameters()})

    callback = Finetuning("freeze", lr_find={"num_training": 30})
    trainer = make_trainer(callback)
    trainer.fit(seeded(Own))
    assert list(callback.results) == [0, 1] and len(trainer.optimizers[0].param_groups) == 2


def test_an_unfreeze_after_weight_averaging_has_begun():
    averaging = StochasticWeightAveraging(0.003, swa_epoch_start=2, annealing_epochs=1)
    trainer = make_trainer(Finetuning(("freeze_unfreeze", 2), lr_find=False), averaging, max_epochs=4)
    trainer.fit(seeded())
    assert [each["lr"] for each in trainer.optimizers[0].param_groups] == pytest.approx([0.003] * 2)
