"""Every later version must open the committed snapshots, so neither they nor the classes here may change."""

import json
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import snapshot
from tests import kit

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = torch.arange(72.0).reshape(24, 3) % 7 / 8


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.25), nn.Linear(3, 3))
        self.net[2].weight = self.net[0].weight
        self.rng, self.seen, self.kinds = np.random.default_rng(), [], None

    def training_step(self, batch):
        self.seen.append([*batch.tolist(), int(self.rng.integers(100))])
        loss = (self.net(ROWS[batch]) - ROWS[batch]).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(24), 4, shuffle=True)


def kinds():
    return [torch.eye(2).to_sparse(), torch.ones(2, 1).bfloat16().expand(2, 2), np.arange(3), {(1, 2): 1j}, {b"a"}]


def long_values():
    return ["\N{SNOWMAN}" * 300, b"\xff" * 300, bytearray(300), ["a", None, 1.5] * 20]


def make_trainer(*callbacks):
    return kit.make_trainer(*callbacks, accumulate_grad_batches=2)


def outcome(trainer, model):
    numbers = [*nn.utils.parameters_to_vector(model.parameters()).tolist(), trainer.callback_metrics["loss"].item()]
    return {"seen": model.seen, "numbers": numbers}


def drops_out_as_the_fixtures_did():
    """Some builds of torch draw their masks in another way."""
    torch.manual_seed(0)
    return nn.functional.dropout(torch.ones(6), 0.25).bool().tolist() == [False, True, True, False, True, False]


@pytest.mark.filterwarnings("error:The snapshot")
@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens_and_resumes(version):
    """It was captured in the third batch of the second epoch, between two optimizer steps."""
    stored, trainer, model = snapshot.load(FIXTURES / f"format-{version}"), make_trainer(), Model()
    assert (stored.loops.current_epoch, stored.loops.global_step) == (1, 4)
    snapshot.restore(stored, trainer, model)
    trainer.fit(model)
    expected, got = json.loads((FIXTURES / "format-1-outcome.json").read_text()), outcome(trainer, model)
    assert got["seen"][:12] == expected["seen"][:12]  # to the end of the stored epoch
    if drops_out_as_the_fixtures_did():
        assert got["seen"] == expected["seen"]
        assert got["numbers"] == pytest.approx(expected["numbers"], abs=1e-5)  # other processors round otherwise
    assert repr(model.kinds) == repr(kinds())
    assert version == 1 or model.long == long_values()
