"""The arguments of a batch's hook, moved to the host for a snapshot and back for the fit that continues."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from snapshot.objects.walk import Walk

_STAYS = "_stays_on_host"  # the user's transfer hook left it there, as it must with the lengths of packed sequences


def on_host(arguments: Sequence[Any], device: torch.device) -> list[Any]:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().cpu()
        if tensor.is_cpu:
            vars(moved)[_STAYS] = True
        return moved

    return _with_tensors(arguments, device, move)


def on_device(arguments: Sequence[Any], device: torch.device) -> list[Any]:
    return _with_tensors(arguments, device, lambda tensor: tensor if _STAYS in vars(tensor) else tensor.to(device))


def _with_tensors(arguments: Sequence[Any], device: torch.device, move: Callable[[Any], Any]) -> list[Any]:
    """A copy with `move` applied to each tensor. A batch may be of any class, so they are found by a walk."""
    if device.type == "cpu":
        return list(arguments)
    tensors = Walk({"": arguments}, weights=False, checks=False, whole=[""]).log.objects(torch.Tensor)
    moved = {id(tensor): move(tensor) for tensor in tensors}
    try:
        return copy.deepcopy(list(arguments), moved)
    except Exception:  # it holds a handle or an iterator
        return list(arguments)
