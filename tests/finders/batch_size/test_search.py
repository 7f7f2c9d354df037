"""The pure search, on made-up memory."""

import bisect
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finders.batch_size.search import MODES, Cap, SizeSearch, SizeTrial, first_size

MB = 1 << 20
BASE, BUDGET = 400 * MB, 1400 * MB
SHAPES = {
    "linear": lambda size: size * MB,
    "steep": lambda size: size * 70 * MB,
    "quadratic": lambda size: size * size * MB // 200,
    "steeply quadratic": lambda size: size * size * 2 * MB,
    "fixed cost": lambda size: 600 * MB + size * MB // 2,
    "under the optimizer's peak": lambda size: max(300 * MB, 100 * MB + size * MB),
}


def machine(shape, fails_above=math.inf, is_measured=True, speed=float):
    def try_size(size):
        peak = BASE + shape(size)
        if size > fails_above or (not is_measured and peak > BUDGET):
            return SizeTrial(size, False, failure="out of memory")
        return SizeTrial(size, peak <= BUDGET, *((peak, BASE, BUDGET) if is_measured else (None,) * 3), speed(size))

    return try_size


def search_on(try_size, init_val=2, most=8192, margin=0.0, divides=None):
    return SizeSearch(try_size, init_val, Cap(most, "max_val", ""), first_size(init_val), margin, divides)


def limit_of(shape):
    return bisect.bisect_right(range(1, 9000), BUDGET - BASE, key=shape)


@settings(max_examples=300)
@given(
    st.sampled_from(list(MODES)),
    st.sampled_from(list(SHAPES)),
    st.integers(0, 3000),
    st.booleans(),
    st.tuples(st.integers(1, 2000), st.integers(1, 5000), st.sampled_from([0, 0.05, 0.5])),
)
def test_no_search_returns_a_size_that_fails(mode, shape, fails_above, is_measured, bounds):
    search = search_on(machine(SHAPES[shape], fails_above, is_measured), *bounds)
    size, most = search.answer(mode).size, min(limit_of(SHAPES[shape]), fails_above, search.cap.size)
    assert size <= max([0, *(trial.size for trial in search.trials.values() if trial.fits)]) <= most
    assert len(search.trials.values()) <= 30
    if mode == "binsearch":
        # With a wide margin, the limit is predicted from far below it, and a bend there makes that more careful.
        slack = search.margin if search.margin > 0.1 else search.margin / 2
        assert size >= int(most * (1 - search.margin) * (1 - slack)) - 1
    elif mode == "power":
        assert size == max([0, *(each for each in search.sizes() if each <= most)])


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_measured_memory_leads_to_the_limit_without_passing_it(shape):
    search = search_on(machine(shape), margin=0.05)
    size = search.answer("binsearch").size
    assert 0.92 * limit_of(shape) - 1 <= size <= 0.96 * limit_of(shape)
    assert all(trial.fits for trial in search.trials.values())
    assert sum(trial.size > size / 2 for trial in search.trials.values()) <= 3


def test_a_limit_that_cannot_be_measured_is_found_exactly():
    assert search_on(machine(lambda size: 0, 777), margin=0.05).answer("binsearch").size == int(777 * 0.95)


def test_throughput_stops_where_the_speed_levels_off():
    search = search_on(machine(SHAPES["linear"], speed=lambda size: 100 * size / (size + 1)))
    assert search.answer("throughput").size == 16
    assert max(trial.size for trial in search.trials.values()) <= 128


def test_throughput_repeats_on_a_machine_with_slow_spells():
    def answer(seed):
        source, pace = random.Random(seed), [1.0]

        def speed(size):
            pace[0] = source.choice([1.0, 0.8]) if source.random() < 0.1 else pace[0]
            return 100 * min(1, size / 256) * pace[0] * source.uniform(0.9, 1.0)

        return search_on(machine(lambda size: 0, speed=speed)).answer("throughput").size

    assert {answer(seed) for seed in range(30)} == {256}


@pytest.mark.parametrize("mode", MODES)
def test_the_answer_divides_an_effective_batch_size(mode):
    assert search_on(machine(lambda size: 0, 45), 2, 360, 0.05, divides=360).answer(mode).size in (40, 45)
