"""`rewindable`, in a plain torch loop."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import snapshot


def train(model, optimizer, schedule):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 3) * random.random() + np.random.rand()).square().mean().backward()
        optimizer.step()
        schedule.step()
    return [value.tolist() for value in model.state_dict().values()]


def test_every_branch_starts_from_the_same_state():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    job, weight = (model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)), model[0].weight
    train(*job)
    with snapshot.rewindable(*job) as start:
        first = train(*job)
        assert train(*job) != first
        start.rewind()
        assert train(*job) == first
    assert train(*job) == first
    assert model[0].weight is weight


def test_it_rewinds_after_an_error_and_takes_any_object():
    notes, large = {"seen": [1]}, (torch.zeros(10_000_000), np.zeros(5_000_000))
    with pytest.raises(KeyboardInterrupt), snapshot.rewindable(notes, *large):
        notes["seen"].append(2)
        large[0][12345] = large[1][12345] = 1
        raise KeyboardInterrupt
    assert notes == {"seen": [1]}
    assert not large[0].any()
    assert not large[1].any()


def test_what_it_cannot_rewind_is_named():
    with pytest.warns(UserWarning, match=r"objects\[1\]\['rows'\] .* cannot be rewound"):
        snapshot.rewindable([], {"rows": (row for row in range(3))})
    held = {"table": torch.zeros(10_000_000)}
    with pytest.warns(UserWarning, match=r"objects\[0\]\['table'\] changed"), snapshot.rewindable(held):
        held["table"].add_(1)
