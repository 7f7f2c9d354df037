"""The manifest as bytes: its version, its digest of itself, and the limits on what is parsed."""

import hashlib
import json
import re
from typing import Any

from snapshot.errors import Damaged, StorageError

FORMAT = "snaptune-snapshot"
VERSION = 2
MOST_BYTES = 128 << 20
MOST_DEPTH = 32

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def sealed(content: dict[str, Any], where: str) -> bytes:
    body = _canonical({"format": FORMAT, "version": VERSION, **content})
    if len(body) + 80 > MOST_BYTES:
        raise StorageError(
            f"The manifest of {where} would have {len(body)} bytes, and the limit is {MOST_BYTES}. "
            "Keep long Python containers in tensors or arrays."
        )
    return body[:-1] + f',"sha256":"{hashlib.sha256(body).hexdigest()}"}}'.encode()


def opened(data: bytes, where: str) -> dict[str, Any]:
    """The content of a manifest, if it is whole and of a version that this code knows."""
    _check_depth(data, where)
    try:
        content = json.loads(data)
    except ValueError as error:
        raise damaged(where, f"is truncated or not JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damaged(where, "is not the manifest of a snapshot")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise StorageError(
            f"{where} has format version {version}, which is newer than the version {VERSION} that this snaptune "
            "reads. Upgrade snaptune."
        )
    digest = content.pop("sha256", None)
    if version not in (1, VERSION) or digest != hashlib.sha256(_canonical(content)).hexdigest():
        raise damaged(where, "is altered: it fails its digest")
    return content


def check_size(size: int, where: str) -> None:
    if size > MOST_BYTES:
        raise damaged(where, f"has {size} bytes, and the size limit for a manifest is {MOST_BYTES}")


def damaged(where: str, fault: str) -> StorageError:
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
        raise damaged(where, f"is nested deeper than the nesting limit of {MOST_DEPTH} levels")
