"""Judge batch sizes by running the real job under a real memory limit, beside Lightning's tuner. Linux only.

    python tests/benchmarks/batch_search.py [--only packed] [--methods snaptune] [--budget]

Each run is a forked process whose allocator fails 160 MB above its starting point. The true limit is found by
bisection over whole runs. An answer runs if the whole job then does, in the process that searched. Time is CPU time.

With --budget nothing fails: the 160 MB are a `memory_limit`, and the table shows how much of it the search and the
job took at most.
"""

import argparse
import ctypes
import logging
import multiprocessing
import resource
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import pytorch_lightning as pl
import torch
from batch_jobs import JOBS, Job
from pytorch_lightning.tuner import Tuner

import finders

ROOM = 160 << 20
M_MMAP_THRESHOLD = -3
Make = Callable[[int], Job]


def trainer_for(job: Job, root: str) -> pl.Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=root, **quiet, **job.flags)


def runs(job: Job, trainer: pl.Trainer) -> bool:
    try:
        getattr(trainer, job.method)(job)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error):
            raise
        return False
    return True


def real_job(root: str, make: Make, size: int) -> bool:
    job = make(size)
    return runs(job, trainer_for(job, root))


def search(root: str, make: Make, method: str) -> tuple[int, float, bool]:
    job = make(2)
    trainer, start = trainer_for(job, root), time.process_time()
    if method == "lightning":
        size = Tuner(trainer).scale_batch_size(job, mode="binsearch", method=job.method)
    else:
        size = finders.scale_batch_size(trainer, job, mode="binsearch", method=job.method).suggestion()
    seconds, job.batch_size = time.process_time() - start, size
    return size, seconds, runs(job, trainer)


def within_budget(root: str, make: Make) -> tuple[int, float, float]:
    """The answer, and the largest share of the room that the search and then the job took."""
    process, job = psutil.Process(), make(2)
    trainer, start, seen = trainer_for(job, root), process.memory_info().rss, [0]

    def watch() -> None:
        while True:
            seen[-1] = max(seen[-1], process.memory_info().rss)
            time.sleep(0.001)

    threading.Thread(target=watch, daemon=True).start()
    result = finders.scale_batch_size(trainer, job, mode="binsearch", method=job.method, memory_limit=start + ROOM)
    seen.append(0)
    job.batch_size = result.suggestion()
    runs(job, trainer)
    return job.batch_size, (seen[0] - start) / ROOM, (seen[1] - start) / ROOM


def in_child(function: Callable[..., Any], *args: Any, limited: bool = True) -> Any:
    """None if the child failed."""

    def child(root: str) -> None:
        if limited:
            limit = psutil.Process().memory_info().data + ROOM
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        with suppress(Exception):
            send.send(function(root, *args))

    receive, send = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as root:
        process = multiprocessing.get_context("fork").Process(target=child, args=(root,))
        process.start()
        process.join(120)
        process.kill()
    return receive.recv() if receive.poll() else None


def true_limit(make: Make) -> int:
    fits, fails = 64, make(1).rows + 1
    while fails - fits > max(1, fits // 50):
        size = max(fits + 1, round((fits * fails) ** 0.5))
        fits, fails = (size, fails) if in_child(real_job, make, size) else (fits, size)
    return fits


def compare(jobs: list[Make], methods: list[str]) -> None:
    print("| Job | True limit | " + " | ".join(methods) + " |\n|---|---|" + "---|" * len(methods))
    speedups = []
    for make in jobs:
        found = [in_child(search, make, method) for method in methods]
        cells = [f"{f[0]}, {'runs' if f[2] else '**fails**'}, {f[1]:.1f} s" if f else "**crashes**" for f in found]
        print(f"| {make.__name__} | {true_limit(make)} | {' | '.join(cells)} |", flush=True)
        if len(found) == 2 and all(found):
            speedups.append(found[1][1] / found[0][1])
    if speedups:
        print(f"{methods[0]}: {statistics.geometric_mean(speedups):.1f} times the speed of {methods[1]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[make.__name__ for make in JOBS])
    parser.add_argument("--methods", nargs="+", choices=["snaptune", "lightning"], default=["snaptune", "lightning"])
    parser.add_argument("--budget", action="store_true", help="give a memory_limit, where nothing fails")
    parser.add_argument("--default-malloc", action="store_true", help="freed tensors may stay in the heap")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # once oneDNN has failed to allocate, it stays broken in that process
    if not args.default_malloc:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # or the limit would differ from run to run
    with tempfile.TemporaryDirectory() as root:  # lazy imports happen here, outside the limit
        real_job(root, JOBS[0], 64)
    jobs = [make for make in JOBS if args.only is None or make.__name__ in args.only]
    if not args.budget:
        compare(jobs, args.methods)
        return
    print("| Job | Answer | Peak of the search | Peak of the job |\n|---|---|---|---|")
    for make in jobs:
        size, searching, running = in_child(within_budget, make, limited=False)
        print(f"| {make.__name__} | {size} | {searching:.0%} | {running:.0%} |", flush=True)


if __name__ == "__main__":
    main()
