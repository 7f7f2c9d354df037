"""Set `compare` beside Optuna, which trains each trial from scratch, at the same cost.

    python -m tests.benchmarks.compare_quality [--budgets 4] [--seeds 1] [--verbose]

Both choose among the same 18 settings of rate, weight decay and dropout, and start from the customary ones. Regret is
against the best of the 18, each trained in full on two seeds. The rest is as in `run_quality.py`.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
from typing import Any

import torch

import finders
from tests.benchmarks import run_jobs
from tests.benchmarks.lr_quality import build
from tests.benchmarks.run_jobs import Job, fit, validate
from tests.benchmarks.run_quality import GOOD, HARMED, Make, by_optuna, pruning, quietly, samples_counted

GRID = {"lr": [1e-3, 3e-3, 1e-2], "weight_decay": [0.01, 0.3, 3.0], "dropout.p": [0.0, 0.3]}
CUSTOMARY = tuple(values[0] for values in GRID.values())


class Regularised(Job):
    def make_optimizer(self, parameters: Any, lr: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, lr, weight_decay=self.weight_decay)


def job_at(make: Make, seed: int, values: tuple[float, ...]) -> Job:
    """With AdamW, and a dropout before the last layer."""
    job = build(make, seed)
    layers = job.net[-1] if isinstance(job.net[-1], torch.nn.Sequential) else job.net
    job.lr, job.weight_decay, job.dropout = *values[:2], torch.nn.Dropout(values[2])
    layers.insert(len(layers) - 1, job.dropout)
    job.__class__ = Regularised
    del job.make_optimizer
    return job


@functools.cache
def whole_runs(make: Make, values: tuple[float, ...]) -> tuple[float, ...]:
    """The mean loss and the mean samples."""
    return tuple(map(statistics.fmean, zip(*(fit(job_at(make, seed, values)) for seed in (0, 1)), strict=True)))


@functools.cache
def jobs() -> list[Make]:
    """Those of `run_quality.py` that validate, and have no scheduler by the epoch."""
    return [make for make in run_jobs.JOBS if (job := make()).keeps and not job.by_epoch]


def answer(method: str, make: Make, seed: int, budget: float) -> tuple[tuple[float, ...], float]:
    """The settings, and the samples that the search took."""

    def train(trial: Any) -> tuple[float, float]:
        values = tuple(trial.suggest_categorical(name, each) for name, each in GRID.items())
        return fit(job_at(make, seed, values), pruning(trial))

    if method == "customary":
        return CUSTOMARY, 0
    if method == "optuna":
        first = dict(zip(GRID, CUSTOMARY, strict=True))
        best, samples = by_optuna(train, first, budget * whole_runs(make, CUSTOMARY)[1], seed)
        return tuple(best[name] for name in GRID), samples
    job = job_at(make, seed, CUSTOMARY)
    with tempfile.TemporaryDirectory() as root, samples_counted(Job) as counted:
        best = finders.compare(job.make_trainer(root), job, GRID, budget=budget).suggestion()
    return tuple(best[name] for name in GRID), sum(counted)


def regret(make: Make, values: tuple[float, ...]) -> float:
    low = min(whole_runs(make, each)[0] for each in itertools.product(*GRID.values()))
    start = statistics.fmean(validate(job_at(make, seed, CUSTOMARY)) for seed in (0, 1))
    return (whole_runs(make, values)[0] - low) / (start - low)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--budgets", nargs="+", type=float, default=[4])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print every answer")
    args = parser.parse_args()
    print("| Method | Budget | Good | Harmed | Mean regret | Median search, in runs |")
    for budget, method in [(0, "customary"), *itertools.product(args.budgets, ["compare", "optuna"])]:
        regrets, harms, costs = [], [], []
        for make, seed in itertools.product(jobs(), range(args.seeds)):
            values, samples = answer(method, make, seed, budget)
            regrets.append(regret(make, values))
            harms.append(regrets[-1] - regret(make, CUSTOMARY) > HARMED)
            costs.append(samples / whole_runs(make, CUSTOMARY)[1])
            if args.verbose:
                print(f"  {make.__name__}, seed {seed}: {values}, regret {regrets[-1]:.1%}, {costs[-1]:.1f} runs")
        good = f"{sum(each <= GOOD for each in regrets)}/{len(regrets)}"
        outcome = f"{good} | {sum(harms)} | {statistics.fmean(regrets):.1%} | {statistics.median(costs):.1f}"
        print(f"| {method} | {budget:g} | {outcome} |", flush=True)


if __name__ == "__main__":
    quietly(main)
