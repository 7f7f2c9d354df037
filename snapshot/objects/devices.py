"""Where the tensors that a restore has to build go, when the run is on another device than it was."""

import attrs
import torch

from snapshot.objects.tensors import Values

CPU = torch.device("cpu")


@attrs.frozen
class Devices:
    """Maps stored devices to this run's. By default, everything is built on the CPU, and no accelerator is started."""

    stored: torch.device = CPU  # the one that the captured run trained on
    live: torch.device = CPU
    followers: frozenset[Values] = frozenset()  # from a run on the CPU: the tensors that go with the model
    uses_accelerators: bool = False

    @property
    def leaves_host_in_doubt(self) -> bool:
        """Whether a stored "cpu" may mean the run's own device, or the run has no device yet."""
        return not self.uses_accelerators or self.stored == CPU != self.live

    def place(self, device: torch.device, values: Values | None = None) -> torch.device:
        if device == self.stored and (device.type != "cpu" or values in self.followers):
            return self.live
        if device.type in ("cpu", "meta"):
            return device
        backend = vars(torch).get(device.type) if self.uses_accelerators else None
        is_here = backend is not None and backend.is_available() and (device.index or 0) < backend.device_count()
        return device if is_here else self.live
