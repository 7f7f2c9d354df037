"""The global random generators that a Trainer's run draws from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.ranks import spawns
from snapshot.errors import listing, warn
from snapshot.objects.generators import generators_in_use, host_generators
from snapshot.objects.saved import SavedGenerator


def global_generators(trainer: Trainer) -> dict[str, Any]:
    return generators_in_use(own_device(trainer))


def own_device(trainer: Trainer) -> torch.device:
    """The device that this process trains on. A parent that forks its ranks must not start theirs."""
    return torch.device("cpu") if spawns(trainer) else trainer.strategy.root_device


def warn_of_rnn_dropout(trainer: Trainer, what: str) -> None:
    """Warn that an RNN's dropout is not exact: cuDNN hides its state, and seeds it anew when a generator is set."""
    if trainer.strategy.root_device.type != "cuda" or not torch.backends.cudnn.enabled or not trainer.global_step:
        return
    modules = trainer.lightning_module.named_modules()
    names = [
        f"model.{name}"
        for name, each in modules
        if isinstance(each, torch.nn.RNNBase) and each.dropout and each.num_layers > 1
    ]
    if names:
        warn(
            f"After {what}, the dropout inside {listing(names)} draws other masks than an unbroken run would, as cuDNN "
            "hides its state. For an exact run, put nn.Dropout between single layers."
        )


@contextmanager
def generators_kept() -> Iterator[None]:
    """Take back a block's draws on the host. A store's client draws, to space its retries."""
    states = [(generator, SavedGenerator.of(generator)) for generator in host_generators().values()]
    try:
        yield
    finally:
        for generator, saved in states:
            saved.put_back(generator)
