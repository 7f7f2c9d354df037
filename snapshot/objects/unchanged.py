"""Tell, without copying them to the host, which tensors on a device are as they were when a log last saw them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from snapshot.objects.saved import SavedTensor
from snapshot.objects.undo import UndoLog, plain_torch


class Unchanged:
    """A version counter misses writes through `.data`, and a sum misses a reordering, so both are read."""

    def __init__(self, log: UndoLog) -> None:
        self._entries = log.on_devices()
        self._marks = self._read()

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """Around a `put_back` of the log, which then copies nothing into these."""
        marks = zip(self._entries, self._marks, self._read(), strict=True)
        saved = [entry.saved for entry, old, new in marks if old is not None and old == new]
        same = [each.values for each in saved if isinstance(each, SavedTensor) and each.values]
        for values in same:
            values.is_current = True
        try:
            yield
        finally:
            for values in same:
                values.is_current = False
        self._marks = self._read()

    def _read(self) -> list[object]:
        with plain_torch():
            tensors = [entry.obj for entry in self._entries]
            sums = [
                each.view(-1).view(torch.int32).sum(dtype=torch.int32) if _can_sum(each) else None for each in tensors
            ]
            # All sums are queued before the first is waited for.
            return [
                None if total is None else (each.data_ptr(), each._version, each.shape, each.dtype, int(total))
                for each, total in zip(tensors, sums, strict=True)
            ]


def _can_sum(tensor: torch.Tensor) -> bool:
    is_aligned = not (tensor.nbytes % 4 or tensor.storage_offset() * tensor.itemsize % 4)
    is_there = 0 < tensor.nbytes <= tensor.untyped_storage().nbytes()
    return is_aligned and is_there and tensor.is_contiguous() and not (tensor.is_inference() or tensor.is_conj())
