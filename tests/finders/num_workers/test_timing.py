"""The start of an epoch tells its length, on a simulated pipeline."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finders.num_workers.search import Mark, Timing, ends_a_round, is_enough, whole_epoch


def pipeline(count, load, step, start):
    """A mark after each batch. Each worker has two tasks, and gets another as one of its batches is taken."""
    free, taken, now, waited = [start] * count, [], 0.0, 0.0
    for batch in itertools.count():
        asked = taken[batch - 2 * count] if batch >= 2 * count else 0.0
        ready = free[batch % count] = max(free[batch % count], asked) + load
        taken.append(max(now, ready))
        now, waited = taken[-1] + step, waited + taken[-1] - now
        yield Mark(batch + 1, now, waited)


def timed(count, *times, is_persistent=False):
    marks = []
    for mark in pipeline(count, *times):
        if len(marks) < 2 and ends_a_round(mark.batches, count, 0):
            marks.append(mark)
        if ends_a_round(mark.batches, count) and is_enough(mark.batches, mark.seconds - marks[-1].seconds):
            return Timing(count, [*marks, mark], 0.0, is_persistent)


@given(st.integers(1, 16), st.floats(0.001, 2), st.floats(0.005, 0.5), st.floats(0, 5))
def test_batches_that_are_loaded_ahead_hide_no_wait(count, load, step, start):
    real = next(itertools.islice(pipeline(count, load, step, start), 1999, None))
    trial = whole_epoch(timed(count, load, step, start), 2000, 10, load)
    assert trial.epoch_seconds == pytest.approx(real.seconds, rel=0.01)
    assert trial.waiting == pytest.approx(max(0, 1 - count * step / load), abs=0.01)
    assert (trial.start_seconds, trial.restart_seconds) == pytest.approx((start, 0.9 * start), abs=1e-6)


def test_persistent_workers_share_their_start_among_the_epochs():
    restarted, kept = (whole_epoch(timed(2, 0.1, 0.1, 5, is_persistent=each), 100, 5, 0.1) for each in (False, True))
    assert (restarted.epoch_seconds - kept.epoch_seconds, kept.restart_seconds) == pytest.approx((4, 0))


def test_an_epoch_with_no_end_gets_a_length():
    assert whole_epoch(timed(1, 0.1, 0.1, 0), math.inf, 1, math.inf).batches == 1000
