"""Small tensors, copied many at a time. A record and a transfer for each would cost several times the copy."""

import bisect
import collections
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from snapshot.blobs import Blob, Reader
from snapshot.objects import dense
from snapshot.objects.saved import SavedTensor
from snapshot.objects.tensors import PLAIN, Part, Values

if TYPE_CHECKING:
    from snapshot.objects.undo import Entry

_SMALL = 256 << 10
_MOST = 768 << 10  # a bundle stays in the cache, and takes little of a device's memory while it is in transit
_LAYOUT: tuple[Callable[[Tensor], Any], ...] = (
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.stride, Tensor.is_neg),
    *map(operator.attrgetter, ("shape", "dtype")),
)


def is_small(tensor: Tensor) -> bool:
    """And ordinary: its values are one plain run of bytes."""
    return (
        type(tensor) in PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.dtype.is_complex or tensor.is_neg())
        and 0 < tensor.nbytes <= _SMALL
        and tensor.is_contiguous()
        and (storage := tensor.untyped_storage()).nbytes() > 0
        and storage.data_ptr() != 0
    )


def bundled(entries: list["Entry"]) -> Iterator["Bundle"]:
    by_device = collections.defaultdict(list)
    for entry in entries:
        by_device[entry.obj.device].append(entry)
    for device, group in by_device.items():
        sizes = [entry.obj.nbytes for entry in group]
        starts, first = [0, *itertools.accumulate(sizes)], 0
        while first < len(group):
            end = bisect.bisect(starts, starts[first] + _MOST) - 1
            yield Bundle(device, group[first:end], sizes[first:end])
            first = end


class Bundle:
    """The values of some small tensors of one device, end to end in one blob, and their layouts, in columns.

    The tensors get `Values` only when those are needed: to be described, or because one has moved.
    """

    def __init__(self, device: torch.device, entries: list["Entry"], sizes: list[int]) -> None:
        self.device, self.entries, self.blob = device, entries, Blob(sum(sizes))
        self._starts, self._layouts = [0, *itertools.accumulate(sizes)], self._read_layouts()
        self._offsets = [entry.obj.storage_offset() for entry in entries]
        self._views = list(map(dense.view_at, self._layouts[0], sizes)) if device.type == "cpu" else []

    def lend(self) -> tuple[memoryview, object]:
        if self._views:
            return memoryview(b"".join(self._views)), None
        tensors = [_as_bytes(entry.obj) for entry in self.entries]
        try:
            return dense.lend(torch.cat(tensors))
        except torch.OutOfMemoryError:
            return dense.lend(torch.cat([each.cpu() for each in tensors]))

    def put_back(self, reader: Reader) -> None:
        """Overwrite the tensors that lie as they lay. The others, and all after an error, are left to their entries."""
        rows: Sequence[int] = range(len(self.entries))
        try:
            if (layouts := self._read_layouts()) != self._layouts:
                same = list(map(operator.eq, zip(*layouts, strict=True), zip(*self._layouts, strict=True)))
                self._hand_over(itertools.filterfalse(same.__getitem__, rows))
                rows = list(itertools.compress(rows, same))
            self._overwrite(rows, reader)
        except Exception:
            self._hand_over(rows)

    @functools.cached_property
    def values(self) -> list[Values]:
        """One for each tensor. Their blobs are the pieces of the bundle's."""
        found, whole = [], self.blob
        rows = zip(itertools.pairwise(self._starts), self._offsets, *self._layouts, strict=True)
        for (start, end), offset, address, storage, strides, _, shape, dtype in rows:
            parts = [Part(dtype, shape, Blob(end - start, whole.place, whole.offset + start))]
            storage = weakref.ref(storage) if self._views else storage
            memory = self.device, address - offset * dtype.itemsize
            found.append(Values("dense", dtype, shape, self.device, parts, strides, storage, offset, memory))
        whole.pieces = [values.parts[0].blob for values in found]
        return found

    def _hand_over(self, rows: Iterable[int]) -> None:
        for row in rows:
            entry = self.entries[row]
            assert isinstance(entry.saved, SavedTensor)
            entry.saved = attrs.evolve(entry.saved, values=self.values[row])

    def _read_layouts(self) -> list[list[Any]]:
        tensors = [entry.obj for entry in self.entries]
        columns = [list(map(read, tensors)) for read in _LAYOUT]
        if self.device.type != "cpu":  # host memory is cheap to keep, and views of it can then be made views again
            columns[1] = list(map(weakref.ref, columns[1]))
        return columns

    def _overwrite(self, rows: Sequence[int], reader: Reader) -> None:
        old, starts, views = bytearray(self.blob.size), self._starts, self._views
        for piece, part in self.blob.split(source := memoryview(old)):
            reader.read_into(piece, part)
        if views:
            for row in rows:
                if not old.startswith(views[row], starts[row]):  # memory that is mapped read-only cannot have changed
                    views[row][:] = source[starts[row] : starts[row + 1]]
        elif rows:
            sent = torch.frombuffer(old, dtype=torch.uint8).to(self.device).tensor_split(starts[1:-1])
            torch._foreach_copy_([_as_bytes(self.entries[row].obj) for row in rows], [sent[row] for row in rows])


def _as_bytes(tensor: Tensor) -> Tensor:
    """No kernel rounds bytes, and a write through `data` does not count as a change for autograd."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
