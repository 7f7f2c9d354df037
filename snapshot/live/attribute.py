"""A setting, such as `lr` or `cfg.data.batch_size`, and the objects that hold it."""

import functools
import inspect
import itertools
import re
import sys
from argparse import Namespace
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import attrs

from snapshot import UsageError
from snapshot.interface import LightningDataModule, LightningModule, did_you_mean, hyperparameters_of
from snapshot.objects.shapes import read_attributes, shape_of

_DEEPEST = 8  # levels of a nested config that are searched for a holder
_WIDEST = 1000  # items of a config among which a number is looked for
# The end of a class's name.
_CONFIG = re.compile("(cfg|config|configdict|settings|args|arguments|params|parameters|options)$", re.IGNORECASE)


class MissingSetting(UsageError, AttributeError):
    """There is no attribute to put an answer in. Lightning raises AttributeError for this."""


@attrs.frozen(eq=False)
class Attribute:
    """A setting by its name. Its holders are looked up at each use, as `setup` or a restore may change them."""

    name: str
    model: LightningModule
    datamodule: LightningDataModule | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not all(self.name.split(".")):
            raise UsageError(f"{self.name!r} cannot name an attribute. Give a name, or a path such as 'cfg.optim.lr'.")

    @property
    def exists(self) -> bool:
        return bool(self.holders())

    def read(self) -> Any:
        """The value if it is a number, and else None. The datamodule's comes first, as loaders use that one."""
        values = [_get(holder, self.key) for _, holder in reversed(self.holders())]
        return next((value for value in values if isinstance(value, int | float) and not isinstance(value, bool)), None)

    def value(self) -> Any:
        """The value, whatever its type. Unlike `read`, it is only for an attribute that exists."""
        values = [_get(holder, self.key) for _, holder in reversed(self.holders())]
        return next((value for value in values if value is not None), None)

    @property
    def read_only_on(self) -> list[str]:
        return [label for label, holder in self.holders() if _is_read_only(holder)]

    def check_writable(self) -> None:
        for label in self.read_only_on:
            raise UsageError(f"{label}.{self.name} is read-only, so no answer can be applied. Make it writable.")

    def check_within(self, held: Container[int]) -> None:
        """Refuse a holder whose `id` is not among those that a snapshot has."""
        for label in (label for label, holder in self.holders() if id(holder) not in held):
            raise UsageError(
                f"{label}.{self.name} is in a class, a module or another object that a search cannot put back. Give "
                f"{label} a config of its own, as in `self.cfg = CFG()`, or copy the value to an attribute."
            )

    def write(self, value: object, *, force: bool = False) -> list[str]:
        """Return the places that now have the value. `force` writes to a read-only config too, as a trial must."""
        holders = self.holders()
        for label, holder in holders:
            try:
                (_force if force else _set)(holder, self.key, value)
            except Exception as error:  # a frozen dataclass and a read-only config each have an error of their own
                raise UsageError(
                    f"{label}.{self.name} cannot be set to {value!r}: {error}. Make it writable, name another, or give "
                    "the search bounds that it accepts."
                ) from None
            for owner in (self.model, self.datamodule):
                # Loggers get a copy that was made when the hyperparameters were saved.
                for twin in _twins(*hyperparameters_of(owner), holder, _DEEPEST):
                    if _has(twin, self.key):
                        _force(twin, self.key, value)
        return [f"{label}.{self.name}" for label, _ in holders]

    def missing(self, argument: str) -> MissingSetting:
        return _missing(f"`{self.name}`", self.model, argument)

    def unknown(self) -> MissingSetting:
        """The error for a name that leads nowhere, with the nearest one that does."""
        parts, known = self.name.split("."), dict[str, None]()
        for depth in reversed(range(len(parts))):
            for _, holder in self._at(parts[:depth]):
                names = (name for name in _names_in(holder) if not name.startswith("_"))
                known |= dict.fromkeys(".".join([*parts[:depth], name, *parts[depth + 1 :]]) for name in names)
            if known:
                break
        owners = f"{type(self.model).__name__}, its hparams or the datamodule"
        return MissingSetting(
            f"`{self.name}` is no attribute of {owners} that can be set. {did_you_mean(self.name, known)}"
        )

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]

    def holders(self) -> list[tuple[str, Any]]:
        found: dict[int, tuple[str, Any]] = {}
        for label, holder in self._at(self.name.split(".")[:-1]):
            if _has(holder, self.key) and not _is_derived(holder, self.key):
                found.setdefault(id(holder), (label, holder))
        return list(found.values())

    def _at(self, path: list[str]) -> Iterator[tuple[str, Any]]:
        """What a path leads to from each owner and its hparams."""
        for owner in (self.model, self.datamodule):
            name = type(owner).__name__
            for label, holder in ((name, owner), (f"{name}.hparams", hyperparameters_of(owner)[0])):
                for part in path:
                    holder = _get(holder, part) if _has(holder, part) else None
                if holder is not None:
                    yield label, holder


def missing_rate(model: LightningModule) -> MissingSetting:
    return _missing("`lr` or `learning_rate`", model, "attr_name")


def _missing(names: str, model: LightningModule, argument: str) -> MissingSetting:
    owners = f"{type(model).__name__}, its hparams nor the datamodule"
    return MissingSetting(f"{names} is on neither {owners}. Add it, or pass `{argument}=`.")


def numbers_held(model: LightningModule, datamodule: LightningDataModule | None) -> dict[str, float]:
    """By the paths that `Attribute` takes: the numbers on the two, in their hparams and in their configs."""
    owners = [holder for owner in (model, datamodule) for holder in (owner, hyperparameters_of(owner)[0])]
    return {path: value for owner in owners for path, value in numbers_in(owner, _DEEPEST // 2)}


def numbers_in(holder: Any, depth: int) -> Iterator[tuple[str, float]]:
    for name in _names_in(holder)[:_WIDEST]:
        if "." in name:  # no path leads there
            continue
        with suppress(Exception):  # a config's value may not resolve
            value = _get(holder, name)
            if isinstance(value, int | float) and not isinstance(value, bool):
                yield name, value
            elif depth and isinstance(value, functools.partial):
                yield from ((f"{name}.keywords.{path}", each) for path, each in numbers_in(value.keywords, depth - 1))
            elif depth and is_config(value) and not name.startswith("_"):
                yield from ((f"{name}.{path}", number) for path, number in numbers_in(value, depth - 1))


def is_config(value: Any) -> bool:
    cls = type(value)
    is_a_record = is_dataclass(cls) or attrs.has(cls) or _is_pydantics(value)
    return is_a_record or isinstance(value, Mapping | Namespace | SimpleNamespace) or bool(_CONFIG.search(cls.__name__))


def _names_in(holder: Any) -> list[str]:
    if isinstance(holder, Mapping):
        return list(map(str, holder.keys()))
    shape = shape_of(type(holder))
    own = [*read_attributes(holder, shape), *getattr(holder, "_modules", ())]
    if _is_pydantics(holder):
        own += holder.model_extra or ()
    elif shape.kind == "object" and is_config(holder) and isinstance(holder, Iterable):  # its values are in a table
        own += [name for name in itertools.islice(holder, _WIDEST) if isinstance(name, str)]
    return own + [name for name, value in vars(type(holder)).items() if isinstance(value, int | float | str)]


def _has(holder: Any, key: str) -> bool:
    if isinstance(holder, Mapping):
        return key in holder.keys()  # noqa: SIM118 - OmegaConf's `in` denies a key whose value is still "???"
    return holder is not None and hasattr(holder, key)


def _get(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key)


def _set(holder: Any, key: str, value: object) -> None:
    if isinstance(holder, MutableMapping):
        holder[key] = value
        return
    before = getattr(holder, key)
    setattr(holder, key, value)
    if _is_pydantics(holder) and isinstance(value, int | float) and (validated := getattr(holder, key)) != value:
        object.__setattr__(holder, key, before)
        raise ValueError(f"its validator makes {validated!r} of that")


def _is_read_only(holder: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and isinstance(holder, omegaconf.Container):
        return bool(omegaconf.OmegaConf.is_readonly(holder))
    if _is_pydantics(holder):
        return bool(type(holder).model_config.get("frozen"))
    return bool(getattr(getattr(type(holder), "__dataclass_params__", None), "frozen", False))


def _is_pydantics(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def _force(holder: Any, key: str, value: object) -> None:
    if not (_is_read_only(holder) or _is_pydantics(holder)):  # a trial's value may be beyond a field's bounds
        _set(holder, key, value)
    elif isinstance(holder, Mapping):
        with sys.modules["omegaconf"].read_write(holder):
            _set(holder, key, value)
    else:
        object.__setattr__(holder, key, value)


def _is_derived(holder: Any, key: str) -> bool:
    found = inspect.getattr_static(type(holder), key, None)
    return (isinstance(found, property) and found.fset is None) or inspect.isfunction(found)


def _twins(current: Any, initial: Any, holder: Any, depth: int) -> Iterator[Any]:
    """What stands in the initial hyperparameters where the holder stands in the current ones."""
    if current is None or initial is None or not depth:
        return
    if current is holder:
        yield initial
        return
    keys = current.keys() if isinstance(current, Mapping) else getattr(current, "__dict__", ())
    for key in ["keywords"] if isinstance(current, functools.partial) else list(keys):
        if isinstance(key, str) and not key.startswith("_") and _has(initial, key):
            try:
                pair = _get(current, key), _get(initial, key)
            except Exception:  # an interpolation that cannot be resolved yet holds no settings
                continue
            yield from _twins(*pair, holder, depth - 1)
