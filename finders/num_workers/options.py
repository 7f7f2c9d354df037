"""The arguments of a search for the number of workers, and the attribute that they name."""

import attrs

from finders.common.options import Options, checked
from snapshot.interface import plain_loaders_in, whole
from snapshot.live.attribute import Attribute
from snapshot.live.request import Request


@attrs.frozen(kw_only=True)
class WorkerOptions(Options):
    """The arguments of a search, checked."""

    attr_name: str = "num_workers"
    max_workers: int | None = checked(whole, "max_workers", None, 0)


WORKER_DEFAULTS = WorkerOptions()


def workers_attribute(request: Request, options: WorkerOptions) -> Attribute:
    attribute = Attribute(options.attr_name, request.model, request.datamodule)
    if not attribute.exists and not request.has_ready_made_loaders:
        raise attribute.missing("attr_name")
    return attribute


def current_count(request: Request, attribute: Attribute) -> int:
    if request.has_ready_made_loaders:
        return max((loader.num_workers for loader in plain_loaders_in(request.sources["train"])), default=0)
    return max(0, int(attribute.read() or 0))
