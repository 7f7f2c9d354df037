"""How the ranks exchange values beside training."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapshot.interface import Ranks
from tests.distributed.ranks import ddp_trainer, on_ranks, rank

pytestmark = pytest.mark.integration


def connected():
    trainer = ddp_trainer()
    trainer.strategy.setup_environment()
    return Ranks(trainer, "test")


def entries_into_python():
    """Python numbers its thread states, and makes one whenever a thread enters. This call's own is the last."""
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    number = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(("PyThreadState_GetID", ctypes.pythonapi))
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: number(state())).result()


def test_values_of_any_size_reach_every_rank():
    values = [None, {"bytes": bytes(range(256)) * 1000}, "short"]

    assert on_ranks(3, lambda: connected().gather(values[rank()])) == [values] * 3


def test_gloos_threads_stay_out_of_python_where_they_would_hang_a_worker_that_is_being_forked():
    def run():
        ranks = connected()
        time.sleep(0.5)  # Lightning's own collectives are over
        before = entries_into_python()
        for _ in range(100):
            ranks.totals(1.0)
            ranks.gather(rank())
        return entries_into_python() - before - 1

    # Plain collectives make over 100. A thread that a busy machine holds up for many exchanges may make a few.
    assert max(on_ranks(2, run)) < 20
