"""How the time of a search and the size of a snapshot grow with the number of ranks, beside plain DDP steps.

Run it from the project's root, as `python -m tests.benchmarks.rank_scaling`.
"""

import logging
import pathlib
import tempfile
import time
import warnings

from torch import nn

import finders
import snapshot
from tests.distributed.ranks import ddp_trainer, on_ranks
from tests.kit import Classifier, seeded


def measure(folder):
    model = seeded(Classifier, rows=4096, batch_size=64)
    model.backbone = nn.Sequential(nn.Linear(5, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 8))
    ddp_trainer(max_steps=2).fit(model)
    trainer, start = ddp_trainer(max_steps=200, max_epochs=None, limit_val_batches=0), time.perf_counter()
    steps = finders.lr_find(trainer, model).steps
    searched = time.perf_counter()
    trainer.fit(model)
    trained = time.perf_counter()
    snapshot.capture(trainer, url=folder)
    return (searched - start) / steps, (trained - searched) / 200


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for count in (1, 2, 3):
        with tempfile.TemporaryDirectory() as folder:
            trial, plain = on_ranks(count, measure, folder)[0]
            size = sum(file.stat().st_size for file in pathlib.Path(folder).iterdir())
        print(
            f"{count} rank(s): {trial * 1e3:.1f} ms a trial step, {plain * 1e3:.1f} ms a DDP step, {size / 1e6:.2f} MB"
        )
