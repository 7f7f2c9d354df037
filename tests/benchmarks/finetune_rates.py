"""Judge the rates that no whole run checks, on finetunes of real pretrained models. It needs `peft`.

    python -m tests.benchmarks.finetune_rates [--seeds 3] [--methods tune lightning] [--verbose]

The runs do not validate, so each answer is an estimate. Each job is trained in full on two seeds, at three rates a
decade around its customary one. An answer's regret is read off that grid, as in `lr_quality.py`. Harmed is over 1% more
than the customary rate gives up. Each seed puts the data in another order. A search's cost is its training steps,
in runs.
"""

import argparse
import hashlib
import json
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import transformers
from pytorch_lightning.tuner import Tuner

import facades
from tests.benchmarks import finetune_jobs
from tests.benchmarks.finetune_jobs import JOBS, TRAINING, Finetune, Job
from tests.benchmarks.lr_quality import CACHE, GOOD, QUIET, RUINED, regret
from tests.benchmarks.run_quality import HARMED, quietly, samples_counted

METHODS = {
    "customary": lambda trainer, model: None,
    "tune": facades.tune,
    "lr_find": lambda trainer, model: facades.Tuner(trainer).lr_find(model),
    "lightning": lambda trainer, model: Tuner(trainer).lr_find(model),
}


def start(job: Job, lr: float, seed: int, **arguments: Any) -> tuple[pl.Trainer, Finetune]:
    model, clip = Finetune(job, lr), 1.0 if job.decays else None
    pl.seed_everything(seed)
    return pl.Trainer(max_epochs=job.epochs, gradient_clip_val=clip, accelerator="cpu", **QUIET, **arguments), model


def grid(name: str) -> dict[str, Any]:
    """Whole runs from a fifth of the customary rate upwards, until two rates in a row are ruined."""
    digest = hashlib.sha256(Path(finetune_jobs.__file__).read_bytes()).hexdigest()[:12]
    path, job = CACHE / f"finetune-{name}-{digest}.json", JOBS[name]
    if not path.exists():
        untrained, rates, losses = Finetune(job, job.lr).held_out_loss(), [], []
        while len(losses) < 4 or min(losses[-2:]) < (1 - RUINED) * min(losses) + RUINED * untrained:
            rates.append(job.lr * 10 ** ((len(rates) - 2) / 3))
            losses.append(statistics.fmean(min(untrained, whole_run(job, rates[-1], seed)) for seed in (0, 1)))
        CACHE.mkdir(exist_ok=True)
        path.write_text(json.dumps({"start": untrained, "lr": rates, "loss": losses}))
    return json.loads(path.read_text())


def whole_run(job: Job, lr: float, seed: int) -> float:
    trainer, model = start(job, lr, seed)
    trainer.fit(model)
    return loss if math.isfinite(loss := model.held_out_loss()) else math.inf


def judge(method: str, name: str, seed: int, verbose: bool) -> tuple[float, float, float]:
    """The regret, that of the customary rate, and the cost in runs."""
    job, curve = JOBS[name], grid(name)
    with tempfile.TemporaryDirectory() as root, samples_counted(Finetune) as samples:
        trainer, model = start(job, job.lr, seed, default_root_dir=root)
        order = torch.randperm(TRAINING)  # short trials shuffle alike whatever the seed
        model.columns = [each[order] for each in model.columns]
        METHODS[method](trainer, model)
    after, before = regret(curve, model.lr), regret(curve, job.lr)
    if verbose:
        print(
            f"  {method}, {name}, seed {seed}: {model.lr:.1e}, regret {after:.1%} (customary {before:.1%})", flush=True
        )
    return after, before, sum(samples) / (TRAINING * job.epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="print every answer")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Method | Good | Harmed | Ruined | Median regret | Median search, in runs |")
    for method in args.methods:
        cases = [judge(method, name, seed, args.verbose) for name in JOBS for seed in range(args.seeds)]
        regrets, _, costs = zip(*cases, strict=True)
        good, ruined = sum(each <= GOOD for each in regrets), sum(each > RUINED for each in regrets)
        harmed = sum(after - before > HARMED for after, before, _ in cases)
        medians = f"{statistics.median(regrets):.1%} | {statistics.median(costs):.1f}"
        print(f"| {method} | {good}/{len(cases)} | {harmed} | {ruined} | {medians} |", flush=True)


if __name__ == "__main__":
    quietly(main)
