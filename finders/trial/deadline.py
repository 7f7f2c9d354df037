"""The time limit of a search."""

import math
import time

import attrs

from finders.trial.lockstep import Lockstep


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

    def has_passed(self, ranks: Lockstep) -> bool:
        """On any rank. All must ask."""
        return self.at != math.inf and ranks.mean(float(not self.seconds_left)) > 0
