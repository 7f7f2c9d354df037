"""`find_num_workers`, the entry point of the search for the number of workers."""

import functools

from finders.batch_size.options import SizeOptions
from finders.common.finder import Call
from finders.common.options import TimeLimit
from finders.num_workers.driver import CountDriver
from finders.num_workers.options import WORKER_DEFAULTS, WorkerOptions, current_count, workers_attribute
from finders.num_workers.result import NumWorkersResult
from finders.trial.driver import drive
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Url
from snapshot.live.in_trial import WHY_UNTRIED, is_trial_or_replay
from snapshot.live.request import Request, check_moment, request_for


def find_num_workers(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    attr_name: str = WORKER_DEFAULTS.attr_name,
    max_workers: int | None = None,
    time_limit: TimeLimit = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> NumWorkersResult:
    """Find the fewest loader workers that keep the training step fed. It applies nothing, and leaves no trace.

    It keeps within each rank's CPUs (affinity, container quota), free memory and shared memory. A number at which the
    loader cannot start, runs out of memory or stalls for five minutes is ruled out. Where it cannot tell whether
    workers repeat a stream's samples, it says so, and goes no higher than 1 or the current number. It can miss repeats
    in a stream that augments its samples and also shuffles before it splits.

    >>> import pytorch_lightning as pl, torch
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> loader = torch.utils.data.DataLoader(torch.zeros(8, 32), batch_size=4)
    >>> find_num_workers(pl.Trainer(logger=False, enable_progress_bar=False), BoringModel(), loader).suggestion()
    0

    Args:
        trainer: Before a run, between runs, or inside one, where the search uses that run's data.
        model: The LightningModule.
        train_dataloaders: As for `fit`. Loaders that are passed in need no attribute, and are left as they are.
        datamodule: As for `fit`.
        attr_name: The attribute that the loader's `num_workers` is built from, perhaps a dotted path.
        max_workers: The most to try. By default, the CPUs that each rank may use. A loader that waits on a disk or a
            network can gain from more.
        time_limit: End with the best number so far after this many seconds, or a time as `max_time` takes it. A search
            can take minutes where workers are spawned, as on macOS and Windows.
        ckpt_path: Search from this checkpoint.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if it does not fit.

    Raises:
        UsageError: For a bad argument, a loader that does not follow the attribute, or a moment that is not safe.
    """
    options = WorkerOptions(**WorkerOptions.among(locals()))
    return find_workers(request_for(trainer, model, train_dataloaders, None, None, datamodule), options, Call())


def find_workers(request: Request, options: WorkerOptions, call: Call) -> NumWorkersResult:
    trainer, attribute = request.trainer, workers_attribute(request, options)
    if is_trial_or_replay(trainer):
        return NumWorkersResult(current_count(request, attribute), f"It is the current number: {WHY_UNTRIED}", False)
    check_moment(request, "find_num_workers")
    if call.applies:
        attribute.check_writable()
    # On the CPU, the workers count towards the budget that the batch size was found for.
    sizing = call.options_of(SizeOptions)
    limit = sizing.memory_limit if sizing and trainer.strategy.root_device.type == "cpu" else None
    return drive(request, options, functools.partial(CountDriver, request, options, limit))
