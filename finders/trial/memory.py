"""How much memory a process uses and may use, on the host and on an accelerator, and which CPUs it has."""

import ctypes
import math
import multiprocessing
import numbers
import operator
import os
import re
import shutil
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import psutil
import torch

from snapshot import UsageError
from snapshot.interface import do_nothing

USABLE_SHARE = 0.9  # of free host memory: the kernel starts to kill before the last byte is gone
# glibc serves tensors below 32 MB from a heap, whose holes made the same step's peak vary by about this share of it.
_FRAGMENTS = 0.3
_LEAK = 1 << 20  # more than this still in use after a failed trial is worth a garbage collection
_FEWEST_BYTES = 1000
_AMOUNT = re.compile(r"(?P<number>\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?P<unit>%|(?P<prefix>[kmgt]?)(?P<binary>i?)b?)")
_STATISTICS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "mem_get_info")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_PROC, _CGROUP, _SHARED = Path("/proc"), Path("/sys/fs/cgroup"), Path("/dev/shm")


@attrs.frozen
class Reading:
    """What a trial took, in bytes. `resident` is what stays in use between steps."""

    peak: int
    resident: int
    budget: int
    retries: int = 0  # how often the allocator had to give up its cache and try again
    refusals: int = 0  # its errors that were caught. cuDNN then takes a kernel with a smaller workspace, and keeps it


def parse_limit(value: Any) -> int | float | None:
    """A `memory_limit`: bytes as an int, or a share of the device as a float."""
    if value is None:
        return None
    number = _from_text(value) if isinstance(value, str) else value
    if not isinstance(number, numbers.Real) or isinstance(number, bool) or not 0 < float(number) < 2**63:
        raise UsageError(
            f"memory_limit={value!r} cannot be used. Give bytes, a size such as '8GB' or '8 GiB', or a share of the "
            "device such as 0.8."
        )
    if isinstance(number, float) and number <= 1:
        return float(number)
    if (size := int(float(number))) < _FEWEST_BYTES:
        raise UsageError(
            f"memory_limit={value!r} means {size} bytes, in which nothing fits. Give a size with its unit, such as "
            f"'{size}GB', or a share of the device up to 1.0."
        )
    return size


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


def in_units(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"


class Meter:
    """Measures a trial, between `begin` and `end`. This one is for a device whose memory cannot be read."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, getattr(torch, device.type, None)

    def room(self) -> float:
        """The host's memory that a snapshot could take without showing in a reading."""
        return math.inf

    @contextmanager
    def sparing(self, share: float) -> Iterator[bool]:
        """Have a block do without this share of the memory that steps have. It is told whether that can be done."""
        yield False

    def begin(self) -> None:
        self.release()

    def end(self, queued: int = 0) -> Reading | None:
        """The trial's reading, if it can be told. `queued` is the shared memory that no process has mapped."""
        return None

    def wait(self) -> None:
        getattr(self._backend, "synchronize", do_nothing)()

    def release(self) -> None:
        getattr(self._backend, "empty_cache", do_nothing)()

    def held(self) -> int:
        """The memory in use, where that can be compared from one batch to the next. A heap's noise would hide it."""
        return 0

    def has_leaked(self) -> bool:
        return True


def meter_for(device: torch.device, limit: int | float | None, sharing: int) -> Meter:
    """The meter that suits a device. `sharing` is the number of ranks on this machine."""
    if device.type == "cpu" and psutil.LINUX:
        return _HostMeter(limit, sharing)
    if device.type != "cpu" and (statistics := _statistics_of(device)) is not None:
        return _DeviceMeter(device, statistics, limit)
    if limit is not None:
        raise UsageError(
            f"memory_limit={limit!r} cannot be kept: the memory of {device} cannot be measured on {sys.platform}. "
            "Bound the search with `max_val` instead."
        )
    return Meter(device)


class _DeviceMeter(Meter):
    """An accelerator's memory, as its caching allocator counts it."""

    def __init__(self, device: torch.device, statistics: Any, limit: int | float | None) -> None:
        self._device, self._limit = device, limit
        self._backend: Any = statistics
        self._at_start, self._counted = 0, (0, 0)
        self._resident = math.inf  # by the last reading. Without one, nothing is spared

    @contextmanager
    def sparing(self, share: float) -> Iterator[bool]:
        """No reading tells how much of the free memory is of use, so the allocator's own limit is lowered."""
        backend, device = self._backend, self._device
        if not share or not hasattr(backend, "get_per_process_memory_fraction"):
            yield False
            return
        before, (most, total) = self._fraction(), self._most_and_total()
        backend.set_per_process_memory_fraction((most - share * max(0, most - self._resident)) / total, device)
        try:
            yield self._resident < most
        finally:
            backend.set_per_process_memory_fraction(before, device)

    def begin(self) -> None:
        self.release()
        self._backend.reset_peak_memory_stats(self._device)
        self._at_start, self._counted = self.held(), self._retries_and_refusals()

    def end(self, queued: int = 0) -> Reading:
        backend, device = self._backend, self._device
        self.wait()
        most, total = self._most_and_total()
        self._resident = resident = backend.memory_allocated(device)
        retries, refusals = map(operator.sub, self._retries_and_refusals(), self._counted)
        if self._limit is None:  # under pressure the allocator gives up its cache, so only what is allocated counts
            peak = backend.max_memory_allocated(device)
            return Reading(peak, resident, max(most, peak), retries, refusals)
        limit = self._limit * total if isinstance(self._limit, float) else self._limit
        return Reading(backend.max_memory_reserved(device), resident, int(min(most, limit)), retries, refusals)

    def wait(self) -> None:
        self._backend.synchronize(self._device)

    def release(self) -> None:
        self.wait()
        self._backend.empty_cache()

    def held(self) -> int:
        return int(self._backend.memory_allocated(self._device))

    def has_leaked(self) -> bool:
        return self.held() > self._at_start + _LEAK

    def _fraction(self) -> float:
        """The share of the device that this process may take."""
        return min(1.0, getattr(self._backend, "get_per_process_memory_fraction", lambda _: 1.0)(self._device))

    def _most_and_total(self) -> tuple[int, int]:
        free, total = self._backend.mem_get_info(self._device)
        return int(min(free + self._backend.memory_reserved(self._device), self._fraction() * total)), total

    def _retries_and_refusals(self) -> tuple[int, int]:
        counts = self._backend.memory_stats(self._device) if hasattr(self._backend, "memory_stats") else {}
        return counts.get("num_alloc_retries", 0), counts.get("num_ooms", 0)


def _statistics_of(device: torch.device) -> Any:
    """An object with the memory functions of `torch.cuda`, for an accelerator. None if it reports no memory."""
    if device.type == "mps":
        return _metal()
    own = getattr(torch, device.type, None)
    if all(hasattr(own, name) for name in (*_STATISTICS, "reset_peak_memory_stats")):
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


class _HostMeter(Meter):
    """The resident memory of this process and its loaders' workers, as Linux counts it."""

    def __init__(self, limit: int | float | None, sharing: int) -> None:
        super().__init__(torch.device("cpu"))
        _trim_heap()
        self._process = psutil.Process()
        self._at_start = self._process.memory_info()
        self._budget = int(self._at_start.rss + USABLE_SHARE * free_physical() / sharing)
        if limit is not None:
            given = limit * total_physical() / sharing if isinstance(limit, float) else limit
            self._budget = int(min(self._budget, given))
        self._earlier_peak: int | None = None  # where it could not be reset
        self._heap = 0  # the most that malloc has held on to after a trial

    def room(self) -> float:
        return min(self._budget - self._in_use(), _below_rlimits())

    def begin(self) -> None:
        self.release()
        try:
            (_PROC / "self/clear_refs").write_text("5")  # Linux then counts the peak afresh
        except OSError:
            self._earlier_peak = self._peak()
        self._at_start = self._process.memory_info()

    def end(self, queued: int = 0) -> Reading | None:
        most, used, room = self._peak(), self._in_use(), _below_rlimits()
        if most == self._earlier_peak:
            return None  # this trial's is hidden below it
        workers = memory_of_workers()
        _trim_heap()
        resident = self._in_use()
        self._heap = max(self._heap, used - resident)
        peak = most + workers + queued + int(_FRAGMENTS * self._heap)
        # Under a resource limit the allocator fails, so whatever ran was within it.
        return Reading(peak, resident + workers, int(min(self._budget, max(peak, used + workers + queued + room))))

    def release(self) -> None:
        """Also free what MKL keeps for each size of matrix that it has seen. A run at one size would not hold that."""
        library = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
        with suppress(OSError, AttributeError):  # a build without MKL
            ctypes.CDLL(str(library), os.RTLD_NOLOAD | os.RTLD_LAZY).mkl_serv_free_buffers()
        _trim_heap()

    def has_leaked(self) -> bool:
        self.release()
        now = self._process.memory_info()
        return now.rss > self._at_start.rss + _LEAK or now.data > self._at_start.data + _LEAK

    def _in_use(self) -> int:
        return self._process.memory_info().rss

    def _peak(self) -> int:
        found = re.search(r"VmHWM:\s*(\d+) kB", (_PROC / "self/status").read_text())
        return int(found[1]) * 1024 if found else self._in_use()  # some sandboxes keep no peak


def _trim_heap() -> None:
    """Have malloc give back its free memory, which would pass for memory in use."""
    with suppress(OSError, AttributeError):  # it is not glibc's
        ctypes.CDLL(None).malloc_trim(0)


def free_host_memory() -> float:
    """What this process could still take, container and resource limits included."""
    return min(free_physical(), _below_rlimits())


def free_physical() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _container_limits())])


def total_physical() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_limits())])


def free_shared_memory() -> float:
    """The free bytes of /dev/shm, through which workers send batches. Only Linux limits it by itself."""
    return shutil.disk_usage(_SHARED).free if _SHARED.is_dir() else math.inf


def memory_of_workers() -> int:
    """The bytes that loader workers alone use. The ranks that Lightning starts are not counted."""
    total = 0
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            total += psutil.Process(child.pid).memory_full_info().uss
    return total


def usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cpu_quotas() -> dict[str, float]:
    """By control group, the CPUs' worth of time that all its processes get together."""
    quotas: dict[str, float] = {}
    for group, is_old in _control_groups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_old else ("cpu.max",)
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                quotas[str(group)] = quota / period
    return quotas


def _below_rlimits() -> float:
    if not psutil.LINUX:
        return math.inf
    process = psutil.Process()
    used = {psutil.RLIMIT_DATA: process.memory_info().data, psutil.RLIMIT_AS: process.memory_info().vms}
    limits = ((process.rlimit(resource)[0], use) for resource, use in used.items())
    return min((limit - use for limit, use in limits if limit != psutil.RLIM_INFINITY), default=math.inf)


def _container_limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group. Cached files are given back on demand."""
    for group, is_old in _control_groups("memory"):
        if is_old:
            limit, use, prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            limit, use, prefix = "memory.max", "memory.current", ""
        with suppress(OSError, ValueError):  # not mounted here, or without a limit
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            cached = sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
            yield int((group / limit).read_text()), int((group / use).read_text()) - cached


def _control_groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each control group that this process is in, and whether it is of version 1."""
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = _CGROUP / controller if controllers else _CGROUP, Path(path.lstrip("/"))
                yield from ((root / part, bool(controllers)) for part in (own, *own.parents))
