"""Whatever state there is, and however it changes, a restore is exact or a warning names the path."""

import array
import collections
import dataclasses
import datetime
import math
import pathlib
import random
import types
import uuid
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snapshot
from snapshot.objects import large, walk
from snapshot.objects.shapes import Policy
from tests import kit
from tests.snapshot.values import Colour

pytestmark = pytest.mark.slow


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


# Each makes a value from a number. A size of 3 is below the limits that `small_limits` sets, and one of 300 above.
LEAVES = {
    "int": lambda n, size: n,
    "float": lambda n, size: [n / 3, math.inf, -math.inf, math.nan, -0.0][n % 5],
    "text": lambda n, size: f"\N{GREEK SMALL LETTER ALPHA}{n}" * size,
    "bytes": lambda n, size: bytes([n % 256]) * size,
    "numpy scalar": lambda n, size: [np.float64, np.int64, np.float32][n % 3](n),
    "path": lambda n, size: [pathlib.Path, pathlib.PurePosixPath][n % 2](f"a/{n}"),
    "range": lambda n, size: range(n),
    "dtype": lambda n, size: [torch.half, torch.bfloat16, np.dtype("i2")][n % 3],
    "other atom": lambda n, size: [Colour.RED, None, uuid.UUID(int=n), datetime.time(n % 24), 1j * n][n % 5],
    "tensor": lambda n, size: torch.full((size,), float(n)),
    "array": lambda n, size: np.full((size, 2), n),
    "buffer": lambda n, size: array.array("q", [n] * size),
    "table": lambda n, size: pd.DataFrame({"seen": [n] * size, "name": ["a"] * size}),
    "generator": lambda n, size: [random.Random, np.random.default_rng, torch.Generator().manual_seed][n % 3](n),
    "set": lambda n, size: {f"{n} {each}" for each in range(size)},
}
HOLDERS = {
    "list": list,
    "tuple": tuple,
    "deque": lambda items: collections.deque(items, len(items) + 1),
    "dict": lambda items: {[f"k{n}", n, (n, "k"), b"k%d" % n][n % 4]: each for n, each in enumerate(items)},
    "record": lambda items: types.SimpleNamespace(**{f"a{n}": each for n, each in enumerate(items[:5])}),
    "frozen": lambda items: Frozen(items),
}
leaves = st.tuples(st.sampled_from(list(LEAVES)), st.integers(0, 30), st.sampled_from([3, 300]))


def holders(parts):
    """The first part is repeated, to lengths on both sides of each limit."""
    return st.tuples(
        st.sampled_from(list(HOLDERS)), st.sampled_from([1, 1, 32, 33, 45, 70]), st.lists(parts, min_size=1, max_size=3)
    )


plans = st.one_of(leaves, holders(leaves), holders(st.one_of(leaves, holders(leaves))))
changes = st.lists(
    st.tuples(st.lists(st.integers(-2, 80), max_size=3), st.integers(0, 3), leaves), min_size=1, max_size=3
)


def build(plan):
    if plan[0] in LEAVES:
        return LEAVES[plan[0]](*plan[1:])
    kind, repeats, (first, *others) = plan
    repeats = min(repeats, 3) if "table" in str(first) else repeats  # they are slow to make
    return HOLDERS[kind]([build(each) for each in [first] * repeats + others])


def slots_of(value):
    if isinstance(value, types.SimpleNamespace | Frozen):
        value = vars(value)
    if isinstance(value, dict | list | tuple | collections.deque):
        return value, list(value if isinstance(value, dict) else range(len(value)))
    return value, []


def change(owner, route, action, leaf):
    """Follow the route as far as it leads. Then edit what is there in place, replace it, remove it or add to it."""
    holder, key, is_frozen = vars(owner), "state", False
    for step in route:
        inner, keys = slots_of(holder[key])
        if keys:
            holder, key, is_frozen = inner, keys[step % len(keys)], isinstance(holder[key], Frozen | tuple)
    value = holder[key]
    if action == 0 and not is_frozen:
        holder[key] = build(leaf)
    elif action == 1 and not is_frozen and holder is not vars(owner):
        del holder[key]
    elif isinstance(value, torch.Tensor):
        value.data[-2] += 1  # past the version counter
    elif isinstance(value, np.ndarray | array.array):
        value[-2] += 1
    elif isinstance(value, pd.DataFrame):
        value.loc[1, "seen"] += 1
    elif isinstance(value, random.Random | np.random.Generator):
        value.random()
    elif isinstance(value, torch.Generator):
        torch.rand(1, generator=value)
    elif isinstance(value, list | collections.deque):
        value.append(build(leaf))
    elif isinstance(value, set):
        value.add(leaf[1])


def shown(value):
    if isinstance(value, random.Random):
        return hash(value.getstate()[1])
    if isinstance(value, np.random.Generator | torch.Generator):
        return str(value.bit_generator.state) if hasattr(value, "random") else value.get_state().numpy().tobytes()
    if isinstance(value, torch.Tensor | np.ndarray | pd.DataFrame):
        return type(value), np.asarray(value).tolist()
    inner, keys = slots_of(value)
    if keys:
        return type(value), getattr(value, "maxlen", None), {repr(key): shown(inner[key]) for key in keys}
    return type(value), repr(sorted(value, key=repr) if isinstance(value, set) else value)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for policy in (Policy.PLAIN, Policy.DATA):
        monkeypatch.setitem(large.MOST_OBJECTS, policy, 40)
        monkeypatch.setitem(walk.LARGE_BYTES, policy, 1000)
    for name, value in {"MOST_BYTES": 8000, "MOST_LITERALS": 60, "MOST_COPIED": 1500}.items():
        monkeypatch.setattr(large, name, value)
    monkeypatch.setattr(walk, "SMALL_BYTES", 100)


def job(plan, on_data):
    model = kit.Classifier(rows=1)
    owner = model.train_set if on_data else model
    owner.state, owner.beside = build(plan), {"long": [[n] for n in range(70)], "count": [torch.zeros(())]}
    return kit.make_trainer(), model, owner


def names_it(restore, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        restore(*arguments)
    messages = " ".join(str(each.message) for each in caught)
    assert ".beside" not in messages
    return ".state" in messages


@settings(max_examples=150)
@given(plans, changes, st.booleans())
def test_a_restore_in_place(plan, edits, on_data):
    trainer, model, owner = job(plan, on_data)
    taken = snapshot.capture(trainer, model)
    assert not names_it(snapshot.restore, taken, trainer, model)
    for edit in edits:
        change(owner, *edit)
    owner.beside["count"][0] += 1
    if shown(owner.state) != shown(build(plan)):
        assert any(".state" in each.path for each in snapshot.diff(taken, snapshot.capture(trainer, model)))
    is_named = names_it(snapshot.restore, taken, trainer, model)
    assert is_named != (shown(owner.state) == shown(build(plan))) and owner.beside["count"][0] == 0


@settings(max_examples=150)
@given(plans, changes, st.booleans())
def test_a_restore_into_new_objects(plan, edits, on_data):
    trainer, model, owner = job(plan, on_data)
    for edit in edits:
        change(owner, *edit)
    owner.beside["count"][0] += 1
    snapshot.capture(trainer, model, url="stored")
    new_trainer, new_model, new_owner = job(plan, on_data)
    is_named = names_it(snapshot.restore, "stored", new_trainer, new_model)
    assert is_named or shown(new_owner.state) == shown(owner.state)
    assert new_owner.beside["count"][0] == 1
    if shown(owner.state) == shown(build(plan)):
        assert not is_named


@pytest.mark.parametrize("into", ["the same model", "a new model", "a model without it"])
def test_a_numpy_generator_spawns_the_same_children_after_a_restore(into, tmp_path):
    def fitted(seed):
        kit.make_trainer(max_steps=1).fit(model := kit.Classifier())
        model.rng = np.random.default_rng([seed, np.int64(7)])
        return model

    model = fitted(0)
    model.rng.spawn(2)
    taken = snapshot.capture(model.trainer, url=tmp_path / "taken")
    expected = model.rng.spawn(1)[0].random()
    if into != "the same model":
        model, taken = fitted(1), snapshot.load(taken.url)
    if into == "a model without it":
        del model.rng
    snapshot.restore(taken, model.trainer)
    assert model.rng.spawn(1)[0].random() == expected
