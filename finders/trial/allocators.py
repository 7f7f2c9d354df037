"""The statistics of a device's allocator, under the names that `torch.cuda` has for them."""

import types
from typing import Any

import torch

_COUNTS = (
    "memory_allocated",
    "memory_reserved",
    "max_memory_allocated",
    "max_memory_reserved",
    "reset_peak_memory_stats",
)


def statistics_of(device: torch.device) -> Any:
    """An object with the memory functions of `torch.cuda`, for this device. None if it reports no memory."""
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return _metal()
    own = getattr(torch, device.type, None)
    if all(hasattr(own, name) for name in (*_COUNTS, "mem_get_info")):
        return own
    generic = vars(torch.accelerator)
    try:
        generic["get_memory_info"](device)
    except (KeyError, RuntimeError):  # an older torch, or a back end without such an allocator
        return None
    return types.SimpleNamespace(**generic, mem_get_info=generic["get_memory_info"])


def _metal() -> Any:
    """The statistics of MPS. It keeps no peak, but holds on to freed memory, so what it holds stands for one."""
    mps = torch.mps

    def held(device: torch.device) -> int:
        return mps.driver_allocated_memory()

    return types.SimpleNamespace(
        **dict.fromkeys(("memory_reserved", "max_memory_allocated", "max_memory_reserved"), held),
        memory_allocated=lambda device: mps.current_allocated_memory(),
        mem_get_info=lambda device: (mps.recommended_max_memory() - held(device), mps.recommended_max_memory()),
        reset_peak_memory_stats=lambda device: None,
        synchronize=lambda device: mps.synchronize(),
        empty_cache=mps.empty_cache,
    )
