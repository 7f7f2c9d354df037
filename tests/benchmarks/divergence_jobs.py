"""Runs for DivergenceRecovery. `ORDINARY` ones are noisy but healthy. Each of `BROKEN` is a healthy run and a fault."""

import math
from functools import partial

import pytorch_lightning as pl
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.benchmarks import lr_tasks
from tests.benchmarks.lr_tasks import Task, clusters, friedman, mlp, momentum, waves

STEPS = 400


class Run(pl.LightningModule):
    """Its variants override a step of it. The error is the task's plain loss on held-out rows."""

    flags = {}
    is_shuffled = True

    def __init__(self, task, lr, batch_size=32, schedule=None):
        super().__init__()
        self.task, self.lr, self.batch_size, self.schedule = [task], lr, batch_size, schedule
        self.net = task.net

    def loss(self, x, y):
        return self.task[0].loss(self.net(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        optimizer = self.task[0].make_optimizer(self.parameters(), lr=self.lr)
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step"}]

    def train_dataloader(self):
        x, y = self.task[0].train_set
        gather = lambda rows: (x[rows], y[rows])  # noqa: E731
        return DataLoader(range(len(x)), self.batch_size, self.is_shuffled, drop_last=True, collate_fn=gather)

    @torch.no_grad()
    def error(self):
        x, y = self.task[0].val_set
        error = float(self.task[0].loss(self.net.eval()(x), y))
        self.net.train()
        return error if math.isfinite(error) else math.inf


def classes(optimizer=optim.Adam, net=None):
    return Task(net or mlp(24, 64, 64, 6), F.cross_entropy, optimizer, clusters(), 0)


def numbers(optimizer=optim.SGD, net=None):
    x, y = friedman()
    return Task(net or mlp(10, 48, 48, 1), F.mse_loss, optimizer, (x, (y - y.mean()) / y.std()), 0)


def with_loss(loss, **attributes):
    return type("Variant", (Run,), {"loss": loss, **attributes})


def single_rows():
    return Run(numbers(), 0.01, 1)


def heavy_tailed_targets():
    task = numbers(optim.Adam)
    x, y = task.train_set
    task.train_set = x, y + 0.3 * torch.distributions.StudentT(2.0).sample(y.shape)
    return Run(task, 3e-3, 8)


def heavy_tails_with_clipping():
    run = heavy_tailed_targets()
    run.task[0].make_optimizer, run.lr, run.flags = momentum, 0.02, {"gradient_clip_val": 1.0}
    return run


def a_penalty_switched_on():
    def loss(self, x, y):
        return Run.loss(self, x, y) + (self.global_step >= 150) * (50 + self.net(x).square().mean() / 100)

    return with_loss(loss)(classes(), 3e-3)


def a_heavy_head_switched_on():
    def loss(self, x, y):
        return Run.loss(self, x, y) + 30 * (self.global_step >= 150) * F.mse_loss(self.decoder(self.net[:4](x)), x)

    run = with_loss(loss)(classes(), 3e-3)
    run.decoder = nn.Linear(64, 24)
    return run


def a_loss_scaled_up_a_thousandfold():
    def loss(self, x, y):
        return Run.loss(self, x, y) * (1000 if self.global_step >= 150 else 1)

    return with_loss(loss)(classes(), 3e-3)


def targets_that_shift():
    def loss(self, x, y):
        return Run.loss(self, x, y + 10 * (150 <= self.global_step < 200))

    return with_loss(loss)(numbers(), 0.01)


def a_weight_in_cycles():
    def loss(self, x, y):
        return Run.loss(self, x, y) * (1 + 30 * (self.global_step % 100 >= 50))

    return with_loss(loss)(classes(), 3e-3)


def batches_without_labels():
    def loss(self, x, y):
        return Run.loss(self, x, torch.where(torch.rand(len(y)) < 0.5, y, -100))

    return with_loss(loss)(classes(), 3e-3, 4)


def warm_restarts():
    return Run(classes(momentum), 0.1, schedule=partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=110))


def one_cycle_to_a_high_peak():
    return Run(classes(), 1e-3, schedule=partial(lr_scheduler.OneCycleLR, max_lr=0.08, total_steps=STEPS))


def a_curriculum():
    def loss(self, x, y):
        easy = y < 2
        return Run.loss(self, x[easy], y[easy]) if self.global_step < 150 and easy.any() else Run.loss(self, x, y)

    return with_loss(loss)(classes(), 5e-3)


def rows_sorted_by_target():
    run = Run(numbers(optim.Adam), 1e-3)
    x, y = run.task[0].train_set
    order = y[:1600, 0].argsort()
    run.task[0].train_set, run.is_shuffled = (x[order], y[order]), False
    return run


def sums_over_ragged_batches():
    def loss(self, x, y):
        rows = int(len(x) ** torch.rand(()) ** 3)
        return F.cross_entropy(self.net(x[:rows]), y[:rows], reduction="sum")

    return with_loss(loss)(classes(), 3e-3, 256)


def a_rare_task_on_another_scale():
    def loss(self, x, y):
        if self.global_step % 60 == 59:
            return F.mse_loss(self.decoder(self.net[:4](x)), 20 * x)
        return Run.loss(self, x, y)

    run = with_loss(loss)(classes(), 3e-3)
    run.decoder = nn.Linear(64, 24)
    return run


def policy_gradient():
    def loss(self, x, y):
        policy = torch.distributions.Categorical(logits=self.net(x))
        action = policy.sample()
        return -(policy.log_prob(action) * ((action == y).float() - 0.5)).mean() - 0.1 * policy.entropy().mean()

    return with_loss(loss)(classes(), 3e-3)


def a_learnt_variance():
    def loss(self, x, y):
        return F.gaussian_nll_loss(self.net(x), y, self.spread(x).exp())

    run = with_loss(loss)(numbers(optim.Adam), 0.01, 16)
    run.spread = mlp(10, 16, 1)
    return run


def a_sure_classifier_and_wrong_labels():
    task = Task(mlp(24, 64, 6), F.cross_entropy, optim.Adam, waves(), 0)
    x, y = task.train_set
    task.train_set = x, torch.where(torch.rand(len(y)) < 0.01, (y + 1) % 6, y)
    return Run(task, 0.02, 4)


def a_backbone_that_thaws():
    def loss(self, x, y):
        self.net[:-1].requires_grad_(self.global_step >= 150)
        return Run.loss(self, x, y)

    return with_loss(loss)(classes(), 0.01)


def adam_at_its_limit():
    return Run(classes(), 0.05)


def an_lstm_at_a_high_rate():
    return Run(lr_tasks.lstm_adam(), 0.05, 16)


def a_long_warm_up():
    return Run(classes(), 0.02, schedule=partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: (step / STEPS) ** 3))


class Adversaries(Run):
    """The net is the critic, and also names the classes."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        (x, y), (critic, forger) = batch, self.optimizers()
        fake = self.forger(torch.randn(len(x), 8))
        is_real = lambda rows: self.net(rows).logsumexp(1)  # noqa: E731
        for optimizer, loss in (
            (critic, lambda: self.loss(x, y) + (F.softplus(-is_real(x)) + F.softplus(is_real(fake.detach()))).mean()),
            (forger, lambda: F.softplus(-is_real(fake)).mean()),
        ):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self):
        return [optim.Adam(each.parameters(), self.lr, betas=(0.5, 0.99)) for each in (self.net, self.forger)]


def adversaries():
    run = Adversaries(classes(), 5e-3)
    run.forger = mlp(8, 32, 24)
    return run


class TwoPass(Run):
    """Steps its optimizer behind Lightning's back, as sharpness-aware ones do."""

    automatic_optimization = False
    flags = {"max_steps": -1, "max_epochs": 2}

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(loss := self.loss(*batch))
        optimizer.step()
        return loss


def in_float16(run, **scaler):
    """With what `precision="16-mixed"` builds on a GPU."""
    run.flags = {"plugins": pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **scaler))}
    return run


def a_scaler_that_finds_its_scale():
    return in_float16(Run(numbers(momentum), 0.02))


def no_labels_under_a_scaler():
    return in_float16(batches_without_labels())


ORDINARY = [
    single_rows,
    heavy_tailed_targets,
    heavy_tails_with_clipping,
    a_penalty_switched_on,
    a_heavy_head_switched_on,
    a_loss_scaled_up_a_thousandfold,
    targets_that_shift,
    a_weight_in_cycles,
    batches_without_labels,
    warm_restarts,
    one_cycle_to_a_high_peak,
    a_curriculum,
    rows_sorted_by_target,
    sums_over_ragged_batches,
    a_rare_task_on_another_scale,
    policy_gradient,
    a_learnt_variance,
    a_sure_classifier_and_wrong_labels,
    a_backbone_that_thaws,
    adam_at_its_limit,
    an_lstm_at_a_high_rate,
    a_long_warm_up,
    adversaries,
    a_scaler_that_finds_its_scale,
    no_labels_under_a_scaler,
]


def at_batches(run, numbers, spoil):
    """`spoil(run, x, y)` is the loss of those batches."""
    seen = iter(range(10**9))
    run.loss = lambda x, y: spoil(run, x, y) if next(seen) in numbers else Run.loss(run, x, y)


def scaled_targets(factor, *numbers):
    return lambda run: at_batches(run, numbers, lambda run, x, y: Run.loss(run, x, y * factor))


def scaled_inputs(factor, *numbers):
    return lambda run: at_batches(run, numbers, lambda run, x, y: Run.loss(run, x * factor, y))


def nan_gradient(run):
    at_batches(run, (120, 390), lambda run, x, y: (loss := Run.loss(run, x, y)) + (loss * 0).sqrt())


def flipped_bit(run):
    def spoil(run, x, y):
        run.net[0].weight.data[0, 0] *= 2**16
        return Run.loss(run, x, y)

    at_batches(run, (300,), spoil)


def with_schedule(factor):
    return lambda run: setattr(run, "schedule", partial(lr_scheduler.LambdaLR, lr_lambda=factor))


def _normalised():
    return Run(classes(net=nn.Sequential(nn.Linear(24, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 6))), 3e-3)


def _accumulating():
    run = Run(numbers(), 0.05, 8)
    run.flags = {"accumulate_grad_batches": 3}
    return run


BROKEN = {
    "nan_targets": (lambda: Run(numbers(), 0.05), scaled_targets(math.nan, 30, 200, 395)),
    "nan_in_the_first_batch": (lambda: Run(numbers(), 0.05), scaled_targets(math.nan, 0)),
    "nan_gradient": (lambda: Run(classes(), 3e-3), nan_gradient),
    "nan_while_accumulating": (_accumulating, scaled_targets(math.nan, 301, 902)),
    "nan_under_a_two_pass_optimizer": (lambda: TwoPass(classes(), 3e-3), scaled_inputs(math.nan, 350)),
    "infinity_under_batch_norm": (_normalised, scaled_inputs(math.inf, 100, 380)),
    "huge_inputs_under_batch_norm": (_normalised, scaled_inputs(1e8, 380)),
    "an_outlier_under_sgd": (lambda: Run(numbers(), 0.05), scaled_targets(1e3, 250)),
    "an_outlier_under_momentum": (lambda: Run(numbers(momentum), 0.02), scaled_targets(300, 250)),
    "an_outlier_under_adam": (lambda: Run(numbers(optim.Adam), 3e-3), scaled_targets(1e5, 40)),
    "an_overflow_under_adam": (lambda: Run(numbers(optim.Adam), 3e-3), scaled_targets(1e25, 20)),
    "a_bad_shard": (lambda: Run(numbers(), 0.05), scaled_targets(1e3, *range(200, 208))),
    "a_shard_of_nan": (lambda: Run(numbers(), 0.05), scaled_targets(math.nan, *range(200, 208))),
    "a_flipped_bit": (lambda: Run(classes(momentum), 0.03), flipped_bit),
    "a_rate_too_high": (lambda: Run(numbers(), 0.1), lambda run: setattr(run, "lr", 0.7)),
    "a_rate_that_kills_the_units": (lambda: Run(numbers(momentum), 0.05), lambda run: setattr(run, "lr", 0.4)),
    "a_warm_up_too_far": (lambda: Run(numbers(momentum), 0.05), with_schedule(lambda step: 1 + min(step, 200) / 25)),
    "a_jump_in_the_schedule": (lambda: Run(classes(), 3e-3), with_schedule(lambda step: 500 if step == 300 else 1)),
    "a_long_bad_shard": (lambda: Run(numbers(), 0.05), scaled_targets(1e3, *range(200, 230))),
    "an_outlier_under_a_scaler": (
        lambda: in_float16(Run(numbers(momentum), 0.02), init_scale=16),
        scaled_targets(100, 385),
    ),
    "a_shard_of_nan_under_a_scaler": (a_scaler_that_finds_its_scale, scaled_targets(math.nan, *range(20, 60))),
    "an_overflow_for_good_in_float16": (
        lambda: in_float16(Run(classes(), 3e-3)),
        with_schedule(lambda step: 1e4 if step == 200 else 1),
    ),
}
