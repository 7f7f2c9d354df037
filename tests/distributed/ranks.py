"""Real ranks on gloo. They are forked, and then look to Lightning as if an outside launcher had started them."""

import faulthandler
import multiprocessing
import os
import socket
import sys
import time
import traceback

import torch

from tests.kit import make_trainer

TIMEOUT = 180  # on a busy machine, ranks that wait for each other at every layer take many times as long


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank():
    return int(os.environ["LOCAL_RANK"])


def ddp_trainer(*callbacks, **flags):
    return make_trainer(*callbacks, **{"strategy": "ddp", "devices": int(os.environ["RANKS"]), "max_epochs": 2} | flags)


def on_ranks(count, function, *args):
    """Each rank's result. A rank that hangs or raises fails the test."""
    port, context = str(free_port()), multiprocessing.get_context("fork")

    def run(number, sender):
        os.environ.update(LOCAL_RANK=str(number), RANKS=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
        faulthandler.dump_traceback_later(TIMEOUT - 1, file=sys.__stderr__)  # one that hangs says where
        try:
            sender.send((function(*args), None))
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
        except BaseException:
            sender.send((None, traceback.format_exc()))

    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    processes = [context.Process(target=run, args=(number, pipes[number][1])) for number in range(count)]
    for process in processes:
        process.start()
    deadline, answers = time.monotonic() + TIMEOUT, []
    try:
        for receiver, _ in pipes:
            answers.append(receiver.recv() if receiver.poll(max(0, deadline - time.monotonic())) else (None, "it hung"))
    finally:
        for process in processes:
            process.join(2)
            process.kill()
    errors = [f"rank {number}: {error}" for number, (_, error) in enumerate(answers) if error]
    assert not errors, "\n".join(errors)
    return [result for result, _ in answers]
