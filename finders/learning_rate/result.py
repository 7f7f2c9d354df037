"""What `lr_find` returns: the rate, and its evidence as text and as a plot."""

import math
from typing import TYPE_CHECKING, Any

import attrs

from finders.learning_rate.sweep import RULES, Rule, Sweep, rate_by_rule
from finders.learning_rate.trials import RateTrial
from finders.results import (
    COLOURS,
    QualityTrial,
    Report,
    Table,
    aligned,
    as_text,
    beside,
    draw_choice,
    draw_points,
    draw_quality,
    finite,
    quality_table,
)
from snapshot.interface import warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MARGIN = 4.0  # times the rate, on each side of the trials in a plot


@attrs.frozen(repr=False)
class LearningRateResult(Report):
    """A learning rate, and the evidence for it.

    Attributes:
        reason: Why this rate, in a sentence.
        tried: False if no search ran, and the rate is simply the current one.
        confident: False when the evidence is weak. `reason` says how.
        usable: The lowest and the highest rate that trained about as well as the best, where trials tell.
        trials: The short trials, each at one rate. Scores compare only at equal `steps`.
        cut_short: Whether `time_limit` ended the search.
        monitor: What decided, if not the training loss.
        untrained: The score that the model has without training.
        attr_name: The attribute that the rate is a value for, if any.
        optimizers: The numbers of the optimizers that the rate is for.
        quality_trials: The runs that decided between the current rate and others, with their curves.
        previous: The rate that the run had.
        verified: Whether whole runs decided, and the fit will score alike. If not, a new rate is an estimate.
    """

    _setting = "lr"

    _rate: float | None
    reason: str
    rule: str = "trials"
    tried: bool = True
    confident: bool = True
    usable: tuple[float, float] | None = None
    trials: tuple[RateTrial, ...] = ()
    sweep: Sweep = Sweep((), (), ())
    mode: str = "exponential"
    steps: int = 0
    attr_name: str | None = None
    optimizers: tuple[int, ...] = ()
    reconfigures: bool = False  # `configure_optimizers` takes the rates from the attribute
    _own_rule: Rule | None = attrs.field(default=None, eq=False)
    cut_short: bool = False
    monitor: str | None = None
    untrained: float | None = None
    quality_trials: tuple[QualityTrial, ...] = ()
    previous: float | None = None
    verified: bool = False
    trials_monitor: str | None = None  # what judged the short trials, where another value has decided. "" for the loss

    @property
    def results(self) -> dict[str, list[float]]:
        """The sweep, as Lightning gives it."""
        return {"lr": list(self.sweep.rates), "loss": list(self.sweep.losses)}

    def suggestion(self, skip_begin: int | None = None, skip_end: int | None = None) -> Any:
        """The rate. The skips trim the sweep for the rules that read it: by default, a tenth and one point.

        Trials read no sweep, so with them a skip has no effect, and gets a warning.

        Raises:
            SearchError: If the rule finds no rate in what the skips leave.
        """
        rule = self._own_rule or RULES.get(self.rule)
        if not self.tried or (skip_begin is None and skip_end is None):
            return self._rate
        if rule is not None:
            return rate_by_rule(rule, self.rule, self.sweep, skip_begin, skip_end)
        why = "trials, not from the sweep" if self.rule == "trials" else f"the rule {self.rule!r}, which was not stored"
        warn(
            f"`skip_begin` and `skip_end` have no effect, as this rate comes from {why}. Leave them out, and bound the "
            "search with `min_lr` and `max_lr`, or search with rule='steepest'."
        )
        return self._rate

    def _deciding_runs(self) -> Table:
        return quality_table(self.quality_trials, self.monitor) if self.quality_trials else []

    def _cut_short(self) -> "LearningRateResult":
        return attrs.evolve(self, cut_short=True, confident=False)

    @property
    def _score_of_trials(self) -> str:
        return (self.monitor if self.trials_monitor is None else self.trials_monitor) or "training loss"

    def __str__(self) -> str:
        if self.quality_trials and self.trials:
            return f"{Report.__str__(self)}\nShort trials:\n{aligned(self._short_trials())}"
        return Report.__str__(self)

    def _summary(self) -> str:
        rate = "unknown" if self._rate is None else f"{self._rate:.3g}"
        mark = self._mark or ("" if self.confident else " (weak evidence)")
        return f"Learning rate {rate}{mark}. {self.reason}"

    def _table(self) -> Table:
        return self._deciding_runs() or self._short_trials()

    def _short_trials(self) -> Table:
        rows = [("rate", "steps", self._score_of_trials)]
        for each in sorted(self.trials, key=lambda trial: (trial.steps, trial.rate)):
            rows.append((f"{each.rate:.3g}", str(each.steps), "diverged" if each.diverged else f"{each.score:.5g}"))
        return rows

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        """Draw the score against the rate, beside the curves of the runs that decided."""
        if self.quality_trials and (other := beside(ax)) is not None:
            draw_quality(other, self.quality_trials, self.monitor)
        if self.quality_trials:
            self._draw_scores(ax)
        elif self.trials:
            self._draw_trials(ax)
        elif self.sweep.rates:
            self._draw_sweep(ax)
        ax.set(xlabel="Learning rate")
        draw_choice(ax, self.previous or None, self._rate if suggest else None)

    def _draw_scores(self, ax: "Axes") -> None:
        runs = self.quality_trials
        draw_points(ax, {}, "", [each.rate for each in runs if not math.isfinite(each.loss)], "diverged")
        for each in (each for each in runs if math.isfinite(each.loss)):
            ax.plot(each.rate, each.loss, "o", color=COLOURS.get(each.role, "gray"))
            text = f"{each.loss:.4g}"
            text += f"\nbatch size {each.size}" if len({run.size for run in runs}) > 1 else ""
            text += "\nstopped early" if each.stopped else ""
            ax.annotate(text, (each.rate, each.loss), (5, 5), textcoords="offset points", fontsize="small")
        ax.set(xscale="log", ylabel=as_text(self.monitor or "training loss"), xmargin=0.35, ymargin=0.25)
        ax.set_xticks([each.rate for each in runs], [f"{each.rate:.3g}" for each in runs], rotation=30)
        ax.minorticks_off()
        ax.set_title("The score of each run", fontsize="medium")

    def _draw_trials(self, ax: "Axes") -> None:
        """Draw the longest trials, and mark those near them that diverged or were given up."""
        shortest, longest = min(each.steps for each in self.trials), max(each.steps for each in self.trials)
        scores = {each.rate: each.score for each in self.trials if each.steps == longest and not each.diverged}
        highest = max(scores or [each.rate for each in self.trials])
        near = (each for each in self.trials if each.rate <= _MARGIN * highest)
        lost = [each.rate for each in near if each.diverged or (shortest < each.steps and each.rate > highest)]
        draw_points(ax, scores, f"after {longest} steps", lost, "diverged or fell behind")
        if self.untrained is not None:
            ax.axhline(self.untrained, color="tab:gray", linestyle=":", label="before training")
        ax.set(xscale="log", ylabel=as_text(self._score_of_trials))
        ax.set_title("Short trials", fontsize="medium")

    def _draw_sweep(self, ax: "Axes") -> None:
        ax.plot(self.sweep.rates, self.sweep.losses, color="tab:blue", label="sweep")
        losses = finite(self.sweep.losses) or [0.0]
        span = max(losses[: max(1, len(losses) // 4)]) - min(losses)
        if span > 0:  # a diverging loss would flatten the part that matters
            ax.set_ylim(min(losses) - 0.08 * span, min(losses) + 1.6 * span)
        ax.set(xscale="log" if self.mode == "exponential" else "linear", ylabel="Training loss")
