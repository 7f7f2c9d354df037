"""State that lives outside `__dict__` and outside containers: that of tensors, arrays and random generators.

A new class here is also listed in `shapes.py`, `walk.py` and `nodes.py`.
"""

import array
import random
import sys
import weakref
from typing import Any

import attrs
import torch
from torch import Tensor

from snapshot.blobs import Blob, Reader
from snapshot.objects import dense
from snapshot.objects.generators import TorchGenerator
from snapshot.objects.tensors import Values


@attrs.define(eq=False)
class SavedTensor:
    values: Values
    requires_grad: bool
    is_leaf: bool
    hooks: tuple[Any, ...]
    grad: Values | None = None
    grad_tensor: Any = None  # weak: a gradient that training has replaced must not go on taking device memory

    def put_back(self, tensor: Tensor, reader: Reader) -> None:
        if tensor._backward_hooks and self.hooks[0] is None:
            tensor._backward_hooks.clear()
        if tensor._post_accumulate_grad_hooks and self.hooks[1] is None:
            tensor._post_accumulate_grad_hooks.clear()
        is_leaf = self.is_leaf and tensor.is_leaf
        grad = self.grad_tensor() if self.grad_tensor else None
        if is_leaf and tensor.grad is not grad:
            tensor.grad = None
        self.values.put_back(tensor, reader)
        if not is_leaf:
            return
        if tensor.requires_grad != self.requires_grad:
            with torch.inference_mode(tensor.is_inference()):
                tensor.requires_grad = self.requires_grad
        if self.grad is None:
            return
        if grad is not None:
            self.grad.put_back(grad, reader)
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
        dense.overwrite(live, self.blob, reader)


@attrs.define(eq=False)
class SavedSequence:
    """A copy of a bytearray, an `array.array` or a NumPy array of objects, which is assigned back to restore it."""

    copy: Any

    def put_back(self, live: Any, reader: Reader) -> None:
        if not isinstance(live, bytearray | array.array):
            live[...] = self.copy
        elif live != self.copy:
            live[:] = self.copy


@attrs.define(eq=False)
class SavedGenerator:
    family: str
    state: Any

    @classmethod
    def of(cls, generator: Any) -> "SavedGenerator":
        family = generator_family(type(generator))
        assert family is not None
        if family == "python":
            return cls(family, random.Random.getstate(generator))
        if family == "torch":
            return cls(family, generator.get_state())
        if family == "numpy.RandomState":
            return cls(family, generator.get_state(legacy=False))
        return cls(family, getattr(generator, "bit_generator", generator).state)

    def put_back(self, generator: Any, reader: Reader | None = None) -> None:
        if self.family == "python":
            random.Random.setstate(generator, self.state)
        elif self.family in ("torch", "numpy.RandomState"):
            generator.set_state(self.state)
        else:
            getattr(generator, "bit_generator", generator).state = self.state

    def to_json(self) -> Any:
        return bytes(self.state.tolist()).hex() if self.family == "torch" else _as_lists(self.state)

    @classmethod
    def from_json(cls, family: str, state: Any) -> "SavedGenerator":
        if family == "torch":
            return cls(family, torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8, device="cpu"))
        if family == "python":
            return cls(family, (state[0], tuple(state[1]), state[2]))
        return cls(family, state)

    def build(self, device: torch.device) -> Any:
        if self.family == "python":
            generator: Any = random.Random(0)
        elif self.family == "torch":
            generator = torch.Generator(device)
        else:
            makers = sys.modules["numpy"].random
            name = self.state["bit_generator"]
            if name not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
                raise ValueError(f"unknown bit generator {name!r}")
            generator = getattr(makers, name)(0)
            if self.family != "numpy.BitGenerator":
                generator = (makers.Generator if self.family == "numpy.Generator" else makers.RandomState)(generator)
        self.put_back(generator)
        return generator


Saved = SavedTensor | SavedArray | SavedSequence | SavedGenerator


def generator_family(cls: type) -> str | None:
    if issubclass(cls, random.Random):
        return None if issubclass(cls, random.SystemRandom) else "python"
    if issubclass(cls, TorchGenerator):
        return "torch"
    makers = sys.modules.get("numpy.random")
    if not makers:
        return None
    for name in ("RandomState", "Generator", "BitGenerator"):
        if issubclass(cls, getattr(makers, name)):
            return f"numpy.{name}"
    return None


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return [_as_lists(value) for value in state]
    return state.tolist() if hasattr(state, "tolist") else state
