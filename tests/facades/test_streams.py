"""Restarts on streams: litdata's and Hugging Face's own, and loaders that work as they do."""

import collections
import contextlib
import functools
import itertools
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from facades import AutoResume
from tests.facades.test_auto_resume import At, Crash, crash
from tests.kit import Blobs, Classifier, make_trainer, seeded, steps
from tests.libraries import library

DATA = Blobs(96)
WITH_IS_A_LOOP = sys.version_info >= (3, 14)  # on the stack, a file in a `with` then looks like one in a `for`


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


class Stream(IterableDataset):
    def __init__(self, samples, data):
        type(self).samples, self.data = staticmethod(samples), data

    def __iter__(self):
        return self.samples(self.data)


def rows_by_number(data):
    for index in torch.randperm(96).tolist():
        row = data[index]
        yield torch.as_tensor(row[:5]).clone(), index % 3


def rows_by_a_tensor(data):
    for index in torch.randperm(3 * 96) % 96:
        yield torch.as_tensor(data[index][:5]), int(index) % 3


ROWS = None


def rows_in_turn(data):
    for shard in torch.randperm(4).tolist():
        for row in (ROWS if data is None else data)[24 * shard : 24 * shard + 24]:
            yield torch.as_tensor(row[:5]), shard % 3


def batches_that_wait_for_the_next_sample(data):
    """As webdataset's do."""
    batch = []
    for sample in ((data[index][:5].clone(), index % 3) for index in torch.randperm(96).tolist()):
        if len(batch) == 4:
            yield torch.utils.data.default_collate(batch)
            batch = []
        batch.append(sample)
    yield torch.utils.data.default_collate(batch)


WIDE = torch.cat([DATA.x, torch.zeros(96, 25_000)], 1)  # large data, of which a snapshot has no copy
FORMS = {
    "tensor": torch.clone,
    "array": lambda rows: rows.numpy().copy(),
    "tensors": lambda rows: [each.clone() for each in rows],
    "lists": lambda rows: rows[:, :5].tolist(),
}


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("samples", [rows_by_number, rows_by_a_tensor])
def test_finding_the_place_in_a_stream_leaves_its_data_as_it_is(samples, form, is_global):
    data = FORMS[form](WIDE)
    assert_resumes(lambda: DataLoader(Stream(lambda _: samples(data), None if is_global else data), 4))
    assert [list(row[:5]) for row in data] == DATA.x.tolist()


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("form", ["tensor", "array"])
def test_a_loop_over_a_part_of_the_data_resumes_exactly_or_says_so(form, is_global, recwarn, monkeypatch):
    def make_loader():
        return DataLoader(Stream(rows_in_turn, None if is_global else data), 4)

    warnings.simplefilter("always")
    data = FORMS[form](WIDE)
    monkeypatch.setitem(globals(), "ROWS", data if is_global else None)
    expected = run(make_loader, "calm")
    run(make_loader, "disturbed", 12)
    is_exact = run(make_loader, "disturbed") == expected[10:]
    assert is_exact != any("could not be recovered" in str(each.message) for each in recwarn)
    assert [list(row[:5]) for row in data] == DATA.x.tolist()


def test_a_global_order_that_is_shuffled_in_place_is_put_back(monkeypatch):
    def samples(_):
        ROWS[:] = torch.randperm(96).tolist()
        yield from (DATA[index] for index in ROWS)

    monkeypatch.setitem(globals(), "ROWS", [])
    assert_resumes(lambda: DataLoader(Stream(samples, None), 4))


def tokens_packed_in_a_tensor(_):
    left = torch.zeros(0)
    for index in np.random.permutation(400):
        left = torch.cat([left, torch.full((1 + index % 7,), index / 400)])
        while len(left) >= 5:
            yield left[:5], 0
            left = left[5:]


def views_of_one_buffer(_):
    buffer = torch.empty(6)
    x, y = buffer[:5], buffer[5]
    for _ in range(96):
        buffer.normal_()
        yield x.clone(), int(y > 0)


def an_order_that_a_partial_holds(_):
    order = torch.randperm(96).tolist()
    yield from map(functools.partial(lambda order, place: DATA[order[place]], order), range(96))


def shuffled_files_that_are_read_whole(_):
    for number in torch.randperm(8).tolist():
        with open(f"shard-{number}") as file:
            lines = file.readlines()
            for line in lines:
                yield DATA[int(line)]


class Counts:
    def __init__(self, _):
        self.order, self.place = torch.randperm(96).tolist(), random.randrange(4)

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        if self.place > 96:
            raise StopIteration
        return DATA[self.order[self.place - 1]]


def write_shards():
    for number in range(8):
        Path(f"shard-{number}").write_text("\n".join(map(str, range(number, 96, 8))))


@pytest.mark.parametrize(
    "samples",
    [
        tokens_packed_in_a_tensor,
        views_of_one_buffer,
        an_order_that_a_partial_holds,
        pytest.param(shuffled_files_that_are_read_whole, marks=pytest.mark.skipif(WITH_IS_A_LOOP, reason="it warns")),
        Counts,
    ],
)
def test_a_stream_as_people_write_it(samples):
    write_shards()
    assert_resumes(lambda: DataLoader(Stream(samples, None), 4))


def in_the_order_of_a_tuple(_):
    order = tuple(torch.randperm(96).tolist())
    for index in order:
        yield DATA[index]


def test_a_sample_that_waits_in_a_variable_keeps_its_label():
    assert_resumes(lambda: DataLoader(Stream(batches_that_wait_for_the_next_sample, DATA.x), None))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        for x, y in self.loader:
            yield x.clone(), y


def test_a_loader_inside_a_generator_keeps_its_order():
    assert_resumes(lambda: Wrapper(DataLoader(DATA, 4, shuffle=True)))


def lines_of_shuffled_files(_):
    for number in torch.randperm(8).tolist():
        with open(f"shard-{number}") as file:
            yield from (DATA[int(line)] for line in file)


class Helper:
    __module__ = "a_library"

    def __init__(self, *items):
        self.items = list(items)


def through_a_librarys_buffer(_):
    buffer = Helper()
    for index in torch.randperm(96).tolist():
        buffer.items.append(index)
        if len(buffer.items) > 8:
            yield DATA[buffer.items.pop(0)]


def through_a_librarys_transforms(_):
    transforms = Helper(abs)
    for index in torch.randperm(96).tolist():
        yield DATA[transforms.items[0](index)]


def test_a_librarys_helper_that_holds_no_samples_need_not_be_stored():
    assert_resumes(lambda: DataLoader(Stream(through_a_librarys_transforms, None), 4))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: DataLoader(Stream(through_a_librarys_buffer, None), 4),
        pytest.param(lambda: Wrapper(DataLoader(DATA, 4, True, num_workers=1)), marks=pytest.mark.integration),
        lambda: DataLoader(Stream(lines_of_shuffled_files, None), 4),
        lambda: DataLoader(Stream(in_the_order_of_a_tuple, None), 4),
    ],
)
def test_a_place_in_a_hidden_worker_a_file_a_tuple_or_a_librarys_buffer_is_said_to_be_lost(make_loader):
    write_shards()
    run(make_loader, "disturbed", 12)
    with pytest.warns(UserWarning, match="could not be recovered"):
        run(make_loader, "disturbed")


class Order:
    def __init__(self, make):
        type(self).make = staticmethod(make)

    def __len__(self):
        return 88

    def __iter__(self):
        return self.make(torch.randperm(96).tolist())


def first_of(order):
    yield from itertools.islice(order, 88)


@pytest.mark.parametrize("make", [lambda order: itertools.islice(order, 88), first_of])
def test_a_sampler_that_cuts_its_order_short_loses_no_batch(make):
    assert_resumes(lambda: DataLoader(DATA, 4, sampler=Order(make)))


HIDDEN = {
    "a tuple": lambda order: iter(tuple(order[:88])),
    "pairs": lambda order: itertools.chain(*zip(order[:44], order[52:], strict=True)),
    "a closure": lambda order: map(lambda place: order[place], range(88)),  # noqa: C417
    "an array's method": lambda order: map(np.array(order).item, range(88)),
    "an array's flat view": lambda order: np.array(order[:88]).flat,
    "a deque": lambda order: iter(collections.deque(order[:88])),
    "a set": lambda order: iter(set(order[:88])),
}


@pytest.mark.parametrize("make", HIDDEN.values(), ids=HIDDEN)
def test_a_samplers_place_in_an_order_that_cannot_be_overwritten_is_said_to_be_lost(make):
    run(make_loader := lambda: DataLoader(DATA, 4, sampler=Order(make)), "disturbed", 12)
    with pytest.warns(UserWarning, match="could not be recovered"):
        run(make_loader, "disturbed")


@pytest.mark.parametrize("kind", [name for name in HIDDEN if name != "a deque"])
def test_a_samplers_place_in_such_an_order_is_found_if_that_is_fixed(kind):
    assert_resumes(lambda: DataLoader(DATA, 4, sampler=Order(lambda _: HIDDEN[kind](list(range(96))))))


class Rollouts(Classifier):
    """Its stream fills lists of the model's, goes through them and empties them, as that of a policy gradient does."""

    def __init__(self, loop, is_drawn):
        super().__init__()
        self.loop, self.is_drawn, self.states, self.actions = loop, is_drawn, [], []

    def samples(self):
        for _ in range(2):
            for index in torch.randperm(96)[: random.randrange(41, 45) if self.is_drawn else 44]:
                self.states.append(DATA.x[index].clone())
                self.actions.append(DATA.y[index].clone())
            if self.loop == "zip":
                yield from zip(self.states, self.actions, strict=True)
            elif self.loop == "handed over":
                states, actions, self.states, self.actions = self.states, self.actions, [], []
                yield from zip(states, actions, strict=True)
            elif self.loop == "range":
                for index in range(len(self.states)):
                    yield self.states[index], self.actions[index]
            else:
                states, actions = torch.stack(self.states), torch.stack(self.actions)
                for index in torch.randperm(len(states)).tolist():
                    yield states[index], actions[index]
            self.states.clear()
            self.actions.clear()

    def train_dataloader(self):
        return DataLoader(Experience(self.samples), 4)


class Experience(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return self.samples()


@pytest.mark.filterwarnings("error:The (snapshot|order)")
@pytest.mark.parametrize("crash_at", [4, 16, 27])
@pytest.mark.parametrize(
    ("loop", "is_drawn"), [("zip", False), ("zip", True), ("range", False), ("stack", False), ("handed over", False)]
)
def test_a_stream_that_fills_the_models_lists(loop, is_drawn, crash_at):
    def weights(url, crash_at=None):
        At.step, At.action, model = crash_at, crash, seeded(Rollouts, loop, is_drawn)
        with contextlib.suppress(Crash):
            make_trainer(At(), AutoResume(url, every_n_steps=3), max_epochs=2).fit(model)
        return [each.tolist() for each in model.parameters()]

    weights("disturbed", crash_at)
    assert weights("disturbed") == weights("calm")
