"""The largest batch size, a snapshot and the callbacks, on a CUDA device of 80 GB that nothing else uses.

    python -m tests.benchmarks.on_gpu [capped] [whole] [rates] [costs]

`capped` and `whole` search with `mode="binsearch"`, and then fit for two epochs in the same process. An epoch has 4.6
batches, or 40.6 if they are uneven, and is validated. `capped` runs its jobs side by side, each in a few GB, so its
times mean nothing. `rates` times `lr_find` for a run that does not validate. `costs` times ordinary steps, and round
trips of the weights and AdamW's state, as medians of three.
"""

import contextlib
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings

import pytorch_lightning as pl
import torch

import facades
import snapshot
from tests.benchmarks.gpu_jobs import CAPPED, WHOLE, Job

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
TUNERS = {"snaptune": facades.Tuner, "Lightning": pl.tuner.Tuner}
CAPS = (2.9e9, 3.8e9)
USUAL_SIZES = {"ResNet-50": 128, "GPT-2": 16}
WARM_STEPS, TIMED_STEPS, REPEATS = 12, 20, 3

warnings.simplefilter("ignore")
logging.disable(logging.ERROR)


def trainer_for(spec, *callbacks, **flags):
    return pl.Trainer(devices=1, max_epochs=2, callbacks=list(callbacks), **QUIET, **spec.flags, **flags)


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


def size_row(name, tuner, cap=None):
    spec, total = (CAPPED if cap else WHOLE)[name], torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((cap or total) / total)
    with tempfile.TemporaryDirectory() as root:
        model, trainer, began = Job(spec), trainer_for(spec, default_root_dir=root), now()
        size = TUNERS[tuner](trainer).scale_batch_size(model, mode="binsearch")
        seconds = now() - began
    del trainer
    model.rows = int(size * (4.6 if spec.draw else 40.6))
    torch.cuda.reset_peak_memory_stats()
    try:
        trainer_for(spec).fit(model)
        fit = f"takes {torch.cuda.max_memory_allocated() / (cap or total):.0%} of the memory"
    except RuntimeError as error:
        fit = f"fails: {str(error)[:30]}"
    print(
        f"{name} in {(cap or total) / 1e9:.1f} GB, {tuner}: size {size} in {seconds:.0f} s. The fit {fit}", flush=True
    )


def rate_row(name, tuner):
    spec, marks = WHOLE[name], []
    model = Job(spec, USUAL_SIZES[name])
    trainer_for(spec, max_steps=WARM_STEPS, limit_val_batches=0).fit(model)
    Job.on_train_batch_start = Job.on_train_batch_end = lambda *_: marks.append(now())
    with tempfile.TemporaryDirectory() as root:
        trainer, began = trainer_for(spec, default_root_dir=root, limit_val_batches=0), now()
        TUNERS[tuner](trainer).lr_find(model)
        seconds = now() - began
    outside = 1 - (sum(marks[1::2]) - sum(marks[::2])) / seconds
    print(f"{name}, {tuner}: {len(marks) // 2} steps in {seconds:.0f} s, {outside:.0%} outside them", flush=True)


@contextlib.contextmanager
def checkpoint(trainer, model):
    with tempfile.NamedTemporaryFile() as file:
        trainer.save_checkpoint(file.name)
        yield
        saved = torch.load(file.name, weights_only=False)
    model.load_state_dict(saved["state_dict"])
    trainer.optimizers[0].load_state_dict(saved["optimizer_states"][0])


def cost_row(name):
    spec, times = WHOLE[name], {}
    model = Job(spec, USUAL_SIZES[name])

    def fit(steps, after_batch, *callbacks):
        hook = pl.callbacks.LambdaCallback(on_train_batch_end=after_batch)
        trainer_for(spec, hook, *callbacks, max_steps=steps, limit_val_batches=0).fit(model)

    def time_steps(label, *callbacks):
        marks, ends = [], (WARM_STEPS, WARM_STEPS + TIMED_STEPS)
        fit(ends[1], lambda trainer, *_: marks.append(now()) if trainer.global_step in ends else None, *callbacks)
        times.setdefault(label, []).append((marks[1] - marks[0]) / TIMED_STEPS)

    def time_round_trips(trainer, *_):
        for label, way in [("a snapshot", snapshot.preserved), ("a checkpoint", checkpoint)] * REPEATS:
            began = now()
            with way(trainer, model):
                pass
            times.setdefault(label, []).append(now() - began)

    fit(1, time_round_trips)
    for _ in range(REPEATS):
        time_steps("a step")
        for callback in (facades.DivergenceRecovery(every_n_steps=1000), facades.OutOfMemoryRecovery()):
            time_steps(f"with {type(callback).__name__}", callback)
    medians = (f"{label} {statistics.median(each) * 1e3:.1f} ms" for label, each in times.items())
    print(f"{name}: {', '.join(medians)}", flush=True)


def each_in_a_new_process(row, cases, at_once=1):
    with multiprocessing.get_context("fork").Pool(at_once, maxtasksperchild=1) as pool:
        pool.starmap(row, cases, chunksize=1)


def main(wanted):
    if "capped" in wanted:
        cases = [(name, tuner, cap) for tuner in TUNERS for cap in CAPS for name in CAPPED]
        each_in_a_new_process(size_row, cases, at_once=len(CAPPED))
    if "whole" in wanted:
        each_in_a_new_process(size_row, [(name, tuner) for tuner in TUNERS for name in WHOLE])
    if "rates" in wanted:
        each_in_a_new_process(rate_row, [(name, tuner) for tuner in TUNERS for name in WHOLE])
    if "costs" in wanted:
        each_in_a_new_process(cost_row, [(name,) for name in WHOLE])


if __name__ == "__main__":
    main(sys.argv[1:] or ["capped", "whole", "rates", "costs"])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Lightning {pl.__version__}")
