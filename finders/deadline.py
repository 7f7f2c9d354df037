"""The time limit of a search."""

import datetime
import math
import numbers
import re
import time
from contextlib import suppress

import attrs

from finders.trial.lockstep import Lockstep
from snapshot import UsageError

TimeLimit = float | str | datetime.timedelta | dict[str, int] | None


class OutOfTime(Exception):
    """Ends a search between two steps, on all ranks at once."""


@attrs.frozen
class Deadline:
    at: float = math.inf  # on the monotonic clock, which spawned ranks share

    @classmethod
    def after(cls, seconds: float | None) -> "Deadline":
        return cls() if seconds is None else cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def share(self, share: float) -> "Deadline":
        """An earlier one, which leaves the rest of the time for what follows."""
        return Deadline.after(share * self.seconds_left)

    def has_passed(self, ranks: Lockstep) -> bool:
        """On any rank. All must ask."""
        return self.at != math.inf and ranks.mean(float(not self.seconds_left)) > 0


def in_seconds(value: object) -> float | None:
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
            f"time_limit={value!r} cannot be used. Give a time above zero: seconds, 'DD:HH:MM:SS', a timedelta, or a "
            "dict of a timedelta's arguments."
        )
    return float(length)
