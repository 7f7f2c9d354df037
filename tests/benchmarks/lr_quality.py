"""Judge suggested learning rates by the full training runs that they give.

    python -m tests.benchmarks.lr_quality [--tasks held-out] [--seeds 3] [--methods trials lightning]

Each task is trained in full at three rates a decade. A suggestion's regret is the share of the best run's drop in
validation loss that it gives up, read off that grid: good is 2% or less, ruined is over 20% or no suggestion.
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
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner

from tests.benchmarks import lr_tasks
from tests.benchmarks.lr_tasks import Task

GOOD, RUINED = 0.02, 0.20
METHODS = ["trials", "steepest", "valley", "slide", "minimum", "lightning", "1e-3"]
SUITES = {"all": lr_tasks.TASKS, "development": lr_tasks.DEVELOPMENT, "held-out": lr_tasks.HELD_OUT}
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
CACHE = Path(__file__).parent / ".cache"


def build(make: Callable[[], Task], seed: int) -> Task:
    torch.manual_seed(seed)
    return make()


def validate(task: Task) -> float:
    with torch.no_grad():
        loss = float(task.eval().training_step(task.val_set, 0))
    task.train()
    return loss


def full_run(task: Task, rate: float) -> float:
    """The best of ten validation losses, or the untrained one if the run breaks down. A plain loop, for speed."""
    task.lr = rate
    config = task.configure_optimizers()
    start = best = validate(task)
    batches = itertools.chain.from_iterable(itertools.repeat(task.train_dataloader()))
    for step, batch in enumerate(itertools.islice(batches, task.steps), 1):
        loss = task.training_step(batch, step)
        if not loss.isfinite():
            return start
        loss.backward()
        config["optimizer"].step()
        config["optimizer"].zero_grad()
        if task.schedule:
            config["lr_scheduler"]["scheduler"].step()
        if step % max(1, task.steps // 10) == 0 or step == task.steps:
            best = min(best, validate(task))
    return best


def grid(make: Callable[[], Task]) -> dict[str, Any]:
    """Full runs, two seeds each, outwards from 1e-3 until a rate is ruined twice running."""
    digest = hashlib.sha256(Path(lr_tasks.__file__).read_bytes()).hexdigest()[:12]
    path = CACHE / f"{make.__name__}-{digest}.json"
    if path.exists():
        return json.loads(path.read_text())
    start = statistics.fmean(validate(build(make, seed)) for seed in (0, 1))
    losses: dict[float, float] = {}
    for rungs in (range(-9, 16), range(-10, -28, -1)):
        bad = 0
        for rate in (10 ** (rung / 3) for rung in rungs):
            losses[rate] = statistics.fmean(full_run(build(make, seed), rate) for seed in (0, 1))
            low = min(losses.values())
            bad = bad + 1 if losses[rate] - low > RUINED * (start - low) else 0
            if bad == 2:
                break
    curve = {"start": start, "lr": sorted(losses), "loss": [losses[rate] for rate in sorted(losses)]}
    CACHE.mkdir(exist_ok=True)
    (CACHE / ".gitignore").write_text("*\n")
    path.write_text(json.dumps(curve))
    return curve


def regret(curve: dict[str, Any], rate: float | None) -> float:
    if not rate:
        return 1.0
    start, low = curve["start"], min(curve["loss"])
    loss = np.interp(math.log(rate), np.log(curve["lr"]), curve["loss"], left=start, right=start)
    return min(1.0, float(loss - low) / (start - low))


def suggest(method: str, task: Task) -> tuple[float | None, int]:
    """The suggestion, and the training steps that it cost."""
    if method == "1e-3":
        return 1e-3, 0
    import finders

    steps = itertools.count()

    def counted(self: Task, batch: Any, batch_idx: int, step: Any = Task.training_step) -> torch.Tensor:
        next(steps)
        return step(self, batch, batch_idx)

    with tempfile.TemporaryDirectory() as root, mock.patch.object(Task, "training_step", counted):
        trainer = pl.Trainer(max_steps=task.steps, accelerator="cpu", default_root_dir=root, **QUIET)
        try:
            found = (
                Tuner(trainer).lr_find(task) if method == "lightning" else finders.lr_find(trainer, task, rule=method)
            )
            return found.suggestion() if found else None, next(steps)
        except finders.SearchError:
            return None, next(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", choices=SUITES, default="all")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="print every suggestion")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # diverged runs are very slow otherwise
    curves = {make: grid(make) for make in SUITES[args.tasks]}
    print("| Method | Good | Ruined | Median regret | Mean steps |\n|---|---|---|---|---|")
    for method in args.methods:
        regrets, costs = [], []
        for make, seed in itertools.product(curves, range(args.seeds)):
            rate, cost = suggest(method, build(make, seed))
            regrets.append(regret(curves[make], rate))
            costs.append(cost)
            if args.verbose:
                print(f"  {make.__name__}, seed {seed}: {rate or math.nan:.1e}, regret {regrets[-1]:.1%}")
        good, ruined = sum(r <= GOOD for r in regrets), sum(r > RUINED for r in regrets)
        cells = f"{good}/{len(regrets)} | {ruined} | {statistics.median(regrets):.1%} | {statistics.fmean(costs):.0f}"
        print(f"| {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
