"""What `lr_find` returns."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from finders.learning_rate.sweep import RULES
from finders.learning_rate.trials import RateTrial, Sweep
from finders.results import (
    QualityTrial,
    Report,
    SearchError,
    Table,
    aligned,
    beside,
    draw_quality,
    draw_scores,
    quality_table,
)
from snapshot.interface import warn, whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rule = Callable[[Sequence[float], Sequence[float]], float | None]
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
        verified: Whether whole runs decided. If not, a new rate is an estimate.
    """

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

    def _answer(self) -> dict[str, float | None]:
        return {"lr": self._rate}

    def _before(self) -> dict[str, float | None]:
        return {"lr": self.previous}

    def _deciding_runs(self) -> Table:
        return quality_table(self.quality_trials, self.monitor) if self.quality_trials else []

    def _cut_short(self) -> "LearningRateResult":
        return attrs.evolve(self, cut_short=True, confident=False)

    @property
    def _judge_of_trials(self) -> str:
        return (self.monitor if self.trials_monitor is None else self.trials_monitor) or "training loss"

    def __str__(self) -> str:
        short_trials = (
            f"\nShort trials:\n{aligned(self._short_trials())}" if self.quality_trials and self.trials else ""
        )
        return Report.__str__(self) + short_trials

    def _summary(self) -> str:
        rate = "unknown" if self._rate is None else f"{self._rate:.3g}"
        marks = {
            "cut short": self.cut_short,
            "untried": not self.tried,
            "weak evidence": self.tried and not self.confident,
        }
        doubt = ", ".join(mark for mark, applies in marks.items() if applies)
        return f"Learning rate {rate}{doubt and f' ({doubt})'}. {self.reason}"

    def _table(self) -> Table:
        return self._deciding_runs() or self._short_trials()

    def _short_trials(self) -> Table:
        trials = sorted(self.trials, key=lambda trial: (trial.steps, trial.rate))
        rows = [
            (f"{each.rate:.3g}", str(each.steps), "diverged" if each.diverged else f"{each.score:.5g}")
            for each in trials
        ]
        return [("rate", "steps", self._judge_of_trials), *rows]

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        """Draw the score against the rate, beside the curves of the runs that decided."""
        if self.quality_trials and (other := beside(ax)) is not None:
            draw_quality(other, self.quality_trials, self.monitor)
        if self.quality_trials:
            draw_scores(ax, self.quality_trials, self.monitor)
        elif self.trials:
            _draw_trials(ax, self.trials, self._judge_of_trials, self.untrained)
        elif self.sweep.rates:
            _draw_sweep(ax, self.sweep, self.mode)
        is_unchanged = suggest and self._rate == self.previous
        if self.previous and not is_unchanged:
            ax.axvline(self.previous, color="black", linestyle="--", label=f"yours: {self.previous:.3g}")
        if suggest and self._rate:
            label = f"{'yours, and the ' * is_unchanged}answer: {self._rate:.3g}"
            ax.axvline(self._rate, color="tab:red", linestyle="--", label=label)
        ax.set(xlabel="Learning rate")
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize="small")


def rate_by_rule(rule: Rule, name: str, sweep: Sweep, skip_begin: int | None, skip_end: int | None) -> float:
    count = len(sweep.rates)
    begin = count // 10 if skip_begin is None else whole("skip_begin", skip_begin, 0)
    end = max(0, count - (1 if skip_end is None else whole("skip_end", skip_end, 0)))
    rate = rule(list(sweep.rates[begin:end]), list(sweep.losses[begin:end]))
    if rate is None or not 0 < float(rate) < math.inf:
        raise SearchError(
            f"The rule {name!r} found no rate (it gave {rate!r}) in points {begin} to {end} of a sweep of {count}. "
            "Skip fewer points, raise `num_training`, or use rule='trials'."
        )
    return float(rate)


def _draw_trials(ax: "Axes", trials: Sequence[RateTrial], score: str, untrained: float | None) -> None:
    """Plot the longest trials' scores by rate. Trials that diverged or were given up are marked along the top."""
    longest = max(trial.steps for trial in trials)
    deciding = sorted((each.rate, each.score) for each in trials if each.steps == longest and not each.diverged)
    rates = [rate for rate, _ in deciding] or [trial.rate for trial in trials]
    ax.plot(*zip(*deciding, strict=True), "o-", color="tab:blue", label=f"after {longest} steps")
    if untrained is not None:
        ax.axhline(untrained, color="tab:gray", linestyle=":", label="before training")
    shortest = min(trial.steps for trial in trials)
    lost = []
    for each in trials:
        was_given_up = shortest < each.steps < longest and each.rate > max(rates)
        if (each.diverged or was_given_up) and each.rate <= _MARGIN * max(rates):
            lost.append(each.rate)
    if lost:
        top = ax.get_xaxis_transform()
        ax.plot(lost, [0.97] * len(lost), "x", color="tab:red", transform=top, label="diverged or fell behind")
    ax.set(xscale="log", ylabel=score)
    ax.set_title("Short trials", fontsize="medium")
    ax.margins(x=0.15, y=0.12)


def _draw_sweep(ax: "Axes", sweep: Sweep, mode: str) -> None:
    ax.plot(sweep.rates, sweep.losses, color="tab:blue", label="sweep")
    losses = [loss for loss in sweep.losses if math.isfinite(loss)]
    first_quarter = losses[: max(1, len(losses) // 4)]
    span = max(first_quarter) - min(losses) if losses else 0.0
    if span > 0:
        # A diverging loss would flatten the part that matters.
        ax.set_ylim(min(losses) - 0.08 * span, min(losses) + 1.6 * span)
    ax.set(xscale="log" if mode == "exponential" else "linear", ylabel="Training loss")
