"""Keep live schedulers in step with a new parameter group, and with a new number of steps."""

from torch.optim import lr_scheduler

from finders.live.rates import GROUP_RATES, SCHEDULER_RATES, schedulers_of
from snapshot.adapter import Trainer
from snapshot.interface import warn

USUAL_RATIO = 0.1  # Lightning's and Flash's, for an unfrozen group, where the head's rate is too small to tell by
_SHARED_LISTS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")
_SHARED_KEYS = ("base_momentum", "max_momentum")
_LENGTHS = ("total_steps", "T_max", "total_iters")


def follow_new_groups(trainer: Trainer) -> None:
    """A scheduler has an entry for each group that it was made with. Give later ones the head's, in proportion."""
    for optimizer in trainer.optimizers:
        head, *others = optimizer.param_groups or [{}]
        ratios = [1.0, *(float(group["lr"] / head["lr"]) if head["lr"] else USUAL_RATIO for group in others)]
        for group, ratio in zip(others, ratios[1:], strict=True):
            group.update({key: head[key] * ratio for key in GROUP_RATES if key in head and key not in group})
            group.update({key: head[key] for key in _SHARED_KEYS if key in head and key not in group})
        for scheduler in schedulers_of(trainer, optimizer):
            for name in (*SCHEDULER_RATES, *_SHARED_LISTS):
                if isinstance(entries := getattr(scheduler, name, None), list) and 0 < len(entries) < len(ratios):
                    added = [entries[0] * ratio if name in SCHEDULER_RATES else entries[0] for ratio in ratios]
                    setattr(scheduler, name, entries + added[len(entries) :])


def stretch(trainer: Trainer, steps_before: float, steps_after: float) -> None:
    """A schedule that was to end with the run still does, from the point that it has reached."""
    if steps_before == steps_after or not 0 < steps_before < float("inf"):
        return
    for config in (config for config in trainer.lr_scheduler_configs if config.interval == "step"):
        scheduler = config.scheduler
        name = next((name for name in _LENGTHS if hasattr(scheduler, name)), None)
        if name is not None and getattr(scheduler, name) - scheduler.last_epoch == steps_before:
            old_length = getattr(scheduler, name)
            scheduler.last_epoch = round(scheduler.last_epoch * steps_after / steps_before)
            length = scheduler.last_epoch + int(steps_after)
            setattr(scheduler, name, length)
            for phase in getattr(scheduler, "_schedule_phases", ()):
                phase["end_step"] = (phase["end_step"] + 1) * length / old_length - 1
        elif isinstance(scheduler, lr_scheduler.LambdaLR | lr_scheduler.SequentialLR) and trainer.max_steps == -1:
            warn(
                f"The new batch size leaves {steps_after:.0f} optimizer steps instead of {steps_before:.0f}, and this "
                f"{type(scheduler).__name__} cannot be stretched to match. If it was sized for the run, pass "
                "`effective_batch_size=`, which keeps the number of steps."
            )
