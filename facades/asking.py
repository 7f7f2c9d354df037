"""Which searches a call asks for: by its arguments, by the Trainer's flags as in Lightning 1.x, or by neither."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from finders.batch_size.find import SizeOptions
from finders.batch_size.modes import MODES
from finders.comparison.find import CompareOptions
from finders.learning_rate.find import RateOptions
from finders.num_workers.find import WorkerOptions
from finders.options import Options
from snapshot import UsageError
from snapshot.interface import Trainer, warn, whole

# By name, in the order in which they run.
KINDS: dict[str, type[Options]] = {
    each.name: each for each in (SizeOptions, RateOptions, CompareOptions, WorkerOptions)
}
FLAGS = {"auto_scale_batch_size": "scale_batch_size", "auto_lr_find": "lr_find"}
# The arguments of `tune` that refine a search and choose none: the finder, and its own name for each.
REFINEMENTS = {
    "attr_name": ("lr_find", "attr_name"),
    "batch_arg_name": ("scale_batch_size", "batch_arg_name"),
    "max_batch_size": ("scale_batch_size", "max_val"),
}
_BARE_TUNE: dict[str, dict[str, str]] = {"scale_batch_size": {"mode": "efficient"}, "lr_find": {}}
# In the warning for `fast_dev_run`, which Lightning's users filter by.
_LIGHTNINGS_TITLES = {"scale_batch_size": "batch size scaler", "lr_find": "learning rate finder"}


@attrs.frozen
class Search:
    """A finder's arguments, and what is to become of its answer."""

    options: Options
    applies: bool = True
    is_bare: bool = False  # nobody asked for it by name, so it leaves what it cannot change safely

    @property
    def name(self) -> str:
        return self.options.name


def search_for(name: str, arguments: object, where: str, method: str | None = "fit") -> Search:
    """One search, from a dict of the user's arguments, which errors call `where`."""
    kind, applies = KINDS[name], True
    if kind is not SizeOptions and method != "fit":
        raise UsageError(f"method={method!r} trains nothing. method='fit' is the only valid one for a {kind.title}.")
    if kind is RateOptions and isinstance(arguments, Mapping):
        arguments = dict(arguments)
        applies = bool(arguments.pop("update_attr", True))
    return Search(kind.of(arguments, where), applies)


def searches_for(trainer: Trainer, given: Mapping[str, Any], method: str) -> list[Search]:
    """The searches that the Trainer's flags and the `<name>_kwargs` in `given` ask for, or else a bare `tune`'s."""
    flagged = _from_flags(trainer)
    named: dict[str, Any] = {}
    for name in KINDS:
        arguments = given.get(f"{name}_kwargs")
        if arguments is not None and not hasattr(arguments, "keys"):
            search_for(name, arguments, f"{name}_kwargs")  # which refuses it by name
        if arguments is not None or name in flagged:
            named[name] = flagged.get(name, {}) | dict(arguments or {})
    asked = _refined(named or _bare(method), given)
    searches = [search_for(name, each, f"{name}_kwargs", method) for name, each in asked.items()]
    return [attrs.evolve(each, is_bare=not named and method == "fit") for each in searches]


def _refined(asked: dict[str, dict[str, Any]], given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    asked = dict(asked)
    for argument, (name, own_name) in REFINEMENTS.items():
        if (value := given.get(argument)) is None:
            continue
        value = whole(argument, value, 1) if argument == "max_batch_size" else value
        if name not in asked:
            raise UsageError(
                f"{argument}={value!r} is for the {KINDS[name].title}, which this call does not tune. Drop it."
            )
        if asked[name].get(own_name, value) != value:
            raise UsageError(
                f"{argument}={value!r} contradicts {own_name}={asked[name][own_name]!r}. Give one of them."
            )
        asked[name] = asked[name] | {own_name: value}
    return asked


def _from_flags(trainer: Trainer) -> dict[str, dict[str, str]]:
    """The finders' arguments by the Trainer's `auto_*` flags. A flag that is text names a mode or an attribute."""
    found: dict[str, dict[str, str]] = {}
    for flag, name in FLAGS.items():
        value = getattr(trainer, flag, False)
        if not value:
            continue
        if not isinstance(value, str):
            found[name] = {}
        elif name == "lr_find":
            found[name] = {"attr_name": value}
        else:
            found[name] = {"mode" if value in MODES else "batch_arg_name": value}
    return found


def _bare(method: str) -> dict[str, dict[str, str]]:
    return {name: each for name, each in _BARE_TUNE.items() if method == "fit" or name == SizeOptions.name}


def advice_on(searches: Sequence[Search], method: str) -> str:
    """A hint at what is left to tune, for a call that runs only some of the finders of a bare `tune`."""
    names = [search.name for search in searches]
    left = [f"`{name}_kwargs={json.dumps(each)}`" for name, each in _bare(method).items() if name not in names]
    if not left:
        return ""
    found = " and the ".join(search.options.title for search in searches)
    verb = "were" if len(searches) > 1 else "was"
    return f"Only the {found} {verb} tuned. For more, add {' and '.join(left)}."


def is_skipped(trainer: Trainer, finder: str | None = None) -> bool:
    if trainer.fast_dev_run:
        what = (
            "tuning" if finder is None else _LIGHTNINGS_TITLES.get(finder, f"the search for the {KINDS[finder].title}")
        )
        warn(f"Skipping {what} since `fast_dev_run` is enabled.")
    return bool(trainer.fast_dev_run)
