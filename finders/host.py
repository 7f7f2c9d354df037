"""What Linux says of this process's memory and of its limits, and how to make the process hand memory back."""

import ctypes
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

_PROC, _CGROUP = Path("/proc"), Path("/sys/fs/cgroup")


def free_host_memory() -> float | None:
    """What this process could still take, container and resource limits included. None where that is not known."""
    free = free_physical()
    return None if free is None else min(free, below_rlimits(own_status()))


def _fields(path: Path) -> dict[str, int]:
    lines = (line.replace(":", " ").split() for line in path.read_text().splitlines())
    return {
        words[0]: int(words[1]) * (1024 if words[2:] == ["kB"] else 1)
        for words in lines
        if len(words) > 1 and words[1].isdigit()
    }


def own_status() -> dict[str, int]:
    status = _fields(_PROC / "self/status")
    return {"VmHWM": status["VmRSS"], **status}  # some sandboxes keep no high-water mark


def free_physical() -> int | None:
    try:
        free = _fields(_PROC / "meminfo")["MemAvailable"]
    except (OSError, KeyError):
        return None
    return min([free, *(limit - used for limit, used in _container_limits())])


def total_physical() -> int:
    return min([_fields(_PROC / "meminfo")["MemTotal"], *(limit for limit, _ in _container_limits())])


def _container_limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group that this process is in. Cached files are given back on demand."""
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root, limit, use, prefix = (
                (_CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
                if controllers
                else (_CGROUP, "memory.max", "memory.current", "")
            )
            own = Path(path.lstrip("/"))
            for group in (root / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError):  # not mounted here, or without a limit
                    stat = _fields(group / "memory.stat")
                    cached = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                    yield int((group / limit).read_text()), int((group / use).read_text()) - cached


def below_rlimits(status: dict[str, int]) -> float:
    import resource  # Windows has none

    limits = {
        "VmData": resource.getrlimit(resource.RLIMIT_DATA)[0],
        "VmSize": resource.getrlimit(resource.RLIMIT_AS)[0],
    }
    left = [limit - status.get(name, 0) for name, limit in limits.items() if limit != resource.RLIM_INFINITY]
    return min(left, default=float("inf"))


def reset_peak() -> bool:
    """Return whether it could be done."""
    try:
        (_PROC / "self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def memory_of_workers() -> int:
    """Loader workers. The ranks that Lightning starts are not `multiprocessing`'s children."""
    total = 0
    for child in multiprocessing.active_children():
        with suppress(OSError):
            total += _fields(_PROC / f"{child.pid}/smaps_rollup").get("Private_Dirty", 0)
    return total


def trim_heap() -> None:
    """Memory that malloc is holding on to would pass for memory in use."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def free_workspaces() -> None:
    """MKL keeps some megabytes for each size of matrix that it has seen, which a run at one size would not."""
    if (free := _mkl_free_buffers()) is not None:
        free()


@functools.cache
def _mkl_free_buffers() -> Callable[[], None] | None:
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), os.RTLD_NOLOAD | os.RTLD_LAZY)
        return library.mkl_serv_free_buffers
    except (OSError, AttributeError):
        return None
