"""The global random generators. Those that objects own are found by the walk."""

import functools
import random
import sys
from typing import Any

import torch


class DeviceStream:
    """An accelerator's default generator, reached through its module. Every back end has these functions."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def get_state(self) -> torch.Tensor:
        return getattr(torch, self.device.type).get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        # Setting it makes cuDNN seed its RNN dropout anew, even if the state is the same.
        if not torch.equal(state, self.get_state()):
            getattr(torch, self.device.type).set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        backend = getattr(torch, self.device.type)
        getattr(backend, "manual_seed_all", backend.manual_seed)(seed)  # to choose one device would start it


TorchGenerator = torch.Generator | DeviceStream


def host_generators() -> dict[str, Any]:
    generators: dict[str, Any] = {"python": random.random.__self__, "torch": torch.default_generator}  # type: ignore[attr-defined]
    if "numpy" in sys.modules:
        generators["numpy"] = sys.modules["numpy"].random.mtrand._rand
    return generators


def generators_in_use(used: torch.device | None) -> dict[str, Any]:
    """The global generators by name: the host's, those of `used` and of started accelerators. No other is started.

    The stream of `used` is also under the name of its type, by which a run on another index finds it.
    """
    streams = {}
    for name in dict.fromkeys(("cuda", "xpu", torch._C._get_privateuse1_backend_name(), used.type if used else "")):
        backend = getattr(torch, name, None)
        if not hasattr(backend, "get_rng_state"):
            continue
        is_used = used is not None and used.type == name
        if used is not None and is_used:
            streams[name] = _stream(name, used.index or 0)
        if is_used or getattr(backend, "is_initialized", bool)():
            count = getattr(backend, "device_count", int)()
            streams |= {f"{name}:{index}": _stream(name, index) for index in range(count)}
    return host_generators() | streams


@functools.cache
def _stream(name: str, index: int) -> DeviceStream:
    return DeviceStream(torch.device(name, index))
