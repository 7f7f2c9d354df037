"""Parameter groups that join an optimizer in mid-run. They take after those that `configure_optimizers` builds."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
from torch import Tensor
from torch.optim import Optimizer

from snapshot.interface import Trainer, listing, patched, undone, warn
from snapshot.live.rates import GROUP_RATES, moved, nominal_rates

Options = dict[str, Any]
_NO_OPTIONS = ("params", "param_names", "name", *GROUP_RATES)


@attrs.frozen(eq=False)
class BuiltGroup:
    """A group as `configure_optimizers` gives it for the parameters that train now."""

    optimizer: int
    options: Options = attrs.Factory(dict)
    name: object = None
    rate: float = 0.0
    has_its_own_rate: bool = False  # below that optimizer's highest


def options_of(group: Options) -> Options:
    """A group's settings other than its rates, such as the weight decay."""
    return {name: value for name, value in group.items() if name not in _NO_OPTIONS}


def held_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def add_group(optimizer: Optimizer, parameters: dict[str, Tensor], options: Options) -> None:
    is_named = "param_names" in optimizer.param_groups[0]  # torch wants names for all groups or for none
    optimizer.add_param_group(options | {"params": list(parameters.items() if is_named else parameters.values())})


def add_like_the_scripts(trainer: Trainer, parameters: dict[str, Tensor]) -> None:
    """Add a group for each one in which `configure_optimizers` would have some of these, by their names."""
    built, nobodys = _built_groups(trainer), BuiltGroup(0)
    by_group: dict[BuiltGroup, dict[str, Tensor]] = {}
    for name, parameter in parameters.items():
        by_group.setdefault(built.get(id(parameter), nobodys), {})[name] = parameter
    if nobodys in by_group and trainer.optimizers[1:]:
        warn(
            f"`configure_optimizers` gives {listing(list(by_group[nobodys]), 4)} to none of its optimizers, so the "
            "first one trains them now that they are unfrozen. To choose another, give them to it there."
        )
    for group, members in by_group.items():
        optimizer = trainer.optimizers[group.optimizer]
        options = group.options | _scheduled_for(group, trainer, built)
        if group.name is not None:  # LearningRateMonitor refuses two of one name
            options["name"] = f"{group.name}-{len(optimizer.param_groups) + 1}"
        add_group(optimizer, members, options)


def _scheduled_for(new: BuiltGroup, trainer: Trainer, built: dict[int, BuiltGroup]) -> Options:
    """A tenth of the highest group's rates. The script's own rate holds, moved as the run has moved that group."""
    optimizer = trainer.optimizers[new.optimizer]
    pairs = zip(optimizer.param_groups, nominal_rates(trainer, optimizer), strict=True)
    top, _ = max(pairs, key=lambda pair: (bool(pair[0]["params"]), pair[1]))
    origin = next((built[id(each)] for each in top["params"] if id(each) in built), None)
    move = (origin.rate, new.rate) if new.has_its_own_rate and origin and origin.rate else (10.0, 1.0)
    rates = {key: moved(top[key], *move) for key in GROUP_RATES if top.get(key) is not None}
    cycled = {key: top[key] for key in ("betas", "momentum") if key in top and "max_momentum" in top}
    return copy.deepcopy(rates | cycled)  # a rate may be a tensor


def follow_options(trainer: Trainer, edited: Collection[tuple[int, int, str]]) -> None:
    """Give these options, each by its optimizer and its group, the values that the script now has for them."""
    built = _built_groups(trainer) if edited else {}
    for number, index, name in edited:
        optimizer = trainer.optimizers[number]
        group = optimizer.param_groups[index]
        origins = {built.get(id(each)) for each in group["params"]}
        origin = origins.pop() if len(origins) == 1 else None  # Lightning's callbacks add one group for all
        options = optimizer.defaults if origin is None else origin.options
        group[name] = options.get(name, group[name])


def _built_groups(trainer: Trainer) -> dict[int, BuiltGroup]:
    """By the `id` of each parameter. The run keeps its optimizers."""
    found: dict[int, BuiltGroup] = {}
    with undone(trainer, trainer.lightning_module, trainer):
        trainer.strategy.setup_optimizers(trainer)
        for number, optimizer in enumerate(trainer.optimizers):
            rates = nominal_rates(trainer, optimizer)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                is_low = rate < max(rates) * (1 - 1e-6)
                built = BuiltGroup(number, options_of(group), group.get("name"), rate, is_low)
                found |= dict.fromkeys(map(id, group["params"]), built)
    return found


@contextmanager
def groups_added_once() -> Iterator[None]:
    """Pass over a group that its optimizer has already. A trial may run a hook that unfreezes for a second time."""
    add = Optimizer.add_param_group

    def add_if_new(optimizer: Optimizer, param_group: Options) -> None:
        try:
            add(optimizer, param_group)
        except ValueError:
            if not held_by(optimizer).issuperset(map(id, param_group["params"])):
                raise

    with patched(Optimizer, "add_param_group", add_if_new):
        yield
