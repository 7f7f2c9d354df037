"""The global random generators that a Trainer's run draws from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.ranks import spawns
from snapshot.objects.generators import generators_in_use
from snapshot.objects.saved import SavedGenerator


def global_generators(trainer: Trainer) -> dict[str, Any]:
    # A parent that forks its ranks must not start CUDA.
    return generators_in_use(None if spawns(trainer) else trainer.strategy.root_device.type)


@contextmanager
def generators_kept(trainer: Trainer) -> Iterator[None]:
    """For code that is not the user's, and may draw: a store's client does, to space its retries."""
    states = [(generator, SavedGenerator.of(generator)) for generator in global_generators(trainer).values()]
    try:
        yield
    finally:
        for generator, saved in states:
            saved.put_back(generator)
