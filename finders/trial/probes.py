"""What takes a trial's steps and watches them: the run itself, whole or shortened, or a finder's own probe."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from finders.records import Curve, Details, RunTrial, early_and_late, finite
from finders.trial import epochs, loops
from finders.trial.clock import shortened_run
from finders.trial.divergence import has_lost_weights, is_divergence
from finders.trial.judge import keeping_checkpoints
from finders.trial.stopping import Deadline
from finders.trial.trial import Trial
from snapshot.interface import Loader, Trainer
from snapshot.live.apply import Values, name_of
from snapshot.live.length import RunLength
from snapshot.live.run_state import schedulers_in

if TYPE_CHECKING:
    from finders.trial.session import Session

Until = Callable[[int, Curve], bool]  # is shown the steps and the curve so far. All ranks must get the same answer
_LOSS_POINTS = 16  # of a curve of the training loss
_MOST_TO_SETTLE = 64  # steps, in which a gradient scaler finds its scale


class Probe:
    """Takes the steps of one trial, and keeps what it measures. Its trial gives up some likeness for speed.

    `setup` runs once for all such trials, they share their loaders' workers, and the generators are seeded from the
    step and the rank, so that every facade gets the same answer.
    """

    is_the_run = False  # True: do just what a fit does
    has_failed = False  # on any rank, with an error that it tolerates
    failure = ""  # that of this rank

    def adapt(self, stage: str, number: int, loader: Loader) -> Any:
        """The loader that the trial uses in place of one of the run's."""
        return loader

    def tolerates(self, error: Exception) -> bool:
        """Whether this error ends only the trial, and not the search."""
        return False

    def take_steps(self, trial: Trial) -> None:
        raise NotImplementedError

    def record(self, settings: Values) -> RunTrial:
        return RunTrial(dict(settings), math.nan, (), 0, 0.0, self.has_failed)


class Settling(Probe):
    """Finds a gradient scaler's scale. A new scaler skips steps until it has, which would be most of a short trial."""

    def __init__(self, session: "Session") -> None:
        self.adapt = session.replays  # type: ignore[method-assign]
        self.scale: float | None = None

    def take_steps(self, trial: Trial) -> None:
        trial.start_fit()
        scaler: Any = trial.trainer.scaler
        first = scale = scaler.get_scale()
        for loss in itertools.islice(
            trial.steps(epochs.without_end(trial.trainer, ends_epochs=False)), _MOST_TO_SETTLE
        ):
            before, scale = scale, scaler.get_scale()
            if math.isfinite(loss) and scale >= before:
                self.scale = scale / 2 if scale < first else None  # half leaves room for a harder batch
                return


class TheRun(Probe):
    """Plays the run or a share of it, and records its losses and its monitor."""

    is_the_run = True

    def __init__(self, session: "Session", share: float, until: Until | None) -> None:
        self._session, self._trainer, self._share, self._until = session, session.trainer, share, until
        self._details, self._losses, self._rates = Details(), list[float](), list[float]()
        self._curve: dict[int, float] = {}
        self._kept: list[float] = []  # the values that the run's ModelCheckpoint has looked at
        self._logged: dict[str, Any] = {}  # a tensor stays among the metrics until there is a new one
        self._has_validated = self._has_diverged = self._is_stopped = False

    def adapt(self, stage: str, number: int, loader: Loader) -> Any:
        return self._session.replays(stage, number, loader)

    def tolerates(self, error: Exception) -> bool:
        return bool(self._losses) and is_divergence(error, self._session.model)

    def take_steps(self, trial: Trial) -> None:
        session, trainer = self._session, self._trainer
        trial.start_fit(share=self._share)
        self._trial, self._losses, self._logged = trial, trial.losses, dict(trainer.callback_metrics)
        length = session.lengths.of_trial(trial)
        self._planned = session.lengths.steps(length)
        options, quickest, began = _options_of(trainer), math.inf, time.perf_counter()
        trial.on_batch_start = self._note_rate
        can_be_lost = not has_lost_weights(session.model, session.ranks)  # it may hold infinities, as masks
        try:
            for _ in trial.steps(self._whole() if self._share == 1 else self._shortened(length)):
                quickest, began = min(quickest, time.perf_counter() - began), time.perf_counter()
                session.progress.advance(session.label)
                self._has_diverged = can_be_lost and has_lost_weights(session.model, session.ranks)
                self._is_stopped = bool(self._until and self._until(len(self._losses), tuple(self._curve.items())))
                if self._has_diverged or self._is_stopped:
                    break
        finally:
            samples, seconds = min(trial.validations, key=lambda each: each[1], default=(0, 0.0))
            rates = () if any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs) else self._rates
            costs = self._planned, trial.trained, samples, quickest, seconds
            self._details = Details(tuple(self._losses), tuple(rates), options, *costs)

    def record(self, settings: Values) -> RunTrial:
        session, diverged = self._session, self._has_diverged or self.has_failed
        if session.judge.monitor is not None and not (self._curve or diverged or self._is_stopped):
            session.judge = session.judge.without_its_monitor([])
        judge, curve = session.judge, tuple(self._curve.items())
        if judge.monitor is None:
            curve, score = loss_curve(self._losses), early_and_late(self._losses)[1]
        else:
            kept = session.ranks.gather(judge.score(self._kept) if self._kept else None)
            values = list(self._curve.values())
            last_or_best = judge.score(values[-1:] if self._share == 1 else values)
            score = last_or_best if None in kept else fmean(each or 0.0 for each in kept)
        diverged |= not (math.isfinite(score) or self._is_stopped)
        named = {name_of(key) or "lr": value for key, value in settings.items()}
        score = judge.worst if diverged else score
        return RunTrial(named, score, curve, len(self._losses), self._share, diverged, self._is_stopped, self._details)

    def _whole(self) -> Iterator[None]:
        session, trainer, monitor = self._session, self._trainer, self._session.judge.monitor
        for checkpoint in [each for each in keeping_checkpoints(trainer) if monitor and each.monitor == monitor]:
            loops.watch_saves(checkpoint, functools.partial(self._note_kept, checkpoint.monitor))
        end = Deadline.after(session.lengths.seconds_left)  # the Timer is silenced
        for _ in epochs.whole_run(trainer, session.request.moment, self._note):
            trainer.should_stop |= end.has_passed(session.ranks)
            yield
        if trainer.enable_validation and not self._has_validated:  # it has ended before its first validation
            loops.validate(trainer)
            self._note(False)

    def _shortened(self, length: RunLength) -> Iterator[None]:
        session, lengths = self._session, self._session.lengths
        if lengths.into_epoch >= 1 and session.request.moment.hook != "on_train_epoch_end":
            epochs.start_next_epoch(self._trainer)
        return shortened_run(self._trainer, length, self._planned, self._share, lengths.into_epoch, self._note)

    def _note_rate(self) -> None:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        if len(self._rates) == len(self._losses) and groups and self._share < 1:
            self._rates.append(float(groups[0].get("lr") or 0.0))

    def _note_kept(self, monitor: str, metrics: Mapping[str, Any]) -> None:
        if monitor in metrics:
            self._kept.append(float(metrics[monitor]))

    def _note(self, has_epoch_ended: bool) -> None:
        session, metrics = self._session, self._trainer.callback_metrics
        self._has_validated |= not has_epoch_ended
        has_had_its_chance = self._has_validated or not self._trainer.enable_validation
        if session.judge.is_open and has_had_its_chance:
            session.judge = session.judge.among(max(session.ranks.gather(self._trial.validation_names), key=len))
        judge = session.judge
        if judge.monitor is None:
            return
        logged = metrics.get(judge.monitor)
        own = None if logged is None or logged is self._logged.get(judge.monitor) else float(logged)
        self._logged[judge.monitor] = logged
        if values := [value for value in session.ranks.gather(own) if value is not None]:
            self._curve[len(self._losses)] = fmean(values) if all(map(math.isfinite, values)) else judge.worst
        if has_epoch_ended and has_had_its_chance and not self._curve:
            session.judge = judge.without_its_monitor(list(metrics))


def _options_of(trainer: Trainer) -> str:
    holders = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    holders += map(vars, schedulers_in(trainer))
    return repr([{name: value for name, value in holder.items() if _is_plain(value)} for holder in holders])


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, tuple | list) and all(map(_is_plain, value)))


def loss_curve(losses: Sequence[float]) -> Curve:
    """The training loss as a curve, by the means of equal stretches."""
    ends = sorted({math.ceil(len(losses) * number / _LOSS_POINTS) for number in range(_LOSS_POINTS + 1)})
    stretches = {end: finite(losses[start:end]) for start, end in itertools.pairwise(ends)}
    return tuple((end, fmean(each)) for end, each in stretches.items() if each)
