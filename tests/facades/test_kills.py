"""Real processes are killed at random moments, and the same script is started again each time."""

import contextlib
import multiprocessing
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

import finders
import snapshot
from facades import AutoResume, LearningRateFinder, Tuner
from snapshot.storage import Folder
from tests.distributed.ranks import free_port
from tests.facades.run_files import files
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
    callbacks.append(ModelCheckpoint(f"of_{url}/saved", monitor="val_loss", save_top_k=2, save_last=True))
    flags |= {
        "logger": CSVLogger(f"of_{url}", "logs", "only", flush_logs_every_n_steps=2),
        "enable_checkpointing": True,
    }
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
def test_the_final_weights_and_the_files_are_those_of_the_undisturbed_run(ranks, kills):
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
            send = os.killpg if number % 4 == 2 and sign.exists() else os.kill  # as torchrun and `timeout` do
            send(process.pid, signal.SIGKILL if number % 2 else signal.SIGTERM)
        ended(processes)
        assert not Path("runs-0.pt").exists()
    assert list(Path("runs").iterdir()) and not any(ended(started(ranks, "runs")))
    for rank in range(ranks):
        torch.testing.assert_close(torch.load(f"runs-{rank}.pt"), torch.load(f"None-{rank}.pt"), rtol=0, atol=0)
    assert len(list(Path("runs").iterdir())) == 2 and files("of_runs") == files("of_None")


def in_a_job(script):
    process = FORK.Process(target=lambda: (os.setsid(), script()))
    process.start()
    return ended([process])[0]


@pytest.mark.parametrize(
    ("number", "to_each", "start_method"),
    [
        *((number, to_each, "fork") for number in (signal.SIGTERM, signal.SIGUSR1) for to_each in (False, True)),
        (signal.SIGTERM, True, "forkserver"),  # the default from Python 3.14
        (signal.SIGUSR1, False, "forkserver"),
        (signal.SIGINT, False, "fork"),
    ],
)
def test_a_signal_to_the_whole_job_stores_a_run_that_has_workers(number, to_each, start_method):
    """systemd and SLURM signal each process, and torchrun and a terminal the group."""

    class Signalled(Classifier):
        def train_dataloader(self):
            return DataLoader(self.train_set, 2, num_workers=2, multiprocessing_context=start_method)

        def on_train_batch_start(self, *_):
            if self.global_step == 3:
                if to_each:  # from another process: a worker obeys its parent
                    children = [str(each.pid) for each in psutil.Process().children(recursive=True)]
                    subprocess.run(f"kill -{int(number)} {' '.join(children)}", shell=True, check=True)
                os.killpg(os.getpid(), number)
                time.sleep(0.2)

    def script():
        multiprocessing.set_forkserver_preload(["finders"])
        with contextlib.suppress(SystemExit):  # which is how Lightning ends after SIGTERM
            make_trainer(AutoResume("runs"), max_epochs=1).fit(seeded(Signalled))

    assert in_a_job(script) == (-number if number == signal.SIGUSR1 else 0)
    assert snapshot.latest("runs").loops.global_step == 4


@pytest.mark.parametrize("how", ["tuner", "callback"])
def test_slurms_warning_during_the_first_search_requeues_the_job(how, tmp_path, monkeypatch):
    warned = multiprocessing.Value("b", False)  # a file that a trial makes would be taken back

    class Warned(Classifier):
        def on_train_batch_start(self, *_):
            if finders.in_trial() and not warned.value:
                warned.value = True
                signal.raise_signal(signal.SIGUSR1)

    def script():
        finder = [LearningRateFinder(num_training_steps=3)] if how == "callback" else []
        trainer, model = make_trainer(*finder, AutoResume("runs")), seeded(Warned)
        if not finder:
            Tuner(trainer).lr_find(model, num_training=3)
        trainer.fit(model)

    Path("scontrol").write_text("#!/bin/sh\ntouch requeued\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    assert in_a_job(script) == 0 and warned.value and Path("requeued").exists()
    assert not list(Path().glob("hpc_ckpt*"))  # a later `test` would load it
