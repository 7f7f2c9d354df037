"""Play the run once with some settings, whole or shortened, and record its losses and its monitor."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any

import attrs

from finders.common.curves import Curve, label_of
from finders.common.losses import early_and_late, finite
from finders.trial import epochs
from finders.trial.divergence import has_lost_weights, is_divergence
from finders.trial.judge import Judge
from finders.trial.session import Adapt, Session
from finders.trial.silence import silence_early_stopping, silence_epoch_ends
from finders.trial.steps import Trial
from finders.trial.stopping import Deadline
from finders.trial.validation import Spread
from snapshot import UsageError
from snapshot.interface import Loader, did_you_mean

Settings = Mapping[str, Any]
# A trial whose fit has started with these settings. It is given the loaders' adapter, and a seed for other batches.
Started = Callable[[Settings, Adapt, int | None], AbstractContextManager[Trial]]
_LOSS_POINTS = 16  # of a curve of the training loss


@attrs.frozen
class RunTrial:
    """The run, or a share of it, with some settings.

    Attributes:
        score: The monitored value that the run would keep, or the worst possible one if it diverged.
        curve: Pairs of the steps taken and the monitored value.
        steps: The optimizer steps taken.
    """

    settings: dict[str, Any]
    score: float
    curve: Curve
    steps: int
    share: float = 1.0
    diverged: bool = False
    _losses: tuple[float, ...] = attrs.field(default=(), repr=False, eq=False)


def losses_of(trial: RunTrial) -> tuple[float, ...]:
    """The training loss of each step."""
    return trial._losses


@attrs.frozen
class Shortening:
    """The plan of one shortened run."""

    share: float
    steps: int
    stride: float  # steps of the real run for each of these
    epoch: float  # the steps of a real one
    checks: Collection[int]  # the steps after which to validate. 0 is before any
    most_validated: float  # samples


@attrs.define
class _Record:
    losses: list[float] = attrs.Factory(list)
    curve: dict[int, float] = attrs.Factory(dict)
    every_n_epochs: int = 1
    passed_over: set[int] = attrs.Factory(set)  # the steps of the curve at which no checkpoint would be kept
    logged: object = None  # the monitor's last tensor, which stays among the metrics until there is a new one
    has_validated: bool = False
    has_diverged: bool = False
    is_enough: bool = False


class Player:
    """Runs one trial at a time. If the monitor turns out not to be logged, the training loss takes its place."""

    def __init__(self, session: Session, started: Started, judge: Judge) -> None:
        self._session, self._trainer, self._started = session, session.trainer, started
        self.judge, self._spread = judge, Spread()
        self.samples_a_step = 0.0  # in the last trial
        self.samples_a_validation = 0.0  # of a whole one, likewise

    def whole(self, settings: Settings, seed: int | None = None) -> RunTrial:
        record, session = _Record(every_n_epochs=self.judge.every_n_epochs), self._session

        def batches(trial: Trial) -> Iterator[None]:
            end = Deadline.after(session.run_seconds_left)  # the Timer is silenced
            for _ in epochs.whole_run(self._trainer, session.request.moment, functools.partial(self._note, record)):
                self._trainer.should_stop |= end.has_passed(session.ranks)
                yield

        self._play(settings, as_it_is, seed, batches, record)
        return self._as_trial(settings, 1.0, record)

    def shortened(
        self,
        settings: Settings,
        plan: Shortening,
        seed: int | None = None,
        is_enough: Callable[[list[float]], bool] = lambda values: False,
    ) -> RunTrial:
        """Play a shortened run. It ends early once `is_enough` holds for the monitor's values so far."""
        record, session = _Record(), self._session

        def sampled(stage: str, number: int, loader: Loader) -> Loader:
            return self._spread(number, loader, plan.most_validated) if stage == "val" else loader

        def note(has_epoch_ended: bool) -> None:
            self._note(record, has_epoch_ended)
            record.is_enough = is_enough(list(record.curve.values()))

        def batches(trial: Trial) -> Iterator[None]:
            def validate() -> None:
                if self._trainer.enable_validation and (self.judge.monitor is not None or session.like_a_fit):
                    self.samples_a_validation = trial.validate(plan.most_validated)
                note(False)

            silence_early_stopping(self._trainer)
            clock = epochs.Clock(self._trainer, plan.epoch, session.into_epoch, note)
            if not session.like_a_fit and silence_epoch_ends(self._trainer):
                clock.stand_in_for_epoch_end()
            return epochs.shortened_run(clock, plan.steps, plan.stride, plan.checks, validate)

        self._play(settings, sampled, seed, batches, record)
        return self._as_trial(settings, plan.share, record)

    def _play(
        self,
        settings: Settings,
        adapt: Adapt,
        seed: int | None,
        batches: Callable[[Trial], Iterator[None]],
        record: _Record,
    ) -> None:
        session, label = self._session, label_of(settings)
        with (
            session.tolerating(lambda error: bool(record.losses) and is_divergence(error, session.model)) as attempt,
            self._started(settings, adapt, seed) as trial,
        ):
            record.logged = self._trainer.callback_metrics.get(self.judge.monitor or "")
            can_be_lost = not has_lost_weights(session.model, session.ranks)  # it may hold infinities, as masks
            for loss in trial.steps(batches(trial)):
                record.losses.append(loss)
                self.samples_a_step = trial.trained / len(record.losses)
                session.progress.advance(label, self.samples_a_step)
                session.check_time()
                record.has_diverged = can_be_lost and has_lost_weights(session.model, session.ranks)
                if record.has_diverged or record.is_enough:
                    break
        record.has_diverged |= attempt.has_failed

    def _note(self, record: _Record, has_epoch_ended: bool) -> None:
        if self.judge.monitor is None:
            return
        metrics = self._trainer.callback_metrics
        logged, before = metrics.get(self.judge.monitor), record.logged
        own = None if logged is None or logged is before else float(logged)
        values = [value for value in self._session.ranks.gather(own) if value is not None]
        if values:
            record.curve[len(record.losses)] = fmean(values) if all(map(math.isfinite, values)) else self.judge.worst
            if (self._trainer.current_epoch + (not has_epoch_ended)) % record.every_n_epochs:
                record.passed_over.add(len(record.losses))
        record.logged = logged
        record.has_validated |= not has_epoch_ended
        if has_epoch_ended and not record.curve and (record.has_validated or not self._trainer.enable_validation):
            self._do_without_monitor(list(metrics))

    def _do_without_monitor(self, logged: list[str]) -> None:
        name = self.judge.name
        if self.judge.is_named:
            hint = did_you_mean(name, logged) if logged else "Nothing is."
            raise UsageError(f"monitor={name!r} is not logged in a trial. {hint} Log it in `validation_step`.")
        self.judge = Judge(stands_in_for=name)

    def _as_trial(self, settings: Settings, share: float, record: _Record) -> RunTrial:
        if self.judge.monitor is not None and not record.curve and not record.has_diverged:
            self._do_without_monitor([])
        if self.judge.monitor is None:
            curve, score = _loss_curve(record.losses), early_and_late(record.losses)[1]
        else:
            curve = tuple(record.curve.items())
            kept = [value for step, value in curve if step not in record.passed_over]
            score = self.judge.score(kept or list(record.curve.values())[-1:])
        diverged = record.has_diverged or not math.isfinite(score)
        score = self.judge.worst if diverged else score
        return RunTrial(dict(settings), score, curve, len(record.losses), share, diverged, tuple(record.losses))


def as_it_is(stage: str, number: int, loader: Loader) -> Loader:
    return loader


def _loss_curve(losses: Sequence[float]) -> Curve:
    """The training loss as a curve, by the means of equal stretches."""
    ends = sorted({math.ceil(len(losses) * number / _LOSS_POINTS) for number in range(_LOSS_POINTS + 1)})
    stretches = {end: finite(losses[start:end]) for start, end in itertools.pairwise(ends)}
    return tuple((end, fmean(each)) for end, each in stretches.items() if each)
