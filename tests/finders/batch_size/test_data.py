"""Which loaders a search sizes, and how far their data lets it go."""

import pytest
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

import finders
from tests import kit
from tests.finders.batch_size.helpers import Rows, exact, failing_if, plain
from tests.finders.helpers import At, during_fit, variant


@pytest.mark.parametrize("rows", [3, 40])
def test_loaders_that_are_built_in_setup(rows):
    def setup(self, stage):
        self.loader = DataLoader(kit.Blobs(rows), self.hparams.batch_size)

    model = failing_if(
        lambda self, stage, size: size > 2 + rows // 4, setup=setup, train_dataloader=lambda self: self.loader
    )
    assert exact(model, flags={"limit_val_batches": 0}).suggestion() == 2 + rows // 4


LOADERS = {
    "stream": (lambda size: DataLoader(Rows(30), size), 30),
    "batches by itself": (lambda size: DataLoader(Rows(30, size), None), 30),
    "generator": (lambda size: iter(plain(30, size)), 30),
    "drop_last": (lambda size: plain(30, size, drop_last=True), 30),
    "a multiple": (lambda size: plain(30, 2 * size), 15),
    "clipped": (lambda size: plain(2, min(size, 2)), 2),
    "dict": (lambda size: {"a": plain(30, size), "b": plain(10, size)}, 30),
    "combined": (lambda size: CombinedLoader({"a": plain(30, size), "b": plain(9, 3)}, "min_size"), 30),
}


@pytest.mark.parametrize("name", LOADERS)
def test_no_answer_is_longer_than_the_data(name):
    make, length = LOADERS[name]
    model = variant(
        train_dataloader=lambda self: make(self.hparams.batch_size),
        on_before_batch_transfer=lambda self, batch, _: batch["a"] if isinstance(batch, dict) else batch,
    )
    assert exact(model).suggestion() == length


@pytest.mark.parametrize("flags", [{"val_check_interval": 4}, {"limit_train_batches": 0.25}], ids=str)
def test_no_answer_leaves_too_few_batches_for_the_trainers_flags(flags):
    model = kit.seeded()
    model.hparams.batch_size = exact(model, flags=flags).suggestion()
    assert model.hparams.batch_size == 13
    kit.make_trainer(**flags).fit(model)


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_several_passed_loaders_are_sized_and_left_as_they_are(method):
    loaders = [plain(5), plain(50)]
    model = kit.seeded(limit=21)
    del model.hparams["batch_size"]
    assert exact(model, dataloaders=loaders, method=method).suggestion() == 21
    assert [len(loader) for loader in loaders] == [3, 25]
    assert not kit.steps("train", trial=True)


def test_the_method_is_the_one_that_is_running():
    at = At("on_test_start", finders.scale_batch_size)
    kit.make_trainer(at).test(kit.seeded(limit=9), verbose=False)
    assert (at.results[0].method, at.results[0].suggestion()) == ("test", 8)


def test_in_a_fit_the_runs_own_loaders_are_used():
    at = At("on_train_batch_end", finders.scale_batch_size, 2)
    kit.make_trainer(at).fit(kit.seeded(), plain(12))
    assert at.results[0].suggestion() == 12
    assert during_fit(finders.scale_batch_size).suggestion() == 40


@pytest.mark.integration
def test_workers_that_each_drop_the_end_of_a_stream():
    loader = DataLoader(Rows(10), 2, num_workers=2, drop_last=True)
    assert exact(kit.seeded(), loader, mode="power").suggestion() == 10
