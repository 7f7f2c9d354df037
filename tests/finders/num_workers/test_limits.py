"""The CPUs that a rank may use."""

import os

import pytest

from finders.num_workers.search import Cpus, cpu_limit, cpus_for_each
from finders.trial import memory

EIGHT = set(range(8))


@pytest.mark.parametrize(
    ("ranks", "share"),
    [
        ([Cpus("a", EIGHT, {})], 8),
        ([Cpus("a", EIGHT, {})] * 4, 2),
        ([Cpus("a", {0, 1, 2}, {}), Cpus("a", {3, 4, 5, 6}, {})], 3),  # SLURM binds each task to CPUs of its own
        ([Cpus("a", EIGHT, {}), Cpus("b", EIGHT, {})], 8),
        ([Cpus("a", EIGHT, {"pod": 3.0})] * 2, 1.5),
        ([Cpus("a", set(range(9)), {})] * 3, 3),
    ],
)
def test_ranks_divide_only_what_they_share(ranks, share):
    assert cpus_for_each(ranks) == share


def test_several_loaders_share_the_cpus_and_each_may_have_one_worker():
    assert [cpu_limit(cpus, 1, loaders).most for cpus, loaders in ((8, 1), (8, 3), (0.5, 1))] == [8, 2, 1]


V2 = {"proc/self/cgroup": "0::/pod/job", "cgroup/pod/job/cpu.max": "max 100000", "cgroup/pod/cpu.max": "250000 100000"}
V1 = {
    "proc/self/cgroup": "4:cpuset:/\n3:cpu,cpuacct:/job",
    "cgroup/cpu/job/cpu.cfs_quota_us": "250000",
    "cgroup/cpu/job/cpu.cfs_period_us": "100000",
    "cgroup/cpu/cpu.cfs_quota_us": "-1",
    "cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(("files", "quotas"), [(V2, [2.5]), (V1, [2.5]), ({}, [])], ids=["v2", "v1", "none"])
def test_a_containers_quota_is_read(files, quotas, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path / "cgroup")
    assert list(Cpus().quotas.values()) == quotas


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_affinity_is_read():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert Cpus().numbers == {min(before)}
    finally:
        os.sched_setaffinity(0, before)
