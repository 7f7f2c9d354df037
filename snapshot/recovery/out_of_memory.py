"""Tell an out-of-memory error from any other, and get the memory back. Retrying after one is toma's idea."""

import errno
import gc
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress

import torch

from snapshot import UsageError
from snapshot.interface import Trainer, family_of

_CERTAIN = re.compile(
    r"\b(CUDA|HIP|XPU|MPS)\b[^\n]{0,40}out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory"
    r"|CU(BLAS|DNN|SPARSE|SOLVER|FFT)(_STATUS)?_(INTERNAL_ERROR_(DEVICE_|HOST_)?)?ALLOC(ATION)?_FAILED"
    r"|(RESOURCE_EXHAUSTED|Resource exhausted)[^\n]*?([Mm]emory|[Aa]llocat|OOM)"  # gRPC says it of quotas too
    r"|Ran out of memory in memory space|UR_RESULT_ERROR_OUT_OF_\w+_MEMORY"
    r"|^[\w.]*MemoryError(:|$)",  # the name of an error that has been wrapped
    re.MULTILINE,
)
# Each of these also has other causes, so it counts only once a smaller size has run.
_POSSIBLE = re.compile(
    r"CUDNN_STATUS_NOT_SUPPORTED|Unable to find a valid cuDNN algorithm|unable to find an engine to execute"
    r"|CUBLAS_STATUS_NOT_INITIALIZED|could not create a primitive(?! descriptor)|Invalid buffer size"
    r"|32[- ]?bit ?index|canUse32BitIndexMath|invalid configuration argument|INT_MAX"
    r"|numeric_limits<(int|u?int32_t)>::max|exceeds \(?65535|Triton Error \[\w+\]: invalid argument"
    r"|NVML_SUCCESS == r INTERNAL ASSERT"  # out of memory, on a MIG slice or a Jetson
    r"|worker \(pid.*(Killed|Bus error)|unable to (allocate shared memory|mmap|write to file </torch_)",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException, *, smaller_has_run: bool) -> bool:
    for cause in _causes(error):
        if isinstance(cause, MemoryError | torch.cuda.OutOfMemoryError):
            return True
        if isinstance(cause, OSError) and (cause.errno == errno.ENOMEM or f"[Errno {errno.ENOMEM}]" in _message(cause)):
            return True
        if isinstance(cause, RuntimeError):
            text = _message(cause)
            if _CERTAIN.search(text) or (smaller_has_run and _POSSIBLE.search(text)):
                return True
    return False


def check_can_run_out_of_memory(trainer: Trainer) -> None:
    if family_of(trainer) != "sharded":
        return
    from torch.distributed.fsdp import FSDPModule  # slow to import, and missing from some builds

    if not hasattr(FSDPModule, "reset_iter_state"):
        raise UsageError(
            f"scale_batch_size does not work with {type(trainer.strategy).__name__} on torch {torch.__version__}, "
            "which cannot go on after a step has run out of memory. Upgrade torch, or set the batch size by hand."
        )


def first_line_of(error: BaseException) -> str:
    """The error in one line, for a result. Of an error in a loader's worker, the line that names the cause."""
    name, line = f"{type(error).__name__}: ", _message(error).lstrip(":\n ").partition("\n")[0]
    return name + line.removeprefix(name)[:200]


def let_go_of(error: BaseException) -> None:
    """Clear the frames of an error's traceback, which keep the failed step's tensors alive."""
    for cause in _causes(error):
        traceback.clear_frames(cause.__traceback__)


def release_memory(device: torch.device, *, collect: bool = True) -> None:
    # After a backward pass has failed, the engine holds its tensors until it is given another.
    with suppress(RuntimeError, MemoryError), torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device=device, requires_grad=True).add(1).backward()
    if collect:
        gc.collect()
    getattr(getattr(torch, device.type, None), "empty_cache", lambda: None)()


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that it wraps, as `torch.compile` does."""
    found = [error]
    for cause in found:
        yield cause
        inner = (cause.__cause__, getattr(cause, "inner_exception", None))
        found += [each for each in inner if isinstance(each, BaseException) and not any(each is old for old in found)]


def _message(error: BaseException) -> str:
    """An error's text, without the lines of source that a loader's worker sends with it."""
    text = str(error)
    if "Traceback (most recent call last)" not in text:
        return text
    lines = text.rpartition("Traceback (most recent call last)")[2].splitlines()
    return "\n".join(line for line in lines if not line.startswith(" "))
