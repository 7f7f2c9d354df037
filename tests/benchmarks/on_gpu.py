"""The largest batch size, a snapshot and the callbacks, on a whole GPU and with models of a usual size.

    python tests/benchmarks/on_gpu.py [sizes] [costs]

The models are ResNet-50 on images of 224 pixels, and GPT-2 on 512 tokens, with random weights and data, AdamW and
`bf16-mixed`. Each row has a process of its own, and nothing else may use the GPU.

`sizes` searches with `mode="binsearch"`, and then fits for 12 steps in the same process. `costs` times 100 steps at a
small size, where a callback shows most, and round trips of the weights and AdamW's state. They are medians of three.
"""

import concurrent.futures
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
import transformers
from torch.utils.data import DataLoader

import facades
import snapshot

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
TUNERS = {"snaptune": facades.Tuner, "Lightning": pl.tuner.Tuner}
ROWS, TIMED_STEPS, REPEATS = 100_000, 100, 3

warnings.simplefilter("ignore")
logging.disable(logging.ERROR)


class Job(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        if name == "ResNet-50":
            self.net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
            self.batch_size, self.sample = 32, (torch.randint(256, (3, 224, 224), dtype=torch.uint8), 7)
        else:
            self.net = transformers.GPT2LMHeadModel(transformers.GPT2Config())
            self.batch_size, self.sample = 8, (torch.randint(50_000, (512,)),) * 2

    def training_step(self, batch):
        inputs, labels = batch
        return self.net(inputs / 255 if inputs.dtype == torch.uint8 else inputs, labels=labels).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)

    def train_dataloader(self):
        return DataLoader([self.sample] * ROWS, self.batch_size)


def trainer_for(steps, *callbacks, **flags):
    return pl.Trainer(max_steps=steps, precision="bf16-mixed", devices=1, callbacks=list(callbacks), **QUIET, **flags)


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


def size_row(name, tuner):
    with tempfile.TemporaryDirectory() as root:
        model, trainer, began = Job(name), trainer_for(12, default_root_dir=root), now()
        size = TUNERS[tuner](trainer).scale_batch_size(model, mode="binsearch")
        seconds = now() - began
        torch.cuda.reset_peak_memory_stats()
        try:
            trainer.fit(model)
            fit = f"{torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1]:.0%} of the memory"
        except torch.OutOfMemoryError:
            fit = "runs out of memory"
    return f"{name}, {tuner}: size {size} in {seconds:.0f} s. The fit: {fit}"


@contextlib.contextmanager
def checkpoint(trainer, model):
    with tempfile.NamedTemporaryFile() as file:
        trainer.save_checkpoint(file.name)
        yield
        saved = torch.load(file.name, weights_only=False)
    model.load_state_dict(saved["state_dict"])
    trainer.optimizers[0].load_state_dict(saved["optimizer_states"][0])


def cost_row(name):
    model, times = Job(name), {}

    def time_steps(*callbacks):
        marks = []
        clock = pl.callbacks.LambdaCallback(
            on_train_epoch_start=lambda *_: marks.append(now()), on_train_epoch_end=lambda *_: marks.append(now())
        )
        trainer_for(TIMED_STEPS, clock, *callbacks).fit(model)
        return (marks[1] - marks[0]) / TIMED_STEPS

    def time_round_trips(trainer, *_):
        for label, way in [("a snapshot", snapshot.preserved), ("a checkpoint", checkpoint)] * REPEATS:
            began = now()
            with way(trainer, model):
                pass
            times.setdefault(label, []).append(now() - began)

    trainer_for(1, pl.callbacks.LambdaCallback(on_train_batch_end=time_round_trips)).fit(model)
    for _ in range(REPEATS):
        times.setdefault("a step", []).append(time_steps())
        for callback in (facades.DivergenceRecovery, facades.OutOfMemoryRecovery):
            times.setdefault(f"with {callback.__name__}", []).append(time_steps(callback()))
    return f"{name}: " + ", ".join(f"{label} {statistics.median(each) * 1e3:.1f} ms" for label, each in times.items())


def print_from_a_new_process(row, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        print(pool.submit(row, *arguments).result(), flush=True)


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["sizes", "costs"]
    for name in ("ResNet-50", "GPT-2"):
        for tuner in TUNERS if "sizes" in wanted else ():
            print_from_a_new_process(size_row, name, tuner)
        if "costs" in wanted:
            print_from_a_new_process(cost_row, name)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Lightning {pl.__version__}")
