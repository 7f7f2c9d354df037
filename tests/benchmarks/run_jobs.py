"""Whole runs, each of which starts at the values that are customary for its optimizer.

`DEVELOPMENT` was in view while the constants of the short trials were chosen, and `HELD_OUT` was not. Keep it that
way, or move the job. Both were in view for the rule that corrects a whole run. `LATER` was written to check that rule.
`LONG` has runs of 7,000 to 9,000 steps, which the default budget cannot run whole. Its `long_wide_table` is modelled on
a run that was in view for the rule that lowers an estimate.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from sklearn import datasets
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.benchmarks import lr_tasks
from tests.benchmarks.lr_tasks import Task, chain, clusters, friedman, mlp, momentum, table, waves

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
MOST_EPOCHS = 150  # of a run that only EarlyStopping ends


class Job(pl.LightningModule):
    """`keeps` is "best" or "last" for a run that validates, and None for one that does not."""

    def __init__(
        self,
        task: Task,
        epochs: int,
        lr: float = 1e-3,
        batch_size: int = 32,
        *,
        rows: int | None = None,
        keeps: str | None = None,
        patience: int | None = None,
        by_epoch: Callable[[optim.Optimizer], Any] | None = None,
        by_accuracy: bool = False,
    ) -> None:
        super().__init__()
        self.net, self.loss, self.make_optimizer, self.schedule = (
            task.net,
            task.loss,
            task.make_optimizer,
            task.schedule,
        )
        self.train_set, self.val_set = tuple(column[:rows] for column in task.train_set), task.val_set
        self.epochs, self.lr, self.batch_size = epochs, lr, batch_size
        self.keeps, self.patience, self.by_epoch, self.by_accuracy = keeps, patience, by_epoch, by_accuracy

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.error(*batch), batch_size=len(batch[0]))

    def error(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (self.net(x).argmax(1) != y).float().mean() if self.by_accuracy else self.loss(self.net(x), y)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters(), lr=self.lr)
        if self.by_epoch is not None:
            schedule = {"scheduler": self.by_epoch(optimizer), "interval": "epoch", "monitor": "val_loss"}
        elif self.schedule is not None:
            steps = self.epochs * (len(self.train_set[0]) // self.batch_size)
            schedule = {"scheduler": lr_tasks.SCHEDULES[self.schedule](optimizer, steps), "interval": "step"}
        else:
            return {"optimizer": optimizer}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def train_dataloader(self) -> DataLoader:
        rows: Any = range(len(self.train_set[0]))
        return DataLoader(rows, self.batch_size, shuffle=True, drop_last=True, collate_fn=self._gather)

    def val_dataloader(self) -> DataLoader:
        return DataLoader([self.val_set], None)

    def _gather(self, rows: list[int]) -> tuple[torch.Tensor, ...]:
        index = torch.tensor(rows)
        return tuple(column[index] for column in self.train_set)

    def make_trainer(self, root: str) -> pl.Trainer:
        callbacks: list[pl.Callback] = [pl.callbacks.ModelCheckpoint(monitor="val_loss")] * (self.keeps == "best")
        callbacks += [pl.callbacks.EarlyStopping("val_loss", patience=self.patience)] if self.patience else []
        limits = {"max_epochs": self.epochs, "limit_val_batches": 1.0 if self.keeps else 0}
        flags = {"enable_checkpointing": self.keeps == "best", "accelerator": "cpu", "default_root_dir": root}
        return pl.Trainer(callbacks=callbacks, **limits, **flags, **QUIET)


def validate(job: Job) -> float:
    with torch.no_grad():
        loss = float(job.eval().error(*job.val_set))
    job.train()
    return loss if math.isfinite(loss) else math.inf


def fit(job: Job, should_stop: Callable[[int, float], bool] = lambda epoch, loss: False) -> tuple[float, float]:
    """The run, in plain torch for speed. Returns the loss that it keeps, and its samples (validated ones a third)."""
    config, start = job.configure_optimizers(), validate(job)
    optimizer, schedule = config["optimizer"], config.get("lr_scheduler", {})
    rows, losses = len(job.train_set[0]) // job.batch_size * job.batch_size, []
    for epoch in itertools.count(1):
        for batch in torch.randperm(len(job.train_set[0]))[:rows].view(-1, job.batch_size):
            job.training_step([column[batch] for column in job.train_set], 0).backward()
            optimizer.step()
            optimizer.zero_grad()
            if schedule.get("interval") == "step":
                schedule["scheduler"].step()
        losses.append(validate(job))
        if isinstance(schedule.get("scheduler"), lr_scheduler.ReduceLROnPlateau):
            schedule["scheduler"].step(losses[-1])
        elif schedule.get("interval") == "epoch":
            schedule["scheduler"].step()
        is_stale = job.patience is not None and epoch - 1 - losses.index(min(losses)) >= job.patience
        if epoch in (job.epochs, MOST_EPOCHS) or is_stale or losses[-1] == math.inf or should_stop(epoch, losses[-1]):
            break
    validated = len(job.val_set[0]) / 3 if job.keeps else 0
    return min(start, min(losses) if job.keeps == "best" else losses[-1]), epoch * (rows + validated)


def _task(net: nn.Module, data: Any, optimizer: Any = optim.Adam, loss: Any = F.cross_entropy, **more: Any) -> Task:
    return Task(net, loss, optimizer, data, 0, **more)


def _mislabelled(task: Task, share: float) -> Task:
    (x, y), source = task.train_set, torch.Generator().manual_seed(1)
    wrong = torch.rand(len(y), generator=source) < share
    task.train_set = x, torch.where(wrong, y[torch.randperm(len(y), generator=source)], y)
    return task


def _digits() -> Any:
    x, y = table(datasets.load_digits(return_X_y=True), standardise=False)
    return x / 16, y


def clusters_stopped_early() -> Job:
    return Job(_task(mlp(24, 96, 96, 6), clusters()), 200, batch_size=64, rows=3000, keeps="best", patience=5)


def regression_on_a_plateau() -> Job:
    plateau = partial(lr_scheduler.ReduceLROnPlateau, factor=0.3, patience=2)
    task = _task(mlp(10, 64, 64, 1), friedman(), loss=F.mse_loss)
    return Job(task, -1, rows=1000, keeps="best", patience=6, by_epoch=plateau)


def digits_by_accuracy() -> Job:
    return Job(_task(mlp(64, 64, 10), _digits(), optim.AdamW, schedule="cosine"), 20, keeps="best", by_accuracy=True)


def convolution_in_stairs() -> Job:
    task, stairs = lr_tasks.conv_nesterov(), partial(lr_scheduler.StepLR, step_size=5)
    return Job(task, 12, 0.01, 64, keeps="best", by_epoch=stairs)


def tokens_that_overfit() -> Job:
    net = nn.Sequential(nn.Embedding(12, 16), nn.Flatten(), mlp(128, 128, 12))
    return Job(_task(net, chain(), optim.AdamW), 100, batch_size=64, rows=4000, keeps="best", patience=3)


def few_shots_shifted() -> Job:
    return Job(lr_tasks.finetune_shifted_adam(), 20, batch_size=16, rows=300, keeps="best")


def wrong_labels() -> Job:
    return Job(_mislabelled(_task(mlp(24, 128, 128, 6), waves()), 0.3), 25, rows=1500, keeps="best")


def lstm_stopped_early() -> Job:
    return Job(lr_tasks.lstm_adam(), 50, batch_size=64, rows=2000, keeps="best", patience=4)


def attention_validated() -> Job:
    return Job(lr_tasks.attention_adam(), 6, rows=3000, keeps="best")


def tiny_table() -> Job:
    x, y = table(datasets.load_diabetes(return_X_y=True))
    task = _task(mlp(10, 64, 64, 1), (x, (y - y.mean()) / y.std()), loss=F.mse_loss)
    return Job(task, 1000, keeps="best", patience=10)


def stopped_with_the_last_weights() -> Job:
    return Job(_task(mlp(24, 64, 6), waves(), optim.NAdam), 100, 2e-3, rows=2000, keeps="last", patience=3)


def batchnorm_validated() -> Job:
    task = lr_tasks.batchnorm_plain_sgd()
    task.make_optimizer, task.schedule = partial(momentum, weight_decay=5e-4), "cosine"
    return Job(task, 15, 0.1, 128, keeps="best")


def denoiser_stopped_early() -> Job:
    task = lr_tasks.denoiser_nadam()
    task.make_optimizer = optim.RMSprop
    return Job(task, 60, batch_size=64, rows=3000, keeps="best", patience=3)


def counts_validated() -> Job:
    return Job(lr_tasks.poisson_momentum(), 15, 0.01, rows=3000, keeps="best")


def memorises_wrong_labels() -> Job:
    return Job(_mislabelled(_task(mlp(24, 128, 6), clusters()), 0.3), 25, rows=800, keeps="last")


def digits_overfit_by_the_end() -> Job:
    return Job(_mislabelled(_task(mlp(64, 128, 10), _digits(), optim.AdamW), 0.2), 30, rows=600, keeps="last")


def small_table_overfits() -> Job:
    x, y = table(datasets.load_diabetes(return_X_y=True))
    return Job(_task(mlp(10, 128, 128, 1), (x, (y - y.mean()) / y.std()), loss=F.mse_loss), 50, keeps="last")


def momentum_overfits() -> Job:
    task = _task(mlp(24, 96, 6), waves(), momentum, schedule="cosine")
    return Job(_mislabelled(task, 0.25), 25, 0.01, rows=1000, keeps="last")


def brief_sigmoids() -> Job:
    return Job(lr_tasks.sigmoid_plateau_momentum(), 6, 0.01, rows=3000, keeps="last")


def brief_tokens() -> Job:
    return Job(_task(lr_tasks.half_trained_adam().net, chain()), 8, 3e-4, rows=2500, keeps="best")


def brief_deep_tanh() -> Job:
    return Job(lr_tasks.deep_tanh_rmsprop(), 8, batch_size=64, rows=2500, keeps="last")


def brief_warm_up() -> Job:
    return Job(lr_tasks.residual_layernorm_adamw(), 6, 3e-4, rows=2000, keeps="best")


def brief_huber() -> Job:
    return Job(lr_tasks.regression_adagrad(), 10, 0.01, rows=1500, keeps="last")


def brief_radam() -> Job:
    return Job(lr_tasks.self_warming_radam(), 10, rows=1500, keeps="best")


def few_tokens_overfit() -> Job:
    net = nn.Sequential(nn.Embedding(12, 16), nn.Flatten(), mlp(128, 96, 12))
    return Job(_task(net, chain()), 30, rows=700, keeps="last")


def few_noisy_waves_overfit() -> Job:
    return Job(_mislabelled(_task(mlp(24, 128, 128, 6), waves(), optim.AdamW), 0.3), 30, rows=600, keeps="last")


def few_clusters_overfit() -> Job:
    return Job(_task(mlp(24, 128, 128, 6), clusters(), momentum), 40, 0.05, rows=500, keeps="last")


def few_cancer_rows_overfit() -> Job:
    task = _task(mlp(30, 64, 64, 2), table(datasets.load_breast_cancer(return_X_y=True)))
    return Job(_mislabelled(task, 0.2), 40, batch_size=16, rows=250, keeps="last")


def residual_adamw() -> Job:
    return Job(lr_tasks.residual_layernorm_adamw(), 6)


def regression_momentum() -> Job:
    return Job(lr_tasks.regression_momentum(), 12, 0.01)


def short_finetune() -> Job:
    return Job(lr_tasks.finetune_shifted_adam(), 1)


def batchnorm_sgd() -> Job:
    return Job(lr_tasks.batchnorm_plain_sgd(), 8, 0.1)


def noisy_logistic() -> Job:
    source = torch.Generator().manual_seed(0)
    x = torch.randn(40000, 20, generator=source)
    y = (x @ torch.randn(20, 4, generator=source) + 3 * torch.randn(40000, 4, generator=source)).argmax(1)
    return Job(_task(nn.Linear(20, 4), (x, y), schedule="cosine"), 3)


def summed_loss_adam() -> Job:
    return Job(_task(mlp(24, 64, 6), clusters(), loss=nn.CrossEntropyLoss(reduction="sum")), 6)


def tokens_adagrad() -> Job:
    return Job(lr_tasks.embedding_adagrad(), 5, 0.01)


def convolution_nesterov() -> Job:
    return Job(lr_tasks.conv_nesterov(), 6, 0.01)


def absolute_error_adamax() -> Job:
    return Job(lr_tasks.absolute_error_adamax(), 20, 2e-3)


def plateau_adam() -> Job:
    return Job(lr_tasks.sigmoid_plateau_adam(), 8)


def long_wide_table() -> Job:
    return Job(_task(mlp(24, 128, 128, 6), clusters()), 80, 1e-4, rows=3200, keeps="last")


def long_wrong_labels() -> Job:
    task = _mislabelled(_task(mlp(24, 96, 6), waves(), optim.AdamW, schedule="cosine"), 0.2)
    return Job(task, 60, 1e-4, rows=4000, keeps="last")


def long_tokens() -> Job:
    net = nn.Sequential(nn.Embedding(12, 16), nn.Flatten(), mlp(128, 96, 12))
    return Job(_task(net, chain(), optim.AdamW, schedule="warmup"), 25, 3e-4, keeps="last")


def long_regression() -> Job:
    return Job(_task(mlp(10, 64, 64, 1), friedman(), loss=F.l1_loss), 60, 3e-4, keeps="last")


def long_digits() -> Job:
    task = _task(mlp(64, 96, 10), _digits(), momentum, schedule="stairs")
    return Job(task, 100, 0.01, 16, keeps="last")


def long_momentum() -> Job:
    return Job(_task(mlp(24, 96, 96, 6), clusters(), momentum), 35, 0.003, keeps="last")


def long_and_kept_at_its_best() -> Job:
    return Job(_task(mlp(24, 96, 96, 6), clusters()), 35, 1e-4, keeps="best")


def long_over_much_data() -> Job:
    rows = datasets.make_classification(65000, 24, n_informative=14, n_classes=8, random_state=1)
    return Job(_task(mlp(24, 96, 96, 8), table(rows), optim.AdamW, schedule="cosine"), 4, keeps="last")


DEVELOPMENT = [
    clusters_stopped_early,
    regression_on_a_plateau,
    digits_by_accuracy,
    convolution_in_stairs,
    tokens_that_overfit,
    few_shots_shifted,
    wrong_labels,
    lstm_stopped_early,
    residual_adamw,
    regression_momentum,
    short_finetune,
    batchnorm_sgd,
    noisy_logistic,
    summed_loss_adam,
    counts_validated,
    plateau_adam,
]
HELD_OUT = [
    attention_validated,
    tiny_table,
    stopped_with_the_last_weights,
    batchnorm_validated,
    denoiser_stopped_early,
    tokens_adagrad,
    convolution_nesterov,
    absolute_error_adamax,
    memorises_wrong_labels,
    digits_overfit_by_the_end,
    small_table_overfits,
    momentum_overfits,
]
LATER = [
    brief_sigmoids,
    brief_tokens,
    brief_deep_tanh,
    brief_warm_up,
    brief_huber,
    brief_radam,
    few_tokens_overfit,
    few_noisy_waves_overfit,
    few_clusters_overfit,
    few_cancer_rows_overfit,
]
LONG = [
    long_wide_table,
    long_wrong_labels,
    long_tokens,
    long_regression,
    long_digits,
    long_momentum,
    long_and_kept_at_its_best,
    long_over_much_data,
]
JOBS = DEVELOPMENT + HELD_OUT + LATER
