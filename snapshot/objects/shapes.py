"""How the walk treats each class, and how to read and write any object without running its code."""

import argparse
import array
import collections
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import io
import json
import logging
import operator
import pathlib
import re
import socket
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch.utils import data
from torch.utils.hooks import RemovableHandle

from snapshot.objects.added_tokens import AddedTokensSlot, is_a_tokenizer
from snapshot.objects.rng import DeviceStream, rng_family

# Rewinding the Python half of something whose other half is in the operating system, on a server or on another
# thread would break it. Mocks are left alone so that they can count calls.
_OUTSIDE_PACKAGES = tuple(
    f"{name}."
    for name in (
        *("_io", "_thread", "asyncio", "concurrent", "logging", "mmap", "multiprocessing", "queue", "socket"),
        *("sqlite3", "ssl", "subprocess", "tempfile", "threading", "unittest", "_pytest", "ctypes", "_ctypes"),
        *("boto3", "botocore", "comet_ml", "fsspec", "h5py", "httpx", "jsonargparse", "lmdb", "matplotlib", "mlflow"),
        *("neptune", "optuna", "pandas", "pyarrow", "requests", "rich", "tensorboard", "tensorboardX", "tqdm"),
        *("typing", "wandb", "torch._dynamo", "torch._inductor", "torch._ops", "torch.distributed", "torch.fx.graph"),
        *("torch.profiler", "torch.utils.tensorboard"),
    )
)
# These hold no state of a run, so the one that another process has made serves as well.
CONSTANTS = (
    *(types.ModuleType, inspect.Signature, re.Pattern, logging.Logger, torch.layout, torch.memory_format),
    *(torch.qscheme, types.EllipsisType, types.GenericAlias, types.UnionType, weakref.ReferenceType),
    *weakref.ProxyTypes,
)
_OPAQUE = (
    *CONSTANTS,
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    weakref.WeakKeyDictionary,
    weakref.WeakValueDictionary,
    weakref.WeakSet,
    BaseException,
    threading.Thread,
    torch.nn.parallel.DistributedDataParallel,
)
CONTAINERS: dict[str, Any] = {
    "ordered": collections.OrderedDict,
    "dict": dict,
    "list": list,
    "set": set,
    "deque": collections.deque,
    "tuple": tuple,
    "frozenset": frozenset,
}
MAPPINGS = ("dict", "ordered")


class Unwalked:
    """The base of this library's own objects that hang on the user's objects but are not their state."""


class Transient(Unwalked):
    """An `Unwalked` object that unpickles as None, as when its Trainer is pickled for a loader's spawned workers."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict.get, ({}, None)

    def __deepcopy__(self, memo: object) -> "Transient":
        return self  # averaging callbacks copy the model, and with it what the model holds


class Policy(enum.Enum):
    """Which of the arrays and objects below an attribute are copied."""

    STATE = "all"
    PLAIN = "all but large data"
    DATA = "as PLAIN, with a lower bar for large"
    SHALLOW = "containers only"


@attrs.frozen
class Shape:
    """How the walk treats the instances of one class. `kind` is a key of CONTAINERS, or one of these:

    atom, opaque, one-shot, tensor, array, table, arrow, buffer, generator, method, object.
    """

    kind: str
    has_dict: bool = False
    slots: tuple[tuple[str, Any], ...] = ()
    policy: Policy | None = None  # None: that of whatever holds it
    is_module: bool = False


class Rules:
    """What the walk knows of classes. A subclass adds what a framework knows of its own."""

    def is_outside(self, cls: type) -> bool:
        """Whether instances stand for something that no restore can rewind, such as a process or a file."""
        if self.policy(cls) is not None or issubclass(cls, argparse.Namespace):
            return False
        return any(f"{base.__module__}.".startswith(_OUTSIDE_PACKAGES) for base in _own_bases(cls))

    def policy(self, cls: type) -> Policy | None:
        if issubclass(cls, data.Dataset | data.DataLoader | data.Sampler):
            return Policy.DATA
        if issubclass(cls, torch.nn.Module):
            return Policy.STATE if hasattr(cls, "add_state") else Policy.PLAIN  # a metric's attributes are its state
        return Policy.STATE if hasattr(cls, "state_dict") else None

    def process_local(self, cls: type) -> set[str]:
        """The attributes that mean nothing in another process, and so are not stored."""
        if cls is DeviceStream:
            return {"device"}
        if cls is RemovableHandle:  # it counts all the hooks of the process, a trial's too
            return {"id"}
        if issubclass(cls, torch.jit.ScriptModule):  # they stand for its side in C++, whose tensors are its items
            return {"_c", "_concrete_type", "_parameters", "_buffers", "_modules", "forward", "_actual_script_module"}
        if cls.__name__ == "OptimizedModule":  # `torch.compile` makes them again
            return {"dynamo_ctx", "forward", "get_compiler_config", "_torchdynamo_wrapper_id"}
        if cls.__module__ == "datasets.arrow_dataset":  # `map` hashes its function's object too, up to the Trainer
            return {"_fingerprint"}
        if cls.__module__ == "transformers.generation.configuration_utils":  # the hash of a text
            return {"_original_object_hash"}
        # A scheduler's wrapper of `step` only notes that it was called.
        own = {"step"} if issubclass(cls, torch.optim.Optimizer) else set(getattr(cls, "_process_local", ()))
        return own | {"_iterator"} if hasattr(cls, "__iter__") else own


TORCH_RULES = Rules()


def shape_of(cls: type, rules: Rules = TORCH_RULES) -> Shape:
    kind = _kind(cls, rules)
    if kind in ("atom", "opaque", "one-shot", "method", "table", "arrow"):
        return Shape(kind)
    slots = () if kind == "tensor" else tuple(_slots_of(cls))
    has_dict = cls.__dictoffset__ != 0
    if kind == "object" and not has_dict and not slots:
        return Shape("one-shot" if issubclass(cls, Iterator) else "opaque")
    return Shape(kind, has_dict, slots, rules.policy(cls), issubclass(cls, torch.nn.Module))


def _slots_of(cls: type) -> Iterator[tuple[str, Any]]:
    if is_a_tokenizer(cls):
        yield AddedTokensSlot.name, AddedTokensSlot()
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    yield name, member


def _kind(cls: type, rules: Rules) -> str:
    numpy = sys.modules.get("numpy")
    if cls in ATOM_TYPES or issubclass(cls, enum.Enum) or (numpy and issubclass(cls, numpy.generic)):
        return "atom"
    if issubclass(cls, torch.Tensor):
        return "tensor"
    if numpy and issubclass(cls, numpy.ndarray):
        return "array"
    pandas = sys.modules.get("pandas")
    if pandas and issubclass(cls, (pandas.DataFrame, pandas.Series)):
        return "table"
    if issubclass(cls, getattr(sys.modules.get("datasets.table"), "Table", ())):
        return "arrow"
    if issubclass(cls, bytearray | array.array):
        return "buffer"
    if issubclass(cls, io.IOBase | data.dataloader._BaseDataLoaderIter):
        return "one-shot"
    if cls is types.MethodType or issubclass(cls, functools.partial):
        return "method"
    if issubclass(cls, (*_OPAQUE, Unwalked, str, bytes, int, float)):
        return "opaque"
    if rng_family(cls):
        return "generator"
    if rules.is_outside(cls):
        return "opaque"
    return next((kind for kind, base in CONTAINERS.items() if issubclass(cls, base)), "object")


def _own_bases(cls: type) -> list[type]:
    """A class and its bases, without Generic and Protocol, which say nothing about where a class comes from."""
    return [cls, *(base for base in cls.__mro__ if base.__module__ != "typing")]


def read_attributes(obj: object, shape: Shape) -> dict[str, Any]:
    found = dict(object.__getattribute__(obj, "__dict__")) if shape.has_dict else {}
    for name, member in shape.slots:
        try:
            found[name] = member.__get__(obj)
        except AttributeError:
            continue
    return found


def write_attributes(obj: object, shape: Shape, attributes: dict[str, Any]) -> None:
    if shape.slots:
        attributes = dict(attributes)
    for name, member in shape.slots:
        if name in attributes:
            member.__set__(obj, attributes.pop(name))
            continue
        try:
            member.__delete__(obj)
        except AttributeError:
            continue
    if shape.has_dict:
        write_items(object.__getattribute__(obj, "__dict__"), "dict", attributes.keys(), attributes.values())


def read_items(container: Any, kind: str) -> tuple[list[Any] | None, list[Any]]:
    """A container's keys, or None, and its items. They are read within one call, so no other thread comes between."""
    base = CONTAINERS[kind]
    if kind in MAPPINGS:
        keys, items = map(list, (base.keys(container), base.values(container)))
        return keys, items
    return None, next(map(list, map(base.__iter__, (container,))))


def write_items(container: Any, kind: str, keys: Any, items: Any) -> None:
    """Refill a container, unless it is unchanged: a caller further up the stack may be iterating over it."""
    if kind in ("tuple", "frozenset"):
        return
    base = CONTAINERS[kind]
    if base.__len__(container) == len(items):
        keys_now, items_now = read_items(container, kind)
        if all(map(operator.is_, items_now, items)) and all(map(operator.is_, keys_now or (), keys or ())):
            return
    base.clear(container)
    if kind in MAPPINGS:
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(container, key, item)
    elif kind == "set":
        base.update(container, items)
    else:
        base.extend(container, items)


def parts_of_callable(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, function.args, function.keywords]
    return [function.__self__, function.__func__]


def is_handle(attributes: dict[str, Any]) -> bool:
    """Whether an object with these attributes holds a thread or a socket, as a client does, and so is left alone."""
    return any(issubclass(type(value), threading.Thread | socket.socket) for value in attributes.values())


def in_fixed_order(items: list[Any], kind: str) -> list[Any]:
    """Sort the items of a set, whose order differs between processes. Other containers keep their order."""
    if kind not in ("set", "frozenset"):
        return items
    return sorted(items, key=lambda item: repr(item) if type(item) in ATOM_TYPES or type(item) is tuple else "")


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))  # getattr would import torch's lazy submodules
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


def numpy_dtype(description: Any) -> Any:
    numpy = sys.modules["numpy"]
    dtype = numpy.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("raw bytes cannot hold Python objects")
    return dtype


def describe_numpy_dtype(dtype: Any) -> Any:
    return json.loads(json.dumps(sys.modules["numpy"].lib.format.dtype_to_descr(dtype)))


def _numpy_scalar(text: str) -> Any:
    description, data = json.loads(text)
    return sys.modules["numpy"].ndarray((), numpy_dtype(description), bytes.fromhex(data))[()]


def _bounds(value: Any) -> str:
    return json.dumps([value.start, value.stop, value.step])


_ATOM_CODECS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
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
_CODEC_NAMES = {cls: name for name, (cls, _, _) in _ATOM_CODECS.items()}
ATOM_TYPES = frozenset({type(None), bool, int, str, bytes, *_CODEC_NAMES})


def encode_atom(value: Any) -> tuple[str, str] | None:
    """The name of the value's codec and its text, or None if it has no codec."""
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(type(value), numpy.generic) and not value.dtype.hasobject:
        return "numpy", json.dumps([describe_numpy_dtype(value.dtype), value.tobytes().hex()])
    if numpy and issubclass(type(value), numpy.dtype) and not value.hasobject:
        return "numpy.dtype", json.dumps(describe_numpy_dtype(value))
    name = _CODEC_NAMES.get(type(value))
    if name is None:
        return None
    try:
        return name, _ATOM_CODECS[name][1](value)
    except TypeError:  # a slice can hold anything
        return None


def decode_atom(name: str, text: Any) -> Any:
    if name == "bytes":
        return text
    if name == "numpy.dtype":
        return numpy_dtype(json.loads(text))
    return _numpy_scalar(text) if name == "numpy" else _ATOM_CODECS[name][2](text)
