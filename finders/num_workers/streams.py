"""The iterable data sets of a job, and the counts of workers at which they would repeat their samples."""

import functools
import math

from finders.num_workers.probe import TimingProbe
from finders.num_workers.repeats import Seen, Verdict, look_into, repeat_limit, verdict_on
from finders.num_workers.search import Limit
from finders.trial.session import Session

_SECONDS_TO_LOOK = 2.0  # into a data set, each time


class Streams:
    """Checks whether workers would repeat the samples of iterable data sets. All ranks must make each call."""

    def __init__(self, probe: TimingProbe, session: Session, current: int) -> None:
        self._probe, self._session, self._current = probe, session, current
        self.places: list[tuple[str, int]] = []  # the stage and the number of each one's loader
        self._alone: dict[tuple[str, int], Seen] = {}
        self._limits: dict[int, Limit | None] = {}

    def limit_below(self, count: int, safe: int) -> Limit | None:
        """Return a limit if `count` workers may repeat samples. `safe` is the highest lower count known not to."""
        for place in (place for place in self.places if place not in self._alone):
            self._alone[place] = self._with_one_worker(*place)
        if count > 1 and self.places and count not in self._limits:
            own = [self._limit_of(*place, count, safe) for place in self.places]
            by_rank = self._session.ranks.gather(own)
            found = (each for limits in by_rank for each in limits if each and each.most < count)
            self._limits[count] = min(found, default=None)
        return self._limits.get(count)

    def _with_one_worker(self, stage: str, number: int) -> Seen:
        """Read a stream's first samples with one worker. If the stream ends, note the length of an epoch too."""
        probe, seconds = self._probe, self._seconds_to_look()
        with probe.loaders_at(1, stage) as loaders:
            seen = look_into(loaders[number], seconds, probe.patience, True)
        if stage == "train" and len(loaders) == 1 and seen.has_ended and seen.total:
            probe.epoch_batches = min(probe.epoch_batches, math.ceil(seen.total / (loaders[0].batch_size or 1)))
        return seen

    def _limit_of(self, stage: str, number: int, count: int, safe: int) -> Limit | None:
        alone = self._alone[stage, number]
        seconds = self._seconds_to_look() * (2 if alone.has_ended else 1)
        with self._probe.loaders_at(count, stage) as loaders:
            verdict = verdict_on(alone, functools.partial(look_into, loaders[number], seconds, self._probe.patience))
        name = type(loaders[number].dataset).__name__ + (" in validation" if stage == "val" else "")
        return None if verdict is Verdict.SPLITS else repeat_limit(verdict, name, safe, self._current)

    def _seconds_to_look(self) -> float:
        self._session.check_time()
        return min(_SECONDS_TO_LOOK, self._session.deadline.seconds_left / 10)
