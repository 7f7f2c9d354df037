"""Give a restarted run the number of steps that its edited limits, batch size, accumulation or data make."""

from typing import Any

import attrs

from snapshot import UsageError, override
from snapshot.interface import HookPosition, Trainer, has_batches_left
from snapshot.live.apply import Accumulation, Size, apply
from snapshot.live.loaders import before_next_epoch, is_stuck_in_epoch, use_resized
from snapshot.live.rates import asks_for_the_length, follow_new_limits, left_of_run
from snapshot.live.run_state import is_inside_epoch, request_for, schedulers_in
from snapshot.restart.schedules import BETWEEN_EPOCHS, BuiltSchedule, replay, warn_of_spent_lambdas
from snapshot.restart.script import Edit, Script, ScriptSettings, Values, edits_of

ACCUMULATION = "accumulate_grad_batches"
_LIMITS = ("max_epochs", "max_steps", "limit_train_batches")


class NewLength:
    """Create it before the snapshot is written over what the script has built, and have the run `follow` afterwards.

    Attributes:
        differs: Whether any edit bears on the number of steps.
        schedules: Those that the script has made for the new length, with any others of their optimizers.
        is_postponed: Whether the new sizes have to wait for the next epoch.
    """

    def __init__(
        self,
        trainer: Trainer,
        script: Script,
        earlier: ScriptSettings,
        notes: Values,
        sizes: dict[str, Edit],
        *,
        has_tuned_size: bool,
    ) -> None:
        self._trainer, self._script, self._earlier, self._notes, self._sizes = trainer, script, earlier, notes, sizes
        flags = edits_of(earlier.trainer, script.settings.trainer)
        self._old_limits = {name: flags[name].old for name in _LIMITS if name in flags}
        self._accumulation = flags.get(ACCUMULATION)
        self._has_new_data = "train" in edits_of(earlier.lengths, script.settings.lengths)
        self.differs = bool(self._old_limits or self._has_new_data or sizes or self._accumulation)
        has_other_batches = "train" in sizes or has_tuned_size or "limit_train_batches" in flags
        self._has_other_epochs = bool(has_other_batches or self._has_new_data or self._accumulation)
        # Such a function follows by itself, but the Trainer gives it a wrong length in an epoch of two sizes.
        self._asks = "train" in sizes and any(asks_for_the_length(trainer, each) for each in schedulers_in(trainer))
        self.schedules = self._made_anew() if self.differs and not self._asks else []
        self.is_postponed = False
        if any(schedule.loses_its_first_rate for schedule in self.schedules):
            raise UsageError(
                "This run cannot be given another length: in this version of torch, SequentialLR overwrites its own "
                "first rate if that is a tensor. Undo the edit, or start a new run with the rate as a number."
            )

    def _made_anew(self) -> list[BuiltSchedule]:
        script, digests = self._script, self._notes.get("digests", {})
        has_as_many_steps = self._earlier.total_steps == script.settings.total_steps
        new = [
            schedule.scheduler.optimizer
            for number, schedule in script.schedules.items()
            if ("max_epochs" in self._old_limits and has_as_many_steps)
            or schedule.is_new(script.baseline, digests, self._earlier.factors.get(number, {}))
        ]
        return [schedule for schedule in script.schedules.values() if schedule.scheduler.optimizer in new]

    def follow(self, position: HookPosition) -> None:
        trainer = self._trainer
        if self._old_limits or self._has_new_data:
            with override(trainer, **self._old_limits):
                before = self._notes.get("left") or left_of_run(trainer, position)
            spared = [schedule.scheduler for schedule in self.schedules]
            follow_new_limits(trainer, before, left_of_run(trainer, position), spared)
        is_stuck = "train" in self._sizes and is_stuck_in_epoch(trainer, position) and has_batches_left(trainer)
        self.is_postponed = is_stuck or (self._asks and is_inside_epoch(position))
        if self.is_postponed:
            self._replay(position)
            self._postpone()
        elif self.differs:
            self._use_sizes(position)
        if self._has_new_data and is_inside_epoch(position):  # this epoch may end sooner than its new length says
            before_next_epoch(trainer, lambda: self._replay(BETWEEN_EPOCHS))

    def _postpone(self) -> None:
        """Use the sizes from the next epoch. Until then snapshots note the old ones."""
        flags = self._script.settings.trainer | {ACCUMULATION: self._earlier.trainer[ACCUMULATION]}
        self._script.postponed = {"sizes": self._earlier.sizes, "trainer": flags}
        before_next_epoch(self._trainer, lambda: self._use_sizes(BETWEEN_EPOCHS))

    def _use_sizes(self, position: HookPosition) -> None:
        trainer, sizes = self._trainer, self._sizes
        self._script.postponed = {}
        values: dict[Any, int] = {Size(None, stage == "val"): size.new for stage, size in sizes.items()}
        if self._accumulation:
            values[Accumulation()] = self._accumulation.new
        request = request_for(trainer, trainer.lightning_module)
        if "val" in sizes:
            use_resized(trainer, {"val": request.sources["val"]}, sizes["val"].new)
        sources = {"train": request.sources["train"]}  # validation has its own edit, or keeps its size
        apply(attrs.evolve(request, live=position, sources=sources), values)
        self._replay(position)
        warn_of_spent_lambdas(trainer, position)

    def _replay(self, position: HookPosition) -> None:
        in_use = [config.scheduler for config in self._trainer.lr_scheduler_configs]  # SWA puts its own there
        for optimizer in self._trainer.optimizers:
            own = [schedule for schedule in self.schedules if schedule.scheduler.optimizer is optimizer]
            counts = {schedule: schedule.place(position, has_other_epochs=self._has_other_epochs) for schedule in own}
            if own and own[0].scheduler in in_use:
                replay(self._trainer, optimizer, counts)
