"""`find_num_workers` with real Trainers and workers. How near the best it comes is for `tests/benchmarks`."""

import json
import os
import signal
import time

import psutil
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import finders
import snapshot
from finders.num_workers.probe import further_on
from finders.trial import memory
from tests.finders.helpers import during_fit, unchanged
from tests.finders.num_workers.jobs import SLOW, BuiltInSetup, Job, Slow
from tests.kit import Classifier, make_trainer, no_steps, outcome, seeded, sizes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:This DataLoader will create"),
    pytest.mark.usefixtures("brief_timings"),
]


@pytest.fixture(autouse=True)
def no_process_is_left():
    def children():
        return {each.pid for each in psutil.Process().children() if "resource_tracker" not in str(each.cmdline())}

    before = children()
    yield
    assert children() <= before
    assert "__old__init__" not in vars(DataLoader)  # as Lightning leaves it after a hook has raised


def find(model, *args, trainer=None, **options):
    trainer = trainer or make_trainer(limit_val_batches=0)
    with unchanged(trainer, model, options.get("datamodule")):
        return finders.find_num_workers(trainer, model, *args, **options)


def counts(result):
    return [each.workers for each in result.trials]


def test_data_in_memory_gets_none():
    result = find(seeded(Job, num_workers=2))
    assert (result.suggestion(), result.tried, result.persistent_workers) == (0, True, False)
    assert set(sizes(trial=True)) == {8}


def test_a_slow_loader_gets_as_many_as_it_may_and_the_evidence():
    result = find(seeded(Job, SLOW), max_workers=2)
    assert (result.suggestion(), result.limited_by, counts(result)) == (2, "max_workers", [0, 1, 2])
    assert result.trials[0].waiting > 0.5 and f"{result.waiting:.0%} of a step is spent waiting" in result.reason
    assert [each.batches for each in result.trials] == [2000] * 3 and result.trials[2].memory > 0
    assert "waiting" in str(result).splitlines()[1] and "<img" in result._repr_html_()
    assert json.loads(result.to_json())["suggestion"] == 2


def test_by_default_the_cpus_are_the_limit(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    result = find(seeded(Job, SLOW))
    assert (counts(result), result.limited_by) == ([0, 1], "cpus") and "`max_workers=`" in result.reason


@pytest.mark.parametrize(
    ("name", "kind", "advice"), [("free_shared_memory", "shared_memory", "--shm-size"), ("free_physical", "memory", "")]
)
def test_no_worker_starts_where_there_is_no_room_for_its_batches(name, kind, advice, monkeypatch):
    class Large(Slow):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.x.new_zeros(1 << 20)

    class Ignores(Job):
        def loss(self, stage, batch):
            return super().loss(stage, batch[:2])

    model = seeded(Ignores)
    model.train_set = Large(seconds=SLOW)
    monkeypatch.setattr(memory, name, lambda: 50_000_000)
    result = find(model, max_workers=4)
    assert (counts(result), result.limited_by) == ([0], kind) and advice in result.reason


def start_slowly(worker):
    time.sleep(0.6)


def test_workers_that_are_slow_to_start_pay_only_if_they_persist():
    def search(**arguments):
        model = seeded(Job, 0.3, loader={"worker_init_fn": start_slowly, **arguments})
        return find(model, trainer=make_trainer(max_epochs=100, limit_train_batches=2), max_workers=2)

    result = search()
    assert (result.suggestion(), result.persistent_workers) == (0, True)
    assert "persistent_workers=True with num_workers=2" in result.reason
    result = search(persistent_workers=True)
    assert (result.suggestion(), result.persistent_workers, result.trials[2].restart_seconds) == (2, False, 0)
    assert "does not work without workers (ValueError: persistent_workers" in result.reason


def test_a_loader_that_fails_in_a_worker_gets_none():
    class Local(Slow):
        def __getitem__(self, index):
            if get_worker_info():
                raise OSError("the connection belongs to another process")
            return super().__getitem__(index)

    model = seeded(Job)
    model.train_set = Local(seconds=SLOW)
    result = find(model)
    assert (result.suggestion(), result.limited_by) == (0, "failure")
    assert "(OSError: the connection belongs to another process)" in result.reason


@pytest.mark.parametrize("is_signal_missed", [False, True])
def test_a_worker_that_is_killed_rules_out_its_count(is_signal_missed, monkeypatch):
    if is_signal_missed:
        monkeypatch.setattr("torch.utils.data._utils.signal_handling._error_if_any_worker_fails", lambda: None)

    class Greedy(Slow):
        def __getitem__(self, index):
            if get_worker_info() and get_worker_info().id:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    model = seeded(Job)
    model.train_set = Greedy(seconds=SLOW)
    result = find(model, max_workers=4)
    assert (counts(result), result.limited_by) == ([0, 1, 2], "failure")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_the_step_comes_through_with_the_workers_ended(error):
    class Fails(Job):
        def training_step(self, batch, batch_idx):
            if self.hparams.num_workers:
                raise error("mine")
            return super().training_step(batch, batch_idx)

    trainer, model = make_trainer(), seeded(Fails, SLOW)
    with unchanged(trainer, model), pytest.raises(error, match="mine"):
        finders.find_num_workers(trainer, model)


def test_data_that_is_broken_at_any_count_raises_its_own_error():
    model = seeded(Job)
    model.train_set.y = model.train_set.y[:0]
    with pytest.raises(IndexError):
        find(model)


class Stream(IterableDataset):
    def __init__(self, splits, seconds, count=32):
        self.rows, self.splits, self.seconds = Slow(count=count), splits, seconds

    def __iter__(self):
        info = get_worker_info() if self.splits else None
        for index in range(info.id if info else 0, len(self.rows), info.num_workers if info else 1):
            time.sleep(self.seconds)
            yield self.rows[index]


def test_a_stream_that_splits_itself_gets_workers(monkeypatch):
    monkeypatch.setattr("finders.num_workers.streams._SECONDS_TO_LOOK", 0.1)
    loader = DataLoader(Stream(True, SLOW / 8, 4000), 8)
    result = find(seeded(), loader, max_workers=2)
    assert (result.suggestion(), loader.num_workers) == (2, 0) and "counts as 1,000 batches" in result.reason


@pytest.mark.parametrize("seconds", [0, 0.005])
def test_one_that_does_not_is_named_even_if_it_needs_none(seconds):
    result = find(seeded(), DataLoader(Stream(False, seconds), 8, num_workers=2), max_workers=4)
    assert max(counts(result)) <= 1 and "more workers would repeat the samples of Stream" in result.reason
    assert {each.batches for each in result.trials} == {4} and "counts as" not in result.reason


def test_a_stream_for_validation_counts_if_it_shares_the_attribute():
    class Shares(Job):
        def val_dataloader(self):
            return DataLoader(Stream(False, 0), 8, num_workers=self.hparams.num_workers)

    result = find(seeded(Shares, SLOW), trainer=make_trainer(), max_workers=4)
    assert max(counts(result)) == 1 and "repeat the samples of Stream in validation" in result.reason


def test_data_that_can_be_read_only_once_is_left_unread():
    class Once(IterableDataset):
        def __init__(self):
            self.rows = (row for row in Slow())

        def __iter__(self):
            return self.rows

    with no_steps(), pytest.warns(UserWarning, match="rows"):
        result = finders.find_num_workers(make_trainer(), seeded(), DataLoader(data := Once(), 8))
    assert (result.suggestion(), result.tried, len(list(data))) == (0, False, 32)


def test_a_loader_that_setup_builds_follows_an_attribute_of_any_name():
    result = find(seeded(), datamodule=BuiltInSetup(), attr_name="workers", max_workers=2)
    assert result.suggestion() == 2


def test_each_of_several_loaders_gets_the_count(monkeypatch):
    class Pairs(Job):
        def training_step(self, batch, batch_idx):
            return self.loss("train", batch["a"]) + self.loss("train", batch["b"])

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    result = find(seeded(Pairs), {name: DataLoader(Slow(SLOW / 2), 8) for name in "ab"})
    assert (result.suggestion(), result.limited_by) == (1, "cpus") and "3 CPUs for 2 loaders" in result.reason


@pytest.mark.integration
def test_workers_that_are_not_forked():
    loader = DataLoader(
        TensorDataset(Slow().x, Slow().y), 32, num_workers=1, multiprocessing_context="spawn", timeout=100
    )
    result = find(seeded(), loader, max_workers=1)
    assert (result.suggestion(), counts(result)) == (0, [0, 1]) and result.trials[1].restart_seconds > 0.5


def test_a_time_limit_keeps_the_current_number_until_there_is_evidence():
    result = find(seeded(Job, SLOW, num_workers=3), time_limit=0.01)
    assert (result.suggestion(), result.cut_short, result.tried, result.limited_by) == (3, True, False, "time")
    assert result.plot() is not None


def test_a_search_in_mid_epoch_leaves_the_run_and_its_workers_alone():
    def run(search):
        model = seeded(Job, num_workers=1, loader={"persistent_workers": True})
        found = during_fit(search, model, nth=2)
        return found, outcome(model.trainer, model)

    found, *searched = run(lambda trainer, model: finders.find_num_workers(trainer, model, max_workers=2))
    assert found.tried and searched == list(run(lambda *_: None)[1:])


def test_inside_a_trial_it_gives_the_current_number():
    found = []

    class Asks(pl.Callback):
        def on_train_start(self, trainer, model):
            found.append(finders.find_num_workers(trainer, model))

    find(seeded(Job), trainer=make_trainer(Asks()), max_workers=0)
    assert {(each.suggestion(), each.tried) for each in found} == {(0, False)}


def test_later_trials_load_other_batches_but_ordered_data_stays_near_its_middle():
    def first_batches(loaded, **arguments):
        loader = DataLoader(range(1000), generator=torch.Generator().manual_seed(0), **arguments)
        return [each.item() for each in further_on(loader, loaded, 1000)][:25]

    assert not set(first_batches(0, shuffle=True)) & set(first_batches(25, shuffle=True))
    assert [first_batches(loaded)[0] for loaded in (0, 25, 700)] == [484, 509, 514]


def stall(worker):
    time.sleep(1000)


@pytest.mark.parametrize("time_limit", [None, 2])
def test_a_worker_that_never_answers_does_not_hold_up_the_search(time_limit, monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.5)  # until a worker is terminated
    monkeypatch.setattr("finders.num_workers.probe._STALLED", 1000 if time_limit else 0.2)
    result = find(seeded(Job, SLOW, loader={"worker_init_fn": stall}), time_limit=time_limit)
    assert (result.suggestion(), result.limited_by) == (0, "time" if time_limit else "failure")


def test_a_zero_that_means_some_is_not_suggested():
    class Automatic(Job):
        def train_dataloader(self):
            return DataLoader(self.train_set, 8, num_workers=self.hparams.num_workers or 2)

    result = find(seeded(Automatic), max_workers=1)
    assert result.suggestion() == 1 and "it has some even if `num_workers` is 0" in result.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "`num_workers` is on neither Classifier.*`attr_name=`"),
        ({"attr_name": "limit"}, "has the same workers whatever `limit` is"),
        ({"attr_name": "workers", "max_workers": -1}, "max_workers=-1 cannot be used"),
        ({"attr_name": "workers", "time_limit": "soon"}, "time_limit='soon' cannot be used"),
        ({"train_dataloaders": range(3)}, "a range, is no DataLoader"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(arguments, message):
    with no_steps(), pytest.raises(snapshot.UsageError, match=message):
        finders.find_num_workers(make_trainer(), Classifier(), **arguments)


def test_an_empty_loader_is_refused():
    with pytest.raises(snapshot.UsageError, match="train loader is empty"):
        finders.find_num_workers(make_trainer(), Classifier(), DataLoader([]))
