"""Read and overwrite the bytes of one dense tensor or NumPy array, without a copy where its layout allows."""

import ctypes
import hashlib
import mmap
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import torch

from snapshot.blobs import CHUNK, Blob, Reader, bytes_at, prefer_huge_pages

# Tensor.numpy() would be simpler, but it marks the storage as not resizable for good.
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_SAMPLES = 1024
_MAPPED_FROM = 4 << 20


def lend(array: Any) -> tuple[memoryview, Any]:
    """The values in row-major order, and the object that keeps those bytes alive."""
    if not isinstance(array, torch.Tensor):
        array = array if array.flags.c_contiguous else array.copy()
    elif not _is_direct(array):
        array = _staging_for(array).copy_(array.detach())
    return _view(array), array


def overwrite(array: Any, blob: Blob, reader: Reader) -> None:
    if not isinstance(array, torch.Tensor):
        if array.flags.writeable:
            staged = array if array.flags.c_contiguous else array.copy()
            reader.read_into(blob, _view(staged))
            if staged is not array:
                array[...] = staged
        return
    # Storage that torch does not own may be mapped read-only; if so, it cannot have changed.
    if not array.untyped_storage().resizable():
        view, _owner = lend(array)
        if reader.equals(blob, view):
            return
    if _is_direct(array):
        reader.read_into(blob, _view(array))
        return
    staged = _staging_for(array)
    reader.read_into(blob, _view(staged))
    with torch.inference_mode() if array.is_inference() else nullcontext():
        array.data.copy_(staged)


def to_check(array: Any) -> Iterator[memoryview | bytes]:
    """Yield what a checksum covers: the dtype, the shape and the bytes. A large read-only array is only sampled."""
    yield f"{array.dtype}{tuple(array.shape)}".encode()
    if not isinstance(array, torch.Tensor) and not array.flags.writeable and array.nbytes > CHUNK:
        yield fingerprint(array).encode()
    elif array.nbytes <= CHUNK:
        view, owner = lend(array)
        yield _bytes_of(owner) if isinstance(owner, torch.Tensor) else view
    else:
        rows = CHUNK * len(array) // array.nbytes
        for start in range(0, len(array), max(1, rows)):
            yield from to_check(array[start : start + rows] if rows else array[start])


def _bytes_of(tensor: torch.Tensor) -> bytes:
    """Copy a tensor's bytes in one call: another thread may move it to shared memory, as starting workers does."""
    return next(map(bytes_at, map(torch.Tensor.data_ptr, [tensor]), [tensor.nbytes]))


def fingerprint(array: Any) -> str:
    """A digest of an array's dtype, shape and an even sample of its values. Format 1 has this for all large arrays."""
    shape = tuple(array.shape)
    count = array.numel() if isinstance(array, torch.Tensor) else array.size
    digest = hashlib.sha256(repr((str(array.dtype), shape)).encode())
    if count and shape:
        flat = torch.arange(0, count, max(1, count // _SAMPLES) | 1)
        index = []
        for length in reversed(shape):
            index.append(flat % length)
            flat = flat // length
        if isinstance(array, torch.Tensor):
            view, _owner = lend(array.detach()[tuple(reversed(index))])
            digest.update(view)
        else:
            digest.update(array[tuple(axis.tolist() for axis in reversed(index))].tobytes())
    return digest.hexdigest()[:16]


def _staging_for(tensor: torch.Tensor) -> torch.Tensor:
    """An empty CPU tensor of the same shape and dtype, to copy through.

    A large one gets pages of its own: glibc may not reuse a freed, aligned block, and they would pile up.
    """
    if tensor.nbytes >= _MAPPED_FROM:
        with suppress(OSError):  # under a memory limit, the heap may still have room
            pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
            staged = torch.frombuffer(pages, dtype=torch.uint8)
            prefer_huge_pages(staged.data_ptr(), staged.nbytes)
            return staged.view(tensor.dtype).view(tensor.shape)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _is_direct(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _view(array: Any) -> memoryview:
    size = array.nbytes
    if not size:
        return memoryview(bytearray())
    address = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
    return _from_memory(address, size, _WRITABLE)
