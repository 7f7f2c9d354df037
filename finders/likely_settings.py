"""Where a model has no `batch_size` or `lr`, point at the attributes that hold the values which its run uses."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torch.optim.lr_scheduler import LambdaLR

from finders.common.options import Options
from finders.trial.driver import Driven, drive
from finders.trial.session import Session
from finders.trial.steps import Trial
from snapshot.interface import batch_size_of
from snapshot.live.attribute import Attribute, MissingSetting, numbers_held
from snapshot.live.length import length_of_run
from snapshot.live.rates import factors_of, nominal_rates, schedulers_of
from snapshot.live.request import Request

_MOST_STEPS = 100_000  # of a schedule, among which its top is looked for
_MOST_TRIED = 8  # attributes that are changed to see whether the run follows


class _Setting(NamedTuple):
    title: str
    argument: str
    usual_names: tuple[str, ...]
    telling_name: str
    read: Callable[[Trial, str], list[float]]  # the values in use, the one that matters most first


def _sizes(trial: Trial, stage: str) -> list[float]:
    size = batch_size_of(trial.loaders(stage))
    return [size] if size else []


def _rates(trial: Trial, stage: str) -> list[float]:
    """The rates in use, the highest first. A LambdaLR may take the rate above the optimizer's own."""
    trainer, rates = trial.trainer, list[float]()
    trial.start_fit(plays_schedules=True)
    steps = range(int(min(length_of_run(trainer).steps, _MOST_STEPS)) + 1)
    for optimizer in trainer.optimizers:
        rates += nominal_rates(trainer, optimizer)
        for scheduler in schedulers_of(trainer, optimizer):
            if isinstance(scheduler, LambdaLR):
                rates.append(float(scheduler.base_lrs[0]) * max(factors_of(scheduler, steps), default=1))
    return sorted(rates, reverse=True)


_SETTINGS = {
    "scale_batch_size": _Setting("batch size", "batch_arg_name", ("batch_size",), "batch|bs", _sizes),
    "lr_find": _Setting("learning rate", "attr_name", ("lr", "learning_rate"), "lr|rate", _rates),
}


@contextmanager
def pointing_at_settings(request: Request, given: Mapping[str, Mapping[str, object]]) -> Iterator[None]:
    """Add the likely attributes to a refusal for a missing one. `given` has each finder's own arguments."""
    try:
        yield
    except MissingSetting as error:
        with suppress(Exception):  # the refusal stands without a hint
            found = drive(request, Options(), functools.partial(_Look, [each for each in given if each in _SETTINGS]))
            error.args = (f"{error} {_hint(given, found)}".strip(),)
        raise


def _hint(given: Mapping[str, Mapping[str, object]], found: dict[str, list[str]]) -> str:
    calls = {finder: dict(arguments) for finder, arguments in given.items()}
    sentences = []
    for finder, paths in found.items():
        setting = _SETTINGS[finder]
        has_been_found = calls[finder].get(setting.argument) in paths or set(setting.usual_names) & set(paths)
        if paths and not has_been_found:
            calls[finder][setting.argument] = paths[0]
            sentences.append(f"The {setting.title} in use is in {' or '.join(f'`{path}`' for path in paths)}.")
            call = f"{setting.argument}={json.dumps(paths[0])}"
    if not sentences:
        return ""
    if len(calls) > 1:
        call = f"tune(..., {', '.join(f'{finder}_kwargs={each!r}' for finder, each in calls.items())})"
    return f"{' '.join(sentences)} Try `{call}`."


class _Look(Driven[dict[str, list[str]]]):
    """Sets the run up, and trains nothing."""

    finder, title = "a search", "Looking for the setting"
    like_a_fit = False

    def __init__(self, finders: list[str]) -> None:
        self._finders = finders

    def run(self, session: Session) -> dict[str, list[str]]:
        self._session, self._request = session, session.request
        return {finder: self._holders(_SETTINGS[finder]) for finder in self._finders}

    def _holders(self, setting: _Setting) -> list[str]:
        """The attributes that equal a value in use. Those that the run follows come first, or a telling name."""
        with self._session.trial() as trial:
            held = numbers_held(self._request.model, self._request.datamodule)
            values = setting.read(trial, self._request.stage)
        equal = [path for value in values for path in held if _is_close(held[path], value)]
        paths = sorted(dict.fromkeys(equal), key=lambda path: not re.search(setting.telling_name, path, re.I))
        paths = paths[:_MOST_TRIED]
        return [path for path in paths if self._follows(setting, path, 2 * held[path], values[0])] or paths

    def _follows(self, setting: _Setting, path: str, value: float, before: float) -> bool:
        attribute = Attribute(path, self._request.model, self._request.datamodule)
        write = functools.partial(attribute.write, value, in_trial=True)
        after = before
        with self._session.tolerating(lambda error: True), self._session.trial(write=write) as trial:
            after = setting.read(trial, self._request.stage)[0]
        return not _is_close(after, before)


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)
