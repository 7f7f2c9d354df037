"""Find out, without a step, how a rate reaches the optimizers, and what their schedules make of it."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import LBFGS, Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR

from finders.learning_rate.trials import USUAL_RATE
from finders.results import SearchError, details_of, no_batches
from finders.trial.loaders import is_stream
from finders.trial.session import Session
from finders.trial.trial import Trial
from snapshot import UsageError
from snapshot.interface import Trainer, listing, warn
from snapshot.live.apply import Values
from snapshot.live.attribute import missing_rate
from snapshot.live.optimizers import LOOK_AHEAD, Built, ByGroup, Rate, end_of_run, members_of, read_built, run_schedules
from snapshot.live.rates import factors_of, is_torchs, nominal_rates, reference_among, schedulers_of
from snapshot.live.run_state import RunLength, length_of_run, make_optimizers, tell
from snapshot.recovery.out_of_memory import first_line_of

if TYPE_CHECKING:
    from finders.learning_rate.find import RateOptions

_NAME_OF_A_RATE = re.compile("lr|rate|step_?size", re.IGNORECASE)
UNRESPONSIVE = (
    "The loss responds to no learning rate: {cause}. The parameters may be frozen (`requires_grad=False`), or the "
    "loss detached from them. Check `configure_optimizers` and `training_step`."
)
_MOST_STEPS = 2000  # the usual momenta and warm-ups have settled by then
_SIGNAL = 0.05  # of the noise in a gradient: in training, too, most of it is noise
_MOST_CHANGE = 8.0  # an optimizer that chooses its own step size would give any figure


class Shape(NamedTuple):
    peak: float  # as a multiple of the nominal rate
    decays: bool  # it ends below half of that


class Route:
    """The way by which a rate reaches the optimizers. There are three:

    - The run has not begun, and `configure_optimizers` reads the attribute. So it is set, and that is called.
    - The optimizers have a state. Their groups are moved as `configure_optimizers` would move new ones.
    - No attribute leads to the rates. All groups are multiplied by one factor.

    Attributes:
        rebuilds: Whether it is the first of these.
        attribute: The one that the answer is a value for.
        optimizers: The numbers of those that are tuned.
        powers: 1 for a group whose rate follows the one being tuned, 0 for one that is fixed.
        current: The rate that the run would have without a search.
        has_rate: False if that is only a stand-in, as the attribute holds none.
        neutral: An ordinary rate, for when the user's code needs some.
        built: What is built at the attribute's present value, where optimizers that exist are to be changed.
        reference: The value of the attribute that their rates stand for.
        why_in_vain: Why no rate would change the run, if none would, to follow "as".
        makes_its_data: Whether the model does, as a policy does in a rollout.
    """

    def __init__(self, session: Session, options: "RateOptions", name: str | None, others: Values) -> None:
        """`name` is that of the attribute, if any. All trials have the `others`, such as a batch size that fits."""
        session.rewind()
        self._session, self._trainer, self._options, self._others = session, session.trainer, options, others
        self.attribute = attribute = session.attribute(name) if name else None
        self._name, self._value = name, attribute.read() if attribute else None
        self.has_rate = attribute is None or bool(self._value) or session.has_trained
        self.neutral = options.min_lr or min(USUAL_RATE, (options.max_lr or 1.0) / 10)
        self._higher = options.within(10 * self.neutral)
        self._had_optimizers = bool(self._trainer.optimizers)
        self._may_rebuild = attribute is not None and not session.has_trained
        self.rebuilds, self._follows, self._fixed = False, False, list[str]()
        self.built: Built | None = None
        self.reference: float | None = None
        self._read_the_run()
        self._choose()
        self.why_in_vain = self._why_in_vain()

    @property
    def key(self) -> Rate:
        return Rate(self.attribute.name if self.attribute else None, self.optimizers, self._follows)

    def settings(self, rate: float) -> Values:
        """What gives the run this rate."""
        is_own = self.has_rate and rate == self.current
        return dict(self._others) if is_own else {**self._others, self.key: rate}

    @property
    def own_settings(self) -> Values:
        """Those of the user's run. Another rate stands in for one that is missing, or out of bounds."""
        return self.settings(self._options.within(self.current))

    def written(self, value: float | None) -> Values:
        """The settings of a probe whose attribute has this value, if one is given."""
        return {**self._others, self._name: value} if self._name and value else self._others

    def check_can_apply(self) -> None:
        """Raise, before any step, if the answer could not be applied. Warn if it would move fixed groups too."""
        session, name = self._session, self._name
        has_optimizers = self._is_ready_made or not session.request.position.is_ahead("configure_optimizers")
        if not (self.rebuilds or has_optimizers or (session.is_resumed and self._follows)):
            if name is None:
                raise missing_rate(session.model)
            raise UsageError(
                f"`configure_optimizers` does not take the rate to tune from `{name}` alone, so setting that would not "
                "apply the answer. Read it there, and not in `__init__`; name the attribute that is read with "
                "`attr_name=`; or use a bare `tune()` or the LearningRateFinder callback, which change the optimizer."
            )
        if self.built is not None and self.built.is_by_schedule and not self.rebuilds:
            for cls in (cls for number in self.optimizers for cls in self._schedulers[number]):
                if not issubclass(cls, LambdaLR):
                    raise UsageError(
                        f"The rate reaches the optimizer through {cls.__name__}, which cannot be changed in mid-run. "
                        "Give the optimizer the rate as `lr=`, or tune before the fit."
                    )
        if self._fixed and self.attribute and self._trainer.is_global_zero:
            warn(
                f"`configure_optimizers` does not take the rate of {listing(self._fixed)} from `{name}`, but in "
                f"mid-run it is scaled with the others. To leave it as it is, give the search attr_name={name!r}."
            )

    def check_has_effect(self) -> None:
        if self.why_in_vain:  # after a SearchError, a callback lets a run that has trained go on
            error = SearchError if self._session.has_trained else UsageError
            raise error(f"No learning rate would change this run, as {self.why_in_vain}.")

    def _why_in_vain(self) -> str:
        """A scheduler that is not torch's may rise to the same peak whatever the optimizer was given."""
        unknown = [cls for number in self.optimizers for cls in self._schedulers[number] if not is_torchs(cls)]
        own = self._courses_at(self.current) if unknown else []
        if all(len(set(course)) < 2 for course in own):  # it cannot run alone, or has come to its floor
            return ""
        for factor in (0.01, 100):
            other = self._courses_at(factor * (self.current or self.neutral))
            peaks = ((max(first), max(second)) for first, second in zip(own, other, strict=False))
            if not other or any(max(pair) > 2 * min(pair) for pair in peaks):
                return ""
        remedy = "tune before the fit" if self._session.has_trained and self._follows else "take them from `self.lr`"
        return f"{unknown[0].__name__} sets rates of its own. To have them tuned, {remedy}"

    def _courses_at(self, rate: float) -> list[list[float]]:
        """Each group's rates from the schedule's next step on. Empty if the user's code refuses this rate."""
        session, found = self._session, []
        with session.tolerating(lambda error: True), session.trial(self.settings(rate), session.replayed, 1.0) as trial:
            start_to_train(trial, new_optimizers=False)
            courses = run_schedules(self._trainer, tells=False)
            found = [course[1:] or [0.0] for number in self.optimizers for course in courses[number]]
        return found

    def allow_for_hooks(self) -> None:
        """The model may raise the rate as an epoch ends. Then what it was built with is only the start of a warm-up."""
        highest = max(details_of(self._session.first_look(self.own_settings)).rates, default=0.0)
        with self._built_at(self.current):
            nominal = _rates(self._trainer)[0][0]
        if nominal > 0 and highest / nominal > 1.05 * self.schedules[0].peak:
            self.schedules[0] = self.schedules[0]._replace(peak=highest / nominal)

    @contextmanager
    def _built_at(self, value: float) -> Iterator[None]:
        with self._session.probe(self.written(value), self._session.replayed):
            make_optimizers(self._trainer)
            yield

    def _rates_at(self, value: float) -> ByGroup:
        """The rates that a run starts with, after its start hooks too."""
        with self._session.probe(self.written(value), self._session.replayed) as trial:
            start_to_train(trial, new_optimizers=True)
            return _rates(self._trainer)

    def _read_the_run(self) -> None:
        """Start one trial, and read its optimizers and schedules."""
        session, trainer, chosen = self._session, self._trainer, self._options.optimizer
        if self._may_rebuild:
            other = self.neutral if self._higher == self._value else self._higher
            session.set_up_if_it_matters(lambda: self._rates_at(other))
        with session.probe(self.written(self.neutral if self._may_rebuild else None), session.replayed) as trial:
            start_to_train(trial, new_optimizers=self._may_rebuild)
            if not trial.loaders("train") or trainer.num_training_batches == 0:
                raise no_batches()
            self._rates, self._members = _rates(trainer), members_of(trainer)
            self.optimizers = _check_optimizers(self._rates, chosen)
            session.lengths.read_from(trial)
            length = length_of_run(trainer, session.lengths.into_epoch)
            # The optimizers were there before the search, and so will be after it.
            self._is_ready_made = all(map(session.before.holds, trainer.optimizers))
            self.step_growth: Callable[[int], float] = lambda steps: 1.0
            if not (session.has_trained and trainer.global_step):
                first = trainer.optimizers[self.optimizers[0]]
                self.step_growth = step_growth_of(first, self.neutral, length.steps, functools.partial(tell, trainer))
            self.schedules = _schedule_shapes(trainer, length)
            self.is_lbfgs = [isinstance(each, LBFGS) for each in trainer.optimizers]
            self._schedulers = [list(map(type, schedulers_of(trainer, each))) for each in trainer.optimizers]
            makes_its_data = _is_fed_by_its_model(trial)
        self.makes_its_data = any(session.ranks.gather(makes_its_data))

    def _choose(self) -> None:
        built, powers = self._what_follows()
        moved = tuple(number for number, row in enumerate(powers) if any(row))
        if not moved or not set(moved) <= set(self.optimizers):
            return self._scale_all(moved)
        if not (self._may_rebuild or self._options.attr_name):  # in mid-run, all groups then keep their ratios
            self._fixed = _fixed_groups(powers, self.optimizers)
        if self._fixed:
            return self._scale_all(moved)
        self.rebuilds, self._follows = self._may_rebuild, self._may_rebuild or built is not None
        self.optimizers, self.powers, self.built = moved, powers, built
        if built is not None and (built.is_by_schedule or not self.rebuilds):
            number = moved[0]
            group = next(index for index, power in enumerate(powers[number]) if power)
            drift = built.drift(number, group, self._rates[number][group])
            self.reference = built.value * drift ** (1 / powers[number][group])
        self.current: float = self.reference or self._value or self._live_rate()

    def _scale_all(self, moved: tuple[int, ...]) -> None:
        chosen, is_named = self._options.optimizer, bool(self._options.attr_name)
        if chosen is None and is_named and self._value:  # `lr_d` says which optimizer is meant
            having_it = tuple(number for number in self.optimizers if self._value in self._rates[number])
            self.optimizers = having_it or self.optimizers
        is_one_of_several = chosen is not None and len(self._rates) > 1
        if is_one_of_several and not self._fixed and (moved or not is_named):
            self.attribute = None  # it is not this optimizer's alone
        self.powers = [[float(number in self.optimizers)] * len(row) for number, row in enumerate(self._rates)]
        self.current = self._live_rate()

    def _live_rate(self) -> float:
        return reference_among([rate for number in self.optimizers for rate in self._rates[number]], self._value)

    def _what_follows(self) -> tuple[Built | None, ByGroup]:
        """Return what the user's code builds, if needed, and the power by which each group follows the attribute."""
        powers: ByGroup = []
        if self._may_rebuild:
            powers = _powers(self._rates, self._rates_at(self._higher), self._higher / self.neutral)
        if not (self._value or self._may_rebuild) or (_any(powers) and not self._had_optimizers):
            return None, powers
        built, asked = self._halve(self._value or self.neutral)
        powers = powers if _any(powers) else asked
        is_in_use = any(self._value in row for row in self._rates)
        named = self._options.attr_name
        if named and not (_any(powers) or is_in_use or _NAME_OF_A_RATE.search(named)):
            raise _not_a_rate(named, "no rate follows it")
        return built, powers

    def _halve(self, value: float) -> tuple[Built | None, ByGroup]:
        """Call `configure_optimizers` at a value and at its half. If no rate follows, the schedule may supply it."""
        trainer = self._trainer
        for by_schedule in (False, True):
            try:
                with self._built_at(value):
                    whole = read_built(trainer, value, by_schedule=by_schedule)
                with self._built_at(value / 2):
                    has_schedule = bool(trainer.lr_scheduler_configs)
                    half = read_built(trainer, value / 2, by_schedule=by_schedule)
                powers = _powers(whole.tops, half.tops, 0.5)
            except Exception as error:
                failure = f"`configure_optimizers` failed when it was called again ({first_line_of(error)})"
                tell(trainer, f"{failure}, so the search goes by the groups that the run has.")
                return None, []
            if _any(powers) or not has_schedule:
                break
        others = [path for path, each in whole.settings.items() if half.settings.get(path, each) != each]
        if self._options.attr_name and others and not _any(powers):
            raise _not_a_rate(self._options.attr_name, f"it sets {others[0]}, and no rate")
        return self._for_live_groups(whole, powers)

    def _for_live_groups(self, built: Built, powers: ByGroup) -> tuple[Built | None, ByGroup]:
        """Fit `powers` to the live groups, among which may be some that were added since, as by finetuning."""
        if len(built.members) != len(self._members):
            return None, []
        are_alike = all(map(_are_alike, built.members, self._members))
        rows = []
        for number, (row, groups) in enumerate(zip(powers, self._members, strict=True)):
            if are_alike:
                first = next((index for index, power in enumerate(row) if power), 0)
                rows.append([row[index] for index in built.origins(number, groups, first)])
            else:
                rows.append([float(any(row))] * len(groups))
        return built if are_alike else None, rows


def start_to_train(trial: Trial, *, new_optimizers: bool) -> None:
    try:
        trial.start_fit(new_optimizers=new_optimizers)
    except ValueError as error:
        if "empty parameter list" in str(error):
            raise SearchError(UNRESPONSIVE.format(cause="the optimizer got no parameters")) from error
        raise


def _is_fed_by_its_model(trial: Trial) -> bool:
    """Whether a stream runs a layer that is being trained, to make its first batch."""
    called: set[torch.nn.Module] = set()
    for stream in (each for each in trial.loaders("train") if is_stream(each) and not each.num_workers):
        with register_module_forward_pre_hook(lambda module, _: called.add(module)):
            next(iter(stream), None)
    used = {each for module in called for each in module.parameters() if each.requires_grad}
    return any(not used.isdisjoint(group["params"]) for each in trial.trainer.optimizers for group in each.param_groups)


def _are_alike(new: list[set[int]], live: list[set[int]]) -> bool:
    """Whether an optimizer's first live groups are those that the user's code builds now."""
    return len(new) <= len(live) and all(own & old or not old for own, old in zip(new, live, strict=False))


def _any(powers: ByGroup) -> bool:
    return any(map(any, powers))


def _fixed_groups(powers: ByGroup, numbers: Sequence[int]) -> list[str]:
    return [f"group {n} of optimizer {each}" for each in numbers for n, power in enumerate(powers[each]) if not power]


def _not_a_rate(name: str, why: str) -> UsageError:
    return UsageError(
        f"attr_name={name!r} is not a learning rate: in `configure_optimizers`, {why}. Name the attribute that the "
        "optimizer gets as `lr=`."
    )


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


def _schedule_shapes(trainer: Trainer, length: RunLength) -> list[Shape]:
    """The shape of each optimizer's schedule. This moves the schedulers, so it is for a trial."""
    nominal = _rates(trainer)
    unknown = [number for number, each in enumerate(trainer.optimizers) if not _is_known(trainer, each)]
    courses = run_schedules(trainer) if unknown else []
    shapes = [_known_shape(trainer, optimizer, length) for optimizer in trainer.optimizers]
    for number in (each for each in unknown if nominal[each] and nominal[each][0] > 0):
        course = courses[number][0]
        peak = max(course, default=0.0) / nominal[number][0]
        # One that is still rising, or is past its peak already, says nothing of a lower one.
        if peak > 1.05 or (0 < peak < 0.95 and course[-1] < max(course) and not trainer.global_step):
            shapes[number] = shapes[number]._replace(peak=peak)
    return shapes


def _is_known(trainer: Trainer, optimizer: Optimizer) -> bool:
    """Whether an optimizer has at most one scheduler, and that is torch's. Several may multiply their rates."""
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    own = [each for each in schedulers if getattr(each, "optimizer", None) is optimizer]
    return len(own) < 2 and all(is_torchs(type(each)) for each in own)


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


def step_growth_of(
    optimizer: Optimizer, rate: float, planned_steps: int, report: Callable[[str], None] = print
) -> Callable[[int], float]:
    """Return a function of `steps`: the optimizer's mean move over the run, divided by that of its first `steps`.

    RAdam warms itself up, Adagrad slows down, and a long momentum takes hundreds of steps to build. A trial sees only
    the start of that. So a new optimizer of the same kind is fed noisy gradients for a few numbers.
    """
    cls, group = type(optimizer), optimizer.param_groups[0]
    device = group["params"][0].device if group["params"] else None
    options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    options |= {name: False for name in ("fused", "capturable", "foreach") if name in options}

    @functools.cache  # only a search that reaches a verdict asks
    def travel() -> list[float]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _travel(cls, options | {"lr": rate}, device, min(planned_steps, _MOST_STEPS))
        except Exception:  # it wraps another, or needs a closure or sparse gradients
            report(f"The rate will not allow for any warm-up inside {cls.__name__}, as that cannot be simulated.")
            return [0.0]

    def growth(steps: int) -> float:
        whole, steps = travel(), min(steps, len(travel()))
        early = whole[steps - 1] / steps
        if not (early > 0 and 0 < whole[-1] < math.inf):
            return 1.0
        return min(max(whole[-1] / len(whole) / early, 1 / _MOST_CHANGE), _MOST_CHANGE)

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
