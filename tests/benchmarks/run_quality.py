"""Judge both numbers together, by the validation loss that the whole run keeps.

    python -m tests.benchmarks.run_quality [--jobs held-out] [--seeds 3] [--methods snaptune optuna-3] [--verbose]

Each job starts at the values that are customary for its optimizer. A loss is the mean of three whole runs. Regret is
the share of the best drop in that loss, over a grid of sizes and rates, that an answer gives up. Good is 2% or less.
Harmed is over 1% more than the customary values give up. A search's cost is its samples in runs at those values,
where a validated sample counts a third. Optuna prunes, starts from the customary values, and sees the validation loss
even in the jobs that do not validate. The method `lr_find` tunes the rate alone, and is judged by the same grid.
"""

import argparse
import hashlib
import itertools
import json
import logging
import math
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import pytorch_lightning as pl
import torch

import facades
from tests.benchmarks import lr_tasks, run_jobs
from tests.benchmarks.lr_quality import CACHE, build
from tests.benchmarks.run_jobs import Job, fit, validate

GOOD, HARMED, SEEDS = 0.02, 0.01, (0, 1, 2)
METHODS = ["customary", "snaptune", "optuna-3"]
SUITES = {
    "all": run_jobs.JOBS,
    "development": run_jobs.DEVELOPMENT,
    "held-out": run_jobs.HELD_OUT,
    "later": run_jobs.LATER,
    "long": run_jobs.LONG,
}
Make = Callable[[], Job]


def cache_of(make: Make) -> Path:
    sources = b"".join(Path(module.__file__).read_bytes() for module in (lr_tasks, run_jobs))
    return CACHE / f"run-{make.__name__}-{hashlib.sha256(sources).hexdigest()[:12]}.json"


def job_at(make: Make, seed: int, **values: Any) -> Job:
    job = build(make, seed)
    vars(job).update(values)
    return job


def whole_runs(make: Make, size: int, rate: float) -> tuple[float, float]:
    """The mean loss and the mean samples."""
    path, key = cache_of(make), f"{size} {rate:.4g}"
    known = json.loads(path.read_text()) if path.exists() else {}
    if key not in known:
        runs = [fit(job_at(make, seed, batch_size=size, lr=rate)) for seed in SEEDS]
        known[key] = [statistics.fmean(each) for each in zip(*runs, strict=True)]
        CACHE.mkdir(exist_ok=True)
        path.write_text(json.dumps(known))
    return tuple(known[key])


def lowest_loss(make: Make) -> float:
    """At each of four sizes, climb to the best of three rates a decade."""
    job, lowest = build(make, 0), math.inf
    rung = round(3 * math.log10(job.lr)) + 1
    for size in (round(job.batch_size * factor) for factor in (16, 4, 1, 0.5)):
        losses: dict[int, float] = {}
        while size <= len(job.train_set[0]) / 2 and (untried := {rung - 1, rung, rung + 1} - set(losses)):
            losses |= {each: whole_runs(make, size, 10 ** (each / 3))[0] for each in untried}
            rung = min(sorted(losses), key=losses.__getitem__)
        lowest = min([lowest, *losses.values()])
    return lowest


@contextmanager
def samples_counted(cls: type[pl.LightningModule]) -> Iterator[list[float]]:
    samples: list[float] = []

    def counting(step: Callable[..., Any], weight: float) -> Callable[..., Any]:
        return lambda self, batch, batch_idx: samples.append(weight * len(batch[0])) or step(self, batch, batch_idx)

    steps = {"training_step": counting(cls.training_step, 1), "validation_step": counting(cls.validation_step, 1 / 3)}
    with mock.patch.multiple(cls, **steps):
        yield samples


def by_optuna(
    train: Callable[[Any], tuple[float, float]], first: dict[str, float], samples: float, seed: int
) -> tuple[dict[str, Any], float]:
    """TPE with pruning, until the samples are spent. `train` gives a trial's loss and its samples."""
    import optuna

    sampler = optuna.samplers.TPESampler(seed=seed)
    study, spent = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(2)), 0.0
    study.enqueue_trial(first)
    while spent < samples:
        loss, more = train(trial := study.ask())
        study.tell(trial, loss)
        spent += more
    return study.best_params, spent


def pruning(trial: Any) -> Callable[[int, float], bool]:
    return lambda epoch, loss: trial.report(loss, epoch) or trial.should_prune()


def answer(method: str, make: Make, seed: int, samples_of_a_run: float) -> tuple[int, float, float]:
    """The size, the rate and the samples that the search took. A number in the method's name is its budget."""
    job, (name, _, budget) = build(make, seed), method.partition("-")
    rows = len(job.train_set[0])

    def train(trial: Any) -> tuple[float, float]:
        size = 2 ** trial.suggest_int("doublings", 4, min(10, int(math.log2(rows))))
        rate = trial.suggest_float("lr", job.lr / 100, job.lr * 100, log=True)
        return fit(job_at(make, seed, batch_size=size, lr=rate), pruning(trial))

    if name == "optuna":
        first = {"doublings": round(math.log2(job.batch_size)), "lr": job.lr}
        best, samples = by_optuna(train, first, float(budget) * samples_of_a_run, seed)
        return 2 ** best["doublings"], best["lr"], samples
    with tempfile.TemporaryDirectory() as root, samples_counted(Job) as counted:
        if name == "snaptune":
            facades.tune(job.make_trainer(root), job, budget=float(budget) if budget else None)
        elif name == "lr_find":
            facades.Tuner(job.make_trainer(root)).lr_find(job)
    return job.batch_size, job.lr, sum(counted)


def judge(method: str, make: Make, seed: int, verbose: bool) -> tuple[float, float, float, float]:
    """The regret, that of the customary values, the cost in runs, and the size over the customary one."""
    job = build(make, 0)
    customary, samples = whole_runs(make, job.batch_size, job.lr)
    low, start = min(customary, lowest_loss(make)), statistics.fmean(validate(build(make, each)) for each in SEEDS)
    size, rate, spent = answer(method, make, seed, samples)
    regret, before = (max(0.0, (loss - low) / (start - low)) for loss in (whole_runs(make, size, rate)[0], customary))
    if verbose:
        outcome = f"regret {regret:.1%} (customary {before:.1%}), {spent / samples:.2f} runs"
        print(f"  {method}, {make.__name__}, seed {seed}: {size} at {rate:.1e}, {outcome}", flush=True)
    return regret, before, spent / samples, size / job.batch_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", choices=SUITES, default="all")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="a number after a name is its budget, in runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="print every answer")
    args = parser.parse_args()
    print("| Method | Good | Harmed | Median regret | Worst | Median search, in runs | Most | Size, over customary |")
    for method, validates in itertools.product(args.methods, (True, False)):
        jobs = [make for make in SUITES[args.jobs] if (build(make, 0).keeps is not None) == validates]
        if not jobs:
            continue
        cases = itertools.product(jobs, range(args.seeds))
        regrets, befores, costs, sizes = zip(*(judge(method, *case, args.verbose) for case in cases), strict=True)
        good = sum(regret <= GOOD for regret in regrets)
        harmed = sum(regret - before > HARMED for regret, before in zip(regrets, befores, strict=True))
        quality = f"{good}/{len(regrets)} | {harmed} | {statistics.median(regrets):.1%} | {max(regrets):.0%}"
        cost = f"{statistics.median(costs):.1f} | {max(costs):.1f} | {statistics.geometric_mean(sizes):.1f}"
        print(f"| {method}, {'validated' if validates else 'not validated'} | {quality} | {cost} |", flush=True)


def quietly(function: Callable[[], None]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # diverged runs are very slow otherwise
    function()


if __name__ == "__main__":
    quietly(main)
