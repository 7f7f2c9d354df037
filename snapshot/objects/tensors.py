"""Split tensors of every layout into dense parts, and put them together again."""

import weakref
from typing import Any

import attrs
import torch
from torch import Tensor

from snapshot.blobs import Blob, Reader
from snapshot.objects import dense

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


@attrs.define(eq=False)
class Part:
    dtype: torch.dtype
    shape: tuple[int, ...]
    blob: Blob

    def read(self, reader: Reader) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        dense.overwrite(tensor, self.blob, reader)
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
    is_left_out: bool = False  # `put_back` restores only the tensor's memory and layout

    @property
    def start(self) -> int:
        return self.offset * self.dtype.itemsize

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

    def put_back(self, tensor: Tensor, reader: Reader) -> None:
        """Give the tensor its old memory again where that still exists, and then its old values."""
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
        if not self.is_left_out:
            self.fill(tensor, reader)

    def fill(self, tensor: Tensor, reader: Reader) -> None:
        """Overwrite a tensor that already has the right shape and type."""
        if self.layout == "dense":
            dense.overwrite(_without_repeats(tensor), self.parts[0].blob, reader)
        elif self.layout in ("wrapped", "nested"):
            for inner, part in zip(_split(tensor)[2], self.parts, strict=True):
                dense.overwrite(inner, part.blob, reader)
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
