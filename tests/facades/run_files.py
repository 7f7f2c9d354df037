"""The files that a run has left, for the tests of restarts."""

from pathlib import Path

import torch


def files(folder):
    """The rows of the log, and the step of each checkpoint."""
    saved = {
        each.name: torch.load(each, weights_only=False)["global_step"] for each in Path(folder).glob("saved/*.ckpt")
    }
    return Path(folder, "logs/only/metrics.csv").read_text(), saved
