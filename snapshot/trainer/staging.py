"""Host memory that holds a snapshot's bytes while they are written."""

import functools
import itertools
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch

from snapshot.blobs import Source, copy_bytes, prefer_huge_pages

_SPARE = 0.25  # for a run's small state to grow into. Pages that are never touched take no memory
_MADV_WIPEONFORK = 18


class Staging:
    """A buffer for one copy at a time. It is reused, as page faults of fresh memory cost several times the copy."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())

    def warm(self, size: int) -> None:
        """Grow the buffer to `size` and touch its pages, so a copy has no page faults. Other threads run meanwhile."""
        if size > len(self._memory):
            torch.frombuffer(self._room_for(size), dtype=torch.uint8)[: size : mmap.PAGESIZE].zero_()

    def copy(self, sources: Sequence[Source]) -> list[Source]:
        """Copy the sources into the buffer, over the last copy. Return sources for the same blobs that lend from it."""
        bounds = list(itertools.accumulate((blob.size for blob, _ in sources), initial=0))
        memory = self._room_for(bounds[-1])
        staged: list[Source] = []
        for (blob, lend), (start, end) in zip(sources, itertools.pairwise(bounds), strict=True):
            view, _owner = lend()
            copy_bytes(memory[start:end], view)
            staged.append((blob, functools.partial(_lent, memory[start:end])))
        return staged

    def _room_for(self, size: int) -> memoryview:
        if size > len(self._memory):
            pages = mmap.mmap(-1, int(size * (1 + _SPARE)), access=mmap.ACCESS_COPY)
            self._memory = memoryview(pages)
            prefer_huge_pages(torch.frombuffer(pages, dtype=torch.uint8).data_ptr(), len(pages))
            if sys.platform == "linux":
                with suppress(OSError):  # or after each fork of a loader's workers, every page would fault again
                    pages.madvise(_MADV_WIPEONFORK)
        return self._memory


def _lent(view: memoryview) -> tuple[memoryview, object]:
    return view, None
