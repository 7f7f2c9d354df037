"""What a model of many small tensors adds to a whole search and to a save.

    python -m tests.benchmarks.many_tensors

ResNet-152 has 467 parameter tensors, and this model 1,000. Its step is tiny, so that the snapshots weigh the most.
"""

import logging
import statistics
import tempfile
import time
import warnings

import torch
from torch import nn

import facades
from tests.kit import Classifier, make_trainer, seeded


class Deep(Classifier):
    def __init__(self):
        super().__init__(rows=640)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(500))

    def forward(self, x):
        x = self.backbone(x)
        for block in self.blocks:
            x = x + 0.01 * block(x)
        return self.head(x)


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def fit(*callbacks):
    return seconds(lambda: make_trainer(*callbacks, max_steps=40, limit_val_batches=0).fit(seeded(Deep)))


def one_save():
    with tempfile.TemporaryDirectory() as folder:
        return (fit(facades.AutoResume(folder, every_n_steps=4)) - fit()) / 11


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    measures = {
        "A step": lambda: fit() / 40,
        "tune()": lambda: seconds(lambda: facades.tune(make_trainer(), seeded(Deep))),
        "A save, with its write": one_save,
    }
    for name, measure in measures.items():
        print(f"{name}: {statistics.median(measure() for _ in range(3)):.3f} s of CPU time", flush=True)
