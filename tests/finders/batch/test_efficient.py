"""The pure search of a bare `tune()`, on made-up jobs whose best values are known."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finders.batch_size.efficient import EfficientSearch, Outcome
from finders.trial.runs import OverBudget


class Job:
    """A step is worth `size / (size + critical)` of a perfect one, at the right rate (McCandlish et al., 2018)."""

    start, first_loss, has_monitor, reached = 1.0, 1.0, False, math.inf

    def __init__(self, best_rate=1e-2, critical=64, samples=200_000, fits=math.inf, trials=16):
        self.best_rate, self.critical, self.samples, self.most, self.trials = best_rate, critical, samples, fits, trials
        self.asked = []

    def loss(self, size, rate, share):
        ratio = rate / (self.best_rate * math.sqrt(size / 32) * share**-0.3)
        worth = self.steps(size) * share * size / (size + self.critical) * 2 * ratio / (1 + ratio**2)
        return math.inf if ratio > 30 else 1 / math.sqrt(1 + worth / 5)

    def run(self, size, rate, share):
        if not self.can_afford(size, share, 1):
            raise OverBudget
        self.asked.append((size, rate, share))
        loss = self.loss(size, rate, share)
        return Outcome(size, rate, share, loss, self.start, loss)

    def can_afford(self, size, share, trials):
        return len(self.asked) + trials <= self.trials

    def steps(self, size):
        return self.samples // size

    def next_size(self, size, factor):
        return max(2, int(size * factor)) if size * factor <= 8192 and (size > 2 or factor > 1) else None

    def fits(self, size):
        return size <= self.most


def search(job, size=32, rate=1e-3, share=1 / 8, bounds=(0, math.inf)):
    found = EfficientSearch(job, size, rate, share, bounds)
    found.run()
    return found


@settings(max_examples=40)
@given(st.floats(-8, 1), st.sampled_from([16, 256, 4096]))
def test_from_any_start_it_comes_near_the_best_rate_at_a_size_that_has_run(power, critical):
    job = Job(critical=critical, trials=20)
    found = search(job, rate=10**power)
    assert job.asked[0] == (32, 10**power, 1 / 8)
    assert found.size in [size for size, _, _ in job.asked]
    assert job.loss(found.size, found.rate, 1) < job.loss(32, 1e-2, 1) + 0.06


@settings(max_examples=40)
@given(st.floats(-5, 0), st.integers(1, 12), st.integers(32, 600), st.floats(-4, -2), st.floats(-1.9, 0))
def test_it_keeps_within_its_bounds_and_is_little_worse_than_the_start_wherever_it_ends(power, trials, fits, low, high):
    job, bounds = Job(fits=fits, trials=trials), (10**low, 10**high)
    found = search(job, rate=10**power, bounds=bounds)
    assert all(size <= fits and bounds[0] <= rate <= bounds[1] for size, rate, _ in job.asked)
    assert bounds[0] <= found.rate <= bounds[1]
    assert job.loss(found.size, found.rate, 1) <= job.loss(32, job.asked[0][1], 1) + 0.02


def test_good_values_stay_exactly():
    found = search(Job(best_rate=0.01, critical=1), rate=0.0123456)
    assert (found.size, found.rate, found.size_bound.size) == (32, 0.0123456, 128)


def test_noisier_gradients_get_larger_sizes():
    assert search(Job(critical=8)).size < search(Job(critical=512)).size < search(Job(critical=8192, samples=1e7)).size


def test_a_size_that_starves_the_run_is_lowered():
    assert search(Job(samples=20_000), size=4096, rate=0.1).size <= 256


def test_with_fixed_steps_a_larger_size_has_to_be_clearly_better():
    class Fixed(Job):
        def steps(self, size):
            return 800

    assert search(Fixed(critical=1)).size == 32 < search(Fixed(critical=512)).size


@pytest.mark.parametrize("has_monitor", [False, True])
def test_where_nothing_improves_on_the_start_the_values_stay(has_monitor):
    job = Job()
    job.start, job.has_monitor = 0.01, has_monitor
    found = search(job)
    assert (found.size, found.rate, found.has_progress) == (32, 1e-3, False)


def test_longer_trials_lower_a_rate_that_overfits():
    class Overfits(Job):
        has_monitor = True

        def loss(self, size, rate, share):
            return super().loss(size, rate, share) + (0.2 * rate / self.best_rate if share > 0.2 else 0)

    found = search(Overfits(critical=1))
    assert found.best_rate.rate == 0.027
    assert 1e-3 <= found.rate < 2e-3
    assert (32, found.rate, 2.5 / 8) in [(each.size, each.rate, each.share) for each in found.outcomes]


def test_a_rate_that_only_learns_sooner_than_the_users_run_is_not_taken():
    job = Job(critical=4096, samples=2e6)
    assert search(job).rate > 1e-3
    job.asked, job.reached = [], 0.01
    found = search(job)
    assert (found.size, found.rate, found.best_rate.rate > 1e-3) == (32, 1e-3, True)


def test_whole_runs_buy_a_closer_rate():
    job = Job(best_rate=5.2e-3, critical=1, samples=6400)
    assert search(job, share=1).rate == pytest.approx(5.2e-3, rel=0.01)
