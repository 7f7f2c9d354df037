"""How an optimizer's own steps grow or shrink over a run, apart from any scheduler.

RAdam warms itself up, Adagrad slows down, and a long momentum takes hundreds of steps to build. A trial sees only the
start of that. So a new optimizer of the same kind is fed noisy gradients for a few numbers, which costs no training.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

_MOST_STEPS = 2000  # the usual momenta and warm-ups have settled by then
_SIGNAL = 0.05  # of the noise in a gradient: in training, too, most of it is noise
_MOST_CHANGE = 8.0  # an optimizer that chooses its own step size would give any figure
_OWN = ("params", "param_names")
_DEVICE_OPTIONS = ("fused", "capturable", "foreach")


def steady(steps: int) -> float:
    return 1.0


def step_growth_of(optimizer: torch.optim.Optimizer, rate: float, planned_steps: int) -> Callable[[int], float]:
    """Return a function of `steps`: the optimizer's mean move over the run, divided by that of its first `steps`."""
    cls, group = type(optimizer), optimizer.param_groups[0]
    device = group["params"][0].device if group["params"] else None
    options = {name: value for name, value in group.items() if name not in _OWN}
    options |= {name: False for name in _DEVICE_OPTIONS if name in options}

    @functools.cache  # only a search that reaches a verdict asks
    def travel() -> list[float]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _travel(cls, options | {"lr": rate}, device, min(planned_steps, _MOST_STEPS))
        except Exception:  # one that wraps another, or needs a closure or sparse gradients, is taken to be steady
            return [0.0]

    def growth(steps: int) -> float:
        is_known = 0 < travel()[-1] < float("inf")
        return _ratio(travel(), steps) if is_known else 1.0

    return growth


def _travel(cls: Any, options: dict[str, Any], device: torch.device | None, steps: int) -> list[float]:
    weight = torch.nn.Parameter(torch.zeros(16, 16, dtype=torch.float32, device=device))
    twin = cls([options | {"params": [weight]}], lr=options["lr"])
    noise = torch.randn(steps, 8, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    step, moves = type(twin).step, []
    step = step.__wrapped__ if hasattr(step, "hooked") else step  # past torch's global hooks
    for gradient in (torch.cat([noise, -noise], 1) - _SIGNAL).to(weight.device):  # mirrored, so the noise cancels
        weight.grad = gradient
        step(twin)
        moves.append(weight.detach().mean())
        weight.data.zero_()
    return torch.stack(moves).cumsum(0).tolist()


def _ratio(travel: list[float], steps: int) -> float:
    steps = min(steps, len(travel))
    early = travel[steps - 1] / steps
    return min(max(travel[-1] / len(travel) / early, 1 / _MOST_CHANGE), _MOST_CHANGE) if early > 0 else 1.0
