"""Payload files: the raw bytes of tensors and arrays, end to end."""

import collections
import hashlib
import io
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import attrs
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from snapshot.blobs import CHUNK, PARALLEL_COPY, Blob, Place, Source, copy_to_memory, reading
from snapshot.errors import StorageError
from snapshot.storage.manifest import damaged

MOST_PARTS = 9_000  # S3 takes an object in at most 10,000


@attrs.define(eq=False)
class File(Place):
    """One payload file."""

    fs: AbstractFileSystem
    path: str
    size: int = 0

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def opens_many_times(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def open(self, stack: ExitStack) -> memoryview | io.BufferedIOBase:
        self.check()
        stream = stack.enter_context(self.fs.open(self.path, "rb", block_size=CHUNK))
        # memory:// shares one cursor among its readers, so take its buffer instead.
        return stream.getbuffer() if isinstance(stream, io.BytesIO) and self.size else stream

    def check(self) -> None:
        """Raise unless the file is there, in its own folder and of the recorded size."""
        try:
            self.fs.invalidate_cache(self.path)
            info = self.fs.info(self.path)
        except FileNotFoundError:
            raise self.damaged("is missing: the snapshot was discarded, overwritten or copied in part") from None
        if info.get("islink"):
            raise self.damaged("is a link, which could lead outside the snapshot's folder")
        if info["size"] != self.size:
            raise self.damaged(f"is truncated or altered: it has {info['size']} bytes instead of {self.size}")

    def damaged(self, fault: str) -> StorageError:
        return damaged(self.path, fault)


def write_to_memory(file_for: Callable[[int], File], sources: Sequence[Source], owner: object) -> None:
    """Store the sources in numbered files under memory://, which last as long as their owner."""
    streams: list[MemoryFile] = []

    def new_file(content: bytes) -> tuple[File, io.BytesIO]:
        file = attrs.evolve(file_for(len(streams)), size=len(content))
        streams.append(MemoryFile(file.fs, file.path, content))
        return file, streams[-1]

    copy_to_memory(sources, new_file)
    for stream in streams:
        stream.commit()
        weakref.finalize(owner, _remove, stream.fs, stream.path)


def _remove(fs: AbstractFileSystem, path: str) -> None:
    with suppress(FileNotFoundError):
        fs.rm_file(path)


def write_to_file(
    file: File,
    sources: Sequence[Source],
    elsewhere: Mapping[str, Blob],
    advance: Callable[[int], object],
) -> None:
    """Stream the sources into the file, except those whose digest is already stored `elsewhere`."""
    syncs = isinstance(file.fs, LocalFileSystem)
    with _opened_for(file, sources) as stream, ThreadPoolExecutor(2) as pool:
        flushed: Future[None] | None = None
        for blob, view in _lent(sources):
            # Hashing, writing and the disk's own work run side by side, unless the digest decides on the writing.
            if elsewhere or blob.size < PARALLEL_COPY:
                blob.digest = _digest(view)
                if blob.digest in elsewhere:
                    blob.share(elsewhere[blob.digest])
                else:
                    _append(file, stream, blob, view)
            else:
                hashing = pool.submit(_digest, view)
                try:
                    _append(file, stream, blob, view)
                    is_disk_idle = flushed is None or (flushed.done() and not flushed.exception())
                    if syncs and is_disk_idle:
                        flushed = pool.submit(os.fsync, stream.fileno())
                finally:  # the bytes are only lent
                    blob.digest = hashing.result()
            advance(blob.size)
        if flushed is not None:
            flushed.result()  # the system reports a failure only once
        if syncs:
            stream.flush()
            os.fsync(stream.fileno())


def write_scratch(file: File, sources: Sequence[Source], advance: Callable[[int], object]) -> None:
    """Write the sources for this process only: no digests, and no threads, whose stacks count toward memory limits."""
    with _opened_for(file, sources) as stream:
        for blob, view in _lent(sources):
            _append(file, stream, blob, view)
            advance(blob.size)


def _opened_for(file: File, sources: Sequence[Source]) -> io.BufferedIOBase:
    size = sum(blob.size for blob, _ in sources)
    return file.fs.open(file.path, "wb", block_size=max(CHUNK, math.ceil(size / MOST_PARTS)))


def _append(file: File, stream: io.BufferedIOBase, blob: Blob, view: memoryview) -> None:
    for start in range(0, blob.size, CHUNK):
        stream.write(view[start : start + CHUNK])
    blob.place, blob.offset = file, file.size
    file.size += blob.size


def _lent(sources: Sequence[Source]) -> Iterator[tuple[Blob, memoryview]]:
    """Yield each blob with a view of its bytes. A view is valid only until the next one is asked for."""
    for blob, lend in sources:
        view, _owner = lend()
        yield blob, view
        del view, _owner  # or two staging copies would be alive at once


def _digest(view: memoryview) -> str:
    return hashlib.sha256(view).hexdigest()


class _Nearby(Place):
    """A local copy of remote blobs, in a nameless temporary file that is deleted once no blob refers to it."""

    def __init__(self, file: File) -> None:
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115
        self._file = file
        weakref.finalize(self, self.stream.close)

    def open(self, stack: ExitStack) -> io.BufferedIOBase:
        return self.stream

    def damaged(self, fault: str) -> StorageError:
        return self._file.damaged(fault)


def keep_nearby(blobs: Iterable[Blob]) -> None:
    """Download remote blobs, if the disk has room. A resume checks and reads them before the fit, and again in it."""
    remote = collections.defaultdict[File, list[Blob]](list)
    for blob in blobs:
        if isinstance(blob.place, File) and not isinstance(blob.place.fs, LocalFileSystem | MemoryFileSystem):
            remote[blob.place].append(blob)
    for file, wanted in remote.items():
        if 2 * sum(blob.size for blob in wanted) > shutil.disk_usage(tempfile.gettempdir()).free:
            continue
        nearby = _Nearby(file)
        with reading() as reader:
            for blob in sorted(wanted, key=lambda blob: blob.offset):
                offset = nearby.stream.seek(0, os.SEEK_END)
                nearby.stream.writelines(reader.chunks(blob))
                blob.place, blob.offset = nearby, offset
