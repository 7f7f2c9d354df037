"""Restarts on streams: litdata's and Hugging Face's own, and loaders that work as they do."""

import os
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from facades import AutoResume
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import Blobs, Classifier, make_trainer, seeded, steps
from tests.libraries import library

DATA = Blobs(96)


class Reads(Classifier):
    def __init__(self, make_loader):
        super().__init__()
        Reads.make_loader = staticmethod(make_loader)

    def train_dataloader(self):
        return self.make_loader()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch["x"], batch["y"]) if isinstance(batch, dict) else batch


def run(make_loader, url, crash_at=None):
    At.step, At.action = crash_at, crash
    model = seeded(Reads, make_loader)
    try:
        make_trainer(At(), AutoResume(url, every_n_steps=5), max_epochs=2).fit(model)
    except Crash:
        assert crash_at is not None
    return steps()


def assert_resumes(make_loader):
    expected = run(make_loader, "calm")
    run(make_loader, "disturbed", 12)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The (snapshot|order|script)")
        assert run(make_loader, "disturbed", 33) == expected[10:33]
        assert run(make_loader, "disturbed") == expected[30:]


@pytest.mark.integration
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_litdata(shuffle, workers):
    litdata = library("litdata")
    cache = litdata.streaming.Cache("chunks", chunk_size=16)
    for index, (x, y) in enumerate(DATA):
        cache[index] = {"x": x.clone(), "y": int(y)}
    cache.done()
    cache.merge()

    def make_loader():
        stream = litdata.StreamingDataset("chunks", shuffle=shuffle)
        return litdata.StreamingDataLoader(stream, batch_size=4, num_workers=workers)

    assert_resumes(make_loader)


@pytest.mark.integration
@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_hugging_face_stream(workers):
    table = library("datasets").Dataset.from_dict({"x": DATA.x.numpy(), "y": DATA.y.numpy()})

    def make_loader():
        stream = table.to_iterable_dataset(4).shuffle(seed=1, buffer_size=16).with_format("torch")
        return DataLoader(stream, 4, num_workers=workers)

    assert_resumes(make_loader)


def test_a_loader_that_reads_its_state_at_the_first_batch():
    class Late:
        done = start = 0

        def __iter__(self):
            self.done, self.start = self.start, 0
            while self.done < 24:
                self.done += 1
                yield DATA[4 * self.done - 4 : 4 * self.done]

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.start = state["done"]

    assert_resumes(Late)


def test_a_bucketing_sampler_resumes_exactly_or_says_so(recwarn):
    class Buckets:
        def __iter__(self):
            buckets = {}
            for index in torch.randperm(96).tolist():
                buckets.setdefault(index % 3, []).append(index)
                if len(buckets[index % 3]) == 4:
                    yield buckets.pop(index % 3)

    def make_loader():
        return DataLoader(DATA, batch_sampler=Buckets())

    warnings.simplefilter("always")
    expected = run(make_loader, "calm")
    for step in (5, 30, 35, 40):
        run(make_loader, f"at{step}", step)
        recwarn.clear()
        is_exact = run(make_loader, f"at{step}") == expected[step:]
        assert is_exact != any("could not be recovered" in str(each.message) for each in recwarn)


def test_a_stream_in_workers_that_comes_back_in_another_order_is_named():
    class Unseeded(IterableDataset):
        def __iter__(self):
            order = torch.randperm(96, generator=torch.Generator().manual_seed(os.getpid()))
            return (DATA[index] for index in order)

    def make_loader():
        return DataLoader(Unseeded(), 4, num_workers=1)

    run(make_loader, "runs", 12)
    with pytest.warns(UserWarning, match="could not be recovered"):
        run(make_loader, "runs")
