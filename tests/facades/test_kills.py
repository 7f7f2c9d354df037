"""Real processes are killed at random moments, and the same script is started again each time."""

import contextlib
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch

import finders
from facades import AutoResume, LearningRateFinder
from snapshot.storage.folder import Folder
from tests.distributed.ranks import free_port
from tests.kit import Classifier, make_trainer, seeded

pytestmark = pytest.mark.integration
FORK = multiprocessing.get_context("fork")


class Counted(Classifier):
    def on_train_batch_start(self, *_):
        if not finders.in_trial():
            Path("training").touch()
            time.sleep(0.01)  # so that the run outlasts the kills on any machine


def script(rank, ranks, port, url):
    os.setsid()
    if ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    commit = Folder.commit

    def slow_commit(self, content):
        Path("writing").touch()
        time.sleep(0.02)
        commit(self, content)

    Folder.commit = slow_commit
    model = seeded(Counted, rows=160 * ranks, noise=0.1, workers=int(ranks == 1))
    callbacks = [LearningRateFinder(num_training_steps=3), *([AutoResume(url, every_n_steps=3)] if url else [])]
    flags = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    make_trainer(*callbacks, max_epochs=10 if ranks == 1 else 3, limit_val_batches=1, **flags).fit(model)
    torch.save(model.state_dict(), f"{url}-{rank}.pt")


def started(ranks, url):
    port = str(free_port())
    processes = [FORK.Process(target=script, args=(rank, ranks, port, url)) for rank in range(ranks)]
    for process in processes:
        process.start()
    return processes


def ended(processes):
    deadline = time.monotonic() + 60
    while any(each.is_alive() for each in processes) and time.monotonic() < deadline:
        time.sleep(0.01)  # `join` would wait for the workers too
    codes = [process.exitcode for process in processes]
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a killed process leaves its loader's workers
    assert None not in codes
    return codes


@pytest.mark.parametrize(("ranks", "kills"), [(1, 20), (2, 4)])
def test_the_final_weights_are_those_of_the_undisturbed_run(ranks, kills):
    assert not any(ended(started(ranks, None)))
    chance = random.Random(0)
    for number in range(kills):
        sign = Path("writing" if number % 4 == 1 else "training")
        sign.unlink(missing_ok=True)
        processes = started(ranks, "runs")
        while not sign.exists() and processes[0].is_alive() and number % 7 != 6:  # some come as the script starts
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.01 if sign.name == "writing" else 0.08))
        for process in processes if number % 2 else [chance.choice(processes)]:
            os.kill(process.pid, signal.SIGKILL if number % 2 else signal.SIGTERM)
        ended(processes)
        assert not Path("runs-0.pt").exists()
    assert list(Path("runs").iterdir()) and not any(ended(started(ranks, "runs")))
    for rank in range(ranks):
        torch.testing.assert_close(torch.load(f"runs-{rank}.pt"), torch.load(f"None-{rank}.pt"), rtol=0, atol=0)
    assert len(list(Path("runs").iterdir())) == 2
