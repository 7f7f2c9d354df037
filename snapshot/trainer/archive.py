"""Write a snapshot to its folder in the stored format, and read one back. `docs/format.md` describes the format."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from tqdm.auto import tqdm

from snapshot.adapter.classes import Trainer
from snapshot.adapter.distributed import Ranks
from snapshot.adapter.usage import UsageError
from snapshot.blobs import Blob, Source, reading
from snapshot.errors import Error, StorageError
from snapshot.objects.codec import Decoder, Encoder, expect
from snapshot.objects.nodes import Node, paths_of
from snapshot.objects.withheld import is_mark, without_unreachable
from snapshot.storage import MANIFEST, File, Folder, Url, damaged_file, write_to_file
from snapshot.trainer.record import Contents, Snapshot, contents_of, roots_of, states_of
from snapshot.trainer.state import KINDS, State

SLOW_WRITE = 2.0  # seconds before a write shows its progress


def folder_at(url: Url, storage_options: dict[str, Any] | None = None) -> Folder:
    """The Folder for a URL that the user gave. Raises UsageError if it is no URL that fsspec can open."""
    if not isinstance(url, str | os.PathLike) or not os.fspath(url):
        raise UsageError(f"A snapshot's URL cannot be {url!r}. Give a path, or an fsspec URL such as 's3://b/key'.")
    try:
        return Folder.at(url, storage_options)
    except (ValueError, ImportError, TypeError) as error:
        raise UsageError(f"fsspec cannot open {url!r}: {error}. Check the URL and `storage_options`.") from error


def write_archive(
    snapshot: Snapshot,
    nodes_of: Callable[[Snapshot], list[Node]],
    sources: list[Source],
    ranks: Ranks,
    shown_by: Trainer | None = None,
) -> None:
    """Write a snapshot to its folder. All ranks must call this; rank 0 commits once it has heard from each.

    `nodes_of` gives its nodes, with marks in place of what is not to be stored.
    """
    contents = contents_of(snapshot)
    folder = contents.folder
    is_first = contents.rank == 0

    def on_ranks(takes_part: bool, action: Callable[[], Any]) -> list[Any]:
        """Run `action` where `takes_part`, and gather the results, with None for other ranks. Errors reach all."""
        with ranks.together(StorageError), folder.errors("write"):
            result = action() if takes_part else None
        return ranks.gather(result)

    contents.id, contents.own_folder = on_ranks(is_first, lambda: (contents.id, folder.prepare()))[0]
    try:
        # Rank 0 goes first, so that the others can leave out what it has stored.
        first = on_ranks(is_first, lambda: _write_rank(snapshot, nodes_of(snapshot), sources, None, shown_by))[0]
        others = on_ranks(not is_first, lambda: _write_rank(snapshot, nodes_of(snapshot), sources, first, shown_by))[1:]
        files = {name: size for written in (first, *others) for name, size in written["files"].items()}
        other_ranks = [each["name"] for each in others]
        header = {
            "id": contents.id,
            "own_folder": contents.own_folder,
            "world_size": contents.world_size,
            "byte_order": sys.byteorder,
            "files": files,
            "other_ranks": other_ranks,
        }
        on_ranks(is_first, lambda: folder.commit(header | first["content"]))
    except BaseException:
        with suppress(Exception):
            if folder.current_id() != contents.id:
                folder.remove(contents.id, with_folder=contents.own_folder)
        raise
    if is_first:
        with suppress(Exception):  # the snapshot is whole; the next write tries again
            folder.remove_all_but({*files, *other_ranks})
    ranks.gather(None)


def _write_rank(
    snapshot: Snapshot, nodes: list[Node], sources: list[Source], first: Any, trainer: Trainer | None
) -> dict[str, Any]:
    contents = contents_of(snapshot)
    folder = contents.folder
    if any(is_mark(node) and "salt" not in node.detail for node in nodes):
        roots = (value for state in states_of(snapshot) for _, value in state.fields())
        nodes, needed = without_unreachable(nodes, roots)
        sources = [source for source in sources if source[0] in needed]
    encoder = Encoder()
    encoded = [encoder.node(node) for node in nodes]
    records = {
        state.name: {field.name: encoder.value(value) for field, value in state.fields()}
        for state in states_of(snapshot)
    }
    sources = sources + encoder.packed
    contents.blobs = [blob for blob, _ in sources]
    stored = {}
    if first is not None:
        files = {name: folder.file(name, size) for name, size in first["files"].items()}
        rows = first["content"]["blobs"]
        stored = {digest: Blob(size, files[name], offset, digest) for name, offset, size, digest in rows}
    folder.make()
    file = folder.file(f"payload-{contents.id}-{contents.rank}.bin")
    with write_progress(trainer, sum(blob.size for blob in contents.blobs)) as advance:
        write_to_file(file, sources, stored, advance)
    for blob in contents.blobs:
        encoder.number(blob)
    paths = paths_of(nodes, roots_of(snapshot))
    content = {
        "records": records,
        "references": [path for index, path in paths.items() if _is_by_reference(nodes[index])],
        "blobs": [
            [blob.place.name, blob.offset, blob.size, blob.digest]
            for blob in encoder.blobs
            if isinstance(blob.place, File)
        ],
        "nodes": encoded,
    }
    if first is None:
        return {"files": {file.name: file.size}, "content": content}
    name = f"rank-{contents.id}-{contents.rank}.json"
    folder.write(name, {"id": contents.id, "rank": contents.rank, **content})
    return {"files": {file.name: file.size}, "name": name}


def _is_by_reference(node: Node) -> bool:
    return node.kind == "reference" and not is_mark(node)


@contextmanager
def write_progress(trainer: Trainer | None, size: int) -> Iterator[Callable[[int], Any]]:
    if trainer is None or trainer.progress_bar_callback is None or not trainer.is_global_zero:
        yield lambda count: None
        return
    with tqdm(desc="Writing a snapshot", total=size, unit="B", unit_scale=True, delay=SLOW_WRITE, leave=False) as bar:
        yield bar.update


def read_archive(folder: Folder, rank: int | None = None, world_size: int | None = None) -> Snapshot:
    """Read one rank's part. The payloads' sizes are checked here, and their digests before a restore."""
    with folder.errors("read"):
        header = folder.read()
        try:
            return _decode(folder, header, rank, world_size)
        except (Error, OSError):
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
            fault = f"is malformed ({type(error).__name__}: {str(error)[:200]})"
            raise damaged_file(f"{folder.path}/{MANIFEST}", fault) from None


def check_world_size(url: str, stored: int, wanted: int | None) -> None:
    if wanted not in (None, stored):
        raise UsageError(
            f"The snapshot at {url} is of a run with world size {stored}, and this Trainer has {wanted}. Resume with "
            f"{stored} process(es), or change the number through a Lightning checkpoint."
        )


def _decode(folder: Folder, header: dict[str, Any], rank: int | None, world_size: int | None) -> Snapshot:
    snapshot_id, others = expect(header["id"], str), expect(header["other_ranks"], list)
    check_world_size(folder.url, expect(header["world_size"], int), world_size)
    if header["byte_order"] != sys.byteorder:
        raise StorageError(f"The snapshot at {folder.url} is from a machine of another byte order. Open it on one.")
    folder.file(f"payload-{snapshot_id}-0.bin")  # the id goes into the names of files to remove
    files = {name: folder.file(name, expect(size, int)) for name, size in header["files"].items()}
    for file in files.values():
        file.check()
    for name in others:
        if not folder.fs.exists(folder.file(name).path):
            raise damaged_file(folder.file(name).path, "is missing")
    if rank is None:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if is_distributed else 0
    own = folder.read(others[rank - 1]) if 0 < rank <= len(others) else header
    if (own["id"], own.get("rank", rank)) != (snapshot_id, rank):
        raise ValueError(f"the part of rank {rank} is from another snapshot")
    blobs = []
    for name, offset, size, digest in own["blobs"]:
        if not 0 <= expect(offset, int) <= offset + expect(size, int) <= files[name].size:
            raise ValueError("a blob lies outside its file")
        blobs.append(Blob(size, files[name], offset, expect(digest, str)))
    with reading() as reader:
        decoder = Decoder(len(own["nodes"]), blobs, reader)
        nodes = [decoder.node(node) for node in own["nodes"]]
    records: dict[str, Any] = {}
    for kind in KINDS:
        fields = _fields(own["records"][kind.name], kind)
        records[kind.name] = kind(**{name: decoder.value(value) for name, value in fields.items()})
    contents = Contents(snapshot_id, folder, blobs, header["world_size"], rank, header["own_folder"] is True)
    contents.described = nodes
    return Snapshot(**records, contents=contents)


def _fields(record: dict[str, Any], kind: type[State]) -> dict[str, Any]:
    """A stored record's values, by field. The `exported` fields, which older snapshots lack, default to None."""
    return {
        each.name: record.get(each.name) if "exported" in each.metadata else record[each.name]
        for each in attrs.fields(kind)
    }
