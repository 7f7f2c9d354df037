"""The efficient mode's pure search, on a made-up job whose critical size is known."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finders.batch.miniatures import PlannedRun
from finders.batch.modes import MODES, Cap, Goal
from finders.batch.quality import QualitySearch
from finders.batch.run_length import RunLength
from finders.batch.search import Prober, SizeTrial
from finders.lr.evidence import Plan, Run


def loss_after(progress):
    return 1 / math.sqrt(1 + progress / 5)


def job(noise_scale, length, *, fits=math.inf, cap=8192, report=lambda loss, size: loss):
    """A step is worth `size / (size + noise_scale)` of a perfect one, at the right rate (McCandlish et al., 2018)."""
    trained = []

    def train(size, rates, stop):
        progress, losses = 0.0, []
        for rate in rates:
            losses.append(report(loss_after(progress), size))
            share = rate / (1e-3 * math.sqrt(size))
            progress += size / (size + noise_scale) * 2 * share / (1 + share**2)
            trained.append(size)
            if stop(losses):
                break
        return Run(tuple(losses))

    def plan(size):
        return Plan(None, None, 100, "exponential", 4.0, None, round(length.steps(size)), True)

    prober = Prober(lambda size: SizeTrial(size, size <= fits))
    search = QualitySearch(PlannedRun(train, length.steps, plan, length.is_fixed))
    answer = MODES["efficient"](prober, Goal(2, Cap(cap, "max_val", "that is `max_val`"), quality=search, current=32))
    return answer, search, trained, prober


def regret(noise_scale, samples, size):
    def final(size):
        return loss_after(samples / (size + noise_scale))

    return (final(size) - final(1)) / (1 - final(1))


@settings(max_examples=20)
@given(st.sampled_from([4, 32, 256, 2048]), st.integers(20_000, 2_000_000))
def test_the_answer_trains_well_and_is_not_far_below_the_largest_that_does(noise_scale, samples):
    answer, _, trained, prober = job(noise_scale, RunLength(samples, 1))
    assert regret(noise_scale, samples, answer.size) < 0.1
    assert answer.size == 8192 or regret(noise_scale, samples, 8 * answer.size) > 0.02
    assert max(*trained, *(trial.size for trial in prober.trials)) <= 4 * answer.size
    assert sum(trained) < samples


def test_noisier_gradients_and_longer_runs_get_larger_sizes():
    def size(noise_scale, epochs):
        return job(noise_scale, RunLength(20_000, epochs))[0].size

    assert size(8, 1) < size(512, 1) < size(512, 32)


@settings(max_examples=30)
@given(st.integers(0, 600), st.integers(1, 600), st.integers(1, 400_000))
def test_it_is_the_smaller_of_what_fits_and_what_trains_well(fits, cap, samples):
    answer, _, trained, _ = job(256, RunLength(samples, 1), fits=fits, cap=cap)
    power = MODES["power"](Prober(lambda size: SizeTrial(size, size <= fits)), Goal(2, Cap(cap, "max_val", "")))
    assert max([0, *trained]) <= power.size
    assert answer.size <= power.size
    if answer.limited_by in ("memory", "max_val"):
        assert (answer.size, answer.limited_by) == (power.size, power.limited_by)


@pytest.mark.parametrize(("limits", "decides"), [({"fits": 50}, "memory"), ({"cap": 48}, "max_val"), ({}, "quality")])
def test_it_says_which_limit_decided(limits, decides):
    answer = job(256, RunLength(200_000, 1), **limits)[0]
    assert answer.limited_by == decides
    assert decides in answer.reason


@pytest.mark.parametrize(
    "report", [lambda loss, size: loss * size, lambda loss, size: loss + math.log(size), lambda loss, size: loss - 9]
)
def test_a_summed_a_contrastive_and_a_negative_loss_get_the_same_size(report):
    length = RunLength(100_000, 1)
    assert job(64, length, report=report)[0].size == job(64, length)[0].size


def test_with_fixed_steps_it_stops_where_a_larger_batch_no_longer_helps():
    sizes = [job(noise_scale, RunLength(1e9, max_steps=800))[0].size for noise_scale in (8, 512)]
    assert 8 <= sizes[0] <= 128
    assert 512 <= sizes[1] <= 4096


def test_a_loss_that_does_not_fall_keeps_the_current_size():
    answer, search, *_ = job(64, RunLength(100_000, 1), report=lambda loss, size: 2 - loss)
    assert (answer.size, answer.limited_by, search.rate_at(32)) == (32, None, None)
    assert "could not be compared" in answer.reason


def test_it_hands_on_a_rate_for_the_answer():
    answer, search, *_ = job(64, RunLength(100_000, 1))
    assert 0.5 < search.rate_at(answer.size) / (1e-3 * math.sqrt(answer.size)) < 3


def test_only_fixed_steps_limit_the_passes_through_the_data():
    assert RunLength(1000, max_steps=500).largest_without_repeating == 32
    for length in (RunLength(1000, 50), RunLength(1000), RunLength(1000, seconds=9), RunLength(math.inf, max_steps=9)):
        assert length.largest_without_repeating == math.inf


@pytest.mark.parametrize(
    ("length", "steps", "is_fixed"),
    [
        (RunLength(1000, 3), 300, False),
        (RunLength(1000, 3, accumulation=4), 75, False),
        (RunLength(1000, 3, limit=0.5), 150, False),
        (RunLength(1000, 3, limit=20), 60, True),
        (RunLength(1000, 3, max_steps=70), 70, True),
        (RunLength(1000, seconds=2), 40, False),
        (RunLength(math.inf, 3), 6400, False),
        (RunLength(100_000), 100_000, False),
    ],
)
def test_the_length_of_the_run_at_ten_samples_a_batch(length, steps, is_fixed):
    assert (length.steps(10, 200), length.is_fixed(10, 200)) == (steps, is_fixed)
