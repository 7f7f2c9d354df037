"""Which searches a call asks for: by its arguments, by the Trainer's flags as in Lightning 1.x, or by neither."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from finders.batch_size.modes import MODES
from finders.common.finder import Finder
from finders.common.options import Options
from finders.table import FINDERS
from snapshot import UsageError
from snapshot.interface import Trainer, warn

FLAGS = {"auto_scale_batch_size": "scale_batch_size", "auto_lr_find": "lr_find"}
_BARE_TUNE: dict[str, dict[str, str]] = {"scale_batch_size": {"mode": "efficient"}, "lr_find": {}}
# In the warning for `fast_dev_run`, which Lightning's users filter by.
_LIGHTNINGS_TITLES = {
    "scale_batch_size": "batch size scaler",
    "lr_find": "learning rate finder",
    "num_workers": "search for the number of workers",
}


@attrs.frozen
class Search:
    """A finder with its arguments."""

    finder: Finder[Any, Any]
    options: Options
    applies: bool = True


def search_for(name: str, arguments: object, where: str, method: str | None = "fit") -> Search:
    """One search, from a dict of the user's arguments, which errors call `where`."""
    finder, applies = FINDERS[name], True
    if finder.needs_training and method != "fit":
        raise UsageError(f"method={method!r} trains nothing. method='fit' is the only valid one for a {finder.title}.")
    if name == "lr_find" and isinstance(arguments, Mapping):
        arguments = dict(arguments)
        applies = bool(arguments.pop("update_attr", True))
    return Search(finder, finder.options.of(arguments, where), applies)


def searches_for(trainer: Trainer, given: Mapping[str, Any], method: str) -> list[Search]:
    """The searches that the Trainer's flags and the `<name>_kwargs` in `given` ask for, or else a bare `tune`'s."""
    flagged = _from_flags(trainer)
    asked: dict[str, Any] = {}
    for name in FINDERS:
        arguments = given.get(f"{name}_kwargs")
        if arguments is not None and not hasattr(arguments, "keys"):
            asked[name] = arguments  # to be refused by name
        elif arguments is not None or name in flagged:
            asked[name] = flagged.get(name, {}) | dict(arguments or {})
    return [search_for(name, each, f"{name}_kwargs", method) for name, each in (asked or _bare(method)).items()]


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
    return {name: each for name, each in _BARE_TUNE.items() if method == "fit" or not FINDERS[name].needs_training}


def advice_on(searches: Sequence[Search], method: str) -> str:
    """A hint at what is left to tune, for a call that runs only some of the finders of a bare `tune`."""
    names = [search.finder.name for search in searches]
    left = [f"`{name}_kwargs={json.dumps(each)}`" for name, each in _bare(method).items() if name not in names]
    if not left:
        return ""
    found = " and the ".join(search.finder.title for search in searches)
    verb = "were" if len(searches) > 1 else "was"
    return f"Only the {found} {verb} tuned. For more, add {' and '.join(left)}."


def is_skipped(trainer: Trainer, finder: str | None = None) -> bool:
    if trainer.fast_dev_run:
        what = "tuning" if finder is None else _LIGHTNINGS_TITLES.get(finder, FINDERS[finder].title)
        warn(f"Skipping {what} since `fast_dev_run` is enabled.")
    return bool(trainer.fast_dev_run)
