"""Blobs are runs of bytes, in memory or in a file. `objects` fills and reads them, and `storage` gives them a place."""

import ctypes
import hashlib
import io
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import attrs
import torch

from snapshot.errors import StorageError

CHUNK = 8 << 20  # the most that is in transit at a time
PARALLEL_COPY = 1 << 20  # from here on, torch's threads repay the cost of calling them
_MOST_THREADS = 4
_HUGE_FROM = 4 << 20  # wherever it lies, it then covers a whole huge page
bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class Place:
    """A buffer or a file that holds blobs, end to end."""

    @property
    def opens_many_times(self) -> bool:
        """Whether each opening is cheap, and has a cursor of its own."""
        return False

    def open(self, stack: ExitStack) -> memoryview | io.BufferedIOBase:
        raise NotImplementedError

    def damaged(self, fault: str) -> StorageError:
        return StorageError(f"A copy in memory {fault}.")


@attrs.define(eq=False)
class Blob:
    """A run of bytes. It has a place once it is written, and a digest once it leaves memory."""

    size: int
    place: Place | None = None
    offset: int = 0
    digest: str | None = None

    def share(self, other: "Blob") -> None:
        self.place, self.offset, self.digest = other.place, other.offset, other.digest


# The function lends the bytes, and with them the object that keeps them alive. If it is given a buffer, it may
# put them there.
Source = tuple[Blob, Callable[..., tuple[memoryview, object]]]


class _Block(Place):
    """Host memory, which lasts as long as a blob refers to it."""

    def __init__(self, size: int) -> None:
        content = bytes_at(None, size)  # unfilled. BytesIO adopts it, so the copy is the only pass over the memory
        prefer_huge_pages(id(content), size)
        self.stream = io.BytesIO(content)

    def open(self, stack: ExitStack) -> memoryview:
        return self.stream.getbuffer()


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask Linux for huge pages before memory is filled: faults of small pages cost several times the copy."""
    if size >= _HUGE_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + lead), ctypes.c_size_t(size - lead), mmap.MADV_HUGEPAGE)


def copy_to_memory(sources: Sequence[Source]) -> None:
    """Copy the sources into blocks of moderate size.

    The allocator can serve such sizes from memory that training has freed. One large block would always be fresh
    from the system, and its page faults cost more than the copy.
    """
    groups: list[list[Source]] = []
    sizes: list[int] = []
    for source in sources:
        if not groups or sizes[-1] + source[0].size > CHUNK:
            groups.append([])
            sizes.append(0)
        source[0].offset = sizes[-1]
        sizes[-1] += source[0].size
        groups[-1].append(source)
    blocks = [_Block(size) for size in sizes]
    for block, group in zip(blocks, groups, strict=True):
        with block.stream.getbuffer() as buffer:
            for blob, lend in group:
                copy_lent(buffer[blob.offset : blob.offset + blob.size], lend)
                blob.place = block


class Reader:
    """Reads blobs, and keeps their places open until it is closed."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._opened: dict[Place | None, memoryview | io.BufferedIOBase] = {}

    def read_into(self, blob: Blob, view: memoryview) -> None:
        source = self._opened.get(blob.place)
        if type(source) is memoryview and blob.size < PARALLEL_COPY:
            view[:] = source[blob.offset : blob.offset + blob.size]
            return
        assert blob.place is not None
        source = self._open(blob.place)
        if isinstance(source, memoryview):
            copy_bytes(view, source[blob.offset : blob.offset + blob.size])
            return
        source.seek(blob.offset)
        for part in (view[start : start + CHUNK] for start in range(0, blob.size, CHUNK)):
            if source.readinto(part) != len(part):
                raise blob.place.damaged("is truncated")

    def in_memory(self, blob: Blob) -> memoryview | None:
        """The bytes where they are, unless that is in a file."""
        return next(self.chunks(blob), None) if isinstance(blob.place, _Block) else None

    def read(self, blob: Blob) -> bytes:
        return b"".join(self.chunks(blob))

    def equals(self, blob: Blob, view: memoryview) -> bool:
        if blob.size != len(view):
            return False
        if blob.digest is not None:
            return blob.digest == hashlib.sha256(view).hexdigest()
        for chunk in self.chunks(blob):
            if not _equal(chunk, view[: len(chunk)]):
                return False
            view = view[len(chunk) :]
        return True

    def same(self, first: Blob, second: Blob) -> bool:
        """Whether two blobs hold the same bytes, reading only those that have no digest."""
        if first.digest is not None and second.digest is not None:
            return first.digest == second.digest
        unhashed, other = (first, second) if first.digest is None else (second, first)
        return self.equals(other, next(self.chunks(unhashed), memoryview(b"")))

    def verify(self, blobs: Iterable[Blob]) -> None:
        """Raise unless every blob is there and matches its digest. Large ones in local files are read in parallel."""
        large, rest = list[Blob](), list[Blob]()
        for blob in blobs:
            if blob.size >= PARALLEL_COPY and blob.place and blob.place.opens_many_times:
                large.append(blob)
            else:
                rest.append(blob)
        if large:
            with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
                list(pool.map(_verify_alone, large))
        self._verify(rest)

    def _verify(self, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            assert blob.place is not None
            self._open(blob.place)
            if blob.digest is None:
                continue
            digest = hashlib.sha256()
            for chunk in self.chunks(blob):
                digest.update(chunk)
            if digest.hexdigest() != blob.digest:
                raise blob.place.damaged(f"is altered: the {blob.size} bytes at {blob.offset} fail their digest")

    def chunks(self, blob: Blob) -> Iterator[memoryview]:
        assert blob.place is not None
        source = self._open(blob.place)
        if isinstance(source, memoryview):
            yield source[blob.offset : blob.offset + blob.size]
            return
        source.seek(blob.offset)
        for start in range(0, blob.size, PARALLEL_COPY):  # small enough to stay in the cache while it is used
            chunk = bytearray(min(PARALLEL_COPY, blob.size - start))
            if source.readinto(chunk) != len(chunk):
                raise blob.place.damaged("is truncated")
            yield memoryview(chunk)

    def _open(self, place: Place) -> memoryview | io.BufferedIOBase:
        if place not in self._opened:
            self._opened[place] = place.open(self._stack)
        return self._opened[place]


@contextmanager
def reading() -> Iterator[Reader]:
    with ExitStack() as stack:
        yield Reader(stack)


def _verify_alone(blob: Blob) -> None:
    with reading() as reader:
        reader._verify([blob])


def copy_lent(target: memoryview, lend: Callable[..., tuple[memoryview, object]]) -> None:
    view, _owner = lend(target)
    if view is not target:
        copy_bytes(target, view)


def copy_bytes(target: memoryview, source: memoryview) -> None:
    if len(source) < PARALLEL_COPY or source.readonly:
        target[:] = source
    else:
        torch.frombuffer(target, dtype=torch.uint8).copy_(torch.frombuffer(source, dtype=torch.uint8))


def _equal(first: memoryview, second: memoryview) -> bool:
    # Comparing memoryviews goes element by element; comparing bytes is a memcmp.
    step = PARALLEL_COPY
    return all(bytes(first[at : at + step]) == bytes(second[at : at + step]) for at in range(0, len(first), step))
