"""The fast clock of a shortened run, by which each step stands for several of the real run's."""

import bisect
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import lr_scheduler

from finders.trial import epochs, loops
from snapshot.interface import Trainer, do_nothing, module_for, patch
from snapshot.live import run_state
from snapshot.live.length import RunLength

FEWEST_STEPS = 4  # of a shortened run
_MOST_STEPPED = 64  # a scheduler that has further to go jumps there, if it can
_BY_POSITION = ("LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts")  # they need no closed form to jump


def steps_of_share(total: int, share: float) -> int:
    return min(total, max(FEWEST_STEPS, round(share * total)))


def validations_of_share(length: RunLength, total: int, share: float) -> int:
    return max(1, round(share * total / length.between_validations))


def shortened_run(
    trainer: Trainer, length: RunLength, total: int, share: float, into_epoch: float, note: epochs.Note
) -> Iterator[None]:
    """Take a share of the run's `total` steps and of its validations. The batches go on from one epoch to the next."""
    steps, count = steps_of_share(total, share), validations_of_share(length, total, share)
    checks = {math.ceil(steps * number / count) for number in range(1, count + 1)}
    clock, taken = _Clock(trainer, length.epoch, into_epoch), 0
    needs_metrics = loops.overrides(trainer, "on_train_epoch_end")  # the hook may read what validation has logged
    for _ in epochs.without_end(trainer, ends_epochs=False):
        yield
        if run_state.is_accumulating(trainer):
            continue
        taken += 1
        ended = clock.move_to(taken * total // steps, steps_schedules=taken < steps)
        if taken in checks or (ended and needs_metrics):
            needs_metrics = False
            if trainer.enable_validation:
                loops.validate(trainer)
            note(False)
            clock.after_validation()
        if ended or taken == steps:
            clock.end_epochs(ended if taken < steps else 0, note)
        if taken == steps:
            return


class _Clock:
    """Where the real run would be: its schedules, its `global_step` and its epochs. `epoch` is the steps of one."""

    def __init__(self, trainer: Trainer, epoch: float, into_epoch: float) -> None:
        self._trainer, self._epoch = trainer, int(min(epoch, 2**62))
        self._steps = self._offset = round(into_epoch % 1 * self._epoch)  # since the start of the first epoch
        self._steps_before = trainer.global_step - self._steps
        self._configs: list[Any] = (
            trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
        )
        stepped = [config.scheduler for config in self._configs]
        others = [each for each in run_state.schedulers_in(trainer) if each not in stepped and not _waits(each)]
        self._stepped_by_user = {each: each.last_epoch for each in others if hasattr(each, "last_epoch")}
        self._has_news = False  # for the schedulers that wait for a plateau
        patch(trainer.fit_loop.epoch_loop, "update_lr_schedulers", do_nothing)

    def move_to(self, steps: int, *, steps_schedules: bool) -> int:
        """Move to so many steps after the start, and return how many epochs end on the way."""
        trainer, old = self._trainer, self._steps
        self._steps = new = steps + self._offset
        trainer.fit_loop.epoch_loop._batches_that_stepped += 1
        if trainer.lightning_module.automatic_optimization:  # a manual step may take turns by this count
            run_state.set_global_step(trainer, self._steps_before + new)
        if steps_schedules:
            self._repeat_users_steps(new - old - 1)
            for config in self._due("step", on_a_plateau=False):
                # Lightning counts a frequency in the batches of an epoch, and steps only where the optimizer does.
                every = config.frequency // math.gcd(config.frequency, trainer.accumulate_grad_batches)
                before, after = (
                    at // self._epoch * (self._epoch // every) + at % self._epoch // every for at in (old, new)
                )
                self._advance(config.scheduler, after - before)
            self._step_on_a_plateau([each for each in self._due("step", on_a_plateau=True) if each.frequency == 1])
        return new // self._epoch - old // self._epoch

    def after_validation(self) -> None:
        self._has_news = True
        self._step_on_a_plateau([each for each in self._due("step", on_a_plateau=True) if each.frequency > 1])

    def end_epochs(self, count: int, note: epochs.Note) -> None:
        """End the epoch, and start the one `count` later. Those between had no batch, so they get no end hooks."""
        trainer, first = self._trainer, self._trainer.current_epoch
        trainer.fit_loop.on_advance_end()
        note(True)
        if not count:
            return
        self._repeat_users_steps(count - 1)
        if loops.overrides(trainer, "on_train_epoch_start"):
            for epoch in range(first + 1, first + count):
                epochs.set_epoch(trainer, epoch)
                for call in ("_call_callback_hooks", "_call_lightning_module_hook"):
                    getattr(module_for(trainer, "trainer.call"), call)(trainer, "on_train_epoch_start")
        epochs.set_epoch(trainer, first + count - 1)
        for config in self._due("epoch", on_a_plateau=False):
            self._advance(config.scheduler, (first + count) // config.frequency - first // config.frequency)
        if self._has_news:
            self._step_on_a_plateau(self._due("epoch", on_a_plateau=True))
        self._has_news = False
        epochs.set_epoch(trainer, first + count)
        trainer.fit_loop.on_advance_start()
        self._repeat_users_steps(0)

    def _due(self, interval: str, *, on_a_plateau: bool) -> list[Any]:
        return [each for each in self._configs if (each.interval, each.reduce_on_plateau) == (interval, on_a_plateau)]

    def _step_on_a_plateau(self, configs: list[Any]) -> None:
        for config in configs:
            if (value := self._trainer.callback_metrics.get(config.monitor)) is not None:
                self._trainer.lightning_module.lr_scheduler_step(config.scheduler, value)

    def _repeat_users_steps(self, times: int) -> None:
        """Repeat what the user's own code has just done to its schedulers."""
        for scheduler, before in self._stepped_by_user.items():
            self._advance(scheduler, (scheduler.last_epoch - before) * times, scheduler.step)
            self._stepped_by_user[scheduler] = scheduler.last_epoch

    def _advance(self, scheduler: Any, count: int, step: Callable[[], object] | None = None) -> None:
        trainer = self._trainer
        step = step or functools.partial(trainer.lightning_module.lr_scheduler_step, scheduler, None)
        if count > _MOST_STEPPED and hasattr(scheduler, "last_epoch"):
            sharing = [each for each in run_state.schedulers_in(trainer) if each.optimizer is scheduler.optimizer]
            if len(sharing) == 1 and _jump(scheduler, scheduler.last_epoch + count):
                return
        for _ in range(count):
            step()


def _waits(scheduler: object) -> bool:
    return isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


def _jump(scheduler: Any, position: int) -> bool:
    """Put one of torch's schedulers at a position, if its rate follows from that alone."""
    if type(scheduler) is lr_scheduler.SequentialLR:
        starts = [0, *scheduler._milestones]
        part = bisect.bisect_right(starts, position) - 1
        has_jumped = _jump(scheduler._schedulers[part], position - starts[part])
        scheduler.last_epoch = position if has_jumped else scheduler.last_epoch
        return has_jumped
    has_formula = hasattr(scheduler, "_get_closed_form_lr") or type(scheduler).__name__ in _BY_POSITION
    if not has_formula or type(scheduler).__module__ != lr_scheduler.__name__:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the argument is deprecated
        scheduler.step(position)
    return True
