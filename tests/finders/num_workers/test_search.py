"""The pure search, on a made-up loader."""

import math

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finders.num_workers.find import NumWorkersResult, result_of
from finders.num_workers.search import CountSearch, Limit, WorkerTrial


def loader(load, step=1.0, start=0.0, batches=100):
    def time(count):
        pace = max(step, load / count) if count else load + step
        return WorkerTrial(
            count, batches, start * count + batches * pace, pace, 1 - step / pace, start * count, start * count
        )

    return time


def searched(time, most=64):
    asked = []
    search = CountSearch(
        lambda count: asked.append(count) or time(count),
        lambda count: Limit(most, "cpus", "that is all") if count > most else None,
    )
    search.run()
    return search, asked


def result(time, most=64):
    return result_of(searched(time, most)[0], 0, False, True, None)


@given(st.floats(0, 100), st.floats(0, 20), st.integers(1, 2000), st.integers(0, 70))
def test_the_answer_is_near_the_best_and_no_count_passes_the_limit(load, start, batches, most):
    time = loader(load, start=start, batches=batches)
    search, asked = searched(time, most)
    assert max(asked) <= most and len(set(asked)) <= 2 * math.log2(most + 1) + 4
    assert search.answer.epoch_seconds <= 1.15 * min(time(count).epoch_seconds for count in range(most + 1))


@pytest.mark.parametrize(("load", "answer"), [(0.01, 0), (0.5, 1), (2, 2), (3, 3), (5, 5), (11, 11)])
def test_it_is_the_fewest_that_keep_the_step_fed(load, answer):
    found = result(loader(load))
    assert (found.suggestion(), found.limited_by, found.persistent_workers) == (answer, None, False)
    assert found.waiting < 0.02


def test_a_step_that_does_not_wait_starts_no_worker():
    assert searched(loader(0.02))[1] == [0]


def test_the_cost_of_starting_counts_and_persistent_workers_are_advised():
    found = result(loader(4, start=100, batches=20))
    assert (found.suggestion(), found.persistent_workers) == (0, True)
    assert "persistent_workers=True with num_workers=4 would make an epoch about 80% shorter" in found.reason
    assert "starting 1 takes 100 s of each" in found.reason


def test_a_start_that_outlasts_the_run_ends_the_climb_and_is_named_before_a_limit():
    def once(count):
        return attrs.evolve(loader(4, start=600)(count), restart_seconds=0.0)

    assert searched(once)[1] == [0, 1]
    assert result(loader(4, start=600), most=1).limited_by is None


def test_a_limit_is_named_only_where_it_has_decided():
    assert (result(loader(8), most=3).suggestion(), result(loader(8), most=3).limited_by) == (3, "cpus")
    assert "no more than 3: that is all" in result(loader(8), most=3).reason
    assert result(loader(2), most=3).limited_by is None


@pytest.mark.parametrize("slow", range(1, 5))
def test_one_slow_spell_of_the_machine_does_not_end_the_climb(slow):
    calls = []

    def time(count):
        calls.append(count)
        return loader(16, step=16 if len(calls) == slow + 1 else 1)(count) if count > 1 else loader(16)(count)

    assert searched(time)[0].answer.workers == 16


@pytest.mark.parametrize(("load", "answer"), [(0.1, 0), (3, 3)])
def test_one_stall_in_a_short_epoch_is_no_reason_for_more(load, answer):
    stalls = {answer: 50}

    def time(count):
        trial = loader(load, start=0.5, batches=4 if answer == 0 else 40)(count)
        return attrs.evolve(trial, epoch_seconds=trial.epoch_seconds + stalls.pop(count, 0))

    assert searched(time)[0].answer.workers == answer


def test_a_fast_spell_of_the_machine_is_no_reason_for_more():
    def time(count):
        pace = max(1.2, 4.8 / count) if count else 5.8  # a fifth of a step goes to receiving the batch
        pace, step = (0.7 * pace, 0.7) if count > 4 else (pace, 1.0)
        return WorkerTrial(count, 100, 100 * pace + count, pace, 1 - step / pace, count, count)

    assert searched(time)[0].answer.workers == 4


def test_trials_are_compared_on_the_epoch_that_the_last_has_found():
    search, _ = searched(lambda count: loader(2, batches=50 if count else 1000)(count))
    assert [(each.batches, each.epoch_seconds) for each in search.trials] == [(50, 150), (50, 100), (50, 50)]


def test_a_count_that_fails_ends_the_climb():
    found = result(lambda count: loader(8)(count) if count < 3 else WorkerTrial(count, failure="Bus error"))
    assert (found.suggestion(), found.limited_by) == (2, "failure")
    assert "with 4, the loader fails (Bus error)" in found.reason and "failed" in str(found)
    assert NumWorkersResult.from_dict(found.to_dict()) == found
    assert found.plot().axes[0].get_title() == "Suggestion: 2"
