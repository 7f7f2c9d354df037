"""Values of every kind, and a comparison that looks at their bits."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import types

import numpy as np
import torch

Point = collections.namedtuple("Point", "x y")
_NO_STORAGE = ("qint", "quint")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    count: int
    values: list


def tensors():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    found = {
        str(dtype): torch.randint(2 if dtype is torch.bool else 256, (48,), dtype=torch.uint8).view(dtype)
        for dtype in sorted(dtypes, key=str)
        if not any(word in str(dtype) for word in _NO_STORAGE)
    }
    grid, holes = torch.randn(4, 6), torch.randn(4, 6).relu()
    return found | {
        "transposed": torch.randn(4, 6).t(),
        "strided": torch.randn(4, 6)[1:, ::2],
        "expanded": torch.randn(3, 1).expand(3, 5),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "large": torch.randn(600, 600),
        "conjugate": torch.randn(3, dtype=torch.cfloat).conj(),
        "scalar": torch.randn(()),
        "empty": torch.empty(0, 3),
        "odd floats": torch.tensor([float("nan"), float("inf"), -0.0]),
        "tied": grid,
        "tied again": grid,
        "from numpy": torch.from_numpy(np.random.rand(3)),
        "coo": holes.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[1, 1, 0]], torch.randn(3), (4,), check_invariants=True),
        "empty coo": torch.zeros(3, 3).to_sparse(),
        "csr": holes.to_sparse_csr(),
        "csc": holes.to_sparse_csc(),
        "bsr": holes.to_sparse_bsr((2, 2)),
        "nested": torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)]),
        "per tensor": torch.quantize_per_tensor(grid, 0.1, 3, torch.quint8),
        "per channel": torch.quantize_per_channel(grid, torch.rand(4) + 0.1, torch.arange(4), 0, torch.qint8),
    }


def plain_values():
    return {
        "atoms": [None, True, 2**80, -0.0, float("nan"), 1j, "é\ud800", b"\x00\xff", range(3), slice(1, None)],
        "more atoms": [torch.int8, torch.device("cpu"), pathlib.Path("a/b"), decimal.Decimal("1.10"), Colour.RED],
        "times": [datetime.datetime(2020, 1, 2, 3), datetime.timedelta(seconds=1.5), fractions.Fraction(1, 3)],
        "keys": {1: "a", "1": "b", (1, 2): "c", None: "d", 1.5: "e", Colour.RED: "f"},
        "containers": [(1, [2]), {3, 4}, frozenset("ab"), Point(1, [2]), torch.Size([2, 3]), Slotted(1, [2])],
        "collections": [
            collections.deque([1, 2], maxlen=3),
            collections.defaultdict(list, a=[1]),
            collections.Counter("aab"),
            collections.OrderedDict(b=1, a=2),
            types.SimpleNamespace(a=1),
        ],
        "long": [list(range(1000)), [0.5] * 1000],
        "buffers": [bytearray(b"ab"), array.array("d", [1.5])],
        "numpy": [
            np.float32(1.5),
            np.random.rand(3, 4).T,
            np.array(["a", "bc"]),
            np.array(["2020-01-01"], "datetime64[D]"),
            np.zeros(2, [("a", "i4"), ("b", "f8", (2,))]),
            np.array([{"a": 1}, None], object),
            np.empty((0, 2)),
            np.array(3),
            np.dtype("float32"),
        ],
    }


def bits(tensor):
    if tensor.is_nested:
        return [bits(part) for part in tensor.unbind()]
    if tensor.is_quantized:
        return tensor.dtype, tensor.qscheme(), bits(tensor.int_repr()), bits(tensor.dequantize())
    if tensor.layout is torch.sparse_coo:
        return tensor.shape, tensor.is_coalesced(), bits(tensor._indices()), bits(tensor._values())
    if tensor.layout is not torch.strided:
        return tensor.layout, bits(tensor.to_dense())
    flat = tensor.detach().resolve_conj().contiguous().reshape(-1)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy(force=True).tobytes() if flat.numel() else b""
