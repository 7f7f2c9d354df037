"""An optimizer's own warm-up or decay."""

import pytest
import torch
from torch import optim

from finders.learning_rate.route import step_growth_of


@pytest.mark.parametrize(
    ("cls", "options", "least", "most"),
    [
        (optim.SGD, {}, 0.99, 1.01),
        (optim.AdamW, {"fused": True, "weight_decay": 0.1}, 0.9, 1.1),
        (optim.SGD, {"momentum": 0.99}, 3, 5),
        (optim.RAdam, {}, 2, 5),
        (optim.Adagrad, {}, 0.2, 0.3),
        (optim.LBFGS, {}, 1, 1),
    ],
)
def test_step_growth(cls, options, least, most):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, state = cls([weight], lr=0.1, **options), torch.get_rng_state()
    assert least <= step_growth_of(optimizer, 1e-3, 1000)(50) <= most
    assert weight.tolist() == [1, 1, 1]
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert torch.equal(state, torch.get_rng_state())
