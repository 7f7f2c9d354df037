import gc
import logging

import pytest
import torch

from tests.device import backend

logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    if backend.DEVICE is None:
        pytest.skip(backend.DESCRIPTION)
    monkeypatch.chdir(tmp_path)
    gc.collect()
    gc.freeze()  # the readings of memory collect often
    yield
    gc.unfreeze()
    torch.use_deterministic_algorithms(False)  # a Trainer's flags last for the process
    torch.backends.cudnn.benchmark = False
