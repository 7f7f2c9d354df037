"""Small training jobs that differ in architecture, optimizer, loss, scale, schedule and length.

`DEVELOPMENT` was in view while the default rule's constants were chosen. `HELD_OUT` was not; keep it that way, or move
the task.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import pytorch_lightning as pl
import torch
from sklearn import datasets
from torch import Tensor, nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

Data = tuple[Tensor, Tensor]

SCHEDULES: dict[str, Callable[[optim.Optimizer, int], lr_scheduler.LRScheduler]] = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "stairs": lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4]),
    "warmup": lambda optimizer, steps: lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (1 - step / steps) / 0.9)
    ),
}
momentum = partial(optim.SGD, momentum=0.9)


class Task(pl.LightningModule):
    """An ordinary module, to be trained for `steps` steps. `lr` is a placeholder."""

    def __init__(
        self,
        net: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        optimizer: Callable[..., optim.Optimizer],
        data: Data,
        steps: int,
        batch_size: int = 32,
        schedule: str | None = None,
    ) -> None:
        super().__init__()
        self.net, self.loss, self.make_optimizer = net, loss, optimizer
        self.steps, self.batch_size, self.schedule, self.lr = steps, batch_size, schedule, 1e-3
        order = torch.randperm(len(data[0]), generator=_source())
        cut = max(len(order) * 4 // 5, len(order) - 500)
        self.train_set, self.val_set = (tuple(column[rows] for column in data) for rows in (order[:cut], order[cut:]))

    def training_step(self, batch: Data, batch_idx: int) -> Tensor:
        return self.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters(), lr=self.lr)
        if self.schedule is None:
            return {"optimizer": optimizer}
        scheduler = SCHEDULES[self.schedule](optimizer, self.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self) -> DataLoader:
        rows: Any = range(len(self.train_set[0]))
        return DataLoader(rows, self.batch_size, shuffle=True, drop_last=True, collate_fn=self._gather)

    def _gather(self, rows: list[int]) -> tuple[Tensor, ...]:
        index = torch.tensor(rows)
        return tuple(column[index] for column in self.train_set)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Apply(nn.Module):
    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any) -> Tensor:
        return self.function(x)


class Signum(optim.Optimizer):
    """Steps by the sign of the momentum (Bernstein et al., 2018)."""

    def __init__(self, parameters: Any, lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
                weight.data.add_(mean.sign(), alpha=-group["lr"])
        return loss


def _source() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def mlp(*widths: int, act: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def _tokens() -> nn.Module:
    return nn.Sequential(nn.Embedding(12, 8), nn.Flatten(), mlp(64, 48, 12))


def table(pair: Any, standardise: bool = True) -> Data:
    x, y = torch.tensor(pair[0], dtype=torch.float32), torch.tensor(pair[1])
    return (x - x.mean(0)) / x.std(0) if standardise else x, y.float()[:, None] if y.is_floating_point() else y


@cache
def clusters() -> Data:
    return table(datasets.make_classification(8000, 24, n_informative=12, n_classes=6, class_sep=1.5, random_state=0))


@cache
def friedman() -> Data:
    return table(datasets.make_friedman1(5000, noise=0.5, random_state=0))


@cache
def waves() -> Data:
    """Noisy sine waves of 24 samples, labelled by which of six frequencies they have."""
    source = _source()
    label, phase = torch.randint(6, (5000,), generator=source), 6.3 * torch.rand(5000, 1, generator=source)
    clean = torch.sin((label[:, None] + 1) * 0.25 * torch.arange(24) + phase)
    return clean + 0.7 * torch.randn(5000, 24, generator=source), label


@cache
def chain() -> Data:
    """Eight tokens of a second-order Markov chain, and the ninth."""
    source = _source()
    odds = (2 * torch.randn(12, 1, 12, generator=source) + 2 * torch.randn(12, 12, 12, generator=source)).softmax(-1)
    tokens = list(torch.randint(12, (2, 12000), generator=source))
    for _ in range(7):
        tokens.append(torch.multinomial(odds[tokens[-2], tokens[-1]], 1, generator=source)[:, 0])
    return torch.stack(tokens[:-1], 1), tokens[-1]


def _trained(task: Task, steps: int, rate: float) -> nn.Module:
    optimizer, (x, y) = optim.Adam(task.parameters(), rate), task.train_set
    for rows in torch.randint(len(x), (steps, 32)):
        task.training_step((x[rows], y[rows]), 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    return task.net


def residual_layernorm_adamw() -> Task:
    blocks = (Residual(nn.LayerNorm(32), mlp(32, 64, 32, act=nn.GELU)) for _ in range(2))
    net = nn.Sequential(nn.Linear(24, 32), *blocks, nn.Linear(32, 6))
    return Task(net, F.cross_entropy, optim.AdamW, clusters(), 1200, schedule="warmup")


def regression_momentum() -> Task:
    return Task(mlp(10, 48, 48, 1), F.mse_loss, momentum, friedman(), 2000)


def lstm_adam() -> Task:
    cell = nn.LSTM(3, 24, batch_first=True)
    net = nn.Sequential(nn.Unflatten(1, (8, 3)), cell, Apply(lambda out: out[0][:, -1]), nn.Linear(24, 6))
    return Task(net, F.cross_entropy, optim.Adam, waves(), 800)


def conv_nesterov() -> Task:
    net = nn.Sequential(
        *(nn.Unflatten(1, (1, 24)), nn.Conv1d(1, 12, 7), nn.ReLU(), nn.Conv1d(12, 12, 7), nn.ReLU()),
        *(Apply(lambda h: h.mean(2)), nn.Linear(12, 6)),
    )
    return Task(net, F.cross_entropy, partial(momentum, nesterov=True), waves(), 1200, schedule="stairs")


def embedding_adagrad() -> Task:
    return Task(_tokens(), F.cross_entropy, optim.Adagrad, chain(), 2500)


def raw_features_sgd() -> Task:
    x, y = clusters()
    return Task(mlp(24, 48, 6), F.cross_entropy, optim.SGD, (100 * x, y), 3000, batch_size=16)


def deep_tanh_rmsprop() -> Task:
    return Task(mlp(24, *[32] * 5, 6, act=nn.Tanh), F.cross_entropy, optim.RMSprop, waves(), 1500, batch_size=64)


def short_dropout_adam() -> Task:
    net = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 2))
    return Task(net, F.cross_entropy, optim.Adam, table(datasets.load_breast_cancer(return_X_y=True)), 200, 16)


def tiny_loss_sgd() -> Task:
    net = mlp(24, 48, 6, act=nn.SiLU)
    return Task(net, lambda out, y: 1e-3 * F.cross_entropy(out, y), momentum, clusters(), 1500, 8, "cosine")


def finetune_shifted_adam() -> Task:
    x, y = clusters()
    net = _trained(Task(mlp(24, 64, 64, 6), F.cross_entropy, optim.Adam, (x, y), 0), 400, 3e-3)
    shifted = x + 0.8 * x.roll(1, 1) + 0.5
    return Task(net, F.cross_entropy, optim.Adam, (shifted, y), 600, batch_size=16, schedule="warmup")


def attention_adam() -> Task:
    net = nn.Sequential(
        *(nn.Unflatten(1, (4, 6)), nn.Linear(6, 24), nn.TransformerEncoderLayer(24, 2, 48, 0.1, batch_first=True)),
        *(nn.Flatten(), nn.Linear(96, 6)),
    )
    return Task(net, F.cross_entropy, optim.Adam, waves(), 800, batch_size=16, schedule="cosine")


def absolute_error_adamax() -> Task:
    return Task(mlp(10, 64, 1, act=nn.ELU), F.l1_loss, optim.Adamax, friedman(), 2000)


def batchnorm_plain_sgd() -> Task:
    net = nn.Sequential(nn.Linear(24, 64), nn.BatchNorm1d(64), nn.ReLU(), mlp(64, 32, 6))
    return Task(net, F.cross_entropy, optim.SGD, clusters(), 2000, batch_size=64, schedule="stairs")


def denoiser_nadam() -> Task:
    x, _ = clusters()
    noisy = x + 0.3 * torch.randn(x.shape, generator=_source())
    return Task(mlp(24, 64, 12, 64, 24, act=nn.LeakyReLU), F.smooth_l1_loss, optim.NAdam, (noisy, x), 1000)


def hinge_adadelta() -> Task:
    return Task(mlp(24, 48, 6), F.multi_margin_loss, optim.Adadelta, waves(), 1500)


def poisson_momentum() -> Task:
    x, y = friedman()
    counts = torch.poisson(y.clamp(min=0), generator=_source())
    return Task(mlp(10, 32, 1, act=nn.Tanh), F.poisson_nll_loss, momentum, (x, counts), 3000, batch_size=16)


def self_warming_radam() -> Task:
    return Task(mlp(24, 64, 6), F.cross_entropy, optim.RAdam, clusters(), 1500)


def half_trained_adam() -> Task:
    net = _trained(Task(_tokens(), F.cross_entropy, optim.Adam, chain(), 0), 300, 2e-3)
    return Task(net, F.cross_entropy, optim.Adam, chain(), 1500)


def half_trained_momentum() -> Task:
    net = _trained(Task(mlp(24, 64, 64, 6), F.cross_entropy, optim.Adam, clusters(), 0), 200, 1e-3)
    return Task(net, F.cross_entropy, momentum, clusters(), 1500, schedule="cosine")


def tokens_signum() -> Task:
    return Task(_tokens(), F.cross_entropy, Signum, chain(), 2000)


def sigmoid_plateau_momentum() -> Task:
    return Task(mlp(24, 32, 32, 6, act=nn.Sigmoid), F.cross_entropy, momentum, clusters(), 2000)


def brief_warm_up_adamw() -> Task:
    return Task(mlp(24, 64, 6), F.cross_entropy, optim.AdamW, clusters(), 100, schedule="warmup")


def waves_adafactor() -> Task:
    return Task(mlp(24, 48, 48, 6), F.cross_entropy, optim.Adafactor, waves(), 1000)


def half_trained_regression_rmsprop() -> Task:
    net = _trained(Task(mlp(10, 48, 48, 1), F.mse_loss, optim.Adam, friedman(), 0), 400, 3e-3)
    return Task(net, F.mse_loss, optim.RMSprop, friedman(), 1500, schedule="cosine")


def clusters_signum() -> Task:
    return Task(mlp(24, 64, 64, 6), F.cross_entropy, Signum, clusters(), 1200, schedule="warmup")


def sigmoid_plateau_adam() -> Task:
    return Task(mlp(24, *[32] * 4, 6, act=nn.Sigmoid), F.cross_entropy, optim.Adam, waves(), 1500)


def regression_adagrad() -> Task:
    return Task(mlp(10, 48, 48, 1), F.huber_loss, optim.Adagrad, friedman(), 1500)


def long_tokens_momentum() -> Task:
    return Task(_tokens(), F.cross_entropy, momentum, chain(), 5000)


DEVELOPMENT = [
    residual_layernorm_adamw,
    regression_momentum,
    lstm_adam,
    conv_nesterov,
    embedding_adagrad,
    raw_features_sgd,
    deep_tanh_rmsprop,
    short_dropout_adam,
    tiny_loss_sgd,
    finetune_shifted_adam,
    attention_adam,
    absolute_error_adamax,
    batchnorm_plain_sgd,
    denoiser_nadam,
    hinge_adadelta,
    poisson_momentum,
    self_warming_radam,
    half_trained_adam,
    half_trained_momentum,
    tokens_signum,
    sigmoid_plateau_momentum,
    brief_warm_up_adamw,
    half_trained_regression_rmsprop,
]
HELD_OUT = [
    waves_adafactor,
    clusters_signum,
    sigmoid_plateau_adam,
    regression_adagrad,
    long_tokens_momentum,
]
TASKS = DEVELOPMENT + HELD_OUT
