"""How much memory a process uses and may use, on the host and on an accelerator."""

import numbers
import re
import sys
from typing import Any, Protocol

import attrs
import psutil
import torch

from finders.trial import host
from finders.trial.allocators import statistics_of
from snapshot import UsageError

USABLE_SHARE = 0.9  # of free host memory: the kernel starts to kill before the last byte is gone
# glibc serves tensors below 32 MB from a heap, whose holes made the same step's peak vary by about this share of it.
FRAGMENTS = 0.3
LEAK = 1 << 20  # more than this still in use after a failed trial is worth a garbage collection
_FEWEST_BYTES = 1000
_AMOUNT = re.compile(r"(?P<number>\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?P<unit>%|(?P<prefix>[kmgt]?)(?P<binary>i?)b?)")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@attrs.frozen
class Reading:
    """What a trial took, in bytes. `resident` is what stays in use between steps."""

    peak: int
    resident: int
    budget: int
    retries: int = 0  # how often the allocator had to give up its cache and try again


class Meter(Protocol):
    """Measures the memory of one trial, between `begin` and `end`."""

    def room(self) -> float: ...
    def begin(self) -> None: ...
    def end(self, queued: int = 0) -> Reading | None: ...
    def wait(self) -> None: ...
    def held(self) -> int: ...
    def has_leaked(self) -> bool: ...
    def release(self) -> None: ...


def parse_limit(value: Any) -> int | float | None:
    """Bytes as an int, or a share of the device as a float."""
    limit = None if value is None else _parsed(value)
    if isinstance(limit, int) and limit < _FEWEST_BYTES:
        raise UsageError(
            f"memory_limit={value!r} means {limit} bytes, in which nothing fits. Give a size with its unit, such as "
            f"'{limit}GB', or a share of the device up to 1.0."
        )
    return limit


def _from_text(text: str) -> int | float | None:
    found = _AMOUNT.fullmatch(text.strip().lower())
    if found is None or len(text) >= 64:
        return None
    number = float(found["number"])
    if not found["unit"]:
        return int(number) if found["number"].isdigit() else number
    if found["unit"] == "%":
        return number / 100 if number <= 100 else None
    size = number * (1024 if found["binary"] else 1000) ** _UNITS[found["prefix"]]
    return int(size) if size < 2**63 else None


def _parsed(value: Any) -> int | float:
    number = _from_text(value) if isinstance(value, str) else value
    if isinstance(number, numbers.Real) and not isinstance(number, bool) and 0 < float(number) < 2**63:
        is_share = isinstance(number, float) and number <= 1
        return float(number) if is_share else int(float(number))
    raise UsageError(
        f"memory_limit={value!r} cannot be used. Give bytes, a size such as '8GB' or '8 GiB', or a share of the "
        "device such as 0.8."
    )


def in_units(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"


def meter_for(device: torch.device, limit: int | float | None, sharing: int) -> Meter:
    """The meter that suits a device. `sharing` is the number of ranks on this machine."""
    if (statistics := statistics_of(device)) is not None:
        return DeviceMeter(device, statistics, limit)
    if device.type == "cpu" and psutil.LINUX:
        return HostMeter(limit, sharing)
    if limit is not None:
        raise UsageError(
            f"memory_limit={limit!r} cannot be kept: the memory of {device} cannot be measured on {sys.platform}. "
            "Bound the search with `max_val` instead."
        )
    return NoMeter(device)


class NoMeter:
    """For a device whose memory cannot be read. The search then goes by failures alone."""

    def __init__(self, device: torch.device) -> None:
        self._backend = getattr(torch, device.type, None)

    def room(self) -> float:
        return float("inf")

    def begin(self) -> None:
        self.release()

    def release(self) -> None:
        getattr(self._backend, "empty_cache", lambda: None)()

    def end(self, queued: int = 0) -> None:
        return None

    def wait(self) -> None:
        getattr(self._backend, "synchronize", lambda: None)()

    def held(self) -> int:
        return 0

    def has_leaked(self) -> bool:
        return True


class DeviceMeter:
    """An accelerator's memory, as its caching allocator counts it."""

    def __init__(self, device: torch.device, statistics: Any, limit: int | float | None) -> None:
        self._device, self._backend, self._limit = device, statistics, limit
        self._at_start = self._retries = 0

    def room(self) -> float:
        return float("inf")  # a snapshot takes none of a device's memory

    def begin(self) -> None:
        self.release()
        self._backend.reset_peak_memory_stats(self._device)
        self._at_start, self._retries = self._backend.memory_allocated(self._device), self._count_retries()

    def release(self) -> None:
        self.wait()
        self._backend.empty_cache()

    def end(self, queued: int = 0) -> Reading:
        backend, device = self._backend, self._device
        self.wait()
        free, total = backend.mem_get_info(device)
        share = getattr(backend, "get_per_process_memory_fraction", lambda _: 1.0)(device)
        most = int(min(free + backend.memory_reserved(device), share * total))
        resident, retries = backend.memory_allocated(device), self._count_retries() - self._retries
        if self._limit is None:  # under pressure the allocator gives up its cache, so only what is allocated counts
            peak = backend.max_memory_allocated(device)
            return Reading(peak, resident, max(most, peak), retries)
        limit = self._limit * total if isinstance(self._limit, float) else self._limit
        return Reading(backend.max_memory_reserved(device), resident, int(min(most, limit)), retries)

    def _count_retries(self) -> int:
        counts = self._backend.memory_stats(self._device) if hasattr(self._backend, "memory_stats") else {}
        return int(counts.get("num_alloc_retries", 0))

    def wait(self) -> None:
        self._backend.synchronize(self._device)

    def held(self) -> int:
        return int(self._backend.memory_allocated(self._device))

    def has_leaked(self) -> bool:
        return self.held() > self._at_start + LEAK


class HostMeter:
    """The resident memory of this process and its loaders' workers, as Linux counts it."""

    def __init__(self, limit: int | float | None, sharing: int) -> None:
        host.trim_heap()
        self._budget = int(host.in_use() + USABLE_SHARE * host.free_physical() / sharing)
        if limit is not None:
            given = limit * host.total_physical() / sharing if isinstance(limit, float) else limit
            self._budget = int(min(self._budget, given))
        self._at_start = host.in_use(), host.allocated()
        self._earlier_peak: int | None = None  # where it could not be reset
        self._heap = 0  # the most that malloc has held on to after a trial

    def room(self) -> float:
        return min(self._budget - host.in_use(), host.below_rlimits())

    def begin(self) -> None:
        self.release()
        self._earlier_peak = None if host.reset_peak() else host.peak()
        self._at_start = host.in_use(), host.allocated()

    def end(self, queued: int = 0) -> Reading | None:
        """The trial's reading, if it can be told. `queued` is the shared memory that no process has mapped."""
        most, used, room = host.peak(), host.in_use(), host.below_rlimits()
        if most == self._earlier_peak:
            return None  # this trial's is hidden below it
        workers = host.memory_of_workers()
        host.trim_heap()
        resident = host.in_use()
        self._heap = max(self._heap, used - resident)
        peak = most + workers + queued + int(FRAGMENTS * self._heap)
        # Under a resource limit the allocator fails, so whatever ran was within it.
        return Reading(peak, resident + workers, int(min(self._budget, max(peak, used + workers + queued + room))))

    def wait(self) -> None:
        """The CPU has nothing queued."""

    def held(self) -> int:
        return 0  # from one batch to the next, the heap's noise hides what a step keeps

    def release(self) -> None:
        host.free_workspaces()
        host.trim_heap()

    def has_leaked(self) -> bool:
        self.release()
        return host.in_use() > self._at_start[0] + LEAK or host.allocated() > self._at_start[1] + LEAK
