"""The settings that a start of a script begins with, as plain values. Two starts differ in these by their edits.

Only what the script declares is read. Other attributes, such as a run's name or a random split, are state.
"""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import inspect
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs

from snapshot.interface import (
    LIGHTNING_RULES,
    Trainer,
    batch_size_of,
    hyperparameters_of,
    is_a,
    length_of,
    stored_callbacks,
)
from snapshot.live.attribute import Attribute
from snapshot.live.rates import SCHEDULER_RATES, USUAL_NAMES, nominal_rates, schedulers_of
from snapshot.live.run_state import loaders_of, settings_of

Values = dict[str, Any]
RATE_AND_SIZE = (*USUAL_NAMES, "batch_size")
_DEEPEST, _LONGEST = 8, 100  # of the containers whose items are compared


@attrs.define
class Declared:
    attributes: Values  # of the model and the datamodule, by the paths that `Attribute` takes
    trainer: Values
    callbacks: dict[str, Values]  # by key: its `name` in a snapshot, `state_key`, `arguments` and other `attributes`
    # What the fit has built, before a snapshot is written over it.
    rates: Values = attrs.Factory(dict)
    sizes: Values = attrs.Factory(dict)
    built: Values = attrs.Factory(dict)
    edited: Values = attrs.Factory(dict)  # rates and sizes whose edits replace the answers of a search

    @classmethod
    def of(cls, trainer: Trainer, untuned: Values) -> "Declared":
        """Read the settings as the fit sets up. `untuned` has the values that a search has replaced since."""
        settings = {name: plain(value) for name, value in settings_of(trainer).items()}
        names = {id(callback): name for name, callback in stored_callbacks(trainer).items()}
        callbacks = {key: _of_callback(each, names[id(each)]) for key, each in callbacks_by_key(trainer).items()}
        return cls(_attributes(trainer) | untuned, settings | {"precision": trainer.precision}, callbacks)

    def read_built(self, trainer: Trainer) -> None:
        for number, optimizer in enumerate(trainer.optimizers):
            name = f"optimizer {number}" if trainer.optimizers[1:] else "the optimizer"
            defaults = {key: each for key, each in getattr(optimizer, "defaults", {}).items() if key != "lr"}
            self.built[f"the class of {name}"] = type(optimizer).__name__
            self.built |= {f"{key} of {name}": plain(value) for key, value in defaults.items()}
            for index, rate in enumerate(nominal_rates(trainer, optimizer)):
                self.rates[f"{number} {index}"] = plain(rate)
            schedulers = list(schedulers_of(trainer, optimizer))
            self.built[f"the schedule of {name}"] = [type(each).__name__ for each in schedulers]
            for scheduler in schedulers:
                arguments = _arguments(scheduler, _plain_attributes(scheduler))
                for key in arguments.keys() - {"optimizer", "schedulers", "last_epoch", *SCHEDULER_RATES}:
                    self.built[f"{type(scheduler).__name__}.{key}"] = arguments[key]
        for stage, word in (("train", "training"), ("val", "validation")):
            if (loaders := loaders_of(trainer, stage)) is not None:
                lengths = [length_of(getattr(each, "dataset", each)) for each in loaders]
                workers = [getattr(each, "num_workers", 0) for each in loaders]
                self.built[f"the length of the {word} data"] = plain(lengths if lengths[1:] else lengths[0])
                self.built[f"the number of {word} workers"] = workers if workers[1:] else workers[0]
                self.sizes[stage] = batch_size_of(loaders)


def callbacks_by_key(trainer: Trainer) -> dict[str, Any]:
    """The callbacks by `state_key`, numbered where they share one. Those that only display are left out."""
    counts, found = collections.Counter[str](), {}
    for callback in stored_callbacks(trainer).values():
        if not is_a(callback, "ModelSummary"):
            key = str(callback.state_key).partition(", 'epochs': ")[0]  # a finder's are an argument like any other
            key += "}" * (key.count("{") - key.count("}"))
            counts[key] += 1
            found[key if counts[key] == 1 else f"{key} {counts[key]}"] = callback
    return found


def plain(value: Any, depth: int = _DEEPEST) -> Any:
    """A value as JSON takes it, the same in every process. An object that is no container goes by its class."""
    if isinstance(value, enum.Enum | os.PathLike | datetime.timedelta):
        return str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__name__
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", [math.inf])) <= _LONGEST:
        with suppress(RuntimeError):  # it has no values yet
            return plain(value.tolist(), depth)
    fields = _fields(value) if depth else None
    if fields is not None and len(fields) <= _LONGEST:
        return {key: plain(each, depth - 1) for key, each in fields.items()}
    if isinstance(value, Sequence | set | frozenset):
        if not depth or len(value) > _LONGEST:
            return f"{len(value)} items"
        items = [plain(each, depth - 1) for each in value]
        return items if isinstance(value, Sequence) else sorted(items, key=str)
    return f"a {type(value).__name__}"


def _fields(value: Any) -> Values | None:
    if isinstance(value, Mapping):
        found = {}
        for key in value:
            with suppress(Exception):  # a config's value may be missing, or not resolve yet
                found[str(plain(key))] = value[key]
        return found
    if isinstance(value, functools.partial):
        return {"func": value.func, "keywords": value.keywords}
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else None


def _attributes(trainer: Trainer) -> Values:
    found: Values = {}
    for owner in filter(None, (trainer.datamodule, trainer.lightning_module)):
        given = {name: vars(owner)[name] for name in _parameters(type(owner)) & vars(owner).keys()}
        scalars = {name: each for name, each in given.items() if not isinstance(plain(each), list | dict)}
        configs = {name: each for name, each in given.items() if isinstance(plain(each), dict)}
        declared = configs | (_fields(hyperparameters_of(owner)[0]) or {}) | scalars
        for path, value in _flat(declared, _DEEPEST):
            found[path if found.get(path, value) == value else f"{type(owner).__name__}'s {path}"] = value
    found["the number of parameter tensors"] = len(list(trainer.lightning_module.parameters()))
    for name in RATE_AND_SIZE:
        if (value := Attribute(name, trainer.lightning_module, trainer.datamodule).read()) is not None:
            found[name] = plain(value)
    return found


def _flat(values: Values, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        fields = _fields(value) if depth else None
        if fields and len(fields) <= _LONGEST:
            yield from ((f"{name}.{path}", each) for path, each in _flat(fields, depth - 1))
        else:
            yield name, plain(value)


def _of_callback(callback: Any, name: str) -> Values:
    attributes = _plain_attributes(callback)
    arguments = _arguments(callback, attributes)
    return {"name": name, "state_key": str(callback.state_key), "arguments": arguments, "attributes": attributes}


def _plain_attributes(obj: object) -> Values:
    left_out = LIGHTNING_RULES.process_local(type(obj))
    return {name: plain(value) for name, value in vars(obj).items() if name not in left_out}


def _arguments(obj: object, attributes: Values) -> Values:
    """The arguments of an object's constructor that it keeps under their names, by themselves or in a dict."""
    parameters, found = _parameters(type(obj)), {}
    for name, value in attributes.items():
        if name.lstrip("_") in parameters:
            found[name.lstrip("_")] = value
        elif isinstance(value, dict) and (value.keys() <= parameters or attrs.has(type(vars(obj)[name]))):
            found |= value
    return found


def _parameters(cls: type) -> set[str]:
    constructors = [vars(base)["__init__"] for base in cls.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    return {name for each in constructors for name in inspect.signature(each).parameters}
