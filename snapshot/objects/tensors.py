"""Save tensors of every layout and NumPy arrays as dense parts, and put their bytes back."""

import array
import ctypes
import hashlib
import mmap
import weakref
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import attrs
import torch
from torch import Tensor

from snapshot.blobs import CHUNK, Blob, Reader, bytes_at, prefer_huge_pages

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
_CHEAP_TO_KEEP = 256 << 10
PLAIN = (Tensor, torch.nn.Parameter)
SPARSE_LAYOUTS = {str(layout).removeprefix("torch."): layout for layout in (torch.sparse_coo, *_COMPRESSED)}
LAYOUTS = ("dense", "wrapped", "quantized", "nested", "lazy", "valueless", *SPARSE_LAYOUTS)

# Tensor.numpy() would be simpler, but it marks the storage as not resizable for good.
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_SAMPLES = 1024
_MAPPED_FROM = 4 << 20


@attrs.define(eq=False)
class Part:
    dtype: torch.dtype
    shape: tuple[int, ...]
    blob: Blob

    def read(self, reader: Reader) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        overwrite_bytes(tensor, self.blob, reader)
        return tensor


@attrs.define(eq=False)
class Values:
    """What one tensor held. It does not keep the tensor or its device memory alive."""

    layout: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    parts: list[Part]
    detail: Any = None  # dense: the strides; COO: whether coalesced; quantized: the axis; wrapped: what it is
    storage: Any = None
    offset: int = 0
    memory: Any = None  # dense: what tells its storage from the others of the capture
    view: Any = None  # dense, sharing its storage: the number of the group, and its offset there

    @property
    def start(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def is_on_accelerator(self) -> bool:
        return self.layout == "dense" and self.device.type != "cpu"

    @classmethod
    def of(cls, tensor: Tensor) -> tuple["Values", list[Tensor]]:
        """Describe a tensor, and give the dense tensors whose bytes belong in the parts."""
        layout, detail, sources = _split(tensor)
        parts = [Part(source.dtype, source.shape, Blob(source.nbytes)) for source in sources]
        values = cls(layout, tensor.dtype, () if tensor.is_nested else tensor.size(), tensor.device, parts, detail)
        if layout == "dense":
            values.storage, values.offset = _memory_of(tensor), int(tensor.storage_offset())
            values.memory = tensor.device, tensor.untyped_storage().data_ptr()
        return values, sources

    def put_back_memory(self, tensor: Tensor) -> None:
        """Give the tensor its old layout, in its old memory where that still exists. `fill` can then take it."""
        if self.layout == "dense":
            storage = self.storage() if isinstance(self.storage, weakref.ref) else self.storage
            if storage is not None and self.parts[0].blob.size and not storage.nbytes():
                storage = None  # it was freed in place, as offloading does
            now = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
            if tensor.untyped_storage() is not storage or now != (self.offset, self.shape, self.detail, self.dtype):
                tensor.data = self._allocate(self.device) if storage is None else self._view_of(storage)
                self.storage, self.offset = _memory_of(tensor), int(tensor.storage_offset())
        elif self.layout == "lazy" or (self.device.type == "meta" and tensor.is_meta):
            tensor.data = torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def fill(self, tensor: Tensor, reader: Reader) -> None:
        """Overwrite a tensor that already has the right shape and type."""
        if self.layout == "dense":
            overwrite_bytes(_without_repeats(tensor), self.parts[0].blob, reader)
        elif self.layout in ("wrapped", "nested"):
            for inner, part in zip(_split(tensor)[2], self.parts, strict=True):
                overwrite_bytes(inner, part.blob, reader)
        elif self.layout in ("quantized", "sparse_coo"):
            tensor.data = self.build(reader, tensor.device)
        elif self.layout in SPARSE_LAYOUTS:
            built = self.build(reader, tensor.device)
            tensor.resize_as_sparse_(built).copy_(built)

    def suits(self, tensor: Tensor) -> bool:
        """Whether `fill` can take this tensor as it is."""
        layout, detail, sources = _split(tensor)
        if layout != self.layout or (layout == "wrapped" and detail != self.detail):
            return False
        if layout not in ("dense", "wrapped", "nested"):
            return tensor.dtype == self.dtype
        wanted = [(part.dtype, part.shape) for part in self.parts]
        same_parts = [(source.dtype, source.shape) for source in sources] == wanted
        return same_parts and (layout == "nested" or tensor.shape == self.shape)

    def build(self, reader: Reader, device: torch.device) -> Tensor:
        """A new tensor with these values. Not for a wrapped tensor, which needs a live one as its template."""
        if self.layout == "dense":
            tensor = self._allocate(device)
            self.fill(tensor, reader)
            return tensor
        parts = [part.read(reader) for part in self.parts]
        if self.layout == "sparse_coo":
            built = torch.sparse_coo_tensor(
                parts[0], parts[1], self.shape, is_coalesced=self.detail, check_invariants=True
            )
        elif self.layout in SPARSE_LAYOUTS:
            built = torch.sparse_compressed_tensor(
                parts[0], parts[1], parts[2], self.shape, layout=SPARSE_LAYOUTS[self.layout], check_invariants=True
            )
        elif self.layout == "nested":
            built = torch.nested.nested_tensor(list(parts), dtype=self.dtype)
        elif self.layout == "quantized" and self.detail is None:
            built = torch._make_per_tensor_quantized_tensor(parts[0], parts[1].item(), int(parts[2].item()))
        elif self.layout == "quantized":
            built = torch._make_per_channel_quantized_tensor(parts[0], parts[1], parts[2], self.detail)
        else:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return built.to(device)

    def _allocate(self, device: torch.device) -> Tensor:
        # Keep the order of the dimensions in memory, since kernels, and so the last bits of results, depend on it.
        shape = self.parts[0].shape
        order = sorted(range(len(shape)), key=lambda dim: -self.detail[dim])
        return torch.empty_permuted(shape, order, dtype=self.dtype, device=device).expand(self.shape).detach()

    def _view_of(self, storage: Any) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, self.offset, self.shape, self.detail)


def _memory_of(tensor: Tensor) -> Any:
    """A weak reference to a tensor's storage. A small CPU storage is held itself, so its views can be views again."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.nbytes() <= _CHEAP_TO_KEEP:
        return storage
    return weakref.ref(storage)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    return _split(tensor)[2]


def _split(tensor: Tensor) -> tuple[str, Any, list[Tensor]]:
    if type(tensor) not in PLAIN:
        if torch.nn.parameter.is_lazy(tensor):
            return "lazy", None, []
        if hasattr(tensor, "__tensor_flatten__"):
            return "wrapped", wrapper_signature(tensor), _inner_tensors(tensor)
    if tensor.is_meta or tensor.is_mkldnn:
        return "valueless", None, []
    if tensor.is_nested:
        return "nested", None, list(tensor.unbind())
    if tensor.is_quantized:
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
            return "quantized", None, [tensor.int_repr(), scale, torch.tensor(tensor.q_zero_point())]
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return "quantized", tensor.q_per_channel_axis(), [tensor.int_repr(), scales, zeros]
    layout = tensor.layout
    if layout is torch.strided:
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            return "valueless", None, []  # a shard's gathered copy, freed between uses
        return "dense", tensor.stride(), [_without_repeats(tensor)]
    if layout is torch.sparse_coo:
        return "sparse_coo", tensor.is_coalesced(), [tensor._indices(), tensor._values()]
    indices = [getattr(tensor, name)() for name in _COMPRESSED[layout]]
    return str(layout).removeprefix("torch."), None, [*indices, tensor.values()]


def wrapper_signature(tensor: Tensor) -> str:
    """The class, shape and placements of a wrapper such as a DTensor. One with the same can be its template."""
    return f"{type(tensor).__name__}{list(tensor.shape)}{getattr(tensor, 'placements', '')}"


def _inner_tensors(tensor: Any) -> list[Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [leaf for part in inner if isinstance(part, Tensor) for leaf in _inner_tensors(part)]


def _without_repeats(tensor: Tensor) -> Tensor:
    """Narrow the dimensions that `expand` made: they take no memory, and cannot be written to."""
    if tensor.is_contiguous():
        return tensor
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.detach().narrow(dim, 0, 1)
    return tensor


def is_a_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view of a weight that was taken without gradients, after the weight has been updated
        return False


@attrs.define(eq=False)
class SavedTensor:
    values: Values
    requires_grad: bool
    is_leaf: bool
    hooks: tuple[Any, ...]
    grad: Values | None = None
    grad_tensor: Any = None  # weak: a gradient that training has replaced must not go on taking device memory

    def put_back(self, tensor: Tensor, reader: Reader, device_values: bool) -> None:
        if tensor._backward_hooks and self.hooks[0] is None:
            tensor._backward_hooks.clear()
        if tensor._post_accumulate_grad_hooks and self.hooks[1] is None:
            tensor._post_accumulate_grad_hooks.clear()
        is_leaf = self.is_leaf and is_a_leaf(tensor)
        grad = self.grad_tensor() if self.grad_tensor else None
        if is_leaf and tensor.grad is not grad:
            tensor.grad = None
        self.values.put_back_memory(tensor)
        if device_values or not self.values.is_on_accelerator:
            self.values.fill(tensor, reader)
        if not is_leaf:
            return
        if tensor.requires_grad != self.requires_grad:
            with torch.inference_mode(tensor.is_inference()):
                tensor.requires_grad = self.requires_grad
        if self.grad is None:
            return
        if grad is not None:
            self.grad.put_back_memory(grad)
            self.grad.fill(grad, reader)
        else:
            grad = new_gradient(self.grad, tensor, reader)
            self.grad_tensor = weakref.ref(grad)
        tensor.grad = grad


def new_gradient(values: Values, tensor: Tensor, reader: Reader) -> Tensor:
    if values.layout != "wrapped":
        return values.build(reader, tensor.device)
    grad = torch.empty_like(tensor, dtype=values.dtype)
    values.fill(grad, reader)
    return grad


@attrs.define(eq=False)
class SavedArray:
    dtype: Any
    shape: tuple[int, ...]
    blob: Blob

    def put_back(self, live: Any, reader: Reader) -> None:
        if live.shape != self.shape:
            live.resize(self.shape, refcheck=False)
        overwrite_bytes(live, self.blob, reader)


@attrs.define(eq=False)
class SavedSequence:
    """A copy of a bytearray, an `array.array` or a NumPy array of objects, which is assigned back to restore it."""

    copy: Any

    def put_back(self, live: Any, reader: Reader) -> None:
        if not isinstance(live, bytearray | array.array):
            live[...] = self.copy
        elif live != self.copy:
            live[:] = self.copy


def lend_bytes(array: Any, buffer: memoryview | None = None) -> tuple[memoryview, Any]:
    """The values in row-major order, and the object that keeps those bytes alive."""
    if not isinstance(array, torch.Tensor):
        array = array if array.flags.c_contiguous else array.copy()
    elif buffer and (target := _on_host_in(buffer, array)) is not None:
        return buffer, target.copy_(array.detach())
    elif not _is_direct(array):
        array = _staging_for(array).copy_(array.detach())
    return _view(array), array


def overwrite_bytes(array: Any, blob: Blob, reader: Reader) -> None:
    if not isinstance(array, torch.Tensor):
        if array.flags.writeable:
            staged = array if array.flags.c_contiguous else array.copy()
            reader.read_into(blob, _view(staged))
            if staged is not array:
                array[...] = staged
        return
    # Storage that torch does not own may be mapped read-only; if so, it cannot have changed.
    if not array.untyped_storage().resizable():
        view, _owner = lend_bytes(array)
        if reader.equals(blob, view):
            return
    if _is_direct(array):
        reader.read_into(blob, _view(array))
        return
    if (staged := _on_host_in(reader.in_memory(blob), array)) is None:
        staged = _staging_for(array)
        reader.read_into(blob, _view(staged))
    with torch.inference_mode() if array.is_inference() else nullcontext():
        array.data.copy_(staged)


def bytes_to_check(array: Any) -> Iterator[memoryview | bytes]:
    """Yield what a checksum covers: the dtype, the shape and the bytes. A large read-only array is only sampled."""
    yield f"{array.dtype}{tuple(array.shape)}".encode()
    if not isinstance(array, torch.Tensor) and not array.flags.writeable and array.nbytes > CHUNK:
        yield _digest_of_sample(array).encode()
    elif array.nbytes <= CHUNK:
        view, owner = lend_bytes(array)
        yield _bytes_of(owner) if isinstance(owner, torch.Tensor) else view
    else:
        rows = CHUNK * len(array) // array.nbytes
        for start in range(0, len(array), max(1, rows)):
            yield from bytes_to_check(array[start : start + rows] if rows else array[start])


def _bytes_of(tensor: torch.Tensor) -> bytes:
    """Copy a tensor's bytes in one call: another thread may move it to shared memory, as starting workers does."""
    return next(map(bytes_at, map(torch.Tensor.data_ptr, [tensor]), [tensor.nbytes]))


def _digest_of_sample(array: Any) -> str:
    """A digest of a NumPy array's dtype, shape and an even sample of its values."""
    digest = hashlib.sha256(repr((str(array.dtype), array.shape)).encode())
    digest.update(array.flat[:: max(1, array.size // _SAMPLES) | 1].tobytes())
    return digest.hexdigest()[:16]


def _on_host_in(buffer: memoryview | None, tensor: Tensor) -> Tensor | None:
    """A buffer as a tensor like one on a device, which saves a copy through staging. None if it is not aligned."""
    if tensor.is_cpu or not buffer:
        return None
    as_bytes = torch.frombuffer(buffer, dtype=torch.uint8)
    return None if as_bytes.data_ptr() % tensor.itemsize else as_bytes.view(tensor.dtype).view(tensor.shape)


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
