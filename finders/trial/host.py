"""This process's memory and CPUs and their limits, and how to make it hand memory back."""

import ctypes
import functools
import math
import multiprocessing
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_PROC, _CGROUP, _SHARED = Path("/proc"), Path("/sys/fs/cgroup"), Path("/dev/shm")


def free_host_memory() -> float:
    """What this process could still take, container and resource limits included."""
    return min(free_physical(), below_rlimits())


def free_physical() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _container_limits())])


def total_physical() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_limits())])


def in_use() -> int:
    return psutil.Process().memory_info().rss


def allocated() -> int:
    """The bytes that this process has asked for, whether it has touched them or not. Only on Linux."""
    return psutil.Process().memory_info().data


def peak() -> int:
    """The most memory that this process has had in use. Only on Linux, and some sandboxes keep no peak."""
    found = re.search(r"VmHWM:\s*(\d+) kB", (_PROC / "self/status").read_text())
    return int(found[1]) * 1024 if found else in_use()


def _control_groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each control group that this process is in, and whether it is of version 1."""
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = _CGROUP / controller if controllers else _CGROUP, Path(path.lstrip("/"))
                yield from ((root / part, bool(controllers)) for part in (own, *own.parents))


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


def usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def free_shared_memory() -> float:
    """The free bytes of /dev/shm, through which workers send batches. Only Linux limits it by itself."""
    return shutil.disk_usage(_SHARED).free if _SHARED.is_dir() else math.inf


def below_rlimits() -> float:
    if not psutil.LINUX:
        return math.inf
    process = psutil.Process()
    used = {psutil.RLIMIT_DATA: allocated(), psutil.RLIMIT_AS: process.memory_info().vms}
    limits = ((process.rlimit(resource)[0], use) for resource, use in used.items())
    return min((limit - use for limit, use in limits if limit != psutil.RLIM_INFINITY), default=math.inf)


def reset_peak() -> bool:
    """Have Linux count the peak afresh. Return whether that could be done."""
    try:
        (_PROC / "self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def memory_of_workers() -> int:
    """The bytes that loader workers alone use. The ranks that Lightning starts are not counted."""
    total = 0
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            total += psutil.Process(child.pid).memory_full_info().uss
    return total


def trim_heap() -> None:
    """Have malloc give back its free memory, which would pass for memory in use."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def free_workspaces() -> None:
    """Free what MKL keeps for each size of matrix that it has seen. A run at one size would not hold that."""
    if (free := _mkl_free_buffers()) is not None:
        free()


@functools.cache
def _mkl_free_buffers() -> Callable[[], None] | None:
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), os.RTLD_NOLOAD | os.RTLD_LAZY)
        return library.mkl_serv_free_buffers
    except (OSError, AttributeError):
        return None
