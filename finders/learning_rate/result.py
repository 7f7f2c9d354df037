"""What `lr_find` returns."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from finders.common.curves import QualityTrial, draw_quality, number_from, quality_table, quality_trials_from
from finders.common.errors import SearchError
from finders.common.report import Report, Table
from finders.learning_rate.evidence import RateTrial, Sweep
from finders.learning_rate.plot import draw_sweep, draw_trials
from finders.learning_rate.rules import RULES
from snapshot.interface import warn, whole
from snapshot.live.built import Built

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rule = Callable[[Sequence[float], Sequence[float]], float | None]


@attrs.frozen(repr=False)
class LearningRateResult(Report):
    """A learning rate, and the evidence for it.

    Attributes:
        reason: Why this rate, in a sentence.
        tried: False if no search ran, and the rate is simply the current one.
        confident: False when the evidence is weak. `reason` says how.
        usable: The lowest and the highest rate that trained about as well as the best, where trials tell.
        trials: The trials, each at one rate. Scores compare only at equal `steps`.
        cut_short: Whether `time_limit` ended the search.
        monitor: What the trials were judged by, if not the training loss.
        untrained: The score that the model has without training.
        attr_name: The attribute that the rate is a value for, if any.
        optimizers: The numbers of the optimizers that the rate is for.
        quality_trials: From a bare `tune()`, the shortened runs with their sizes and curves.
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
    reconfigures: bool = False  # `configure_optimizers` gave the groups their rates, from the attribute
    _own_rule: Rule | None = attrs.field(default=None, eq=False)
    cut_short: bool = False
    monitor: str | None = None
    untrained: float | None = None
    # What the user's own code gives before and after, where optimizers that exist are to be changed.
    _change: tuple[Built, Built] | None = attrs.field(default=None, eq=False)
    quality_trials: tuple[QualityTrial, ...] = ()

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
        if self.quality_trials:
            return quality_table(self.quality_trials, self.monitor)
        trials = sorted(self.trials, key=lambda trial: (trial.steps, trial.rate))
        rows = [
            (f"{each.rate:.3g}", str(each.steps), "diverged" if each.diverged else f"{each.score:.5g}")
            for each in trials
        ]
        return [("rate", "steps", self.monitor or "loss"), *rows]

    def _draw(self, ax: "Axes", suggest: bool) -> None:
        if self.quality_trials:
            draw_quality(ax, self.quality_trials, self.monitor, f"Suggested rate: {self._rate:.2g}" if suggest else "")
            return
        if self.trials:
            draw_trials(ax, self.trials, self.monitor, self.untrained)
        elif self.sweep.rates:
            draw_sweep(ax, self.sweep, self.mode)
        if self.usable is not None:
            ax.axvspan(*self.usable, color="tab:green", alpha=0.15, label="usable range")
        if suggest and self._rate:
            ax.axvline(self._rate, color="tab:red", linestyle="--", label=f"suggestion for the run: {self._rate:.2g}")
        ax.set(xlabel="Learning rate")
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize="small")


def change_of(result: LearningRateResult) -> tuple[Built, Built] | None:
    return result._change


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


def rate_result_from(fields: dict[str, Any]) -> LearningRateResult:
    """The inverse of `to_dict`."""
    rest = dict(fields)
    rest["rate"] = rest.pop("suggestion")
    rest["trials"] = tuple(RateTrial(**trial | {"score": number_from(trial["score"])}) for trial in rest["trials"])
    rest["sweep"] = Sweep(**{name: tuple(map(number_from, values)) for name, values in rest["sweep"].items()})
    rest["usable"] = rest["usable"] and tuple(rest["usable"])
    rest["optimizers"] = tuple(rest["optimizers"])
    rest["quality_trials"] = quality_trials_from(rest.get("quality_trials", ()))
    return LearningRateResult(**rest)
