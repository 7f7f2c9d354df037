"""The user's run as a trial: what it scores, whole or shortened."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import attrs
from torch import Tensor

from finders.results import Curve, Details, RunTrial, early_and_late, finite, label_of
from finders.trial import loops
from finders.trial.monitor import keeping_checkpoints
from finders.trial.ranks import Deadline
from finders.trial.trial import Trial
from snapshot.interface import Stage, Trainer
from snapshot.live.apply import Values, name_of, write
from snapshot.live.run_state import RunLength, schedulers_in
from snapshot.recovery.health import floats_in, norms_of
from snapshot.recovery.numerical_errors import is_device_assert, is_divergence, weight_norm

if TYPE_CHECKING:
    from finders.trial.session import Session

# Is shown the steps so far, those of the whole run, and the curve. All ranks must get the same answer.
Until = Callable[[int, int, Curve], bool]
_LOSS_POINTS = 16  # of a curve of the training loss
_NO_EFFECT, _ROUNDING = 1e-3, 1e-5  # of a score


class ScoredRun:
    """Plays the run or a share of it, and records its losses and its monitor."""

    def __init__(self, session: "Session", share: float, until: Until | None) -> None:
        self._session, self._trainer, self._share, self._until = session, session.trainer, share, until
        self._details, self._losses, self._rates = Details(), list[float](), list[float]()
        self._curves: dict[str, dict[int, float]] = {}  # by name. Until the monitor is settled, of all that is logged
        self._kept: list[float] = []  # the values that the run's ModelCheckpoint has looked at
        self._logged: dict[str, Any] = {}  # a tensor stays among the metrics until there is a new one
        self._validated_model: str | None = None  # its fingerprint at the last validation of a whole run
        self._finished: dict[str, float] = {}  # what the model that the run ends with logs, if that is another
        self._is_past_the_run = False  # in a validation of ours, for which the user's hooks may not be ready
        self._size_bias = 0.0
        self._has_diverged = self._is_stopped = self.was_too_fast = False

    @property
    def _curve(self) -> Curve:
        monitor = self._session.monitor
        points = self._curves.get(monitor.metric or "", {}).items()
        return tuple((step, value if math.isfinite(value) else monitor.worst) for step, value in points)

    def is_expected(self, error: Exception) -> bool:
        """Whether it has diverged, or the user's hooks fail as it is too fast or validates once more."""
        if self._is_past_the_run:
            return not is_device_assert(error)
        if self._losses and is_divergence(error, self._session.model):
            return True
        self.was_too_fast = loops.is_from_a_hurried_epoch(error)
        return self.was_too_fast

    def take_steps(self, trial: Trial) -> None:
        session, trainer = self._session, self._trainer
        trial.start_fit()
        self._trial, self._losses, self._logged = trial, trial.losses, dict(trainer.callback_metrics)
        length, label = session.lengths.of_trial(trial), label_of(by_name(session.on_trial), "=") or "your values"
        planned = session.lengths.steps(length)
        options, quickest, began = _options_of(trainer), math.inf, time.perf_counter()
        accumulation, trial.on_batch_start = trainer.accumulate_grad_batches, self._note_rate
        can_be_lost = not trial.has_lost_weights()  # it may hold infinities, as masks
        training = self._whole() if self._share == 1 else self._shortened(length, planned)
        first_epoch = trainer.current_epoch
        try:
            for _ in trial.steps(training):
                quickest, began = min(quickest, time.perf_counter() - began), time.perf_counter()
                session.progress.advance(label)
                self._has_diverged = can_be_lost and trial.has_lost_weights()
                if self._until is not None:
                    self._is_stopped = self._until(len(self._losses), planned, self._curve)
                if self._has_diverged:
                    return
                if self._is_stopped:
                    break
            if self._share < 1:
                self._validate_for_a_score(first_epoch + int((planned - 1) // length.epoch), first_epoch)
            self._size_bias = self._measure_size_bias()
        finally:
            samples, seconds = min(trial.validations, key=lambda each: each[1], default=(0, 0.0))
            rates = () if any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs) else self._rates
            samples_a_step = trial.trained / max(1, len(self._losses))
            # `planned` goes by the Trainer's first accumulation, and not by a later one or by the model's own.
            if trainer.accumulate_grad_batches != accumulation or not trial.model.automatic_optimization:
                samples_a_step = trial.trained / max(1, trial.batches) * accumulation
            costs = planned, samples_a_step, samples, quickest, seconds
            self._details = Details(tuple(self._losses), tuple(rates), options, *costs)

    def record(self, settings: Values, has_failed: bool) -> RunTrial:
        session, diverged, stopped = self._session, self._has_diverged, self._is_stopped
        diverged |= has_failed and not self._is_past_the_run
        last = {name: points[max(points)] for name, points in self._curves.items()}
        if not session.monitor.is_settled and (session.monitor.choice_among(last) or not (diverged or stopped)):
            session.monitor = session.monitor.settled_by(last)
        monitor, curve = session.monitor, self._curve
        if monitor.metric is None:
            curve, score = loss_curve(self._losses), early_and_late(self._losses)[1]
        else:
            kept = session.ranks.gather(monitor.score(self._kept) if self._kept else None)
            values = [value for _, value in curve]
            last_or_best = monitor.score(values[-1:] if self._share == 1 else values)
            score = last_or_best if None in kept else fmean(each or 0.0 for each in kept)
        diverged |= not (math.isfinite(score) or stopped)
        score = monitor.worst if diverged else score
        steps = len(self._losses)
        finished = self._finished.get(monitor.name, score if self._size_bias else None)
        details = attrs.evolve(
            self._details,
            finished=None if finished is None else monitor.score([finished + self._size_bias]),
            has_unknown_end=has_failed and self._is_past_the_run,
            size_bias=self._size_bias,
        )
        score += self._size_bias if self._share < 1 else 0.0  # a whole trial keeps the score that its fit will log
        return RunTrial(by_name(settings), score, curve, steps, self._share, diverged, stopped, details)

    def _whole(self) -> Iterator[None]:
        session, trainer, metric = self._session, self._trainer, self._session.monitor.metric
        for checkpoint in [each for each in keeping_checkpoints(trainer) if metric and each.monitor == metric]:
            loops.watch_saves(checkpoint, functools.partial(self._note_kept, checkpoint.monitor))
        end = Deadline.after(session.lengths.seconds_left)  # the Timer is silenced
        for _ in loops.whole_run(trainer, session.request.position, self._note):
            trainer.should_stop |= end.has_passed(session.ranks)
            yield
        if not trainer.enable_validation:
            return
        loops.finish_the_model(trainer)
        if self._validated_model is None:  # it has ended before its first validation
            loops.validate(trainer)
            self._note(False)
        elif not session.monitor.keeps_best and any(session.ranks.gather(self._validated_model != self._fingerprint())):
            self._is_past_the_run = True
            self._finished = self._validate_again()

    def _fingerprint(self) -> str:
        """It shows any steps, averaging or pruning. It is a text, as a NaN would not equal itself."""
        model = self._session.model
        buffers = [each for each in floats_in(list(model.buffers())) if type(each) is Tensor and each.itemsize > 1]
        return repr([len(self._losses), weight_norm(model), norms_of([each for each in buffers if not each.is_meta])])

    def _shortened(self, length: RunLength, planned: int) -> Iterator[None]:
        session, into_epoch = self._session, self._session.lengths.into_epoch
        if not session.has_a_fast_clock:
            steps = loops.steps_of_share(planned, self._share)
            return loops.start_of_run(self._trainer, session.request.position, steps, self._note)
        if into_epoch >= 1 and not self._trial.has_left_the_epoch:
            loops.start_next_epoch(self._trainer)
        return loops.shortened_run(self._trainer, length, planned, self._share, into_epoch, self._note)

    def _validate_for_a_score(self, *epochs: int) -> None:
        """End a shortened run with a score. A costly one may be logged only in some epochs, and so try these."""
        for epoch in epochs:
            if self._trainer.enable_validation and self._lacks_a_last_score():
                loops.set_epoch(self._trainer, epoch)
                loops.validate(self._trainer)
                self._note(False)

    def _measure_size_bias(self) -> float:
        """Where validation shares a size that is on trial, its score may depend on that, as a mean of means does."""
        session, curve = self._session, self._curve
        own = {key: size for key, size in session.shared_size.items() if session.on_trial.get(key, size) != size}
        if not own or not curve:
            return 0.0

        def score_at(sizes: Values) -> float:
            write({key: sizes[key] for key in own}, session.model, session.request.datamodule)
            Stage(self._trainer, "val").renew()
            return self._validate_again().get(session.monitor.name, math.nan)

        self._is_past_the_run = True
        last, at_own = curve[-1][1], score_at(own)
        if math.isclose(at_own, last, rel_tol=_NO_EFFECT):
            return 0.0
        again = score_at(session.on_trial)  # the model may have moved on since the last
        is_steady = math.isclose(again, last, rel_tol=_ROUNDING) or again == score_at(session.on_trial)
        # A score that differs at the same size too is drawn at random, and tells nothing.
        return at_own - again if is_steady and abs(at_own - again) > _NO_EFFECT * abs(again) else 0.0

    def _validate_again(self) -> dict[str, float]:
        loops.validate(self._trainer)
        return self._newly_logged()

    def _lacks_a_last_score(self) -> bool:
        monitor, steps = self._session.monitor, len(self._losses)
        last = {name: points[steps] for name, points in self._curves.items() if steps in points}
        if monitor.metric is not None:
            return monitor.metric not in last
        return not monitor.is_settled and monitor.choice_among(last) is None

    def _note_rate(self) -> None:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        if len(self._rates) == len(self._losses) and groups and self._share < 1:
            self._rates.append(float(groups[0].get("lr") or 0.0))

    def _note_kept(self, monitor: str, metrics: Mapping[str, Any]) -> None:
        if monitor in metrics:
            self._kept.append(float(metrics[monitor]))

    def _note(self, has_epoch_ended: bool) -> None:
        if self._share == 1 and not has_epoch_ended:
            self._validated_model = self._fingerprint()
        for name, value in self._newly_logged().items():
            self._curves.setdefault(name, {})[len(self._losses)] = value

    def _newly_logged(self) -> dict[str, float]:
        """The values that have been logged since the last call, as their means over the ranks."""
        session, monitor, metrics = self._session, self._session.monitor, self._trainer.callback_metrics
        names = {monitor.name, *(() if monitor.is_settled else self._trial.validation_names)}
        own = {
            name: float(each) for name, each in metrics.items() if name in names and each is not self._logged.get(name)
        }
        self._logged = dict(metrics)
        by_rank = session.ranks.gather(own)
        values = {name: [each[name] for each in by_rank if name in each] for name in itertools.chain(*by_rank)}
        return {name: sum(each) / len(each) for name, each in values.items()}


def by_name(settings: Values) -> dict[str, Any]:
    return {name_of(key) or "lr": value for key, value in settings.items()}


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
