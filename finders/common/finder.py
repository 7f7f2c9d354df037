"""What a finder is to the code that runs it. `finders/table.py` has one row of this kind for each."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeVar

import attrs

from finders.common.options import Options, OwnOptions, checked, positive
from finders.common.report import Report
from finders.common.request import Request
from snapshot import UsageError
from snapshot.adapter import LightningDataModule, LightningModule

OwnResult = TypeVar("OwnResult", bound=Report)


def _name(value: object) -> Any:
    if value is not None and not (isinstance(value, str) and value):
        raise UsageError(f"monitor={value!r} cannot be used. Give the name of a value that the model logs.")
    return value


def _direction(value: object) -> Any:
    if value is not None and not isinstance(value, bool):
        raise UsageError(f"maximize={value!r} cannot be used. Give True, False or None.")
    return value


@attrs.frozen
class Aims:
    """What a search by shortened runs may cost, in runs, and what judges it. None leaves each to the run."""

    budget: float | None = checked(positive, "budget", None)
    monitor: str | None = attrs.field(default=None, converter=_name)
    maximize: bool | None = attrs.field(default=None, converter=_direction)


@attrs.frozen
class Call:
    """What a finder may know of the call that it is a part of."""

    applies: bool = False  # so an answer that would have nowhere to go is refused before any step
    options: Mapping[str, Options] = attrs.Factory(dict)  # of all its finders, by name
    results: Mapping[str, Report] = attrs.Factory(dict)  # of those that have run
    applying: Collection[str] = ()  # the names of the finders whose answers are to be applied
    aims: Aims = Aims()


@attrs.frozen
class Applied:
    request: Request  # for the finders that follow
    places: list[str]  # that now have the answer
    advice: str = ""
    warning: str = ""


@attrs.frozen(kw_only=True)
class Finder(Generic[OwnOptions, OwnResult]):
    name: str  # its key among results. `tune` takes its options as `<name>_kwargs`
    title: str  # what it finds
    lightning_title: str  # in the warning for `fast_dev_run`, which Lightning's users filter by
    options: type[OwnOptions]
    find: Callable[[Request, OwnOptions, Call], OwnResult]
    from_dict: Callable[[dict[str, Any]], OwnResult]
    # The settings that the values of an answer go to, by the names in `Report._answer`.
    targets: Callable[[Request, OwnOptions], dict[str, str]]
    # Set the attributes of a model and a datamodule, and nothing else. Return the places.
    write: Callable[[OwnOptions, OwnResult, LightningModule, LightningDataModule | None], list[str]]
    # Write, and have a run that is under way follow.
    apply: Callable[[Request, OwnOptions, OwnResult], Applied]
    # Apply again after a checkpoint has been loaded, where writing is not enough.
    recall: Callable[[Request, OwnOptions, OwnResult], object] | None = None
    # Called before the other finders that run first, if the answer is to be applied.
    prepare: Callable[[Request, OwnOptions], None] | None = None
    flag: str | None = None  # the argument of `facades.Trainer` that asks for it
    from_flag: Callable[[str], dict[str, str]] = lambda text: {}
    by_default: dict[str, str] | None = None  # its arguments in a bare `tune`, if it runs there
    needs_training: bool = False  # it has no answer for validate, test and predict
    takes_update_attr: bool = False
    is_in_checkpoints: bool = False  # loading one overwrites the answer
