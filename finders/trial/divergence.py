"""Whether a trial has diverged: by its weights, by an error that it raises, or by a failed assert in a kernel."""

import math
import re

import torch
from torch.nn.parameter import is_lazy

from finders.common.errors import SearchError
from finders.trial.lockstep import Lockstep
from snapshot import Error
from snapshot.interface import LightningModule
from snapshot.live.run_state import LOST
from snapshot.recovery.out_of_memory import is_out_of_memory

_BLOWN_UP = 1e6  # a weight this large is the work of the rate: no model is initialised or trained to it
# Distributions, factorisations and some losses raise on a bad value, where other code would return NaN.
_BAD_VALUE = re.compile(r"to satisfy the constraint|non-finite|not positive.definite|\b(nan|NaN)\b|between 0 and 1")


def largest_weight(model: LightningModule) -> float:
    """The largest absolute value among the trainable weights, or NaN if one is NaN."""
    weights = [getattr(each, "_local_tensor", each) for each in model.parameters() if each.requires_grad]
    dense = [each.detach() for each in weights if not is_lazy(each) and each.numel() and each.layout is torch.strided]
    return float(torch.nn.utils.get_total_norm(dense, math.inf))


def has_lost_weights(model: LightningModule, ranks: Lockstep) -> bool:
    """Whether any rank's weights are huge or NaN. In another step, some kernels would then kill the device."""
    return ranks.mean(not largest_weight(model) < LOST) > 0


def is_divergence(error: Exception, model: LightningModule) -> bool:
    """Whether an error after a trial's first step comes from the rate, and not from the data or the code."""
    if isinstance(error, Error) or is_device_assert(error) or is_out_of_memory(error, smaller_has_run=False):
        return False
    if _BAD_VALUE.search(str(error)):  # of any class: a step that checks its own loss raises what it likes
        return True
    is_numerical = isinstance(error, ValueError | RuntimeError | ArithmeticError | AssertionError)
    return is_numerical and not largest_weight(model) < _BLOWN_UP


def is_device_assert(error: BaseException | None) -> bool:
    """Whether an assert in a kernel is behind this error. CUDA then refuses every call, the clean-up's too."""
    while error is not None and "device-side assert" not in str(error):
        error = error.__context__
    return error is not None


def device_assert_error(rate: float) -> SearchError:
    """The error to raise for such an assert. `rate` is the trial's highest, or 0 if its weights did not move."""
    cause = (
        f"while training at a rate of {rate:.3g}. The usual cause is a NaN from a diverged model in "
        f"`binary_cross_entropy`. Search with max_lr={rate / 10:.1g}, or use `binary_cross_entropy_with_logits`"
        if rate
        else "at no raised rate, so the cause is in the data or the model, such as a label out of range. Run a few "
        "steps on the CPU to see the line"
    )
    return SearchError(
        f"A trial hit a device-side assert {cause}. The device is of no more use to this process, and the run could "
        "not be restored: start it again."
    )
