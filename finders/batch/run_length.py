"""How many optimizer steps the planned run would take at each batch size."""

import math

import attrs

from finders.lr.verdict import USUAL_HORIZON

# A run with no set end counts as the longer of these.
USUAL_EPOCHS = 10
USUAL_SAMPLES = 32 * USUAL_HORIZON
# Times through the data. Beyond, even a miniature repeats samples, and its loss cannot tell learning from memorising.
MOST_PASSES = 16


@attrs.frozen
class RunLength:
    """What is left of the run, on one rank. A limit that is not set is infinite."""

    samples: float  # in an epoch
    epochs: float = math.inf
    max_steps: float = math.inf
    seconds: float = math.inf
    limit: int | float = 1.0  # `limit_train_batches`
    accumulation: int = 1

    @property
    def has_end(self) -> bool:
        return min(self._by_epochs(1, self.epochs), self.max_steps, self.seconds) < math.inf

    def steps(self, size: int, samples_per_second: float | None = None) -> float:
        """Not rounded, so that two sizes that share the samples out differently see equally many."""
        if not self.has_end:
            by_epochs = self._by_epochs(size, USUAL_EPOCHS)
            return max(by_epochs if by_epochs < math.inf else 0.0, USUAL_SAMPLES / size / self.accumulation)
        by_time = self.seconds * (samples_per_second or math.inf) / size / self.accumulation
        return max(1.0, min(self._by_epochs(size, self.epochs), self.max_steps, by_time))

    def is_fixed(self, size: int, samples_per_second: float | None = None) -> bool:
        """Whether a count ends the run up to this size, so that a larger batch costs time rather than steps."""
        return self.steps(size, samples_per_second) == self.steps(1)

    @property
    def largest_without_repeating(self) -> float:
        """Where the steps are fixed, a larger batch goes through the data more often."""
        size = MOST_PASSES * self.samples / (self.steps(1) * self.accumulation)
        return size if 0 < size < math.inf and self.is_fixed(max(2, int(size))) else math.inf

    def _by_epochs(self, size: int, epochs: float) -> float:
        batches = self.samples / size
        batches = min(batches, self.limit) if isinstance(self.limit, int) else batches * self.limit
        return epochs * max(1.0, batches / self.accumulation)  # an epoch ends on a step, however few its batches
