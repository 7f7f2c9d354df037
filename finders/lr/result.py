"""What `lr_find` returns."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from finders.errors import SearchError, whole
from finders.lr.evidence import RateTrial, Sweep
from finders.lr.rules import RULES
from finders.report import Report, Table, plain

Rule = Callable[[Sequence[float], Sequence[float]], float | None]


@attrs.frozen(repr=False)
class LearningRateResult(Report):
    """A learning rate, and the evidence for it.

    Attributes:
        reason: Why this rate, in a sentence.
        tried: False if no search ran, and the rate is simply the current one.
        confident: False when the evidence is weak. `reason` says how.
        usable: The lowest and the highest rate that trained about as well as the best, where trials tell.
        trials: The constant-rate trials. Scores compare only at equal `steps`.
        attr_name: The attribute that the rate is a value for, if any.
        optimizers: The numbers of the optimizers that the rate is for.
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

    @property
    def results(self) -> dict[str, list[float]]:
        """The sweep, as Lightning gives it."""
        return {"lr": list(self.sweep.rates), "loss": list(self.sweep.losses)}

    def suggestion(self, skip_begin: int | None = None, skip_end: int | None = None) -> Any:
        """The rate. The skips trim the sweep for the rules that read it: by default, a tenth and one point.

        Raises:
            SearchError: If the rule finds no rate in what the skips leave.
        """
        rule = self._own_rule or RULES.get(self.rule)
        if rule is None or not self.tried or (skip_begin is None and skip_end is None):
            return self._rate
        return rate_by_rule(rule, self.rule, self.sweep, skip_begin, skip_end)

    def to_dict(self) -> dict[str, Any]:
        fields = attrs.asdict(self, filter=lambda field, _: not field.name.startswith("_"))
        return dict(plain({"suggestion": self._rate, **fields}))

    def __repr__(self) -> str:
        return f"<LearningRateResult: {self._summary()}>"

    def _summary(self) -> str:
        rate = "unknown" if self._rate is None else f"{self._rate:.3g}"
        doubt = "" if self.confident and self.tried else " (weak evidence)" if self.tried else " (untried)"
        return f"Learning rate {rate}{doubt}. {self.reason}"

    def _table(self) -> Table:
        trials = sorted(self.trials, key=lambda trial: (trial.steps, trial.rate))
        rows = [
            (f"{each.rate:.3g}", str(each.steps), "diverged" if each.diverged else f"{each.score:.5g}")
            for each in trials
        ]
        return [("rate", "steps", "loss"), *rows]

    def _draw(self, ax: Any, suggest: bool) -> None:
        sweep = self.sweep
        ax.plot(sweep.rates, sweep.losses, color="tab:gray", label="sweep")
        longest = max((trial.steps for trial in self.trials), default=0)
        finite = sorted((trial for trial in self.trials if not trial.diverged), key=lambda trial: trial.rate)
        for is_long, style, label in ((False, ".", "scouts"), (True, "o-", f"trials of {longest} steps")):
            if chosen := [trial for trial in finite if (trial.steps == longest) == is_long]:
                rates, scores = zip(*((trial.rate, trial.score) for trial in chosen), strict=True)
                ax.plot(rates, scores, style, color="tab:blue", alpha=1.0 if is_long else 0.5, label=label)
        if diverged := [trial.rate for trial in self.trials if trial.diverged]:
            top = ax.get_xaxis_transform()
            ax.plot(diverged, [0.97] * len(diverged), "x", color="tab:red", transform=top, label="diverged")
        if self.usable is not None:
            ax.axvspan(*self.usable, color="tab:green", alpha=0.15, label="usable range")
        if suggest and self._rate:
            ax.axvline(self._rate, color="tab:red", linestyle="--", label=f"suggestion: {self._rate:.2g}")
        losses = [loss for loss in (*sweep.losses, *(trial.score for trial in finite)) if math.isfinite(loss)]
        if losses and (span := max(losses[: max(1, len(sweep.losses) // 4)]) - min(losses)) > 0:
            # A diverging loss would flatten the part that matters.
            ax.set_ylim(min(losses) - 0.08 * span, min(losses) + 1.6 * span)
        ax.set(xscale="log" if self.mode == "exponential" else "linear", xlabel="Learning rate", ylabel="Loss")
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


def rate_result_from(fields: dict[str, Any]) -> LearningRateResult:
    """The inverse of `to_dict`."""

    def number(value: float | None) -> float:
        return math.inf if value is None else value

    rest = dict(fields)
    rest["rate"] = rest.pop("suggestion")
    rest["trials"] = tuple(RateTrial(**trial | {"score": number(trial["score"])}) for trial in rest["trials"])
    rest["sweep"] = Sweep(**{name: tuple(map(number, values)) for name, values in rest["sweep"].items()})
    rest["usable"], rest["optimizers"] = rest["usable"] and tuple(rest["usable"]), tuple(rest["optimizers"])
    return LearningRateResult(**rest)
