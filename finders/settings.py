"""Find the attribute that holds the rate or the batch size by its effect: halve it, and see whether the run follows."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from finders.search import Aims, Call, Options, search
from finders.trial.output import finders_of_callbacks
from finders.trial.ranks import OutOfTime
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import Trainer, batch_size_of, listing
from snapshot.live.attribute import MissingSetting, numbers_held
from snapshot.live.constructor import is_handed_on, used_up
from snapshot.live.loaders import resized_sources
from snapshot.live.optimizers import LOOK_AHEAD, end_of_run, read_built, ready_made_optimizers
from snapshot.live.rates import USUAL_NAMES, factors_of, nominal_rates
from snapshot.live.run_state import Request, length_of_run, settings_of

if TYPE_CHECKING:
    from finders.learning_rate.find import RateOptions

Numbers = Mapping[str, float]  # by path, as they are before `setup`
_MOST_TRIED = 12  # attributes, for each kind of candidate
_LIKE_A_RATE = re.compile("(?<![a-z])lr|lr(?![a-z])|learning_?rate|step_?size", re.IGNORECASE)
_LIKE_A_SIZE = re.compile("batch|(?<![a-z])bs", re.IGNORECASE)


def rate_holders(session: Session, held: Numbers) -> list[str]:
    """The attributes that a rate is proportional to. One with a usual name rules out the others."""

    def rates(by_schedule: bool, settings: Numbers) -> list[float]:
        with session.setting_up(), session.probe(settings) as trial:
            trial.start_fit(new_optimizers=True)
            if by_schedule:
                return [rate for row in read_built(trial.trainer, 0, by_schedule=True).tops for rate in row]
            return [rate for each in trial.trainer.optimizers for rate in _top_rates(trial.trainer, each)]

    for by_schedule in (False, True):  # a scheduler of any kind may supply the rate, and is slow to run
        look = functools.partial(rates, by_schedule)
        live = look({})
        usual = [path for path in USUAL_NAMES if held.get(path)]
        equal = _equal(held, live, _LIKE_A_RATE)
        alike = [path for path in held if isinstance(held[path], float) and _LIKE_A_RATE.search(path)]
        for candidates in (usual, equal, alike):
            tried = [(path, _tried(look, {path: held[path] / 2})) for path in candidates[:_MOST_TRIED]]
            if found := [path for path, after in tried if any(map(_is_halved, live, after or ()))]:
                return found
    return []


def rate_holder(session: Session, held: Numbers) -> str | None:
    found = rate_holders(session, held)
    for path in found[:] if len(found) > 1 else ():  # a config may interpolate one from another
        with session.probe({path: held[path] / 2}, needs_weights=False):
            moved = [each for each in found if each != path and session.attribute(each).read() != held[each]]
        found = [each for each in found if each not in moved] if path in found else found
    if len(found) > 1:
        raise UsageError(
            f"The optimizers take their rates from {listing([f'`{path}`' for path in found])}, and any of them could "
            f"be meant. Name one, as in attr_name={found[0]!r}, or try values for all of them with `compare`."
        )
    return next(iter(found), None)


def sure_rate_holder(session: Session, held: Numbers) -> str | None:
    """The attribute for a search that has been given none. With None, it scales the optimizer's groups."""
    # It fails if several hold rates, or if `configure_optimizers` cannot be called again in mid-run.
    name = _tried(functools.partial(rate_holder, session), held)
    return None if name is None or _why_fixed(session, name) else name


def size_holder(session: Session, held: Numbers) -> str | None:
    """The attribute that the size of the first stage's batches follows."""

    def size(settings: Numbers) -> int | None:
        with session.setting_up(), session.probe(settings, needs_weights=False) as trial:
            return batch_size_of(trial.new_loaders(session.request.stage))

    usual = ["batch_size"] if held.get("batch_size") else []
    if (live := size({})) is None:  # a budget of tokens, say, whose effect only the batches show
        return next(iter(usual), None)
    counts = {path: value for path, value in held.items() if isinstance(value, int) and value > 0}
    alike = filter(_LIKE_A_SIZE.search, counts)
    for path in list(dict.fromkeys([*usual, *_equal(counts, [live], _LIKE_A_SIZE), *alike]))[:_MOST_TRIED]:
        halved = _tried(size, {path: held[path] // 2}) if live > 1 else None  # a sampler may need a least size
        if (halved or _tried(size, {path: 2 * held[path]})) not in (None, live):
            return path
    return None


def _top_rates(trainer: Trainer, optimizer: Optimizer) -> list[float]:
    """The rates of an optimizer's groups, at the peak of a LambdaLR if it has one."""
    peak = 1.0
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, LambdaLR) and config.scheduler.optimizer is optimizer:
            end = min(LOOK_AHEAD, end_of_run(trainer, config.interval, length_of_run(trainer)))
            peak *= max(factors_of(config.scheduler, range(end)), default=0.0) or 1.0
    return [peak * rate for rate in nominal_rates(trainer, optimizer)]


def _tried(look: Callable[[Numbers], Any], numbers: Numbers) -> Any:
    """What `look` makes of these. None if the user's code refuses them, as it may a number of another meaning."""
    try:
        return look(numbers)
    except OutOfTime:
        raise
    except Exception:  # a setting that is not found stays as it is, and the result says so
        return None


def _equal(held: Numbers, values: list[float], telling: re.Pattern[str]) -> list[str]:
    """The paths that hold one of these values. Those with a telling name come first."""
    paths = [path for path in held if any(math.isclose(held[path], each, rel_tol=1e-6) for each in values if each)]
    return sorted(paths, key=lambda path: not telling.search(path))


def _is_halved(before: float, after: float) -> bool:
    return before > 0 and math.isclose(after, before / 2, rel_tol=1e-4)


@contextmanager
def pointing_at_settings(request: Request) -> Iterator[None]:
    """Where a search is refused for want of its attribute, say which one the run takes that value from."""
    try:
        yield
    except MissingSetting as error:
        held = numbers_held(request.model, request.datamodule)
        for argument in ("attr_name", "batch_arg_name") if request.method == "fit" else ("batch_arg_name",):
            if f"`{argument}=`" not in str(error):
                continue
            if paths := search(request, functools.partial(_holders, argument, held), Options(), Aims()):
                calls = " or ".join(f'`{argument}="{path}"`' for path in paths)
                error.args = (f"{error} The run takes it from another attribute: try {calls}.",)
        raise


def _holders(argument: str, held: Numbers, session: Session) -> Iterator[Any]:
    yield rate_holders(session, held) if argument == "attr_name" else list(filter(None, [size_holder(session, held)]))


class Reach:
    """What `tune` can change safely, and why it leaves the rest.

    It is made before the search, where `setup` has not added attributes that an answer could not be written to.
    """

    def __init__(self, request: Request, size_name: str, rate_options: "RateOptions", call: Call) -> None:
        if 0 in (settings_of(request.trainer)[name] for name in ("max_epochs", "max_steps")):
            raise UsageError("The run has no steps, so there is nothing to tune. Raise `max_epochs` or `max_steps`.")
        held = numbers_held(request.model, request.datamodule)
        self._held = {path: value for path, value in held.items() if call.within is None or path in call.within}
        self.rate_options = attrs.evolve(rate_options, rule="trials")
        attribute = self.rate_options.attribute(request)
        self._applies, self._applies_rate = call.applies, call.applies_rate
        self._size_name, self._rate_name = size_name, attribute.name if attribute else None
        self._finds_rate = call.is_bare and not self.rate_options.attr_name  # by its effect
        self._finds_size = call.is_bare and size_name == "batch_size"
        # An optimizer, or its groups, that were made before the fit follow no attribute.
        self._is_ready_made = self._finds_rate and bool(
            ready_made_optimizers(request).optimizers or (attribute and is_handed_on(attribute))
        )

    def rate(self, session: Session) -> tuple[str | None, str]:
        """The attribute that holds the rate, if any does, and why the rate stays, if it must."""
        is_tuned_next = "lr_find" in finders_of_callbacks(session.trainer) and session.request.live.method == "fit"
        if self._applies and not (self._applies_rate or is_tuned_next):
            return self._rate_name, "this call applies only the size"
        if not self._finds_rate or (self._rate_name and not self._held.get(self._rate_name, True)):
            return self._rate_name, ""
        name = rate_holder(session, self._held) or (self._rate_name if self._is_ready_made else None)
        return name, _why_fixed(session, name) if name else ""

    def size(self, session: Session) -> tuple[str | None, str]:
        """The attribute for the size, or None if the loaders cannot be resized, and why the size stays, if it must."""
        request, name = session.request, self._size_name
        if request.has_ready_made_loaders:
            try:
                resized_sources(request.sources, 1)
            except UsageError:
                return None, "the loader that was passed has no batch size that can be changed"
            is_left_behind = self._applies_rate and request.position.method is None
            return name, "the loader was passed in, and `fit` will use it as it is" if is_left_behind else ""
        if not self._finds_size or (session.attribute(name).exists and not self._held.get(name)):
            return name, ""
        if (found := size_holder(session, self._held)) is None:
            return None, "the loader takes it from no attribute"
        why = _why_fixed(session, found)
        return None if why else found, why


def _why_fixed(session: Session, name: str) -> str:
    session.rewind()
    if session.attribute(name).read_only_on:
        return f"`{name}` is read-only"
    if paths := used_up(session.attribute(name), session.trainer.callbacks):
        return f"`__init__` has worked out {listing(paths)} from `{name}`. To have it tuned, do that in `setup`"
    return ""
