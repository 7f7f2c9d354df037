"""Tell a run that has diverged from one whose loss is only noisy."""

import math
import statistics
from typing import NamedTuple

WINDOW = 100  # losses that show what is usual
LASTING = 5  # losses in a row: noise seldom stays high for so long, and damaged weights do
OUTLANDISH = 20  # times the scale of the loss: one such batch does harm by itself
RUNAWAY = 1000  # times the first losses: for a rise too slow to stand out from the window
WARY = 10  # times the first loss: a smaller blow-up than the last can still kill every ReLU
UNLEARNT = 0.25  # the share of all progress that a lasting rise must have undone

NOT_FINITE, SUDDEN, SUSTAINED = "is not finite", "has spiked", "has stayed far above its usual range"


class Peaks(NamedTuple):
    """The latest of a series of sizes, and the largest of those before them."""

    earlier: float = 0.0
    latest: tuple[float, ...] = ()

    def after(self, size: float) -> "Peaks":
        if not math.isfinite(size):
            return self
        if not self.earlier:
            return Peaks(size)
        if len(self.latest) < 3 * LASTING:
            return Peaks(self.earlier, (*self.latest, size))
        return Peaks(max(self.earlier, self.latest[0]), (*self.latest[1:], size))

    def is_rising_by(self, factor: float) -> bool:
        before, last = self.latest[:-LASTING], self.latest[-LASTING:]
        return bool(before) and max(last) > factor * max(before)

    def is_passed_by(self, size: float, factor: float) -> bool:
        return size > factor * self.earlier > 0


class History(NamedTuple):
    """The first and the recent losses of a run, against which a new one is judged."""

    first: tuple[float, ...] = ()
    recent: tuple[float, ...] = ()

    def after(self, loss: float) -> "History":
        first = self.first if len(self.first) >= LASTING else (*self.first, loss)
        return History(first, self.recent[-WINDOW:] + (loss,))  # noqa: RUF005 - unpacking copies it twice, at every batch

    @property
    def level(self) -> float:
        """The top of the latest losses."""
        return max(self.recent[-2 * LASTING :], default=math.inf)

    def fault(self, loss: float, *, is_wary: bool = False) -> str | None:
        """How the next loss stands out, if it does. After a rewind or a leap of the weights, less is enough."""
        if not self.recent or loss <= max(self.recent[:LASTING]):  # as nearly always, and then this must be quick
            return None
        if is_wary and loss > WARY * max(abs(self.first[0]), abs(self.recent[0])):
            return SUDDEN
        start = max(map(abs, self.first))
        if loss > RUNAWAY * max(start, 1.0):
            return SUDDEN
        if len(self.recent) < LASTING:
            return None
        high, low = max(self.recent), min(self.recent)
        if loss > high + OUTLANDISH * max(start, abs(high), high - low) > 0:
            return SUDDEN
        usual, last = self.recent[: -2 * LASTING], (*self.recent[1 - LASTING :], loss)
        return SUSTAINED if len(usual) >= 2 * LASTING and self._is_far_above(min(last), usual) else None

    def _is_far_above(self, loss: float, usual: tuple[float, ...]) -> bool:
        if loss <= 2 * max(usual) - min(usual):
            return False
        middle = statistics.median(usual)
        return loss > middle + UNLEARNT * max(max(self.first) - middle, abs(middle))
