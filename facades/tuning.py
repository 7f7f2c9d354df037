"""The one routine behind every facade: search, apply, and say so."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import attrs

from facades.announce import Outcome, log_answer, say
from facades.asking import Search
from finders.batch_size.find import SizeOptions
from finders.comparison.find import CompareOptions
from finders.learning_rate.find import RateOptions
from finders.options import Aims, Call, Options
from finders.results import Report, found_with, summary_of
from finders.settings import pointing_at_settings
from finders.trial.progress import telling_if_interrupted
from finders.trial.stopping import Deadline
from snapshot import UsageError
from snapshot.interface import Trainer, has_pending_resume, listing, remember
from snapshot.live.apply import Applied, apply, name_of
from snapshot.live.attribute import Attribute
from snapshot.live.constructors import used_up
from snapshot.live.in_trial import is_trial_or_replay
from snapshot.live.rate_change import ready_made_optimizers
from snapshot.live.rates import USUAL_NAMES
from snapshot.live.request import Request
from snapshot.live.run_state import has_checkpoint_pending

_USUAL = ("batch_size", *USUAL_NAMES)


class SearchMemory:
    """A callback that knows the answers which an earlier start of the same script got before its fit."""

    def note_untuned(self, values: dict[str, Any]) -> None:
        """Remember the attributes that a search is about to replace."""
        raise NotImplementedError

    def once(self, trainer: Trainer, options: Options, find: Callable[[], Report]) -> Report:
        """The stored result of this search, or else that of `find()`, which is then stored."""
        raise NotImplementedError


def run_searches(
    request: Request,
    searches: Sequence[Search],
    time_limit: float | None = None,
    aims: Aims | None = None,
    within: frozenset[str] | None = None,
) -> dict[str, Any]:
    """Run and apply the searches, and return the results by name. If any search fails, nothing is applied.

    Each answer is applied before the next search. `within` has the attributes that a bare `tune` may choose from.
    """
    trainer, deadline = request.trainer, Deadline.after(time_limit)
    call = _call_of(searches, aims or Aims(), request.method, within)
    if is_trial_or_replay(trainer):
        return {each.name: each.options.find(request, Call()) for each in searches}
    results: dict[str, Report] = {}
    outcomes = []
    with (
        ExitStack() as undo,
        pointing_at_settings(request),
        telling_if_interrupted(trainer, lambda: " ".join(map(summary_of, results.values()))),
    ):
        if len(searches) > 1:
            undo.callback(remember(trainer, request.model, request.datamodule, trainer).put_back)
        _check_can_apply(request, [each for each in searches if each.applies])
        _give_a_rate_to_start_with(request, searches[1:])
        for search in searches:
            find = _way_to_find(request, search, attrs.evolve(call, applies=search.applies), deadline, results)
            results[search.name] = result = find()
            outcomes.append(Outcome(result, applied := _apply(request, search, result), search.applies))
            request = applied.request
        undo.pop_all()
    say(trainer, outcomes)
    for outcome in (each for each in outcomes if each.is_applied):
        log_answer(request, outcome.result)
    return results


def _way_to_find(
    request: Request, search: Search, call: Call, deadline: Deadline, earlier: dict[str, Report]
) -> Callable[[], Report]:
    """A result comes from an earlier search of this call, from an earlier start of the script, or from a search."""
    left = min(max(deadline.seconds_left, 1e-9), search.options.time_limit or math.inf)
    options = attrs.evolve(search.options, time_limit=None if left == math.inf else left)
    known = next((found_with(each)[search.name] for each in earlier.values() if search.name in found_with(each)), None)
    find = functools.partial(options.find, request, call) if known is None else lambda: known
    memory = _memory_of(request)
    if memory is None or not search.applies or request.method != "fit":
        return find
    return functools.partial(memory.once, request.trainer, options, find)


def _apply(request: Request, search: Search, result: Report) -> Applied:
    if not search.applies:
        return Applied(request, [], "It was not applied, as `update_attr` is False.")
    values = search.options.values(result)
    _note_untuned(request, [name for key in values if (name := name_of(key))])
    return apply(request, values) if values else Applied(request, [])


def _call_of(searches: Sequence[Search], aims: Aims, method: str, within: frozenset[str] | None) -> Call:
    """What the searches know of each other. They share the budget equally, and what none would heed is refused."""
    by_name: dict[str, Any] = {each.name: each for each in searches}
    rates, sizes = by_name.get(RateOptions.name), by_name.get(SizeOptions.name)
    count = sum(each.options.has_a_budget for each in searches) if method == "fit" else 0
    remedy = 'Leave it out, or add `scale_batch_size_kwargs={"mode": "efficient"}` as a bare `tune()` has it.'
    if aims.budget is not None and not count:
        raise UsageError(f"budget={aims.budget!r} is for searches by shortened runs, and this call has none. {remedy}")
    if (aims.monitor is not None or aims.maximize) and not (count or (rates and aims.monitor is not None)):
        raise UsageError(f"No search of this call goes by monitor={aims.monitor!r} or `maximize`. {remedy}")
    return Call(
        aims if aims.budget is None else attrs.evolve(aims, budget=aims.budget / count),
        is_bare=searches[0].is_bare,
        rate_options=rates and rates.options,
        applies_rate=bool(rates and rates.applies),
        memory_limit=sizes and sizes.options.memory_limit,
        within=within,
    )


def _check_can_apply(request: Request, searches: Sequence[Search]) -> None:
    """Refuse, before any step, an answer that could not be written, would not last, or would leave others behind."""
    trainer = request.trainer
    names = [name for each in searches for name in each.options.attributes(request).values()]
    _note_untuned(request, names)
    for search in searches:
        is_in_checkpoints = isinstance(search.options, RateOptions | CompareOptions)
        if has_pending_resume(trainer) or (is_in_checkpoints and has_checkpoint_pending(trainer)):
            raise UsageError(
                f"This Trainer is about to continue a run, whose state would overwrite the {search.options.title} "
                "that is applied now. Tune inside the fit, with LearningRateFinder or BatchSizeFinder and their "
                "`epochs=`."
            )
        for name in search.options.attributes(request).values():
            attribute = Attribute(name, request.model, request.datamodule)
            is_named = not search.is_bare or name not in _USUAL or name == getattr(search.options, "attr_name", None)
            if not is_named:  # the search leaves it, and says why
                continue
            attribute.check_writable()
            if attribute.exists and (paths := used_up(attribute, but=names)):
                raise UsageError(
                    f"`__init__` has worked out {listing(paths)} from `{name}`, and that would not follow an answer. "
                    f"Work it out from `self.{name}` where you use it or in `setup`. Or search with `finders`, which "
                    "apply nothing, and build the object again with the answer."
                )


def _give_a_rate_to_start_with(request: Request, later: Sequence[Search]) -> None:
    """Refuse a rate with nowhere to go before other finders train, and replace a None, which would break them."""
    for search in later:
        if not (isinstance(options := search.options, RateOptions) and search.applies):
            continue
        attribute, is_unbuilt = options.attribute(request), request.moment.is_ahead("configure_optimizers")
        if attribute is not None and attribute.read() is None:
            attribute.write(options.min_lr or 1e-3)
        elif attribute is None and is_unbuilt and not search.is_bare and not ready_made_optimizers(request).optimizers:
            raise Attribute("lr", request.model).missing("attr_name", "`lr` or `learning_rate`")


def _note_untuned(request: Request, names: list[str]) -> None:
    if memory := _memory_of(request):
        attributes = [Attribute(name, request.model, request.datamodule) for name in names]
        memory.note_untuned({each.name: each.value() for each in attributes if each.exists})


def _memory_of(request: Request) -> SearchMemory | None:
    """The callback that remembers answers across starts. Only a search before the run uses it."""
    if request.live.method is not None:
        return None
    return next((each for each in request.trainer.callbacks if isinstance(each, SearchMemory)), None)
