"""What trials leave behind, as frozen records, and the statistics of their losses."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import attrs

Curve = tuple[tuple[int, float], ...]  # steps taken, and the value there


class Stored:
    """The base of what snapshots and pickles hold. One that was stored before a field existed has its default."""

    __slots__ = ()

    if not TYPE_CHECKING:  # or any misspelt attribute would pass

        def __getattr__(self, name: str) -> object:
            field = attrs.fields_dict(type(self)).get(name)
            if field is None or field.default is attrs.NOTHING:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return field.default


@attrs.frozen
class Details:
    """What the finders read of a trial beside its score. Results do not keep it."""

    losses: tuple[float, ...] = ()  # of each step: inf if it was not finite, and nan if the step returned none
    rates: tuple[float, ...] = ()  # of the first parameter group at each step. Empty if a plateau moves them
    options: str = ""  # the numbers that the optimizers and the schedulers began with
    planned: int = 0  # the steps of the whole run with these settings
    trained: int = 0  # samples
    validated: float = 0.0  # samples in one validation
    step_seconds: float = math.inf  # of the quickest step
    validation_seconds: float = 0.0  # of the quickest validation


@attrs.frozen
class RunTrial(Stored):
    """The run, or a share of it, with some settings.

    Attributes:
        score: The monitored value that the run would keep, or the worst possible one if it diverged.
        curve: Pairs of the steps taken and the monitored value.
        steps: The optimizer steps taken.
        stopped: Whether a finder ended it early, as it was losing or the budget was spent.
    """

    settings: dict[Any, Any]
    score: float
    curve: Curve
    steps: int
    share: float = 1.0
    diverged: bool = False
    stopped: bool = False
    _details: Details = attrs.field(default=Details(), repr=False, eq=False)


def details_of(trial: RunTrial) -> Details:
    return trial._details


@attrs.frozen
class QualityTrial(Stored):
    """A share of the run, at one batch size and rate.

    Attributes:
        loss: Its score: the monitored value that the run would keep, or the training loss of its last quarter.
        shortfall: The part of the best trial's progress that it gives up, among trials of its `share`.
        stands_for: The same as `size`.
        role: "yours", "best" for the answer, or "".
        stopped: Whether it was ended early, as it was losing or the budget was spent.
    """

    size: int
    rate: float
    steps: int
    loss: float
    shortfall: float = 0.0
    stands_for: float = 0.0
    share: float = 0.0
    curve: Curve = ()
    role: str = ""
    stopped: bool = False


def quality_trial(size: int | None, rate: float, trial: RunTrial, role: str = "") -> QualityTrial:
    size = size or 0
    return QualityTrial(size, rate, trial.steps, trial.score, 0.0, size, trial.share, trial.curve, role, trial.stopped)


def finite(losses: Sequence[float]) -> list[float]:
    return [loss for loss in losses if math.isfinite(loss)]


def early_and_late(losses: Sequence[float]) -> tuple[float, float]:
    """The means of the first eighth and of the last quarter. Infinite where there is no finite loss."""
    early, late = losses[: max(1, len(losses) // 8)], losses[-max(1, len(losses) // 4) :]
    return fmean(finite(early) or [math.inf]), fmean(finite(late) or [math.inf])


def spread(values: Sequence[float]) -> float:
    """The sample standard deviation, by `hypot`, which does not overflow on a loss that has blown up."""
    if len(values) < 2:
        return 0.0
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def label_of(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {shown(value)}" for name, value in settings.items())


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else "100%"


def in_trials_of(share: float) -> str:
    return "in whole runs" if share == 1 else f"in trials of {percent(share)} of the run"


def shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else getattr(value, "__name__", str(value))
