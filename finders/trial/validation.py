"""Validation in a shortened run: a large set is sampled, alike in every trial."""

import math
import random
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from finders.trial.workers import is_stream
from snapshot.adapter import Stage, module_for
from snapshot.interface import Loader, Trainer, batch_size_of, length_of
from snapshot.live.resizing import altered


class Spread:
    """Mixes a long validation loader once, so that its first batches come from all over a sorted set."""

    def __init__(self) -> None:
        self._orders: dict[int, list[Any]] = {}

    def __call__(self, number: int, loader: Loader, most_samples: float) -> Loader:
        batches = loader.batch_sampler if isinstance(loader, DataLoader) and not is_stream(loader) else None
        if type(batches) is not BatchSampler or not most_samples < length_of(batches.sampler) < math.inf:
            return loader
        if number not in self._orders:
            self._orders[number] = list(batches.sampler)
            random.Random(0).shuffle(self._orders[number])
        return altered(loader, batch_sampler=BatchSampler(self._orders[number], batches.batch_size, batches.drop_last))


def validate(trainer: Trainer, most_samples: float, usual_size: float) -> float:
    """Validate as in mid-fit, on the first batches of each loader. Return how many times longer a whole one is."""
    stage, connector = Stage(trainer, "val"), trainer._logger_connector
    first_loop_iter = connector._first_loop_iter
    trainer.validating = True
    module_for(trainer, "trainer.call")._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
    stage.loop.setup_data()
    whole = list(stage.loop._max_batches)
    wanted = [math.ceil(most_samples / (batch_size_of(each) or usual_size)) for each in stage.loaders or []]
    stage.loop._max_batches = sampled = list(map(min, whole, wanted))
    stage.loop.run()
    stage.loop._max_batches = whole
    trainer.training = True
    connector._first_loop_iter = first_loop_iter
    return sum(whole) / sum(sampled) if 0 < sum(whole) < math.inf else 1.0
