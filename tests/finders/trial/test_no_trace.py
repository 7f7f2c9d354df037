"""A run that searched and ignored the answer is the run that never did."""

import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests import kit
from tests.finders.helpers import At, find_nothing, find_rate, find_size
from tests.finders.trial.setups import FEATURES, build

MOMENTS = {
    "before": (None, 0),
    "between": (None, 0),
    "fit start": ("on_fit_start", 1),
    "epoch start": ("on_train_epoch_start", 2),
    "mid-epoch": ("on_train_batch_end", 4),
    "validation": ("on_validation_batch_end", 3),
    "epoch end": ("on_train_epoch_end", 1),
}
# Lightning itself cannot run these together.
CLASHES = [
    {"one_cycle", "stream"},
    {"one_cycle", "finetuning"},
    {"lookahead", "scaler"},
    {"averaging", "lazy_and_batch_norm"},
]


def run(names, moment, search, patch):
    with tempfile.TemporaryDirectory() as folder, patch.context() as inside:
        inside.chdir(folder)
        model, parts = build(names)
        at = At(MOMENTS[moment][0], search, MOMENTS[moment][1])
        trainer = kit.make_trainer(at, *parts.callbacks, **{"max_epochs": 2} | parts.flags)
        if moment == "between":
            trainer.fit(model, **parts.data)
            trainer.fit_loop.max_epochs += 1
        if at.hook is None:
            at.results.append(search(trainer, model, **parts.data))
        trainer.fit(model, **parts.data)
        assert len(at.results) == 1
        return kit.outcome(trainer, model) | {
            "files": sorted(map(str, Path().rglob("*"))),
            "callbacks": [type(each).__name__ for each in trainer.callbacks],
            "scaler": trainer.scaler and trainer.scaler.state_dict(),
            "schedulers": [config.scheduler.last_epoch for config in trainer.lr_scheduler_configs],
        }


def both(trainer, model, **data):
    return find_size(trainer, model, **data), find_rate(trainer, model, **data, num_training=4)


@pytest.mark.parametrize(("name", "moment"), list(zip(FEATURES, itertools.cycle(["mid-epoch", "before"]))))
def test_each_feature(name, moment, monkeypatch):
    assert run([name], moment, both, monkeypatch) == run([name], moment, find_nothing, monkeypatch)


@settings(max_examples=10)
@given(st.sets(st.sampled_from(list(FEATURES)), min_size=2, max_size=5), st.sampled_from(list(MOMENTS)))
def test_any_mix_at_any_moment(monkeypatch, names, moment):
    assume(not any(clash <= names for clash in CLASHES))
    names = sorted(names)
    expected = run(names, moment, find_nothing, monkeypatch)
    assert run(names, moment, both, monkeypatch) == expected


@pytest.mark.integration
def test_persistent_workers_go_on_where_they_were():
    def fit(search):
        model = kit.seeded()
        loader = DataLoader(kit.Blobs(noise=0.1), 8, shuffle=True, num_workers=1, persistent_workers=True)
        trainer = kit.make_trainer(At("on_train_batch_end", search, 7))
        trainer.fit(model, loader)
        return kit.outcome(trainer, model)

    assert fit(both) == fit(find_nothing)
