"""Record which tensors and arrays share memory, and make them share it again when a restore builds them."""

import collections
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from snapshot.objects import atoms
from snapshot.objects.devices import Devices
from snapshot.objects.tensors import Values


def _dense(nodes: Sequence[Any], indices: Iterable[int]) -> dict[int, Values]:
    found = {index: nodes[index].detail["values"] for index in indices if nodes[index].kind == "tensor"}
    return {index: values for index, values in found.items() if values.layout == "dense" and all(values.shape)}


def mark_views(nodes: Sequence[Any], objects: Sequence[Any]) -> None:
    """Note in the nodes what shares memory: a tensor gets its group and offset, and a NumPy view gets its base."""
    arrays = {id(objects[index]): index for index, node in enumerate(nodes) if node.kind == "array"}
    for index in arrays.values():
        nodes[index].detail["base"] = _place_of(objects[index], arrays)
    groups = collections.defaultdict(list)
    for values in _dense(nodes, range(len(nodes))).values():
        groups[values.memory].append(values)
    for number, group in enumerate(group for group in groups.values() if len(group) > 1):
        start = min(values.start for values in group) // 16 * 16  # a multiple of every item size
        for values in group:
            values.view = (number, (values.start - start) // values.dtype.itemsize)


def untangle(nodes: Sequence[Any], found: dict[int, Any]) -> None:
    """Drop from `found` the tensors and arrays that do not share memory as stored, so that they are built anew.

    Parameters are never dropped.
    """
    dense = _dense(nodes, found)
    owners: dict[int, object] = {}  # the group that each live storage belongs to
    places: dict[object, tuple[int, int]] = {}  # the storage and the byte at which each group starts
    for index in sorted(
        dense, key=lambda index: (not nodes[index].detail["parameter"], -math.prod(dense[index].shape))
    ):
        live, values = found[index], dense[index]
        if (storage := _storage(live)) is None:
            continue
        group, offset = values.view or (("alone", index), 0)
        place = storage.data_ptr(), (live.storage_offset() - offset) * live.dtype.itemsize
        is_first = group not in places
        is_in_place = owners.setdefault(place[0], group) == group and places.setdefault(group, place) == place
        is_alike = is_first or (live.shape, live.stride()) == (values.shape, tuple(values.detail))
        if not (is_in_place and is_alike) and not nodes[index].detail["parameter"]:
            del found[index]
    arrays = {id(live): index for index, live in found.items() if nodes[index].kind == "array"}
    for index in arrays.values():
        base = _place_of(found[index], arrays)
        if base != nodes[index].detail.get("base", base):  # format 1 does not say
            del found[index]


def array_view(node: Any, objects: dict[int, Any]) -> Any:
    """Build a stored NumPy view on the restored array that is its base. Return None if there is no usable base."""
    number, offset, *strides = node.detail.get("base") or (-1, 0)
    base = objects.get(number)
    if base is None or not hasattr(base, "flags") or base.dtype.hasobject or not base.flags.c_contiguous:
        return None
    dtype = atoms.numpy_dtype(node.detail["dtype"])
    return sys.modules["numpy"].ndarray(node.detail["shape"], dtype, base, offset, strides)


def _place_of(view: Any, arrays: dict[int, int]) -> list[int] | None:
    """The node number of a NumPy view's base, its offset there and its strides. None if it has no usable base."""
    base = view.base
    if id(base) not in arrays or not base.flags.c_contiguous or not view.size:
        return None
    return [arrays[id(base)], view.ctypes.data - base.ctypes.data, *view.strides]


def new_views(
    nodes: Sequence[Any], found: dict[int, Any], new: Iterable[int], devices: Devices
) -> dict[int, torch.Tensor]:
    """Unfilled tensors for the new nodes that belong to a group, in the memory of its live members if it has any."""
    wanted = {index: values for index, values in _dense(nodes, new).items() if values.view}
    if not wanted:
        return {}
    bases: dict[int, tuple[Any, int]] = {}
    for index, values in _dense(nodes, found).items():
        live, storage = found[index], _storage(found[index])
        if values.view and storage is not None and (live.dtype, live.stride()) == (values.dtype, tuple(values.detail)):
            bases[values.view[0]] = storage, (live.storage_offset() - values.view[1]) * values.dtype.itemsize
    sizes: dict[int, int] = collections.defaultdict(int)
    for values in wanted.values():
        sizes[values.view[0]] = max(sizes[values.view[0]], _end(values))
    views = {}
    for index, values in wanted.items():
        group, offset = values.view
        storage, shift = bases.get(group, (None, 0))
        if storage is None or not 0 <= shift <= storage.nbytes() - sizes[group] or shift % values.dtype.itemsize:
            storage = torch.UntypedStorage(sizes[group], device=devices.place(values.device, values))
            shift = 0
            bases[group] = storage, shift
        empty = torch.empty(0, dtype=values.dtype, device=storage.device)
        views[index] = empty.set_(storage, offset + shift // values.dtype.itemsize, values.shape, values.detail)
    return views


def _end(values: Values) -> int:
    last = sum((length - 1) * stride for length, stride in zip(values.shape, values.detail, strict=True))
    return int((values.view[1] + last + 1) * values.dtype.itemsize)


def _storage(tensor: Any) -> Any:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    usable = plain and not (tensor.is_nested or tensor.is_meta) and tensor.numel() and tensor.data_ptr()
    return tensor.untyped_storage() if usable else None
