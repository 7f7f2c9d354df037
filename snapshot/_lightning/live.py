"""Change a run that is under way: act between its hooks, and give it loaders of another batch size."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import attrs

from snapshot._lightning import loaders
from snapshot._lightning.moments import Moment, between_hooks
from snapshot._lightning.names import is_a, module_for
from snapshot._lightning.shadows import next_call
from snapshot.graph.shapes import Unwalked

# When: the path to an object, its method that comes next, and the hook that every owner has just had.
_MOMENTS = {
    "epoch": ("fit_loop", "advance", "on_train_epoch_start"),
    "fetch": ("fit_loop.epoch_loop", "advance", "on_train_batch_end"),
    "step": ("strategy", "on_train_batch_start", "on_train_batch_start"),
    "epoch end": ("fit_loop", "on_advance_end", "on_train_batch_end"),
}


@attrs.define(eq=False)
class _Before(Unwalked):
    """A class, not a closure, since a Trainer is pickled to spawn ranks."""

    trainer: Any
    owner: Any
    when: str
    action: Callable[[Any], None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, method, hook = _MOMENTS[self.when]
        between_hooks(self.trainer, hook, lambda: self.action(self.trainer))
        return getattr(type(self.owner), method)(self.owner, *args, **kwargs)


def before_every(trainer: Any, when: str, action: Callable[[Any], None]) -> None:
    """Call `action(trainer)` after all hooks, so that the order of the callbacks does not matter."""
    path, method, _ = _MOMENTS[when]
    owner = operator.attrgetter(path)(trainer)
    vars(owner).setdefault(method, _Before(trainer, owner, when, action))


def no_longer_before(trainer: Any, *whens: str) -> None:
    for path, method, _ in (_MOMENTS[when] for when in whens):
        attributes = vars(operator.attrgetter(path)(trainer))
        if isinstance(attributes.get(method), _Before):
            del attributes[method]


def before_training(trainer: Any, action: Callable[[], None]) -> None:
    """Call an action once, when a checkpoint has been loaded in full and no batch has run."""
    next_call(trainer, "_run_sanity_check", before=lambda: between_hooks(trainer, "on_fit_start", action))


def before_first_loaders(trainer: Any, action: Callable[[], None]) -> None:
    next_call(trainer.fit_loop, "setup_data", before=action)


def repeats_an_epoch(trainer: Any) -> bool:
    """Whether the loop is entering an epoch that had begun before the checkpoint that it resumes from."""
    loop = trainer.fit_loop
    restarted = getattr(loop, "restarted_mid_epoch", False) or getattr(loop, "restarted_on_epoch_end", False)
    return bool(restarted) and not _skips_epoch_start(trainer)


def _skips_epoch_start(trainer: Any) -> bool:
    """From a checkpoint of an epoch's last batch, Lightning enters the next epoch without its start hooks."""
    loop = trainer.fit_loop
    return bool(getattr(loop, "restarted_mid_epoch", False) and loop.epoch_loop.batch_progress.is_last_batch)


def is_inside_epoch(moment: Moment) -> bool:
    return moment.method == "fit" and not moment.is_ahead("on_train_epoch_start") and moment.hook != "on_train_end"


def has_batches_left(trainer: Any) -> bool:
    return not trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def steps_left(trainer: Any, moment: Moment) -> float:
    """The optimizer steps that the fit still has before it, by its epochs alone."""
    loop, accumulation = trainer.fit_loop, trainer.accumulate_grad_batches
    has_loaders = moment.method == "fit" and loop._combined_loader is not None  # a finished fit leaves spent ones
    if not has_loaders or loop.max_batches == math.inf or trainer.max_epochs in (None, -1):
        return math.inf
    per_epoch, epochs = math.ceil(len(loop._combined_loader) / accumulation), trainer.max_epochs - trainer.current_epoch
    if not is_inside_epoch(moment):
        return float(per_epoch * epochs)
    done = loop.epoch_loop.batch_progress.current.processed // accumulation
    this_epoch = math.ceil(loop.max_batches / accumulation) - done if moment.hook != "on_train_epoch_end" else 0
    return float(this_epoch + per_epoch * (epochs - 1))


def renew_loaders(trainer: Any, stage: str) -> None:
    """Ask for a stage's loaders again, and put them in place without starting an iterator, which would draw."""
    loop = loaders.loop_of(trainer, stage)
    if loop._combined_loader is None:
        return
    connector, states = module_for(trainer, "trainer.connectors.data_connector"), module_for(trainer, "trainer.states")
    running = states.RunningStage.TRAINING if stage == "train" else states.RunningStage.VALIDATING
    combined = connector._request_dataloader(loop._data_source)
    if not is_a(combined, "CombinedLoader"):
        combined = type(loop._combined_loader)(combined)
    if trainer.overfit_batches > 0:
        connector._resolve_overfit_batches(combined, running)
    fresh = [
        connector._process_dataloader(trainer, states.TrainerFn.FITTING, running, each) for each in combined.flattened
    ]
    for loader in fresh:
        module_for(trainer, "loops.fit_loop")._set_sampler_epoch(
            loader, trainer.fit_loop.epoch_progress.current.processed
        )
    loaders.use_loaders(trainer, stage, fresh)


def renew_validation_loaders(trainer: Any) -> None:
    if not (trainer.validating or trainer.sanity_checking):
        renew_loaders(trainer, "val")
        return
    loop = loaders.loop_of(trainer, "val")  # this pass is under way, and the next has the new size
    next_call(loop, "setup_data", before=lambda: setattr(loop, "_combined_loader", None))


def uses_its_first_iterator(trainer: Any, moment: Moment) -> bool:
    """Lightning makes an iterator as it builds the loaders, and uses that one for the first epoch of a run."""
    loop = trainer.fit_loop
    if loop._combined_loader is None or not moment.is_ahead("on_train_epoch_start"):
        return False
    resumed = loop.restarting or getattr(loop, "is_resuming", False)
    return bool(moment.hook != "on_train_epoch_start" or trainer.current_epoch == 0 or resumed)


def restart_iterator(trainer: Any) -> None:
    loop = trainer.fit_loop
    iter(loop._data_fetcher)
    if _skips_epoch_start(trainer):  # Lightning tells by this count that the checkpoint's epoch was complete
        loop.epoch_loop.batch_progress.current.completed = loop.max_batches


def restart_evaluation(trainer: Any, stage: str) -> None:
    """For the start hooks of `validate`, `test` and `predict`: the loop reads its fetcher only after them."""
    loop = loaders.loop_of(trainer, stage)
    if loop._combined_loader is not None:
        loop.setup_data()
        loop.reset()


def can_rebatch(trainer: Any) -> bool:
    iterators = loaders.live_iterators(trainer)
    return (
        len(iterators) == 1
        and getattr(iterators[0], "_auto_collation", False)
        and not hasattr(iterators[0], "state_dict")
    )


def finish_epoch_with_new_loaders(trainer: Any, size_of: Callable[[Any], int | None]) -> None:
    """Renew the loaders in mid-epoch. The live iterator goes on, and hands out what it has left in new batches."""
    loop = trainer.fit_loop
    total, begun = loop.max_batches, loop.epoch_loop.batch_progress.current.ready
    goes_on, (old, *_) = has_batches_left(trainer), loop._combined_loader.flattened
    renew_loaders(trainer, "train")
    new_size = size_of(loop._combined_loader.flattened[0])
    if goes_on and new_size is not None:
        total = _rebatch(loaders.live_iterators(trainer)[0], old, new_size, begun, total)
    loaders.set_epoch_length(trainer, total)
    next_call(loop, "on_advance_start", before=lambda: loaders.recount(trainer, "train"))


def _rebatch(iterator: Any, old: Any, size: int, begun: int, total: float) -> float:
    """Return the new number of batches in the epoch. Those that workers are already loading keep their size."""
    source, drops_last = iterator._sampler_iter, old.batch_sampler.drop_last
    asked = min(total, getattr(iterator, "_send_idx", iterator._num_yielded))
    batches = source if total == math.inf else itertools.islice(source, int(total - asked))
    samples = itertools.chain.from_iterable(batches)
    regrouped = iter(lambda: list(itertools.islice(samples, size)), [])
    if total == math.inf:
        iterator._sampler_iter = regrouped
        return total
    if hasattr(old.dataset, "__iter__"):  # its sampler only counts, and does not know where the data ends
        samples = itertools.islice(samples, max(0, len(old.dataset) - int(asked) * old.batch_sampler.batch_size))  # type: ignore[assignment]
    rest = [batch for batch in regrouped if len(batch) == size or not drops_last]
    iterator._sampler_iter = iter(rest)
    return max(begun, asked + len(rest))


def update_progress_bar(trainer: Any) -> None:
    """A bar reads its total as the epoch starts."""
    bar = trainer.progress_bar_callback
    if trainer.state.fn != "fit" or trainer.num_training_batches == float("inf"):
        return
    if (tqdm := getattr(bar, "_train_progress_bar", None)) is not None:
        tqdm.total = bar.total_train_batches
    elif getattr(bar, "train_progress_bar_id", None) is not None and bar.progress is not None:
        bar.progress.update(bar.train_progress_bar_id, total=bar.total_train_batches)
