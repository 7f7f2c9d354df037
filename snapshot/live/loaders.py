"""Loaders at another batch size or number of workers: copies of ready-made ones, and those of a run under way."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, cast

import attrs
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from snapshot import UsageError, rewindable
from snapshot.interface import (
    HookPosition,
    Loader,
    Loaders,
    RunPatch,
    Stage,
    Trainer,
    UndoLog,
    batch_size_of,
    before_next,
    can_rebatch,
    forget_workers,
    global_rngs,
    has_batches_left,
    hook_position,
    is_ready_made,
    length_of,
    look_at,
    map_loaders,
    passed_loaders,
    rebatch,
    whole,
)
from snapshot.live.run_state import batch_sampler_of, is_inside_epoch, length_of_run

MOST_SAMPLES = 50_000  # that are looked at in one loader


def with_batch_size(loader: Loaders, size: int) -> Any:
    """A copy of a loader at another batch size. The loader itself is left as it is.

    >>> small = DataLoader(range(10), batch_size=2)
    >>> len(with_batch_size(small, 5)), len(small)
    (2, 5)

    Args:
        loader: A DataLoader, or a list, dict or CombinedLoader of them. The copy shares its data set and sampler,
            and keeps `drop_last`, even where that was chosen for the old size.
        size: The new batch size.

    Raises:
        UsageError: If the loader does not make its batches from a `batch_size`.
    """
    return _resized(loader, whole("size", size, 1), checks=True)


def _resized(loader: Loaders, size: int, *, checks: bool) -> Any:
    return map_loaders(functools.partial(_one_resized, size=size, checks=checks), loader)


def _one_resized(loader: object, size: int, *, checks: bool) -> DataLoader:
    if not isinstance(loader, DataLoader) or batch_size_of(loader) is None:
        raise UsageError(
            f"This {type(loader).__name__} has no batch size that can be changed. Build it in a `*_dataloader` hook "
            "from a `batch_size` attribute, or use a DataLoader whose batch sampler has a `batch_size`."
        )
    sampler: Any = copy.copy(loader.batch_sampler)
    sampler.batch_size = size
    _update_saved_argument(sampler, "batch_size", size)
    resized = altered(loader, batch_sampler=sampler, batch_size=None if loader.batch_size is None else size)
    for name in ("batch_sampler", "batch_size"):
        _update_saved_argument(resized, name, getattr(resized, name))
    if checks and not batches_plainly(loader):
        with rewindable(loader):
            before, after = largest_batch(loader), largest_batch(resized)
        if after == before == batch_size_of(loader) != size and after < length_of(loader.dataset):
            raise UsageError(
                f"{type(loader.batch_sampler).__name__} gives batches of {after} whatever its `batch_size` is, as it "
                f"has planned them already. Build a new one with {size}."
            )
    return resized


def resized_sources(sources: dict[str, Any], size: int) -> dict[str, Any]:
    """The ready-made loaders among a run's sources, resized. Validation follows if it had the size of training."""
    (stage, first), *others = sources.items()
    if not is_ready_made(first):
        return {}
    sharing = [name for name, other in others if batch_size_of(other) == batch_size_of(first)]
    return {name: _resized(sources[name], size, checks=False) for name in (stage, *sharing)}


def use_resized(trainer: Trainer, sources: dict[str, Any], size: int) -> None:
    """Have the Trainer use resized copies of ready-made loaders, from the next time that it builds its loaders."""
    for stage, source in resized_sources(sources, size).items():
        Stage(trainer, stage).set_source(source)


def _update_saved_argument(obj: Any, name: str, value: object) -> None:
    """Change an argument in Lightning's note of how a loader was built, from which it builds one for DDP."""
    saved = vars(obj)
    if name in saved.get("__pl_saved_kwargs", ()):
        saved["__pl_saved_kwargs"] = saved["__pl_saved_kwargs"] | {name: value}
    elif name in saved.get("__pl_saved_arg_names", ()):
        pairs = zip(saved["__pl_saved_arg_names"], saved["__pl_saved_args"], strict=True)
        saved["__pl_saved_args"] = tuple(value if key == name else old for key, old in pairs)


def altered(loader: Loader, **attributes: Any) -> Any:
    """A copy with no workers running. A shallow one keeps a subclass's own state, which its constructor could not."""
    changed = copy.copy(loader)
    vars(changed).update(attributes)  # a DataLoader refuses `setattr` for these
    vars(changed).pop("_get_iterator", None)  # or a copy of a trial's loader would give the batches of the original
    forget_workers(changed)
    return changed


def batches_plainly(loader: object) -> bool:
    """Whether any samples may share a batch, as they may not under a sampler that groups them."""
    if not isinstance(loader, DataLoader):
        return False
    sampler = batch_sampler_of(loader)
    if not isinstance(sampler, BatchSampler):
        return False
    return type(sampler).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")


def first_batches(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """A batch sampler's batches, up to `MOST_SAMPLES` samples, as it may have no end."""
    count = 0
    for batch in batches:
        yield batch.tolist() if isinstance(batch, Tensor) else list(batch)
        count += len(batch)
        if count >= MOST_SAMPLES:
            return


def largest_batch(loader: DataLoader) -> int:
    """The size of the largest batch that a loader really makes, whatever its `batch_size` says."""
    return max(map(len, first_batches(cast(Iterable[Any], loader.batch_sampler))), default=0)


def repeats_an_epoch(trainer: Trainer) -> bool:
    """Whether the loop is entering an epoch that had begun before the checkpoint that it resumes from."""
    loop = trainer.fit_loop
    restarted = getattr(loop, "restarted_mid_epoch", False) or getattr(loop, "restarted_on_epoch_end", False)
    return bool(restarted) and not _skips_epoch_start(trainer)


def _skips_epoch_start(trainer: Trainer) -> bool:
    """From a checkpoint of an epoch's last batch, Lightning enters the next epoch without its start hooks."""
    loop = trainer.fit_loop
    return bool(getattr(loop, "restarted_mid_epoch", False) and loop.epoch_loop.batch_progress.is_last_batch)


def last_epoch(trainer: Trainer) -> float:
    """The number of the run's last epoch by `max_epochs` and `max_steps`, as a fit starts to train."""
    length = length_of_run(trainer)
    by_steps = length.most_steps / length.epoch if length.epoch < math.inf else math.inf
    epochs = min(length.epochs, by_steps)
    return epochs if epochs == math.inf else trainer.current_epoch + math.ceil(epochs) - 1


def steps_left(trainer: Trainer, position: HookPosition) -> float:
    """The optimizer steps that the fit still has before it, by its epochs alone."""
    loop, accumulation = trainer.fit_loop, trainer.accumulate_grad_batches
    has_loaders = position.method == "fit" and loop._combined_loader is not None  # a finished fit leaves spent ones
    if not has_loaders or loop.max_batches == math.inf or trainer.max_epochs in (None, -1):
        return math.inf
    per_epoch = math.ceil(length_of(loop._combined_loader) / accumulation)
    epochs = trainer.max_epochs - trainer.current_epoch
    if not is_inside_epoch(position):
        return float(per_epoch * epochs)
    batches: Any = loop.epoch_loop.batch_progress.current
    done, is_between_batches = batches.processed // accumulation, batches.processed == batches.ready
    is_over = position.hook == "on_train_epoch_end" or (is_between_batches and not has_batches_left(trainer))
    this_epoch = 0 if is_over else max(0, math.ceil(loop.max_batches / accumulation) - done)  # the data may have shrunk
    return float(this_epoch + per_epoch * (epochs - 1))


def renew_loaders(trainer: Trainer, position: HookPosition, stage: str) -> None:
    """Ask for the loaders of the stage that is running again, and use them from here on."""
    replaces_first = stage == "train" and uses_its_first_iterator(trainer, position)
    with drawing_again(trainer, first_draws(trainer) if replaces_first else None):
        if stage != "train":
            if not position.has_started:
                _restart_evaluation(trainer, stage)
        elif is_inside_epoch(position):
            rebatch(trainer)
            before_next_epoch(trainer, Stage(trainer, "train").recount)
        else:
            Stage(trainer, "train").renew()
            if replaces_first:
                _restart_iterator(trainer)


def renew_between_epochs(trainer: Trainer, position: HookPosition) -> None:
    """As `renew_loaders` does for training, but an epoch that is under way ends with the loaders that it has."""
    if is_inside_epoch(position):
        before_next_epoch(trainer, functools.partial(_renew_quietly, trainer))
    else:
        renew_loaders(trainer, position, "train")


def before_next_epoch(trainer: Trainer, action: Callable[[], object]) -> None:
    before_next(trainer, trainer.fit_loop, "on_advance_start", action)


def _renew_quietly(trainer: Trainer) -> None:
    with drawing_nothing(trainer):
        Stage(trainer, "train").renew()


class Draws(NamedTuple):
    """The random generators before the first training loaders were built and started, and after that."""

    before: UndoLog
    after: UndoLog


@attrs.define(eq=False)
class _FirstLoaders(RunPatch):
    draws: Draws | None = None

    def __call__(self) -> None:
        before = self.draws or _generators(self.trainer)
        self.original()
        self.draws = before if isinstance(before, Draws) else Draws(before, _generators(self.trainer))


def watch_first_loaders(trainer: Trainer) -> None:
    """Note the generators as the first loaders are built. `estimated_stepping_batches` does that before a search."""
    _FirstLoaders(trainer, trainer.fit_loop, "setup_data").install()


def first_draws(trainer: Trainer) -> Draws | None:
    first = _FirstLoaders.on(trainer.fit_loop, "setup_data")
    return first.draws if first else None


def drawing_nothing(trainer: Trainer) -> AbstractContextManager[None]:
    """Take back a block's random draws. A run by hand builds its loaders and optimizers once, and so draws once."""
    return drawing_again(trainer, None)


@contextmanager
def drawing_again(trainer: Trainer, earlier: Draws | None) -> Iterator[None]:
    """Have a block draw in place of an earlier one. Only a generator that has been used since then is put back."""
    log = _generators(trainer)
    if earlier is not None:
        left = {id(each.obj): each.saved for each in earlier.after.generators}
        log.generators = [each for each in log.generators if _as_text(each.saved) != _as_text(left.get(id(each.obj)))]
        earlier.before.put_back_rngs()
    try:
        yield
    finally:
        log.put_back_rngs()


def _as_text(state: Any) -> str:
    return repr(state and state.to_json())


def _generators(trainer: Trainer) -> UndoLog:
    held = global_rngs(trainer), trainer.lightning_module, trainer.datamodule, passed_loaders(trainer)
    return UndoLog(generators=look_at(trainer, *held).generators)


def renew_validation_loaders(trainer: Trainer) -> None:
    if not (trainer.validating or trainer.sanity_checking):
        Stage(trainer, "val").renew()
        return
    loop = Stage(trainer, "val").loop  # this pass is under way, and the next has the new size
    before_next(trainer, loop, "setup_data", functools.partial(setattr, loop, "_combined_loader", None))


def uses_its_first_iterator(trainer: Trainer, position: HookPosition) -> bool:
    """Whether the next epoch will use the iterator that Lightning made as it built the loaders."""
    loop = trainer.fit_loop
    if loop._combined_loader is None or not position.is_ahead("on_train_epoch_start"):
        return False
    resumed = loop.restarting or getattr(loop, "is_resuming", False)
    return bool(position.hook != "on_train_epoch_start" or trainer.current_epoch == 0 or resumed)


def _restart_iterator(trainer: Trainer) -> None:
    loop = Stage(trainer, "train").loop
    iter(loop._data_fetcher)
    if _skips_epoch_start(trainer):  # Lightning tells by this count that the checkpoint's epoch was complete
        loop.epoch_loop.batch_progress.current.completed = loop.max_batches


def _restart_evaluation(trainer: Trainer, stage: str) -> None:
    """Rebuild the loaders of `validate`, `test` or `predict` in a start hook, before the loop reads them."""
    loop = Stage(trainer, stage).loop
    if loop._combined_loader is not None:
        loop.setup_data()
        loop.reset()


def is_stuck_in_epoch(
    trainer: Trainer, position: HookPosition | None = None, *, changes_accumulation: bool = False
) -> bool:
    """Whether an epoch is under way that a new batch size would have to wait for. The `position` is now by default."""
    return is_inside_epoch(position or hook_position(trainer)) and (changes_accumulation or not can_rebatch(trainer))


def update_progress_bar(trainer: Trainer) -> None:
    """Give the bar the epoch's new length, which it reads only as the epoch starts."""
    bar: Any = trainer.progress_bar_callback
    if trainer.state.fn != "fit" or trainer.num_training_batches == float("inf"):
        return
    if (tqdm := getattr(bar, "_train_progress_bar", None)) is not None:
        tqdm.total = bar.total_train_batches
    elif getattr(bar, "train_progress_bar_id", None) is not None and bar.progress is not None:
        bar.progress.update(bar.train_progress_bar_id, total=bar.total_train_batches)
