"""Go through the epochs of a run on a trial's loops: all of it as Lightning does, or shortened.

Both train on one batch for each item.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from finders.trial import loops
from snapshot.adapter import do_nothing, patch
from snapshot.interface import Moment, Trainer
from snapshot.live import run_state

Note = Callable[[bool], None]  # is called where a monitor may have a new value, with whether an epoch has ended


def whole_run(trainer: Trainer, moment: Moment, note: Note) -> Iterator[None]:
    """What `fit_loop.run` does after the first epoch's start hooks. In mid-epoch, the batches left are fresh ones."""
    loop: Any = trainer.fit_loop
    if moment.hook == "on_train_epoch_end":
        _skip_to_next_epoch(trainer)
    elif run_state.is_inside_epoch(moment):
        _stand_after_last_batch(trainer)
        if moment.hook != "on_train_batch_start":
            _after_batch(trainer, note)
    else:
        loop.epoch_loop.reset()
    while True:
        while not loop.epoch_loop.done:
            try:
                loop.epoch_loop.advance(loop._data_fetcher)
            except StopIteration:
                break
            yield
            _after_batch(trainer, note)
        loop.on_advance_end()
        note(True)
        if loop.done:
            return
        loop.on_advance_start()
        loop.epoch_loop.reset()
        loops.restart_batches(trainer)


def shortened_run(
    clock: "Clock", steps: int, stride: float, checks: Collection[int], validate: Callable[[], None]
) -> Iterator[None]:
    """Take `steps` steps, each of which moves the run's clock by `stride`, and validate after those in `checks`.

    The batches go on from one of these short epochs to the next.
    """
    taken = 0
    if taken in checks:
        validate()
    for _ in loops.training_batches(clock.trainer):
        yield
        if run_state.is_accumulating(clock.trainer):
            continue
        taken += 1
        clock.count_step()
        if taken in checks:
            validate()
            clock.has_news = True
        if taken == steps:
            break
        clock.move_to(int(taken * stride))
    clock.end_epoch()


class Clock:
    """Where the real run would be: its schedules, its `global_step` and its epochs. `epoch` is the steps of one."""

    def __init__(self, trainer: Trainer, epoch: float, into_epoch: float, note: Note) -> None:
        if into_epoch >= 1:
            _skip_to_next_epoch(trainer)
        self.trainer, self._epoch, self._note = trainer, epoch, note
        self._loop: Any = trainer.fit_loop
        self._first_step, self._steps = trainer.global_step, 0
        self._steps_into_epoch = round(into_epoch % 1 * epoch) if epoch < math.inf else 0
        self._has_trained = False  # in this epoch, which a long stride may leave with no batch
        self.has_news = False  # for the schedulers that wait for a plateau
        by_lightning = [each.scheduler for each in self._configs()]
        self._stepped_by_user = [
            each
            for each in run_state.schedulers_in(trainer)
            if each not in by_lightning and hasattr(each, "last_epoch") and not isinstance(each, ReduceLROnPlateau)
        ]
        self._positions = [each.last_epoch for each in self._stepped_by_user]
        self._stepped_at_epoch_end: list[Any] = []
        patch(self._loop.epoch_loop, "update_lr_schedulers", do_nothing)

    def stand_in_for_epoch_end(self) -> None:
        """Step the user's own schedulers at each epoch's end, unless other code is seen to step them."""
        self._stepped_at_epoch_end = list(self._stepped_by_user)

    def count_step(self) -> None:
        self._has_trained = True
        self._loop.epoch_loop._batches_that_stepped += 1

    def move_to(self, steps: int) -> None:
        for scheduler in self._moved_by_user() * (steps - self._steps - 1):
            scheduler.step()
        while self._steps < steps:
            self._steps += 1
            self._steps_into_epoch += 1
            self._step_schedulers("step")
            if self._steps_into_epoch >= self._epoch:
                self._next_epoch()
        if self.trainer.lightning_module.automatic_optimization:  # a manual step may take turns by this count
            run_state.set_global_step(self.trainer, self._first_step + steps)
        self._positions = [each.last_epoch for each in self._stepped_by_user]

    def end_epoch(self) -> None:
        if self._has_trained:
            self._loop.on_advance_end()
            self._note(True)
        else:  # its end hooks would find no outputs
            self._loop.epoch_progress.increment_processed()
            self._loop.epoch_progress.increment_completed()

    def _next_epoch(self) -> None:
        self._step_schedulers("epoch")
        self.end_epoch()
        metrics = self.trainer.callback_metrics if self.has_news else {}
        monitors = [each.monitor for each in self._configs() if each.reduce_on_plateau]
        if monitors and all(name in metrics for name in monitors):
            self._loop.epoch_loop._update_learning_rates("epoch", update_plateau_schedulers=True)
        self._steps_into_epoch, self._has_trained, self.has_news = 0, False, False
        self._positions = [each.last_epoch for each in self._stepped_by_user]
        self._loop.on_advance_start()
        self._moved_by_user()
        for scheduler in self._stepped_at_epoch_end:
            scheduler.step()

    def _moved_by_user(self) -> list[Any]:
        pairs = zip(self._stepped_by_user, self._positions, strict=True)
        moved = [scheduler for scheduler, position in pairs if scheduler.last_epoch != position]
        self._stepped_at_epoch_end = [each for each in self._stepped_at_epoch_end if each not in moved]
        return moved

    def _step_schedulers(self, interval: str) -> None:
        self._loop.epoch_loop._update_learning_rates(interval, update_plateau_schedulers=False)

    def _configs(self) -> list[Any]:
        """The configs of the schedulers that Lightning steps."""
        return self.trainer.lr_scheduler_configs if self.trainer.lightning_module.automatic_optimization else []


def _after_batch(trainer: Trainer, note: Note) -> None:
    loop: Any = trainer.fit_loop
    validates = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
    loop.epoch_loop.on_advance_end(loop._data_fetcher)
    if validates:
        note(False)


def _stand_after_last_batch(trainer: Trainer) -> None:
    loop: Any = trainer.fit_loop
    progress = loop.epoch_loop.batch_progress
    for counts in (progress.current, progress.total):
        counts.ready = counts.started = counts.completed = counts.processed
    progress.is_last_batch = progress.current.processed >= trainer.num_training_batches
    loop._data_fetcher.fetched += progress.current.processed


def _skip_to_next_epoch(trainer: Trainer) -> None:
    loop: Any = trainer.fit_loop
    counts = loop.epoch_progress.current
    counts.processed = counts.completed = counts.completed + 1
    loop.on_advance_start()
    loop.epoch_loop.reset()
