import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finders.learning_rate.sweep import RULES

RATES = [10 ** (i / 10 - 6) for i in range(61)]
# Falls fastest at 1e-3, and turns up near 1e-1.
LOSSES = [1 / (1 + rate / 1e-3) + rate**2 * 5 for rate in RATES]

laws = settings(derandomize=True, deadline=None, max_examples=40, database=None)
every_rule = pytest.mark.parametrize("name", RULES)


def test_steepest_finds_the_inflection():
    assert RULES["steepest"](RATES, LOSSES) == pytest.approx(1e-3)


def test_minimum_is_a_tenth_of_the_lowest_point():
    assert RULES["minimum"](RATES, LOSSES) == RATES[LOSSES.index(min(LOSSES))] / 10


@every_rule
def test_rate_lies_on_the_descent(name):
    assert 1e-5 <= RULES[name](RATES, LOSSES) < 0.05


@every_rule
def test_recovery_from_a_spike_is_not_a_descent(name):
    assert RULES[name](RATES, [*LOSSES[:-3], 1e6, 50.0, 2.0]) == RULES[name](RATES, LOSSES)


@every_rule
def test_points_that_are_not_finite_are_skipped(name):
    assert RULES[name](RATES, [*LOSSES[:-3], math.nan, -math.inf, math.inf]) == RULES[name](RATES, LOSSES)


@every_rule
@pytest.mark.parametrize("losses", [[], [2.0, 1.0], [2.0, 1.0, math.inf], [1.0] * 9, [1.0, 2.0, 3.0]])
def test_no_rate_without_a_descent(name, losses):
    assert RULES[name](RATES[: len(losses)], losses) is None


@every_rule
@laws
@given(st.lists(st.integers(-50, 50), max_size=40), st.integers(-1000, 1000), st.sampled_from([2.0**-20, 1.0, 1024.0]))
def test_rate_is_in_range_and_ignores_shift_and_scale(name, losses, shift, scale):
    rates = RATES[: len(losses)]
    rate = RULES[name](rates, losses)
    assert rate is None or rates[0] <= rate <= rates[-1]
    assert RULES[name](rates, [(loss + shift) * scale for loss in losses]) == rate
