"""The arguments of a search as a record, and the checks that its fields go through."""

import datetime
import math
import numbers
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import attrs

from finders.common.records import Stored
from snapshot import UsageError
from snapshot.interface import Url, did_you_mean

TimeLimit = float | str | datetime.timedelta | dict[str, int] | None
OwnOptions = TypeVar("OwnOptions", bound="Options")


def checked(check: Callable[..., Any], name: str, default: Any, *rules: Any) -> Any:
    """A field of a record of arguments, which goes through `check(name, value, *rules)`. It may stay at None."""

    def convert(value: object) -> Any:
        return None if value is None and default is None else check(name, value, *rules)

    return attrs.field(default=default, converter=convert)


def positive(name: str, value: object) -> float | None:
    """Check that a value is a number above zero, or None."""
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name}={value!r} cannot be used. Give a number above 0, or None.")
    return float(value)


def in_seconds(value: object, name: str = "time_limit") -> float | None:
    """Seconds, or what `Trainer(max_time=)` takes. The days may be left out of "DD:HH:MM:SS"."""
    length = value
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, str) and (found := re.fullmatch(r"(?:(\d+):)?(\d+):(\d\d):(\d\d)", value.strip())):
            length = dict(zip(("days", "hours", "minutes", "seconds"), map(int, found.groups("0")), strict=True))
        elif isinstance(value, str):
            length = float(value)
        length = datetime.timedelta(**length) if hasattr(length, "keys") else length  # type: ignore[arg-type]
    length = length.total_seconds() if isinstance(length, datetime.timedelta) else length
    if value is None:
        return None
    if not isinstance(length, numbers.Real) or isinstance(length, bool) or not float(length) > 0:
        raise UsageError(
            f"{name}={value!r} cannot be used. Give a time above zero: seconds, 'DD:HH:MM:SS', a timedelta, or a "
            "dict of a timedelta's arguments."
        )
    return float(length)


@attrs.frozen(kw_only=True)
class Options(Stored):
    """What every search takes. A finder's own record adds the rest, and is the one place for its defaults."""

    time_limit: float | None = attrs.field(default=None, converter=in_seconds)
    ckpt_path: Url | None = None
    snapshot_url: Url | None = None

    @property
    def has_a_budget(self) -> bool:
        """Whether the search is one by shortened runs, which takes `budget=` and the run's own monitor."""
        return False

    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in attrs.fields(type(self)))
        return {field.name: value for field, value in values if value != field.default}

    @classmethod
    def among(cls, variables: Mapping[str, object]) -> dict[str, Any]:
        """The options in the `locals()` of a public function, whose parameters are named as the fields are."""
        return {name: variables[name] for name in attrs.fields_dict(cls) if name in variables}

    @classmethod
    def of(cls: type[OwnOptions], arguments: object, where: str) -> OwnOptions:
        """Make the options from a dict of the user's, which errors call `where`."""
        if not isinstance(arguments, Mapping):
            raise UsageError(f"{where}={arguments!r} cannot be used. Give a dict of the finder's arguments.")
        known = attrs.fields_dict(cls)
        for name in arguments:
            if name not in known:
                raise UsageError(f"{where} has the unknown argument `{name}`. {did_you_mean(str(name), known)}")
        return cls(**arguments)
