"""`lr_find`: its arguments, and its policy."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import attrs

from finders.decide import Budget, Choice, Decision, OverBudget, are_alike, best_of, decide, runs_of
from finders.learning_rate.probe import RateProbe
from finders.learning_rate.result import LearningRateResult, Rule, rate_by_rule
from finders.learning_rate.sweep import RULES, Sweeper, sweep_length
from finders.learning_rate.trials import Plan, RateSearch, Sweep, Verdict
from finders.results import SearchError
from finders.search import INTERRUPTIONS, Call, Options, TimeLimit, checked, positive, search
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Trainer, Url, one_of, spawns, whole
from snapshot.live.apply import Values
from snapshot.live.attribute import Attribute
from snapshot.live.optimizers import Rate
from snapshot.live.rates import USUAL_NAMES, reference_rate
from snapshot.live.run_state import Request, request_for
from snapshot.live.side_effects import WHY_UNTRIED, is_trial_or_replay
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of

SPACINGS = ("exponential", "linear")
_ALIASES = {"minimum/10": "minimum", "steep": "steepest"}
_FOR_WHOLE_RUNS = 25  # times `num_training`, in steps


def _rule(rule: Any) -> Any:
    return rule if callable(rule) else one_of("rule", _ALIASES.get(str(rule), rule), ("trials", *RULES))


@attrs.frozen(kw_only=True)
class RateOptions(Options):
    """The arguments of a search, checked."""

    name, title, result_class = "lr_find", "learning rate", LearningRateResult

    min_lr: float | None = checked(positive, "min_lr", None)
    max_lr: float | None = checked(positive, "max_lr", None)
    num_training: int = checked(whole, "num_training", 100, 1)
    mode: str = checked(one_of, "mode", "exponential", SPACINGS)
    early_stop_threshold: float | None = checked(positive, "early_stop_threshold", 4.0)
    attr_name: str = ""
    rule: str | Rule = attrs.field(default="trials", converter=_rule)
    optimizer: int | None = checked(whole, "optimizer", None, 0)
    monitor: str | None = None
    maximize: bool | None = None

    def __attrs_post_init__(self) -> None:
        if self.min_lr is not None and self.max_lr is not None and self.min_lr >= self.max_lr:
            raise UsageError(
                f"min_lr={self.min_lr!r} is not below max_lr={self.max_lr!r}. Swap them, or leave one out."
            )
        if not isinstance(self.maximize, bool | None) or (self.maximize and self.monitor is None):
            raise UsageError(
                f"maximize={self.maximize!r} cannot be used. Give True together with `monitor=`, the name of a score."
            )
        if self.monitor is not None and self.rule != "trials":
            raise UsageError(
                f"monitor={self.monitor!r} judges trials, and this rule reads the sweep. Use rule='trials'."
            )

    def within(self, rate: float) -> float:
        return min(max(rate, self.min_lr or 0.0), self.max_lr or math.inf)

    def rounded(self, rate: float) -> float:
        """The rate within the bounds, in the three digits that messages show."""
        return self.within(float(f"{rate:.3g}"))

    def attribute(self, request: Request) -> Attribute | None:
        """The attribute that holds the rate: `attr_name`, which must exist, or else the first usual one that does."""
        names = [self.attr_name] if self.attr_name else USUAL_NAMES
        candidates = [Attribute(each, request.model, request.datamodule) for each in names]
        found = next((attribute for attribute in candidates if attribute.exists), None)
        if self.attr_name and found is None:
            raise candidates[0].missing("attr_name")
        return found

    def attributes(self, request: Request) -> dict[str, str]:
        attribute = self.attribute(request)
        return {"lr": attribute.name if attribute else "lr"}

    def values(self, result: LearningRateResult) -> Values:
        rate = result.suggestion()
        return {} if rate == result.previous else {Rate(result.attr_name, result.optimizers, result.reconfigures): rate}

    def find(self, request: Request, call: Call) -> LearningRateResult:
        trainer, attribute = request.trainer, self.attribute(request)
        if is_trial_or_replay(trainer):
            reason = f"It is the current rate: {WHY_UNTRIED}"
            return LearningRateResult(_current_rate(trainer, attribute), reason, tried=False, confident=False)
        aims = call.aims.judged_by(self.monitor, self.maximize if self.monitor else None)
        options = attrs.evolve(self, monitor=aims.monitor) if self.rule == "trials" else self
        is_sent = callable(self.rule) and spawns(trainer)  # the user's own rule may not survive the way there and back
        policy = functools.partial(
            _policy, attrs.evolve(options, rule=_first_rate) if is_sent else options, call, attribute and attribute.name
        )
        result = search(request, policy, self, aims)
        return with_rule_applied(result, self) if is_sent else result


RATE_DEFAULTS = RateOptions()


def lr_find(
    trainer: AnyTrainer,
    model: AnyModule,
    train_dataloaders: Loaders | AnyDataModule | None = None,
    val_dataloaders: Loaders | None = None,
    *,
    datamodule: AnyDataModule | None = None,
    min_lr: float | None = None,
    max_lr: float | None = None,
    num_training: int = RATE_DEFAULTS.num_training,
    mode: str = RATE_DEFAULTS.mode,
    early_stop_threshold: float | None = RATE_DEFAULTS.early_stop_threshold,
    attr_name: str = RATE_DEFAULTS.attr_name,
    rule: str | Rule = RATE_DEFAULTS.rule,
    optimizer: int | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    time_limit: TimeLimit = None,
    ckpt_path: Url | None = None,
    snapshot_url: Url | None = None,
) -> LearningRateResult:
    """Find a learning rate by short training runs from one snapshot. It applies nothing, and leaves no trace.

    Where the run validates and is short enough, whole runs then decide between that rate and the current one.

    >>> import pytorch_lightning as pl
    >>> from pytorch_lightning.demos.boring_classes import BoringModel
    >>> trainer = pl.Trainer(max_steps=500, logger=False, enable_progress_bar=False)
    >>> result = lr_find(trainer, BoringModel(), min_lr=1e-4, max_lr=1.0, num_training=20)
    >>> 1e-4 <= result.suggestion() <= 1.0
    True

    Args:
        trainer: Before a run, between runs, or inside one, where the search uses that run's data.
        model: The LightningModule.
        train_dataloaders: As for `fit`.
        val_dataloaders: As for `fit`.
        datamodule: As for `fit`.
        min_lr: A bound that is never crossed. None leaves it to the search.
        max_lr: Likewise.
        num_training: The scale of the search. The short trials take about three times this many optimizer steps,
            and whole runs up to 25 times. A rule that reads the sweep takes at most this many.
        mode: The spacing of the sweep, "exponential" or "linear".
        early_stop_threshold: Scales the test for divergence. None turns it off.
        attr_name: The attribute that `configure_optimizers` reads, perhaps a dotted path. By default `lr` or
            `learning_rate`. Without one, the optimizer's groups are scaled.
        rule: "trials", or a rule that reads the sweep: "steepest", "valley", "slide", "minimum" (a tenth of the
            rate with the least loss), or a function from the rates and the losses to a rate.
        optimizer: With several optimizers, the number of the one to tune. By default all move together.
        monitor: Judge all trials by this value from validation, such as "val_loss". By default the training loss
            judges the short ones, and what the run monitors the whole ones.
        maximize: Whether more of that monitor is better. By default, as a callback or its name has it.
        time_limit: End with the best rate so far after this many seconds, or a time as `max_time` takes it.
        ckpt_path: Search from this checkpoint.
        snapshot_url: Where the search keeps its snapshot. By default in memory, or on disk if it does not fit.

    Raises:
        UsageError: For a bad argument, or a moment that is not safe, before any step.
        SearchError: If the loss responds to no rate.
    """
    options = RateOptions(**RateOptions.among(locals()))
    request = request_for(trainer, model, train_dataloaders, val_dataloaders, None, datamodule)
    return options.find(request, Call())


def _policy(options: RateOptions, call: Call, name: Any, session: Session) -> Iterator[LearningRateResult]:
    probe = RateProbe(session, options, name)
    if call.applies:
        probe.check_can_apply()
    yield probe.untried()
    for result in propose(probe, options, probe.plan(), sweeps=True):
        yield result
    if options.rule != "trials":
        return
    yield as_estimate(result, ENDED_EARLY)
    try:
        yield from _decided(result, probe, options, session)
    except Exception as error:
        if not any(session.ranks.gather(is_out_of_memory(error, smaller_has_run=False))):
            raise
        let_go_of(error)  # the real run may have a search for the size ahead of it, which no trial makes
        yield as_estimate(result, "the rest of the run does not fit in memory at this batch size")


def _decided(
    result: LearningRateResult, probe: RateProbe, options: RateOptions, session: Session
) -> Iterator[LearningRateResult]:
    most_steps, current = _FOR_WHOLE_RUNS * options.num_training, result.previous
    if not session.lengths.validates and session.judge.monitor is None:
        yield as_estimate(result, "the run does not validate")
        return
    if 2 * session.lengths.own.fewest_steps > most_steps:
        yield as_estimate(result, f"two whole runs take more than {_FOR_WHOLE_RUNS} times `num_training` steps")
        return
    budget = Budget(session, probe.own_settings, None, most_steps + session.steps)
    if budget.whole_runs() < 2:
        yield as_estimate(result, budget.why_unverified)
        return
    own = Choice(None, current) if current and options.within(current) == current else None
    decision = Decision[Choice](budget, session.judge, lambda each: probe.settings(each.rate), own)
    session.progress.begin("whole runs", min(3, budget.whole_runs()) * budget.steps)
    try:
        decide(decision, Choice(None, result.suggestion()), options.rounded)
    except INTERRUPTIONS:
        if decision.rival is not None:
            yield decided(result, decision)
        raise
    yield decided(result, decision)


def _first_rate(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    return rates[0] if rates else None


def _current_rate(trainer: Trainer, attribute: Attribute | None) -> float | None:
    value = attribute.read() if attribute else None
    current = reference_rate(trainer, trainer.optimizers, value) if value is None else value
    return None if math.isnan(current) else current


ENDED_EARLY = "the search ended before whole runs could check it"
ENOUGH = "Short trials nearly solved the job, so this rate is enough for the run, and a higher one would add noise."
_FAR_OFF = 30  # times the proposal: such a rate is a placeholder, and a doubtful answer is still better


def propose(probe: RateProbe, options: "RateOptions", plan: Plan, *, sweeps: bool) -> Iterator[LearningRateResult]:
    """Yield the proposed rate, even if it is stopped. Beside trials, a sweep is only for `results` and the plot."""
    progress, by_trials = probe.progress, options.rule == "trials"
    sweep_steps = sweep_length(plan, by_trials) if sweeps else 0
    trials = RateSearch(probe.train, plan, lambda name, left: progress.begin(name, left + sweep_steps))
    sweeper = Sweeper(probe.train, plan)

    def result(read_verdict: Callable[[], Verdict | None], *, is_complete: bool) -> LearningRateResult:
        verdict = None
        with suppress(*(() if is_complete else (SearchError,))):  # a part of the trials may point to no rate
            verdict = read_verdict()
        untried = attrs.evolve(probe.untried(), sweep=sweeper.curve, mode=options.mode, monitor=options.monitor)
        if verdict is None:
            return untried if by_trials else with_rule_applied(untried, options, is_complete=is_complete)
        answer = {name: getattr(verdict, name) for name in ("rate", "reason", "usable", "trials", "untrained")}
        sweep = sweeper.curve if sweeps else _as_a_sweep(verdict)
        probe.verdict = verdict
        return attrs.evolve(untried, tried=True, confident=verdict.confident and is_complete, sweep=sweep, **answer)

    try:
        if by_trials:
            trials.run()
        if sweeps:
            progress.begin("sweep", sweep_steps)
            sweeper.run(brief=by_trials, around=trials.verdict())
        if probe.most_steps is not None and not by_trials:  # it was cut off before its high rates
            sweeper = Sweeper(probe.train, attrs.evolve(plan, num_training=probe.most_steps))
            sweeper.run(brief=False)
    except (OverBudget, *INTERRUPTIONS) as error:
        yield result(trials.verdict, is_complete=False)
        if isinstance(error, OverBudget):
            return
        raise
    if not by_trials:
        probe.check_sweep(sweeper.curve)
    yield result(trials.verdict, is_complete=True)


def with_rule_applied(
    result: LearningRateResult, options: "RateOptions", *, is_complete: bool = True
) -> LearningRateResult:
    if not result.sweep.rates:
        return result
    rule = options.rule
    name, function = (getattr(rule, "__name__", "custom"), rule) if callable(rule) else (rule, RULES[rule])
    try:
        rate = rate_by_rule(function, name, result.sweep, None, None)
    except SearchError:
        if result.cut_short or not is_complete:
            return result
        raise
    return attrs.evolve(
        result,
        rate=options.within(rate),
        reason=f"The rule {name!r} chose it from one sweep of {len(result.sweep.rates)} steps.",
        rule=name,
        tried=True,
        confident=is_complete and not result.cut_short,
        own_rule=rule if callable(rule) else None,
    )


def why_yours_stay(own: Choice, proposal: Choice, verdict: Verdict) -> str:
    """A reason to keep the user's rate where no run can check the proposal, to follow "as". It is "" for none."""
    if verdict.is_blind and proposal.rate / _FAR_OFF < own.rate < proposal.rate * _FAR_OFF:
        return "the training loss does not fall as the training goes on, and nothing else is logged to judge by"
    return "short trials point to about the same" if are_alike(own, proposal) else ""


def as_estimate(result: LearningRateResult, why: str) -> LearningRateResult:
    is_new = result.tried and result.suggestion() != result.previous
    return (
        attrs.evolve(result, reason=f"{result.reason} It is an estimate, and may do worse than yours, as {why}.")
        if is_new
        else result
    )


def decided(result: LearningRateResult, decision: Decision[Choice]) -> LearningRateResult:
    """The result with the rate that has won, and the runs that show it."""
    if (best := best_of(decision)) is None:
        return as_estimate(result, "no whole run came to its end")
    runs = runs_of(decision, best)
    low, high = result.usable or (best.rate, best.rate)
    is_verified = decision.share == 1 and decision.rival is not None
    return attrs.evolve(
        result,
        rate=best.rate,
        reason=decision.reason(best) + decision.judge.excuse,
        tried=result.tried or decision.rival is not None,
        verified=is_verified,
        confident=result.confident or is_verified,
        usable=(min(low, best.rate), max(high, best.rate)),
        steps=decision.steps_taken,
        monitor=decision.judge.monitor,
        trials_monitor=result.monitor or "",
        quality_trials=runs,
    )


def _as_a_sweep(verdict: Verdict) -> Sweep:
    longest = max(trial.steps for trial in verdict.trials)
    rates, scores = zip(*((each.rate, each.score) for each in verdict.trials if each.steps == longest), strict=True)
    return Sweep(rates, scores, scores)
