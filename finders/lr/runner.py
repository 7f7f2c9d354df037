"""Training at given rates: the effect that the pure search is handed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import torch

from finders.attribute import Attribute
from finders.errors import SearchError
from finders.lr.evidence import Run, Stop
from finders.lr.groups import nominal_rates, reference_rate, schedule_shape, set_rate
from finders.progress import Advance
from finders.trial.lockstep import PeerFailed
from finders.trial.session import Session, peer_error
from finders.trial.steps import Trial
from snapshot import UsageError
from snapshot.graph.walk import Walk
from snapshot.record import live_of

BLOWN_UP = 1e6  # a weight this large is the work of the rate: no model is initialised or trained to it
UNRESPONSIVE = (
    "The loss responds to no learning rate: {cause}. The parameters may be frozen (`requires_grad=False`), or the "
    "loss detached from them. Check `configure_optimizers` and `training_step`."
)


@attrs.frozen
class Wiring:
    """How a rate reaches the optimizers."""

    attribute: Attribute | None  # the one that the answer is a value for
    optimizers: tuple[int, ...]
    reconfigures: bool
    powers: list[list[float]]  # by optimizer and group: 1 if its rate follows the one being tuned, 0 if it is fixed
    peaks: list[float]
    is_ready_made: bool  # the optimizers were there before the search, and so will be after it
    planned_steps: int | None
    decays: bool


class RateRunner:
    def __init__(self, session: Session, attribute: Attribute | None, monitor: str | None, neutral: float) -> None:
        """`neutral` is a rate within the user's bounds, for building optimizers when no other is at hand."""
        self._session, self._trainer = session, session.trainer
        self._attribute, self._monitor, self._neutral = attribute, monitor, neutral
        self._replays: list[_Replay] = []
        self._has_gradient = False
        self.steps = 0
        self.advance: Advance = lambda status: None

    def wire(self, chosen: int | None, other_rate: float, is_named: bool) -> Wiring:
        """Find out, without a step, what the attribute does to the groups and what the run has planned."""
        session, trainer, attribute = self._session, self._trainer, self._attribute
        value = attribute.read() if attribute else None
        may_rebuild = (
            attribute is not None and session.request.moment.is_ahead("on_fit_start") and not session.is_resumed
        )
        with self._trial(self._neutral if may_rebuild else None) as trial:
            if not trial.loaders("train") or trainer.num_training_batches == 0:
                raise UsageError("The training loader is empty, so there is nothing to search on. Give it batches.")
            first = [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]
            numbers = _check_optimizers(first, chosen)
            total = trainer.estimated_stepping_batches
            has_end = 0 < total < math.inf and (trainer.max_steps > 0 or session.has_epoch_limit)
            planned = int(total - trainer.global_step) if has_end and total > trainer.global_step else None
            shapes = [
                schedule_shape(trainer, optimizer, int(total) if has_end else None) for optimizer in trainer.optimizers
            ]
            is_ready_made = all(
                id(optimizer) in live_of(session.before).log.entries for optimizer in trainer.optimizers
            )
        powers = [[0.0] * len(rates) for rates in first]
        if may_rebuild:
            with self._trial(other_rate):
                second = [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]
            powers = [
                [_power(*pair, other_rate / self._neutral) for pair in zip(*rates, strict=True)]
                for rates in zip(first, second, strict=True)
            ]
        moved = tuple(number for number, row in enumerate(powers) if any(row))
        reconfigures = bool(moved) and set(moved) <= set(numbers)
        if reconfigures:
            numbers = moved
        else:
            if chosen is None and is_named and value:  # `lr_d` says which optimizer is meant
                numbers = tuple(number for number in numbers if value in first[number]) or numbers
            if chosen is not None and len(first) > 1 and (moved or not is_named):
                attribute = None  # it is not this optimizer's alone
            powers = [[float(number in numbers)] * len(rates) for number, rates in enumerate(first)]
        peaks, decays = [peak for peak, _ in shapes], any(shapes[number][1] for number in numbers)
        self.wiring = Wiring(attribute, numbers, reconfigures, powers, peaks, is_ready_made, planned, decays)
        return self.wiring

    def train(self, rates: Sequence[float], stop: Stop) -> Run:
        wiring, losses, validation = self.wiring, list[float](), None
        built_at = rates[0] or self._neutral
        with self._trial(built_at if wiring.reconfigures else None, losses) as trial:
            steer = self._steering(trial, built_at)
            steps = trial.steps()
            for rate in rates:
                steer(rate)
                if (loss := next(steps, None)) is None:
                    raise UsageError("The training loader gives no batches, so there is nothing to search on.")
                losses.append(loss)
                self.steps += 1
                self.advance(f"rate {rate:.2g}")
                if stop(losses):
                    break
            if self._monitor is not None and len(set(rates)) == 1:
                validation = self._validate(trial) if losses[-1] != math.inf else math.inf
        return Run(
            tuple(losses), math.inf if self._monitor and validation is None and losses[-1] == math.inf else validation
        )

    def check_gradients(self) -> None:
        if not any(self._session.ranks.gather(self._has_gradient)):
            raise SearchError(UNRESPONSIVE.format(cause="no parameter of the optimizer gets a gradient"))

    @contextmanager
    def _trial(self, attribute_value: float | None, losses: list[float] | None = None) -> Iterator[Trial]:
        """A started trial. With `losses`, an error that follows from blown-up weights counts as a divergence."""
        session = self._session
        self._loaders_seen = 0
        try:
            with session.trial(self._replayable) as trial:
                if attribute_value is not None and self._attribute is not None:
                    self._attribute.write(attribute_value)
                _start(trial, new_optimizers=attribute_value is not None)
                yield trial
        except Exception as error:
            # Distributions and some losses raise on NaN, where others would return it.
            is_ours = not isinstance(error, PeerFailed)
            diverged = bool(losses) and not isinstance(error, UsageError | SearchError) and _is_blown_up(session.model)
            messages = session.ranks.gather(f"{type(error).__name__}: {error}" if is_ours and not diverged else None)
            if not any(messages) and losses is not None:
                losses.append(math.inf)
            elif is_ours and not diverged:
                raise
            else:
                raise peer_error(messages) from None

    def _steering(self, trial: Trial, built_at: float) -> Any:
        """A function that makes the next step one at a given rate."""
        trainer, wiring = self._trainer, self.wiring
        tuned = [trainer.optimizers[number] for number in wiring.optimizers]
        value = wiring.attribute.read() if wiring.attribute else None
        reference = built_at if wiring.reconfigures else reference_rate(trainer, tuned, value)
        groups = []
        for optimizer, powers, peak in zip(trainer.optimizers, wiring.powers, wiring.peaks, strict=True):
            for group, nominal, power in zip(
                optimizer.param_groups, nominal_rates(trainer, optimizer), powers, strict=True
            ):
                if not math.isnan(nominal) and (wiring.reconfigures or power):
                    groups.append((group, peak * (nominal if reference else 1.0), power))
        parameters = [parameter for group, _, power in groups if power for parameter in group["params"]]
        reads_rate_first = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in tuned)

        def set_rates(rate: float) -> None:
            for group, held, power in groups:
                set_rate(group, held * (rate / (reference or 1.0)) ** power)

        def steer(rate: float) -> None:
            def after_backward() -> None:
                if not self._has_gradient:
                    self._has_gradient = any(each.grad is not None for each in parameters)
                if not rate:
                    set_rates(0.0)

            # In the run without learning, the user's code sees an ordinary rate, and only the update sees zero.
            seen = rate or self._neutral
            if wiring.attribute is not None:
                wiring.attribute.write(seen)  # for a warm-up that is written by hand, in `optimizer_step`
            trial.on_batch_start = lambda: set_rates(rate if reads_rate_first else seen)
            trial.on_after_backward = after_backward

        trial.on_before_backward = _check_loss
        return steer

    def _validate(self, trial: Trial) -> float:
        metrics = self._trainer.callback_metrics
        metrics.pop(self._monitor, None)
        trial.evaluate("val", None)
        if self._monitor not in metrics:
            raise UsageError(
                f"monitor={self._monitor!r} is not among the values that `validation_step` logs: {sorted(metrics)}. "
                "Log it there with `self.log`, and give the search validation data."
            )
        value = float(metrics[self._monitor])
        return self._session.ranks.mean(value if math.isfinite(value) else math.inf)

    def _replayable(self, stage: str, loader: Any) -> Any:
        """Paired trials need the same batches, and a one-shot source gives each only once."""
        if not self._session.has_one_shots or not Walk({"loader": loader}, weights=False).log.out_of_reach():
            return loader
        key = stage, self._loaders_seen
        self._loaders_seen += 1
        if not any(replay.key == key for replay in self._replays):
            self._replays.append(_Replay(key, loader))
        return next(replay for replay in self._replays if replay.key == key)


class _Replay:
    def __init__(self, key: Any, loader: Any) -> None:
        self.key, self._source, self._seen = key, iter(loader), list[Any]()

    def __iter__(self) -> Iterator[Any]:
        yield from self._seen[:]
        for batch in self._source:
            self._seen.append(batch)
            yield batch


def _start(trial: Trial, *, new_optimizers: bool) -> None:
    try:
        trial.start_fit(new_optimizers=new_optimizers)
    except ValueError as error:
        if "empty parameter list" in str(error):
            raise SearchError(UNRESPONSIVE.format(cause="the optimizer got no parameters")) from error
        raise


def _check_optimizers(rates: list[list[float]], chosen: int | None) -> tuple[int, ...]:
    if chosen is not None and chosen >= len(rates):
        raise UsageError(f"optimizer={chosen} does not exist: `configure_optimizers` gave {len(rates)}. Count from 0.")
    numbers = tuple(range(len(rates))) if chosen is None else (chosen,)
    if all(math.isnan(rate) for number in numbers for rate in rates[number]):
        raise UsageError("`configure_optimizers` gave no optimizer with a learning rate. Return one that has an `lr`.")
    return numbers


def _check_loss(loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise SearchError(UNRESPONSIVE.format(cause="it depends on no trainable parameter"))


def _power(first: float, second: float, ratio: float) -> float:
    return round(math.log(second / first) / math.log(ratio), 6) if first > 0 and second > 0 else 0.0


def _is_blown_up(model: Any) -> bool:
    with torch.no_grad():
        weights = (getattr(weight, "_local_tensor", weight) for weight in model.parameters() if weight.requires_grad)
        return any(
            not bool((weight.abs() < BLOWN_UP).all()) for weight in weights if not torch.nn.parameter.is_lazy(weight)
        )
