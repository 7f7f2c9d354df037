"""Tell an error that a diverged model has caused from any other."""

import math
import re
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from snapshot import Error
from snapshot.interface import LightningModule, held_where_raised
from snapshot.recovery.out_of_memory import is_out_of_memory

_BLOWN_UP = 1e6  # a norm of the weights this large is the work of the rate: no model is initialised or trained to it
_NUMERICAL = (ValueError, RuntimeError, ArithmeticError, AssertionError)
_BUGS = (LookupError, TypeError, AttributeError, NameError, ImportError, OSError)
# torch's distributions, factorisations and some losses raise on a bad value, where other code would return NaN.
_BY_TORCH = re.compile(r"to satisfy the constraint|not positive.definite|should be between 0 and 1|`inf`, `nan`")
_NOT_FINITE = re.compile(r"\b(nan|inf|infinity|(not |non-)finite)\b", re.IGNORECASE)


def weight_norm(model: LightningModule) -> float:
    """The norm of the trainable weights, or NaN if one is NaN. The largest value would take ten times as long."""
    weights = [getattr(each, "_local_tensor", each) for each in model.parameters() if each.requires_grad]
    dense = [each.detach() for each in weights if not is_lazy(each) and each.numel() and each.layout is torch.strided]
    return float(torch.nn.utils.get_total_norm(dense))


def is_divergence(error: Exception, model: LightningModule) -> bool:
    """Whether an error after a sound first step comes from the numbers, and not from a fault in the code.

    A message that speaks of NaN is not enough: the code that raised it must also hold such a number.
    """
    if isinstance(error, (Error, *_BUGS)) or is_device_assert(error) or is_out_of_memory(error, smaller_has_run=False):
        return False
    if isinstance(error, _NUMERICAL) and (_BY_TORCH.search(str(error)) or not weight_norm(model) < _BLOWN_UP):
        return True
    gradients = [each.grad for each in model.parameters()]
    return bool(_NOT_FINITE.search(str(error))) and any(map(_is_not_finite, [*held_where_raised(error), *gradients]))


def is_for_a_nan(error: Exception, model: LightningModule) -> bool:
    """Whether torch has raised it over a NaN, and not over a label or an argument that is out of range."""
    if is_device_assert(error) or not _BY_TORCH.search(str(error)):
        return False
    held = (each for each in held_where_raised(error) if isinstance(each, torch.Tensor) and _is_not_finite(each))
    return any(each.isnan().any() for each in held) or not math.isfinite(weight_norm(model))


def _is_not_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        value = getattr(value, "_local_tensor", value)
        return value.layout is torch.strided and not value.is_meta and not value.isfinite().all()
    if getattr(getattr(value, "dtype", None), "kind", "") == "f":  # NumPy's
        return not math.isfinite(value.sum())
    return isinstance(value, float) and not math.isfinite(value)


def is_device_assert(error: BaseException | None) -> bool:
    """Whether an assert in a kernel is behind this error. CUDA then refuses every call, the clean-up's too."""
    while error is not None and "device-side assert" not in str(error):
        error = error.__context__
    return error is not None
