"""Large data at its real limits: what is exact, what is named, and what stays out of a manifest."""

import collections
import json
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import finders
import snapshot
from snapshot.objects.tensors import lend_bytes
from snapshot.storage import encode_manifest
from tests import kit

pytestmark = pytest.mark.filterwarnings("error:.*(The snapshot at|changed after the capture)")


def holding(value):
    model = kit.Classifier()
    model.train_set.held = value
    return kit.make_trainer(), model


def moved(make, change=lambda held: None):
    """The changed value, and what a restore into new objects makes of it."""
    (trainer, model), (new_trainer, new_model) = holding(make()), holding(make())
    change(model.train_set.held)
    snapshot.capture(trainer, model, url="stored")
    snapshot.restore("stored", new_trainer, new_model)
    return model.train_set.held, new_model.train_set.held


def test_a_search_takes_back_its_edits_to_the_records_of_a_long_list():
    class Counts(kit.Classifier):
        def on_train_batch_end(self, *_):
            self.train_set.records[-1]["seen"] += 1

    model = Counts()
    model.train_set.records = [{"seen": 0} for _ in range(20_000)]
    finders.scale_batch_size(kit.make_trainer(), model, max_val=4)
    assert model.train_set.records[-1] == {"seen": 0}


def test_a_replay_buffer_past_the_limit_for_data_is_stored():
    old, new = moved(
        lambda: collections.deque([(n, 0.5) for n in range(10_001)], 10_001), lambda held: held.append((0, 1))
    )
    assert old == new


def test_one_changed_value_in_a_large_array_is_named_in_another_process():
    with pytest.warns(UserWarning, match="model.train_set.held"):
        moved(lambda: np.zeros((3000, 1000), np.float32), lambda held: held.put(1_234_567, 1))


def test_large_data_that_format_1_only_sampled_is_named():
    snapshot.capture(*holding(np.zeros(10**7)), url="made")
    manifest = Path("made").rename("stored") / "manifest.json"
    content = json.loads(manifest.read_text().replace('"checksum"', '"fingerprint"'))
    del content["sha256"]
    manifest.write_bytes(encode_manifest(content | {"version": 1}, ""))
    with pytest.warns(UserWarning, match="model.train_set.held"):
        snapshot.restore("stored", *holding(np.zeros(10**7)))


def test_read_only_data_is_not_read(monkeypatch):
    data, lent = np.zeros(10**7), []
    data.flags.writeable = False

    def note(array, buffer=None):
        lent.append(array.nbytes)
        return lend_bytes(array, buffer)

    for user in ("tensors", "walk"):
        monkeypatch.setattr(f"snapshot.objects.{user}.lend_bytes", note)
    with snapshot.preserved(*holding(data)):
        assert sum(lent) < 1e6


@pytest.mark.parametrize("count", [100, 3000], ids=["stored", "large"])
@pytest.mark.parametrize("unit", [b"\xff", "\N{SNOWMAN}"], ids=["bytes", "text"])
def test_files_in_memory_stay_out_of_the_manifest(unit, count):
    old, new = moved(
        lambda: [unit * (12_000 + n) for n in range(count)], lambda held: held.reverse() if count == 100 else None
    )
    assert old == new and Path("stored/manifest.json").stat().st_size < 200_000


def test_lists_of_tokens_make_no_nodes():
    moved(lambda: [[7] * 512 for _ in range(10_000)])
    assert len(json.loads(Path("stored/manifest.json").read_text())["nodes"]) < 1000


def test_the_memory_for_a_chain_grows_with_its_length():
    def peak(length):
        chain = None
        for _ in range(length):
            chain = [chain]
        job = holding(chain)
        tracemalloc.start()
        snapshot.capture(*job, url=f"chain-{length}")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 5 * peak(2000)


def test_a_restore_is_whole_beside_a_thread_that_keeps_changing_containers():
    held, is_over = {"times": {}, "ids": set(), "queue": collections.deque(maxlen=5)}, threading.Event()

    def meddle():
        for n in range(10**9):
            held["times"][n % 50] = n % 50
            held["times"].pop((n + 25) % 50, None)
            held["ids"] ^= {n % 50}
            held["queue"].append(n)
            if is_over.is_set():
                return

    thread, interval, weight = threading.Thread(target=meddle), sys.getswitchinterval(), torch.zeros(1)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        starts = [snapshot.rewindable(held, weight) for _ in range(100)]
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)
    for start in starts:
        weight += 1
        start.rewind()
        assert weight == 0 and all(key == value for key, value in held["times"].items())


@pytest.mark.parametrize(("count", "named"), [(1, r"objects\[0\]"), (50, r"objects\[11\] and 38 more")])
def test_an_object_that_resists_is_named_and_stops_no_other(count, named):
    class Key:
        pass

    tables, weight = [{Key(): 1} for _ in range(count)], torch.zeros(1)
    start = snapshot.rewindable(*tables, weight)
    for table in tables:
        table.clear()
    weight += 1
    Key.__hash__ = None
    with pytest.raises(snapshot.StorageError, match=f"{named} could not be put back"):
        start.rewind()
    assert weight == 0


@pytest.mark.filterwarnings("error")
def test_a_table_that_is_changed_in_place_is_put_back():
    table, column = pd.DataFrame({"epoch": [0], "name": ["a"]}), pd.Series([1.0], name="loss")
    held = {"table": table, "column": column}
    with snapshot.rewindable(held):
        table.loc[1] = 1, "b"
        table["new"] = 2
        column.iloc[0], column.loc[1] = 5, 6
    assert held["table"] is table and table.to_dict("list") == {"epoch": [0], "name": ["a"]}
    assert (column.name, column.tolist()) == ("loss", [1.0])
