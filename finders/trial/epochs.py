"""Go through a run's batches on a trial's loops: as Lightning does, or without an end. Each item is one batch."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from finders.trial import loops
from snapshot.interface import Moment, Trainer
from snapshot.live import run_state
from snapshot.live.loaders import drawing_nothing

Note = Callable[[bool], None]  # is called where a monitor may have a new value, with whether an epoch has ended


def whole_run(trainer: Trainer, moment: Moment, note: Note) -> Iterator[None]:
    """What `fit_loop.run` does after the first epoch's start hooks. In mid-epoch, the batches left are fresh ones."""
    loop: Any = trainer.fit_loop
    if run_state.is_inside_epoch(moment) and moment.hook != "on_train_epoch_end":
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


def without_end(trainer: Trainer, *, ends_epochs: bool) -> Iterator[None]:
    """Go round the data as often as it takes, unless it gives no batch. With `ends_epochs`, validate and end each.

    At the run's end the step and the epoch start again, as the user's tables and schedules end there.
    Validation takes back its random draws, so that the batches are the same with it and without.
    """
    loop: Any = trainer.fit_loop
    epoch_loop, first_step, first_epoch = loop.epoch_loop, trainer.global_step, trainer.current_epoch
    last_step = run_state.last_step(trainer)
    while loop._data_fetcher is not None:
        epoch_loop.reset()
        while not epoch_loop._num_ready_batches_reached():
            try:
                epoch_loop.advance(loop._data_fetcher)
            except StopIteration:
                break
            yield
            if ends_epochs:
                with drawing_nothing(trainer) if epoch_loop._should_check_val_fx(loop._data_fetcher) else nullcontext():
                    epoch_loop.on_advance_end(loop._data_fetcher)
            if trainer.global_step >= last_step:
                run_state.set_global_step(trainer, first_step)
        if not epoch_loop.batch_progress.current.completed:
            return
        if ends_epochs:
            loop.on_advance_end()
            if trainer.current_epoch == trainer.max_epochs:
                set_epoch(trainer, first_epoch)
            loop.on_advance_start()
        loops.restart_batches(trainer)


def set_epoch(trainer: Trainer, epoch: int) -> None:
    counts: Any = trainer.fit_loop.epoch_progress.current
    counts.processed = counts.completed = epoch


def start_next_epoch(trainer: Trainer) -> None:
    """Leave an epoch whose end the live run has seen to."""
    set_epoch(trainer, trainer.fit_loop.epoch_progress.current.completed + 1)
    trainer.fit_loop.on_advance_start()
    trainer.fit_loop.epoch_loop.reset()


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
