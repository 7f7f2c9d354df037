"""Launchers, NCCL, and an assert in a kernel, after which a process has no more use of the device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.device.backend import cuda
from tests.scripts.on_cuda import can_search_sizes

pytestmark = cuda
ROOT = Path(__file__).parents[2]


def launch(*arguments):
    command = [sys.executable, str(ROOT / "tests/scripts/on_cuda.py"), *arguments]
    # This process has fitted on the GPU, and Lightning has left a rank and a port in its environment.
    environment = {name: value for name, value in os.environ.items() if name not in ("LOCAL_RANK", "MASTER_PORT")}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "ddp_fork", "fsdp2", "two ranks"])
def test_a_tuned_run_is_the_run_by_hand(launcher):
    for door in ("tuned", "by hand"):
        process = launch(launcher, door)
        assert process.returncode == 0, process.stderr
    tuned, by_hand = (json.loads(Path(f"{door}.json").read_text()) for door in ("tuned", "by hand"))
    assert tuned == by_hand and tuned["values"]["lr"] > 1e-7
    assert tuned["values"]["batch_size"] == (16 if can_search_sizes(launcher) else 8)


def test_a_device_side_assert_names_a_rate_that_avoids_it():
    last_line = launch("auto", "asserts").stderr.rpartition("SearchError: ")[2]
    assert last_line.startswith("A trial hit a device-side assert while training at a rate of")
