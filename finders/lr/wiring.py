"""Find out, without a step, what the attribute does to the optimizers' groups and what the run has planned."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import attrs

from finders.common.attribute import Attribute
from finders.live.rates import nominal_rates, reference_rate, schedule_shape
from finders.lr.pace import pace_of, steady
from finders.lr.verdict import USUAL_HORIZON
from finders.trial.session import Session
from finders.trial.steps import Trial
from snapshot import UsageError
from snapshot.adapter import Trainer

ByGroup = list[list[float]]  # by optimizer and group
Started = Callable[[float | None], AbstractContextManager[Trial]]  # with optimizers built at this rate, if one is given


@attrs.frozen
class Wiring:
    """How a rate reaches the optimizers."""

    attribute: Attribute | None  # the one that the answer is a value for
    optimizers: tuple[int, ...]
    reconfigures: bool
    powers: ByGroup  # 1 if the rate follows the one being tuned, 0 if it is fixed
    peaks: list[float]  # by optimizer: the top of its schedule, as a multiple of the nominal rate
    is_ready_made: bool  # the optimizers were there before the search, and so will be after it
    planned_steps: int | None
    decays: bool
    pace: Callable[[int], float]
    current: float  # the rate that the run would have without a search


def wire(
    session: Session,
    started: Started,
    attribute: Attribute | None,
    probes: tuple[float, float],
    chosen: int | None,
    is_named: bool,
) -> Wiring:
    """`probes` are two rates to build the optimizers at. `is_named`: the user gave the attribute's name."""
    trainer = session.trainer
    value = attribute.read() if attribute else None
    may_rebuild = attribute is not None and session.request.moment.is_ahead("on_fit_start") and not session.is_resumed
    with started(probes[0] if may_rebuild else None) as trial:
        if not trial.loaders("train") or trainer.num_training_batches == 0:
            raise UsageError("The training loader is empty, so there is nothing to search on. Give it batches.")
        rates = _rates(trainer)
        numbers = _check_optimizers(rates, chosen)
        total = _total_steps(session)
        planned = total - trainer.global_step if total is not None and total > trainer.global_step else None
        shapes = [schedule_shape(trainer, optimizer, total) for optimizer in trainer.optimizers]
        is_ready_made = all(map(session.before.holds, trainer.optimizers))
        is_fresh = not trainer.global_step or (
            session.request.moment.is_ahead("on_fit_start") and not session.is_resumed
        )
        pace = pace_of(trainer.optimizers[numbers[0]], probes[0], planned or USUAL_HORIZON) if is_fresh else steady
        current = value or reference_rate(trainer, [trainer.optimizers[number] for number in numbers], None)
    powers: ByGroup = []
    if may_rebuild:
        with started(probes[1]):
            powers = _powers(rates, _rates(trainer), probes[1] / probes[0])
    moved = tuple(number for number, row in enumerate(powers) if any(row))
    reconfigures = bool(moved) and set(moved) <= set(numbers)
    if reconfigures:
        numbers = moved
    else:
        if chosen is None and is_named and value:  # `lr_d` says which optimizer is meant
            numbers = tuple(number for number in numbers if value in rates[number]) or numbers
        if chosen is not None and len(rates) > 1 and (moved or not is_named):
            attribute = None  # it is not this optimizer's alone
            current = max(rates[chosen])
        powers = [[float(number in numbers)] * len(row) for number, row in enumerate(rates)]
    peaks, decays = [peak for peak, _ in shapes], any(shapes[number][1] for number in numbers)
    return Wiring(attribute, numbers, reconfigures, powers, peaks, is_ready_made, planned, decays, pace, current)


def _rates(trainer: Trainer) -> ByGroup:
    return [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]


def _total_steps(session: Session) -> int | None:
    total = session.trainer.estimated_stepping_batches
    has_end = 0 < total < math.inf and (session.trainer.max_steps > 0 or session.has_epoch_limit)
    return int(total) if has_end else None


def _check_optimizers(rates: ByGroup, chosen: int | None) -> tuple[int, ...]:
    if chosen is not None and chosen >= len(rates):
        raise UsageError(f"optimizer={chosen} does not exist: `configure_optimizers` gave {len(rates)}. Count from 0.")
    numbers = tuple(range(len(rates))) if chosen is None else (chosen,)
    if all(math.isnan(rate) for number in numbers for rate in rates[number]):
        raise UsageError("`configure_optimizers` gave no optimizer with a learning rate. Return one that has an `lr`.")
    return numbers


def _powers(first: ByGroup, second: ByGroup, ratio: float) -> ByGroup:
    def power(before: float, after: float) -> float:
        return round(math.log(after / before) / math.log(ratio), 6) if before > 0 and after > 0 else 0.0

    return [[power(*pair) for pair in zip(*rows, strict=True)] for rows in zip(first, second, strict=True)]
