"""Other people's data and modules: tuned, trained and restarted, they equal the runs by hand."""

import re
import warnings

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import facades.lightning as facades
import finders
from tests.kit import QUIET, seeded
from tests.libraries import library

pytestmark = pytest.mark.integration


def graph_job(batch_size=8, lr=0.003):
    geometric = library("torch_geometric")

    def graph(number):
        nodes = torch.randn(3 + number % 9, 4)
        edges = torch.randint(len(nodes), (2, 2 * len(nodes)))
        return geometric.data.Data(x=nodes, edge_index=edges, y=nodes[:, :1].mean(0, keepdim=True))

    graphs = [graph(number) for number in range(160)]
    data = library("torch_geometric.data.lightning").LightningDataset(graphs[:128], graphs[128:], batch_size=batch_size)
    return GraphModel(geometric.nn.GCNConv(4, 8), lr), {"datamodule": data}


class GraphModel(pl.LightningModule):
    def __init__(self, convolution, lr):
        super().__init__()
        self.convolution, self.head, self.lr, self.width = convolution, nn.Linear(8, 1), lr, 8

    def training_step(self, batch, batch_idx):
        hidden = self.convolution(batch.x, batch.edge_index).relu()
        pooled = library("torch_geometric").nn.global_mean_pool(hidden, batch.batch)
        return nn.functional.mse_loss(self.head(pooled), batch.y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=batch.num_graphs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def molecule_job(batch_size=8, lr=2e-4):
    chemprop = library("chemprop")
    smiles = [f"{'C' * carbons}{group}" for carbons in range(1, 17) for group in ("", "O", "N", "Cl", "C=O", "C#N")]
    points = [chemprop.data.MoleculeDatapoint.from_smi(each, [each.count("C") / 8 - ("O" in each)]) for each in smiles]
    sets = [chemprop.data.MoleculeDataset(each) for each in (points[16:], points[:16])]
    layers = chemprop.nn.BondMessagePassing(d_h=16), chemprop.nn.NormAggregation(), chemprop.nn.RegressionFFN(1, 16, 16)
    loaders = (
        chemprop.data.build_dataloader(sets[0], batch_size),
        chemprop.data.build_dataloader(sets[1], shuffle=False),
    )
    model = chemprop.models.MPNN(*layers, batch_norm=True, max_lr=lr)
    return model, dict(zip(("train_dataloaders", "val_dataloaders"), loaders, strict=True))


class Preempted(Exception):
    pass


class Preempts(pl.Callback):
    steps = []  # of the class, so that it is no edit

    def on_train_batch_start(self, trainer, *_):
        if self.steps == [trainer.global_step] and not finders.in_trial():
            self.steps.clear()
            raise Preempted


def trainer_with(*callbacks):
    return facades.Trainer(callbacks=list(callbacks), **(QUIET | {"max_epochs": 6}))


@pytest.mark.parametrize(
    ("make", "finder", "path"),
    [(graph_job, "scale_batch_size", "kwargs.batch_size"), (molecule_job, "lr_find", "max_lr")],
)
def test_a_bare_tune_finds_their_settings_and_the_run_restarts_as_the_one_by_hand(make, finder, path):
    def script():
        model, data = seeded(make)
        trainer = trainer_with(Preempts(), facades.AutoResume("run", every_n_steps=2))
        answers = trainer.tune(model, **data)
        assert trainer.tuner.results[finder].attr_name == path
        trainer.fit(model, **data)
        return model, answers

    Preempts.steps[:] = [5]
    with pytest.raises(Preempted):
        script()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tuned, answers = script()
    assert not [str(each.message) for each in caught if re.search("snapshot|restore|changed", str(each.message))]
    by_hand, data = seeded(make, answers["scale_batch_size"], answers["lr_find"].suggestion())
    trainer_with().fit(by_hand, **data)
    torch.testing.assert_close(tuned.state_dict(), by_hand.state_dict(), rtol=0, atol=0)
