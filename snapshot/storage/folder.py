"""The folder of one snapshot, in any fsspec store.

Payloads are written under fresh names, and then the manifest is replaced in one step. Until that step the earlier
snapshot is whole, and after it the new one is.
"""

import os
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from snapshot.blobs import Source
from snapshot.errors import Error, StorageError
from snapshot.storage import manifest
from snapshot.storage.payload import File, write_scratch

Url = str | os.PathLike[str]

MANIFEST = "manifest.json"
_OWN_FILE = re.compile(r"(payload|rank|manifest)-[0-9a-f]{32}(-\d+)?\.(bin|json|tmp)")


def fresh_id() -> str:
    return uuid.uuid4().hex


@attrs.frozen
class Folder:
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
            raise manifest.damaged(self._join(MANIFEST), f"names {name[:80]!r}, which is outside the snapshot's files")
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
        if manifest.FORMAT.encode() not in head and not any(map(_OWN_FILE.fullmatch, names)):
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
        manifest.check_size(self.fs.size(path) if info.get("islink") else info["size"], path)
        return manifest.opened(self.fs.cat_file(path), path)

    def write(self, name: str, content: dict[str, Any]) -> None:
        with self.fs.open(self._join(name), "wb") as stream:
            stream.write(manifest.sealed(content, self.url))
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

    def remove(self, snapshot_id: str, *, with_folder: bool) -> None:
        """Remove one snapshot's files, and leave alone a newer one that has taken its place."""
        self.fs.invalidate_cache(self.path)
        if self.current_id() == snapshot_id:
            self.fs.rm_file(self._join(MANIFEST))
        self._remove_files([name for name in self.names() if snapshot_id in name])
        if with_folder and not self.fs.async_impl:
            with suppress(OSError):  # it is not empty
                self.fs.rmdir(self.path)

    def has_manifest(self) -> bool:
        return MANIFEST in self.names()

    def clear(self) -> None:
        """Remove whatever snapshot is here, whole or not, and the folder if nothing else is in it."""
        if self.has_manifest():
            self.fs.rm_file(self._join(MANIFEST))
        self.remove_all_but(())
        if not self.fs.async_impl:
            with suppress(OSError):
                self.fs.rmdir(self.path)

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
            _remove(made, name)
        raise
    try:
        yield
    finally:
        _remove(made, name)


def _remove(folders: list[Folder], snapshot_id: str) -> None:
    for folder in folders:
        with folder.errors("discard"):
            folder.remove(snapshot_id, with_folder=True)
