"""Keep Python's cycle collector away from the records of a walk.

They hold no cycles, and reference counts free them. But tens of thousands of new objects make the collector visit
every object of the process, which takes longer than the round trip itself. A collection also lets other threads run,
and one of them may change a container while it is being copied.
"""

import gc
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 20_000
_COLLECT_EVERY = 32
_promotions = itertools.count(1)


@contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        promote = gc.get_count()[0] > _MANY and not gc.get_freeze_count()
        if promote:  # this pair moves the new objects to the oldest generation, in constant time
            gc.freeze()
            gc.unfreeze()
        gc.enable()
        if promote and not next(_promotions) % _COLLECT_EVERY:
            gc.collect()  # promoting also resets the counts that would have led to this
