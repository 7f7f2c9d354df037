"""Find out, without a step, what the attribute does to the optimizers' groups and what the run has planned."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import attrs

from finders.common.attribute import Attribute
from finders.live.rates import nominal_rates, reference_among
from finders.lr.built import Built, ByGroup, read_built
from finders.lr.pace import pace_of, steady
from finders.lr.schedule import schedule_shapes
from finders.trial.length import length_of_run
from finders.trial.session import Session
from finders.trial.steps import Trial
from snapshot import UsageError
from snapshot.adapter import Trainer

Build = Callable[[float], AbstractContextManager[object]]  # with only the optimizers built, at this value
Started = Callable[[float | None], AbstractContextManager[Trial]]  # with optimizers built at this rate, if one is given
_NAME_OF_A_RATE = re.compile("lr|rate|step_?size", re.IGNORECASE)


@attrs.frozen
class Wiring:
    """How a rate reaches the optimizers."""

    attribute: Attribute | None  # the one that the answer is a value for
    optimizers: tuple[int, ...]
    reconfigures: bool
    powers: ByGroup  # 1 if the rate follows the one being tuned, 0 if it is fixed
    peaks: list[float]  # by optimizer: the top of its schedule, as a multiple of the nominal rate
    is_ready_made: bool  # the optimizers were there before the search, and so will be after it
    decays: bool
    pace: Callable[[int], float]
    current: float  # the rate that the run would have without a search
    built: Built | None = None  # at the attribute's present value, where optimizers that exist are to be changed
    reference: float | None = None  # the value of the attribute that their rates stand for
    fixed: Sequence[str] = ()  # groups that are scaled with the others, though the user's code would not move them


def wire(
    session: Session,
    started: Started,
    build: Build,
    attribute: Attribute | None,
    probes: tuple[float, float],
    chosen: int | None,
    is_named: bool,
) -> Wiring:
    """`probes` are two rates to build the optimizers at. `is_named`: the user gave the attribute's name."""
    trainer = session.trainer
    value = attribute.read() if attribute else None
    had_optimizers = bool(trainer.optimizers)
    is_at_start = session.request.moment.is_ahead("on_fit_start") and not session.is_resumed
    may_rebuild = attribute is not None and is_at_start
    with started(probes[0] if may_rebuild else None) as trial:
        if not trial.loaders("train") or trainer.num_training_batches == 0:
            raise UsageError("The training loader is empty, so there is nothing to search on. Give it batches.")
        rates, members = _rates(trainer), _members(trainer)
        numbers = _check_optimizers(rates, chosen)
        length = length_of_run(trainer, session.into_epoch)
        is_ready_made = all(map(session.before.holds, trainer.optimizers))
        is_fresh = is_at_start or not trainer.global_step
        pace = pace_of(trainer.optimizers[numbers[0]], probes[0], length.steps) if is_fresh else steady
        shapes = schedule_shapes(trainer, length)
    powers: ByGroup = []
    if may_rebuild:
        with started(probes[1]):
            powers = _powers(rates, _rates(trainer), probes[1] / probes[0])
    built, is_new = None, not any(map(any, powers))
    if attribute is not None and (value or may_rebuild) and (is_new or had_optimizers):
        built, asked = _ask(session, build, attribute, value or probes[0], members, is_named=is_named)
        powers = asked if is_new else powers
        looks_like_a_rate = any(value in row for row in rates) or _NAME_OF_A_RATE.search(attribute.name)
        if is_named and not any(map(any, powers)) and not looks_like_a_rate:
            raise _not_a_rate(attribute, "no rate follows it")
    moved = tuple(number for number, row in enumerate(powers) if any(row))
    follows, reference = bool(moved) and set(moved) <= set(numbers), None
    # In mid-run, all groups keep their ratios unless the user has named the attribute.
    fixed = _fixed_groups(powers, numbers) if follows and not may_rebuild and not is_named else []
    follows = follows and not fixed
    reconfigures = follows and may_rebuild
    if follows:
        numbers = moved
        if built is not None and (built.is_by_schedule or not may_rebuild):
            group, power = next((index, each) for index, each in enumerate(powers[moved[0]]) if each)
            reference = built.value * built.drift(moved[0], group, rates[moved[0]][group]) ** (1 / power)
    else:
        built = None
        if chosen is None and is_named and value:  # `lr_d` says which optimizer is meant
            numbers = tuple(number for number in numbers if value in rates[number]) or numbers
        if chosen is not None and len(rates) > 1 and not fixed and (moved or not is_named):
            attribute = None  # it is not this optimizer's alone
        powers = [[float(number in numbers)] * len(row) for number, row in enumerate(rates)]
    live = reference_among([rate for number in numbers for rate in rates[number]], value)
    current = (reference or value or live) if follows else live
    return Wiring(
        attribute=attribute,
        optimizers=numbers,
        reconfigures=reconfigures,
        powers=powers,
        peaks=[peak for peak, _ in shapes],
        is_ready_made=is_ready_made,
        decays=any(shapes[number][1] for number in numbers),
        pace=pace,
        current=current,
        built=built,
        reference=reference,
        fixed=fixed,
    )


def _ask(
    session: Session, build: Build, attribute: Attribute, value: float, live: list[list[set[int]]], *, is_named: bool
) -> tuple[Built | None, ByGroup]:
    """What the user's code gives at `value`, if it has the live groups, and the power by which each follows."""
    trainer, pair = session.trainer, list[Built]()
    for by_schedule in (False, True):
        pair.clear()
        try:
            for each in (value, value / 2):
                with build(each):
                    members, has_schedule = _members(trainer), bool(trainer.lr_scheduler_configs)
                    pair.append(read_built(trainer, each, by_schedule=by_schedule))
            powers = _powers(pair[0].tops, pair[1].tops, 0.5)
        except Exception:  # it cannot be called again in mid-run, so only the live groups are known
            return None, []
        if any(map(any, powers)) or not has_schedule:
            break
    others = [path for path, each in pair[0].settings.items() if pair[1].settings.get(path, each) != each]
    if is_named and others and not any(map(any, powers)):
        raise _not_a_rate(attribute, f"it sets {others[0]}, and no rate")
    if len(members) != len(live):
        return None, []
    # Groups that were added since, as by finetuning, go with the first that follows.
    usual = [next(filter(None, row), 0.0) for row in powers]
    pairs = (zip(new, old, strict=False) for new, old in zip(members, live, strict=True) if len(new) <= len(old))
    if sum(all(a & b or not b for a, b in each) for each in pairs) < len(live):
        return None, [[float(bool(power))] * len(groups) for power, groups in zip(usual, live, strict=True)]
    return pair[0], [
        row + [power] * (len(groups) - len(row)) for row, power, groups in zip(powers, usual, live, strict=True)
    ]


def _fixed_groups(powers: ByGroup, numbers: Sequence[int]) -> list[str]:
    return [f"group {n} of optimizer {each}" for each in numbers for n, power in enumerate(powers[each]) if not power]


def _not_a_rate(attribute: Attribute, why: str) -> UsageError:
    return UsageError(
        f"attr_name={attribute.name!r} is not a learning rate: in `configure_optimizers`, {why}. Name the attribute "
        "that the optimizer gets as `lr=`."
    )


def _members(trainer: Trainer) -> list[list[set[int]]]:
    return [[set(map(id, group["params"])) for group in optimizer.param_groups] for optimizer in trainer.optimizers]


def _rates(trainer: Trainer) -> ByGroup:
    return [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]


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
