import math
import random

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from finders.learning_rate.sweep import Sweeper, sweep_length
from finders.learning_rate.trials import Plan, TrialLosses
from finders.learning_rate.verdict import Verdict

PLAN = Plan(None, None, 100, "exponential", 4.0, 1000)
VERDICT = Verdict(3e-3, (), (1e-3, 1e-2), True, "")

laws = settings(derandomize=True, deadline=None, max_examples=60, database=None)
bounds = st.none() | st.floats(-12, 4).map(lambda power: 10**power)


def sweep(train, plan, **options):
    return Sweeper(train, plan).run(**options)


def curve(loss_at):
    def train(rates, stop):
        losses = []
        for step, rate in enumerate(rates):
            losses.append(loss_at(step, rate))
            if stop(losses):
                break
        return TrialLosses(tuple(losses))

    return train


def dips(step, rate):
    return 1 / (1 + rate / 1e-3) + 30 * rate


@laws
@given(bounds, bounds, st.integers(1, 120), st.sampled_from(["exponential", "linear"]), st.booleans())
def test_sweep_spans_given_bounds_and_keeps_its_budget(low, high, steps, mode, brief):
    if low and high:
        low, high = sorted((low, high))
    plan = evolve(PLAN, min_lr=low, max_lr=high, num_training=steps, mode=mode)
    found = sweep(curve(lambda step, rate: 1.0), plan, brief=brief, around=VERDICT if brief else None)
    assert len(found.rates) == len(found.losses) == len(found.raw)
    assert 1 <= len(found.rates) <= steps if brief else len(found.rates) == steps
    assert list(found.rates) == sorted(found.rates)
    assert low is None or found.rates[0] == low
    assert high is None or (found.rates[-1] == high if steps > 1 else found.rates[0] <= high)


@laws
@given(st.floats(-1e3, 1e3), st.integers(0, 99))
def test_a_constant_shifts_the_curve_and_nothing_else(shift, seed):
    source = random.Random(seed)
    noise = [source.gauss(0, 0.05) for _ in range(100)]
    plain = sweep(curve(lambda step, rate: dips(step, rate) + noise[step]), PLAN, brief=False)
    moved = sweep(curve(lambda step, rate: dips(step, rate) + noise[step] + shift), PLAN, brief=False)
    assert moved.rates == plain.rates
    assert [loss - shift for loss in moved.losses] == pytest.approx(plain.losses, abs=1e-9)


def test_threshold_scales_the_stop_and_none_turns_it_off():
    plans = (evolve(PLAN, early_stop_threshold=threshold) for threshold in (2.0, 4.0, 40.0, None))
    lengths = [len(sweep(curve(dips), plan, brief=False).rates) for plan in plans]
    assert lengths == sorted(set(lengths))
    assert lengths[-1] == 100


@pytest.mark.parametrize("seed", range(20))
def test_heavy_noise_is_not_divergence(seed):
    source = random.Random(seed)
    assert len(sweep(curve(lambda step, rate: source.expovariate(1)), PLAN, brief=False).rates) == 100


def test_bad_steps_do_not_spoil_the_curve():
    found = sweep(curve(lambda step, rate: {3: math.nan, 7: math.inf}.get(step, 1.0)), PLAN, brief=False)
    assert found.losses == found.raw == (*[1.0] * 6, math.inf, *[1.0] * 92)


def test_sweep_ends_once_the_loss_stays_infinite():
    assert len(sweep(curve(lambda step, rate: 1.0 if step < 10 else math.inf), PLAN, brief=False).rates) == 13


def test_brief_sweep_surrounds_the_verdict():
    found = sweep(curve(dips), PLAN, brief=True, around=VERDICT)
    assert len(found.rates) <= 25
    assert found.rates[0] < VERDICT.usable[0] < VERDICT.usable[1] < found.rates[-1]


def test_a_brief_sweep_is_in_proportion_to_the_run():
    assert sweep_length(PLAN, False) == sweep_length(evolve(PLAN, planned_steps=10), False) == 100
    assert [sweep_length(evolve(PLAN, planned_steps=steps), True) for steps in (10, 160, 10_000)] == [6, 10, 20]
