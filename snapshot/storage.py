"""The files of one snapshot, in any fsspec store: a manifest, and payloads with the raw bytes of tensors and arrays.

Payloads are written under fresh names, and then the manifest is replaced in one step. Until that step the earlier
snapshot is whole, and after it the new one is.
"""

import collections
import hashlib
import io
import json
import math
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import attrs
import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from snapshot.blobs import CHUNK, PARALLEL_COPY, Blob, Place, Source, reading
from snapshot.errors import Damaged, Error, StorageError

Url = str | os.PathLike[str]

MANIFEST = "manifest.json"
_OWN_FILE = re.compile(r"(payload|rank|manifest)-[0-9a-f]{32}(-\d+)?\.(bin|json|tmp)")

MOST_PARTS = 9_000  # S3 takes an object in at most 10,000

FORMAT = "snaptune-snapshot"
VERSION = 2
MOST_MANIFEST_BYTES = 128 << 20
MOST_DEPTH = 32

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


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
        return damaged_file(self.path, fault)


def fresh_id() -> str:
    return uuid.uuid4().hex


@attrs.frozen
class Folder:
    """The folder of one snapshot."""

    url: str
    fs: fsspec.AbstractFileSystem = attrs.field(repr=False)
    path: str
    storage_options: dict[str, Any] | None = attrs.field(default=None, repr=False)

    @classmethod
    def at(cls, url: Url, storage_options: dict[str, Any] | None = None) -> "Folder":
        """The folder at a URL, with a file system object of its own.

        On fsspec's shared one, Lightning's transactions would close a file that is being written.
        """
        text = os.fspath(url)
        if "://" not in text:  # fsspec would read `::` in a plain path as a chain of stores
            fs = LocalFileSystem(skip_instance_cache=True)
            return cls(text, fs, fs._strip_protocol(text))
        fs, path = fsspec.core.url_to_fs(text, **{"skip_instance_cache": True} | (storage_options or {}))
        return cls(text, fs, path.rstrip("/"), storage_options)

    @property
    def is_memory(self) -> bool:
        return isinstance(self.fs, MemoryFileSystem)

    def below(self, name: str) -> "Folder":
        return attrs.evolve(self, url=f"{self.url.rstrip('/')}/{name}", path=self._join(name))

    def file(self, name: str, size: int = 0) -> File:
        if not _OWN_FILE.fullmatch(name):
            raise damaged_file(self._join(MANIFEST), f"names {name[:80]!r}, which is outside the snapshot's files")
        return File(self.fs, self._join(name), size)

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        """Raise the block's errors as StorageError. Each store has errors of its own, and not all are OSErrors."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise StorageError(
                f"Could not {doing} the snapshot at {self.url}: {str(error) or type(error).__name__}. "
                "Check the place, its free space and your access to it."
            ) from error

    def make(self) -> None:
        if not (self.is_memory or self.fs.async_impl):  # these have no folders, and s3fs would make a bucket
            self.fs.makedirs(self.path, exist_ok=True)

    def prepare(self) -> bool:
        """Get ready to write. Return whether the folder is the snapshot's own, to be removed with it."""
        self.fs.invalidate_cache(self.path)
        if not self.fs.exists(self.path):
            self.make()
            return True
        if self.fs.isfile(self.path):
            raise StorageError(f"{self.url} is a file, and a snapshot is a folder. Choose another place.")
        names = self.names()
        if MANIFEST not in names:
            return False
        head = self.fs.cat_file(self._join(MANIFEST), start=0, end=200)
        if FORMAT.encode() not in head and not any(map(_OWN_FILE.fullmatch, names)):
            raise StorageError(f"{self.url} has a {MANIFEST} that is not a snapshot's. Choose another place.")
        return b'"own_folder":true' in head

    def read(self, name: str = MANIFEST) -> dict[str, Any]:
        path = self._join(name) if name == MANIFEST else self.file(name).path
        self.fs.invalidate_cache(self.path)
        try:
            info = self.fs.info(path)
        except (FileNotFoundError, NotADirectoryError):
            remedy = "A Lightning checkpoint goes to `ckpt_path=`" if self.url.endswith(".ckpt") else "Check the URL"
            raise StorageError(f"There is no snapshot at {self.url}: {name} is missing. {remedy}.") from None
        check_manifest_size(self.fs.size(path) if info.get("islink") else info["size"], path)
        return decode_manifest(self.fs.cat_file(path), path)

    def write(self, name: str, content: dict[str, Any]) -> None:
        with self.fs.open(self._join(name), "wb") as stream:
            stream.write(encode_manifest(content, self.url))
            if isinstance(self.fs, LocalFileSystem):
                stream.flush()
                os.fsync(stream.fileno())

    def commit(self, content: dict[str, Any]) -> None:
        """Replace the manifest in one step."""
        name = f"manifest-{content['id']}.tmp"
        self.write(name, content)
        staged, final = self._join(name), self._join(MANIFEST)
        if isinstance(self.fs, LocalFileSystem):
            os.replace(staged, final)
            _sync_folder(self.path)
        elif not self.fs.async_impl and type(self.fs).mv is not fsspec.AbstractFileSystem.mv:
            self.fs.mv(staged, final)
        else:  # an object store's `mv` and the generic one expand globs, and the former's copy is atomic
            self.fs.cp_file(staged, final)

    def current_id(self) -> str | None:
        """The id of the snapshot that is here now, read from the head of its manifest."""
        try:
            head = self.fs.cat_file(self._join(MANIFEST), start=0, end=200)
        except (FileNotFoundError, NotADirectoryError):
            return None
        found = re.search(rb'"id": ?"([0-9a-f]{32})"', head)
        return found[1].decode() if found else None

    def remove(self, snapshot_id: str | None, *, with_folder: bool) -> None:
        """Remove one snapshot's files, and leave alone a newer one in its place. None is any, whole or not."""
        names = self.names()
        if MANIFEST in names and (snapshot_id is None or snapshot_id == self.current_id()):
            self.fs.rm_file(self._join(MANIFEST))
        self._remove_files([name for name in names if snapshot_id is None or snapshot_id in name])
        if with_folder and not self.fs.async_impl:
            with suppress(OSError):  # it is not empty
                self.fs.rmdir(self.path)

    def has_manifest(self) -> bool:
        return MANIFEST in self.names()

    def remove_all_but(self, keep: Collection[str]) -> None:
        """Remove what earlier snapshots, and writes that were killed, have left."""
        self._remove_files([name for name in self.names() if name not in keep])

    def _remove_files(self, names: list[str]) -> None:
        for name in filter(_OWN_FILE.fullmatch, names):
            with suppress(FileNotFoundError):
                self.fs.rm_file(self._join(name))

    def names(self) -> list[str]:
        self.fs.invalidate_cache(self.path)
        try:
            return [path.rstrip("/").rpartition("/")[2] for path in self.fs.ls(self.path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _join(self, name: str) -> str:
        return f"{self.path}/{name}"


def _sync_folder(path: str) -> None:
    with suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def scratch_file(parent: Folder, sources: Sequence[Source], advance: Callable[[int], object]) -> Iterator[None]:
    """Store the sources in a new folder until the block ends. `parent` is then removed too, if it was made for it."""
    name = fresh_id()
    folder = parent.below(f"search-{name}")
    with parent.errors("write"):
        made = [folder] if parent.fs.exists(parent.path) else [folder, parent]
    try:
        with folder.errors("write"):
            folder.prepare()
            write_scratch(folder.file(f"payload-{name}-0.bin"), sources, advance)
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            _remove_scratch(made, name)
        raise
    try:
        yield
    finally:
        _remove_scratch(made, name)


def _remove_scratch(folders: list[Folder], snapshot_id: str) -> None:
    for folder in folders:
        with folder.errors("discard"):
            folder.remove(snapshot_id, with_folder=True)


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


def encode_manifest(content: dict[str, Any], where: str) -> bytes:
    body = _canonical({"format": FORMAT, "version": VERSION, **content})
    if len(body) + 80 > MOST_MANIFEST_BYTES:
        raise StorageError(
            f"The manifest of {where} would have {len(body)} bytes, and the limit is {MOST_MANIFEST_BYTES}. "
            "Keep long Python containers in tensors or arrays."
        )
    return body[:-1] + f',"sha256":"{hashlib.sha256(body).hexdigest()}"}}'.encode()


def decode_manifest(data: bytes, where: str) -> dict[str, Any]:
    """The content of a manifest, if it is whole and of a version that this code knows."""
    _check_depth(data, where)
    try:
        content = json.loads(data)
    except ValueError as error:
        raise damaged_file(where, f"is truncated or not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damaged_file(where, "is not the manifest of a snapshot")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise StorageError(
            f"{where} has format version {version}, which is newer than the version {VERSION} that this snaptune "
            "reads. Upgrade snaptune."
        )
    digest = content.pop("sha256", None)
    if version not in (1, VERSION) or digest != hashlib.sha256(_canonical(content)).hexdigest():
        raise damaged_file(where, "is altered: it fails its digest")
    return content


def check_manifest_size(size: int, where: str) -> None:
    if size > MOST_MANIFEST_BYTES:
        raise damaged_file(where, f"has {size} bytes, and the size limit for a manifest is {MOST_MANIFEST_BYTES}")


def damaged_file(where: str, fault: str) -> StorageError:
    return Damaged(f"The snapshot file {where} {fault}. Use another copy of the snapshot.")


def _canonical(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _check_depth(data: bytes, where: str) -> None:
    brackets = _STRING.sub(b"", data).translate(_BRACKETS, _NOT_BRACKETS)
    for _ in range(MOST_DEPTH):  # each round takes away the innermost level
        if b"[" * (MOST_DEPTH + 1) in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or b"[" * (MOST_DEPTH + 1) in brackets:
        raise damaged_file(where, f"is nested deeper than the nesting limit of {MOST_DEPTH} levels")
