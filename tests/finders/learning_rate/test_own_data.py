"""A model that makes its own data can lower its loss by making that easy."""

import pytest
import torch
from torch.utils.data import DataLoader

import facades
import finders
from tests.facades.test_streams import Experience
from tests.kit import Classifier, make_trainer, seeded


class Streams(Classifier):
    """It keeps the samples that a layer of its own is not yet sure of, or all."""

    def __init__(self, judge):
        super().__init__(lr=1e-5)
        self.judge = judge
        self.frozen = torch.nn.Linear(self.train_set.x.shape[1], 2).requires_grad_(False)
        self.unused = torch.nn.Linear(self.train_set.x.shape[1], 2)

    def configure_optimizers(self):
        return torch.optim.Adam(
            [each for name, each in self.named_parameters() if "unused" not in name], self.hparams.lr
        )

    def samples(self):
        layer = {"trained": self, "frozen": self.frozen, "unused": self.unused}.get(self.judge)
        for x, y in self.train_set:
            if layer is None or layer(x[None]).softmax(1).max() < 0.999:
                yield x, y

    def train_dataloader(self):
        return DataLoader(Experience(self.samples), 8)


def trainer():
    return make_trainer(max_epochs=20, limit_val_batches=0)


@pytest.mark.parametrize("judge", ["trained", "frozen", "unused", None])
def test_the_rate_stays_only_if_the_stream_runs_a_layer_that_is_trained(judge):
    found = finders.lr_find(trainer(), seeded(Streams, judge), num_training=20)
    facades.tune(trainer(), model := seeded(Streams, judge))
    if judge == "trained":
        assert found.suggestion() == model.hparams.lr == 1e-5 and "makes its own data" in found.reason
    else:
        assert min(found.suggestion(), model.hparams.lr) > 1e-3


def test_a_monitor_can_still_choose_a_rate_for_such_a_model():
    found = finders.lr_find(
        make_trainer(max_epochs=20), seeded(Streams, "trained"), num_training=20, monitor="val_loss"
    )
    assert found.suggestion() > 1e-3
