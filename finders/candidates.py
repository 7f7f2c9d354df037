"""Settings to try: the checks that they go through, and `trial_runs`, which tries them one at a time."""

import itertools
import math
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from finders.results import SHORTEST, RunTrial, details_of, label_of, portable
from finders.search import Aims, Options, is_positive, start_ranks
from finders.trial.output import progress_bar
from finders.trial.ranks import Deadline
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import (
    AnyDataModule,
    AnyModule,
    AnyTrainer,
    Loaders,
    Url,
    batch_size_of,
    listing,
    spawns,
    undone,
)
from snapshot.live.apply import Values
from snapshot.live.run_state import check_hook, request_for
from snapshot.live.side_effects import is_trial_or_replay

Candidates = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
_MOST_CANDIDATES = 1000
_MOST_TRIED = 4  # of a setting's values, to see whether it has an effect
_ROUNDING = 1e-6  # of a loss
_CLEARLY = 10  # times the gap between two trials of the same settings, which a GPU's kernels make
_FORMS = 'Give a grid, such as {"weight_decay": [0, 0.1]}, or a list of dicts of settings.'


def checked_settings(settings: object, called: str) -> dict[str, Any]:
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise UsageError(f'{called}={settings!r} cannot be used. Give a dict by attribute, such as {{"lr": 0.01}}.')
    for name in (name for name in settings if name.startswith("trainer.")):
        raise UsageError(
            f"`{name}` is a setting of the Trainer, and only those of the model and the datamodule can be tried. Fit "
            "once with each value, inside `snapshot.override`."
        )
    return dict(settings)


def changes_in(settings: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in sorted(settings) if portable(settings[name]) != portable(current[name])}


def checked_candidates(given: Any) -> tuple[dict[str, Any], ...]:
    if isinstance(given, Mapping):
        grid = {name: _values(name, values) for name, values in checked_settings(given, "candidates").items()}
        _check_count(math.prod(map(len, grid.values())))
        candidates = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    elif isinstance(given, Iterable) and not isinstance(given, str):
        candidates = [checked_settings(each, f"candidates[{number}]") for number, each in enumerate(given)]
        _check_count(len(candidates))
    else:
        candidates = []
    if not any(candidates):
        raise UsageError(f"candidates={given!r} has nothing to try. {_FORMS}")
    return tuple(candidates)


def _values(name: str, given: Any) -> list[Any]:
    values = given.tolist() if hasattr(given, "tolist") else given
    is_a_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    values = list(values) if is_a_list else []
    if not values:
        raise UsageError(f"candidates[{name!r}]={given!r} is not a list of values to try. {_FORMS}")
    return values


def _check_count(count: int) -> None:
    if count > _MOST_CANDIDATES:
        raise UsageError(
            f"There are {count:,} candidates, and `compare` takes up to {_MOST_CANDIDATES:,}. For a space so large, "
            "let Optuna choose what `finders.trial_runs` tries."
        )


def current_values(
    session: Session, candidates: Iterable[Mapping[str, Any]], known: Mapping[str, Any]
) -> dict[str, Any]:
    """Add the user's values of these settings to those that are `known`. Refuse what is not a setting."""
    current = dict(known)
    pairs = [pair for each in candidates for pair in each.items()]
    if missing := [session.attribute(name) for name in dict(pairs) if name not in current]:
        with session.probe({}, needs_weights=False):
            for attribute in missing:
                if not attribute.exists:
                    raise attribute.unknown()
                current[attribute.name] = attribute.value()
    for name, value in pairs:
        if isinstance(value, str) and isinstance(current[name], numbers.Number):
            raise UsageError(f"`{name}` is a number, {current[name]}, and {value!r} is text. Give a number.")
        if isinstance(value, numbers.Number) and isinstance(current[name], tuple | list):
            raise UsageError(f"`{name}` is {current[name]!r}, and {value!r} is one number. Give whole values.")
    return current


def sizes_of_validation(session: Session, candidates: Sequence[dict[str, Any]], current: Values) -> Values:
    """The user's values of the settings that validation's batch size follows."""

    def size(settings: Values) -> int | None:
        with session.probe(settings, needs_weights=False) as trial:
            return batch_size_of(trial.new_loaders("val"))

    counts = {name: value for each in candidates for name, value in each.items() if type(current[name]) is int}
    own = size({}) if counts else None
    return {name: current[name] for name, value in counts.items() if size({name: value}) != own}


def refuse_a_finished_run(session: Session) -> None:
    session.lengths.measure({}, counts=False)
    if session.lengths.is_over:
        raise UsageError("The run is over, so there is nothing to try. Raise `max_epochs` or `max_steps`.")


def refuse_idle_settings(session: Session, candidates: Sequence[dict[str, Any]], longer: float) -> None:
    """Refuse a setting that changes nothing, as two trials that differ only in it go alike.

    Each is tried for a few steps. It may only matter late, so it gets a `longer` share before it is refused.
    """
    trials: dict[str, RunTrial] = {}

    def once(settings: Mapping[str, Any], share: float, number: int = 0) -> RunTrial:
        if (key := repr((settings, share, number))) not in trials:
            trials[key] = session.run(settings, share)
        return trials[key]

    def matters(name: str, candidate: dict[str, Any], share: float) -> bool:
        without = {other: value for other, value in candidate.items() if other != name}
        gap = _distance(once(candidate, share), once(without, share))
        if gap == math.inf or gap <= _ROUNDING:
            return gap == math.inf
        return gap > _CLEARLY * _distance(once(without, share), once(without, share, 1))

    for name in dict.fromkeys(name for each in candidates for name in each):
        first, *others = {repr(each[name]): each for each in reversed(candidates) if name in each}.values()
        ends = [first, *others[-1:]]
        matters_soon = any(matters(name, each, SHORTEST) for each in [*ends, *others[:-1]][:_MOST_TRIED])
        if not (matters_soon or any(matters(name, each, longer) for each in ends)):
            raise _no_effect([name])


def _distance(first: RunTrial, second: RunTrial) -> float:
    """How far apart two trials went, as a share of their values. A value that reaches the optimizer is in use."""
    one, other = ([*details_of(each).losses, *(value for _, value in each.curve)] for each in (first, second))
    if details_of(first).options != details_of(second).options or len(one) != len(other) or first.diverged:
        return math.inf
    gaps = (abs(a - b) / max(abs(a), abs(b)) for a, b in zip(one, other, strict=True) if repr(a) != repr(b) and a != b)
    return max((math.inf if math.isnan(gap) else gap for gap in gaps), default=0.0)


def _no_effect(names: Iterable[str]) -> UsageError:
    return UsageError(
        f"Setting {listing([f'`{name}`' for name in names])} changed nothing: the trials went alike. `__init__` may "
        "have used it up, or `setup` if the fit has begun. Or the loader or the optimizer may be ready-made. Read it "
        'where it is needed, or name the place that it was given to, such as "dropout.p".'
    )


class _TrialOptions(Options):
    name = "trial_runs"


@contextmanager
def trial_runs(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> Iterator[Callable[..., RunTrial]]:
    """A context that gives `run(settings, share=1.0)`, which tries settings from where the run stands.

    Before a fit, a whole trial scores exactly what a fit with those values would. Afterwards there is no trace. The
    arguments are those of `compare`.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = pl.Trainer(max_epochs=2, logger=False, enable_progress_bar=False)
    >>> with trial_runs(trainer, BoringModel()) as run:
    ...     run({}).steps, run({}, share=0.25).steps
    (128, 32)
    """
    aims, options = Aims(None, monitor, maximize), _TrialOptions(ckpt_path=ckpt_path, snapshot_url=snapshot_url)
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule)
    if is_trial_or_replay(trainer):
        yield lambda settings, share=1.0: RunTrial(dict(settings), math.nan, (), 0, share)
        return
    check_hook(request, "trial_runs")
    if spawns(trainer):
        raise UsageError(
            "`trial_runs` cannot run your block in ranks that are spawned. Use strategy='ddp', call it from a hook, "
            "or use `compare`."
        )
    start_ranks(trainer)
    with Session(request, options, aims, Deadline()) as session:
        run = _OneAtATime(session)
        try:
            yield run
        finally:
            run.thread = None


class _OneAtATime:
    """The `run` that `trial_runs` gives."""

    def __init__(self, session: Session) -> None:
        self._session, self._current, self._trials = session, dict[str, Any](), list[RunTrial]()
        self._matter = set[str]()  # the settings that have been seen to
        self.thread: threading.Thread | None = threading.current_thread()
        refuse_a_finished_run(session)
        session.rewind()

    def __call__(self, settings: Mapping[str, Any], share: float = 1.0) -> RunTrial:
        if self.thread is not threading.current_thread():
            raise UsageError("`run` works only inside its `with` block, and in that thread. For more, start processes.")
        session, settings = self._session, checked_settings(settings, "settings")
        if not is_positive(share) or share > 1:
            raise UsageError(f"share={share!r} cannot be used. Give a share of the run above 0 and up to 1.")
        title = f"Trying {label_of(settings) or 'your values'}"
        # A block that draws its settings at random must not get the same draws again after each trial.
        with (
            undone(session.trainer, session.global_generators),
            progress_bar(session.trainer, title, Deadline()) as session.progress,
        ):
            try:
                self._current = current_values(session, [settings], self._current)
                session.progress.begin("trial", float(share) * session.lengths.own.steps)
                trial = session.run(settings, float(share))
            finally:
                session.rewind()
        self._check_effect(trial)
        return trial

    def _check_effect(self, trial: RunTrial) -> None:
        """Refuse settings that are all that two trials differ in, if those went alike."""
        gaps = []
        for other in (each for each in self._trials if each.share == trial.share):
            names = set(changes_in(self._current | trial.settings, self._current | other.settings))
            gaps.append((names, _distance(trial, other)))
        self._matter.update(*(names for names, gap in gaps if gap and len(names) == 1))
        for names, gap in gaps:
            if names and not gap and names.isdisjoint(self._matter):
                raise _no_effect(sorted(names))
        self._trials.append(trial)
