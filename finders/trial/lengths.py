"""How long the user's run is, with its own settings and with others."""

import itertools
import math
import time
from typing import TYPE_CHECKING

import attrs

from finders.trial import loops
from finders.trial.trial import Trial
from snapshot.interface import batch_size_of, timer_of
from snapshot.live.apply import Values
from snapshot.live.run_state import RunLength, length_of_run, share_of_epoch_done

if TYPE_CHECKING:
    from finders.trial.session import Session

_STEPS_TO_TIME = 3  # the first pays for starting up
_MOST_COUNTED, _SECONDS_TO_COUNT = 4096, 30.0  # batches of a loader that has no length
_MOST_USED_UP = 128  # of one that gives each batch only once. The trials of a longer run would take as many


class Lengths:
    """Measures the run with the user's settings once, and works out its length with any others. All ranks must call.

    The Trainer's limits do not give it for a stream, under `max_time` or under EarlyStopping.

    Attributes:
        own: What is left of the user's run, once `measure` has been called.
        stops_after: The steps that it takes, once it has been seen to stop early or to go on.
        is_counted: False if a stream's epoch is only known to be at least as long as `own` has it.
        steps_an_update: Under manual optimization each batch counts as a step, and the model may accumulate several.
    """

    def __init__(self, session: "Session") -> None:
        self._session, timer = session, timer_of(session.trainer)
        self.into_epoch = share_of_epoch_done(session.trainer, session.request.position)
        left = timer and timer.time_remaining()
        self.seconds_left = math.inf if left is None else max(0.0, left)  # under `max_time`
        self.own, self.stops_after, self.is_counted = RunLength(), math.inf, True
        self.validates = self.is_over = self._has_measured = self._has_counted = False
        self._steps_in_time = self._stream_samples = math.inf
        self.steps_an_update = 1

    @property
    def is_ended_by_the_clock(self) -> bool:
        return self._steps_in_time <= self.own.cap + 1 < math.inf

    def measure(self, settings: Values, *, counts: bool = True) -> RunLength:
        """Return the length of the user's run. Without `counts`, a stream is not read to find its end."""
        if self._has_measured and (self._has_counted or not counts):
            return self.own
        with self._session.probe(settings, self._session.replayed) as trial:
            trial.start_fit()
            self._look_at(trial)
            if self.seconds_left < math.inf and not self._has_measured:
                self._steps_in_time = self.seconds_left / _seconds_a_step(trial)
            if counts:
                self._count_stream(trial)
            self.own = self.of_trial(trial)
        self._has_measured, self._has_counted = True, counts
        return self.own

    def read_from(self, trial: Trial) -> None:
        """Take the length from a trial that has started anyway, which saves a rewind. A timed run needs its own."""
        if not self._has_measured and self.seconds_left == math.inf:
            self._look_at(trial)
            self.own, self._has_measured = self.of_trial(trial), True

    def of(self, settings: Values) -> RunLength:
        with self._session.probe(settings) as trial:
            trial.start_fit()
            return self.of_trial(trial)

    def of_trial(self, trial: Trial) -> RunLength:
        """The length of the run that a trial has started, the same on every rank."""
        length = length_of_run(trial.trainer, 0.0 if trial.has_left_the_epoch else self.into_epoch)
        epoch = length.epoch
        if epoch == math.inf > self._stream_samples:
            epoch = max(1, math.ceil(self._stream_samples / _samples_a_step(trial)))
        length = attrs.evolve(length, epoch=epoch, most_steps=min(length.most_steps, self._steps_in_time))
        return min(self._session.ranks.gather(length), key=lambda each: (each.cap, each.epoch))  # data may be uneven

    def steps(self, length: RunLength) -> int:
        """The steps of a run of this length. One that stops early is taken to need as many epochs as the user's."""
        if self.stops_after == math.inf:
            return length.steps
        ratio = length.epoch / self.own.epoch if max(length.epoch, self.own.epoch) < math.inf else 1.0
        return round(min(length.cap, max(1, self.stops_after * ratio)))

    def count_accumulation(self, settings: Values) -> None:
        """Measure `steps_an_update`, which takes one update with these settings."""
        session = self._session
        if not session.model.automatic_optimization:
            with session.probe(settings, session.replayed) as trial:
                trial.start_fit()
                next(trial.steps(), None)
            self.steps_an_update = max(1, *session.ranks.gather(trial.batches))

    def _look_at(self, trial: Trial) -> None:
        trainer = trial.trainer
        self.validates = bool(trial.loaders("val"))
        epochs_done = trainer.current_epoch + self.into_epoch
        self.is_over = 0 <= (trainer.max_epochs or 0) <= epochs_done or 0 <= trainer.max_steps <= trainer.global_step

    def _count_stream(self, trial: Trial) -> None:
        """Read a stream to its end, if the run's length depends on that and it does not take too long."""
        session, length, accumulation = self._session, self.of_trial(trial), trial.trainer.accumulate_grad_batches
        goes_by_steps = length.most_steps < math.inf and length.epochs == math.inf
        if length.epoch < math.inf or goes_by_steps:
            return
        most = min(_MOST_USED_UP if session.has_one_shots else _MOST_COUNTED, length.most_steps * accumulation)
        end = time.monotonic() + min(_SECONDS_TO_COUNT, session.deadline.seconds_left / 4)
        batches, has_ended = 0, True
        for batches, _ in enumerate(loops.training_data(trial.trainer), 1):
            if batches >= most or time.monotonic() > end:
                has_ended = False
                break
        batches, has_ended = min(session.ranks.gather((batches, has_ended)))
        if has_ended or (length.most_steps == math.inf and not session.has_one_shots):
            self._stream_samples, self.is_counted = batches * _samples_a_step(trial) / accumulation, has_ended


def _samples_a_step(trial: Trial) -> int:
    return (batch_size_of(trial.loaders("train")) or 1) * trial.trainer.accumulate_grad_batches


def _seconds_a_step(trial: Trial) -> float:
    marks = [time.perf_counter(), *(time.perf_counter() for _ in itertools.islice(trial.steps(), _STEPS_TO_TIME))]
    return max(1e-9, min((end - start for start, end in itertools.pairwise(marks)), default=0.0))
