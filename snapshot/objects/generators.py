"""The global random generators. Those that objects own are found by the walk."""

import random
import sys
from typing import Any

import torch


def generators_in_use(used: str | None) -> dict[str, Any]:
    """`used` is the type of a device that is about to be used, if it has not been."""
    generators: dict[str, Any] = {"python": random.random.__self__, "torch": torch.default_generator}  # type: ignore[attr-defined]
    if "numpy" in sys.modules:
        generators["numpy"] = sys.modules["numpy"].random.mtrand._rand
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name)
        if name == used or backend.is_initialized():
            backend.init()  # or a trial would be the first to seed the generators, and then advance them
            generators |= {f"{name}:{index}": generator for index, generator in enumerate(backend.default_generators)}
    if used == "mps":
        generators["mps"] = torch.mps._get_default_mps_generator()
    return generators
