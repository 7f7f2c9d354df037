"""Random generators: the global ones, and the state of any. Those that objects own are found by the walk."""

import functools
import random
import sys
from typing import Any

import attrs
import torch

from snapshot.blobs import Reader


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


def host_rngs() -> dict[str, Any]:
    generators: dict[str, Any] = {"python": random.random.__self__, "torch": torch.default_generator}  # type: ignore[attr-defined]
    if "numpy" in sys.modules:
        generators["numpy"] = sys.modules["numpy"].random.mtrand._rand
    return generators


def rngs_in_use(used: torch.device | None) -> dict[str, Any]:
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
    return host_rngs() | streams


@functools.cache
def _stream(name: str, index: int) -> DeviceStream:
    return DeviceStream(torch.device(name, index))


@attrs.define(eq=False)
class SavedRNG:
    family: str
    state: Any

    @classmethod
    def of(cls, generator: Any) -> "SavedRNG":
        family = rng_family(type(generator))
        assert family is not None
        if family == "python":
            return cls(family, random.Random.getstate(generator))
        if family == "torch":
            return cls(family, generator.get_state())
        if family == "numpy.RandomState":
            return cls(family, generator.get_state(legacy=False))
        bits = getattr(generator, "bit_generator", generator)
        return cls(family, bits.state | {"seeds": getattr(_seeds_of(bits), "state", None)})

    def put_back(self, generator: Any, reader: Reader | None = None) -> None:
        if self.family == "python":
            random.Random.setstate(generator, self.state)
        elif self.family in ("torch", "numpy.RandomState"):
            generator.set_state(self.state)
        else:
            bits = getattr(generator, "bit_generator", generator)
            bits.state, seeds = self.state, _seeds_of(bits)
            if seeds is not None and self.state.get("seeds"):
                seeds.__init__(**self.state["seeds"])  # its attributes are read-only

    def to_json(self) -> Any:
        return bytes(self.state.tolist()).hex() if self.family == "torch" else _as_lists(self.state)

    @classmethod
    def from_json(cls, family: str, state: Any) -> "SavedRNG":
        if family == "torch":
            return cls(family, torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8, device="cpu"))
        if family == "python":
            return cls(family, (state[0], tuple(state[1]), state[2]))
        return cls(family, state)

    def build(self, device: torch.device) -> Any:
        if self.family == "python":
            generator: Any = random.Random(0)
        elif self.family == "torch":
            generator = torch.Generator(device)
        else:
            makers = sys.modules["numpy"].random
            name = self.state["bit_generator"]
            if name not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
                raise ValueError(f"unknown bit generator {name!r}")
            generator = getattr(makers, name)(0)
            if self.family != "numpy.BitGenerator":
                generator = (makers.Generator if self.family == "numpy.Generator" else makers.RandomState)(generator)
        self.put_back(generator)
        return generator


def rng_family(cls: type) -> str | None:
    if issubclass(cls, random.Random):
        return None if issubclass(cls, random.SystemRandom) else "python"
    if issubclass(cls, TorchGenerator):
        return "torch"
    makers = sys.modules.get("numpy.random")
    if not makers:
        return None
    for name in ("RandomState", "Generator", "BitGenerator"):
        if issubclass(cls, getattr(makers, name)):
            return f"numpy.{name}"
    return None


def _seeds_of(bits: Any) -> Any:
    """The SeedSequence of a NumPy bit generator, which counts the generators that it has spawned."""
    return getattr(bits, "seed_seq", None)


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    if isinstance(state, tuple | list | range):
        return [_as_lists(value) for value in state]
    return state.tolist() if hasattr(state, "tolist") else state
