"""The one routine behind every facade: search, apply, and say so."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import attrs

from finders.common.attribute import Attribute
from finders.common.constructors import left_behind
from finders.common.finder import Aims, Applied, Call, Finder
from finders.common.options import Options
from finders.common.report import Report, found_with, summary_of
from finders.common.request import Request
from finders.live.announce import log_answer, say
from finders.live.likely_settings import pointing_at_settings
from finders.table import FINDERS
from finders.trial.deadline import Deadline
from finders.trial.in_trial import is_trial_or_replay
from finders.trial.loops import has_checkpoint_pending
from finders.trial.progress import telling_if_interrupted
from snapshot import UsageError
from snapshot.adapter import Trainer
from snapshot.interface import listing, pending_resume, remember, warn


@attrs.frozen
class Search:
    """A finder with its arguments."""

    finder: Finder[Any, Any]
    options: Options
    applies: bool = True


class SearchMemory:
    """A callback that knows the answers which an earlier start of the same script got before its fit."""

    def note_untuned(self, values: dict[str, Any]) -> None:
        """The attributes that a search is about to replace."""
        raise NotImplementedError

    def once(self, trainer: Trainer, finder: Finder[Any, Any], find: Callable[[], Report]) -> Report:
        raise NotImplementedError


def search_for(name: str, arguments: object, where: str, method: str | None = "fit") -> Search:
    """From a dict of the user's, which is called `where`."""
    finder, applies = FINDERS[name], True
    if finder.needs_training and method != "fit":
        raise UsageError(f"method={method!r} trains nothing. method='fit' is the only valid one for a {finder.title}.")
    if finder.takes_update_attr and isinstance(arguments, Mapping):
        arguments = dict(arguments)
        applies = bool(arguments.pop("update_attr", True))
    return Search(finder, finder.options.of(arguments, where), applies)


def searches_for(trainer: Trainer, given: Mapping[str, Any], method: str) -> list[Search]:
    """Those that the Trainer's flags and the `<name>_kwargs` in `given` ask for, or else the usual ones."""
    asked: dict[str, object] = {}
    for name, finder in FINDERS.items():
        flag, arguments = getattr(trainer, finder.flag or "", False), given.get(f"{name}_kwargs")
        if arguments is not None and not hasattr(arguments, "keys"):
            asked[name] = arguments  # to be refused by name
        elif flag or arguments is not None:
            asked[name] = (finder.from_flag(flag) if isinstance(flag, str) else {}) | dict(arguments or {})
    return [search_for(name, each, f"{name}_kwargs", method) for name, each in (asked or _usual(method)).items()]


def advice_on(searches: Sequence[Search], method: str) -> str:
    """For a call that runs only some of the usual finders."""
    names = [search.finder.name for search in searches]
    left = [f"`{name}_kwargs={json.dumps(each)}`" for name, each in _usual(method).items() if name not in names]
    found = " and the ".join(search.finder.title for search in searches)
    return (
        f"Only the {found} {'were' if searches[1:] else 'was'} tuned. For more, add {' and '.join(left)}."
        if left
        else ""
    )


def _usual(method: str) -> dict[str, object]:
    usable = (finder for finder in FINDERS.values() if method == "fit" or not finder.needs_training)
    return {finder.name: finder.by_default for finder in usable if finder.by_default is not None}


def is_skipped(trainer: Trainer, what: str) -> bool:
    if trainer.fast_dev_run:
        warn(f"Skipping {what} since `fast_dev_run` is enabled.")
    return bool(trainer.fast_dev_run)


def run_searches(
    request: Request, searches: Sequence[Search], time_limit: float | None = None, aims: Aims | None = None
) -> dict[str, Any]:
    """Each result, by the finder's name. If any search fails, nothing is applied."""
    aims = _shared_out(aims or Aims(), searches, request.method)
    with pointing_at_settings(request, {each.finder.name: each.options.given() for each in searches}):
        return _search_and_apply(request, searches, time_limit, aims)


def _search_and_apply(
    request: Request, searches: Sequence[Search], time_limit: float | None, aims: Aims
) -> dict[str, Any]:
    trainer, deadline = request.trainer, Deadline.after(time_limit)
    if is_trial_or_replay(trainer):
        return {each.finder.name: each.finder.find(request, each.options, Call()) for each in searches}
    options = {each.finder.name: each.options for each in searches}
    applying = [each.finder.name for each in searches if each.applies]
    results: dict[str, Report] = {}
    outcomes = []
    names = [name for each in searches if each.applies for name in each.finder.targets(request, each.options).values()]
    before = {each: each.read() for each in (Attribute(name, request.model, request.datamodule) for name in names)}
    memory = next((each for each in trainer.callbacks if isinstance(each, SearchMemory)), None)
    if memory is not None and request.live.method is None:
        memory.note_untuned({setting.name: setting.value() for setting in before if setting.exists})
    with ExitStack() as undo, telling_if_interrupted(trainer, lambda: " ".join(map(summary_of, results.values()))):
        if len(searches) > 1:
            undo.callback(remember(trainer, request.model, request.datamodule, trainer).put_back)
        for later in searches[1:]:
            if later.applies and later.finder.prepare is not None:
                later.finder.prepare(request, later.options)
        for search in searches:
            finder = search.finder
            if search.applies:
                _check_will_last(trainer, finder)
            timed = _until(search.options, deadline)
            call = Call(search.applies, options, dict(results), applying, aims)
            find = functools.partial(_find, finder, request, timed, call)
            is_for_a_fit = search.applies and request.live.method is None and request.method == "fit"
            results[finder.name] = result = memory.once(trainer, finder, find) if memory and is_for_a_fit else find()
            left_alone = Applied(request, [], "It was not applied, as `update_attr` is False.")
            outcomes.append(finder.apply(request, timed, result) if search.applies else left_alone)
            request = outcomes[-1].request
        undo.pop_all()
    for search, result, applied in zip(searches, results.values(), outcomes, strict=True):
        say(request, result, applied)
        if search.applies:
            log_answer(request, result)
    for setting, value in before.items():
        if paths := left_behind(setting, value, but=names):
            warn(
                f"`__init__` works out {listing(paths)} from `{setting.name}`, and that has not followed the answer. "
                f"Read `{setting.name}` where you use it, or build the object again with the tuned value."
            )
    return results


def _find(finder: Finder[Any, Any], request: Request, options: Options, call: Call) -> Report:
    for earlier in call.results.values():
        if finder.name in found_with(earlier):
            return found_with(earlier)[finder.name]
    return finder.find(request, options, call)


def _shared_out(aims: Aims, searches: Sequence[Search], method: str) -> Aims:
    """Searches that take a budget get equal parts. What no search would heed is refused."""
    count = sum(each.options.has_a_budget for each in searches) if method == "fit" else 0
    remedy = 'Leave it out, or add `scale_batch_size_kwargs={"mode": "efficient"}` as a bare `tune()` has it.'
    if aims.budget is not None and not count:
        raise UsageError(f"budget={aims.budget!r} is for searches by shortened runs, and this call has none. {remedy}")
    can_judge = count or (aims.monitor is not None and any(each.finder.name == "lr_find" for each in searches))
    if (aims.monitor is not None or aims.maximize) and not can_judge:
        raise UsageError(f"No search of this call goes by monitor={aims.monitor!r} or `maximize`. {remedy}")
    return aims if aims.budget is None else attrs.evolve(aims, budget=aims.budget / count)


def _until(options: Options, deadline: Deadline) -> Options:
    left = min(max(deadline.seconds_left, 1e-9), options.time_limit or math.inf)
    return attrs.evolve(options, time_limit=None if left == math.inf else left)


def _check_will_last(trainer: Trainer, finder: Finder[Any, Any]) -> None:
    if pending_resume(trainer) is not None or (finder.is_in_checkpoints and has_checkpoint_pending(trainer)):
        raise UsageError(
            f"This Trainer is about to continue a run, whose state would overwrite a {finder.title} that is applied "
            "now. Tune inside the fit, with LearningRateFinder or BatchSizeFinder and their `epochs=`."
        )
