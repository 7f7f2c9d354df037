"""The tasks of `lr_tasks.py` as jobs of a fixed number of epochs, so that a larger batch means fewer steps.

`DEVELOPMENT` was in view while the constants of the efficient mode were chosen, and `HELD_OUT` was not.
"""

import lr_tasks
import torch
from lr_tasks import Task
from torch import nn, optim
from torch.nn import functional as F


class Job(Task):
    """`steps` follows from the batch size."""

    epochs = 1
    steps = property(lambda self: self.epochs * max(1, len(self.train_set[0]) // self.batch_size), lambda *_: None)


def _for_epochs(task: Task, epochs: int) -> Job:
    task.__class__, task.epochs, task.batch_size = Job, epochs, 32
    return task


def residual_adamw() -> Job:
    return _for_epochs(lr_tasks.residual_layernorm_adamw(), 6)


def regression_momentum() -> Job:
    return _for_epochs(lr_tasks.regression_momentum(), 12)


def lstm_adam() -> Job:
    return _for_epochs(lr_tasks.lstm_adam(), 5)


def short_finetune() -> Job:
    return _for_epochs(lr_tasks.finetune_shifted_adam(), 1)


def denoiser_nadam() -> Job:
    return _for_epochs(lr_tasks.denoiser_nadam(), 5)


def batchnorm_sgd() -> Job:
    return _for_epochs(lr_tasks.batchnorm_plain_sgd(), 8)


def noisy_logistic() -> Job:
    source = torch.Generator().manual_seed(0)
    x = torch.randn(60000, 20, generator=source)
    y = (x @ torch.randn(20, 4, generator=source) + 3 * torch.randn(60000, 4, generator=source)).argmax(1)
    return _for_epochs(Task(nn.Linear(20, 4), F.cross_entropy, optim.Adam, (x, y), 0, schedule="cosine"), 4)


def summed_loss_adam() -> Job:
    task = lr_tasks.self_warming_radam()
    task.make_optimizer, task.loss = optim.Adam, nn.CrossEntropyLoss(reduction="sum")
    return _for_epochs(task, 6)


def tokens_adagrad() -> Job:
    return _for_epochs(lr_tasks.embedding_adagrad(), 5)


def convolution_nesterov() -> Job:
    return _for_epochs(lr_tasks.conv_nesterov(), 6)


def absolute_error_adamax() -> Job:
    return _for_epochs(lr_tasks.absolute_error_adamax(), 30)


def plateau_adam() -> Job:
    return _for_epochs(lr_tasks.sigmoid_plateau_adam(), 8)


DEVELOPMENT = [
    residual_adamw,
    regression_momentum,
    lstm_adam,
    short_finetune,
    denoiser_nadam,
    batchnorm_sgd,
    noisy_logistic,
    summed_loss_adam,
]
HELD_OUT = [tokens_adagrad, convolution_nesterov, absolute_error_adamax, plateau_adam]
JOBS = DEVELOPMENT + HELD_OUT
