"""Training at given rates: the effect that the pure search is handed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from finders.common.errors import SearchError
from finders.learning_rate.apply import check_schedule_can_follow, nowhere_to_go
from finders.learning_rate.evidence import NEVER_FINITE, NO_LOSS, USUAL_RATE, Plan, Run, Stop, Sweep
from finders.learning_rate.options import RateOptions, rate_attribute
from finders.learning_rate.result import LearningRateResult
from finders.learning_rate.rounds import broke_down
from finders.learning_rate.route import Route, RouteFinder
from finders.learning_rate.schedule import Shape
from finders.trial.divergence import has_lost_weights, is_divergence
from finders.trial.one_shots import Replays
from finders.trial.progress import rate_on_trial
from finders.trial.session import Adapt, Session
from finders.trial.steps import Trial
from snapshot import UsageError
from snapshot.interface import listing, warn
from snapshot.live.aside import make_optimizers
from snapshot.live.built import read_built
from snapshot.live.rates import nominal_rates, reference_rate, set_rate

_STEADY, _MOST_TO_SETTLE = 3, 64  # steps without an overflow, and in all
UNRESPONSIVE = (
    "The loss responds to no learning rate: {cause}. The parameters may be frozen (`requires_grad=False`), or the "
    "loss detached from them. Check `configure_optimizers` and `training_step`."
)


class RateRunner:
    def __init__(
        self,
        session: Session,
        options: RateOptions,
        trial: Callable[[Adapt], AbstractContextManager[Trial]] | None = None,
    ) -> None:
        """Find how a rate reaches the optimizers. `trial` replaces `session.trial`, to use another batch size."""
        self._session, self._trainer, self._options = session, session.trainer, options
        attribute = rate_attribute(session.request, options.attr_name)
        low = options.min_lr or min(USUAL_RATE, (options.max_lr or 1.0) / 10)
        probes = low, min(low * 10, options.max_lr or math.inf)  # for building optimizers when no rate is at hand
        self._attribute, self._monitor, self._neutral = attribute, options.monitor, low
        self._trial, self._replays = trial or session.trial, Replays(session.is_one_shot)
        self._has_gradient = False
        self._scale: float | None = None  # the gradient scaler's, once it has settled
        self._is_settled = False
        self.most_steps: int | None = None  # where the user's own code has shown that it ends with the run
        self.steps = 0
        self._run = RouteFinder(session, self._started, self._built, attribute, options, probes)
        self.route = self._run.find()

    def plan(self) -> Plan:
        options, route, length = self._options, self.route, self._run.length
        if self._monitor is not None and not self._run.validates:
            raise UsageError(f"monitor={self._monitor!r} needs validation, and this run has none. Give it some.")
        # Under `max_time`, a power of two, so that the answer seldom moves with the machine's mood.
        steps = length.steps if self._session.run_seconds_left == math.inf else 1 << round(math.log2(length.steps))
        self._cap = length.cap
        # LBFGS scales its own steps. Far below 1, it estimates the curvature from rounding errors.
        first_rate = 1.0 if any(self._run.is_lbfgs[number] for number in route.optimizers) else USUAL_RATE
        limits = options.min_lr, options.max_lr, options.num_training, options.mode, options.early_stop_threshold
        decays = any(self._run.schedules[number].decays for number in route.optimizers)
        return Plan(*limits, steps, decays, self._run.step_growth, options.maximize, first_rate)

    def check_can_apply(self) -> None:
        """Raise, before any step, if the answer could not be applied. Warn if it would move fixed groups too."""
        session, request, route = self._session, self._session.request, self.route
        has_optimizers = self._run.is_ready_made or not request.moment.is_ahead("configure_optimizers")
        if not (route.reconfigures or has_optimizers or (session.is_resumed and route.attribute)):
            raise nowhere_to_go(request, self._attribute)
        if route.built is not None and route.built.is_by_schedule and not route.reconfigures:
            check_schedule_can_follow(request, route.optimizers)
        if route.fixed and route.attribute and self._trainer.is_global_zero:
            name = route.attribute.name
            warn(
                f"`configure_optimizers` does not take the rate of {listing(list(route.fixed))} from `{name}`, but in "
                f"mid-run it is scaled with the others. To leave it as it is, pass attr_name={name!r}."
            )

    def answer(self, rate: float, reason: str, *, to_apply: bool) -> LearningRateResult:
        """Return a result for `rate` that records where it goes. With `to_apply`, optimizers may be built at it."""
        route, change = self.route, None
        if to_apply and route.built is not None:
            with self._built(rate):
                change = route.built, read_built(self._trainer, rate, by_schedule=route.built.is_by_schedule)
        name = route.attribute.name if route.attribute else None
        return LearningRateResult(
            rate, reason, attr_name=name, optimizers=route.optimizers, reconfigures=route.reconfigures, change=change
        )

    def train(self, rates: Sequence[float], stop: Stop) -> Run:
        if not self._is_settled:
            self._settle_scale()
        session, losses = self._session, list[float]()
        is_peaked = rates[-1] < max(rates)
        built_at = max(rates) if is_peaked else rates[0] or self._neutral
        is_sweep = not is_peaked and rates[-1] != rates[0]
        validates = self._monitor is not None and not is_sweep
        validation = math.inf if validates else None
        with self._started(built_at if self.route.reconfigures else None, losses if any(rates) else None) as trial:
            steering = _Steering(trial, self.route, self._run.schedules, built_at, self._neutral)
            steps = trial.steps()
            is_lost = False
            can_be_lost = not has_lost_weights(trial.model, session.ranks)  # it may hold infinities, as masks
            for rate in rates:
                session.check_time()
                steering.rate = rate
                session.rate_on_trial = max(session.rate_on_trial, rate)
                if is_lost:
                    losses.append(math.inf)
                else:
                    loss = self._next_loss(steps, len(losses))
                    if loss is None:
                        break
                    losses.append(loss)
                    self.steps += 1
                    is_lost = rate > 0 and can_be_lost and has_lost_weights(trial.model, session.ranks)
                self._has_gradient |= steering.has_gradient
                session.progress.advance(rate_on_trial(built_at if is_peaked else rate))
                if stop(losses):
                    break
            if validates and not is_lost and losses[-1] != math.inf:
                validation = self._validate(trial)
        session.rate_on_trial = 0.0
        return Run(tuple(losses), validation)

    def _next_loss(self, steps: Iterator[float], taken: int) -> float | None:
        """Take a step and return its loss, or None if the user's own table or schedule has ended with the run."""
        try:
            loss = next(steps, None)
        except (LookupError, ValueError) as error:
            if taken != self._cap or is_divergence(error, self._session.model):
                raise
            self.most_steps = taken
            return None
        if loss is None:
            raise UsageError("The training loader gives no batches, so there is nothing to search on.")
        return loss

    def _settle_scale(self) -> None:
        """Find the gradient scaler's steady scale once. A new scaler would skip steps to find it in every trial."""
        self._is_settled = True
        scaler = self._trainer.scaler
        if scaler is None or not scaler.is_enabled():
            return
        scales: list[float] = []

        def has_settled(losses: Sequence[float]) -> bool:
            scales.append(self._trainer.scaler.get_scale())  # type: ignore[union-attr]
            is_steady = len(scales) > _STEADY and scales[-1] >= scales[-1 - _STEADY]
            self._scale = scales[-1] if is_steady else None
            return is_steady or broke_down(losses)

        self.train([0.0] * _MOST_TO_SETTLE, has_settled)

    def check_sweep(self, curve: Sweep) -> None:
        """Raise if the sweep had no finite loss or no gradient, as a rule would still find a rate in its noise."""
        if not curve.raw:
            raise SearchError(NO_LOSS.format(steps=self.steps))
        if all(map(math.isinf, curve.raw)):
            raise SearchError(NEVER_FINITE)
        if not any(self._session.ranks.gather(self._has_gradient)):
            raise SearchError(UNRESPONSIVE.format(cause="no parameter of the optimizer gets a gradient"))

    @contextmanager
    def _started(self, built_at: float | None, losses: list[float] | None = None) -> Iterator[Trial]:
        """Open a trial and start its fit. With `losses`, an error that the rate caused ends it as a divergence."""
        session = self._session
        with (
            session.tolerating(lambda error: bool(losses) and is_divergence(error, session.model)) as attempt,
            self._trial(self._replays) as trial,
        ):
            if built_at is not None and self._attribute is not None:
                self._attribute.write(built_at, in_trial=True)
            _start(trial, new_optimizers=built_at is not None)
            if self._scale is not None and self._trainer.scaler is not None:
                scaler = self._trainer.scaler
                scaler.load_state_dict(scaler.state_dict() | {"scale": self._scale})
            yield trial
        if attempt.has_failed and losses is not None:
            losses.append(math.inf)

    @contextmanager
    def _built(self, value: float) -> Iterator[None]:
        assert self._attribute is not None
        with self._session.tolerating(lambda error: False), self._trial(self._replays):
            self._attribute.write(value, in_trial=True)
            make_optimizers(self._trainer)
            yield

    def _validate(self, trial: Trial) -> float:
        metrics = self._trainer.callback_metrics
        metrics.pop(str(self._monitor), None)
        trial.evaluate("val", None)
        if self._monitor not in metrics:
            raise UsageError(
                f"monitor={self._monitor!r} is not among the values that `validation_step` logs: {sorted(metrics)}. "
                "Log it there with `self.log`, and give the search validation data."
            )
        value = float(metrics[self._monitor]) * (-1 if self._options.maximize else 1)
        return self._session.ranks.mean(value if math.isfinite(value) else math.inf)


class _Steering:
    """Makes each step of a trial one at `rate`, whatever schedulers or the user's own warm-up would make of it."""

    def __init__(self, trial: Trial, route: Route, schedules: list[Shape], built_at: float, neutral: float) -> None:
        trainer = trial.trainer
        tuned = [trainer.optimizers[number] for number in route.optimizers]
        if route.reference:
            reference = route.reference
        elif route.reconfigures:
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
                if not math.isnan(top) and (route.reconfigures or power):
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
