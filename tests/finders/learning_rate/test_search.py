import math
import random
import struct

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from finders import SearchError
from finders.learning_rate.search import RateSearch
from finders.learning_rate.trials import Plan, TrialLosses

PLAN = Plan(None, None, 100, "exponential", 4.0, 1500)

laws = settings(derandomize=True, deadline=None, max_examples=40, database=None)
seeds = st.integers(0, 999)
bounds = st.none() | st.floats(-5, 1).map(lambda power: 10**power)


def settle(train, plan):
    search = RateSearch(train, plan)
    search.run()
    return search.verdict()


def bowl(curvature=1.0, start=3.0, noise=0.3, seed=0, report=lambda step, loss: loss, asked=None):
    """SGD on (w - target)**2 / 2 with noisy targets. It diverges above a rate of 2 / curvature."""
    source = random.Random(seed)
    targets = [source.gauss(0, noise) for _ in range(400)]

    def train(rates, stop):
        weight, losses = start, []
        for step, rate in enumerate(rates):
            miss = weight - targets[step]
            losses.append(report(step, miss * miss / 2 if abs(miss) < 1e15 else math.inf))
            weight -= rate * curvature * miss
            if asked is not None:
                asked.append(rate)
            if stop(losses):
                break
        return TrialLosses(tuple(losses))

    return train


def landscape(final):
    """The loss is 1 before the first update and `final(rate)` after it."""
    return lambda rates, stop: TrialLosses((1.0, *(final(rate) if rate else 1.0 for rate in rates[1:])))


def peak_at(best):
    return lambda rate: 1 - 1 / (rate / best + best / rate)


@laws
@given(st.floats(-7, 9), seeds)
def test_range_widens_to_a_good_rate_at_any_scale(power, seed):
    verdict = settle(bowl(10**power, seed=seed), PLAN)
    assert 0.01 < verdict.rate * 10**power < 0.5
    assert verdict.confident
    assert verdict.usable[0] <= verdict.rate <= verdict.usable[1]


@laws
@given(bounds, bounds, st.integers(1, 120), st.sampled_from([0.0, 3.0]), seeds)
def test_given_bounds_are_never_crossed(low, high, steps, start, seed):
    if low and high:
        low, high = sorted((low, high))
    asked = []
    verdict = settle(bowl(start=start, seed=seed, asked=asked), Plan(low, high, steps, "linear", 4.0, 2000))
    for rate in {*asked, verdict.rate, *verdict.usable} - {0.0}:
        assert (low or 0) <= rate <= (high or math.inf)
    assert verdict.rate > 0


@pytest.mark.parametrize("high", [0.05, 0.0501, 0.07])
def test_narrow_bounds(high):
    assert 0.05 <= settle(bowl(), evolve(PLAN, min_lr=0.05, max_lr=high)).rate <= high


@pytest.mark.parametrize(("name", "bound"), [("max_lr", 1e-3), ("min_lr", 1.2)])
def test_best_rate_at_a_given_bound_is_flagged(name, bound):
    verdict = settle(bowl(), evolve(PLAN, **{name: bound}))
    assert not verdict.confident
    assert name in verdict.reason
    assert verdict.rate == bound


@laws
@given(st.floats(-100, 100), st.floats(-12, 12), seeds)
def test_shift_and_scale_of_a_float32_loss_do_not_matter(shift, power, seed):
    def report(step, loss):
        loss = (loss + shift) * 10**power
        return struct.unpack("f", struct.pack("f", loss))[0] if loss < 1e38 else math.inf

    moved = settle(bowl(seed=seed, report=report), PLAN)
    assert moved.rate == pytest.approx(settle(bowl(seed=seed), PLAN).rate, rel=1e-3)


@laws
@given(st.sampled_from([math.nan, math.inf]), st.integers(2, 9), st.integers(0, 8))
def test_bad_batches_and_skipped_steps_are_survived(bad, period, phase):
    verdict = settle(bowl(report=lambda step, loss: bad if (step + phase) % period == 0 else loss), PLAN)
    assert 0.01 < verdict.rate < 0.5
    assert verdict.confident


def test_losses_that_begin_late_are_waited_for():
    assert 0.01 < settle(bowl(report=lambda step, loss: loss if step > 20 else math.nan), PLAN).rate < 0.5


def test_loss_that_breaks_at_every_rate_midway_is_flagged():
    verdict = settle(bowl(report=lambda step, loss: loss if step < 30 else math.inf), PLAN)
    assert not verdict.confident
    assert "rate zero" in verdict.reason


@laws
@given(seeds)
def test_trained_model_gets_a_cautious_rate(seed):
    verdict = settle(bowl(start=0.0, seed=seed), PLAN)
    assert not verdict.confident
    assert 5e-5 < verdict.rate < 0.2


@laws
@given(seeds)
def test_rates_that_wipe_out_a_normalised_network_are_not_taken_for_harmless(seed):
    """From 0.3 to 300 it still learns the mean, which in a few noisy steps is as much as a good rate learns."""
    source = random.Random(seed)
    batches = [10 + (-1) ** step * source.uniform(0.8, 1.2) for step in range(400)]

    def gain(rate, step):
        if rate < 0.3:
            return min(1.0, rate / 0.01) * min(4.0, 1.5 + step / 20)
        return 2.0 + math.log10(rate) / 20 if rate < 300 else -20.0

    def train(rates, stop):
        losses = [batches[step] - bool(step) * gain(rate, step) for step, rate in enumerate(rates)]
        end = next((end for end in range(1, len(losses)) if stop(losses[:end])), len(losses))
        return TrialLosses(tuple(losses[:end]))

    assert 1e-3 < settle(train, PLAN).rate < 0.3


def test_loss_that_every_rate_raises_gets_a_cautious_rate():
    verdict = settle(landscape(lambda rate: 1 + rate), PLAN)
    assert not verdict.confident
    assert verdict.rate < 1e-5


def test_plateau_of_a_dead_network_is_crossed():
    verdict = settle(landscape(lambda rate: 0.7 if rate > 3e-6 else peak_at(1e-6)(rate)), PLAN)
    assert 1e-7 < verdict.rate < 1e-6


@pytest.mark.parametrize("steps", [1, 2, 12, 40, 100, 300])
def test_cost_is_in_proportion(steps):
    asked = []
    verdict = settle(bowl(asked=asked), evolve(PLAN, num_training=steps))
    assert 0.01 < verdict.rate < 1
    assert len(asked) <= 4 * max(steps, 16)


def test_longer_runs_get_less_and_decaying_ones_more():
    def rate(**changes):
        return settle(landscape(peak_at(1e-2)), evolve(PLAN, **changes)).rate

    long = {"planned_steps": 100_000}
    assert rate(**long) < rate(**long, decays=True) < rate() < rate(planned_steps=8) == pytest.approx(1e-2)


@pytest.mark.parametrize("loss", [1.0, math.nan])
def test_validation_is_the_score_when_given(loss):
    def train(rates, stop):
        return TrialLosses((loss,) * len(rates), peak_at(1e-4)(rates[0]) if rates[0] else 1.0)

    assert settle(train, evolve(PLAN, planned_steps=8)).rate == pytest.approx(1e-4)


def test_threshold_none_runs_finite_trials_to_their_end():
    def diverged(threshold):
        plan = evolve(PLAN, min_lr=2.1, max_lr=2.2, early_stop_threshold=threshold)
        return any(trial.diverged for trial in settle(bowl(), plan).trials)

    assert diverged(4.0)
    assert not diverged(None)


@pytest.mark.parametrize("first_rate", [1e-7, 1e-5, 1.0, 100.0])
def test_where_the_search_starts_hardly_moves_the_rate(first_rate):
    train = landscape(peak_at(1e-2))
    assert settle(train, evolve(PLAN, first_rate=first_rate)).rate == pytest.approx(settle(train, PLAN).rate, rel=0.3)


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (bowl(curvature=0.0), "frozen or detached"),
        (bowl(report=lambda step, loss: math.nan), "returned a loss"),
        (bowl(report=lambda step, loss: math.inf), "before any update"),
        (bowl(report=lambda step, loss: math.inf if step else loss), "even at rate zero"),
        (landscape(lambda rate: math.inf), "not finite at any rate"),
    ],
)
def test_no_answer_names_the_cause(train, cause):
    with pytest.raises(SearchError, match=cause):
        settle(train, PLAN)


def over_time(loss_at, asked):
    """The loss is a function of the rate and the step, plus noise that is the same in every run."""
    noise = [random.Random(step).gauss(0, 0.2) for step in range(300)]

    def train(rates, stop):
        losses = []
        for step, rate in enumerate(rates):
            losses.append(loss_at(rate, step) + noise[step])
            asked.append(rate)
            if stop(losses):
                break
        return TrialLosses(tuple(losses))

    return train


def learning(delay=0):
    """It learns best at 0.01, once it has gone `delay` steps at that rate."""

    def loss_at(rate, step):
        travel = max(0.0, 100 * rate * step - delay)
        return (
            3 + rate * step if rate > 0.03 else 1 + 2 / (1 + travel / 5) + 30 * rate * bool(travel) - rate * bool(step)
        )

    return loss_at


def test_plain_evidence_gets_few_steps_and_a_plateau_more():
    plain, slow = [], []
    assert 0.002 < settle(over_time(learning(), plain), PLAN).rate < 0.02
    verdict = settle(over_time(learning(delay=70), slow), PLAN)
    assert 0.003 < verdict.rate < 0.02
    assert verdict.confident
    assert len(plain) < min(len(slow), 300)


def test_a_short_run_gets_a_short_search():
    asked = []
    settle(over_time(learning(), asked), evolve(PLAN, planned_steps=100))
    assert len(asked) < 170


def test_a_partly_trained_model_gets_a_rate_that_first_sets_it_back():
    def loss_at(rate, step):
        return 2 + (1500 * rate**2 if step else 0) - 0.1 * math.log1p(rate * step * 3)

    verdict = settle(over_time(loss_at, []), PLAN)
    best = min((trial for trial in verdict.trials if trial.steps > 50), key=lambda trial: trial.score)
    assert best.rate < verdict.rate < 3 * best.rate
    assert "partly trained" in verdict.reason


def test_only_the_users_own_rate_vouches_for_one_above_the_trials_best():
    def loss_at(rate, step):
        return 2 + (1500 * rate**2 if step else 0) - 0.1 * math.log1p(rate * step * 3)

    free, near, far = (settle(over_time(loss_at, []), evolve(PLAN, own_rate=own)) for own in (math.inf, 0.01, 1e-5))
    best = min((trial for trial in far.trials if trial.steps > 50), key=lambda trial: trial.score)
    assert best.rate / 3 < far.rate < best.rate < near.rate == free.rate


def test_a_rate_above_one_that_does_harm_is_not_harmless():
    """A contrastive loss that has collapsed is about as high as it began."""
    verdict = settle(over_time(lambda rate, step: 2 + (step > 0) * (0.03 < rate < 0.3) * (step % 2) * 6, []), PLAN)
    assert verdict.rate < 0.03


def test_of_rates_that_gain_alike_over_decades_the_first_are_climbed():
    verdict = settle(landscape(lambda rate: 1 if rate < 5e-3 else 0.6 if rate < 5 else 0.5 if rate < 50 else 9), PLAN)
    assert verdict.rate < 0.2


def test_trials_that_are_stopped_on_their_way_down_answer_below_their_lowest():
    def train(rates, stop):
        if len(rates) > 10 and 0 < rates[0] < 0.04:
            raise TimeoutError
        best = 0.1 if len(rates) <= 10 else 0.003
        return over_time(lambda rate, step: peak_at(best)(rate) * 10 if rate and step else 10, [])(rates, stop)

    search = RateSearch(train, evolve(PLAN, planned_steps=500, own_rate=1e-4))
    with pytest.raises(TimeoutError):
        search.run()
    assert search.verdict().rate < 0.02


def test_an_optimizer_that_speeds_up_gets_less_and_one_that_slows_down_more():
    def rate(step_growth):
        return settle(landscape(peak_at(1e-2)), evolve(PLAN, step_growth=lambda steps: step_growth)).rate

    assert rate(3.0) == pytest.approx(rate(1.0) / 3)
    assert rate(1.0) < rate(0.2) <= 1.001e-2


def test_where_the_run_decays_a_gain_that_the_rates_own_noise_hides_is_found():
    def train(rates, stop):
        travel, losses = 0.0, []
        for step, rate in enumerate(rates):
            jitter = 40 * rate * bool(step) + 10 * (rate > 0.03)
            losses.append(2 + random.Random(step).gauss(0, 0.5) + jitter - 0.3 * math.tanh(travel))
            travel += rate
            if stop(losses):
                break
        return TrialLosses(tuple(losses))

    assert settle(train, PLAN).rate < 1e-3 < 4e-3 < settle(train, evolve(PLAN, decays=True)).rate < 0.03


@pytest.mark.parametrize("planned_steps", [15, 1500])
def test_a_ruined_model_that_gets_some_batches_right_is_not_harmless(planned_steps):
    """A saturated classifier's loss is 0 on some batches and huge on others, so its spread is as large as its harm."""

    def train(rates, stop):
        losses = []
        for step, rate in enumerate(rates):
            untrained = 1 + 0.1 * (step % 3)
            is_ruined = rate >= 0.1 and step > 0
            losses.append(50 * rate * (step % 2) if is_ruined else untrained - min(0.1, 10 * rate) * bool(step))
            if stop(losses):
                break
        return TrialLosses(tuple(losses))

    assert settle(train, evolve(PLAN, planned_steps=planned_steps)).rate < 0.1


def test_an_optimizer_that_sits_out_its_first_steps_gets_a_rate():
    def train(rates, stop):
        return bowl()([rate * (step >= 5) for step, rate in enumerate(rates)], stop)

    assert 0.01 < settle(train, evolve(PLAN, planned_steps=120)).rate < 2
