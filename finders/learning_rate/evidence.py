"""What a learning-rate search is handed, and the records that it hands back."""

import math
from collections.abc import Callable, Sequence

from attrs import frozen

USUAL_RATE = 1e-3  # within a few decades of the best rate for the common optimizers
NEVER_FINITE = "The loss is not finite even before any update. Check the data and the loss function."
NO_LOSS = "None of {steps} training steps returned a loss. Return it from `training_step`, or use `manual_backward`."

Stop = Callable[[Sequence[float]], bool]
"""Shown the losses so far after each step; True ends the run."""


@frozen
class Run:
    """One stretch of training from the saved state.

    `losses` has one entry per optimizer step, measured before that step's update: `math.inf` where the loss was NaN or
    infinite, `math.nan` where the step returned none. `validation` is the loss on validation data after the run. It is
    set only when the user asked to judge on it, and then it is the score.
    """

    losses: tuple[float, ...]
    validation: float | None = None


Train = Callable[[Sequence[float], Stop], Run]
"""Rewinds to the same state, batches and dropout masks, then takes one optimizer step per rate. A rate may be 0."""


@frozen
class Plan:
    """The user's limits on a search, and what is known of the run that the rate is for."""

    min_lr: float | None
    max_lr: float | None
    num_training: int
    mode: str  # the sweep's spacing: "exponential" or "linear"
    early_stop_threshold: float | None
    planned_steps: int  # optimizer steps left in the real run
    decays: bool = False  # the real run has a scheduler, whose peak rate the trials hold constant
    # How much further the optimizer moves for each step of the real run than for each of a trial of so many steps.
    step_growth: Callable[[int], float] = lambda steps: 1.0
    maximize: bool = False  # the monitor is a score, which `Run.validation` holds negated
    first_rate: float = USUAL_RATE


@frozen
class Sweep:
    """One run at a rising rate. `losses` is `raw` smoothed, for the plot and the classic rules."""

    rates: tuple[float, ...]
    losses: tuple[float, ...]
    raw: tuple[float, ...]


@frozen
class RateTrial:
    """One run at one rate. Lower scores are better, and compare only between trials of equal `steps`."""

    rate: float
    steps: int
    score: float
    diverged: bool


@frozen
class Verdict:
    """The rate that the trials point to, the range around it that also trained well, and one sentence on why."""

    rate: float
    trials: tuple[RateTrial, ...]
    usable: tuple[float, float]
    confident: bool
    reason: str
    untrained: float | None = None  # the score at rate zero
    is_blind: bool = False  # the training loss is no guide: no rate lowered it, or it rises again with more training
    enough: float = math.inf  # a rate with which the run would get as far as a trial that nearly solved the job
