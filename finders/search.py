"""What all finders share: the record of their arguments, and `search`, which runs a finder's policy."""

import datetime
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

import attrs

from finders.results import Report, Stored
from finders.trial.output import progress_bar, telling_if_interrupted
from finders.trial.ranks import Deadline, OutOfTime
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import Trainer, Url, did_you_mean, do_nothing, on_every_rank
from snapshot.live.apply import Values
from snapshot.live.run_state import Request, check_hook

TimeLimit = float | str | datetime.timedelta | dict[str, int] | None
OwnOptions = TypeVar("OwnOptions", bound="Options")
Result = TypeVar("Result", bound=Report)
# It yields its best answer so far, and does so before the time limit can end it. It is pickled to spawn ranks.
Policy = Callable[[Session], Iterable[Result]]
INTERRUPTIONS = (OutOfTime, KeyboardInterrupt)  # a policy may catch these, to yield once more before it raises them


def checked(check: Callable[..., Any], name: str, default: Any, *rules: Any, takes_none: bool = False) -> Any:
    """A field of a record of arguments, which goes through `check(name, value, *rules)`. It may stay at None."""

    def convert(value: object) -> Any:
        return None if value is None and (takes_none or default is None) else check(name, value, *rules)

    return attrs.field(default=default, converter=convert)


def positive(name: str, value: Any) -> float:
    if not is_positive(value) or value == math.inf:
        raise UsageError(f"{name}={value!r} cannot be used. Give a number above 0, or None.")
    return float(value)


def is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0


def in_seconds(value: object, name: str = "time_limit") -> float | None:
    """Seconds, or what `Trainer(max_time=)` takes. The days may be left out of "DD:HH:MM:SS"."""
    if value is None:
        return None
    length: Any = value
    with suppress(TypeError, ValueError, OverflowError):  # it is then refused below
        if isinstance(value, str) and (found := re.fullmatch(r"(?:(\d+):)?(\d+):(\d\d):(\d\d)", value.strip())):
            length = dict(zip(("days", "hours", "minutes", "seconds"), map(int, found.groups("0")), strict=True))
        elif isinstance(value, str):
            length = float(value)
        length = datetime.timedelta(**length) if hasattr(length, "keys") else length
    length = length.total_seconds() if isinstance(length, datetime.timedelta) else length
    if not is_positive(length):
        raise UsageError(
            f"{name}={value!r} cannot be used. Give a time above zero: seconds, 'DD:HH:MM:SS', a timedelta, or a "
            "dict of a timedelta's arguments."
        )
    return float(length)


@attrs.frozen
class Aims:
    """What a search may cost, in runs, and what judges it. None leaves each to the run."""

    budget: float | None = checked(positive, "budget", None)
    monitor: str | None = None
    maximize: bool | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.monitor, str | None) or self.monitor == "":
            raise UsageError(f"monitor={self.monitor!r} cannot be used. Give the name of a value that the model logs.")
        if not isinstance(self.maximize, bool | None):
            raise UsageError(f"maximize={self.maximize!r} cannot be used. Give True, False or None.")

    def monitoring(self, monitor: str | None, maximize: bool | None) -> "Aims":
        """These aims, with a finder's own monitor if it was given one."""
        return self if monitor is None and maximize is None else Aims(self.budget, monitor, maximize)


@attrs.frozen
class Call:
    """What a finder knows of the call that it is a part of."""

    aims: Aims = Aims()
    applies: bool = False  # whether the answer will be applied. One with nowhere to go is refused before any step
    is_bare: bool = False  # a `tune()` that names no search, and leaves what it cannot change safely
    rate_options: Any = None  # those of the call's search for a rate, if it has one
    applies_rate: bool = False
    memory_limit: int | float | None = None  # that of the call's search for a size
    within: frozenset[str] | None = None  # the attributes that a bare `tune()` may choose from. None is all


@attrs.frozen(kw_only=True)
class Options(Stored):
    """What every search takes. A finder's own record adds the rest, and is the one place for its defaults."""

    name: ClassVar[str] = "a search"  # its key among results. `tune` takes these options as `<name>_kwargs`
    title: ClassVar[str] = "attribute"  # what it finds
    result_class: ClassVar[Any]

    time_limit: float | None = attrs.field(default=None, converter=in_seconds)
    ckpt_path: Url | None = None
    snapshot_url: Url | None = None

    def find(self, request: Request, call: Call) -> Any:
        """Search, and return the result. Nothing is applied."""
        raise NotImplementedError

    def values(self, result: Any) -> Values:
        """What `apply` needs to give a run the result."""
        raise NotImplementedError

    def attributes(self, request: Request) -> dict[str, str]:
        """The attributes that its answers are for, by the names under which the answers are logged."""
        raise NotImplementedError

    @property
    def has_a_budget(self) -> bool:
        """Whether the search takes `budget=`."""
        return False

    @classmethod
    def among(cls, variables: Mapping[str, object]) -> dict[str, Any]:
        """The options in the `locals()` of a public function, whose parameters are named as the fields are."""
        return {name: variables[name] for name in attrs.fields_dict(cls) if name in variables}

    @classmethod
    def of(cls: type[OwnOptions], arguments: object, where: str) -> OwnOptions:
        """Make the options from a dict of the user's, which errors call `where`."""
        if not isinstance(arguments, Mapping):
            raise UsageError(f"{where}={arguments!r} cannot be used. Give a dict of the finder's arguments.")
        known = attrs.fields_dict(cls)
        for name in arguments:
            if name not in known:
                raise UsageError(f"{where} has the unknown argument `{name}`. {did_you_mean(str(name), known)}")
        return cls(**arguments)


def search(
    request: Request,
    policy: Policy[Result],
    options: Options,
    aims: Aims,
    most_in_memory: float = math.inf,
    title: str = "",
    deadline: Deadline | None = None,
) -> Result:
    """Run a policy on every rank, and return its last answer. A snapshot above `most_in_memory` goes to disk."""
    trainer = request.trainer
    if deadline is None:
        check_hook(request, options.name)
        deadline = Deadline.after(options.time_limit)
        if trainer.strategy.launcher is not None:
            return on_every_rank(trainer, search, request, policy, options, aims, most_in_memory, title, deadline)
    answers: list[Result] = []
    with (
        Session(request, options, aims, deadline, most_in_memory) as session,
        telling_if_interrupted(trainer, lambda: _in_words(answers[-1]._cut_short()) if answers[1:] else ""),
        progress_bar(trainer, f"Finding the {title or options.title}", deadline) as session.progress,
    ):
        try:
            answers.extend(policy(session))
        except OutOfTime:
            return answers[-1]._cut_short()
    return answers[-1]


def start_ranks(trainer: Trainer) -> None:
    """Start the other ranks. Only where they run the same script, and so come to this line by themselves."""
    on_every_rank(trainer, do_nothing)


def _in_words(result: Report) -> str:
    return " ".join(each._summary() for each in (result, *result._found_too().values()))
