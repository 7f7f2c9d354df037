"""Run a function in a child process whose allocator really fails."""

import ctypes
import multiprocessing
import sys
import traceback

import psutil
import pytest
import torch

from tests.kit import Classifier, make_trainer

M_MMAP_THRESHOLD = -3
needs_rlimit = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA")


def limit_memory(room):
    """From now on, this process can take only that many more bytes."""
    import resource

    limit = psutil.Process().memory_info().data + room
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def under_memory_limit(megabytes, function, *args):
    """Return `function(*args)`, run with that much more memory than it starts with."""

    def child():
        torch.backends.mkldnn.enabled = False  # once oneDNN has failed to allocate, it stays broken
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # freed tensors go back to the system
        ctypes.CDLL(None).malloc_trim(0)
        limit_memory(megabytes << 20)
        try:
            sender.send((function(*args), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    make_trainer(max_steps=1).fit(Classifier())  # so that lazy imports are not counted
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    result, error = receiver.recv()
    process.join()
    assert error is None, error
    return result


def finishes(trainer, *args):
    """Whether a fit gets to its end, rather than running out of memory."""
    try:
        trainer.fit(*args)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        return False
    return True
