"""Where a model has no `batch_size` or `lr`, point at the attributes that hold the values which its run uses."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from torch.optim.lr_scheduler import LambdaLR

from finders.common.attribute import numbers_held
from finders.common.errors import MissingSetting
from finders.common.options import Options
from finders.common.request import Request, check_moment
from finders.live.rates import factors_of, nominal_rates, schedulers_of
from finders.trial.driver import Driven, drive
from finders.trial.length import length_of_run
from finders.trial.session import Session
from snapshot.interface import batch_size_of, listing

_ARGUMENTS = {"scale_batch_size": "batch_arg_name", "lr_find": "attr_name"}
_SUBJECTS = {"scale_batch_size": "batch size", "lr_find": "learning rate"}
_TELLING = {"scale_batch_size": re.compile("batch|bs", re.I), "lr_find": re.compile("lr|rate", re.I)}
_MOST_STEPS = 100_000  # of a schedule, among which its top is looked for


@contextmanager
def pointing_at_settings(request: Request, given: Mapping[str, Mapping[str, object]]) -> Iterator[None]:
    """`given` has the arguments of each finder in the call, where they are not the defaults."""
    try:
        yield
    except MissingSetting as error:
        with suppress(Exception):  # the refusal stands without a hint
            check_moment(request, "a search")
            found = drive(request, Options(), _Look)
            error.args = (f"{error} {_hint(given, found)}".strip(),)
        raise


def _hint(given: Mapping[str, Mapping[str, object]], found: dict[str, list[str]]) -> str:
    """Nothing is said of a setting that the call has found."""
    usual = {"scale_batch_size": ["batch_size"], "lr_find": ["lr", "learning_rate"]}
    calls, sentences = {finder: dict(arguments) for finder, arguments in given.items()}, []
    for finder, paths in found.items():
        if finder in calls and paths and not {calls[finder].get(_ARGUMENTS[finder]), *usual[finder]} & {*paths}:
            calls[finder][_ARGUMENTS[finder]] = paths[0]
            sentences.append(f"The {_SUBJECTS[finder]} in use is the value of {listing([f'`{p}`' for p in paths])}.")
    if not sentences:
        return ""
    if len(calls) > 1:
        arguments = [f"{finder}_kwargs={each!r}" for finder, each in calls.items()]
        return f"{' '.join(sentences)} Try `tune(..., {', '.join(arguments)})`."
    ((finder, each),) = calls.items()
    return f"{sentences[0]} Try `{_ARGUMENTS[finder]}={json.dumps(each[_ARGUMENTS[finder]])}`."


class _Look(Driven[dict[str, list[str]]]):
    """Sets the run up, and trains nothing."""

    finder, title = "a search", "Looking for the setting"

    def run(self, session: Session) -> dict[str, list[str]]:
        request = session.request
        with session.trial() as trial:
            in_use = {"scale_batch_size": [batch_size_of(trial.loaders(request.stage)) or math.nan]}
            if request.method == "fit":
                trial.start_fit(plays_schedules=True)
                in_use["lr_find"] = _rates(session)
            held = numbers_held(request.model, request.datamodule)
        return {finder: _holders(held, values, _TELLING[finder]) for finder, values in in_use.items()}

    def best_so_far(self) -> None:
        return None


def _rates(session: Session) -> list[float]:
    """The highest first. A LambdaLR may take the rate above the optimizer's own."""
    trainer, rates = session.trainer, list[float]()
    steps = range(int(min(length_of_run(trainer).steps, _MOST_STEPS)) + 1)
    for optimizer in trainer.optimizers:
        rates += nominal_rates(trainer, optimizer)
        for scheduler in schedulers_of(trainer, optimizer):
            if isinstance(scheduler, LambdaLR):
                rates.append(float(scheduler.base_lrs[0]) * max(factors_of(scheduler, steps), default=1))
    return sorted(rates, reverse=True)


def _holders(held: dict[str, float], values: list[float], telling: re.Pattern[str]) -> list[str]:
    """Those with a telling name first: a layer's width may equal the batch size."""
    paths = [path for value in values for path, own in held.items() if math.isclose(own, value, rel_tol=1e-6)]
    return sorted(dict.fromkeys(paths), key=lambda path: not telling.search(path))
