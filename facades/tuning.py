"""The one routine behind every facade: see which searches a call asks for, run them, apply the answers, and say so."""

import collections
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import attrs

from finders.batch_size.find import SizeOptions
from finders.batch_size.search import MODES
from finders.comparison import CompareOptions
from finders.learning_rate.find import RateOptions
from finders.num_workers.find import WorkerOptions
from finders.results import Report, aligned, has_matplotlib, portable, shown
from finders.search import Aims, Call, Options
from finders.settings import pointing_at_settings
from finders.trial.output import telling_if_interrupted
from finders.trial.ranks import Deadline
from snapshot import UsageError
from snapshot.interface import (
    Trainer,
    has_pending_resume,
    hyperparameters_of,
    is_a,
    listing,
    remember,
    rng_kept,
    warn,
    whole,
)
from snapshot.live.apply import Applied, apply, apply_after_resume, names_of
from snapshot.live.attribute import Attribute, missing_rate
from snapshot.live.constructor import used_up
from snapshot.live.optimizers import ready_made_optimizers
from snapshot.live.rates import USUAL_NAMES
from snapshot.live.run_state import Request, has_checkpoint_pending, tell
from snapshot.live.side_effects import is_trial_or_replay

Arguments = dict[type[Options], dict[str, Any]]  # for each search of a call
FLAGS = ("auto_scale_batch_size", "auto_lr_find")
_USUAL = ("batch_size", *USUAL_NAMES)
_TITLES = {
    "lr": "learning rate",
    "batch_size": "batch size",
    "val_batch_size": "validation batch size",
    "accumulate_grad_batches": "accumulation",
}


@attrs.frozen
class Search:
    """A finder's arguments, and what is to become of its answer."""

    options: Options
    applies: bool = True
    is_bare: bool = False  # nobody asked for it by name, so it leaves what it cannot change safely

    @property
    def name(self) -> str:
        return self.options.name


def search_for(kind: type[Options], arguments: object, where: str, method: str | None = "fit") -> Search:
    """One search, from a dict of the user's arguments, which errors call `where`."""
    applies = True
    if kind is not SizeOptions and method != "fit":
        raise UsageError(f"method={method!r} trains nothing. method='fit' is the only valid one for a {kind.title}.")
    if kind is RateOptions and isinstance(arguments, Mapping):
        arguments = dict(arguments)
        applies = bool(arguments.pop("update_attr", True))
    return Search(kind.of(arguments, where), applies)


def searches_for(trainer: Trainer, given: Mapping[str, Any], method: str) -> list[Search]:
    """The searches that the Trainer's flags and the arguments of `tune` ask for, in the order in which they run."""
    flagged, named = _from_flags(trainer), Arguments()
    for kind in (SizeOptions, RateOptions, CompareOptions, WorkerOptions):
        arguments = given.get(f"{kind.name}_kwargs")
        if arguments is not None and not hasattr(arguments, "keys"):
            search_for(kind, arguments, f"{kind.name}_kwargs")  # which refuses it by name
        if arguments is not None or kind in flagged:
            named[kind] = flagged.get(kind, {}) | dict(arguments or {})
    asked, most = named or _bare(method), given.get("max_batch_size")
    _refine(asked, RateOptions, "attr_name", "attr_name", given.get("attr_name"))
    _refine(asked, SizeOptions, "batch_arg_name", "batch_arg_name", given.get("batch_arg_name"))
    _refine(asked, SizeOptions, "max_batch_size", "max_val", None if most is None else whole("max_batch_size", most, 1))
    searches = [search_for(kind, each, f"{kind.name}_kwargs", method) for kind, each in asked.items()]
    # Workers draw their own augmentations, so their number must be settled before any run is scored.
    searches.sort(key=lambda each: isinstance(each.options, RateOptions) or each.options.has_a_budget)
    return [attrs.evolve(each, is_bare=not named and method == "fit") for each in searches]


def _bare(method: str) -> Arguments:
    sizes: Arguments = {SizeOptions: {"mode": "efficient"}}
    return sizes | {RateOptions: {}} if method == "fit" else sizes


def _refine(asked: Arguments, kind: type[Options], argument: str, own_name: str, value: object) -> None:
    """Pass on an argument of `tune` that refines a search and chooses none, under the finder's own name for it."""
    if value is None:
        return
    if kind not in asked:
        raise UsageError(f"{argument}={value!r} is for the {kind.title}, which this call does not tune. Drop it.")
    if asked[kind].setdefault(own_name, value) != value:
        raise UsageError(f"{argument}={value!r} contradicts {own_name}={asked[kind][own_name]!r}. Give one of them.")


def _from_flags(trainer: Trainer) -> Arguments:
    """The finders' arguments by the Trainer's `auto_*` flags. A flag that is text names a mode or an attribute."""
    found = Arguments()
    if size := getattr(trainer, "auto_scale_batch_size", False):
        found[SizeOptions] = {"mode" if size in MODES else "batch_arg_name": size} if isinstance(size, str) else {}
    if rate := getattr(trainer, "auto_lr_find", False):
        found[RateOptions] = {"attr_name": rate} if isinstance(rate, str) else {}
    return found


def advice_on(searches: Sequence[Search], method: str) -> str:
    """A hint at what is left to tune, for a call that runs only some of the finders of a bare `tune`."""
    names = [search.name for search in searches]
    left = [
        f"`{kind.name}_kwargs={json.dumps(each)}`" for kind, each in _bare(method).items() if kind.name not in names
    ]
    if not left:
        return ""
    found = " and the ".join(search.options.title for search in searches)
    return f"This call has tuned only the {found}. For more, add {' and '.join(left)}."


def is_skipped(trainer: Trainer, kind: type[Options] | None = None) -> bool:
    """Whether `fast_dev_run` rules out a search. The warning has Lightning's words, which users filter by."""
    if trainer.fast_dev_run:
        lightnings: dict[Any, str] = {SizeOptions: "batch size scaler", RateOptions: "learning rate finder"}
        what = lightnings.get(kind, f"the search for the {kind.title}") if kind else "tuning"
        warn(f"Skipping {what} since `fast_dev_run` is enabled.")
    return bool(trainer.fast_dev_run)


class SearchMemory:
    """A callback that knows the answers which an earlier start of the same script got before its fit."""

    def note_untuned(self, values: dict[str, Any]) -> None:
        """Remember the attributes that a search is about to replace."""
        raise NotImplementedError

    def once(self, trainer: Trainer, options: Options, find: Callable[[], Report]) -> tuple[Report, bool]:
        """The stored result of this search, or else that of `find()`, which is then stored. And whether it is new."""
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
        telling_if_interrupted(trainer, lambda: " ".join(each._summary() for each in results.values())),
    ):
        if len(searches) > 1:
            undo.callback(remember(trainer, request.model, request.datamodule, trainer).put_back)
        _check_can_apply(request, [each for each in searches if each.applies])
        _give_a_rate_to_start_with(request, searches[1:])
        for search in searches:
            options = _within(deadline, search.options)
            find = _way_to_find(request, options, attrs.evolve(call, applies=search.applies), results)
            memory = _memory_of(request) if search.applies and request.method == "fit" else None
            # It is not new if an earlier start of the script has found it, and so logged it.
            result, is_new = (find(), True) if memory is None else memory.once(trainer, options, find)
            results[search.name] = result
            applied = _apply(request, search, result)
            outcomes.append(Outcome(result, applied, search.applies, is_new))
            request = applied.request
        undo.pop_all()
    announce(trainer, outcomes)
    for outcome in (each for each in outcomes if each.is_applied and each.is_new):
        log_answer(request, outcome.result)
    return results


def _within(deadline: Deadline, options: Options) -> Options:
    left = min(max(deadline.seconds_left, 1e-9), options.time_limit or math.inf)
    return attrs.evolve(options, time_limit=None if left == math.inf else left)


def _way_to_find(request: Request, options: Options, call: Call, earlier: dict[str, Report]) -> Callable[[], Report]:
    known = collections.ChainMap(*(each._found_too() for each in earlier.values())).get(options.name)
    return functools.partial(options.find, request, call) if known is None else lambda: known


def _apply(request: Request, search: Search, result: Report) -> Applied:
    if not search.applies:
        return Applied(request, [], "It was not applied, as `update_attr` is False.")
    values = search.options.values(result)
    _note_untuned(request, names_of(values))
    applied = apply(request, values) if values else Applied(request, [])
    if values and isinstance(search.options, RateOptions) and search.options.ckpt_path and request.live.method is None:
        apply_after_resume(request, values, search.options.ckpt_path)
    return applied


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
            if isinstance(search.options, CompareOptions) and search is not searches[0] and not attribute.exists:
                raise attribute.unknown()  # its own search says more, but only after the others have run
            attribute.check_writable()
            if attribute.exists and (paths := used_up(attribute, trainer.callbacks, but=names)):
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
        attribute, is_unbuilt = options.attribute(request), request.position.is_ahead("configure_optimizers")
        if attribute is not None and attribute.read() is None:
            attribute.write(options.min_lr or 1e-3)
        elif attribute is None and is_unbuilt and not search.is_bare and not ready_made_optimizers(request).optimizers:
            raise missing_rate(request.model)


def _note_untuned(request: Request, names: list[str]) -> None:
    if memory := _memory_of(request):
        attributes = [Attribute(name, request.model, request.datamodule) for name in names]
        memory.note_untuned({each.name: each.value() for each in attributes if each.exists})


def _memory_of(request: Request) -> SearchMemory | None:
    """The callback that remembers answers across starts. Only a search before the run uses it."""
    if request.live.method is not None:
        return None
    return next((each for each in request.trainer.callbacks if isinstance(each, SearchMemory)), None)


class Outcome(NamedTuple):
    result: Report
    applied: Applied
    is_applied: bool
    is_new: bool

    def reason(self) -> str:
        origin = "" if self.is_new else "An earlier start has found this, and an edit of yours replaces it in the fit."
        return " ".join(filter(None, (self.result._summary(), self.applied.advice, origin)))


def announce(trainer: Trainer, outcomes: Sequence[Outcome]) -> None:
    """Give the settings as a table, then the scores of the runs that decided, and then the reasons."""
    settings = [("setting", "yours", "new", "written to"), *(row for each in outcomes for row in _rows_of(each))]
    tables = [settings, *filter(None, (each.result._deciding_runs() for each in outcomes))]
    reasons = [each.reason() for each in outcomes]
    tell(trainer, "\n\n".join([*map(aligned, tables), "\n".join(reasons)]))
    for warning in filter(None, (each.applied.warning for each in outcomes)):
        warn(warning)


def _rows_of(outcome: Outcome) -> list[tuple[str, ...]]:
    before, answer = outcome.result._before(), outcome.result._answer()
    changed = [name for name, value in answer.items() if portable(value) != portable(before.get(name))]
    changed = [name for name in changed if name != "batch_size" or answer[name]]  # 0 is a size that cannot be told
    places: dict[str, list[str]] = {name: [] for name in changed}
    for place in outcome.applied.places if changed else ():
        places[next((name for name in changed if place.endswith(f".{name}")), changed[0])].append(place)
    rows: list[tuple[str, ...]] = []
    for name in (name for name in answer if name in changed or before.get(name) is not None):
        own = "-" if before.get(name) is None else shown(before[name])
        new = (shown(answer[name]), ", ".join(places[name]) or "nowhere") if name in changed else ("unchanged", "")
        rows.append((_TITLES.get(name, name), own, *new))
    return rows


def log_answer(request: Request, result: Report) -> None:
    """Send an answer and its plot to the loggers. One that fails must not cost the user the answer, or the run."""
    trainer = request.trainer
    if not trainer.is_global_zero:
        return
    values = result._answer()
    name = next(iter(values))
    metrics = {f"tuned/{key}": float(value) for key, value in values.items() if isinstance(value, int | float)}
    with rng_kept():
        for logger in trainer.loggers:
            try:
                logger.log_metrics(metrics, step=trainer.global_step)
                if has_matplotlib():
                    _log_figure(logger, f"tuned/{name}", result, trainer.global_step)
                if not request.position.is_ahead("on_fit_start") and request.method == "fit":
                    _log_hyperparameters(request, logger)
                if not is_a(logger, "TensorBoardLogger"):  # which would write its hparams file, once and for all
                    logger.save()
            except Exception as error:
                warn(f"{type(logger).__name__} could not log the tuned {name}: {type(error).__name__}: {error}")


def _log_figure(logger: Any, tag: str, result: Report, step: int) -> None:
    if is_a(logger, "MLFlowLogger"):
        logger.experiment.log_figure(logger.run_id, result._figure(), f"{tag}-{step}.png")
    elif is_a(logger, "CometLogger"):
        logger.experiment.log_figure(tag, result._figure(), step=step)
    elif hasattr(type(logger), "log_image"):
        logger.log_image(tag, [result._figure()])
    elif hasattr(experiment := getattr(logger, "experiment", None), "add_figure"):
        experiment.add_figure(tag, result._figure(), step)  # type: ignore[union-attr]


def _log_hyperparameters(request: Request, logger: Any) -> None:
    """Log the hyperparameters again: those that Lightning logged as the fit began are out of date."""
    if is_a(logger, "MLFlowLogger") or not getattr(request.trainer, "enable_autolog_hparams", True):
        return  # MLflow refuses a second value for a parameter
    merged: dict[str, Any] = {}
    for owner in (request.model, request.datamodule):
        if getattr(owner, "_log_hyperparams", False):
            merged |= hyperparameters_of(owner)[1] or {}
    merged.pop("_class_path", None)
    if merged:
        logger.log_hyperparams(merged)
