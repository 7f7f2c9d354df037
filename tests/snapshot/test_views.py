import numpy as np
import pytest
import torch

import snapshot
from tests.kit import Classifier, make_trainer

WINDOWS = {
    "moved": lambda whole: whole[4:6],
    "wider": lambda whole: whole[2:8:2],
    "a copy": lambda whole: whole[:2] + 0,
}


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("built_with", ["a view", "a copy", "nothing"])
def test_new_objects_share_memory_as_the_captured_ones_did(library, window, built_with):
    old, new = Classifier(), Classifier()
    old.whole = library.arange(10.0)
    old.window = WINDOWS[window](old.whole)
    if built_with != "nothing":
        new.whole = library.zeros(10)
        new.window = new.whole[:2] if built_with == "a view" else library.zeros(2)
    snapshot.capture(make_trainer(), old, url="stored")
    snapshot.restore("stored", make_trainer(), new)
    for model in (old, new):
        model.whole *= 3
    assert (new.whole.tolist(), new.window.tolist()) == (old.whole.tolist(), old.window.tolist())
