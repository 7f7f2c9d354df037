import gc
import os
import random
import resource
import signal
import tracemalloc
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import s3fs
import torch
from fsspec.implementations.local import LocalFileOpener

import snapshot
from tests import kit
from tests.facades.test_auto_resume import crashed, start
from tests.snapshot import values
from tests.snapshot.resuming_kit import Run, rest_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated|experimental)")


@pytest.fixture(scope="module")
def s3():
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        options = {"key": "test", "secret": "test", "endpoint_url": "http://{}:{}".format(*server.get_host_and_port())}
        fsspec.filesystem("s3", **options).mkdir("bucket")
        yield options
        server.stop()


@pytest.mark.integration
def test_auto_resume_on_s3(s3):
    run = {"url": "s3://bucket/auto", "storage_options": s3, "every_n_steps": 3}
    crashed(10, **run)
    assert snapshot.latest(run["url"], storage_options=s3).loops.global_step == 9
    assert start(**run) == start(url=None)
    assert len(fsspec.filesystem("s3", **s3).ls("bucket/auto", refresh=True)) == 2


@pytest.fixture(params=["path", "file", "memory", pytest.param("s3", marks=pytest.mark.integration)])
def store(request, tmp_path):
    """A URL with awkward characters, its options, and the file system and path behind it."""
    name = f"{tmp_path.name}/run [1] *?"
    options = request.getfixturevalue("s3") if request.param == "s3" else {}
    local = tmp_path / name
    url = {"path": local, "file": f"file://{local}", "memory": f"memory://{name}", "s3": f"s3://bucket/{name}"}
    return url[request.param], options, *fsspec.core.url_to_fs(str(url[request.param]), **options)


def names(fs, path):
    fs.invalidate_cache()
    return sorted(name.rpartition("/")[2] for name in fs.ls(path, detail=False)) if fs.exists(path) else []


def test_a_run_resumes_from_every_store(store):
    url, options, fs, path = store
    done = []

    def save(trainer, hook):
        if hook == "on_train_batch_end" and trainer.global_step in (2, 7):
            snapshot.capture(trainer, url=url, storage_options=options)
            done.append(len(kit.JOURNAL))

    whole = Run("plain").fit(save)
    assert whole == Run("plain").fit()
    gc.collect()
    assert len(names(fs, path)) == 2
    loaded = snapshot.load(url, storage_options=options)
    assert Run("plain", seed=9).resume(loaded) == rest_of(whole, done[1])
    loaded.discard()
    assert names(fs, path) == []
    with pytest.raises(snapshot.StorageError, match="no snapshot"):
        snapshot.load(url, storage_options=options)


def test_only_a_snapshots_own_files_are_removed(store):
    url, options, fs, path = store
    foreign = [f"{path}/notes.txt", f"{path}/payload-mine.bin", f"{path}/below/x", f"{path[:-6]}1 ab/manifest.json"]
    for name in foreign:
        if not fs.async_impl:
            fs.makedirs(name.rpartition("/")[0], exist_ok=True)
        fs.pipe_file(name, b"mine")
    trainer, model = kit.make_trainer(), kit.Classifier()
    old = snapshot.capture(trainer, model, url=url, storage_options=options)
    new = snapshot.capture(trainer, model, url=url, storage_options=options)
    with pytest.raises(snapshot.StorageError, match="overwritten"):
        snapshot.restore(old, trainer, model)
    old.discard()
    snapshot.restore(url, trainer, model, storage_options=options)
    new.discard()
    new.discard()
    assert names(fs, path) == ["below", "notes.txt", "payload-mine.bin"]
    assert [fs.cat_file(name) for name in foreign] == [b"mine"] * 4


@pytest.mark.integration
def test_s3_takes_a_payload_in_several_parts_and_reports_damage(s3):
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.wide = torch.nn.Linear(2200, 2200)
    expected, fs = model.wide.weight.clone(), fsspec.filesystem("s3", **s3)
    with snapshot.preserved(trainer, model, url="s3://bucket/large", storage_options=s3):
        model.wide.reset_parameters()
    assert torch.equal(model.wide.weight, expected) and names(fs, "bucket/large") == []
    del model.wide
    snapshot.capture(trainer, model, url="s3://bucket/small", storage_options=s3)
    payload = f"bucket/small/{names(fs, 'bucket/small')[1]}"
    fs.pipe_file(payload, fs.cat_file(payload)[::-1])
    with pytest.raises(snapshot.StorageError, match="digest"):
        snapshot.restore("s3://bucket/small", trainer, model, storage_options=s3)
    with pytest.raises(snapshot.StorageError, match="s3://absent/run"):
        snapshot.capture(trainer, model, url="s3://absent/run", storage_options=s3)


@pytest.mark.integration
def test_s3_parts_grow_with_the_payload_and_a_resume_reads_it_once(s3, monkeypatch):
    def build():
        model = kit.Classifier()
        model.register_buffer("table", torch.rand(6_000_000))
        save = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _: snapshot.capture(trainer, **where))
        return kit.make_trainer(save, max_steps=1), model

    where, fs, fetched = {"url": "s3://bucket/once", "storage_options": s3}, fsspec.filesystem("s3", **s3), []
    monkeypatch.setattr("snapshot.storage.MOST_PARTS", 2)
    trainer, model = build()
    trainer.fit(model)
    payload = fs.info(f"bucket/once/{names(fs, 'bucket/once')[1]}")
    assert payload["ETag"].endswith('-2"')
    fetch = s3fs.S3File._fetch_range
    monkeypatch.setattr(s3fs.S3File, "_fetch_range", lambda *a: (data := fetch(*a), fetched.append(len(data)))[0])
    trainer, new = build()
    snapshot.restore(where["url"], trainer, new, storage_options=s3)
    trainer.fit(new)
    assert new.table.equal(model.table) and payload["size"] <= sum(fetched) < 1.1 * payload["size"]


@pytest.mark.integration
def test_an_object_stores_own_mv_is_not_used(s3, monkeypatch):
    """That of gcsfs expands globs."""
    monkeypatch.setattr(s3fs.S3FileSystem, "mv", lambda *_: pytest.fail("mv"), raising=False)
    snapshot.capture(kit.make_trainer(), url="s3://bucket/[a]", storage_options=s3)
    assert snapshot.load("s3://bucket/[a]", storage_options=s3).loops.global_step == 0


def test_a_foreign_manifest_or_file_is_not_overwritten():
    Path("folder").mkdir()
    for name, url in (("folder/manifest.json", "folder"), ("file", "file")):
        Path(name).write_text("{}")
        with pytest.raises(snapshot.StorageError, match="another place"):
            snapshot.capture(kit.make_trainer(), url=url)
        assert Path(name).read_text() == "{}"


def test_a_relative_path_outlives_a_change_of_folder(monkeypatch):
    whole, taken = Run("plain").fit_and_capture([("on_train_batch_end", 6)], "here")
    ((each, done),) = taken.values()
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert Run("plain").resume(each) == rest_of(whole, done)


@pytest.mark.parametrize("url", ["", 3, "nowhere://x"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(snapshot.UsageError, match="URL"):
        snapshot.capture(kit.make_trainer(), url=url)


@pytest.mark.parametrize("target", ["same", "like", "bare"])
def test_every_tensor_comes_back_exactly(target):
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.held = values.tensors()
    expected = {name: values.bits(tensor) for name, tensor in model.held.items()}
    taken = snapshot.capture(trainer, model, url="snapshot")
    if target == "same":
        for name, other in values.tensors().items():
            if other.layout is torch.strided and not other.is_nested and name.startswith("torch."):
                model.held[name].view(torch.uint8).copy_(other.view(torch.uint8))
            elif other.is_quantized or name == "expanded":
                model.held[name].data = other
            elif other.is_nested or other.layout is not torch.strided:
                model.held[name].mul_(2)
            else:
                model.held[name].copy_(other)
    else:
        trainer, model, taken = kit.make_trainer(), kit.Classifier(), os.rename("snapshot", "moved") or "moved"
        model.held = values.tensors() if target == "like" else None
    snapshot.restore(taken, trainer, model)
    assert {name: values.bits(tensor) for name, tensor in model.held.items()} == expected
    assert model.held["tied"] is model.held["tied again"]
    assert model.held["channels last"].is_contiguous(memory_format=torch.channels_last)


def test_views_of_one_tensor_are_views_again():
    model = kit.Classifier()
    model.flat = torch.randn(12)
    model.views = [model.flat[2:8].view(2, 3), model.flat.view(3, 4).t()]
    snapshot.capture(kit.make_trainer(), model, url="snapshot")
    other = kit.Classifier()
    snapshot.restore("snapshot", kit.make_trainer(), other)
    for each in (model, other):
        each.flat.add_(1)
    assert kit.as_lists(other.views) == kit.as_lists(model.views)


@pytest.mark.filterwarnings("error:The snapshot")
def test_plain_values_come_back_exactly():
    model = kit.Classifier()
    model.held = values.plain_values()
    model.loop = [model.held]
    model.loop.append(model.loop)
    snapshot.capture(kit.make_trainer(), model, url="snapshot")
    os.rename("snapshot", "moved")
    other = kit.Classifier()
    snapshot.restore("moved", kit.make_trainer(), other)
    model.held["containers"][2] = other.held["containers"][2] if other.held["containers"][2] == {"a", "b"} else None
    assert repr(other.held) == repr(model.held)
    assert other.loop[0] is other.held and other.loop[1] is other.loop


class Boxes(torch.Tensor):
    pass


class OnSphere(torch.nn.Parameter):
    pass


class Dice(random.Random):
    pass


@pytest.mark.filterwarnings("error:The snapshot")
@pytest.mark.parametrize("built_with", [list, lambda: [torch.zeros(2), None, np.zeros((1, 2))]], ids=["none", "plain"])
def test_a_subclass_of_a_tensor_an_array_or_a_generator_keeps_its_class(built_with):
    model, other = kit.Classifier(), kit.Classifier()
    model.held = [torch.ones(2).as_subclass(Boxes), OnSphere(torch.ones(2)), np.matrix([[1.0, 2.0]]), Dice(1)]
    model.held[0].canvas, other.held = (3, 4), built_with()
    snapshot.restore(snapshot.capture(kit.make_trainer(), model), kit.make_trainer(), other)
    assert list(map(type, other.held)) == list(map(type, model.held))
    assert repr(other.held[:3]) == repr(model.held[:3]) and other.held[0].canvas == (3, 4)
    assert other.held[3].random() == model.held[3].random()


def test_a_tensor_whose_class_cannot_be_found_is_named():
    model = kit.Classifier()
    model.held = torch.ones(2).as_subclass(type("Local", (torch.Tensor,), {}))
    with pytest.warns(UserWarning, match="model.held"):
        snapshot.restore(snapshot.capture(kit.make_trainer(), model), kit.make_trainer(), kit.Classifier())


def test_tensors_that_no_longer_shared_memory_are_parted():
    model, other = kit.Classifier(), kit.Classifier()
    model.previous, other.previous = torch.zeros(3), other.head[1].bias.detach()
    snapshot.restore(snapshot.capture(kit.make_trainer(), model), kit.make_trainer(), other)
    assert (other.previous.tolist(), other.head[1].bias.tolist()) == ([0, 0, 0], model.head[1].bias.tolist())


def in_a_child(action):
    """Return the child's exit code. A fork saves starting Python."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        action()
        os._exit(0)
    finally:
        os._exit(1)


def stored_mark():
    model = kit.Classifier()
    snapshot.restore("snapshot", kit.make_trainer(), model)
    assert model.head[1].bias.tolist() == [model.mark] * 3
    return model.mark


def capture_marked(mark):
    model = kit.Classifier()
    model.mark = mark
    model.head[1].bias.data.fill_(mark)
    snapshot.capture(kit.make_trainer(), model, url="snapshot")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("owner", "name", "call", "survivor"),
    [
        *((LocalFileOpener, "write", call, 1) for call in (0, 3)),
        *((os, "fsync", call, survivor) for call, survivor in ((0, 1), (1, 1), (2, 2))),
        (os, "replace", 0, 1),
        (os, "remove", 0, 2),
    ],
)
def test_a_kill_at_any_point_of_a_write_leaves_a_whole_snapshot(owner, name, call, survivor):
    def write_until_killed():
        original, calls = getattr(owner, name), iter(range(call))

        def deadly(*args):
            if next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args)

        setattr(owner, name, deadly)
        capture_marked(2)

    capture_marked(1)
    assert in_a_child(write_until_killed) == -signal.SIGKILL
    assert stored_mark() == survivor
    capture_marked(3)
    assert (stored_mark(), len(os.listdir("snapshot"))) == (3, 2)


@pytest.mark.integration
@pytest.mark.parametrize("room", [100, 10_000], ids=["payload", "manifest"])
def test_a_full_disk_leaves_the_earlier_snapshot_and_nothing_else(room):
    def write_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(snapshot.StorageError, match="free space"):
            capture_marked(2)

    capture_marked(1)
    before = os.listdir("snapshot")
    assert in_a_child(write_without_room) == 0
    assert (stored_mark(), os.listdir("snapshot")) == (1, before)


def test_writing_and_reading_a_disk_streams(monkeypatch):
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.wide = torch.nn.ParameterList([torch.ones(2000, 2000).t() for _ in range(8)])
    process, write, seen = psutil.Process(), LocalFileOpener.write, []
    before = process.memory_info().rss
    monkeypatch.setattr(LocalFileOpener, "write", lambda *a: (seen.append(process.memory_info().rss), write(*a))[1])
    tracemalloc.start()
    try:
        snapshot.restore(snapshot.capture(trainer, model, url="snapshot"), trainer, model)
        assert max(max(seen) - before, tracemalloc.get_traced_memory()[1]) < 16e6 + 64e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("side", [3, 2048])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64])
def test_staged_tensors_come_back(side, dtype):
    trainer, model = kit.make_trainer(), kit.Classifier()
    model.register_buffer("table", torch.rand(side, side).triu().to(dtype).t().conj())
    before, stored = model.table.clone(), snapshot.capture(trainer, model, url="snapshot")
    model.table.zero_()
    snapshot.restore(stored, trainer, model)
    assert torch.equal(model.table, before)


@pytest.mark.parametrize("bar", [True, False])
def test_a_long_write_shows_progress_if_the_trainer_does(bar, monkeypatch, capsys):
    monkeypatch.setattr("snapshot.trainer.archive.SLOW_WRITE", 0)
    snapshot.capture(kit.make_trainer(enable_progress_bar=bar), kit.Classifier(), url="snapshot")
    assert ("Writing a snapshot" in capsys.readouterr().err) == bar


def test_an_error_without_a_text_is_named_by_its_class(monkeypatch):
    def time_out(*args, **kwargs):
        raise TimeoutError

    monkeypatch.setattr(LocalFileOpener, "_open", time_out)
    with pytest.raises(snapshot.StorageError, match=r"the snapshot at .*: TimeoutError\. Check"):
        snapshot.capture(kit.make_trainer(), kit.Classifier(), url="stored")
