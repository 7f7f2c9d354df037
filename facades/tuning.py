"""The one routine behind every facade: search, apply, and say so."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import attrs

from facades.announce import log_answer, say
from facades.asking import Search
from finders.common.constructors import left_behind
from finders.common.finder import Aims, Applied, Call, Finder
from finders.common.options import Options
from finders.common.report import Report, found_with, summary_of
from finders.likely_settings import pointing_at_settings
from finders.trial.progress import telling_if_interrupted
from finders.trial.stopping import Deadline
from snapshot import UsageError
from snapshot.interface import Trainer, has_pending_resume, listing, remember, warn
from snapshot.live.attribute import Attribute
from snapshot.live.in_trial import is_trial_or_replay
from snapshot.live.request import Request
from snapshot.live.run_state import has_checkpoint_pending


class SearchMemory:
    """A callback that knows the answers which an earlier start of the same script got before its fit."""

    def note_untuned(self, values: dict[str, Any]) -> None:
        """Remember the attributes that a search is about to replace."""
        raise NotImplementedError

    def once(self, trainer: Trainer, finder: Finder[Any, Any], find: Callable[[], Report]) -> Report:
        """The stored result of this search, or else that of `find()`, which is then stored."""
        raise NotImplementedError


def run_searches(
    request: Request, searches: Sequence[Search], time_limit: float | None = None, aims: Aims | None = None
) -> dict[str, Any]:
    """Run and apply the searches, and return the results by name. If any search fails, nothing is applied."""
    aims = _shared_out(aims or Aims(), searches, request.method)
    if is_trial_or_replay(request.trainer):
        return {each.finder.name: each.finder.find(request, each.options, Call()) for each in searches}
    with pointing_at_settings(request, {each.finder.name: each.options.given() for each in searches}):
        settings = _settings_of(request, searches)
        before = [setting.read() for setting in settings]
        if memory := _memory_of(request):
            memory.note_untuned({setting.name: setting.value() for setting in settings if setting.exists})
        results, outcomes = _search_and_apply(request, searches, Deadline.after(time_limit), aims)
    request = outcomes[-1].request
    for search, applied in zip(searches, outcomes, strict=True):
        say(request, results[search.finder.name], applied)
        if search.applies:
            log_answer(request, results[search.finder.name])
    for setting, value in zip(settings, before, strict=True):
        if paths := left_behind(setting, value, but=[each.name for each in settings]):
            warn(
                f"`__init__` works out {listing(paths)} from `{setting.name}`, and that has not followed the answer. "
                f"Read `{setting.name}` where you use it, or build the object again with the tuned value."
            )
    return results


def _search_and_apply(
    request: Request, searches: Sequence[Search], deadline: Deadline, aims: Aims
) -> tuple[dict[str, Report], list[Applied]]:
    """Apply each answer before the next search, and take all back if one fails."""
    trainer = request.trainer
    asked = [each.options for each in searches]
    to_apply = [each.options for each in searches if each.applies]
    results: dict[str, Report] = {}
    outcomes = []
    with ExitStack() as undo, telling_if_interrupted(trainer, lambda: " ".join(map(summary_of, results.values()))):
        if len(searches) > 1:
            undo.callback(remember(trainer, request.model, request.datamodule, trainer).put_back)
        for later in searches[1:]:
            if later.applies:
                later.finder.applier.prepare(request, later.options)
        for search in searches:
            search = attrs.evolve(search, options=_until(search.options, deadline))
            result = _find(request, search, Call(search.applies, asked, to_apply, aims), results)
            results[search.finder.name] = result
            if search.applies:
                applied = search.finder.applier.apply(request, search.options, result)
            else:
                applied = Applied(request, [], "It was not applied, as `update_attr` is False.")
            outcomes.append(applied)
            request = applied.request
        undo.pop_all()
    return results, outcomes


def _find(request: Request, search: Search, call: Call, earlier: Mapping[str, Report]) -> Report:
    """One result: from an earlier search of this call, from an earlier start of the script, or by searching."""
    finder = search.finder

    def find() -> Report:
        for result in earlier.values():
            if finder.name in found_with(result):
                return found_with(result)[finder.name]
        return finder.find(request, search.options, call)

    if not search.applies:
        return find()
    _check_will_last(request.trainer, finder)
    memory = _memory_of(request)
    if memory is None or request.method != "fit":
        return find()
    return memory.once(request.trainer, finder, find)


def _settings_of(request: Request, searches: Sequence[Search]) -> list[Attribute]:
    """The attributes that the answers will replace."""
    targets = [each.finder.applier.targets(request, each.options) for each in searches if each.applies]
    return [Attribute(name, request.model, request.datamodule) for each in targets for name in each.values()]


def _memory_of(request: Request) -> SearchMemory | None:
    """The callback that remembers answers across starts. Only a search before the run uses it."""
    if request.live.method is not None:
        return None
    return next((each for each in request.trainer.callbacks if isinstance(each, SearchMemory)), None)


def _shared_out(aims: Aims, searches: Sequence[Search], method: str) -> Aims:
    """Divide the budget equally among the searches that take one. What no search would heed is refused."""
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
    if has_pending_resume(trainer) or (finder.applier.is_in_checkpoints and has_checkpoint_pending(trainer)):
        raise UsageError(
            f"This Trainer is about to continue a run, whose state would overwrite a {finder.title} that is applied "
            "now. Tune inside the fit, with LearningRateFinder or BatchSizeFinder and their `epochs=`."
        )
