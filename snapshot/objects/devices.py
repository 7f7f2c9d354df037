"""Where the tensors that a restore has to build go, when the run is on another device than it was."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch

CPU = torch.device("cpu")


@attrs.frozen
class Devices:
    """By default, everything is built on the CPU, and no accelerator is started."""

    stored: torch.device = CPU  # the one that the captured run trained on
    live: torch.device = CPU
    weights: frozenset[tuple[int, ...]] = frozenset()  # the shapes of the parameters
    uses_accelerators: bool = False

    @classmethod
    def between(cls, nodes: Sequence[Any], stored: torch.device | None, live: torch.device) -> "Devices":
        """Where the snapshot does not say which device it was, its parameters do."""
        weights = [node.detail["values"] for node in nodes if node.kind == "tensor" and node.detail["parameter"]]
        stored = stored or next((each.device for each in weights if each.device.type != "meta"), CPU)
        return cls(stored, live, frozenset(tuple(each.shape) for each in weights if each.shape), True)

    def place(self, device: torch.device, shape: Sequence[int] = ()) -> torch.device:
        """A run on the CPU does not tell which tensors belong with the model. Those shaped like a parameter do."""
        if device == self.stored and (device.type != "cpu" or tuple(shape) in self.weights):
            return self.live
        if device.type in ("cpu", "meta"):
            return device
        backend = vars(torch).get(device.type) if self.uses_accelerators else None
        is_here = backend is not None and backend.is_available() and (device.index or 0) < backend.device_count()
        return device if is_here else self.live
