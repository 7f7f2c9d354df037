"""Immutable values that JSON has no literal for, as text and back. Decoding runs nothing but these constructors."""

import datetime
import decimal
import fractions
import json
import pathlib
import sys
import uuid
from collections.abc import Callable
from typing import Any

import torch


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))  # getattr would import torch's lazy submodules
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


def numpy_dtype(description: Any) -> Any:
    numpy = sys.modules["numpy"]
    dtype = numpy.lib.format.descr_to_dtype(_as_tuples(description))
    if dtype.hasobject:
        raise ValueError("raw bytes cannot hold Python objects")
    return dtype


def describe_numpy_dtype(dtype: Any) -> Any:
    return json.loads(json.dumps(sys.modules["numpy"].lib.format.dtype_to_descr(dtype)))


def _as_tuples(description: Any) -> Any:
    if isinstance(description, str):
        return description
    return [(name, _as_tuples(kind), *map(tuple, shape)) for name, kind, *shape in description]


def _numpy_scalar(text: str) -> Any:
    description, data = json.loads(text)
    return sys.modules["numpy"].ndarray((), numpy_dtype(description), bytes.fromhex(data))[()]


def _bounds(value: Any) -> str:
    return json.dumps([value.start, value.stop, value.step])


_CODECS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "range": (range, _bounds, lambda text: range(*json.loads(text))),
    "slice": (slice, _bounds, lambda text: slice(*json.loads(text))),
    "dtype": (torch.dtype, str, torch_dtype),
    "device": (torch.device, str, torch.device),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "posix path": (pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "windows path": (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda value: str(value // datetime.timedelta(microseconds=1)),
        lambda text: datetime.timedelta(microseconds=int(text)),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "fraction": (fractions.Fraction, str, lambda text: fractions.Fraction(*map(int, text.split("/")))),
}
_NAMES = {cls: name for name, (cls, _, _) in _CODECS.items()}
TYPES = frozenset({type(None), bool, int, str, bytes, *_NAMES})


def encode(value: Any) -> tuple[str, str] | None:
    """The name of the value's codec and its text, or None if it has no codec."""
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(type(value), numpy.generic) and not value.dtype.hasobject:
        return "numpy", json.dumps([describe_numpy_dtype(value.dtype), value.tobytes().hex()])
    if numpy and issubclass(type(value), numpy.dtype) and not value.hasobject:
        return "numpy.dtype", json.dumps(describe_numpy_dtype(value))
    name = _NAMES.get(type(value))
    if name is None:
        return None
    try:
        return name, _CODECS[name][1](value)
    except TypeError:  # a slice can hold anything
        return None


def decode(name: str, text: Any) -> Any:
    if name == "bytes":
        return text
    if name == "numpy.dtype":
        return numpy_dtype(json.loads(text))
    return _numpy_scalar(text) if name == "numpy" else _CODECS[name][2](text)
