"""Numbers that `setup` has worked out from a setting, before a callback's search could change that."""

import tempfile
from collections.abc import Callable
from typing import Any

from snapshot.interface import Savepoint, do_nothing, listing, module_for, warn
from snapshot.live import aside
from snapshot.live.in_trial import searching
from snapshot.live.loggers import silence_loggers
from snapshot.live.request import Request

Numbers = dict[tuple[int, str], float]  # by the number of the owner and the name of the attribute


def follow_setup(request: Request, names: list[str], write: Callable[[], object]) -> list[str]:
    """As a fit starts, give those numbers the values that `setup` gives after `write`. Return their paths."""
    moment = request.moment
    if moment.method != "fit" or moment.is_ahead("setup") or not moment.is_ahead("on_fit_start"):
        return []
    is_overridden = module_for(request.trainer, "utilities.model_helpers").is_overridden
    owners = [each for each in (request.datamodule, request.model) if is_overridden("setup", each)]
    if not owners:
        return []
    try:
        with searching("setup"):
            changed = _changed_by(request, owners, write, [name.rpartition(".")[2] for name in names])
    except Exception as error:
        warn(
            f"`setup` failed when it was run again with the tuned `{listing(names)}` ({type(error).__name__}: "
            f"{error}). If it works out anything from that, the run keeps the old result. Tune before the fit, with "
            "`tune()`."
        )
        return []
    for (number, attribute), value in changed.items():
        setattr(owners[number], attribute, value)
    return [f"{type(owners[number]).__name__}.{attribute}" for number, attribute in changed]


def _changed_by(request: Request, owners: list[Any], write: Callable[[], object], settings: list[str]) -> Numbers:
    live = _numbers(owners)
    with Savepoint(request.job, lambda size: None) as before:
        new = _after_setup(request, owners, before, write)
        others = {key: value for key, value in new.items() if key[1] not in settings}
        changed = {key: value for key, value in others.items() if live.get(key, value) != value}
        # A count of calls or a random number differs without the setting too.
        old = _after_setup(request, owners, before, do_nothing) if changed else {}
    return {key: value for key, value in changed.items() if old.get(key) == live[key]}


def _after_setup(request: Request, owners: list[Any], before: Savepoint, write: Callable[[], object]) -> Numbers:
    trainer = request.trainer
    try:
        with tempfile.TemporaryDirectory(prefix="snaptune-") as folder:
            write()
            aside.set_aside(trainer, request.model, "fit")
            aside.attach(trainer, request.model, request.datamodule, request.sources)
            silence_loggers(request.job, folder)
            for owner in owners:
                owner.setup(stage=trainer.state.fn)
            aside.let_go(trainer)
        return _numbers(owners)
    finally:
        before.rewind()


def _numbers(owners: list[Any]) -> Numbers:
    return {
        (number, name): value
        for number, owner in enumerate(owners)
        for name, value in vars(owner).items()
        if isinstance(value, int | float)
    }
