"""Training at given rates: the effect that the pure search is handed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from finders.learning_rate.route import UNRESPONSIVE, Route, start_to_train
from finders.learning_rate.sweep import Sweep
from finders.learning_rate.trials import NEVER_FINITE, NO_LOSS, USUAL_RATE, Plan, Stop, TrialLosses
from finders.results import SearchError, no_batches
from finders.trial import loops
from finders.trial.session import Session
from finders.trial.trial import Trial
from snapshot import UsageError
from snapshot.live.rates import nominal_rates, reference_rate, set_rate
from snapshot.recovery.numerical_errors import is_divergence

if TYPE_CHECKING:
    from finders.learning_rate.find import RateOptions


class RateProbe:
    """The start of the user's run, with the rate of each step set by the search.

    Attributes:
        before_trial: Is told the most steps that a trial will take, and may raise.
        most_steps: Where the user's own code has shown that it ends with the run.
    """

    def __init__(self, session: Session, options: "RateOptions", route: Route) -> None:
        self._session, self._trainer, self._options, self._route = session, session.trainer, options, route
        self._has_gradient = self._ends_epochs = False
        self.before_trial: Callable[[int], object] = lambda steps: None
        self.most_steps: int | None = None

    def plan(self, num_training: int) -> Plan:
        """What the pure search needs to know of the run."""
        session, options, route = self._session, self._options, self._route
        length = session.lengths.measure(route.own_settings, counts=False)
        if options.monitor is not None and not session.lengths.validates:
            raise UsageError(f"monitor={options.monitor!r} needs validation, and this run has none. Give it some.")
        steps = math.ceil(session.lengths.steps(length) / session.lengths.steps_an_update)
        if session.lengths.seconds_left < math.inf:  # a power of two, so that the answer seldom moves with the clock
            steps = 1 << round(math.log2(steps))
        self._ends_epochs = loops.overrides(self._trainer, "on_train_epoch_end")
        if route.rebuilds and loops.overrides(self._trainer, "on_train_epoch_end", callbacks=False):
            route.allow_for_hooks()
        # LBFGS scales its own steps. Far below 1, it estimates the curvature from rounding errors.
        first_rate = 1.0 if any(route.is_lbfgs[number] for number in route.optimizers) else USUAL_RATE
        limits = options.min_lr, options.max_lr, num_training, options.mode, options.early_stop_threshold
        decays = any(route.schedules[number].decays for number in route.optimizers)
        maximize = options.monitor is not None and session.monitor.maximize
        own_rate = route.current if route.has_rate and route.current > 0 else math.inf
        return Plan(*limits, steps, decays, route.step_growth, maximize, first_rate, own_rate, route.makes_its_data)

    def train(self, rates: Sequence[float], stop: Stop) -> TrialLosses:
        """Take one step at each rate, from the saved state."""
        session, route, losses = self._session, self._route, list[float]()
        self.before_trial(len(rates))
        session.settle_scaler(route.own_settings)
        is_peaked = rates[-1] < max(rates)
        is_sweep = not is_peaked and rates[-1] != rates[0]
        built_at = max(rates) if is_peaked else rates[0] or route.neutral
        settings = route.written(built_at if route.rebuilds else None)
        validation = math.inf if self._options.monitor and not is_sweep else None

        def has_diverged(error: Exception) -> bool:
            return bool(losses) and any(rates) and is_divergence(error, session.model)

        with session.tolerating(has_diverged) as attempt, session.trial(settings, session.replayed) as trial:
            start_to_train(trial, new_optimizers=route.rebuilds)
            steering = _Steering(trial, route, built_at)
            for rate, loss in zip(rates, self._losses(trial, steering, rates), strict=False):
                losses.append(loss)
                session.progress.advance(f"rate {rate if is_sweep else built_at:.2g}" if rate else "baseline")
                if stop(losses):
                    break
            if validation is not None and not steering.is_lost and losses[-1] != math.inf:
                validation = self._validate()
        if attempt.has_failed:
            losses.append(math.inf)
        return TrialLosses(tuple(losses), validation)

    def _losses(self, trial: Trial, steering: "_Steering", rates: Sequence[float]) -> Iterator[float]:
        """Yield the loss at each rate. Once the weights are lost, it is infinite and no step is taken."""
        session = self._session
        steps = trial.steps(loops.without_end(trial.trainer, ends_epochs=self._ends_epochs))
        can_be_lost = not trial.has_lost_weights()  # it may hold infinities, as masks
        for taken, rate in enumerate(rates):
            steering.rate, session.highest_rate = rate, max(session.highest_rate, rate)
            try:
                loss = math.inf if steering.is_lost else next(steps)
            except StopIteration:
                raise no_batches() from None
            except (LookupError, ValueError) as error:  # the user's own table or schedule may end with the run
                if taken != session.lengths.own.cap or is_divergence(error, session.model):
                    raise
                self.most_steps = taken
                return
            steering.is_lost = steering.is_lost or (rate > 0 and can_be_lost and trial.has_lost_weights())
            self._has_gradient |= steering.has_gradient
            yield loss

    def check_sweep(self, curve: Sweep) -> None:
        """Raise if the sweep had no finite loss or no gradient, as a rule would still find a rate in its noise."""
        if not curve.raw:
            raise SearchError(NO_LOSS.format(steps=self._session.steps))
        if all(map(math.isinf, curve.raw)):
            raise SearchError(NEVER_FINITE)
        if not any(self._session.ranks.gather(self._has_gradient)):
            raise SearchError(UNRESPONSIVE.format(cause="no parameter of the optimizer gets a gradient"))

    def _validate(self) -> float:
        monitor, metrics = self._session.monitor, self._trainer.callback_metrics
        metrics.pop(monitor.name, None)
        loops.validate(self._trainer)
        if monitor.name not in (metrics := self._trainer.callback_metrics):
            raise UsageError(
                f"monitor={monitor.name!r} is not among the values that validation logs: {sorted(metrics)}. "
                "Log it there with `self.log`, and give the search validation data."
            )
        value = monitor.as_loss(float(metrics[monitor.name]))
        return self._session.ranks.mean(value if math.isfinite(value) else math.inf)


class _Steering:
    """Makes each step of a trial one at `rate`, whatever schedulers or the user's own warm-up would make of it."""

    def __init__(self, trial: Trial, route: Route, built_at: float) -> None:
        trainer = trial.trainer
        tuned = [trainer.optimizers[number] for number in route.optimizers]
        if route.reference or route.rebuilds:
            reference = route.reference or built_at
        else:
            reference = reference_rate(trainer, tuned, route.attribute.read() if route.attribute else None)
        self._groups: list[tuple[dict[str, Any], float, float]] = []  # each with its top rate and its power
        for number, optimizer in enumerate(trainer.optimizers):
            if route.built is not None and route.built.is_by_schedule:
                tops = route.built.tops[number]
            else:
                nominal = nominal_rates(trainer, optimizer) if reference else [1.0] * len(optimizer.param_groups)
                tops = [route.schedules[number].peak * rate for rate in nominal]
            # Groups that a step or a start hook adds later are left as they are.
            for group, top, power in zip(optimizer.param_groups, tops, route.powers[number], strict=False):
                if not math.isnan(top) and (route.rebuilds or power):
                    self._groups.append((group, top, power))
        self._reference, self._attribute, self._neutral = reference or 1.0, route.attribute, route.neutral
        self._line_searches = [each.param_groups[0] for each in tuned if isinstance(each, torch.optim.LBFGS)]
        self._methods = [group["line_search_fn"] for group in self._line_searches]
        self.rate, self.has_gradient, self.is_lost = 0.0, False, False
        trial.on_batch_start, trial.on_before_update = self._before_batch, self._before_update
        trial.on_before_backward = _check_loss

    def _before_batch(self) -> None:
        # In the run without learning, the user's code sees an ordinary rate, and only the update sees zero.
        seen = self.rate or self._neutral
        if self._attribute is not None and self._attribute.read() != seen:
            self._attribute.write(seen, force=True)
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


def _has_gradient(parameter: torch.Tensor) -> bool:
    grad = getattr(parameter.grad, "_local_tensor", parameter.grad)  # asking a shard's own values takes no collective
    return grad is not None and (grad.is_sparse or bool(grad.any()))


def _check_loss(loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise SearchError(UNRESPONSIVE.format(cause="it depends on no trainable parameter"))
