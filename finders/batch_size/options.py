"""The arguments of a batch-size search, and the checks that come before any step."""

import numbers
from typing import Any

import attrs

from finders.batch_size.modes import MODES
from finders.common.options import Options, checked
from finders.trial.memory import parse_limit
from snapshot import UsageError
from snapshot.interface import batch_size_of, data_ranks, one_of, whole
from snapshot.live.attribute import Attribute
from snapshot.live.request import Request, check_moment
from snapshot.live.resizing import resized_sources
from snapshot.recovery.out_of_memory import check_can_run_out_of_memory


def _margin(value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise UsageError(f"margin={value!r} cannot be used. `margin` should be between 0 and 1, such as 0.05.")
    return float(value)


@attrs.frozen(kw_only=True)
class SizeOptions(Options):
    """The arguments of a search, checked."""

    mode: str = checked(one_of, "mode", "power", MODES)
    steps_per_trial: int = checked(whole, "steps_per_trial", 3, 1)
    init_val: int = checked(whole, "init_val", 2, 1)
    max_trials: int = checked(whole, "max_trials", 25, 0)
    batch_arg_name: str = "batch_size"
    margin: float = attrs.field(default=0.05, converter=_margin)
    max_val: int = checked(whole, "max_val", 8192, 1)
    memory_limit: int | float | None = attrs.field(default=None, converter=parse_limit)
    effective_batch_size: int | None = checked(whole, "effective_batch_size", None, 1)
    val_batch_arg_name: str | None = None

    @property
    def has_a_budget(self) -> bool:
        """Whether shortened runs compare sizes. With an effective batch size, all sizes take the same steps."""
        return self.mode == "efficient" and self.effective_batch_size is None


SIZE_DEFAULTS = SizeOptions()


def size_attributes(request: Request, options: SizeOptions) -> tuple[Attribute, Attribute | None]:
    owners = request.model, request.datamodule
    size = Attribute(options.batch_arg_name, *owners)
    if not size.exists and not request.has_ready_made_loaders:
        raise size.missing("batch_arg_name")
    if options.val_batch_arg_name is None:
        return size, None
    val_size = Attribute(options.val_batch_arg_name, *owners)
    if not val_size.exists:
        raise val_size.missing("val_batch_arg_name")
    return size, val_size


def current_size(request: Request, attribute: Attribute) -> Any:
    return batch_size_of(request.sources[request.stage]) if request.has_ready_made_loaders else attribute.read()


def check_size_request(request: Request, options: SizeOptions) -> None:
    trainer, target = request.trainer, options.effective_batch_size
    check_can_run_out_of_memory(trainer)
    check_moment(request, "scale_batch_size")
    size_attributes(request, options)
    resized_sources(request.sources, 1)
    for name in ("effective_batch_size", "val_batch_arg_name"):
        if getattr(options, name) is not None and request.method != "fit":
            raise UsageError(f"{name}={getattr(options, name)!r} is for method='fit', not {request.method!r}. Drop it.")
    if options.val_batch_arg_name == options.batch_arg_name:
        raise UsageError(f"val_batch_arg_name={options.batch_arg_name!r} is the size for training too. Drop it.")
    if target is not None and target % data_ranks(trainer):
        raise UsageError(
            f"effective_batch_size={target} cannot be split over {data_ranks(trainer)} ranks. Use a multiple."
        )
    if target is not None and not request.model.automatic_optimization:
        raise UsageError(
            f"effective_batch_size={target} needs the Trainer to accumulate, which it does not under manual "
            "optimization. Leave it out, and accumulate in `training_step`."
        )
