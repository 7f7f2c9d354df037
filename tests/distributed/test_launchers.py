"""The same job through Lightning's launchers and torchrun."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from tests.distributed.ranks import free_port

pytestmark = [pytest.mark.integration, pytest.mark.timeout(300)]
ROOT = pathlib.Path(__file__).parents[2]
SCRIPT = str(ROOT / "tests/scripts/launched.py")


def launch(*commands):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, *each], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for each in commands
    ]
    try:
        output = "".join(process.communicate(timeout=200)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(commands), output
    assert output.count("Batch size 8.") == output.count("Learning rate ") == 1, output
    found = [json.loads(path.read_text()) for path in pathlib.Path().glob("process-*.json")]
    assert all(each == found[0] for each in found)
    assert (found[0]["batch_size"], found[0]["lr"]) == (8, found[0]["suggestion"])
    return found


def test_lightnings_subprocesses():
    assert len(launch([SCRIPT, "ddp", "tune", "1"])) == 2


@pytest.mark.parametrize(
    ("strategy", "door"), [("ddp_spawn", "tune"), ("ddp_spawn", "callbacks"), ("ddp_fork", "tune")]
)
def test_the_answer_reaches_the_parent(strategy, door):
    assert len(launch([SCRIPT, strategy, door, "1"])) == 1


def test_torchrun_on_two_nodes():
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert len(launch(*([*torchrun, f"--node-rank={node}", SCRIPT, "ddp", "tune", "2"] for node in (0, 1)))) == 2
