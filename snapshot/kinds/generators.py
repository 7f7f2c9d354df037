"""The global random generators. Those that objects own are found by the walk."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from snapshot._lightning.moments import Moment
from snapshot._lightning.strategies import spawns
from snapshot.graph.cells import GeneratorCell
from snapshot.graph.nodes import Value
from snapshot.job import Job
from snapshot.kinds.state import State, part


@attrs.frozen
class RandomState(State):
    name = "random"
    generators: Value = part("random", in_place=True)

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        return {"generators": global_generators(job.trainer)}


def global_generators(trainer: Any) -> dict[str, Any]:
    # A parent that forks its ranks must not start CUDA.
    return generators_in_use(None if spawns(trainer) else trainer.strategy.root_device.type)


def generators_in_use(used: str | None) -> dict[str, Any]:
    """`used` is the type of a device that is about to be used, if it has not been."""
    generators: dict[str, Any] = {"python": random.random.__self__, "torch": torch.default_generator}  # type: ignore[attr-defined]
    if "numpy" in sys.modules:
        generators["numpy"] = sys.modules["numpy"].random.mtrand._rand
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name)
        if name == used or backend.is_initialized():
            backend.init()  # or a trial would be the first to seed the generators, and then advance them
            generators |= {f"{name}:{index}": generator for index, generator in enumerate(backend.default_generators)}
    if used == "mps":
        generators["mps"] = torch.mps._get_default_mps_generator()
    return generators


@contextmanager
def generators_kept(trainer: Any) -> Iterator[None]:
    """For code that is not the user's, and may draw: a store's client does, to space its retries."""
    cells = [(generator, GeneratorCell.of(generator)) for generator in global_generators(trainer).values()]
    try:
        yield
    finally:
        for generator, cell in cells:
            cell.put_back(generator)
