"""Numbers that `setup` has worked out from a setting, before a callback's search could change that."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from finders.common.request import Request
from finders.trial import loops
from finders.trial.in_trial import searching
from snapshot.adapter import names_in
from snapshot.interface import Savepoint

_THROUGH_THE_LOADER = {"train_dataloader", "estimated_stepping_batches"}


def follow_setup(request: Request, finder: str, name: str, write: Callable[[], object]) -> list[str]:
    """As a fit starts, give those numbers the values that `setup` gives after `write`. Return their paths."""
    moment, hints = request.moment, {name.rpartition(".")[2], *_THROUGH_THE_LOADER}
    if moment.method != "fit" or moment.is_ahead("setup") or not moment.is_ahead("on_fit_start"):
        return []
    # `setup` may load a whole data set, so it is run again only where it has to do with the setting.
    owners = [each for each in (request.datamodule, request.model) if each and hints & names_in(each.setup)]
    if not owners:
        return []
    live, old, new = _numbers(owners), {}, {}
    # An error is passed over: `setup` need not be fit to run twice.
    with Savepoint(request.job, lambda size: None) as before, searching(finder), suppress(Exception):
        old = _after_setup(request, owners, before, lambda: None)
        new = _after_setup(request, owners, before, write)
    changed = [key for key in new if key in live and live[key] == old.get(key) != new[key] and key[1] not in hints]
    for number, attribute in changed:
        setattr(owners[number], attribute, new[number, attribute])
    return [f"{type(owners[number]).__name__}.{attribute}" for number, attribute in changed]


def _after_setup(
    request: Request, owners: list[Any], before: Savepoint, write: Callable[[], object]
) -> dict[tuple[int, str], float]:
    try:
        write()
        loops.set_aside(request.trainer, request.model, "fit")
        loops.attach(request.trainer, request.model, request.datamodule, request.sources)
        for owner in owners:
            owner.setup(stage=request.trainer.state.fn)
        loops.let_go(request.trainer)
        return _numbers(owners)
    finally:
        before.restore()


def _numbers(owners: list[Any]) -> dict[tuple[int, str], float]:
    return {
        (number, name): value
        for number, owner in enumerate(owners)
        for name, value in vars(owner).items()
        if isinstance(value, int | float)
    }
