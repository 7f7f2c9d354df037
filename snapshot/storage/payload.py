"""Payload files: the raw bytes of tensors and arrays, end to end."""

import ctypes
import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFile

from snapshot.errors import StorageError
from snapshot.storage.manifest import damaged

CHUNK = 8 << 20  # the most that is in transit at a time
PARALLEL_COPY = 1 << 20  # from here on, torch's threads repay the cost of calling them
# BytesIO adopts such an object, so the copy is the only pass over the memory.
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


@attrs.define(eq=False)
class File:
    """One payload file."""

    fs: Any
    path: str
    size: int = 0

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@attrs.define(eq=False)
class Blob:
    """A run of bytes in a payload file. It has a place once it is written, and a digest once it leaves memory."""

    size: int
    file: File | None = None
    offset: int = 0
    digest: str | None = None

    def share(self, other: "Blob") -> None:
        self.file, self.offset, self.digest = other.file, other.offset, other.digest


# The function lends the bytes, and with them the object that keeps them alive.
Source = tuple[Blob, Callable[[], tuple[memoryview, Any]]]


def write_to_memory(file_for: Callable[[int], File], sources: Sequence[Source]) -> list[File]:
    """Store the sources in numbered files of moderate size, and return those.

    The allocator can serve such sizes from memory that training has freed. One large block would always be fresh
    from the system, and its page faults cost more than the copy.
    """
    groups: list[list[Source]] = []
    files: list[File] = []
    for source in sources:
        blob = source[0]
        if not files or files[-1].size + blob.size > CHUNK:
            files.append(file_for(len(files)))
            groups.append([])
        blob.file, blob.offset = files[-1], files[-1].size
        files[-1].size += blob.size
        groups[-1].append(source)
    stored = [MemoryFile(file.fs, file.path, _unfilled_bytes(None, file.size)) for file in files]
    for stream, group in zip(stored, groups, strict=True):
        with stream.getbuffer() as buffer:
            for blob, lend in group:
                view, _owner = lend()
                _copy(buffer[blob.offset : blob.offset + blob.size], view)
    for stream in stored:
        stream.commit()
    return files


def write_to_file(
    file: File, sources: Sequence[Source], elsewhere: Mapping[str, Blob], advance: Callable[[int], Any], *, sync: bool
) -> None:
    """Stream the sources into the file, but for those whose digest is already stored `elsewhere`."""
    with file.fs.open(file.path, "wb", block_size=CHUNK) as stream:
        for blob, lend in sources:
            view, _owner = lend()
            blob.digest = hashlib.sha256(view).hexdigest()
            if blob.digest in elsewhere:
                blob.share(elsewhere[blob.digest])
            else:
                for start in range(0, blob.size, CHUNK):
                    stream.write(view[start : start + CHUNK])
                blob.file, blob.offset = file, file.size
                file.size += blob.size
            del view, _owner  # or two staging copies would be alive at once
            advance(blob.size)
        if sync and isinstance(file.fs, LocalFileSystem):
            stream.flush()
            os.fsync(stream.fileno())


class Reader:
    """Reads blobs, and keeps their files open until it is closed."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._opened: dict[File, Any] = {}

    def read_into(self, blob: Blob, view: memoryview) -> None:
        source = self._opened.get(blob.file)  # type: ignore[arg-type]
        if type(source) is memoryview and blob.size < PARALLEL_COPY:
            view[:] = source[blob.offset : blob.offset + blob.size]
            return
        start = 0
        for chunk in self._chunks(blob):
            _copy(view[start : start + len(chunk)], chunk)
            start += len(chunk)

    def read(self, blob: Blob) -> bytes:
        return b"".join(self._chunks(blob))

    def equals(self, blob: Blob, view: memoryview) -> bool:
        if blob.size != len(view):
            return False
        if blob.digest is not None:
            return blob.digest == hashlib.sha256(view).hexdigest()
        return all(_equal(chunk, view) for chunk in self._chunks(blob))

    def same(self, first: Blob, second: Blob) -> bool:
        """Whether two blobs hold the same bytes, reading only those that have no digest."""
        if first.digest is not None and second.digest is not None:
            return first.digest == second.digest
        unhashed, other = (first, second) if first.digest is None else (second, first)
        return self.equals(other, next(self._chunks(unhashed), memoryview(b"")))

    def verify(self, blobs: Iterable[Blob]) -> None:
        """Raise unless every blob is there and matches its digest."""
        for blob in blobs:
            assert blob.file is not None
            if blob.file not in self._opened:
                self._open(blob.file)
            if blob.digest is None:
                continue
            digest = hashlib.sha256()
            for chunk in self._chunks(blob):
                digest.update(chunk)
            if digest.hexdigest() != blob.digest:
                raise _damaged(blob.file, f"is altered: the {blob.size} bytes at {blob.offset} fail their digest")

    def _chunks(self, blob: Blob) -> Iterator[memoryview]:
        assert blob.file is not None
        source = self._open(blob.file)
        if isinstance(source, memoryview):
            yield source[blob.offset : blob.offset + blob.size]
            return
        source.seek(blob.offset)
        for start in range(0, blob.size, CHUNK):
            chunk = bytearray(min(CHUNK, blob.size - start))
            if source.readinto(chunk) != len(chunk):
                raise _damaged(blob.file, "is truncated")
            yield memoryview(chunk)

    def _open(self, file: File) -> Any:
        if file not in self._opened:
            size = check_file(file)
            stream = self._stack.enter_context(file.fs.open(file.path, "rb", block_size=CHUNK))
            # memory:// shares one cursor among its readers, so take its buffer instead.
            self._opened[file] = stream.getbuffer() if isinstance(stream, io.BytesIO) and size else stream
        return self._opened[file]


@contextmanager
def reading() -> Iterator[Reader]:
    with ExitStack() as stack:
        yield Reader(stack)


def check_file(file: File) -> int:
    """Raise unless the file is there, in its own folder and of the recorded size."""
    try:
        file.fs.invalidate_cache(file.path)
        info = file.fs.info(file.path)
    except FileNotFoundError:
        raise _damaged(file, "is missing: the snapshot was discarded, overwritten or copied in part") from None
    if info.get("islink"):
        raise _damaged(file, "is a link, which could lead outside the snapshot's folder")
    if info["size"] != file.size:
        raise _damaged(file, f"is truncated or altered: it has {info['size']} bytes instead of {file.size}")
    return file.size


def _damaged(file: File, fault: str) -> StorageError:
    return damaged(file.path, fault)


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < PARALLEL_COPY or source.readonly:
        target[:] = source
    else:
        torch.frombuffer(target, dtype=torch.uint8).copy_(torch.frombuffer(source, dtype=torch.uint8))


def _equal(first: memoryview, second: memoryview) -> bool:
    # Comparing memoryviews goes element by element; comparing bytes is a memcmp.
    step = PARALLEL_COPY
    return all(bytes(first[at : at + step]) == bytes(second[at : at + step]) for at in range(0, len(first), step))
