"""Judge both numbers together, by the whole run that they give.

    python tests/benchmarks/run_quality.py [--jobs held-out] [--seeds 3] [--methods snaptune lightning]

Each job is trained in full over a grid of sizes and rates. Regret is the share of the best run's drop in validation
loss that is given up. Small batches are safe but slow, so the grid also gives the critical size: the largest at which
some rate has a regret of 2% or less. Good is a regret of 4% or less, at a quarter of the critical size or more. Ruined
is over 20%. A search's cost is the samples that it trained on, in runs, and its CPU time.
"""

import argparse
import hashlib
import itertools
import json
import logging
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lr_tasks
import pytorch_lightning as pl
import run_jobs
import torch
from lr_quality import CACHE, QUIET, RUINED, build, full_run, validate
from pytorch_lightning.tuner import Tuner
from run_jobs import Job

CRITICAL, GOOD = 0.02, 0.04
METHODS = ["untuned", "lightning", "snaptune"]
SUITES = {"all": run_jobs.JOBS, "development": run_jobs.DEVELOPMENT, "held-out": run_jobs.HELD_OUT}


def loss_at(make: Callable[[], Job], size: int, rate: float) -> float:
    losses = []
    for seed in (0, 1):
        job = build(make, seed)
        job.batch_size = size
        losses.append(full_run(job, rate))
    return statistics.fmean(losses)


def grid(make: Callable[[], Job]) -> dict[str, Any]:
    """From the largest size down, the best of three rates a decade, until two halvings have gained nothing."""
    sources = b"".join(Path(module.__file__).read_bytes() for module in (lr_tasks, run_jobs))
    path = CACHE / f"run-{make.__name__}-{hashlib.sha256(sources).hexdigest()[:12]}.json"
    if path.exists():
        return json.loads(path.read_text())
    start = statistics.fmean(validate(build(make, seed)) for seed in (0, 1))
    size, rung, best = 1 << len(build(make, 0).train_set[0]).bit_length() - 1, -6, []
    while size >= 8 and (len(best) < 4 or _lowest(best[:-2]) - _lowest(best) > 0.005 * (start - _lowest(best))):
        losses: dict[int, float] = {}
        while untried := {rung - 1, rung, rung + 1} - set(losses):
            losses |= {each: loss_at(make, size, 10 ** (each / 3)) for each in untried}
            rung = min(sorted(losses), key=losses.__getitem__)
        best.append((size, 10 ** (rung / 3), losses[rung]))
        size //= 2
    low = _lowest(best)
    critical = max(size for size, _, loss in best if loss - low <= CRITICAL * (start - low))
    CACHE.mkdir(exist_ok=True)
    path.write_text(json.dumps({"start": start, "low": low, "critical": critical, "best": best}))
    return grid(make)


def _lowest(best: list[tuple[int, float, float]]) -> float:
    return min(loss for *_, loss in best)


def tune(method: str, model: pl.LightningModule, epochs: int, rows: int) -> tuple[float, float]:
    """Apply a method's answers. Return the cost of its search in runs, and in seconds."""
    import facades

    samples, step = [], model.training_step
    model.training_step = lambda batch, batch_idx: samples.append(len(batch[0])) or step(batch, batch_idx)
    began = time.process_time()
    with tempfile.TemporaryDirectory() as root:
        trainer = pl.Trainer(max_epochs=epochs, default_root_dir=root, **QUIET)
        if method == "snaptune":
            facades.tune(trainer, model)
        elif method == "lightning":
            Tuner(trainer).scale_batch_size(model)
            model.batch_size = min(model.batch_size, rows)  # beyond it, `drop_last` leaves no batch
            Tuner(trainer).lr_find(model)
    del model.training_step
    return sum(samples) / (epochs * rows), time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", choices=SUITES, default="all")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print every answer")
    args = parser.parse_args()
    grids = {make: grid(make) for make in SUITES[args.jobs]}
    print("| Method | Good | Ruined | Median regret | Median search, in runs | In seconds |\n|---|---|---|---|---|---|")
    for method in args.methods:
        good, regrets, costs = 0, [], []
        for (make, curve), seed in itertools.product(grids.items(), range(args.seeds)):
            job = build(make, seed)
            costs.append(tune(method, job, job.epochs, len(job.train_set[0])))
            lost = (loss_at(make, job.batch_size, job.lr) - curve["low"]) / (curve["start"] - curve["low"])
            regrets.append(min(1.0, max(0.0, lost)) if math.isfinite(lost) else 1.0)
            good += regrets[-1] <= GOOD and 4 * job.batch_size >= curve["critical"]
            if args.verbose:
                answer = f"{job.batch_size} at {job.lr:.1e} (critical {curve['critical']})"
                print(f"  {make.__name__}, seed {seed}: {answer}, regret {regrets[-1]:.1%}, {costs[-1][0]:.2f} runs")
        runs, seconds = map(statistics.median, zip(*costs, strict=True))
        quality = f"{good}/{len(regrets)} | {sum(r > RUINED for r in regrets)} | {statistics.median(regrets):.1%}"
        print(f"| {method} | {quality} | {runs:.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # diverged runs are very slow otherwise
    main()
