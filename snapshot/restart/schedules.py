"""Have the schedules of a restarted run follow its new length.

One that the script has made anew for that length is stepped from its beginning to the run's place. The others are the
run's, and are stretched or paced as for any change in mid-run.
"""

import copy
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils._pytree import tree_map

from snapshot.adapter.pace import pace_of, set_pace
from snapshot.interface import HookPosition, Trainer, patched, warn
from snapshot.live.loaders import steps_left
from snapshot.live.rates import (
    epochs_done,
    factors_of,
    goes_by_steps,
    interval_of,
    left_of_run,
    moved,
    parts_of,
    schedulers_of,
    set_rate,
)
from snapshot.restart.baseline import Baseline, Seen, is_round

BETWEEN_EPOCHS = HookPosition("fit", "on_train_end")
OF_THE_RATES = re.compile(r"(lrs?|eta_min|momentums|base_values|lr_lambdas|optimizer)\b")  # and not of the course
_POWERS = [2**power for power in range(40)]

Factors = dict[str, float | None]  # of a schedule's functions, by step


class BuiltSchedule:
    """A scheduler as the script has built it, before a checkpoint or a snapshot is written over it."""

    def __init__(self, trainer: Trainer, number: int, first_epoch: int) -> None:
        self.config, self.path = trainer.lr_scheduler_configs[number], f"schedulers[{number}].scheduler."
        self._trainer, self._first_epoch, self._total_steps = trainer, first_epoch, math.inf
        self.scheduler: Any = self.config.scheduler
        self._states = [(part, _course_of(vars(part))) for part in parts_of(self.scheduler)]
        groups = self.scheduler.optimizer.param_groups
        self._first_rates = [float(each["lr"]) for each in groups]
        self._first_bases = [float(each.get("initial_lr", 0)) for each in groups]
        self._last_rates = [copy.deepcopy(getattr(part, "_last_lr", None)) for part, _ in self._states]
        self._first_count = self._count()
        self.loses_its_first_rate = any(
            torch.is_tensor(each["lr"]) and each["lr"] is each.get("initial_lr") for each in groups
        )

    def measure(self) -> Factors:
        """Note the length that it was made for, once there are loaders. Its factors show whether a function is new."""
        self._total_steps = self._trainer.estimated_stepping_batches
        end = self._total_steps if self.config.interval == "step" else self._trainer.max_epochs or 0
        return self._factors_at(int(step) for step in (*_POWERS, end - 1) if 0 <= step < end < math.inf)

    def _factors_at(self, steps: Iterable[int]) -> Factors:
        functions = [part.lr_lambdas[0] for part, _ in self._states if isinstance(part, LambdaLR)]
        return {str(step): _sum_at(functions, step) for step in steps if functions}

    def is_new(self, now: Baseline, digests: dict[str, str], factors: Factors | list[float]) -> bool:
        """Whether it has other numbers of steps, or another function, than at the start that noted these."""
        if isinstance(factors, list):  # as 0.2.0 first stored them
            factors = dict(zip(map(str, _POWERS), factors, strict=False))
        own = {path: each for path, each in now.seen.items() if self.has_in_its_course(path)}
        changed = (path for path, each in own.items() if digests.get(now.key_of(path), each.digest) != each.digest)
        return any(_counts_steps(path, own[path]) for path in changed) or self._factors_at(map(int, factors)) != factors

    def has_in_its_course(self, path: str) -> bool:
        return path.startswith(self.path) and not OF_THE_RATES.search(path)

    def _count(self) -> int:
        return next(part.last_epoch for part, _ in self._states if hasattr(part, "last_epoch"))  # a chain has none

    def place(self, position: HookPosition, *, has_other_epochs: bool) -> int:
        """Its steps so far in the edited script. In epochs of another length, they are counted from the end."""
        trainer, left = self._trainer, left_of_run(self._trainer, position)["step"]
        is_by_step = interval_of(trainer, self.config) == "step"
        is_a_wrapper = self._states[1:] and not hasattr(self.scheduler, "_schedulers")
        stands_still = is_a_wrapper or self._count() == self._first_count  # a class of the user's may count otherwise
        if is_by_step and (has_other_epochs or stands_still) and 0 < left == steps_left(trainer, position) < math.inf:
            epochs = cast(int, trainer.max_epochs)
            per_epoch = steps_left(trainer, BETWEEN_EPOCHS) / (epochs - trainer.current_epoch)
            pace = self._total_steps / (per_epoch * epochs)  # the run may have another size than the script
            set_pace(self.scheduler, pace)
            done = max(0, int((per_epoch * (epochs - self._first_epoch) - left) * pace))
        elif stands_still:
            done = trainer.global_step if is_by_step else epochs_done(trainer, position) - self._first_epoch
        else:
            return self._count() - self._first_count
        return done // self.config.frequency

    def go_back_to_the_beginning(self) -> None:
        for (part, state), rates in zip(self._states, self._last_rates, strict=True):
            vars(part).update(_course_of(state))
            if isinstance(rates, list):  # a wrapper begins with those of the scheduler that it hands over to
                part._last_lr = self._as_moved(rates)
        for group, rate in zip(self.scheduler.optimizer.param_groups, self._as_moved(self._first_rates), strict=True):
            set_rate(group, rate)

    def _as_moved(self, rates: list[float]) -> list[float]:
        """Rates of the beginning, for the groups as the run has moved them. An added group goes with the first."""
        built = itertools.chain(
            zip(rates, self._first_bases, strict=False), itertools.repeat((rates[0], self._first_bases[0]))
        )
        groups = zip(self.scheduler.optimizer.param_groups, built, strict=False)
        return [moved(rate, base, float(group["initial_lr"])) for group, (rate, base) in groups]


def built_schedules(trainer: Trainer, first_epoch: int) -> dict[str, BuiltSchedule]:
    numbers = (number for number, each in enumerate(trainer.lr_scheduler_configs) if _goes_by_its_count(each.scheduler))
    return {str(number): BuiltSchedule(trainer, number, first_epoch) for number in numbers}


def replay(trainer: Trainer, optimizer: Optimizer, counts: dict[BuiltSchedule, int]) -> None:
    """Step an optimizer's schedules from their beginning to these counts. They take turns, as each may multiply."""
    groups = [each for each in optimizer.param_groups if "initial_lr" in each]  # a callback may have added others
    rates = [float(each["lr"]) for each in groups]
    with patched(optimizer, "param_groups", groups), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
        for schedule in counts:
            schedule.go_back_to_the_beginning()
        turns = [(step / end, each) for each, end in counts.items() for step in range(1, end + 1)]
        for _, schedule in sorted(turns, key=lambda turn: turn[0]):
            getattr(schedule.scheduler, "unpaced_class", type(schedule.scheduler)).step(schedule.scheduler)
    if any(isinstance(each, ReduceLROnPlateau) for each in schedulers_of(trainer, optimizer)):  # its cuts stay
        for group, rate in zip(groups, rates, strict=True):
            set_rate(group, min(rate or math.inf, float(group["lr"])))


def share_lambdas(trainer: Trainer) -> None:
    """Give a restarted script's functions to the groups that an unfreeze has added to their schedule since."""
    for optimizer in trainer.optimizers:
        for scheduler in schedulers_of(trainer, optimizer):
            if functions := getattr(scheduler, "lr_lambdas", None):
                functions += functions[:1] * (len(scheduler.base_lrs) - len(functions))


def warn_of_spent_lambdas(trainer: Trainer, position: HookPosition) -> None:
    """Warn of a LambdaLR whose function was written for a shorter run than this has become."""
    for config in trainer.lr_scheduler_configs:
        scheduler, steps = config.scheduler, left_of_run(trainer, position).get(config.interval, 0)
        if isinstance(scheduler, LambdaLR) and steps < math.inf:
            ahead = range(max(1, scheduler.last_epoch), int(scheduler.last_epoch + steps * pace_of(scheduler)) - 1)
            if min(factors_of(scheduler, ahead), default=1) <= 0:
                warn(
                    "The schedule of this LambdaLR falls to 0 before the run's new end. Have its function take the "
                    "length from `trainer.estimated_stepping_batches`, in `configure_optimizers`."
                )


def _goes_by_its_count(scheduler: Any) -> bool:
    """Whether it has been set up as torch's are, and is stepped without an argument."""
    if not (goes_by_steps(scheduler) and any(hasattr(part, "last_epoch") for part in parts_of(scheduler))):
        return False
    arguments = inspect.signature(scheduler.step).parameters.values()
    needs_one = any(each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in arguments)
    return not needs_one and scheduler.optimizer.param_groups[0].get("initial_lr") is not None


def _course_of(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a scheduler's counts and lengths, which a restore overwrites in place."""
    course = {name: value for name, value in state.items() if not OF_THE_RATES.search(name)}
    return tree_map(
        lambda each: copy.deepcopy(each) if isinstance(each, dict) or hasattr(each, "shape") else each, course
    )


def _counts_steps(path: str, seen: Seen) -> bool:
    """Whether a value may come from the run's length. A decay does only if it has been worked out."""
    if not seen.is_number:
        return not seen.parts or path.endswith("milestones")
    return seen.digest[0].isdigit() and (float(seen.digest) >= 1 or not is_round(float(seen.digest)))


def _sum_at(functions: list[Any], step: int) -> float | None:
    try:
        return sum(float(function(step)) for function in functions)
    except (LookupError, ArithmeticError, ValueError, TypeError, AssertionError):  # it was not written for this step
        return None
