"""Training at given rates: the effect that the pure search is handed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from finders.learning_rate.result import LearningRateResult
from finders.learning_rate.route import Route, RouteFinder, Shape
from finders.learning_rate.trials import NEVER_FINITE, NO_LOSS, USUAL_RATE, Plan, Run, Stop, Sweep, Verdict
from finders.results import SearchError, details_of
from finders.trial import loops
from finders.trial.output import rate_on_trial
from finders.trial.run import Probe
from finders.trial.session import Session
from finders.trial.trial import Trial, has_lost_weights, is_divergence
from snapshot import UsageError
from snapshot.interface import Loader, listing, warn
from snapshot.live.apply import Values
from snapshot.live.attribute import Attribute
from snapshot.live.rates import nominal_rates, reference_rate, set_rate
from snapshot.live.run_state import make_optimizers

if TYPE_CHECKING:
    from finders.learning_rate.find import RateOptions

UNRESPONSIVE = (
    "The loss responds to no learning rate: {cause}. The parameters may be frozen (`requires_grad=False`), or the "
    "loss detached from them. Check `configure_optimizers` and `training_step`."
)


class RateProbe(Probe):
    """The start of the user's run, with the rate of each step set by the search.

    Attributes:
        others: Settings that all its trials have, such as a batch size that fits.
        before_trial: Is told the most steps that a trial will take, and may raise.
        most_steps: Where the user's own code has shown that it ends with the run.
        verdict: What its trials have shown.
    """

    def __init__(
        self, session: Session, options: "RateOptions", name: str | None, others: Values | None = None
    ) -> None:
        """Find how a rate reaches the optimizers, through the attribute of this name or without. No step is taken."""
        session.rewind()
        attribute = session.attribute(name) if name else None
        self._session, self._trainer, self._options, self._attribute = session, session.trainer, options, attribute
        self.progress, self.others = session.progress, others or {}
        self._neutral = low = options.min_lr or min(USUAL_RATE, (options.max_lr or 1.0) / 10)
        self._has_rate = attribute is None or bool(attribute.read()) or session.has_trained
        self._has_gradient, self._losses = False, list[float]()
        self.before_trial: Callable[[int], object] = lambda steps: None
        self.most_steps: int | None = None
        self.verdict: Verdict | None = None
        self._run = RouteFinder(session, self._prepared, attribute, options, (low, options.within(10 * low)))
        self.route = self._run.find()

    def settings(self, rate: float) -> Values:
        """What gives the run this rate."""
        is_own = self._has_rate and rate == self.route.current
        return dict(self.others) if is_own else {**self.others, self.route.key: rate}

    @property
    def own_settings(self) -> Values:
        """Those of the user's run. Another rate stands in for one that is missing, or out of bounds."""
        return self.settings(self._options.within(self.route.current))

    def untried(self) -> LearningRateResult:
        route = self.route
        return LearningRateResult(
            self._options.within(route.current),
            "It is the current rate: the search ended before rates could be compared.",
            tried=False,
            confident=False,
            steps=self._session.steps,
            attr_name=route.key.name,
            optimizers=route.optimizers,
            reconfigures=route.key.follows,
            previous=route.current if self._has_rate else None,
        )

    def plan(self, num_training: int | None = None) -> Plan:
        session, options, route = self._session, self._options, self.route
        length = session.lengths.measure(self.own_settings, counts=False)
        if options.monitor is not None and not session.lengths.validates:
            raise UsageError(f"monitor={options.monitor!r} needs validation, and this run has none. Give it some.")
        steps = session.lengths.steps(length)
        if session.lengths.seconds_left < math.inf:  # a power of two, so that the answer seldom moves with the clock
            steps = 1 << round(math.log2(steps))
        self._ends_epochs = loops.overrides(self._trainer, "on_train_epoch_end")
        if route.rebuilds and loops.overrides(self._trainer, "on_train_epoch_end", callbacks=False):
            self._allow_for_hooks()
        # LBFGS scales its own steps. Far below 1, it estimates the curvature from rounding errors.
        first_rate = 1.0 if any(self._run.is_lbfgs[number] for number in route.optimizers) else USUAL_RATE
        sweep = num_training or options.num_training, options.mode, options.early_stop_threshold
        decays = any(self._run.schedules[number].decays for number in route.optimizers)
        maximize = options.monitor is not None and session.judge.maximize
        return Plan(options.min_lr, options.max_lr, *sweep, steps, decays, self._run.step_growth, maximize, first_rate)

    def check_can_apply(self) -> None:
        """Raise, before any step, if the answer could not be applied. Warn if it would move fixed groups too."""
        session, route = self._session, self.route
        has_optimizers = self._run.is_ready_made or not session.request.moment.is_ahead("configure_optimizers")
        if not (route.rebuilds or has_optimizers or (session.is_resumed and route.attribute)):
            raise self._nowhere_to_go()
        self._run.check_schedules_can_follow(route)
        if route.fixed and route.attribute and self._trainer.is_global_zero:
            name = route.attribute.name
            warn(
                f"`configure_optimizers` does not take the rate of {listing(list(route.fixed))} from `{name}`, but in "
                f"mid-run it is scaled with the others. To leave it as it is, pass attr_name={name!r}."
            )

    def train(self, rates: Sequence[float], stop: Stop) -> Run:
        self.before_trial(len(rates))
        self._session.settle_scaler(self.own_settings)
        is_peaked = rates[-1] < max(rates)
        self._rates, self._stop, self._losses = rates, stop, []
        self._built_at = max(rates) if is_peaked else rates[0] or self._neutral
        self._is_sweep = not is_peaked and rates[-1] != rates[0]
        self._validation = math.inf if self._options.monitor and not self._is_sweep else None
        self._session.run(self._written(self._built_at if self.route.rebuilds else None), probe=self)
        return Run((*self._losses, *[math.inf] * self.has_failed), self._validation)

    def adapt(self, stage: str, number: int, loader: Loader) -> Any:
        return self._session.replays(stage, number, loader)

    def tolerates(self, error: Exception) -> bool:
        return bool(self._losses) and any(self._rates) and is_divergence(error, self._session.model)

    def take_steps(self, trial: Trial) -> None:
        session, losses, is_lost = self._session, self._losses, False
        _start(trial, new_optimizers=self.route.rebuilds)
        steering = _Steering(trial, self.route, self._run.schedules, self._built_at, self._neutral)
        steps = trial.steps(loops.without_end(trial.trainer, ends_epochs=self._ends_epochs))
        can_be_lost = not has_lost_weights(trial.model, session.ranks)  # it may hold infinities, as masks
        for rate in self._rates:
            steering.rate, session.rate_on_trial = rate, max(session.rate_on_trial, rate)
            try:
                losses.append(math.inf if is_lost else next(steps))
            except StopIteration:
                raise UsageError("The training loader gives no batches, so there is nothing to search on.") from None
            except (LookupError, ValueError) as error:  # the user's own table or schedule may end with the run
                if len(losses) != session.lengths.own.cap or is_divergence(error, session.model):
                    raise
                self.most_steps = len(losses)
                break
            is_lost = is_lost or (rate > 0 and can_be_lost and has_lost_weights(trial.model, session.ranks))
            self._has_gradient |= steering.has_gradient
            session.progress.advance(rate_on_trial(rate if self._is_sweep or not rate else self._built_at))
            if self._stop(losses):
                break
        if self._validation is not None and not is_lost and losses[-1] != math.inf:
            self._validation = self._validate()

    def check_sweep(self, curve: Sweep) -> None:
        """Raise if the sweep had no finite loss or no gradient, as a rule would still find a rate in its noise."""
        if not curve.raw:
            raise SearchError(NO_LOSS.format(steps=self._session.steps))
        if all(map(math.isinf, curve.raw)):
            raise SearchError(NEVER_FINITE)
        if not any(self._session.ranks.gather(self._has_gradient)):
            raise SearchError(UNRESPONSIVE.format(cause="no parameter of the optimizer gets a gradient"))

    def _written(self, value: float | None) -> Values:
        return {**self.others, self._attribute.name: value} if self._attribute and value else self.others

    @contextmanager
    def _prepared(self, value: float | None, starts: bool) -> Iterator[Trial]:
        """A trial with the attribute at this value, if one is given. It `starts`, or only builds its optimizers."""
        with self._session.prepared(self._written(value), self) as trial:
            if starts:
                _start(trial, new_optimizers=value is not None)
            else:
                make_optimizers(self._trainer)
            yield trial

    def _allow_for_hooks(self) -> None:
        """The model may raise the rate as an epoch ends. Then what it was built with is only the start of a warm-up."""
        rates = details_of(self._session.first_look(self.own_settings)).rates
        with self._prepared(self.route.current, False):
            nominal = nominal_rates(self._trainer, self._trainer.optimizers[0])[0]
        shape = self._run.schedules[0]
        if nominal > 0 and max(rates, default=0.0) / nominal > 1.05 * shape.peak:
            self._run.schedules[0] = shape._replace(peak=max(rates) / nominal)

    def _validate(self) -> float:
        judge, metrics = self._session.judge, self._trainer.callback_metrics
        metrics.pop(judge.name, None)
        loops.validate(self._trainer)
        if judge.name not in (metrics := self._trainer.callback_metrics):
            raise UsageError(
                f"monitor={judge.name!r} is not among the values that validation logs: {sorted(metrics)}. "
                "Log it there with `self.log`, and give the search validation data."
            )
        value = judge.as_loss(float(metrics[judge.name]))
        return self._session.ranks.mean(value if math.isfinite(value) else math.inf)

    def _nowhere_to_go(self) -> UsageError:
        if self._attribute is None:
            return Attribute("lr", self._session.model).missing("attr_name", "`lr` or `learning_rate`")
        return UsageError(
            f"`configure_optimizers` does not take the rate to tune from `{self._attribute.name}` alone, so setting "
            "that would not apply the answer. Read it there, and not in `__init__`; name the attribute that is read "
            "with `attr_name=`; or use a bare `tune()` or the LearningRateFinder callback, which change the optimizer."
        )


class _Steering:
    """Makes each step of a trial one at `rate`, whatever schedulers or the user's own warm-up would make of it."""

    def __init__(self, trial: Trial, route: Route, schedules: list[Shape], built_at: float, neutral: float) -> None:
        trainer = trial.trainer
        tuned = [trainer.optimizers[number] for number in route.optimizers]
        if route.reference:
            reference = route.reference
        elif route.rebuilds:
            reference = built_at
        else:
            reference = reference_rate(trainer, tuned, route.attribute.read() if route.attribute else None)
        self._groups: list[tuple[dict[str, Any], float, float]] = []  # each with its top rate and its power
        for number, optimizer in enumerate(trainer.optimizers):
            if route.built is not None and route.built.is_by_schedule:
                tops = route.built.tops[number]
            elif reference:
                tops = [schedules[number].peak * rate for rate in nominal_rates(trainer, optimizer)]
            else:
                tops = [schedules[number].peak] * len(optimizer.param_groups)
            # Groups that a step or a start hook adds later are left as they are.
            for group, top, power in zip(optimizer.param_groups, tops, route.powers[number], strict=False):
                if not math.isnan(top) and (route.rebuilds or power):
                    self._groups.append((group, top, power))
        self._reference = reference or 1.0
        self._attribute, self._neutral = route.attribute, neutral
        self._line_searches = [each.param_groups[0] for each in tuned if isinstance(each, torch.optim.LBFGS)]
        self._methods = [group["line_search_fn"] for group in self._line_searches]
        self.rate, self.has_gradient = 0.0, False
        trial.on_batch_start, trial.on_before_update = self._before_batch, self._before_update
        trial.on_before_backward = _check_loss

    def _before_batch(self) -> None:
        # In the run without learning, the user's code sees an ordinary rate, and only the update sees zero.
        seen = self.rate or self._neutral
        if self._attribute is not None and self._attribute.read() != seen:
            self._attribute.write(seen, in_trial=True)
        self._set(self.rate if self._line_searches else seen)  # LBFGS reads its rate before the closure runs
        for group, method in zip(self._line_searches, self._methods, strict=True):
            group["line_search_fn"] = method if self.rate else None  # it would move away from zero, or divide by it

    def _before_update(self) -> None:
        tuned = (parameter for group, _, power in self._groups if power for parameter in group["params"])
        self.has_gradient = self.has_gradient or any(map(_has_gradient, tuned))
        self._set(self.rate)

    def _set(self, rate: float) -> None:
        for group, held, power in self._groups:
            set_rate(group, held * (rate / self._reference) ** power if rate or power >= 0 else 0.0)


def _start(trial: Trial, *, new_optimizers: bool) -> None:
    try:
        trial.start_fit(new_optimizers=new_optimizers)
    except ValueError as error:
        if "empty parameter list" in str(error):
            raise SearchError(UNRESPONSIVE.format(cause="the optimizer got no parameters")) from error
        raise


def _has_gradient(parameter: torch.Tensor) -> bool:
    grad = getattr(parameter.grad, "_local_tensor", parameter.grad)  # asking a shard's own values takes no collective
    return grad is not None and (grad.is_sparse or bool(grad.any()))


def _check_loss(loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise SearchError(UNRESPONSIVE.format(cause="it depends on no trainable parameter"))
