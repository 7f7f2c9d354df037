"""Estimate the time of a whole epoch from its timed start."""

import math
from typing import NamedTuple

import attrs

from finders.num_workers.search import WorkerTrial

# Workers deliver in rounds of one batch each, so batches are timed over whole rounds. The first is left out.
_FEWEST_ROUNDS = 3
_FEWEST_BATCHES, _FEWEST_SECONDS = 24, 0.4
_ENOUGH_SECONDS = 5.0  # for slow steps, in place of that many batches
_USUAL_BATCHES = 1000  # in an epoch that shows no end


class Mark(NamedTuple):
    """The batches done, the seconds passed and the seconds waited for data, since the epoch began."""

    batches: int
    seconds: float
    waited: float


@attrs.frozen
class Timing:
    count: int
    marks: list[Mark]  # after the first batch, the first round and the last batch
    stopping: float  # the seconds that the workers took to end
    is_persistent: bool


def ends_a_round(batches: int, count: int, fewest: int = _FEWEST_ROUNDS) -> bool:
    rounds, rest = divmod(batches - 1, max(1, count))
    return not rest and rounds >= fewest


def is_enough(batches: int, seconds: float) -> bool:
    return seconds >= (_FEWEST_SECONDS if batches > _FEWEST_BATCHES else _ENOUGH_SECONDS)


def whole_epoch(timing: Timing, epoch_batches: float, epochs: float, load_seconds: float) -> WorkerTrial:
    """Extend a timing to a whole epoch. A loader serves `epochs`; a batch takes `load_seconds` without workers."""
    count, first, last = timing.count, timing.marks[0], timing.marks[-1]
    start = max((each for each in timing.marks if 2 * each.batches <= last.batches), default=Mark(0, 0.0, 0.0))
    per_batch = (last.seconds - start.seconds) / (last.batches - start.batches)
    waiting = (last.waited - start.waited) / (last.seconds - start.seconds)
    batches = _USUAL_BATCHES if epoch_batches == math.inf else int(epoch_batches)
    epoch = last.seconds + (batches - last.batches) * per_batch
    if not count:
        return WorkerTrial(count, batches, epoch, per_batch, waiting, 0.0, 0.0)
    # Workers that are running need as long for an epoch's first batch, and to finish one before they stop.
    load = min(first.waited, count * per_batch, load_seconds)
    stopping = timing.stopping if last.batches == epoch_batches else max(0.0, timing.stopping - load)
    start_up = first.waited - load + stopping
    needless = start_up * (1 - 1 / epochs)
    saved = needless if timing.is_persistent else 0.0
    return WorkerTrial(count, batches, epoch + stopping - saved, per_batch, waiting, start_up - saved, needless - saved)
