"""Jobs whose memory runs out for different reasons. Each takes a batch size, and returns a module."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

WIDTH = 8


class Job(pl.LightningModule):
    """`loader` makes a loader of a size, and `flags` go to the Trainer."""

    def __init__(
        self, net: nn.Module, loader: Callable[[int], Any], size: int, rows: int, method: str = "fit", **flags: Any
    ) -> None:
        super().__init__()
        self.net, self.loader, self.batch_size = net, loader, size
        self.rows, self.method, self.flags = rows, method, flags

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.net(batch).square().mean()

    def test_step(self, batch: Tensor, batch_idx: int) -> None:
        self.net(batch)

    def predict_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.net(batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 1e-4)

    def train_dataloader(self) -> Any:
        return self.loader(self.batch_size)

    test_dataloader = predict_dataloader = train_dataloader


class Sequences(Dataset):
    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tensor:
        return torch.ones(self.lengths[index], WIDTH)


class Stream(IterableDataset):
    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.ones(length, WIDTH) for length in self.lengths)


class AllPairs(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        embedded = super().forward(x.flatten(1))
        return (embedded[:, None] - embedded).square().sum(2)


def _wide(hidden: int, out: int = 1) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.LayerNorm(hidden), nn.Linear(hidden, out))


def _job(net: nn.Module, data: Any, size: int, method: str = "fit", flags: Any = None, **loader: Any) -> Job:
    return Job(
        net, lambda size: DataLoader(data, batch_size=size, **loader), size, len(data.lengths), method, **(flags or {})
    )


def _padded(samples: list[Tensor]) -> Tensor:
    return pad_sequence(samples, batch_first=True)


def plain(size: int) -> Job:
    return _job(_wide(8192), Sequences([1] * 4000), size)


def quadratic(size: int) -> Job:
    """A contrastive loss compares every sample with every other."""
    return _job(AllPairs(WIDTH, 64), Sequences([1] * 2000), size)


def large_fixed_cost(size: int) -> Job:
    """Weights, gradients and Adam's moments take half of the memory."""
    net = nn.Sequential(nn.Linear(WIDTH, 16), nn.Linear(16, 16384), nn.Tanh(), nn.Linear(16384, 1))
    tables = nn.ParameterList(torch.zeros(500_000) for _ in range(9))
    net[0].tables = tables
    net.register_forward_hook(lambda net, _, out: out + sum(table.square().mean() for table in tables))
    return _job(net, Sequences([1] * 2000), size, flags={"accumulate_grad_batches": 2})


def packed(size: int) -> Job:
    """Shuffled sequences of 1 to 40 tokens, joined end to end."""
    source = random.Random(0)
    lengths = [source.randint(1, 40) for _ in range(1500)]
    return _job(_wide(2048), Sequences(lengths), size, shuffle=True, collate_fn=torch.cat)


def shuffled_long_rows(size: int) -> Job:
    """Three rows in 1,500 are four times as long as the others, and a batch is padded to its longest."""
    lengths = [32 if row % 500 == 317 else 8 for row in range(1500)]
    return _job(_wide(2048), Sequences(lengths), size, shuffle=True, collate_fn=_padded)


def growing_stream(size: int) -> Job:
    """Iterable data, packed, whose sequences get longer."""
    return _job(_wide(2048), Stream([4 + row // 100 for row in range(2000)]), size, collate_fn=torch.cat)


def workers(size: int) -> Job:
    return _job(_wide(8192), Sequences([1] * 4000), size, num_workers=1)


def testing(size: int) -> Job:
    return _job(_wide(32768), Sequences([1] * 3000), size, "test")


def kept_predictions(size: int) -> Job:
    """The results that `predict` keeps take a third of the memory by its end."""
    net = nn.Sequential(_wide(32768, 4), nn.Linear(4, 4096))
    return _job(net, Sequences([1] * 3200), size, "predict")


JOBS = [
    plain,
    quadratic,
    large_fixed_cost,
    packed,
    shuffled_long_rows,
    growing_stream,
    workers,
    testing,
    kept_predictions,
]
