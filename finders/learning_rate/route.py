"""Find out, without a step, how a rate reaches the optimizers. There are three routes:

- rebuild: the run has not begun, and `configure_optimizers` reads the attribute. So it is set, and that is called.
- follow: the optimizers have a state. Their groups are moved as `configure_optimizers` would move new ones.
- scale: no attribute leads to the rates. All groups are multiplied by one factor.
"""

import functools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import attrs
import torch
from torch.optim import LBFGS, Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR

from finders.trial.session import Session
from finders.trial.trial import Trial
from snapshot import UsageError
from snapshot.interface import Trainer
from snapshot.live.attribute import Attribute
from snapshot.live.optimizers import LOOK_AHEAD, Built, ByGroup, Rate, end_of_run, read_built, run_schedules
from snapshot.live.rates import factors_of, nominal_rates, reference_among, schedulers_of
from snapshot.live.run_state import RunLength, length_of_run

if TYPE_CHECKING:
    from finders.learning_rate.find import RateOptions

# A trial with the attribute at a value, if one is given. It is started if asked, or else only has its optimizers.
Prepared = Callable[[float | None, bool], AbstractContextManager[Trial]]
Members = list[list[set[int]]]  # the ids of the parameters, by optimizer and group
_NAME_OF_A_RATE = re.compile("lr|rate|step_?size", re.IGNORECASE)


@attrs.frozen(kw_only=True)
class Route:
    name: Literal["rebuild", "follow", "scale"]
    attribute: Attribute | None  # the one that the answer is a value for
    optimizers: tuple[int, ...]
    powers: ByGroup  # 1 if the rate follows the one being tuned, 0 if it is fixed
    current: float  # the rate that the run would have without a search
    built: Built | None = None  # at the attribute's present value, where optimizers that exist are to be changed
    reference: float | None = None  # the value of the attribute that their rates stand for
    fixed: Sequence[str] = ()  # groups that are scaled with the others, though the user's code would not move them

    @property
    def rebuilds(self) -> bool:
        return self.name == "rebuild"

    @property
    def key(self) -> Rate:
        follows = self.rebuilds or (self.name == "follow" and self.built is not None)
        return Rate(self.attribute.name if self.attribute else None, self.optimizers, follows)


class RouteFinder:
    """Looks at the run's optimizers and schedules. `find` then builds more, at other values of the attribute."""

    def __init__(
        self,
        session: Session,
        prepared: Prepared,
        attribute: Attribute | None,
        options: "RateOptions",
        probes: tuple[float, float],
    ) -> None:
        """Start one trial, and read its optimizers and schedules. `probes` are two rates to build them at."""
        trainer = session.trainer
        self._trainer, self._prepared = trainer, prepared
        self._attribute, self._probes, self._chosen = attribute, probes, options.optimizer
        self._is_named = bool(options.attr_name)
        self._value = attribute.read() if attribute else None
        self._had_optimizers = bool(trainer.optimizers)
        is_at_start = session.request.moment.is_ahead("on_fit_start") and not session.is_resumed
        self._may_rebuild = attribute is not None and is_at_start
        if self._may_rebuild:
            session.set_up_if_it_matters(functools.partial(self._rates_at, probes[1]))
        with prepared(probes[0] if self._may_rebuild else None, True) as trial:
            if not trial.loaders("train") or trainer.num_training_batches == 0:
                raise UsageError("The training loader is empty, so there is nothing to search on. Give it batches.")
            self._rates = _rates(trainer)
            self._members = _members(trainer)
            self._numbers = _check_optimizers(self._rates, self._chosen)
            session.lengths.read_from(trial)
            length = length_of_run(trainer, session.lengths.into_epoch)
            # The optimizers were there before the search, and so will be after it.
            self.is_ready_made = all(map(session.before.holds, trainer.optimizers))
            self.step_growth: Callable[[int], float] = steady
            if is_at_start or not trainer.global_step:
                self.step_growth = step_growth_of(trainer.optimizers[self._numbers[0]], probes[0], length.steps)
            self.schedules = schedule_shapes(trainer, length)
            self.is_lbfgs = [isinstance(each, LBFGS) for each in trainer.optimizers]
            self._schedulers = [list(map(type, schedulers_of(trainer, each))) for each in trainer.optimizers]

    def find(self) -> Route:
        built, powers = self._what_follows()
        moved = tuple(number for number, row in enumerate(powers) if any(row))
        if not moved or not set(moved) <= set(self._numbers):
            return self._scale(moved, fixed=[])
        if self._may_rebuild:
            return self._through_attribute("rebuild", moved, powers, built)
        # In mid-run, all groups keep their ratios unless the user has named the attribute.
        fixed = _fixed_groups(powers, self._numbers)
        if fixed and not self._is_named:
            return self._scale(moved, fixed)
        return self._through_attribute("follow", moved, powers, built)

    def check_schedules_can_follow(self, route: Route) -> None:
        if route.built is None or not route.built.is_by_schedule or route.rebuilds:
            return
        for cls in (cls for number in route.optimizers for cls in self._schedulers[number]):
            if not issubclass(cls, LambdaLR):
                raise UsageError(
                    f"The rate reaches the optimizer through {cls.__name__}, which cannot be changed in mid-run. "
                    "Give the optimizer the rate as `lr=`, or tune before the fit."
                )

    def _rates_at(self, value: float) -> ByGroup:
        with self._prepared(value, True):
            return _rates(self._trainer)

    def _through_attribute(
        self, name: Literal["rebuild", "follow"], moved: tuple[int, ...], powers: ByGroup, built: Built | None
    ) -> Route:
        reference = None
        if built is not None and (built.is_by_schedule or name == "follow"):
            number = moved[0]
            group = next(index for index, power in enumerate(powers[number]) if power)
            drift = built.drift(number, group, self._rates[number][group])
            reference = built.value * drift ** (1 / powers[number][group])
        return Route(
            name=name,
            attribute=self._attribute,
            optimizers=moved,
            powers=powers,
            current=reference or self._value or self._live_rate(moved),
            built=built,
            reference=reference,
        )

    def _scale(self, moved: tuple[int, ...], fixed: list[str]) -> Route:
        numbers, attribute = self._numbers, self._attribute
        if self._chosen is None and self._is_named and self._value:  # `lr_d` says which optimizer is meant
            numbers = tuple(number for number in numbers if self._value in self._rates[number]) or numbers
        is_one_of_several = self._chosen is not None and len(self._rates) > 1
        if is_one_of_several and not fixed and (moved or not self._is_named):
            attribute = None  # it is not this optimizer's alone
        return Route(
            name="scale",
            attribute=attribute,
            optimizers=numbers,
            powers=[[float(number in numbers)] * len(row) for number, row in enumerate(self._rates)],
            current=self._live_rate(numbers),
            fixed=fixed,
        )

    def _live_rate(self, numbers: Sequence[int]) -> float:
        return reference_among([rate for number in numbers for rate in self._rates[number]], self._value)

    def _what_follows(self) -> tuple[Built | None, ByGroup]:
        """Return what the user's code builds, if needed, and the power by which each group follows the attribute."""
        attribute, (low, high) = self._attribute, self._probes
        powers: ByGroup = []
        if self._may_rebuild:
            powers = _powers(self._rates, self._rates_at(high), high / low)
        if attribute is None or not (self._value or self._may_rebuild):
            return None, powers
        if _any(powers) and not self._had_optimizers:
            return None, powers
        built, asked = self._ask(attribute, self._value or low)
        if not _any(powers):
            powers = asked
        is_in_use = any(self._value in row for row in self._rates)
        if self._is_named and not (_any(powers) or is_in_use or _NAME_OF_A_RATE.search(attribute.name)):
            raise _not_a_rate(attribute, "no rate follows it")
        return built, powers

    def _ask(self, attribute: Attribute, value: float) -> tuple[Built | None, ByGroup]:
        """Call `configure_optimizers` at a value and at its half. If no rate follows, the schedule may supply it."""
        trainer = self._trainer
        for by_schedule in (False, True):
            try:
                with self._prepared(value, False):
                    whole = read_built(trainer, value, by_schedule=by_schedule)
                with self._prepared(value / 2, False):
                    members = _members(trainer)
                    has_schedule = bool(trainer.lr_scheduler_configs)
                    half = read_built(trainer, value / 2, by_schedule=by_schedule)
                powers = _powers(whole.tops, half.tops, 0.5)
            except Exception:  # it cannot be called again in mid-run, so only the live groups are known
                return None, []
            if _any(powers) or not has_schedule:
                break
        others = [path for path, each in whole.settings.items() if half.settings.get(path, each) != each]
        if self._is_named and others and not _any(powers):
            raise _not_a_rate(attribute, f"it sets {others[0]}, and no rate")
        return self._for_live_groups(whole, powers, members)

    def _for_live_groups(self, built: Built, powers: ByGroup, members: Members) -> tuple[Built | None, ByGroup]:
        """Fit `powers` to the live groups. One added since, as by finetuning, goes with the first that follows."""
        if len(members) != len(self._members):
            return None, []
        are_alike = all(map(_are_alike, members, self._members))
        rows = []
        for row, groups in zip(powers, self._members, strict=True):
            usual = next(filter(None, row), 0.0)
            if are_alike:
                rows.append(row + [usual] * (len(groups) - len(row)))
            else:
                rows.append([float(bool(usual))] * len(groups))
        return built if are_alike else None, rows


def _are_alike(new: list[set[int]], live: list[set[int]]) -> bool:
    """Whether an optimizer's first live groups are those that the user's code builds now."""
    return len(new) <= len(live) and all(own & old or not old for own, old in zip(new, live, strict=False))


def _any(powers: ByGroup) -> bool:
    return any(map(any, powers))


def _fixed_groups(powers: ByGroup, numbers: Sequence[int]) -> list[str]:
    return [f"group {n} of optimizer {each}" for each in numbers for n, power in enumerate(powers[each]) if not power]


def _not_a_rate(attribute: Attribute, why: str) -> UsageError:
    return UsageError(
        f"attr_name={attribute.name!r} is not a learning rate: in `configure_optimizers`, {why}. Name the attribute "
        "that the optimizer gets as `lr=`."
    )


def _members(trainer: Trainer) -> Members:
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


class Shape(NamedTuple):
    peak: float  # as a multiple of the nominal rate
    decays: bool  # it ends below half of that


def schedule_shapes(trainer: Trainer, length: RunLength) -> list[Shape]:
    """Return the shape of each optimizer's schedule: its peak, and whether it decays."""
    nominal = [nominal_rates(trainer, optimizer) for optimizer in trainer.optimizers]
    unknown = [number for number, each in enumerate(trainer.optimizers) if not _is_known(trainer, each)]
    courses = run_schedules(trainer) if unknown else []
    shapes = [_known_shape(trainer, optimizer, length) for optimizer in trainer.optimizers]
    for number in unknown:
        if not nominal[number] or not nominal[number][0] > 0:
            continue
        course = courses[number][0]
        peak = max(course, default=0.0) / nominal[number][0]
        # One that is still rising, or is past its peak already, says nothing of a lower one.
        if peak > 1.05 or (0 < peak < 0.95 and course[-1] < max(course) and not trainer.global_step):
            shapes[number] = shapes[number]._replace(peak=peak)
    return shapes


def _is_known(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Whether an optimizer has at most one scheduler, and that is torch's. Several may multiply their rates."""
    own = [
        each.scheduler
        for each in trainer.lr_scheduler_configs
        if getattr(each.scheduler, "optimizer", None) is optimizer
    ]
    return len(own) < 2 and all(type(each).__module__ == lr_scheduler.__name__ for each in own)


def _known_shape(trainer: Trainer, optimizer: Optimizer, length: RunLength) -> Shape:
    """Read the shape off torch's schedulers. Only a `LambdaLR` can peak elsewhere than at the nominal rate."""
    peak, decays = 1.0, False
    intervals = {id(config.scheduler): config.interval for config in trainer.lr_scheduler_configs}
    usual = "epoch" if set(intervals.values()) == {"epoch"} else "step"
    for scheduler in schedulers_of(trainer, optimizer):
        interval = intervals.get(id(scheduler), usual)
        end = end_of_run(trainer, interval, length)
        if isinstance(scheduler, lr_scheduler.LambdaLR):
            factors = factors_of(scheduler, range(min(end, LOOK_AHEAD))) or [1.0]
            highest = max(factors)
            if id(scheduler) in intervals and factors[-1] < highest:
                peak = highest
            decays |= (factors_of(scheduler, [end - 1]) or factors)[-1] < highest / 2
        elif hasattr(scheduler, "_get_closed_form_lr"):
            scheduler.last_epoch = end
            decays |= float(scheduler._get_closed_form_lr()[0]) < float(scheduler.base_lrs[0]) / 2
        else:
            cycles = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, lr_scheduler.CosineAnnealingWarmRestarts)
            decays |= isinstance(scheduler, cycles)
    return Shape(peak, decays)


_MOST_STEPS = 2000  # the usual momenta and warm-ups have settled by then
_SIGNAL = 0.05  # of the noise in a gradient: in training, too, most of it is noise
_MOST_CHANGE = 8.0  # an optimizer that chooses its own step size would give any figure
_OWN = ("params", "param_names")
_DEVICE_OPTIONS = ("fused", "capturable", "foreach")


def steady(steps: int) -> float:
    return 1.0


def step_growth_of(optimizer: torch.optim.Optimizer, rate: float, planned_steps: int) -> Callable[[int], float]:
    """Return a function of `steps`: the optimizer's mean move over the run, divided by that of its first `steps`."""
    cls, group = type(optimizer), optimizer.param_groups[0]
    device = group["params"][0].device if group["params"] else None
    options = {name: value for name, value in group.items() if name not in _OWN}
    options |= {name: False for name in _DEVICE_OPTIONS if name in options}

    @functools.cache  # only a search that reaches a verdict asks
    def travel() -> list[float]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _travel(cls, options | {"lr": rate}, device, min(planned_steps, _MOST_STEPS))
        except Exception:  # one that wraps another, or needs a closure or sparse gradients, is taken to be steady
            return [0.0]

    def growth(steps: int) -> float:
        is_known = 0 < travel()[-1] < float("inf")
        return _ratio(travel(), steps) if is_known else 1.0

    return growth


def _travel(cls: Any, options: dict[str, Any], device: torch.device | None, steps: int) -> list[float]:
    weight = torch.nn.Parameter(torch.zeros(16, 16, dtype=torch.float32, device=device))
    twin = cls([options | {"params": [weight]}], lr=options["lr"])
    noise = torch.randn(steps, 8, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    step, moves = type(twin).step, []
    step = step.__wrapped__ if hasattr(step, "hooked") else step  # past torch's global hooks
    for gradient in (torch.cat([noise, -noise], 1) - _SIGNAL).to(weight.device):  # mirrored, so the noise cancels
        weight.grad = gradient
        step(twin)
        moves.append(weight.detach().mean())
        weight.data.zero_()
    return torch.stack(moves).cumsum(0).tolist()


def _ratio(travel: list[float], steps: int) -> float:
    steps = min(steps, len(travel))
    early = travel[steps - 1] / steps
    return min(max(travel[-1] / len(travel) / early, 1 / _MOST_CHANGE), _MOST_CHANGE) if early > 0 else 1.0
