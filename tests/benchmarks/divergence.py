"""DivergenceRecovery's false alarms and misses.

    python -m tests.benchmarks.divergence [--seeds 3] [--jobs NAME ...]

Each run is made with the callback and without it. Regret is the share of the healthy run's drop in validation loss that
a run gives up. An ordinary run is worse if that is over 2%, and a broken one is saved if it is 10% or less.
"""

import argparse
import logging
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytorch_lightning as pl
import torch

import snapshot
from facades import DivergenceRecovery
from tests.benchmarks.divergence_jobs import BROKEN, ORDINARY, STEPS
from tests.kit import QUIET

WORSE, SAVED = 0.02, 0.1


class Outcome(NamedTuple):
    regret: float
    unguarded_regret: float
    rewinds: int
    has_ended: bool


def trained(make, seed, fault=None, guard=None):
    """The error before and after, and whether the callback has ended the run."""
    torch.manual_seed(seed)
    run = make()
    start, has_ended = run.error(), False
    if fault is not None:
        fault(run)
    flags = QUIET | {"max_epochs": -1, "max_steps": STEPS} | run.flags
    try:
        pl.Trainer(callbacks=[guard] if guard else [], **flags).fit(run)
    except snapshot.Error:
        has_ended = True
    return start, run.error(), has_ended


def outcome(name, seed):
    make, fault = BROKEN.get(name) or (next(each for each in ORDINARY if each.__name__ == name), None)
    start, healthy, _ = trained(make, seed)
    unguarded = healthy if fault is None else trained(make, seed, fault)[1]
    guard = DivergenceRecovery(every_n_steps=STEPS // 10)  # as by default, but at any speed of the machine
    _, guarded, has_ended = trained(make, seed, fault, guard)
    drop = abs(start - healthy)
    return Outcome((guarded - healthy) / drop, (unguarded - healthy) / drop, len(guard.events), has_ended)


def _quietly():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", default=[*(each.__name__ for each in ORDINARY), *BROKEN])
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    seeds, ordinary, broken = range(arguments.first_seed, arguments.first_seed + arguments.seeds), [], []
    with ProcessPoolExecutor(arguments.processes, initializer=_quietly) as pool:
        for name, futures in {name: [pool.submit(outcome, name, s) for s in seeds] for name in arguments.jobs}.items():
            runs = [each.result() for each in futures]
            (broken if name in BROKEN else ordinary).extend(runs)
            cells = [f"{r.regret:+.1%} ({r.unguarded_regret:.0%}), {r.rewinds}{' ENDED' * r.has_ended}" for r in runs]
            print(f"{name:36}{''.join(f'{each[:26]:28}' for each in cells)}", flush=True)
    print(
        f"{len(ordinary)} ordinary runs: rewound {sum(each.rewinds > 0 for each in ordinary)}, "
        f"worse {sum(each.regret > WORSE for each in ordinary)}, ended {sum(each.has_ended for each in ordinary)}"
    )
    print(
        f"{len(broken)} broken runs: saved {sum(each.regret <= SAVED and not each.has_ended for each in broken)} "
        f"({sum(each.unguarded_regret <= SAVED for each in broken)} without the callback), "
        f"unnoticed {sum(not each.rewinds and not each.has_ended for each in broken)}, "
        f"ended {sum(each.has_ended for each in broken)}"
    )


if __name__ == "__main__":
    main()
