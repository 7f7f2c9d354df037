import gc
import logging
import multiprocessing
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import kit

# These tests fork, which fails once a backward pass has met a device. Those that need one are in `tests/device`.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "ONEAPI_DEVICE_SELECTOR": "opencl:cpu"}
multiprocessing.set_start_method("fork", force=True)  # many tests' classes are local. Python 3.14 would pickle them
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
for name in ("pytorch_lightning", "lightning.pytorch"):
    logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.WARNING)


@pytest.fixture(autouse=True, scope="session")
def imports_frozen():
    """A collection that visits all that torch and Lightning hold takes about half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def brief_timings(monkeypatch):
    """For searches for the number of workers whose answer is plain after a few batches."""
    monkeypatch.setattr("finders.num_workers.search._FEWEST_BATCHES", 6)
    monkeypatch.setattr("finders.num_workers.search._FEWEST_SECONDS", 0)
    monkeypatch.setattr("finders.num_workers.search._TIMINGS", 2)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """Each test has an empty working directory, and leaves the environment as it was."""
    monkeypatch.chdir(tmp_path)
    kit.JOURNAL.clear()
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
