"""A short, seeded version of `tests/benchmarks/run_quality.py`: tuned runs beside the customary ones."""

import pytest

from tests.benchmarks import run_jobs
from tests.benchmarks.run_quality import answer, job_at

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("make", "least_gain"),
    [
        (run_jobs.digits_by_accuracy, 0.03),
        (run_jobs.short_finetune, 0.1),
        (
            run_jobs.memorises_wrong_labels,
            -0.015,
        ),  # it overfits, and this run's batches are not those that were tuned on
        (run_jobs.clusters_stopped_early, -0.015),  # here the customary values are as good as any
    ],
)
def test_the_run_gains_this_share_of_its_progress_for_four_runs_at_most(make, least_gain):
    start, (customary, samples) = run_jobs.validate(job_at(make, 0)), run_jobs.fit(job_at(make, 0))
    size, rate, spent = answer("snaptune", make, 0, samples)
    tuned, _ = run_jobs.fit(job_at(make, 0, batch_size=size, lr=rate))
    assert (customary - tuned) / (start - customary) > least_gain
    assert spent < 4 * samples
