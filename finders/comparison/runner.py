"""Trials with any attributes set, which do just what a fit would."""

import copy
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from finders.common.finder import Aims
from finders.common.report import portable
from finders.comparison.effects import Effects
from finders.trial.judge import judge_of
from finders.trial.player import RunTrial, Settings, as_it_is
from finders.trial.runs import Runs
from finders.trial.session import Adapt, Session
from finders.trial.steps import Trial
from snapshot import UsageError
from snapshot.interface import batch_size_of
from snapshot.live.attribute import Attribute
from snapshot.live.length import length_of_run
from snapshot.live.optimizers import Drift, drift_of, rebuild_optimizers


class SettingsRunner:
    def __init__(self, session: Session, aims: Aims) -> None:
        self._session, self._request, self._budget = session, session.request, aims.budget
        self.runs = Runs(session, self._started, judge_of(session.trainer, aims.monitor, aims.maximize), {})
        self.current: dict[str, Any] = {}  # the user's values, of the settings that have been named
        self.made_by_setup: list[str] = []  # those among them that do not exist before it
        self.drift: Drift | None = None  # where optimizers that have a state are built again
        self.samples = 0  # that the run trains on, roughly
        self.effects = Effects(self.differences)
        self._groups: list[dict[str, Any]] = []  # the optimizers' options in the last trial
        self._is_whole = False  # only such a trial pays for the sanity check
        self._has_trained = session.is_resumed or not self._request.moment.is_ahead("on_fit_start")
        self._look_at_the_run()

    def check(self, settings: Iterable[Settings]) -> None:
        """Refuse what is not a setting, before any step."""
        pairs = [pair for each in settings for pair in each.items()]
        self._look_up([name for name in dict.fromkeys(name for name, _ in pairs) if name not in self.current])
        for name, value in pairs:
            if isinstance(value, str) and isinstance(self.current[name], numbers.Number):
                raise UsageError(f"`{name}` is a number, {self.current[name]}, and {value!r} is text. Give a number.")
            if isinstance(value, numbers.Number) and isinstance(self.current[name], tuple | list):
                raise UsageError(f"`{name}` is {self.current[name]!r}, and {value!r} is one number. Give whole values.")

    def run(self, settings: Settings, share: float, seed: int | None = None) -> RunTrial:
        self._is_whole = share == 1
        if self._is_whole:
            trial = self.runs.player.whole(settings, seed)
        else:
            self.measure_run()
            trial = self.runs.shortened(settings, share, self.runs.length(settings), seed)
        if seed is None:
            self.effects.note(trial, self._groups)
        return trial

    def measure_run(self) -> None:
        self._is_whole = False
        if not self.runs.steps:
            self.runs.measure_run(self._budget)

    def differences(self, first: Settings, second: Settings) -> list[str]:
        return [
            name
            for name, own in self.current.items()
            if portable(first.get(name, own)) != portable(second.get(name, own))
        ]

    def _attribute(self, name: str) -> Attribute:
        return Attribute(name, self._request.model, self._request.datamodule)

    def _look_at_the_run(self) -> None:
        session, trainer = self._session, self._session.trainer
        with session.tolerating(lambda error: False), self._started({}, as_it_is, None) as trial:
            epochs_done = trainer.current_epoch + session.into_epoch
            if 0 <= (trainer.max_epochs or 0) <= epochs_done or 0 <= trainer.max_steps <= trainer.global_step:
                raise UsageError("The run is over, so there is nothing to try. Raise `max_epochs` or `max_steps`.")
            size = batch_size_of(trial.loaders("train")) or 1
            self.samples = length_of_run(trainer, session.into_epoch).steps * trainer.accumulate_grad_batches * size
            self.drift = drift_of(trainer) if self._has_trained else None

    def _look_up(self, names: list[str]) -> None:
        self._session.rewind()
        attributes = [self._attribute(name) for name in names]
        self.current |= {each.name: each.value() for each in attributes if each.exists}
        if late := [each for each in attributes if not each.exists]:
            with self._session.tolerating(lambda error: False), self._session.trial():
                for attribute in late:
                    if not attribute.exists:
                        raise attribute.unknown()
                    self.current[attribute.name] = attribute.value()
                    self.made_by_setup.append(attribute.name)

    @contextmanager
    def _started(self, settings: Settings, adapt: Adapt, seed: int | None) -> Iterator[Trial]:
        unwritten = dict(settings)

        def write() -> None:
            """Write the settings that exist so far. It runs before and after `setup`, which may change a value."""
            for attribute in [each for each in map(self._attribute, unwritten) if each.exists]:
                attribute.write(copy.deepcopy(unwritten.pop(attribute.name)), in_trial=True)

        self._session.on_trial = dict(settings)
        with self._session.trial(adapt, write, seed) as trial:
            trial.start_fit(new_optimizers=not self._has_trained, plays_schedules=True, is_whole=self._is_whole)
            if self.drift is not None and settings:
                rebuild_optimizers(trial.trainer, self.drift)
            groups = (group for optimizer in trial.trainer.optimizers for group in optimizer.param_groups)
            self._groups = [{key: portable(each[key]) for key in each if _is_plain(each[key])} for each in groups]
            yield trial


def _is_plain(value: object) -> bool:
    return isinstance(value, numbers.Number) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def checked_share(share: object) -> float:
    if not isinstance(share, numbers.Real) or isinstance(share, bool) or not 0 < float(share) <= 1:
        raise UsageError(f"share={share!r} cannot be used. Give a share of the run above 0 and up to 1.")
    return float(share)
