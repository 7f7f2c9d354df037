import errno

import numpy as np
import pytest
import torch
from torch._utils import ExceptionWrapper

from snapshot.recovery.out_of_memory import is_out_of_memory

CERTAIN = [
    torch.OutOfMemoryError("anything"),
    MemoryError(),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    *map(
        RuntimeError,
        [
            "CUDA out of memory. Tried to allocate 2.00 GiB",
            "CUDA error: out of memory",
            "HIP out of memory.",
            "MPS backend out of memory (MPS allocated: 8.00 GB)",
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
            "DefaultCPUAllocator: not enough memory",
            "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 1.00G.",
            "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm.",
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "std::bad_alloc",
        ],
    ),
    getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: out of memory"),
]
POSSIBLE = [
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "GET was unable to find an engine to execute this computation",
    "could not create a primitive",
    "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false.",
    "input tensor must fit into 32-bit index math",
    "CUDA error: invalid configuration argument",
    "Efficient attention cannot produce valid seed and offset outputs when the batch size exceeds (65535).",
    "Triton Error [CUDA]: invalid argument",
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1154',
    "Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true, but got false.",
    "DataLoader worker (pid 12) is killed by signal: Killed.",
]
OTHERS = [
    RuntimeError("mat1 and mat2 shapes cannot be multiplied (8x65536 and 4x4)"),
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("CUDA error: device-side assert triggered"),
    RuntimeError("mat1 and mat2 shapes cannot be multiplied"),
    RuntimeError("more than one element of the written-to tensor refers to a single memory location"),
    RuntimeError("RESOURCE_EXHAUSTED: Quota exceeded for requests"),
    RuntimeError("this is not a MemoryError"),
    RuntimeError("the replay buffer is out of memory slots"),
    RuntimeError("could not create a primitive descriptor for a convolution forward propagation primitive"),
    ValueError("CUDA out of memory"),
    OSError(errno.ENOSPC, "No space left on device"),
]


def from_a_worker(error):
    try:
        raise error  # CUDA out of memory: the lines of a traceback are not the message
    except Exception:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises(Exception, match="worker") as caught:
        wrapper.reraise()
    return caught.value


def from_the_compiler(error):
    wrapper = RuntimeError("backend='inductor' raised")
    wrapper.inner_exception = error
    return wrapper


wrappers = pytest.mark.parametrize("wrap", [lambda error: error, from_a_worker, from_the_compiler])


@wrappers
def test_what_is_and_is_not_out_of_memory(wrap):
    with pytest.raises(MemoryError) as from_numpy:
        np.empty(1 << 58)
    for errors, answers in (
        ([*CERTAIN, from_numpy.value], [True, True]),
        (map(RuntimeError, POSSIBLE), [False, True]),
        (OTHERS, [False, False]),
    ):
        for error in errors:
            assert [is_out_of_memory(wrap(error), smaller_has_run=ran) for ran in (False, True)] == answers, error
