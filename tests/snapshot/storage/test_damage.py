import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snapshot
from snapshot.storage import MOST_MANIFEST_BYTES, encode_manifest
from tests import kit
from tests.snapshot import values
from tests.snapshot.resuming_kit import Run

MANIFEST = Path("snapshot/manifest.json")
MOMENT = ("on_train_batch_end", 6)


def payload():
    return next(Path("snapshot").glob("payload-*"))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def reseal(change):
    content = json.loads(MANIFEST.read_bytes())
    del content["sha256"]
    change(content)
    MANIFEST.write_bytes(encode_manifest(content, ""))


def point_at(name):
    def change(content):
        content["files"] = {name: payload().stat().st_size}
        for blob in content["blobs"]:
            blob[0] = name

    shutil.copy(payload(), "outside.bin")
    reseal(change)


def link_outside():
    path = payload()
    path.rename("outside.bin")
    path.symlink_to(Path("outside.bin").absolute())


DAMAGE = {
    "short payload": (lambda: edit(payload(), lambda data: data[:-1]), "truncated"),
    "long payload": (lambda: edit(payload(), lambda data: data + b"0"), "altered"),
    "first bit": (lambda: edit(payload(), lambda data: bytes([data[0] ^ 1]) + data[1:]), "digest"),
    "last bit": (lambda: edit(payload(), lambda data: data[:-1] + bytes([data[-1] ^ 1])), "digest"),
    "no payload": (lambda: payload().unlink(), "missing"),
    "link": (link_outside, "outside"),
    "no manifest": (MANIFEST.unlink, "missing"),
    "empty manifest": (lambda: MANIFEST.write_bytes(b""), "truncated"),
    "short manifest": (lambda: edit(MANIFEST, lambda data: data[:-99]), "truncated"),
    "binary manifest": (lambda: MANIFEST.write_bytes(b"\x80\x04\xff"), "not JSON"),
    "altered manifest": (lambda: edit(MANIFEST, lambda data: data.replace(b"0.2", b"0.3")), "digest"),
    "newer": (lambda: edit(MANIFEST, lambda data: data.replace(b'"version":', b'"version":9')), "Upgrade"),
    "parent folder": (lambda: point_at("../outside.bin"), "outside"),
    "absolute path": (lambda: point_at(str(Path("outside.bin").absolute())), "outside"),
    "too large": (lambda: os.truncate(MANIFEST, MOST_MANIFEST_BYTES + 1), "size limit"),
    "too deep": (lambda: MANIFEST.write_bytes(b"[" * 10**6), "nesting limit"),
    "too deep, in pairs": (lambda: MANIFEST.write_bytes(b'{"a":[],"b":' * 10**5), "nesting limit"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("objects", ["same", "new"])
def test_damage_is_reported_before_anything_changes(damage, objects):
    trainer, model = kit.make_trainer(), kit.Classifier()
    snapshot.capture(trainer, model, url="snapshot")
    if objects == "new":
        trainer, model = kit.make_trainer(), kit.Classifier()
    torch.nn.init.normal_(model.head[1].weight)
    before = snapshot.capture(trainer, model)
    DAMAGE[damage][0]()
    with pytest.raises(snapshot.StorageError, match=DAMAGE[damage][1]):
        snapshot.restore("snapshot", trainer, model)
    assert snapshot.diff(before, snapshot.capture(trainer, model)) == []


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda model: model.head.__setitem__(1, torch.nn.Linear(8, 4)), r"head.1.weight has shape \[4, 8\]"),
        (lambda model: model.head.append(torch.nn.Linear(3, 3)), "head.2.weight is not in the snapshot"),
    ],
)
def test_a_model_of_another_shape_is_refused(change, fault):
    ((taken, _),) = Run("plain").fit_and_capture([MOMENT], "run")[1].values()
    trainer, model = kit.make_trainer(), kit.Classifier()
    change(model)
    before = snapshot.capture(trainer, model)
    with pytest.raises(snapshot.UsageError, match=fault):
        snapshot.restore(taken.url, trainer, model)
    assert snapshot.diff(before, snapshot.capture(trainer, model)) == []


def test_layers_that_the_model_lacks_are_named():
    ((taken, _),) = Run("plain").fit_and_capture([MOMENT], "run")[1].values()
    model = kit.Classifier()
    model.head.pop(1)
    with pytest.warns(UserWarning, match=r"as it lacks them: head\.1\.weight"):
        snapshot.restore(taken.url, kit.make_trainer(), model)


def places_in(value, path=()):
    """Generators' states are left out, or their thousands of numbers would take most of the draws."""
    yield path
    if isinstance(value, dict | list) and (len(value) < 600 or path == ("nodes",)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


JUNK = st.sampled_from(
    [None, True, -1, 0, 1, 7, 2**70, 1.5, "", "x", "tensor", "os:system", "../x", [], [[]], [2**40], {}]
) | st.builds(dict, node=st.integers(0, 250))


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_manifest_is_refused_or_restored():
    run = Run("plain")
    run.model.held = [values.plain_values(), {k: v for k, v in values.tensors().items() if "torch." not in k}]
    run.model.held[1].pop("large")
    ((taken, _),) = run.fit_and_capture([MOMENT], "run")[1].values()
    os.rename(taken.url, "snapshot")
    data = MANIFEST.read_bytes()
    original = json.loads(data)
    places = list(places_in(original))[1:]

    @settings(max_examples=int(os.environ.get("SNAPTUNE_EXAMPLES", 100)))
    @given(st.randoms(use_true_random=True), JUNK, st.sampled_from(["replace", "replace", "delete", "unsealed"]))
    def mutate(rng, junk, how):
        content = json.loads(data)
        *path, last = rng.choice(places)
        holder = content
        for key in path:
            holder = holder[key]
        if how == "delete":
            del holder[last]
        else:
            holder[last] = copy.deepcopy(junk)
        if how != "unsealed":
            content.pop("sha256", None)
        MANIFEST.write_bytes(json.dumps(content).encode() if how == "unsealed" else encode_manifest(content, ""))
        refusal = contextlib.suppress(snapshot.StorageError, snapshot.UsageError)
        if how == "unsealed" and json.dumps(content) != json.dumps(original):
            refusal = pytest.raises(snapshot.StorageError)
        with refusal:
            loaded = snapshot.load("snapshot")
            repr(loaded)
            snapshot.diff(loaded, loaded)
            snapshot.restore(loaded, kit.make_trainer(), kit.Classifier())

    mutate()


@pytest.mark.parametrize(
    "node",
    [
        {"kind": "code", "class": "builtins:function", "detail": {"name": "getcwd", "module": "os"}},
        {"kind": "code", "class": "builtins:function", "detail": {"name": "shutil.which", "module": __name__}},
        {"kind": "object", "class": "json.decoder:JSONDecoder"},
        {"kind": "object", "class": "this:Module"},
    ],
)
def test_a_manifest_cannot_name_just_any_class_or_function(node):
    def plant(content):
        content["nodes"][content["records"]["model"]["module"]["node"]]["attributes"]["planted"] = {
            "node": len(content["nodes"])
        }
        content["nodes"].append(node)

    snapshot.capture(kit.make_trainer(), kit.Classifier(), url="made")
    os.rename("made", "snapshot")
    reseal(plant)
    with pytest.warns(UserWarning, match="model.planted"):
        snapshot.restore("snapshot", kit.make_trainer(), model := kit.Classifier())
    assert not hasattr(model, "planted") and "this" not in sys.modules


def test_values_kept_by_reference_are_listed_and_named_in_one_warning():
    def build():
        run = Run("plain")
        run.model.lock, run.model.rule = threading.Lock(), lambda: 1
        return run

    run = build()
    lock = run.model.lock
    ((taken, _),) = run.fit_and_capture([MOMENT], "run")[1].values()
    del run.model.lock
    assert run.resume(taken.url)["warnings"] == [] and run.model.lock is lock
    shutil.copytree(taken.url, "snapshot")
    assert {"model.lock", "model.rule"} <= set(json.loads(MANIFEST.read_bytes())["references"])
    for other in (build(), Run("plain")):
        (warning,) = other.resume("snapshot")["warnings"]
        assert "model.lock, model.rule." in warning


@pytest.mark.integration
def test_opening_unpickles_imports_and_runs_nothing():
    model = kit.Classifier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.held = [values.plain_values(), values.tensors()]
    snapshot.capture(kit.make_trainer(), model, url="stored")
    script = """
import sys
from snapshot import load
seen = []
sys.addaudithook(lambda event, args: event in ("import", "exec", "pickle.find_class") and seen.append((event, args[0])))
load("stored")
assert not seen, seen
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": str(Path(kit.__file__).parents[1])}
    )
