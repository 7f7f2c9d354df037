"""What a finder is to the code that runs it. `finders/table.py` has one row of this kind for each."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import attrs

from finders.common.options import Options, OwnOptions, checked, positive
from finders.common.report import Report
from snapshot import UsageError
from snapshot.interface import LightningDataModule, LightningModule
from snapshot.live.attribute import Attribute
from snapshot.live.request import Request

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

    applies: bool = False  # whether the answer will be applied. One with nowhere to go is refused before any step
    asked: Sequence[Options] = ()  # the options of all its finders
    to_apply: Sequence[Options] = ()  # of those whose answers are to be applied
    aims: Aims = Aims()

    def options_of(self, kind: type[OwnOptions]) -> OwnOptions | None:
        """The options of another finder of this call, or None if that one is no part of it."""
        return next((each for each in self.asked if isinstance(each, kind)), None)

    def will_apply(self, kind: type[Options]) -> bool:
        return any(isinstance(each, kind) for each in self.to_apply)


@attrs.frozen
class Applied:
    request: Request  # for the finders that follow
    places: list[str]  # that now have the answer
    advice: str = ""
    warning: str = ""


class Applier(Generic[OwnOptions, OwnResult]):
    """Where a finder's answer goes. If setting an attribute is enough, only `targets` and `write` are needed."""

    is_in_checkpoints = False  # loading one would overwrite the answer

    def targets(self, request: Request, options: OwnOptions) -> dict[str, str]:
        """For each name in `Report._answer`, the path of the attribute that its value goes to."""
        raise NotImplementedError

    def write(
        self, options: OwnOptions, result: OwnResult, model: LightningModule, datamodule: LightningDataModule | None
    ) -> list[str]:
        """Set those attributes, and nothing else. Return the places."""
        raise NotImplementedError

    def apply(self, request: Request, options: OwnOptions, result: OwnResult) -> Applied:
        """Write, and have a run that is under way follow. A setting of the Trainer is set here, and in `recall`."""
        for name in self.targets(request, options).values():
            attribute = Attribute(name, request.model, request.datamodule)
            if not attribute.exists:
                raise attribute.unknown()
        return Applied(request, self.write(options, result, request.model, request.datamodule))

    def recall(self, request: Request, options: OwnOptions, result: OwnResult) -> object:
        """Apply again, after a checkpoint has been loaded."""
        return self.write(options, result, request.model, request.datamodule)

    def prepare(self, request: Request, options: OwnOptions) -> None:
        """Called before the finders that run first, if the answer is to be applied."""


@attrs.frozen
class Finder(Generic[OwnOptions, OwnResult]):
    name: str  # its key among results. `tune` takes its options as `<name>_kwargs`
    title: str  # what it finds
    options: type[OwnOptions]
    find: Callable[[Request, OwnOptions, Call], OwnResult]
    from_dict: Callable[[dict[str, Any]], OwnResult]  # the inverse of the result's `to_dict`
    applier: Applier[OwnOptions, OwnResult]
    needs_training: bool = True  # it has no answer for validate, test and predict
    returns_number: bool = False  # `tune` gives its bare suggestion, as Lightning 1.x does for a batch size
