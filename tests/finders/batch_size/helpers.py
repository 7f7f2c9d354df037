"""A search for the exact limit, and jobs that have one."""

import torch
from torch.utils.data import DataLoader, IterableDataset

import finders
from tests import kit
from tests.finders.helpers import variant


def exact(model, *args, flags=None, **options):
    options = {"mode": "binsearch", "margin": 0} | options
    return finders.scale_batch_size(kit.make_trainer(**flags or {}), model, *args, **options)


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def failing_if(condition, **methods):
    def loss(self, stage, batch):
        if condition(self, stage, len(batch[0])):
            run_out()
        return kit.Classifier.loss(self, stage, batch)

    return variant(loss=loss, **methods)


class Rows(IterableDataset):
    def __init__(self, count, size=None):
        self.rows, self.size = kit.Blobs(count), size

    def __iter__(self):
        return iter(DataLoader(self.rows, self.size))


def plain(count, size=2, **options):
    return DataLoader(kit.Blobs(count), batch_size=size, **options)
