"""A failed assert in a kernel, after which CUDA refuses every call until the process ends."""

from finders.common.errors import SearchError


def is_device_assert(error: BaseException | None) -> bool:
    """Also if it is what led to this error: the clean-up after one fails too."""
    while error is not None and "device-side assert" not in str(error):
        error = error.__context__
    return error is not None


def device_assert_error(rate: float) -> SearchError:
    """`rate` is the highest of the trial, or 0 if its weights did not move."""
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
