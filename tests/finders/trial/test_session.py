"""What a search holds, where it keeps it, and how it ends."""

import gc
import logging
import multiprocessing.util
import signal
import tempfile
import warnings
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import finders
import snapshot
from finders.trial import session
from tests import kit
from tests.finders.helpers import At, find_nothing, find_rate, find_size, unchanged, variant

searches = pytest.mark.parametrize("search", [find_rate, find_size])


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    multiprocessing.util.get_temp_dir()  # settled first: in this folder, the workers' socket paths would be too long
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def failing(fault):
    class Fails(kit.Classifier):
        def on_after_backward(self):
            if finders.in_trial() and len(kit.steps(trial=True)) == 4:
                fault()

    return kit.seeded(Fails)


def throw(error):
    raise error


FAULTS = {
    "error": (KeyError, lambda: throw(KeyError("typo"))),
    "runtime error": (RuntimeError, lambda: throw(RuntimeError("shapes do not match"))),
    "exit": (SystemExit, lambda: throw(SystemExit(3))),
    "Ctrl-C": (KeyboardInterrupt, lambda: signal.raise_signal(signal.SIGINT)),
}


@searches
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_reaches_the_caller_with_everything_back(search, name, temporary, tmp_path):
    kind, fault = FAULTS[name]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer, model = kit.make_trainer(logger=True, enable_checkpointing=True), failing(fault)
    try:
        with unchanged(trainer, model), pytest.raises(kind) as caught:
            search(trainer, model, snapshot_url="place/inside")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert type(caught.value) is kind
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == list(temporary.iterdir()) == []
    assert not Path("place/inside").exists()
    assert not (trainer.interrupted or finders.in_trial())
    assert search(trainer, model).tried


@searches
def test_a_fit_goes_on_after_a_search_in_it_has_failed(search):
    def caught(trainer, model):
        with pytest.raises(KeyError):
            search(trainer, model)

    def fit(search):
        trainer = kit.make_trainer(At("on_train_batch_end", search, 7), accumulate_grad_batches=3)
        trainer.fit(model := failing(FAULTS["error"][1]))
        return kit.outcome(trainer, model)

    assert fit(caught) == fit(find_nothing)


@pytest.mark.integration
def test_fifty_searches_leave_nothing_behind(temporary):
    trainer, model, process = kit.make_trainer(logger=True), kit.seeded(limit=9), psutil.Process()
    model.register_buffer("ballast", torch.zeros(1 << 19))

    def usage(searches):
        for number in range(searches):
            model.workers = number == 2
            if number % 2:
                find_size(trainer, model)
            else:
                find_rate(trainer, model, num_training=2, rule=lambda rates, losses: 0.02)
            kit.JOURNAL.clear()
        held = (process.num_fds(), len(multiprocessing.active_children()), fsspec.filesystem("memory").find("/"))
        return held, process.memory_info().rss

    gc.collect()
    gc.disable()  # what a search leaves to the collector is held until a collection happens to run
    try:
        (held, memory), (held_later, memory_later) = usage(4), usage(50)
    finally:
        gc.enable()
    assert held_later[1:] == held[1:]
    assert held_later[0] <= held[0] + 2  # a queue's thread closes its pipe in its own time
    assert memory_later - memory < 50e6  # a kept snapshot for each search would be 100 MB
    assert list(temporary.iterdir()) == []


@searches
def test_a_snapshot_that_does_not_fit_goes_to_disk(search, temporary, monkeypatch, caplog):
    monkeypatch.setattr(session, "free_host_memory", lambda: 100)
    files = []
    looks = At("on_train_batch_start", lambda *_: files.extend(temporary.rglob("*.bin")))
    trainer, model = kit.make_trainer(looks), kit.seeded()
    logger = logging.getLogger("pytorch_lightning.snaptune")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.WARNING), unchanged(trainer, model):
        search(trainer, model)
    assert sum("on disk" in each.message for each in set(caplog.records)) == 1
    assert files
    assert list(temporary.iterdir()) == []


@searches
def test_snapshot_url_is_used_and_its_other_files_are_left(search):
    Path("place").mkdir()
    Path("place/mine.txt").write_text("")
    files = []
    search(
        kit.make_trainer(At("on_train_start", lambda *_: files.extend(Path("place").rglob("*.bin")))),
        kit.seeded(),
        snapshot_url="place",
    )
    assert files
    assert list(Path("place").rglob("*")) == [Path("place/mine.txt")]


@searches
def test_a_snapshot_url_that_cannot_be_written_fails_before_any_step(search):
    Path("file").write_text("")
    with kit.no_steps(), pytest.raises(snapshot.StorageError):
        search(kit.make_trainer(), kit.Classifier(), snapshot_url="file/below")


@searches
def test_a_search_from_a_checkpoint_starts_from_it_in_every_trial(search):
    trainer, trained = kit.make_trainer(max_epochs=2), kit.seeded()
    trainer.fit(trained)
    trainer.save_checkpoint("two.ckpt")
    starts = []

    def look(trainer, model):
        step = next(iter(trainer.optimizers[0].state.values()))["step"].item()
        starts.append((model.head[1].weight.tolist(), step, trainer.global_step, trainer.current_epoch))

    trainer, model = kit.make_trainer(At("on_train_batch_start", look)), kit.seeded(seed=1)
    with unchanged(trainer, model):
        search(trainer, model, ckpt_path="two.ckpt")
    assert len(starts) > 1
    assert all(start == (trained.head[1].weight.tolist(), 10, 10, 2) for start in starts)
    with unchanged(trainer, model), pytest.raises(FileNotFoundError):
        search(trainer, model, ckpt_path="missing.ckpt")


class OneShot(IterableDataset):
    def __init__(self, count):
        rows = kit.Blobs(40)
        self.rows = (rows[index % 40] for index in range(count))

    def __iter__(self):
        return self.rows


@searches
def test_a_one_shot_source_gets_one_warning_and_loses_little(search):
    data = OneShot(2000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert search(kit.make_trainer(), kit.seeded(), DataLoader(data, 4)).suggestion()
    messages = [str(each.message) for each in caught if "rewound" in str(each.message)]
    assert len(messages) == 1
    assert "dataset.rows" in messages[0]
    assert len(list(data.rows)) > 1800


@pytest.mark.filterwarnings("ignore:.*rewound")
def test_rate_trials_on_a_generator_see_the_same_batches():
    find_rate(kit.make_trainer(), kit.seeded(), (batch for batch in DataLoader(kit.Blobs(400), 4)))
    inputs = [str(step[4]) for step in kit.steps(trial=True)]
    assert inputs.count(inputs[0]) > 3
    assert len(set(inputs)) <= 19 < len(inputs)  # the longest trial


@pytest.mark.parametrize("search", [find_rate, find_size])
def test_an_error_in_starting_a_loader_arrives_as_it_is(search):
    class Broken(DataLoader):
        def __iter__(self):
            raise KeyError("no such shard")

    with pytest.raises(KeyError, match="no such shard"):
        search(kit.make_trainer(), kit.seeded(), Broken(kit.Blobs(), 4))


@pytest.mark.filterwarnings("ignore:.*rewound")
def test_a_size_is_not_said_to_fit_once_the_data_has_run_out():
    with pytest.raises(finders.SearchError, match="more than once"):
        find_size(kit.make_trainer(), kit.seeded(), DataLoader(OneShot(20), 4), max_val=512)


def test_a_loader_hook_that_raises_leaves_torchs_classes_as_they_were():
    def train_dataloader(self):
        raise KeyError("no such split")

    before = DataLoader.__init__
    with pytest.raises(KeyError, match="no such split"):
        find_rate(kit.make_trainer(), variant(train_dataloader=train_dataloader))
    assert DataLoader.__init__ is before
