"""Have a restarted run's metrics follow a script that now logs or collects others."""

import functools
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from snapshot.adapter.loops import logged_results
from snapshot.interface import Local, Trainer, before_next, module_for, patched

_OF_THE_DISPLAY = ("prog_bar", "logger", "on_step")  # arguments of `self.log` that no running sum depends on


def following_new_metrics(trainer: Trainer, *, is_edited: bool) -> AbstractContextManager[object]:
    """A context for the rest of a fit whose snapshot has just been put back."""
    for module in trainer.lightning_module.modules() if is_edited else ():
        if hasattr(module, "compute_groups") and hasattr(module, "_groups"):
            _ungroup(module)
    training, validation, *_ = logged_results(trainer)
    loop = trainer.fit_loop.epoch_loop.val_loop
    forget = functools.partial(_forget_renamed, trainer, validation, set(validation))
    before_next(trainer, loop, "reset", lambda: before_next(trainer, loop, "_on_evaluation_end", forget))
    patches, refusal = ExitStack(), module_for(trainer, "utilities.exceptions").MisconfigurationException
    for results in (training, validation):
        log = functools.partial(_log_as_it_is_now, results, set(results), refusal)
        patches.enter_context(patched(results, "log", Local(torch.compiler.disable(log))))
    return patches


def _log_as_it_is_now(
    results: Any, restored: set[str], refusal: type[Exception], hook: str, name: str, value: Any, **arguments: Any
) -> None:
    """Lightning refuses a second set of arguments for a name, and the first may be those of the last start."""
    log = functools.partial(type(results).log, results, hook, name, value, **arguments)
    try:
        log()
    except refusal:
        keys = restored & results.keys() & {f"{hook}.{name}", f"{hook}.{name}.{results.dataloader_idx}"}
        restored -= keys
        for key in keys:
            vars(results[key].meta).update({each: arguments[each] for each in _OF_THE_DISPLAY})
        try:
            log()
        except refusal:
            for key in keys:
                del results[key]
            log()


def _forget_renamed(trainer: Trainer, results: Any, restored: set[str]) -> None:
    """Drop the old values if validation logs new names in their place, or callbacks would monitor them for ever."""
    if results.keys() <= restored:
        return
    stale, fresh = set[str](), set[str]()
    for metric in results.values():
        (stale if metric.has_reset else fresh).update(results._forked_name(metric, False))
    for name in stale - fresh:
        trainer.callback_metrics.pop(name, None)


def _ungroup(collection: Any) -> None:
    """A MetricCollection updates one of each group of members that had equal states. Have it compare them again."""
    groups = [[name for name in group if name in collection._modules] for group in collection._groups.values()]
    if groups:
        collection._groups = dict(enumerate(filter(None, groups)))
        collection.values(copy_state=True)  # or they would go on sharing their tensors
        collection._groups = {number: [name] for number, name in enumerate(collection._modules)}
        collection._groups_checked = False
