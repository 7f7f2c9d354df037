from unittest import mock

import pytest
import torch

import snapshot
from finders.trial import memory

GB = 1 << 30


@pytest.mark.parametrize(
    ("given", "parsed"),
    [
        ("8GB", 8 * 10**9),
        ("8 GiB", 8 * GB),
        ("1.5g", 15 * 10**8),
        (1000, 1000),
        (8e9, 8 * 10**9),
        (0.8, 0.8),
        ("80%", 0.8),
    ],
)
def test_limits(given, parsed):
    assert repr(memory.parse_limit(given)) == repr(parsed)


@pytest.mark.parametrize(
    "given", ["", "GB", "-1GB", "8 XB", "0%", "120%", 0, -1, True, float("nan"), float("inf"), [1]]
)
def test_bad_limits(given):
    with pytest.raises(snapshot.UsageError, match="memory_limit"):
        memory.parse_limit(given)


V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "cgroup/pod/job/memory.max": "max\n",
    "cgroup/pod/job/memory.current": f"{GB}\n",
    "cgroup/pod/job/memory.stat": "anon 1\n",
    "cgroup/pod/memory.max": f"{4 * GB}\n",
    "cgroup/pod/memory.current": f"{3 * GB}\n",
    "cgroup/pod/memory.stat": f"anon 1\ninactive_file {GB}\n",
}
V1 = {  # in a container, the group's own folder is mounted as the root
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n",
    "cgroup/memory/memory.limit_in_bytes": f"{4 * GB}\n",
    "cgroup/memory/memory.usage_in_bytes": f"{3 * GB}\n",
    "cgroup/memory/memory.stat": f"total_inactive_file {GB}\n",
}


@pytest.mark.parametrize(("files", "free", "total"), [(V2, 2, 4), (V1, 2, 4), ({}, 8, 16)], ids=["v2", "v1", "none"])
def test_container_limits(files, free, total, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(total=16 * GB, available=8 * GB))
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path / "cgroup")
    assert (memory.free_physical(), memory.total_physical()) == (free * GB, total * GB)


def test_where_memory_cannot_be_measured_a_limit_is_refused(monkeypatch):
    monkeypatch.setattr("psutil.LINUX", False)
    assert memory.meter_for(torch.device("cpu"), None, 1).end() is None
    with pytest.raises(snapshot.UsageError, match="max_val"):
        memory.meter_for(torch.device("cpu"), GB, 1)


@pytest.mark.parametrize(("limit", "reading"), [(None, (3, 1, 9)), (0.5, (4, 1, 8)), (6 * GB, (4, 1, 6))])
def test_the_cuda_meter_against_the_signatures_of_torch(limit, reading, monkeypatch):
    returns = {
        "mem_get_info": (5 * GB, 16 * GB),
        "memory_reserved": 4 * GB,
        "max_memory_reserved": 4 * GB,
        "memory_allocated": GB,
        "max_memory_allocated": 3 * GB,
        "get_per_process_memory_fraction": 1.0,
        **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats")),
        "memory_stats": {"num_alloc_retries": 3},
    }
    for name in filter(lambda name: hasattr(torch.cuda, name), returns):
        monkeypatch.setattr(
            torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), return_value=returns[name])
        )
    meter = memory.meter_for(torch.device("cuda", 1), limit, 1)
    meter.begin()
    assert meter.end() == memory.Reading(*(size * GB for size in reading))
    assert not meter.has_leaked()
    torch.cuda.synchronize.assert_called_with(torch.device("cuda", 1))


def test_the_mps_meter_against_the_signatures_of_torch(monkeypatch):
    returns = {"driver_allocated_memory": 4 * GB, "current_allocated_memory": GB, "recommended_max_memory": 16 * GB}
    for name, value in (returns | dict.fromkeys(("synchronize", "empty_cache"))).items():
        monkeypatch.setattr(torch.mps, name, mock.create_autospec(getattr(torch.mps, name), return_value=value))
    meter = memory.meter_for(torch.device("mps"), 0.5, 1)
    meter.begin()
    assert meter.end() == memory.Reading(4 * GB, GB, 8 * GB)
