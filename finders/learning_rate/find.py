"""`lr_find`: its arguments and its policy. Short trials propose, and whole runs decide where they can."""

import functools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

import attrs

from finders.budget import Budget, OverBudget
from finders.decide import (
    ENDED_EARLY,
    LEAST_SHARE,
    Choice,
    Decision,
    answer_of,
    best_of,
    decide,
    estimate_as,
    held_back,
    may_overfit,
    quality_trials,
)
from finders.learning_rate.probe import RateProbe
from finders.learning_rate.result import LearningRateResult
from finders.learning_rate.route import Route
from finders.learning_rate.search import RateSearch
from finders.learning_rate.sweep import RULES, Rule, Sweep, Sweeper, rate_by_rule, sweep_length
from finders.learning_rate.verdict import Verdict
from finders.results import SearchError
from finders.search import INTERRUPTIONS, Call, Options, TimeLimit, checked, positive, search
from finders.settings import Numbers, sure_rate_holder
from finders.trial.ranks import OutOfTime
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import AnyDataModule, AnyModule, AnyTrainer, Loaders, Trainer, Url, one_of, whole
from snapshot.live.apply import Values
from snapshot.live.attribute import Attribute, numbers_held
from snapshot.live.optimizers import Rate
from snapshot.live.rates import USUAL_NAMES, reference_rate
from snapshot.live.run_state import Request, request_for
from snapshot.live.side_effects import WHY_UNTRIED, is_trial_or_replay
from snapshot.recovery.out_of_memory import is_out_of_memory, let_go_of

Answer = tuple[int | None, LearningRateResult]  # with the batch size that the rate is for, if that is tuned too
Begin = Callable[["RateOptions", Session], "RateFinder"]
_FOR_WHOLE_RUNS = 25  # times `num_training`, in steps


def _rule(rule: Any) -> Any:
    return rule if callable(rule) else one_of("rule", rule, ("trials", *RULES))


@attrs.frozen(kw_only=True)
class RateOptions(Options):
    """The arguments of a search, checked."""

    name, title, result_class = "lr_find", "learning rate", LearningRateResult

    min_lr: float | None = checked(positive, "min_lr", None)
    max_lr: float | None = checked(positive, "max_lr", None)
    num_training: int = checked(whole, "num_training", 100, 1)
    mode: str = checked(one_of, "mode", "exponential", ("exponential", "linear"))
    early_stop_threshold: float | None = checked(positive, "early_stop_threshold", 4.0, takes_none=True)
    attr_name: str = ""
    rule: str | Rule = attrs.field(default="trials", converter=_rule)
    optimizer: int | None = checked(whole, "optimizer", None, 0)
    monitor: str | None = None
    maximize: bool | None = None

    def __attrs_post_init__(self) -> None:
        low, high, monitor = self.min_lr, self.max_lr, self.monitor
        if low is not None and high is not None and low >= high:
            raise UsageError(f"min_lr={low!r} is not below max_lr={high!r}. Swap them, or leave one out.")
        if not isinstance(self.maximize, bool | None) or (self.maximize and monitor is None):
            raise UsageError(
                f"maximize={self.maximize!r} cannot be used. Give True together with `monitor=`, the name of a score."
            )
        if monitor is not None and self.rule != "trials":
            raise UsageError(f"monitor={monitor!r} judges trials, and this rule reads the sweep. Use rule='trials'.")

    def within(self, rate: float) -> float:
        return min(max(rate, self.min_lr or 0.0), self.max_lr or math.inf)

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
        aims = call.aims.monitoring(self.monitor, self.maximize if self.monitor else None)
        is_refused = call.applies and request.position.is_ahead("configure_optimizers")  # as Lightning's tuner has it
        held = {} if attribute or is_refused else numbers_held(request.model, request.datamodule)
        begin = functools.partial(_finder_for, attribute.name if attribute else None, held, call.applies)
        if self.rule == "trials":
            options = attrs.evolve(self, monitor=aims.monitor)
            return search(request, functools.partial(_by_trials, options, begin), options, aims)
        options = attrs.evolve(self, rule="trials")  # the user's own rule may not survive the way to spawned ranks
        result = search(request, functools.partial(_sweep, options, begin), options, aims)
        return _read_sweep(result, self)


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
            `learning_rate`, or else the one that the rate follows. Without any, the optimizer's groups are scaled.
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


class RateFinder:
    """Takes a result from the current rate to the one that short trials propose. All ranks must make each call.

    Attributes:
        result: The answer so far.
        verdict: What the short trials have shown.
        why_it_stays: What rules out any other rate, to follow "as".
    """

    def __init__(
        self, session: Session, options: RateOptions, name: str | None, others: Values, why_it_stays: str = ""
    ) -> None:
        self._session, self.options = session, options
        self.route = route = Route(session, options, name, others)
        self.why_it_stays = why_it_stays or route.why_in_vain
        self.probe = RateProbe(session, options, route)
        self.verdict: Verdict | None = None
        self.result = LearningRateResult(
            options.within(route.current),
            "It is the current rate: the search ended before rates could be compared.",
            tried=False,
            confident=False,
            mode=options.mode,
            steps=session.steps,
            attr_name=route.key.name,
            optimizers=route.optimizers,
            reconfigures=route.key.follows,
            previous=route.current if route.has_rate else None,
        )

    @property
    def own(self) -> float | None:
        """The user's rate, if it may be the answer."""
        rate = self.result.previous
        return rate if rate is not None and self.allowed(rate) == rate else None

    def allowed(self, rate: float) -> float:
        """The nearest rate that may be the answer. A new one has the three digits that messages show."""
        if self.why_it_stays:
            return self.route.current
        return self.options.within(rate if rate == self.route.current else float(f"{rate:.3g}"))

    def update(self, **fields: Any) -> LearningRateResult:
        self.result = attrs.evolve(self.result, **fields)
        return self.result

    def propose(self, num_training: int, *, sweeps: bool) -> Iterator[LearningRateResult]:
        """Yield the proposed rate, even if the trials are stopped. A sweep is only for `results` and the plot."""
        progress, plan = self._session.progress, self.probe.plan(num_training)
        sweep_steps = sweep_length(plan, brief=True) if sweeps else 0
        trials = RateSearch(self.probe.train, plan, lambda name, left: progress.begin(name, left + sweep_steps))
        sweeper = Sweeper(self.probe.train, plan)
        try:
            trials.run()
            self.verdict = trials.verdict()
            if sweeps:
                progress.begin("sweep", sweep_steps)
                sweeper.run(brief=True, around=self.verdict)
        except (OverBudget, *INTERRUPTIONS) as error:
            with suppress(SearchError):  # a part of the trials may point to no rate, and the result is then untried
                self.verdict = trials.verdict()
            yield self._proposed(sweeper.curve if sweeps else None, is_complete=False)
            if not isinstance(error, OverBudget):
                raise
        else:
            yield self._proposed(sweeper.curve if sweeps else None, is_complete=True)

    def _proposed(self, sweep: Sweep | None, *, is_complete: bool) -> LearningRateResult:
        self.update(steps=self._session.steps, monitor=self.options.monitor)
        if (verdict := self.verdict) is None:
            return self.result
        return self.update(
            **{name: getattr(verdict, name) for name in ("rate", "reason", "usable", "trials", "untrained")},
            tried=True,
            confident=verdict.confident and is_complete,
            sweep=sweep or _as_a_sweep(verdict),
        )

    def estimate(self, why: str) -> LearningRateResult:
        """The result, with the warning that no whole run has checked it."""
        result = self.result
        excuse = "" if result.quality_trials else self._session.monitor.excuse
        if not result.tried or result.suggestion() == result.previous:
            return result
        return attrs.evolve(result, reason=f"{result.reason} {estimate_as(why)}{excuse}")

    def unchecked(self, why: str, own: Choice | None, size: int | None = None, least_share: float = 0.0) -> Answer:
        """The size and the result for a search that ends before it has tried them against the user's.

        A rate that is held back keeps `least_share` of the estimate, however little of the run the trials have seen.
        """
        result, lengths = self.estimate(why), self._session.lengths
        if own is None or not (result.trials and may_overfit(self._session)):
            return size, result
        seen = max(each.steps for each in result.trials) / lengths.steps(lengths.own)
        choice, why_lowered = held_back(Choice(size, result.suggestion()), own, max(least_share, seen), self.allowed)
        if not why_lowered:
            return size, result
        reason = why_lowered if choice == own else f"{why_lowered} {estimate_as(why)}"
        return choice.size, attrs.evolve(
            result, rate=choice.rate, reason=reason, usable=usable_with(result, choice.rate)
        )

    def adopt(self, decision: Decision[Choice], otherwise: Choice) -> Answer:
        """The size that has won, and the result with its rate and the runs that show it."""
        result, winner = self.result, best_of(decision)
        if winner is None:
            self.update(rate=otherwise.rate)
            return otherwise.size, self.estimate("no whole run came to its end")
        best, why_lowered = answer_of(decision, winner, self.allowed)
        self.update(
            rate=best.rate,
            reason=f"{decision.reason(winner)} {why_lowered}".strip() + decision.monitor.excuse,
            tried=result.tried or decision.rival is not None,
            verified=decision.is_verified,
            confident=result.confident or decision.is_verified,
            usable=usable_with(result, best.rate),
            steps=self._session.steps,
            monitor=decision.monitor.metric,
            trials_monitor=result.monitor or "",
            quality_trials=quality_trials(decision.trials, {winner: "bold", best: "best", decision.own: "yours"}.get),
        )
        return best.size, self.result if decision.share == 1 else self.estimate(decision.budget.why_unverified)


def usable_with(result: LearningRateResult, answer: float) -> tuple[float, float]:
    rates = [*(result.usable or ()), answer]
    return min(rates), max(rates)


def _finder_for(name: str | None, held: Numbers, applies: bool, options: RateOptions, session: Session) -> RateFinder:
    """For the attribute of this name, or else for the one among `held` that the rate follows."""
    with session.beyond_the_deadline():
        name = sure_rate_holder(session, held) if held else name
    rates = RateFinder(session, options, name, {})
    if applies:
        rates.route.check_can_apply()
    rates.route.check_has_effect()
    return rates


def _by_trials(options: RateOptions, begin: Begin, session: Session) -> Iterator[LearningRateResult]:
    rates = begin(options, session)
    yield rates.result
    own = Choice(None, rates.own) if rates.own else None

    def unchecked(why: str) -> LearningRateResult:
        # These trials do not grow with the run, so without a floor a long one would get no answer.
        return rates.unchecked(why, own, least_share=LEAST_SHARE)[1]

    for _ in rates.propose(options.num_training, sweeps=True):
        yield unchecked(ENDED_EARLY)
    try:
        why_unchecked = yield from _by_whole_runs(rates, own, session)
    except Exception as error:
        if not any(session.ranks.gather(is_out_of_memory(error, smaller_has_run=False))):
            raise
        let_go_of(error)  # the real run may have a search for the size ahead of it, which no trial makes
        why_unchecked = "the rest of the run does not fit in memory at this batch size"
    if why_unchecked:
        yield unchecked(why_unchecked)


def _by_whole_runs(rates: RateFinder, own: Choice | None, session: Session) -> Generator[LearningRateResult, None, str]:
    """Yield what whole runs decide, or return why they cannot, to follow "as"."""
    most_steps = _FOR_WHOLE_RUNS * rates.options.num_training
    if not session.lengths.validates and session.monitor.metric is None:
        return "the run does not validate"
    if 2 * session.lengths.own.fewest_steps > most_steps:
        return f"two whole runs take more than {_FOR_WHOLE_RUNS} times `num_training` steps"
    budget = Budget(session, rates.route.own_settings, steps=most_steps + session.steps)
    if budget.whole_runs() < 2:
        return budget.why_unverified
    proposal = Choice(None, rates.result.suggestion())
    decision = Decision[Choice](budget, lambda each: rates.route.settings(each.rate), own)
    session.progress.begin("whole runs", min(3, budget.whole_runs()) * budget.steps)
    try:
        decide(decision, proposal, rates.allowed)
    except INTERRUPTIONS:
        if decision.rival is not None:
            yield rates.adopt(decision, proposal)[1]
        raise
    yield rates.adopt(decision, proposal)[1]
    return ""


def _sweep(options: RateOptions, begin: Begin, session: Session) -> Iterator[LearningRateResult]:
    rates = begin(options, session)
    yield rates.result
    probe, plan = rates.probe, rates.probe.plan(options.num_training)
    session.progress.begin("sweep", plan.num_training)
    sweeper = Sweeper(probe.train, plan)
    try:
        sweeper.run(brief=False)
        if probe.most_steps is not None:  # it was cut off before its high rates
            sweeper = Sweeper(probe.train, attrs.evolve(plan, num_training=probe.most_steps))
            sweeper.run(brief=False)
    except OutOfTime:
        yield rates.update(sweep=sweeper.curve, steps=session.steps)
        raise
    probe.check_sweep(sweeper.curve)
    yield rates.update(sweep=sweeper.curve, steps=session.steps)


def _read_sweep(result: LearningRateResult, options: RateOptions) -> LearningRateResult:
    """The result with the rate that the rule reads off its sweep. One that was cut short may show none."""
    rule = options.rule
    name, function = (getattr(rule, "__name__", "custom"), rule) if callable(rule) else (rule, RULES[rule])
    if not result.sweep.rates:
        return result
    try:
        rate = rate_by_rule(function, name, result.sweep, None, None)
    except SearchError:
        if result.cut_short:
            return result
        raise
    return attrs.evolve(
        result,
        rate=options.within(rate),
        reason=f"The rule {name!r} chose it from one sweep of {len(result.sweep.rates)} steps.",
        rule=name,
        tried=True,
        confident=not result.cut_short,
        own_rule=rule if callable(rule) else None,
    )


def _as_a_sweep(verdict: Verdict) -> Sweep:
    longest = max(trial.steps for trial in verdict.trials)
    rates, scores = zip(*((each.rate, each.score) for each in verdict.trials if each.steps == longest), strict=True)
    return Sweep(rates, scores, scores)


def _current_rate(trainer: Trainer, attribute: Attribute | None) -> float | None:
    value = attribute.read() if attribute else None
    current = reference_rate(trainer, trainer.optimizers, value) if value is None else value
    return None if math.isnan(current) else current
